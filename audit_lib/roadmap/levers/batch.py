"""Changes that let more requests run together: the cap, and the room for their KV cache."""

import math
from dataclasses import replace

from audit_lib.measure.loads import in_flight
from audit_lib.model import recipes
from audit_lib.model.gpus import GIB
from audit_lib.model.recipes import Edit, Refused
from audit_lib.roadmap import batching
from audit_lib.roadmap.levers.case import Advice, Case
from audit_lib.roadmap.moves import Move, State
from audit_lib.units import number, percent

_GROWTHS = (1.25, 1.5, 2, 3, 4, 6, 8, 16)
_POOL_FILL = 0.95
_HALF_FULL = 0.5
_RESERVE_GIB = 8
# SGLang's own default reserves this much for each token of a prefill chunk.
_RESERVE_A_TOKEN = 1.5 * 2**20
_HIGHEST_FRACTION = 0.92
_LONG_CONTEXT = 65_536


def _load_that_waits(case: Case, state: State) -> float | None:
    """The requests that a larger batch could take in.

    Where none wait at the operating point, heavier loads that only queued count, up to twice it.
    """
    if state.workload is None:
        return None
    facts, load = case.facts, state.workload.concurrency
    heavier = [
        (in_flight(one, facts.limits) or 0) * facts.limits.schedulers for one in facts.beyond
    ]
    if case.shows("capped", least=0.03) and not batching.limit_met(facts):
        heavier.append(math.inf)  # The sweep ends at the cap, with throughput still rising.
    if facts.measured.variant.targets.concurrency:
        return load
    return max(load, min(batching.FURTHEST * _todays_load(case, load), max(heavier, default=0)))


def _todays_load(case: Case, otherwise: float) -> float:
    return (case.facts.activity.batch or 0) * case.facts.limits.schedulers or otherwise


def max_running_requests(case: Case, state: State) -> Advice:
    facts, now = case.facts, state.prediction
    symptom = case.shows("capped", least=0.03) or case.symptoms.get("default_speculative_cap")
    cap = facts.limits.cap if not state.moves else None
    cap = cap or (now and now.held_by == "cap" and round(now.batch)) or None
    cap = cap or case.running(state).cap_per_rank or facts.limits.cap
    if case.role == "prefill" or not cap or "state_pool_full" in case.symptoms:
        return
    if not (symptom or (now and now.held_by == "cap")):
        return
    load, settings = _load_that_waits(case, state), case.running(state)
    schedulers = settings.attn_dp * settings.replicas * state.deployment.main.copies
    fits = now.capacity / schedulers if now and now.capacity else facts.fits
    wanted = max(load / schedulers, _GROWTHS[0] * cap) if load else math.inf
    most = min(wanted, _POOL_FILL * (fits or math.inf))
    if most < batching.WORTHWHILE_GROWTH * cap:
        yield case.refusal("max_running_requests", "no_room", fits=number(round(fits or 0)))
        return
    if not (now and state.deployment.model and state.deployment.gpu):
        most = min(most, batching.FURTHEST * cap)
    sizes = sorted({math.ceil(min(most, cap * growth)) for growth in _GROWTHS} - {*range(cap + 1)})
    for size in sizes if now else sizes[-1:]:
        edit = recipes.batch(state.deployment, case.role, size)
        # The recipe rounds the cap up to a batch that the layout can run.
        after = (
            replace(state, deployment=edit.applied(state.deployment))
            if isinstance(edit, Edit)
            else state
        )
        allowed = max(size, case.running(after).cap_per_rank or 0)
        for advice in case.offer("max_running_requests", state, edit, size=allowed, now=cap):
            yield (
                _at_load(advice, state, load and min(load, size * schedulers))
                if isinstance(advice, Move)
                else advice
            )


def _at_load(move: Move, state: State, load: float | None) -> Move:
    heavier = load and state.workload and load > state.workload.concurrency
    return replace(move, concurrency=load) if heavier else move


