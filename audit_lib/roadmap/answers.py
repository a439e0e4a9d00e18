"""An answer to each of the customer's questions: its figure, or what would measure it."""

import re

from audit_lib import units
from audit_lib.measure.cost import cost_per_million, gpu_seconds_per_million
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.scope import Scope
from audit_lib.measure.scope.questions import SortedQuestion
from audit_lib.model.gpus import GIB
from audit_lib.roadmap.diagnosis import Diagnosis
from audit_lib.roadmap.plans import Fleet
from audit_lib.roadmap.plans.advice import Advice
from audit_lib.roadmap.plans.describe import hardware
from audit_lib.roadmap.study import Study
from audit_lib.words import Words, say_first

WORDS = Words(__file__, "answers.toml")
Figures = dict[str, object]


def answer_to(
    question: SortedQuestion, study: Study, scope: Scope, advice: Advice, variant: str
) -> str:
    """A question that names a change or a decision gets that answer, and others their topic's."""
    if question.kind == "research":
        shown = {"open": question.open, "what": question.settled_by}
        return WORDS("research", **shown, needed=question.settled_by.lower())

    def asks(about: str) -> bool:
        return bool(re.search(WORDS[f"wording.{about}"], question.text, re.I))

    measured, calibrated = study.measured(variant), advice.planning.calibrated
    if asks("pools") and advice.pools:
        return advice.pools
    if asks("buying") and calibrated:
        return study.diagnosis(variant).verdict.buying
    if (asks("sizing") or asks("buying")) and advice.best:
        return say_first(WORDS["sizing"], _planned(advice, advice.best))
    named = [
        ids for words, ids in WORDS["changes"].items() if re.search(words, question.text, re.I)
    ]
    if named and question.topic != "fit":
        return _of_a_change(study.diagnosis(variant), named[0])
    if question.topic is None:
        return WORDS("unsorted")
    figures = _measured(measured, scope) | _planned(
        advice, advice.best if advice.planning.wanted else None
    )
    said = [say_first(WORDS[f"topics.{question.topic}"], figures)]
    if question.topic in ("throughput", "latency"):
        said.append(say_first(WORDS["targets"], figures))
    if calibrated and asks("cause"):
        said.append(study.diagnosis(variant).verdict.headline)
    if calibrated and question.topic == "cost":
        said.append(_of_the_roadmap(study.diagnosis(variant)))
    return " ".join(filter(None, said))


def _of_a_change(diagnosis: Diagnosis, ids: list[str]) -> str:
    if item := next((one for one in diagnosis.items if one.id in ids), None):
        saving = item.saving_alone or item.saving
        shares = saving._asdict() if saving else {}
        figures = {"title": item.title, "measured": item.basis == "measured", "why": item.evidence}
        return say_first(WORDS["change.advised"], figures | shares)
    tried = [one for one in diagnosis.search.tried() if one[0] in ids and one[1].saving]
    if not tried:
        return WORDS("change.untried")
    _, choice, _, objection = max(
        tried, key=lambda one: (one[1].saving and one[1].saving.expected) or 0
    )
    share = choice.saving.expected if choice.saving else 0
    figures = {"title": choice.move.item.title, "share": abs(share), "loses": share < 0}
    return say_first(WORDS["change.refused"], figures | {"objection": objection or None})


def _of_the_roadmap(diagnosis: Diagnosis) -> str:
    saving = diagnosis.combined_saving()
    return WORDS("roadmap", share=saving.expected, first=diagnosis.items[0].title) if saving else ""


def _measured(measured: Measurements, scope: Scope) -> Figures:
    setup, memory, pool = scope.setup, scope.memory, scope.tightest
    figures: Figures = {
        "hardware": setup.hardware or WORDS("deployment"),
        "fits": scope.fits,
        "too_large": scope.fits is False,
        "weights": memory and memory.weight_bytes / GIB,
        "memory": pool and pool.gpu.memory_gib,
        "room": scope.room,
        "met": scope.targets_met,
        "missed": [one.in_a_sentence for one in scope.criteria if one.status == "failed"],
    }
    point = measured.loads.operating or next(iter(measured.points), None)
    traffic = measured.traffic
    figures["ideal"] = traffic.ideal_cache_hit if traffic else None
    if point is None:
        return figures
    hit, rate = point.cache_hit_share, point.rate()
    priced = cost_per_million(point.gpus, setup.price, rate)
    cost = priced or gpu_seconds_per_million(point.gpus, rate)
    unit = measured.variant.currency if priced else "GPU-seconds"
    return figures | {
        "rate": rate,
        "tokens": point.tokens,
        "load": point.load,
        "hit": measured.loads.at(point)[0].activity.cache_hit_share if hit is None else hit,
        "cost": units.money(cost, unit) if cost else None,
        "p95_tpot": point.tpot.p95,
        "p95_ttft": point.ttft.p95,
        "tpot": point.tpot.typical or point.itl.typical,
        "ttft": point.ttft.typical,
    }


def _planned(advice: Advice, best: Fleet | None) -> Figures:
    planning, today = advice.planning, advice.planning.today
    figures: Figures = {}
    if today and not today.at_least:
        figures["carries"] = today.tokens_per_s / planning.replicas
    if best:
        token, peak = best.cost_per_million, best.at_peak
        figures |= {
            "plan": hardware(best),
            "demand": advice.demand,
            "most": best.gpus_range.high if best.gpus_range.high > best.gpus else None,
            "plan_rate": best.tokens_per_s,
            "plan_tpot": best.need.p95_tpot(peak),
            "plan_ttft": best.need.p95_ttft(peak) / 1e3,
            "plan_cost": advice.money(token.expected) if token else None,
            "plan_monthly": advice.money(best.monthly.expected) if best.monthly else None,
            "plan_requests": peak.capacity,
        }
    return figures
