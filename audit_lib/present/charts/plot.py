"""What all forms share: columns become Vega-Lite's channels, with titles, units and colours."""

import difflib
import math
from collections.abc import Callable, Mapping
from typing import Any, TypedDict

import polars as pl
import polars.selectors as cs

from audit_lib import units
from audit_lib.errors import AuditError
from audit_lib.present import style
from audit_lib.present.charts.figure import Figure, Spec
from audit_lib.words import Words

WORDS = Words(__file__)

Rows = pl.DataFrame | pl.LazyFrame
MOST_LABELS = 80
_MOST_PANELS = 6
_NARROW_DECADES = 0.3
_LETTERS_ACROSS = 70
_TEXTS = (pl.String, pl.Categorical, pl.Enum)
_NAMED = ("color", "panel", "shape", "name")
_UNITS = {"_ns": "", "_us": " (µs)", "_ms": " (ms)", "_per_s": " per second", "_s": " (s)"}
_UNITS |= {"_gib": " (GiB)"}
_CAPITALS = {"gpu": "GPU", "gpus": "GPUs", "kv": "KV", "ttft": "TTFT", "tpot": "TPOT", "itl": "ITL"}
_DATES = dict.fromkeys(("date", "week", "month"), "%d %b") | {"hours": "%H:%M", "minutes": "%H:%M"}
_DATE_TICKS = {"format": _DATES, "tickCount": 7}
_TIME_TICK = "datum.value == 0 ? '0' : " + "".join(
    f"abs(datum.value) >= {size} ? format(datum.value / {size}, ',.4~r') + ' {unit}' : "
    for unit, size in (("s", 10**9), ("ms", 10**6), ("µs", 10**3))
) + "format(datum.value, '.4~r') + ' ns'"  # fmt: skip


class Options(TypedDict, total=False):
    color: str | None
    colors: Mapping[Any, str]
    panel: str | None
    title: str
    x_title: str
    y_title: str
    x_range: tuple[float, float]
    y_range: tuple[float, float]
    log: str
    width: int
    height: int


