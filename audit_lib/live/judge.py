"""Whether a point measures the server, and what its reader should know."""

import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from audit_lib import units
from audit_lib.evidence.load_run.stored import Client, Segment, StoredPoint, StoredRequest
from audit_lib.live.generator import Sending
from audit_lib.live.job import CLIENT_FAULT, Job
from audit_lib.live.sampling import counter
from audit_lib.words import Words

WORDS = Words(__file__)

FELL_BEHIND = WORDS("invalid.fell_behind")
_BUSY_CPU_SHARE = 0.9
_HARMLESS_LAG_MS = 20
_LAG_SHARE_OF_TTFT = 0.05
_SHORTEST_JUDGED_S = 1
_OTHERS_SHARE = 0.1
_SAMPLES_FOR_P95 = 20
_LENGTH_TOLERANCE = 0.1
_DRAIN_SHARE = 0.05


def client_of(sending: Sending) -> Client:
    """It was the limit if it used a whole core, or was late by enough to show in the latencies."""
    client, requests = sending.client, sending.requests
    long_enough = max((r.end_s for r in requests), default=0) >= _SHORTEST_JUDGED_S
    lagged = client.mean_lag_ms > max(_HARMLESS_LAG_MS, _LAG_SHARE_OF_TTFT * _ttft_ms(requests))
    limited = long_enough and (lagged or client.cpu_share > _BUSY_CPU_SHARE)
    return replace(client, limited=limited or any(r.error == CLIENT_FAULT for r in requests))


def others_share(requests: Sequence[StoredRequest], before: str, after: str) -> float:
    """The share of the server's tokens that were not ours. It counts failed requests in part."""
    shares = [0.0]
    for name, ours in (
        ("generation_tokens_total", [r.output_tokens for r in requests]),
        ("prompt_tokens_total", [r.input_tokens for r in requests]),
    ):
        served = (counter(after, name) or 0) - (counter(before, name) or 0)
        if before and served > 0 and all(ours) and all(r.status == "ok" for r in requests):
            shares.append(1 - sum(filter(None, ours)) / served)
    return max(shares)


def invalid_because(point: StoredPoint, job: Job, sending: Sending, others: float) -> str | None:
    requests, client = point.requests, point.client
    done = [request for request in requests if request.status == "ok"]
    errors = Counter(request.error for request in requests if request.status == "failed")
    if errors and (
        sending.stopped == "errors" or errors.total() > job.max_error_share * len(requests)
    ):
        ended = WORDS("invalid.stopped", stopped=sending.stopped == "errors")
        return WORDS(
            "invalid.failed",
            failed=errors.total(),
            sent=errors.total() + len(done),
            ended=ended,
            error=str(errors.most_common(1)[0][0]).rstrip("."),
        )
    if sending.cut_short or not done:
        overran = sending.stopped == "overrun"
        return WORDS(
            "invalid.overran" if overran else "invalid.interrupted",
            done=len(done),
            planned=job.requests,
        )
    if point.spike and sending.stopped == "time" and all(r.phase != "after" for r in requests):
        return WORDS("invalid.spike_cut")
    if any(request.output_tokens is None for request in done):
        return WORDS("invalid.no_counts")
    if client.limited:
        return WORDS(
            "invalid.client",
            processes=units.count(client.processes, "process", "processes"),
            share=client.cpu_share,
            lag_ms=client.mean_lag_ms,
        )
    if sending.capped:
        return FELL_BEHIND
    if others > _OTHERS_SHARE:
        return WORDS("invalid.other_traffic", share=others)
    return None


