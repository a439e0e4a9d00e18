"""The result rows of SGLang's and vLLM's serving benchmarks, which share their ancestry."""

import re
from dataclasses import replace
from typing import Any

import polars as pl

from audit_lib.errors import EvidenceError
from audit_lib.evidence.benchmark.record import REQUEST_COLUMNS, Latency, Run
from audit_lib.evidence.benchmark.values import amount, failure, name, product, ratio, whole
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

Row = dict[str, Any]

_MARKS = re.compile(r'"(output_throughput|total_output_tokens|completed|dataset_name|backend)"\s*:')
_SOURCE = ("dataset_name", "backend")
_STATISTICS = {"mean": "mean", "p50": "median", "p90": "p90", "p95": "p95", "p99": "p99"}


def recognises(source: Source) -> bool:
    """A large `server_info` can push the totals out of the head; the keys before it then tell."""
    head = source.head_text.lstrip()
    if not re.match(r'(\[\s*)?\{\s*"', head):
        return False
    keys = set(_MARKS.findall(head))
    if {"dataset_name", "backend"} <= keys and '"server_info"' in head:
        return True
    return len(keys & {"output_throughput", "total_output_tokens", "completed"}) >= 2


def read(source: Source) -> list[Run]:
    rows = [row for one in source.documents for row in (one if isinstance(one, list) else [one])]
    for lost in tuple(source.warnings):  # the row that is cut off may be the load to price
        source.doubt(lost)
    results = [row for row in rows if _is_result(row)]
    if len(results) < len(rows):
        source.warn(WORDS("reports.other_rows", others=len(rows) - len(results), rows=len(rows)))
    return [_with_server(run_from(row), row, source) for row in results]


def _is_result(row: Any) -> bool:
    return isinstance(row, dict) and ("output_throughput" in row or "total_output_tokens" in row)


def _with_server(run: Run, row: Row, source: Source) -> Run:
    from audit_lib.evidence.server_info import from_reply, replies_in

    reply = row.get("server_info")
    if not (isinstance(reply, dict) and reply):
        return run
    try:
        workers = tuple(from_reply(one, source.name) for one in replies_in(reply) or [reply])
        return replace(run, server=from_reply(reply, source.name), workers=workers)
    except EvidenceError as error:
        source.warn(WORDS("reports.server_info", error=error))
        return run


def run_from(row: Row) -> Run:
    """One row. The text report is turned into the same keys."""
    duration, completed = amount(row.get("duration")), whole(row.get("completed"))
    inputs, outputs = amount(row.get("total_input_tokens")), amount(row.get("total_output_tokens"))
    requests = _per_request(row)
    failed = _failed(row, completed, requests)
    from_sglang = any(key in row for key in ("total_output_tokens_retokenized", "server_info"))
    return Run(
        tool="sglang" if from_sglang else "vllm",
        model=name(row.get("model_id")),
        workload=_nominal_workload(row),
        dataset=" over ".join(filter(None, map(name, map(row.get, _SOURCE)))) or None,
        concurrency=whole(row.get("max_concurrency")) or None,
        request_rate=amount(row.get("request_rate")) or None,
        invalid=failure(completed, failed),
        duration_s=duration,
        requests=completed,
        failed=failed,
        mean_input_tokens=ratio(inputs, completed),
        mean_output_tokens=ratio(outputs, completed),
        cached_tokens=whole(row.get("total_cached_tokens")),
        achieved_concurrency=amount(row.get("concurrency")),
        accept_length=amount(row.get("accept_length") or row.get("spec_decode_acceptance_length")),
        text_share=ratio(amount(row.get("total_output_tokens_retokenized")), outputs),
        input_tokens_per_s=amount(row.get("input_throughput")) or ratio(inputs, duration),
        output_tokens_per_s=amount(row.get("output_throughput")) or ratio(outputs, duration),
        peak_output_tokens_per_s=amount(row.get("max_output_tokens_per_s")),
        ttft=_latency(row, requests, "ttft_ms", "ttft"),
        tpot=_latency(row, requests, "tpot_ms", "tpot"),
        itl=_latency(row, None, "", "itl"),
        e2e=_latency(row, requests, "e2e_ms", "e2e_latency", "e2el"),
        per_request=requests,
    )


def _nominal_workload(row: Row) -> str | None:
    """SGLang draws random lengths between ratio x length and length; this names their means."""
    lengths = amount(row.get("random_input_len")), amount(row.get("random_output_len"))
    least = amount(row.get("random_range_ratio"))
    if row.get("dataset_name") not in ("random", "random-ids") or least is None:
        return None
    if not (lengths[0] and lengths[1] and "total_output_tokens_retokenized" in row):
        return None
    mean = (1 + least) / 2
    return f"{max(1, round(lengths[0] * mean))}in-{max(1, round(lengths[1] * mean))}out"


def _failed(row: Row, completed: int | None, requests: pl.DataFrame | None) -> int | None:
    if (failed := whole(row.get("failed"))) is not None:
        return failed
    if requests is not None:
        return requests.height - int(requests["ok"].sum())
    sent = whole(row.get("num_prompts"))
    return None if sent is None or completed is None else max(0, sent - completed)


def _latency(row: Row, requests: pl.DataFrame | None, column: str, *metrics: str) -> Latency:
    """The row's own statistics, with those that it lacks taken from its per-request figures."""
    sampled = Latency() if requests is None else Latency.of(requests.filter("ok")[column])
    found = {}
    for field, statistic in _STATISTICS.items():
        keys = [f"{statistic}_{metric}" for metric in metrics]
        # vLLM's forks drop the `_ms` from a key when they write seconds.
        stated = [amount(row.get(f"{key}_ms")) for key in keys]
        stated += [product(amount(row.get(key)), 1000) for key in keys]
        found[field] = next(filter(None, stated), getattr(sampled, field))
    return Latency(**found)


def _per_request(row: Row) -> pl.DataFrame | None:
    columns: list[Any] = [row.get(key) for key in ("input_lens", "output_lens", "ttfts", "itls")]
    if not all(isinstance(one, list) and one and len(one) == len(columns[0]) for one in columns):
        return None
    rows = []
    for inputs, outputs, first_s, gaps_s in zip(*columns, strict=True):
        tokens, ttft_ms = whole(outputs) or 0, product(amount(first_s) or None, 1000)
        gaps = gaps_s if isinstance(gaps_s, list) else []
        decode_ms = 1000 * sum(amount(gap) or 0 for gap in gaps)
        tpot_ms = decode_ms / (tokens - 1) if tokens > 1 and decode_ms else None
        e2e_ms = ttft_ms + decode_ms if ttft_ms else None
        rows.append((None, whole(inputs), tokens, None, ttft_ms, tpot_ms, e2e_ms, tokens > 0))
    return pl.DataFrame(rows, schema=REQUEST_COLUMNS, orient="row")
