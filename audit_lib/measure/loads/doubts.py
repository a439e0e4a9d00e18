"""What is in doubt about the operating point and about the log that saw it."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from audit_lib.measure.points import Point
from audit_lib.measure.points.alike import close
from audit_lib.measure.serving import Server
from audit_lib.params.scope import Targets
from audit_lib.words import Words

WORDS = Words(__file__)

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
        sides = _either_side(sweep, wanted)
        yield Doubt("cost", WORDS("point.unmeasured", wanted=wanted, load=point.load, **sides))
    if unseen_by_log:
        yield Doubt("verdict", WORDS("point.unseen", load=point.load))


def _either_side(sweep: Sequence[Point], wanted: int) -> dict[str, object]:
    lighter = [point for point in sweep if 0 < (point.concurrency or 0) < wanted][-1:]
    heavier = [point for point in sweep if (point.concurrency or 0) > wanted][:1]
    if not (lighter and heavier):
        return {}
    rates = [WORDS("point.side", rate=one.rate(), at=one.concurrency) for one in lighter + heavier]
    return {"rates": rates, "tokens": sweep[0].tokens}


def _bursts(server: Server) -> int:
    return int(server.lines.select("burst").sum().collect().item())


def of_logged_rate(server: Server) -> Iterator[str]:
    """These reach the cost only if it was taken from the log."""
    if server.main is None or not server.main.whole.total_tokens:
        return
    name = server.title
    if server.ranks_logged < server.ranks:
        yield WORDS("server.some_ranks", name=name, logged=server.ranks_logged, ranks=server.ranks)
    if server.main.whole.duration_s < _SHORT_S:
        yield WORDS("server.short", name=name, seconds=_SHORT_S)


def of_log(server: Server) -> Iterator[str]:
    if server.main is None or not server.main.whole.total_tokens:
        return
    name, unexplained = server.title, server.main.whole.unexplained_share
    yield from of_logged_rate(server)
    if server.main.kind == "cold":
        yield WORDS("server.cold", name=name)
    if unexplained >= _MATERIAL_SHARE:
        yield WORDS("server.unexplained", name=name, share=unexplained)
    if server.role == "prefill" and _bursts(server) < _FEWEST_BURST_LINES:
        yield WORDS("server.few_bursts", name=name)
    if server.settings and server.settings.pp > 1:
        yield WORDS("server.pipeline", name=name)
