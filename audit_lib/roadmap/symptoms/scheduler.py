"""What keeps requests out of the batch, and whether speculation pays."""

from collections.abc import Iterator
from typing import Any

from polars import col

from audit_lib.measure.speculation import break_evens, decode_steps
from audit_lib.model.ranges import Range
from audit_lib.roadmap import batching, captures
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.results import Ledger, Level
from audit_lib.roadmap.symptoms import lines
from audit_lib.roadmap.symptoms.conditions import notices
from audit_lib.roadmap.symptoms.prefill import PREFILL_HEAVY
from audit_lib.roadmap.symptoms.symptom import MATERIAL, Symptom, symptom

_FULL = 0.9
_SPECULATIVE_CAP = 48
_SLOTS_A_REQUEST = (1, 2, 3, 4, 5)  # Of the state pool, by the prefix cache's settings.
_HALF_EMPTY = 0.25
_MOSTLY = 0.7
_ROOM_FOR = 4  # Requests that would still fit, where the scheduler admits none.
_POOR_ACCEPTANCE = 0.4
_POOR_DRAFT_LOSS = 0.25  # Of a decode step, where no plain run measures it.
_BREAK_EVEN = 0.97


def _batch_weight(facts: Facts) -> float:
    """What the waiting requests would save by running, whatever holds them back."""
    saved = batching.batch_saving(facts, batching.wanted_growth(facts))
    return facts.weight * facts.activity.maybe_decode * saved


def _queue(facts: Facts) -> dict[str, Any]:
    activity = facts.activity
    waiting = (activity.queue or 0) + ((facts.steady and facts.steady.prealloc_queue) or 0)
    waits = waiting >= 1
    return {
        "waiting": waiting if waits else None,
        "heavier": facts.beyond[-1].load if facts.beyond and not waits else None,
        "kv_usage": activity.peak_kv_share,
        "inferred": not (activity.observed or facts.beyond),
    }


