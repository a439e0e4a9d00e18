"""The one model: from settings, hardware and workload to batch, throughput, latency and cost."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache

from audit_lib.model import changes, coverage
from audit_lib.model.calibration import UNCALIBRATED, Calibration, Place
from audit_lib.model.constants import ERRORS
from audit_lib.model.deployment import TERMS, Deployment, Phase, Term, Workload
from audit_lib.model.flow import Loop, loop
from audit_lib.model.gpus import Gpu
from audit_lib.model.ranges import Range
from audit_lib.model.server import HeldBy
from audit_lib.model.settings import Role

_SECONDS_PER_HOUR = 3600
_ADMITTED = ("batch", "capacity", "accept_length")


@dataclass(frozen=True)
class Prediction:
    """Means over a run.

    `batch` is one scheduler's running requests, and `capacity` what all the pools hold, or None if
    that is not known. `shares` are of all the GPUs' time, and the rest is idle or unexplained.
    Costs are for a million output tokens. A pool that only prefills has a `tpot_ms` of 0.
    """

    batch: float
    held_by: HeldBy
    capacity: float | None
    on_graph: bool
    step_ms: float
    accept_length: float
    shares: Mapping[tuple[Phase, Term], float]
    pool_load: Mapping[Role, float]
    output_tokens_per_s: float
    input_tokens_per_s: float
    tpot_ms: float
    ttft_ms: float
    gpu_seconds_per_million: float
    cost_per_million: float | None
    deployment: Deployment = field(repr=False)
    workload: Workload = field(repr=False)
    calibration: Calibration = field(repr=False)
    place: Place = field(repr=False)

    @property
    def replica_tokens_per_s(self) -> float:
        main = self.deployment.main
        return self.output_tokens_per_s / main.copies / main.settings.replicas

    @property
    def terms_known(self) -> bool:
        """If not, only each phase's sum of `shares` means anything."""
        return self.calibration.curve is None or self.calibration.traced

    @cached_property
    def outside(self) -> tuple[str, ...]:
        """How this case lies outside what the model was checked on."""
        return coverage.outside(
            self.deployment, self.workload, self.calibration, self.output_tokens_per_s
        )

    def range_of(self, name: str) -> Range:
        """The range that held four in five published measurements, for one of the figures."""
        value = getattr(self, name)
        if value is None:
            raise ValueError(f"This prediction has no {name}")
        error = 0.0 if name in _ADMITTED else self._error
        factor = math.exp(error * (ERRORS["ttft_over_throughput"] if name == "ttft_ms" else 1))
        return Range(value / factor, value, value * factor)

    @property
    def load_error(self) -> float:
        """What the distance from the nearest measured load adds to the log error."""
        distances = (self.place.apart(known) for known, _ in self.calibration.anchors)
        errors = (
            math.hypot(ERRORS["other_load"] * load, ERRORS["other_lengths"] * lengths)
            for load, lengths in distances
        )
        return min(min(errors, default=0.0), ERRORS["unmeasured"])

    @cached_property
    def _error(self) -> float:
        base = self.calibration.base
        if base is None or not self.calibration.anchors:
            return ERRORS["unmeasured"] * (coverage.WIDER if self.outside else 1)
        scale = self.deployment.main.copies / base.main.copies
        load = replace(self.workload, concurrency=self.workload.concurrency / scale)
        before = predict(base, load, self.calibration)
        moved = self.replica_tokens_per_s / before.replica_tokens_per_s if before else 1.0
        changed = changes.error(base, self.deployment, moved)
        return math.hypot(ERRORS["repeat"], self.load_error, changed)


