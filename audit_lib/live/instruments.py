"""The profiler and the expert recorder, each driven in a pass of its own under the same load.

`profile_by_stage` is never sent. Without `num_steps` it kills the server; with it, it stays armed
after /stop_profile, and starts a second profiler when a prefill arrives during its decode stage.
"""

import math
import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from audit_lib.errors import AuditError
from audit_lib.live.control import Control, Refused
from audit_lib.live.generator import Sending
from audit_lib.live.job import Conversation
from audit_lib.live.point import Bench
from audit_lib.live.schedule import Load, request_count
from audit_lib.live.store import Capture
from audit_lib.params.live import Server
from audit_lib.words import Words

WORDS = Words(__file__)

_TRACES = {"torch": "*.trace.json*", "nsys": "*.nsys-rep"}
_DUMPS = "expert_distribution_recorder_*.pt"
_RECORD_S = 60
_HOLD_S = 30
_FILE_WAIT_S = {"*.nsys-rep": 180}
_SHARED_DISK_WAIT_S = 5


def check_profiler(control: Control, info: Mapping[str, Any] | None) -> None:
    if control.server.profiler == "none":
        raise Refused("server.profiler is none.")
    control.check_admin_key(_own_settings(control, info))


def check_recorder(control: Control, info: Mapping[str, Any] | None) -> None:
    settings = _own_settings(control, info)
    if settings.get("expert_distribution_recorder_mode") in (None, False, "", "none", "null"):
        raise Refused(
            "The server was launched without the expert recorder, and calling it would crash the "
            "server. Launch it with --expert-distribution-recorder-mode stat."
        )
    if settings.get("enable_eplb") and not control.server.allow_disturbing_eplb:
        raise Refused(
            "EPLB is running and reads the same recorder, so a dump would take away what its next "
            "rebalance is planned on. Set server.allow_disturbing_eplb to accept that."
        )
    control.check_admin_key(settings)


def _own_settings(control: Control, info: Mapping[str, Any] | None) -> Mapping[str, Any]:
    reply = None if info else control.get("/get_server_info")
    if reply is not None and reply.status_code in (401, 403):
        raise Refused(f"Server info gave HTTP {reply.status_code}. {control.api_key_advice()}")
    if info is None or "tp_size" not in info:
        raise Refused(
            "The address gives no server info of one SGLang server, so no control call is known "
            "to be safe. Point server.url at a server itself, not at a router or gateway."
        )
    return info


def profile(bench: Bench, load: Load, capture: Capture) -> None:
    """One request is held back until the profiler runs, so that its window has a prefill."""
    control, server = bench.target.control, bench.target.control.server
    steps = server.profile_steps
    order = {
        "activities": ["CUDA_PROFILER"] if server.profiler == "nsys" else ["CPU", "GPU"],
        "num_steps": steps,
        "with_stack": server.profile_stacks,
        "record_shapes": False,
    } | ({"output_dir": server.output_dir} if server.output_dir else {})
    inbox = _Inbox(server, _TRACES[server.profiler])
    with _steady(bench, load, steps, capture) as sending:
        sending.order("hold")
        sending.wait(lambda: sending.held, _HOLD_S)
        bench.progress(WORDS("progress.profiling", steps=steps, load=load.name))
        with _started(control, "/start_profile", order, ["/stop_profile"], inbox, capture):
            sending.order("release")
            since_s = time.time() - sending.started_at
            sending.wait(lambda: _steps_since(sending, since_s, load) > steps or inbox.any())
    inbox.collect(capture, (server.profiler == "torch" and bench.target.gpus) or 1)


def record_experts(bench: Bench, load: Load, capture: Capture) -> None:
    """EPLB and balancedness reports keep the recorder running from launch. It is left so."""
    control, count = bench.target.control, request_count(load, bench.workload, bench.mix)
    inbox = _Inbox(control.server, _DUMPS)
    with _steady(bench, load, 0, capture) as sending:
        info = control.info()
        check_recorder(control, info)
        assert info
        stays_on = (
            info.get("enable_eplb")
            or info.get("enable_expert_distribution_metrics")
            or info.get("expert_balancedness_report_mode") not in (None, "off")
        )
        ends = [
            f"/{verb}_expert_distribution_record" for verb in ("stop", "dump")[bool(stays_on) :]
        ]
        bench.progress(WORDS("progress.recording", load=load.name))
        with _started(control, "/start_expert_distribution_record", None, ends, inbox, capture):
            enough = len(sending.requests) + count
            sending.wait(lambda: len(sending.requests) >= enough, _RECORD_S)
    inbox.collect(capture, 1)
    if bench.mix.shape.source != "prompts":
        capture.state.cautions.append(WORDS("capture.random_tokens"))


