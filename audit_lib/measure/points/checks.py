"""A client's figures against each other, along their sweep, and against the hardware.

What has one explanation is converted. What cannot be true makes its point invalid, so that it is
not priced. What is only unlikely becomes a note, which page one shows beside the cost.
"""

from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace

from audit_lib.evidence.benchmark import Latency
from audit_lib.evidence.benchmark.values import product, ratio
from audit_lib.measure.points.littles_law import (
    over_decoding,
    over_implied,
    over_requests,
    request_ms,
    streams,
    token_ms,
)
from audit_lib.measure.points.point import WORDS, Point

# Published runs deliver 0.04 to 1.64 times concurrency / TPOT: a mean TPOT overweights short
# answers, and a burst spends most of its time in the queue or draining.
_IMPOSSIBLY_FULL, _IMPOSSIBLY_EMPTY = 1.7, 0.01
_IMPOSSIBLY_MANY_REQUESTS = 1.9
_STEADY = 0.6, 1.1
_OVERFULL, _HALF_EMPTY = 1.3, 0.3
# A chunk of a stream may hold several tokens, and a tail percentile several times the mean.
_LOOSE_TPOT = 5
_FASTEST_TOKEN_MS, _FASTEST_FIRST_TOKEN_MS = 0.5, 3
_USUAL_STREAM_PER_S = 0.1, 1000
_FEW, _LONG_PROMPT, _SLOWEST_START_MS = 8, 50_000, 60_000
_COLLAPSE, _LEAP = 20, 3
_NO_TEXT, _LITTLE_TEXT = 0.5, 0.7
_TOTALS_DIFFER = 1.5
_LATENCIES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "ITL", "e2e": "end-to-end latency"}


def checked(points: Sequence[Point]) -> list[Point]:
    """The same points in the same order, converted, noted or made invalid."""
    sweeps: dict[object, list[Point]] = {}
    for point in points:
        if point.valid and point.origin in ("benchmark", "typed"):
            sweeps.setdefault((point.series, point.origin), []).append(point)
    done: dict[Point, Point] = {}
    for sweep in sweeps.values():
        found = _typed(sweep) if sweep[0].origin == "typed" else map(_measured, sweep)
        done.update(zip(sweep, found, strict=True))
    return [done.get(point, point) for point in points]


def _noted(point: Point, *notes: str) -> Point:
    return replace(point, notes=(*point.notes, *filter(None, notes)))


def _steady(share: float) -> bool:
    return _STEADY[0] < share < _STEADY[1]


def _too_full(point: Point, bound: float = _IMPOSSIBLY_FULL) -> bool:
    by_tpot = (over_decoding(point) or 0) > bound * (1 if point.tpot.typical else _LOOSE_TPOT)
    return by_tpot or (over_requests(point) or 0) > _IMPOSSIBLY_MANY_REQUESTS


def _figures(point: Point) -> dict[str, object]:
    whole = over_requests(point)
    basis = WORDS.first(
        "basis",
        request_s=ratio(request_ms(point), 1000) if whole and streams(point) else None,
        answer=point.mean_output_tokens if whole else None,
        token_ms=token_ms(point),
    )
    return {
        "load": point.load,
        "rate": point.output_tokens_per_s,
        "each": ratio(point.output_tokens_per_s, streams(point)),
        "most": ratio(point.output_tokens_per_s, over_implied(point)),
        "basis": basis,
    }


def _measured(point: Point) -> Point:
    """A tool knows its units, but counts the tokens that it asked for if none come back."""
    text = point.text_share
    if text is not None and text < _NO_TEXT and not point.ttft.p50:
        return replace(point, invalid=WORDS("no_text"))
    odd_text = text is not None and not _LITTLE_TEXT < text < 1 / _LITTLE_TEXT
    untimed = text is None and point.tool in ("sglang", "vllm") and not any(astuple(point.ttft))
    return _noted(
        point,
        WORDS("other_text", share=text) if odd_text else "",
        WORDS("no_first_token") if untimed and point.tpot.typical else "",
        WORDS("overfull", **_figures(point)) if _too_full(point) else "",
        _against_totals(point),
    )


