"""The traffic's shape, and how well a load run reproduced it."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import PurePath

import polars as pl

from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.load_run.record import LoadRun
from audit_lib.evidence.traffic import REQUESTS, TrafficTrace
from audit_lib.measure.loads import Loads
from audit_lib.measure.points import Point
from audit_lib.measure.traffic.cache import hit_at
from audit_lib.measure.traffic.fidelity import check_fidelity, verdict_of
from audit_lib.measure.traffic.results import Check, Lengths, SchemaCost, Shape, Traffic
from audit_lib.measure.traffic.shape import shape_of
from audit_lib.params.live import Workload
from audit_lib.words import Words

__all__ = ["Check", "Lengths", "SchemaCost", "Shape", "Traffic", "measure_traffic"]

WORDS = Words(__file__)

# One run differs from the next by a few percent even when its own requests agree closely.
_RUN_TO_RUN_NOISE = 0.1


def measure_traffic(evidence: Evidence, workload: Workload | None, loads: Loads) -> Traffic | None:
    traces, runs, point = evidence.of(TrafficTrace), evidence.of(LoadRun), loads.operating
    trace, run = _production_trace(traces, workload), _run_of(point, runs)
    production = shape_of(trace.requests, trace.block_tokens) if trace else None
    reproduced = _run_shape(run) if run else _benchmark_shape(point)
    if not (production or reproduced):
        return None
    checks: tuple[Check, ...] = ()
    if production and (reproduced or (point and point.origin in ("benchmark", "typed"))):
        scale = run.shape.length_scale if run else 1
        checks = check_fidelity(production, reproduced, point, loads.cache_hit, scale)
    served = reproduced if run else production
    curve, pool = served.cache_curve if served else None, _cache_tokens(loads, runs)
    return Traffic(
        production=production,
        reproduced=reproduced,
        checks=checks,
        verdict=verdict_of(checks),
        ideal_cache_hit=served.ideal_cache_hit if served else None,
        achieved_cache_hit=served.achieved_cache_hit if served else None,
        cache_tokens=pool,
        hit_at_pool_size=hit_at(curve, pool) if curve is not None and pool else None,
        schema_cost=schema_cost(runs),
        notes=_notes(trace, len(traces)),
    )


def _production_trace(
    traces: Sequence[TrafficTrace], workload: Workload | None
) -> TrafficTrace | None:
    """The file that the workload names, else the largest."""
    named = (workload.prompts or workload.trace) if workload else None
    return max(
        traces,
        key=lambda t: (bool(named and PurePath(t.file).name == named.name), len(t.requests)),
        default=None,
    )


def _run_of(point: Point | None, runs: Sequence[LoadRun]) -> LoadRun | None:
    usual = [run for run in runs if run.schema_pair != "without" and run.requests["ok"].any()]
    files = point.files if point else ()
    return max(usual, key=lambda r: (r.file in files, not r.spike, len(r.requests)), default=None)


def _run_shape(run: LoadRun) -> Shape | None:
    """A closed loop has no arrivals of its own, and its warm-up can leave a prefix in the cache."""
    open_loop = run.run.request_rate or run.replay_speed
    requests = run.requests.filter("ok").with_columns(
        arrival_s=pl.col("sent_s") if open_loop else None
    )
    shape = shape_of(requests.select(REQUESTS.names()).cast(REQUESTS), run.block_tokens)
    if shape is None or run.ideal_hit_share is None:
        return shape
    curve = shape.cache_curve
    if curve is not None:
        warmed = run.ideal_hit_share - curve["hit_share"][-1]
        curve = curve.with_columns((pl.col("hit_share") + warmed).clip(0, 1))
    return replace(shape, ideal_cache_hit=run.ideal_hit_share, cache_curve=curve)


def _benchmark_shape(point: Point | None) -> Shape | None:
    if point is None or point.per_request is None:
        return None
    kept = point.per_request.filter("ok").select("input_tokens", "output_tokens", "cached_tokens")
    return shape_of(pl.concat([pl.DataFrame(schema=REQUESTS), kept], how="diagonal_relaxed"), None)


def _cache_tokens(loads: Loads, runs: Sequence[LoadRun]) -> int | None:
    """The pools of all DP ranks of the server that prefills."""
    serving = loads.serving
    infos = [*loads.replies, *(r.run.server for r in runs if r.run.server)]
    pools: list[tuple[str, float | None, int]] = [
        *((s.role, s.startup.kv_pool_tokens, s.ranks) for s in serving.servers),
        *(
            (i.settings.role, i.kv_pool_tokens, i.settings.attn_dp * i.settings.replicas)
            for i in infos
        ),
        *((window.role, window.kv_pool_tokens, window.schedulers) for window in serving.scrapes),
    ]
    sizes = (round(tokens * ranks) for role, tokens, ranks in pools if tokens and role != "decode")
    return next(sizes, None)


def schema_cost(runs: Sequence[LoadRun]) -> SchemaCost | None:
    """A grammar's work holds up its whole batch, so all of a run's requests count."""
    sides = [
        [
            run.requests.filter("ok")
            for run in runs
            if run.schema_pair == side and not run.run.invalid
        ]
        for side in ("with", "without")
    ]
    if not all(sides):
        return None
    tpot, ttft = pl.col("tpot_ms"), pl.col("ttft_ms")
    figures = (tpot.mean(), ttft.mean(), (tpot.var() / tpot.count()).alias("variance"), pl.len())
    schema, plain = (pl.concat(side).select(figures).row(0) for side in sides)
    if None in schema or None in plain:
        return None
    noise = max(3 * math.sqrt(schema[2] + plain[2]), _RUN_TO_RUN_NOISE * plain[0])
    return SchemaCost(
        requests=schema[3],
        tpot_ms=schema[0],
        plain_tpot_ms=plain[0],
        ttft_ms=schema[1],
        plain_ttft_ms=plain[1],
        beyond_noise=schema[0] - plain[0] > noise,  # a schema adds work, so a gain is noise
    )


def _notes(trace: TrafficTrace | None, traces: int) -> tuple[str, ...]:
    notes = []
    if trace and traces > 1:
        notes.append(WORDS("notes.several", traces=traces, file=trace.file))
    if trace and trace.tokens_estimated:
        notes.append(WORDS("notes.estimated"))
    return tuple(notes)
