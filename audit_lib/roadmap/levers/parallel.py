"""Changes to how the GPUs share the work and talk to each other."""

from collections.abc import Iterator
from dataclasses import replace

from audit_lib.model import recipes
from audit_lib.model.deployment import Deployment, Phase, Term
from audit_lib.model.ranges import Range
from audit_lib.model.recipes import Edit, Refused
from audit_lib.roadmap.levers.case import WORDS, WORTHWHILE, Advice, Case, shortened
from audit_lib.roadmap.levers.prefill import USUAL_CHUNK
from audit_lib.roadmap.moves import Move, State
from audit_lib.units import count, number, percent

_CLEAR_SKEW = 0.2


def _searchable(case: Case, state: State) -> bool:
    """A layout can be priced only from the model's shape and the GPU's figures."""
    deployment = state.deployment
    return bool(case.known and state.prediction and deployment.model and deployment.gpu)


def dp_attention(case: Case, state: State) -> Advice:
    settings, model = case.running(state), state.deployment.model
    if not case.known or settings.attn_dp >= settings.tp or settings.replicas > 1:
        return
    if settings.positive("max_total_tokens"):
        return
    sizes = [n for n in range(2 * settings.attn_dp, settings.tp + 1) if settings.tp % n == 0]
    if not _searchable(case, state):
        copied = model.kv_copied if model else "mla" in (settings.word("attention_backend") or "")
        busy = (case.facts.activity.batch or 0) >= 2 * settings.tp
        sizes = sizes[-1:] if copied and busy and settings.attn_dp == 1 else []
    for size in reversed(sizes):
        edit = recipes.dp_attention(state.deployment, case.role, size)
        yield from case.offer("dp_attention", state, state.with_room(case.role, edit), size=size)
    chunk = case.facts.settings.positive("chunked_prefill_size")
    if sizes and chunk and chunk < USUAL_CHUNK and _searchable(case, state):
        # SGLang divides the chunk among the ranks, which would leave each a very small one.
        size = sizes[-1]
        if isinstance(edit := recipes.dp_attention(state.deployment, case.role, size), Edit):
            split = edit.applied(state.deployment)
            if isinstance(kept := recipes.prefill_chunk(split, case.role, chunk), Edit):
                after = state.with_room(case.role, kept.applied(split))
                yield from case.offer("dp_attention", state, after, size=size)


def dp_attention_off(case: Case, state: State) -> Advice:
    if _searchable(case, state) and case.running(state).attn_dp > 1:
        edit = recipes.dp_attention(state.deployment, case.role, 1)
        yield from case.offer("dp_attention_off", state, state.with_room(case.role, edit))


def _resized(case: Case, state: State, tp: int, copies: int) -> Deployment | Refused:
    edit = recipes.parallel(state.deployment, case.role, tp=tp)
    if isinstance(edit, Refused):
        return edit
    resized = edit.applied(state.deployment).edited({}, role=case.role, copies=copies)
    return state.with_room(case.role, resized)


