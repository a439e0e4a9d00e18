"""What a scheduler did at one point: one `Load`, from the best source for each figure."""

from collections.abc import Sequence
from dataclasses import replace

from audit_lib.measure.loads.limits import Limits
from audit_lib.measure.points import Point
from audit_lib.measure.serving import Episode, Server
from audit_lib.measure.serving.load import UNSPLIT, Load, Step
from audit_lib.measure.serving.scrapes import FULL, QUEUED
from audit_lib.measure.serving.stretches import HANDOVER_QUEUES

_SHORTEST_PROMPT = 32
_UNDER_LOAD = (
    *("in_flight", "batch", "queue", *HANDOVER_QUEUES, "at_cap_share", "kv_limited_share"),
    *("kv_share", "request_tokens", "token_ms", "accept_length"),
)
_TIMING = (
    *("prefill_share", "decode_share", "idle_share", "on_graph_share", "off_graph_share"),
    *("token_ms", "steps", "curve"),
)


def from_log(server: Server, episode: Episode) -> Load:
    """The whole run's rates and phases, with the batch, queues and limits of its steady part."""
    whole, steady = episode.whole, episode.steady
    others = (one for one in server.episodes if one.kind == "warm" and one.number != episode.number)
    loads = [whole, *(one.whole for one in others)]
    # An excerpt often ends with the retraction that made someone look, after its last batch line.
    all_of_it = len(server.episodes) == 1 and not server.production
    return replace(
        whole,
        **{name: getattr(steady, name) for name in _UNDER_LOAD},
        offered=steady.peak_in_flight / server.ranks,
        retractions=server.retractions if all_of_it else whole.retractions,
        steps=tuple(step for step in whole.steps if step.batch > 0),
        curve=tuple(step for load in loads for step in _inside_graphs(load, server.ranks_logged)),
    )


def with_split(logged: Load, client: Load, limits: Limits) -> Load:
    """Under steady arrivals every line holds both phases, and a log may not tell them apart.

    The client's token times then split the run. Failing that, a prefill pass takes at least as
    long as a decode step, so their counts give the least that prefill can take.
    """
    if limits.graphs_off and not logged.on_graph_share:  # Old logs do not say so themselves.
        steps = tuple(replace(step, graph=False) for step in logged.steps)
        logged = replace(logged, off_graph_share=logged.decode_share, steps=steps, curve=())
    if logged.unexplained_share <= UNSPLIT or not logged.batch:
        return logged
    if client.decode_share:
        return replace(logged, **{name: getattr(client, name) for name in _TIMING})
    made = (logged.output_tokens or 0) / limits.schedulers
    passes = logged.prefill_passes + made / logged.batch / (logged.accept_length or 1)
    prefill = logged.unexplained_share * logged.prefill_passes / passes if passes else 0
    eager = 0 if limits.on_graph(logged.batch) else logged.unexplained_share - prefill
    return replace(
        logged,
        prefill_share=logged.prefill_share + prefill,
        off_graph_share=logged.off_graph_share + eager,
    )


def _inside_graphs(load: Load, ranks: int) -> list[Step]:
    """A line averages many steps, so the first one back inside graphs still counts eager ones."""
    inside = sorted((one for one in load.steps if one.on_graph), key=lambda s: s.batch)
    if inside and len(inside) < len(load.steps) and inside[-1].lines < 2 * ranks:
        inside = inside[:-1] or inside
    return [step for step in inside if step.batch > 0]


def from_point(point: Point, sweep: Sequence[Point], limits: Limits) -> Load:
    """Decode's share is its steps' time over the run's; the rest of a closed loop is prefill."""
    offered, token_ms = in_flight(point, limits), client_token_ms(point)
    shape = Load(
        source="metrics" if point.origin == "metrics" else "benchmark",
        request_tokens=_request_tokens(point),
        token_ms=token_ms,
        cache_hit_share=point.cache_hit_share,
        accept_length=point.accept_length,
    )
    if offered is None:
        return shape
    batch, fits = _running(point, limits), _fits(point, limits)
    by_pool = fits is not None and fits < (limits.cap or offered)
    waits = offered > batch * (1.25 if by_pool else 1.05)
    prefill, decode = _time_split(point, batch * limits.schedulers, limits)
    curve = [
        Step(size, ms, 1, True)
        for one in sweep
        if (size := _running(one, limits)) and (ms := client_token_ms(one))
        if limits.on_graph(size)
    ]
    return replace(
        shape,
        prefill_share=prefill,
        decode_share=decode,
        off_graph_share=0 if limits.on_graph(batch) else decode,
        batch=batch,
        peak_batch=max(
            batch, min((point.concurrency or 0) / limits.schedulers, limits.cap or batch)
        ),
        queue=offered - batch if limits.cap or fits else None,
        offered=offered,
        at_cap_share=float(waits and not by_pool),
        kv_limited_share=float(waits and by_pool),
        kv_share=batch / fits if fits else None,
        peak_kv_share=batch / fits if fits else None,
        steps=(Step(batch, token_ms, decode, limits.on_graph(batch)),) if token_ms else (),
        curve=tuple(curve),
    )


