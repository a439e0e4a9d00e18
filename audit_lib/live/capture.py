"""Asks a live server for the evidence that a step lacks, and says which files are in force."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from audit_lib.errors import AuditError
from audit_lib.evidence.benchmark import Benchmark
from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.server_info import ServerInfo
from audit_lib.live import instruments, schedule
from audit_lib.live.control import Control, Progress, Refused
from audit_lib.live.drift import drift
from audit_lib.live.generator import Generator
from audit_lib.live.point import Bench
from audit_lib.live.probe import connect
from audit_lib.live.store import INFO_FILE, NEEDS, Capture, Store
from audit_lib.live.sweep import Sweep, operating_load, points_in
from audit_lib.live.workload import mix_of, with_preset
from audit_lib.params import BASELINE, Variant
from audit_lib.words import Words

WORDS = Words(__file__)

Need = Literal["load", "timeline", "experts"]

_KINDS = {"load": Benchmark.kind, "timeline": "timeline", "experts": "expert_counts"}
_GLANCE_S = 3


def captured(variant: Variant, folder: Path) -> list[Path]:
    """The files in force for this server and workload, and the trace that they reproduce."""
    if variant.server is None:
        return []
    store, workload = Store(variant, folder), with_preset(variant.workload)
    captures = [capture for need in NEEDS if (capture := store.in_force(need))]
    settings = [capture.folder / INFO_FILE for capture in captures]
    production = workload.prompts or workload.trace
    return [
        *[path for path in settings if path.exists()][:1],
        *(path for capture in captures for path in capture.files),
        *([production] if production and production.is_file() else []),
    ]


def gather(
    need: Need,
    variant: Variant,
    folder: Path,
    held: Evidence,
    *,
    remeasure: bool,
    progress: Progress,
    baseline: Evidence | None = None,
) -> list[str]:
    """Captures what is neither in `held` nor in `folder`, or with `remeasure`, captures anew.

    Returns cautions. After an error or an interrupt, `captured` still gives what was measured.
    `baseline` is what the params supply for the baseline: a change takes its shape from that too.
    """
    if variant.server is None:
        return []
    control, store = Control(variant.server), Store(variant, folder)
    if not remeasure and any(r.kind == _KINDS[need] for file in held.files for r in file.records):
        return _keep_settings(control, store, held) if need == "load" else []
    workload = with_preset(variant.workload)
    mix = mix_of(workload, Evidence(held.files + (baseline.files if baseline else ())))
    schedule.check(workload, mix, variant.targets)
    current = store.in_force(need)
    current = current if current and current.state.dataset == mix.shape.dataset else None
    if current and current.state.finished and not remeasure:
        later = store.captures(need)[-1]
        unused = WORDS("capture.unfinished", folder=later.folder)
        cautions = current.cautions + [unused] * bool(later != current and later.files)
        return cautions + _glance(control, current)
    control.wait_until(control.unhealthy, progress)
    info = control.info()
    try:
        if need != "load":
            check = instruments.check_profiler if need == "timeline" else instruments.check_recorder
            check(control, info)
        cautions = _allow_drift(need, store, current, info)
        with _ending_in_order(), Generator(control.api_key) as generator:
            target = connect(control, generator, info, workload.turns, progress)
            resumes = need == "load" and not remeasure and current and not drift(current.info, info)
            capture = current if current and resumes else store.begin(need, info, mix.shape.dataset)
            capture.state.cautions += cautions
            _capture(need, Bench(target, workload, mix, progress), store, held, capture)
    except Refused as error:
        return [
            WORDS(
                "capture.no_timeline" if need == "timeline" else "capture.no_experts", error=error
            )
        ]
    capture.state.finished = True
    capture.save()
    return capture.cautions


def _capture(need: Need, bench: Bench, store: Store, held: Evidence, capture: Capture) -> None:
    variant = store.variant
    if need == "load":
        Sweep(bench, variant, capture).run()
        return
    points, gpus = points_in(store.in_force("load")), variant.hardware.count or bench.target.gpus
    stated = schedule.sweep(bench.workload, bench.mix, variant.targets, gpus)
    # Where loads were tried and none was valid, only the lightest is safe.
    fallback = stated[0] if points.files else stated[-1]
    load = operating_load(variant, points) or operating_load(variant, held) or fallback
    instrument = instruments.profile if need == "timeline" else instruments.record_experts
    instrument(bench, load, capture)


def _allow_drift(
    need: Need, store: Store, current: Capture | None, info: dict[str, Any] | None
) -> list[str]:
    """A baseline is never replaced, nor completed, from a server that is set up differently."""
    loaded = store.in_force("load")
    earlier = loaded or current or store.latest_settings()
    if earlier and earlier.info and not info:
        return [WORDS("drift.no_info", folder=earlier.folder)]
    changed = earlier and drift(earlier.info, info)
    if not (earlier and changed):
        return []
    told = WORDS("drift.changed", folder=earlier.folder, changed=changed)
    advice = WORDS("drift.advice", folder=store.folder)
    if need == "timeline" and loaded:
        raise Refused(f"{told} {advice}")
    if need == "load" and loaded and loaded.state.points and store.variant.name == BASELINE:
        raise AuditError(f"{told} The baseline was kept, and nothing was measured. {advice}")
    return [WORDS("drift.new_settings", told=told)]


def _glance(control: Control, capture: Capture) -> list[str]:
    """Evidence that is already there needs neither the server nor its keys."""
    with suppress(AuditError):
        if capture.info and (changed := drift(capture.info, control.info(_GLANCE_S))):
            return [WORDS("drift.earlier_settings", changed=changed)]
    return []


def _keep_settings(control: Control, store: Store, held: Evidence) -> list[str]:
    """A customer's benchmark often comes without the server's settings, which cost no load."""
    runs = (run for benchmark in held.of(Benchmark) for run in benchmark.runs)
    if held.of(ServerInfo) or any(run.server for run in runs) or store.in_force("info"):
        return []
    if not (info := control.info(_GLANCE_S)):
        return [WORDS("capture.no_settings", url=control.server.url)]
    capture = store.begin("info", info, None)
    capture.state.finished = True
    capture.save()
    return []


@contextmanager
def _ending_in_order() -> Iterator[None]:
    """SIGTERM unwinds as Ctrl-C does, so that a profiler or recorder is stopped."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before or signal.SIG_DFL)
