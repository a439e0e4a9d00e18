"""The best fleet of each GPU that may be rented, and today's beside them."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self
from weakref import WeakKeyDictionary

from audit_lib.measure.measurements import Measurements
from audit_lib.model.calibration import Calibration
from audit_lib.model.deployment import Deployment, Workers
from audit_lib.model.settings import Role, ServerSettings
from audit_lib.roadmap.plans.fleet import Fleet, Pool, sweep_of
from audit_lib.roadmap.plans.need import Need, Offer, need_of, offers_of
from audit_lib.roadmap.plans.search import Search, size_of
from audit_lib.roadmap.plans.servers import Servers
from audit_lib.roadmap.today import Today, today_of

_OF_THE_DEMAND = {"peak", "mean", "hourly", "headroom", "demand_from", "only_mean"}
WORTH_IT = 0.1
"""What a fleet that is harder to run, or that differs from today's, must save to be chosen."""


def _cost(fleet: Fleet) -> float:
    return size_of(fleet.pools) * (fleet.price or 1)


def _cheapest(fleets: Iterable[Fleet | None]) -> Fleet | None:
    return min(filter(None, fleets), key=_cost, default=None)


def _preferred(usual: Fleet | None, other: Fleet | None) -> Fleet | None:
    if usual and other:
        return other if _cost(other) <= (1 - WORTH_IT) * _cost(usual) else usual
    return usual or other


class Outcome(NamedTuple):
    """One GPU's cheapest fleets. `kept` is today's launch, in the number that the need takes.

    `together` and `apart` keep to proven kinds of server, and `any_kind` does not.
    """

    offer: Offer
    together: Fleet | None
    apart: Fleet | None
    kept: Fleet | None
    any_kind: Fleet | None

    @property
    def best(self) -> Fleet | None:
        new = _preferred(self.together, self.apart)
        return _preferred(self.kept, new) or self.any_kind


class Relaxed(NamedTuple):
    """The least values of the latency targets that some server meets, and the plan for them."""

    targets: dict[str, float]
    fleet: Fleet


