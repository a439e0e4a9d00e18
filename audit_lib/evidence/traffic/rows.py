"""Traces with a request per row: Mooncake, Bailian, Azure, BurstGPT, and prompts in JSONL."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

from audit_lib.evidence.clock import clock_seconds
from audit_lib.evidence.sheet import key, read_sheet
from audit_lib.evidence.source import Source
from audit_lib.evidence.traffic.prompts import BLOCK_TOKENS, Request, Requests, prompt_bytes
from audit_lib.evidence.traffic.records import TrafficTrace
from audit_lib.words import Words

WORDS = Words(__file__)

INPUT = (
    *("input_length", "contexttokens", "context_tokens", "request_tokens"),
    *("input_tokens", "prompt_tokens", "prompt_len"),
)
OUTPUT = (
    *("output_length", "generatedtokens", "generated_tokens", "response_tokens"),
    *("output_tokens", "completion_tokens", "output_len"),
)
PROMPT = ("input_ids", "messages", "prompt", "text_input", "text")
_OUTPUT_LIMIT = ("max_completion_tokens", "max_tokens", "max_new_tokens")
_TIME = ("arrival_s", "timestamp_s", "time_s", "timestamp_ms", "timestamp", "arrival_time", "time")
_SESSION = ("session_id", "session", "conversation_id")
_GRAMMARS = ("json_schema", "regex", "ebnf", "structural_tag", "guided_json", "structured")
_BLOCK_SIZES = (512, 256, 128, 64, 32, 16, 8, 4, 2, 1, 1024, 2048)

Row = Mapping[str, Any]


def is_header(keys: list[str]) -> bool:
    return all(set(names) & set(keys) for names in (INPUT, OUTPUT, _TIME))


def read_csv(source: Source) -> TrafficTrace:
    text = source.text()
    sheet = read_sheet(text, is_header)
    time, inputs, outputs = (sheet.column(*names) or 0 for names in (_TIME, INPUT, OUTPUT))
    rows = [row for row in sheet.rows if row[inputs] and any(map(str.isdigit, row[time]))]
    session, cached = sheet.column(*_SESSION), sheet.column("cached_tokens")
    times = clock_seconds([row[time] for row in rows], sheet.number)
    scale = 0.001 if sheet.keys[time].endswith("_ms") else 1
    requests, untimed = Requests(), 0
    for row, time_s in zip(rows, times, strict=True):
        request = Request(
            input_tokens=sheet.number(row[inputs]),
            output_tokens=sheet.number(row[outputs]),
            time_s=_seconds(time_s, scale),
            session=None if session is None else row[session] or None,
            cached_tokens=None if cached is None else sheet.number(row[cached]),
        )
        untimed += requests.add(request) and time_s is None
    _warn_of_unusable(source, len(sheet.rows), len(requests), untimed)
    name = {"contexttokens": "Azure", "request_tokens": "BurstGPT"}.get(sheet.keys[inputs], "CSV")
    return requests.trace(source.name, name, None)


def read_json(source: Source) -> TrafficTrace:
    items = (one for d in source.each_document() for one in (d if isinstance(d, list) else [d]))
    requests, roots = Requests(), dict[str, str]()
    cells: dict[str, dict[int, Any]] = {}
    count, limited = 0, False
    for item in items:
        count += 1
        request = request_of(row := flattened(item) if isinstance(item, dict) else {})
        if "parent_chat_id" in row:
            chat = str(row.get("chat_id"))
            request.session = roots[chat] = roots.get(str(row["parent_chat_id"]), chat)
        if requests.add(request):
            limited = limited or bool(_first(row, OUTPUT) is None and _first(row, _OUTPUT_LIMIT))
            for name in row.keys() & _TIME:
                cells.setdefault(name, {})[len(requests) - 1] = row[name]
    name = next((name for name in _TIME if name in cells), "")
    stamps = list(map(cells.pop(name, {}).get, range(len(requests))))
    kind = "Bailian" if roots else "Mooncake" if requests.sizes else None
    times = _times(name, stamps, kind, source)
    _warn_of_unusable(source, count, len(requests), times.count(None))
    if limited:
        source.warn(WORDS("warnings.limits"))
    if kind and requests.sizes:
        return requests.trace(source.name, kind, _block_size(requests.sizes, source), times)
    if requests.has_prompts:
        return requests.trace(source.name, "prompts", BLOCK_TOKENS, times)
    return requests.trace(source.name, "JSONL", None, times)


def flattened(item: Row) -> Row:
    """A request's own keys, with those of its body, sampling parameters and usage."""
    nested = (item.get(name) for name in ("body", "request", "sampling_params", "usage"))
    parts = [part for part in (*nested, item) if isinstance(part, dict)]
    return {_key(name): value for part in parts for name, value in part.items()}


