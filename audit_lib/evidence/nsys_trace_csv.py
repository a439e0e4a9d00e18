"""The CSV of `nsys stats --report cuda_gpu_trace`: GPU work without the host's side."""

import re
from decimal import Decimal

import polars as pl

from audit_lib.errors import EvidenceError
from audit_lib.evidence import trace
from audit_lib.evidence.record import Record
from audit_lib.evidence.sheet import Sheet, find_header, read_sheet
from audit_lib.evidence.source import Source
from audit_lib.evidence.trace import GpuTrace, Trace
from audit_lib.words import Words

WORDS = Words(__file__)

_TIME_COLUMN = re.compile(r"(start|duration)(?:_(ns|nsec|us|usec|µs|μs|ms|msec|s|sec))?")
_NANOSECONDS = {"n": 1, "u": 10**3, "µ": 10**3, "μ": 10**3, "m": 10**6, "s": 10**9}
_CELLS = ("name", "device", "strm", "corrid", "srcmemkd", "dstmemkd")
_DEVICE = re.compile(r"(.*?)\s*\(?(\d{1,6})\)")
_MEMORY_OPERATION = re.compile(r"\[CUDA\s(memcpy|memset|Unified\sMemory)\s*(.*)\]", re.I)


def _is_header(keys: list[str]) -> bool:
    times = {found[1] for key in keys if (found := _TIME_COLUMN.fullmatch(key))}
    return len(times) == 2 and {"name", "strm"} <= set(keys)


def recognises(source: Source) -> bool:
    text = source.head_text
    return "strm" in text.lower() and find_header(text, _is_header) is not None


def read(source: Source) -> list[Record]:
    text = source.text()
    # A last line without its end may have been cut inside the quotes of a kernel's name.
    whole, _, last = text.rpartition("\n")
    cut = last.count('"') % 2 == 1
    sheet = read_sheet(whole if cut else text, _is_header)
    columns = [sheet.column(key) for key in _CELLS]
    times = dict(_time_columns(sheet))
    by_device: dict[str, list[tuple[object, ...]]] = {}
    skipped = int(cut)
    for row, line in zip(sheet.rows, sheet.line_numbers, strict=True):
        cells = {
            key: "" if at is None else row[at] for key, at in zip(_CELLS, columns, strict=True)
        }
        if activity := cells["name"] and _activity(sheet, row, line, cells, times):
            by_device.setdefault(cells["device"], []).append(activity)
        else:
            skipped += 1
    if not by_device:
        raise trace.no_gpu_events("Capture under load with `nsys profile --trace=cuda,nvtx`")
    if skipped:
        source.warn(WORDS("traces.untimed_rows", skipped=skipped))
    devices = {label: _device(label, index) for index, label in enumerate(sorted(by_device))}
    gpus = [
        GpuTrace(
            device=devices[label][1],
            activities=pl.DataFrame(rows, trace.ACTIVITIES, orient="row"),
        )
        for label, rows in by_device.items()
    ]
    return [
        Trace(
            file=source.name,
            gpus=tuple(sorted(gpus, key=lambda gpu: gpu.device)),
            gpu_name=next(iter(devices.values()))[0],
        )
    ]


def _time_columns(sheet: Sheet) -> list[tuple[str, tuple[int, int]]]:
    """For `start` and `duration`: the column's position, and nanoseconds in its unit."""
    return [
        (found[1], (position, _NANOSECONDS[(found[2] or "n")[0]]))
        for position, key in enumerate(sheet.keys)
        if (found := _TIME_COLUMN.fullmatch(key))
    ]


def _activity(
    sheet: Sheet,
    row: list[str],
    line: int,
    cells: dict[str, str],
    times: dict[str, tuple[int, int]],
) -> tuple[object, ...] | None:
    start, duration = (
        _scaled(sheet, row[position], line, unit)
        for position, unit in (times["start"], times["duration"])
    )
    if start is None or duration is None or duration < 0:
        return None
    name, kind = cells["name"], "kernel"
    if operation := _MEMORY_OPERATION.fullmatch(name):
        kind = "memset" if operation[1].lower() == "memset" else "memcpy"
        route = f"{operation[2]} ({cells['srcmemkd']} -> {cells['dstmemkd']})"
        name = "Memset" if kind == "memset" else f"Memcpy {route}"
    stream, correlation = (_scaled(sheet, cells[key], line, 1) for key in ("strm", "corrid"))
    return start, start + duration, name, kind, stream or 0, correlation


def _scaled(sheet: Sheet, cell: str, line: int, unit: int) -> int | None:
    if cell.isdecimal():
        value = int(cell[:30]) * unit
    elif (number := sheet.number(cell, line)) is not None:
        value = round(Decimal(repr(number)) * unit)
    else:
        return None
    if abs(value) >= 2**62:
        raise EvidenceError(f"Line {line}: {cell[:40]!r} is out of range", "Export the file again")
    return value


def _device(label: str, fallback: int) -> tuple[str | None, int]:
    """'NVIDIA H200 (3)' -> ('NVIDIA H200', 3)."""
    if found := _DEVICE.fullmatch(label):
        return found[1] or None, int(found[2])
    return (None, int(label[:6])) if label.isdecimal() else (label or None, fallback)
