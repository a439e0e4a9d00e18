"""The short names of workloads and servers, spelt out for a reader.

Ids, tables and `audit.json` keep the short names. A name that the user chose is left as it is.
"""

import re
from collections.abc import Iterable

from audit_lib.measure.points import Point
from audit_lib.measure.points.alike import changed_settings
from audit_lib.words import Words

WORDS = Words(__file__)

_LENGTHS = re.compile(r"(?:(\d+)\+)?(\d+)in-(\d+)out")
_NUMBERED = re.compile(r"settings \d+")
_SETTINGS_NAMED = 2


def workload_name(name: str | None, form: str = "names.requests") -> str | None:
    """'4096in-8out' -> 'requests of 4,096 tokens in and 8 out'."""
    if not (lengths := _LENGTHS.fullmatch(name or "")):
        return name
    shared, inputs, outputs = (int(part or 0) for part in lengths.groups())
    return WORDS.first(form, shared=shared or None, inputs=inputs, outputs=outputs)


def server_name(point: Point, among: Iterable[Point]) -> str | None:
    """'settings 2' -> 'settings 2 (max_running_requests 64)', by what sets it apart."""
    if not _NUMBERED.fullmatch(point.label or ""):
        return point.label
    others = {one.label: one for one in among if one.label != point.label}
    own = {
        key: value
        for one in others.values()
        for key, (value, _) in changed_settings(point.settings, one.settings).items()
    }
    named = [f"{key} {value}" for key, value in own.items()][:_SETTINGS_NAMED]
    more = len(own) - len(named) or None
    return WORDS.first("names.server", label=point.label, named=", ".join(named) or None, more=more)
