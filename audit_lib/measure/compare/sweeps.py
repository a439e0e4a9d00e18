"""Two sweeps of one workload, load by load. A peak ratio never stands alone."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Literal

from audit_lib import units
from audit_lib.measure.compare.differences import GPUS_IN_USE, LOAD, Difference, credit, differences
from audit_lib.measure.compare.matching import Match, match, times
from audit_lib.measure.compare.pairing import (
    fastest,
    moved_operating_point,
    nearest_shared_load,
    peak_pair,
    same_loads,
)
from audit_lib.measure.points import Point, sweeps_of
from audit_lib.measure.points.alike import same_workload
from audit_lib.params.scope import Targets
from audit_lib.words import Words

WORDS = Words(__file__)

Overall = Literal["ahead", "parity", "behind", "mixed", "unclear"]

_NOT_CHANGES = ("measurement", "derived")


@dataclass(frozen=True, eq=False)
class Comparison:
    """`other` against `base`. `headline` is the match that prices the change: like for like where
    the sweeps allow, else each at its own operating point."""

    base: str
    other: str
    workload: str | None
    matches: tuple[Match, ...]
    headline: Match
    standing: Overall
    crossings: tuple[str, ...]
    differences: tuple[Difference, ...]
    summary: str
    credit: str

    @property
    def noise(self) -> str:
        return " ".join(dict.fromkeys(WORDS(f"noise.{one.noise}") for one in self.matches))


def compare(
    base: Sequence[Point],
    other: Sequence[Point],
    targets: Targets,
    price_ratio: float | None = None,
    known: Sequence[Difference] = (),
    declared: bool = False,
) -> tuple[Comparison, ...]:
    """One comparison for each workload that both ran; if there is none, of their main sweeps,
    provided that both are priced by the same tokens: a prefill sweep says nothing of a decode one.

    `known` are differences that points do not record, such as the GPU type. With `declared`, the
    user says that something was changed, even if the server's settings do not show it.
    """
    bases, others = sweeps_of(base), sweeps_of(other)
    pairs: list[tuple[list[Point], list[Point]]] = []
    for one in bases:
        new = not any(_same_test(one, earlier) for earlier in bases[: bases.index(one)])
        if new or one[0].label == bases[0][0].label:
            pairs += [(one, sweep) for sweep in others if _same_test(one, sweep)][:1]
    unlike = [(one, two) for one in bases for two in others if one[0].tokens == two[0].tokens]
    found = (
        _compare_sweeps(*pair, targets, price_ratio, known, declared)
        for pair in pairs or unlike[:1]
    )
    return tuple(filter(None, found))


def _same_test(one: list[Point], other: list[Point]) -> bool:
    return same_workload(one[0], other[0]) and one[0].schema == other[0].schema


def compare_labels(points: Sequence[Point], targets: Targets) -> tuple[Comparison, ...]:
    """The servers within one variant's evidence: each against the first, except that another
    engine is the yardstick for the fastest SGLang."""
    servers: dict[object, list[Point]] = {}
    for point in points:
        servers.setdefault((point.label, point.gpus), []).append(point)
    ours = [one for one in servers.values() if "sglang" in (one[0].label or "").lower()]
    ours = ours or list(servers.values())
    best = max(ours, key=lambda one: fastest(one).rate() or 0, default=[])
    pairs = [(ours[0], one) for one in ours[1:]]
    pairs += [(rival, best) for rival in servers.values() if rival not in ours]
    return tuple(one for pair in pairs for one in compare(*pair, targets, declared=True))


def _compare_sweeps(
    base: list[Point],
    other: list[Point],
    targets: Targets,
    price_ratio: float | None,
    known: Sequence[Difference],
    declared: bool,
) -> Comparison | None:
    pairs = same_loads(base, other)
    moved = moved_operating_point(base, other, pairs, targets)
    chosen = moved or nearest_shared_load(base, other, pairs, targets)
    found = [
        replace(one, confounds=False) if moved and one.name == LOAD else one
        for one in (*known, *differences(*chosen))
    ]
    recorded = bool(chosen[0].settings and chosen[1].settings)
    same_server = recorded and not declared and all(one.kind in _NOT_CHANGES for one in found)
    peak = peak_pair(base, other, pairs)
    headline = match(*chosen, price_ratio, same_server, "peak" if chosen == peak else None)
    if headline is None:
        return None
    loads = {pair: "peak" if pair == peak else None for pair in filter(None, [*pairs, peak])}
    matches = [match(*pair, price_ratio, same_server, load) for pair, load in loads.items()]
    kept = list(filter(None, matches)) or [headline]
    for pair in pairs:
        named = {one.name for one in found}
        found += [replace(d, confounds=False) for d in differences(*pair) if d.name not in named]
    names = _names(*chosen)
    unlike = _unlike(chosen, bool(pairs), found)
    standing = "unclear" if unlike else _overall(kept)
    crossings = _crossings(kept)
    return Comparison(
        base=names[0],
        other=names[1],
        workload=chosen[0].workload,
        matches=tuple(kept),
        headline=headline,
        standing=standing,
        crossings=crossings,
        differences=tuple(found),
        summary=_summary(names, kept, standing, unlike, crossings),
        credit=credit(found, recorded),
    )


def _unlike(chosen: tuple[Point, Point], shared_load: bool, found: list[Difference]) -> str | None:
    """Why the two cannot be ranked, if they cannot."""
    if any(one.name == GPUS_IN_USE for one in found):
        return WORDS("unlike.gpus")
    if not same_workload(*chosen):
        return WORDS("unlike.workloads")
    return WORDS("unlike.loads") if not shared_load or any(p.load_factor for p in chosen) else None


def _names(base: Point, other: Point) -> list[str]:
    names = [point.label or point.variant for point in (base, other)]
    if names[0] != names[1]:
        return names
    if base.gpus and other.gpus and base.gpus != other.gpus:
        return [WORDS("summary.on_gpus", name=names[0], gpus=point.gpus) for point in (base, other)]
    if base.variant != other.variant:
        return [base.variant, other.variant]
    return [base.id, other.id]


def _overall(matches: list[Match]) -> Overall:
    """A general lead needs more than half of the loads, and no loss at any."""
    standings = [one.standing for one in matches]
    if "behind" not in standings and 2 * standings.count("ahead") > len(standings):
        return "ahead"
    if "ahead" not in standings and 2 * standings.count("behind") > len(standings):
        return "behind"
    if "ahead" in standings or "behind" in standings:
        return "mixed"
    return "parity" if 2 * standings.count("parity") > len(standings) else "unclear"


def _crossings(matches: list[Match]) -> tuple[str, ...]:
    """Where the lead changes hands, interpolated on logarithmic scales."""
    called = [one for one in matches if one.standing in ("ahead", "behind")]
    found = []
    for left, right in pairwise(called):
        if left.standing == right.standing:
            continue
        where = WORDS("summary.between", left=left.load, right=right.load)
        if left.base.concurrency and right.base.concurrency and right.load != "peak":
            along = math.log(left.ratio) / math.log(left.ratio / right.ratio)
            load = left.base.concurrency * (right.base.concurrency / left.base.concurrency) ** along
            where = WORDS("summary.near", where=where, load=load)
        found.append(where)
    return tuple(found)


def _summary(
    names: list[str],
    matches: list[Match],
    standing: Overall,
    unlike: str | None,
    crossings: tuple[str, ...],
) -> str:
    parts = "; ".join(_stretch(list(run)) for _, run in groupby(matches, lambda m: m.standing))
    sentence = WORDS(
        "summary.compared", base=names[0], metric=matches[0].metric, other=names[1], parts=parts
    )
    if unlike:
        return WORDS("summary.unlike", sentence=sentence, unlike=unlike)
    if crossings:
        return WORDS("summary.crossing", sentence=sentence, places=", and ".join(crossings))
    if standing == "mixed":
        return WORDS("summary.mixed", sentence=sentence)
    paced = [one.user_speed_ratio for one in matches if one.base.request_rate]
    if standing == "parity" and paced and paced[-1]:
        return WORDS("summary.paced", sentence=sentence, speed=times(paced[-1]))
    return sentence


def _stretch(matches: list[Match]) -> str:
    """Neighbouring loads with one standing."""
    first, last = matches[0], matches[-1]
    loads = first.load
    if last is not first:
        plain = all(one.load.startswith("concurrency ") for one in (first, last))
        loads += f" to {last.load.removeprefix('concurrency ') if plain else last.load}"
    ratios = sorted(one.ratio for one in matches)
    if first is last and first.standing in ("ahead", "behind"):
        return WORDS("stretch.one", gap=times(first.ratio), large=first.ratio >= 2, loads=loads)
    span = " to ".join(
        dict.fromkeys(units.number(r) if r > 10 else f"{r:.2f}" for r in (ratios[0], ratios[-1]))
    )
    standing = WORDS(f"standings.{first.standing}")
    return WORDS("stretch.several", standing=standing, loads=loads, span=span)
