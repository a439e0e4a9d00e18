"""Everything that differs between two runs, so that no one cause gets the credit for several."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from audit_lib import units
from audit_lib.measure.points import Point
from audit_lib.measure.points.alike import (
    CACHE_TOLERANCE,
    changed_settings,
    close,
    same_load,
    same_workload,
)
from audit_lib.words import Words

WORDS = Words(__file__)

Kind = Literal["flag", "derived", "feature", "release", "hardware", "workload", "measurement"]

# Settings that change what the server offers or answers, and not only how fast.
_FEATURES = re.compile(
    r"context_length|quantization|dtype|kv_cache_dtype|skip_tokenizer_init|chat_template|.*_parser"
    r"|grammar_backend|.*lora.*|enable_multimodal|enable_deterministic_inference|model_path"
)
# SGLang restates one choice of decode graphs under several keys.
_DECODE_GRAPHS = re.compile(r"(?!.*(prefill|piecewise)).*cuda_graph.*")
# Without a change to one of these, more cache hits mean that the prompts were seen before.
_CACHING = re.compile(r"radix|cache|policy|balance|page_size|dp_|total_tokens|mem_fraction")
CACHE_HITS = WORDS("names.cache_hits")
GPUS_IN_USE = WORDS("names.gpus_in_use")
LOAD = WORDS("names.load")
_WINDOW_RATIO = 2
_LONGEST_VALUE = 60


@dataclass(frozen=True)
class Difference:
    """A difference that `confounds` can move throughput by itself, whatever was changed."""

    kind: Kind
    name: str
    base: str
    other: str
    confounds: bool = False


def differences(base: Point, other: Point) -> list[Difference]:
    return [*_of_server(base, other), *_of_load(base, other), *_of_measurement(base, other)]


def _shown(value: Any) -> str:
    text = WORDS("values.unset") if value is None else str(value)
    half = _LONGEST_VALUE // 2
    # A path or a host stays whole, so that masking knows it.
    whole = len(text) <= _LONGEST_VALUE or " " not in text
    return text if whole else f"{text[:half]}…{text[-half:]}"


def _both(kind: Kind, name: str, base: Any, other: Any, confounds: bool) -> Iterator[Difference]:
    if base is not None and other is not None and base != other:
        yield Difference(kind, name, _shown(base), _shown(other), confounds)


def _of_server(base: Point, other: Point) -> Iterator[Difference]:
    changed = changed_settings(base.settings, other.settings)
    graphs = [key for key in changed if _DECODE_GRAPHS.fullmatch(key)]
    leading = min(graphs, key=lambda key: ("." in key, "max" not in key), default=None)
    for key, (before, after) in changed.items():
        kind: Kind = "feature" if _FEATURES.fullmatch(key) else "flag"
        restated = key in graphs and key != leading
        yield Difference("derived" if restated else kind, key, _shown(before), _shown(after))
    pools = [point.server.kv_pool_tokens if point.server else None for point in (base, other)]
    if not close(pools[0], pools[1], 0.01):
        yield Difference("derived", WORDS("names.kv_pool"), f"{pools[0]:,}", f"{pools[1]:,}")
    if base.settings and other.settings:
        yield from _both(
            "release", WORDS("names.release"), base.settings.version, other.settings.version, True
        )
    yield from _both("hardware", WORDS("names.gpus"), base.gpus, other.gpus, False)
    if not (_all_gpus_counted(base) and _all_gpus_counted(other)):
        yield from _both("hardware", GPUS_IN_USE, _in_use(base), _in_use(other), True)
    yield from _both("feature", WORDS("names.model"), base.model, other.model, False)
    yield from _both("feature", WORDS("names.schema"), base.schema, other.schema, True)


def _all_gpus_counted(point: Point) -> bool:
    """False when the server needs more GPUs than are charged for."""
    if not (point.settings and point.gpus):
        return True
    other_pool = point.settings.role != "unified"
    return point.gpus >= point.settings.gpus + other_pool


def _in_use(point: Point) -> str | None:
    if point.settings is None:
        return None
    return WORDS("values.in_use", gpus=point.settings.gpus, pooled=point.settings.role != "unified")


def _of_load(base: Point, other: Point) -> Iterator[Difference]:
    if not same_workload(base, other):
        yield Difference("workload", WORDS("names.lengths"), _lengths(base), _lengths(other), True)
    if base.tool == other.tool:
        yield from _both("workload", WORDS("names.requests"), base.dataset, other.dataset, True)
    # Production throughput follows that day's demand, however many requests were in flight.
    if base.load_factor or other.load_factor or not same_load(base, other):
        yield Difference("workload", LOAD, base.load, other.load, True)


def _lengths(point: Point) -> str:
    if point.workload:
        return point.workload
    inputs, outputs = point.mean_input_tokens, point.mean_output_tokens
    return WORDS("values.lengths", inputs=units.number(inputs), outputs=units.number(outputs))


def _of_measurement(base: Point, other: Point) -> Iterator[Difference]:
    def differ(name: str, show: Callable[[Point], str], confounds: bool) -> Iterator[Difference]:
        return _both("measurement", name, show(base), show(other), confounds)

    yield from differ(WORDS("names.tool"), lambda point: point.tool or point.origin, False)
    yield from differ(
        WORDS("names.warm_up"),
        lambda point: WORDS("values.cold") if point.cold else WORDS("values.warm"),
        True,
    )
    hits = base.cache_hit_share, other.cache_hit_share
    if hits[0] is not None and hits[1] is not None and abs(hits[0] - hits[1]) > CACHE_TOLERANCE:
        by_chance = not any(map(_CACHING.search, changed_settings(base.settings, other.settings)))
        yield from differ(CACHE_HITS, lambda point: units.percent(point.cache_hit_share), by_chance)
    if base.requests and other.requests:
        if same_load(base, other) and not close(_requests(base), _requests(other), 0.1):
            yield from differ(WORDS("names.run_size"), lambda p: units.number(_requests(p)), False)
    elif not close(base.duration_s, other.duration_s, 1 - 1 / _WINDOW_RATIO):
        yield from differ(
            WORDS("names.window"), lambda point: units.number(point.duration_s), False
        )
    before, after = _accept_length(base), _accept_length(other)
    assumed = _set_by_hand(base) or _set_by_hand(other)
    if assumed or not close(base.accept_length or 1, other.accept_length or 1, 0.05):
        yield Difference(
            "measurement", WORDS("names.accept_length"), before, after, assumed and before != after
        )


def _requests(point: Point) -> float:
    return (point.requests or 0) / point.repeats


def _set_by_hand(point: Point) -> bool:
    """Real drafts are sometimes rejected, so a whole or half accept length was set by hand."""
    length = point.accept_length or 1.0
    return length > 1 and (2 * length).is_integer() and point.origin != "log"


def _accept_length(point: Point) -> str:
    if not point.accept_length or point.accept_length <= 1:
        return WORDS("values.no_speculation")
    return WORDS("values.accept_length", length=point.accept_length, assumed=_set_by_hand(point))


def credit(found: Sequence[Difference], settings_known: bool) -> str:
    """One sentence on what a gain or loss can be put down to."""
    causes = [
        one.name
        for one in found
        if one.confounds or one.kind in ("flag", "feature", "release", "hardware")
    ]
    listed = WORDS("credit.causes", first=", ".join(causes[:6]), more=len(causes[6:]) or None)
    if not settings_known:
        return WORDS("credit.no_settings" if causes else "credit.no_record", listed=listed)
    if not causes:
        return WORDS("credit.none")
    if len(causes) == 1:
        return WORDS("credit.one", listed=listed)
    return WORDS("credit.several", count=len(causes), listed=listed)
