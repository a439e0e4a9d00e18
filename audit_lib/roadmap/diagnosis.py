"""One variant's ledger, verdict and roadmap."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Self

import polars as pl

from audit_lib.measure.cost import monthly_cost
from audit_lib.measure.measurements import Measurements
from audit_lib.roadmap import commands, wording
from audit_lib.roadmap.dead_ends import dead_ends
from audit_lib.roadmap.facts import Facts, gather_facts
from audit_lib.roadmap.ledger import published, weighed_ledger
from audit_lib.roadmap.levers import Case
from audit_lib.roadmap.levers.case import worded
from audit_lib.roadmap.mix import mix_of, rate_at_mix
from audit_lib.roadmap.moves import State, compounded
from audit_lib.roadmap.observed import observed
from audit_lib.roadmap.plans.buying import replica_rate, with_buying
from audit_lib.roadmap.pricing import Budget, fleet_after, priced
from audit_lib.roadmap.results import ADVICE, Item, Launch, Ledger, Range, Verdict, WontHelp
from audit_lib.roadmap.search import Search
from audit_lib.roadmap.symptoms import Symptom, find_symptoms, ranked
from audit_lib.roadmap.today import deployment_of, today_of
from audit_lib.roadmap.verdict import name_constraint

__all__ = ["Diagnosis", "Item", "Launch", "Ledger", "Range", "Verdict", "WontHelp", "diagnose"]

_FLATTERED = 0.25
_STARVED = WontHelp(ADVICE("refused.starved_change"), ADVICE("refused.starved"))


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """`order` has the ids of the items, in the order to make them.

    `done` are changes that were measured, and `search` starts from the deployment that they left.
    `symptoms` are all that were found, heaviest first. Savings are shares of `under_load`, the
    ledger without a production log's quiet hours: a fleet that is sized for its peak shrinks in
    those hours too.
    """

    pools: tuple[Facts, ...]
    under_load: Ledger
    symptoms: tuple[Symptom, ...]
    finding: Verdict
    search: Search
    order: tuple[str, ...]
    done: tuple[Item, ...] = ()
    ruled_out: tuple[WontHelp, ...] = ()
    barred: frozenset[str] = frozenset()

    @cached_property
    def ledger(self) -> Ledger:
        return published(self.under_load, self.pools[0])

    @cached_property
    def cost(self) -> float | None:
        """What the savings are shares of: the cost at the customer's mix, where that is known."""
        mix = mix_of(self.pools[0].measured)
        return (mix and mix.cost_per_million) or self.under_load.cost_per_million

    @property
    def release(self) -> str:
        """Whose flag spellings the items use."""
        return self.pools[0].release.note

    @cached_property
    def budget(self) -> Budget:
        point, measured = self.pools[0].point, self.pools[0].measured
        if point is None:
            return Budget()
        monthly = monthly_cost(point.gpus, measured.setup.price)
        # Servers that were nearly idle may carry any demand, so no saving frees one of them.
        carries = replica_rate(measured) or math.inf if measured.demand else None
        rate = rate_at_mix(measured) or point.output_tokens_per_s
        return Budget(rate, monthly, measured.demand, point.gpus, carries)

    @property
    def gpus_after(self) -> int | None:
        """The GPUs that the demand needs after the changes. None unless they lower that number."""
        budget = self.budget
        after = fleet_after(budget, self._changes, self.combined_saving())
        cash = any(item.money and item.money.kind == "cash" for item in self._changes)
        if not (after and budget.gpus and (cash or after.expected < (budget.replicas(0) or 0))):
            return None
        return round(after.expected * budget.gpus)

    @cached_property
    def _changes(self) -> tuple[Item, ...]:
        done = {item.id: item for item in self.done}
        searched = self.search.items([name for name in self.order if name not in done])
        left = 1 - sum(i.saving.expected for i in self.done if i.saving and i.id in self.order)
        found = done | {
            i.id: replace(i, saving=i.saving and i.saving.times(left)) for i in searched
        }
        return priced(self.cost, self.budget, [found[n] for n in self.order if n in found])

    @cached_property
    def verdict(self) -> Verdict:
        measured, saving = self.pools[0].measured, self.combined_saving()
        return with_buying(self.finding, measured, self.budget, saving, self._changes)

    @cached_property
    def items(self) -> tuple[Item, ...]:
        if self.verdict.scale_out != "buy":
            return self._changes
        reasons = " ".join(self.verdict.reasons)
        return *self._changes, worded("add_gpus", buying=self.verdict.buying, reasons=reasons)

    @property
    def cautions(self) -> list[str]:
        """Why the cost and the predicted savings are less sure than usual."""
        names = [name for name in self.order if name not in {item.id for item in self.done}]
        found = [ADVICE("basis.outside", why=why) for why in self.search.outside(names)]
        today = today_of(self.pools[0].measured)
        lost = today.lost_without_waves if today else 0
        return found + [ADVICE("basis.waves", lost=lost)] * (lost >= _FLATTERED)

    @property
    def no_change(self) -> str:
        """Why the roadmap is empty, if it is."""
        if self.order or any(one.name == "starved_load" for one in self.symptoms):
            return ""
        return wording.no_change(self.pools[0], self.search.start)

    @property
    def wont_help(self) -> tuple[WontHelp, ...]:
        short = (self.budget.replicas(0) or 0) > (self.budget.running or 1)
        usual = dead_ends(self.verdict, self.symptoms, self._changes, short)
        refused = (*self.ruled_out, *self.search.refusals(self.order))
        return tuple({one.change: one for one in reversed((*usual, *refused))}.values())[::-1]

    @cached_property
    def launch(self) -> tuple[Launch, ...]:
        """Each changed server's command, with the changes that need only a restart."""
        items = [item for item in self._changes if not item.instead_of]
        now = [item for item in items if not commands.needs_its_own_check(item) or item.measured_as]
        after = self.search.launched([item.id for item in now if not item.measured_as])
        later = [item for item in items if item not in now]
        return tuple(commands.launches(self.pools, deployment_of(self.pools[0]), after, later))

    def combined_saving(self, ids: Iterable[str] | None = None) -> Range | None:
        """The share of today's cost that these items (default: all) remove together.

        None when none of them is priced.
        """
        chosen = set(self.order if ids is None else ids)
        done = [i.saving for i in self.done if i.id in chosen and i.saving and not i.instead_of]
        names = [name for name in self.order if name in chosen - {i.id for i in self.done}]
        savings = [*done, *filter(None, [self.search.together(names)])]
        shares = [sum(one[bound] for one in done) for bound in range(len(Range._fields))]
        return compounded(Range(*shares), *savings[len(done) :]) if savings else None

    def arranged(self, ids: Sequence[str]) -> Self:
        """Only these items, priced again in this order."""
        return replace(self, order=tuple(name for name in dict.fromkeys(ids) if name in self.order))

    def steps(self) -> pl.DataFrame:
        """Each change with the saving that it adds, and the share of today's cost that is left."""
        rows = [(i.id, i.title, i.basis, *(i.saving or [None] * 3)) for i in self._changes]
        schema = dict.fromkeys(("id", "change", "basis"), pl.String())
        shares = dict.fromkeys(("low_share", "saving_share", "high_share"), pl.Float64())
        left = 1 - pl.col("saving_share").fill_null(0).cum_sum()
        cost = pl.lit(self.cost, pl.Float64)
        frame = pl.DataFrame(rows, {**schema, **shares}, orient="row")
        return frame.with_columns(left_share=left, per_million=left * cost)

    def _observed(self, item: Item) -> dict[str, float]:
        facts = next((one for one in self.pools if one.role == item.role), self.pools[0])
        return observed(item, facts, self.under_load)

    def results(self) -> dict[str, Any]:
        """The "verdict", "roadmap" and "ledger" of audit.json."""
        verdict = asdict(self.verdict) | {
            "wont_help": [asdict(entry) for entry in self.wont_help],
            "launch": [asdict(launch) for launch in self.launch],
            "release": self.release,
            "no_change": self.no_change,
        }
        roadmap = [asdict(i) | {"inputs": self._observed(i) | {**i.inputs}} for i in self.items]
        for row in roadmap:
            del row["in_turn"]
        return as_json({"verdict": verdict, "roadmap": roadmap, "ledger": asdict(self.ledger)})


