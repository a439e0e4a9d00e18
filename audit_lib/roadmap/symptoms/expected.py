"""What a healthy server would spend its time on, and so what a slowed part of it costs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from audit_lib.measure.measurements import Measurements
from audit_lib.model.constants import ERRORS
from audit_lib.model.deployment import TERMS, Phase, Term
from audit_lib.model.predict import Prediction, predict
from audit_lib.model.ranges import Range
from audit_lib.roadmap import floors, traced
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.results import Ledger
from audit_lib.roadmap.symptoms.symptom import SYMPTOMS
from audit_lib.roadmap.today import today_of

TERM_NAMES = SYMPTOMS["terms.names"]
FAR = math.exp(1.5 * ERRORS["unmeasured"])
"""This many times the model's time is well beyond the model's own error."""
_SAME_BATCH = 1.5


@dataclass(frozen=True)
class Shortfall:
    """A phase takes `times` as long as the model expects; the excess is `weight` of the cost."""

    phase: Phase
    times: float
    weight: float

    @property
    def figures(self) -> dict[str, float]:
        return {f"{self.phase}_times": self.times}


@lru_cache(maxsize=4)
def _usual(measured: Measurements) -> Prediction | None:
    """The model's figures for this deployment and load, before any measurement corrects them."""
    today = today_of(measured)
    return predict(today.deployment, today.workload) if today else None


def _share(prediction: Prediction, phase: Phase, terms: Sequence[Term] = TERMS) -> float:
    return sum(prediction.shares[phase, term] for term in terms)


def usual_share(facts: Facts, phase: Phase) -> float:
    """Of all the time, by the model alone. It is 0 where the model cannot tell."""
    usual = _usual(facts.measured)
    return _share(usual, phase) if usual else 0


def shortfall(facts: Facts, ledger: Ledger, phases: Sequence[Phase]) -> Shortfall | None:
    """The costliest of these phases that is far slower than the model of this hardware."""
    today, usual = today_of(facts.measured), _usual(facts.measured)
    if not (today and today.measured and usual and (own := today.prediction)):
        return None
    times: dict[Phase, float] = {}
    alike = 1 / _SAME_BATCH <= own.batch / usual.batch <= _SAME_BATCH
    if alike and own.on_graph and usual.on_graph and usual.step_ms and facts.activity.token_ms:
        times["decode"] = own.step_ms / usual.step_ms
    # Without a log, a queue for memory would pass for slow prefill.
    if _share(usual, "prefill") and facts.activity.source == "log":
        spent = [_share(one, "prefill") * one.gpu_seconds_per_million for one in (own, usual)]
        times["prefill"] = spent[0] / spent[1]
    found = [
        Shortfall(phase, factor, _phase_share(facts, ledger, phase) * (1 - 1 / factor))
        for phase, factor in times.items()
        if phase in phases and phase in facts.phases and factor >= FAR
    ]
    return max(found, key=lambda one: one.weight, default=None)


def lost(facts: Facts, ledger: Ledger, phase: Phase, terms: Sequence[Term], slows: Range) -> Range:
    """The share of the cost that is lost when these terms take `slows` times their healthy time.

    A phase that is measured to be as fast as well-tuned servers are has nothing to lose.
    """
    if seen := traced.terms(facts, phase):
        slowed = sum(seen.get(term, 0) for term in terms)
        shares = [slowed * (1 - 1 / times) for times in slows]
    else:
        healthy = _healthy_share(facts, phase, terms)
        shares = [1 - 1 / (1 + healthy * (times - 1)) for times in slows]
    floor = floors.floor_share(facts, phase)
    most = max(0, 1 - floor[0] / floors.NEAR) if floor else 1
    return Range(*(min(most, share) for share in shares)).times(_phase_share(facts, ledger, phase))


def _healthy_share(facts: Facts, phase: Phase, terms: Sequence[Term]) -> float:
    """The model counts only the CPU's time that the GPUs wait for, so that share is assumed."""
    usual, assumed = _usual(facts.measured), SYMPTOMS["terms.usual"][phase]
    if not (usual and (whole := _share(usual, phase))):
        return float(sum(assumed[term] for term in terms))
    hidden = assumed["host"] if "host" in terms else 0
    return min(1, float(hidden) + _share(usual, phase, terms) / whole)


def _phase_share(facts: Facts, ledger: Ledger, phase: Phase) -> float:
    """Time that belongs to no known phase goes to the phase whose tokens are priced."""
    activity = facts.activity
    if not activity.timed and facts.timeline:
        return ledger.share(phase=phase)
    if not ledger.parts:
        return usual_share(facts, phase)
    prefills = facts.role == "prefill" or bool(facts.point and facts.point.tokens == "input")
    rest = activity.unexplained_share * (prefills == (phase == "prefill"))
    share = activity.prefill_share if phase == "prefill" else activity.decode_share
    return facts.weight * (share + rest)
