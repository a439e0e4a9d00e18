"""Step 06: the verdict, and the changes to make in order."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import polars as pl

from audit_lib import units
from audit_lib.params import BASELINE
from audit_lib.params.notes import Added
from audit_lib.present import charts
from audit_lib.present.page import Assumption, Chart, Page, Table, assumed
from audit_lib.present.report.amounts import own_saving
from audit_lib.roadmap.diagnosis import Diagnosis, Item, Range
from audit_lib.roadmap.floors import NEAR
from audit_lib.roadmap.levers import WORTHWHILE
from audit_lib.roadmap.results import CONSTRAINTS
from audit_lib.roadmap.study import Study
from audit_lib.roadmap.symptoms import MATERIAL
from audit_lib.roadmap.wording import flag_text
from audit_lib.tables import symptoms
from audit_lib.words import Words, say_first

_WORDS = Words(__file__, "roadmap.toml")


def page(study: Study, variant: str = BASELINE) -> Page:
    diagnosis, currency = study.diagnosis(variant), study.params.currency
    verdict, listed = diagnosis.verdict, _in_order(study, variant)
    first = _first(diagnosis, listed)
    binds_next = _WORDS("binds_next", reason=verdict.next_reason or None)
    return Page(
        answer=" ".join(filter(None, [verdict.headline, first, verdict.buying])),
        next_step=_next_step(diagnosis, listed),
        measured=bool(diagnosis.ledger.parts or listed or diagnosis.symptoms),
        exhibits={
            "symptoms": lambda: _symptoms(diagnosis, symptoms.rows(study, variant)),
            "ledger": lambda: _ledger(diagnosis),
            "savings": lambda: _savings(diagnosis),
            "items": lambda: _items(listed, currency),
            "checks": lambda: _listed("checks", tuple(map(_as_made, diagnosis.items))),
            "launch": lambda: _launch(diagnosis),
            "wont_help": lambda: _listed("wont_help", diagnosis.wont_help),
        },
        findings=[*verdict.reasons, *filter(None, [binds_next])],
        cautions=verdict.doubts,
        missing=[verdict.settle] if verdict.settle else [],
        assumptions=list(_assumptions(diagnosis)),
        results=diagnosis.results(),
    )


def _range(saving: Range) -> str:
    ends = f" ({saving.low:.0%} to {saving.high:.0%})" if saving.low != saving.high else ""
    return f"{saving.expected:.0%}{ends}"


def _in_order(study: Study, variant: str) -> dict[str, Item | Added]:
    """By id, with the consultant's own items in their places, as the report lists them."""
    found: dict[str, Item | Added] = {item.id: item for item in study.diagnosis(variant).items}
    if variant != BASELINE:
        return found
    own = {key: found.get(key) or study.notes.added[key] for key in study.judged.order}
    return own | found


def _first(diagnosis: Diagnosis, listed: Mapping[str, Item | Added]) -> str:
    if not listed:
        return diagnosis.no_change
    item = next(iter(listed.values()))
    if isinstance(item, Added):
        return _WORDS("own.first", title=item.title.rstrip("."))
    title, saving = units.clause(item.title), item.saving and _range(item.saving)
    return say_first(
        _WORDS["first"], {"title": title, "saving": saving, "measured": item.measured_as}
    )


def _next_step(diagnosis: Diagnosis, listed: Mapping[str, Item | Added]) -> str:
    settle = diagnosis.verdict.settle
    if settle and (diagnosis.verdict.confidence == "low" or not listed):
        return _WORDS("next.capture", what=settle.what)
    if not listed:
        return _WORDS("next.nothing")
    first = next(iter(listed.values()))
    if isinstance(first, Added):
        return _WORDS("own.next")
    return _WORDS("next.adopt" if first.measured_as else "next.measure", id=first.id)


def _symptoms(diagnosis: Diagnosis, rows: pl.DataFrame | None) -> Table | None:
    if rows is None:
        return None
    limits = {name: units.sentence(words) for name, words in CONSTRAINTS.items()}
    rows = rows.cast({"stake_share": pl.Float64})
    rows = rows.filter([one.weight >= MATERIAL / 2 for one in diagnosis.symptoms])
    verdict = diagnosis.verdict
    return Table(
        _WORDS(
            "symptoms.title", limit=CONSTRAINTS[verdict.constraint], confidence=verdict.confidence
        ),
        rows.with_columns(limit=pl.col("constraint").replace(limits)),
        _WORDS["symptoms.columns"],
        _WORDS("symptoms.reading"),
        in_report=False,
    )


def _columns(exhibit: str, **figures: str) -> dict[str, str]:
    return {key: say_first(text, figures) for key, text in _WORDS[f"{exhibit}.columns"].items()}


