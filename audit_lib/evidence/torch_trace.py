"""PyTorch profiler (Kineto) traces: one rank's, or SGLang's merge of several."""

import re
from collections import defaultdict
from itertools import count, islice
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import polars as pl

from audit_lib.evidence import trace
from audit_lib.evidence.record import Record
from audit_lib.evidence.source import Source
from audit_lib.evidence.trace import GpuTrace, Trace, rank_tags
from audit_lib.evidence.trace_events import EVENTS_START, Event, EventStream
from audit_lib.words import Words

WORDS = Words(__file__)

# Kineto's categories, today's and those of 2021, in lower case.
_KINDS = {
    "kernel": "kernel",
    "gpu_memcpy": "memcpy",
    "memcpy": "memcpy",
    "gpu_memset": "memset",
    "memset": "memset",
    "cuda_runtime": "call",
    "cuda_driver": "call",
    "runtime": "call",
    "user_annotation": "annotation",
    "cpu_op": "operator",
    "operator": "operator",
    "python_function": "frame",
    "overhead": "overhead",
}
_ACTIVITY, _CALL, _SPAN, _PROCESS_NAME, _SESSION, _IGNORED = range(6)
_ABSENT = -1
_LONGEST_US = 4e15  # a start plus a duration must fit 64 bits of nanoseconds
_LOOKS_LIKE_EVENTS = re.compile(rb'"ph"\s*:\s*"[XMfsi]"')
_ADDRESS = r" at 0x[0-9a-f]+"
# SGLang's merger puts the rank before each process id: "[TP01-EP01] 4711".
_MERGED_RANK = re.compile(r"\[[^\]]*\]")


class _Args(msgspec.Struct, gc=False):
    device: int = _ABSENT
    stream: int = _ABSENT
    correlation: int = _ABSENT


_ARG_NAMES = _Args.__struct_fields__
_decode_args = msgspec.json.Decoder(list[_Args], strict=False).decode


def recognises(source: Source) -> bool:
    head = source.head.lstrip()
    if head.startswith(b"["):
        return bool(_LOOKS_LIKE_EVENTS.search(head[:4096]))
    kineto = b'"schemaVersion"' in head[:256] and (
        b'"deviceProperties"' in head or b'"distributedInfo"' in head
    )
    return head.startswith(b"{") and (kineto or bool(EVENTS_START.search(head)))


def read(source: Source) -> list[Record]:
    tables = _Tables()
    with source.open() as stream:
        events = EventStream(stream)
        for batch in events.batches():
            tables.add(batch)
    if not events.closed:
        source.warn(WORDS("traces.cut_off"))
    if skipped := events.skipped + tables.skipped:
        source.warn(WORDS("traces.malformed", skipped=skipped))
    header = events.header
    distributed = _mapping(header.get("distributedInfo"))
    gpus = tables.gpus(source.name.rpartition("/")[2], _whole(distributed.get("rank")))
    if not gpus:
        raise trace.no_gpu_events(
            'Profile a GPU server under load, with "activities": ["CPU", "GPU"] and CUPTI available'
            if events.closed
            else "It is cut off: wait for 'Profiling done' in the log, then copy the file again"
        )
    device = _device_properties(header.get("deviceProperties"), gpus[0].device)
    return [
        Trace(
            file=source.name,
            gpus=gpus,
            gpu_name=str(device.get("name") or "") or None,
            world_size=_whole(distributed.get("world_size")),
            epoch_ns=_whole(header.get("baseTimeNanoseconds")) or 0,
            damaged=not events.closed or skipped > 0,
        )
    ]


