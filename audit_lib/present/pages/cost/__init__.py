"""What a token costs, where the money goes, and whether each change worked."""

from collections.abc import Callable
from functools import partial

from audit_lib import units
from audit_lib.measure.captures import Capture
from audit_lib.measure.compare import Comparison, compare_labels
from audit_lib.measure.cost import HOURS_PER_MONTH
from audit_lib.measure.speculation import break_evens
from audit_lib.params import BASELINE
from audit_lib.present.exhibits import placed
from audit_lib.present.page import Assumption, Exhibit, Page, assumed
from audit_lib.present.pages.cost import charts, findings, tables
from audit_lib.present.pages.cost.findings import words
from audit_lib.present.pages.cost.priced import Priced, change_row, cost_row, point_row
from audit_lib.present.report.tried import prediction
from audit_lib.roadmap.proof import Review, review
from audit_lib.roadmap.results import Ledger
from audit_lib.roadmap.study import Study


def page(study: Study, variant: str = BASELINE) -> Page:
    everyone = {name: Priced(study.measured(name)) for name in study.variants}
    own = everyone[variant]
    all_reviews = [review(study, name) for name in study.variants if name != BASELINE]
    reviews = [one for one in all_reviews if variant in (BASELINE, one.name, one.based_on)]
    names = dict.fromkeys([variant, *(n for one in reviews for n in (one.based_on, one.name))])
    shown = [everyone[name] for name in names]
    compared = _comparisons(own, reviews, everyone)
    comparisons = [comparison for comparison, _ in compared]
    answer, details = (
        [findings.todays_cost(own)],
        [f"{findings.summary(one, comparisons)} {then}" for one, then in compared],
    )
    if compared:
        first, then = compared[0]
        in_full = len(first.matches) <= 2 or bool(first.crossings) or first.standing == "unclear"
        in_short = words("answer.by_load", standing=findings.standing(comparisons))
        summary = findings.summary(first, comparisons)
        answer += [then, summary if in_full else in_short]
        details[0] = "" if in_full else summary
    untried = {one.name: _predicted(one) for one in reviews if not one.ran}
    if variant in untried:
        answer = [untried.pop(variant)]
    book = study.diagnosis(variant).ledger
    made = _exhibits(shown, comparisons, reviews, study, book)
    in_report = dict.fromkeys(("points", "cost_by_load", "proof", "remaining"), False)
    in_report |= dict.fromkeys(("frontier", "demand"), not comparisons)
    in_report["ledger"] = charts.is_split(book)
    return Page(
        answer=" ".join(filter(None, answer)),
        next_step=words("next.go_on" if own.point else "next.measure"),
        measured=bool(own.point or comparisons or book.parts),
        exhibits={
            name: partial(placed, make, in_report.get(name, True)) for name, make in made.items()
        },
        findings=[
            *findings.findings(own, reviews, study),
            *untried.values(),
            *dict.fromkeys(findings.servers(comparisons)),
            *(one.strip() for one in details if one),
        ],
        cautions=[
            *findings.cautions(own),
            *findings.charges(shown, everyone),
            *dict.fromkeys(f"{one.other}: {one.credit} {one.noise}" for one in comparisons),
            *(words("cautions.no_comparison", name=r.name) for r in reviews if not r.comparisons),
        ],
        missing=[] if own.point and own.point.origin != "log" else [Capture(**words["benchmark"])],
        assumptions=_assumptions(own),
        results={
            "points": [point_row(p, one) for one in everyone.values() for p in one.measured.points],
            "cost": cost_row(own),
            "changes": [change_row(one, study) for one in all_reviews],
        },
    )


def _predicted(change: Review) -> str:
    return prediction(words("findings.untried", name=change.name), change.predicted.results())


def _exhibits(
    shown: list[Priced],
    comparisons: list[Comparison],
    reviews: list[Review],
    study: Study,
    book: Ledger,
) -> dict[str, Callable[[], Exhibit | None]]:
    return {
        "cost": lambda: tables.costs(shown),
        "points": lambda: tables.points(shown),
        "cost_by_load": lambda: charts.cost_by_load(shown),
        "frontier": lambda: charts.frontier(shown),
        "demand": lambda: tables.demand(shown),
        "ledger": lambda: charts.ledger(book),
        "comparison": lambda: charts.comparison(comparisons),
        "differences": lambda: tables.differences(comparisons),
        "speculation": lambda: tables.speculation(
            break_evens([step for one in shown for step in one.decode_steps])
        ),
        "proof": lambda: tables.proofs(reviews, study),
        "remaining": lambda: tables.remaining([one for one in reviews if one.ran], study),
    }


def _comparisons(
    own: Priced, reviews: list[Review], everyone: dict[str, Priced]
) -> list[tuple[Comparison, str]]:
    """Those of the changes, then of other engines in this variant's files, with their figures."""
    found = [
        (one, findings.before_and_after(one, everyone[change.based_on], everyone[change.name]))
        for change in reviews
        for one in change.comparisons
    ]
    changes = {name.lower() for name in everyone if name != BASELINE}
    return found + [
        (one, findings.before_and_after(one, own, own))
        for one in compare_labels(own.measured.points, own.measured.variant.targets)
        if not {one.base.lower(), one.other.lower()} & changes
    ]


def _assumptions(own: Priced) -> list[Assumption]:
    point, setup, demand = own.point, own.measured.setup, own.measured.demand
    gpus = point.gpus if point else setup.gpus
    return assumed(
        words["assumptions"],
        price=own.amount(own.price),
        gpus=units.number(gpus),
        gpus_origin=setup.origins.get("gpus", "unknown") if gpus == setup.gpus else "evidence",
        load=point and point.load,
        why=own.measured.loads.why,
        source=point and words["sources"][point.origin],
        files=point and point.files[:3],
        demand=demand,
        spare=demand and demand.headroom,
        hours=HOURS_PER_MONTH,
    )
