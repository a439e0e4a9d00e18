"""Sums accounted lines over a stretch of time."""

from dataclasses import replace

import numpy as np
import polars as pl
from numpy.typing import NDArray
from polars import col, when

from audit_lib.measure.serving.load import Load, Step
from audit_lib.measure.serving.results import Server
from audit_lib.measure.serving.spans import PHASES
from audit_lib.measure.serving.windows import size_class

Floats = NDArray[np.float64]

_AMOUNTS = (*PHASES, "busy_s", "decoding", "output_tokens", "new_tokens", "cached_tokens")
HANDOVER_QUEUES = ("bootstrap_queue", "inflight_queue", "prealloc_queue", "transfer_queue")
_TIMELINE_BINS = 150
_PIECE = 250_000
_FEWEST_WINDOWS = 3
# Of the busiest bin's input. Below it, a hit rate is that of health checks.
_NEGLIGIBLE = 0.05


def load_between(lines: pl.LazyFrame, server: Server, start_s: float, end_s: float) -> Load:
    seconds, ranks = end_s - start_s, server.ranks_logged
    scale = server.ranks / ranks
    inside = (col("end_s").clip(None, end_s) - col("start_s").clip(start_s)) / col("busy_s")
    lines = lines.filter(col("end_s") > start_s, col("start_s") < end_s)
    part = lines.with_columns(col(_AMOUNTS) * inside.clip(0, 1))
    levels = _levels(server)
    sums = (
        part.select(**_sums(server), **levels).collect().row(0, named=True)
        if server.accounted
        else {}
    )
    stretch = Load(
        source="log", start_s=start_s, duration_s=seconds, schedulers=server.ranks, observed=True
    )
    if not sums.get("ranks"):
        return replace(stretch, queue=0, idle_share=1)
    rank_seconds = max(seconds * ranks, sums["busy_s"])
    shares = {phase: sums[phase] / rank_seconds for phase in PHASES}
    prompt, passes = sums["new_tokens"] + sums["cached_tokens"], sums["passes"]
    events = server.retracted.filter(col("time_s").is_between(int(start_s), end_s))
    edges = np.linspace(start_s, end_s, int(np.clip(seconds / 2, 1, 2000)) + 1)
    # A window is counted whole or not at all, so a stretch of one or two says little.
    sampled_enough = sums["windows"] >= _FEWEST_WINDOWS * sums["ranks"]
    return replace(
        stretch,
        requests=None if sums["chunked"] else scale * sums["new_requests"],
        prompt_tokens=scale * prompt,
        output_tokens=scale * sums["output_tokens"] if sampled_enough else None,
        in_flight=server.ranks * sums["in_flight_s"] / rank_seconds,
        peak_in_flight=max(scale * float(in_flight(lines, edges).max()), sums["most"] or 0),
        cap=server.max_running_requests,
        queue=sums["queue_s"] / rank_seconds,
        cache_hit_share=sums["cached_tokens"] / prompt if prompt else None,
        steps=_steps(part, sums["ranks"], seconds),
        prefill_share=shares["prefill"],
        decode_share=sum(share for phase, share in shares.items() if phase.startswith("decode")),
        idle_share=max(0, 1 - sum(shares.values())),
        on_graph_share=shares["decode_on_graph"],
        off_graph_share=shares["decode_off_graph"],
        queued_share=sums["queued_s"] / rank_seconds,
        at_cap_share=sums["at_cap_s"] / rank_seconds,
        kv_limited_share=sums["kv_limited_s"] / rank_seconds,
        prefill_stall_share=sums["stall_s"] / rank_seconds,
        prefill_passes=round(passes / ranks),
        requests_per_prefill=sums["new_requests"] / passes if passes else None,
        tokens_per_prefill=sums["new_tokens"] / passes if passes else None,
        retractions=len(events),
        retracted_tokens=int(events["tokens"].sum()) if events["tokens"].count() else None,
        **{name: sums[name] for name in levels},
    )


def _sums(server: Server) -> dict[str, pl.Expr]:
    busy, prefill = col("busy_s"), ~col("decode")
    chunk = server.startup.chunked_prefill_size or 0
    full_chunk = col("new_tokens") >= (0.9 * chunk if chunk > 0 else np.inf)
    return {name: col(name).sum() for name in (*_AMOUNTS, "new_requests")} | {
        "passes": prefill.sum(),
        "windows": col("decode").sum(),
        "ranks": col("rank").n_unique(),
        # A request that is cut into chunks is counted again with each.
        "chunked": full_chunk.sum() > 0.02 * prefill.sum(),
        "most": col("in_flight").max(),
        "in_flight_s": (busy * col("in_flight")).sum(),
        "queue_s": (busy * col("queue")).sum(),
        "queued_s": (busy * (col("queue") > 0)).sum(),
        "at_cap_s": (busy * col("at_cap")).sum(),
        "kv_limited_s": (busy * col("kv_limited")).sum(),
        "stall_s": (col("prefill") * (col("running") > 0)).sum(),
    }