def in_flight(point: Point, limits: Limits) -> float | None:
    """Requests running or waiting, for one scheduler."""
    return point.offered / limits.schedulers if point.offered else None


def client_token_ms(point: Point) -> float | None:
    """Time per token with prefill's pauses left out. A chunked stream's ITL is longer than TPOT."""
    return min(filter(None, (point.itl.p50, point.tpot.typical, point.itl.mean)), default=None)


def _request_tokens(point: Point) -> float | None:
    """A cached prefix may be the request's own earlier turns, which take room like the rest."""
    if point.mean_input_tokens is None or not point.mean_output_tokens:
        return None
    return point.mean_input_tokens + point.mean_output_tokens


def _fits(point: Point, limits: Limits) -> float | None:
    """The most that the pool can hold, if every cached prefix is held once for all. Only a load
    beyond that shows the pool to be the limit."""
    if not (limits.pool_tokens and (tokens := _request_tokens(point))):
        return None
    shared = (point.mean_input_tokens or 0) * (point.cache_hit_share or 0)
    return max(1, limits.pool_tokens / (tokens - shared))


def _running(point: Point, limits: Limits) -> float:
    offered = in_flight(point, limits)
    return min(filter(None, (offered, limits.cap, _fits(point, limits)))) if offered else 0


def _time_split(point: Point, running: float, limits: Limits) -> tuple[float, float]:
    token_ms, rate = client_token_ms(point), point.output_tokens_per_s
    if not (token_ms and rate):
        return float(point.tokens == "input"), 0
    held = max(1, min(running, point.achieved_concurrency or running))
    decode = min(1, rate * token_ms / 1000 / held)
    if (point.mean_input_tokens or _SHORTEST_PROMPT) < _SHORTEST_PROMPT:
        return 0, decode
    if point.tokens == "input" or (limits.cap and not point.request_rate):
        # A run that spends long draining has more decode in it than its mean batch suggests.
        return (1 - decode) * min(1, held / running), decode
    # Without the server's limits, a long wait for the first token may be a queue.
    pauses = decode * ((point.tpot.typical or token_ms) / token_ms - 1)
    return min(1 - decode, pauses), decode


def with_gauges(activity: Load, scrape: Load, limits: Limits, alone: bool) -> Load:
    """Adds what /metrics saw. Its gauges describe the point only when that was the `alone` load."""
    hit = scrape.cache_hit_share if activity.cache_hit_share is None else activity.cache_hit_share
    retractions = 0 if scrape.since_start or not alone else scrape.retracted_requests or 0
    activity = replace(activity, retractions=retractions, cache_hit_share=hit)
    if not scrape.loaded_scrapes or scrape.running is None or scrape.queue is None:
        return activity
    batch, waiting = scrape.running / scrape.schedulers, scrape.queue
    gauged = replace(
        activity,
        batch=batch,
        peak_batch=batch,
        queue=waiting,
        kv_share=scrape.kv_share,
        peak_kv_share=scrape.kv_share,
        at_cap_share=scrape.at_cap_share,
        kv_limited_share=scrape.kv_limited_share,
        observed=True,
    )
    if scrape.observed:
        return gauged
    if activity.at_cap_share or activity.kv_limited_share:
        return replace(activity, observed=waiting >= 1)
    if not alone:
        return activity
    queued = waiting >= max(1, QUEUED * batch)
    at_cap = bool(queued and limits.cap and batch >= FULL * limits.cap)
    if activity.batch and not queued:
        gauged = replace(gauged, batch=activity.batch, peak_batch=activity.peak_batch)
    return replace(
        gauged,
        source="metrics" if activity.source == "none" else activity.source,
        offered=activity.offered or batch + waiting,
        at_cap_share=float(at_cap),
        kv_limited_share=float(queued and not at_cap and (scrape.kv_share or 0) >= FULL),
    )
