"""The load page's tables of what clients, logs, counters and telemetry saw."""

from dataclasses import asdict
from datetime import UTC, datetime

import polars as pl
from polars import col, when

from audit_lib.present.page import Table
from audit_lib.present.pages.load import findings
from audit_lib.present.pages.load.view import View, exhibits, words


def points(view: View) -> Table | None:
    if view.rows is None:
        return None
    marks = (when(mark).then(pl.lit(mark)) for mark in ("cold", "spike"))
    named = pl.concat_str("label", "workload", separator=", ", ignore_nulls=True)
    rows = view.rows.filter("priced").with_columns(
        load=pl.concat_str("load", *marks, separator=", ", ignore_nulls=True),
        workload=when(named != "").then(named),
        failed=when(col("failed") > 0).then("failed"),
    )
    return exhibits.table(
        "points",
        rows.select(*words["points.columns"], "p95_ttft_ms", "p95_tpot_ms"),
        delivered=view.point and findings.delivered(view.point),
        workloads=rows["workload"].n_unique() > 1,
    )


def latency(view: View) -> Table | None:
    if view.point is None:
        return None
    known = {name: asdict(getattr(view.point, key)) for key, name in words["latency.names"].items()}
    rows = ({"latency": name} | figures for name, figures in known.items() if any(figures.values()))
    return exhibits.table("latency", rows, load=view.point.load)


def spike(view: View) -> Table | None:
    run = next((run for run in view.runs if run.spike), None)
    if run is None:
        return None
    phases = (
        run.requests.drop_nulls("phase")
        .group_by("phase", maintain_order=True)
        .agg(
            requests=pl.len(),
            failed=(col("status") == "failed").sum(),
            p95_ttft_ms=col("ttft_ms").quantile(0.95, "linear"),
            p95_tpot_ms=col("tpot_ms").quantile(0.95, "linear"),
        )
    )
    ttft = dict(phases.select("phase", "p95_ttft_ms").rows())
    return exhibits.table(
        "spike", phases, times=run.spike, before=ttft.get("before"), during=ttft.get("spike")
    )


def episodes(view: View) -> Table | None:
    rows = [
        {
            "server": server.name,
            "episode": episode.number,
            "kind": episode.kind,
            "started": f"{datetime.fromtimestamp(max(0, episode.whole.start_s), UTC):%H:%M:%S}",
            "seconds": episode.whole.duration_s,
            "drain_s": episode.drain_s,
            "concurrency": episode.steady.in_flight,
            "input_tokens_per_s": episode.whole.input_tokens_per_s,
            "output_tokens_per_s": episode.whole.output_tokens_per_s,
            "steady_output_tokens_per_s": episode.steady.output_tokens_per_s,
            "batch": episode.steady.batch,
            "queue": round(episode.steady.queue or 0.0, 2),
            "kv_share": episode.steady.kv_share,
            "cache_hit_share": episode.whole.cache_hit_share,
            "accept_length": episode.steady.accept_length,
            "step_ms": episode.steady.step_ms,
            "at_cap_share": episode.steady.at_cap_share if episode.steady.cap else None,
            "kv_limited_share": episode.steady.kv_limited_share,
            "retractions": episode.whole.retractions,
        }
        for server in view.serving.servers
        for episode in server.loaded
    ]
    servers = len({row["server"] for row in rows}) > 1
    return exhibits.table("episodes", rows, count=len(rows), servers=servers)


def counters(view: View) -> Table | None:
    if view.scrape is None:
        return None
    rows = (
        {
            "files": ", ".join(window.files[:1] + window.files[1:][-1:]),
            "seconds": window.duration_s or None,
            "requests": window.requests,
            "prompt_tokens": window.prompt_tokens,
            "output_tokens": window.output_tokens,
            "cache_hit_share": window.cache_hit_share,
            "mean_ttft_ms": window.ttft.mean,
            "mean_itl_ms": window.itl.mean,
            "mean_queue_ms": window.queue_time.mean,
            "batch": window.batch,
            "queue": window.queue and window.queue * window.schedulers,
            "kv_share": window.kv_share,
            "retracted_requests": window.retracted_requests,
            "evicted_tokens": window.evicted_tokens,
        }
        for window in view.serving.scrapes
    )
    return exhibits.table("counters", rows, counted=findings.counted(view.scrape))


def gpus(view: View) -> Table | None:
    use = view.serving.gpus
    if use is None:
        return None
    rows = (
        {
            "device": device.device,
            "utilisation_share": device.utilisation,
            "memory_activity_share": device.memory_activity,
            "sm_activity_share": device.sm_activity,
            "tensor_activity_share": device.tensor_activity,
            "peak_memory_gib": device.peak_memory_mib and device.peak_memory_mib / 1024,
            "power_w": device.power_w,
            "throttled_share": device.throttled_share,
            "samples": device.samples,
            "whole_file_share": device.whole_file_utilisation,
        }
        for device in use.devices
    )
    return exhibits.table("gpus", rows, utilisation=findings.utilisation(use), window=use.window)
