"""A slider whose number can also be typed."""

import re
from collections.abc import Callable
from typing import Any

from audit_lib.words import Words

WORDS = Words(__file__)

_GROUPED = re.compile(r"[1-9]\d{0,2}([, _']\d{3})+(\.\d*)?")
_PLAIN = re.compile(r"\d+\.?\d*|\.\d+")
_DECIMAL_COMMA = re.compile(r"\d+,\d{1,2}|0,\d+")
LABEL_WIDTH = "14em"


def typed_number(text: str) -> float | None:
    """'20,000' and '20 000' are twenty thousand, '2,5' is two and a half, and '' is 0."""
    text = " ".join(text.split()) or "0"
    if _GROUPED.fullmatch(text):
        return float(re.sub(r"[, _']", "", text))
    if _PLAIN.fullmatch(text) or _DECIMAL_COMMA.fullmatch(text):
        return float(text.replace(",", "."))
    return None


class Number:
    """Show `widget`, and read `value`, which is 0 when it is not set.

    A slider's own readout stops reading at a comma and at the slider's end, so a text box takes its
    place. The slider grows to hold what is typed.
    """

    def __init__(self, label: str, value: float | None, reach: float, step: float = 1) -> None:
        import ipywidgets as widgets

        self.value = float(value or 0)
        self._callbacks: list[Callable[[], None]] = []
        self._following = False
        self.slider = widgets.FloatSlider(
            self.value,
            max=2 * max(self.value, reach, step),
            step=step,
            description=label,
            readout=False,
            continuous_update=False,
            style={"description_width": LABEL_WIDTH},
            layout={"width": "34em"},
        )
        self.box = widgets.Text(self._text(), continuous_update=False, layout={"width": "8em"})
        self._problem = widgets.Label()
        self.slider.observe(lambda change: self._set(change["new"]), "value")
        self.box.observe(lambda change: self._set(typed_number(change["new"])), "value")
        self.widget: Any = widgets.HBox([self.slider, self.box, self._problem])

    def on_change(self, callback: Callable[[], None]) -> None:
        self._callbacks.append(callback)

    def _text(self) -> str:
        return f"{self.value:,.10g}"

    def _set(self, value: float | None) -> None:
        if self._following:
            return
        if value is None:
            self._problem.value = WORDS("controls.not_a_number", value=self._text())
            return
        self.value, self._problem.value, self._following = value, "", True
        self.slider.max = max(self.slider.max, value)
        self.slider.value, self.box.value = value, self._text()
        self._following = False
        for callback in self._callbacks:
            callback()
