"""Fit the model to one deployment's own measurements, term by term.

A few factors are fitted to all the loads at once: for each phase its fixed cost, its work and its
launch time; then the size of the pools, the spread of lengths and the acceptance of drafts. Each
stays near the model's own value unless the measurements say otherwise. A trace then sets how a
phase divides, and what is left is kept for each load, so that a measured load is reproduced.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

from audit_lib.model.calibration import Calibration, Place, Residual
from audit_lib.model.constants import FITTED, Constants
from audit_lib.model.deployment import PHASES, TERMS, Deployment, Phase, Term, Workload
from audit_lib.model.flow import Flow, Loop, loop
from audit_lib.model.least_squares import Vector, least_squares
from audit_lib.model.memory import memory_fit
from audit_lib.model.server import Server, request_tokens, server_of
from audit_lib.model.steps import Curve, work_share

__all__ = ["Calibration", "Observation", "calibrate"]

_T = TypeVar("_T")

# How far each factor is expected to stray, and each kind of figure to be missed, as logs.
_STRAY = {
    "all": 0.25,
    "decode_latency": 0.25,
    "decode_work": 0.25,
    "decode_launch": 0.4,
    "prefill_work": 0.3,
    "prefill_launch": 0.4,
    "room": 0.25,
    "acceptance": 0.1,
}
_CURVE_STRAY = 4.0
_MISS = {"rate": 0.04, "tpot": 0.08, "ttft": 0.4, "step": 0.04, "share": 0.15, "batch": 0.05}
_OFF_GRAPH_MISS = 0.04
# Equal lengths, lengths within a fifth, lengths from nothing to twice the mean, and chat traffic.
_SPREADS = (0.0, 0.15, 1.0, 3.0)
# A drain that was logged on both sides of the largest graph can tell these apart too.
_BETWEEN = (0.4, 0.7, 1.7)
# What another spread than the likeliest must gain in the fit's loss.
_UNLIKELY = 2.0
_MOST_LOADS, _MOST_STEPS = 8, 12
# Our estimate of the memory left for the pools is good to this share of a GPU, as a rule.
_MEMORY_DOUBT = 0.04
_QUEUED = 0.85


@dataclass(frozen=True)
class Observation:
    """One measured load. Latencies are means, and `batch` is one scheduler's running requests.

    `steps` are (batch, ms, on a graph, share of the time) from a log, `itl_ms` is the median gap
    between streamed tokens, and `traced` gives each term's share of its phase.
    """

    workload: Workload
    output_tokens_per_s: float | None = None
    tpot_ms: float | None = None
    itl_ms: float | None = None
    ttft_ms: float | None = None
    batch: float | None = None
    accept_length: float | None = None
    prefill_share: float | None = None
    decode_share: float | None = None
    steps: Sequence[tuple[float, float, bool, float]] = ()
    prefill_pass_tokens: float | None = None
    traced: Mapping[tuple[Phase, Term], float] = field(default_factory=dict)

    @property
    def timed(self) -> bool:
        return bool(self.output_tokens_per_s or self.tpot_ms or self.itl_ms or self.steps)


def calibrate(
    deployment: Deployment, observations: Sequence[Observation], constants: Constants = FITTED
) -> Calibration:
    """Observations that say nothing about speed still give their trace and accept length."""
    seen = [o for o in observations if o.workload.concurrency > 0]
    timed = sorted((o for o in seen if o.timed), key=lambda o: o.workload.concurrency)
    start = _start(deployment, seen, timed, constants)
    timed = [o for o in timed if isinstance(loop(deployment, o.workload, start), Loop)]
    fitted = _fit(deployment, _thinned(timed, _MOST_LOADS), start) if timed else start
    for traced in (o for o in seen if o.traced):
        fitted = _divided_as_traced(deployment, traced, fitted)
    loads = [(found, o) for o in timed if (found := _loop(deployment, o, fitted))]
    return replace(fitted, anchors=_anchors(loads))


def _loop(deployment: Deployment, o: Observation, calibration: Calibration) -> Loop | None:
    found = loop(deployment, o.workload, calibration)
    return None if isinstance(found, str) else found


def _thinned(items: Sequence[_T], most: int) -> list[_T]:
    return [items[round(i)] for i in np.linspace(0, len(items) - 1, min(most, len(items)))]


def _running(deployment: Deployment, o: Observation) -> tuple[float, float]:
    """One scheduler's offered requests, and its running ones as logged or by Little's law."""
    main = server_of(deployment, deployment.main)
    schedulers = deployment.main.copies * main.settings.replicas * main.ranks
    offered = o.workload.concurrency / schedulers
    decoding = o.output_tokens_per_s and o.tpot_ms and o.output_tokens_per_s * o.tpot_ms / 1e3
    return offered, min(offered, main.cap, o.batch or (decoding or math.inf) / schedulers)


def _start(
    deployment: Deployment,
    seen: Sequence[Observation],
    timed: Sequence[Observation],
    constants: Constants,
) -> Calibration:
    server = server_of(deployment, deployment.main)
    start = Calibration(constants, deployment)
    accepted = [o.accept_length for o in seen if o.accept_length] or [deployment.accept_length or 0]
    if server.draft_steps and (mean := sum(accepted) / len(accepted)):
        chances = np.linspace(0.001, 1, 1000)
        lengths = [server.accept_length(constants, float(chance)) for chance in chances]
        start = replace(start, acceptance=float(np.interp(mean, lengths, chances)))
    if not timed:
        return start
    if not server.pool:
        on_graph = any(step[2] for o in timed for step in o.steps)
        on_graph |= any(_running(deployment, o)[1] <= server.largest_graph for o in timed)
        return replace(start, curve=_curve(deployment, timed, start), seen_on_graph=on_graph)
    # What was measured did fit, whatever the arithmetic says.
    held = [(max(1.0, _running(deployment, o)[1] / 2), o.workload) for o in timed]
    start = replace(start, extra_bytes=_bytes_short(server, held))
    if deployment.prefill:
        front, prompts = server_of(deployment, deployment.prefill), [(1.0, w) for _, w in held]
        return replace(start, prefill_extra_bytes=_bytes_short(front, prompts))
    return start


def _bytes_short(server: Server, held: Sequence[tuple[float, Workload]]) -> float:
    """What our estimate of the memory lacks to hold these requests, unless a log gave the pool."""
    if not server.pool or (server.logged.kv_tokens and not server.pool_was_limited):
        return 0.0
    tokens = max(requests * request_tokens(server, workload) for requests, workload in held)
    memory = memory_fit(server.pool)
    needed = memory.weight_bytes + 1.01 * tokens * memory.kv_bytes_per_token
    return max(0.0, needed - memory.budget_bytes)


def _curve(deployment: Deployment, timed: Sequence[Observation], start: Calibration) -> Curve:
    """A first guess, in which half of the busiest step is fixed and a tenth of the time prefill."""
    server, o = server_of(deployment, deployment.main), timed[-1]
    batch = max(1.0, _running(deployment, o)[1] * server.ranks)
    replicas = deployment.main.copies * server.settings.replicas
    token_ms = o.tpot_ms or o.itl_ms
    if o.output_tokens_per_s:
        token_ms = batch * replicas * 1e3 / o.output_tokens_per_s
    accepted = server.accept_length(start.constants, start.acceptance)
    step_s = (token_ms * accepted if token_ms else max(step[1] for step in o.steps)) / 1e3
    request_s = step_s / accepted * max(1.0, o.workload.output_tokens) / batch
    prompt = max(1.0, o.workload.input_tokens * (1 - o.workload.cache_hit))
    off_graph = batch / server.ranks > server.largest_graph
    launch_s = step_s if off_graph else 0.0 if server.settings.device == "cpu" else 3 * step_s
    step_s /= 3 if off_graph else 1
    working = work_share(o.prefill_pass_tokens or min(prompt, server.pass_tokens))
    token_s = (o.prefill_share or 0.1) * request_s / prompt * working
    return Curve(step_s / 2, step_s / 2 / batch, token_s, launch_s)


def _misses(found: Loop, o: Observation) -> list[float]:
    """Each figure's log error, over the error expected of it."""
    flow, side = found.flow(Residual()), found.main
    pairs = [
        ("rate", flow.requests_per_s * max(1.0, o.workload.output_tokens), o.output_tokens_per_s),
        ("tpot", flow.token_s * 1e3, o.tpot_ms),
        ("ttft", (flow.service_s + flow.queue_s) * 1e3, o.ttft_ms),
        ("share", sum(flow.prefill), o.prefill_share),
        ("batch", flow.running / side.server.ranks, o.batch),
    ]
    if not o.steps and not side.server.draft_steps:
        pairs.append(("step", flow.step_s * 1e3, o.itl_ms))
    misses = [math.log(max(ours, 1e-9) / true) / _MISS[kind] for kind, ours, true in pairs if true]
    steps = _thinned(sorted(step for step in o.steps if step[1] > 0), _MOST_STEPS)
    for batch, ms, on_graph, _ in steps:
        ours = sum(side.step(batch * side.server.ranks, on_graph)) * 1e3
        misses.append(math.log(ours / ms) / _MISS["step"])
    # A benchmark's drain brings its batch back inside the graphs.
    if o.workload.requests and (decoding := sum(share for *_, share in o.steps)):
        off_graph = sum(share for _, _, on_graph, share in o.steps if not on_graph) / decoding
        misses.append((flow.off_graph - off_graph) / _OFF_GRAPH_MISS)
    return misses


