"""The roadmap as the customer gets it: the computed items under the consultant's judgement."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from audit_lib import units
from audit_lib.model.flags import flag_words
from audit_lib.model.shell import shell_command
from audit_lib.params.notes import Notes
from audit_lib.present.report import blocks
from audit_lib.present.report.amounts import own_saving
from audit_lib.present.report.amounts import rounded as rounded
from audit_lib.present.report.amounts import share_range as share_range
from audit_lib.present.report.blocks import WORDS, Block, joined
from audit_lib.roadmap.diagnosis import Item, Range
from audit_lib.roadmap.judgement import Judged
from audit_lib.roadmap.wording import flag_text


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One change, in words. `facts` are keyed as in the `facts` of `words.toml`."""

    rank: int
    id: str
    title: str
    judgement: str
    saving: str
    shares: Range | None = None
    basis: str = "not estimated"
    counted: bool = False
    money: str = ""
    effort: str = ""
    status: str = ""
    action: str = ""
    server: str = "server"
    when: str = "any_time"
    add: str = ""
    remove: str = ""
    anchor: str = ""
    facts: dict[str, str] = field(default_factory=dict)


def entries(judged: Judged, notes: Notes, currency: str) -> list[Entry]:
    computed = {item.id: item for item in judged.diagnosis.items}
    found = []
    for rank, name in enumerate(judged.order, 1):
        added, moved = notes.added.get(name), notes.moved.get(name)
        judgement = joined(
            WORDS("item.added", reason=added and added.reason),
            WORDS("item.moved", reason=moved and moved.reason),
        )
        words = (
            _computed(computed[name], judged, currency) if name in computed else _own(notes, name)
        )
        found.append(Entry(rank=rank, id=name, judgement=judgement, **words))
    return found


def _own(notes: Notes, name: str) -> dict[str, Any]:
    added = notes.added[name]
    shares = own_saving(added)
    return {
        "title": added.title,
        "saving": _saving(shares, "judged"),
        "shares": shares,
        "basis": "judged" if shares else "not estimated",
        "add": added.flags,
        "status": WORDS("changes.own_status") if shares else "",
        "facts": {"note": WORDS("item.not_counted") if shares or added.flags else ""},
    }


def _saving(shares: Range | None, basis: str) -> str:
    if shares is None:
        return WORDS("changes.unpriced")
    return f"{share_range(shares)}, {WORDS(f'changes.{basis}')}"


def _computed(item: Item, judged: Judged, currency: str) -> dict[str, Any]:
    """The flags are those for a reader who makes the changes in the report's order."""
    made = item.in_turn or item
    ledger, money, amounts = judged.diagnosis.ledger, item.money, []
    if money and money.per_million:
        amount = units.money(money.per_million.expected, ledger.unit)
        amounts.append(WORDS("item.per_million", amount=amount, tokens=ledger.tokens))
    if money and money.per_month:
        amount = units.money(rounded(money.per_month.expected), currency)
        amounts.append(WORDS("item.per_month", amount=amount))
    inputs = "; ".join(f"{name} = {units.number(value)}" for name, value in item.inputs.items())
    formula = item.formula and f"{item.formula.rstrip('.')}."
    twins = sum(other.title == item.title for other in judged.diagnosis.items) > 1
    saving = _saving(item.saving, item.basis)
    if item.instead_of:
        rival = judged.order.index(item.instead_of) + 1 if item.instead_of in judged.order else None
        saving = WORDS(
            "changes.alternative", saving=_saving(item.saving_alone, item.basis), rank=rival
        )
    return {
        "title": f"{item.title} ({server_of(item.role)})" if twins else item.title,
        "saving": saving,
        "shares": item.saving,
        "basis": item.basis,
        "counted": item.saving is not None and not item.instead_of,
        "money": ", or ".join(amounts),
        "effort": item.effort,
        "status": _status(item),
        "action": made.action,
        "server": server_of(item.role),
        "when": "in_turn" if item.in_turn else "instead" if item.instead_of else "any_time",
        "add": shell_command(flag_words(made.set_flags), made.set_env),
        "remove": " ".join(made.remove_flags),
        "anchor": f"{item.step}-{item.exhibit}",
        "facts": {
            "worth": f"{', or '.join(amounts)}. {money.note}" if money and amounts else "",
            "evidence": item.evidence,
            "assumes": made.assumes,
            "latency": item.latency,
            "effort": item.effort.capitalize(),
            "risk": item.risk,
            "verify": item.verify,
            "rollback": made.rollback,
            "alone": WORDS("item.alone", flags=flag_text(item) or None) if item.in_turn else "",
            "formula": joined(formula, inputs and WORDS("item.inputs", inputs=inputs)),
        },
    }


def _status(item: Item) -> str:
    if item.measured_as:
        return WORDS("changes.done")
    return WORDS("changes.to_do", effort=item.effort.capitalize(), lossy=item.lossy)


def server_of(role: str) -> str:
    return {"unified": "server", "router": "router"}.get(role, f"{role} server")


def card(entry: Entry, drawn: Collection[str]) -> list[Block]:
    """`drawn` are the anchors of the figures that the report holds."""
    facts = {"saving": entry.saving} | entry.facts
    see = {WORDS("facts.evidence"): entry.anchor} if entry.anchor in drawn else {}
    body = [*blocks.aside("judgement", entry.judgement), *blocks.paragraph(entry.action)]
    for key, flags in (("set", entry.add), ("remove", entry.remove)):
        if flags:
            label = WORDS(f"item.{entry.when}.{key}", server=entry.server)
            body += [*blocks.paragraph(label, look="label"), *blocks.code(flags)]
    body += blocks.pairs({WORDS(f"facts.{key}"): text for key, text in facts.items()}, see)
    return blocks.card(f"{entry.rank}. {entry.title}", f"item-{entry.rank}", body)


def roadmap(listed: Sequence[Entry], judged: Judged, drawn: Collection[str]) -> list[Block]:
    diagnosis, launches = judged.diagnosis, []
    for launch in diagnosis.launch:
        alone = launch.role == "unified"
        about = WORDS("commands.launch", server=server_of(launch.role))
        launches += blocks.paragraph(launch.note, "" if alone else about, "label")
        launches += blocks.command(
            launch.command, "launch" if alone else f"launch-{launch.role}", about
        )
    wont_help = [(f"{entry.change}.", entry.why) for entry in diagnosis.wont_help]
    dismissed = [(f"{entry['title']}.", entry["reason"]) for entry in judged.dismissed]
    return [
        *blocks.paragraph(WORDS("roadmap.order") if len(listed) > 1 else ""),
        *blocks.paragraph("" if listed else diagnosis.no_change or WORDS("page_one.no_change")),
        *(block for entry in listed for block in card(entry, drawn)),
        *blocks.headed(WORDS("roadmap.launch"), launches),
        *blocks.paragraph(WORDS("commands.file") if launches else "", look="small"),
        *blocks.headed(WORDS("roadmap.wont_help"), blocks.bullets(wont_help)),
        *blocks.headed(WORDS("roadmap.dismissed"), blocks.bullets(dismissed)),
    ]
