"""Did a change save what was predicted? The prediction comes from its base's evidence alone."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from audit_lib.measure.compare import MARGIN, Comparison, Difference, Match, compare
from audit_lib.measure.compare.differences import CACHE_HITS
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.points import TargetCheck, check_targets
from audit_lib.model.releases import key_of
from audit_lib.params import BASELINE
from audit_lib.params.scope import Targets
from audit_lib.roadmap.forecast import Forecast, forecast
from audit_lib.roadmap.mix import MixChange, mix_change
from audit_lib.roadmap.results import ADVICE, Item, Range

if TYPE_CHECKING:
    from audit_lib.roadmap.diagnosis import Diagnosis
    from audit_lib.roadmap.study import Study

Outcome = Literal["confirmed", "refuted", "inconclusive"]

_SETTINGS = ("flag", "feature")
# Setting a flag on the left makes SGLang derive new values for those on the right.
# Source: `server_args.py` (0.4.10 to 0.5.9) and `arg_groups/*_hook.py` (1.0.1).
_GRAPHS = r".*cuda_graph.*|mem_fraction_static"
_FOLLOWS = {
    r".*cuda_graph.*|chunked_prefill_size": _GRAPHS,
    r"max_running_requests": rf"{_GRAPHS}|.*micro_batch_size",
    r"moe_a2a_backend|enable_deepep_moe": rf"{_GRAPHS}|ep_size|deepep.*|.*shared_experts_fusion",
    r"enable_dp_attention|attn_dp_size": rf"{_GRAPHS}|.*dp_.*|chunked_prefill_size|schedule_cons.*",
    r"speculative_.*": rf"{_GRAPHS}|speculative_.*|max_running_requests|.*overlap_schedule"
    r"|enable_mixed_chunk",
    r"enable_eplb|init_expert_location": r"expert_distribution.*|ep_dispatch_algorithm|eplb_.*",
    r"disable_radix_cache": r".*radix.*|.*prefix_cache",
}


@dataclass(frozen=True)
class Proof:
    """Savings are shares of the base's cost per token; below zero, cost rose."""

    outcome: Outcome
    reason: str
    predicted: Range | None = None
    measured: float | None = None
    measured_low: float | None = None
    measured_high: float | None = None


@dataclass(frozen=True, eq=False)
class Review:
    """A change, with one comparison for each workload, the main one first.

    One that never `ran` has no evidence beyond the model's config, and is only predicted.
    """

    name: str
    based_on: str
    comparisons: tuple[Comparison, ...]
    proof: Proof
    predicted: Forecast
    mix: MixChange | None = None
    ran: bool = True

    @property
    def balance(self) -> str:
        """Where a change that wins one phase and loses the other starts to pay."""
        return self.mix.balance if self.mix else ""


def review(study: Study, name: str) -> Review:
    return study.review(name)


def reviewed(study: Study, name: str) -> Review:
    variant = study.variants[name]
    based_on = variant.based_on or BASELINE
    base, changed, diagnosis = study.measured(based_on), study.measured(name), study.own(based_on)
    comparisons = compare_variants(base, changed)
    first = comparisons[0] if comparisons else None
    tested = forecast(diagnosis, changed, first.headline) if first else None
    predicted = forecast(diagnosis, changed)
    proof = prove(diagnosis, variant.applies, first, variant.targets, (tested or predicted).saving)
    ran = any(file.kind != "model_config" for file in changed.evidence.files)
    return Review(name, based_on, comparisons, proof, predicted, mix_change(base, changed), ran)


def compare_variants(base: Measurements, other: Measurements) -> tuple[Comparison, ...]:
    known = []
    for name, before, after in (
        ("GPU", base.setup.gpu_name, other.setup.gpu_name),
        ("SGLang version", base.variant.sglang_version, other.variant.sglang_version),
    ):
        if before and after and before != after:
            known.append(
                Difference("hardware" if name == "GPU" else "release", name, before, after, True)
            )
    old, new = (one.variant.hardware.price_per_gpu_hour for one in (base, other))
    if old and new and old != new:
        known.append(Difference("hardware", ADVICE("proof.price"), f"{old:g}", f"{new:g}", True))
    return compare(
        base.points,
        other.points,
        other.variant.targets,
        new / old if old and new else None,
        known,
        declared=bool(other.variant.applies),
    )


