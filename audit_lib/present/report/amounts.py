"""The amounts that the report and the index both state, so that they state them alike."""

from collections.abc import Iterable, Mapping
from typing import Any

from audit_lib.model.ranges import Range
from audit_lib.params.notes import Added
from audit_lib.roadmap.diagnosis import Diagnosis

GPU_SECONDS = "GPU-seconds"


def cost_of(row: Mapping[str, Any], tokens: str, currency: str) -> tuple[float | None, str]:
    """A million tokens' cost and its unit, from a point or a `cost` of `audit.json`."""
    priced = row.get(f"cost_per_million_{tokens}_tokens")
    if priced is not None:
        return priced, currency
    return row.get(f"gpu_seconds_per_million_{tokens}_tokens"), GPU_SECONDS


def headline_cost(results: Mapping[str, Any]) -> tuple[float | None, str, str]:
    """From `audit.json`: the baseline's cost per million tokens, its unit, and which tokens.

    It is that of the customer's own mix, where a prefill sweep and a decode sweep give one.
    """
    if at_mix := (results.get("mix") or {}).get("cost_per_million_output_tokens"):
        return at_mix, results["currency"], "output"
    tokens = results["cost"]["headline_tokens"] or "output"
    return *cost_of(results["cost"], tokens, results["currency"]), tokens


def monthly_saving(moneys: Iterable[Mapping[str, Any] | None]) -> dict[str, Any] | None:
    """What the items' `money` of `audit.json` comes to in a month: `kind` and `expected`.

    A replica that goes also cashes the spare capacity of earlier items, so the two never add.
    """
    monthly = [money for money in moneys if money and money["per_month"]]
    kind = "cash" if any(money["kind"] == "cash" for money in monthly) else "headroom"
    total = sum(money["per_month"]["expected"] for money in monthly if money["kind"] == kind)
    return {"kind": kind, "expected": total} if total > 0 else None


def monthly_saving_of(diagnosis: Diagnosis) -> dict[str, Any] | None:
    return monthly_saving(item["money"] for item in diagnosis.results()["roadmap"])


def rounded(amount: float) -> float:
    """Three significant digits: a monthly saving is not known to the dollar."""
    return float(f"{amount:.3g}")


def share_range(saving: Range | None) -> str:
    if saving is None:
        return "not estimated"
    low, expected, high = (f"{round(100 * share)}%" for share in saving)
    return expected if low == high else f"{expected} ({low} to {high})"


def own_saving(item: Added) -> Range | None:
    """The saving that the consultant gave for an item of their own."""
    return Range(**item.saving.model_dump()) if item.saving else None
