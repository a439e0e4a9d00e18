"""One look for every chart. The colours are Okabe and Ito's, safe for colour-blind readers."""

from collections.abc import Iterable, Mapping
from itertools import cycle
from typing import Any

BLUE, ORANGE, GREEN, RED = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PINK, YELLOW, GREY, INK = "#56B4E9", "#CC79A7", "#F0E442", "#A6ADB4", "#1F2933"
SLATE = "#616E7C"
PALETTE = (BLUE, ORANGE, GREEN, PINK, SKY, RED, YELLOW, INK)
_PHASES = {"prefill": ORANGE, "decode": BLUE, "verify": GREEN, "draft": PINK, "mixed": SKY}
_MUTED = ("idle", "other", "unknown", "unexplained", "all")
_GREYS = (GREY, SLATE, "#D5D9DD")
WIDTH, HEIGHT = 560, 220
LABELLED_WIDTH = 420

_AXIS = {"labelFontSize": 11, "titleFontSize": 12, "titleFontWeight": "normal", "labelLimit": 280}
CONFIG: dict[str, Any] = {
    "font": "Liberation Sans, Arial, Helvetica, sans-serif",
    "background": "white",
    "view": {"continuousWidth": WIDTH, "continuousHeight": HEIGHT, "stroke": None},
    "mark": {"color": BLUE},
    "range": {"category": list(PALETTE), "heatmap": {"scheme": "blues"}},
    "axis": _AXIS | {"gridColor": "#E8EBEE", "domainColor": GREY, "tickColor": GREY},
    "axisQuantitative": {"tickCount": 6},
    "legend": _AXIS | {"orient": "bottom", "columns": 4},
    "header": _AXIS,
}


def colours_of(names: Iterable[str], given: Mapping[str, str]) -> dict[str, str]:
    """Those `given` come first. A phase has its own colour, and the rest take what is left."""
    present = dict.fromkeys(names)
    muted = [name for name in _MUTED if name in map(str.lower, present)]
    own = _PHASES | dict(zip(muted, cycle(_GREYS), strict=False))
    fixed = {name: given.get(name) or own.get(name.lower()) for name in present}
    spare = cycle([colour for colour in PALETTE if colour not in fixed.values()] or PALETTE)
    ordered = dict.fromkeys([*(name for name in given if name in present), *present])
    return {name: fixed[name] or next(spare) for name in ordered}


def colours(names: Iterable[str], grey: Iterable[str] = ()) -> dict[str, Any]:
    """Keyword arguments for `alt.Scale`: a colour for each name in order, grey for those given."""
    domain, muted = list(dict.fromkeys(names)), set(grey)
    coloured = [name for name in domain if name not in muted]
    return {
        "domain": domain,
        "range": [
            GREY if name in muted else PALETTE[coloured.index(name) % len(PALETTE)]
            for name in domain
        ],
    }
