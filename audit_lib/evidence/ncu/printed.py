"""What ncu prints: the details and raw pages as CSV, and the details page as text."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

from audit_lib.evidence.ncu.profile import GPU_NAME, WANTED, KernelProfile, Launch, profile_of
from audit_lib.evidence.sheet import Sheet, find_header, read_sheet
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

_KERNEL_NAME = re.compile(r"kernel[ _]name\"?\s*[,;\t|]", re.I)
_MARKER = re.compile(r"==(?:PROF|WARNING|ERROR)==")
_SIZE = r"(\(\d+, ?\d+, ?\d+\))"
_TEXT_LAUNCH = re.compile(
    rf" {_SIZE}x{_SIZE}, Context \d+, Stream \d+|, \d{{4}}-\w+-\d+ [\d:]+, Context \d+"
)
_TEXT_METRIC = re.compile(r"(\S+(?: \S+)*) {2,}(?:(\S+) +)?(\S+)")
_DECIMALS = re.compile(r"\d([.,])(?:\d{1,2}|\d{4,})$")
_METRIC_COLUMNS = ("metric_name", "metric_unit", "metric_value")


def _is_header(keys: list[str]) -> bool:
    raw = any(key.startswith(("gpu_time_duration", "sm_", "launch_", "dram_")) for key in keys)
    return {"id", "kernel_name"} <= set(keys) and (raw or set(_METRIC_COLUMNS) <= set(keys))


def csv_start(text: str) -> int | None:
    """Where the header begins. A server under ncu prints its whole log first."""
    for found in islice(_KERNEL_NAME.finditer(text), 20):
        start = text.rfind("\n", 0, found.start()) + 1
        if find_header(text[start:].partition("\n")[0], _is_header):
            return start
    return None


def is_text_page(text: str) -> bool:
    return ", Context " in text and "Section: " in text and bool(_TEXT_LAUNCH.search(text))


def read_csv(source: Source, text: str) -> KernelProfile:
    lines = [line for line in text.split("\n") if not _MARKER.match(line)]
    if lines[-1].count('"') % 2:
        source.warn(WORDS("warnings.cut_off"))
        lines.pop()
    sheet = read_sheet("\n".join(lines), _is_header)
    identity = [
        sheet.column(key) for key in ("kernel_name", "grid_size", "block_size", "id", "process_id")
    ]
    launches: dict[tuple[str, ...], Launch] = {}
    cells = []
    for row, metric, unit, cell in _metric_cells(sheet):
        key = tuple("" if at is None else row[at] for at in identity)
        if metric and key[0] and re.fullmatch(r"\d[\d.,]*", key[3]):
            cells.append(
                (launches.setdefault(key, Launch(key[0], key[1], key[2])), metric, unit, cell)
            )
    _fill(cells, sheet)
    gpu_name = next((cell for _, metric, _, cell in cells if metric == GPU_NAME), None)
    return profile_of(source.name, launches.values(), gpu_name)


def _metric_cells(sheet: Sheet) -> Iterator[tuple[list[str], str, str, str]]:
    """Each row with a metric's name, unit and cell, from either page."""
    if set(_METRIC_COLUMNS) <= set(sheet.keys):
        name, unit, value = map(sheet.keys.index, _METRIC_COLUMNS)
        yield from ((row, row[name].lower(), row[unit], row[value]) for row in sheet.rows)
        return
    labels = [label.lower() for label in sheet.header]
    kept = [at for at, label in enumerate(labels) if label in WANTED or label == GPU_NAME]
    units, kernel = [""] * len(labels), sheet.keys.index("kernel_name")
    for row in sheet.rows:
        if not row[kernel] and not row[sheet.keys.index("id")]:
            units = row
        yield from ((row, labels[at], units[at], row[at]) for at in kept)


def read_text(source: Source, text: str) -> KernelProfile:
    launches: list[Launch] = []
    cells = []
    for line in text.split("\n")[:-1]:
        if found := _TEXT_LAUNCH.search(line):
            launches.append(Launch(line[: found.start()].strip(), found[1] or "", found[2] or ""))
        elif launches and (metric := _TEXT_METRIC.fullmatch(line.strip()[:300])):
            cells.append((launches[-1], metric[1].lower(), metric[2] or "", metric[3]))
    _fill(cells, Sheet([], [], [], [], "."))
    return profile_of(source.name, launches)


def _fill(cells: list[tuple[Launch, str, str, str]], sheet: Sheet) -> None:
    """Only metric values follow ncu's locale, so they alone show the decimal mark."""
    wanted = [entry for entry in cells if entry[1] in WANTED and re.match(r"[\d.,]", entry[3])]
    marks = {found[1] for *_, cell in wanted if (found := _DECIMALS.search(cell))}
    if len(marks) == 1:
        sheet = replace(sheet, decimal_mark=marks.pop())
    for launch, metric, unit, cell in wanted:
        launch.add(metric, unit, sheet.number(cell))
