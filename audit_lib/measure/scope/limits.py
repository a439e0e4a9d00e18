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


def beats_floor(setup: Setup, points: Sequence[Point]) -> bool:
    """Whether a measured load was faster than the hardware allows, so that an input is wrong."""
    pools = paid_pools(setup)
    for point in main_sweep(points) if pools else ():
        load, speed, prompt = point.offered, point.user_tokens_per_s, point.mean_input_tokens
        comparable = point.tokens == "output" and point.gpus in (None, setup.gpus)
        if not (pools and load and speed and prompt and comparable):
            continue
        context = prompt + (point.mean_output_tokens or 0) / 2
        alone, loaded = (floor.tpot_floor_s(pools[0], batch, context) for batch in (1, load))
        if speed * alone > 1 or (point.output_tokens_per_s or 0) * loaded > load:
            return True
    return False


def floor_ratio(key: str, value: float, best: float) -> float:
    """How many times the floor's time a value allows. Under 1 it is beyond the floor."""
    if key.endswith("_per_s"):
        return best / value
    return value / best if best else float("inf")
