"""The `loads` table."""

from collections.abc import Iterator
from typing import Any

import polars as pl

from audit_lib.measure.cost import cost_per_million, gpu_seconds_per_million
from audit_lib.measure.loads.activity import from_log, with_gauges
from audit_lib.measure.loads.joined import Loads, within_run
from audit_lib.measure.loads.limits import Limits
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.points import Point, good_share, meets_targets
from audit_lib.measure.serving import Episode, Load, Server
from audit_lib.measure.serving.stretches import HANDOVER_QUEUES
from audit_lib.roadmap.study import Study
from audit_lib.tables import schema_of

Row = dict[str, Any]

_OF_POINT = """
    label workload tokens cold spike invalid gpus concurrency request_rate repeats duration_s
    requests mean_input_tokens mean_output_tokens input_tokens_per_s output_tokens_per_s
    steady_output_tokens_per_s load_factor failed
"""
_OF_ANY_LOAD = "source duration_s in_flight input_tokens_per_s output_tokens_per_s"
_OF_SCHEDULER = "batch peak_batch queue kv_share cache_hit_share accept_length step_ms"
_PHASES = "prefill_share decode_share idle_share unexplained_share off_graph_share"
_NOT_A_POINT = {"priced": False, "operating": False, "in_main_sweep": False}


def rows(study: Study, variant: str) -> pl.DataFrame | None:
    return loads_frame(study.measured(variant))


def loads_frame(measured: Measurements) -> pl.DataFrame | None:
    found = [row | {"currency": measured.variant.currency} for row in _load_rows(measured.loads)]
    if not found:
        return None
    kinds = schema_of("loads")
    columns = {name: [row.get(name) for row in found] for name in kinds}
    start = pl.from_epoch((pl.col("start").cast(pl.Float64) * 1000).cast(pl.Int64), "ms")
    frame = pl.DataFrame(columns, strict=False).with_columns(start=start)
    return frame.select(pl.col(name).cast(kind) for name, kind in kinds.items())


def _load_rows(loads: Loads) -> Iterator[Row]:
    """Each point, followed by what else saw it; then the episodes and scrapes of other loads."""
    episodes: set[tuple[str, int]] = set()
    for point in loads.points:
        workers = loads.at(point)
        yield _of_point(loads, point)
        judged = [(one.server, one.server.main) for one in workers if one.server]
        alone = point.origin == "log" and len(workers) == 1 and not point.load_factor
        repeats = [(s, within_run(e, point)) for s, e in loads.episodes.get(point, ())[1:]]
        listed = set()
        for server, episode in (*judged, *repeats):
            if episode and (key := (server.name, episode.number)) not in listed:
                listed.add(key)
                yield from () if alone else [_of_episode(server, episode) | {"point": point.id}]
        episodes |= listed
    for server in loads.logged.servers:
        others = (one for one in server.loaded if (server.name, one.number) not in episodes)
        yield from (_of_episode(server, episode) for episode in others)
    for scrape in loads.logged.scrapes:
        covered = [point.id for point, one in loads.scrapes.items() if one is scrape]
        yield _of_scrape(scrape) | {"point": covered[0] if len(covered) == 1 else None}


def _of_point(loads: Loads, point: Point) -> Row:
    worker = loads.at(point)[0]
    prefilling = (one.activity.cache_hit_share for one in loads.at(point) if one.role != "decode")
    return {
        **_of_scheduler(worker.activity, worker.limits, worker.episode),
        **_named(point, _OF_POINT),
        **_of_latencies(point),
        "point": point.id,
        "load": point.load,
        "source": point.origin,
        "priced": True,
        "operating": point is loads.operating,
        "chosen_because": loads.why if point is loads.operating else None,
        "in_main_sweep": point in loads.sweep,
        "tokens_per_s": point.rate(),
        "gpu_seconds_per_million": gpu_seconds_per_million(point.gpus, point.rate()),
        "price_per_gpu_hour": loads.setup.price,
        "cost_per_million": cost_per_million(point.gpus, loads.setup.price, point.rate()),
        "user_tokens_per_s": point.user_tokens_per_s,
        "meets_targets": meets_targets(point, loads.targets),
        "good_share": good_share(point, loads.targets),
        "server": worker.server.name if worker.server and worker.episode else None,
        "files": ", ".join(point.files),
        "start": next(iter(point.starts_s), None),
        "in_flight": point.achieved_concurrency,
        "cache_hit_share": next(prefilling, point.cache_hit_share),
    }


def _of_episode(server: Server, episode: Episode) -> Row:
    limits = Limits(server.ranks, server.max_running_requests, server.startup.kv_pool_tokens)
    load = from_log(server, episode)
    return {
        **_of_scheduler(load, limits, episode),
        **_named(load, _OF_ANY_LOAD),
        **_NOT_A_POINT,
        "server": server.name,
        "files": ", ".join(server.files),
        "cold": episode.kind == "cold",
        "gpus": server.gpus,
        "start": load.start_s,
        "steady_output_tokens_per_s": episode.steady.output_tokens_per_s,
    }


def _of_scrape(scrape: Load) -> Row:
    limits = Limits(scrape.schedulers, pool_tokens=round(scrape.kv_pool_tokens or 0) or None)
    counted = Load(source="metrics", batch=scrape.batch, accept_length=scrape.accept_length)
    return {
        **_of_scheduler(with_gauges(counted, scrape, limits, alone=True), limits, None),
        **_named(scrape, f"{_OF_ANY_LOAD} mean_input_tokens mean_output_tokens"),
        **_of_latencies(scrape),
        **_NOT_A_POINT,
        "files": ", ".join(scrape.files),
        "start": scrape.start_s or None,
        "duration_s": scrape.duration_s or None,
        "requests": None if scrape.requests is None else round(scrape.requests),
        "in_flight": scrape.running and scrape.in_flight,
    }


def _of_latencies(seen: Point | Load) -> Row:
    tpot = seen.tpot if isinstance(seen, Point) else None
    return {
        "mean_ttft_ms": seen.ttft.mean,
        "p95_ttft_ms": seen.ttft.p95,
        "mean_tpot_ms": tpot and tpot.mean,
        "p95_tpot_ms": tpot and tpot.p95,
        "median_itl_ms": seen.itl.p50,
        "mean_e2e_ms": seen.e2e.mean,
    }


def _of_scheduler(load: Load, limits: Limits, episode: Episode | None) -> Row:
    return {
        **_named(load, _OF_SCHEDULER),
        **{name: getattr(load, name) for name in HANDOVER_QUEUES},
        **(_named(load, _PHASES) if load.timed or episode else {}),
        **(_named(load, "at_cap_share kv_limited_share") if load.queue is not None else {}),
        "episode": episode and episode.number,
        "scheduler_source": None if load.source == "none" else load.source,
        "schedulers": limits.schedulers,
        "cap": limits.cap,
        "largest_graph": max(limits.graphs, default=None),
        "kv_pool_tokens": limits.pool_tokens,
        "retractions": round(load.retractions) if load.observed else None,
    }


def _named(seen: Point | Load, columns: str) -> Row:
    return {name: getattr(seen, name) for name in columns.split()}