_key = cache(key)


def request_of(row: Row) -> Request:
    prompt = _first(row, PROMPT)
    if isinstance(turns := row.get("messages"), list) and prompt is turns:
        tools = [row["tools"]] if row.get("tools") else []
        prompt = "".join(map(_turn_text, [*tools, *turns]))
    content, tokens = prompt_bytes(prompt)
    blocks, session = row.get("hash_ids"), _first(row, _SESSION)
    if isinstance(row.get("session_params"), dict):
        session = row["session_params"].get("id")
    answer = row.get("response_format")
    constrained = isinstance(answer, dict) and answer.get("type") not in (None, "text")
    states_grammar = content or any(name in row for name in _GRAMMARS)
    return Request(
        input_tokens=_number(_first(row, INPUT)) or tokens,
        output_tokens=_number(_first(row, OUTPUT + _OUTPUT_LIMIT)),
        blocks=list(map(str, blocks)) if isinstance(blocks, list) else None,
        session=None if session is None else str(session),
        structured=constrained or any(map(row.get, _GRAMMARS)) if states_grammar else None,
        cached_tokens=_number(row.get("cached_tokens")),
        prompt=content,
    )


def _turn_text(turn: Any) -> str:
    if isinstance(turn, dict) and isinstance(turn.get("content"), str):
        return f"<{turn.get('role')}>{turn['content']}\n"
    if isinstance(turn, dict) and isinstance(turn.get("content"), list):
        texts = (part.get("text", "") for part in turn["content"] if isinstance(part, dict))
        return f"<{turn.get('role')}>{''.join(map(str, texts))}\n"
    return json.dumps(turn)


def _times(name: str, cells: Sequence[Any], kind: str | None, source: Source) -> list[float | None]:
    """A bare `timestamp` is in milliseconds, as Mooncake has it, unless it is a date."""
    if any(isinstance(cell, str) for cell in cells):
        times = clock_seconds([str(cell or "") for cell in cells], _number)
    else:
        times = [_number(cell) for cell in cells]
    counted_in_ms = (
        name == "timestamp" and kind != "Bailian" and not any((t or 0) > 1e9 for t in times)
    )
    if counted_in_ms and kind is None:
        source.warn(WORDS("warnings.milliseconds"))
    scale = 0.001 if counted_in_ms or name.endswith("_ms") else 1
    return [_seconds(time, scale) for time in times]


def _seconds(time: float | None, scale: float) -> float | None:
    """Unix times show their unit by their size."""
    if time is None or time < 1e11:
        return None if time is None else time * scale
    return time / (1e3 if time < 1e14 else 1e6 if time < 1e17 else 1e9)


def _block_size(sample: Sequence[tuple[float, int]], source: Source) -> int | None:
    fits = Counter(
        size
        for size in _BLOCK_SIZES
        for tokens, blocks in sample
        if blocks in (tokens // size, -(-tokens // size))
    )
    size, fitting = next(iter(fits.most_common(1)), (None, 0))
    if fitting <= len(sample) / 2:
        source.warn(WORDS("warnings.no_block_size"))
        return None
    return size


def _warn_of_unusable(source: Source, rows: int, usable: int, untimed: int) -> None:
    if unusable := rows - usable:
        source.warn(WORDS("warnings.no_length", unusable=unusable, rows=rows))
    if 0 < untimed < usable:
        source.warn(WORDS("warnings.no_time", untimed=untimed, rows=rows))


def _first(row: Row, names: Sequence[str]) -> Any:
    return next((row[name] for name in names if row.get(name) is not None), None)


def _number(value: Any) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None
