"""Where the cost goes: the run's time by phase, then each phase by cause.

A phase gives up its measured losses first. What is left is work, which the hardware floor splits
further. Whatever no evidence accounts for stays unexplained.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal

from audit_lib.measure.cost import cost_per_million, gpu_seconds_per_million
from audit_lib.measure.loads import client_token_ms, in_flight
from audit_lib.measure.points import Point
from audit_lib.model.deployment import TERMS
from audit_lib.model.predict import Prediction
from audit_lib.roadmap import batching, floors, traced
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.results import ADVICE, CAUSES, Basis, Cause, Ledger, Part, Phase
from audit_lib.roadmap.today import today_of

_SLOWER_CLIENT = 0.7
_ROUNDING = 1e-6
_SPREAD = 1.4  # Batches that differ less than this show no slope.
_Share = tuple[Cause, float, Basis, str]


def weighed_ledger(servers: Sequence[Facts]) -> Ledger:
    """Its parts add up to 1 even without `overall`: a trace's own mix then weighs the phases."""
    main = servers[0]
    parts = _in_order(
        replace(p, share=p.share * one.weight) for one in servers for p in _parts(one)
    )
    overall = bool(parts) and (not main.timeline or phase_weights(main)[1])
    point, price = main.logged_point or main.point, main.measured.setup.price
    if point is None or not overall:
        return Ledger(parts, overall)
    return Ledger(
        parts,
        overall,
        cost_per_million(point.gpus, price, point.rate())
        or gpu_seconds_per_million(point.gpus, point.rate()),
        main.measured.variant.currency if price else "GPU-seconds",
        point.tokens,
        point.load if main.logged_point else ADVICE("ledger.whole_run", load=point.load),
    )


def published(ledger: Ledger, facts: Facts) -> Ledger:
    """Without weights for the phases, each phase stands alone."""
    if ledger.overall:
        return _with_quiet_hours(_with_usual_terms(ledger, facts), facts)
    parts = [replace(p, share=p.share / ledger.share(phase=p.phase)) for p in ledger.parts]
    return replace(ledger, parts=tuple(parts))


def _with_usual_terms(ledger: Ledger, facts: Facts) -> Ledger:
    """Without a trace, the model's terms for a usual server of this kind explain what they can.

    What this server takes beyond them stays unexplained. No symptom rests on these parts.
    """
    today = today_of(facts.measured)
    own, usual = today and today.prediction, today and today.usual
    if not (own and usual):
        return ledger
    parts = []
    for part in ledger.parts:
        left = part.share
        untraced = not traced.parts_of(facts, part.phase)
        if part.cause == "unexplained" and part.phase != "all" and untraced:
            for cause, share in _usual_terms(ledger, part.phase, usual, own):
                taken = min(left, max(0, share))
                note = ADVICE(f"ledger.usual_{cause}")
                parts.append(Part(part.phase, cause, taken, "modelled", note))
                left -= taken
        parts.append(replace(part, share=left))
    return replace(ledger, parts=_in_order(parts))


def _usual_terms(
    ledger: Ledger, phase: Literal["prefill", "decode"], usual: Prediction, own: Prediction
) -> Iterator[tuple[Cause, float]]:
    """As shares of today's cost, less what the ledger has already counted for each."""
    scale = usual.gpu_seconds_per_million / own.gpu_seconds_per_million
    scale *= 1 - ledger.share("no_demand", "all")
    shares = {term: usual.shares[phase, term] * scale for term in TERMS}
    host, sent = shares.pop("host"), shares.pop("communication")
    counted: tuple[Cause, ...] = ("floor", "underfilled", "expert_imbalance", "repeated_prefill")
    kernels = sum(shares.values()) - sum(ledger.share(cause, phase) for cause in counted)
    yield "kernels", kernels
    yield "communication", sent + min(0, kernels)
    yield "host", 0 if ledger.share("host", phase) else host


