"""Sentences from data files, filled in with figures.

A placeholder is `{name}` for a word, `{name:%}` for a share, `{name:n}` for a number, `{name:0}`
for a whole number, `{name:ns}` for a time in nanoseconds, `{name:list}` for several words and
`{name:request}` for a count of that noun.
`{name:if}` prints nothing and needs the figure to be true; `{name:unless}` needs it false.
A sentence is left out if one of its figures is None or is not given.
"""

import tomllib
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from string import Formatter
from typing import Any

from audit_lib.units import count, duration, number, percent


class Words:
    """The sentences and labels of a TOML file beside a module: `Words(__file__)`.

    `words["causes.idle"]` gives an entry as it is stored. `words("idle.title", share=0.05)` fills
    in a sentence, or a list of sentences, which it joins. The file is read when it is first used,
    and once for all the modules that share it.
    """

    def __init__(self, beside: str, name: str = "words.toml") -> None:
        self.file = Path(beside).with_name(name)

    @property
    def tables(self) -> dict[str, Any]:
        return _read(self.file)

    def __getitem__(self, key: str) -> Any:
        found: Any = self.tables
        for part in key.split("."):
            found = found[part]
        return found

    def __call__(self, key: str, /, **figures: object) -> str:
        return say_all(self[key], figures)

    def first(self, key: str, /, **figures: object) -> str:
        """Of a list of sentences, the first whose figures are known."""
        return say_first(self[key], figures)


@cache
def _read(file: Path) -> dict[str, Any]:
    return tomllib.loads(file.read_text(encoding="utf-8"))


def say(sentences: str | Sequence[str], figures: Mapping[str, Any]) -> list[str]:
    """Each sentence whose figures are known."""
    each = [sentences] if isinstance(sentences, str) else sentences
    return [text for sentence in each if (text := _filled(sentence, figures))]


def say_all(sentences: str | Sequence[str], figures: Mapping[str, Any]) -> str:
    return " ".join(say(sentences, figures))


def say_first(sentences: str | Sequence[str], figures: Mapping[str, Any]) -> str:
    return next(iter(say(sentences, figures)), "")


def listed(names: Iterable[str], last: str = "and") -> str:
    """['a', 'b', 'c'] -> 'a, b and c'."""
    each = list(names)
    return f" {last} ".join(filter(None, [", ".join(each[:-1]), *each[-1:]]))


def _filled(sentence: str, figures: Mapping[str, Any]) -> str:
    parts = []
    for text, name, form, _ in Formatter().parse(" ".join(sentence.split())):
        shown = "" if name is None else _shown(figures.get(name), form or "")
        if shown is None:
            return ""
        parts += [text, shown]
    return "".join(parts)


def _shown(value: Any, form: str) -> str | None:
    if form in ("if", "unless"):
        return "" if bool(value) == (form == "if") else None
    if value is None:
        return None
    match form:
        case "":
            return str(value)
        case "%":
            return percent(value)
        case "n":
            return number(value)
        case "0":
            return f"{round(value):,}"
        case "ns":
            return duration(value)
        case "list":
            return listed(value) or None
        case noun if noun[0].isalpha():
            return count(round(value), noun)
        case _:
            return format(value, form)