def _fit(deployment: Deployment, timed: Sequence[Observation], start: Calibration) -> Calibration:
    """The best fit from each way in which the lengths and the pools could explain the loads."""
    server = server_of(deployment, deployment.main)
    stray = np.array(list(_STRAY.values())) * (_CURVE_STRAY if start.curve else 1)
    spare_share = 1.0
    if server.pool and not server.logged.kv_tokens:
        memory = memory_fit(server.pool, start.extra_bytes)
        spare_share = (memory.budget_bytes - memory.weight_bytes) / server.pool.memory_bytes
    stray[-2] = max(_STRAY["room"], min(1.0, _MEMORY_DOUBT / max(spare_share, 1e-3)))
    stray[-1] = _STRAY["acceptance"] if server.draft_steps and not start.acceptance else 0.0

    def tuned(given: Calibration, x: Vector) -> Calibration:
        both, latency, work, launch, prefill, passes, room, kept = np.exp(x * stray).tolist()
        # A curve states a pass's launch time in tokens, so it follows the time of a token.
        passes *= both * prefill if given.curve else 1
        return replace(
            given,
            decode=replace(given.decode, latency=both * latency, work=both * work, launch=launch),
            prefill=replace(
                given.prefill, latency=both * latency, work=both * prefill, launch=passes
            ),
            room=room,
            acceptance=min(1.0, kept * server.acceptance(given.constants))
            if stray[-1]
            else given.acceptance,
        )

    sizes = [len(_misses(found, o)) for o in timed if (found := _loop(deployment, o, start))]

    def residuals(given: Calibration) -> Callable[[Vector], Vector]:
        def of(x: Vector) -> Vector:
            trial, misses = tuned(given, x), []
            for o, size in zip(timed, sizes, strict=True):
                found = _loop(deployment, o, trial)
                misses += _misses(found, o) if found else [100.0] * size
            # The loads of one sweep share their errors, so many count for little more than few.
            return np.concatenate([np.array(misses) / len(timed) ** 0.25, x])

        return of

    trials, spreads = [], _spread_starts(timed)
    for given, room in _pool_starts(deployment, timed, start):
        x: Vector = np.zeros(len(stray))
        x[-2] = math.log(room) / stray[-2]
        for spread in spreads:
            shaped = replace(given, length_spread=spread)
            cost, solved = least_squares(residuals(shaped), x, rounds=2)
            trials.append((cost + _UNLIKELY * (spread != spreads[0]), solved, shaped))
    _, x, best = min(trials, key=lambda trial: trial[0])
    return _room_as_memory(deployment, tuned(best, least_squares(residuals(best), x, 6)[1]))