class _Tables:
    """Keeps of each event its times and a number that stands for its other fields."""

    def __init__(self) -> None:
        self._labels: dict[tuple[Any, ...], int] = defaultdict(count().__next__)
        self._table_of = np.empty(0, np.int8)
        self._columns: dict[int, dict[str, bytearray]] = {
            table: defaultdict(bytearray) for table in (_ACTIVITY, _CALL, _SPAN)
        }
        self._process_tags: dict[str, dict[str, int]] = {}
        self._session_starts: dict[str, list[int]] = defaultdict(list)
        self.skipped = 0

    def add(self, events: list[Event]) -> None:
        known = self._labels
        labels = np.fromiter([known[e.ph, e.cat, e.name, e.pid, e.tid] for e in events], np.int32)
        new = list(islice(reversed(self._labels), len(self._labels) - len(self._table_of)))
        self._table_of = np.append(self._table_of, np.fromiter(map(_table, new[::-1]), np.int8))
        tables = self._table_of[labels]
        ts = np.fromiter([e.ts for e in events], np.float64, len(events))
        dur = np.fromiter([e.dur for e in events], np.float64, len(events))
        sound = (np.abs(ts) < _LONGEST_US) & (dur >= 0) & (dur < _LONGEST_US)
        self.skipped += int((~sound & (tables == _ACTIVITY)).sum())
        start = _nanoseconds(np.where(sound, ts, 0))
        end = start + _nanoseconds(np.where(sound, dur, 0))
        for table, columns in self._columns.items():
            rows = np.flatnonzero((tables == table) & sound)
            values = {"label": labels[rows], "start_ns": start[rows], "end_ns": end[rows]}
            if table != _SPAN:
                values |= _args([events[row].args for row in rows.tolist()])
            for name, column in values.items():
                columns[name] += column.tobytes()
        for row in np.flatnonzero(tables == _PROCESS_NAME):
            if tags := rank_tags(bytes(events[row].args).decode(errors="replace")):
                self._process_tags[_merged_rank(events[row].pid)] = tags
        for row in np.flatnonzero(tables == _SESSION):
            self._session_starts[_merged_rank(events[row].pid)].append(int(start[row]))

    def gpus(self, file_name: str, rank: int | None) -> tuple[GpuTrace, ...]:
        labels = self._label_table()
        activities, calls, spans = (
            _by_merged_rank(self._columns.pop(table), labels) for table in (_ACTIVITY, _CALL, _SPAN)
        )
        found = []
        for merged, rows in sorted(activities.items()):
            tags = self._process_tags.get(merged, {}) | rank_tags(merged or file_name)
            host_calls = _with_labels(calls.pop(merged, None), labels, trace.CALLS)
            host_spans = _with_labels(spans.pop(merged, None), labels, trace.SPANS)
            rows = rows.with_columns(
                pl.col("device").fill_null(labels["pid"].gather(rows["label"])).fill_null(0),
                pl.col("stream").fill_null(labels["tid"].gather(rows["label"])).fill_null(0),
            )
            later = sorted(self._session_starts[merged])[1:] if merged else []
            found += [
                GpuTrace(
                    device=device,
                    session=session,
                    rank=tags.get("rank", tags.get("tp")) if merged or rank is None else rank,
                    tags=tags,
                    activities=_with_labels(part, labels, trace.ACTIVITIES),
                    calls=_of_session(host_calls, later, session),
                    spans=_of_session(host_spans, later, session),
                )
                for session in range(len(later) + 1)
                for (device,), part in sorted(
                    _of_session(rows, later, session).partition_by("device", as_dict=True).items()
                )
            ]
        return tuple(found)

    def _label_table(self) -> pl.DataFrame:
        threads: dict[tuple[str, str], int] = defaultdict(count().__next__)
        rows = [
            (
                _kind(cat, name),
                name,
                _merged_rank(pid),
                str(pid),
                str(tid),
                threads[str(pid), str(tid)],
            )
            for _, cat, name, pid, tid in self._labels
        ]
        schema: dict[str, Any] = dict.fromkeys(("kind", "name", "merged", "pid", "tid"), pl.String)
        return pl.DataFrame(rows, schema | {"thread": pl.Int32}, orient="row").with_columns(
            pl.col("name").str.replace(_ADDRESS, ""),
            pl.col("pid", "tid").str.extract(r"(\d+)$").cast(pl.Int64, strict=False),
        )