@contextmanager
def _steady(bench: Bench, load: Load, steps: int, capture: Capture) -> Iterator[Sending]:
    """The load, once every stream has finished a request. It ends with the block."""
    streams = load.concurrency or math.ceil(load.level)
    job, _ = bench.job(load, 3 * streams + request_count(load, bench.workload, bench.mix))
    outputs = [turn.output_tokens for one in job.conversations for turn in one.turns]
    needed = streams * (4 + math.ceil(2 * steps * len(outputs) / sum(outputs)))
    if needed > job.requests:
        job, _ = bench.job(load, needed)
    if load.concurrency:
        job = replace(job, conversations=_staggered(job.conversations, streams))
    bench.prime(job)
    bench.progress(WORDS("progress.loading", load=load.name))
    with bench.target.generator.sending(job, bench.processes_for(load)) as sending:
        sending.wait(lambda: len(sending.requests) >= streams)
        if sending.done:
            error = next((request.error for request in sending.requests if request.error), None)
            raise AuditError(f"The load ended before the capture began ({error or 'out of time'}).")
        yield sending
    if sending.stopped == "errors":
        capture.state.cautions.append(WORDS("capture.load_failed"))


def _staggered(conversations: list[Conversation], streams: int) -> list[Conversation]:
    """Equal requests that start together stay in lockstep, which no production batch does."""
    first_wave = []
    for index, one in enumerate(conversations[:streams], start=1):
        turn, *later = one.turns
        shorter = replace(turn, output_tokens=math.ceil(turn.output_tokens * index / streams))
        first_wave.append(replace(one, turns=(shorter, *later)))
    return first_wave + conversations[streams:]


def _steps_since(sending: Sending, since_s: float, load: Load) -> float:
    """At least this many batches have run, since each gives a request at most one chunk."""
    chunks = [request.chunks for request in sending.requests if request.sent_s >= since_s]
    return max([sum(chunks) / (load.concurrency or math.inf), *chunks])


@contextmanager
def _started(
    control: Control,
    start: str,
    order: Mapping[str, Any] | None,
    ends: Sequence[str],
    inbox: "_Inbox",
    capture: Capture,
) -> Iterator[None]:
    """Whatever may have started is ended. What was refused is someone else's, and is left alone."""
    try:
        control.command(start, order)
        yield
    except Refused:
        raise
    except BaseException:
        with suppress(AuditError, OSError):
            _end(control, ends)
            inbox.copy_to(capture.folder)
        raise
    _end(control, ends)


def _end(control: Control, paths: Sequence[str]) -> None:
    """/stop_profile returns once the traces are written, and fails if the steps already ran out."""
    for path in paths:
        with suppress(*[Refused] * (path == "/stop_profile")):
            control.command(path)


class _Inbox:
    """The files of one pattern that appear in the folder named in the params."""

    def __init__(self, server: Server, pattern: str) -> None:
        self._server, self._pattern = server, pattern
        named = server.collect_from or (server.output_dir and Path(server.output_dir))
        self._folder = named if named and named.parent.is_dir() else None
        self._began = datetime.now(UTC)
        self._before = self._listing()
        self._looked_at = 0.0

    def any(self) -> bool:
        if time.monotonic() < self._looked_at + 1:
            return False
        self._looked_at = time.monotonic()
        return bool(self._new())

    def collect(self, capture: Capture, expected: int) -> None:
        """Waits until the expected files are there and have stopped growing."""
        deadline = time.monotonic() + _FILE_WAIT_S.get(self._pattern, _SHARED_DISK_WAIT_S)
        seen = None
        while self._folder and seen != (new := self._new()):
            seen = new if len(new) >= expected or time.monotonic() > deadline else None
            time.sleep(0.2 if self._pattern not in _FILE_WAIT_S else 2)
        found = self.copy_to(capture.folder)
        if found < expected:
            capture.state.to_copy = expected
            capture.state.copy_advice = self._advice(capture.folder)

    def copy_to(self, folder: Path) -> int:
        new = self._new()
        for path in new:
            draft = shutil.copyfile(path, folder / f".{path.name}.tmp")
            draft.replace(folder / path.name)
        return len(new)

    def _advice(self, folder: Path) -> str:
        if self._pattern == _DUMPS:
            where = WORDS("copy.recorder_folder")
        elif self._server.profiler == "nsys":
            where = WORDS("copy.nsys_folder")
        else:
            where = self._server.output_dir or WORDS("copy.profiler_folder")
        return WORDS(
            "copy.advice", pattern=self._pattern, began=self._began, where=where, folder=folder
        )

    def _listing(self) -> dict[Path, tuple[int, int]]:
        listing = {}
        for path in self._folder.glob(self._pattern) if self._folder else ():
            with suppress(OSError):
                stat = path.stat()
                listing[path] = stat.st_size, stat.st_mtime_ns
        return listing

    def _new(self) -> dict[Path, tuple[int, int]]:
        return {path: now for path, now in self._listing().items() if self._before.get(path) != now}
