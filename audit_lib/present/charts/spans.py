"""Events in lanes along a time axis. A crowded window is drawn as columns, not as events."""

from typing import Unpack

import numpy as np
import polars as pl

from audit_lib import units
from audit_lib.measure.timeline.intervals import union_of
from audit_lib.present import style
from audit_lib.present.charts.figure import Figure, Spec
from audit_lib.present.charts.plot import Options, Plot, Rows, field, layer
from audit_lib.words import Words

WORDS = Words(__file__)

MOST_EVENTS = 1200
COLUMNS = 240
_LANE = 22


def lanes(
    rows: Rows,
    lane: str = "kernel_class",
    *,
    start: str = "start_ns",
    duration: str = "duration_ns",
    name: str | None = None,
    **options: Unpack[Options],
) -> Figure:
    """Each row as a span of time in its `lane`, as `tables.events` and `tables.gaps` hold them.

    `start` and `duration` are in nanoseconds, and so is `x_range`. The axis is in milliseconds.
    `name` describes each span to a screen reader or a pointer.
    """
    plot = Plot(rows, options, y=lane, start_ns=start, duration_ns=duration, name=name)
    plot.keep_drawable("start_ns", "duration_ns")
    plot.need_numbers("start_ns", "duration_ns")
    data = plot.data.with_columns(end_ns=pl.col("start_ns") + pl.col("duration_ns"))
    window = plot.options.pop("x_range", None)
    if window:
        data = clipped(data.lazy(), *window).collect()
    if data.is_empty():
        return plot.nothing()
    first, last = window or data.select(pl.min("start_ns"), pl.max("end_ns")).row(0)
    place = plot.category("y", paddingInner=0.2)
    if data.height > MOST_EVENTS:
        plot.notes.append(WORDS("notes.events"))
    data = data if "name" in data else data.with_columns(name="y")
    shown = drawable(data, plot.present("y", "panel", "color"), first, last)
    names, lengths = shown["name"], shown["end_ns"] - shown["start_ns"]
    plot.data = shown.select(
        *plot.present("panel", "y", "color"),
        "share",
        x=pl.col("start_ns") / 1e6,
        x2=pl.col("end_ns") / 1e6,
        hover=pl.Series(list(map(_hover, names, shown["share"], lengths))),
    )
    plot.options |= {"x_range": (first / 1e6, last / 1e6)}
    plot.options.setdefault("x_title", "Time (ms)")
    time = plot.quantity("x")
    time["axis"] |= {"grid": False, "format": ",.12~g"}
    fullness = {"type": "sqrt", "domain": [0, 1], "range": [0, 1]}
    encoding: Spec = {
        "x": time,
        "x2": field("x2"),
        "y": place,
        "opacity": {"field": "share", "type": "quantitative", "scale": fullness, "legend": None},
        "description": field("hover"),
    } | plot.colour(legend=options.get("color") != lane)
    area = plot.size(style.WIDTH, min(_LANE * len(place["scale"]["domain"]), 3 * style.HEIGHT))
    return plot.figure(lambda part: [layer(part, "rect", encoding)], area)


def clipped(spans: pl.LazyFrame, start_ns: float, end_ns: float) -> pl.LazyFrame:
    """The spans that reach into a window, cut to it."""
    inside = spans.filter(pl.col("end_ns") > start_ns, pl.col("start_ns") < end_ns)
    return inside.with_columns(pl.col("start_ns", "end_ns").clip(start_ns, end_ns))


def drawable(spans: pl.DataFrame, lane: list[str], start_ns: int, end_ns: int) -> pl.DataFrame:
    """The spans or, if they are too many, columns with the `share` that a lane's spans fill."""
    if spans.height <= MOST_EVENTS:
        return spans.with_columns(share=1.0)
    cuts = start_ns + np.linspace(0, end_ns - start_ns, COLUMNS + 1).round().astype(np.int64)
    grid = pl.DataFrame({"start_ns": cuts[:-1], "end_ns": cuts[1:]})
    return pl.concat(
        grid.join(part.head(1).select(*lane, name=lane[0]), how="cross").with_columns(
            share=np.diff(union_of(part).before(cuts)) / np.maximum(np.diff(cuts), 1)
        )
        for part in spans.partition_by(lane, maintain_order=True)
    ).filter(pl.col("share") > 0)


def _hover(name: object, share: float, nanoseconds: float) -> str:
    part = f"{units.percent(share)} of " if share < 1 else ""
    return f"{name}: {part}{units.duration(nanoseconds)}"
