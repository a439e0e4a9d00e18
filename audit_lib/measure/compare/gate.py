"""Whether cost per token rose from one audit to the next, from their audit.json points."""

from typing import Any

from audit_lib import units
from audit_lib.errors import AuditError
from audit_lib.measure.compare.matching import match
from audit_lib.measure.points import Point
from audit_lib.measure.points.alike import same_load, same_workload
from audit_lib.params import BASELINE
from audit_lib.words import Words

WORDS = Words(__file__)

_KEPT = (
    "id variant origin label workload gpus concurrency request_rate achieved_concurrency "
    "mean_input_tokens mean_output_tokens input_tokens_per_s output_tokens_per_s"
)


def regressions(earlier: list[dict[str, Any]], later: list[dict[str, Any]]) -> list[str]:
    """A sentence for each baseline load whose cost per token rose beyond noise.

    Raises AuditError when the audits share no load, as a gate must not pass by comparing nothing.
    """
    found, compared = [], 0
    before = _baseline(earlier)
    for new, new_price in _baseline(later):
        alike = [(old, price) for old, price in before if _same_test(old, new)]
        if not alike:
            continue
        old, old_price = min(alike, key=lambda pair: pair[0].id != new.id)
        result = match(old, new, new_price / old_price if old_price and new_price else None)
        compared += result is not None
        if result and result.standing == "behind":
            also = WORDS("gate.other_count", differs=old.gpus != new.gpus)
            also += WORDS("gate.other_price", differs=old_price != new_price)
            found.append(
                WORDS(
                    "gate.rose",
                    tokens=old.tokens,
                    load=new.load,
                    id=new.id,
                    rise=1 / result.ratio - 1,
                    before=units.number(old.rate()),
                    after=units.number(new.rate(old.tokens)),
                    also=also,
                )
            )
    if not compared:
        raise AuditError(
            "The two runs share no valid baseline point (the same workload at the same load), so "
            "their costs cannot be compared. Measure the same workload, or choose another run."
        )
    return found


def _same_test(old: Point, new: Point) -> bool:
    marks = all(getattr(old, mark) == getattr(new, mark) for mark in ("label", "schema", "cold"))
    return marks and same_workload(old, new) and same_load(old, new)


def _baseline(rows: list[dict[str, Any]]) -> list[tuple[Point, float | None]]:
    """Valid baseline points with their GPU price. A cold run counts only if none is warm."""
    points = []
    for row in rows:
        if row.get("variant") != BASELINE or not row.get("valid") or row.get("spike"):
            continue
        fields: dict[str, Any] = {key: row.get(key) for key in _KEPT.split()}
        point = Point(
            schema=bool(row.get("schema")),
            cold=bool(row.get("cold")),
            repeats=row.get("repeats") or 1,
            samples=tuple(row.get("samples") or ()),
            **fields,
        )
        if point.rate():
            points.append((point, row.get("price_per_gpu_hour")))
    return [pair for pair in points if not pair[0].cold] or points
