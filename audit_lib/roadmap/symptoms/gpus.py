"""What the GPUs spend their time on, by traces, expert counts, telemetry and the hardware floor."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from polars import col

from audit_lib.measure.experts.capture import recorder_capture
from audit_lib.measure.kernel_classes import COMMUNICATION, LABELS
from audit_lib.model.deployment import PHASES, Term
from audit_lib.model.ranges import Range
from audit_lib.roadmap import captures, floors, traced
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.results import Cause, Ledger, Level, Phase
from audit_lib.roadmap.symptoms import expected
from audit_lib.roadmap.symptoms.conditions import circumstances
from audit_lib.roadmap.symptoms.symptom import MATERIAL, Symptom, lowest, symptom
from audit_lib.roadmap.symptoms.traffic import SMALL_BATCH

if TYPE_CHECKING:
    from audit_lib.measure.kernels.result import ClassTime

_USUAL_TRANSFER = 0.1  # A sharded model always spends this much on transfers.
_PCIE_LOSS = 0.21
_CLASSES: dict[str, Term] = {"moe_gemm": "experts", "attention": "attention"}
_BUSY_PCT = 50
_FEWEST_SAMPLES = 5
# Under its ordinary power cap, a busy GPU runs at about 80% to 90% of its top clock.
_SLOW_CLOCK, _BEHIND_THE_REST = 0.7, 0.85
_OFTEN_HOT = 0.1
_HOT_CLOCK = 0.7  # Assumed where throttling is reported without the clock.
_FOLLOWS_CLOCK = Range(0.3, 0.6, 1)  # Memory traffic does not follow it.


def _traced(facts: Facts, ledger: Ledger, cause: Cause) -> tuple[float, Phase, dict[str, Any]]:
    """A cause's share of the whole cost, and its share of the phase that it takes most from."""
    shares = {phase: ledger.share(cause, phase) for phase in facts.phases}
    phase = max(shares, key=shares.__getitem__)
    within = shares[phase] and shares[phase] / ledger.share(phase=phase)
    figures = {"share": within, "phase": phase, "doubt": traced.trust(facts)[1] or None}
    return sum(shares.values()), phase, figures


