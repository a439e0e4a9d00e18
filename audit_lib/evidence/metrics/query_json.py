"""Replies of Prometheus's query API: one, several in a row, or several under their queries."""

import re
from collections.abc import Iterator
from typing import Any

import polars as pl

from audit_lib.errors import EvidenceError
from audit_lib.evidence.metrics.legends import named
from audit_lib.evidence.metrics.readings import NAME, Labels, Readings, unix_seconds
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

_REPLY = re.compile(
    r'"resultType"\s*:\s*"(?:matrix|vector)"|"errorType"\s*:|'
    r'"metric"\s*:\s*\{[^{}]*\}\s*,\s*"values?"'
)
_TITLES = ("query", "expr", "name", "title")
_WRAPPERS = ("data", "result", "results", "response", "series")


def recognises(source: Source) -> bool:
    text = source.head_text
    return bool(re.match(r'[\s\[]*\{\s*"', text) and _REPLY.search(text))


def read(source: Source) -> Readings:
    readings = Readings.of(_read(source))
    if not (readings.series or '"metric"' in source.head_text):
        raise EvidenceError(
            "The query matched no series", "Check the metric's name, its labels and the time range"
        )
    if not readings.series:
        raise EvidenceError(
            "The reply holds no series that can be told by its name",
            "Query the metrics themselves, as in {__name__=~'sglang.*'}: rate() and sum() drop "
            "the name. Or put `prometheus` in the params, and the audit fetches them",
        )
    return readings


def _read(source: Source) -> Iterator[tuple[Labels, pl.DataFrame]]:
    for document in source.each_document():
        if isinstance(document, dict) and (warnings := document.get("warnings")):
            source.doubt(WORDS("warnings.incomplete", warning=str(warnings[0])[:200]))
        for title, one in _series(document, ""):
            labels = {str(key): str(value) for key, value in one["metric"].items()}
            legend = named(labels.get(NAME) or title, source)
            pairs = one.get("values") or ([one["value"]] if one.get("value") else [])
            if legend and pairs:
                times, values = (pl.Series(map(str, each)) for each in zip(*pairs, strict=True))
                frame = pl.DataFrame({"time_s": times, "value": values})
                frame = frame.cast(pl.Float64, strict=False).drop_nulls()
                scale = legend.scale_of("")
                if scale is None:
                    source.warn(WORDS("warnings.no_unit", title=repr(legend.title)))
                    continue
                scaled = frame.select(unix_seconds(pl.col("time_s")), pl.col("value") * scale)
                yield {**legend.labels, **labels, NAME: legend.name}, scaled


def _series(value: Any, title: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each series, with the nearest words that may say what it is."""
    if isinstance(value, list):
        for one in value:
            yield from _series(one, title)
    elif isinstance(value, dict):
        if value.get("status") == "error":
            raise EvidenceError(
                f"It is Prometheus's refusal of a query: {str(value.get('error'))[:200]}",
                "Correct the query, or ask for a shorter range or a longer step",
            )
        title = next((value[key] for key in _TITLES if isinstance(value.get(key), str)), title)
        if isinstance(value.get("metric"), dict):
            yield title, value
            return
        for key, inner in value.items():
            yield from _series(inner, title if key in _WRAPPERS else key)
