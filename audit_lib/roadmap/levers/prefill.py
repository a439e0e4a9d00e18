"""Changes that spare prefill work, or stop it pausing decode."""

from dataclasses import replace

from audit_lib.measure.points import check_targets
from audit_lib.model import recipes
from audit_lib.model.ranges import Range
from audit_lib.model.recipes import Edit, Refused
from audit_lib.roadmap import traced
from audit_lib.roadmap.facts import Facts
from audit_lib.roadmap.levers.case import WORTHWHILE, Advice, Case, assumption
from audit_lib.roadmap.moves import Move, State
from audit_lib.roadmap.results import ADVICE
from audit_lib.units import number, percent

USUAL_CHUNK = 8192
_LARGEST_CHUNK = 16_384
_LARGEST_PASS = 131_072
_PAUSES = 0.15
_HEAVY = 0.2


def prefill_batch(case: Case, state: State) -> Advice:
    facts, settings = case.facts, case.running(state)
    if case.role == "decode":
        return
    limits = {
        "prefill_batch": settings.positive("chunked_prefill_size"),
        "prefill_batch.budget": settings.positive("max_prefill_tokens"),
    }
    limits = limits if case.known else {"prefill_batch.guessed": _chunk_seen(facts)}
    chunk, lever = min(((n, name) for name, n in limits.items() if n), default=(0, ""))
    if not chunk:
        return
    seen = facts.steady.tokens_per_prefill if facts.steady else None
    if seen and seen < chunk / 2 and not case.points_to("prefill_batch"):
        return  # The passes do not fill today's chunk.
    gaps = case.shows("host_gaps") if case.ledger.share("host", "prefill") >= _PAUSES else None
    largest = min(_LARGEST_CHUNK, _LARGEST_PASS // settings.attn_dp)
    # A pass always takes its first prompt, even past the budget.
    least = max(chunk, seen or 0) if lever.endswith("budget") else chunk
    sizes = sorted({n for n in (2 * chunk, 4 * chunk, USUAL_CHUNK) if least < n <= largest})
    for size in sizes if state.prediction else sizes[:1]:
        edit = recipes.prefill_pass(state.deployment, case.role, size)
        for advice in case.offer(lever, state, edit, now=f"{chunk:,}", size=f"{size:,}"):
            if isinstance(advice, Move) and gaps:
                shown = replace(
                    advice.item, evidence=gaps.reason, step="timeline", exhibit="phases"
                )
                advice = replace(advice, item=shown, warranted=True)
            yield advice


def _chunk_seen(facts: Facts) -> int | None:
    """Without the settings, passes that all have one round size show the chunk."""
    step = traced.main_step(facts, "prefill")
    tokens = (facts.steady and facts.steady.tokens_per_prefill) or (
        step and step.steps > 2 and step.tokens
    )
    return round(tokens) if tokens and tokens % 128 == 0 else None


def _more_hits(case: Case, lever: str, state: State, edit: Edit | Refused | None) -> Advice:
    """Priced by the hits that the traffic allows, where that is known."""
    ideal, hit = case.facts.ideal_hit, case.facts.cache_hit or 0
    ranks = case.facts.limits.schedulers
    for advice in case.offer(lever, state, edit, ranks=ranks):
        if isinstance(advice, Move) and ideal is not None and ideal > hit:
            found = case.removes(lever)
            assumes = assumption(found, ADVICE("basis.of_misses"))
            advice = replace(
                advice,
                item=replace(advice.item, assumes=assumes),
                cache_hit=Range(*(min(0.99, hit + (ideal - hit) * share) for share in found)),
                warranted=True,
            )
        elif isinstance(advice, Move):
            advice = replace(advice, priced=False, warranted=True)
        yield advice


def prefix_cache(case: Case, state: State) -> Advice:
    facts = case.facts
    if not facts.on("disable_radix_cache") or case.role == "decode":
        return
    if facts.ideal_hit is not None and facts.ideal_hit < 0.1:
        yield case.refusal("prefix_cache", "unshared", ideal=percent(facts.ideal_hit))
        return
    heavy = facts.activity.prefill_share >= _HEAVY and not _random(facts)
    if facts.ideal_hit is not None or heavy or "no_prefix_cache" in case.symptoms:
        edit = recipes.prefix_cache(state.deployment, case.role)
        yield from _more_hits(case, "prefix_cache", state, edit)


def _random(facts: Facts) -> bool:
    """A benchmark of random prompts turns the cache off on purpose."""
    return "random" in ((facts.point and facts.point.dataset) or "")


def prefix_routing(case: Case, state: State) -> Advice:
    facts = case.facts
    misses = (
        case.shows("repeated_prefill", least=WORTHWHILE) or "scattered_prefixes" in case.symptoms
    )
    if not misses or facts.on("disable_radix_cache") or case.points_to("hicache"):
        return
    if facts.limits.schedulers > 1:
        yield from _more_hits(case, "prefix_routing", state, None)
    elif facts.activity.queue and facts.settings.word("schedule_policy") != "lpm":
        edit = recipes.flags(state.deployment, case.role, {"--schedule-policy": "lpm"})
        yield from _more_hits(case, "prefix_routing.one_rank", state, edit)


def hicache(case: Case, state: State) -> Advice:
    misses = case.points_to("hicache")
    if misses and not 0 < misses.weight < WORTHWHILE and case.facts.settings.device != "cpu":
        edit = recipes.hierarchical_cache(state.deployment, case.role)
        yield from _more_hits(case, "hicache", state, edit)


def mixed_chunk(case: Case, state: State) -> Advice:
    facts = case.facts
    paused = facts.steady and max(facts.steady.prefill_stall_share, facts.activity.prefill_share)
    pauses = (paused and paused >= _PAUSES) or case.points_to("mixed_chunk")
    if case.role == "unified" and pauses and not case.prefill_only:
        yield from case.offer(
            "mixed_chunk", state, recipes.mixed_chunk(state.deployment, "unified")
        )


def prefill_delayer(case: Case, state: State) -> Advice:
    if case.role != "unified" or not case.points_to("prefill_delayer"):
        return
    edit = recipes.prefill_delayer(state.deployment, case.role)
    share = case.removes("prefill_delayer")
    for advice in case.offer("prefill_delayer", state, edit):
        if isinstance(advice, Move):
            item = replace(advice.item, assumes=assumption(share, ADVICE("basis.of_passes")))
            advice = replace(advice, item=item, cuts={("prefill", "host"): share})
        yield advice


def misses_tpot(facts: Facts) -> bool:
    checks = check_targets(facts.point, facts.measured.variant.targets) if facts.point else ()
    return any(check.key == "p95_tpot_ms" and check.met is False for check in checks)


def chunked_prefill(case: Case, state: State) -> Advice:
    facts, steady = case.facts, case.facts.steady
    unchunked = facts.settings.args.get("chunked_prefill_size") == -1
    if not (unchunked and steady and case.role == "unified" and misses_tpot(facts)):
        return
    tokens = steady.tokens_per_prefill or 0
    edit = recipes.prefill_chunk(state.deployment, case.role, USUAL_CHUNK)
    if tokens < _LARGEST_CHUNK or steady.prefill_stall_share < _PAUSES or isinstance(edit, Refused):
        return
    after = edit.applied(state.deployment)
    if isinstance(mixing := recipes.mixed_chunk(after, case.role), Edit):
        after = mixing.applied(after)
    values = {"size": f"{USUAL_CHUNK:,}", "tokens": number(round(tokens))}
    yield replace(
        case.move("chunked_prefill", state, after, **values), priced=False, warranted=True
    )
