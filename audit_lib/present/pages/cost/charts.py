"""Cost against load and against speed, the ledger, and one variant against another."""

from collections.abc import Sequence
from functools import reduce
from operator import and_

import polars as pl
from polars import col

from audit_lib.measure import cost
from audit_lib.measure.compare import Comparison
from audit_lib.measure.points import Point, Tokens
from audit_lib.measure.points.alike import same_workload
from audit_lib.present import charts, style
from audit_lib.present.names import workload_name
from audit_lib.present.page import Chart
from audit_lib.present.pages.cost.findings import exhibits, headline, standing, words
from audit_lib.present.pages.cost.priced import Priced, Row, match_row
from audit_lib.roadmap.results import CAUSES, Ledger
from audit_lib.units import clause

_STANDINGS = {"ahead": style.BLUE, "parity": style.GREY, "behind": style.RED, "unclear": style.SKY}
_VISIBLE, _MUCH_UNEXPLAINED = 0.005, 0.1
_WIDE_RANGE = 20


def _curve_rows(variants: Sequence[Priced]) -> list[Row]:
    """Valid points of the first variant's main workload, in that variant's unit."""
    first = variants[0].point
    if first is None:
        return []
    return [
        {
            "series": _series(point, one, variants),
            "point": point.id,
            "load": point.load,
            "concurrency": point.concurrency or point.achieved_concurrency,
            "user_tokens_per_s": _user_speed(point, first.tokens),
            "cost": amount,
            "operating": point is one.point,
        }
        for one in variants
        if one.unit == variants[0].unit
        for point in one.measured.points
        if point.valid and not point.spike and (not point.cold or point is one.point)
        if same_workload(point, first) and (amount := one.per_million(point, first.tokens))
    ]


def _series(point: Point, owner: Priced, variants: Sequence[Priced]) -> str:
    """Two variants may use the same labels, so beside another a variant goes by its own name."""
    alike = {one.label for one in owner.measured.points if same_workload(one, point)}
    name = owner.name if len(variants) > 1 or not point.label else None
    label = point.label if name is None or len(alike) > 1 else None
    return ", ".join(filter(None, (name, label, "schema" * point.schema)))


def _user_speed(point: Point, tokens: Tokens) -> float | None:
    """A prefill workload's user waits for the prompt to be read."""
    if tokens == "output":
        return point.user_tokens_per_s
    prompt, wait_ms = point.mean_input_tokens, point.ttft.typical
    return 1000 * prompt / wait_ms if prompt and wait_ms else None


def _curves(rows: pl.DataFrame, x: str, x_title: str, priced: Priced, log: str) -> charts.Figure:
    wide = rows.select(col("cost").max() > _WIDE_RANGE * col("cost").min()).item()
    return charts.lines(
        rows,
        x,
        "cost",
        color="series",
        order="concurrency",
        ring="operating",
        points=True,
        log=log + "y" * wide,
        x_title=x_title,
        y_title=words("cost_by_load.y", **headline(priced)),
    )


def cost_by_load(variants: Sequence[Priced]) -> Chart | None:
    found = [row for row in _curve_rows(variants) if row["concurrency"]]
    if len(found) < 2:
        return None
    rows, first = pl.DataFrame(found, infer_schema_length=None), variants[0]
    cheapest = min(found, key=lambda row: row["cost"])
    drawn = _curves(rows, "concurrency", words["cost_by_load.x"], first, log="x")
    amount = first.amount(cheapest["cost"])
    return exhibits.chart("cost_by_load", rows, drawn, amount=amount, **cheapest)


def frontier(variants: Sequence[Priced]) -> Chart | None:
    speed = "user_tokens_per_s"
    found = [row for row in _curve_rows(variants) if row[speed]]
    if len(found) < 2:
        return None
    best = cost.frontier([(row[speed], row["cost"]) for row in found])
    rows = pl.DataFrame(found, infer_schema_length=None).with_columns(frontier=pl.Series(best))
    fast = max(found, key=lambda row: (row[speed], -row["cost"]))
    cheap = min(found, key=lambda row: (row["cost"], -row[speed]))
    drawn = _curves(rows, speed, words("frontier.x", **headline(variants[0])), variants[0], log="")
    if several := rows.filter("frontier")["series"].n_unique() > 1:
        drawn += charts.lines(rows.filter("frontier"), speed, "cost", dashed=True, color=style.INK)
    dearer = None if fast is cheap else fast["cost"] / cheap["cost"]
    figures = {"slow": cheap[speed], "fast": fast[speed], "dearer": dearer, "several": several}
    return exhibits.chart("frontier", rows, drawn, **figures, **cheap)


