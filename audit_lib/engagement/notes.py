"""Adds to, corrects and lists a deployment's notes."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

import polars as pl
from filelock import FileLock

from audit_lib.engagement import jupyter
from audit_lib.errors import AuditError
from audit_lib.files import write_whole
from audit_lib.params.loading import validate
from audit_lib.params.notes import Added, Note, Notes
from audit_lib.present.report.amounts import own_saving, share_range
from audit_lib.words import Words
from audit_lib.workspace import Deployment

_WORDS = Words(__file__, "notes.toml")
_CALLS = ".notes-cells.json"
Kind = Literal["notes", "added", "dismissed", "moved", "exhibits"]
Entries = dict[Kind, dict[str, Any]]
_LABELS: dict[Kind, str] = {
    "notes": "note",
    "added": "own item",
    "dismissed": "dismissal",
    "moved": "move",
    "exhibits": "own exhibit",
}


def put_note(home: Deployment, text: str, step: str) -> None:
    note = validate(Note, {"text": text, "step": step}, home.notes_file)
    put(home, "notes", note.id, note.model_dump())


def put(home: Deployment, kind: Kind, key: str, entry: object) -> None:
    """An entry takes the place of the one that the same call in the same cell made before."""
    call = jupyter.call_in_cell(kind)
    with _editing(home) as (entries, calls):
        held, old = entries[kind], calls.get(call) if call else None
        if call:
            calls[call] = key
        still_made = {made for other, made in calls.items() if f":{kind}:" in other}
        replaced = old if old in held and old not in still_made else None
        entries[kind] = {key if name == replaced else name: held[name] for name in held}
        entries[kind][key] = entry
    if replaced:
        was = held[replaced]["text"] if kind == "notes" else replaced
        print(_WORDS("replaces", kind=_LABELS[kind], was=was))
    if call and old is None and (others := _also_made_for(home, call, key)):
        figures = {"kind": _LABELS[kind], "name": home.folder.name, "id": key}
        print(_WORDS("elsewhere", others=others, **figures), file=sys.stderr)


def _also_made_for(home: Deployment, call: str, key: str) -> list[str]:
    """The notebooks serve every deployment, so Run All can carry one's note into another."""
    files = sorted(home.folder.parent.glob(f"*/{_CALLS}"))
    return [f.parent.name for f in files if f.parent != home.folder and _calls(f).get(call) == key]


def _calls(file: Path) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return dict(json.loads(file.read_bytes()))
    return {}


def remove(home: Deployment, wanted: str) -> None:
    with _editing(home) as (entries, _):
        found = [
            (kind, key)
            for kind, held in entries.items()
            for key, entry in held.items()
            if key == wanted or (kind == "notes" and entry["text"] == wanted.strip())
        ]
        if not found:
            known = ", ".join(key for held in entries.values() for key in held) or "none"
            raise AuditError(f"No note has the id {wanted!r}. The ids in `audit.notes`: {known}.")
        for kind, key in found:
            del entries[kind][key]


def listed(notes: Notes) -> pl.DataFrame:
    rows = [(note.id, "notes", note.step, note.text) for note in notes.notes]
    rows += [(key, "added", "roadmap", own_item(item)) for key, item in notes.added.items()]
    rows += [(key, "dismissed", "roadmap", reason) for key, reason in notes.dismissed.items()]
    rows += [
        (key, "moved", "roadmap", f"To place {move.position}: {move.reason}")
        for key, move in notes.moved.items()
    ]
    rows += [(key, "exhibits", own.step, own.title) for key, own in notes.exhibits.items()]
    schema = dict.fromkeys(("id", "kind", "step", "text"), pl.String)
    table = pl.DataFrame(rows, schema=schema, orient="row")
    return table.with_columns(pl.col("kind").replace(_LABELS))


def own_item(item: Added) -> str:
    parts = [item.title, item.reason]
    if saving := own_saving(item):
        parts.append(f"Saving: {share_range(saving)}")
    text = " ".join(f"{part.rstrip('.')}." for part in parts)
    return f"{text} Flags: {item.flags}" if item.flags else text


@contextmanager
def _editing(home: Deployment) -> Iterator[tuple[Entries, dict[str, str]]]:
    """The entries by kind and key, and the key that each call in a cell last made."""
    home.folder.mkdir(parents=True, exist_ok=True)
    calls_file = home.folder / _CALLS
    with FileLock(home.folder / ".notes.lock"):
        notes = Notes.load(home.notes_file)
        entries: Entries = {kind: notes.model_dump()[kind] for kind in _LABELS}
        entries["notes"] = {note.id: note.model_dump() for note in notes.notes}
        calls = _calls(calls_file)
        yield entries, calls
        data: dict[str, Any] = {**entries, "notes": list(entries["notes"].values())}  # type: ignore[dict-item]
        Notes.parse(data, home.notes_file).save(home.notes_file)
        if calls:
            write_whole(calls_file, json.dumps(calls))
