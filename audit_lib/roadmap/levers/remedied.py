"""The fixes for named faults, as levers."""

from dataclasses import fields, replace

from audit_lib.model.ranges import Range
from audit_lib.roadmap.levers.case import Advice, Case, Lever, assumption
from audit_lib.roadmap.moves import Move, State
from audit_lib.roadmap.remedies import Remedy, remedies
from audit_lib.roadmap.results import ADVICE, Item
from audit_lib.roadmap.today import today_of

_SHARED = {one.name for one in fields(Item)} & {one.name for one in fields(Remedy)} - {"saving"}


def remedy_levers(case: Case) -> dict[str, Lever]:
    return {remedy.id: _lever(remedy) for remedy in remedies(case.facts, case.symptoms)}


def _lever(remedy: Remedy) -> Lever:
    def lever(case: Case, state: State) -> Advice:
        traced = case.facts.timeline is not None and bool(remedy.terms)
        step, exhibit = ("timeline", "phases") if traced else ("load", "wall_time")
        if traced and remedy.constraint == "kernel" and case.facts.measured.kernels:
            step, exhibit = "kernels", "classes"
        given = {key: getattr(remedy, key) for key in _SHARED}
        item = Item(role=case.role, step=step, exhibit=exhibit, **given)
        both = remedy.both_pools and state.deployment.prefill is not None
        if both:
            item = replace(item, action=f"{item.action} {ADVICE('order.both_pools')}")
        move = Move(item, state.deployment, warranted=True, both_pools=both)
        if remedy.terms and remedy.removes:
            share = case.assumed(remedy.id, _with_the_excess(remedy.removes, remedy, case))
            item = replace(item, assumes=assumption(share, ADVICE("basis.of_affected")))
            yield replace(move, item=item, cuts=dict.fromkeys(remedy.terms, share))
        elif remedy.saving:
            yield replace(move, known=case.assumed(remedy.id, remedy.saving))
        else:
            # Its flags may be ones that the model prices, such as the size of a pool.
            edit = (remedy.set_flags, remedy.remove_flags, remedy.set_env)
            yield replace(move, deployment=state.deployment.edited(*edit, role=case.role))

    return lever


def _with_the_excess(assumed: Range, remedy: Remedy, case: Case) -> Range:
    """A fix may take traced terms all the way down to those of published servers of this kind."""
    today = today_of(case.facts.measured)
    if not (today and today.calibration and today.calibration.traced and today.usual):
        return assumed
    own, usual = (
        one.gpu_seconds_per_million * sum(one.shares[term] for term in remedy.terms) if one else 0
        for one in (today.prediction, today.usual)
    )
    excess = 1 - usual / own if own else 0
    return Range(assumed.low, max(assumed.expected, excess / 2), max(assumed.high, excess))
