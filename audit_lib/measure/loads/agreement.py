"""Whether the sources agree on the operating point: client and server, clock and rates, GPUs."""

from collections.abc import Iterator, Sequence

from audit_lib.measure.points import Point
from audit_lib.measure.serving import Load, Server
from audit_lib.measure.serving.spans import USUAL_INTERVAL
from audit_lib.measure.setup import Setup
from audit_lib.words import Words

WORDS = Words(__file__)

# A log misses a run's ends, and a client's clock includes its own start and drain.
_FEWER, _MORE = 1.5, 2
_MOST_SERVERS_IN_A_FILE = 8


def with_log(point: Point, servers: Sequence[Server]) -> Iterator[str]:
    """`servers` were up during the client's run. Those whose log is missing count as alike."""
    made_by = "decode" if point.tokens == "input" else "prefill"
    working = [(one, one.main) for one in servers if one.main and one.role != made_by]
    field, client = f"{point.tokens}_tokens_per_s", point.rate()
    whole = sum(getattr(episode.whole, field) or 0 for _, episode in working)
    steady = sum(getattr(episode.steady, field) or 0 for _, episode in working)
    if not (client and whole):
        return
    logged = sum(one.gpus or 0 for one in servers)
    copies = max(1, point.gpus / logged) if point.gpus and logged else 1
    figures = {"client": client, "server": whole, "tokens": point.tokens, "load": point.load}
    if client > _FEWER * copies * max(whole, steady):
        yield WORDS("log.fewer", **figures)
    elif min(whole, steady or whole) > _MORE * client and not _same_tokens(point, servers, whole):
        yield WORDS("log.more", **figures)


def _same_tokens(point: Point, servers: Sequence[Server], per_s: float) -> bool:
    """A slow client takes longer over the same tokens than the server did."""
    seconds = max(one.main.whole.duration_s for one in servers if one.main)
    return per_s * seconds < _MORE * (point.rate() or 0) * (point.run_s or 0)


def with_counters(
    point: Point, scrape: Load, scrapes: Sequence[Load], setup: Setup
) -> Iterator[str]:
    """Counters may span more than the run, so only a shortfall tells."""
    received = (point.output_tokens_per_s or 0) * (point.run_s or 0)
    counted = sum(one.output_tokens or 0 for one in scrapes if one.role == scrape.role)
    settings = point.settings or setup.settings
    copies = max(1, point.gpus / settings.gpus) if point.gpus and settings else 1
    covered = min(1, scrape.duration_s / point.run_s) if scrape.duration_s and point.run_s else 1
    if counted and received * covered > _FEWER * copies * counted:
        yield WORDS("counters", client=received, server=counted, load=point.load)


def of_interval(server: Server) -> Iterator[str]:
    """The steps between the log's decode lines, by its own rates, against its settings."""
    if not server.accounted:
        return
    seen = server.lines.select("steps").first().collect().item()
    stated = server.settings.positive("decode_log_interval") if server.settings else None
    figures = {"name": server.title, "seen": seen, "expected": stated or USUAL_INTERVAL}
    if stated and seen > stated:
        yield WORDS("interval.thinned", **figures)
    elif seen < (stated or USUAL_INTERVAL) and (
        stated or seen * _MOST_SERVERS_IN_A_FILE >= USUAL_INTERVAL
    ):
        yield WORDS("interval.mixed", stated=stated, **figures)


def of_gpus(point: Point, points: Sequence[Point], setup: Setup) -> Iterator[str]:
    """A table that compares several GPU counts cannot match one count, and is not asked to."""
    counts = {one.gpus for one in points if one.label == point.label}
    if point.gpus and setup.gpus and setup.gpus not in counts and len(counts) == 1:
        yield WORDS("gpus", own=point.gpus, stated=setup.gpus)


def of_invalid(point: Point | None, points: Sequence[Point]) -> Iterator[str]:
    """Loads that were left out, where one of them might have been the one to price."""
    invalid = [one for one in points if one.invalid and not (point and one.spike)]
    if point:
        measured = {one.load for one in points if one.valid and one.series == point.series}
        invalid = [
            one
            for one in invalid
            if one.series == point.series and one.load not in measured
            if (one.rate() or 0) > (point.rate() or 0) or (one.offered or 0) > (point.offered or 0)
        ]
    if invalid:
        loads = list(dict.fromkeys(one.load for one in invalid))
        yield WORDS("invalid", loads=loads[:3], more=len(loads[3:]) or None, why=invalid[0].invalid)
