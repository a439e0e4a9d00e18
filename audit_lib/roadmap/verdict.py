"""Which constraint binds, and how sure that is."""

from collections.abc import Iterator, Sequence

from audit_lib.measure.captures import Capture
from audit_lib.roadmap import captures
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.results import (
    CONSTRAINTS,
    Constraint,
    Ledger,
    Level,
    Verdict,
)
from audit_lib.roadmap.symptoms import MATERIAL, Symptom, lowest, ranked
from audit_lib.units import clause, sentence
from audit_lib.words import Words, say_first

_WORDS = Words(__file__, "verdict.toml")
_CLOSE_RIVAL = 0.8
_FEW_SECONDS = 10
_LIMITS = ("admission", "kv_memory")
_BY_SPEED = ("prefill", "kernel", "communication", "capacity")


def name_constraint(facts: Facts, ledger: Ledger, symptoms: Sequence[Symptom]) -> Verdict:
    """The verdict, but for its answer on buying, which needs the roadmap."""
    first, *others = ranked(symptoms) or [_nothing_binds(facts)]
    others = [one for one in others if _can_follow(facts, first, one)]
    rival = next((one for one in others if one.constraint != first.constraint), None)
    doubts = list(_doubts(facts, ledger, first, rival))
    confidence = lowest(first.confidence, *(level for level, _ in doubts))
    after = _next(facts, first, symptoms)
    unsure = confidence == "low" and first.constraint != "unknown"
    agreeing = [one.reason for one in others if one.constraint == first.constraint]
    return Verdict(
        constraint=first.constraint,
        confidence=confidence,
        scale_out="unknown",
        headline=_WORDS("likely", finding=clause(first.plain)) if unsure else f"{first.plain}.",
        buying="",
        reasons=tuple(dict.fromkeys([first.reason, *agreeing])),
        doubts=tuple(filter(None, [first.doubt, *(text for _, text in doubts)])),
        next_constraint=after[0],
        next_reason=after[1],
        settle=None if confidence == "high" else _settle(facts, ledger, first),
    )


def _can_follow(facts: Facts, first: Symptom, other: Symptom) -> bool:
    """Room for more traffic is no finding while requests wait, or a target may forbid it."""
    if other.name not in ("underloaded", "room_to_fill") or first.constraint == "underload":
        return True
    targets = facts.measured.variant.targets
    return not (first.constraint in _LIMITS or targets.p95_tpot_ms or targets.p95_ttft_ms)


def _next(facts: Facts, first: Symptom, found: Sequence[Symptom]) -> tuple[Constraint | None, str]:
    """The heaviest symptom of another kind. A limit that is met counts however little it costs."""
    if first.constraint in ("unknown", "capacity"):
        return None, ""
    met = [one for one in found if one.constraint in _LIMITS and not one.stated]
    lesser = [one for one in found if one.weight >= MATERIAL / 2 and one.standing != "note"]
    for one in (*ranked(found), *lesser, *met):
        if one.constraint != first.constraint and _can_follow(facts, first, one):
            return one.constraint, f"{sentence(CONSTRAINTS[one.constraint])}. {one.reason}"
    return None, _WORDS("nothing_next")


def _nothing_binds(facts: Facts) -> Symptom:
    use, point = facts.measured.serving.gpus, facts.point
    tested = point is not None and point.origin not in ("log", "metrics")
    figures = {
        "timed": facts.activity.timed or facts.timeline,
        "untargeted_load": tested and point in facts.sweep[:-1] and not facts.beyond,
        "rising": tested and len(facts.sweep) > 1 and point == facts.sweep[-1],
        "throughput": point,
        "utilisation": use.utilisation if use else None,
        "trace": facts.measured.timeline,
        "settings": facts.settings.args,
    }
    plain, reason = (say_first(_WORDS["nothing"][key], figures) for key in ("plain", "reason"))
    return Symptom("nothing", "unknown", 0, "low", plain, reason)


def _doubts(
    facts: Facts, ledger: Ledger, first: Symptom, rival: Symptom | None
) -> Iterator[tuple[Level, str]]:
    """Each with the most confidence that it allows."""
    if first.constraint == "unknown":
        return
    competes = rival and rival.standing in ("fault", "share", first.standing)
    if rival and competes and rival.weight >= _CLOSE_RIVAL * first.weight:
        yield "medium", _WORDS("doubts.rival", rival=CONSTRAINTS[rival.constraint])
    if ledger.parts and not ledger.overall:
        yield "medium", _WORDS("doubts.trace_mix")
    if facts.episode and facts.episode.whole.duration_s < _FEW_SECONDS:
        yield "low", _WORDS("doubts.brief", seconds=facts.episode.whole.duration_s)
    elif facts.episode and facts.episode.kind != "warm" and first.constraint in _BY_SPEED:
        yield "medium", _WORDS("doubts.cold")
    if facts.episode and not facts.settings.args:
        yield "medium", _WORDS("doubts.no_settings")
    if facts.role != "unified" and facts.weight == 1:
        yield "medium", _WORDS("doubts.one_pool", role=facts.role)


def _settle(facts: Facts, ledger: Ledger, first: Symptom) -> Capture:
    if facts.episode and not facts.settings.args:
        return captures.named("server_log")
    if first.settle and (ledger.overall or first.confidence == "low"):
        return first.settle
    if facts.activity.source != "log":
        return captures.named("server_log")
    if facts.timeline is None:
        return captures.trace(facts)
    return captures.heavier_load(facts) if facts.pool else captures.named("model_config")
