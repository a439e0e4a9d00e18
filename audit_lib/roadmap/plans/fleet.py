"""A fleet: its pools, the servers that each needs, and what they cost."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from audit_lib.measure.cost import cost_per_million, monthly_cost, replicas_needed
from audit_lib.model.calibration import Calibration
from audit_lib.model.deployment import Deployment, Workers
from audit_lib.model.predict import Prediction
from audit_lib.model.ranges import Range
from audit_lib.model.server import Server, server_of
from audit_lib.model.settings import Role
from audit_lib.roadmap.plans.capacity import Fullest, Sweep, reach
from audit_lib.roadmap.plans.need import Need

# One pool's capacity is found beside so many servers of the other that they never limit it.
_PLENTY = 64
# Servers at this many times the measured batch, or with room for that, are far from the test.
_FAR, _IDLE = 4, 10


def sweep_of(deployment: Deployment, calibration: Calibration | None, role: Role) -> Sweep:
    """For one pool of a deployment. A measured curve alone cannot tell two pools apart."""
    if deployment.prefill and not (calibration and calibration.curve):
        other: Role = "decode" if role == "prefill" else "prefill"
        copies = _PLENTY * deployment.workers(role).copies
        deployment = deployment.edited({}, role=other, copies=copies)
    return Sweep(deployment, calibration, role)


@dataclass(frozen=True, eq=False)
class Pool:
    """Like servers, each as full as the targets allow. `fixed` is how many run today.

    `proven` says that servers of this kind have been measured on this GPU. `shown` is what one of
    these very servers was measured to carry, which outranks a lower prediction. `seen` is the
    measured load, if it had the need's lengths.
    """

    sweep: Sweep
    fullest: Fullest
    need: Need
    fixed: int | None = None
    proven: bool = True
    shown: float = 0.0
    seen: Prediction | None = None

    @classmethod
    def of(cls, sweep: Sweep, need: Need, **search: int) -> Self | None:
        fullest = sweep.fullest(need, **search)
        return cls(sweep, fullest, need) if fullest else None

    @property
    def role(self) -> Role:
        return self.sweep.role

    @property
    def workers(self) -> Workers:
        return self.sweep.deployment.workers(self.role)

    @property
    def server(self) -> Server:
        return server_of(self.sweep.deployment, self.workers)

    @property
    def each(self) -> float:
        """The output tokens/s that one server carries. A prefill server's are those it feeds."""
        return max(self.shown, self.fullest.tokens_per_s / self.workers.copies)

    def measured_for(self, tokens_per_s: float) -> Prediction | None:
        """The measured load, where only that shows that one server carries so much."""
        modelled = self.fullest.tokens_per_s / self.workers.copies
        return self.seen if min(tokens_per_s, self.shown) > modelled else None

    @cached_property
    def each_range(self) -> Range:
        """A slower server also holds a smaller batch within the targets, so it loses twice."""
        low, expected, high = self.fullest.prediction.range_of("output_tokens_per_s")
        lightest = next(self.sweep.rising(self.need)).output_tokens_per_s

        def carried(slower: float) -> float:
            found = self.sweep.fullest(self.need, slower)
            return (found.tokens_per_s if found else lightest) / slower / self.workers.copies

        least, most = (carried(expected / end) for end in (low, high))
        return Range(max(self.shown, min(least, self.each)), self.each, max(most, self.each))

    def servers_for(self, tokens_per_s: float | None, speed: float = 1) -> int:
        """With the headroom, if each carries `speed` times what is expected."""
        if tokens_per_s is not None:
            return replicas_needed(tokens_per_s, self.each * speed, self.need.headroom)
        return 1

    def needed(self, speed: float = 1) -> int:
        """At the peak, for both the throughput and the concurrent requests."""
        held = self.fullest.concurrency / self.workers.copies * min(1, speed)
        at_once = math.ceil((self.need.concurrency or 1) / held) if self.need.concurrency else 1
        return max(at_once, self.servers_for(self.need.peak, speed))

    @property
    def servers(self) -> int:
        return self.fixed or self.needed()

    @property
    def gpus(self) -> int:
        return self.servers * self.workers.settings.gpus

    @property
    def load_share(self) -> float | None:
        """The peak, over what the pool can carry."""
        return self.need.peak and self.need.peak / (self.servers * self.each)


