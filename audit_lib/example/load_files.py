"""What is seen of the simulated load: benchmark rows, traffic, metrics and GPU samples."""

import itertools
import json
from collections.abc import Iterator
from datetime import timedelta
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from audit_lib.example.forward import LAUNCH_S, SCHEDULER_S
from audit_lib.example.scenarios import GPUS, SLOW_RANK, SYSTEM_PROMPTS, Scenario
from audit_lib.example.scheduler import Run
from audit_lib.example.server_files import MODEL, READY, server_info, used_gib
from audit_lib.text import SYNTHETIC_MARK

_BLOCK_TOKENS = 512
_LONG_BUCKETS = (0.1, 0.2, 0.4, 0.6, 0.8, 1, 2, 4, 6, 8, 10, 20, 40, 60, 80, 100, 200, 400)
_SHORT_BUCKETS = (0.01, 0.015, 0.02, 0.025, 0.03, 0.035, 0.04, 0.06, 0.08, 0.1, 0.2, 0.4, 1, 2, 8)
_IDLE_W, _SPINNING_W, _WORKING_W = 115, 230, 610


@lru_cache(maxsize=16)
def _latencies(run: Run) -> dict[str, NDArray[np.float64]]:
    """In seconds. A token's gap is its decode step and any prefill that came before it."""
    sent, first, finished, tokens = np.array(
        [(one.sent, one.first_token, one.finished, one.output_tokens) for one in run.requests]
    ).T
    decodes = [step for step in run.steps if not step.batch.prefill]
    gaps = np.diff([decodes[0].end - decodes[0].seconds, *(step.end for step in decodes)])
    running = np.array([step.running for step in decodes])
    # A request's second token comes in the first decode step after its prefill.
    ends = np.array([step.end for step in decodes])
    joins = np.searchsorted(ends, first, side="right")
    stayed = running - np.bincount(joins, minlength=len(ends))
    return {
        "e2e_latency": finished - sent,
        "ttft": first - sent,
        "tpot": (finished - first) / (tokens - 1),
        "itl": np.concatenate([gaps.repeat(stayed), ends[joins] - first]),
    }


def benchmark_row(scenario: Scenario, run: Run) -> str:
    duration = run.end - run.start
    inputs = sum(request.input_tokens for request in run.requests)
    outputs = sum(request.output_tokens for request in run.requests)
    latencies = _latencies(run)
    last = run.steps[-40:]
    row: dict[str, Any] = {
        "tag": None,
        "backend": "sglang",
        "dataset_name": "generated-shared-prefix",
        "request_rate": float("inf"),
        "max_concurrency": run.concurrency,
        "server_info": server_info(
            scenario, sum(step.running for step in last) / sum(step.seconds for step in last)
        ),
        "duration": duration,
        "completed": len(run.requests),
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(run.requests) / duration,
        "input_throughput": inputs / duration,
        "output_throughput": outputs / duration,
        "total_throughput": (inputs + outputs) / duration,
    }
    for name, seconds in latencies.items():
        figures = [seconds.mean(), seconds.std(), *np.percentile(seconds, [50, 90, 95, 99])]
        for label, value in zip(
            ("mean", "std", "median", "p90", "p95", "p99"), figures, strict=True
        ):
            row[f"{label}_{name}_ms"] = 1000 * value
    row |= {"concurrency": latencies["e2e_latency"].sum() / duration, "accept_length": None}
    return json.dumps(row) + "\n"


