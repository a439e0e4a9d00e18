"""Cost by variant and by point, the fleet at demand, and what each change proved."""

from collections.abc import Sequence
from dataclasses import asdict, replace

import polars as pl

from audit_lib.measure.compare import Comparison
from audit_lib.measure.points import meets_targets
from audit_lib.measure.speculation import Speculation
from audit_lib.present.names import workload_name
from audit_lib.present.page import Table
from audit_lib.present.pages.cost.findings import exhibits, headline, words
from audit_lib.present.pages.cost.priced import Priced, Row, cost_row, point_row
from audit_lib.roadmap.proof import Review
from audit_lib.roadmap.results import CONSTRAINTS
from audit_lib.roadmap.study import Study

_LONG_TABLE = 40


def costs(variants: Sequence[Priced]) -> Table | None:
    point = variants[0].point
    if point is None:
        return None
    rows = [
        {
            "variant": one.name,
            "load": one.point.load,
            "gpus": one.point.gpus,
            "tokens_per_s": one.point.rate(point.tokens),
            "user_tokens_per_s": one.point.user_tokens_per_s,
            "meets_targets": meets_targets(one.point, one.measured.variant.targets),
        }
        | {key: value for key, value in cost_row(one).items() if key != "fleet"}
        for one in variants
        if one.point
    ]
    return exhibits.table("cost", rows, several=len(rows) > 1, **headline(variants[0]))


def points(variants: Sequence[Priced]) -> Table | None:
    rows: list[Row] = [
        point_row(point, one) | {"load": point.load}
        for one in variants
        for point in one.measured.points
    ]
    valid = sum(row["valid"] for row in rows)
    table = exhibits.table("points", rows, valid=valid, all=len(rows), **headline(variants[0]))
    return table and replace(table, limit=_LONG_TABLE)


def demand(variants: Sequence[Priced]) -> Table | None:
    rows: list[Row] = [{"variant": one.name} | asdict(one.fleet) for one in variants if one.fleet]
    currency = variants[0].measured.variant.currency
    return exhibits.table("demand", rows, currency=currency, **rows[0]) if rows else None


def differences(comparisons: Sequence[Comparison]) -> Table | None:
    rows = [
        {"variant": one.other, "group": group, "on": workload_name(one.headline.base.workload)}
        | asdict(difference)
        for one in comparisons
        for kind, group in words["differences.kinds"].items()
        for difference in one.differences
        if difference.kind == kind
    ]
    if not rows:
        return None
    found = pl.DataFrame(rows, infer_schema_length=None)
    unique = found.unique(pl.exclude("on"), keep="first", maintain_order=True)
    # The workload is named only where it tells two rows apart.
    unique = unique.with_columns(on=pl.when(pl.len().over("variant", "name") > 1).then("on"))
    first = comparisons[0]
    own = unique.filter(variant=first.other).height
    figures = {"other": first.other, "base": first.base, "count": own, "several": own < len(unique)}
    table = exhibits.table("differences", unique, **figures)
    return table and replace(table, limit=_LONG_TABLE)


def proofs(reviews: Sequence[Review], study: Study) -> Table | None:
    rows = [
        {
            "change": review.name,
            "applies": ", ".join(study.variants[review.name].applies) or None,
            "outcome": proof.outcome,
            "predicted_low_share": proof.predicted and proof.predicted.low,
            "predicted_share": proof.predicted and proof.predicted.expected,
            "predicted_high_share": proof.predicted and proof.predicted.high,
            "measured_low_share": proof.measured_low,
            "measured_share": proof.measured,
            "measured_high_share": proof.measured_high,
            "reason": proof.reason,
        }
        for review in reviews
        for proof in [review.proof]
    ]
    confirmed = sum(row["outcome"] == "confirmed" for row in rows)
    return exhibits.table("proof", rows, confirmed=confirmed, all=len(rows))


def remaining(reviews: Sequence[Review], study: Study) -> Table | None:
    names = [one.name for one in reviews if study.measured(one.name).evidence.files]
    diagnoses = {name: study.diagnosis(name) for name in names}
    rows = [
        {
            "change": name,
            "constraint": diagnosis.verdict.constraint,
            "limit": CONSTRAINTS[diagnosis.verdict.constraint],
            "confidence": diagnosis.verdict.confidence,
            "item": item and item.id,
            "title": item.title if item else words["remaining.nothing"],
            "saving_share": item.saving.expected
            if item and item.saving and not item.instead_of
            else None,
        }
        for name, diagnosis in diagnoses.items()
        for item in diagnosis.items or [None]
    ]
    if not rows:
        return None
    last = names[-1]
    constraint = CONSTRAINTS[diagnoses[last].verdict.constraint]
    return exhibits.table("remaining", rows, name=last, constraint=constraint)


def speculation(found: Sequence[Speculation]) -> Table | None:
    rows = [asdict(one) | {"break_even": one.break_even, "speed_up": one.speed_up} for one in found]
    gains = [one.speed_up > 1 for one in found if one.speed_up]
    table = exhibits.table("speculation", rows, paying=sum(gains), compared=len(gains))
    return table and replace(table, in_report=bool(gains))