def _smaller_sizes(case: Case, state: State) -> Iterator[int]:
    """Half of today's TP, and a quarter too where a latency target guards the choice."""
    tp = case.running(state).tp
    guarded = case.facts.measured.variant.targets.p95_tpot_ms
    return (tp // parts for parts in ((2, 4) if guarded else (2,)) if tp % parts == 0)


def fewer_gpus(case: Case, state: State) -> Advice:
    settings, copies = case.running(state), state.deployment.workers(case.role).copies
    for tp in _smaller_sizes(case, state) if _searchable(case, state) else ():
        after = _resized(case, state, tp, copies)
        if isinstance(after, Deployment):
            size = after.workers(case.role).settings.gpus
            sizes = {"size": count(size, "GPU"), "size_now": settings.gpus}
            gpus, now = count(copies * size, "GPU"), copies * settings.gpus
            yield case.move("fewer_gpus", state, after, gpus=gpus, now=now, **sizes)


def layout(case: Case, state: State) -> Advice:
    if not _searchable(case, state):
        return
    settings, copies = case.running(state), state.deployment.workers(case.role).copies
    sizes = [*_smaller_sizes(case, state), *([2 * settings.tp] if copies % 2 == 0 else [])]
    for tp in sizes:
        servers = copies * settings.tp // tp
        after = _resized(case, state, tp, servers)
        if isinstance(after, Deployment):
            size = count(after.workers(case.role).settings.gpus, "GPU")
            named = count(servers, "server")
            yield case.move(
                "layout", state, after, servers=named, size=size, size_now=settings.gpus
            )


def expert_parallel(case: Case, state: State) -> Advice:
    settings, model = case.running(state), state.deployment.model
    if not (_searchable(case, state) and model and model.is_moe) or settings.all_to_all:
        return
    if settings.tp > 1:
        on = settings.ep == 1
        edit = recipes.parallel(state.deployment, case.role, ep=settings.tp if on else 1)
        yield from case.offer("expert_parallel" if on else "expert_parallel.off", state, edit)


def all_to_all(case: Case, state: State) -> Advice:
    settings, activity = case.running(state), case.facts.activity
    if not case.known or settings.all_to_all or settings.attn_dp == 1 or settings.device != "cuda":
        return
    edit = recipes.all_to_all(state.deployment, case.role)
    for advice in case.offer("all_to_all", state, state.with_room(case.role, edit)):
        # Without it every layer gathers all tokens on all GPUs, which large passes pay most for.
        gathers = case.shows("exposed_transfer") or activity.prefill_share >= 0.5
        yield replace(advice, warranted=bool(gathers)) if isinstance(advice, Move) else advice


def all_to_all_off(case: Case, state: State) -> Advice:
    if _searchable(case, state) and case.running(state).all_to_all:
        edit = recipes.all_to_all(state.deployment, case.role, on=False)
        yield from case.offer("all_to_all_off", state, state.with_room(case.role, edit))


def two_batch_overlap(case: Case, state: State) -> Advice:
    if case.known and case.running(state).all_to_all:
        edit = recipes.two_batch_overlap(state.deployment, case.role)
        yield from case.offer("two_batch_overlap", state, edit)


def expert_placement(case: Case, state: State) -> Advice:
    experts = case.facts.measured.experts
    if experts and experts.applies is False and experts.recordings:
        yield case.refusal("expert_placement", "because", why=experts.reason)
        return
    if not (experts and experts.plan and experts.gpu_imbalance) or case.facts.weight < 0.5:
        return
    if experts.rebalancing:
        yield case.refusal("expert_placement", "rebalancing")
        return
    plan, imbalance = experts.plan, number(experts.gpu_imbalance)
    lever, edit = "eplb", recipes.eplb(state.deployment, case.role, plan.redundant)
    if experts.evens_out and not (experts.drifts and isinstance(edit, Edit)):
        lever = "expert_placement"
        edit = recipes.expert_placement(state.deployment, case.role, plan.flags)
    else:
        plan = experts.rebalanced or plan
    best = max((gain.expected for gain in plan.saving.values()), default=None)
    if best is not None and best < WORTHWHILE:
        least = percent(WORTHWHILE)
        yield case.refusal("expert_placement", "small", imbalance=imbalance, least=least)
        return
    if best is None and (experts.excess or 0) < _CLEAR_SKEW:
        return
    cuts: dict[tuple[Phase, Term], Range] = {}
    phases: tuple[Phase, ...] = ("prefill", "decode")
    for phase in phases:
        if (gain := plan.saving.get(phase)) and gain.expected > 0:
            share = Range(max(0, gain.low), gain.expected, gain.high)
            cuts |= shortened(state, phase, "experts", share)
    copies = WORDS["expert_placement"]["copies"].format(share=percent(plan.kv_share))
    values = {"after": number((plan.held_out or plan.fitted).mean), "imbalance": imbalance}
    for advice in case.offer(lever, state, edit, copies=copies * bool(plan.kv_share), **values):
        if isinstance(advice, Move):
            # The plan's own saving stands for these flags, so the model must not price them too.
            same = state.deployment
            advice = replace(advice, deployment=same, cuts=cuts, priced=bool(cuts), warranted=True)
        yield advice