def _against_totals(point: Point) -> str:
    made = ratio(product(point.requests, point.mean_output_tokens), point.duration_s)
    apart = ratio(made, point.output_tokens_per_s)
    if not apart or 1 / _TOTALS_DIFFER < apart < _TOTALS_DIFFER:
        return ""
    return WORDS("totals", made=made, **_figures(point))


def _typed(sweep: list[Point]) -> list[Point]:
    sweep = _as_output(_in_milliseconds(sweep))
    faults = [_contradiction(point, sweep) for point in sweep]
    if 2 * sum(map(bool, faults)) > len(sweep):  # the column is wrong, and not one cell of it
        faults = [fault or next(filter(None, faults)) for fault in faults]
    sound = [point for point, fault in zip(sweep, faults, strict=True) if not fault]
    return [
        replace(point, invalid=fault) if fault else _noted(point, *_unlikely(point, sound))
        for point, fault in zip(sweep, faults, strict=True)
    ]


def _in_milliseconds(sweep: list[Point]) -> list[Point]:
    """Latencies that no server reaches, and that are ordinary as seconds."""
    first_ms = [ms for point in sweep for ms in astuple(point.ttft) if ms]
    quickest = min(first_ms, default=_FASTEST_FIRST_TOKEN_MS)

    def converted(point: Point) -> Point:
        unexplained = (over_decoding(point) or 0) < _IMPOSSIBLY_EMPTY
        each_ms = _FASTEST_TOKEN_MS if unexplained else 0
        # Under load TTFT grows to seconds, so its column is judged by its quickest figure.
        first_token_ms = 500 * quickest if quickest < _FASTEST_FIRST_TOKEN_MS else 0
        whole_ms = _FASTEST_TOKEN_MS * (point.mean_output_tokens or 0)
        whole_ms = max(whole_ms, _FASTEST_FIRST_TOKEN_MS, first_token_ms, point.ttft.mean or 0)
        least = {"ttft": first_token_ms, "tpot": each_ms, "itl": each_ms, "e2e": whole_ms}
        names = [
            name
            for name, bound in least.items()
            if 0 < max(filter(None, astuple(getattr(point, name))), default=0) < bound
        ]
        for name in names:
            scaled = Latency(*(product(ms, 1000) for ms in astuple(getattr(point, name))))
            point = replace(point, **{name: scaled})  # type: ignore[arg-type]
        return _noted(point, WORDS("seconds", names=[_LATENCIES[name] for name in names]))

    return list(map(converted, sweep))


def _output_share(point: Point) -> float | None:
    """Output's share of all tokens, if the stated output rate is really the total."""
    inputs, outputs = point.mean_input_tokens, point.mean_output_tokens
    if inputs and outputs:
        return outputs / (inputs + outputs)
    share = ratio(point.input_tokens_per_s, point.output_tokens_per_s)
    return 1 - share if share and share < 1 else None


def _as_output(sweep: list[Point]) -> list[Point]:
    """A total under the name of output is too high by just the factor that the lengths give."""
    timed = [
        point
        for point in sweep
        if over_requests(point) or (point.tpot.typical and over_decoding(point))
    ]
    over = [point for point in timed if _too_full(point)]
    shares = [share for point in sweep if (share := _output_share(point))]
    if not over or len(shares) < len(sweep):
        return sweep
    fits = any(
        _steady(max((full(point) or 0) * (_output_share(point) or 0) for point in timed))
        for full in (over_decoding, over_requests)
    )
    right = [point for point in timed if _steady(over_implied(point) or 0)]
    if not fits or (right and 2 * len(over) < len(timed)):
        return sweep
    note = WORDS("total", **_figures(over[-1]))
    return [
        replace(
            _noted(point, note),
            input_tokens_per_s=product(point.output_tokens_per_s, 1 - share),
            output_tokens_per_s=product(point.output_tokens_per_s, share),
        )
        for point, share in zip(sweep, shares, strict=True)
    ]


