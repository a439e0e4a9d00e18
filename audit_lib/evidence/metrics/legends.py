"""Which metric a series is, from its name, its query, or the words of a panel's legend."""

import re
import tomllib
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path

from audit_lib.evidence.benchmark.typed_units import MILLISECONDS, RateUnit, rate_unit
from audit_lib.evidence.metrics.readings import NAME, RATE, Labels
from audit_lib.evidence.sheet import key
from audit_lib.evidence.source import Source
from audit_lib.words import Words

WORDS = Words(__file__)

_LEGENDS = tomllib.loads(Path(__file__).with_name("legends.toml").read_text("utf-8"))["legend"]
_METRIC = re.compile(r"(?<![A-Za-z\d])(?:(?:sglang|vllm)[:_][a-z\d]+_\w+|DCGM_FI_\w+)")
_BARE = re.compile(
    r"(?<![a-z\d])(?:(?:generation|prompt|cached)_tokens_total|num_(?:running|queue)_reqs"
    r"|gen_throughput)(?![a-z\d])"
)
_BRACES = re.compile(r"\{.*\}")
_LABEL = re.compile(r'(\w+)="([^"]*)"')
_RATE = re.compile(r"(?<![a-z])i?rate(?:\(|\d+[smh]|_)|:i?rate|_rate$")
_INCREASE = re.compile(r"increase\(.*\[(\d+)([smhd])\]")
_SECONDS_IN = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
_QUANTILE = re.compile(r"histogram_quantile\(\s*0?(\.\d+)")
_STATISTIC = re.compile(r"(?<![^_])(?:p(\d\d)|(\d\d)(?:th|_pct)|(median)|(max|min|p\d+))(?![^_])")
_SERVER = re.compile(r"[\w.-]+:\d{2,5}|\b(?:[a-z][a-z\d]*-)+[a-z\d-]*\d[a-z\d-]*|\d+(?:\.\d+){3}")
_NUMBERED = re.compile(
    r"(?i)\b(?:replica|server|worker|node|pod|instance|host)[ _#]?(?:\d+|[a-z])\b"
)
_RANK = re.compile(r"(?i)\b(dp|tp)[ _-]?(?:rank)?[ =_-]?(\d+)\b")
_POOL = re.compile(r"(?i)\b(?:prefill|decode)\b")
_EXPORT_SUFFIX = re.compile(r"-data-.*|(?:\.\w{2,4})+$")
# Grafana's own spellings: its `short` unit, and rates such as ops/m, req/s and c/s.
_MULTIPLES = {"k": 1e3, "mil": 1e6, "m": 1e6, "bil": 1e9, "b": 1e9, "tri": 1e12}
_MULTIPLE = re.compile(r"(?:([kK]|Mil|Bil|Tri)|(M|B)(?!i))(?:\s*|$)")
_SECONDS = {word: ms / 1000 for word, ms in MILLISECONDS.items()} | {"min": 60, "hour": 3600}


@dataclass(frozen=True)
class Legend:
    """`unit` is raw, count, share, seconds or rate. `scale` is None where the words state none."""

    title: str
    name: str
    unit: str = "raw"
    scale: float | None = 1
    multiple: float = 1
    labels: Labels = field(default_factory=dict)
    doubt: str | None = None

    def scale_of(self, suffix: str) -> float | None:
        """What turns a value with this suffix, such as `K`, `ms` or `%`, into the metric's unit."""
        if suffix == "%":
            return 1 if self.name.endswith("_UTIL") else 0.01
        if self.unit == "seconds" and suffix:
            return _SECONDS.get(key(suffix)) or _SECONDS.get(key(suffix).removesuffix("s"))
        found = _MULTIPLE.match(suffix)
        multiple = _MULTIPLES[found[0].strip().lower()] if found else 1
        period_s = _period(suffix[found.end() :] if found else suffix) if suffix else None
        scale = self.multiple / period_s if period_s and self.unit == "rate" else self.scale
        return scale and scale * multiple


def named(title: str, source: Source) -> Legend | None:
    """Where a legend only tells servers apart, the panel's title is in the file's name."""
    legend = legend_of(title)
    if legend is None:
        panel = legend_of(_EXPORT_SUFFIX.sub("", source.name.rpartition("/")[2]), title)
        legend = panel and replace(panel, title=f"{title} in {panel.title}".removeprefix(" in "))
    if legend and legend.doubt:
        source.doubt(WORDS("warnings.left_out", title=repr(legend.title[:80]), why=legend.doubt))
    return legend if legend and legend.name and not legend.doubt else None


