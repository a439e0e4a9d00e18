"""What the columns of a typed table hold, judged by their everyday names."""

import re
from dataclasses import dataclass, field
from functools import lru_cache

from audit_lib.errors import EvidenceError
from audit_lib.evidence import sheet
from audit_lib.evidence.benchmark.typed_units import MILLISECONDS, RateUnit, rate_unit
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

RATES = ("output_rate", "input_rate", "total_rate")
LOADS_IN_WORDS = {"single": 1, "single_stream": 1, "peak": None, "max": None, "inf": None}

_RATE = re.compile(r"(^|_)(throughput|thruput|tput|[kmo]?tp[smh]|t_s)(_|$)")
_TOKENS = re.compile(r"(^|_)[km]?(tok|tokens?|toks|tks?)(_|$)")
_NOT_A_TOKEN_RATE = re.compile(
    r"(^|_)((?<!per_)(req|reqs|requests?)|qps|rps|rpm|steady|std\w*|bytes|pct|gain|ratio|speedup|vs"
    r"|change|improvement|delta|diff|target|theoretical|usd|dollar|cost|price|watt|mw|kw)(_|$)"
)
_SPELT_OUT = {
    r"time_to_first_token|first_token_latency": "ttft",
    r"time_per_output_token": "tpot",
    r"inter_token_latency": "itl",
    r"end_to_end|e2el": "e2e",
    r"^((mean|avg|median|p\d+|request)_)*latency(?=(_(mean|avg|median|p\d+|m?s))*$)": r"\g<0>_e2e",
    r"^(?=.*(^|_)(m?s|us|time|latency)(_|$))(.*_)?(iteration|iter|forward)(?=_|$)": r"\g<0>_step",
}
_IN_FLIGHT = r"(max_|num_)?(request_)?conc(urrency|urrent)?(_level|_requests|_users)?"
_COLUMNS = {
    "concurrency": rf"{_IN_FLIGHT}|(num_|concurrent_)?(users|streams|clients)",
    "batch": r"batch(_size)?|bs",
    "batch_per_gpu": rf"({_IN_FLIGHT}|(running_|num_)?(requests|reqs?|seqs)|users|batch(_size)?|bs)"
    r"_(per_)?(gpu|device)|per_gpu_(batch(_size)?|bs|requests|concurrency)",
    "request_rate": r"(request|arrival)_rate.*|rate|qps|rps",
    "variant": r"variant",
    "label": r"engine|label|config(uration)?|setup|framework|backend|system",
    "workload": r"workload|isl_osl|(input|in)_(output|out)(_len|_length)?",
    "model": r"model",
    "gpus": r"(num_|n_|total_|number_of_)?gpus|gpu_count",
    "prefill_gpus": r"(num_)?prefill_gpus?",
    "decode_gpus": r"(num_)?decode_gpus?",
    "parts": r"(num_|n_|number_of_)?(replicas|nodes|instances|workers|pods|servers)",
    "tp": r"tp(_size)?",
    "inputs": r"isl|input|(mean_|avg_|random_)?(input|prompt)_(tokens|len|length)",
    "outputs": r"osl|output|(mean_|avg_|random_)?(output|completion)_(tokens|len|length)",
    "requests": r"requests|completed|successful_requests",
    "failed": r"failed(_requests)?|errors|failures",
    "valid": r"valid",
    "unit": r"units?",
    "duration": r"duration_s",
    "accept_length": r"((mean|avg|mtp|spec)_)*(acc|accept|accepted|acceptance)_(len|length|tokens)",
}
_METRICS = ("ttft", "tpot", "itl", "e2e", "step")
_STATISTICS = {"median": "p50", "p50": "p50", "p90": "p90", "p95": "p95", "p99": "p99"}
_UNKNOWN_DIVISOR = re.compile(r"(?:\bper\b|/) *([^\W\d]+)")


@dataclass(frozen=True)
class Column:
    """`scale` is the factor to our unit; None for a latency whose header names no unit."""

    index: int
    scale: float | None = 1
    unit: RateUnit = field(default_factory=RateUnit)


@lru_cache(maxsize=4096)
def meaning(key: str) -> str | None:
    """A key of `_COLUMNS`, 'output_rate', 'ttft.p95' and so on."""
    for spelling, short in _SPELT_OUT.items():
        key = re.sub(spelling, short, key)
    words = key.split("_")
    metric = next((word for word in words if word in _METRICS), None)
    if _RATE.search(key) or (_TOKENS.search(key) and not metric and _unit_of(key).period_s):
        return _kind_of_rate(key)
    if metric == "step" and not {"time", "latency", *MILLISECONDS} & set(words):
        return None
    if metric:
        if any(re.fullmatch(r"std\w*|min|max|p\d+", w) and w not in _STATISTICS for w in words):
            return None
        return f"{metric}.{next((_STATISTICS[w] for w in words if w in _STATISTICS), 'mean')}"
    return next((field for field, names in _COLUMNS.items() if re.fullmatch(names, key)), None)


