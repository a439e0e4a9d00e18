"""What changes would do to latency and throughput, held against the customer's targets.

The model gives the ratio, and the measurements give the level that it is applied to.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter

import numpy as np

from audit_lib.evidence.benchmark import Latency
from audit_lib.measure.points import Point
from audit_lib.roadmap import batching
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.moves import State
from audit_lib.roadmap.results import ADVICE

_SLIGHTLY = 1.1
_SLOWEST_WITHOUT_TARGET = 2.0
_LATENCIES = ADVICE["latency.names"]


@dataclass(frozen=True)
class Shift:
    """One latency in milliseconds, today and after the changes. `seen` says it was measured."""

    name: str
    today: float
    after: float
    target: float | None
    seen: bool

    @property
    def breaks(self) -> bool:
        """It takes a target that holds past its limit, or clearly worsens one that is missed."""
        if self.target is None or not self.seen:
            return False
        return self.after > (self.target if self.today <= self.target else _SLIGHTLY * self.today)


def shifts(facts: Facts, start: State, state: State) -> list[Shift]:
    if not (start.prediction and state.prediction):
        return []
    targets, measured = facts.measured.variant.targets, start.calibration is not None
    found = []
    for key, name in _LATENCIES.items():
        field, target, latency = f"{key}_ms", getattr(targets, f"p95_{key}_ms"), attrgetter(key)
        before, after = getattr(start.prediction, field), getattr(state.prediction, field)
        if (
            before
            and after
            and not (key == "tpot" and facts.point and facts.point.tokens == "input")
        ):
            today = facts.point and batching.tail(latency(facts.point))
            seen = bool(today) or field == "tpot_ms" or not measured
            level = _at_measured_load(facts, start, state, field, latency) if today else None
            today = today or before
            found.append(Shift(name, today, after * (level or today / before), target, seen))
    return found


def _at_measured_load(
    facts: Facts, start: State, state: State, field: str, latency: Callable[[Point], Latency]
) -> float | None:
    """The measured tail over the modelled mean at a heavier load, read off the sweep."""
    if not (start.workload and state.workload) or batching.limit_met(facts):
        return None
    load = state.workload.concurrency
    pairs = ((point.concurrency, batching.tail(latency(point))) for point in facts.sweep)
    known = sorted({loaded: ms for loaded, ms in pairs if loaded and ms}.items())
    if load == start.workload.concurrency or not known or load > known[-1][0]:
        return None
    unchanged = replace(start, workload=replace(start.workload, concurrency=load)).prediction
    mean = unchanged and getattr(unchanged, field)
    loads, tails = zip(*known, strict=True)
    return float(np.interp(load, loads, tails)) / mean if mean else None


def objection(facts: Facts, start: State, state: State) -> str:
    """Why the deployment in that state would not do, if it would not."""
    for shift in shifts(facts, start, state):
        if shift.breaks:
            return ADVICE("latency.breaks", **vars(shift))
    before, after, targets = start.prediction, state.prediction, facts.measured.variant.targets
    if not (before and after and start.workload and state.workload):
        return ""
    for kind in ("output", "input"):
        target, now, then = (
            getattr(one, f"{kind}_tokens_per_s") for one in (targets, before, after)
        )
        if target and then < min(target, now):
            return ADVICE("latency.too_few", rate=then, kind=kind, target=target)
    speed = after.output_tokens_per_s / before.output_tokens_per_s
    slower = state.workload.concurrency / start.workload.concurrency / speed
    if not targets.p95_tpot_ms and slower > _SLOWEST_WITHOUT_TARGET:
        return ADVICE("latency.too_slow", times=slower)
    return ""


def measured_words(before: Point, after: Point) -> str:
    pairs = (
        (name, batching.tail(getattr(before, key)), batching.tail(getattr(after, key)))
        for key, name in _LATENCIES.items()
    )
    return " ".join(
        ADVICE("latency.went", name=name, today=old, after=new)
        for name, old, new in pairs
        if old and new
    )


def latency_words(facts: Facts, start: State, state: State) -> str:
    sentences = []
    for shift in shifts(facts, start, state):
        steady = 1 / _SLIGHTLY < shift.after / shift.today < _SLIGHTLY
        if shift.seen:
            sentences.append(ADVICE("latency.stays" if steady else "latency.moves", **vars(shift)))
        elif shift.target:
            sentences.append(ADVICE("latency.unseen", name=shift.name))
    if not (sentences and start.workload and state.workload):
        return ""
    was, now = (round(one.workload.concurrency) for one in (start, state) if one.workload)
    setting = ADVICE(
        "latency.setting",
        tail=facts.point and batching.tail(facts.point.tpot) != facts.point.tpot.typical,
        together=len(state.moves) > 1,
        was=was,
        now=now if now != was else None,
    )
    return " ".join(filter(None, [*sentences, setting]))
