"""Production history on the load page: demand, cost, latency and limits over time."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import reduce
from operator import and_
from typing import Any

import polars as pl
from polars import col

from audit_lib.measure.history import History
from audit_lib.measure.history.remarks import length, moment
from audit_lib.measure.serving.counters import over
from audit_lib.present import charts
from audit_lib.present.exhibits import Exhibits
from audit_lib.present.page import Chart, Exhibit
from audit_lib.present.pages.load.view import View
from audit_lib.tables.history import history_frame
from audit_lib.units import money
from audit_lib.words import Words

words = Words(__file__, "history.toml")
exhibits = Exhibits(words)

_MATERIAL = 0.02
_WIDE_RANGE = 30
_DAY = 24

Draw = Callable[[View, History, pl.DataFrame], Exhibit | None]


def _demand(view: View, history: History, rows: pl.DataFrame) -> Exhibit | None:
    if not (figures := _rates(history)):
        return None
    drawn = _over_time(history, rows, words["demand.lines"], y_title=words["demand.y"])
    return exhibits.chart("demand", rows, drawn.rule(y=figures["mean"], text="mean"), **figures)


def _cost(view: View, history: History, rows: pl.DataFrame) -> Exhibit | None:
    """A day's cost is what was paid over what was made, not the mean of its hours' costs."""
    costs, currency = rows["cost_per_million"].drop_nulls(), view.measured.variant.currency
    if costs.is_empty():
        return None
    per_gpu = (col("cost_per_million") * col("output_tokens_per_s") / col("gpus")).max()
    made = col("output_tokens_per_s")
    sums = (one.rolling_sum_by("time", "1d", min_samples=_DAY) for one in (col("gpus"), made))
    daily = rows.with_columns(daily=per_gpu * over(*sums) if history.hourly else None)
    low, high = min(costs), max(costs)
    look = {"y_title": words("cost.y", currency=currency), "log": "y" * (high > _WIDE_RANGE * low)}
    drawn = _over_time(history, daily, words["cost.lines"], **look)
    shift = history.shift
    return exhibits.chart(
        "cost",
        rows,
        drawn.rule(x=shift.time, text=words("cost.shift")) if shift else drawn,
        low=money(low, currency),
        high=money(high, currency),
        period=history.period,
        when=(shift and shift.what == "cost" and moment(history, shift.start_s)) or None,
        ratio=shift and shift.ratio,
    )


def _latency(view: View, history: History, rows: pl.DataFrame) -> Exhibit | None:
    targets, strips, figures = view.loads.targets, [], {}
    for key in ("ttft", "itl"):
        lines = {f"{key}_{one}_ms": label for one, label in words["latency.lines"].items()}
        if known := [name for name in lines if rows[name].count()]:
            y_title = words[f"latency.y.{key}"]
            drawn = _over_time(history, rows, lines, y_title=y_title, height=120)
            target = targets.p95_ttft_ms if key == "ttft" else None
            strips.append(drawn.rule(y=target, text="p95 target"))
            shown = f"{key}_p95_ms" if f"{key}_p95_ms" in known else known[0]
            usual, worst = rows[shown].median(), rows[shown].max()
            figures[key] = {"statistic": lines[shown], "usual": usual, "worst": worst}
    if not strips:
        return None
    key, drawn = next(iter(figures)), reduce(and_, strips)
    about = {"what": words[f"latency.names.{key}"], "period": history.period}
    return exhibits.chart("latency", rows, drawn, **figures[key], **about)


def _limits(view: View, history: History, rows: pl.DataFrame) -> Exhibit | None:
    waits = {name: label for name, label in words["limits.waits"].items() if rows[name].sum()}
    strips = [
        _over_time(history, rows, lines, y_title=title, height=90)
        for title, lines in (*words["limits.strips"].items(), (words["limits.y"], waits))
        if any(rows[name].count() for name in lines)
    ]
    if not strips:
        return None
    drawn = reduce(and_, strips)
    return exhibits.chart("limits", rows, drawn, **_waiting(rows))


def _workers(view: View, history: History, rows: pl.DataFrame) -> Exhibit | None:
    workers = history.workers
    if len(workers) < 2:
        return None
    running = workers.filter(col("role") != "prefill")["running"]
    return exhibits.table(
        "workers",
        workers.with_columns(hours=col("seconds") / 3600),
        least=running.min(),
        most=running.max(),
        ranks=workers["rank"].n_unique() > 1,
    )


def _events(view: View, history: History, rows: pl.DataFrame) -> Exhibit | None:
    events = history.events.with_columns(
        when=col("time").dt.strftime("%Y-%m-%d %H:%M"),
        what=col("kind").replace(words["events.kinds"]),
        minutes=col("seconds") / 60,
    )
    restarts, gaps = (len(events.filter(kind=kind)) for kind in ("restart", "gap"))
    zone = " (UTC)" * history.zoned
    return exhibits.table("events", events, restarts=restarts, gaps=gaps, zone=zone)


def _from_history(draw: Draw) -> Callable[[View], Exhibit | None]:
    def exhibit(view: View) -> Exhibit | None:
        history, rows = view.measured.history, history_frame(view.measured)
        found = draw(view, history, rows) if history and rows is not None else None
        if history and isinstance(found, Chart):
            clock = words["clock.utc" if history.zoned else "clock.own"]
            return replace(found, reading=f"{found.reading} {clock}")
        return found

    return exhibit


EXHIBITS = {
    f"history{draw.__name__}": _from_history(draw)
    for draw in (_demand, _cost, _limits, _latency, _workers, _events)
}


def for_the_report(view: View) -> list[str]:
    """Beside a benchmark or a log, the history has less of the room."""
    history = view.measured.history
    if history is None or len(history.periods) < 2:
        return []
    if view.point and view.point.origin != "metrics":
        return ["history_demand", "history_limits"]
    return ["history_demand", "history_cost", "history_limits", "history_latency"]


def findings(view: View) -> Iterator[str]:
    history, rows = view.measured.history, history_frame(view.measured)
    if history is None or rows is None or len(rows) < 2:
        return
    target, p95 = view.loads.targets.p95_ttft_ms, rows["ttft_p95_ms"].drop_nulls()
    missed = {"target": target, "missed": (p95 > target).sum() or None} if target else {}
    said = (
        words("findings.demand", **_rates(history)),
        words.first("findings.waiting", **_waiting(rows)),
        words("findings.missed", **missed, periods=len(p95), hourly=history.hourly),
    )
    yield from filter(None, said)


def results(view: View) -> dict[str, Any] | None:
    if (history := view.measured.history) is None:
        return None
    rates, shift, times = _rates(history), history.shift, history.periods["time"]
    return {
        "start": times[0].isoformat(),
        "hours": history.periods["seconds"].sum() / 3600,
        "servers": history.size.servers,
        "restarts": len(history.events.filter(kind="restart")),
        "mean_output_tokens_per_s": rates.get("mean"),
        "peak_output_tokens_per_s": rates.get("peak"),
        "step_change": shift
        and {"time": shift.time.isoformat(), "in": shift.what, "ratio": shift.ratio},
    }


def _rates(history: History) -> dict[str, Any]:
    made = history.periods.drop_nulls("output_tokens_per_s")
    if not made["output_tokens"].sum():
        return {}
    peak = made.row(made["output_tokens_per_s"].arg_max() or 0, named=True)
    seconds = float(made["seconds"].sum())
    return {
        "mean": float(made["output_tokens"].sum()) / seconds,
        "peak": peak["output_tokens_per_s"],
        "when": moment(history, peak["period"]),
        "length": length(seconds),
        "period": history.period,
        "servers": history.size.servers if history.size.servers > 1 else None,
    }


def _waiting(rows: pl.DataFrame) -> dict[str, Any]:
    shares = rows.select(col(list(words["limits.waits"])).mean()).row(0, named=True)
    waits = [
        words("limits.wait", share=share, why=words[f"limits.waits.{name}"])
        for name, share in sorted(shares.items(), key=lambda one: -(one[1] or 0))
        if (share or 0) >= _MATERIAL
    ]
    return {"waits": waits, "seen": rows["queued"].count(), "kv": rows["kv_share"].max()}


def _over_time(
    history: History, rows: pl.DataFrame, lines: Mapping[str, str], **look: Any
) -> charts.Figure:
    """A line for each of those columns that has values. It breaks where the samples do."""
    known = {name: label for name, label in lines.items() if rows[name].count()}
    every = rows.select("time", *known).upsample("time", every=f"{history.period_s:.0f}s")
    value = "share" if all(name.endswith("_share") for name in known) else "value"
    long = every.rename(known).unpivot(index="time", variable_name="line", value_name=value)
    colour = "line" if any(known.values()) else None
    return charts.lines(long, "time", value, color=colour, x_title="", **look)