class Plot:
    """`data` holds the columns under their channels' names, so no name is ever read as code."""

    def __init__(self, rows: Rows, options: Options, **channels: str | None) -> None:
        if unknown := sorted(options.keys() - Options.__annotations__.keys()):
            raise AuditError(f"A chart has no option {unknown[0]!r}. See help(charts).")
        self.rows = _frame(rows)
        self.options: dict[str, Any] = dict(options)
        colour = options.get("color")
        self.ink = colour if colour and colour[0] == "#" and colour not in self.rows else None
        channels |= {"color": None if self.ink else colour, "panel": options.get("panel")}
        self.columns = {channel: name for channel, name in channels.items() if name is not None}
        self.notes: list[str] = []
        self.data = pl.DataFrame(
            {channel: self._column(channel, name) for channel, name in self.columns.items()}
        )

    def _column(self, channel: str, name: str) -> pl.Series:
        if name not in self.rows:
            if self.rows.is_empty():
                return pl.Series(dtype=pl.Float64)
            close = difflib.get_close_matches(str(name), self.rows.columns, 1)
            hint = f"Did you mean {close[0]!r}?" if close else f"It has {self.rows.columns}."
            raise AuditError(f"The frame has no column {name!r}. {hint}")
        values = self.rows[name]
        if values.dtype == pl.Boolean and channel == "ring":
            return values.fill_null(False)
        if isinstance(values.dtype, pl.Duration):
            self.columns[channel] = f"{name}_ns"
            return values.dt.total_nanoseconds()
        if channel in _NAMED or not (values.dtype.is_numeric() or values.dtype.is_temporal()):
            text = values.cast(pl.String).str.replace_all(r"[\p{Cc}\x{FFFE}\x{FFFF}]", " ")
            return text if channel == "text" else text.fill_null(units.UNKNOWN)
        if values.dtype.is_temporal():
            return values.cast(pl.Datetime("ms"))
        if values.dtype.is_integer():
            return values.cast(pl.Int64)
        values = values.cast(pl.Float64)
        return values.set(~values.is_finite().fill_null(True), None)

    def __contains__(self, channel: str) -> bool:
        return channel in self.data

    def present(self, *channels: str) -> list[str]:
        return [channel for channel in channels if channel in self]

    def is_text(self, channel: str) -> bool:
        return channel in self and self.data[channel].dtype == pl.String

    def is_log(self, axis: str) -> bool:
        return axis in self.options.get("log", "")

    def keep_drawable(self, *channels: str) -> None:
        """Drops rows without a value, and those that a log axis cannot hold."""
        self.data = self.data.drop_nulls(self.present(*channels))
        for axis in self.present("x", "y"):
            if self.is_log(axis) and not self.is_text(axis):
                self.data = self.data.filter((pl.col(axis) > 0).fill_null(True))

    def need_numbers(self, *channels: str) -> None:
        for channel in channels:
            if self.is_text(channel) and self.data.height:
                raise AuditError(f"The column {self.columns[channel]!r} must hold numbers.")

    def keep_first_labels(self, channel: str) -> None:
        names = self.values(channel)
        if len(names) > MOST_LABELS:
            self.data = self.data.filter(pl.col(channel).is_in(names[:MOST_LABELS]))
            self.notes.append(WORDS("notes.labels", drawn=MOST_LABELS, given=len(names)))

    def values(self, channel: str) -> list[Any]:
        return self.data[channel].unique(maintain_order=True).to_list()

    def written(self, values: pl.Series, channel: str) -> pl.Series:
        """Numbers as a label shows them, in the unit that their column's name gives."""
        if values.dtype == pl.String:
            return values
        name = self.columns[channel]
        say: Callable[[float], str] = units.duration if name.endswith("_ns") else units.number
        say = units.percent if _is_share(name) else say
        return pl.Series(values.name, [v if v is None else say(v) for v in values], pl.String)

    def quantity(self, axis: str, field: str | None = None, **scale: Any) -> Spec:
        """A numeric or time axis."""
        name, values = self.columns.get(axis, ""), self.data[field or axis]
        found = {"field": field or axis, "title": self.options.get(f"{axis}_title", title_of(name))}
        if values.dtype.is_temporal():
            return found | {"type": "temporal", "scale": {"type": "utc"}, "axis": _DATE_TICKS}
        ticks: Spec = {"labelOverlap": "greedy", "labelSeparation": 6, "labelFlush": False}
        if name.endswith("_ns"):
            ticks["labelExpr"] = _TIME_TICK
        elif _is_share(name):
            ticks["format"] = ".3~p"
        elif values.dtype.is_integer():
            ticks |= {"tickMinStep": 1, "format": ",d"}
        if self.is_log(axis):
            scale = {"padding": 10} | scale | {"type": "log", "nice": False, "zero": False}
            ticks = {"format": ",.4~r"} | ticks | {"values": self._log_ticks(axis, values)}
        if limits := self.options.get(f"{axis}_range"):
            scale |= {"domain": list(limits), "nice": False, "zero": False, "padding": 0}
            scale |= {"clamp": True}
        return found | {"type": "quantitative", "scale": scale, "axis": ticks}

    def _log_ticks(self, axis: str, values: pl.Series) -> list[float]:
        """The loads of a sweep themselves, or else round numbers."""
        limits, seen = self.options.get(f"{axis}_range"), values.drop_nulls().unique().sort()
        whole = (seen == seen.floor()).all() and not self.columns.get(axis, "").endswith("_ns")
        if axis == "x" and whole and len(seen) <= 12 and not limits:
            return seen.to_list()
        low, high = limits or (seen[0], seen[-1])
        decades = math.log10(high / low)
        if decades < _NARROW_DECADES:
            step = 10.0 ** math.floor(math.log10((high - low) / 2 or low))
            return [n * step for n in range(math.ceil(low / step), math.floor(high / step) + 1)]
        within = (
            (1,) if decades > 3 else (1, 2, 5) if decades > 0.7 else (1, 1.2, 1.5, *range(2, 10))
        )
        ticks = [step * 10.0**power for power in range(-9, 16) for step in within]
        return [tick for tick in ticks if not limits or low <= tick <= high]

    def category(self, axis: str, **scale: Any) -> Spec:
        """An axis of labels: text in the order of the rows, numbers ascending."""
        names, text = self.values(axis), self.is_text(axis)
        ticks: Spec = {"labelOverlap": "greedy", "ticks": False, "labelPadding": 5}
        if axis == "x":
            long = text and len(names) * max(map(len, names)) > _LETTERS_ACROSS
            ticks |= {"labelAngle": -45 if long else 0, "labelSeparation": 2 if long else 8}
        default = None if text else title_of(self.columns[axis])
        return {
            "field": axis,
            "type": "ordinal",
            "title": self.options.get(f"{axis}_title", default),
            "scale": scale | {"domain": names if text else sorted(names)},
            "axis": ticks,
        }

    def colours(self) -> dict[str, str]:
        given = {_key(name): colour for name, colour in self.options.get("colors", {}).items()}
        return style.colours_of(self.values("color"), given)

    def colour(self, legend: bool = True) -> Spec:
        """The `color` channel, to merge into an encoding."""
        if "color" not in self:
            return {"color": {"value": self.ink or style.BLUE}}
        colours = self.colours()
        scale = {"domain": list(colours), "range": list(colours.values())}
        found: Spec = {"field": "color", "type": "nominal", "scale": scale, "title": None}
        if (name := self.columns.get("color")) and self.rows[name].dtype not in _TEXTS:
            found["title"] = title_of(name)
        columns = 4 if max(map(len, colours)) <= 22 else 3 if max(map(len, colours)) <= 32 else 2
        return {
            "color": found
            | {"legend": {"columns": columns, "symbolOpacity": 1} if legend else None}
        }

    def size(self, width: int = style.WIDTH, height: int = style.HEIGHT) -> tuple[int, int]:
        """Of one panel."""
        panels = min(len(self.values("panel")), _MOST_PANELS) if "panel" in self else 1
        each = width if panels == 1 else max(140, width // panels - 30)
        return self.options.get("width", each), self.options.get("height", height)

    def figure(
        self, layers: Callable[[pl.DataFrame], list[Spec]], size: tuple[int, int] | None = None
    ) -> Figure:
        """`layers` draws the rows of one panel."""
        width, height = size or self.size()
        parts = [self.data]
        if "panel" in self:
            parts = self.data.partition_by("panel", maintain_order=True)
        if len(parts) > _MOST_PANELS:
            self.notes.append(WORDS("notes.panels", drawn=_MOST_PANELS, given=len(parts)))
        panels: list[Spec] = []
        for part in parts[:_MOST_PANELS]:
            panels.append({"width": width, "height": height, "layer": layers(part)})
            if "panel" in self:
                panels[-1]["title"] = {"text": part["panel"][0], "fontSize": 12, "limit": width}
            if self.is_text("y") and len(panels) > 1:
                for one in panels[-1]["layer"]:
                    one["encoding"]["y"] = one["encoding"]["y"] | {"axis": None}
        spec: Spec = panels[0] if len(panels) == 1 and "panel" not in self else {"hconcat": panels}
        if self.notes:
            note = {"text": " ".join(self.notes), "orient": "bottom", "anchor": "start"}
            spec["title"] = note | {"fontSize": 11, "fontWeight": "normal"}
        return Figure(self.rows, spec, self.options.get("title", ""))

    def nothing(self) -> Figure:
        return Figure(self.rows, None, self.options.get("title", ""))


def layer(data: pl.DataFrame, mark: str, encoding: Spec, **look: Any) -> Spec:
    values = data.with_columns(cs.datetime().dt.epoch("ms"), cs.float().round_sig_figs(12))
    return {
        "data": {"values": values.to_dicts()},
        "mark": {"type": mark, "aria": "description" in encoding, **look},
        "encoding": encoding,
    }


def field(name: str) -> Spec:
    return {"field": name}


def _frame(rows: Any) -> pl.DataFrame:
    if isinstance(rows, pl.DataFrame | pl.LazyFrame):
        return rows.lazy().collect()
    if hasattr(rows, "iloc"):  # pandas, as Step.table gives it
        rows = rows.astype(object).where(rows.notna(), None).to_dict("list")
    return pl.DataFrame(rows, strict=False, infer_schema_length=None)


def _key(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def _is_share(name: str) -> bool:
    return name == "share" or name.endswith("_share")


def title_of(name: str) -> str:
    """'step_ms' -> 'Step (ms)'."""
    suffix = next((suffix for suffix in _UNITS if name.endswith(suffix)), "")
    words = (_CAPITALS.get(word, word) for word in name.removesuffix(suffix).split("_"))
    return units.sentence(" ".join(words)) + _UNITS.get(suffix, "")
