"""Grafana's CSV exports: a column for each series, or a row for each value."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import polars as pl

from audit_lib.errors import EvidenceError
from audit_lib.evidence.benchmark import typed_columns
from audit_lib.evidence.clock import clock_seconds
from audit_lib.evidence.metrics.legends import Legend, legend_of, named
from audit_lib.evidence.metrics.readings import NAME, Labels, Readings, unix_seconds
from audit_lib.evidence.sheet import Sheet, find_header, read_sheet
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

_TIME = re.compile(r"(?:time|timestamp|date|datetime|date_time|hour)(?:_(?:utc|local|m?s))?")
_VALUE = re.compile(r"value(?:_[a-z])?")
_TITLES = ("name", "metric", "series", "field", "metric_name", "legend")
_LABELS = (
    *("instance", "pod", "job", "namespace", "cluster", "replica", "server", "host", "hostname"),
    *("model_name", "engine_type", "dp_rank", "tp_rank", "pp_rank", "moe_ep_rank", "gpu"),
    *("le", "mode", "priority", "is_streaming", "cache_source"),
)
_FORMATTED = re.compile(r"<?\s*([-+]?[\d.,]*\d(?:[.,' \u00a0\u202f]\d+)*(?:[eE][-+]?\d+)?)\s*(.*)")
_NO_VALUE = ("undefined", "no data", "+inf", "-inf", "inf", "infinity")
_ZONED = re.compile(r"[\d.,eE+]+|.*\d:\d\d.*(?:Z|UTC|[-+]\d\d:?\d\d)")
_HOUR_S, _EARLIEST_S = 3600, 1e9
# A spreadsheet counts days, of which these are the years 2020 to 2060.
_SERIAL_DAYS, _SERIAL_1970 = (43_831, 58_440), 25_569
# A benchmark's table may have a date beside each load, but seldom as many rows as this.
_MOST_LOADS = 20


def recognises(source: Source) -> bool:
    head = source.head_text[: 2**16]
    if find_header(head, _is_header) is None:
        return False
    sheet = read_sheet(head.rpartition("\n")[0] or head, _is_header)
    of_server = any(key.startswith(("running", "sglang", "num_running")) for key in sheet.keys)
    if len(sheet.rows) <= _MOST_LOADS and typed_columns.is_header(sheet.keys) and not of_server:
        return False
    trial = Source(source.path, source.name, source.size_bytes)
    titles = {title for title, _, _ in _series(sheet)}
    legends = [legend for title in titles if (legend := named(title, trial))]
    # "Input tokens" and "Output tokens" beside a time may as well be a list of requests.
    stated = any(legend.scale or legend.unit != "rate" for legend in legends)
    per_request = any(legend.unit == "rate" and not legend.scale for legend in legends)
    served = any(legend.scale and legend.unit != "seconds" for legend in legends)
    with_units = any(re.search(r"\d ?[A-Za-z ]*/[smh]", " ".join(row)) for row in sheet.rows[:50])
    return bool(trial.doubts or served or (legends and with_units) or (stated and not per_request))


def read(source: Source) -> Readings:
    sheet = read_sheet(source.text(), _is_header)
    times, zoned = _times(sheet)
    found, unknown = [], []
    for title, labels, places in _series(sheet):
        if legend := named(title, source):
            rows = [row for row, _ in places]
            values = _values(sheet, legend, places, source)
            series = times[rows].with_columns(value=values).drop_nulls()
            series = series if zoned else _through_clock_change(series)
            found.append(({**legend.labels, **labels, NAME: legend.name}, series))
        elif not legend_of(title):
            unknown.append(title[:40])
    if unknown and found:
        source.warn(WORDS("warnings.unknown_series", titles=", ".join(unknown[:5])))
    _refuse_twins(found)
    return Readings.of(found, zoned)


def _times(sheet: Sheet) -> tuple[pl.DataFrame, bool]:
    """Each row's `time_s`, and whether the time zone is known."""
    column = next(n for n, key in enumerate(sheet.keys) if _TIME.fullmatch(key))
    cells = [row[column] if re.search(r"\d", row[column]) else "" for row in sheet.rows]
    if (clock := sheet.column("time")) is not None and clock != column:
        cells = [day and f"{day} {row[clock]}" for day, row in zip(cells, sheet.rows, strict=True)]
    times = pl.DataFrame({"time_s": clock_seconds(cells, sheet.number)}, {"time_s": pl.Float64})
    time, latest = pl.col("time_s"), max(times["time_s"].drop_nulls(), default=_EARLIEST_S)
    if latest >= _EARLIEST_S or any(":" in cell for cell in cells):
        zoned = all(_ZONED.fullmatch(cell) for cell in cells if cell)
        return times.select(unix_seconds(time)), zoned
    if sheet.keys[column] == "hour":
        return times.select(time * _HOUR_S), False
    if sheet.keys[column].endswith("_s"):
        return times, False
    if times.select(time.is_between(*_SERIAL_DAYS).all()).item():
        return times.select(((time - _SERIAL_1970) * 24 * _HOUR_S).round()), False
    raise EvidenceError(
        f"Its times, such as {latest:g}, are neither dates nor Unix time",
        "Write them as 2026-01-31 23:59:59, or name the column `hour` or `time (s)`",
    )


