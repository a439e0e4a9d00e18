"""Speculative decoding, on and off."""

from dataclasses import replace

from audit_lib.model import recipes
from audit_lib.model.ranges import Range
from audit_lib.roadmap.levers.case import WORDS, Advice, Case
from audit_lib.roadmap.moves import Move, State
from audit_lib.roadmap.symptoms.scheduler import speculation_gain
from audit_lib.units import count, number

_STEPS = (1, 2, 3)
_NOISE = 0.05


def speculation_on(case: Case, state: State) -> Advice:
    facts = case.facts
    speculating = facts.settings.speculation or (facts.activity.accept_length or 1) > 1
    if speculating or not case.known or case.prefill_only:
        return
    if (gain := speculation_gain(facts)) is not None and gain < 1:
        yield case.refusal("speculation_on", "measured", gain=number(gain))
        return
    yield from _drafting(case, state, "speculation_on")


def draft_length(case: Case, state: State) -> Advice:
    """A stated accept length holds only for the draft length that it was stated for."""
    chain = (case.facts.settings.positive("speculative_eagle_topk") or 1) == 1
    drafts = case.facts.settings.speculation and chain and not case.prefill_only
    if drafts and not state.deployment.accept_length:
        yield from _drafting(case, state, "draft_length")


def _drafting(case: Case, state: State, lever: str) -> Advice:
    for steps in _STEPS if state.prediction and state.deployment.model else ():
        edit = state.with_room(case.role, recipes.speculation(state.deployment, case.role, steps))
        for advice in case.offer(lever, state, edit, tokens=count(steps, "token")):
            if isinstance(advice, Move) and (after := state.after(advice).prediction):
                words = WORDS["speculation_on"]["assumes"]
                assumes = words.format(accept_length=f"{after.accept_length:.1f}")
                advice = replace(advice, item=replace(advice.item, assumes=assumes))
            yield advice


def speculation_off(case: Case, state: State) -> Advice:
    facts, gain = case.facts, speculation_gain(case.facts)
    if not facts.settings.speculation or case.role == "prefill" or (gain and gain >= 1):
        return
    edit = state.with_room(case.role, recipes.speculation(state.deployment, case.role, 0))
    for advice in case.offer("speculation_off", state, edit):
        if isinstance(advice, Move) and gain:
            lost = (1 - gain) * (case.ledger.share(phase="decode") or 1)
            advice = replace(advice, known=Range(lost - _NOISE, lost, lost + _NOISE))
        yield advice
