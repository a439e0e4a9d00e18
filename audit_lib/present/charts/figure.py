"""A chart that shows itself in a notebook, and combines with others."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import polars as pl

from audit_lib.errors import AuditError
from audit_lib.present import style
from audit_lib.present.svg import draw
from audit_lib.words import Words

WORDS = Words(__file__)

Spec = dict[str, Any]
NOTHING = WORDS("nothing")
DASHES = [4, 3]


@dataclass(frozen=True, eq=False, repr=False)
class Figure:
    """`a + b` draws one over the other, `a | b` side by side, and `a & b` one above the other.

    `rows` is the frame that was given. `vega_lite` is the specification, or None if it is empty.
    """

    rows: pl.DataFrame
    vega_lite: Spec | None
    title: str = ""

    def rule(
        self, x: float | datetime | None = None, y: float | None = None, text: str = ""
    ) -> Figure:
        """With a dashed line at a limit or a target. Without a value, the chart is unchanged."""
        if self.vega_lite is None or (x is None and y is None):
            return self
        at: Any = x
        if isinstance(x, datetime):
            parts = ("year", "month", "date", "hours", "minutes", "seconds")
            at = dict(zip(parts, x.utctimetuple(), strict=False), utc=True)
        place = {"y": {"datum": y}} if x is None else {"x": {"datum": at}}
        corner = {"x": {"value": 4}} if x is None else {"y": {"value": 0}}
        line = {"type": "rule", "color": style.INK, "strokeDash": DASHES}
        label = {"type": "text", "color": style.INK, "dy": -7, "text": text}
        label |= {"align": "left" if x is None else "center"}
        marks = [(line, place), (label, place | corner)] if text else [(line, place)]
        layers = [{"data": {"values": [{}]}, "mark": m, "encoding": where} for m, where in marks]
        return replace(self, vega_lite=_over(self.vega_lite, layers))

    def svg(self) -> str:
        """The picture, which loads nothing from a network. Empty with nothing to draw."""
        if self.vega_lite is None:
            return ""
        heading = {"text": self.title, "anchor": "start", "fontSize": 13}
        titled = {"vconcat": [self.vega_lite], "title": heading}
        return draw(titled if self.title else self.vega_lite)

    def __add__(self, other: Figure) -> Figure:
        if self.vega_lite is None or other.vega_lite is None:
            return other if self.vega_lite is None else self
        if "layer" not in other.vega_lite:
            raise AuditError("A chart with panels cannot be drawn over another. Put it first.")
        layers = [_without_axes(layer) for layer in other.vega_lite["layer"]]
        return replace(self, vega_lite=_legends(_over(self.vega_lite, layers)))

    def __or__(self, other: Figure) -> Figure:
        return self._beside("hconcat", other)

    def __and__(self, other: Figure) -> Figure:
        return self._beside("vconcat", other)

    def _beside(self, way: str, other: Figure) -> Figure:
        if self.vega_lite is None or other.vega_lite is None:
            return other if self.vega_lite is None else self
        parts = [*self.vega_lite.get(way, [self.vega_lite]), other.vega_lite]
        return replace(self, vega_lite=_legends({way: parts}))

    def __repr__(self) -> str:
        return NOTHING if self.vega_lite is None else self.title or WORDS("untitled")

    def _repr_mimebundle_(self, **_: Any) -> dict[str, str]:
        if self.vega_lite is None:
            return {"text/html": f'<small style="color:{style.GREY}">{NOTHING}</small>'}
        return {"image/svg+xml": self.svg()}


def _over(spec: Spec, layers: list[Spec]) -> Spec:
    """The layers, drawn on every panel."""
    for way in ("hconcat", "vconcat"):
        if way in spec:
            return spec | {way: [_over(panel, layers) for panel in spec[way]]}
    return spec | {"layer": [*spec["layer"], *layers]}


def _without_axes(layer: Spec) -> Spec:
    """The chart underneath keeps its own scales and titles."""
    kept = ("field", "type", "datum", "value", "stack")
    encoding = {
        channel: {key: at[key] for key in kept if key in at} if channel in ("x", "y") else at
        for channel, at in layer["encoding"].items()
    }
    return layer | {"encoding": encoding}


def _legends(spec: Spec) -> Spec:
    """Parts share one legend only if their colours mean the same."""
    scales = list(_colour_scales(spec))
    shared = all(scale == scales[0] for scale in scales)
    return spec | {"resolve": {"scale": {"color": "shared" if shared else "independent"}}}


def _colour_scales(spec: Spec) -> Iterator[Spec]:
    if scale := spec.get("encoding", {}).get("color", {}).get("scale"):
        yield scale
    for way in ("layer", "hconcat", "vconcat"):
        for part in spec.get(way, ()):
            yield from _colour_scales(part)
