"""Measures one point: warm up, send the load while sampling, judge it, and write its files."""

import math
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from audit_lib.errors import ParamsError
from audit_lib.evidence.load_run.stored import StoredPoint
from audit_lib.files import write_whole
from audit_lib.live import judge, sampling
from audit_lib.live.control import Progress, Refused
from audit_lib.live.generator import Sending
from audit_lib.live.job import Conversation, Job, Turn
from audit_lib.live.probe import Target
from audit_lib.live.schedule import Load, request_count, scheduled
from audit_lib.live.workload import Mix, requests_of, schema_of
from audit_lib.machine import cores
from audit_lib.params.live import Workload
from audit_lib.words import Words

WORDS = Words(__file__)

POINT_SUFFIX = ".load.json"
_STREAMS_PER_PROCESS = 512
_OPEN_LOOP_WARMUP = 8
_WARMUP_OUTPUT_TOKENS = 16
_WARMUP_IDS = -(2**50)
_PROGRESS_S = 5


@dataclass
class Bench:
    """One workload on one server. `processes` only grows: a sweep's loads only rise."""

    target: Target
    workload: Workload
    mix: Mix
    progress: Progress
    processes: int = 1
    cautions: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        context = self.target.context
        if context and self.mix.least_context > context:
            raise ParamsError(
                f"workload: a request needs {self.mix.least_context:,} tokens, and this server "
                f"takes {context:,}. Lower the lengths, the shared prefix or the turns."
            )

    def job(self, load: Load, count: int) -> tuple[Job, list[str]]:
        w, context = self.workload, self.target.context
        in_order = w.replay or load.replay_speed is not None
        conversations, shortened = requests_of(self.mix, w, count, in_order, context)
        job = Job(
            dialect=self.target.dialect,
            conversations=scheduled(conversations, load, w, self.mix),
            salt=secrets.token_hex(4),
            seed=w.seed,
            schema=schema_of(w),
            temperature=w.temperature,
            think_time_s=w.think_time_s,
            max_seconds=w.max_seconds,
            timeout_s=self.target.control.server.request_timeout_s,
            max_error_share=w.max_error_share,
        )
        cut = WORDS("workload.cut", shortened=shortened, context=context or 0)
        return job, [*self.mix.warnings, *[cut] * bool(shortened)]

    def processes_for(self, load: Load) -> int:
        needed = math.ceil((load.concurrency or 1) * (load.spike or 1) / _STREAMS_PER_PROCESS)
        return self.workload.processes or min(cores(), max(self.processes, needed))

    def measure(self, load: Load, stem: Path, like: StoredPoint | None = None) -> StoredPoint:
        """With `like`, its requests are sent again, without schemas and at its output lengths."""
        while True:
            job, warnings = self.job(load, request_count(load, self.workload, self.mix))
            job = _without_schemas(job, like) if like else job
            if self.target.control.server.allow_flush and self._flushed(warnings):
                job = replace(job, salt="")
            self.progress(WORDS("progress.warming", load=load.name))
            self.prime(job)
            self._warm_up(job, load)
            point = self._send(job, load, stem, warnings)
            used = point.client.processes
            failed = any(request.status != "ok" for request in point.requests)
            spare = min(cores(), load.concurrency or cores()) > used >= self.processes
            if not point.client.limited or failed or not spare or self.workload.processes:
                return point
            self.processes = min(cores(), 2 * used)
            self.progress(WORDS("progress.again", processes=self.processes))

    def prime(self, job: Job) -> None:
        """Each DP rank has a cache of its own, and SGLang deals requests to them in turn."""
        settings = self.target.settings
        ranks = settings.attn_dp * settings.replicas if settings else 1
        used = {conversation.turns[0].segments[0][0] for conversation in job.conversations}
        turns = [
            Turn((prefix, (_WARMUP_IDS + rank, 1)), 1)
            for prefix in self.mix.primed
            for rank in range(ranks)
            if prefix[0] in used
        ]
        if turns:
            priming = [Conversation(session=0, turns=(turn,), limit=ranks) for turn in turns]
            self.target.generator.send(replace(job, conversations=priming))

    def _flushed(self, warnings: list[str]) -> bool:
        try:
            self.target.control.command("/flush_cache", timeout_s=60)
        except Refused as error:
            warnings.append(WORDS("warnings.not_flushed", error=error))
            return False
        return True

    def _warm_up(self, job: Job, load: Load) -> None:
        """The point's first prompts, under other names, at no more than its concurrency."""
        streams = load.concurrency or min(_OPEN_LOOP_WARMUP, math.ceil(load.level))
        count = self.workload.warmup_requests
        count = min(streams, len(job.conversations)) if count is None else count
        primed, conversations = dict(self.mix.primed), []
        for index in range(count):
            turn = job.conversations[index % len(job.conversations)].turns[0]
            own = 2 * _WARMUP_IDS + index
            segments = tuple((n if n in primed else own, size) for n, size in turn.segments)
            output_tokens = min(turn.output_tokens, _WARMUP_OUTPUT_TOKENS)
            turns = (replace(turn, segments=segments, output_tokens=output_tokens),)
            lap = -1 - index if turn.prompt else 0
            conversations.append(Conversation(session=0, turns=turns, limit=streams, lap=lap))
        if conversations:
            warm_up = replace(job, conversations=conversations)
            self.target.generator.send(warm_up, self.processes_for(load))

    def _send(self, job: Job, load: Load, stem: Path, warnings: list[str]) -> StoredPoint:
        """The files are written however the load ends."""
        control = self.target.control
        gpus = sampling.Gpus(control.server.url, self.target.settings)
        before = sampling.scrape(control) or ""
        scrapes = sampling.Sampler(lambda: sampling.brief_scrape(control) if before else None, 1)
        readings = sampling.Sampler(gpus.sample, 0.5)
        sending = None
        try:
            with (
                scrapes,
                readings,
                self.target.generator.sending(job, self.processes_for(load)) as sending,
            ):
                while not sending.done:
                    self.progress(f"{load.name}: {len(sending.requests):,} of {job.requests:,}")
                    sending.wait(seconds=_PROGRESS_S)
        finally:
            if sending and sending.requests:
                after = (before and not sending.cut_short and sampling.scrape(control)) or ""
                others = judge.others_share(sending.requests, before, after)
                point = self._point(job, load, sending, warnings, others)
                files = {
                    POINT_SUFFIX: msgspec.json.encode(point),
                    ".metrics.txt": "".join([before, *scrapes.samples, after]),
                    ".gpus.csv": gpus.as_csv(readings.samples),
                }
                _write(stem, files)
        if gpus.absent:
            self.cautions.append(WORDS("sampling.no_gpus", why=gpus.absent))
        if not before:
            self.cautions.append(WORDS("sampling.no_metrics"))
        return point

    def _point(
        self, job: Job, load: Load, sending: Sending, warnings: list[str], others: float
    ) -> StoredPoint:
        requests, info = sending.requests, self.target.info
        # OpenAI replies leave out a cached count of zero.
        if (info or {}).get("enable_cache_report") or any(r.cached_tokens for r in requests):
            for request in requests:
                request.cached_tokens = request.cached_tokens or 0
        span_s = job.conversations[-1].due_s
        replayed = float(f"{(job.requests - 1) / span_s:.4g}") if span_s else None
        point = StoredPoint(
            started_at=sending.started_at,
            api=job.dialect.api,
            model=job.dialect.model,
            shape=self.mix.shape,
            concurrency=load.concurrency,
            request_rate=load.request_rate or replayed,
            replay_speed=load.replay_speed,
            spike=load.spike,
            schema_pair=load.schema_pair,
            repeat=load.repeat,
            warmed_up=self.workload.warmup_requests != 0,
            steady_window=self.workload.steady_window,
            client=judge.client_of(sending),
            itl_ms=sending.itl_ms,
            server_info=(info and not sending.cut_short and self.target.control.info(5)) or info,
            requests=requests,
        )
        judge.mark_ideal(point, self.mix.primed, job.dialect.template_cached_tokens)
        point.invalid = judge.invalid_because(point, job, sending, others)
        point.warnings = [*warnings, *judge.warnings_of(point, job, sending, others)]
        return point


def _without_schemas(job: Job, like: StoredPoint) -> Job:
    sent = sorted((r for r in like.requests if r.status == "ok"), key=lambda r: r.due_s)
    lengths: dict[tuple[int, int], list[int]] = {}
    for request in reversed(sent):
        lengths.setdefault((request.session, request.turn), []).append(request.output_tokens or 1)

    def plain(session: int, index: int, turn: Turn) -> Turn:
        output_tokens = (lengths.get((session, index)) or [turn.output_tokens]).pop()
        return replace(turn, structured=False, ignore_eos=True, output_tokens=output_tokens)

    conversations = [
        replace(one, turns=tuple(plain(one.session, *pair) for pair in enumerate(one.turns)))
        for one in job.conversations
    ]
    return replace(job, conversations=conversations)


def _write(stem: Path, files: Mapping[str, str | bytes | None]) -> None:
    for suffix, content in files.items():
        path = stem.with_name(stem.name + suffix)
        if content:
            write_whole(path, content)
        else:
            path.unlink(missing_ok=True)
