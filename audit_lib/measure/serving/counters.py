"""What the gains of a server's counters and histograms come to, over any stretch of time."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import polars as pl
from polars import col, when

from audit_lib.evidence.benchmark import Latency

LATENCIES = {
    "ttft": "time_to_first_token_seconds",
    "itl": "inter_token_latency_seconds",
    "e2e": "e2e_request_latency_seconds",
    "queue_time": "queue_time_seconds",
}
PERCENTILES = (50, 90, 95, 99)
STATISTICS = ("mean", *(f"p{one}" for one in PERCENTILES))
TOKEN_COUNTERS = ("prompt_tokens_total", "generation_tokens_total")


def total(name: str, kind: str = "") -> pl.Expr:
    """The sum of that metric's series whose labels hold `kind`; null if there is none."""
    chosen = col("name") == name
    if kind:
        chosen &= col("labels").cast(pl.String).str.contains(kind, literal=True)
    return when(chosen.any()).then(col("value").filter(chosen).sum())


def over(top: pl.Expr | str, bottom: pl.Expr | str) -> pl.Expr:
    """A ratio that is null where there is nothing to divide by."""
    top, bottom = (col(one) if isinstance(one, str) else one for one in (top, bottom))
    return when(bottom > 0).then(top / bottom)


def counted(gains: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """A row for each group of `gains`, which has `name`, `labels`, `le` and `value`."""
    # Releases that count uncached tokens create the cached counter only at the first hit.
    no_hit_yet = total("uncached_prompt_tokens_histogram_sum") * 0
    drafts = (total(f"spec_decode_num_{n}_total") for n in ("accepted_tokens", "drafts"))
    sums = (
        gains.filter(col("le").is_null())
        .group_by(by)
        .agg(
            requests=pl.coalesce(total(f"{LATENCIES['e2e']}_count"), total("num_requests_total")),
            prompt_tokens=total("prompt_tokens_total"),
            output_tokens=total("generation_tokens_total"),
            cached_tokens=pl.coalesce(total("cached_tokens_total"), no_hit_yet),
            structured=total("num_so_requests_total"),
            retracted_requests=total("num_retracted_requests_total"),
            evicted_tokens=total("evicted_tokens_total"),
            passes=total("cuda_graph_passes_total", "mode=decode"),
            eager_passes=total("cuda_graph_passes_total", "mode=decode_none").fill_null(0),
            decoded=total("realtime_tokens_total", "mode=decode"),
            accept_length=1 + over(*drafts),
            **{
                f"{key}_mean_ms": 1000 * over(total(f"{name}_sum"), total(f"{name}_count"))
                for key, name in LATENCIES.items()
            },
        )
    )
    sums = sums.with_columns(
        cache_hit_share=over("cached_tokens", "prompt_tokens"),
        structured_share=over("structured", "requests"),
        off_graph_pass_share=over("eager_passes", "passes"),
    )
    for key in LATENCIES:
        sums = _with_percentiles(sums, gains, by, key)
    return sums


def _with_percentiles(
    sums: pl.DataFrame, gains: pl.DataFrame, by: Sequence[str], key: str
) -> pl.DataFrame:
    """As Prometheus does it, but unknown past the last bound and no more than the mean allows."""
    buckets = gains.filter(col("name") == f"{LATENCIES[key]}_bucket")
    buckets = buckets.group_by(*by, "le").agg(col("value").sum()).sort("le")
    upto, high = col("value"), col("le")
    below, low = upto.shift(fill_value=0), high.shift(fill_value=0)
    found, allowed = {}, {}
    for percentile in PERCENTILES:
        name, share = f"{key}_p{percentile}_ms", percentile / 100
        wanted = share * upto.filter(high == math.inf).first()
        within = low + (high - low) * (wanted - below) / (upto - below)
        holds = (below < wanted) & (wanted <= upto) & high.is_finite()
        found[name] = 1000 * within.filter(holds).first()
        allowed[name] = col(name).clip(upper_bound=col(f"{key}_mean_ms") / (1 - share))
    return sums.join(buckets.group_by(by).agg(**found), by, "left").with_columns(**allowed)


def latency_in(row: Mapping[str, Any], key: str) -> Latency:
    return Latency(**{one: row[f"{key}_{one}_ms"] for one in STATISTICS})
