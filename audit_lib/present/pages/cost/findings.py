"""The figures in the cost page's sentences."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from statistics import fmean
from typing import Any

from audit_lib import units
from audit_lib.measure.compare import Comparison
from audit_lib.measure.cost import Fleet
from audit_lib.measure.points import Point, check_targets, good_share
from audit_lib.measure.serving import GpuUse
from audit_lib.present.exhibits import Exhibits
from audit_lib.present.names import server_name, workload_name
from audit_lib.present.pages.cost.priced import Priced
from audit_lib.roadmap.proof import Review
from audit_lib.roadmap.results import CONSTRAINTS
from audit_lib.roadmap.study import Study
from audit_lib.words import Words, say

words = Words(__file__)
exhibits = Exhibits(words)

_LOOKS_BUSY = 0.8
_MATERIAL = 0.2


def headline(priced: Priced) -> dict[str, Any]:
    """The figures that most sentences and headings share."""
    point = priced.point
    tokens = point.tokens if point else "output"
    return {
        "name": priced.name,
        "tokens": tokens,
        "Tokens": tokens.capitalize(),
        "by_input": tokens == "input",
        "unit": priced.unit,
        "currency": priced.unit if priced.price else None,
        "load": point and point.load,
        "rate": point and point.rate(),
        "cost": priced.amount(priced.per_million(point)) if point else None,
    }


def todays_cost(priced: Priced) -> str:
    point, setup = priced.point, priced.measured.setup
    if point is None:
        reason = next((one.invalid for one in priced.measured.points if one.invalid), None)
        return words.first("answer.unknown", reason=reason)
    hardware = setup.hardware if setup.gpus == point.gpus else units.count(point.gpus or 0, "GPU")
    return words.first("answer.cost", hardware=hardware, **headline(priced))


def before_and_after(comparison: Comparison, base: Priced, other: Priced) -> str:
    """The match that prices a change, in throughput and in cost."""
    match = comparison.headline
    tokens = match.base.tokens
    if not match.prices_tokens:
        return ""
    return words.first(
        "answer.change",
        load=match.load,
        name=comparison.other,
        tokens=tokens,
        rate=match.base.rate(tokens),
        new_rate=match.other.rate(tokens),
        cost=base.amount(base.per_million(match.base)),
        new_cost=other.amount(other.per_million(match.other, tokens)),
    )


def standing(comparisons: Sequence[Comparison]) -> str:
    """Of the first pair of servers, on each workload that both ran."""
    first = comparisons[0]
    pair = [one for one in comparisons if (one.base, one.other) == (first.base, first.other)]
    if len(pair) == 1 or not all(one.workload for one in pair):
        return _standing(first)
    return "; ".join(
        words("standing.on_workload", workload=workload_name(one.workload), standing=_standing(one))
        for one in pair
    )


def _standing(one: Comparison) -> str:
    standings = [match.standing for match in one.matches]
    ahead, behind, loads = standings.count("ahead"), standings.count("behind"), len(standings)
    called = ahead or behind or standings.count("parity")
    return words.first(
        "standing.sentence",
        unclear=one.standing == "unclear",
        other=one.other,
        base=one.base,
        ahead=ahead,
        behind=behind,
        loads=loads,
        where=words.first("standing.where", several=loads > 1, called=called, loads=loads),
    )


def findings(priced: Priced, reviews: Sequence[Review], study: Study) -> Iterator[str]:
    point, use = priced.point, priced.measured.serving.gpus
    if use and use.utilisation is not None:
        yield _utilisation(use, priced, reviews, study)
    good = good_share(point, priced.measured.variant.targets) if point else None
    if point and good is not None and (cost := priced.per_million(point)) and good < 1:
        yield words.first("findings.good", share=good, cost=priced.amount(good and cost / good))
    if fleet := priced.fleet:
        yield _fleet(priced, fleet)
    if energy := priced.energy:
        yield words("findings.energy", several=energy.loads > 1, **asdict(energy))
    for review in (one for one in reviews if one.ran):
        name, proof, verdict = review.name, review.proof, study.diagnosis(review.name).verdict
        lost = proof.outcome == "refuted" and (proof.measured or 0) < 0
        outcome = words(
            f"outcomes.{'lost' if lost else proof.outcome}", name=name, reason=proof.reason
        )
        limit = {"constraint": CONSTRAINTS[verdict.constraint], "confidence": verdict.confidence}
        tested = f"{outcome} " if study.variants[name].applies else ""
        yield tested + words("findings.limit", name=name, **limit)


def _fleet(priced: Priced, fleet: Fleet) -> str:
    return words(
        "fleet.sentences",
        sized_for=fleet.sized_for,
        replicas=fleet.replicas,
        monthly=priced.amount(fleet.monthly_cost),
        cost=priced.amount(fleet.cost_per_million),
        today=priced.replicas_today if priced.replicas_today != fleet.replicas else None,
        bill=priced.amount(priced.monthly_cost),
    )


def _utilisation(use: GpuUse, priced: Priced, reviews: Sequence[Review], study: Study) -> str:
    """Utilisation is called out when it reads high and the cost says otherwise."""
    busy = [one.utilisation or 0 for one in use.devices if (one.utilisation or 0) >= _LOOKS_BUSY]
    busiest = fmean(busy) if busy and (use.utilisation or 0) < _LOOKS_BUSY else None
    reads = words.first(
        "findings.reads",
        mean=use.utilisation,
        busiest=busiest,
        busy=len(busy),
        gpus=len(use.devices),
    )
    book = study.diagnosis(priced.name).ledger
    idle = sum(book.share(cause) for cause in ("no_demand", "underfilled", "host"))
    figures: dict[str, Any] = {"idle": idle} if book.overall and idle >= _MATERIAL else {}
    gains = [
        (review.proof.measured or 0, review.name)
        for review in reviews
        if review.based_on == priced.name and review.proof.outcome == "confirmed"
    ]
    if gains and max(gains)[0] >= _MATERIAL:
        saving, name = max(gains)
        after = Priced(study.measured(name)).utilisation
        figures |= {"saving": saving, "name": name, "after": after}
    return words.first("findings.utilisation", busy=busy, reads=reads, **figures)


def cautions(priced: Priced) -> Iterator[str]:
    point, loads = priced.point, priced.measured.loads
    for one in loads.points:
        if one.invalid:
            yield words("cautions.invalid", id=one.id, reason=one.invalid)
    yield from dict.fromkeys(note for one in loads.points for note in one.notes)
    if point is None:
        return
    yield from (doubt.text for doubt in loads.doubts if doubt.affects == "cost")
    figures = {
        "missed": [one.name for one in check_targets(point, loads.targets) if one.met is False],
        "cold": point.cold,
        "any_cold": any(one.cold for one in loads.points),
        "logged": point.origin == "log",
        "sweeps": len({one.series for one in loads.points}) > 1,
        "which": _sweep_name(point, loads.points),
    }
    yield from say(words["cautions.of_the_load"], figures)


def _sweep_name(point: Point, points: Sequence[Point]) -> str:
    """The server is named only if another ran the same workload."""
    rivals = [one for one in points if one.workload == point.workload and one.label != point.label]
    server = server_name(point, rivals) if rivals or not point.workload else None
    return ", ".join(filter(None, (server, workload_name(point.workload)))) or point.id


def summary(one: Comparison, everyone: Sequence[Comparison]) -> str:
    """Where several workloads were compared, each summary says which it is about."""
    several = len({other.workload for other in everyone}) > 1
    workload = workload_name(one.workload) if several else None
    return (
        words("standing.summary", workload=workload, summary=units.clause(one.summary))
        or one.summary
    )


def servers(comparisons: Sequence[Comparison]) -> Iterator[str]:
    """What sets apart the servers that the comparisons know only by a number."""
    for one in comparisons:
        pair = one.headline.base, one.headline.other
        names = [server_name(point, pair) for point in pair]
        if [one.base, one.other] == [point.label for point in pair] != names:
            yield words("findings.servers", names=names)


def charges(shown: Sequence[Priced], everyone: Mapping[str, Priced]) -> Iterator[str]:
    """Doubts about the GPUs and price charged. A change inherits both unless it states its own."""
    for one in (one for one in shown if one.point):
        setup, base = one.measured.setup, everyone.get(one.measured.variant.based_on or "")
        whose = f"{one.name}: " if base else ""
        yield from (whose + caution for caution in setup.cautions if "hardware.count" in caution)
        gpus = base and base.measured.setup.gpu_name, setup.gpu_name
        if base and all(gpus) and gpus[0] != gpus[1] and one.price and one.price == base.price:
            yield words("cautions.same_price", name=one.name, base_gpu=gpus[0], gpu=gpus[1])