def _spread_starts(timed: Sequence[Observation]) -> Sequence[float]:
    """The likeliest first. The mean of lengths that vary is seldom a round number.

    Only a benchmark drains, and only its latencies can show that prompts came in waves.
    """
    equal, close, *wide = _SPREADS
    round_ = all(0 in (o.workload.output_tokens % 8, o.workload.output_tokens % 50) for o in timed)
    narrow = [equal, close] if round_ else [close, equal]
    if any(o.workload.requests and len({step[2] for step in o.steps}) > 1 for o in timed):
        return [*narrow, *_BETWEEN, *wide]
    if any(o.workload.requests for o in timed):
        return [*narrow, *wide] if any(o.ttft_ms or o.tpot_ms for o in timed) else narrow[:1]
    return narrow if any(o.ttft_ms and not o.steps for o in timed) else [close]


def _pool_starts(
    deployment: Deployment, timed: Sequence[Observation], start: Calibration
) -> list[tuple[Calibration, float]]:
    """As derived, and, if requests seem to have queued below the cap, just as large as they ran."""
    server, starts = server_of(deployment, deployment.main), [(start, 1.0)]
    o = max(timed, key=lambda o: _running(deployment, o)[1] * request_tokens(server, o.workload))
    queued = any(
        running < _QUEUED * min(offered, server.cap)
        for offered, running in (_running(deployment, each) for each in timed)
    )
    found, running = _loop(deployment, o, start), max(1.0, _running(deployment, o)[1])
    assert found is not None
    pooled = found.main.pooled / server.ranks
    if pooled < running or (queued and pooled < math.inf):
        starts.append((start, 1.02 * running / pooled))
    elif queued and not deployment.prefill:
        tokens = 1.02 * running * request_tokens(server, o.workload)
        starts.append((replace(start, kv_tokens=tokens), 1.0))
    return starts


