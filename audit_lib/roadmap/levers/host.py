"""Changes that stop the GPUs waiting for the CPU."""

import math
from dataclasses import replace

from audit_lib.model import recipes
from audit_lib.model.recipes import Edit
from audit_lib.roadmap import batching, traced
from audit_lib.roadmap.levers.case import Advice, Case
from audit_lib.roadmap.moves import Move, State
from audit_lib.units import count

_ALWAYS_CAPTURED = 8


def cuda_graph_batch(case: Case, state: State) -> Advice:
    facts, now = case.facts, state.prediction
    largest = max(facts.limits.graphs, default=None) or case.running(state).largest_graph
    eager = case.shows("off_graph", least=0.02) or (now and not now.on_graph)
    if not (eager and largest) or case.running(state).graphs_disabled or case.role == "prefill":
        return
    if not (case.known or facts.limits.graphs):
        return
    batch = batching.batch_to_cover(facts) if facts.activity.batch else now.batch if now else 0
    if batch <= largest:
        return
    edit = recipes.batch(state.deployment, case.role, math.ceil(batch))
    after = (
        replace(state, deployment=edit.applied(state.deployment))
        if isinstance(edit, Edit)
        else state
    )
    size = max(math.ceil(batch), case.running(after).largest_graph or 0)
    fallback = largest * facts.settings.attn_dp
    yield from case.offer("cuda_graph_batch", state, edit, size=size, fallback=fallback)


def cuda_graphs(case: Case, state: State) -> Advice:
    facts = case.facts
    if facts.settings.device == "cpu" or case.role == "prefill":
        return
    if case.prefill_only:
        if facts.limits.graphs_off and state.workload:
            tokens = count(round(state.workload.output_tokens), "token")
            yield case.refusal("cuda_graphs", "short_answers", tokens=tokens)
        return
    seen_eager = case.shows("off_graph") or traced.eager(facts, "decode")
    if case.known:
        for advice in case.offer("cuda_graphs", state, recipes.graphs(state.deployment, case.role)):
            yield replace(advice, warranted=True) if isinstance(advice, Move) else advice
    elif seen_eager and not facts.limits.graphs:
        batch = max(_ALWAYS_CAPTURED, math.ceil(batching.batch_to_cover(facts)))
        edit = recipes.batch(state.deployment, case.role, batch)
        covering = edit if isinstance(edit, Edit) and batch > _ALWAYS_CAPTURED else None
        move = case.move("cuda_graphs.unknown_cause", state, covering)
        switch = facts.release.spell("--disable-decode-cuda-graph", "--disable-cuda-graph")
        item = replace(move.item, remove_flags=tuple(filter(None, [switch])))
        yield replace(move, item=item, priced=False, warranted=True)


def overlap_schedule(case: Case, state: State) -> Advice:
    facts = case.facts
    if not facts.on("disable_overlap_schedule") or facts.settings.device == "cpu":
        return
    if case.role != "prefill" and not facts.noticed("overlap_disabled"):
        edit = recipes.overlap(state.deployment, case.role)
        for advice in case.offer("overlap_schedule", state, edit):
            yield replace(advice, warranted=True) if isinstance(advice, Move) else advice
