"""The lines of `--log-requests`, as Python reprs or as JSON."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from audit_lib.errors import EvidenceError
from audit_lib.evidence.clock import clock_seconds
from audit_lib.evidence.record import Record
from audit_lib.evidence.source import Source
from audit_lib.evidence.traffic.prompts import BLOCK_TOKENS, Requests
from audit_lib.evidence.traffic.rows import flattened, request_of
from audit_lib.words import Words

WORDS = Words(__file__)

REQUEST_LINE = re.compile(r'(?:Receive|Receive OpenAI|Finish): obj=|"event": ?"request\.')

_STRING = r"'(?:[^'\\]|\\.)*+'|\"(?:[^\"\\]|\\.)*+\""
# The other strings are matched too, so that nothing inside a prompt is taken for a field.
_FIELD = re.compile(
    r"(?:\b(rid|text|input_ids)=|'(prompt_tokens|completion_tokens|cached_tokens|e2e_latency"
    rf"|json_schema|regex|ebnf|structural_tag|temperature)': )({_STRING}|\[[\d, ]*\]|[\w.+-]+)"
    rf"( \.\.\. )?|\bsession_params=(?:\{{'id': |\w+\(id=)({_STRING})|{_STRING}"
)
_COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens", "e2e_latency")
# At --log-requests-level 2, SGLang keeps both ends of anything longer than this.
_LEVEL_2_LENGTH = 2048


class RequestLog:
    """A finished request's line has its counts; it arrived its latency before that line."""

    def __init__(self) -> None:
        self._requests = Requests()
        self._shortened = False

    def add(self, message: str, time_s: float | None) -> None:
        kind = REQUEST_LINE.search(message)
        if kind and kind[0].startswith("Finish"):
            row = self._repr_fields(message[kind.end() :])
        elif kind and message.startswith("finished", kind.end()):
            row = self._json_fields(message[message.find("{") :])
        else:
            return
        if "prompt_tokens" not in row or str(row.get("rid")).startswith("HEALTH_CHECK"):
            return
        request, latency = request_of(row), row.get("e2e_latency")
        if "temperature" not in row and not request.prompt:
            request.structured = None
        with suppress(EvidenceError, ValueError):
            time_s = clock_seconds([str(row["timestamp"])])[0] if "timestamp" in row else time_s
        if time_s is not None:
            request.time_s = time_s - (latency if isinstance(latency, int | float) else 0)
        self._requests.add(request)

    def records(self, source: Source) -> list[Record]:
        if not self._requests:
            return []
        if self._shortened:
            source.warn(WORDS("warnings.shortened"))
        block_tokens = BLOCK_TOKENS if self._requests.has_prompts and not self._shortened else None
        return [self._requests.trace(source.name, WORDS("formats.request_log"), block_tokens)]

    def _repr_fields(self, text: str) -> dict[str, Any]:
        row: dict[str, Any] = {}
        for found in _FIELD.finditer(text):
            name = found[1] or found[2] or (found[5] and "session_id")
            if name and row.get(name) is None:
                with suppress(ValueError, SyntaxError), warnings.catch_warnings(action="ignore"):
                    row[name] = ast.literal_eval(found[3] or found[5])
                self._shortened |= bool(found[1] and found[4])
        return row

    def _json_fields(self, text: str) -> dict[str, Any]:
        try:
            event = json.loads(text)
            meta = event["out"]["meta_info"]
            row = {**flattened(event["obj"]), **{k: meta[k] for k in _COUNTS if k in meta}}
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            return {}
        for prompt in (row.get("text"), row.get("input_ids")):
            if isinstance(prompt, str | list) and len(prompt) > _LEVEL_2_LENGTH:
                self._shortened |= "..." in prompt[_LEVEL_2_LENGTH // 2 :][:3]
        return row | {key: event[key] for key in ("rid", "timestamp") if key in event}