def _is_header(keys: list[str]) -> bool:
    return len(keys) > 1 and any(map(_TIME.fullmatch, keys))


def _series(sheet: Sheet) -> Iterator[tuple[str, Labels, list[tuple[int, int]]]]:
    """Each series' title and labels, and the row and column of each of its cells."""
    is_long = any(map(_VALUE.fullmatch, sheet.keys))
    title = sheet.column(*_TITLES) if is_long else None
    labels = {key: n for n, key in enumerate(sheet.keys) if key in _LABELS}
    columns = [
        n
        for n, key in enumerate(sheet.keys)
        if (_VALUE.fullmatch(key) if is_long else key and not _TIME.fullmatch(key))
        and key not in labels
    ]
    groups: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for number, row in enumerate(sheet.rows):
        groups["" if title is None else row[title], *(row[n] for n in labels.values())].append(
            number
        )
    for (name, *values), rows in groups.items():
        stated = {key: value for key, value in zip(labels, values, strict=True) if value}
        for n in columns:
            yield name or sheet.header[n], stated, [(row, n) for row in rows]


def _values(
    sheet: Sheet, legend: Legend, places: Sequence[tuple[int, int]], source: Source
) -> pl.Series:
    cells = [_split(sheet, row, column) for row, column in places]
    suffixes = {suffix for value, suffix in cells if value}
    scales = {suffix: legend.scale_of(suffix) for suffix in suffixes}
    problem = None
    if None in scales.values():
        problem = WORDS("why.no_unit")
    elif legend.name.endswith(("_total", "_sum", "_count", "_bucket")) and suffixes - {""}:
        problem = WORDS("why.rounded")
    if problem:
        tell = source.warn if legend.unit == "seconds" else source.doubt
        tell(WORDS("warnings.left_out", title=repr(legend.title[:80]), why=problem))
        return pl.Series([None] * len(cells), dtype=pl.Float64)
    scaled = [value and value * (scales[suffix] or 1) for value, suffix in cells]
    values = pl.Series(scaled, dtype=pl.Float64)
    in_percent = legend.unit == "share" and (values > 1.5).any()
    return values / 100 if in_percent else values


def _split(sheet: Sheet, row: int, column: int) -> tuple[float | None, str]:
    """A cell's number, and the unit that Grafana wrote after it."""
    cell, line = sheet.rows[row][column], sheet.line_numbers[row]
    if found := _FORMATTED.fullmatch(cell):
        return sheet.number(found[1], line), found[2]
    return None if cell.lower() in _NO_VALUE else sheet.number(cell, line), ""


def _through_clock_change(series: pl.DataFrame) -> pl.DataFrame:
    """When summer time ends a clock shows one hour twice; what follows moves on by an hour."""
    steps = np.diff(series["time_s"].to_numpy())
    if len(steps) > 2 and np.median(steps) < 0:
        return _through_clock_change(series.reverse())
    step = np.median(steps) if len(steps) > 2 else np.inf
    back = np.isclose(steps, step - _HOUR_S, rtol=0, atol=1) & (steps <= 0)
    if back.sum() != 1:
        return series
    return series.with_columns(pl.col("time_s") + _HOUR_S * pl.Series(np.r_[0, back.cumsum()]))


def _refuse_twins(found: Sequence[tuple[Labels, pl.DataFrame]]) -> None:
    """Series that nothing tells apart could be servers to add up, or copies to count once."""
    alike: dict[frozenset[tuple[str, str]], list[pl.DataFrame]] = defaultdict(list)
    for labels, series in found:
        if labels[NAME].endswith((":rate", "_total", "_reqs", "_throughput")):
            alike[frozenset(labels.items())].append(series)
    for pairs, parts in alike.items():
        values = pl.concat(parts).group_by("time_s").agg(pl.col("value").n_unique())["value"]
        if (values > 1).sum() > len(values) / 4:
            raise EvidenceError(
                f"Several series are {dict(pairs)[NAME]}, and nothing says whose each is",
                "Put {{instance}} in the panel's legend, or export their sum",
            )
