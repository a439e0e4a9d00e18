"""The kernel summary of `nsys stats`, as CSV or text: time by kernel, with no timeline."""

import re
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any, ClassVar

import polars as pl

from audit_lib.errors import EvidenceError
from audit_lib.evidence.record import Record
from audit_lib.evidence.sheet import Sheet, find_header, key, read_sheet
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

_TIMES = {"total_time": "total_ns", "med": "median_ns", "min": "min_ns", "max": "max_ns"}
_TIME_COLUMN = re.compile(r"(total_time|med|min|max)(?:ian|imum)?(?:_([nuµμm]?)s(?:ec)?)?")
_NANOSECONDS = {None: 1, "n": 1, "u": 10**3, "µ": 10**3, "μ": 10**3, "m": 10**6, "": 10**9}
_TOTAL_TIME = re.compile(r"total[ _]time", re.I)
_RULE = re.compile(r" *-{3,}(?: +-+)+ *")
KERNELS = pl.Schema(
    {"name": pl.String, "launches": pl.Int64} | dict.fromkeys(_TIMES.values(), pl.Int64)
)


@dataclass(frozen=True, kw_only=True, eq=False)
class KernelTotals(Record):
    """`kernels` has the columns of `KERNELS`. The text form cuts long names, so some may repeat."""

    kind: ClassVar[str] = "kernel_totals"
    kernels: pl.DataFrame

    def headline(self) -> dict[str, Any]:
        launches, total = self.kernels.select(pl.sum("launches", "total_ns")).row(0)
        return {"kernels": launches, "kernel_time_ns": total}


def _is_header(keys: list[str]) -> bool:
    """The API, memory and NVTX summaries have Num Calls, Count or Range instead."""
    timed = any(one.startswith("total_time") for one in keys)
    named = "name" in keys or {"category", "operation"} <= set(keys)
    return timed and named and "instances" in keys and "range" not in keys


def _kernel_table(text: str) -> str | None:
    """The first kernel summary among the tables, as delimited text."""
    for found in islice(_TOTAL_TIME.finditer(text), 40):
        lines = text[text.rfind("\n", 0, found.start()) + 1 :].split("\n")
        lines = [line for line in lines if not re.fullmatch(r"\+[-+]+", line.strip())]
        if len(lines) > 1 and _RULE.fullmatch(lines[1]):
            lines = _delimited(lines)
        if find_header(lines[0], _is_header):
            return "\n".join([lines[0], *takewhile(_same_table, lines[1:])])
    return None


def _same_table(line: str) -> bool:
    return not (re.match(r"\s*(Processing|\*\*)", line) or _TOTAL_TIME.search(line[:40]))


def _delimited(lines: list[str]) -> list[str]:
    """Fixed-width columns, cut where the rule under the header shows. A cut-off row is dropped."""
    starts = [dashes.start() for dashes in re.finditer("-+", lines[1])]
    columns = list(zip(starts, [*starts[1:], None], strict=True))
    cut_off = len(lines[-1]) < len(lines[1].rstrip())
    rows = takewhile(str.strip, [lines[0], *lines[2 : -1 if cut_off else None]])
    return [",".join(_quoted(row[start:end]) for start, end in columns) for row in rows] or [""]


def _quoted(cell: str) -> str:
    return '"' + cell.strip().replace('"', '""') + '"'


def recognises(source: Source) -> bool:
    return "instances" in source.head_text.lower() and _kernel_table(source.head_text) is not None


def read(source: Source) -> list[Record]:
    whole, _, last = (table := _kernel_table(source.text()) or "").rpartition("\n")
    cut = last.count('"') % 2
    sheet = read_sheet(whole if cut else table, _is_header)
    category = sheet.column("category")
    rows = [
        _kernel(sheet, row, line)
        for row, line in zip(sheet.rows, sheet.line_numbers, strict=True)
        if category is None or key(row[category]) == "cuda_kernel"
    ]
    kernels = pl.DataFrame([row for row in rows if row], KERNELS)
    if kernels.is_empty():
        raise EvidenceError(
            "The summary lists no kernel",
            "Capture under load with `nsys profile --trace=cuda --cuda-graph-trace=node`",
        )
    if skipped := cut + len(rows) - kernels.height:
        source.warn(WORDS("traces.untimed_totals", skipped=skipped))
    return [KernelTotals(file=source.name, kernels=kernels)]


def _kernel(sheet: Sheet, row: list[str], line: int) -> dict[str, Any] | None:
    name, instances = sheet.column("name", "operation"), sheet.keys.index("instances")
    if name is None or not row[name]:
        return None
    figures = {"launches": sheet.number(row[instances], line)}
    for at, heading in enumerate(sheet.keys):
        if (found := _TIME_COLUMN.fullmatch(heading)) and (
            time := sheet.number(row[at], line)
        ) is not None:
            figures[_TIMES[found[1]]] = time * _NANOSECONDS[found[2]]
    kept = {
        k: round(value) for k, value in figures.items() if value is not None and 0 <= value < 1e16
    }
    return {"name": row[name]} | kept if kept.get("launches") and "total_ns" in kept else None