def traffic(scenario: Scenario, run: Run) -> str:
    """The run's requests in Mooncake's format, where equal block ids mean a shared prefix."""
    shared = scenario.shared_tokens // _BLOCK_TOKENS
    unique = itertools.count(SYSTEM_PROMPTS * shared)
    rows: list[dict[str, Any]] = [
        {
            "timestamp": round(1000 * (request.sent - run.start)),
            "input_length": request.input_tokens,
            "output_length": request.output_tokens,
            "hash_ids": [
                request.system_prompt * shared + block if block < shared else next(unique)
                for block in range(-(-request.input_tokens // _BLOCK_TOKENS))
            ],
        }
        for request in run.requests
    ]
    rows[0]["note"] = SYNTHETIC_MARK
    return "".join(json.dumps(row) + "\n" for row in rows)


def metrics_scrape(scenario: Scenario, runs: list[Run]) -> str:
    """`/metrics` on the idle server once `runs` are over."""
    requests = [request for run in runs for request in run.requests]
    steps = [step for run in runs for step in run.steps]
    server = f'engine_type="unified",model_name="{MODEL}"'
    rank = f'{server},moe_ep_rank="0",pp_rank="0",tp_rank="0"'
    passes = dict.fromkeys(itertools.product((False, True), repeat=2), 0)
    for step in steps:
        passes[step.batch.prefill, step.timing.on_graph] += 1
    counters = {
        "prompt_tokens_total": {server: sum(one.input_tokens for one in requests)},
        "generation_tokens_total": {server: sum(one.output_tokens for one in requests)},
        "cached_tokens_total": {
            f'cache_source="device",{server}': sum(one.cached_tokens for one in requests)
        },
        "num_requests_total": {server: len(requests)},
        "num_retracted_requests_total": {rank: sum(step.retracted for step in steps)},
        "cuda_graph_passes_total": {
            f'mode="{"prefill" if prefill else "decode"}_{"cuda_graph" if graph else "none"}",'
            + rank: count
            for (prefill, graph), count in passes.items()
        },
    }
    idle = ("num_running_reqs", "num_queue_reqs", "num_used_tokens", "token_usage")
    gauges = dict.fromkeys(idle, 0) | {"max_total_num_tokens": scenario.pool_tokens}
    lines = [f"# {SYNTHETIC_MARK}"]
    for name, series in counters.items():
        lines.append(f"# TYPE sglang:{name} counter")
        lines += [f"sglang:{name}{{{labels}}} {value:.1f}" for labels, value in series.items()]
    for name, value in gauges.items():
        lines += [f"# TYPE sglang:{name} gauge", f"sglang:{name}{{{rank}}} {value:.1f}"]
    latencies = [_latencies(run) for run in runs]
    for name, key, buckets in (
        ("time_to_first_token_seconds", "ttft", _LONG_BUCKETS),
        ("inter_token_latency_seconds", "itl", _SHORT_BUCKETS),
        ("e2e_request_latency_seconds", "e2e_latency", _LONG_BUCKETS),
    ):
        seconds = np.concatenate([one[key] for one in latencies])
        lines += _histogram(f"sglang:{name}", server, seconds, buckets)
    return "\n".join([*lines, ""])


def _histogram(
    name: str, labels: str, seconds: NDArray[np.float64], buckets: tuple[float, ...]
) -> Iterator[str]:
    yield f"# TYPE {name} histogram"
    yield f"{name}_sum{{{labels}}} {seconds.sum()}"
    for bound in buckets:
        count = np.count_nonzero(seconds <= bound)
        yield f'{name}_bucket{{{labels},le="{float(bound)}"}} {count:.1f}'
    yield f'{name}_bucket{{{labels},le="+Inf"}} {len(seconds):.1f}'
    yield f"{name}_count{{{labels}}} {len(seconds):.1f}"


def gpu_samples(scenario: Scenario, run: Run) -> str:
    """`nvidia-smi --query-gpu` each second. Utilisation counts any kernel, even one that spins."""
    ends, seconds, working, host_bound = np.array(
        [
            (step.end, step.seconds, step.timing.working, step.timing.host_bound)
            for step in run.steps
        ]
    ).T
    ticks = np.arange(run.start, run.end, 1.0)

    def per_second(amounts: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.ediff1d(np.interp(ticks, [run.start, *ends], [0, *amounts.cumsum()]))

    # When the host is the limit, the other ranks idle only until their first all-reduce.
    others = per_second(0.995 * seconds - host_bound * (SCHEDULER_S + 8 * LAUNCH_S.min()))
    slow = per_second(np.where(host_bound, working, 0.995 * seconds))
    lines = [
        "timestamp, index, name, utilization.gpu [%], memory.used [MiB], memory.total [MiB], "
        "power.draw [W]"
    ]
    for tick, work, *busy in zip(ticks[1:], per_second(working), others, slow, strict=True):
        stamp = f"{READY + timedelta(seconds=tick):%Y/%m/%d %H:%M:%S.%f}"[:-3]
        for gpu in range(GPUS):
            share = busy[gpu == SLOW_RANK]
            watts = _IDLE_W * (1 - share) + _SPINNING_W * (share - work) + _WORKING_W * work
            lines.append(
                f"{stamp}, {gpu}, NVIDIA H200, {100 * share:.0f} %, "
                f"{1024 * used_gib(scenario):.0f} MiB, 143771 MiB, {watts:.2f} W"
            )
    return "\n".join([*lines, ""])
