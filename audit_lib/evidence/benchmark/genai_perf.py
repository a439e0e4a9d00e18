"""The summary exports of NVIDIA's genai-perf and of its successor AIPerf, as JSON or CSV."""

import re
from typing import Any

from audit_lib.evidence import sheet
from audit_lib.evidence.benchmark.record import Latency, Run
from audit_lib.evidence.benchmark.values import amount, at, failure, name, product, ratio, whole
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

_JSON_METRIC = re.compile(r'"(?:request|output_token)_throughput"\s*:\s*\{')
_CSV_METRIC = re.compile(r"output token throughput \((?:tokens/sec|per sec)\)", re.I)
_LABEL = re.compile(r"(.*?)\s*(?:\(([^()]*)\))?", re.S)
# Their default artifact folders end like this: `model-openai-chat-concurrency64`.
_FOLDER_LOAD = re.compile(r"(concurrency|request_rate)_?(\d+(?:\.\d+)?)")
_MILLISECONDS = {"ns": 1e-6, "us": 1e-3, "ms": 1.0, "s": 1e3, "sec": 1e3, "seconds": 1e3}
_STATISTICS = ("avg", "p50", "p90", "p95", "p99")


def _is_json(source: Source) -> bool:
    return source.head_text.lstrip().startswith("{")


def _is_header(keys: list[str]) -> bool:
    return keys[:2] == ["metric", "avg"]


def recognises(source: Source) -> bool:
    head = source.head_text
    if _is_json(source):
        return bool(_JSON_METRIC.search(head)) and '"unit"' in head
    return bool(_CSV_METRIC.search(head)) and sheet.find_header(head, _is_header) is not None


def read(source: Source) -> list[Run]:
    exports = source.documents if _is_json(source) else [_from_csv(source)]
    in_warm_up_folder = source.path.parent.name == "warmup"
    return [
        _run(export, in_warm_up_folder or _counts_as_warm_up(export))
        for export in exports
        if at(export, "output_token_throughput")
    ]


def _counts_as_warm_up(export: Any) -> bool:
    """AIPerf exports its warm-up phase too, with the same config: only the request count tells."""
    phases, sent = at(export, "input_config", "phases"), at(export, "request_count", "avg")
    listed = phases if sent and isinstance(phases, list) else []
    alike = [phase for phase in listed if at(phase, "requests") == sent]
    return bool(alike) and all(map(_is_warm_up, alike))


def _from_csv(source: Source) -> dict[str, Any]:
    """The CSV in the JSON's shape. Its second table has each value where the first has `avg`."""
    table = sheet.read_sheet(source.text(), _is_header)
    export: dict[str, Any] = {"input_config": dict(_FOLDER_LOAD.findall(source.path.parent.name))}
    for row, line in zip(table.rows, table.line_numbers, strict=True):
        label = _LABEL.fullmatch(row[0])
        if label and re.match(r"[\d.]", row[1]):
            export[sheet.key(label[1])] = {"unit": label[2]} | {
                key: table.number(cell, line)
                for key, cell in zip(table.keys, row, strict=False)
                if key in _STATISTICS
            }
    return export


def _run(export: dict[str, Any], warm_up: bool) -> Run:
    def mean(metric: str) -> float | None:
        return amount(at(export, metric, "avg"))

    config = export.get("input_config")
    succeeded, failed = whole(mean("request_count")), whole(mean("error_request_count"))
    duration_ms = _latency(export, "benchmark_duration").mean
    models = _setting(config, "model", "model_names") or _setting(at(config, "models"), "name")
    inputs = mean("input_sequence_length") or mean("num_input_token")
    outputs = mean("output_sequence_length") or mean("num_output_token")
    # The CSV rounds the request rate to two decimals, which is coarse for long answers.
    per_s = ratio(mean("output_token_throughput"), outputs) or mean("request_throughput")
    return Run(
        tool="aiperf" if {"aiperf_version", "benchmark_duration"} & set(export) else "genai-perf",
        model=name(models[0] if isinstance(models, list) and models else models),
        concurrency=whole(_setting(config, "concurrency")) or None,
        request_rate=amount(_setting(config, "request_rate", "rate")) or None,
        cold=warm_up or None,
        invalid=failure(succeeded, failed)
        or (WORDS("invalid.cancelled") if export.get("was_cancelled") is True else None),
        duration_s=product(duration_ms, 1e-3),
        requests=succeeded,
        failed=failed,
        mean_input_tokens=inputs,
        mean_output_tokens=outputs,
        input_tokens_per_s=product(per_s, inputs),
        output_tokens_per_s=mean("output_token_throughput"),
        ttft=_latency(export, "time_to_first_token"),
        # These tools average each request's gaps first, which is TPOT elsewhere.
        tpot=_latency(export, "inter_token_latency"),
        itl=_latency(export, "inter_chunk_latency"),
        e2e=_latency(export, "request_latency"),
    )


def _latency(export: dict[str, Any], metric: str) -> Latency:
    scale = _MILLISECONDS.get(str(at(export, metric, "unit")).lower())
    return Latency(*(product(amount(at(export, metric, key)), scale) for key in _STATISTICS))


def _setting(config: Any, *keys: str) -> Any:
    """The shallowest value under one of these keys, warm-up aside: each release moves them."""
    level = [config]
    while level:
        sections = [one for one in level if isinstance(one, dict) and not _is_warm_up(one)]
        if found := [one[key] for one in sections for key in keys if one.get(key)]:
            return found[0]
        lists = [item for one in level if isinstance(one, list) for item in one]
        level = lists + [item for one in sections for key, item in one.items() if key != "warmup"]
    return None


def _is_warm_up(section: dict[str, Any]) -> bool:
    return "warmup" in (section.get("name"), section.get("kind"))