def prove(
    base: Diagnosis,
    applies: Sequence[str],
    comparison: Comparison | None,
    targets: Targets,
    predicted: Range | None,
    only_these_flags: bool = False,
) -> Proof:
    """`predicted` is the saving for the flags that were run. `only_these_flags` says that the
    launch commands are known to differ by the items alone."""
    items = [item for item in base.items if item.id in applies]
    if comparison is None or not comparison.headline.prices_tokens:
        return Proof("inconclusive", ADVICE("proof.unmeasured"), predicted)
    result = comparison.headline
    savings = [ratio and 1 - 1 / ratio for ratio in (result.ratio, result.low, result.high)]
    doubts = [*_unpredicted(base, applies, predicted), *confounds(items, comparison)]
    if not only_these_flags:
        doubts += _other_flags(items, comparison)
    if doubts:
        return Proof("inconclusive", f"{_change_in_cost(result)} {doubts[0]}", predicted, *savings)
    outcome, reason = _judge(result, predicted, targets)
    return Proof(outcome, f"{_change_in_cost(result)} {reason}", predicted, *savings)


def _change_in_cost(result: Match) -> str:
    saving = 1 - 1 / result.ratio
    return ADVICE(
        "proof.moved",
        tokens=result.base.tokens,
        way="fell" if saving >= 0 else "rose",
        share=abs(saving),
        load=result.load,
        noise="" if result.standing in ("ahead", "behind") else ADVICE("proof.noise"),
    )


def _unpredicted(base: Diagnosis, applies: Sequence[str], predicted: Range | None) -> Iterator[str]:
    ids = [item.id for item in base.items]
    offered = ", ".join(ids) or ADVICE("proof.none_offered")
    if not (applies or predicted):
        yield ADVICE("proof.no_item", offered=offered)
    elif absent := [one for one in applies if one not in ids]:
        yield ADVICE("proof.absent", absent=absent, offered=offered)


def confounds(items: Sequence[Item], comparison: Comparison) -> Iterator[str]:
    """More cache hits are the very purpose of some items, such as routing by prefix."""
    meant = [CACHE_HITS for item in items if item.constraint in ("prefill", "kv_memory")]
    if names := [d.name for d in comparison.differences if d.confounds and d.name not in meant]:
        yield ADVICE("proof.confounded", names=", ".join(names))
    result = comparison.headline
    if result.base.request_rate and result.standing in ("parity", "unclear"):
        yield ADVICE("proof.fixed_rate")


def _other_flags(items: Sequence[Item], comparison: Comparison) -> Iterator[str]:
    base, other = comparison.headline.base.settings, comparison.headline.other.settings
    changed = [one.name for one in comparison.differences if one.kind in _SETTINGS]
    own = [key_of(flag) for item in items for flag in (*item.set_flags, *item.remove_flags)]
    if not (base and other and own):
        return
    derived = [then for first, then in _FOLLOWS.items() if any(re.fullmatch(first, k) for k in own)]
    expected = "|".join([*map(re.escape, own), *derived])
    extra = [k for k in changed if k.split(".")[0] in other.args and not re.fullmatch(expected, k)]
    if not any(re.fullmatch(expected, key) for key in changed) and set(own) & set(other.args):
        yield ADVICE("proof.no_effect")
    elif extra:
        yield ADVICE("proof.other_flags", names=", ".join(extra[:6]))


def broken_targets(result: Match, targets: Targets) -> list[str]:
    """The targets that the change misses and its base did not, or missed by less."""
    before, after = check_targets(result.base, targets), check_targets(result.other, targets)

    def further_off(old: TargetCheck, new: TargetCheck) -> bool:
        if not (old.measured and new.measured):
            return False
        ratio = new.measured / old.measured
        return (ratio if new.unit == "ms" else 1 / ratio) > 1 + MARGIN

    return [
        new.name
        for old, new in zip(before, after, strict=True)
        if new.met is False and (old.met is not False or further_off(old, new))
    ]


def _judge(result: Match, predicted: Range | None, targets: Targets) -> tuple[Outcome, str]:
    """Only a gain inside the predicted range is confirmed. A range may well allow for a loss."""
    if broken := broken_targets(result, targets):
        return "refuted", ADVICE("proof.misses", broken=broken)
    if predicted is None:
        if result.standing == "behind":
            return "refuted", ADVICE("proof.dearer")
        return "inconclusive", ADVICE("proof.no_size")
    promise = ADVICE("proof.promise", low=predicted.low, high=predicted.high)
    at_best = 1 - 1 / (result.high or result.ratio)
    at_worst = 1 - 1 / (result.low or result.ratio)
    if at_best < predicted.low:
        return "refuted", ADVICE("proof.short", promise=promise)
    if at_worst > predicted.high:
        return "refuted", ADVICE("proof.better", promise=promise)
    if result.standing == "behind":
        return "refuted", ADVICE("proof.lost", promise=promise)
    if predicted.low <= 1 - 1 / result.ratio <= predicted.high and result.standing == "ahead":
        return "confirmed", ADVICE("proof.inside", promise=promise)
    return "inconclusive", ADVICE("proof.open", promise=promise)
