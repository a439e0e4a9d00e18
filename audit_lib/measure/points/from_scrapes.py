"""Points from the servers' counters, for evidence that holds no benchmark and no log."""

from collections.abc import Sequence
from dataclasses import replace

from audit_lib.evidence.benchmark import Latency
from audit_lib.evidence.benchmark.values import ratio
from audit_lib.measure.history import History
from audit_lib.measure.history.remarks import length, moment
from audit_lib.measure.history.streams import WORDS
from audit_lib.measure.points.point import Point
from audit_lib.measure.serving import Load


def points_from_history(history: History | None, variant: str) -> list[Point]:
    """All its hours, judged at the busiest; and its lighter loads, which calibrate the model."""
    if history is None:
        return []
    overall, busiest = history.overall, history.busiest
    rate = "input_tokens_per_s" if overall.role == "prefill" else "output_tokens_per_s"
    if not getattr(overall, rate):
        return []
    factor = min(1, ratio(getattr(overall, rate), getattr(busiest, rate)) or 1)
    note = WORDS(
        "point.overall",
        length=length(overall.duration_s),
        since=f" {WORDS('point.since', when=moment(history, overall.start_s))}"
        * bool(history.shift),
        period=history.period,
        when=moment(history, busiest.start_s),
        factor=factor if len(history.periods) > 1 else None,
    )
    whole = replace(
        _point(busiest, variant),
        preferred=True,
        load_factor=factor,
        notes=(note,) if note else (),
        starts_s=(overall.start_s,),
        duration_s=overall.duration_s,
        requests=round(overall.requests or 0) or None,
        input_tokens_per_s=overall.input_tokens_per_s,
        output_tokens_per_s=overall.output_tokens_per_s,
    )
    return [*(replace(_point(one, variant), starts_s=()) for one in history.lighter), whole]


def points_from_scrapes(scrapes: Sequence[Load], variant: str) -> list[Point]:
    """One point for the servers' counters together. A lone scrape has no window, so no point."""
    windows = [w for w in scrapes if not w.since_start and w.output_tokens]
    if not windows:
        return []
    decoders = [window for window in windows if window.role != "prefill"] or windows
    prefillers = [window for window in windows if window.role != "decode"] or windows
    main = max(decoders, key=lambda window: window.output_tokens or 0)
    inputs = sum(window.prompt_tokens or 0 for window in prefillers)
    outputs = sum(window.output_tokens or 0 for window in decoders)
    return [
        replace(
            _point(main, variant),
            files=tuple(dict.fromkeys(file for window in windows for file in window.files)),
            notes=() if _seconds(decoders) else (WORDS("point.untimed"),),
            requests=round(sum(window.requests or 0 for window in decoders)) or None,
            input_tokens_per_s=ratio(inputs or None, _seconds(prefillers)),
            output_tokens_per_s=ratio(outputs, _seconds(decoders)),
        )
    ]


def _point(window: Load, variant: str) -> Point:
    """The server's time between tokens includes prefill's pauses, so its mean is the TPOT."""
    by_little = ratio(window.running and 1000 * window.running, window.output_tokens_per_s)
    return Point(
        id="",
        variant=variant,
        origin="metrics",
        files=window.files,
        counted=window,
        achieved_concurrency=window.running and window.in_flight,
        starts_s=(window.start_s,) if window.start_s else (),
        duration_s=window.duration_s or None,
        requests=round(window.requests or 0) or None,
        mean_input_tokens=window.mean_input_tokens,
        mean_output_tokens=window.mean_output_tokens,
        cache_hit_share=window.cache_hit_share,
        accept_length=window.accept_length,
        input_tokens_per_s=window.input_tokens_per_s,
        output_tokens_per_s=window.output_tokens_per_s,
        ttft=window.ttft,
        tpot=Latency(mean=window.itl.mean or by_little or None),
        itl=window.itl,
        e2e=window.e2e,
    )


def _seconds(windows: Sequence[Load]) -> float | None:
    """The time that any of them covers: replicas overlap, and the lives of one server do not."""
    if not all(window.duration_s for window in windows):
        return None
    covered = reached = 0.0
    for start, seconds in sorted((one.start_s, one.duration_s) for one in windows):
        covered += max(0, start + seconds - max(start, reached))
        reached = max(reached, start + seconds)
    return covered
