"""GPUs that have less work than they could do."""

import math
from collections.abc import Iterator
from typing import Any

from audit_lib.measure.points import meets_targets
from audit_lib.roadmap import batching, captures
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.results import Ledger, Level
from audit_lib.roadmap.symptoms.symptom import MATERIAL, Symptom, symptom

SMALL_BATCH = 16
_MOSTLY_IDLE = 0.5
_SMALL_BATCH_LOSS = 0.4  # Of decode's cost, which twice the traffic would save.
_REPRESENTATIVE_S = 300
_MOST_OF_A_DAY_S = 20 * 3600
_QUIET = 0.3
_LOOKS_BUSY = 0.8


def _fill(facts: Facts) -> dict[str, Any]:
    return {"batch": max(1, facts.activity.batch or 0), "room": facts.room}


def _load_was_chosen(facts: Facts) -> bool:
    """Heavier load was measured and passed over, because it gains nothing or misses a target."""
    lighter = facts.point in facts.sweep[:-1]
    tested = facts.point is not None and facts.point.origin != "log"
    return lighter and tested and not facts.measured.variant.targets.concurrency


def underloaded(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    activity, batch = facts.activity, facts.activity.batch
    small = bool(batch and batch < SMALL_BATCH and batch <= (facts.room or math.inf) / 4)
    strained = facts.queued or batching.limit_met(facts) or (activity.peak_kv_share or 0) > 0.5
    small, idle = small and not strained, activity.idle_share >= _MOSTLY_IDLE
    if _load_was_chosen(facts) or not (small or idle):
        return
    use = facts.measured.serving.gpus
    reads = max((one.utilisation or 0 for one in use.devices), default=0) if use else 0
    figures: dict[str, Any] = {"idle": activity.idle_share} if idle else _fill(facts)
    figures["utilisation"] = reads if reads > _LOOKS_BUSY and not idle else None
    lost = activity.idle_share + _SMALL_BATCH_LOSS * activity.maybe_decode * small
    weight = facts.weight * lost
    if facts.measured.variant.targets.concurrency or facts.logged_point:
        yield symptom("underloaded", facts, weight, "high", figures)
        return
    tested = facts.point and facts.point.origin != "log"
    brief = facts.episode and facts.episode.whole.duration_s < _REPRESENTATIVE_S
    weight /= 2 if tested or brief else 1
    level: Level = "medium" if activity.observed else "low"
    figures["sample"] = True
    yield symptom("underloaded", facts, weight, level, figures, settle=captures.named("traffic"))


def room_to_fill(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """A fair batch that could be far larger, unless a target for time per token forbids it."""
    batch, room = facts.activity.batch, facts.room
    if not (batch and room and SMALL_BATCH <= batch <= room / 3) or _load_was_chosen(facts):
        return
    if batching.limit_met(facts) or facts.beyond or facts.queued:
        return
    if ledger.share("underfilled") < 2 * MATERIAL:
        return
    if batching.at_a_latency_target(facts):
        return
    within = [one for one in facts.sweep if meets_targets(one, facts.measured.variant.targets)]
    best = max(within, key=lambda one: one.rate() or 0, default=None)
    today, cheapest = facts.point and facts.point.rate(), best and best.rate()
    if best and today and cheapest and cheapest > batching.WORTHWHILE_GROWTH * today:
        figures = _fill(facts) | {"load": best.load, "less": 1 - today / cheapest}
        yield symptom("room_to_fill", facts, MATERIAL, "high", figures)
    else:
        figures, settle = _fill(facts) | {"untried": True}, captures.heavier_load(facts)
        yield symptom("room_to_fill", facts, MATERIAL, "medium", figures, settle=settle)


def quiet_hours(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """A fault in the busiest stretch comes first: it sets how many GPUs stand by all day."""
    if facts.off_peak < _QUIET:
        return
    overall = facts.server and facts.server.overall
    idle = overall.idle_share if overall else 0
    whole = overall or facts.logged_point
    brief = ((whole and whole.duration_s) or 0) < _MOST_OF_A_DAY_S
    figures = {
        "mean": 1 - facts.off_peak,
        "idle": idle if idle >= MATERIAL and facts.activity.idle_share < _MOSTLY_IDLE else None,
        "brief": brief,
    }
    waits_for_host = max(ledger.share("host"), facts.activity.off_graph_share / 2) >= MATERIAL
    strained = facts.queued or batching.limit_met(facts) or waits_for_host
    fields = {
        "standing": "note" if strained else "share",
        "settle": captures.named("traffic") if brief else None,
    }
    level: Level = "medium" if brief else "high"
    yield symptom("quiet_hours", facts, facts.off_peak, level, figures, **fields)
