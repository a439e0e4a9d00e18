"""The scope of an engagement: its questions, its criteria, and what the hardware allows."""

from dataclasses import dataclass, replace

from audit_lib.measure.measurements import Measurements
from audit_lib.measure.scope import limits
from audit_lib.measure.scope.criteria import Criterion, acceptance, check_criteria, targets_met
from audit_lib.measure.scope.load import TargetLoad, target_load
from audit_lib.measure.scope.questions import SortedQuestion, research_gate, sort_question
from audit_lib.measure.setup import Setup
from audit_lib.model.memory import Memory, largest_batch, memory_fit
from audit_lib.model.pool import Pool
from audit_lib.words import Words

__all__ = ["Scope", "measure_scope"]

WORDS = Words(__file__)


@dataclass(frozen=True, kw_only=True)
class Scope:
    """`fits` is about the weights; `room` is how many requests of the load the KV pools hold.

    `memory` is of the decode pool, unless only the prefill pool is known or it does not fit.
    With `contradicted`, a measurement contradicts the set-up, and no floor is used.
    `unworkable` says why the planned layout could not start.
    """

    setup: Setup
    load: TargetLoad
    questions: tuple[SortedQuestion, ...]
    research_gate: str | None
    acceptance: str | None
    criteria: tuple[Criterion, ...]
    targets_met: bool | None
    fits: bool | None
    tightest: Pool | None
    memory: Memory | None
    room: int | None
    contradicted: bool
    unworkable: str | None

    @property
    def beyond_floor(self) -> list[Criterion]:
        return [criterion for criterion in self.criteria if criterion.beyond_floor]

    @property
    def short_of_kv(self) -> bool:
        return (
            bool(self.fits) and self.room is not None and self.room < (self.load.concurrency or 1)
        )


def measure_scope(measured: Measurements) -> Scope:
    setup, variant, points = _with_seen_pool(measured), measured.variant, measured.points
    load = target_load(variant, points)
    sized = [pool for pool in (setup.pool, setup.prefill_pool) if pool]
    tightest = min(sized, key=lambda pool: memory_fit(pool).fits, default=None)
    contradicted = limits.beats_floor(setup, points)
    if tightest and _ran_without_fitting(tightest, measured):
        tightest, contradicted = None, True
    unworkable = limits.unworkable(setup)
    tightest = None if unworkable else tightest
    memory = memory_fit(tightest) if tightest else None
    fits = memory.fits if memory else _seen_running(measured)
    best = {} if contradicted or unworkable else limits.limits(setup, load)
    found = check_criteria(measured, best)
    if fits is False:
        found = [replace(one, note=WORDS("notes.no_fit")) for one in found]
    questions = tuple(map(sort_question, variant.questions))
    met = targets_met(found)
    has_targets = any(criterion.target is not None for criterion in found)
    return Scope(
        setup=setup,
        load=load,
        questions=questions,
        research_gate=research_gate(questions),
        acceptance=acceptance(variant.targets, setup.hardware),
        criteria=tuple(found),
        targets_met=False if has_targets and met is None and fits is False else met,
        fits=fits,
        tightest=tightest,
        memory=memory,
        room=_room(setup, load) if memory else None,
        contradicted=contradicted,
        unworkable=unworkable,
    )


def _with_seen_pool(measured: Measurements) -> Setup:
    """Metrics give the KV pool's size where no start-up log does."""
    setup = measured.setup
    pool = setup.pool
    if pool is None or pool.logged.kv_tokens:
        return setup
    seen = measured.loads.at()[0].limits
    if not seen.pool_tokens:
        return setup
    tokens = seen.pool_tokens * max(1, seen.schedulers // pool.layout.schedulers)
    sized = replace(pool, logged=replace(pool.logged, kv_tokens=tokens))
    prefill = sized if setup.prefill_pool is pool else setup.prefill_pool
    return replace(setup, pool=sized, prefill_pool=prefill)


def _room(setup: Setup, load: TargetLoad) -> int | None:
    pools = limits.paid_pools(setup)
    pool = pools[0] if pools else setup.pool
    return largest_batch(pool, load.peak_context) if pool and load.context else None


def _ran_without_fitting(pool: Pool, measured: Measurements) -> bool:
    """Derived weights that do not fit, on hardware that served a load, show a wrong input."""
    derived = not pool.logged.weight_bytes
    return derived and not memory_fit(pool).fits and any(p.valid for p in measured.points)


def _seen_running(measured: Measurements) -> bool | None:
    """A server that made its KV pool, or served a load, has room for its weights."""
    pooled = any(server.logged.kv_tokens for server in measured.setup.servers)
    return True if pooled or any(point.valid for point in measured.points) else None
