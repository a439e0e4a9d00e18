"""The report that SGLang's and vLLM's benchmarks print, on its own or inside a server's log."""

import re
from collections.abc import Iterable, Iterator

from audit_lib.evidence.benchmark.record import Benchmark, Run
from audit_lib.evidence.benchmark.serving_json import Row, run_from
from audit_lib.evidence.record import Record
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

_BANNER = "serving benchmark result"
# Progress bars can push the first report far down the file.
_PREAMBLE = re.compile(r"benchmark_args=|Starting main benchmark run|Traffic request rate: ")
_SERVER_LOG = re.compile(r"(?:Decode|Prefill) batch\b|server_args=|ServerArgs\(", re.I)
_ARGUMENT = re.compile(
    r"\b(dataset_name|num_prompts|random_(?:input_len|output_len|range_ratio))='?([\w.-]+)"
)
_KEYS = {
    "backend": "backend",
    "traffic request rate": "request_rate",
    "request rate configured (rps)": "request_rate",
    "max request concurrency": "max_concurrency",
    "max reqeuest concurrency": "max_concurrency",
    "maximum request concurrency": "max_concurrency",
    "successful requests": "completed",
    "failed requests": "failed",
    "benchmark duration (s)": "duration",
    "total input tokens": "total_input_tokens",
    "total cached tokens": "total_cached_tokens",
    "total generated tokens": "total_output_tokens",
    "total generated tokens (retokenized)": "total_output_tokens_retokenized",
    "input token throughput (tok/s)": "input_throughput",
    "output token throughput (tok/s)": "output_throughput",
    "peak output token throughput (tok/s)": "max_output_tokens_per_s",
    "concurrency": "concurrency",
    "accept length": "accept_length",
    "acceptance length": "accept_length",
} | {
    f"{statistic} {metric} (ms)": f"{statistic}_{metric.replace(' ', '_')}_ms"
    for statistic in ("mean", "median", "p90", "p95", "p99")
    for metric in ("ttft", "tpot", "itl", "e2e latency", "e2el")
}
_LABELS = "|".join(map(re.escape, _KEYS))
# A launcher's prefix may come first. After a word, only a capital starts a label of its own.
_FIGURE = re.compile(rf"(?:^\s*|[^A-Za-z\s]\s*|\s(?=[A-Z]))((?i:{_LABELS})):\s+(\S+)\s*$", re.A)
_END = re.compile(r"={30,}\s*$")
_LONGEST_LINE = 400
MARKS = rf"(?i)num_prompts=|{_BANNER}|={{30}}|(?:{_LABELS}): ".replace("\\ ", " ")
"""Matches every line that `reports_in` needs."""


def recognises(source: Source) -> bool:
    """A server log with reports inside is the log reader's, which calls `reports_in`."""
    head = source.head_text
    return bool(_BANNER in head.lower() or _PREAMBLE.search(head)) and not _SERVER_LOG.search(head)


def read(source: Source) -> list[Run]:
    runs = []
    for row, ended in _rows(source.lines()):
        if not ended:
            source.warn(WORDS("reports.cut_off"))
        runs += _runs([row])
    return runs


def reports_in(lines: Iterable[str], file: str) -> list[Record]:
    """The benchmark reports among a log's lines: one record with all their runs, or none.

    Lines may keep their prefixes, and scheduler lines may be left out. Pass the `Namespace(...)`
    line before each report too: it names the workload.
    """
    runs = _runs(row for row, _ in _rows(lines))
    return [Benchmark(file=file, runs=tuple(runs))] if runs else []


def _runs(rows: Iterable[Row]) -> list[Run]:
    return [run for run in map(run_from, rows) if run.output_tokens_per_s is not None]


def _rows(lines: Iterable[str]) -> Iterator[tuple[Row, bool]]:
    """Each report under the JSON row's keys, and whether its closing rule was seen."""
    arguments: Row = {}
    row: Row | None = None
    for line in lines:
        if "num_prompts=" in line:
            arguments = dict(_ARGUMENT.findall(line))
        if len(line) > _LONGEST_LINE:
            continue
        text = line.lower()
        if _BANNER in text:
            if row is not None:
                yield row, False
            row, arguments = arguments, {}
        elif row is None:
            if "maximum request concurrency: " in text:
                arguments["max_concurrency"] = text.split()[-1]
            elif "traffic request rate: " in text:
                arguments["request_rate"] = text.split()[-1]
        elif figure := _FIGURE.search(line):
            row[_KEYS[figure[1].lower()]] = figure[2].lower()
        elif _END.search(text):
            yield row, True
            row = None
    if row is not None:
        yield row, False
