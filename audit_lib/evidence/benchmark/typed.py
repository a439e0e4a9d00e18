"""Points that someone typed: one row for each load, under everyday column names."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from audit_lib.errors import EvidenceError
from audit_lib.evidence import sheet
from audit_lib.evidence.benchmark.record import Run
from audit_lib.evidence.benchmark.typed_columns import (
    RATES,
    Column,
    find_columns,
    is_header,
    meaning,
)
from audit_lib.evidence.benchmark.typed_rows import runs_in
from audit_lib.evidence.benchmark.values import name
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

Rows = dict[int, list[str]]
Table = tuple[str, list[Run]]

_SUMMARY_ROWS = {"total", "totals", "grand_total", "subtotal", "sum", "average", "avg", "mean"}
_REPEAT_MARKS = re.compile(r"(^|_)(id|run|rep\w*|trial|seed|date|time\w*|file|notes?|comments?)$")
_REMARKS = re.compile(r"(^|_)(notes?|comments?|remarks?)$|^$")
_NUMERIC_SETTINGS = re.compile(r"[tdep]p|mtp|spec\w*|max_\w+|\w+_size|\w+_fraction\w*|\w*graphs?")
_UNIT_WORD = re.compile(r"(?i)\b(k?tok\w*|tp[sm]|m?s|sec\w*|per|gpu|thousands)\b")
_MERGED = ("label", "model", "workload", "gpus", "mean_input_tokens", "mean_output_tokens")
_SWEEP = 4  # the leading fields of `_point` that the loads of one sweep share
_UNIT_IN_TITLE = re.compile(
    r"(?:per |/)(GPU|node|replica|instance|server|user|min|hour)|in (thousand|million)s", re.I
)


def recognises(source: Source) -> bool:
    return sheet.find_header(source.head_text[:8192], is_header) is not None


def read(source: Source) -> list[Run]:
    tables = sheet.read_sheets(source.text(), is_header)
    return as_sweeps([part for table in tables for part in _parts(table, source)], source)


def as_sweeps(tables: Sequence[Table], source: Source) -> list[Run]:
    """Tables that share a load, or have each a title, are sweeps of their own and never repeats."""
    spelt = iter(spelt_alike([run for _, runs in tables for run in runs]))
    tables = [(title, [next(spelt) for _ in runs]) for title, runs in tables if runs]
    depth = _SWEEP if all(title for title, _ in tables) else None
    seen = [key for _, runs in tables for key in {_point(run)[:depth] for run in runs}]
    if len(seen) == len(set(seen)):
        return [run for _, runs in tables for run in runs]
    titles = [title for title, _ in tables]
    names = [t if t and titles.count(t) == 1 else f"table {n}" for n, t in enumerate(titles, 1)]
    source.doubt(WORDS("typed.several", count=len(tables), names=", ".join(names)))
    return [
        replace(run, label=name(f"{run.label or ''} {title}"))
        for title, (_, runs) in zip(names, tables, strict=True)
        for run in runs
    ]


def spelt_alike(runs: Sequence[Run]) -> list[Run]:
    """Names that differ only in case, spaces or hyphens take the spelling that came first."""
    first: dict[str, str] = {}

    def spelling(text: str | None) -> str | None:
        bare = re.sub(r"(?<=\D)[ _-]+|[ _-]+(?=\D)", "", (text or "").casefold())
        return text and first.setdefault(bare, text)

    return [
        replace(r, label=spelling(r.label), model=spelling(r.model), workload=spelling(r.workload))
        for r in runs
    ]


def _parts(table: sheet.Sheet, source: Source) -> Iterator[Table]:
    """The table's runs, in several parts where headings stand between its rows."""
    table = _with_units_row(table)
    columns = find_columns(table, source)
    _doubt_columns(table, columns, source)
    title, rows = table.title, dict[int, list[str]]()
    for row, line in zip(table.rows, table.line_numbers, strict=True):
        first, *others = filter(None, row)
        if sheet.key(first) in _SUMMARY_ROWS or row[0].startswith("#") or set(first) <= set(".…"):
            source.warn(WORDS("typed.comment", line=line))
        elif others or not re.search(r"[^\W\d]{2}", first):
            _check_commas(table, columns, row, line)
            rows[line] = row
            continue
        if not others and sheet.key(first) not in _SUMMARY_ROWS:
            yield name(title) or "", _runs(table, columns, rows, source)
            title, rows = sheet.title_of(first), {}
    yield name(title) or "", _runs(table, columns, rows, source)


def _with_units_row(table: sheet.Sheet) -> sheet.Sheet:
    """A row of words under the header is the rest of the header: units, or labels that wrapped."""
    first = table.rows[0] if table.rows else []
    words = any(_UNIT_WORD.search(cell) for cell in first)
    if not words or any(re.match(r"\W*\d(?!00)", cell) for cell in first):
        return table
    header = [f"{above} {below}".strip() for above, below in zip(table.header, first, strict=False)]
    header = [
        new if meaning(sheet.key(new)) else old
        for old, new in zip(table.header, header, strict=True)
    ]
    keys = [sheet.key(label) for label in header]
    return replace(
        table, header=header, keys=keys, rows=table.rows[1:], line_numbers=table.line_numbers[1:]
    )