def _in_order(parts: Iterable[Part]) -> tuple[Part, ...]:
    found = (part for part in parts if part.share > 1e-9)
    return tuple(sorted(found, key=lambda part: list(CAUSES).index(part.cause)))


def _with_quiet_hours(ledger: Ledger, facts: Facts) -> Ledger:
    """The busiest stretch's parts at their own cost per token, and what the other hours add."""
    if not (facts.off_peak and facts.server and facts.server.overall):
        return ledger
    parts = [replace(part, share=part.share * (1 - facts.off_peak)) for part in ledger.parts]
    busiest = sum(part.share for part in parts if part.cause == "no_demand")
    idle = min(facts.off_peak, max(0, facts.server.overall.idle_share - busiest))
    quiet = (
        Part("all", "no_demand", idle, "measured", ADVICE("ledger.idle_off_peak")),
        Part(
            "all", "underfilled", facts.off_peak - idle, "measured", ADVICE("ledger.light_off_peak")
        ),
    )
    return replace(ledger, parts=_in_order([*parts, *quiet]))


def phase_weights(facts: Facts) -> tuple[dict[Phase, float], bool]:
    """Each phase's share of the time, and whether that is the traffic's own."""
    activity = facts.activity
    if activity.timed:
        prefill, decode = activity.prefill_share, activity.decode_share
        shares: dict[Phase, float] = {"prefill": prefill, "decode": decode}
        return {phase: share for phase, share in shares.items() if phase in facts.phases}, True
    return traced.phase_weights(facts) if facts.timeline else ({}, False)


def _parts(facts: Facts) -> Iterator[Part]:
    weights, _ = phase_weights(facts)
    if not weights and not (facts.point and facts.point.rate()):
        return
    for phase, weight in weights.items():
        for cause, share, basis, note in _split(facts, phase) if weight else ():
            inferred = basis == "measured" and facts.activity.source != "log"
            basis = "modelled" if inferred and facts.activity.timed else basis
            yield Part(phase, cause, weight * share, basis, note)
    neither: Phase = "all" if facts.role == "unified" else facts.role
    idle = facts.activity.idle_share
    # Where a client never pauses, idle schedulers do not show a lack of traffic.
    point = facts.point if facts.point and facts.point.origin == "benchmark" else None
    client = point.concurrency if point and not point.request_rate else None
    yield Part(neither, "no_demand", idle, "measured", ADVICE("ledger.idle", client=client))
    rest = 1 - idle - sum(weights.values())
    yield Part("all", "unexplained", rest, "not estimated", ADVICE("ledger.no_phase"))


def _split(facts: Facts, phase: Phase) -> Iterator[_Share]:
    """Shares of one phase, which add up to 1."""
    left = 1.0
    taken: dict[Cause, _Share] = {}
    for cause, share, basis, note in _losses(facts, phase):
        part = left * min(1, max(0, share))
        left -= part
        _, before, basis, note = taken.get(cause, (cause, 0, basis, note))
        if part:
            taken[cause] = cause, before + part, basis, note
    useful = 1 - (taken["repeated_prefill"][1] if "repeated_prefill" in taken else 0)
    for cause, share, basis, note in _work(facts, phase, left, useful):
        taken[cause] = cause, share + (taken[cause][1] if cause in taken else 0), basis, note
    yield from taken.values()


def _losses(facts: Facts, phase: Phase) -> Iterator[_Share]:
    """Each share is of what the losses before it left."""
    activity = facts.activity
    eager = batching.off_graph_loss(facts) if phase == "decode" else None
    if phase == "prefill":
        yield "repeated_prefill", missed_prefixes(facts), "modelled", ADVICE("ledger.prefixes")
        yield "repeated_prefill", _recomputed(facts), "modelled", ADVICE("ledger.retractions")
    elif eager:
        part = eager / max(activity.decode_share, eager)
        yield "host", part, "modelled", ADVICE("ledger.off_graph")
    if phase == "decode" and activity.source != "log" and facts.point:
        yield "host", output_loss(facts, facts.point), "modelled", ADVICE("ledger.slow_client")
    left = 1.0
    for cause, share, note in traced.losses(facts, phase, host_known=bool(eager)):
        yield cause, share / left if left > 0 else 0, "measured", note
        left -= share
    experts = facts.measured.experts
    if experts and experts.applies and phase != "all" and not traced.split_waiting(facts, phase):
        lost = experts.lost.get(phase)
        note = ADVICE("ledger.experts")
        yield "expert_imbalance", lost.expected if lost else 0, "modelled", note


