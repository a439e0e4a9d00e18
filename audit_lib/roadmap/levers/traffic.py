"""Changes to how the traffic is spread over replicas and pools."""

from dataclasses import replace

from audit_lib.model.ranges import Range
from audit_lib.roadmap.levers.case import WORDS, WORTHWHILE, Advice, Case
from audit_lib.roadmap.levers.prefill import misses_tpot
from audit_lib.roadmap.moves import State
from audit_lib.units import count, percent

_MORE_TRAFFIC = (1.25, 1.5, 2)
_MOSTLY_IDLE = 0.5
# Twice the traffic fills idle time. At worst, the added requests wait behind the present ones.
_IDLE_FILLED = Range(0.3, 0.5, 0.5)
_CONTENDED = 0.25
_MOST_WORKERS_ADDED = 3


def pool_traffic(case: Case, state: State) -> Advice:
    facts = case.facts
    if not case.shows("underloaded", "room_to_fill"):
        return
    if not (case.binding == "underload" or facts.fleet):
        return
    if facts.activity.idle_share >= _MOSTLY_IDLE:
        move = case.move(f"pool_traffic.{case.role}", state, None, factor=2)
        yield replace(move, known=_IDLE_FILLED.times(facts.weight))
    elif state.workload and state.prediction:
        for factor in _MORE_TRAFFIC:
            move = case.move("pool_traffic", state, None, factor=factor)
            yield replace(move, concurrency=factor * state.workload.concurrency)
    else:
        yield replace(case.move("pool_traffic", state, None, factor=2), warranted=True)


def follow_demand(case: Case, state: State) -> Advice:
    if case.shows("quiet_hours", least=WORTHWHILE) or case.points_to("follow_demand"):
        yield replace(case.move("follow_demand", state, None), priced=False, warranted=True)


def pd_ratio(case: Case, state: State) -> Advice:
    deployment, now = state.deployment, state.prediction
    if deployment.prefill is None or case.role == "prefill":
        return
    prefills, decodes = deployment.prefill.copies, deployment.main.copies
    loads = now.pool_load if now else {}
    steps = range(1, _MOST_WORKERS_ADDED + 1) if now else (1,)
    more_prefill = [(prefills + n, decodes) for n in steps]
    more_prefill += [(prefills, decodes - n) for n in steps]
    more_decode = [(prefills, decodes + n) for n in steps]
    more_decode += [(prefills - n, decodes) for n in steps]
    ratios = [*more_decode, *more_prefill] if "decode_pool_bound" in case.symptoms else []
    for new_prefills, new_decodes in ratios or [*more_prefill, *more_decode]:
        if min(new_prefills, new_decodes) < 1:
            continue
        after = deployment.edited({}, role="prefill", copies=new_prefills)
        after = after.edited({}, role="decode", copies=new_decodes)
        added = after.gpus - deployment.gpus
        move = case.move(
            "pd_ratio",
            state,
            after,
            extra=WORDS["pd_ratio"]["extra"].format(gpus=count(added, "more GPU")) * (added > 0),
            prefills=count(new_prefills, "prefill worker"),
            decodes=count(new_decodes, "decode worker"),
            now_prefills=count(prefills, "prefill worker"),
            now_decodes=count(decodes, "decode worker"),
            prefill_load=percent(loads.get("prefill")),
            decode_load=percent(loads.get("decode")),
        )
        yield move


def pd_separation(case: Case, state: State) -> Advice:
    facts, steady = case.facts, case.facts.steady
    if case.role != "unified" or not case.shows(*WORDS["pd_separation"]["symptoms"]):
        return
    paused = steady.prefill_stall_share if steady and facts.activity.decode_share >= 0.1 else 0
    if paused < _CONTENDED or not misses_tpot(facts):
        yield case.refusal("pd_separation", "no_need")
    else:
        yield replace(case.move("pd_separation", state, None), priced=False, warranted=True)
