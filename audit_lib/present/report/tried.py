"""What page one says of each change in the params, whether it was measured or only predicted."""

from collections.abc import Mapping
from typing import Any

from audit_lib import units
from audit_lib.model.ranges import Range
from audit_lib.params import BASELINE
from audit_lib.present.report.amounts import cost_of, share_range
from audit_lib.present.report.blocks import WORDS, joined
from audit_lib.words import say_first

Results = Mapping[str, Any]


def load_of(point: Results) -> str:
    hours = (point["duration_s"] or 0) / 3600
    figures = {
        "rate": point["request_rate"],
        "concurrency": point["concurrency"],
        "hours": hours >= 1 and hours,
        "in_flight": round(point["achieved_concurrency"] or 0),
    }
    return say_first(WORDS["cost.load"], {name: value or None for name, value in figures.items()})


def tried(change: Results, results: Results) -> str:
    proof, comparison = change["proof"], change["comparison"]
    kind = "name" if change["based_on"] == BASELINE else "against"
    name = WORDS(f"tried.{kind}", name=change["name"], base=change["based_on"])
    if not comparison:
        return _untried(name, change)
    if proof["measured"] is None:
        return joined(WORDS("tried.other", name=name), comparison["summary"])
    main = _costs(comparison, results)
    others = (_costs(other, results) for other in comparison["other_workloads"])
    # One load's result never stands alone for a change that also loses at another.
    both_ways = {"ahead", "behind"} <= {point["standing"] for point in comparison["points"]}
    return joined(
        WORDS("tried.measured", name=name, **main) or WORDS("tried.other", name=name),
        _against_prediction(proof) if change["applies"] else "",
        comparison["summary"] if both_ways or not main else "",
        *(WORDS("tried.other_workload", **costs) for costs in others),
        change["mix"] and change["mix"]["balance"],
    )


def _costs(comparison: Results, results: Results) -> dict[str, Any]:
    """Before and after at a comparison's main load. Empty if the two are not priced alike."""
    match, points = comparison["headline"], {point["id"]: point for point in results["points"]}
    (before, unit), (after, other_unit) = (
        cost_of(points[match[key]], match["tokens"], results["currency"])
        for key in ("base_point", "point")
    )
    if not (before and after and unit == other_unit):
        return {}
    point = points[match["point"]]
    return {
        "before": units.money(before, unit),
        "after": units.money(after, unit),
        "tokens": match["tokens"],
        "load": load_of(point),
        "inputs": point["mean_input_tokens"],
        "outputs": point["mean_output_tokens"],
    }


def _against_prediction(proof: Results) -> str:
    if proof["outcome"] == "confirmed" and proof["predicted"]:
        return WORDS("tried.confirmed", **proof["predicted"])
    return str(proof["reason"])


def _untried(name: str, change: Results) -> str:
    predicted = change["predicted"]
    if change["cost"]["point"]:
        return WORDS("tried.unlike", name=name)
    return prediction(name, predicted)


def prediction(name: str, predicted: Results) -> str:
    """What a change that was not measured is expected to do to the cost."""
    if not predicted["saving"]:
        return joined(WORDS("tried.unknown", name=name), predicted["why_not"])
    saving = Range(**predicted["saving"])
    if saving.low >= 0:
        return WORDS("tried.cheaper", name=name, saving=share_range(saving))
    if saving.high <= 0:
        rise = Range(-saving.high, -saving.expected, -saving.low)
        return WORDS("tried.dearer", name=name, saving=share_range(rise))
    return WORDS("tried.open", name=name, best=f"{saving.high:.0%}", worst=f"{-saving.low:.0%}")
