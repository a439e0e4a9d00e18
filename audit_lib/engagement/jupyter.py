"""What the library needs to know about the notebook that calls it."""

import ast
import gc
import json
import pickle
import re
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sized
from contextlib import contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import polars as pl

from audit_lib.errors import ParamsError
from audit_lib.machine import collect_garbage_seldom
from audit_lib.workspace import current_root

_PARAMETERS = {"params_file", "out_dir", "run_id", "remeasure"}
_INJECTED = "# Parameters\n"
_calls: Counter[tuple[int, str]] = Counter()


def _shell() -> Any:
    ipython = sys.modules.get("IPython")
    return ipython.get_ipython() if ipython else None


def headless() -> bool:
    """Whether nobody is watching: papermill and nbmake tell the kernel to ask for no input."""
    kernel = getattr(_shell(), "kernel", None)
    return kernel is None or not kernel.get_parent().get("content", {}).get("allow_stdin")


def in_notebook() -> bool:
    return _shell() is not None


def variable(name: str) -> Any:
    """The notebook's variable of that name, or None."""
    return _shell().user_ns.get(name) if in_notebook() else None


def running_cell() -> str:
    return str(_shell().history_manager.input_hist_raw[-1]) if in_notebook() else ""


def if_cell_fails(action: Callable[[], None]) -> None:
    """Call `action` at the end of the running cell, if that cell raises."""
    events = _shell().events

    def ended(result: Any) -> None:
        events.unregister("post_run_cell", ended)
        if result is not None and not result.success:
            action()

    events.register("post_run_cell", ended)


def first_in_cell(what: str) -> bool:
    """True once in each execution of a cell, and once in a script."""
    return _count(what) == 1


def call_in_cell(kind: str) -> str | None:
    """A name for this call that outlasts edits to its cell: the cell's id, and the call's turn."""
    cell = _cell_id()
    return f"{cell}:{kind}:{_count(kind)}" if cell else None


def _count(what: str) -> int:
    calls = _shell().user_ns.setdefault("_audit_calls", Counter()) if in_notebook() else _calls
    key = _shell().execution_count if in_notebook() else 0, what
    calls[key] += 1
    return int(calls[key])


def _cell_id() -> str | None:
    """JupyterLab sends it. Papermill does not, so then the cell is looked up by its text."""
    kernel = getattr(_shell(), "kernel", None)
    if kernel and (sent := kernel.get_parent().get("metadata", {}).get("cellId")):
        return str(sent)
    text = running_cell().strip()
    for path in sorted((current_root() / "notebooks").glob("*.ipynb")) if text else ():
        with suppress(OSError, ValueError, KeyError, TypeError):
            for cell in json.loads(path.read_bytes())["cells"]:
                if "".join(cell["source"]).strip() == text:
                    return str(cell["id"])
    return None


def warm_up() -> None:
    """Do ahead what a kernel's first notebook would wait for."""
    collect_garbage_seldom()
    import_module("audit_lib.engagement.opening")
    import_module("audit_lib.roadmap.diagnosis")
    import_module("audit_lib.present.svg").draw({"data": {"values": []}, "mark": "point"})
    gc.freeze()


def answer(file: str) -> None:
    """The kernel's side of `Kernel.call`: the work in that file is replaced with its result."""
    path = Path(file)
    path.write_bytes(pickle.dumps(pickle.loads(path.read_bytes())()))


def register_magic() -> None:
    if in_notebook():
        _shell().register_magic_function(needs, "cell")


def needs(line: str, cell: str) -> Any:
    """Run this cell only if each expression after `%%needs` has rows, or is true.

    The expressions are separated by commas, and tried from left to right.
    """
    shell = _shell()
    names = shell.user_ns
    if check := getattr(names.get("audit"), "_check_inputs", None):
        check()
    for wanted in ast.parse(f"[{line}\n]", mode="eval").body.elts:  # type: ignore[attr-defined]
        if not _holds(eval(ast.unparse(wanted), names)):
            return None
    cell = shell.transform_cell(cell)
    label = shell.compile.cache(cell, shell.execution_count)
    code = ast.parse(cell, label)
    last = code.body[-1] if code.body else None
    shows = isinstance(last, ast.Expr) and not cell.rstrip().endswith(";")
    exec(compile(ast.Module(code.body[: len(code.body) - shows], []), label, "exec"), names)
    if shows and isinstance(last, ast.Expr):
        return eval(compile(ast.Expression(last.value), label, "eval"), names)
    return None


def _holds(value: Any) -> bool:
    if isinstance(value, pl.LazyFrame):
        value = value.head(1).collect()
    return len(value) > 0 if isinstance(value, Sized) else bool(value)


def refuse_stray_parameters() -> None:
    """With `papermill -f` or a misspelt `-p`, the default params file would be audited instead."""
    shell = _shell()
    cells = shell.user_ns.get("_ih", []) if shell else []
    injected = [cell for cell in cells if cell.startswith(_INJECTED)]
    names = set(re.findall(r"^(\w+) = ", "\n".join(injected), re.MULTILINE))
    if "params_file" not in names and (stray := sorted(names - _PARAMETERS)):
        raise ParamsError(
            f"Papermill set {', '.join(stray)}, but not params_file. "
            "Pass the file by its path: `-p params_file FILE`, not `-f FILE`."
        )


@contextmanager
def status_line(lengthy: bool = False) -> Iterator[Callable[[str], None]]:
    """Progress on one line of a notebook, removed when the work ends.

    Where nobody watches a notebook, only `lengthy` work reports, on the process's standard error.
    """
    if headless():
        yield lambda message: print(message, file=sys.__stderr__, flush=True) if lengthy else None
        return
    ipython: Any = sys.modules["IPython.display"]
    line = ipython.display({"text/plain": ""}, raw=True, display_id=True)
    try:
        yield lambda message: line.update({"text/plain": f"{message} \u2026"}, raw=True)
    finally:
        line.update({"text/plain": ""}, raw=True)
