"""Predictions that were asked for: a change in the params, a stated load, a notebook's question."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from audit_lib.measure.compare import Match
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.setup import changed_deployment
from audit_lib.model.deployment import PHASES, TERMS, Deployment, Workers
from audit_lib.model.pool import Logged
from audit_lib.model.predict import Prediction, predict, why_not
from audit_lib.model.ranges import Range
from audit_lib.roadmap.facts import gather_facts
from audit_lib.roadmap.levers.case import worded
from audit_lib.roadmap.moves import Move, State, at_concurrency
from audit_lib.roadmap.results import ADVICE
from audit_lib.roadmap.today import stated_workload, today_of, workload_of

if TYPE_CHECKING:
    from audit_lib.roadmap.diagnosis import Diagnosis

_LOAD = ("concurrency", "input_tokens", "output_tokens")
_RANGED = ("output_tokens_per_s", "tpot_ms", "ttft_ms", "cost_per_million")


@dataclass(frozen=True)
class Forecast:
    """A change's saving by its base's evidence alone, which may be a loss; or why it has none."""

    saving: Range | None = None
    prediction: Prediction | None = None
    why_not: str = ""

    def results(self) -> dict[str, Any]:
        saving = self.saving and self.saving._asdict()
        return {"saving": saving, "why_not": self.why_not or None} | row_of(self.prediction)


def row_of(prediction: Prediction | None) -> dict[str, Any]:
    """A prediction as numbers, with the same keys when there is none. Costs are by output token."""

    def get(name: str) -> Any:
        return getattr(prediction, name, None)

    row = {key: getattr(get("workload"), key, None) for key in _LOAD}
    row["gpus"] = getattr(get("deployment"), "gpus", None)
    row |= {name: get(name) for name in ("batch", "held_by", "step_ms", "input_tokens_per_s")}
    row["gpu_seconds_per_million"] = get("gpu_seconds_per_million")
    for name in _RANGED:
        low, _, high = prediction.range_of(name) if prediction and get(name) else (None,) * 3
        row |= {name: get(name), f"low_{name}": low, f"high_{name}": high}
    return row | {
        f"{phase}_{term}_share": prediction and prediction.shares[phase, term]
        for phase in PHASES
        for term in TERMS
    }


def stated_points(measured: Measurements) -> list[dict[str, Any]]:
    """One prediction for each concurrency of the params' workload."""
    stated, today = measured.variant.workload, today_of(measured)
    rows = []
    for concurrency in (stated and stated.concurrency) or ():
        workload = stated_workload(measured, concurrency)
        found = None
        if today:
            workload = workload or at_concurrency(today.workload, concurrency)
            found = predict(today.deployment, workload, today.calibration)
        rows.append(row_of(found) | {"concurrency": concurrency})
    return rows


def forecast(base: Diagnosis, change: Measurements, compared: Match | None = None) -> Forecast:
    """At the base's operating point and the same offered load, or at the loads `compared`."""
    measured, start = base.pools[0].measured, base.search.start
    if compared and (workload := workload_of(gather_facts(measured, compared.base)[0])):
        start = replace(start, workload=workload)
    if start.workload is None:
        return Forecast(why_not=ADVICE("forecast.no_load"))
    applies = [name for name in base.order if name in change.variant.applies]
    moves, after = base.search.moves(applies), _deployment(start.deployment, measured, change)
    if after is None and not applies:
        return Forecast(why_not=_no_difference(start.deployment, measured, change))
    load = compared.other.concurrency if compared else None
    state = start
    for move in moves:
        # A traced gap or a cache's hits are not in the flags, so the items' own figures stay.
        beyond_flags = move.cuts or move.cache_hit or move.known or move.concurrency
        if move.priced and (after is None or beyond_flags):
            state = state.after(replace(move, concurrency=load) if load else move)
    if after and not (moves and all(move.cuts or move.known for move in moves)):
        state = state.after(Move(worded("measured_change", name=change.variant.name), after, load))
    if not state.moves:
        return Forecast(why_not=ADVICE("forecast.unpriced"))
    return _outcome(start, state)


def _no_difference(today: Deployment, base: Measurements, change: Measurements) -> str:
    """A count of GPUs alone says how many servers there are, and not how to resize one."""
    old, new = base.variant, change.variant
    if new.inherits_count or new.hardware.count == today.gpus or not today.main.settings.args:
        return ADVICE("forecast.no_difference")
    if (new.launch, new.model.layout) != (old.launch, old.model.layout):
        return ADVICE("forecast.too_few", count=new.hardware.count)
    pools = filter(None, (today.main, today.prefill))
    each = sum(pool.settings.gpus for pool in pools)
    return ADVICE("forecast.no_servers", count=new.hardware.count, each=each, pair=today.prefill)


def _outcome(start: State, state: State) -> Forecast:
    assert state.workload is not None
    saving = state.saving_since(start)
    why = None if saving else why_not(state.deployment, state.workload, state.calibration)
    modelled = not any(move.known for move in state.moves)
    return Forecast(saving, state.prediction if modelled else None, why or "")


def _deployment(today: Deployment, base: Measurements, change: Measurements) -> Deployment | None:
    """The change's servers without what they reported of themselves. None if they look the same."""
    own = change.setup.deployment if any(one.files for one in change.setup.servers) else None
    after = own or changed_deployment(base.setup, base.variant, change.variant)
    if after is None:
        return None
    accept_length = change.variant.model.accept_length or (not own and after.accept_length) or None
    after = replace(unreported(today, after), accept_length=accept_length)
    return None if replace(after, accept_length=today.accept_length) == today else after


def unreported(today: Deployment, after: Deployment) -> Deployment:
    """Servers that are launched as today keep their figures. The model gives those of the rest."""

    def workers(old: Workers | None, new: Workers) -> Workers:
        if old is None or today.gpu != after.gpu:
            return replace(new, logged=Logged())
        return replace(old, copies=new.copies).relaunched(new.settings)

    prefill = after.prefill and workers(today.prefill, after.prefill)
    return replace(after, main=workers(today.main, after.main), prefill=prefill)
