"""Whether to buy GPUs: today's fleet, held against what the demand needs."""

from collections.abc import Sequence
from dataclasses import replace

from audit_lib.measure.measurements import Measurements
from audit_lib.roadmap.plans.describe import WORDS
from audit_lib.roadmap.plans.planning import Planning, planning_of
from audit_lib.roadmap.pricing import Budget, fleet_after
from audit_lib.roadmap.results import Item, Range, ScaleOut, Verdict


def replica_rate(measured: Measurements) -> float | None:
    """The output tokens/s that one copy of today's deployment carries within the targets.

    A light test shows only a part of that, so the calibrated model gives the rest. None if the
    servers were nearly idle and the model cannot.
    """
    point, planning = measured.loads.operating, planning_of(measured)
    seen = point.sustained("output") if point else None
    today = planning.today if seen and planning.calibrated else None
    if today is None:
        return seen
    if today.near_idle and today.usable < (planning.need.peak or 0):
        return None
    return today.tokens_per_s / planning.replicas


def with_buying(
    verdict: Verdict,
    measured: Measurements,
    budget: Budget,
    saving: Range | None,
    items: Sequence[Item],
) -> Verdict:
    """Changes are worth waiting for when they are priced, or end the GPUs' waiting for the host."""
    changes = saving is not None or (bool(items) and verdict.constraint == "host")
    figures: dict[str, object] = {}
    if measured.demand and planning_of(measured).calibrated:
        after = fleet_after(budget, items, saving)
        case, figures = _for_the_demand(verdict, measured, budget, after, changes)
        if case == "unknown.light_test" or all(one.measured_as for one in items if one.saving):
            figures["planned"] = None
    elif verdict.constraint == "unknown" or verdict.confidence == "low":
        case = "unknown.unsure"
    elif verdict.constraint == "underload":
        case = "defer.not_full"
    elif changes and verdict.constraint != "capacity":
        case = "defer.changes_first"
    else:
        case = "unknown.unsure" if measured.demand else "unknown.no_demand"
    answers: dict[str, ScaleOut] = {"buy": "buy", "defer": "defer", "unknown": "unknown"}
    buying = f"{WORDS(f'buying.{case}', **figures)} {WORDS('buying.planned', **figures)}".strip()
    return replace(verdict, scale_out=answers[case.partition(".")[0]], buying=buying)


def _for_the_demand(
    verdict: Verdict, measured: Measurements, budget: Budget, after: Range | None, changes: bool
) -> tuple[str, dict[str, object]]:
    planning, point = planning_of(measured), measured.loads.operating
    need, today, rate = planning.need, planning.today, replica_rate(measured)
    if not (planning.whole and point and point.tokens == "output" and need.peak):
        return "unknown.partial", {}
    if today is None:
        predicted = planning.under(p95_tpot_ms=None, p95_ttft_ms=None).today
        return "defer.too_slow" if predicted else "unknown.unsure", {}
    load = {"peak": need.peak, "load": "mean demand" if need.only_mean else "peak"}
    if rate is None:
        return "unknown.light_test", {**load}
    each, carried = today.gpus // planning.replicas, rate * planning.replicas
    as_it_is = each * (budget.replicas(0) or 1)
    sure, tuned, worst = _after_changes(planning, after or Range(1, 1, 1))
    planned = best.gpus if (best := planning.own and planning.own.best) else 0
    stated = bool(measured.demand and measured.demand.replicas)
    figures: dict[str, object] = {
        **load,
        "headroom": need.headroom or None,
        "gpus": today.gpus,
        "carried": carried,
        "predicted": not today.near_measured,
        "as_it_is": as_it_is,
        "tuned": tuned if tuned < as_it_is else None,
        "fewer": tuned if tuned < today.gpus else None,
        "worst": worst,
        "planned": planned if tuned < min(planned, as_it_is) else None,
        "more": max(0, tuned - today.gpus),
        "surely": sure - today.gpus if sure < tuned else None,
        "stated": stated,
    }
    if as_it_is <= today.gpus:
        return "defer.enough", figures
    if not today.near_measured or (today.at_least and verdict.constraint == "underload"):
        return "unknown.light_test", figures
    if worst <= today.gpus:
        return "defer.enough_after", figures
    fixable = changes and verdict.constraint != "capacity"
    if fixable and (sure <= today.gpus or not stated):
        return "defer.short_after", figures
    if tuned <= today.gpus:
        return "unknown.may_do", figures
    return ("buy.short" if sure > today.gpus else "unknown.close"), figures


def _after_changes(planning: Planning, replicas: Range) -> tuple[int, ...]:
    """The fewest, the expected and the most GPUs of today's type, by the roadmap or the plan."""
    ways = [[round(planning.base.gpus * bound) for bound in replicas]]
    if best := planning.own and planning.own.best:
        ways.append(list(map(int, best.gpus_range)))
    return tuple(min(way[bound] for way in ways) for bound in range(len(Range._fields)))
