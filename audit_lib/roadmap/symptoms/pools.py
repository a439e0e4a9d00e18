"""Where requests wait between separate prefill and decode pools.

A request first gets memory on a decode server (`prealloc` there, `bootstrap` on the prefill side).
Then it is queued and prefilled, and its KV cache is sent (`inflight`). The decode server counts
all of that as `transfer`. Last, it waits for a place in the decode batch.
"""

from collections.abc import Iterator, Sequence

from audit_lib.model.ranges import Range
from audit_lib.model.settings import Role
from audit_lib.roadmap import batching, captures
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.symptoms.symptom import MATERIAL, Symptom, symptom

_ALWAYS_BUSY, _OFTEN_IDLE = 0.15, 0.25  # Shares of the time without a request.
_HELD_FOR_OTHERS = 0.3  # Of the KV cache in use, for requests that have not arrived.
_PASSES_IN_FLIGHT = 2  # A healthy server is sending no more than its last passes.
_SLOW_TRANSFER_S = 1
_STARVED = 0.5  # Requests that decode waits for, for each that it runs.


def handover(pools: Sequence[Facts]) -> Iterator[tuple[Role, Symptom]]:
    """Each symptom with the pool whose settings would relieve it."""
    by_role = {pool.role: pool for pool in pools if pool.episode}
    prefill, decode = by_role.get("prefill"), by_role.get("decode")
    if prefill:
        yield from (("prefill", one) for one in _slow_transfer(prefill, decode))
    if prefill and decode:
        yield from (("decode", one) for one in _unbalanced(prefill, decode))
    elif decode:
        yield from (("decode", one) for one in _starved_decode(decode))
    elif prefill:
        yield from (("prefill", one) for one in _blocked_prefill(prefill))


def _total(pool: Facts | None, figure: str) -> float:
    """One of a `Load`'s counts of requests, over all of a pool's servers and ranks."""
    return sum(
        (getattr(worker.episode.whole, figure) or 0) * worker.server.ranks
        for worker in (pool.workers if pool else ())
        if worker.server and worker.episode
    )


def _idle(pool: Facts) -> float:
    return sum(one.activity.idle_share * one.weight for one in pool.workers) / pool.weight


def _own_limit(decode: Facts) -> str | None:
    """The limit that decode's running requests meet. Memory held for later ones is not theirs."""
    limit = batching.limit_met(decode)
    load = decode.steady
    held = load and (load.prealloc_share or 0) >= _HELD_FOR_OTHERS * (load.kv_share or 1)
    return None if limit == "pool" and held else limit


def _slow_transfer(prefill: Facts, decode: Facts | None) -> Iterator[Symptom]:
    sending, passing = _total(prefill, "inflight_queue"), _total(prefill, "requests_per_prefill")
    if sending < _PASSES_IN_FLIGHT * passing + 1:
        return
    rate = sum((one.episode and one.episode.whole.requests_per_s) or 0 for one in prefill.workers)
    if not rate and (point := prefill.point) and point.mean_output_tokens:
        rate = (point.output_tokens_per_s or 0) / point.mean_output_tokens
    seconds = sending / rate if rate else None
    others = _total(prefill, "queue") + _total(decode, "batch") + _total(decode, "queue")
    share = (sending - passing) / (sending + others)
    if share < MATERIAL and (seconds or 0) < _SLOW_TRANSFER_S:
        return
    figures = {
        "sending": sending,
        "seconds": seconds,
        "share": share if decode else None,
        "small_pages": prefill.settings.positive("page_size") == 1,
    }
    # Requests that wait cost nothing in themselves; the GPUs that they would have kept busy do.
    weight = share if decode else share * _idle(prefill)
    fields = {
        "standing": "fault" if weight >= MATERIAL else "last_resort",
        "span": Range(0, weight / 2, weight),
        "settle": captures.named("transfer") if decode else captures.named("both_pools"),
    }
    yield symptom("slow_transfer", prefill, weight, "medium", figures, **fields)


def _unbalanced(prefill: Facts, decode: Facts) -> Iterator[Symptom]:
    limit, idle = _own_limit(decode), _idle(prefill)
    queued, running = _total(prefill, "queue"), _total(decode, "batch")
    figures = {"busy": 1 - idle, "idle": idle, "queued": queued, "running": running}
    if limit and idle >= _OFTEN_IDLE:
        at_cap, activity = limit != "pool", decode.activity
        figures |= {"limited": max(activity.at_cap_share, activity.kv_limited_share)}
        cap = {"cap": decode.limits.cap if at_cap else None, "full": not at_cap}
        fix = ("max_running_requests",) if at_cap else ("kv_pool", "kv_fp8")
        fields = {"constraint": "admission" if at_cap else "kv_memory", "fix": (*fix, "pd_ratio")}
        weight = prefill.weight * idle
        yield symptom("decode_pool_bound", decode, weight, "medium", figures | cap, **fields)
    elif not limit and idle <= _ALWAYS_BUSY and prefill.queued and queued >= 1:
        full = batching.limit_met(decode) == "pool"
        room = decode.room and decode.room * decode.limits.schedulers
        spare = max(queued / (queued + running), 1 - running / room if room else 0)
        weight = decode.weight * spare
        figures |= {"held": full}
        yield symptom("prefill_pool_bound", decode, weight, "high", figures)


def _starved_decode(decode: Facts) -> Iterator[Symptom]:
    coming, running = _total(decode, "transfer_queue"), _total(decode, "batch")
    if coming >= max(2, _STARVED * running) and not _own_limit(decode):
        figures, settle = {"coming": coming, "running": running}, captures.named("both_pools")
        weight = coming / (coming + running)
        yield symptom("starved_decode", decode, weight, "low", figures, settle=settle)


def _blocked_prefill(prefill: Facts) -> Iterator[Symptom]:
    blocked, passing = _total(prefill, "bootstrap_queue"), _total(prefill, "requests_per_prefill")
    if blocked >= _PASSES_IN_FLIGHT * passing + 1 and (idle := _idle(prefill)) >= _OFTEN_IDLE:
        figures, settle = {"blocked": blocked, "idle": idle}, captures.named("both_pools")
        yield symptom("blocked_prefill", prefill, idle, "low", figures, settle=settle)
