"""The forms that show a value as a position: lines, a scatter plot and a heatmap."""

from typing import Unpack

import numpy as np
import polars as pl

from audit_lib.present import style
from audit_lib.present.charts.figure import DASHES, Figure, Spec
from audit_lib.present.charts.labels import place_labels
from audit_lib.present.charts.plot import Options, Plot, Rows, field, layer
from audit_lib.words import Words

WORDS = Words(__file__)

_MOST_MARKS = 2500
_FEW_POINTS = 16
_ROW = 20
_SHAPES = ["circle", "diamond", "square", "triangle-up", "cross"]


def lines(
    rows: Rows,
    x: str,
    y: str,
    *,
    low: str | None = None,
    high: str | None = None,
    order: str | None = None,
    ring: str | None = None,
    points: bool | None = None,
    dashed: bool = False,
    **options: Unpack[Options],
) -> Figure:
    """A line for each `color`, in the order of `x` or of `order`. A null breaks the line.

    `low` and `high` draw a band. `ring` circles the rows where that column is true. Short lines
    show their points, unless `points` says otherwise.
    """
    plot = Plot(rows, options, x=x, y=y, low=low, high=high, order=order, ring=ring)
    plot.keep_drawable("x")
    if plot.data["y"].count() == 0:
        return plot.nothing()
    plot.need_numbers("y", "low", "high")
    colour = plot.colour()
    series = [pl.col(name) for name in plot.present("panel", "color")] or [pl.lit(0)]
    data = plot.data.with_row_index("row").with_columns(
        order=pl.col("row" if plot.is_text("x") else "order" if order else "x").rank("ordinal")
    )
    plot.data = _extremes(data.sort("order"), series).sort("row").drop("row")
    if points is None:
        points = plot.data.select(pl.len().over(series).max()).item() <= _FEW_POINTS and not dashed
    across = plot.category("x") if plot.is_text("x") else plot.quantity("x", zero=False, nice=False)
    if points and "x_range" not in options:
        across["scale"] |= {} if plot.is_text("x") else {"padding": 10}
    at = {"x": across, "y": plot.quantity("y")} | colour

    def layers(data: pl.DataFrame) -> list[Spec]:
        found = []
        if low and high:
            band = at | {"y": at["y"] | field("low") | {"stack": None}, "y2": field("high")}
            found.append(layer(data, "area", band, opacity=0.2))
        look: Spec = {"invalid": "break-paths-show-domains", "strokeCap": "round"}
        look |= {"strokeDash": DASHES, "strokeWidth": 1} if dashed else {"strokeWidth": 1.75}
        path = at | {"order": {"field": "order", "type": "quantitative"}}
        found.append(layer(data, "line", path, **look))
        if points:
            found.append(layer(data.drop_nulls("y"), "circle", at, opacity=1, size=36))
        return found + _rings(plot, data, at)

    return plot.figure(layers, plot.size(height=170 if "panel" in plot else style.HEIGHT))


def _extremes(data: pl.DataFrame, series: list[pl.Expr]) -> pl.DataFrame:
    """A long line keeps the highest and lowest point of each stretch, so no spike is lost."""
    if data.height <= _MOST_MARKS:
        return data
    stretch = pl.int_range(pl.len()).over(series) // -(-2 * data.height // _MOST_MARKS)
    place = pl.int_range(pl.len())
    ends = (place == pl.col("y").arg_max()) | (place == pl.col("y").arg_min())
    kept = ends.fill_null(place == 0).over(*series, "stretch")
    return data.with_columns(stretch=stretch).filter(kept).drop("stretch")


def _rings(plot: Plot, data: pl.DataFrame, at: Spec) -> list[Spec]:
    if "ring" not in plot:
        return []
    ink = {"color": {"value": style.INK}}
    return [layer(data.filter("ring"), "point", at | ink, size=220, strokeWidth=1.5, opacity=1)]