def _levels(server: Server) -> dict[str, pl.Expr]:
    busy, decoding = col("busy_s"), col("busy_s") - col("prefill")
    own_kv = col("decode") & (col("running") > 0) & (col("kv_tokens") > 0)
    if server.role == "decode":
        own_kv &= col("queue") + col("handover_queue").fill_null(0) == 0
    accept_length = _mean(col("accept_length"), col("batch"))
    step_ms = _mean(col("step_ms"), col("decoding") / col("step_ms"))
    return {
        "batch": _mean(col("batch"), decoding),
        "peak_batch": when("decode").then("running").max(),
        **{name: _mean(col(name), busy) for name in HANDOVER_QUEUES},
        "prealloc_share": _mean(col("prealloc_usage"), busy),
        "kv_share": _mean(col("kv_usage"), busy),
        "peak_kv_share": col("kv_usage").max(),
        "peak_other_pool_share": col("other_pool_usage").max(),
        "request_tokens": _mean(when(own_kv).then(col("kv_tokens") / col("running")), busy),
        "accept_length": accept_length,
        "token_ms": step_ms / when(accept_length > 0).then(accept_length).otherwise(1),
    }


def _mean(value: pl.Expr, weight: pl.Expr) -> pl.Expr:
    return ((value * weight).sum() / (weight * value.is_not_null()).sum()).fill_nan(None)


def _steps(lines: pl.LazyFrame, ranks: int, seconds: float) -> tuple[Step, ...]:
    closing = col("decode")
    sizes = (
        lines.filter(col("step_ms") > 0, ~(closing & col("switched")))
        .group_by("graph", size_class().alias("size"))
        .agg(
            batch=when(closing).then("batch").median(),
            step_ms=when(closing).then("step_ms").median(),
            accept_length=col("accept_length").mean(),
            seconds=col("decoding").sum() / ranks,
            lines=closing.sum(),
            measured=col("measured").any(),
        )
        .filter(col("lines") > 0)
        .sort("graph", "size", descending=[True, False])
        .collect()
    )
    return tuple(
        Step(**row, share=row["seconds"] / seconds) for row in sizes.drop("size").to_dicts()
    )


def spread(lines: pl.LazyFrame, edges: Floats, **amounts: pl.Expr) -> pl.DataFrame:
    """Each line's amounts, spread evenly over its busy time and summed between the edges."""
    totals = np.zeros((len(edges), len(amounts)))
    known = {f"of_{name}": amount.fill_null(0).cast(pl.Float64) for name, amount in amounts.items()}
    for piece in lines.select("rank", "start_s", "end_s", **known).collect_batches(
        chunk_size=_PIECE
    ):
        for rank in piece.partition_by("rank"):
            ends, each = rank["end_s"].to_numpy(), rank.select(list(known)).to_numpy()
            at = np.searchsorted(ends, edges).clip(0, len(ends) - 1)
            starts = rank.select(pl.max_horizontal("start_s", col("end_s").shift())).to_series()
            length = np.maximum(ends[at] - starts.to_numpy()[at], 1e-9)
            ahead = ((ends[at] - edges) / length).clip(0, 1)
            totals += each.cumsum(axis=0)[at] - ahead[:, None] * each[at]
    return pl.DataFrame(np.diff(totals, axis=0).clip(0), list(amounts), orient="row")


def in_flight(lines: pl.LazyFrame, edges: Floats) -> Floats:
    """Mean requests running or waiting on the logged ranks, between the edges."""
    held = spread(lines, edges, held=col("busy_s") * col("in_flight"))
    return np.asarray(held.to_series().to_numpy() / np.diff(edges))


def timeline(lines: pl.LazyFrame, server: Server, start_s: float, end_s: float) -> pl.DataFrame:
    bins = int(np.clip((end_s - start_s) / server.resolution_s, 1, _TIMELINE_BINS))
    edges = np.linspace(start_s, end_s, bins + 1)
    busy, ranks, width = col("busy_s"), server.ranks_logged, (end_s - start_s) / bins
    levels = {name: busy * col(name) for name in ("running", "queue", "kv_usage")}
    table = spread(lines, edges, **{name: col(name) for name in _AMOUNTS}, **levels)
    ends = [episode.whole.end_s for episode in server.loaded]
    following = pl.Series(np.searchsorted(ends, edges[:-1]).clip(0, len(ends) - 1) + 1)
    prompt, per_second = col("new_tokens") + col("cached_tokens"), server.ranks / ranks / width
    return table.select(
        *(col(phase) / ranks for phase in PHASES),
        no_demand=(width - busy / ranks).clip(0),
        time_s=pl.Series(edges[:-1]),
        seconds=pl.lit(width),
        episode=when(busy > 0).then(following),
        output_tokens_per_s=col("output_tokens") * per_second,
        input_tokens_per_s=prompt * per_second,
        batch=col("running") / ranks / width,
        queue=col("queue") / ranks / width,
        kv_share=col("kv_usage") / ranks / width,
        cache_hit_share=when(prompt > _NEGLIGIBLE * prompt.max()).then(
            col("cached_tokens") / prompt
        ),
    )
