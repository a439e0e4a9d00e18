"""One variant's points, from the best evidence that it has."""

from collections import Counter
from dataclasses import replace

from audit_lib.evidence.benchmark import Benchmark
from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.load_run.record import LoadRun
from audit_lib.measure.history import History
from audit_lib.measure.points.checks import checked
from audit_lib.measure.points.from_logs import points_from_logs
from audit_lib.measure.points.from_runs import points_from_runs
from audit_lib.measure.points.from_scrapes import points_from_history, points_from_scrapes
from audit_lib.measure.points.point import WORDS, Point
from audit_lib.measure.points.sweeps import offered_load
from audit_lib.measure.serving import Serving
from audit_lib.measure.setup import Setup
from audit_lib.params import Variant


def measure_points(
    variant: Variant, evidence: Evidence, setup: Setup, serving: Serving, history: History | None
) -> tuple[Point, ...]:
    """Benchmarks if there are any; else log episodes, a history, or the gain between scrapes.

    The sweep that the audit is about comes first, and each sweep rises in load.
    """
    from_start = [
        file
        for server in serving.servers
        if any(episode.kind == "cold" for episode in server.episodes)
        for file in server.files
    ]
    points = (
        points_from_runs(evidence.of(Benchmark), variant.name, from_start, variant.change_names)
        or points_from_logs(serving, variant.name)
        or points_from_history(history, variant.name)
        or points_from_scrapes(serving.scrapes, variant.name)
    )
    layouts = {point.own_gpus for point in points if point.own_gpus}
    started = {run.file: run.started_at for run in evidence.of(LoadRun)}
    completed = []
    for point in points:
        point = replace(
            point,
            gpus=point.gpus or (point.own_gpus if len(layouts) > 1 else None) or setup.gpus,
            settings=point.settings or (None if point.label else setup.settings),
            starts_s=point.starts_s or tuple(started[f] for f in point.files if f in started),
        )
        if point.concurrency_per_gpu and not point.concurrency:
            point = replace(point, concurrency=round(point.concurrency_per_gpu * (point.gpus or 1)))
        completed.append(_for_all_gpus(point) if point.per_gpu else point)
    return _with_ids(_in_order(checked(completed), variant))


def _for_all_gpus(point: Point) -> Point:
    gpus = point.gpus or 1
    alone = WORDS("per_gpu")
    return replace(
        point,
        gpus=gpus,
        per_gpu=False,
        notes=point.notes if point.gpus else (*point.notes, alone),
        input_tokens_per_s=point.input_tokens_per_s and point.input_tokens_per_s * gpus,
        output_tokens_per_s=point.output_tokens_per_s and point.output_tokens_per_s * gpus,
    )


def _in_order(points: list[Point], variant: Variant) -> list[Point]:
    """First the variant's own label, else SGLang; then a sweep that writes answers, unless only a
    prefill sweep has the target concurrency; then the first named; then the fullest."""
    labels = list(dict.fromkeys(point.label for point in points))
    series = list(dict.fromkeys(point.series for point in points))
    sizes = Counter(point.series for point in points if point.valid)
    target = variant.targets.concurrency
    at_target = {point.series for point in points if target and point.concurrency == target}
    answering = {point.series for point in points if point.valid and point.tokens == "output"}
    priced = at_target if at_target and not at_target & answering else answering

    def rank(point: Point) -> tuple[object, ...]:
        return (
            (point.label or "").lower() != variant.name.lower(),
            "sglang" not in (point.label or "").lower(),
            point.series not in priced,
            labels.index(point.label),
            point.series not in at_target,
            -sizes[point.series],
            series.index(point.series),
            point.spike,
            () if point.origin == "log" else offered_load(point),
        )

    return sorted(points, key=rank)


def _with_ids(points: list[Point]) -> tuple[Point, ...]:
    seen: Counter[str] = Counter()
    named = []
    for point in points:
        parts = (
            point.variant,
            point.label != point.variant and point.label,
            point.workload or point.origin,
            point.concurrency and f"c{point.concurrency}",
            point.request_rate and f"r{point.request_rate:g}",
            *(mark for mark in ("schema", "spike", "cold") if getattr(point, mark)),
        )
        name = "/".join(str(part) for part in parts if part)
        seen[name] += 1
        named.append(replace(point, id=name if seen[name] == 1 else f"{name}/{seen[name]}"))
    return tuple(named)
