"""One row of a typed table, as the runs that it states."""

import re
from typing import Any

from audit_lib.errors import EvidenceError
from audit_lib.evidence import sheet
from audit_lib.evidence.benchmark.record import Latency, Run
from audit_lib.evidence.benchmark.typed_columns import LOADS_IN_WORDS, RATES, Column
from audit_lib.evidence.benchmark.typed_units import MILLISECONDS, RateUnit, rate_unit
from audit_lib.evidence.benchmark.values import amount, failure, name, product, ratio, whole
from audit_lib.words import Words

WORDS = Words(__file__)

Cells = dict[str, Any]

_FULL_WIDTH = {0xFEE0 + code: code for code in range(0x21, 0x7F)}
_TEXT = {"variant", "label", "workload", "model", "valid", "batch", "unit"}
_NO_RESULT = {"oom", "failed", "error", "crash", "crashed", "timeout", "tbd"}
# A number and its unit, with what people add: a tilde, a spread, a change in brackets, a footnote.
_FIGURE = re.compile(
    r"[~≈]?\s*([-+\u2212]?[\d.,'\u2019\s]*\d(?:e[-+]?\d+)?)\s*(.*?)\s*"
    r"(?:(?:±|\+/?-).*|\([^()]*\d[^()]*\)|[*†]+)?",
    re.IGNORECASE,
)


def runs_in(table: sheet.Sheet, columns: dict[str, Column], row: list[str], line: int) -> list[Run]:
    cells: Cells = {f: name(row[one.index]) for f, one in columns.items() if f in _TEXT}
    scopes = set()
    for field, column in columns.items():
        if field not in _TEXT:
            value, suffix = _figure(table, field, row[column.index], line)
            if value is None:
                cells[field] = None
            elif field.endswith("_rate") and field != "request_rate":
                unit = _rate(suffix or cells.get("unit") or "", field, column, line)
                parts = _parts(unit, table, columns, row, line)
                cells[field] = value * unit.scale * parts
                scopes |= {unit.scope == "gpu"} if field != "user_rate" else set()
            else:
                cells[field] = product(value, _scale(field, suffix, column, row, line))
    if len(scopes) > 1:
        raise EvidenceError(f"Line {line}: only some rates are per GPU", "Give all in one unit")
    return [_run(load, True in scopes, line) for load in _loads(cells)]


def _figure(table: sheet.Sheet, field: str, cell: str, line: int) -> tuple[float | None, str]:
    """A cell's number, and the words after it."""
    if sheet.key(cell) in _NO_RESULT:
        return None, ""
    if field == "concurrency" and sheet.key(cell) in LOADS_IN_WORDS:
        return LOADS_IN_WORDS[sheet.key(cell)], ""
    cell = cell.translate(_FULL_WIDTH)
    parts = _FIGURE.fullmatch(cell)
    value = table.number(parts[1] if parts else cell, line)
    if value is not None and amount(value) is None:
        raise EvidenceError(f"Line {line}: {cell[:40]!r} is out of range", "Correct that cell")
    return value, parts[2] if parts else ""


def _rate(suffix: str, field: str, column: Column, line: int) -> RateUnit:
    unit = rate_unit(suffix)
    other_tokens = unit.tokens not in (None, field.removesuffix("_rate"))
    if unit.rest or (suffix and not sheet.key(suffix)):
        raise _not_understood(suffix, line)
    if (other_tokens and unit.tokens != "output") or (
        unit.scope == "user" and field != "user_rate"
    ):
        raise EvidenceError(
            f"Line {line}: the cell's unit, {sheet.quoted(suffix)}, is not that of its column",
            "Give each kind of rate a column of its own",
        )
    return unit.within(column.unit)


def _parts(
    unit: RateUnit, table: sheet.Sheet, columns: dict[str, Column], row: list[str], line: int
) -> float:
    """How many replicas or nodes there are, for a rate that is one's."""
    if unit.scope in (None, "gpu", "user"):
        return 1
    counted = columns.get("parts")
    named = counted and f"{unit.scope}s" in table.keys[counted.index]
    if counted and named and (count := table.number(row[counted.index], line)):
        return count
    raise EvidenceError(
        f"The throughput is per {unit.scope}, a part of the deployment, and nothing says how many "
        "such parts there are",
        "Give tokens/s for the whole deployment, or per GPU counting all of its GPUs",
    )