def capped(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    limit, activity, cap = batching.limit_met(facts), facts.activity, facts.limits.cap
    if facts.role == "prefill" or not activity.batch or limit == "pool":
        return
    targets = facts.measured.variant.targets
    rising = len(facts.sweep) > 1 and facts.point is facts.sweep[-1] and not targets.concurrency
    if not (limit or (cap and activity.batch >= _FULL * cap and rising)):
        return
    figures = _queue(facts) | {
        "cap": None if limit == "unknown" else cap,
        "batch": activity.batch if limit == "unknown" else None,
        "untried": not limit,
        "held_by_waiters": facts.role == "decode" and activity.peak_kv_share,
        "speculation": _capped_by_speculation(facts),
        "untargeted": not targets.p95_tpot_ms,
    }
    if not limit:  # Whoever waits then waits for prefill, and not for a place in the batch.
        figures["waiting"] = None
    level: Level = "medium" if figures["inferred"] else "high"
    weight = _batch_weight(facts)
    if limit == "cap" and (slots := _limiting_state_slots(facts)):
        figures, span = figures | {"slots": slots}, Range(weight, weight, weight)
        yield symptom("state_pool_full", facts, weight, level, figures, span=span)
    elif limit == "cap" and facts.noticed("kv_pool_cap"):
        yield symptom("pool_full", facts, weight, level, figures | {"lowered": cap})
    elif limit == "cap":
        chosen = figures["untargeted"] and not figures["speculation"]
        yield symptom("capped", facts, weight, "medium" if chosen else level, figures)
    else:
        settle = None if limit else captures.heavier_load(facts)
        yield symptom("capped", facts, weight, "low", figures, settle=settle)


def held_below_the_cap(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """SGLang admits before it decodes, so a flat batch that decodes past a queue meets a limit."""
    activity, cap, peak = facts.activity, facts.limits.cap, facts.activity.peak_batch
    if not (cap and peak and peak < _FULL * cap) or batching.limit_met(facts) == "cap":
        return
    waits = col("decode") & (col("queue") > 0)
    pinned = lines.figure(facts, (col("running").filter(waits) == peak).mean())
    often = lines.figure(facts, waits.sum() / col("decode").sum())
    if min(pinned or 0, often or 0) >= _MOSTLY and (activity.peak_kv_share or 0) < _HALF_EMPTY:
        figures = _queue(facts) | {"peak": peak, "cap": cap}
        weight, settle = max(MATERIAL, _batch_weight(facts)), captures.named("server_log")
        yield symptom("held_below_the_cap", facts, weight, "medium", figures, settle=settle)


def _capped_by_speculation(facts: Facts) -> int | None:
    whole = facts.settings.positive("max_running_requests") or facts.limits.cap
    default = facts.settings.speculation and whole == _SPECULATIVE_CAP
    return _SPECULATIVE_CAP if default or facts.noticed("speculation_cap") else None


def _limiting_state_slots(facts: Facts) -> float | None:
    """Releases that do not announce it still lower the cap to what the state pool holds."""
    if announced := notices(facts).get("state_pool_cap"):
        return announced.numbers["slots"]
    allocated, cap = notices(facts).get("state_pool"), facts.limits.cap
    slots = allocated.numbers["slots"] if allocated else facts.logged.state_slots
    lowered = cap and cap != facts.settings.cap_per_rank
    return slots if slots and lowered and cap in [slots // n for n in _SLOTS_A_REQUEST] else None


def pool_full(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    activity, crashed = facts.activity, facts.noticed("out_of_memory")
    lone = 0 if facts.episode else sum(one.retractions for one in facts.measured.serving.servers)
    retractions = round(activity.retractions or lone)
    if batching.limit_met(facts) != "pool" and not (lone or crashed):
        return
    held = activity.peak_batch if facts.steady else activity.batch
    figures = _queue(facts) | {
        "held": held if activity.kv_limited_share else None,
        "retractions": retractions or None,
        "crashed": crashed,
        "loaded": activity.batch,
    }
    name, peaks = _full_pool(facts, harmed=bool(retractions or crashed))
    weight, fields = _batch_weight(facts), dict[str, Any]()
    level: Level = ("high" if activity.observed else "medium") if activity.batch else "low"
    if retractions and activity.prefill_share >= PREFILL_HEAVY:
        figures["prefill"], level = activity.prefill_share, "low"
        weight, fields["settle"] = (
            max(weight, facts.weight * activity.prefill_share),
            captures.named("requests"),
        )
    if weight < MATERIAL and (retractions or crashed):
        fields["standing"] = "last_resort"
    if name == "pool_full":
        spare = peaks["window_usage"] is not None and peaks["window_usage"] < _HALF_EMPTY
        first = ("swa_pool",) * spare + ("admission_control",) * bool(retractions)
        roomier = ("kv_pool", "dp_attention", "kv_fp8")
        fields["fix"] = ("free_memory",) if crashed else (*first, *roomier)
    yield symptom(name, facts, weight, level, figures | peaks, **fields)


def _full_pool(facts: Facts, harmed: bool) -> tuple[str, dict[str, float | None]]:
    """Which pool holds requests back, and the peak use of those beside the full-attention one."""
    state, window = (lines.figure(facts, col(f"{pool}_usage").max()) for pool in ("mamba", "swa"))
    peaks = {"state_usage": state, "window_usage": window}
    usage, fits = facts.activity.peak_kv_share, facts.fits
    if usage is None or not facts.episode:
        return "pool_full", peaks
    if (state or 0) >= max(usage, _FULL):
        return "state_pool_full", peaks
    if (window or 0) > usage:
        return "window_pool_full", peaks
    roomy = usage < 1 - _HALF_EMPTY and fits and (1 - usage) * fits >= _ROOM_FOR
    reserved = roomy and not harmed and facts.role == "unified"
    return "reserved_kv" if reserved else "pool_full", peaks


def speculation_gain(facts: Facts) -> float | None:
    """The measured speed-up at the batch nearest today's, if a plain run is in the evidence."""
    running = (facts.activity.batch or 1) * facts.limits.schedulers
    steps = decode_steps(facts.measured.variant, facts.measured.loads)
    known = [one for one in break_evens(steps) if one.speed_up]
    nearest = min(known, key=lambda one: abs(one.batch - running), default=None)
    return nearest.speed_up if nearest else None


def losing_speculation(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    length = facts.activity.accept_length
    if facts.role == "prefill" or not length or not (length > 1 or facts.settings.speculation):
        return
    gain, drafted = speculation_gain(facts), facts.settings.positive("speculative_num_draft_tokens")
    decode = facts.weight * facts.activity.maybe_decode
    if gain is not None and gain < _BREAK_EVEN:
        figures, settle = {"length": length, "steps": length / gain}, captures.trace(facts)
        weight = decode * (1 - gain)
    elif gain is None and drafted and length - 1 < _POOR_ACCEPTANCE * (drafted - 1):
        figures = {"length": length, "drafted": drafted}
        weight, settle = decode * _POOR_DRAFT_LOSS, captures.without_speculation(facts)
    else:
        return
    yield symptom("losing_speculation", facts, weight, "low", figures, settle=settle)