def _doubt_columns(table: sheet.Sheet, columns: dict[str, Column], source: Source) -> None:
    for one in columns.values():
        if one.scale is None and any(row[one.index][-1:].isdigit() for row in table.rows):
            label = table.header[one.index]
            source.warn(WORDS("typed.no_unit", label=repr(label)))
    if not any(field.endswith("_rate") for field in columns.keys() - {"request_rate", "user_rate"}):
        source.doubt(WORDS("typed.derived", accept_length="accept_length" in columns))
    stated = _UNIT_IN_TITLE.search(table.title)
    if stated and (stated[1] or stated[2]).lower() not in " ".join(table.keys):
        source.doubt(WORDS("typed.unit_in_title", unit=repr(stated[0])))


def _check_commas(
    table: sheet.Sheet, columns: dict[str, Column], row: list[str], line: int
) -> None:
    """An unquoted 2,370 is two cells, which pushes the rest of its row to the right."""
    longer = len(row) > min(map(len, table.rows))
    spilt = any(
        row[at + 1 :]
        and re.fullmatch(r"\d{1,3},\d{3}(\.\d+)?", ",".join(row[at : at + 2]))
        and (longer or row[at + 1][0] == "0" or _REMARKS.search([*table.keys, ""][at + 1]))
        for at in (columns[field].index for field in RATES if field in columns)
    )
    if any(row[len(table.header) :]) or (spilt and table.delimiter == ","):
        raise EvidenceError(
            f"Line {line} has more cells than the header, or a number that a comma split in two",
            "Write numbers without thousands separators, or put them in quotes",
        )


def _runs(table: sheet.Sheet, columns: dict[str, Column], rows: Rows, source: Source) -> list[Run]:
    columns = dict(columns)
    tp = columns.pop("tp", None)
    if tp and "gpus" not in columns and len({row[tp.index] for row in rows.values()}) > 1:
        source.doubt(WORDS("typed.tp_varies"))
        columns["gpus"] = tp
    found = []
    for line, row in rows.items():
        runs = runs_in(table, columns, row, line)
        if not (runs := [run for run in runs if run.output_tokens_per_s or run.input_tokens_per_s]):
            source.warn(WORDS("typed.no_throughput", line=line))
        found += [(line, run) for run in runs]
    lines = [line for line, _ in found]
    found = list(zip(lines, spelt_alike(_filled_down([run for _, run in found])), strict=True))
    used = [one.index for field, one in columns.items() if field not in ("batch", "label", "parts")]
    for index in (one for one in range(len(table.keys)) if one not in used):
        found = _told_apart(found, _setting(table, rows, index))
    return [run for _, run in found]


def _filled_down(runs: list[Run]) -> list[Run]:
    """A merged cell names only the first row of its sweep."""
    filled = runs[:1]
    for run in runs[1:]:
        above = filled[-1]
        if (run.concurrency or 0) > (above.concurrency or math.inf):
            run = replace(run, **{f: getattr(run, f) or getattr(above, f) for f in _MERGED})
        filled.append(run)
    return filled


def _setting(table: sheet.Sheet, rows: Rows, index: int) -> dict[int, str]:
    """A spare column's words for each line, unless it holds a result or numbers the repeats."""
    key, cells = table.keys[index], {line: row[index] for line, row in rows.items()}
    worded = any(re.match(r"[^\W\d]", cell) and cell.lower() != "n/a" for cell in cells.values())
    if _REPEAT_MARKS.search(key) or not (worded or _NUMERIC_SETTINGS.fullmatch(key)):
        return {}
    terse = re.compile(r"[\d.]*|on|off|yes|no|true|false", re.I)
    return {n: f"{key} {cell}" if terse.fullmatch(cell) else cell for n, cell in cells.items()}


def _point(run: Run) -> tuple[object, ...]:
    lengths = run.workload or (run.mean_input_tokens, run.mean_output_tokens)
    load = run.concurrency, run.concurrency_per_gpu, run.request_rate
    return run.label, run.model, run.gpus, lengths, load


def _told_apart(found: list[tuple[int, Run]], setting: dict[int, str]) -> list[tuple[int, Run]]:
    """Rows of one load that differ in a setting are different servers, and not repeats."""
    values: dict[tuple[object, ...], set[str]] = {}
    for line, run in found:
        values.setdefault(_point(run), set()).add(setting.get(line, "").casefold())
    split = {point[0] for point, seen in values.items() if len(seen) > 1}
    return [
        (line, replace(run, label=name(f"{run.label or ''} {setting[line]}")))
        if run.label in split
        else (line, run)
        for line, run in found
    ]