def exposed_transfer(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    share, phase, figures = _traced(facts, ledger, "communication")
    if not share:
        return
    split = traced.split_waiting(facts, phase)
    figures |= {"whole": share, "split": split}
    level, share = (traced.trust(facts)[0], share) if split else (lowest("low"), share / 2)
    weight = share if share > 2 * _USUAL_TRANSFER else 2 * (share - _USUAL_TRANSFER)
    terms = tuple((one, "communication") for one in PHASES if ledger.share("communication", one))
    fields = {"settle": captures.trace(facts), "terms": terms, "excess": Range(1, 1, 1)}
    if weight > 0:
        yield symptom("exposed_transfer", facts, weight, level, figures, **fields)


def slow_links(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """Without a trace, tensor parallelism over PCIe is a suspect and no more."""
    layout = facts.measured.setup.layout
    tp = facts.settings.tp if facts.settings.args or not layout else layout.tp
    if circumstances(facts)["pcie"] and tp > 2 and not facts.timeline:
        weight, settle = facts.weight * _PCIE_LOSS * facts.activity.timed, captures.trace(facts)
        yield symptom("slow_links", facts, weight, "low", {"tp": tp}, settle=settle)


def uneven_experts(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    share, phase, figures = _traced(facts, ledger, "expert_imbalance")
    experts = facts.measured.experts
    if not share or (experts and experts.applies is False):
        return
    if not (experts and experts.gpu_imbalance):
        settings = facts.settings if facts.settings.args else None
        settle = recorder_capture(settings, captures.WORDS["expert_counts.why"])
        yield symptom("uneven_experts", facts, share / 2, "low", figures, settle=settle)
        return
    figures |= {"imbalance": experts.gpu_imbalance, "split": traced.split_waiting(facts, phase)}
    if figures["split"]:
        # Small batches make ranks wait by chance, which no placement cures.
        most = sum(ledger.share(phase=name) * part.high for name, part in experts.lost.items())
        yield symptom("uneven_experts", facts, min(share, most), traced.trust(facts)[0], figures)
    else:
        settle = captures.trace(facts)
        yield symptom("uneven_experts", facts, share, "medium", figures, settle=settle)


def slow_kernels(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """Kernel time beyond what counts as near the floor. Prefill's is `prefill_heavy` instead."""
    _, phase, figures = _traced(facts, ledger, "kernels")
    work, floor = ledger.share("kernels", phase), floors.floor_share(facts, phase)
    if not work or (phase == "prefill" and facts.activity.timed):
        return
    kernels, whole = traced.kernels_of(facts, phase), ledger.share(phase=phase)
    classes = kernels.classes.values() if kernels else ()
    top = next((one for one in classes if one.name not in COMMUNICATION), None)
    figures |= {"top": LABELS[top.name], "top_share": top.step_share} if top else {}
    level, settle, weight = lowest("low"), captures.named("model_config"), work / 4
    if floor:
        least = floor[0] * whole
        figures["times"] = (work + least) / least
        level, settle = traced.trust(facts)[0], captures.trace(facts)
        weight = work + least - least / floors.NEAR
    # So few requests cannot keep any kernel near its limit.
    few = (facts.activity.batch or SMALL_BATCH) < SMALL_BATCH
    name, weight = "slow_kernels", min(weight, MATERIAL) if few else weight
    fields: dict[str, Any] = {"settle": settle}
    if phase == "prefill":
        figures["prefill"], fields["constraint"] = whole, "prefill"
    elif top and top.name == "attention" and top.share >= 0.5 and top.bound != "latency":
        name, weight = "heavy_attention", (top.step_share or 0) * whole / 2 if floor else weight
    if weight > 0:
        yield symptom(name, facts, weight, level, figures, **fields)


def above_limit(
    facts: Facts, ledger: Ledger, name: str
) -> Iterator[tuple[float, Phase, ClassTime]]:
    """For each traced phase, a kind of kernel's time above its limit, as a share of the cost."""
    for phase in (one for one in PHASES if one in facts.phases):
        kernels = traced.kernels_of(facts, phase)
        one = kernels.classes.get(name) if kernels else None
        if one and one.headroom_share:
            yield one.headroom_share * ledger.share(phase=phase), phase, one


def slow_classes(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """The kinds of kernel that have a choice of backend, where they run far below their limit."""
    for name, term in _CLASSES.items():
        found = [
            (weight, phase, one.step_share, one.roof_share or 1)
            for weight, phase, one in above_limit(facts, ledger, name)
            if one.step_share and (one.roof_share or 1) < floors.NEAR
        ]
        if found and max(found)[0] >= MATERIAL:
            weight, phase, share, roof = max(found)
            figures = {"share": share, "phase": phase, "roof": roof}
            fields = {"terms": ((phase, term),), "excess": Range(1, 1, 1).times(1 - roof)}
            yield symptom(f"slow_{term}", facts, weight, traced.trust(facts)[0], figures, **fields)


def slow_clocks(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """The GPUs of a server work in step, so the slowest sets the pace of all."""
    use = facts.measured.serving.gpus
    if use is None or (facts.role == "prefill" and facts.weight < 1):
        return
    clock, busy = col("sm_clock_mhz"), col("utilisation_pct").fill_null(100) >= _BUSY_PCT
    devices = (
        use.samples.filter("loaded", busy)
        .group_by("device", maintain_order=True)
        .agg(
            samples=clock.len(),
            clock=clock.mean(),
            top=col("max_sm_clock_mhz").max().fill_null(clock.max()),
            hot=col("overheated").mean().fill_null(0),
            capped=col("throttled").mean().fill_null(0),
            temperature=col("temperature_c").max(),
        )
        .filter(col("samples") >= _FEWEST_SAMPLES)
        .with_columns(
            pace=(col("clock") / col("top").max()).fill_null(1 - col("hot") * (1 - _HOT_CLOCK)),
            behind=(col("clock") < _BEHIND_THE_REST * col("clock").median()).fill_null(False),
            top=col("top").max(),
        )
    )
    slow = devices.filter((col("hot") >= _OFTEN_HOT) | (col("pace") < _SLOW_CLOCK) | col("behind"))
    if slow.is_empty():
        return
    worst = slow.sort("pace").row(0, named=True)
    figures = worst | {"slow": slow.height, "devices": devices.height, "hot": worst["hot"] or None}
    figures["capped"] = worst["capped"] if worst["capped"] > worst["hot"] else None
    span = _FOLLOWS_CLOCK.times((1 - worst["pace"]) * (1 - facts.activity.idle_share))
    level: Level = "medium" if worst["clock"] else "low"
    fields = {"span": span, "settle": captures.named("clocks")}
    yield symptom("slow_clocks", facts, span.expected, level, figures, **fields)


def below_the_model(facts: Facts, ledger: Ledger, found: Sequence[Symptom]) -> Iterator[Symptom]:
    """Far slower than this hardware should be, for no reason that the evidence gives."""
    short = None if facts.timeline else expected.shortfall(facts, ledger, PHASES)
    explained = sum(one.weight for one in found if one.standing == "fault" and one.slows_steps)
    if short is None or short.weight < MATERIAL or explained >= short.weight / 2:
        return
    known = circumstances(facts)
    if known["spans_nodes"] and not (known.get("nccl_rdma") or known.get("nccl_nvlink_fabric")):
        name, settle = "slow_network", captures.named("network")
    else:
        name, settle = "below_the_model", captures.trace(facts)
    in_prefill = short.weight if short.phase == "prefill" else 0
    fields = {"settle": settle, "in_prefill": in_prefill}
    yield symptom(name, facts, short.weight, "low", short.figures, **fields)


def near_floor(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    phase = max(facts.phases, key=lambda one: ledger.share(phase=one))
    floor = floors.floor_share(facts, phase)
    if floor and floor[0] >= floors.NEAR and ledger.overall:
        figures = {"phase": phase, "share": floor[0], "seen": facts.timeline}
        level: Level = traced.trust(facts)[0] if facts.timeline else "medium"
        settle = None if facts.timeline else captures.trace(facts)
        yield symptom("near_floor", facts, MATERIAL, level, figures, settle=settle)
