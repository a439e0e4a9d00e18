"""Hours to months of a deployment's metrics: demand, cost, latency and limits over time."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import polars as pl
from polars import col

from audit_lib.evidence.benchmark import Benchmark
from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.metrics import Metrics
from audit_lib.measure.history import remarks
from audit_lib.measure.history.amounts import HOUR_S, Amounts, amounts_of
from audit_lib.measure.history.figures import fleet_figures, worker_figures
from audit_lib.measure.history.held import STRAINED, with_held, with_output
from audit_lib.measure.history.result import History
from audit_lib.measure.history.shift import find_shift
from audit_lib.measure.history.size import Size, size_of
from audit_lib.measure.history.streams import Streams, streams_of
from audit_lib.measure.serving.scrapes import window_from
from audit_lib.measure.setup import Setup
from audit_lib.params.cost import Demand

__all__ = ["History", "measure_history"]

_MOST_OF_A_DAY_S = 20 * HOUR_S
_LEVELS, _FEWEST_PERIODS, _SMALLEST_BATCH = 4, 3, 2
_AS_BUSY = 0.95
_ADD_UP = """
    requests prompt_tokens output_tokens cached_tokens retracted_requests evicted_tokens running
    queue schedulers
"""


def measure_history(evidence: Evidence, setup: Setup) -> History | None:
    """None without a query's results or an hour of scrapes; beside a benchmark, a day of them."""
    files = evidence.of(Metrics)
    shortest_s = _MOST_OF_A_DAY_S if evidence.of(Benchmark) else HOUR_S
    streams = streams_of(files, shortest_s, _model_names(setup)) if files else None
    if streams is None:
        return None
    cap = setup.settings.cap_per_rank if setup.settings else None
    summed = _summed_schedulers(streams.samples, setup)
    samples, plateau = with_held(with_output(streams.samples), cap and cap * summed)
    amounts = amounts_of(samples, streams.restarts)
    if amounts is None:
        return None
    used = set(samples["file"].unique())
    files = [file for file in files if file.file in used]
    periods = _periods(amounts)
    hourly = amounts.period_s == HOUR_S
    shift = find_shift(periods) if hourly else None
    since_s = shift.start_s if shift else 0
    workers = worker_figures(amounts, since_s)
    roles = set(workers["role"])
    size = size_of(_most_at_once(periods), "decode" in roles, _ranks(files, workers), setup)
    known = {
        "files": tuple(file.file for file in files),
        "engine": files[0].engine,
        "role": next(role for role in ("decode", "unified", "prefill") if role in roles),
        "cap": plateau and round(plateau / summed),
    }
    judged = periods.filter(col("period") >= since_s)
    processes = max(file.workers for file in files)
    rows = _windows(amounts, judged, size, summed)
    overall, busiest, *lighter = (window_from(row | known, processes) for row in rows)
    history = History(
        files=overall.files,
        period_s=amounts.period_s,
        zoned=all(file.zoned for file in files),
        size=size,
        periods=periods.with_columns(copies=col("servers") if size.copies else 1.0),
        workers=workers,
        events=_events(amounts, streams),
        shift=shift,
        overall=overall,
        busiest=busiest,
        lighter=tuple(lighter),
        demand=_demand(periods, size) if hourly else None,
        doubts=(*streams.doubts, *filter(None, [size.doubt])),
        notes=(),
    )
    doubts = (*history.doubts, *remarks.doubts(history, amounts))
    return replace(history, doubts=doubts, notes=tuple(remarks.notes(history)))


def _model_names(setup: Setup) -> list[str]:
    args = setup.settings.args if setup.settings else {}
    return [str(args[key]) for key in ("served_model_name", "model_path") if args.get(key)]