def _unit_of(key: str) -> RateUnit:
    """A key has lost its slashes, so 'tok_gpu_s' stands for 'tok/GPU/s'."""
    return rate_unit(re.sub(r"_(gpu|user|node|replica)_(?!per)", r"_per_\1_per_", key))


def _kind_of_rate(key: str) -> str | None:
    words, unit = set(key.split("_")), _unit_of(key)
    if "single" in words:
        return "single_rate"
    if unit.scope == "user" or re.search(r"_s(ec)?_req(uest)?$", key):
        return "user_rate"
    if _NOT_A_TOKEN_RATE.search(key):
        return None
    if {"peak", "max"} & words:
        return None if unit.tokens in ("input", "total") else "peak_rate"
    # InferenceX's tables count input and output together under this name.
    return "total_rate" if key == "tput_per_gpu" else f"{unit.tokens or 'output'}_rate"


def is_header(keys: list[str]) -> bool:
    """A throughput or a step time, and something that makes a row a point and not a moment."""
    found = set(map(meaning, (key for key in keys if len(key) <= 60)))
    if {"concurrency", "batch", "batch_per_gpu"} & found and {"step.mean", "step.p50"} & found:
        return True
    if {"concurrency", "batch", "batch_per_gpu", "request_rate"} & found:
        return bool(found & set(RATES))
    if any(key.startswith("timestamp") or key in ("time", "time_s", "step") for key in keys):
        return False
    describes = {"variant", "label", "gpus", "workload"} & found or "output_tokens_per_s" in keys
    timed = any("." in field for field in found if field)
    return bool(found & {*RATES, "single_rate", "peak_rate"} and (describes or timed))


def find_columns(table: sheet.Sheet, source: Source) -> dict[str, Column]:
    fields = {index: field for index, key in enumerate(table.keys) if (field := meaning(key))}
    rates = _rate_columns(table, fields)
    columns: dict[str, Column] = {}
    for index, name in fields.items():
        words, label = table.keys[index].split("_"), table.header[index]
        if name in columns and index in rates:
            raise EvidenceError(
                f"{table.header[columns[name].index]!r} and {label!r} both hold throughput",
                "Give one row for each point, with a column named engine or variant",
            )
        if index in rates:
            columns[name] = Column(index, unit=_understood(label))
            if name not in RATES[1:] and columns[name].unit.tokens is None:
                source.warn(WORDS("typed.as_output", label=repr(label)))
        elif "." in name:
            scale = next((MILLISECONDS[word] for word in words if word in MILLISECONDS), None)
            columns.setdefault(name, Column(index, scale))
        elif name in ("user_rate", "request_rate"):
            columns.setdefault(name, Column(index, unit=rate_unit(label)))
        elif name in _COLUMNS:
            columns.setdefault(name, Column(index))
    if "concurrency" not in columns and (load := columns.pop("batch", _in_words(table, fields))):
        columns["concurrency"] = load
    return columns


def _understood(label: str) -> RateUnit:
    unit = rate_unit(label)
    if unknown := [word for word in _UNKNOWN_DIVISOR.findall(label.lower()) if word in unit.rest]:
        raise EvidenceError(
            f"{label!r} is a throughput per {unknown[0]}, which cannot be converted",
            "Give tokens/s for the whole deployment",
        )
    return unit


def _rate_columns(table: sheet.Sheet, fields: dict[int, str]) -> list[int]:
    """The whole deployment's rates are preferred, and so is a column that says 'output'."""
    rates = [index for index, field in fields.items() if field in RATES]
    rates = rates or [i for i, field in fields.items() if field in ("single_rate", "peak_rate")]
    units = {index: rate_unit(table.header[index]) for index in rates}
    for scopes in ((None, "user"), ("gpu",)):
        if within := [index for index in rates if units[index].scope in scopes]:
            rates = within
            break
    named = [index for index in rates if units[index].tokens == "output"]
    return [i for i in rates if not named or i in named or fields[i] != "output_rate"]


def _in_words(table: sheet.Sheet, fields: dict[int, str]) -> Column | None:
    """A column of any name whose cells say 'single stream', 'peak' or a number."""
    for index in (one for one in range(len(table.keys)) if one not in fields):
        words = {sheet.key(row[index]) for row in table.rows}
        named = {word for word in words if not word.isdigit()}
        if named and named <= set(LOADS_IN_WORDS):
            return Column(index)
    return None