def kv_pool(case: Case, state: State) -> Advice:
    facts, now, settings = case.facts, state.prediction, case.running(state)
    full = case.shows("pool_full", least=0.03) or case.points_to("kv_pool")
    seen_roomy = not state.moves and (facts.activity.peak_kv_share or 1) < _HALF_FULL
    modelled = now and now.held_by == "kv_pool" and not seen_roomy
    if not (full or modelled) or facts.noticed("out_of_memory"):
        return
    limit, pool = settings.positive("max_total_tokens"), facts.limits.pool_tokens
    edits: list[tuple[str, Edit | Refused, dict[str, object]]] = []
    if limit and (pool or limit) >= _POOL_FILL * limit:
        edit = recipes.flags(state.deployment, case.role, {"--max-total-tokens": 2 * limit})
        edits.append(("kv_pool.token_limit", edit, {"now": f"{limit:,}"}))
    elif settings.device != "cpu" and (fraction := settings.mem_fraction):
        highest = _highest_fraction(case, state, fraction)
        if highest <= fraction and facts.logged.free_bytes and not state.moves:
            yield case.refusal("kv_pool", "no_room", free=number(facts.logged.free_bytes / GIB))
        for higher in sorted({round((fraction + highest) / 2, 2), highest}):
            if higher > fraction + 0.005:
                edit = recipes.memory_fraction(state.deployment, case.role, higher)
                edits.append(
                    ("kv_pool", edit, {"fraction": percent(higher), "now": percent(fraction)})
                )
    load = _load_that_waits(case, state)
    for lever, edit, values in edits:
        for advice in case.offer(lever, state, state.with_room(case.role, edit), **values):
            yield _at_load(advice, state, load) if isinstance(advice, Move) else advice


def _highest_fraction(case: Case, state: State, fraction: float) -> float:
    """The memory fraction that still leaves a prefill pass its working memory."""
    settings, gpu = case.running(state), state.deployment.gpu
    logged = state.deployment.workers(case.role).logged
    chunk = (settings.positive("chunked_prefill_size") or 0) * settings.attn_dp
    reserve = max(_RESERVE_GIB * GIB, _RESERVE_A_TOKEN * chunk)
    total = gpu.memory_gib * GIB if gpu else None
    if not total and logged.kv_tokens and logged.kv_bytes_per_token:
        held = logged.kv_tokens * logged.kv_bytes_per_token + (logged.weight_bytes or 0)
        total = held / fraction
    if not total or (case.facts.logged.free_bytes and not logged.free_bytes):
        return fraction  # What the server measured as free no longer holds after other changes.
    # Without the server's own figure, graphs and communication buffers take as much again.
    free = logged.free_bytes or (1 - fraction) * total - _RESERVE_GIB * GIB
    return math.floor(100 * min(_HIGHEST_FRACTION, fraction + (free - reserve) / total)) / 100


def admission_control(case: Case, state: State) -> Advice:
    facts, symptom = case.facts, case.shows("pool_full")
    now = state.deployment.workers(case.role).settings.args.get("schedule_conservativeness") or 1
    retracts = facts.activity.retractions or facts.activity.source == "none"
    costly = case.ledger.share("repeated_prefill") >= 0.05
    if (
        symptom
        and retracts
        and (costly or symptom.confidence == "low")
        and isinstance(now, float | int)
    ):
        flags = {"--schedule-conservativeness": round(1.3 * now, 2)}
        edit = recipes.flags(state.deployment, case.role, flags)
        if isinstance(edit, Edit):
            move = case.move("admission_control", state, edit)
            yield replace(move, priced=False, warranted=True)


def shorter_context(case: Case, state: State) -> Advice:
    tokens = case.facts.activity.request_tokens
    if case.shows("pool_full", "heavy_attention") and tokens and tokens >= _LONG_CONTEXT:
        move = case.move("shorter_context", state, None, tokens=number(round(tokens)))
        yield replace(move, priced=False, warranted=True)