def _lighter(point: Point, sweep: Sequence[Point]) -> Point | None:
    """The next closed loop below this one."""
    closed = (one for one in sweep if one.output_tokens_per_s and not one.request_rate)
    below = (one for one in closed if 0 < (one.concurrency or 0) < (point.concurrency or 0))
    return max(below, key=lambda one: one.concurrency or 0, default=None)


def _answers_fill_its_time(point: Point) -> bool:
    """Else a low output rate is no surprise: few requests came, or prompts took the time."""
    return point.tokens == "output" and not point.request_rate


def _contradiction(point: Point, sweep: Sequence[Point]) -> str | None:
    rate, figures = point.output_tokens_per_s, _figures(point)
    if _too_full(point):
        return WORDS("overfull", **figures)
    if (ratio(rate, streams(point)) or 0) > 1000 / _FASTEST_TOKEN_MS:
        return WORDS("stream_speed", **figures)
    if not (rate and _answers_fill_its_time(point)):
        return None
    if (over_implied(point) or 1) < _IMPOSSIBLY_EMPTY:
        return WORDS("underfull", **figures)
    lighter = _lighter(point, sweep)
    if (
        lighter
        and not over_implied(point)
        and (lighter.output_tokens_per_s or 0) > _COLLAPSE * rate
    ):
        return WORDS("collapse", before=lighter.output_tokens_per_s, at=lighter.load, **figures)
    return None


def _unlikely(point: Point, sweep: Sequence[Point]) -> Iterator[str]:
    yield _against_totals(point)
    yield _slow_start(sweep)
    figures, each = _figures(point), ratio(point.output_tokens_per_s, streams(point))
    timed = [one for one in sweep if over_implied(one)]
    if len(timed) > 1 and all(_too_full(one, _OVERFULL) for one in timed):
        yield WORDS("overfull", **figures)
    if not (each and _answers_fill_its_time(point)):
        return
    yield _falling(sweep)
    if point in timed:
        # TPOT alone tells only of a lone request, which waits in no queue.
        busy = (over_implied(one) if one.concurrency == 1 else over_requests(one) for one in timed)
        if 0 < max(filter(None, busy), default=0) < _HALF_EMPTY:
            yield WORDS("underfull", **figures)
    elif not _USUAL_STREAM_PER_S[0] < each < _USUAL_STREAM_PER_S[1]:
        yield WORDS("stream_speed", **figures)
    elif lighter := _lighter(point, sweep):
        before = lighter.output_tokens_per_s
        if each > _LEAP * (ratio(before, streams(lighter)) or each):
            yield WORDS("leap", before=before, at=lighter.load, **figures)


def _falling(sweep: Sequence[Point]) -> str:
    """One user's speed falls as the load rises from a few requests. A server's throughput rises."""
    loaded = [one for one in sweep if one.concurrency and one.output_tokens_per_s]
    loaded.sort(key=lambda one: one.concurrency or 0)
    rates = [one.output_tokens_per_s or 0 for one in loaded]
    if len({one.concurrency for one in loaded}) < 2 or (loaded[0].concurrency or 0) > _FEW:
        return ""
    falls = rates[0] == max(rates) and rates[-1] < rates[0]
    return WORDS("falling", before=rates[0], **_figures(loaded[-1])) if falls else ""


def _slow_start(sweep: Sequence[Point]) -> str:
    short = (one for one in sweep if (one.mean_input_tokens or 0) < _LONG_PROMPT)
    light = (one for one in short if 0 < (one.concurrency or 0) <= _FEW)
    quickest = min((ms for one in light for ms in astuple(one.ttft) if ms), default=0)
    return WORDS("slow_start", seconds=quickest / 1000) if quickest > _SLOWEST_START_MS else ""
