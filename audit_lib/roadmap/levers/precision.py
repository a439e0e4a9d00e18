"""Changes to the number formats. They can alter the model's answers."""

from audit_lib.model import recipes
from audit_lib.model.recipes import Edit, Refused
from audit_lib.roadmap.levers.case import Advice, Case
from audit_lib.roadmap.moves import State

NARROWER = {"bf16": "fp8", "fp8": "fp4"}


def kv_fp8(case: Case, state: State) -> Advice:
    settings = case.facts.settings
    if not case.known or settings.device != "cuda" or settings.positive("max_total_tokens"):
        return
    edit = recipes.kv_fp8(state.deployment, case.role)
    if isinstance(edit, Refused) and edit.already and case.shows("pool_full") and not state.moves:
        yield case.refusal("kv_fp8", "already")
    if case.role != "prefill":
        yield from case.offer("kv_fp8", state, state.with_room(case.role, edit))


def weight_quantisation(case: Case, state: State) -> Advice:
    deployment = state.deployment
    gpu, model = deployment.gpu, deployment.model
    if not (gpu and model) or (case.role == "prefill" and deployment.prefill):
        return
    pool = case.facts.pool
    now = deployment.weights or (pool and pool.precision.experts)
    narrower = NARROWER.get(now or "")
    if not (now and narrower and (gpu.fp8_tflops if narrower == "fp8" else gpu.fp4_tflops)):
        return
    edit = recipes.weights(deployment, case.role, narrower)
    loads_as_is = narrower == "fp8"
    lever = "weight_quantisation" if loads_as_is else "weight_quantisation.checkpoint"
    change = state.with_room(case.role, edit) if isinstance(edit, Edit) else edit
    yield from case.offer(lever, state, change, type=narrower.upper(), now=now.upper())
