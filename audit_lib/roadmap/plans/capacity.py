"""The most that a deployment carries within the targets, and what stops it there."""

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from audit_lib.measure.scope.limits import CLOSEST_TO_FLOOR
from audit_lib.model import floor
from audit_lib.model.calibration import Calibration
from audit_lib.model.deployment import Deployment
from audit_lib.model.predict import Prediction, predict
from audit_lib.model.server import server_of
from audit_lib.model.settings import Role
from audit_lib.roadmap.plans.need import Need

Limit = Literal["tpot", "ttft", "cap", "kv_pool", "state_pool", "prefill", "slower", "untested"]

BUSIEST_PREFILL = 0.8
"""Prompts arrive at random. At this load each waits for two others, and beyond it for far more."""
_MOST_ON_A_RANK = 4096
_FINE = 7
# Without the model's shape, the measured steps say little about larger batches.
_AS_MEASURED = 1.001


class Fullest(NamedTuple):
    prediction: Prediction
    limit: Limit

    @property
    def tokens_per_s(self) -> float:
        return self.prediction.output_tokens_per_s

    @property
    def concurrency(self) -> float:
        return self.prediction.workload.concurrency


def reach(found: Prediction) -> float:
    """A load's batch over the largest that was measured. Without a measurement that is infinite."""
    measured = (place.running for place, _ in found.calibration.anchors)
    return math.exp(found.place.running - max(measured, default=-math.inf))


class Sweep:
    """A deployment under rising load. Only the targets that `role` decides are held against it.

    It keeps its predictions, so other targets or another demand cost almost nothing.
    """

    def __init__(
        self, deployment: Deployment, calibration: Calibration | None, role: Role = "unified"
    ) -> None:
        self.deployment, self.calibration, self.role = deployment, calibration, role
        self._known: dict[tuple[float, ...], Prediction | None] = {}
        workers = deployment.workers(role)
        self._servers = workers.copies * workers.settings.replicas
        self.ranks = self._servers * workers.settings.attn_dp

    def at(self, need: Need, concurrency: float) -> Prediction | None:
        key = concurrency, need.input_tokens, need.output_tokens, need.cache_hit
        if key not in self._known:
            load = need.workload(concurrency)
            self._known[key] = predict(self.deployment, load, self.calibration)
        return self._known[key]

    def rising(self, need: Need) -> Iterator[Prediction]:
        """One request on each server, then on each rank, then twice as many each time."""
        loads = [self.ranks * 2**power for power in range(_MOST_ON_A_RANK.bit_length())]
        for concurrency in dict.fromkeys([self._servers, *loads]):
            if (found := self.at(need, concurrency)) is None:
                return
            yield found

    def broken(self, found: Prediction, need: Need, slower: float = 1) -> Limit | None:
        """The limit that this load breaks on a server that is `slower` than predicted."""
        queues = found.workload.concurrency > self._servers and not found.calibration.curve
        if queues and self.role != "decode" and found.pool_load.get("prefill", 0) > BUSIEST_PREFILL:
            return "prefill"
        if self.role != "prefill":
            running = found.batch * self.ranks
            if self._beats_the_floor(found):
                return "slower"
            if found.held_by != "load":
                return found.held_by
            if running > (found.capacity or math.inf) * (1 - need.kv_headroom):
                return "kv_pool"
            if need.p95_tpot(found) * slower > (need.p95_tpot_ms or math.inf):
                return "tpot"
        if found.calibration.curve and reach(found) > _AS_MEASURED:
            return "untested"
        if self.role != "decode" and need.p95_ttft(found) * slower > (need.p95_ttft_ms or math.inf):
            return "ttft"
        return None

    def _beats_the_floor(self, found: Prediction) -> bool:
        """A server that was measured to be very fast must not lend that speed to other layouts."""
        base, main = found.calibration.base, self.deployment.main
        as_measured = base and main.settings is base.main.settings
        if as_measured or not (found.calibration.anchors and found.step_ms):
            return False
        if (pool := server_of(self.deployment, main).pool) is None:
            return False
        step = floor.decode_step(pool, found.batch * pool.layout.attn_dp, found.workload.context)
        return found.step_ms < CLOSEST_TO_FLOOR * step.seconds * 1e3

    def fullest(
        self, need: Need, slower: float = 1, up_to: float = math.inf, halvings: int = _FINE
    ) -> Fullest | None:
        """None if even one request misses a target. `up_to` stops at that many tokens/s."""

        def stop(found: Prediction, best: Prediction | None) -> Limit | None:
            rate = found.output_tokens_per_s
            fell = best is not None and not best.output_tokens_per_s <= rate <= up_to
            return self.broken(found, need, slower) or ("slower" if fell else None)

        best, limit, high = None, None, math.inf
        for found in self.rising(need):
            if limit := stop(found, best):
                high = found.workload.concurrency
                break
            best = found
        if best is None or limit is None:
            return Fullest(best, "slower") if best else None
        for _ in range(halvings):
            middle = round(math.sqrt(best.workload.concurrency * high))
            if not best.workload.concurrency < middle < high or not (new := self.at(need, middle)):
                break
            if reason := stop(new, best):
                high, limit = middle, reason
            else:
                best = new
        return Fullest(best, limit)
