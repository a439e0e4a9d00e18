"""The measured pass: the sweep, then the search, repeats, the schema's cost and the spike."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from audit_lib.errors import AuditError
from audit_lib.evidence import load_run
from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.collect import collect
from audit_lib.evidence.load_run.record import summarise
from audit_lib.evidence.load_run.stored import StoredPoint
from audit_lib.files import write_whole
from audit_lib.live import judge, schedule
from audit_lib.live.point import POINT_SUFFIX, Bench
from audit_lib.live.schedule import Load
from audit_lib.live.store import Capture
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.points import operating_point
from audit_lib.params import Variant
from audit_lib.words import Words

WORDS = Words(__file__)


class _Overloaded(Exception):
    """The server is up, but gave way at this load. It gets no heavier one."""


def operating_load(variant: Variant, evidence: Evidence) -> Load | None:
    """The load that the audit is about, as the analysis will choose it."""
    point = operating_point(Measurements(variant, evidence).points, variant.targets)
    if point is None:
        return None
    if point.request_rate and not point.concurrency:
        return Load(request_rate=point.request_rate)
    return Load(concurrency=point.concurrency or max(1, round(point.achieved_concurrency or 1)))


def points_in(capture: Capture | None) -> Evidence:
    files = capture.files if capture else []
    return collect(path for path in files if path.name.endswith(POINT_SUFFIX))


class Sweep:
    """Points that `capture` already holds whole are not measured again."""

    def __init__(self, bench: Bench, variant: Variant, capture: Capture) -> None:
        self.bench, self.variant, self.capture = bench, variant, capture
        self.valid: dict[Load, bool] = {}
        """The loads that gave a valid point, and whether each met the latency targets."""
        self.rates: dict[float | None, Load] = {}
        self.overloads: list[Load] = []

    def run(self) -> None:
        workload, gpus = self.bench.workload, self.variant.hardware.count or self.bench.target.gpus
        loads = schedule.sweep(workload, self.bench.mix, self.variant.targets, gpus)
        if workload.search:
            self._search(loads)
        else:
            self._each(loads)
        self._each(schedule.repeated(list(self.valid), workload.repeats))
        chosen = self._operating_load() if self.valid else None
        if chosen:
            self._compare_schema(chosen)
        if chosen and workload.spike:
            target = self.variant.targets.concurrency
            self._spike(Load(concurrency=target) if target else chosen, workload.spike)

    def _spike(self, load: Load, factor: float) -> None:
        for limit in self.overloads:
            if limit.kind == load.kind and limit.level <= factor * load.level:
                caution = WORDS("sweep.no_spike", load=limit.name)
                self.capture.state.cautions.append(caution)
                return
        self._each([replace(load, spike=factor)])

    def _each(self, loads: list[Load]) -> None:
        for index, load in enumerate(loads):
            try:
                self._measure(load)
            except _Overloaded as error:
                left = ", ".join(load.name for load in loads[index + 1 :])
                self.capture.state.cautions += [
                    WORDS("sweep.not_tried", load=error, left=left)
                ] * bool(left)
                return

    def _search(self, loads: list[Load]) -> None:
        """The stated loads come first, up to the first that misses. It goes on from there."""
        tried: list[tuple[Load, bool]] = []
        ahead = list(loads)
        for _ in range(len(loads) + schedule.MOST_SEARCH_POINTS):
            if ahead and all(met for _, met in tried):
                load = ahead.pop(0)
            elif found := schedule.next_in_search(tried, self.bench.workload.max_in_flight):
                load = found
            else:
                break
            try:
                point = self._measure(load)
            except _Overloaded:
                tried.append((load, False))
                continue
            if point.invalid:
                break
            tried.append((load, self.valid[load]))
        if tried and not any(met for _, met in tried):
            self.capture.state.cautions += [WORDS("sweep.none_within")]
        elif tried and all(met for _, met in tried):
            caution = WORDS("sweep.all_within", load=tried[-1][0].name)
            self.capture.state.cautions.append(caution)

    def _compare_schema(self, load: Load) -> None:
        path = self._file(load)
        point = load_run.decode(path.read_bytes())
        if any(request.structured for request in point.requests):
            with suppress(_Overloaded):
                self._measure(replace(load, schema_pair="without"), like=point)
                point.schema_pair = "with"
                write_whole(path, msgspec.json.encode(point))

    def _operating_load(self) -> Load | None:
        chosen = operating_load(self.variant, points_in(self.capture))
        return chosen and (chosen if chosen in self.valid else self.rates.get(chosen.request_rate))

    def _file(self, load: Load) -> Path:
        return self.capture.folder / f"{load.name}{POINT_SUFFIX}"

    def _measure(self, load: Load, like: StoredPoint | None = None) -> StoredPoint:
        state, path = self.capture.state, self._file(load)
        if load.name in state.points and path.exists():
            point = load_run.decode(path.read_bytes())
        else:
            point = self.bench.measure(load, self.capture.folder / load.name, like)
        failed = any(request.status != "ok" for request in point.requests)
        control = self.bench.target.control
        if failed and not control.answers():
            raise AuditError(
                f"{control.server.url} stopped answering during {load.name}. What was measured is "
                f"kept in {self.capture.folder}, and the next run goes on from there."
            )
        if failed and point.invalid and not self.valid:
            key = "HTTP 401" in point.invalid or "HTTP 403" in point.invalid
            raise AuditError(
                f"{load.name}: {point.invalid}{f' {control.api_key_advice()}' * key} The requests "
                f"are kept in {path}."
            )
        state.points = [*dict.fromkeys([*state.points, load.name])]
        state.cautions += self.bench.cautions
        state.cautions += [WORDS("sweep.invalid", load=load.name, why=point.invalid)] * bool(
            point.invalid
        )
        self.capture.save()
        if point.invalid and (failed or point.invalid == judge.FELL_BEHIND):
            self.overloads.append(load)
            raise _Overloaded(load.name)
        if not point.invalid and not (load.repeat or load.spike or load.schema_pair):
            self.valid[load] = self._meets_latency(point)
            self.rates[point.request_rate] = load
        return point

    def _meets_latency(self, point: StoredPoint) -> bool:
        run, targets = summarise(point, "").run, self.variant.targets
        pairs = (run.ttft.p95, targets.p95_ttft_ms), (run.tpot.p95, targets.p95_tpot_ms)
        return all(p95 is None or limit is None or p95 <= limit for p95, limit in pairs)
