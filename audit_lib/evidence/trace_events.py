"""Streams the events of a Chrome trace, however its JSON is laid out and wherever it ends."""

import json
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, BinaryIO

import msgspec

from audit_lib.errors import EvidenceError

BATCH_BYTES = 2**21
EVENT_BYTES = 64 * 2**20

EVENTS_START = re.compile(rb'"traceEvents"\s*:\s*\[|\A\s*\[')
_BETWEEN_EVENTS = re.compile(rb"\}\s*,\s*\{")
_NEXT_EVENT = re.compile(r'\}\s*,\s*(?=\{\s*"(?:ph|name|cat|pid|tid|ts|dur|args|id|bp)")')
_SEPARATORS = re.compile(r"[\s,]*")
_NO_ARGS = msgspec.Raw(b"{}")


class Event(msgspec.Struct, gc=False):
    ph: str = ""
    cat: str = ""
    name: str = ""
    pid: int | str = ""
    tid: int | str = ""
    ts: float = float("nan")
    dur: float = 0.0
    args: msgspec.Raw = _NO_ARGS


_decode_batch = msgspec.json.Decoder(list[Event], strict=False).decode
_decode_event = msgspec.json.Decoder(Event, strict=False).decode
_decode_leniently = json.JSONDecoder(strict=False, parse_constant=lambda _: None).raw_decode


class EventStream:
    """After `batches` ends, `header` holds the keys around the events."""

    def __init__(self, stream: BinaryIO, batch_bytes: int = BATCH_BYTES) -> None:
        self._stream = stream
        self._batch_bytes = batch_bytes
        self.header: dict[str, Any] = {}
        self.skipped = 0
        self.closed = False

    def batches(self) -> Iterator[list[Event]]:
        rest = self._read_header()
        with ThreadPoolExecutor(1) as unpacker:
            # The next chunk is unpacked while this one is decoded.
            ahead = unpacker.submit(self._stream.read, self._batch_bytes)
            while not self.closed:
                chunk, ahead = ahead.result(), unpacker.submit(self._stream.read, self._batch_bytes)
                data = rest + chunk
                whole = _whole_events(data)
                if whole:
                    events, rest = whole
                    yield events
                if not (whole and chunk):
                    events, rest = self._one_by_one(rest if whole else data, not chunk)
                    yield events
                if not chunk:
                    break
                if len(rest) > EVENT_BYTES:
                    raise EvidenceError(
                        f"One event is longer than {EVENT_BYTES // 2**20} MiB",
                        "Send the trace as the profiler wrote it",
                    )
        if self.closed:
            trailer = rest + ahead.result() + self._stream.read(BATCH_BYTES)
            self.header |= _object(b"{" + trailer.lstrip().removeprefix(b","))

    def _read_header(self) -> bytes:
        data = b""
        while not (found := EVENTS_START.search(data)):
            chunk = self._stream.read(max(self._batch_bytes, len(data)))
            if not chunk or len(data) > EVENT_BYTES:
                raise EvidenceError(
                    "The trace ends before its first event",
                    "Wait for 'Profiling done' in the server's log, then copy the file again",
                )
            data += chunk
        self.header = _object(data[: found.start()].rstrip().removesuffix(b",") + b"}")
        return data[found.end() :]

    def _one_by_one(self, data: bytes, last: bool) -> tuple[list[Event], bytes]:
        """The slow way, for the end of the list and for what strict JSON forbids."""
        text, position, events = data.decode(errors="surrogateescape"), 0, []
        while separators := _SEPARATORS.match(text, position):
            position = separators.end()
            if text.startswith("]", position):
                self.closed, position = True, position + 1
                break
            try:
                value, position = _decode_leniently(text, position)
            except (ValueError, RecursionError):
                resume = _NEXT_EVENT.search(text, position)
                # Until much text follows it, an event that fails may only be incomplete.
                if not resume or not (last or len(text) - position > BATCH_BYTES // 8):
                    break
                self.skipped, position = self.skipped + 1, resume.end()
                continue
            try:
                clean = json.dumps(value, ensure_ascii=False).encode(errors="replace")
                events.append(_decode_event(clean))
            except (msgspec.DecodeError, RecursionError):
                self.skipped += not isinstance(value, dict) or value.get("ph") == "X"
        return events, text[position:].encode(errors="surrogateescape")


def _whole_events(data: bytes) -> tuple[list[Event], bytes] | None:
    """Cut at what looks like the last boundary. A cut inside an event cannot decode as a list."""
    first, end = data.find(b"{"), len(data)
    if data[:first].strip(b", \t\r\n"):
        return None
    for _ in range(2):
        while (end := data.rfind(b"}", 0, end)) > 0 and not _BETWEEN_EVENTS.match(data, end):
            pass
        if end <= 0:
            break
        try:
            events = _decode_batch(b"".join((b"[", memoryview(data)[first : end + 1], b"]")))
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            continue
        return events, data[end + 1 :]
    return None


def _object(data: bytes) -> dict[str, Any]:
    try:
        value, _ = _decode_leniently(data.decode(errors="replace").lstrip())
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
