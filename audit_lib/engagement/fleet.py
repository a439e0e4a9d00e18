"""Many deployments at once. One that fails does not stop the rest."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from audit_lib.engagement import history, workers
from audit_lib.engagement.inputs import Inputs
from audit_lib.engagement.runner import Job, carry_out, plan, prepare, warm_kernels
from audit_lib.engagement.starter import notebooks_for
from audit_lib.errors import AuditError, ParamsError
from audit_lib.present.papers import write_papers
from audit_lib.private import redact
from audit_lib.workspace import Run

Progress = Callable[[str], None]


@dataclass(frozen=True)
class Outcome:
    """`reused` marks a finished run that already had these inputs."""

    params_file: Path
    run: Run | None = None
    error: AuditError | None = None
    reused: bool = False


@dataclass(frozen=True)
class Options:
    out_dir: Path
    steps: Sequence[str] = ()
    resume: bool = False
    remeasure: bool = False
    jobs: int | None = None
    scheduler: str | None = None


def run_fleet(params_files: Sequence[Path], options: Options, progress: Progress) -> list[Outcome]:
    with ExitStack() as running:
        cluster = None
        if options.scheduler is not None:
            cluster = running.enter_context(workers.cluster(options.scheduler))
        return _run_all(params_files, options, progress, cluster, running)


def _run_all(
    params_files: Sequence[Path],
    options: Options,
    progress: Progress,
    cluster: Executor | None,
    running: ExitStack,
) -> list[Outcome]:
    outcomes: dict[Path, Outcome] = {}
    jobs: dict[Path, Job] = {}
    owners: dict[str, Path] = {}
    paths = list(dict.fromkeys(path.absolute() for path in params_files))
    cores, warm = options.jobs or workers.cores(), []
    for path in paths:
        try:
            inputs = Inputs.load(path, options.out_dir)
            owner = owners.setdefault(inputs.params.name.lower(), path)
            if owner != path:
                raise ParamsError(f"{path}: name: {owner} has this name too. Each needs its own.")
            if len(paths) == 1 and not (cluster or options.resume or options.steps):
                # Finding and hashing the evidence takes about as long as a kernel's imports.
                ahead = warm_kernels(inputs, notebooks_for(path), max(1, cores - 1))
                warm = running.enter_context(ahead)
            jobs[path] = plan(inputs, options.steps, options.resume, options.remeasure)
        except Exception as error:
            outcomes[path] = Outcome(path, error=_explained(error))

    at_once = max(1, len(jobs) if cluster and not options.jobs else min(cores, len(jobs)))

    def attempt(path: Path) -> Outcome:
        job = jobs[path]
        if job.run.finished:
            return Outcome(path, job.run, reused=True)
        tell = partial(_tell, progress, job.inputs.params.name)
        try:
            tell("reading the evidence")
            if cluster:
                # The ranks go first, from here: a task that waited for others could starve them.
                prepare(job.inputs, cluster.map)
                tell("running on the cluster")
                cluster.submit(carry_out, job, 1, _quiet).result()
            elif at_once == 1:
                carry_out(job, cores, tell, workers.local_map if cores > 1 else map, warm)
            else:
                with workers.process_pool(1) as own_process:
                    own_process.submit(_alone, job, cores // at_once).result()
        except Exception as error:
            return Outcome(path, job.run, _explained(error))
        tell("done")
        return Outcome(path, job.run)

    if at_once == 1:
        outcomes |= {path: attempt(path) for path in jobs}
    else:
        pool = ThreadPoolExecutor(at_once)
        try:
            outcomes |= zip(jobs, pool.map(attempt, jobs), strict=True)
        finally:
            pool.shutdown(cancel_futures=True)
    # One params file that does not load leaves no trace: its error is on the terminal.
    if len(paths) > 1 or jobs:
        with suppress(OSError):
            _record(options.out_dir, outcomes.values())
    return [outcomes[path] for path in paths]


def _record(out_dir: Path, outcomes: Iterable[Outcome]) -> None:
    history.forget_removed(out_dir)
    for outcome in outcomes:
        path, run = outcome.params_file, outcome.run
        name = run.folder.parent.name if run else path.name
        history.record_attempt(out_dir, path, name, run, outcome.error)
        if run and outcome.error:
            write_papers(run.folder)


def _alone(job: Job, kernels: int) -> None:
    prepare(job.inputs, map)
    carry_out(job, kernels, _quiet)


def _tell(progress: Progress, name: str, message: str) -> None:
    progress(f"{name}: {message}")


def _quiet(message: str) -> None:
    """A worker has no terminal to report to."""


def _explained(error: Exception) -> AuditError:
    if isinstance(error, AuditError):
        return error
    if isinstance(error, OSError):
        return AuditError(f"{error}. Earlier runs are whole. Put that right, then use --resume.")
    return AuditError(redact(f"{type(error).__name__}: {error}"))
