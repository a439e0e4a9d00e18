"""Whether a measured load was like production, trait by trait."""

from typing import Literal

from audit_lib.measure.points import Point
from audit_lib.measure.traffic.results import Check, Shape
from audit_lib.words import Words

WORDS = Words(__file__)

LENGTH_TOLERANCE, SHARE_TOLERANCE = 0.2, 0.1
_TAIL_TOLERANCE, _CORRELATION_TOLERANCE, _BURST_TOLERANCE = 0.35, 0.25, 0.5

MEAN_INPUT, MEAN_OUTPUT = WORDS("traits.input.mean"), WORDS("traits.output.mean")
IDEAL_HIT, STRUCTURED = WORDS("traits.ideal_cache_hit"), WORDS("traits.structured_share")
# The attribute of `Shape`, its tolerance, and whether that is relative.
_TRAITS = (
    ("input.mean", LENGTH_TOLERANCE, True),
    ("input.p90", _TAIL_TOLERANCE, True),
    ("output.mean", LENGTH_TOLERANCE, True),
    ("output.p90", _TAIL_TOLERANCE, True),
    ("length_correlation", _CORRELATION_TOLERANCE, False),
    ("ideal_cache_hit", SHARE_TOLERANCE, False),
    ("turns_per_session", _TAIL_TOLERANCE, True),
    ("burstiness", _BURST_TOLERANCE, True),
    ("structured_share", SHARE_TOLERANCE, False),
)


def check_fidelity(
    production: Shape,
    load: Shape | None,
    point: Point | None,
    served_hit: float | None = None,
    length_scale: float = 1,
) -> tuple[Check, ...]:
    """A benchmark that kept no requests is judged on its point's mean lengths.

    Its prompts repeated at least `served_hit`, what the cache served. That can show that they
    repeat as much as production's, or more, but never that they repeat less.
    """
    known: dict[str, float | None] = {}
    if point:
        known = {"input.mean": point.mean_input_tokens, "output.mean": point.mean_output_tokens}
    if served_hit is not None and served_hit >= (production.ideal_cache_hit or 0) - SHARE_TOLERANCE:
        known["ideal_cache_hit"] = served_hit
    checks = []
    for path, tolerance, relative in _TRAITS:
        wanted, got = _trait(production, path), _trait(load, path)
        got = known.get(path) if got is None else got
        if got is not None and path.startswith(("input.", "output.")):
            got /= length_scale
        if path == "turns_per_session" and production.turns_inferred:
            got = None
        matches = None
        if wanted is not None and got is not None:
            matches = abs(got - wanted) <= tolerance * (abs(wanted) if relative else 1)
        name, consequence = WORDS(f"traits.{path}"), WORDS(f"distorts.{path}")
        checks.append(Check(name, wanted, got, matches, consequence))
    if length_scale != 1:
        close = abs(length_scale - 1) <= LENGTH_TOLERANCE
        name, consequence = WORDS("traits.length_scale"), WORDS("distorts.length_scale")
        checks.append(Check(name, 1, length_scale, close, consequence))
    return tuple(checks)


def _trait(shape: Shape | None, path: str) -> float | None:
    value: object = shape
    for name in path.split("."):
        value = getattr(value, name, None)
    return value if isinstance(value, int | float) else None


def verdict_of(
    checks: tuple[Check, ...],
) -> Literal["representative", "not representative", "unknown"]:
    """Representative needs the lengths shown to match, and the prefixes if production has any."""
    if any(check.matches is False for check in checks):
        return "not representative"
    needed = [
        check
        for check in checks
        if check.trait in (MEAN_INPUT, MEAN_OUTPUT)
        or (check.trait == IDEAL_HIT and (check.production or 0) > SHARE_TOLERANCE)
    ]
    return "representative" if needed and all(check.matches for check in needed) else "unknown"
