"""A fleet as a row of figures, with its layout in words and the commands that start it."""

import math
from dataclasses import replace
from typing import Any

from audit_lib import units
from audit_lib.measure.captures import Capture
from audit_lib.model.launch import command, router_command
from audit_lib.model.pool import Layout
from audit_lib.model.precision import BYTES, dtype_named
from audit_lib.model.ranges import Range
from audit_lib.model.shell import shell_command
from audit_lib.roadmap.captures import benchmark
from audit_lib.roadmap.plans.fleet import Fleet, Pool
from audit_lib.roadmap.plans.planning import Planning
from audit_lib.roadmap.plans.proven import proven_on
from audit_lib.words import Words, listed, say

WORDS = Words(__file__)
Row = dict[str, Any]
_ROUTER_PORT = 8000
_MUCH_CACHED = 0.1
_ABOVE_PEAK, _WAVES = 1.3, 10


def hardware(fleet: Fleet) -> str:
    """'24 H200'."""
    gpu = fleet.deployment.gpu
    return f"{fleet.gpus:,} {gpu.name}" if gpu else units.count(fleet.gpus, "GPU")


def _types(pool: Pool) -> tuple[str | None, str | None]:
    """Of the weights and of the KV cache."""
    if sized := pool.server.pool:
        return sized.precision.experts, sized.precision.kv
    return pool.sweep.deployment.weights, dtype_named(pool.server.settings.word("kv_cache_dtype"))


def servers(fleet: Fleet) -> str:
    """'2 prefill servers of 8 GPUs and 1 decode server of 8 GPUs'."""
    return listed(map(_servers, reversed(fleet.pools)))


def _servers(pool: Pool) -> str:
    kind = units.count(pool.servers, WORDS(f"roles.{pool.role}"))
    return f"{kind} of {units.count(pool.workers.settings.gpus, 'GPU')}"


def layout(fleet: Fleet) -> str:
    pools = (f"{_servers(p)} ({Layout.of_server(p.server.settings)})" for p in fleet.pools[::-1])
    weights, kv = (name and name.upper() for name in _types(fleet.main))
    drafts = fleet.main.server.draft_steps
    traits = say(WORDS["traits"], {"weights": weights, "kv": kv, "drafts": drafts})
    return "; ".join(filter(None, [listed(pools), ", ".join(traits)]))


def limit(pool: Pool) -> str:
    """What stops one server from carrying more."""
    reason = pool.fullest.limit
    assumed = reason == "tpot" and pool.need.tpot_from == "assumed"
    return WORDS(f"limits.{'readable' if assumed else reason}")


def commands(fleet: Fleet) -> dict[str, str]:
    """By role: one for each pool, and the router's if there are several servers."""
    whole = fleet.deployment
    found: dict[str, list[str] | None] = {
        pool.role: command(pool.workers.settings, whole.release) for pool in reversed(fleet.pools)
    }
    found["router"] = router_command(whole)
    return {role: shell_command(words) for role, words in found.items() if words}


def caveats(fleet: Fleet, planning: Planning) -> list[str]:
    """How the plan lies outside what the model was checked on."""
    unproven = [pool for pool in fleet.pools if not pool.proven]
    gpu = fleet.deployment.gpu
    own, model = planning.calibrated and gpu == planning.base.gpu, fleet.deployment.model
    unseen = gpu and model and not own and model.attention not in proven_on(gpu)
    figures = {
        "unproven": listed(WORDS(f"roles.{pool.role}") for pool in unproven) or None,
        "gpu": gpu and gpu.name,
        "attention": unseen,
        "far": own and not fleet.near_measured,
    }
    return [*fleet.at_peak.outside, *say(WORDS["caveats"], figures)]


def prerequisites(fleet: Fleet, planning: Planning) -> list[str]:
    """What must be at hand, or be checked, before the commands are used."""
    settings = [pool.server.settings for pool in fleet.pools]
    (weights, kv), gpu, base = _types(fleet.main), fleet.deployment.gpu, planning.base
    own = base.model and base.model.precision
    old = base.weights or (own.experts if own else None)
    old_kv = dtype_named(base.main.settings.word("kv_cache_dtype")) or (own.kv if own else "bf16")
    text = commands(fleet)[fleet.main.role]
    figures = {
        "weights": weights.upper() if weights and old and BYTES[weights] < BYTES[old] else None,
        "kv": kv.upper() if kv and BYTES[kv] < BYTES[old_kv] else None,
        "checkpoint": weights.upper() if weights and f"{weights.upper()}_MODEL" in text else None,
        "draft": "DRAFT_MODEL_PATH" in text,
        "accept": fleet.at_peak.accept_length if _guesses_acceptance(fleet) else None,
        "hit": fleet.need.cache_hit if fleet.need.cache_hit >= _MUCH_CACHED else None,
        "deepep": any(one.all_to_all == "deepep" for one in settings),
        "rdma": fleet.disaggregated or any(one.nodes > 1 for one in settings),
        "nodes": any(one.nodes > 1 for one in settings),
        "shared": gpu and fleet.deployment.gpus > min(one.gpus for one in settings) < gpu.per_node,
    }
    return say(WORDS["prerequisites"], figures)


