"""The operating point, in the terms in which profiles are held against it."""

import polars as pl

from audit_lib.measure.loads.joined import Loads
from audit_lib.measure.serving import Load
from audit_lib.measure.usual import BENCHMARKS, STEPS, UsualLoad


def usual_load(loads: Loads) -> UsualLoad:
    point, now, server = loads.operating, loads.now, loads.now.server
    logs = [(one.role, one.episode.steady) for one in loads.at() if one.episode]
    decode, prefill = (
        next((load for role, load in logs if role in (phase, "unified")), None)
        for phase in ("decode", "prefill")
    )
    # What follows from a benchmark alone is no evidence of what the scheduler did.
    seen = now.activity if logs or now.scrape else Load()
    steps = [
        (step.batch, step.graph, step.step_ms, step.seconds)
        for episode in (server.episodes if server else ())
        if episode.kind != "warmup"
        for step in episode.whole.steps
    ]
    benchmarks = [
        (running / (ran.attn_dp * ran.replicas * ran.pp), one.tpot.mean, one.accept_length)
        for one in loads.points
        if one.valid and one.origin in ("benchmark", "typed") and one.tpot.mean
        if (ran := one.settings) and (running := one.achieved_concurrency or one.concurrency)
    ]
    return UsualLoad(
        logged=bool(logs),
        concurrency=(point and point.concurrency) or loads.targets.concurrency,
        prompt_tokens=point.mean_input_tokens if point else None,
        batch=seen.batch,
        queue=seen.queue,
        kv_usage=decode.kv_share if decode else seen.kv_share,
        cache_hit=loads.cache_hit if logs or now.scrape else None,
        context_tokens=decode.request_tokens if decode else None,
        tokens_per_prefill=prefill.tokens_per_prefill if prefill else None,
        steps=pl.DataFrame(steps, STEPS, orient="row"),
        benchmarks=pl.DataFrame(benchmarks, BENCHMARKS, orient="row"),
    )
