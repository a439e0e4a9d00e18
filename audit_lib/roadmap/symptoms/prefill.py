"""Prompt processing: what is computed twice, what is cut too small, and the rest."""

from collections.abc import Iterator, Sequence
from typing import Any

import polars as pl
from polars import col

from audit_lib.measure.loads import UNSPLIT
from audit_lib.roadmap import captures, floors, traced
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.ledger import missed_prefixes
from audit_lib.roadmap.results import Cause, Ledger, Level
from audit_lib.roadmap.symptoms import expected, lines
from audit_lib.roadmap.symptoms.symptom import MATERIAL, Symptom, symptom

PREFILL_HEAVY = 0.3
SMALL_PASS = 2048
"""In a pass of no more tokens than this, over all ranks, the fixed cost is a large part."""
_FIXED_TOKENS = 1024  # A pass's fixed cost, as the tokens that take as long.
_LARGE_PASS = 8192
_FEWEST_PASSES = 20
_FEW_PROMPTS = 3
_DECODE_COSTS = 20  # Prompt tokens that cost as much as an output token, where nothing times them.
_FALLEN_HITS = 0.25
_STRETCHES = 8
_SOME_HITS = (0.1, 0.8)
_MOSTLY_PROMPTS = 0.6
_FINER_CAUSES: tuple[Cause, ...] = ("host", "expert_imbalance", "communication", "repeated_prefill")