def _ledger(diagnosis: Diagnosis) -> Table | None:
    ledger = diagnosis.ledger
    if (rows := ledger.frame()) is None:
        return None
    cost = ledger.cost_per_million and units.money(ledger.cost_per_million, ledger.unit)
    return Table(
        say_first(_WORDS["ledger.title"], vars(ledger) | {"cost": cost}),
        rows,
        _columns("ledger", unit=ledger.unit),
        _WORDS("ledger.reading", overall=ledger.overall),
        in_report=False,
        limit=rows.height,
    )


def _savings(diagnosis: Diagnosis) -> Chart | None:
    together = diagnosis.combined_saving()
    if together is None:
        return None
    numbered = enumerate(diagnosis.items, 1)
    priced = [(f"{n}. {i.title}", i.saving) for n, i in numbered if i.saving and not i.instead_of]
    shown = [*priced, (_WORDS("savings.together"), together)] if len(priced) > 1 else priced
    rows = pl.DataFrame(
        [{"change": name, **saving._asdict(), "label": _range(saving)} for name, saving in shown]
    )
    drawn = charts.bars(
        rows.rename({"expected": "share"}),
        *("share", "change"),
        low="low",
        high="high",
        text="label",
        x_title=_WORDS("savings.axis"),
    )
    title = _WORDS("savings.title", together=_range(together))
    return Chart(title, rows, drawn, _WORDS("savings.reading"), in_report=len(priced) > 1)


def _saving_words(item: Item) -> str:
    if item.instead_of and item.saving_alone:
        return _WORDS("items.alternative", saving=_range(item.saving_alone), rival=item.instead_of)
    return _range(item.saving) if item.saving else "not estimated"


def _own_row(key: str, item: Added) -> dict[str, object]:
    saving = own_saving(item)
    return {
        "id": key,
        "change": item.title,
        "action": f"{item.title.rstrip('.')}. {item.reason}",
        "flags": item.flags,
        "saving": _WORDS.first("own.saving", saving=saving and _range(saving)),
        "expected_share": None,
        "basis": _WORDS("own.basis"),
    } | dict.fromkeys(("per_month", "kind", "effort", "evidence", "shown_in"))


def _items(listed: Mapping[str, Item | Added], currency: str) -> Table | None:
    def row(key: str, item: Item | Added) -> dict[str, object]:
        if isinstance(item, Added):
            return _own_row(key, item)
        monthly = item.money and item.money.per_month
        made, flags = item.in_turn or item, flag_text(item)
        if item.in_turn:
            flags = _WORDS("items.flags", in_turn=flag_text(made) or None, alone=flags or None)
        return {
            "id": item.id,
            "change": item.title,
            "action": f"{made.action} {made.assumes}".strip(),
            "flags": flags,
            "saving": _saving_words(item),
            "expected_share": item.saving.expected if item.saving else None,
            "basis": item.basis,
            "per_month": monthly.expected if monthly else None,
            "kind": item.money.kind if item.money else None,
            "effort": item.effort,
            "evidence": item.evidence,
            "shown_in": f"{item.step}: {item.exhibit}",
        }

    if not listed:
        return None
    rows = pl.DataFrame([row(*entry) for entry in listed.items()], infer_schema_length=None)
    columns = _columns("items", currency=currency)
    if not rows["per_month"].count():
        del columns["per_month"], columns["kind"]
    return Table(
        _WORDS("items.title", changes=units.count(rows.height, "change")),
        rows,
        columns,
        _WORDS("items.reading"),
        in_report=False,
    )


def _as_made(item: Item) -> Item:
    """With the way back, and the assumption, of the change as it is made after those above it."""
    made = item.in_turn or item
    return replace(item, rollback=made.rollback, assumes=made.assumes)


def _listed(name: str, entries: tuple[object, ...]) -> Table | None:
    columns = _WORDS[f"{name}.columns"]
    rows = pl.DataFrame([{key: getattr(entry, key) for key in columns} for entry in entries])
    return Table(_WORDS(f"{name}.title"), rows, columns, in_report=False) if entries else None


def _launch(diagnosis: Diagnosis) -> Table | None:
    if not diagnosis.launch:
        return None
    rows, note = pl.DataFrame([vars(one) for one in diagnosis.launch]), diagnosis.launch[0].note
    return Table(_WORDS("launch.title"), rows, _WORDS["launch.columns"], note, in_report=False)


def _assumptions(diagnosis: Diagnosis) -> Iterator[Assumption]:
    flagged = any(item.set_flags or item.remove_flags for item in diagnosis.items)
    yield from assumed(
        _WORDS["assumptions"],
        release=diagnosis.release if flagged else None,
        window=diagnosis.ledger.window or None,
    )
    for item in (one for one in map(_as_made, diagnosis.items) if one.assumes):
        key = "model.accept_length" if item.id == "speculation_on" else f"assume.{item.id}"
        yield Assumption(item.title, item.assumes, "assumed", key)
    yield from assumed(
        _WORDS["thresholds"],
        worthwhile=WORTHWHILE,
        material=MATERIAL if diagnosis.symptoms else None,
        near=NEAR if diagnosis.ledger.share("floor") else None,
    )