def _guesses_acceptance(fleet: Fleet) -> bool:
    known = fleet.deployment.accept_length or fleet.at_peak.calibration.acceptance
    return bool(fleet.main.server.draft_steps and not known)


def pool_row(pool: Pool) -> Row:
    """Rates are output tokens/s, also of a prefill server: those of the requests that it feeds."""
    full = pool.measured_for(pool.each) or pool.fullest.prediction
    gpus, decodes = pool.workers.settings.gpus, pool.role != "prefill"
    weights, kv = _types(pool)
    return {
        "role": pool.role,
        "layout": str(Layout.of_server(pool.server.settings)),
        "weights": weights,
        "kv_cache": kv,
        "draft_tokens": pool.server.draft_steps,
        "proven": pool.proven,
        "server_gpus": gpus,
        "server_tokens_per_s": pool.each,
        "batch": full.batch if decodes else None,
        "p95_tpot_ms": pool.need.p95_tpot(full) if decodes else None,
        "limit": limit(pool),
        "servers": pool.servers,
        "gpus": pool.gpus,
        "load_share": pool.load_share,
    }


def _range(values: Range | None) -> dict[str, float] | None:
    return values._asdict() if values else None


def _figures(fleet: Fleet) -> Row:
    """Latencies are those at the peak."""
    gpu, monthly, need = fleet.deployment.gpu, fleet.monthly, fleet.need
    return {
        "gpu": gpu.name if gpu else "GPUs",
        "gpus": fleet.gpus,
        "price_per_gpu_hour": fleet.price,
        "layout": layout(fleet),
        "monthly_cost": monthly and monthly.expected,
        "output_tokens_per_s": fleet.tokens_per_s,
        "p95_tpot_ms": need.p95_tpot(fleet.busiest),
        "p95_ttft_ms": need.p95_ttft(fleet.busiest),
        "limit": limit(fleet.tightest),
        "proven": fleet.proven,
    }


def flat_row(fleet: Fleet) -> Row:
    """A row of the `plans` table."""
    token = fleet.cost_per_million
    return _figures(fleet) | {
        "low_gpus": fleet.gpus_range.low,
        "high_gpus": fleet.gpus_range.high,
        "cost_per_million": token and token.expected,
        "peak_tokens_per_s": fleet.need.peak,
        "headroom_share": float(fleet.need.headroom),
    }


def plan_row(fleet: Fleet, planning: Planning) -> Row:
    """An entry of `plans` in audit.json."""
    launch = commands(fleet)
    return _figures(fleet) | {
        "gpus_range": _range(fleet.gpus_range),
        "monthly_range": _range(fleet.monthly),
        "cost_per_million": _range(fleet.cost_per_million),
        "outside": caveats(fleet, planning),
        "notes": prerequisites(fleet, planning),
        "pools": [pool_row(pool) for pool in reversed(fleet.pools)],
        "roles": list(launch),
        "launch": list(launch.values()),
    }


def today_row(planning: Planning) -> Row | None:
    """Today's fleet in the same form, but with the latencies of the measured load.

    It carries nothing if one request misses a latency target.
    """
    anyhow = planning.today or planning.under(p95_tpot_ms=None, p95_ttft_ms=None).today
    if not (anyhow and planning.calibrated):
        return None
    row, need = plan_row(anyhow, planning), planning.need
    if seen := planning.now and planning.now.prediction:
        row |= {"p95_tpot_ms": need.p95_tpot(seen), "p95_ttft_ms": need.p95_ttft(seen)}
    return row if planning.today else row | {"output_tokens_per_s": 0.0}


def confirmation(fleet: Fleet) -> Capture:
    """One decoding server with its share of the peak, and of the prefill pool."""
    need, copies = fleet.need, fleet.main.servers
    share = replace(
        need,
        peak=need.peak and need.peak / copies / (1 - need.headroom),
        concurrency=need.concurrency and math.ceil(need.concurrency / copies),
    )
    pools = (replace(p, need=share, fixed=math.ceil(p.servers / copies)) for p in fleet.pools)
    trial = Fleet(tuple(pools))
    peak = trial.at_peak
    rate = share.peak or peak.output_tokens_per_s
    # A benchmark's ramp and drain cost throughput, so it runs a little above the load at the peak.
    more = _ABOVE_PEAK if share.peak else 1
    load = math.ceil(min(more * peak.workload.concurrency, trial.fullest.workload.concurrency))
    port = _ROUTER_PORT if fleet.disaggregated else fleet.main.server.settings.positive("port")
    lengths = need.input_tokens, need.output_tokens
    figures = {
        "hardware": hardware(trial),
        "servers": servers(trial),
        "load": load,
        "rate": rate,
        "tpot": need.p95_tpot_ms,
        "ttft": need.p95_ttft_ms,
        "drafts": fleet.main.server.draft_steps,
        "hit": need.cache_hit if need.cache_hit >= _MUCH_CACHED else None,
    }
    what, why = (WORDS(f"confirm.{key}", **figures) for key in ("what", "why"))
    run = benchmark(fleet.deployment.release, lengths, load, _WAVES)
    return Capture(what, why, run).on_port(port)