def _kind(category: str, name: str) -> str | None:
    kind = _KINDS.get(category.lower())
    return "annotation" if kind == "operator" and name.startswith("ProfilerStep#") else kind


def _table(label: tuple[Any, ...]) -> int:
    phase, category, name, _, _ = label
    kind = _kind(category, name)
    if (phase, category) == ("X", "Trace"):
        return _SESSION
    if phase != "X" or kind is None:
        return _PROCESS_NAME if (phase, name) == ("M", "process_name") else _IGNORED
    return _ACTIVITY if kind in trace.ACTIVITY_KINDS else _CALL if kind == "call" else _SPAN


def _merged_rank(pid: int | str) -> str:
    found = _MERGED_RANK.match(pid) if isinstance(pid, str) else None
    return found[0] if found else ""


def _nanoseconds(microseconds: np.ndarray) -> np.ndarray:
    """Scaled in two parts, because a float cannot hold nanoseconds since 1970."""
    fraction, whole = np.modf(microseconds)
    return np.asarray(whole.astype(np.int64) * 1000 + np.rint(fraction * 1000).astype(np.int64))


def _args(raw: list[msgspec.Raw]) -> dict[str, np.ndarray]:
    try:
        return _as_columns(_decode_args(b"[%b]" % b",".join(raw)))
    except (msgspec.DecodeError, UnicodeDecodeError, OverflowError):
        return _as_columns([_lenient_args(one) for one in raw])


def _as_columns(args: list[_Args]) -> dict[str, np.ndarray]:
    return {key: np.fromiter(map(attrgetter(key), args), np.int64) for key in _ARG_NAMES}


def _lenient_args(raw: msgspec.Raw) -> _Args:
    """Some ROCm versions write a stream as a pointer, such as "0x0"."""
    try:
        values = _mapping(msgspec.json.decode(bytes(raw).decode(errors="replace")))
    except msgspec.DecodeError:
        return _Args()
    numbers = {key: _whole(values.get(key)) for key in _ARG_NAMES}
    return _Args(**{key: number for key, number in numbers.items() if number is not None})


def _by_merged_rank(columns: dict[str, bytearray], labels: pl.DataFrame) -> dict[str, pl.DataFrame]:
    rows = pl.DataFrame(
        {
            name: np.frombuffer(data, np.int32 if name == "label" else np.int64)
            for name, data in columns.items()
        }
    )
    rows = rows.with_columns(
        pl.col(name).replace(_ABSENT, None) for name in _ARG_NAMES if name in rows
    )
    if rows.is_empty() or labels["merged"].n_unique() == 1:
        return {labels["merged"][0]: rows} if rows.height else {}
    merged = labels["merged"].cast(pl.Categorical).gather(rows["label"])
    parts = rows.with_columns(merged).partition_by("merged", as_dict=True, include_key=False)
    return {name: part for (name,), part in parts.items()}


def _of_session(rows: pl.DataFrame, later_starts: list[int], session: int) -> pl.DataFrame:
    """The merger puts a rank's stage files under one label, with the writing of each between."""
    if not later_starts:
        return rows
    times = rows["start_ns"].to_numpy()
    return rows.filter(np.searchsorted(later_starts, times, side="right") == session)


def _with_labels(
    rows: pl.DataFrame | None, labels: pl.DataFrame, schema: pl.Schema
) -> pl.DataFrame:
    if rows is None:
        return schema.to_frame()
    return rows.with_columns(
        labels[column].cast(schema[column], strict=False).gather(rows["label"])
        for column in ("name", "kind", "thread")
        if column in schema
    ).select(schema.names())


def _device_properties(devices: Any, device: int) -> dict[str, Any]:
    """On ROCm the events' device number may not be in the list; a node's GPUs are all alike."""
    listed = [_mapping(one) for one in devices] if isinstance(devices, list) else []
    return next((one for one in listed if one.get("id") == device), listed[0] if listed else {})


def _mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def _whole(value: Any) -> int | None:
    return value if isinstance(value, int) and 0 <= value < 2**63 else None
