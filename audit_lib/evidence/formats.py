"""Finds the reader for a file by its content, and turns any failure into a plain message."""

import hashlib
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from audit_lib.errors import EvidenceError
from audit_lib.evidence import printed, spreadsheet
from audit_lib.evidence.bundle import FileReading
from audit_lib.evidence.record import Record
from audit_lib.evidence.source import HEAD_BYTES, Rewritten, Source
from audit_lib.private import redact
from audit_lib.text import SYNTHETIC_MARK
from audit_lib.words import Words

WORDS = Words(__file__)

# Modules of this package with `recognises` and `read`. The first to recognise a file reads it.
READERS = (
    "torch_trace",
    "nsys_sqlite",
    "ncu",
    "nsys_trace_csv",
    "kernel_totals",
    "expert_counts",
    "load_run",
    "benchmark",
    "server_info",
    "model_config",
    "traffic",
    "metrics",
    "telemetry",
    "launch_command",
    "server_log",
)
_UNSUPPORTED = (
    (b"7z\xbc\xaf", WORDS["problems.seven_zip"]),
    (b"Rar!", WORDS["problems.rar"]),
    (b"\x1f\x8b", WORDS["problems.packed_twice"]),
    (b"PK\x03\x04", WORDS["problems.document"]),
    (b"version https://git-lfs", WORDS["problems.lfs_pointer"]),
)
_COMPARE_BELOW_BYTES = 32 * 2**20


def read_file(path: Path, name: str | None = None, size_bytes: int | None = None) -> FileReading:
    """A file that cannot be used comes back with its `problem`. Only the system's errors raise."""
    source = Source(path, name, size_bytes)
    reading = FileReading(source.name, size_bytes=source.size_bytes)
    try:
        marked = SYNTHETIC_MARK.encode() in source.head
        reading = replace(reading, synthetic=marked)
        reading = replace(reading, records=tuple(_records(source)))
        if reading.kind != "timeline" and reading.size_bytes < _COMPARE_BELOW_BYTES:
            with source.open() as stream:
                reading = replace(reading, content=hashlib.file_digest(stream, "sha256").digest())
    except EvidenceError as error:
        reading = replace(reading, problem=redact(str(error)))
    except (OSError, MemoryError):
        raise
    except Exception as error:
        cause = WORDS("files.broken", error=type(error).__name__)
        remedy = WORDS("files.broken_remedy")
        reading = replace(reading, problem=str(EvidenceError(cause, remedy)))
    warnings, doubts = (tuple(map(redact, texts)) for texts in (source.warnings, source.doubts))
    return replace(reading, warnings=warnings, doubts=doubts)


def _records(source: Source) -> list[Record]:
    if not source.head.strip():
        raise EvidenceError("The file is empty", "Capture or copy it again")
    if spreadsheet.recognises(source):
        return spreadsheet.read(source, _records)
    for name in READERS:
        reader = import_module(f"audit_lib.evidence.{name}")
        if reader.recognises(source):
            records: list[Record] = reader.read(source)
            if not records:
                raise EvidenceError("It holds nothing to measure", "Capture it again under load")
            return records
    if source.skip_to_json():
        return _records(source)
    if source.head.lstrip().lower().startswith(SYNTHETIC_MARK.encode()):
        return []
    short = len(source.head) < HEAD_BYTES and b"\0" not in source.head
    if short and not isinstance(source, Rewritten):
        table = Rewritten(source, printed.with_bars(source.head_text))
        if table.head_text != source.head_text:
            records = _records(table)
            source.take_warnings(table)
            return records
    for magic, (cause, remedy) in _UNSUPPORTED:
        if source.raw_head.startswith(magic):
            raise EvidenceError(cause, remedy)
    raise EvidenceError(
        "Its content is not a format that sglang-audit reads",
        "If it is a trace, log, benchmark or other capture, send it as the tool wrote it. A typed "
        "table needs a header with a load and a rate, such as concurrency and output tok/s",
    )