def predict(
    deployment: Deployment, workload: Workload, calibration: Calibration | None = None
) -> Prediction | None:
    """None if it does not fit, or if nothing is known to predict from: `why_not` says which."""
    found = _loop(deployment, workload, calibration)
    if isinstance(found, str):
        return None
    main, place, calibration = found.main, found.place, found.main.calibration
    residual = calibration.residual(place)
    flow, gpus = found.flow(residual), deployment.gpus
    rate, busy = flow.requests_per_s / residual.stretch, 1 / max(1.0, residual.stretch)
    weights = (found.prefill or main).gpus / gpus * busy, main.gpus / gpus * busy
    shares: dict[tuple[Phase, Term], float] = {}
    for term, prefill, decode in zip(TERMS, flow.prefill, flow.decode, strict=True):
        shares["prefill", term], shares["decode", term] = prefill * weights[0], decode * weights[1]
    prefilling, decoding = sum(flow.prefill) * busy, sum(flow.decode) * busy
    output = rate * max(1.0, workload.output_tokens)
    gpu_seconds, price = gpus / output * 1e6, deployment.price_per_gpu_hour
    return Prediction(
        batch=flow.running / main.server.ranks,
        held_by=flow.held_by,
        capacity=main.pooled * main.replicas if main.pooled < math.inf else None,
        on_graph=flow.off_graph < 0.5,
        step_ms=flow.step_s * 1e3,
        accept_length=found.accept_length,
        shares=shares,
        pool_load={"prefill": prefilling, "decode": decoding}
        if found.prefill
        else {main.server.role: prefilling + decoding},
        output_tokens_per_s=output,
        input_tokens_per_s=rate * workload.input_tokens,
        tpot_ms=flow.token_s * residual.tpot * 1e3,
        ttft_ms=(flow.service_s * residual.service + flow.queue_s * residual.queue) * 1e3,
        gpu_seconds_per_million=gpu_seconds,
        cost_per_million=None if price is None else gpu_seconds * price / _SECONDS_PER_HOUR,
        deployment=deployment,
        workload=workload,
        calibration=calibration,
        place=place,
    )


def why_not(
    deployment: Deployment, workload: Workload, calibration: Calibration | None = None
) -> str | None:
    """A sentence on why `predict` gives None, or None if it gives a prediction."""
    found = _loop(deployment, workload, calibration)
    return coverage.WORDS(f"why_not.{found}") if isinstance(found, str) else None


def fits(
    deployment: Deployment, workload: Workload, calibration: Calibration | None = None
) -> bool:
    """False only where memory is known to be too small."""
    return _loop(deployment, workload, calibration) not in ("weights", "request")


def _loop(
    deployment: Deployment, workload: Workload, calibration: Calibration | None
) -> Loop | str:
    if not workload.concurrency > 0:
        return "idle"
    calibration = calibration or UNCALIBRATED
    if (base := calibration.base) is None:
        return loop(deployment, workload, calibration)
    if calibration.curve:
        if deployment.gpu and deployment.model and deployment.model.weights:
            return loop(deployment, workload, Calibration(calibration.constants))
        if changes.needs_arithmetic(base, deployment, calibration):
            return "arithmetic"
    elif not changes.same_model(base, deployment):
        calibration = _carried_over(calibration, speeds=False)
    elif deployment.gpu != base.gpu:
        calibration = _carried_over(calibration, speeds=_same_kernels(base.gpu, deployment.gpu))
    return loop(deployment, workload, calibration)


def _same_kernels(one: Gpu | None, other: Gpu | None) -> bool:
    if not (one and other) or (one.generation == "unknown" and one.name != other.name):
        return False
    return (one.generation, one.nvlink) == (other.generation, other.nvlink)


@lru_cache(maxsize=64)
def _carried_over(calibration: Calibration, speeds: bool) -> Calibration:
    """What holds on another GPU or model: the traffic, and never the sizes of the pools.

    How fast a server is against the model holds only on a GPU that runs the same kernels.
    """
    traffic = Calibration(
        calibration.constants,
        length_spread=calibration.length_spread,
        acceptance=calibration.acceptance,
    )
    if not speeds:
        return traffic
    return replace(
        traffic, prefill=calibration.prefill, decode=calibration.decode, anchors=calibration.anchors
    )
