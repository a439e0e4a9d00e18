"""Build the arithmetic's view of a server, from its own settings or from the params."""

import math
from dataclasses import replace

from audit_lib.measure.setup.result import Origin
from audit_lib.measure.setup.servers import Server
from audit_lib.model.gpus import GIB, Gpu
from audit_lib.model.memory import derived_kv_bytes_per_token, derived_weight_bytes
from audit_lib.model.pool import Layout, Pool
from audit_lib.model.precision import Precision, dtype_named
from audit_lib.model.shape import ModelShape
from audit_lib.params.scope import Model
from audit_lib.words import Words

WORDS = Words(__file__)

_USUAL_DRAFT_TOKENS = 4
# Loaded weights exceed the matrices by scales, buffers and copies made for kernels.
_LOGGED_OVER_DERIVED = (0.9, 1.25)
_LEAST_ACCOUNTED_SHARE = 0.7
_KV_TOLERANCE = {"compressed": 0.3}


def planned_pool(shape: ModelShape, gpu: Gpu, layout: Layout, plan: Model) -> Pool | None:
    precision = shape.precision or (Precision() if plan.weights else None)
    if precision is None:
        return None
    precision = precision.with_weights(plan.weights) if plan.weights else precision
    accepted = plan.accept_length or 1.0
    return Pool(
        shape,
        gpu,
        layout,
        replace(precision, kv=plan.kv_cache or _default_kv(shape, gpu, precision)),
        plan.mem_fraction,
        draft_tokens=max(_USUAL_DRAFT_TOKENS, math.ceil(accepted)) if accepted > 1 else 1,
        accept_length=accepted,
    )


def _default_kv(shape: ModelShape, gpu: Gpu, precision: Precision) -> str:
    sparse_on_blackwell = shape.attention == "sparse_mla" and gpu.generation == "blackwell"
    return "fp8" if sparse_on_blackwell or shape.attention == "compressed" else precision.kv


def running_pool(
    shape: ModelShape, gpu: Gpu, layout: Layout, plan: Model, server: Server, cautions: list[str]
) -> Pool | None:
    """None if the config cannot be that of the model that the server loaded."""
    settings = server.settings
    settled = shape.precision and server.reported
    weights = server_weights(server, shape) or (None if settled else plan.weights)
    own = Model.model_construct(weights=weights, kv_cache=_server_kv(server))
    if (pool := planned_pool(shape, gpu, layout, own)) is None:
        return None
    drafts = settings.positive("speculative_num_draft_tokens") or _USUAL_DRAFT_TOKENS
    drafts = drafts if settings.speculation else 1
    accepted = server.accept_length or plan.accept_length
    if drafts > 1 and not accepted:
        cautions.append(WORDS("pool.no_accept_length", drafts=drafts))
    pool = replace(
        pool,
        mem_fraction=settings.mem_fraction,
        draft_tokens=drafts,
        accept_length=min(drafts, accepted or drafts),
        logged=server.logged,
    )
    agreed = _agreeing_with_log(pool, cautions)
    return agreed and _on_this_gpu(agreed, cautions)


def server_weights(server: Server, shape: ModelShape | None) -> str | None:
    """None where the server only repeats the checkpoint's scheme, whose experts may be narrower."""
    named = dtype_named(server.quantization) or dtype_named(server.settings.word("quantization"))
    return None if shape and shape.precision and named == shape.precision.mlp else named


def _server_kv(server: Server) -> str | None:
    return dtype_named(server.kv_dtype) or dtype_named(server.settings.word("kv_cache_dtype"))


def precision_origins(plan: Model, server: Server | None) -> dict[str, Origin]:
    if server and not server.reported:
        origin: Origin = "evidence" if server.files else "params"
        stated = server.typed and server.typed.word("kv_cache_dtype")
        return {
            "weights": "params" if plan.weights else "evidence",
            "kv_cache": origin if stated else "assumed",
        }
    if server:
        return {"weights": "evidence", "kv_cache": "evidence"}
    return {
        "weights": "params" if plan.weights else "evidence",
        "kv_cache": "params" if plan.kv_cache else "assumed",
    }


def _agreeing_with_log(pool: Pool, cautions: list[str]) -> Pool | None:
    logged_kv, derived_kv = pool.logged.kv_bytes_per_token, derived_kv_bytes_per_token(pool)
    if logged_kv and abs(derived_kv / logged_kv - 1) > _KV_TOLERANCE.get(pool.model.attention, 0.1):
        cautions.append(WORDS("pool.kv_size", logged=logged_kv, derived=derived_kv))
    logged = pool.logged.weight_bytes
    if not logged or logged < GIB:
        return pool
    low, high = _LOGGED_OVER_DERIVED
    mismatch = WORDS("pool.weights", logged=logged / GIB, derived=derived_weight_bytes(pool) / GIB)
    for dtype in (pool.precision.experts, "fp8", "fp4", "bf16"):
        candidate = replace(pool, precision=pool.precision.with_weights(dtype))
        if low <= logged / derived_weight_bytes(candidate) <= high:
            if dtype != pool.precision.experts:
                cautions.append(
                    WORDS("pool.other_precision", mismatch=mismatch, precision=dtype.upper())
                )
            return candidate
    cautions.append(WORDS("pool.no_precision", mismatch=mismatch))
    return None


def _on_this_gpu(pool: Pool, cautions: list[str]) -> Pool:
    """Logged sizes that add up to another GPU's memory say nothing about the fit on this one."""
    logged = pool.logged
    if not (logged.weight_bytes and logged.kv_tokens and logged.kv_bytes_per_token):
        return pool
    total = logged.weight_bytes + logged.kv_tokens * logged.kv_bytes_per_token
    total += logged.free_bytes or 0
    least = _LEAST_ACCOUNTED_SHARE * pool.memory_bytes if logged.free_bytes else 0
    if least <= total <= pool.memory_bytes:
        return pool
    cautions.append(
        WORDS("pool.other_gpu", total=total / GIB, gpu=pool.gpu.name, memory=pool.gpu.memory_gib)
    )
    return replace(pool, logged=replace(logged, kv_tokens=None, free_bytes=None))


def with_plan(pool: Pool, plan: Model) -> Pool | None:
    """The running pool as the params would change it, or None if they change nothing."""
    layout = pool.layout
    if plan.layout and str(Layout.planned(plan.layout)) != str(layout):
        layout = Layout.planned(plan.layout)
    changed = pool.changed(
        kv=plan.kv_cache,
        weights=plan.weights,
        layout=layout,
        mem_fraction=plan.mem_fraction or pool.mem_fraction,
    )
    return None if replace(changed, measured_on=None) == pool else changed
