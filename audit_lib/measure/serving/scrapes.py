"""Differences between /metrics scrapes, within one life of a server."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from itertools import pairwise
from typing import Any

import polars as pl
from polars import col

from audit_lib.evidence.benchmark.values import ratio
from audit_lib.evidence.metrics import COUNTER, Metrics
from audit_lib.measure.serving.counters import LATENCIES, counted, latency_in, total
from audit_lib.measure.serving.lives import Life, lives_in, samples_of
from audit_lib.measure.serving.load import Load
from audit_lib.words import Words

WORDS = Words(__file__)

FULL = 0.9
"""The share of the cap or of the KV pool at which it counts as reached."""
QUEUED = 0.1
"""Requests count as waiting once they are this share of the batch, and at least one."""
QUEUES = {"running": "num_running_reqs", "queue": "num_queue_reqs"}


def measure_scrapes(files: Sequence[Metrics]) -> tuple[tuple[Load, ...], list[str]]:
    """A file of many scrapes is a window of its own; files of one are paired with each other."""
    groups = lives_in(files)
    runs, notes = [], []
    for lives in groups:
        runs += [run for life in lives for run in _runs(life)]
        paired = lives is groups[-1] and all(len(life) > 1 for life in lives)
        if len(lives) > 1 and not paired:
            notes.append(WORDS("scrapes.lives"))
    windows = sorted(_windows(runs), key=lambda w: (w.since_start, -(w.output_tokens or 0)))
    if windows and windows[0].since_start:
        notes.append(WORDS("scrapes.single"))
    return tuple(windows), notes


def window_from(row: Mapping[str, Any], workers: int) -> Load:
    """From a row of `counted` with the gauges. `workers` are the processes of a DP rank."""
    derived = {
        "source": "metrics",
        "in_flight": row["running"] and row["running"] + (row["queue"] or 0),
        "queue": ratio(row["queue"], row["schedulers"]),
        **{key: latency_in(row, key) for key in LATENCIES},
        # Every TP rank adds to this one series.
        "evicted_tokens": ratio(row["evicted_tokens"], workers),
        "held_by_rank": tuple(row.get("held_by_rank") or ()),
        "batch": ratio(ratio(row["decoded"], row["accept_length"] or 1), row["passes"]),
    }
    given = {name: value for name, value in {**row, **derived}.items() if value is not None}
    return Load(**{one.name: given[one.name] for one in fields(Load) if one.name in given})


def _runs(life: Life) -> list[Life]:
    """Where one file's counters equal the next one's, a step of a sweep ended."""
    runs = [[life[0]]]
    for before, after in pairwise(life):
        idle = before.file is not after.file and before.progress == after.progress
        if idle and before.running <= 1:
            runs.append([])
        runs[-1].append(after)
    return [run for run in runs if len(run) > 1] or runs[-1:]


def _windows(runs: Sequence[Life]) -> list[Load]:
    if not runs:
        return []
    samples = samples_of(runs).with_columns(last=col("place").max().over("life"))
    figures = _gauges(samples).join(counted(_gains(samples), ["life"]), "life", "left")
    figures = figures.with_columns(accept_length=pl.coalesce("accepted", "accept_length"))
    return [_window(runs[row["life"]], row) for row in figures.sort("life").to_dicts()]


def _window(run: Life, row: Mapping[str, Any]) -> Load:
    first, last = run[0], run[-1]
    known = {
        "files": tuple(dict.fromkeys(scrape.file.file for scrape in run)),
        "engine": last.file.engine,
        "role": last.marks["role"],
        "since_start": len(run) == 1,
        "scrapes": len(run),
        "start_s": first.time_s,
        "duration_s": last.time_s - first.time_s if last.time_s and first.time_s else 0,
    }
    return window_from({**row, **known}, last.file.workers)


def _gains(samples: pl.DataFrame) -> pl.DataFrame:
    """A series that is missing from the first scrape had not yet been raised."""
    series = ["life", "rank", "name", "labels", "le"]
    before = samples.filter(col("place") == 0, col("last") > 0).select(*series, before="value")
    after = samples.filter(col("place") == col("last"))
    after = after.filter(col("name").cast(pl.String).str.contains(COUNTER))
    both = after.join(before, series, "left", nulls_equal=True)
    return both.with_columns(col("value") - col("before").fill_null(0))


def _gauges(samples: pl.DataFrame) -> pl.DataFrame:
    """Gauges keep their last values when a server goes idle, so the outer scrapes say nothing."""

    def in_use(name: str) -> pl.Expr:
        return col("value").filter(col("name") == name, col("value") > 0).mean()

    scrapes = samples.group_by("life", "place", "last").agg(
        **{key: total(name) for key, name in QUEUES.items()},
        kv_share=col("value").filter(col("name") == "token_usage").mean(),
        accepted=in_use("spec_accept_length"),
        kv_pool_tokens=in_use("max_total_num_tokens"),
        schedulers=col("rank").filter(col("name") == QUEUES["running"]).n_unique().clip(1),
    )
    later = (col("place") > 0) | (col("last") == 0)
    busy = (col("running") > 0) | (col("queue").fill_null(0) > 0)  # A prefill server runs none.
    loaded = later & ((col("place") < col("last")) | (col("last") == 0)) & busy
    ranks = (
        samples.filter(col("name").is_in([QUEUES["running"], QUEUES["queue"]]))
        .join(scrapes.filter(loaded), ["life", "place"], "semi")
        .group_by("life", "rank")
        .agg(held=col("value").sum() / col("place").n_unique())
        .group_by("life")
        .agg(held_by_rank=col("held").sort_by("rank"))
    )
    means = scrapes.group_by("life").agg(
        col(*QUEUES, "kv_share").filter(loaded).mean(),
        col("accepted").filter(later).mean(),
        col("kv_pool_tokens", "schedulers").sort_by("place").last(),
        loaded_scrapes=loaded.sum(),
    )
    return means.join(ranks, "life", "left")
