"""A trace's account of prefill and decode, in the ledger's terms."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from audit_lib.model.deployment import Term
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.results import ADVICE, Cause, Level, Phase

if TYPE_CHECKING:
    from audit_lib.measure.kernels.result import PhaseKernels
    from audit_lib.measure.timeline import result

_STEPS: dict[Phase, tuple[str, ...]] = {
    "prefill": ("prefill", "mixed"),
    "decode": ("decode", "verify", "draft"),
    "all": (),
}


def _phases(facts: Facts, phase: Phase) -> list[result.Phase]:
    found = facts.timeline.phases if facts.timeline and phase in facts.phases else {}
    return [found[name] for name in _STEPS[phase] if name in found and found[name].parts.total_ns]


def parts_of(facts: Facts, phase: Phase) -> list[result.Parts]:
    return [one.parts for one in _phases(facts, phase)]


def main_step(facts: Facts, phase: Phase) -> result.Phase | None:
    return max(_phases(facts, phase), key=lambda one: one.parts.total_ns, default=None)


def kernels_of(facts: Facts, phase: Phase) -> PhaseKernels | None:
    step, kernels = main_step(facts, phase), facts.measured.kernels
    return kernels.phases.get(step.name) if step and kernels else None


def _serving_ns(parts: result.Parts) -> int:
    return parts.total_ns - parts.idle_ns["profiler"] - parts.idle_ns["no_request"]


def share(facts: Facts, phase: Phase, time_ns: Callable[[result.Parts], int]) -> float:
    """Of the phase's time, less what the profiler itself took."""
    parts = parts_of(facts, phase)
    total = sum(map(_serving_ns, parts))
    return sum(map(time_ns, parts)) / total if total else 0


def gap_share(facts: Facts, phase: Phase, *causes: str) -> float:
    return share(facts, phase, lambda parts: sum(parts.idle_ns[cause] for cause in causes))


def split_waiting(facts: Facts, phase: Phase) -> bool:
    """Whether several ranks' traces told waiting from transfer."""
    return share(facts, phase, lambda parts: parts.transfer_ns - parts.unsplit_ns) > 0


def eager(facts: Facts, phase: Phase) -> bool:
    step = main_step(facts, phase)
    return step is not None and step.graph_step_share is not None and step.graph_step_share < 0.5


def trust(facts: Facts) -> tuple[Level, str]:
    """How far the trace can be believed, and why no further."""
    quality = facts.timeline.quality if facts.timeline else None
    if quality is None or quality.confidence == "high":
        return "high", ""
    return quality.confidence, quality.doubts[0].reason


def terms(facts: Facts, phase: Phase) -> dict[Term, float]:
    """Each of the model's terms as a share of the phase. Waiting for experts is their time."""
    if not parts_of(facts, phase):
        return {}
    kernels = kernels_of(facts, phase)
    found: dict[Term, float] = {
        "host": share(facts, phase, lambda parts: parts.host_ns),
        "communication": share(facts, phase, lambda parts: parts.transfer_ns + parts.unsplit_ns),
        "experts": share(facts, phase, lambda parts: parts.moe_ns + parts.waiting_ns["experts"]),
        "attention": kernels.step_share("attention") if kernels else 0,
    }
    return found | {"dense": max(0, 1 - sum(found.values()))}


def losses(facts: Facts, phase: Phase, host_known: bool) -> Iterator[tuple[Cause, float, str]]:
    """With `host_known`, unprofiled steps have already priced the gaps of eager decode."""
    host = share(facts, phase, lambda parts: parts.host_ns)
    scale = 1.0
    if host_known and eager(facts, phase):
        scale, host = 1 / max(1 - host, 1e-9), 0
    yield "host", host, ADVICE("ledger.traced_host")
    waiting = share(facts, phase, lambda parts: parts.waiting_ns["experts"])
    yield "expert_imbalance", scale * waiting, ADVICE("ledger.traced_experts")
    unsplit = share(facts, phase, lambda parts: parts.unsplit_ns)
    # A pipeline stage waits for its neighbour inside a receive, which is no transfer.
    doubts = facts.timeline.quality.doubts if facts.timeline else ()
    bubbles = unsplit if any(doubt.id == "pipeline_stages" for doubt in doubts) else 0
    exposed = share(facts, phase, lambda parts: parts.transfer_ns) + unsplit - bubbles
    alone = ADVICE("ledger.traced_collectives")
    note = ADVICE("ledger.traced_transfer") if split_waiting(facts, phase) else alone
    yield "communication", scale * exposed, note
    unknown = share(facts, phase, _unknown_ns) + bubbles
    yield "unexplained", scale * unknown, ADVICE("ledger.traced_unknown")
    copies = share(facts, phase, lambda parts: parts.copy_ns)
    yield "unexplained", scale * copies, ADVICE("ledger.traced_copies")


def _unknown_ns(parts: result.Parts) -> int:
    return parts.idle_ns["unknown"] + parts.waiting_ns["work"] + parts.waiting_ns["unknown"]


def phase_weights(facts: Facts) -> tuple[dict[Phase, float], bool]:
    """By the traffic's token counts where they are known, else by the trace's own mix."""
    times = {phase: float(sum(map(_serving_ns, parts_of(facts, phase)))) for phase in _STEPS}
    prefill, decode = main_step(facts, "prefill"), main_step(facts, "decode")
    lengths, weighed = request_lengths(facts), False
    if lengths and prefill and prefill.tokens and decode and decode.batch_size:
        new_tokens = lengths[0] * (1 - (facts.cache_hit or 0))
        decode_ns = (decode.step_ns or 0) * times["decode"] / max(1, _serving_ns(decode.parts))
        made = decode.batch_size * (facts.activity.accept_length or 1)
        times = {
            "prefill": new_tokens * (prefill.step_ns or 0) / prefill.tokens,
            "decode": lengths[1] * decode_ns / made,
        }
        weighed = True
    total = sum(times.values())
    return {phase: time / total for phase, time in times.items() if time}, weighed


def request_lengths(facts: Facts) -> tuple[float, float] | None:
    """Mean input and output tokens of a request."""
    point, traffic = facts.point, facts.measured.traffic
    workload = facts.measured.variant.workload
    if point and point.mean_input_tokens and point.mean_output_tokens:
        return point.mean_input_tokens, point.mean_output_tokens
    shape = traffic and (traffic.reproduced or traffic.production)
    if shape and shape.output:
        return shape.input.mean, shape.output.mean
    if workload and workload.input_tokens and workload.output_tokens:
        return workload.input_tokens, workload.output_tokens
    return None