def repeated_prefill(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    weight, missed = ledger.share("repeated_prefill", "prefill"), missed_prefixes(facts)
    if "prefill" not in facts.phases or not missed:
        return
    traffic, ideal, off = facts.measured.traffic, facts.ideal_hit, facts.on("disable_radix_cache")
    untimed = facts.activity.unexplained_share > UNSPLIT and not facts.timeline
    if untimed and (lengths := traced.request_lengths(facts)):
        weight = max(weight, missed * lengths[0] / (lengths[0] + _DECODE_COSTS * lengths[1]))
    own = off or (facts.point and facts.point.ideal_hit_share is not None)
    level: Level = "low" if untimed else "high" if own else "medium"
    fitting = traffic.hit_at_pool_size if traffic and not off else None
    caches = facts.limits.schedulers * max(1, len(facts.workers))
    # Of the hits that are missed, one cache of the pool's size would miss at least half as well.
    evicted = fitting is not None and 2 * fitting <= (ideal or 0) + (facts.cache_hit or 0)
    figures = {
        "ideal": ideal,
        "hit": facts.cache_hit,
        "off": off,
        "untimed": untimed,
        "own": own,
        "caches": caches if caches > 1 and not (off or evicted) else None,
        "pool": facts.limits.pool_tokens,
        "fitting": fitting,
    }
    if evicted:
        yield symptom("evicted_prefixes", facts, weight, level, figures)
    else:
        fix = "prefix_cache" if off else "prefix_routing" if caches > 1 else "hicache"
        yield symptom("repeated_prefill", facts, weight, level, figures, fix=(fix,))


def scattered_prefixes(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """With no ideal hit rate to go by, some hits or the benchmark's data set show sharing."""
    hit, settings = facts.cache_hit, facts.settings
    named = "prefix" in ((facts.point and facts.point.dataset) or "")
    shared = (named and hit is None) or _SOME_HITS[0] <= (hit or 0) < _SOME_HITS[1]
    in_turn = settings.word("load_balance_method") in ("round_robin", "auto")
    caches = settings.attn_dp * settings.replicas
    heavy = facts.activity.prefill_share >= PREFILL_HEAVY
    if shared and in_turn and caches > 1 and heavy and facts.ideal_hit is None:
        yield symptom("scattered_prefixes", facts, 0, "low", {"caches": caches, "hit": hit})


def evicted_prefixes(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """Without the traffic itself: cache hits that fall away once the pool has been filled."""
    logged, pool = (
        lines.judged(facts, "decode", "new_tokens", "cached_tokens"),
        facts.limits.pool_tokens,
    )
    if logged is None or not pool or facts.ideal_hit is not None or "prefill" not in facts.phases:
        return
    passes = logged.filter(~col("decode"))
    if passes.height < _FEWEST_PASSES or passes["new_tokens"].sum() < 2 * pool:
        return
    prompt = col("new_tokens") + col("cached_tokens")
    hits = (
        passes.group_by((_STRETCHES * prompt.cum_sum() / (prompt.sum() + 1)).floor().alias("part"))
        .agg(hit=col("cached_tokens").sum() / prompt.sum())
        .sort("part")["hit"]
        .to_list()
    )
    middle = len(hits) // 2
    early, late = max(hits[:middle], default=0), sum(hits[middle:]) / len(hits[middle:])
    hit = facts.cache_hit or 0
    if early - late >= _FALLEN_HITS and hit < early:
        weight = facts.weight * facts.activity.prefill_share * (early - hit) / (1 - hit)
        figures = {"early": early, "late": late, "pool": pool}
        fields = {"settle": captures.named("requests"), "in_prefill": weight}
        yield symptom("evicted_prefixes", facts, weight, "low", figures, **fields)


def small_passes(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """Every pass pays a fixed cost, whether a setting cuts it short or few prompts fill it."""
    logged = lines.judged(facts, "decode", "new_tokens", "new_requests", "running")
    slight = facts.activity.prefill_share < 2 * MATERIAL
    if logged is None or slight or facts.settings.device == "cpu":
        return
    tokens = col("new_tokens")
    passes = logged.filter(~col("decode")).select(
        passes=pl.len(),
        tokens=tokens.mean(),
        prompts=col("new_requests").mean(),
        largest=tokens.max(),
        full=(tokens == tokens.max()).mean(),
        interrupts=(col("running") > 0).mean(),
    )
    figures, ranks = passes.row(0, named=True), facts.settings.attn_dp
    if figures["passes"] < _FEWEST_PASSES or not figures["tokens"]:
        return
    limits = map(facts.settings.positive, ("chunked_prefill_size", "max_prefill_tokens"))
    chunk = min(filter(None, limits), default=None) or _round_size(figures["largest"])
    cut = chunk and figures["largest"] >= 0.9 * chunk and figures["full"] >= 0.5
    # Ranks run their passes together: all are full under a backlog, and else mostly one is.
    size = figures["tokens"] * (ranks if cut else 1)
    lone = figures["prompts"] <= _FEW_PROMPTS and figures["interrupts"] >= 0.5
    if size > SMALL_PASS or not (cut or (lone and facts.role == "unified")):
        return
    saved = 1 - (1 + _FIXED_TOKENS / _LARGE_PASS) / (1 + _FIXED_TOKENS / size)
    repeated = ledger.share("repeated_prefill", "prefill")
    weight = saved * max(0, facts.weight * facts.activity.prefill_share - repeated)
    figures |= {"share": facts.activity.prefill_share}
    name, settle = "small_chunks" if cut else "small_prefills", captures.trace(facts)
    yield symptom(name, facts, weight, "medium", figures, settle=settle, in_prefill=weight)


def _round_size(tokens: float) -> float | None:
    """Without the settings, passes that stop at a power of two were cut there."""
    return tokens if int(tokens).bit_count() == 1 else None


def long_prompts(facts: Facts, ledger: Ledger) -> Iterator[Symptom]:
    """A mean time per token includes the pauses for prefill, so alone it passes them for decode."""
    point, usual = facts.point, expected.usual_share(facts, "prefill")
    unsplit = facts.activity.source == "benchmark" and point and point.itl.p50 is None
    if facts.timeline or facts.role != "unified" or facts.activity.prefill_share >= PREFILL_HEAVY:
        return
    if unsplit and usual >= _MOSTLY_PROMPTS:
        weight, settle = usual * (1 - floors.NEAR), captures.named("server_log")
        yield symptom("long_prompts", facts, weight, "low", {"share": usual}, settle=settle)


def prefill_heavy(facts: Facts, ledger: Ledger, found: Sequence[Symptom]) -> Iterator[Symptom]:
    """Prefill that no finer cause explains, beyond what a well-tuned server would need."""
    share, steady = facts.activity.prefill_share, facts.steady
    floor = floors.floor_share(facts, "prefill")
    if share < PREFILL_HEAVY or (floor and floor[0] >= floors.NEAR and share > 0.8):
        return
    work = sum(ledger.share(cause, "prefill") for cause in ("kernels", "unexplained"))
    # A cause that is known and large comes before the rest.
    finer = max(ledger.share(cause, "prefill") for cause in _FINER_CAUSES) >= 2 * MATERIAL
    work = max(0, work - max((one.in_prefill for one in found), default=0))
    seen = bool(traced.parts_of(facts, "prefill"))
    stalled = steady and min(steady.decode_share, steady.prefill_stall_share) >= MATERIAL
    figures = {
        "share": share,
        "least": "at least " * (facts.activity.unexplained_share > UNSPLIT),
        "tokens": steady and steady.tokens_per_prefill,
        "stalled": stalled,
        "seen": seen,
    }
    repeated = share > 0.5 and len(facts.sweep) > 1
    level: Level = "medium" if facts.activity.source == "log" or repeated else "low"
    fields: dict[str, Any] = {"settle": captures.trace(facts)}
    fields["standing"] = "background" if finer else "share"
    chunk = facts.settings.positive("chunked_prefill_size")
    if chunk and steady and (steady.tokens_per_prefill or chunk) < chunk / 2:
        # A larger chunk does nothing for passes that leave today's half empty.
        fields["fix"] = ("mixed_chunk", "all_to_all")
    weight = work * (1 - floors.NEAR)
    yield symptom("prefill_heavy", facts, weight, "high" if seen else level, figures, **fields)