def _room_as_memory(deployment: Deployment, fitted: Calibration) -> Calibration:
    """Where no log gave the pool's size, it is our estimate of the spare memory that was off."""
    server = server_of(deployment, deployment.main)
    if not server.pool or server.logged.kv_tokens or server.settings.positive("max_total_tokens"):
        return fitted
    memory = memory_fit(server.pool, fitted.extra_bytes)
    spare = memory.budget_bytes - memory.weight_bytes
    most = 2 * _MEMORY_DOUBT * server.pool.memory_bytes
    more = max(-most, min(most, (fitted.room - 1) * spare))
    room = fitted.room * spare / (spare + more)
    return replace(fitted, extra_bytes=fitted.extra_bytes + more, room=room)


def _divided_as_traced(deployment: Deployment, o: Observation, fitted: Calibration) -> Calibration:
    """Each phase keeps its time, and divides it as the trace does."""
    for phase in PHASES:
        shares = np.array([o.traced.get((phase, term), 0.0) for term in TERMS])
        found = _loop(deployment, o, fitted)
        if found is None or not (total := sum(getattr(found.flow(Residual()), phase))):
            continue
        # The host's share depends on the GPU's, so this takes a few rounds to settle.
        for _ in range(8 if shares.any() else 0):
            if (found := _loop(deployment, o, fitted)) is None:
                break
            ours, pace = np.array(getattr(found.flow(Residual()), phase)), getattr(fitted, phase)
            priced = ours > 0
            wanted = np.maximum(shares / (shares[priced].sum() or 1), 1e-3) * total
            factors = np.where(priced, wanted / np.where(priced, ours, 1), 1.0) * pace.terms
            pace = replace(pace, terms=tuple(factors.tolist()))
            fitted = replace(fitted, traced=True, **{phase: pace})
    return fitted


def _anchors(loads: Sequence[tuple[Loop, Observation]]) -> tuple[tuple[Place, Residual], ...]:
    """A TTFT that is mostly queue does not show how long a prompt itself takes. The others do."""
    anchors, direct, queued = [], [], {}
    for index, (found, o) in enumerate(loads):
        anchors.append((found.place, own := _residual(found, o)))
        flow = found.flow(own)
        if flow.queue_s > flow.service_s > 0:
            queued[index] = flow
        elif o.ttft_ms:
            direct.append(anchors[-1])
    known = Calibration(anchors=tuple(direct))
    for index, flow in queued.items() if direct else ():
        place, own = anchors[index]
        ttft_s = flow.service_s * own.service + flow.queue_s * own.queue
        service = min(known.residual(place).service, ttft_s / 2 / flow.service_s)
        queue = (ttft_s - service * flow.service_s) / flow.queue_s
        anchors[index] = place, own._replace(service=service, queue=queue)
    return tuple(anchors)


def _residual(found: Loop, o: Observation) -> Residual:
    """Logged steps pin decode, and a logged share pins prefill. The rest goes to what is free."""
    side, residual = found.main, Residual()
    steps = [step for step in o.steps if step[1] > 0 and step[3] > 0]
    if steps:
        logs = [
            share * math.log(ms / 1e3 / sum(side.step(batch * side.server.ranks, on_graph)))
            for batch, ms, on_graph, share in steps
        ]
        residual = Residual(decode=math.exp(sum(logs) / sum(step[3] for step in steps)))
    wanted = o.output_tokens_per_s and o.output_tokens_per_s / max(1.0, o.workload.output_tokens)

    def slower(flow: Flow) -> float:
        """How much longer a request took than the model says."""
        if wanted:
            return flow.requests_per_s / wanted
        return o.tpot_ms / 1e3 / flow.token_s if o.tpot_ms and flow.token_s and not steps else 1.0

    for _ in range(6):
        flow = found.flow(residual)
        factor, prefilling = slower(flow), sum(flow.prefill)
        pinned = o.prefill_share and prefilling and factor * o.prefill_share / prefilling
        residual = residual._replace(
            prefill=_bounded(residual.prefill * (pinned or (1.0 if steps else factor))),
            decode=residual.decode if steps else _bounded(residual.decode * factor),
        )
    flow = found.flow(residual)
    ttft = o.ttft_ms / 1e3 / (flow.service_s + flow.queue_s or 1) if o.ttft_ms else 1.0
    stretch = slower(flow)
    return residual._replace(
        stretch=stretch,
        tpot=o.tpot_ms / 1e3 / flow.token_s if o.tpot_ms and flow.token_s else 1.0,
        service=ttft,
        queue=ttft if flow.queue_s and o.ttft_ms else stretch,
    )


def _bounded(factor: float) -> float:
    return max(0.01, min(100.0, factor))
