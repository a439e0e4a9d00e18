"""The fleet's figures over any group of periods, from what its series add up to."""

from collections.abc import Sequence

import polars as pl
from polars import col

from audit_lib.measure.history.amounts import Amounts
from audit_lib.measure.history.held import HELD
from audit_lib.measure.serving.counters import (
    LATENCIES,
    STATISTICS,
    TOKEN_COUNTERS,
    counted,
    over,
    total,
)
from audit_lib.measure.serving.scrapes import QUEUES

# Both pools of a PD deployment count every request. These are taken from the one that prefills.
_OF_PREFILL = "^(?:prompt_tokens|cached_tokens|uncached_prompt|cache_hit|evicted_tokens)"


def fleet_figures(amounts: Amounts, groups: pl.DataFrame) -> pl.DataFrame:
    """A row for each `group` that `groups` puts a `period` in, in that order."""
    series = amounts.series.join(groups, "period")
    prefills = col("role") == "prefill"
    roles = set(series["role"].unique())
    counts = pl.lit(True)
    if {"prefill", "decode"} <= roles:
        is_input = col("name").cast(pl.String).str.contains(_OF_PREFILL)
        counts = pl.when(is_input).then(col("role") != "decode").otherwise(~prefills)
    waiting = series.filter(prefills).group_by("group").agg(prefill_queued=_mean("queued"))
    seconds = amounts.periods.join(groups, "period").group_by("group").agg(col("seconds").sum())
    up = _serving(amounts).join(groups, "period").group_by("group").agg(up_s=col("seconds").sum())
    rows = _figures(series.filter(counts), seconds, ["group"]).join(up, "group", "left")
    rows = rows.join(waiting, "group", "left").with_columns(
        servers=(col("up_s") / col("seconds")).fill_null(1)
    )
    return rows.sort("group")


def worker_figures(amounts: Amounts, since_s: float) -> pl.DataFrame:
    """A row for each DP rank of each server. SGLang counts tokens for a whole server only."""
    series, up = (one.filter(col("period") >= since_s) for one in (amounts.series, amounts.up))
    seconds = up.group_by("server").agg(col("seconds").sum())
    servers = _figures(series, seconds, ["server"])
    ranks = series.group_by("server", "role", "rank").agg(
        **{key: _mean(name) for key, name in QUEUES.items()},
        kv_share=_mean("token_usage"),
        **{name: _mean(name) for name in HELD},
    )
    whole = servers.select("server", "seconds", "output_tokens_per_s", "cache_hit_share")
    names = col("server", "role", "rank").cast(pl.String)
    return ranks.join(whole, "server").with_columns(names).sort("server", "rank")


def _serving(amounts: Amounts) -> pl.DataFrame:
    """A server's further nodes, and a panel's totals, have gauges but count no tokens."""
    counting = amounts.series.filter(col("name").is_in(TOKEN_COUNTERS)).select("server")
    return amounts.up.join(counting, "server", "semi") if len(counting) else amounts.up


def _mean(name: str) -> pl.Expr:
    return over(total(name), col("seconds").filter(col("name") == name).sum())


def _figures(series: pl.DataFrame, seconds: pl.DataFrame, by: Sequence[str]) -> pl.DataFrame:
    """Where only a panel's percentile or share was sent, its mean over the time stands in."""
    sent = {
        f"{key}_{statistic}_ms": 1000 * _mean(f"{name}:{statistic}")
        for key, name in LATENCIES.items()
        for statistic in STATISTICS
    }
    sent["cache_hit_share"] = _mean("cache_hit_share")
    drafting = (col("name") == "spec_accept_length") & (col("value") >= col("seconds"))
    sent["accept_length"] = over(*(col(one).filter(drafting).sum() for one in ("value", "seconds")))
    gauges = (
        series.filter(col("le").is_null())
        .group_by(by)
        .agg(
            *(value.alias(f"sent_{name}") for name, value in sent.items()),
            **{key: total(name) for key, name in QUEUES.items()},
            **{name: _mean(name) for name in HELD},
            kv_share=_mean("token_usage"),
            kv_pool_tokens=_mean("max_total_num_tokens"),
            schedulers=col("seconds").filter(col("name") == QUEUES["running"]).sum(),
        )
    )
    rows = seconds.join(counted(series, by), by, "left").join(gauges, by, "left")
    return rows.with_columns(
        *(pl.coalesce(name, f"sent_{name}") for name in sent),
        col(*QUEUES, "schedulers") / col("seconds"),
        output_tokens_per_s=col("output_tokens") / col("seconds"),
        input_tokens_per_s=col("prompt_tokens") / col("seconds"),
        requests_per_s=col("requests") / col("seconds"),
    ).drop("^sent_.*$")