def scatter(
    rows: Rows,
    x: str,
    y: str,
    *,
    low: str | None = None,
    high: str | None = None,
    text: str | None = None,
    shape: str | None = None,
    size: str | None = None,
    ring: str | None = None,
    **options: Unpack[Options],
) -> Figure:
    """A point for each row. `low` and `high` are the range of `y`, or of `x` if `y` is text.

    `text` labels points, earlier rows first; a label that would overprint another is left out.
    `ring` circles the rows where that column is true.
    """
    channels = {"low": low, "high": high, "text": text, "shape": shape, "size": size, "ring": ring}
    plot = Plot(rows, options, x=x, y=y, **channels)
    plot.keep_drawable("x", "y")
    if plot.data.is_empty():
        return plot.nothing()
    if plot.data.height > _MOST_MARKS:
        plot.notes.append(WORDS("notes.points", drawn=_MOST_MARKS, given=plot.data.height))
        plot.data = plot.data[_sample(plot.data)]
    listed = plot.is_text("y")
    if listed:
        plot.keep_first_labels("y")
    area = plot.size(style.LABELLED_WIDTH, _ROW * len(plot.values("y"))) if listed else plot.size()
    floating = bool(text) and all(plot.data[axis].dtype.is_numeric() for axis in "xy")
    for axis in "xy" if floating else ():
        plot.options.setdefault(f"{axis}_range", _room(plot.data[axis], plot.is_log(axis)))
    at = {
        axis: plot.category(axis)
        if plot.is_text(axis)
        else plot.quantity(axis, zero=axis == "y", padding=10 if axis == "x" else 0)
        for axis in "xy"
    }
    dots, along = at | plot.colour(), "x" if listed else "y"
    if shape:
        shapes = {"domain": plot.values("shape"), "range": _SHAPES}
        dots["shape"] = {"field": "shape", "type": "nominal", "title": None, "scale": shapes}
    if size:
        sizes = {"range": [25, 400]}
        dots["size"] = {"field": "size", "type": "quantitative", "legend": None, "scale": sizes}

    def layers(data: pl.DataFrame) -> list[Spec]:
        found = []
        if low and high:
            ends = {along: at[along] | field("low"), f"{along}2": field("high")}
            ranged = data.drop_nulls(["low", "high"])
            found.append(layer(ranged, "rule", at | ends | plot.colour(), strokeWidth=2))
        few = plot.data.height <= 100
        look = {"filled": True, "size": 70 if few else 20, "opacity": 0.9 if few else 0.6}
        found += [layer(data, "point", dots, **look), *_rings(plot, data, at)]
        if text:
            data = data.with_columns(plot.written(data["text"], "text"))
            found.append(_labels(plot, data, at, area if floating else None))
        return found

    return plot.figure(layers, area)


def _sample(data: pl.DataFrame) -> list[int]:
    """Rows at random, always the same ones, and the outliers on each axis."""
    spread = np.random.default_rng(0).permutation(data.height)
    orders = [data[axis].arg_sort().to_numpy() for axis in "xy"]
    ends = [row for order in orders for row in (*order[:25], *order[-25:])]
    return sorted(list(dict.fromkeys(map(int, [*ends, *spread[:_MOST_MARKS]])))[:_MOST_MARKS])


def _room(values: pl.Series, log: bool) -> tuple[float, float]:
    points = np.log(values.to_numpy()) if log else values.to_numpy()
    margin = 0.12 * (np.ptp(points) or abs(points[0]) or 1)
    ends = np.array([points.min() - margin, points.max() + margin])
    low, high = np.exp(ends) if log else ends
    return float(low), float(high)


def _labels(plot: Plot, data: pl.DataFrame, at: Spec, area: tuple[int, int] | None) -> Spec:
    """Beside their points; or, where an axis holds labels, in a column to the right."""
    words = at | {"text": field("text")}
    if area is None:
        edge = {"x": {"value": "width"}} if plot.is_text("y") else {}
        named = data.drop_nulls("text")
        return layer(named, "text", words | edge, color=style.INK, align="left", dx=8)
    shares = []
    for axis in "xy":
        scaled = np.log if plot.is_log(axis) else np.asarray
        low, high = scaled(plot.options[f"{axis}_range"])
        shares.append(np.clip((scaled(data[axis].to_numpy()) - low) / (high - low), 0, 1))
    pixels = np.column_stack([shares[0] * area[0], (1 - shares[1]) * area[1]])
    placed = place_labels(pixels, data["text"].to_list(), area)
    exact = {axis: {"field": axis, "type": "quantitative"} for axis in "xy"}
    moved = data.select("x", "y", "text").hstack(placed).drop_nulls()
    shift = {name: {"expr": f"datum.{name}"} for name in ("dx", "dy")}
    return layer(moved, "text", exact | words, color=style.INK, **shift)


def heatmap(rows: Rows, x: str, y: str, value: str, **options: Unpack[Options]) -> Figure:
    """A cell for each `x` and `y`, darker for a higher `value`. Rows in one cell are added up."""
    plot = Plot(rows, options, x=x, y=y, value=value)
    plot.keep_drawable("x", "y", "value")
    if plot.data.is_empty():
        return plot.nothing()
    plot.need_numbers("value")
    cell = plot.present("panel", "x", "y")
    plot.data = plot.data.group_by(cell, maintain_order=True).agg(pl.sum("value"))
    if (joined := -(-plot.data.height // _MOST_MARKS)) > 1:
        axis = max("xy", key=lambda axis: plot.data[axis].n_unique())
        first = pl.col(axis).min().over((pl.col(axis).rank("dense") - 1) // joined)
        merged = plot.data.with_columns(first).group_by(cell, maintain_order=True)
        plot.data = merged.agg(pl.max("value"))
        plot.notes.append(WORDS("notes.cells", joined=joined))
    shade = plot.quantity("value")
    ticks = {key: shade["axis"][key] for key in ("format", "labelExpr") if key in shade["axis"]}
    shade = {key: shade[key] for key in ("field", "type", "title")} | {"legend": ticks}
    encoding = {"x": plot.category("x"), "y": plot.category("y"), "color": shade}
    width = style.LABELLED_WIDTH if plot.is_text("y") else style.WIDTH
    area = plot.size(width, min(320, max(60, _ROW * len(plot.values("y")))))
    return plot.figure(lambda data: [layer(data, "rect", encoding)], area)
