"""One deployment from params to report: choose the run, execute its notebooks, publish."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from audit_lib.engagement.gather import fetch_histories
from audit_lib.engagement.inputs import Inputs
from audit_lib.engagement.starter import code_of, notebooks_for, shipped_notebooks
from audit_lib.engagement.workers import local_map
from audit_lib.errors import AuditError, ParamsError
from audit_lib.evidence.collect import Mapper
from audit_lib.files import digest
from audit_lib.present.papers import body_of
from audit_lib.present.steps import STEPS
from audit_lib.roadmap.study import Study
from audit_lib.workspace import Run, code_fingerprint

if TYPE_CHECKING:
    from audit_lib.engagement.execute import Kernel


@dataclass(frozen=True)
class Job:
    """Everything that a worker, here or on a cluster, needs to carry out a run."""

    inputs: Inputs
    run: Run
    notebooks: Sequence[Path]
    remeasure: bool


def plan(inputs: Inputs, steps: Sequence[str], resume: bool, remeasure: bool) -> Job:
    """With `resume`, the job may be for a run that is partly or wholly done."""
    notebooks = _chosen(notebooks_for(inputs.params_file), steps)
    inputs.notes()  # a fault in them should stop the run before it starts
    fetch_histories(inputs, remeasure, lambda _: None)
    record = inputs.record()
    run = None
    if resume:
        run = inputs.home.unfinished(record["inputs_digest"])
        newest = next((run for run in reversed(inputs.home.runs()) if run.finished), None)
        if newest and not remeasure and inputs.reported_in(newest) and not _left(newest, notebooks):
            run = newest
    return Job(inputs, run or inputs.home.start(record), notebooks, remeasure)


def prepare(inputs: Inputs, mapper: Mapper, idle: Sequence["Kernel"] = ()) -> Study:
    """Parse and analyse once, rank by rank in parallel, so that the notebooks find it cached.

    Each `idle` kernel analyses a change meanwhile. A fault is left for the notebook that meets it
    again, which shows it in context.
    """
    study = inputs.study(mapper)
    baseline, *changes = study.variants
    with suppress(Exception):
        for name in study.variants:
            study.measured(name)
    with ThreadPoolExecutor() as asking:
        for kernel, name in zip(idle, changes, strict=False):
            asking.submit(kernel.call, _analyse_anew, inputs.params_file, inputs.out_dir, name)
        _analyse(study, baseline)
    for name in changes:
        _analyse(study, name)
    return study


def _analyse(study: Study, name: str) -> None:
    with suppress(Exception):
        measured = study.measured(name)
        _ = measured.kernels, measured.experts, measured.traffic, study.today(name)


def _analyse_anew(params_file: str, out_dir: str, name: str) -> None:
    _analyse(Inputs.load(Path(params_file), Path(out_dir)).study(local_map), name)


@contextmanager
def warm_kernels(inputs: Inputs, notebooks: Sequence[Path], most: int) -> Iterator[list["Kernel"]]:
    """Kernels that do their imports ahead, if these notebooks can share them."""
    from audit_lib.engagement.execute import Kernel

    sharing = notebooks[:most] if _as_shipped(notebooks) and not inputs.live else ()
    with ExitStack() as running:
        yield [running.enter_context(Kernel(one.parent, warm=True)) for one in sharing]


def carry_out(
    job: Job,
    kernels: int,
    progress: Callable[[str], None],
    mapper: Mapper = map,
    warm: Sequence["Kernel"] = (),
) -> None:
    """Safe to call again after a kill: it goes on from the notebooks that are not yet done."""
    from audit_lib.engagement.execute import Kernel, side_by_side
    from audit_lib.engagement.publish import draft, publish

    inputs, run = job.inputs, job.run
    parameters = {
        "params_file": str(inputs.params_file),
        "out_dir": str(inputs.out_dir),
        "run_id": run.id,
        "remeasure": job.remeasure,
    }
    recording = threading.Lock()

    def run_in(kernel: Kernel, notebook: Path) -> None:
        progress(notebook.stem)
        kernel.execute(notebook, run.folder / notebook.name, parameters)
        with recording:
            run.update(notebooks=run.record["notebooks"] | {notebook.name: _version(notebook)})

    with run.claimed(patience_s=10) as free, ExitStack() as running:
        if not free:
            raise AuditError(f"Another process is working on {run.folder}.")
        if run.finished:
            return
        left = _left(run, job.notebooks)
        independent = _as_shipped(left) and not inputs.live
        shared = warm or running.enter_context(warm_kernels(inputs, left, kernels))
        study = prepare(inputs, mapper, shared[1:])
        ahead = None
        if independent:
            with side_by_side(shared, left, run_in) as executed:
                with suppress(Exception):  # a notebook or the report meets the fault again
                    ahead = draft(inputs, run, study)
                for notebook in executed:
                    body_of((run.folder / notebook.name).read_bytes())
            running.close()
        else:
            for notebook in left:
                with Kernel(notebook.parent) as kernel:
                    run_in(kernel, notebook)
        progress("report")
        publish(inputs, run, study if independent else inputs.study(), ahead)


def _chosen(notebooks: list[Path], steps: Sequence[str]) -> list[Path]:
    chosen = set()
    for step in steps:
        number = STEPS[step].notebook[:2] if step in STEPS else step.zfill(2)
        matching = {path for path in notebooks if number in (path.stem, path.stem[:2])}
        if not matching:
            known = ", ".join(path.stem for path in notebooks)
            raise ParamsError(f"--steps: there is no step {step!r}. The notebooks are {known}.")
        chosen |= matching
    return sorted(chosen) if steps else notebooks


def _version(notebook: Path) -> str:
    return digest(code_of(notebook), code_fingerprint())


def _left(run: Run, notebooks: Sequence[Path]) -> list[Path]:
    done = run.record["notebooks"]
    return [
        path
        for path in notebooks
        if done.get(path.name) != _version(path) or not (run.folder / path.name).exists()
    ]


def _as_shipped(notebooks: Sequence[Path]) -> bool:
    """The shipped notebooks hand nothing on offline, and leave a kernel as they found it."""
    shipped = [code_of(path) for path in shipped_notebooks()]
    return all(code_of(path) in shipped for path in notebooks)
