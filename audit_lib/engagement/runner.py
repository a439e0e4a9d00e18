"""One deployment from params to report: choose the run, execute its notebooks, publish."""

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from audit_lib.engagement.audit import study_for
from audit_lib.engagement.gather import fetch_histories
from audit_lib.engagement.inputs import Inputs
from audit_lib.engagement.publish import Draft, draft, publish
from audit_lib.engagement.starter import code_of, notebooks_for, shipped_notebooks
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
            asking.submit(kernel.call, partial(_analyse_in_kernel, inputs, name))
        _analyse(study, baseline)
    for name in changes:
        _analyse(study, name)
    return study


def _analyse(study: Study, name: str) -> None:
    with suppress(Exception):
        measured = study.measured(name)
        _ = measured.kernels, measured.experts, measured.traffic, study.today(name)


def _analyse_in_kernel(inputs: Inputs, name: str) -> None:
    _analyse(study_for(inputs), name)


def _draft_in_kernel(inputs: Inputs, run: Run) -> Draft:
    return draft(inputs, run, study_for(inputs), inputs.notes())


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
    from audit_lib.engagement.execute import Kernel

    inputs, run = job.inputs, job.run
    parameters = {
        "params_file": str(inputs.params_file),
        "out_dir": str(inputs.out_dir),
        "run_id": run.id,
        "remeasure": job.remeasure,
    }
    recording = threading.Lock()

    def run_in(notebook: Path, kernel: Kernel) -> Path:
        progress(notebook.stem)
        kernel.execute(notebook, run.folder / notebook.name, parameters)
        with recording:
            run.update(notebooks=run.record["notebooks"] | {notebook.name: _version(notebook)})
        return run.folder / notebook.name

    with run.claimed(patience_s=10) as free, ExitStack() as running:
        if not free:
            raise AuditError(f"Another process is working on {run.folder}.")
        if run.finished:
            return
        left = _left(run, job.notebooks)
        independent = _as_shipped(left) and not inputs.live
        more = warm_kernels(inputs, left[len(warm) :], kernels - len(warm))
        shared = [*warm, *running.enter_context(more)]
        study, ahead = prepare(inputs, mapper, shared[: kernels - 1]), None
        if independent:
            ahead = _together(job, shared, left, run_in)
            running.close()
        else:
            for notebook in left:
                with Kernel(notebook.parent) as kernel:
                    run_in(notebook, kernel)
        progress("report")
        publish(inputs, run, study if independent else inputs.study(), ahead)


def _together(
    job: Job,
    kernels: Sequence["Kernel"],
    notebooks: Sequence[Path],
    run_in: Callable[[Path, "Kernel"], Path],
) -> Draft | None:
    """The kernels run the notebooks and draft the report, and this process makes the papers.

    The first kernel takes what searches with the model, so that it searches only once.
    """
    from audit_lib.engagement.execute import side_by_side

    searching = [STEPS[step].notebook[:2] for step in ("scope", "cost", "roadmap")]
    tasks: list[Callable[[Kernel], Path | Draft | None]] = [
        *(partial(run_in, path) for path in notebooks if path.name[:2] in searching),
        lambda kernel: kernel.call(partial(_draft_in_kernel, job.inputs, job.run)),
        *(partial(run_in, path) for path in notebooks[::-1] if path.name[:2] not in searching),
    ]
    ahead = None
    with side_by_side(kernels, tasks) as results:
        for result in results:
            if isinstance(result, Path):
                body_of(result.read_bytes())
            else:
                ahead = result
    return ahead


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