@dataclass(frozen=True, eq=False)
class Planning:
    """Nothing is searched until it is asked for. `base` gives the model, release and flags.

    `wanted` says that the audit shows the plans. `exists` says that `base` runs, or is stated in
    the params, in `replicas` copies.
    """

    need: Need
    offers: tuple[Offer, ...]
    base: Deployment
    now: Today | None = None
    replicas: int = 1
    wanted: bool = True
    exists: bool = False
    unknown_gpus: tuple[str, ...] = ()
    _searches: dict[tuple[object, ...], Search] = field(default_factory=dict, repr=False)

    def under(self, offers: Iterable[Offer] | None = None, **values: Any) -> Self:
        """The same search for other offers, or other fields of the need."""
        if values.keys() - _OF_THE_DEMAND:
            values["shown"] = None
        return replace(self, need=replace(self.need, **values), offers=tuple(offers or self.offers))

    @property
    def _calibration(self) -> Calibration | None:
        return self.now.calibration if self.now else None

    @property
    def calibrated(self) -> bool:
        return self._calibration is not None

    def searches_of(self, offer: Offer) -> list[Search]:
        """One for each precision that the offer accepts."""
        found = []
        for weights in offer.weights if self.base.model else ():
            if (key := (offer.gpu, weights, offer.kv_cache)) not in self._searches:
                servers = Servers(self.base, offer.gpu, weights, self._calibration)
                self._searches[key] = Search(servers, offer.kv_cache)
            found.append(self._searches[key])
        return found

    @property
    def whole(self) -> bool:
        """Whether today's servers are known. One of two PD pools is not enough."""
        return self.exists and bool(self.base.prefill or self.base.main.settings.role == "unified")

    @cached_property
    def _own_pools(self) -> tuple[Pool, ...]:
        """Today's servers, each as full as the targets allow."""
        roles: tuple[Role, ...] = ("decode", "prefill") if self.base.prefill else ("unified",)
        sweeps = [sweep_of(self.base, self._calibration, role) for role in roles if self.whole]
        pools = [Pool.of(sweep, self.need) for sweep in sweeps]
        shown = self.need.shown or 0
        seen = self.now.prediction if self.now and self.need.lengths_from == "evidence" else None
        found = (replace(p, shown=shown / p.workers.copies, seen=seen) for p in pools if p)
        return tuple(found) if all(pools) else ()

    @property
    def _own_price(self) -> float | None:
        listed = (offer.price for offer in self.offers if offer.gpu == self.base.gpu)
        return self.base.price_per_gpu_hour or next(listed, None)

    @cached_property
    def today(self) -> Fleet | None:
        """The fleet that runs or is stated. None if even one request misses a latency target."""
        pools = [replace(p, fixed=p.workers.copies * self.replicas) for p in self._own_pools]
        return Fleet(tuple(pools), self._own_price) if pools else None

    @cached_property
    def kept(self) -> Fleet | None:
        """None if nothing shows how much more than the measured load today's servers carry."""
        today, peak = self.today, self.need.peak or 0
        if not (today and self.calibrated) or (today.near_idle and today.usable < peak):
            return None
        return Fleet(self._own_pools, self._own_price)

    def outcome(self, offer: Offer) -> Outcome:
        def best(apart: bool, any_kind: bool) -> Fleet | None:
            found = (one.fleet(self.need, apart, any_kind) for one in self.searches_of(offer))
            return _cheapest(fleet and replace(fleet, price=offer.price) for fleet in found)

        kept = self.kept if offer.gpu == self.base.gpu else None
        together, apart = (best(apart, any_kind=False) for apart in (False, True))
        return Outcome(
            offer,
            together=together and replace(together, fallback=apart),
            apart=apart and replace(apart, fallback=together),
            kept=kept and replace(kept, price=offer.price),
            any_kind=_preferred(best(apart=False, any_kind=True), best(apart=True, any_kind=True)),
        )

    @cached_property
    def outcomes(self) -> tuple[Outcome, ...]:
        """Cheapest first, and those without a plan last."""
        found = map(self.outcome, self.offers)
        return tuple(sorted(found, key=lambda one: _cost(one.best) if one.best else math.inf))

    @cached_property
    def plans(self) -> tuple[Fleet, ...]:
        """The best for each GPU, the recommended one first."""
        found = tuple(filter(None, (one.best for one in self.outcomes)))
        return found or tuple(filter(None, [self.kept]))

    @cached_property
    def to_try(self) -> Fleet | None:
        """A fleet that is predicted to be cheaper still, but is not of a proven kind."""
        best, other = next(iter(self.plans), None), _cheapest(o.any_kind for o in self.outcomes)
        return other if other and not other.proven and _preferred(best, other) is not best else None

    @property
    def own(self) -> Outcome | None:
        """That of today's GPU, if it may be rented."""
        return next((one for one in self.outcomes if one.offer.gpu == self.base.gpu), None)

    def relaxed(self, offer: Offer) -> Relaxed | None:
        """For an offer without a plan. None if no server of it holds even one request."""
        need, asked = self.need, {}
        sweeps = (sweep for search in self.searches_of(offer) for sweep in search.sweeps(need))
        for alone in filter(None, (sweep.at(need, 1) for sweep in sweeps)):
            least = {"p95_tpot_ms": need.p95_tpot(alone), "p95_ttft_ms": need.p95_ttft(alone)}
            over = {k: ms / limit for k, ms in least.items() if (limit := getattr(need, k))}
            over = {key: times for key, times in over.items() if times > 1}
            asked[len(over), math.prod(over.values())] = {k: _rounded_up(least[k]) for k in over}
        targets: dict[str, Any] = asked[min(asked)] if asked else {}
        fleet = self.under(**targets).outcome(offer).best if targets else None
        return Relaxed(targets, fleet) if fleet else None


def _rounded_up(ms: float) -> float:
    """To two significant digits."""
    unit: float = 10 ** (math.floor(math.log10(ms)) - 1)
    return round(math.ceil(ms / unit) * unit, 6)


_KEPT: WeakKeyDictionary[Measurements, Planning] = WeakKeyDictionary()


def planning_of(measured: Measurements) -> Planning:
    if measured not in _KEPT:
        _KEPT[measured] = _planning(measured)
    return _KEPT[measured]


def _planning(measured: Measurements) -> Planning:
    setup, now, demand = measured.setup, today_of(measured), measured.demand
    base = now.deployment if now and now.measured else setup.deployment
    bare = Deployment(
        Workers(ServerSettings({})),
        setup.release,
        setup.model,
        setup.gpu,
        weights=measured.variant.model.weights,
        accept_length=measured.variant.model.accept_length,
        price_per_gpu_hour=setup.price,
    )
    offers, unknown = offers_of(measured)
    # A plan is shown for a demand, for pools whose ratio is a choice, and for a model alone.
    split = bool(base and base.prefill and now and now.measured)
    alone = setup.model is not None and all(
        file.kind in (None, "model_config") for file in measured.evidence.files
    )
    return Planning(
        need_of(measured, now),
        tuple(offers),
        base or bare,
        now,
        replicas=(demand and demand.replicas) or 1,
        wanted=bool(demand or measured.variant.plan or split or alone),
        exists=base is not None,
        unknown_gpus=tuple(unknown),
    )
