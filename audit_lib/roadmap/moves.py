"""A change as the model takes it, and the deployment after a series of changes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

from audit_lib.model import recipes
from audit_lib.model.calibrate import Calibration
from audit_lib.model.deployment import Deployment, Phase, Term, Workload
from audit_lib.model.predict import Prediction, fits, predict
from audit_lib.model.ranges import Range
from audit_lib.model.recipes.edit import Edit, Refused, running
from audit_lib.model.saving import saving
from audit_lib.model.settings import Role
from audit_lib.roadmap.results import Item

_LOW, _EXPECTED, _HIGH = range(3)
NOTHING = Range(0, 0, 0)


@dataclass(frozen=True, eq=False)
class Move:
    """One way to pull a lever. `item` has its words and flags, and no price yet.

    The model prices `deployment`, at another `concurrency` if one is given. What arithmetic cannot
    give is stated beside it: the share of each term that `cuts` remove, and the `cache_hit`
    afterwards. A `known` saving takes the model's place, and without `priced` none is given.
    A move that is `warranted` is offered even where nothing can price it. With `both_pools`, the
    item's flags are for the prefill and the decode servers.
    """

    item: Item
    deployment: Deployment
    concurrency: float | None = None
    cuts: Mapping[tuple[Phase, Term], Range] = field(default_factory=dict)
    cache_hit: Range | None = None
    known: Range | None = None
    priced: bool = True
    warranted: bool = False
    both_pools: bool = False


@dataclass(frozen=True, eq=False)
class State:
    """The deployment and its load after `moves`. Without a `workload`, nothing is predicted."""

    deployment: Deployment
    workload: Workload | None = None
    calibration: Calibration | None = None
    moves: tuple[Move, ...] = ()

    def after(self, move: Move) -> State:
        if move.known or self.workload is None:
            return replace(self, moves=(*self.moves, move))
        workload = at_concurrency(self.workload, move.concurrency or self.workload.concurrency)
        return State(move.deployment, workload, self.calibration, (*self.moves, move))

    @cached_property
    def prediction(self) -> Prediction | None:
        return predict(*self._modelled(), self.calibration) if self.workload else None

    @property
    def fits(self) -> bool:
        """False only where the GPUs' memory is known to be too small."""
        return self.workload is None or fits(*self._modelled(), self.calibration)

    def with_room(self, role: Role, edit: Edit | Refused | Deployment) -> Deployment | Refused:
        """The edited deployment, with the cap and graphs that its new batch needs.

        A limit that binds today is left as it is, since lifting that is another lever's saving,
        unless the edit has to choose that limit anew.
        """
        if isinstance(edit, Refused):
            return edit
        after = edit.applied(self.deployment) if isinstance(edit, Edit) else edit
        before, now = self.prediction, replace(self, deployment=after).prediction
        if not (before and now and self.workload) or role == "prefill":
            return after
        settings, batch = after.main.settings, math.ceil(now.batch)
        capped = now.held_by == "cap" and before.held_by != "cap"
        if capped:
            schedulers = settings.attn_dp * settings.replicas * after.main.copies
            batch = math.ceil(min(self.workload.concurrency, now.capacity or math.inf) / schedulers)
        covers = before.on_graph or settings.attn_dp != running(self.deployment, role).attn_dp
        if covers and (capped or not now.on_graph):
            roomier = recipes.batch(after, role, batch)
        elif capped:
            cap = {"--max-running-requests": batch * settings.attn_dp}
            roomier = recipes.flags(after, role, cap)
        else:
            return after
        return roomier.applied(after) if isinstance(roomier, Edit) else after

    def _modelled(self, bound: int = _EXPECTED, since: int = 0) -> tuple[Deployment, Workload]:
        """With the assumptions of the moves from `since` on at one bound of their ranges."""
        assert self.workload is not None
        scales, hit = dict(self.deployment.scales), self.workload.cache_hit
        for index, move in enumerate(self.moves):
            at = bound if index >= since else _EXPECTED
            for term, cut in move.cuts.items():
                scales[term] = scales.get(term, 1) * (1 - cut[at])
            hit = max(hit, move.cache_hit[at]) if move.cache_hit else hit
        if scales == self.deployment.scales:
            return self.deployment, replace(self.workload, cache_hit=hit)
        return replace(self.deployment, scales=scales), replace(self.workload, cache_hit=hit)

    def saving_since(self, earlier: State) -> Range | None:
        """The share of an earlier state's cost per token that the moves since then remove."""
        since = len(earlier.moves)
        known = [move.known for move in self.moves[since:] if move.known]
        modelled = [move for move in self.moves[since:] if not move.known]
        found = self._modelled_saving(earlier, modelled) if modelled else NOTHING
        return compounded(found, *known) if found else None

    def _modelled_saving(self, earlier: State, moves: list[Move]) -> Range | None:
        if earlier.workload is None:
            return None
        before, load = earlier._modelled()

        def at(bound: int) -> Range | None:
            after, load_after = self._modelled(bound, len(earlier.moves))
            return saving(before, after, load, self.calibration, load_after)

        middle = at(_EXPECTED)
        if middle is None or not any(move.cuts or move.cache_hit for move in moves):
            return middle
        low, high = at(_LOW) or middle, at(_HIGH) or middle
        return Range(
            min(low.low, middle.expected), middle.expected, max(high.high, middle.expected)
        )


def at_concurrency(workload: Workload, concurrency: float) -> Workload:
    """A benchmark keeps its number of requests for each place in flight."""
    requests = workload.requests and round(workload.requests * concurrency / workload.concurrency)
    return replace(workload, concurrency=concurrency, requests=requests)


def compounded(*savings: Range) -> Range:
    """What savings come to when each is a share of the cost that the others leave."""
    return Range(*(1 - math.prod(1 - one for one in bound) for bound in zip(*savings, strict=True)))
