"""Time in which the GPUs wait for a CPU: the server's, or the client's."""

from collections.abc import Iterator

from polars import col

from audit_lib.model.ranges import Range
from audit_lib.model.releases import Era
from audit_lib.roadmap import batching, captures, traced
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.ledger import output_loss, output_rates
from audit_lib.roadmap.results import Ledger, Level, Phase
from audit_lib.roadmap.symptoms import lines
from audit_lib.roadmap.symptoms.symptom import MATERIAL, NOTICEABLE, SYMPTOMS, Symptom, symptom
from audit_lib.roadmap.today import today_of

_EAGER_LOSS = 0.5  # Of a step outside graphs, where nothing measures it.
_STARVED, _STARVED_IN_LOG = 0.4, 0.25
_STALLED = 2  # Times the usual step.
_FEWEST_WINDOWS = 10
_SLOWER_WITH_SCHEMA = 1.15
_GAP_SYMPTOMS = {
    "scheduler_gaps": ("scheduler", "sync"),
    "copy_gaps": ("copy",),
    "grammar_gaps": ("grammar",),
    "garbage_gaps": ("gc",),
    "compile_gaps": ("compile",),
}


def starved_load(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """The load generator, not the server, set the throughput."""
    point = facts.point or next((one for one in facts.measured.points if one.client_limited), None)
    if point is None:
        return
    offered, held = point.concurrency or 0, point.achieved_concurrency
    unqueued = facts.steady and facts.steady.queued_share <= MATERIAL and point.origin != "log"
    if facts.steady and unqueued and point.tokens == "output" and facts.role == "unified":
        seen = sum(one.steady.in_flight for one in facts.workers if one.steady)
        held = seen if seen < _STARVED_IN_LOG * offered else held
    closed_loop = (point.requests or 0) >= offered and not point.request_rate
    starved = held and closed_loop and held < _STARVED * offered
    if starved or point.client_limited:
        figures = {"starved": starved, "offered": offered, "held": held, "load": point.load}
        settle = captures.several_clients(facts)
        yield symptom("starved_load", facts, 1, "low", figures, settle=settle)


def off_graph(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    activity, graphs = facts.activity, facts.limits.graphs
    passes = facts.scrape and not activity.timed and facts.scrape.off_graph_pass_share
    passes = passes if passes and facts.settings.device != "cpu" else None
    share = passes * _EAGER_LOSS if passes else activity.off_graph_share
    if share < MATERIAL:
        return
    loss, seen = batching.off_graph_loss(facts), bool(traced.parts_of(facts, "decode"))
    assumed = ledger.share("host", "decode") if seen else facts.weight * share * _eager_loss(facts)
    outside, inside = activity.usual_step(on_graph=False), activity.largest_on_graph
    deepep = facts.settings.all_to_all == "deepep" and facts.settings.word("deepep_mode")
    too_large = bool(graphs) and (activity.peak_batch or 0) > max(graphs)
    summed = None if too_large else summed_batch(facts)
    figures = {
        "passes": passes,
        "share": None if passes else share,
        "largest": max(graphs) if too_large else None,
        "peak": activity.peak_batch,
        "summed": summed,
        "summed_graph": max(graphs, default=None),
        "covered": graphs and not (too_large or summed or facts.on("disable_cuda_graph_padding")),
        "deepep": not graphs and (deepep == "normal" or facts.noticed("graphs_off_for_deepep")),
        "backend": facts.noticed("graphs_off_for_backend"),
        "unpadded": facts.on("disable_cuda_graph_padding"),
        "seen": seen,
        "measured": loss,
        "logged": activity.source == "log",
    }
    if loss and outside and inside:
        figures |= {"ms": outside.step_ms, "batch": outside.batch}
        figures |= {"graph_ms": inside.step_ms, "graph_batch": inside.batch}
    level: Level = "high" if loss and activity.source == "log" else "medium"
    weight = facts.weight * loss if loss else assumed
    fix = ("cuda_graph_batch",) if too_large else ("cuda_graphs",)
    if summed:
        fix = ("graphs_for_all_ranks",)
    elif graphs and not too_large:
        fix = ("graph_padding",) if figures["unpadded"] else ("find_eager_steps",)
    span = Range(weight / 2, weight, weight) if loss or facts.pool else None
    yield symptom("off_graph", facts, weight, level, figures, fix=fix, span=span)


def summed_batch(facts: Facts) -> float | None:
    """Early releases choose a graph by all the ranks' requests. Their sum, if it is too large."""
    summed = (facts.activity.peak_batch or 0) * facts.settings.attn_dp
    early = facts.release.era < Era.V0_5_2 and not facts.settings.all_to_all
    return summed if early and summed > max(facts.limits.graphs, default=summed) else None


def _eager_loss(facts: Facts) -> float:
    """Of a step outside graphs: by the model's step inside one, where it knows the hardware."""
    today, step = today_of(facts.measured), facts.activity.usual_step(on_graph=False)
    inside = today.step_ms(step.batch) if today and step and facts.pool else None
    return max(0, 1 - inside / step.step_ms) if inside and step else _EAGER_LOSS


def slow_output(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    points = [facts.point, *facts.beyond] if facts.point and facts.role != "prefill" else []
    worst = max(points, key=lambda point: output_loss(facts, point), default=None)
    if worst and (rates := output_rates(facts, worst)):
        slow = facts.noticed("slow_tokenizer")
        figures = {"load": worst.load, "made": rates[0], "received": rates[1], "slow": slow}
        weight, settle = output_loss(facts, worst), captures.several_clients(facts)
        level: Level = "medium" if slow else "low"
        yield symptom("slow_output", facts, weight, level, figures, settle=settle)


def host_gaps(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    shares = {
        phase: ledger.share("host", phase)
        for phase in facts.phases
        if traced.parts_of(facts, phase)
        and not (phase == "decode" and facts.activity.off_graph_share >= MATERIAL)
    }
    if not any(shares.values()) or not facts.timeline:
        return
    phase, causes = max(shares, key=shares.__getitem__), SYMPTOMS["host_gaps"]["causes"]
    waiting = traced.share(facts, phase, lambda parts: parts.waiting_ns["host"])
    level, doubt = traced.trust(facts)
    stacks = facts.timeline.quality.stack_capture
    figures = {
        "share": shares[phase] / ledger.share(phase=phase),
        "phase": phase,
        "cause": causes[max(causes, key=lambda name: traced.gap_share(facts, phase, name))],
        "waiting": waiting if waiting >= NOTICEABLE else None,
        "doubt": doubt or None,
        "stacks": stacks,
    }
    fix = ("cuda_graphs",) if phase == "decode" and traced.eager(facts, phase) else ()
    weight, settle = sum(shares.values()), captures.trace(facts)
    level = "low" if stacks else level
    yield symptom("host_gaps", facts, weight, level, figures, settle=settle, fix=fix)


def gap_cost(facts: Facts, ledger: Ledger, name: str) -> tuple[float, Phase]:
    """What one symptom's gaps take of the whole cost, in the phase that loses most to them."""
    within = {phase: traced.gap_share(facts, phase, *_GAP_SYMPTOMS[name]) for phase in facts.phases}
    return max(
        (min(share * ledger.share(phase=phase), ledger.share("host", phase)), phase)
        for phase, share in within.items()
    )


def gaps_by_cause(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """The traced gaps that have a fix of their own."""
    for name, causes in _GAP_SYMPTOMS.items() if facts.timeline else ():
        weight, phase = gap_cost(facts, ledger, name)
        if weight >= NOTICEABLE:
            figures = {"share": traced.gap_share(facts, phase, *causes), "phase": phase}
            excess = Range(1, 1, 1).times(weight / ledger.share("host", phase))
            fields = {"terms": ((phase, "host"),), "excess": excess}
            yield symptom(name, facts, weight, traced.trust(facts)[0], figures, **fields)


def stalls(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """Runs of decode steps, with no prefill among them, far slower than others of their size.

    Under DP attention or PD, a wait for another rank or for requests would look the same.
    """
    if facts.role != "unified" or lines.figure(facts, col("rank").n_unique()) != 1:
        return
    read = ("decode", "running", "accept_length", "tokens_per_s", "on_graph", "busy_s")
    if (logged := lines.judged(facts, *read)) is None:
        return
    step = col("running") * col("accept_length").fill_null(1) / col("tokens_per_s")
    steady = col("running") >= 0.8 * col("running").shift()
    alike = ("on_graph", col("running").log(1.5).round())
    windows = (
        logged.filter(col("decode"), col("decode").shift(), steady, col("tokens_per_s") > 0)
        .with_columns(times=step / step.median().over(alike))
        .filter(col("running").len().over(alike) >= _FEWEST_WINDOWS, col("running") > 0)
        .filter(col("times") >= _STALLED)
    )
    lost = windows.select((col("busy_s") * (1 - 1 / col("times"))).sum()).item()
    if facts.episode and (share := lost / facts.episode.whole.duration_s) >= NOTICEABLE:
        figures = {"stalls": windows.height, "seconds": lost, "share": share}
        settle = captures.named("garbage_log")
        yield symptom("stalls", facts, facts.weight * share, "low", figures, settle=settle)


def slow_grammar(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    cost = facts.measured.traffic.schema_cost if facts.measured.traffic else None
    if facts.role == "prefill" or not (cost and cost.beyond_noise):
        return
    if cost.tpot_ms > _SLOWER_WITH_SCHEMA * cost.plain_tpot_ms:
        decode = facts.weight * facts.activity.decode_share
        weight = decode * (1 - cost.plain_tpot_ms / cost.tpot_ms)
        figures = {"ms": cost.tpot_ms, "plain_ms": cost.plain_tpot_ms}
        yield symptom("slow_grammar", facts, weight, "medium", figures)
