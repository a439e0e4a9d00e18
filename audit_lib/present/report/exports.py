"""The roadmap as Markdown and CSV, and the commands as a script. A customer's text stays text."""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from audit_lib.model.shell import folded
from audit_lib.present.report.blocks import WORDS, Block, walk

_IN_MARKDOWN = ("roadmap", "limit", "plan")
_LINE_WIDTH = 100


def markdown(report: Mapping[str, Any]) -> str:
    """Page one and the advice, without the evidence or any chart."""
    chosen, wanted = list(report["page_one"]), False
    for block in report["body"]:
        wanted = block["anchor"] in _IN_MARKDOWN if block["block"] == "section" else wanted
        chosen += [block] if wanted else []
    parts = [part for block in walk(chosen) for part in _markdown(block)]
    return "\n\n".join([f"# {_plain(report['title'])}", *filter(None, parts)]) + "\n"


def _markdown(block: Block) -> Iterator[str]:
    match block["block"]:
        case "section":
            yield f"## {_plain(block['text'])}"
        case "heading" | "card":
            yield f"### {_plain(block['text'])}"
        case "paragraph":
            yield _led(block["lead"], block["text"])
        case "aside":
            lines = [
                _led(block["lead"], block["text"]),
                *(f"- {_plain(x)}" for x in block["lines"]),
            ]
            yield "\n".join(f"> {line}" for line in lines)
        case "bullets":
            yield "\n".join(f"- {_led(lead, text)}" for lead, text in block["rows"])
        case "pairs":
            yield "\n".join(f"- {_led(row['label'] + ':', row['text'])}" for row in block["rows"])
        case "table":
            head, rows = block["table"]["headings"], block["table"]["rows"]
            first, *rest = (f"| {' | '.join(map(_plain, row))} |" for row in (head, *rows))
            yield "\n".join([first, "|" + "---|" * len(head), *rest])
        case "exhibit":
            yield f"{_plain(block['title'])}. {_plain(block['reading'])}"
        case "code":
            fence = "`" * max(3, 1 + max(map(len, re.findall("`+", block["text"])), default=0))
            yield f"{fence}\n{folded(block['text'], _LINE_WIDTH)}\n{fence}"


def _led(lead: str, text: str) -> str:
    return f"**{_plain(lead)}** {_plain(text)}".strip() if lead else _plain(text)


def _plain(text: str) -> str:
    escaped = re.sub(r"([\\`*_\[\]<>|~&$#])", r"\\\1", " ".join(text.split()))
    return re.sub(r"^(\d*)([-+=.)])(?=\s|[-+=])", r"\1\\\2", escaped)


def script(report: Mapping[str, Any]) -> str:
    """Runs one of the report's commands by name, and without a name lists them."""
    commands = list(_commands(report))
    total, seen = Counter(name for name, *_ in commands), Counter[str]()
    cases, usage = [], [WORDS("script.usage")]
    for name, about, text in commands:
        seen[name] += 1
        name += f"-{seen[name]}" if total[name] > 1 else ""
        usage.append(f"  {name}: {' '.join(about.split())}")
        cases.append(f"{name})\n{folded(text, _LINE_WIDTH)}\n;;\n")
    lines = ["#!/usr/bin/env bash", "set -u", "", 'case "${1:-}" in', "", *cases]
    return "\n".join([*lines, "*)", "cat >&2 <<'END'", *usage, "END", "exit 2", ";;\n", "esac\n"])


def _commands(report: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    """Name, purpose and text. A remark after a command starts a step that is run by itself."""
    for block in walk(report["page_one"] + report["body"]):
        if block.get("script_name"):
            first, *later = re.findall(r"(?:^#.*\n)*(?:^[^#].*\n?)+", block["text"], re.M) or [":"]
            yield block["script_name"], block["about"], first
            for step in later:
                when = step.partition("\n")[0].strip("# :")
                yield block["script_name"], WORDS("script.next", when=when), step


def as_csv(entries: Sequence[Mapping[str, Any]], synthetic: bool) -> str:
    """`entries` hold the fields of `items.Entry`."""
    head = "rank id title saving_low saving_expected saving_high basis money effort flags action"
    head += " evidence judgement latency risk verify roll_back synthetic"
    out = io.StringIO()
    writer = csv.writer(out)
    writer.writerow(head.split())
    for entry in entries:
        changes = (("Set", entry["add"]), ("Remove", entry["remove"]))
        where = "" if entry["server"] == "server" else f" on the {entry['server']}"
        flags = "\n".join(f"{verb}{where}: {text}" for verb, text in changes if text)
        flags = "\n".join(filter(None, [flags, entry["facts"].get("alone")]))
        shares = zip(("low", "expected", "high"), entry["shares"] or (), strict=False)
        row = {**entry["facts"], **entry, "flags": flags, "synthetic": synthetic}
        row |= {f"saving_{bound}": round(share, 4) for bound, share in shares}
        row["roll_back"] = row.get("rollback", "")
        writer.writerow(_not_a_formula(row.get(column, "")) for column in head.split())
    return out.getvalue()


def _not_a_formula(cell: object) -> object:
    runs = isinstance(cell, str) and cell.lstrip().startswith(("=", "+", "-", "@"))
    return f"'{cell}" if runs else cell
