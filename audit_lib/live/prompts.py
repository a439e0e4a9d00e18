"""A customer's real prompts. They are read here, sent, and never stored."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from audit_lib.errors import EvidenceError, ParamsError
from audit_lib.evidence.load_run.stored import Segment
from audit_lib.evidence.source import Source
from audit_lib.evidence.traffic import rows
from audit_lib.live.job import CHAT_OPTIONS, Prompt, Turn
from audit_lib.words import Words

WORDS = Words(__file__)

_OPTIONS = ("temperature", "top_p", "stop", *CHAT_OPTIONS)
_BYTES_PER_TOKEN = 4
_SEGMENT_TOKENS = 32


def read_prompts(path: Path, default_output: int) -> tuple[list[Turn], list[str]]:
    """A turn for each prompt, in the file's order, and warnings. Segments are estimated lengths."""
    source = Source(path)
    try:
        items = [item for d in source.documents for item in (d if isinstance(d, list) else [d])]
    except EvidenceError as error:
        raise ParamsError(f"workload.prompts: {path.name}: {error}") from None
    turns, ids = [], dict[tuple[int, bytes], int]()
    for item in items:
        row = rows.flattened(item) if isinstance(item, dict) else {"text": item}
        request = rows.request_of(row)
        if request.prompt and (prompt := _prompt(row)) and _is_unicode(prompt):
            output_tokens = max(1, round(request.output_tokens or default_output))
            segments = _segments(request.prompt, ids)
            turns.append(Turn(segments, output_tokens, prompt.schema is not None, prompt))
    if not turns:
        raise ParamsError(
            f"workload.prompts: {path.name} holds no prompt. Each line is a JSON object with one "
            f"of: {', '.join(rows.PROMPT)}."
        )
    if len(turns) < len(items):
        source.warn(
            WORDS("workload.unusable_prompts", lines=len(items) - len(turns), file=path.name)
        )
    return turns, source.warnings


def _prompt(row: Mapping[str, Any]) -> Prompt | None:
    content = next(row[name] for name in rows.PROMPT if row.get(name) is not None)
    extras: dict[str, Any] = {
        "schema": _schema(row),
        "options": {name: row[name] for name in _OPTIONS if row.get(name) is not None},
    }
    if isinstance(content, str):
        return Prompt(text=content, **extras)
    if all(isinstance(token, int) for token in content):
        return Prompt(ids=content, **extras)
    if all(isinstance(message, dict) for message in content):
        return Prompt(messages=content, text="\n".join(map(_text_of, content)), **extras)
    return None


def _is_unicode(prompt: Prompt) -> bool:
    """A log that cuts text short can leave half of a surrogate pair, which JSON cannot carry."""
    try:
        return bool(msgspec.json.encode(prompt))
    except UnicodeEncodeError:
        return False


def _text_of(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    parts = content if isinstance(content, list) else [{"text": content}]
    return "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))


def _schema(row: Mapping[str, Any]) -> dict[str, Any] | None:
    schema, answer = row.get("json_schema") or row.get("guided_json"), row.get("response_format")
    if isinstance(answer, dict) and answer.get("type") in ("json_schema", "json_object"):
        named = answer.get("json_schema")
        schema = (isinstance(named, dict) and named.get("schema")) or {"type": "object"}
    if isinstance(schema, str):
        with suppress(ValueError, RecursionError):
            schema = json.loads(schema)
    return schema if isinstance(schema, dict) else None


def _segments(content: bytes, ids: dict[tuple[int, bytes], int]) -> tuple[Segment, ...]:
    step, parent, segments = _SEGMENT_TOKENS * _BYTES_PER_TOKEN, -1, []
    for at in range(0, len(content), step):
        part = content[at : at + step]
        parent = ids.setdefault((parent, part), len(ids))
        segments.append((parent, -(-len(part) // _BYTES_PER_TOKEN)))
    return tuple(segments)
