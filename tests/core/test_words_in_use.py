"""A wrong key fails, and a figure that is not passed silences its sentence, only on the path that
uses it. Many of those paths are rare, so the calls are checked in the source."""

import ast
from collections.abc import Iterator, Mapping
from importlib import import_module
from pathlib import Path
from string import Formatter

import pytest

import audit_lib
from audit_lib.words import Words

PACKAGE = Path(audit_lib.__file__).parent


def named(node: ast.expr, names: Mapping[str, object]) -> object:
    if isinstance(node, ast.Attribute):
        return getattr(named(node.value, names), node.attr, None)
    return names.get(node.id) if isinstance(node, ast.Name) else None


def literal_keys(node: ast.expr) -> list[str]:
    if isinstance(node, ast.IfExp):
        return literal_keys(node.body) + literal_keys(node.orelse)
    return [node.value] if isinstance(node, ast.Constant) else []


def uses(
    source: str, names: Mapping[str, object]
) -> Iterator[tuple[int, Words, str, set[str | None] | None]]:
    """Line, words, key and the figures passed: None for a look-up, and None among them for `**`."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Subscript):
            words, key, passed = named(node.value, names), node.slice, None
        elif isinstance(node, ast.Call) and node.args:
            called = node.func.value if getattr(node.func, "attr", "") == "first" else node.func
            words, key, passed = named(called, names), node.args[0], {k.arg for k in node.keywords}
        else:
            continue
        if isinstance(words, Words):
            yield from ((node.lineno, words, one, passed) for one in literal_keys(key))


def faults(source: str, names: Mapping[str, object]) -> Iterator[str]:
    for line, words, key, passed in uses(source, names):
        try:
            entry = words[key]
        except (KeyError, TypeError):
            yield f"{line}: there is no {key}"
            continue
        if passed is None or None in passed:
            continue
        if isinstance(entry, dict):
            yield f"{line}: {key} is a table"
            continue
        text = entry if isinstance(entry, str) else " ".join(entry)
        wanted = {name for _, name, _, _ in Formatter().parse(text) if name is not None}
        yield from (f"{line}: {key} needs {name}" for name in sorted(wanted - passed))


def test_every_key_exists_and_is_given_its_figures():
    found, checked = [], 0
    for path in sorted(PACKAGE.rglob("[!_]*.py")) + sorted(PACKAGE.rglob("__init__.py")):
        parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
        names = vars(import_module(".".join(parts).removesuffix(".__init__")))
        source = path.read_text(encoding="utf-8")
        checked += len(list(uses(source, names)))
        found += [f"{'/'.join(parts)}.py:{fault}" for fault in faults(source, names)]
    assert not found, "\n".join(found)
    assert checked > 500


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('say("idle.title", share=1, cause=2)', []),
        ('say("idle.title", **figures)', []),
        ('say.first("idle.title", shares=1, cause=2)', ["1: idle.title needs share"]),
        ('say("idle.title" if one else "idle.name", **figures)', ["1: there is no idle.name"]),
        ('say["busy"]', ["1: there is no busy"]),
        ('say("idle")', ["1: idle is a table"]),
    ],
)
def test_the_check_finds_a_wrong_key_and_a_missing_figure(tmp_path, source, expected):
    (tmp_path / "words.toml").write_text('[idle]\ntitle = ["Idle {share:%}.", "Why: {cause}."]\n')
    assert list(faults(source, {"say": Words(str(tmp_path / "module.py"))})) == expected
