"""Baseline, tuned and stable: three milestones that each end in a measured number."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import polars as pl

from audit_lib import units
from audit_lib.measure.compare import compare
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.points import Point, check_targets, operating_point
from audit_lib.measure.points.alike import same_workload
from audit_lib.measure.scope.criteria import (
    Status,
    check_criteria,
    status_of,
    target_point,
    targets_met,
)
from audit_lib.params import BASELINE
from audit_lib.params.scope import Targets
from audit_lib.words import Words

WORDS = Words(__file__)

_RECOVERED_FACTOR = 1.5


@dataclass(frozen=True)
class Milestone:
    name: str
    goal: str
    status: Status
    result: str
    variant: str | None = None
    measured: float | None = None
    unit: str | None = None


def milestones(variants: Mapping[str, Measurements]) -> list[Milestone]:
    tuned = _tuned(variants)
    return [_baseline(variants[BASELINE]), tuned, _stable(variants, tuned.variant)]


def _at(point: Point, name: str, goal: str, met: bool | None, remark: str = "") -> Milestone:
    unit = f"{point.tokens} tokens/s"
    result = WORDS("milestone.result", rate=units.number(point.rate()), unit=unit, load=point.load)
    result += WORDS("milestone.remark", remark=remark or None)
    return Milestone(name, goal, status_of(met), result, point.variant, point.rate(), unit)


def _baseline(measured: Measurements) -> Milestone:
    targets, points = measured.variant.targets, measured.points
    goal = WORDS("baseline.goal")
    if point := target_point(points, targets):
        return _at(point, "baseline", goal, True)
    at_target = (p for p in points if targets.concurrency in (None, p.concurrency) and not p.spike)
    if broken := next((point for point in at_target if point.invalid), None):
        return Milestone("baseline", goal, "failed", str(broken.invalid), BASELINE)
    result = WORDS("baseline.no_load")
    if operating_point(points, targets):
        result = WORDS("baseline.other_load", concurrency=targets.concurrency)
    return Milestone("baseline", goal, "not yet measured", result)


def _tuned(variants: Mapping[str, Measurements]) -> Milestone:
    """The best of the changes: one that passed, and among those the cheapest."""
    base = variants[BASELINE]
    has_targets = any(one.target is not None for one in check_criteria(base, {}))
    goal = WORDS("tuned.goal")
    if not has_targets:
        goal = WORDS("tuned.goal_without_targets")
    tried = []
    for name, measured in variants.items():
        point = target_point(measured.points, measured.variant.targets)
        if name == BASELINE or point is None:
            continue
        cheaper, ratio = _against(base, measured)
        met, remark = cheaper, WORDS("tuned.other_workload")
        if ratio:
            remark = WORDS("tuned.ratio", ratio=ratio)
        if has_targets:
            found = check_criteria(measured, {})
            met = targets_met(found)
            short = [one.name for one in found if one.status == status_of(met) and not met]
            missed = WORDS(
                "tuned.misses" if met is False else "tuned.lacks", names=", ".join(short)
            )
            remark = missed if short else WORDS("tuned.meets")
        tried.append(
            ((met is True, met is None, ratio or 0), _at(point, "tuned", goal, met, remark))
        )
    if not tried:
        result = WORDS("tuned.untried")
        return Milestone("tuned", goal, "not yet measured", result)
    return max(tried, key=lambda entry: entry[0])[1]


def _against(base: Measurements, other: Measurements) -> tuple[bool | None, float | None]:
    """Whether the change is cheaper beyond noise, and its tokens for the same money."""
    prices = base.setup.price, other.setup.price
    price_ratio = prices[1] / prices[0] if prices[0] and prices[1] else None
    declared = bool(other.variant.applies)
    found = compare(base.points, other.points, base.variant.targets, price_ratio, declared=declared)
    if not found or not same_workload(found[0].headline.base, found[0].headline.other):
        return None, None
    return found[0].headline.standing == "ahead", found[0].headline.ratio


def _stable(variants: Mapping[str, Measurements], tuned: str | None) -> Milestone:
    """On the tuned variant where that was spiked, else on the last variant that was."""
    targets = variants[BASELINE].variant.targets
    limited = targets.p95_ttft_ms or targets.p95_tpot_ms
    goal = WORDS("stable.goal" if limited else "stable.goal_without_targets")
    spiked = [point for measured in variants.values() for point in measured.points if point.spike]
    if not spiked:
        return Milestone("stable", goal, "not yet measured", WORDS("stable.untried"))
    point = ([point for point in spiked if point.variant == tuned] or spiked)[-1]
    return _at(point, "stable", goal, *_withstood(point, targets))


def _withstood(point: Point, targets: Targets) -> tuple[bool | None, str]:
    if point.failed:
        return False, WORDS("stable.failed", failed=point.failed)
    if point.invalid:
        return None, point.invalid
    checks = [check for check in check_targets(point, targets) if check.unit == "ms"]
    if not checks:
        return _recovered(point)
    outcomes: Sequence[bool | None] = [check.met for check in checks]
    remark = ", ".join(f"{check.name} {units.number(check.measured)} ms" for check in checks)
    return False if False in outcomes else None if None in outcomes else True, remark


def _recovered(point: Point) -> tuple[bool | None, str]:
    """The later half of the requests after the spike, against those before it."""
    requests = point.per_request
    if requests is None or "phase" not in requests.columns:
        return None, WORDS("stable.no_phases")
    before, after = (
        requests.filter(pl.col("phase") == phase)["e2e_ms"].drop_nulls()
        for phase in ("before", "after")
    )
    if before.is_empty() or after.is_empty():
        return None, WORDS("stable.few_requests")
    was, now = (part.quantile(0.5, "linear") or 0 for part in (before, after[len(after) // 2 :]))
    remark = WORDS("stable.latency", was=was, now=now)
    return now <= _RECOVERED_FACTOR * was, remark