def warnings_of(point: StoredPoint, job: Job, sending: Sending, others: float) -> Iterator[str]:
    done = [request for request in point.requests if request.status == "ok"]
    forced = any(t.ignore_eos and not t.structured for c in job.conversations for t in c.turns)
    if point.shape.source != "prompts":
        yield WORDS("warnings.random_prompts")
    if forced and job.dialect.ignore_eos:
        yield WORDS("warnings.fixed_lengths")
    elif forced:
        yield WORDS("warnings.free_lengths")
    yield from _unlike_the_workload(point, job, done)
    if job.dialect.api != "chat" and any(
        turn.prompt and turn.prompt.messages for c in job.conversations for turn in c.turns
    ):
        yield WORDS("warnings.plain_text")
    if sending.stopped == "time":
        yield WORDS("warnings.out_of_time", done=len(done), planned=job.requests)
    yield from _too_short(point) if done else ()
    if 0 < len(done) < _SAMPLES_FOR_P95:
        yield WORDS("warnings.few_requests", done=len(done))
    if done and all(r.chunks == 1 for r in done) and any((r.output_tokens or 0) > 8 for r in done):
        yield WORDS("warnings.one_piece")
    if 0.001 < others <= _OTHERS_SHARE:
        yield WORDS("warnings.other_traffic", share=others)
    lag_ms = point.client.mean_lag_ms
    if not point.client.limited and lag_ms > max(2, _LAG_SHARE_OF_TTFT * _ttft_ms(done)):
        yield WORDS("warnings.lag", lag_ms=lag_ms)


def _too_short(point: StoredPoint) -> Iterator[str]:
    requests, streams = point.requests, point.concurrency
    if streams and len(requests) < 2 * streams:
        yield WORDS("warnings.burst", requests=len(requests), streams=streams)
    elif streams and not point.spike:
        last_ends = sorted(request.end_s for request in requests)[-streams:]
        if statistics.fmean(last_ends) < (1 - _DRAIN_SHARE) * last_ends[-1]:
            yield WORDS("warnings.drain", share=_DRAIN_SHARE)
    elif point.request_rate:
        span_s = max(request.due_s for request in requests if not request.turn)
        life_s = statistics.median(request.end_s - request.due_s for request in requests)
        if span_s < 2 * life_s:
            yield WORDS(
                "warnings.brief", span_s=span_s, life_s=life_s, rate=format(point.request_rate, "g")
            )


def _unlike_the_workload(point: StoredPoint, job: Job, done: list[StoredRequest]) -> Iterator[str]:
    """A gateway may cut prompts, cap answers or drop ignore_eos, and say nothing."""
    firsts = [r for r in done if not r.turn and r.input_tokens and point.shape.source != "prompts"]
    sent = sum(size for r in firsts for _, size in r.segments)
    counted = sum(r.input_tokens or 0 for r in firsts)
    if abs(counted - sent) > _LENGTH_TOLERANCE * sent:
        yield WORDS("warnings.other_inputs", counted=counted / len(firsts), sent=sent / len(firsts))
    turns = [turn for one in job.conversations for turn in one.turns]
    if len(done) == len(turns) and all(t.ignore_eos and not t.structured for t in turns):
        asked, made = sum(t.output_tokens for t in turns), sum(r.output_tokens or 0 for r in done)
        if made and abs(made - asked) > _LENGTH_TOLERANCE * asked:
            yield WORDS("warnings.other_outputs", made=made / len(done), asked=asked / len(done))


def mark_ideal(point: StoredPoint, primed: Iterable[Segment], template: int) -> None:
    """What a cache that never evicts would hit. A server always computes the last token anew.

    Real prompts' lengths are estimates, and are scaled to the server's count. A later turn's own
    tokens are always new, however little of the answer (without its reasoning, say) went back.
    """
    seen = dict(primed)
    for request in sorted(point.requests, key=lambda request: request.sent_s):
        answer = request.segments[-2:-1] if request.turn else ()
        seen.update((name, size - 1) for name, size in answer)
        planned, hit = sum(size for _, size in request.segments), 0
        for name, size in request.segments:
            hit += min(size, seen.get(name, 0))
            if seen.get(name, 0) < size:
                break
        seen.update((name, max(size, seen.get(name, 0))) for name, size in request.segments)
        if total := request.input_tokens:
            if point.shape.source == "prompts":
                hit = round(hit * total / planned)
            elif request.turn:
                hit = max(0, min(hit, total - request.segments[-1][1]))
            else:
                hit += template
            request.ideal_cached_tokens = min(total - 1, hit)


def _ttft_ms(requests: Sequence[StoredRequest]) -> float:
    waits = [1000 * (r.first_s - r.due_s) for r in requests if r.first_s is not None]
    return statistics.median(waits) if waits else 0