def as_json(results: Mapping[str, Any]) -> dict[str, Any]:
    def plain(value: Any) -> Any:
        if isinstance(value, Range):
            return value._asdict()
        if isinstance(value, dict):
            return as_json(value)
        return [plain(entry) for entry in value] if isinstance(value, tuple | list) else value

    return {key: plain(value) for key, value in results.items()}


def diagnose(measured: Measurements) -> Diagnosis:
    """From the variant's own evidence alone."""
    pools = gather_facts(measured)
    main, ledger = pools[0], weighed_ledger(pools)
    found = [find_symptoms(facts, ledger) for facts in pools]
    symptoms = sorted((one for named in found for one in named.values()), key=lambda s: -s.weight)
    verdict = name_constraint(main, ledger, symptoms)
    if verdict.settle:
        verdict = replace(verdict, settle=verdict.settle.on_port(measured.port))
    today = today_of(measured)
    start = State(deployment_of(main))
    if today:
        start = State(today.deployment, today.workload, today.calibration)
    cases = [
        Case(one, ledger, named, verdict.constraint)
        for one, named in zip(pools, found, strict=True)
    ]
    starved = cases[0].shows("starved_load")
    search = Search(main, [] if starved else cases, start, next(iter(ranked(symptoms)), None))
    order = search.order()
    ruled_out = (_STARVED,) if starved else ()
    return Diagnosis(tuple(pools), ledger, tuple(symptoms), verdict, search, order, (), ruled_out)
