"""Targets as acceptance criteria, each against what was measured and what the hardware allows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from audit_lib.measure.measurements import Measurements
from audit_lib.measure.points import Point, check_targets, operating_point
from audit_lib.measure.scope.limits import floor_ratio
from audit_lib.params.scope import Targets
from audit_lib.words import Words, listed

WORDS = Words(__file__)

Status = Literal["passed", "failed", "not yet measured"]

_UNITS = {
    "output_tokens_per_s": "tokens/s",
    "input_tokens_per_s": "tokens/s",
    "p95_ttft_ms": "ms",
    "p95_tpot_ms": "ms",
}


@dataclass(frozen=True)
class Criterion:
    """`key` is the key under `targets`. Headroom is in percent, and has no status without a target.

    `floor` is the best that the hardware allows.
    """

    key: str
    name: str
    unit: str
    target: float | None
    measured: float | None
    status: Status | None
    floor: float | None = None
    beyond_floor: bool | None = None
    note: str | None = None
    statistic: str | None = None

    @property
    def in_a_sentence(self) -> str:
        return self.name.lower() if self.unit == "tokens/s" else self.name


def status_of(met: bool | None) -> Status:
    return "not yet measured" if met is None else "passed" if met else "failed"


def acceptance(targets: Targets, hardware: str | None) -> str | None:
    """'1,200 output tokens/s at 32 concurrent requests with p95 TTFT under 800 ms on 4 H100'."""
    rates = [
        WORDS("acceptance.rate", rate=rate, kind=kind)
        for kind in ("output", "input")
        if (rate := getattr(targets, f"{kind}_tokens_per_s"))
    ]
    limits = [
        WORDS("acceptance.latency", kind=kind.upper(), limit=limit)
        for kind in ("ttft", "tpot")
        if (limit := getattr(targets, f"p95_{kind}_ms"))
    ]
    free = [
        WORDS("acceptance.kv_free", share=targets.kv_headroom),
        WORDS("acceptance.memory_free", share=targets.memory_headroom),
    ]
    load = WORDS("acceptance.load", concurrency=targets.concurrency or None)
    work = " at ".join(filter(None, [" and ".join(rates), load]))
    conditions = listed(filter(None, limits + free))
    text = " with ".join(filter(None, [work, conditions]))
    return f"{text} on {hardware}" if text and hardware else text or None


def target_point(points: Sequence[Point], targets: Targets) -> Point | None:
    """The operating point, unless the targets name a concurrency that it was not measured at."""
    point = operating_point(points, targets)
    if point is None or not targets.concurrency or point.concurrency == targets.concurrency:
        return point
    achieved = point.achieved_concurrency if point.concurrency is None else None
    return point if achieved and abs(achieved / targets.concurrency - 1) <= 0.1 else None


def check_criteria(measured: Measurements, best: Mapping[str, float]) -> list[Criterion]:
    targets = measured.variant.targets
    point = target_point(measured.points, targets)
    checks = {check.key: check for check in check_targets(point, targets)} if point else {}
    found = []
    for key, unit in _UNITS.items():
        if not (target := getattr(targets, key)):
            continue
        check, least = checks.get(key), best.get(key)
        met = check.met if check else None
        beyond = None if least is None else floor_ratio(key, target, least) < 1 and not met
        note = WORDS("notes.beyond_floor") if beyond else None
        if check and check.statistic not in (None, "p95"):
            note = WORDS("notes.other_statistic", statistic=check.statistic)
        value, statistic = (check.measured, check.statistic) if check else (None, None)
        name, status = WORDS(f"criteria.{key}"), status_of(met)
        found.append(
            Criterion(key, name, unit, target, value, status, least, beyond, note, statistic)
        )
    return found + _headroom(measured, targets, at_target=point is not None)


def _headroom(measured: Measurements, targets: Targets, at_target: bool) -> list[Criterion]:
    """At the peak of the whole recording. Room that is left under a lighter load proves nothing."""
    rows = []
    for key, name, (free, note) in (
        ("kv_headroom", WORDS("criteria.kv_headroom"), _kv_free(measured)),
        ("memory_headroom", WORDS("criteria.memory_headroom"), _memory_free(measured)),
    ):
        target = getattr(targets, key)
        if target is None and free is None:
            continue
        status = None
        if target is not None:
            met = None if free is None else free >= target
            status = status_of(met if at_target or not met else None)
        percent = [None if share is None else 100 * share for share in (target, free)]
        rows.append(Criterion(key, name, "%", percent[0], percent[1], status, note=note))
    return rows


def _kv_free(measured: Measurements) -> tuple[float | None, str | None]:
    peaks = [
        usage
        for server in measured.serving.servers
        for episode in server.episodes
        for usage in (episode.whole.peak_kv_share, episode.whole.peak_other_pool_share)
        if usage is not None and episode.kind != "warmup"
    ]
    if not peaks:
        return None, WORDS("notes.no_log")
    return max(0.0, 1 - max(peaks)), WORDS("notes.from_log")


def _memory_free(measured: Measurements) -> tuple[float | None, str | None]:
    use, gpu = measured.serving.gpus, measured.setup.gpu
    free = [
        1 - device.peak_memory_mib / total
        for device in (use.devices if use else ())
        if device.peak_memory_mib
        and (total := device.memory_total_mib or (gpu and gpu.memory_gib * 1024))
    ]
    if not free:
        return None, WORDS("notes.no_telemetry")
    return max(0.0, min(free)), WORDS("notes.from_telemetry")


def targets_met(found: Sequence[Criterion]) -> bool | None:
    """A target beyond the floor is missed without being measured."""
    if any(one.status == "failed" or one.beyond_floor for one in found):
        return False
    statuses = {one.status for one in found} - {None}
    return True if statuses == {"passed"} else None