@lru_cache(maxsize=4096)
def legend_of(title: str, series: str = "") -> Legend | None:
    """`series` is the legend of one series in the panel that `title` names."""
    stated = dict(_LABEL.findall(f"{title} {series}"))
    words = f"{stated.pop(NAME, '')} {_BRACES.sub('', title)}".strip()
    beside = _BRACES.sub("", series)
    labels = _labels_in_words(f"{_METRIC.sub('', words)} {beside}") | stated
    if metric := _METRIC.search(words) or _BARE.search(words):
        legend = _of_query(title, metric[0], words, beside)
    elif found := _of_words(title, words, beside):
        legend = found
    else:
        return None
    if legend.name.endswith(("_reqs", "_usage")) and (pool := _POOL.search(f"{words} {beside}")):
        labels.setdefault("engine_type", pool[0].lower())
    rest = key(_STATISTIC.sub("", key(beside)))
    tells_apart = rest and not re.fullmatch(r"value\w*|total|all|sum|avg|mean|average|[a-z]", rest)
    if tells_apart and not labels:
        if legend.unit == "seconds" or not re.search(r"\d", rest):
            return None
        labels = {"instance": beside.strip()}
    return replace(legend, labels=labels)


def _labels_in_words(text: str) -> dict[str, str]:
    labels = {f"{kind.lower()}_rank": number for kind, number in _RANK.findall(text)}
    text = _RANK.sub("", text)
    if server := _SERVER.search(text) or _NUMBERED.search(text):
        labels["instance"] = server[0]
        if role := re.search("prefill|decode", server[0]):
            labels["engine_type"] = role[0]
    return labels


def _of_query(title: str, metric: str, words: str, beside: str) -> Legend:
    name = metric if _METRIC.fullmatch(metric) else f"sglang:{metric}"
    name = re.sub(r"_rate(?:_?\d+[smh])?$", "", name) if "_total" in name else name
    name += "_total" * name.endswith(("generation_tokens", "prompt_tokens", "cached_tokens"))
    if quantile := _QUANTILE.search(words):
        percentile = f"{name.removesuffix('_bucket')}:p{round(100 * float(quantile[1]))}"
        return Legend(title, percentile, "seconds", 1 if "*" not in words else None)
    if re.search(r"_seconds_sum.*/.*_seconds_count[^*/]*$", words):
        return Legend(title, f"{name.removesuffix('_sum')}:mean", "seconds")
    if re.search(r"cached_tokens_total.*/.*prompt_tokens_total[^*/]*$", words):
        return Legend(title, "sglang:cache_hit_share", "share")
    if name.endswith("_seconds") and beside:
        return Legend(title, f"{name}:{_statistic(key(beside))}", "seconds")
    if re.search(r"[)\]]\s*[-+*/]|[*/]\s*(?:\d|sum|rate)|\d\s*\*", words):
        return Legend(title, name, doubt=WORDS("why.arithmetic"))
    of_one = re.search(r"\b(?:avg|max|min)\s*\(", words) and " by" not in words
    if of_one and re.search("_reqs|_total|throughput", name):
        return Legend(title, name, doubt=WORDS("why.one_server"))
    if increase := _INCREASE.search(words):
        return Legend(title, name + RATE, "rate", 1 / int(increase[1]) / _SECONDS_IN[increase[2]])
    if "increase(" in words:
        return Legend(title, name, doubt=WORDS("why.no_period"))
    if _RATE.search(words) and name.endswith(("_total", "_sum", "_count", "_bucket")):
        return Legend(title, name + RATE, "rate")
    return Legend(title, name, "share" if name.endswith("_usage") else "raw")


def _of_words(title: str, words: str, beside: str) -> Legend | None:
    plain = _NUMBERED.sub("", _SERVER.sub("", _RANK.sub("", words)))
    text = key(plain)
    rule = next((rule for rule in _LEGENDS if re.search(rule["pattern"], text)), None)
    unit = rate_unit(plain)
    if rule is None:
        vague = unit.period_s and unit.tokens in (None, "total") and "tok" in text
        doubt = WORDS("why.which_tokens")
        return Legend(title, "", doubt=doubt) if vague and unit.tokens is None else None
    name, kind = rule["name"] and f"sglang:{rule['name']}", rule["unit"]
    if kind == "seconds":
        stated = (_SECONDS[word] for word in reversed(text.split("_")) if word in _SECONDS)
        name = f"{name}:{_statistic(key(f'{plain} {beside}'))}"
        return Legend(title, name, kind, next(stated, None))
    if kind == "rate":
        return _of_rate(title, name + RATE, plain, unit)
    return Legend(title, name, kind, 0.01 if re.search("pct|percent", text) else 1)


def _of_rate(title: str, name: str, words: str, unit: RateUnit) -> Legend:
    if unit.scope and re.search(r"(?i)(per |/) ?" + unit.scope[:3], words):
        return Legend(title, name, doubt=WORDS("why.per_part", scope=unit.scope))
    if unit.tokens == "total" and "total" not in key(words):
        return Legend(title, name, doubt=WORDS("why.total"))
    usual = 1 if re.search("throughput|(?<![^_])(?:tput|rate)", key(words)) else None
    period_s, multiple = _period(words) or usual, unit.multiple or 1
    return Legend(title, name, "rate", period_s and multiple / period_s, multiple)


def _period(text: str) -> float | None:
    text = re.sub(r"(?i)\b[rq]p([sm])\b", r"per \1", text)
    return rate_unit(text).period_s


def _statistic(text: str) -> str:
    found = _STATISTIC.search(text)
    if found is None:
        return "mean"
    return "p50" if found[3] else found[4] or f"p{found[1] or found[2]}"
