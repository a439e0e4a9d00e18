"""Values from another tool's JSON, which may be missing or of any type."""

from typing import Any

from audit_lib.private import redact
from audit_lib.words import Words

WORDS = Words(__file__)

# Beyond any count, rate or time that a benchmark reports, and far inside a 64-bit integer.
_LARGEST = 1e15
_SMALLEST = 1e-9
_TOLERATED_FAILURES = 0.01


def at(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def amount(value: Any) -> float | None:
    """A finite number that is not negative, also when it is written as text."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if number == 0 or _SMALLEST <= number < _LARGEST else None


def whole(value: Any) -> int | None:
    number = amount(value)
    return None if number is None else round(number)


def name(value: Any) -> str | None:
    return redact(value.strip())[:120] or None if isinstance(value, str) else None


def ratio(top: float | None, bottom: float | None) -> float | None:
    return top / bottom if top is not None and bottom else None


def product(one: float | None, other: float | None) -> float | None:
    return None if one is None or other is None else one * other


def failure(succeeded: int | None, failed: int | None) -> str | None:
    """Why a run with these counts is invalid, if it is."""
    if succeeded == 0:
        return WORDS("invalid.none_succeeded")
    if succeeded and failed and failed > _TOLERATED_FAILURES * (succeeded + failed):
        return WORDS("invalid.failed", failed=failed, sent=succeeded + failed)
    return None
