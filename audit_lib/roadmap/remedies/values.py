"""The figures that remedies set flags to, or choose a way by. Unknown is None."""

from typing import Any

from audit_lib.model import rules
from audit_lib.model.pool import Pool
from audit_lib.model.situation import round_up
from audit_lib.roadmap import traced
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.symptoms.host import summed_batch
from audit_lib.roadmap.today import deployment_of

_FULLEST = 0.9  # Of the memory that the state pool and the KV cache share.
_WORTH_GROWING = 1.1
_GRAPH_MARGIN = 1.25
_MORE_FREE = 0.04
_LOOSER = 0.3  # SGLang's tuning guide gives this for a scheduler that admits too few.
_USUAL_REBALANCE = 1000


def values(facts: Facts) -> dict[str, Any]:
    typed, setup = deployment_of(facts).workers(facts.role).settings, facts.measured.setup
    running = rules.resolve(typed, facts.release, setup.gpu, setup.model)
    window = facts.settings.args.get("swa_full_tokens_ratio")
    window = window if isinstance(window, float) else None
    fraction = typed.mem_fraction or running.mem_fraction
    conservativeness = typed.args.get("schedule_conservativeness")
    conservativeness = conservativeness if isinstance(conservativeness, int | float) else 1
    rebalance = typed.positive("eplb_rebalance_num_iterations") or _USUAL_REBALANCE
    slots = typed.positive("max_mamba_cache_size")
    summed = summed_batch(facts)
    return {
        "summed_graph": summed and round_up(_GRAPH_MARGIN * summed, 8 * running.attn_dp),
        "twice_the_batch": round(2 * (facts.activity.peak_batch or 0) * running.attn_dp) or None,
        "smaller_window": window and round(window / 2, 4),
        "larger_window": min(1.0, 2 * window) if window and window < 1 else None,
        "lower_fraction": fraction and round(fraction - _MORE_FREE, 2),
        "looser": round(_LOOSER * conservativeness, 3),
        "rarer_rebalance": 10 * rebalance,
        "more_slots": slots and 2 * slots,
        "state_ratio": None if slots else _state_ratio(facts),
        "mostly_dispatch": _mostly_dispatch(facts),
        "mostly_decode": facts.role != "prefill" and facts.activity.prefill_share < 0.5,
    }


def _state_ratio(facts: Facts) -> float | None:
    """The split of memory at which the state pool and the KV cache would fill together."""
    ratio = facts.settings.args.get("mamba_full_memory_ratio")
    ratio = ratio if isinstance(ratio, int | float) and ratio > 0 else Pool.state_ratio
    state, usage = ratio / (1 + ratio), facts.activity.peak_kv_share or 0.5
    growth = min(2, _FULLEST / (state + usage * (1 - state)))
    return round(growth * state / (1 - growth * state), 1) if growth >= _WORTH_GROWING else None


def _mostly_dispatch(facts: Facts) -> bool:
    """Whether the traced communication is the MoE layers' all-to-all, more than all-reduces."""
    kernels = filter(None, (traced.kernels_of(facts, phase) for phase in facts.phases))
    return sum(k.step_share("dispatch_combine") - k.step_share("collective") for k in kernels) > 0
