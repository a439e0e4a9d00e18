"""What the plans come to, in sentences."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

from audit_lib import units
from audit_lib.measure.cost import monthly_cost
from audit_lib.model.gpus import GPUS
from audit_lib.roadmap.plans import describe
from audit_lib.roadmap.plans.describe import WORDS, Row, hardware
from audit_lib.roadmap.plans.fleet import Fleet
from audit_lib.roadmap.plans.need import Offer
from audit_lib.roadmap.plans.planning import WORTH_IT, Outcome, Planning, Relaxed
from audit_lib.words import listed, say, say_first

_SHORT_WAIT_MS = 3000


@dataclass(frozen=True, eq=False)
class Advice:
    planning: Planning
    currency: str

    @property
    def best(self) -> Fleet | None:
        return next(iter(self.planning.plans), None)

    def money(self, amount: float | None) -> str | None:
        """To three significant digits."""
        return units.money(float(f"{amount:.3g}"), self.currency) if amount else None

    def _monthly(self, fleet: Fleet, gpus: float | None = None) -> str | None:
        return self.money(monthly_cost(gpus or fleet.gpus, fleet.price))

    @cached_property
    def demand(self) -> str:
        """'a peak of 5,000 output tokens/s with a p95 TPOT of at most 50 ms'."""
        need = self.planning.need
        figures = vars(need) | {"measured": need.demand_from == "assumed"}
        figures["p95_tpot_ms"] = need.p95_tpot_ms if need.tpot_from == "params" else None
        limits = listed(say(WORDS["need.limits"], figures))
        return " with ".join(filter(None, [say_first(WORDS["need.load"], figures), limits]))

    @property
    def keeps_today(self) -> bool:
        best, today = self.best, self.planning.today
        return bool(best and today and _same(best, today))

    @cached_property
    def answer(self) -> str:
        best = self.best
        if best is None:
            return self._no_plan()
        most, token = int(best.gpus_range.high), best.cost_per_million
        low, expected, _ = best.main.fullest.prediction.range_of("output_tokens_per_s")
        figures = {
            "demand": self.demand,
            "hardware": hardware(best),
            "servers": describe.servers(best),
            "monthly": self._monthly(best),
            "token": self.money(token.expected) if token else None,
            "at_peak": bool(best.need.peak and not best.need.mean),
            "most": most if most > best.gpus else None,
            "most_monthly": self._monthly(best, most),
            "slower": 1 - low / expected,
            "same": self.keeps_today,
        }
        parts = ("plan", "cost", "low_end")
        return " ".join(filter(None, (say_first(WORDS[f"answer.{p}"], figures) for p in parts)))

    @cached_property
    def relaxed(self) -> dict[Offer, Relaxed | None]:
        """For each GPU that has no plan."""
        lacking = (one.offer for one in self.planning.outcomes if not one.best)
        return {offer: self.planning.relaxed(offer) for offer in lacking}

    @property
    def least_relaxed(self) -> Relaxed | None:
        def asked(one: Relaxed) -> tuple[int, float]:
            need = self.planning.need
            return len(one.targets), sum(ms / getattr(need, k) for k, ms in one.targets.items())

        return min(filter(None, self.relaxed.values()), key=asked, default=None)

    def _no_plan(self) -> str:
        planning, model = self.planning, self.planning.base.model
        if not (model and model.weights):
            light = planning.today and planning.today.near_idle
            return WORDS("no_plan.light" if light else "no_plan.model")
        if not planning.offers:
            return WORDS("no_plan.gpu")
        first = WORDS("no_plan.none", demand=self.demand)
        if least := self.least_relaxed:
            return f"{first} {self._relax(least)}"
        return " ".join([first, *(self.why_not(offer) for offer in planning.offers)])

    def _relax(self, found: Relaxed) -> str:
        need = self.planning.need
        changes = (
            WORDS(f"relax.{key}", was=getattr(need, key), to=ms, more=ms / getattr(need, key) - 1)
            for key, ms in found.targets.items()
        )
        easy = {key: ms * 1.25 for key, ms in found.targets.items()}
        gpu = found.fleet.deployment.gpu
        offer = next(one for one in self.planning.offers if one.gpu == gpu)
        eased = self.planning.under(**dict[str, Any](easy)).outcome(offer).best
        cheaper = eased and eased.gpus <= (1 - WORTH_IT) * found.fleet.gpus
        return WORDS(
            "relax.sentence",
            changes=listed(changes),
            hardware=hardware(found.fleet),
            eased=hardware(eased) if eased and cheaper else None,
            easy=listed(f"{units.number(ms)} ms" for ms in easy.values()),
        )

    def why_not(self, offer: Offer) -> str:
        """Why that GPU has no plan."""
        searches, name = self.planning.searches_of(offer), offer.gpu.name
        if found := self.relaxed.get(offer):
            return f"{WORDS('no_plan.too_slow', gpu=name)} {self._relax(found)}"
        if searches and all(search.servers.refused for search in searches):
            return WORDS("no_plan.refused", gpu=name, why=searches[0].servers.refused)
        return WORDS("no_plan.memory", gpu=name)

    @property
    def stated(self) -> str:
        """What the GPUs in the params would carry, where nothing was measured on them."""
        planning, today = self.planning, self.planning.today
        if planning.calibrated or not today:
            return ""
        low, expected, high = today.capacity
        return WORDS("stated", hardware=hardware(today), rate=expected, low=low, high=high)

    @property
    def pools(self) -> str:
        """Of today's two pools, or else of the plan's: their loads, their ratio and their worth."""
        planning = self.planning
        today = planning.today if planning.calibrated else None
        runs = bool(today and today.disaggregated)
        fleet = today if runs else self.best
        outcome = planning.own if runs else next(iter(planning.outcomes), None)
        worth = _worth(outcome) if outcome and (runs or planning.need.peak) else ""
        if not (fleet and fleet.disaggregated and fleet.main.server.pool):
            return worth
        decode, prefill = fleet.pools
        servers = decode.each / prefill.each
        gpus = servers * prefill.workers.settings.gpus / decode.workers.settings.gpus
        figures = {
            "whose": WORDS("pools.today" if runs else "pools.planned"),
            "when": WORDS(
                "pools.measured" if fleet.need.demand_from == "assumed" else "pools.peak"
            ),
            "prefill": prefill.load_share,
            "decode": decode.load_share,
            "servers": _ratio(servers),
            "gpus": _ratio(gpus),
            "now": _ratio(prefill.servers / decode.servers),
        }
        return f"{WORDS('pools.loads', **figures)} {worth}".strip()

    @cached_property
    def hourly(self) -> Row | None:
        """What the recommended plan would save if servers were stopped in the quiet hours."""
        best = self.best
        if not (best and best.need.hourly):
            return None
        gpus = best.gpus_by_hour()
        return {
            "gpus": gpus,
            "servers": [sum(pools) for pools in best.servers_by_hour()],
            "mean_gpus": fmean(gpus),
            "saving": 1 - fmean(gpus) / best.gpus,
            "monthly_saving": monthly_cost(best.gpus - fmean(gpus), best.price),
        }

    @property
    def following(self) -> str:
        if not (found := self.hourly):
            return ""
        if not found["saving"]:
            return WORDS("hourly.flat")
        figures = {"least": min(found["gpus"]), "most": max(found["gpus"])}
        amount = self.money(found["monthly_saving"])
        return say_first(WORDS["hourly.saves"], figures | found | {"amount": amount})

    @property
    def findings(self) -> list[str]:
        best, planning = self.best, self.planning
        if best is None:
            return list(filter(None, [self.pools]))
        need, peak = best.need, best.busiest
        figures = {"rate": best.tokens_per_s, "limit": describe.limit(best.tightest)}
        latency = {"tpot": need.p95_tpot(peak), "ttft": need.p95_ttft(peak) / 1e3}
        carries = WORDS("carries", **figures, **latency, measured=peak is not best.at_peak)
        found = [carries, self.pools, self.following]
        if need.peak and not need.headroom and need.demand_from != "assumed":
            found.append(WORDS("no_spare"))
        if (gpu := best.deployment.gpu) and best.gpus % gpu.per_node:
            whole = math.ceil(best.gpus / gpu.per_node) * gpu.per_node
            found.append(WORDS("whole_nodes", each=gpu.per_node, gpus=whole))
        if other := planning.to_try:
            found.append(WORDS("to_try", hardware=hardware(other), layout=describe.layout(other)))
        found += [self.why_not(one.offer) for one in planning.outcomes if self._lacks(one.offer)]
        return [*filter(None, found), *describe.prerequisites(best, planning)]

    def _lacks(self, offer: Offer) -> bool:
        return bool(self.planning.base.model) and offer in self.relaxed

    def cautions(self) -> Iterator[str]:
        """What a buyer must know before acting on the recommended plan."""
        planning, need, best = self.planning, self.planning.need, self.best
        if planning.unknown_gpus:
            yield WORDS("unknown_gpus", names=planning.unknown_gpus, known=", ".join(GPUS))
        if best is None:
            return
        wait, tpot = need.p95_ttft(best.busiest), need.p95_tpot(best.busiest)
        now = planning.now.prediction if planning.now and planning.calibrated else None
        waits = wait > 2 * _SHORT_WAIT_MS and not need.p95_ttft_ms
        quicker = planning.under(p95_ttft_ms=_SHORT_WAIT_MS).plans if waits else ()
        figures = vars(need) | {
            "no_lengths": need.lengths_from == "assumed",
            "no_tpot": need.tpot_from == "assumed" and 2 * tpot > (need.p95_tpot_ms or 0),
            "tpot": tpot,
            "by_ttft": not now and any(pool.fullest.limit == "ttft" for pool in best.pools),
            "today_tpot": need.p95_tpot(now) if now and 2 * now.tpot_ms < tpot else None,
            "no_demand": not (need.peak or need.concurrency),
            "as_measured": need.demand_from == "assumed",
            "no_prices": len(planning.plans) > 1 and not best.price,
            "wait": wait / 1e3 if waits else None,
            "short": _SHORT_WAIT_MS / 1e3,
            "quicker": hardware(quicker[0]) if quicker else None,
            "monthly": self._monthly(quicker[0]) if quicker else None,
        }
        yield from describe.caveats(best, planning)
        for sentences in WORDS["cautions"]:
            yield from filter(None, [say_first(sentences, figures)])

    def results(self) -> Row:
        """The `plans`, `today` and `sizing` of audit.json."""
        planning = self.planning
        if not planning.wanted:
            return {"plans": [], "today": None, "sizing": None}
        least = None if self.best else self.least_relaxed
        sizing = {
            "answer": self.answer,
            "cautions": list(self.cautions()),
            "need": vars(planning.need),
            "calibrated": planning.calibrated,
            "relax": least and least.targets,
            "pools": self.pools or None,
            "hourly": self.hourly,
            "to_try": planning.to_try and describe.plan_row(planning.to_try, planning),
        }
        plans = [describe.plan_row(fleet, planning) for fleet in planning.plans]
        return {"plans": plans, "today": describe.today_row(planning), "sizing": sizing}


def _worth(outcome: Outcome) -> str:
    """Whether two pools need fewer GPUs than one."""
    fleets = [one for one in (outcome.together, outcome.apart, outcome.kept) if one]
    together, apart = (
        min((one.gpus for one in fleets if one.disaggregated == split), default=None)
        for split in (False, True)
    )
    if not (together and apart):
        return ""
    key = "pools.pays" if apart <= (1 - WORTH_IT) * together else "pools.does_not_pay"
    return WORDS(key, together=together, apart=apart)


def _same(one: Fleet, other: Fleet) -> bool:
    return [(p.sweep, p.servers) for p in one.pools] == [(p.sweep, p.servers) for p in other.pools]


def _ratio(prefill_for_one: float) -> str:
    """'1.7:1' or '1:3.2'."""
    larger = f"{round(max(prefill_for_one, 1 / prefill_for_one), 1):g}"
    return f"{larger}:1" if prefill_for_one >= 1 else f"1:{larger}"
