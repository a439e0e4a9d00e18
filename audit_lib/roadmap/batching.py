"""What holds the batch where it is, and what a larger one, or a graph, would save."""

import math

from audit_lib.evidence.benchmark import Latency
from audit_lib.measure.loads import in_flight
from audit_lib.roadmap import traced
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.today import today_of

FURTHEST = 2
"""A batch size is extrapolated at most twofold."""
LIMITED = 0.2
"""A limit binds when it keeps requests waiting for this share of the time."""
WORTHWHILE_GROWTH = 1.1
"""A batch or a rate that grows by less than this has not grown."""
_TOO_FAR = 3  # Steps inside graphs say nothing of a batch this many times theirs.
_GRAPH_MARGIN = 1.25


def batch_saving(facts: Facts, factor: float) -> float:
    """The share of decode's time per token that `factor` times the batch saves, inside graphs.

    Where no step was timed, it lies midway between staying as long and growing with its batch.
    """
    today, batch = today_of(facts.measured), facts.activity.batch or 1
    now, then = (today and today.step_ms(size) for size in (batch, batch * factor))
    return 1 - (then / now if now and then else math.sqrt(factor)) / factor


def off_graph_loss(facts: Facts) -> float | None:
    """The share of the run lost to steps outside graphs. None with nothing to measure it by."""
    activity, today = facts.activity, today_of(facts.measured)
    if traces_eager_steps(facts):
        return activity.off_graph_share * traced.share(facts, "decode", lambda parts: parts.host_ns)
    eager = [step for step in activity.steps if not step.on_graph]
    timed = sum(step.share for step in eager)
    if not (today and timed and activity.off_graph_share and activity.curve):
        return None
    reach = _TOO_FAR * max(step.batch for step in activity.curve)
    if sum(step.share for step in eager if step.batch > reach) > timed / 2:
        return None
    lost = (s.share * max(0, 1 - (today.step_ms(s.batch) or s.step_ms) / s.step_ms) for s in eager)
    return sum(lost) * activity.off_graph_share / timed


def traces_eager_steps(facts: Facts) -> bool:
    trusted = facts.timeline is not None and facts.timeline.quality.confidence != "low"
    return trusted and traced.eager(facts, "decode") and facts.activity.off_graph_share > 0


def plateau_queues(facts: Facts) -> bool:
    """Heavier loads only wait longer: their time per token stays as it was."""
    if not (facts.point and facts.beyond) or facts.point.tokens == "input":
        return False
    here, last = facts.point, facts.beyond[-1]
    heavier = (in_flight(last, facts.limits) or 0) >= 1.4 * (
        in_flight(here, facts.limits) or math.inf
    )
    return heavier and (last.tpot.typical or math.inf) <= 1.15 * (here.tpot.typical or 0)


def _pinned(facts: Facts) -> bool:
    """A log without the server's limits, in which a flat batch decodes past waiting requests."""
    load = facts.steady
    if facts.limits.cap or not (load and load.batch and load.peak_batch):
        return False
    waiting = load.in_flight / facts.limits.schedulers - load.batch
    flat = load.batch >= 0.9 * load.peak_batch
    return flat and load.decode_share >= 0.5 and waiting >= max(1, 0.25 * load.batch)


def limit_met(facts: Facts) -> str | None:
    """'cap', 'pool', or 'unknown' for a limit that the evidence shows but cannot name."""
    activity, limits = facts.activity, facts.limits
    if max(activity.at_cap_share, activity.kv_limited_share) >= LIMITED:
        return "cap" if activity.at_cap_share >= activity.kv_limited_share else "pool"
    if activity.retractions and (activity.peak_kv_share or 1) >= 0.9:
        return "pool"
    if _pinned(facts):
        return "unknown"
    if not (plateau_queues(facts) and activity.batch):
        return None
    if limits.cap and limits.cap <= min(1.5 * activity.batch, facts.fits or math.inf):
        return "cap"
    return "pool" if facts.fits and facts.fits <= 1.5 * activity.batch else "unknown"


def wanted_growth(facts: Facts) -> float:
    """The batch that the waiting requests would make, as a factor of today's."""
    batch = facts.activity.batch
    if not batch:
        return 1
    offered = [facts.activity.offered, *(in_flight(point, facts.limits) for point in facts.beyond)]
    waiting = max(filter(None, offered), default=0) / batch if limit_met(facts) else 0
    return min(FURTHEST, waiting) if waiting > 1 else FURTHEST


def tail(latency: Latency) -> float | None:
    """The p95, or the nearest figure."""
    return latency.p95 or latency.p99 or latency.p90 or latency.typical


def at_a_latency_target(facts: Facts) -> bool:
    """Whether a slightly heavier load would miss one."""
    point, targets = facts.point, facts.measured.variant.targets
    pairs = [(point.tpot, targets.p95_tpot_ms), (point.ttft, targets.p95_ttft_ms)] if point else []
    return any(limit and WORTHWHILE_GROWTH * (tail(seen) or 0) > limit for seen, limit in pairs)


def batch_to_cover(facts: Facts) -> float:
    """Today's peak with a margin, or a heavier load that was seen, but not above the cap."""
    peak = facts.activity.peak_batch or facts.activity.batch or 1
    seen = [one.whole.peak_batch or 0 for one in (facts.server.episodes if facts.server else ())]
    seen += [in_flight(point, facts.limits) or 0 for point in facts.sweep]
    batch = max([peak * _GRAPH_MARGIN, *(one for one in seen if one <= FURTHEST * peak)])
    return min(batch, facts.limits.cap or batch)