def _summed_schedulers(samples: pl.DataFrame, setup: Setup) -> int:
    """A query may add up the DP ranks and the replicas that the settings show."""
    settings = setup.settings
    if not (settings and settings.args) or samples["rank"].n_unique() > 1:
        return 1
    whole = samples["server"].n_unique() == 1 and settings.role == "unified"
    copies = max(1, (setup.gpus or 0) // settings.gpus) if whole else 1
    return settings.attn_dp * settings.replicas * copies


def _periods(amounts: Amounts) -> pl.DataFrame:
    """A period that was seen for much less than the others could pass for the peak."""
    whole = amounts.periods.filter(col("seconds") >= col("seconds").max() / 2)
    rows = fleet_figures(amounts, whole.select("period", group="period"))
    time = pl.from_epoch(col("period").cast(pl.Int64))
    return rows.rename({"group": "period"}).with_columns(time=time)


def _most_at_once(periods: pl.DataFrame) -> int:
    """In a rolling restart, old and new servers overlap for part of a period."""
    return max(1, int(periods.select(col("servers").max() + 0.4).item()))


def _ranks(files: Sequence[Metrics], workers: pl.DataFrame) -> int | None:
    """Most series come from one TP rank only, so a count of one tells nothing."""
    processes = max(file.workers for file in files)
    return processes * workers["rank"].n_unique() if processes > 1 else None


def _windows(
    amounts: Amounts, periods: pl.DataFrame, size: Size, summed: int
) -> list[dict[str, Any]]:
    """All periods, the busiest, then groups of periods by rising load."""
    work = col("output_tokens_per_s", "input_tokens_per_s", "running")
    rate = col("output_tokens_per_s")
    # Where a limit flattens the peak, the period to judge is one in which it binds.
    at_a_limit = (STRAINED & (rate >= _AS_BUSY * rate.max())).fill_null(False)
    busiest = periods.sort(
        at_a_limit, work, descending=True, nulls_last=True, maintain_order=True
    ).head(1)
    batch = col("running") / col("schedulers") / summed
    loaded = periods.filter(batch >= _SMALLEST_BATCH, col("output_tokens_per_s") > 0)
    # The heaviest level is left to the busiest period.
    levels = loaded.with_columns(level=(batch / batch.max() * (_LEVELS + 1)).ceil()).sort("level")
    lighter = levels.filter(col("level") <= _LEVELS).partition_by("level")
    parts = [periods, busiest, *(part for part in lighter if len(part) >= _FEWEST_PERIODS)]
    groups = pl.concat(part.select("period", group=n) for n, part in enumerate(parts))
    rows = fleet_figures(amounts, groups)
    if size.copies:
        rows = rows.with_columns(col(_ADD_UP.split()) / col("servers"))
    return rows.with_columns(
        start_s=pl.Series([part["period"].min() for part in parts]),
        duration_s="seconds",
        schedulers=summed * col("schedulers").fill_null(1).round().clip(1).cast(pl.Int64),
        loaded_scrapes=(col("seconds") / amounts.step_s + 0.49).round().cast(pl.Int64)
        * (col("running") != 0),
        at_cap_share="at_cap",
        kv_limited_share="pool_full",
        observed=col("at_cap").is_not_null() & col("pool_full").is_not_null(),
    ).to_dicts()


def _demand(hours: pl.DataFrame, size: Size) -> Demand | None:
    rates = hours["output_tokens_per_s"].drop_nulls().clip(0)
    if len(rates) * HOUR_S < _MOST_OF_A_DAY_S or not rates.sum():
        return None
    today = round(hours.tail(24).select(col("servers").max()).item()) if size.copies else 1
    stated = {"hourly_output_tokens_per_s": rates.to_list(), "replicas": max(1, today)}
    return Demand.model_validate(stated)


def _events(amounts: Amounts, streams: Streams) -> pl.DataFrame:
    """A `gap` is a time without any server's samples, and `unseen` one without this server's."""
    seen, slack_s = amounts.seen, 2 * amounts.step_s
    first, last = col("start_s").min(), col("end_s").max()
    lives = seen.group_by("server").agg(first, last)
    away = seen.select("server", start_s="end_s", end_s=col("start_s").shift(-1).over("server"))
    away = away.drop_nulls().filter(col("end_s") - col("start_s") > slack_s)
    away = away.filter(~col("start_s").is_in(_near(amounts.gaps["start_s"], away, slack_s)))
    kinds = {
        "restart": streams.restarts.select("server", start_s="time_s"),
        "gap": amounts.gaps,
        "unseen": away,
        "start": lives.filter(col("start_s") > first + slack_s).drop("end_s"),
        "stop": lives.filter(col("end_s") < last - slack_s).select("server", start_s="end_s"),
    }
    rows = pl.concat([one.with_columns(kind=pl.lit(k)) for k, one in kinds.items()], how="diagonal")
    return rows.sort("start_s", "kind", col("server").cast(pl.String)).select(
        "kind",
        col("server").cast(pl.String),
        time=pl.from_epoch(col("start_s").cast(pl.Int64)),
        seconds=col("end_s") - col("start_s"),
    )


def _near(times: pl.Series, spans: pl.DataFrame, slack_s: float) -> list[float]:
    return [one for one in spans["start_s"] if ((times - one).abs() <= slack_s).any()]