@dataclass(frozen=True, eq=False)
class Fleet:
    """`pools` are the one that decodes and then, if there is one, the one that prefills.

    `fallback` is another layout on the same GPUs, which may suffer less if they prove slow.
    """

    pools: tuple[Pool, ...]
    price: float | None = None
    fallback: Fleet | None = None

    @property
    def main(self) -> Pool:
        return self.pools[0]

    @property
    def need(self) -> Need:
        return self.main.need

    @property
    def disaggregated(self) -> bool:
        return len(self.pools) > 1

    @property
    def proven(self) -> bool:
        return all(pool.proven for pool in self.pools)

    @cached_property
    def deployment(self) -> Deployment:
        main, *prefill = (replace(pool.workers, copies=pool.servers) for pool in self.pools)
        whole = self.main.sweep.deployment
        return replace(
            whole, main=main, prefill=next(iter(prefill), None), price_per_gpu_hour=self.price
        )

    @property
    def gpus(self) -> int:
        return sum(pool.gpus for pool in self.pools)

    @cached_property
    def gpus_needed(self) -> Range:
        """The fewest, if the servers prove fast; the expected; and the most, if they prove slow."""

        def gpus(bound: int) -> int:
            return sum(
                pool.needed(pool.each_range[bound] / pool.each) * pool.workers.settings.gpus
                for pool in self.pools
            )

        most = min(gpus(0), self.fallback.gpus_needed.high if self.fallback else math.inf)
        return Range(gpus(2), gpus(1), max(gpus(1), most))

    @property
    def gpus_range(self) -> Range:
        return Range(self.gpus, self.gpus, self.gpus) if self.main.fixed else self.gpus_needed

    @property
    def tightest(self) -> Pool:
        return min(self.pools, key=lambda pool: pool.servers * pool.each)

    @property
    def tokens_per_s(self) -> float:
        """What the fleet carries within the targets."""
        return self.tightest.servers * self.tightest.each

    @property
    def usable(self) -> float:
        """The same, less the headroom."""
        return self.tokens_per_s * (1 - self.need.headroom)

    @property
    def at_least(self) -> bool:
        """Whether it is only known to carry what was measured, because no limit was reached."""
        return self.main.fullest.limit == "untested"

    @property
    def near_idle(self) -> bool:
        """Whether that was so little of what its memory holds that it sizes nothing."""
        full = self.main.fullest.prediction
        room = min(full.capacity or math.inf, self.main.server.cap * self.main.sweep.ranks)
        return self.at_least and _IDLE * self.main.fullest.concurrency < room < math.inf

    @property
    def near_measured(self) -> bool:
        """Whether its servers, at the peak, are not far fuller than any that was measured."""
        return reach(self.at_peak) <= _FAR

    @property
    def capacity(self) -> Range:
        ranges = [pool.each_range.times(pool.servers) for pool in self.pools]
        return Range(*map(min, zip(*ranges, strict=True)))

    @property
    def monthly(self) -> Range | None:
        each = monthly_cost(1, self.price)
        return self.gpus_range.times(each) if each else None

    @property
    def cost_per_million(self) -> Range | None:
        """At the mean demand, so with the idle hours; without a demand, at full load."""
        if used := self.need.mean or self.need.peak:
            each = cost_per_million(1, self.price, min(used, self.tokens_per_s))
            return self.gpus_range.times(each) if each else None
        costs = [cost_per_million(self.gpus, self.price, rate) or 0 for rate in self.capacity]
        return Range(*reversed(costs)) if self.price else None

    @cached_property
    def _whole(self) -> Sweep:
        return Sweep(self.deployment, self.main.sweep.calibration)

    @property
    def fullest(self) -> Prediction:
        """The whole fleet, as full as the targets allow."""
        return (self._whole.fullest(self.need) or self.main.fullest).prediction

    @cached_property
    def at_peak(self) -> Prediction:
        """The whole fleet under the peak, or as full as it can be if that is less."""
        asked = self._whole.at(self.need, self.need.concurrency or 0)
        if asked and asked.output_tokens_per_s >= (self.need.peak or 0):
            return asked
        found = self._whole.fullest(self.need, up_to=self.need.peak or math.inf)
        return found.prediction if found else next(self._whole.rising(self.need), self.fullest)

    @property
    def busiest(self) -> Prediction:
        """The load whose latencies go with what the fleet is said to carry at the peak."""
        peak = self.need.peak or 0
        measured = (pool.measured_for(peak / pool.servers) for pool in self.pools)
        return next(filter(None, measured), self.at_peak)

    def servers_by_hour(self) -> list[tuple[int, ...]]:
        return [tuple(pool.servers_for(hour) for pool in self.pools) for hour in self.need.hourly]

    def gpus_by_hour(self) -> list[int]:
        sizes = [pool.workers.settings.gpus for pool in self.pools]
        return [sum(map(int.__mul__, sizes, servers)) for servers in self.servers_by_hour()]
