"""The measured figures behind an item, which audit.json gives beside the model's."""

from audit_lib.measure.loads import UNSPLIT
from audit_lib.roadmap import traced
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.floors import floor_share
from audit_lib.roadmap.levers.precision import NARROWER
from audit_lib.roadmap.results import Item, Ledger
from audit_lib.roadmap.symptoms.gpus import above_limit
from audit_lib.roadmap.symptoms.host import gap_cost
from audit_lib.roadmap.symptoms.scheduler import speculation_gain
from audit_lib.words import Words

Figures = dict[str, float | None]

_LABELS = Words(__file__, "observed.toml")
_GRAPHS = ("cuda_graph_batch", "cuda_graphs")
_PREFIXES = ("prefix_cache", "prefix_routing", "hicache")
_PLACEMENTS = ("expert_placement", "eplb")
_CLASSES = {"moe_backend": "moe_gemm", "attention_backend": "attention"}
_GAPS = {
    "overlap_schedule": "scheduler_gaps",
    "batching_policy": "scheduler_gaps",
    "pinned_transfers": "copy_gaps",
    "grammar_backend": "grammar_gaps",
}


def observed(item: Item, facts: Facts, ledger: Ledger) -> dict[str, float]:
    """Nothing for an item without a price, and no figure that is unknown."""
    if item.saving is None:
        return {}
    activity, experts = facts.activity, facts.measured.experts
    found = _from_traces(item, facts, ledger) | _from_floors(item, facts, ledger)
    if item.constraint in ("admission", "kv_memory", "underload"):
        each, ranks = _growth(item, "batch {}"), _growth(item, "DP attention ranks {}")
        found |= {
            "decode_share": ledger.share(phase="decode") or None,
            "batch": activity.batch,
            "batch_growth": each and each * (ranks or 1),
            "step_growth": _growth(item, "decode step {}, ms"),
        }
    if item.constraint == "underload":
        found |= {"gpu_share": facts.weight, "idle_share": activity.idle_share}
    if item.constraint == "communication":
        found["communication_share"] = ledger.share("communication") or None
    if item.id in _GRAPHS and activity.off_graph_share:
        alone = item.saving_alone or item.saving
        found["off_graph_share"] = activity.off_graph_share
        found["part_lost"] = min(1, alone.expected / (activity.off_graph_share * facts.weight))
    if item.id in _PREFIXES:
        prefill = ledger.share(phase="prefill") or None
        found |= {"prefill_share": prefill, "ideal_hit": facts.ideal_hit, "hit": facts.cache_hit}
    if item.id == "prefill_batch":
        found["host_share"] = ledger.share("host", "prefill") or None
    if item.id == "speculation_off":
        found["speculation_gain"] = speculation_gain(facts)
    if item.id == "mixed_chunk":
        found |= _pauses(facts)
    if item.id in _PLACEMENTS and experts and experts.plan:
        plan = (item.id == "eplb" and experts.rebalanced) or experts.plan
        found |= {f"saving.{phase}": gain.expected for phase, gain in plan.saving.items()}
    return {_LABELS[name]: value for name, value in found.items() if value is not None}


def _from_traces(item: Item, facts: Facts, ledger: Ledger) -> Figures:
    """Shares of the whole cost, in the phase that loses most."""
    if item.id in _CLASSES:
        shares = (share for share, _, _ in above_limit(facts, ledger, _CLASSES[item.id]))
        return {"above_limit_share": max(shares, default=None)}
    if item.id in _GAPS:
        return {"gap_share": gap_cost(facts, ledger, _GAPS[item.id])[0] or None}
    if item.id in _GRAPHS and traced.eager(facts, "decode"):
        return {"host_share": ledger.share("host", "decode") or None}
    return {}


def _from_floors(item: Item, facts: Facts, ledger: Ledger) -> Figures:
    pool = facts.pool
    if pool and item.id == "kv_fp8":
        before, after = (floor_share(facts, "decode", p) for p in (pool, pool.changed(kv="fp8")))
        if before and after:
            fall = (before[0] - after[0]) * ledger.share(phase="decode")
            return {"floor_saving": fall}
    if pool and item.id == "weight_quantisation" and pool.precision.experts in NARROWER:
        phase = max(facts.phases, key=lambda one: ledger.share(phase=one))
        narrower = pool.changed(weights=NARROWER[pool.precision.experts])
        before, after = (floor_share(facts, phase, p) for p in (pool, narrower))
        if before and after:
            return {"floor_fall": 1 - after[0] / before[0]}
    return {}


def _pauses(facts: Facts) -> Figures:
    """The prefill passes that paused running requests."""
    load, activity = facts.steady, facts.activity
    if not (load and activity.token_ms and activity.prefill_share):
        return {}
    split = load.unexplained_share <= UNSPLIT
    pausing = min(1, load.prefill_stall_share / activity.prefill_share) if split else 1
    return {
        "passes": round(load.prefill_passes * pausing),
        "step_ms": activity.step_ms,
        "duration_s": load.duration_s,
    }


def _growth(item: Item, name: str) -> float | None:
    before, after = (item.inputs.get(name.format(when)) for when in ("today", "afterwards"))
    return after / before if before and after else None
