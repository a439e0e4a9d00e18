"""GuideLLM's JSON report: one benchmark for each rate or number of streams."""

from typing import Any

from audit_lib.evidence.benchmark.record import Latency, Run
from audit_lib.evidence.benchmark.values import amount, at, failure, name, product, ratio, whole
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

# Requests that a time limit cut off, for each that finished. Their tokens are not counted.
_MOST_UNFINISHED = 0.5


def recognises(source: Source) -> bool:
    head = source.head_text.lstrip()
    marked = '"guidellm_version"' in head or '"generative_benchmark"' in head
    return head.startswith("{") and marked


def read(source: Source) -> list[Run]:
    lists = [at(report, "benchmarks") for report in source.documents]
    return [_run(one) for found in lists if isinstance(found, list) for one in found]


def _run(benchmark: Any) -> Run:
    def successful(metric: str, *path: str) -> float | None:
        return amount(at(benchmark, "metrics", metric, "successful", *path))

    def latency(metric: str, scale: float = 1) -> Latency:
        percentiles = [successful(metric, "percentiles", p) for p in ("p50", "p90", "p95", "p99")]
        values = [successful(metric, "mean"), *percentiles]
        return Latency(*(product(value or None, scale) for value in values))

    totals = at(benchmark, "metrics", "request_totals") or at(benchmark, "request_totals")
    succeeded, failed = whole(at(totals, "successful")), whole(at(totals, "errored"))
    duration = amount(at(benchmark, "duration"))
    inputs = successful("prompt_token_count", "mean")
    outputs = successful("output_token_count", "mean")
    strategies = [at(benchmark, section, "strategy") for section in ("config", "scheduler", "args")]
    strategy = next(filter(None, strategies), None)
    return Run(
        tool="guidellm",
        model=name(at(benchmark, "config", "backend", "model"))
        or name(at(benchmark, "worker", "backend_model")),
        concurrency=_concurrency(strategy),
        request_rate=amount(at(strategy, "rate")) or None,
        invalid=failure(succeeded, failed) or _cut_short(succeeded, at(totals, "incomplete")),
        duration_s=duration,
        requests=succeeded,
        failed=failed,
        mean_input_tokens=inputs,
        mean_output_tokens=outputs,
        achieved_concurrency=successful("request_concurrency", "mean"),
        input_tokens_per_s=ratio(product(inputs, succeeded), duration),
        output_tokens_per_s=ratio(product(outputs, succeeded), duration),
        ttft=latency("time_to_first_token_ms"),
        # GuideLLM's own "time per output token" counts the wait for the first token too.
        tpot=latency("inter_token_latency_ms"),
        e2e=latency("request_latency", 1000),
    )


def _cut_short(succeeded: int | None, incomplete: Any) -> str | None:
    unfinished = whole(incomplete) or 0
    if not succeeded or unfinished <= _MOST_UNFINISHED * succeeded:
        return None
    return WORDS("invalid.cut_off", unfinished=unfinished, sent=succeeded + unfinished)


def _concurrency(strategy: Any) -> int | None:
    """A rate strategy's `max_concurrency` is only a safety limit."""
    kind = at(strategy, "type_")
    if kind == "synchronous":
        return 1
    return whole(at(strategy, "max_concurrency" if kind == "throughput" else "streams")) or None
