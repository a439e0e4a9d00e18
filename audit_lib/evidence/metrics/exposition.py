"""Prometheus text: one scrape, several saved one after another, or samples with their own times."""

import re
from contextlib import suppress
from datetime import UTC, datetime

import numpy as np
import polars as pl
from polars import col

from audit_lib.errors import EvidenceError
from audit_lib.evidence.clock import clock_seconds
from audit_lib.evidence.metrics.readings import NAME, VALUES, Readings, labels_in, unix_seconds
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

_SERIES = re.compile(
    r"^\s*(?:# (?:HELP|TYPE) )?(?:(?:sglang|vllm)[:_]|DCGM_FI_)\w+(?:\{| [\d\w])", re.MULTILINE
)
_SAMPLE = (
    r"^(?<key>[A-Za-z_:][\w:]*(?:\{.*\})?)\s+(?<value>\S+)(?:\s+(?<stamp>\d[\d.e+]*))?(?:\s+# .*)?$"
)
# What a loop prints between scrapes: our own mark, `date +%s`, `date -Is` or plain `date`.
_STAMP = re.compile(
    r"#\s*SCRAPED_AT\s+(?P<marked>\d{1,13}(?:\.\d+)?).*|"
    r"[-#=*\[\s]*(?:[a-z_ ]{1,20}[:= ]\s*)??(?:(?P<unix>1\d{9}(?:\d{3})?(?:\.\d+)?)|"
    r"(?P<iso>\d{4}-\d\d-\d\d[ T]\d\d:\d\d\S*(?: UTC| [-+]\d{4})?)|"
    r"[a-z]{3} (?P<date>[a-z]{3} +\d\d? [\d:]{8}(?: [AP]M)?) \S+ (?P<year>\d{4}))[-#=*\]\s]*",
    re.IGNORECASE,
)
_NAMED = re.compile(
    r"(?<!\d)(?:(1\d{9})|(20\d\d)-?(\d\d)-?(\d\d)[-T_ ]?(\d\d)[-:_]?(\d\d)(?:[-:_]?(\d\d))?)(?!\d)"
)


def recognises(source: Source) -> bool:
    return bool(_SERIES.search(source.head_text))


def read(source: Source) -> Readings:
    lines = _lines(source)
    keys = lines.select(col("key").drop_nulls().unique(maintain_order=True)).to_series()
    parsed = {key: _labels(key) for key in keys}
    sound = [key for key, labels in parsed.items() if labels]
    numbers = pl.DataFrame({"key": sound}, {"key": pl.Categorical}).with_row_index("series")
    lines = lines.join(numbers, on="key", how="left", maintain_order="left")
    is_sample = col("series").is_not_null() & col("value").is_not_null()
    stray = lines.filter(~is_sample, col("marked_s").is_null())["line"]
    if len(stray):
        source.warn(WORDS("warnings.stray_lines", line=stray[0]))
    samples = lines.with_columns(
        col("marked_s").forward_fill(), mark=col("marked_s").is_not_null().cum_sum()
    ).filter(is_sample)
    if samples["stamp"].null_count() == 0:
        timed = samples.with_columns(time_s=unix_seconds(col("stamp")))
        timed = timed.with_columns(scrape=col("time_s").rank("dense"))
    else:
        first_of_mark = col("scrape") == col("scrape").min().over("mark")
        own = unix_seconds(col("stamp")).min().over("scrape")
        timed = samples.with_columns(scrape=_scrape_numbers(samples)).with_columns(
            time_s=pl.coalesce(pl.when(first_of_mark).then("marked_s"), own)
        )
        if timed["scrape"].max() == 1:
            timed = timed.with_columns(col("time_s").fill_null(_time_in_name(source.name)))
    return Readings([parsed[key] for key in sound], timed.select(list(VALUES)).cast(VALUES))


def _lines(source: Source) -> pl.DataFrame:
    """Every line but blanks and comments: a sample's `key` and `value`, or a marked time."""
    parts, above = [], 0
    for block in source.blocks():
        text = pl.Series("text", block.removesuffix("\n").split("\n")).str.strip_chars()
        lines = text.to_frame().with_row_index("line", above + 1)
        above += len(lines)
        lines = lines.filter(~col("text").str.contains("^(?:$|# (?:HELP|TYPE) )"))
        lines = lines.with_columns(col("text").str.extract_groups(_SAMPLE).struct.unnest())
        lines = lines.with_columns(col("value", "stamp").cast(pl.Float64, strict=False))
        named = col("key").str.contains(r"(?i)^(?:time|timestamp|ts|date):?$")
        others = lines.filter(col("value").is_null() | named)["text"].unique()
        times = {one: seconds for one in others if (seconds := _time_marked(one))}
        marked = col("text").replace_strict(times, default=None, return_dtype=pl.Float64)
        lines = lines.with_columns(marked_s=unix_seconds(marked))
        lines = lines.filter(col("marked_s").is_not_null() | ~col("text").str.starts_with("#"))
        key = pl.when(col("marked_s").is_null()).then("key").cast(pl.Categorical)
        parts.append(lines.with_columns(key).drop("text"))
    return pl.concat(parts)


def _time_marked(line: str) -> float | None:
    found = _STAMP.fullmatch(line[:200])
    if found is None:
        return None
    with suppress(ValueError, EvidenceError):
        if found["date"]:
            clock = "%I:%M:%S %p" if found["date"].upper().endswith("M") else "%H:%M:%S"
            moment = datetime.strptime(f"{found['year']} {found['date']}", f"%Y %b %d {clock}")
            return moment.replace(tzinfo=UTC).timestamp()
        return clock_seconds([found["marked"] or found["unix"] or found["iso"]])[0]
    return None


def _time_in_name(name: str) -> pl.Expr:
    """A scheduled job saves each scrape as metrics-$(date +%s).prom, or under the date and time."""
    found = _NAMED.search(name.rpartition("/")[2])
    text = found and (found[1] or "{}-{}-{} {}:{}:{}".format(*found.groups("00")[1:]))
    return pl.lit(_time_marked(text) if text else None, pl.Float64)


def _labels(key: str) -> dict[str, str]:
    name, brace, rest = key.partition("{")
    labels = labels_in(brace + rest)
    return {} if labels is None else {**labels, NAME: name}


def _scrape_numbers(samples: pl.DataFrame) -> pl.Series:
    """A marked time begins the next scrape, and so does a series that comes again."""
    rows = len(samples)
    ends = samples.with_row_index("row").select(
        pl.min_horizontal(col("row").shift(-1).over("series"), col("row").max().over("mark") + 1)
    )
    next_start = ends.to_series().cum_min(reverse=True).to_numpy()
    starts, row = np.zeros(rows, np.uint32), 0
    while row < rows:
        starts[row], row = 1, next_start[row]
    return pl.Series(starts).cum_sum()
