"""Sentences on what is in doubt about the operating point and about the log that saw it."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from audit_lib.measure.points import Point
from audit_lib.measure.points.alike import close
from audit_lib.measure.serving import Server
from audit_lib.params.scope import Targets
from audit_lib.units import number, percent

_MATERIAL_SHARE = 0.15
_SHORT_S = 25
_FEWEST_BURST_LINES = 3


class Doubt(NamedTuple):
    affects: Literal["cost", "verdict"]
    text: str


def of_point(
    point: Point, sweep: Sequence[Point], targets: Targets, unseen_by_log: bool
) -> Iterator[Doubt]:
    wanted = targets.concurrency
    held = None if point.concurrency else point.achieved_concurrency
    if wanted and point.concurrency != wanted and not (held and close(held, wanted, 0.15)):
        yield Doubt(
            "cost",
            f"The target concurrency of {wanted:,} was not measured, so the cost is that of "
            f"{point.load}.{_either_side(sweep, wanted)} Measure at {wanted:,} to price it.",
        )
    if unseen_by_log:
        yield Doubt(
            "verdict",
            f"The server's log shows no load like the one that is priced ({point.load}), so the "
            "diagnosis does not use it. Send the log of that run.",
        )


def _either_side(sweep: Sequence[Point], wanted: int) -> str:
    lighter = [point for point in sweep if 0 < (point.concurrency or 0) < wanted][-1:]
    heavier = [point for point in sweep if (point.concurrency or 0) > wanted][:1]
    if not (lighter and heavier):
        return ""
    rates = (f"{number(one.rate())} at {one.concurrency:,}" for one in lighter + heavier)
    return f" The server delivered {' and '.join(rates)}, in {sweep[0].tokens} tokens/s."


def _bursts(server: Server) -> int:
    return int(server.lines.select("burst").sum().collect().item())


def of_logged_rate(server: Server) -> Iterator[str]:
    """These reach the cost only if it was taken from the log."""
    if server.main is None or not server.main.whole.total_tokens:
        return
    name = server.title
    if server.ranks_logged < server.ranks:
        yield (
            f"The log of {name} holds {server.ranks_logged} of {server.ranks} DP ranks. Totals "
            "assume that the others did the same; add the other nodes' logs to measure them."
        )
    if server.main.whole.duration_s < _SHORT_S:
        yield (
            f"The load on {name} lasted under {_SHORT_S} s. A log misses a run's first and last "
            "moments, so its throughput can read a third too high. Run it for longer, or use the "
            "client's results."
        )


def of_log(server: Server) -> Iterator[str]:
    if server.main is None or not server.main.whole.total_tokens:
        return
    name, unexplained = server.title, server.main.whole.unexplained_share
    yield from of_logged_rate(server)
    if server.main.kind == "cold":
        yield (
            f"The load measured on {name} is the first after start-up, which also pays for "
            "compilation and empty caches. Run it a second time."
        )
    if unexplained >= _MATERIAL_SHARE:
        yield (
            f"The log of {name} cannot assign {percent(unexplained)} of the time to "
            "prefill, decode or idleness. A profiler trace, or --decode-log-interval 1, would."
        )
    if server.role == "prefill" and _bursts(server) < _FEWEST_BURST_LINES:
        yield f"Prefills on {name} seldom ran back to back, so their share is an upper bound."
    if server.settings and server.settings.pp > 1:
        yield (
            f"With pipeline parallelism on {name}, batch sizes and step times are those of one "
            "micro-batch."
        )
