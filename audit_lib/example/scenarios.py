"""The simulated server and its traffic: a healthy pair, and what each bottleneck changes."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

from audit_lib.params.synthetic import Bottleneck, Synthetic

GPUS = 8
GPU_GIB, WEIGHTS_GIB, CONTEXT_GIB = 139.8, 79.6, 1.4
KV_BYTES_PER_TOKEN = 61 * 576 * 2
CHUNK_TOKENS = 8192
PREFILL_GRAPH_TOKENS = 4096
SYSTEM_PROMPTS = 8
# This rank's scheduler shares a core with the tokenizer, so it launches kernels slowest.
SLOW_RANK = 3
HOT_RANK = 5


@dataclass(frozen=True, eq=False)
class Scenario:
    """DeepSeek-V3 in FP8 on 8 H200, with TP 8 and EP 8.

    Each prompt opens with one of a few system prompts of `shared_tokens`. The sweep runs every
    concurrency; traces, scrapes and telemetry are taken at `focus`.
    """

    graph_max_batch: int = 256
    max_running: int | None = None
    mem_fraction: float = 0.9
    radix_cache: bool = True
    moe_runner: str = "deep_gemm"
    nvlink_all_reduce: bool = True
    placed: bool = False
    hot_gpu_weight: float = 1.0
    input_tokens: int = 1024
    shared_tokens: int = 512
    output_tokens: int = 1024
    sweep: tuple[int, ...] = (32, 64, 128, 192)
    focus: int = 128

    @cached_property
    def pool_tokens(self) -> int:
        free_gib = self.mem_fraction * GPU_GIB - WEIGHTS_GIB - CONTEXT_GIB
        return int(free_gib * 2**30 / KV_BYTES_PER_TOKEN)

    @property
    def running_limit(self) -> int:
        return self.max_running or 2048

    @cached_property
    def graph_batches(self) -> list[int]:
        return [1, 2, 4, 8, 12, *range(16, self.graph_max_batch + 1, 8)]


_LONG_PROMPTS = {"input_tokens": 3072, "sweep": (32, 64, 128)}
# For each bottleneck: what holds with the fault, then what the fix changes.
_PLANTED: dict[Bottleneck, tuple[dict[str, Any], dict[str, Any]]] = {
    "host": ({"graph_max_batch": 64}, {"graph_max_batch": 256}),
    "prefill": (
        _LONG_PROMPTS | {"shared_tokens": 2560, "output_tokens": 96, "radix_cache": False},
        {"radix_cache": True},
    ),
    "kv_memory": ({"mem_fraction": 0.615}, {"mem_fraction": 0.9}),
    "kernel": ({"moe_runner": "triton"}, {"moe_runner": "deep_gemm"}),
    "communication": ({"nvlink_all_reduce": False}, {"nvlink_all_reduce": True}),
    "expert_imbalance": (
        _LONG_PROMPTS | {"shared_tokens": 0, "output_tokens": 16, "hot_gpu_weight": 6.0},
        {"placed": True},
    ),
    "admission": (
        {"max_running": 32, "graph_max_batch": 32},
        {"max_running": 256, "graph_max_batch": 256},
    ),
    "underload": ({"sweep": (2, 4), "focus": 4}, {"sweep": (32, 64, 128, 192), "focus": 128}),
    "capacity": ({"sweep": (64, 128, 256), "focus": 256}, {}),
}


@cache
def scenario_for(spec: Synthetic) -> Scenario:
    fault, fix = _PLANTED[spec.bottleneck]
    return replace(Scenario(**fault), **(fix if spec.fixed else {}))