def _work(facts: Facts, phase: Phase, work: float, useful: float) -> Iterator[_Share]:
    floor = floors.floor_share(facts, phase)
    if floor:
        today, fullest = (min(work, share * useful) for share in floor)
        yield "floor", fullest, "modelled", ADVICE("ledger.floor")
        yield "underfilled", today - fullest, "modelled", ADVICE("ledger.small_floor")
        work -= today
    elif phase == "decode" and (share := _underfilled(facts)):
        yield "underfilled", work * share, "modelled", ADVICE("ledger.small_batch")
        work *= 1 - share
    if traced.parts_of(facts, phase):
        note = ADVICE("ledger.kernels" if floor else "ledger.kernels_and_floor")
        yield "kernels", work, "measured", note
    else:
        yield "unexplained", work, "not estimated", ADVICE("ledger.untraced", phase=phase)


def _underfilled(facts: Facts) -> float:
    batch = facts.activity.batch
    sizes = [step.batch for step in facts.activity.curve]
    if not (batch and sizes and max(sizes) >= _SPREAD * min(sizes)):
        return 0
    limited = facts.fits and batching.limit_met(facts) != "pool"
    factor = min(batching.FURTHEST, facts.fits / batch if facts.fits and limited else 2)
    return batching.batch_saving(facts, factor) if factor > 1 else 0


def missed_prefixes(facts: Facts) -> float:
    """The share of prefilled tokens that a perfect cache would have spared."""
    ideal, achieved = facts.ideal_hit, facts.cache_hit
    if ideal is None or achieved is None or achieved >= ideal - _ROUNDING:
        return 0
    return (ideal - achieved) / (1 - achieved)


def _recomputed(facts: Facts) -> float:
    load = facts.episode and facts.episode.whole
    if not (load and load.retracted_tokens and load.tokens_per_prefill and facts.server):
        return 0
    passes = load.prefill_passes * max(1, facts.server.ranks_logged)
    return load.retracted_tokens / (passes * load.tokens_per_prefill) if passes else 0


def output_rates(facts: Facts, point: Point) -> tuple[float, float] | None:
    """Tokens/s made and received while decoding, when the client gets far fewer."""
    token_ms, offered = client_token_ms(point), in_flight(point, facts.limits)
    if not (token_ms and offered) or point.origin in ("log", "metrics"):
        return None
    # A client may time chunks, which hold several tokens: take its fastest reading.
    chunk = (point.accept_length or 1) * (facts.settings.positive("stream_interval") or 1)
    token_ms = min(token_ms, (point.itl.p50 or token_ms * chunk) / chunk)
    running = min(offered, facts.limits.cap or offered) * facts.limits.schedulers
    made = point.scheduler_tokens_per_s
    activity = facts.activity
    if point is facts.point and activity.source == "log" and activity.batch and activity.token_ms:
        if facts.queued:
            return None  # A scheduler with a queue is not waiting for its output to be sent.
        running = activity.batch * facts.limits.schedulers
        made = running * 1000 / activity.token_ms if point.itl.p50 else made
    received = max(running * 1000 / token_ms, point.output_tokens_per_s or 0)
    return (made, received) if made and received < _SLOWER_CLIENT * made else None


def output_loss(facts: Facts, point: Point) -> float:
    rates = output_rates(facts, point)
    return 1 - rates[1] / rates[0] if rates else 0