def _scale(field: str, suffix: str, column: Column, row: list[str], line: int) -> float | None:
    word = re.sub(r"_?(per_)?(tok|tokens?|gpus?|users?|reqs?|requests)$", "", sheet.key(suffix))
    if field == "request_rate":
        return rate_unit(suffix).within(column.unit).scale
    if not (word or (suffix and not sheet.key(suffix))):
        return column.scale
    if "." in field and (word in MILLISECONDS or word == "min"):
        return MILLISECONDS.get(word, MILLISECONDS["minute"])
    if word == "k":
        return product(column.scale, 1000 if "." in field or field == "requests" else 1024)
    if (field, word) in (("duration", "s"), ("accept_length", "x")):
        return 1
    raise _not_understood(row[column.index], line)


def _not_understood(text: str, line: int) -> EvidenceError:
    return EvidenceError(
        f"Line {line}: {sheet.quoted(text)} is not a number in a known unit",
        "Correct that cell, or leave it empty",
    )


def _loads(cells: Cells) -> list[Cells]:
    """A row is one load, unless its columns are a single stream's rate and the peak rate."""
    loads = {"single_rate": 1, "peak_rate": None}
    stated = [
        cells | {"output_rate": cells[field], "concurrency": load}
        for field, load in loads.items()
        if field in cells
    ]
    return stated or [cells]


def _rates(cells: Cells, line: int) -> tuple[float | None, float | None]:
    """Input and output rates. Lengths, or the total, give one from the other."""
    inputs, outputs, total = (cells.get(f"{kind}_rate") for kind in ("input", "output", "total"))
    inputs_per_output = ratio(cells.get("inputs"), cells.get("outputs"))
    if total and total < (inputs or outputs or 0):
        raise EvidenceError(f"Line {line}: the total is below one of its parts", "Correct that row")
    if total and not (inputs or outputs):
        if inputs_per_output is None:
            raise EvidenceError(
                f"Line {line}: total tokens/s cannot be split into input and output",
                "Add the columns input_tokens and output_tokens, or output_tokens_per_s",
            )
        outputs = total / (1 + inputs_per_output)
    if outputs and not inputs:
        inputs = total - outputs if total else product(outputs, inputs_per_output)
    if inputs and not outputs:
        outputs = total - inputs if total else ratio(inputs, inputs_per_output)
    return inputs, outputs


def _run(cells: Cells, per_gpu: bool, line: int) -> Run:
    def latency(metric: str) -> Latency:
        return Latency(*(cells.get(f"{metric}.{s}") for s in ("mean", "p50", "p90", "p95", "p99")))

    step_ms = cells.get("step.mean") or cells.get("step.p50")
    per_token_ms = ratio(step_ms, cells.get("accept_length") or 1)
    if per_token_ms and not any(cells.get(rate) for rate in RATES):
        per_gpu = bool(cells.get("batch_per_gpu"))
        batch = cells.get("batch_per_gpu") or cells.get("concurrency")
        cells["output_rate"] = product(batch, 1000 / per_token_ms)
    inputs, outputs = _rates(cells, line)
    cells["tpot.mean"] = (
        cells.get("tpot.mean") or ratio(1000, cells.get("user_rate")) or per_token_ms
    )
    requests, failed = whole(cells.get("requests")), whole(cells.get("failed"))
    pools = [cells.get(f"{role}_gpus") for role in ("prefill", "decode")]
    marked = sheet.key(cells.get("valid") or "") in ("false", "no", "0")
    return Run(
        tool="typed",
        label=cells.get("variant") or cells.get("label"),
        model=cells.get("model"),
        gpus=whole(cells.get("gpus") or (all(pools) and sum(filter(None, pools)))) or None,
        workload=cells.get("workload"),
        concurrency=whole(cells.get("concurrency")) or None,
        concurrency_per_gpu=cells.get("batch_per_gpu") or None,
        request_rate=cells.get("request_rate") or None,
        invalid=failure(requests, failed) or (WORDS("invalid.marked") if marked else None),
        duration_s=cells.get("duration"),
        requests=requests,
        failed=failed,
        mean_input_tokens=cells.get("inputs"),
        mean_output_tokens=cells.get("outputs"),
        accept_length=cells.get("accept_length"),
        input_tokens_per_s=inputs,
        output_tokens_per_s=outputs,
        per_gpu=per_gpu,
        ttft=latency("ttft"),
        tpot=latency("tpot"),
        itl=latency("itl"),
        e2e=latency("e2e"),
    )
