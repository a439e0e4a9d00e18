"""One forward pass of DeepSeek-V3 on an H200: its kernels, and how long the step takes.

A kernel takes a fixed start-up time, plus the longer of its arithmetic and its memory traffic at
a share of the peak rate. So no step can beat the hardware.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from audit_lib.example.routing import DENSE_LAYERS, MOE_LAYERS, Routing, routing_of
from audit_lib.example.scenarios import GPUS, PREFILL_GRAPH_TOKENS, SLOW_RANK, Scenario

BYTES_PER_S, FP8_FLOPS, BF16_FLOPS = 4.8e12, 1979e12, 989e12
START_UP_S, BETWEEN_KERNELS_S, SCHEDULER_S = 6e-6, 0.3e-6, 400e-6
# Host time for each kernel launched without a graph. It stands for all the Python around it.
LAUNCH_S = np.where(np.arange(GPUS) == SLOW_RANK, 52e-6, 42e-6)
HIDDEN, HEADS, VOCABULARY = 7168, 128 // GPUS, 129280
# Shares of peak bandwidth and of peak arithmetic. Triton has no tuned configuration here.
_MOE_EFFICIENCY = {"deep_gemm": (0.86, 0.4), "triton": (0.27, 0.14)}

_NORM = "void flashinfer::norm::FusedAddRMSNormKernel<8u, __nv_bfloat16>(__nv_bfloat16*, float)"
_QUANT = "void per_token_group_quant_8bit_kernel<__nv_bfloat16, c10::Float8_e4m3fn>(void*, float*)"
_ROPE = "void flashinfer::BatchQKApplyRotaryPosIdsCosSinCacheKernel<true, 64u, __nv_bfloat16>(int)"
_ATTENTION = (
    "void cutlass::device_kernel<flash::enable_sm90<flash::FlashAttnFwdSm90<{}> > >(Params)"
)
_ACTIVATION = "void flashinfer::activation::act_and_mul_kernel<__nv_bfloat16, silu>(int)"
_GATE = "void moe_fused_gate_kernel<float, 32, 256, 8, 4, 24, 6>(void*, void*, float*, int*)"
_SAMPLE = "void flashinfer::sampling::TopKTopPSamplingFromProbKernel<1024u, float, int>(float*)"
_GEMM = "void deep_gemm::sm90_fp8_gemm_1d2d_impl<{}u, {}u, (deep_gemm::GemmType){}>(float*, int*)"
_CUSTOM_REDUCE = "void sglang::cross_device_reduce_2stage<__nv_bfloat16, 8>(sglang::RankData*, int)"
_NCCL_REDUCE = "ncclDevKernel_AllReduce_Sum_bf16_RING_LL(ncclDevKernelArgsStorage<4096ul>)"


class Batch(NamedTuple):
    """`attended` counts pairs of a new token and a token that it attends to."""

    prefill: bool
    requests: int
    tokens: int
    attended: int


@dataclass(frozen=True, eq=False)
class Kernel:
    """`seconds` is one figure, or [MoE layers, GPUs] where it depends on routing.

    The two shares are the parts of peak bandwidth and peak arithmetic that it reaches on rank 0.
    """

    name: str
    seconds: float | NDArray[np.float64]
    memory_share: float = 0.0
    compute_share: float = 0.0
    collective: bool = False


@dataclass(frozen=True, eq=False)
class Pass:
    on_graph: bool
    dense_layer: list[Kernel]
    moe_layer: list[Kernel]
    head: list[Kernel]


class Timing(NamedTuple):
    """`working` is the mean time that a GPU spends neither idle nor waiting for another."""

    seconds: float
    working: float
    on_graph: bool
    host_bound: bool


def forward_pass(scenario: Scenario, batch: Batch) -> Pass:
    """A graph runs at the next size up that was captured."""
    if batch.prefill:
        tokens = -(-batch.tokens // 256) * 256
        on_graph = tokens <= PREFILL_GRAPH_TOKENS
    else:
        on_graph = batch.tokens <= scenario.graph_max_batch
        sizes = (size for size in scenario.graph_batches if size >= batch.tokens)
        tokens = next(sizes, -(-batch.tokens // 8) * 8)
    before, after, dense, moe = _layer_parts(scenario, tokens, batch.prefill)
    attention = [*before, _attention(batch), *after]
    logits = HIDDEN * VOCABULARY // GPUS
    head = [
        _kernel("nvjet_tst_128x128_64x6_TNT", 2 * logits, 2 * logits * batch.requests / BF16_FLOPS),
        _kernel(_SAMPLE, 12 * batch.requests * VOCABULARY),
    ]
    return Pass(on_graph, attention + dense, attention + moe, head)


@lru_cache(maxsize=8192)
def timing(scenario: Scenario, batch: Batch) -> Timing:
    """Every layer waits for its slowest GPU, and an eager step for its slowest host."""
    one = forward_pass(scenario, batch)
    slowest = working = launches = 0.0
    for kernels, times in (
        (one.dense_layer, DENSE_LAYERS),
        (one.moe_layer, MOE_LAYERS),
        (one.head, 1),
    ):
        launches += times * len(kernels)
        for kernel in kernels:
            if isinstance(kernel.seconds, float):
                slowest += times * kernel.seconds
                working += times * kernel.seconds
            else:
                slowest += kernel.seconds.max(axis=1).sum()
                working += kernel.seconds.sum() / GPUS
    gpu = float(slowest + launches * BETWEEN_KERNELS_S)
    host = 0.0 if one.on_graph else float(launches * LAUNCH_S.max() + SCHEDULER_S)
    return Timing(max(gpu, host), float(working), one.on_graph, host > gpu)


@cache
def _layer_parts(scenario: Scenario, tokens: int, prefill: bool) -> tuple[list[Kernel], ...]:
    """The kernels before attention and after it, then a dense MLP's, then a MoE block's."""
    hidden_bytes = 2 * tokens * HIDDEN
    norm, reduce = _kernel(_NORM, 4 * hidden_bytes), _all_reduce(scenario, hidden_bytes)
    before = [
        norm,
        _kernel(_QUANT, 1.5 * hidden_bytes),
        _gemm(tokens, 2112, HIDDEN),
        _gemm(tokens, HEADS * 192 + HEADS * 256 // 3, 1536),
        _kernel(_ROPE, 4 * tokens * (HEADS + 1) * 64),
        _kernel("set_mla_kv_buffer_kernel", 4 * tokens * 576),
    ]
    after = [_gemm(tokens, HIDDEN, HEADS * 128), reduce, norm]
    dense = [_gemm(tokens, 4608, HIDDEN), _kernel(_ACTIVATION, 6 * tokens * 2304)]
    moe = [
        _kernel(_GATE, 2 * 256 * HIDDEN + hidden_bytes),
        _gemm(tokens, 3 * 2048 // GPUS, HIDDEN),
        _experts(scenario, tokens, prefill, 4096, HIDDEN),
        _kernel(_ACTIVATION, 6 * tokens * 2048),
        _experts(scenario, tokens, prefill, HIDDEN, 2048),
        _kernel("post_reorder_triton_kernel", 2 * hidden_bytes),
    ]
    return before, after, [*dense, _gemm(tokens, HIDDEN, 2304), reduce], [*moe, reduce]


def _kernel(name: str, moved_bytes: float, arithmetic_s: float = 0.0) -> Kernel:
    memory_s = moved_bytes / BYTES_PER_S
    seconds = START_UP_S + max(memory_s / 0.8, arithmetic_s / 0.6)
    return Kernel(name, seconds, memory_s / seconds, arithmetic_s / seconds)


def _gemm(tokens: int, rows: int, columns: int) -> Kernel:
    moved_bytes = rows * columns + tokens * (2 * rows + columns)
    arithmetic_s = 2 * tokens * rows * columns / FP8_FLOPS
    return _kernel(_GEMM.format(rows, columns, 0), moved_bytes, arithmetic_s)


def _attention(batch: Batch) -> Kernel:
    """Decode reads the whole latent cache on every rank; prefill expands it into heads."""
    if batch.prefill:
        flops = 2 * batch.attended * HEADS * (192 + 128)
        moved_bytes = 2 * batch.tokens * HEADS * 640
        return _kernel(_ATTENTION.format("192, 128"), moved_bytes, flops / BF16_FLOPS)
    flops = 2 * batch.attended * HEADS * (576 + 512)
    return _kernel(_ATTENTION.format("64, 512"), 2 * 576 * batch.attended, flops / BF16_FLOPS)


def _experts(scenario: Scenario, tokens: int, prefill: bool, rows: int, columns: int) -> Kernel:
    """A GPU reads each of its experts that any token picked, and multiplies for every pick."""
    picks = _picks_by_gpu(routing_of(scenario), tokens)
    memory_s = (picks > 0) * (rows * columns / BYTES_PER_S)
    arithmetic_s = picks * (2 * rows * columns / FP8_FLOPS)
    bandwidth, arithmetic = _MOE_EFFICIENCY[scenario.moe_runner]
    seconds = START_UP_S + np.maximum(memory_s / bandwidth, arithmetic_s / arithmetic).sum(axis=2)
    grouped = _GEMM.format(rows, columns, 1 if prefill else 2)
    name = grouped if scenario.moe_runner == "deep_gemm" else "fused_moe_kernel"
    rank_0 = seconds[:, 0].sum()
    return Kernel(name, seconds, memory_s[:, 0].sum() / rank_0, arithmetic_s[:, 0].sum() / rank_0)


@lru_cache(maxsize=128)
def _picks_by_gpu(routing: Routing, tokens: int) -> NDArray[np.int64]:
    return routing.by_gpu(routing.picks(tokens))


def _all_reduce(scenario: Scenario, message_bytes: int) -> Kernel:
    """Without peer access, NCCL copies through host memory."""
    if not scenario.nvlink_all_reduce:
        return Kernel(_NCCL_REDUCE, 60e-6 + message_bytes / 10e9, collective=True)
    name = _CUSTOM_REDUCE if message_bytes <= 8 * 2**20 else _NCCL_REDUCE
    return Kernel(name, 9e-6 + message_bytes / 240e9, collective=True)
