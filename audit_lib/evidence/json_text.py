"""JSON values in text as people save it: one or many, pasted among other text, or cut off."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from audit_lib.errors import EvidenceError
from audit_lib.words import Words

WORDS = Words(__file__)

# At the start of a line, or straight after curl's progress meter.
OPENING = re.compile(r'(?:^|\r|--:--:-- +[\d.]+[kM]?)(?=(?:\[\s*)?\{\s*")', re.MULTILINE)
PART_OF_JSON = re.compile(r'\A[\[\s]*[{"]|":')
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_MOST_INTERRUPTIONS = 200
_DECODER = json.JSONDecoder(strict=False)


def one_a_line(head: str) -> bool:
    """Whether the text starts as JSON Lines do, so that it can be cut at any line's end."""
    try:
        return all(isinstance(_DECODER.decode(line), dict) for line in head.split("\n", 2)[:2])
    except (ValueError, RecursionError):
        return False


def values(blocks: Iterable[str], lines_above: int, warn: Callable[[str], None]) -> Iterator[Any]:
    """Every whole value. `Infinity` is accepted, and text such as a shell prompt is passed over."""
    found = interruptions = 0
    faults: list[tuple[str, str]] = []
    for text in blocks:
        position = _skip_space(text, 0)
        while position < len(text):
            try:
                value, end = _DECODER.raw_decode(text, position)
                if not isinstance(value, dict | list | str):
                    raise json.JSONDecodeError("Expecting an object", text, position)
            except RecursionError:
                raise _not_as_written("The JSON is nested too deeply") from None
            except json.JSONDecodeError as error:
                if (interruptions := interruptions + 1) == _MOST_INTERRUPTIONS:
                    raise _not_as_written("Much of it is not JSON") from None
                opening = OPENING.search(text, position + 1)
                end = opening.end() if opening else len(text)
                if not found or PART_OF_JSON.search(text[position:end]):
                    where = f"line {lines_above + error.lineno}, column {error.colno}"
                    faults.append((where, error.msg))
            else:
                found += 1
                yield value
            position = _skip_space(text, end)
        lines_above += text.count("\n")
    if faults:
        (where, cause), *others = faults
        if not found:
            raise EvidenceError(
                f"The JSON is cut off or malformed at {where} ({cause})",
                "Correct that place, or copy the file again once it is fully written",
            )
        warn(WORDS.first("json.malformed", where=where, more=len(others) or None))


def _not_as_written(cause: str) -> EvidenceError:
    return EvidenceError(cause, "Send the file as the tool wrote it")


def _skip_space(text: str, position: int) -> int:
    match = _BETWEEN_VALUES.match(text, position)
    return match.end() if match else position
