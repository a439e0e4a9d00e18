"""Points as sweeps, and the choice of the operating point."""

import math
from collections.abc import Sequence

from audit_lib.measure.points.alike import same_load
from audit_lib.measure.points.point import WORDS, Point
from audit_lib.measure.points.targets import check_targets, meets_targets, too_slow
from audit_lib.params.scope import Targets

KNEE_SHARE = 0.95


def offered_load(point: Point) -> tuple[float, float]:
    """Sorts points from light to heavy."""
    return (
        point.concurrency
        or (point.origin in ("log", "metrics") and point.achieved_concurrency)
        or math.inf,
        point.request_rate or math.inf,
    )


def sweeps_of(points: Sequence[Point]) -> list[list[Point]]:
    """Each sweep's valid points by rising load, in the order of `measure_points`.

    A cold run counts only where its load was never run warm, or the warm run was much the briefer.
    """
    sweeps: dict[object, list[Point]] = {}
    for point in points:
        if point.valid and not point.spike and (point.rate() or point.user_tokens_per_s):
            sweeps.setdefault(point.series, []).append(point)

    def superseded(point: Point, sweep: list[Point]) -> bool:
        warm = (one for one in sweep if not one.cold and same_load(point, one))
        return point.cold and not point.preferred and any(warm)

    return [
        sorted((point for point in sweep if not superseded(point, sweep)), key=offered_load)
        for sweep in sweeps.values()
    ]


def main_sweep(points: Sequence[Point]) -> list[Point]:
    """The points that may be the operating point: those with a throughput, of the first sweep."""
    return next(iter(sweeps_of([point for point in points if point.rate()])), [])


def operating_point(points: Sequence[Point], targets: Targets) -> Point | None:
    """`targets.concurrency`; else the cheapest point that meets the targets; else the knee."""
    return choose_point(points, targets)[0]


def choose_point(points: Sequence[Point], targets: Targets) -> tuple[Point | None, str]:
    """The operating point, and in a few words why it is that one."""
    sweep = main_sweep(points)
    if not sweep:
        return None, WORDS("why.none")

    def rate(point: Point) -> float:
        return point.rate(sweep[0].tokens) or 0

    wanted = targets.concurrency or 0
    stated = [point for point in sweep if wanted and point.concurrency]

    def distance(point: Point) -> tuple[bool, float, float]:
        apart = abs(math.log((point.concurrency or 1) / wanted))
        return bool(apart and too_slow(point, targets)), apart, -rate(point)

    nearest = min(stated, key=distance, default=None)
    if nearest and nearest.concurrency == wanted:
        return nearest, WORDS("why.target")
    quick = [point for point in sweep if not too_slow(point, targets)]
    unmet = "" if quick else f"; {_unmet(sweep, targets)}"
    if served := [point for point in sweep if point.preferred and point.origin == "metrics"]:
        return served[0], WORDS("why.production")
    if len(sweep) == 1:
        return sweep[0], WORDS("why.only") + unmet
    if nearest:
        return nearest, WORDS("why.nearest", wanted=wanted)
    if preferred := [point for point in quick or sweep if point.preferred]:
        return preferred[0], WORDS("why.most_work") + unmet
    if meeting := [point for point in sweep if meets_targets(point, targets)]:
        return max(meeting, key=rate), WORDS("why.cheapest")
    if quick and len(quick) < len(sweep):
        return max(quick, key=rate), WORDS("why.not_too_slow")
    enough = KNEE_SHARE * max(map(rate, sweep))
    knee = next(point for point in sweep if rate(point) >= enough)
    return knee, WORDS.first("why.knee", last=knee is sweep[-1], within=1 - KNEE_SHARE) + unmet


def _unmet(sweep: Sequence[Point], targets: Targets) -> str:
    """The latency targets that every load misses; else the two, which no load meets together."""
    checks = [check for check in check_targets(sweep[0], targets) if check.unit == "ms"]
    never = [one for one in checks if all(one.name in too_slow(p, targets) for p in sweep)]
    named = [WORDS("unmet.target", name=one.name, ms=one.target) for one in never or checks]
    return WORDS.first(
        "unmet.targets", never=" or ".join(named) if never else None, both=" and ".join(named)
    )
