"""What finished runs add up to: the fleet's index page, and the gate for a customer's CI."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from audit_lib.errors import AuditError, ParamsError
from audit_lib.files import digest, write_whole
from audit_lib.present.index import Failure, History, index_page
from audit_lib.present.papers import paper_of
from audit_lib.words import Words
from audit_lib.workspace import Deployment, Run, now, read_stored

WORDS = Words(__file__, "history.toml")

_FAILURES = ".failures"


def deployments_in(out_dir: Path) -> list[Deployment]:
    return [
        Deployment(path) for path in sorted({p.parents[1] for p in out_dir.glob("*/*/run.json")})
    ]


def record_attempt(
    out_dir: Path, params_file: Path, name: str, run: Run | None, error: AuditError | None
) -> None:
    """Keeps the cause of a failure for the index, until those params are audited again."""
    path = out_dir / _FAILURES / f"{digest(params_file)}.json"
    if error is None:
        path.unlink(missing_ok=True)
        return
    failure = {"params_file": str(params_file), "name": name, "cause": str(error)}
    write_whole(path, json.dumps(failure | {"run_id": run and run.id, "at": now()}))


def forget_removed(out_dir: Path) -> None:
    """A params file that is gone will never be audited again."""
    for path, failure in _failures(out_dir).items():
        if not Path(failure["params_file"]).exists():
            path.unlink(missing_ok=True)


def _failures(out_dir: Path) -> dict[Path, dict[str, Any]]:
    found = {}
    for path in sorted((out_dir / _FAILURES).glob("*.json")):
        with suppress(OSError, ValueError):
            found[path] = json.loads(path.read_bytes())
    return found


def write_index(out_dir: Path) -> Path:
    failures = list(_failures(out_dir).values())
    histories = []
    for home in deployments_in(out_dir):
        runs, results = home.runs(), dict[str, dict[str, Any]]()
        for run in runs:
            with suppress(AuditError):
                results |= {run.id: run.results} if run.finished else {}
        newest = runs[-1] if runs else None
        # Params that no longer load have no name, and are known by their file.
        files = {run.record.get("params_file") for run in runs}
        own = [one for one in failures if one["params_file"] in files]
        failures = [one for one in failures if one not in own]
        since = (newest.record["finished"] or newest.record["started"]) if newest else ""
        failure = next((_failure(out_dir, one) for one in own if one["at"] >= since), None)
        if newest and not newest.finished and not failure:
            cause = WORDS("index.unfinished", run=newest.id)
            failure = Failure(
                cause, quote(f"{home.folder.name}/{newest.id}/"), WORDS("index.open_folder")
            )
        papers = {run.id: _papers(out_dir, run.folder) for run in runs}
        histories.append(History(home.folder.name, failure, results, papers, home.cache))
    histories += [History(one["name"], _failure(out_dir, one)) for one in failures]
    write_whole(out_dir / "index.html", index_page(histories))
    return out_dir / "index.html"


def _papers(out_dir: Path, folder: Path) -> list[str]:
    pages = filter(Path.exists, map(paper_of, sorted(folder.glob("*.ipynb"))))
    return [page.relative_to(out_dir).as_posix() for page in pages]


def _failure(out_dir: Path, failure: dict[str, Any]) -> Failure:
    papers = failure["run_id"] and _papers(out_dir, out_dir / failure["name"] / failure["run_id"])
    failed = [paper for paper in papers or () if f"{Path(paper).stem}.ipynb" in failure["cause"]]
    if failed:
        return Failure(failure["cause"], quote(failed[0]), WORDS("index.open_notebook"))
    return Failure(
        failure["cause"], Path(failure["params_file"]).as_uri(), WORDS("index.open_params")
    )


def check(run: Run, against: Path | None, tell: Callable[[str], None]) -> list[str]:
    """Why the run fails the gate; empty if it passes."""
    from audit_lib.measure.compare import regressions

    results = run.results
    faults = []
    has_targets = bool(results["scope"]["criteria"])
    if results["scope"]["fits"] is False:
        faults.append(WORDS("gate.no_fit"))
    if results["scope"]["targets_met"] is False:
        faults.append(WORDS("gate.missed"))
    elif has_targets and results["scope"]["targets_met"] is None:
        faults.append(WORDS("gate.not_shown"))
    reason = None
    for reference in [reference_file(against)] if against else _accepted_before(run):
        try:
            faults += regressions(read_stored(reference)["points"], results["points"])
        except AuditError as error:
            reason = reason or WORDS("gate.not_comparable", reference=reference, error=error)
            continue
        tell(f"cost was compared with {reference}.")
        break
    else:
        if reason and (against or not has_targets):
            faults.append(reason)
        elif not has_targets and not results["points"]:
            faults.append(WORDS("gate.nothing"))
        else:
            tell("no accepted earlier run has these loads, so cost was not compared.")
    write_whole(_mark(run), "\n".join(faults))
    return faults


def reference_file(against: Path) -> Path:
    path = against / "audit.json" if against.is_dir() else against
    try:
        if "points" not in read_stored(path):
            raise AuditError(f"{path} is not an audit.json.")
    except AuditError as error:
        raise ParamsError(f"--against: {error}") from None
    return path


def _mark(run: Run) -> Path:
    """A checked run's faults: empty if it passed."""
    return run.folder.parent / ".checks" / run.id


def _accepted_before(run: Run) -> Iterator[Path]:
    """Newest first. Running a regression twice, checked or not, does not make it pass."""
    runs, record = Deployment(run.folder.parent).runs(), run.record
    for earlier in reversed(runs[: runs.index(run)]):
        mark = _mark(earlier)
        same = all(earlier.record[key] == record[key] for key in ("inputs_digest", "inputs"))
        if earlier.finished and (not mark.read_bytes() if mark.exists() else not same):
            yield earlier.folder / "audit.json"