def ledger(book: Ledger) -> Chart | None:
    """From today's cost down to the floor. A trace alone gives one waterfall for each phase."""
    if not book.parts:
        return None
    phases = [None] if book.overall else list(dict.fromkeys(part.phase for part in book.parts))
    falls = [pl.DataFrame(_waterfall(book, phase), infer_schema_length=None) for phase in phases]
    priced = book.overall and book.cost_per_million
    sign = pl.when(col("phase") == "total").then(1).otherwise(-1)
    drawn = (
        charts.waterfall(
            fall.with_columns(move=sign * (col("end") - col("start"))),
            "move",
            "step",
            text="label",
            color="phase",
            colors={"either": style.GREY},
            x_title=words.first("ledger.x", cost=priced, **vars(book)),
            x_range=(0, fall["end"][0]),
        )
        for fall in falls
    )
    rows = pl.concat(falls, how="diagonal_relaxed")
    modelled = sum(part.share for part in book.parts if part.basis == "modelled")
    figures = _largest(book) | {"modelled": modelled if book.overall and modelled else None}
    return exhibits.chart("ledger", rows, reduce(and_, drawn), window=book.window, **figures)


def is_split(book: Ledger) -> bool:
    """A ledger that leaves most of the cost unexplained tells a reader nothing."""
    return not book.overall or book.share("unexplained") <= 1 / 2


def _waterfall(book: Ledger, phase: str | None) -> list[Row]:
    whole = book.cost_per_million if book.overall else None
    prefix, scale = f"{phase.capitalize()}: " if phase else "", whole or 100

    def bar(step: str, left: float, share: float, labelled: float | None) -> Row:
        amount = whole and labelled and whole * labelled
        return {
            "step": prefix + step,
            "share": share,
            "start": max(0.0, left - share) * scale,
            "end": left * scale,
            "label": words.first("ledger.label", cost=amount, share=labelled) or None,
        }

    rows, left = [bar("all" if phase else "Today", 1.0, 1.0, 1.0) | {"phase": "total"}], 1.0
    for cause in CAUSES:
        step = clause(book.label(cause)) if phase else book.label(cause)
        parts = [p for p in book.parts if p.cause == cause and phase in (None, p.phase)]
        total = sum(part.share for part in parts)
        for index, part in enumerate(parts if total > 0 else ()):
            name = "either" if part.phase == "all" else part.phase
            facts = {"phase": name, "cause": cause, "basis": part.basis, "note": part.note}
            rows.append(bar(step, left, part.share, None if index else total) | facts)
            left -= part.share
    return rows


def _largest(book: Ledger) -> Row:
    """The figures of the ledger's title."""
    if not book.overall:
        top = max(book.parts, key=lambda part: (part.cause != "floor", part.share))
        phase = "traced" if top.phase == "all" else top.phase
        return {"cause": book.label(top.cause), "share": top.share, "phase": phase}
    named = (cause for cause in CAUSES if cause not in ("floor", "unexplained"))
    largest = [c for c in sorted(named, key=book.share, reverse=True) if book.share(c) >= _VISIBLE]
    shares = {clause(book.label(cause)): book.share(cause) for cause in largest[:2]}
    if book.share("floor"):
        shares[words["ledger.floor"]] = book.share("floor")
    if shares and book.share("unexplained") >= _MUCH_UNEXPLAINED:
        shares[clause(book.label("unexplained"))] = book.share("unexplained")
    return {"parts": ", ".join(words("ledger.part", cause=c, share=s) for c, s in shares.items())}


def comparison(comparisons: Sequence[Comparison]) -> Chart | None:
    if not comparisons:
        return None
    found: list[Row] = [
        {"variant": one.other, "base": one.base, "workload": one.workload}
        | (row := match_row(match))
        | {"row": _row_name(one, one.workload, match.load, comparisons)}
        | {"label": words.first("comparison.label", **row)}
        for one in comparisons
        for match in one.matches
    ]
    rows, first = pl.DataFrame(found, infer_schema_length=None), comparisons[0]
    spelt = [
        _row_name(one, workload_name(one.workload, "names.axis"), match.load, comparisons)
        for one in comparisons
        for match in one.matches
    ]
    ratios = [1.0, *rows["ratio"]]
    drawn = charts.scatter(
        rows.cast({"low": pl.Float64, "high": pl.Float64}).with_columns(row=pl.Series(spelt)),
        "ratio",
        "row",
        low="low",
        high="high",
        text="label",
        color="standing",
        colors=_STANDINGS,
        log="x",
        x_range=(min(ratios) / 1.25, max(ratios) * 1.25),
        x_title=words("comparison.x", metric=found[0]["metric"]),
        width=280,
    ).rule(x=1)
    said = standing(comparisons)
    return exhibits.chart("comparison", rows, drawn, standing=said, noise=first.noise)


def _row_name(
    one: Comparison, workload: str | None, load: str, everyone: Sequence[Comparison]
) -> str:
    parts = [
        one.other if len({other.other for other in everyone}) > 1 else None,
        workload if len({other.workload for other in everyone}) > 1 else None,
        load,
    ]
    return ", ".join(filter(None, parts))
