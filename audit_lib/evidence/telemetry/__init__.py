"""GPU telemetry: nvidia-smi's plain table, query CSV and dmon, and dcgmi dmon."""

import re
from dataclasses import replace
from itertools import islice

import polars as pl

from audit_lib.errors import EvidenceError
from audit_lib.evidence import launch_command
from audit_lib.evidence.record import Record
from audit_lib.evidence.sheet import Sheet, find_header, key, read_sheet
from audit_lib.evidence.source import Source
from audit_lib.evidence.telemetry import headerless, screen
from audit_lib.evidence.telemetry.columns import FIGURES, plain_keys, samples_of
from audit_lib.evidence.telemetry.records import SAMPLES, GpuTelemetry
from audit_lib.words import Words

__all__ = ["SAMPLES", "GpuTelemetry", "read", "recognises"]

WORDS = Words(__file__)

_DMON_HEADER = re.compile(
    r"^ *#(?=.*\b(?:sm|pwr|fb|gract|gputl|smact|tenso|drama|fbusd|power)\b)[ \t]*"
    r"((?:(?:Date|Time)[ \t]+){0,2}(?:gpu|Entity|GPU/Sw)(?:[ \t]+\w+)+)[ \t]*$",
    re.IGNORECASE | re.MULTILINE,
)
_MAY_BE_HEADER = re.compile(r"(?im)^.{0,2000}?(?:utili[sz]ation|power|memory|\bsm\b).*$")
_HEADERS_TRIED = 50
_SERVER_OUTPUT = re.compile(r" server_args=| batch[.,] #")


def recognises(source: Source) -> bool:
    text = source.head_text
    if _SERVER_OUTPUT.search(text) or text.lstrip().startswith(("{", "[")):
        return False
    with_header = _DMON_HEADER.search(text) or _query_header(text)
    return bool(with_header or screen.recognises(text) or headerless.first_row(text))


def read(source: Source) -> list[Record]:
    tool, sheet = _as_sheet(source)
    samples = samples_of(sheet)
    if samples.select(list(FIGURES)).count().sum_horizontal().item() == 0:
        raise EvidenceError(
            "It holds no sample of GPU utilisation, memory or power",
            "Sample with: nvidia-smi --query-gpu=timestamp,index,name,utilization.gpu,"
            "memory.used,memory.total,power.draw --format=csv -l 1",
        )
    samples = samples.filter(pl.any_horizontal(pl.col(list(FIGURES)).is_not_null()))
    # People paste the plain table and their launch command from one terminal.
    pasted = screen.recognises(source.head_text) and launch_command.recognises(source)
    others = launch_command.read(source) if pasted else []
    return [GpuTelemetry(file=source.name, tool=tool, samples=samples), *others]


def _is_header(keys: list[str]) -> bool:
    plain = set(plain_keys(keys))
    query = {"utilization_gpu", "utilisation_gpu", "power_draw", "memory_used"}
    is_prose = max(map(len, keys)) > 80
    return not is_prose and (bool(plain & query) or {"gpu", "sm", "mem"} <= plain)


def _as_sheet(source: Source) -> tuple[str, Sheet]:
    text = source.text()
    if header := _DMON_HEADER.search(text):
        tool = "nvidia-smi dmon" if "gpu" in header[1].lower().split() else "dcgmi dmon"
        rows = _below_header(text, header, None, source)
        return tool, _whole_rows(_dmon(header[1], rows), text, source)
    if found := _query_header(text):
        table = f"{found[0][0]}\n{_below_header(text, *found, source)}"
        return "nvidia-smi", _whole_rows(read_sheet(table, _is_header), text, source)
    if screen.recognises(text):
        return "nvidia-smi", screen.read_screens(text)
    sheet = headerless.read_headerless(text)
    source.warn(WORDS("warnings.no_header", columns=", ".join(sheet.header)))
    return "nvidia-smi", _whole_rows(sheet, text, source)


def _query_header(text: str) -> tuple[re.Match[str], str] | None:
    """The first header line, however far down, and its delimiter."""
    for line in islice(_MAY_BE_HEADER.finditer(text), _HEADERS_TRIED):
        if found := find_header(line[0], _is_header):
            return line, found[1]
    return None


def _below_header(text: str, header: re.Match[str], delimiter: str | None, source: Source) -> str:
    """The rows, with those above the header: `tail` or a rotated file begins between headers."""

    def shape(line: str) -> tuple[int, str] | None:
        cells = line.split(delimiter)
        is_row = sum(bool(re.search(r"\d", cell)) for cell in cells) > 1
        return (len(cells), re.sub(r"\d+", "0", cells[0].strip())) if is_row else None

    above, below = text[: header.start()].split("\n"), text[header.end() :]
    rows = [line for line in above if shape(line) and not line.lstrip().startswith("#")]
    first = next(filter(None, map(shape, below.split("\n", _HEADERS_TRIED)[:-1])), None)
    kept = [line for line in rows if shape(line) == (first or shape(rows[-1]))]
    if lost := len(rows) - len(kept):
        source.warn(WORDS("warnings.above_header", lost=lost))
    return "\n".join(kept) + below if kept else below.removeprefix("\n")


def _whole_rows(sheet: Sheet, text: str, source: Source) -> Sheet:
    """Less rows of units, messages from the tool, and a last row that Ctrl-C cut short."""
    rows = [row for row in sheet.rows if sum(bool(re.search(r"\d", cell)) for cell in row) > 1]
    if len(rows) > 1 and not text.endswith("\n") and rows[-2][-1] and not rows[-1][-1]:
        source.warn(WORDS("warnings.cut_off"))
        rows.pop()
    return replace(sheet, rows=rows)


def _dmon(header: str, body: str) -> Sheet:
    names = ["entity" if name == "GPU/Sw" else name for name in header.split()]
    rows = []
    for line in body.split("\n"):
        cells = re.findall(r"(?:GPU(?:-C?I)? +)?\S+", line)
        if len(cells) == len(names) and not line.lstrip().startswith("#"):
            rows.append([" ".join(cell.split()) for cell in cells])
    return Sheet(names, [key(name) for name in names], rows, [], ".")
