"""The limits that the hardware sets: the model's roofline, at the load of the targets."""

from collections.abc import Sequence
from dataclasses import replace

from audit_lib.measure.points import Point, main_sweep
from audit_lib.measure.scope.load import TargetLoad
from audit_lib.measure.setup import Setup
from audit_lib.model import floor
from audit_lib.model.memory import largest_batch
from audit_lib.model.pool import Layout, Pool
from audit_lib.words import Words

WORDS = Words(__file__)

# No public DeepSeek-R1 measurement came closer to the floor than this.
CLOSEST_TO_FLOOR = 1.5
# What evidence leaves unsaid is given the benefit of the doubt.
_UNSTATED_CACHE_HIT, _UNSTATED_SPECULATION = 0.9, 2


def paid_pools(setup: Setup) -> tuple[Pool, Pool | None] | None:
    """The decode pool, and a separate prefill pool, if they account for every GPU paid for.

    A count that is a multiple of a unified server's is taken as replicas of it.
    """
    pool, prefill = setup.pool, setup.prefill_pool
    if not (pool and prefill and setup.gpus):
        return None
    if setup.disaggregated:
        return (pool, prefill) if pool.layout.gpus + prefill.layout.gpus == setup.gpus else None
    copies, rest = divmod(setup.gpus, pool.layout.gpus)
    if rest:
        return None
    return (pool if copies == 1 else pool.changed(replicas=pool.layout.replicas * copies)), None


def unworkable(setup: Setup) -> str | None:
    """Why a planned layout could not start, whatever the memory."""
    if setup.servers or not (setup.pool and setup.prefill_pool):
        return None
    pools = [setup.pool, setup.prefill_pool] if setup.disaggregated else [setup.pool]
    if (taken := sum(pool.layout.gpus for pool in pools)) > (setup.gpus or taken):
        return WORDS("unworkable.gpus", taken=taken, count=setup.gpus)
    for pool in pools:
        if (heads := pool.model.heads) % (ranks := pool.layout.attn_tp):
            return WORDS("unworkable.heads", heads=heads, ranks=ranks)
    return None


def best_possible(pool: Pool, prefill: Pool | None, load: TargetLoad) -> dict[str, float]:
    """The floor under each key of `targets`: the most tokens/s and the fewest ms. Empty if no
    request fits; without the keys that need lengths or a concurrency which are not known."""
    room = largest_batch(pool, load.unshared_context)
    if not room:
        return {}
    running, cached = min(load.concurrency or room, room), load.input_tokens * load.cache_hit
    # A latency target with no concurrency could be met one request at a time.
    lightest = running if load.concurrency else 1
    best = {"p95_tpot_ms": floor.tpot_floor_s(pool, lightest, load.context) * 1e3}
    token_s = floor.tpot_floor_s(pool, running, load.context) / running
    if load.lengths_from == "unknown":
        return best | ({"output_tokens_per_s": 1 / token_s} if load.concurrency else {})
    prompt_s = floor.prefill_floor_s(prefill or pool, load.input_tokens, cached)
    decode_s = token_s * (load.output_tokens - 1)
    request_s = max(prompt_s, decode_s) if prefill else prompt_s + decode_s
    alone = (prefill or pool).changed(replicas=1)
    step = floor.prefill_step(alone, load.input_tokens - cached, load.input_tokens, cached)
    best["p95_ttft_ms"] = step.seconds / alone.layout.pp * 1e3
    if request_s:
        best["output_tokens_per_s"] = load.output_tokens / request_s
        best["input_tokens_per_s"] = load.input_tokens / request_s
    return best


def layouts(setup: Setup) -> list[tuple[Pool, Pool | None]]:
    """The paid pools. Where no layout is given, the GPUs are also tried with their own requests."""
    pools = paid_pools(setup)
    if pools is None:
        return []
    pool, count = pools[0], pools[0].layout.gpus
    if setup.origins["layout"] != "assumed" or pool.logged.kv_tokens or count == 1:
        return [pools]
    spread = Layout(count, attn_dp=count, ep=count, all_to_all=True)
    other = spread if pool.model.is_moe else Layout(replicas=count)
    return [pools, (replace(pool, layout=other), None)]


def limits(setup: Setup, load: TargetLoad) -> dict[str, float]:
    """`best_possible` over the set-up's layouts."""
    found = [best_possible(*pools, load) for pools in layouts(setup)]
    return {
        key: (max if key.endswith("_per_s") else min)(best[key] for best in found if key in best)
        for key in (found[0] if found else ())
    }


def _most_per_s(setup: Setup, point: Point, in_flight: float | None) -> float | None:
    """The most tokens/s that the floor allows for a point's requests."""
    prompt = point.mean_input_tokens or 0
    hit = _UNSTATED_CACHE_HIT if point.cache_hit_share is None else point.cache_hit_share
    load = TargetLoad(
        concurrency=max(1, round(in_flight)) if in_flight else None,
        input_tokens=prompt,
        output_tokens=point.mean_output_tokens or 0,
        cache_hit=hit,
        lengths_from="evidence" if prompt and point.mean_output_tokens else "unknown",
        shared_tokens=hit * prompt,
    )
    return limits(setup, load).get(f"{point.tokens}_tokens_per_s")


def beats_floor(setup: Setup, points: Sequence[Point]) -> bool:
    """Whether a measured load was faster than the hardware allows, so that an input is wrong."""
    pools = paid_pools(setup)
    if pools is None:
        return False
    for point in main_sweep(points):
        if point.gpus not in (None, setup.gpus):
            continue
        most = _most_per_s(setup, point, point.offered)
        context = (point.mean_input_tokens or 0) + (point.mean_output_tokens or 0) / 2
        speed = point.user_tokens_per_s if point.tokens == "output" else None
        alone_s = floor.tpot_floor_s(pools[0], 1, context)
        if (most and (point.rate() or 0) > most) or (speed or 0) * alone_s > 1:
            return True
    return False


def above_hardware(setup: Setup, point: Point) -> str | None:
    """A caution, if a point beats the floor even with a batch or speculation that is not stated."""
    rate = point.sustained()
    if not rate or point.gpus != setup.gpus:
        return None
    stated = point.origin in ("benchmark", "typed")
    most = _most_per_s(setup, point, point.offered if stated else None)
    allowance = 1 if setup.settings or point.tokens == "input" else _UNSTATED_SPECULATION
    if not most or rate <= allowance * most:
        return None
    figures = {"tokens": point.tokens, "load": point.load, "gpus": setup.hardware}
    return WORDS("limits.above", rate=rate, most=most, **figures)


def floor_ratio(key: str, value: float, best: float) -> float:
    """How many times the floor's time a value allows. Under 1 it is beyond the floor."""
    if key.endswith("_per_s"):
        return best / value
    return value / best if best else float("inf")
