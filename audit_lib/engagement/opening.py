"""Opens an audit: finds its params, and joins or starts a run."""

import os
import re
from contextlib import suppress
from functools import partial
from pathlib import Path

from audit_lib.engagement import jupyter
from audit_lib.engagement.audit import Audit
from audit_lib.engagement.choice import Choice, params_files
from audit_lib.engagement.gather import fetch_histories
from audit_lib.engagement.inputs import Inputs
from audit_lib.errors import AuditError, ParamsError
from audit_lib.workspace import current_root

_OPENED_INTO = re.compile(r"^\s*(\w+) *=.*(?:\bopen_audit\(|\.audit\b)", re.MULTILINE)
_RUNS_NAMED = 3


def open_audit(
    params_file: str | os.PathLike[str] | None = None,
    *,
    out_dir: str | os.PathLike[str] | None = None,
    run_id: str | None = None,
    remeasure: bool = False,
) -> Audit:
    """Open the audit that a params file describes; without one, the workspace's chosen audit.

    Without `run_id` this joins the newest unfinished run with the same inputs, or starts one. The
    id of a finished run opens it as it was, read-only. `remeasure` captures from the live server
    again, even where a capture exists.
    """
    jupyter.register_magic()
    try:
        jupyter.refuse_stray_parameters()
        choice = _choice(params_file, out_dir, None if run_id in (None, "") else str(run_id))
        audit = _open(choice, _as_bool(remeasure))
    except BaseException:
        _close(*_replaced())
        raise
    # If the rest of the cell fails, `step` and `t` are still those of the audit from before.
    if replaced := _replaced():
        jupyter.if_cell_fails(partial(_close, *replaced, audit))
    # A file that is typed into one notebook's first cell is chosen for the others too.
    if params_file and params_file is jupyter.variable("params_file") and not jupyter.headless():
        with suppress(OSError):
            Choice(choice.params_file, choice.out_dir).save()
    return audit


def _choice(
    params_file: str | os.PathLike[str] | None,
    out_dir: str | os.PathLike[str] | None,
    run_id: str | None,
) -> Choice:
    root = current_root()
    chosen = Choice(Path(params_file), root / "reports") if params_file else Choice.current()
    path = chosen.params_file.expanduser()
    if not path.exists() and (root / path).exists():
        path = root / path
    if not path.exists():
        known = ", ".join(f"params/{file.name}" for file in params_files())
        raise ParamsError(
            f"{path}: No such file. Set params_file to {f'one of {known}' if known else 'one'}, "
            "or set it to None and choose with pick_audit()."
        )
    return Choice(path, Path(out_dir or chosen.out_dir).expanduser(), run_id or chosen.run_id)


def _as_bool(remeasure: object) -> bool:
    if isinstance(remeasure, int):
        return bool(remeasure)
    if str(remeasure).lower() not in ("true", "false"):
        raise ParamsError(f"remeasure: expected True or False (got {remeasure!r}).")
    return str(remeasure).lower() == "true"


def _open(choice: Choice, remeasure: bool) -> Audit:
    inputs, run_id = Inputs.load(choice.params_file, choice.out_dir), choice.run_id
    run = inputs.home.run(run_id) if run_id else inputs.home.unfinished(inputs.identity())
    if run and run.finished:
        return Audit(inputs.as_recorded(run), run)
    if run and run.record["inputs_digest"] != inputs.identity():
        raise AuditError(
            f"The params or evidence have changed since run {run.id} began. "
            "Leave run_id empty to start a new run."
        )
    # The notebooks of a headless run are given its id, and it has fetched for them.
    with jupyter.status_line() as progress:
        fetch_histories(inputs, remeasure and not (run and run_id), progress)
    if run_id and not run and jupyter.in_notebook():
        latest = ", ".join(one.id for one in inputs.home.runs()[-_RUNS_NAMED:])
        others = f" The latest runs are {latest}." if latest else ""
        print(f"No run has the id {run_id!r}, so this starts a new run.{others}")
    return Audit(inputs, run or inputs.home.start(inputs.record(), run_id), remeasure)


def _replaced() -> list[Audit]:
    """The cell's variable keeps the audit from before, which later cells would go on showing."""
    held = map(jupyter.variable, _OPENED_INTO.findall(jupyter.running_cell()))
    return [previous for previous in held if isinstance(previous, Audit)]


def _close(*audits: Audit) -> None:
    for audit in audits:
        audit._closed = True
