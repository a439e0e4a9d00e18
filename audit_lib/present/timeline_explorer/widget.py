"""The zoomable timeline in JupyterLab. The kernel draws it as SVG; the browser loads nothing."""

import base64
import gzip
import re
from collections.abc import Callable, Iterable, Sequence
from html import escape
from typing import Any

import ipywidgets as widgets
import polars as pl

from audit_lib import units
from audit_lib.errors import AuditError
from audit_lib.evidence.trace import Trace
from audit_lib.measure.timeline import Timeline, queries
from audit_lib.present.timeline_explorer import perfetto
from audit_lib.present.timeline_explorer.lanes import Lanes
from audit_lib.words import Words

words = Words(__file__)
_ALL = "all"
_WIDTH = 760
_NARROWEST_NS = 1000
_MOST_STEP_OPTIONS = 2000
_MOST_GAP_OPTIONS, _MOST_HOST_ROWS = 30, 8
_LABELLED_MARK = re.compile(r'<path aria-label="([^"<>]*)"([^<>]*?)/>')


class Explorer:
    """`view` is the widget. `window` is in nanoseconds from the rank's first step."""

    def __init__(self, timeline: Timeline, traces: Sequence[Trace]) -> None:
        self._timeline, self._traces = timeline, traces
        self._lanes = Lanes(timeline, timeline.ranks["label"][0])
        self._gaps = queries.longest_gaps(timeline).head(_MOST_GAP_OPTIONS).to_dicts()
        self._settling = False
        self.window = (0, 0)
        gaps = [(words("gap.option", **gap), index) for index, gap in enumerate(self._gaps)]
        self.gap = widgets.Dropdown(
            options=gaps, value=None, description=words("gap.picker"), layout={"width": "520px"}
        )
        self.rank = widgets.Dropdown(options=timeline.ranks["label"].to_list(), description="Rank")
        self.phase = widgets.Dropdown(options=[_ALL], description="Phase")
        self.step = widgets.Dropdown(options=[_ALL], description="Step")
        self.slider = widgets.FloatRangeSlider(
            description="ms",
            step=0.001,
            readout_format=".3f",
            continuous_update=False,
            layout={"width": f"{_WIDTH + 100}px"},
        )
        self.picture, self.download, self.about_gap = (widgets.HTML() for _ in range(3))
        self.buttons = {
            "Zoom in": self._button("Zoom in", lambda: self._move(scale=1 / 3)),
            "Zoom out": self._button("Zoom out", lambda: self._move(scale=3)),
            "Earlier": self._button("Earlier", lambda: self._move(shift=-0.8)),
            "Later": self._button("Later", lambda: self._move(shift=0.8)),
            "Export": self._button(words("export.button"), self._export),
        }
        for picker in (self.rank, self.phase, self.step, self.slider):
            picker.observe(self._changed, names="value")
        self.gap.observe(self._jump, names="value")
        pickers = widgets.HBox([self.rank, self.phase, self.step])
        buttons = widgets.HBox(list(self.buttons.values()))
        controls = [pickers, self.gap, self.slider, buttons, self.download]
        self.view = widgets.VBox([*controls, self.picture, self.about_gap])
        self._changed({"owner": self.rank})

    @staticmethod
    def _button(text: str, action: Callable[[], None]) -> Any:
        button = widgets.Button(description=text)
        button.on_click(lambda _: action())
        return button

    def _changed(self, change: dict[str, Any]) -> None:
        if self._settling:
            return
        if change["owner"] is self.slider:
            self._show(*(round(ms * 1e6) for ms in self.slider.value))
            return
        self._settling = True
        try:
            self.gap.value, self.about_gap.value = None, ""
            steps = self._of_rank()
            if self.phase.value != _ALL:
                steps = steps.filter(phase=self.phase.value)
            listed = steps.top_k(_MOST_STEP_OPTIONS, by="duration_ns").sort("step")
            options = listed.select("step", "phase", "duration_ns").iter_rows()
            _offer(
                self.step, [(f"{n}: {phase}, {units.duration(ns)}", n) for n, phase, ns in options]
            )
        finally:
            self._settling = False
        if self.step.value != _ALL:
            steps = steps.filter(step=self.step.value)
        self._show(steps["start_ns"][0], steps["end_ns"][-1])

    def _of_rank(self) -> pl.DataFrame:
        """The chosen rank's steps. The lanes and the phases on offer follow it."""
        if self.rank.value != self._lanes.label:
            self._lanes = Lanes(self._timeline, self.rank.value)
        steps = self._lanes.steps
        _offer(self.phase, [(name, name) for name in steps["phase"].unique().sort()])
        return steps

    def _jump(self, change: dict[str, Any]) -> None:
        """Shows a gap with half its length on each side, and what the host did meanwhile."""
        if self._settling or (index := change["new"]) is None:
            return
        gap = self._gaps[index]
        self.rank.value, self.phase.value, self.step.value = gap["label"], _ALL, _ALL
        self._settling = True
        self.gap.value = index
        start, length = gap["start_ns"], gap["duration_ns"]
        self._show(start - length // 2, start + length + length // 2)
        host = queries.host_events(self._timeline.ranks.filter(label=gap["label"]), self._traces)
        during = queries.during(host, start, length).head(_MOST_HOST_ROWS).collect()
        listing = _listing(words["gap.headings"], during["name", "kind", "overlap_ns"], length)
        self.about_gap.value = f"<p>{escape(words('gap.about', **gap))}</p>{listing}"

    def _move(self, scale: float = 1, shift: float = 0) -> None:
        start, end = self.window
        middle, half = (start + end) / 2 + shift * (end - start), (end - start) * scale / 2
        self._show(round(middle - half), round(middle + half))

    def _show(self, start: int, end: int) -> None:
        lanes = self._lanes
        whole = max(lanes.steps["end_ns"][-1], _NARROWEST_NS)
        length = min(max(end - start, _NARROWEST_NS), whole)
        start = min(max(start, 0), whole - length)
        self.window = (start, start + length)
        self._settling = True
        try:
            self.slider.max = whole / 1e6
            self.slider.value = (start / 1e6, (start + length) / 1e6)
        finally:
            self._settling = False
        drawn = lanes.chart(*self.window, _WIDTH)
        if self.gap.value is not None:
            gap = self._gaps[self.gap.value]
            edges = gap["start_ns"], gap["start_ns"] + gap["duration_ns"]
            for at, text in zip(edges, words["gap.edges"], strict=True):
                if start <= at <= start + length:
                    drawn = drawn.rule(x=at / 1e6, text=text * (length < 8 * gap["duration_ns"]))
        svg = _LABELLED_MARK.sub(r"<path\2><title>\1</title></path>", drawn.svg())
        self.download.value = ""
        self.picture.value = svg + _listing(words["headings"], lanes.largest(*self.window), length)

    def _export(self) -> None:
        try:
            text = perfetto.export(self._timeline, self._traces, self._lanes.label, self.window)
        except AuditError as error:
            self.download.value = escape(str(error))
            return
        data = base64.b64encode(gzip.compress(text.encode(), 3)).decode()
        name = f"rank-{self._lanes.steps['rank'][0]}-window.perfetto.json.gz"
        self.download.value = words("export.link", name=name, data=data)


def _offer(picker: Any, options: list[tuple[str, Any]]) -> None:
    """New options, keeping the choice if it is still among them."""
    chosen, offered = picker.value, ((_ALL, _ALL), *options)
    if tuple(picker.options) != offered:
        picker.options = offered
        picker.value = chosen if any(value == chosen for _, value in options) else _ALL


def _listing(headings: Iterable[str], largest: pl.DataFrame, window_ns: int) -> str:
    """Each row of `largest` describes something, and ends with its time."""
    rows = [("th", tuple(headings))] + [
        ("td", (*(str(c or "") for c in about), units.duration(ns), units.percent(ns / window_ns)))
        for *about, ns in largest.rows()
    ]
    lines = (
        "".join(f'<{tag} style="text-align:left;padding:0 8px">{escape(c)}</{tag}>' for c in cells)
        for tag, cells in rows
    )
    return f'<table style="line-height:1.6"><tr>{"</tr><tr>".join(lines)}</tr></table>'
