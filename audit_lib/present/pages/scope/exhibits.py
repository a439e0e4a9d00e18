"""The questions, the criteria, memory, the floor and what-ifs, as tables and charts."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

import numpy as np
import polars as pl

from audit_lib import units
from audit_lib.measure.cost import cost_per_million
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.scope import Scope, limits
from audit_lib.measure.scope.milestones import Milestone
from audit_lib.model import floor
from audit_lib.model.gpus import GIB
from audit_lib.model.memory import Memory, largest_batch
from audit_lib.model.predict import predict
from audit_lib.present import charts, style
from audit_lib.present.page import Chart, Table
from audit_lib.roadmap.moves import at_concurrency
from audit_lib.roadmap.today import Today
from audit_lib.roadmap.what_ifs import WhatIf, what_ifs
from audit_lib.words import Words

WORDS = Words(__file__)
_BATCHES = (1, 8, 32, 128, 512)


def frame(rows: Sequence[dict[str, Any]]) -> pl.DataFrame:
    return pl.DataFrame(rows, infer_schema_length=None)


def columns(exhibit: str, currency: str = "") -> dict[str, str]:
    return {
        key: text.format(currency=currency) for key, text in WORDS[f"{exhibit}.columns"].items()
    }


def kv_tokens(held: Memory) -> str:
    if held.logged:
        return WORDS("memory.kv_logged", tokens=held.total_kv_tokens)
    return WORDS("memory.kv_derived", tokens=float(f"{held.total_kv_tokens:.2g}"))


def _tally(labels: Sequence[str]) -> str:
    """'2 passed, 1 failed'."""
    return ", ".join(f"{labels.count(label)} {label}" for label in dict.fromkeys(labels))


def questions(rows: Sequence[dict[str, Any]]) -> Table | None:
    """The report has the answers on its first page."""
    if not rows:
        return None
    title = WORDS("questions.title", kinds=_tally([row["kind"] for row in rows]))
    reading = WORDS("questions.reading")
    return Table(title, frame(rows), columns("questions"), reading, False, len(rows))


def criteria(scope: Scope) -> Table | None:
    if not scope.criteria:
        return None
    tally = _tally([one.status for one in scope.criteria if one.status])
    limited = any(one.floor for one in scope.criteria)
    return Table(
        WORDS("criteria.title", tally=tally) if tally else WORDS("criteria.headroom"),
        frame([asdict(criterion) for criterion in scope.criteria]),
        columns("criteria"),
        WORDS("criteria.reading", hardware=scope.setup.hardware) if limited else "",
        in_report=bool(tally) and any(one.measured or one.beyond_floor for one in scope.criteria),
    )


def milestones(found: Sequence[Milestone], has_targets: bool) -> Table:
    passed = sum(milestone.status == "passed" for milestone in found)
    title = WORDS("milestones.title", passed=passed, all=len(found))
    # The first is the baseline, which by itself is a milestone only on the way to a target.
    begun = any(one.variant for one in found[0 if has_targets else 1 :])
    return Table(title, frame(list(map(asdict, found))), columns("milestones"), in_report=begun)


def memory(scope: Scope, in_report: bool) -> Chart | None:
    pool, held = scope.tightest, scope.memory
    if not (pool and held):
        return None
    wanted = (scope.load.concurrency or 0) / scope.room if scope.room else 0
    in_use, names = min(1.0, wanted) * held.kv_bytes, WORDS["memory.parts"]
    parts = {
        names["weights"]: held.weight_bytes,
        names["used"]: in_use,
        names["spare" if in_use else "pool"]: held.kv_bytes - in_use,
        names["rest"]: max(0.0, pool.memory_bytes - held.weight_bytes - held.kv_bytes),
    }
    rows = frame([{"part": part, "gib": size / GIB} for part, size in parts.items() if size])
    bars = charts.bars(rows, "gib", color="part", x_title=WORDS("memory.axis"))
    sizes = {"weights": held.weight_bytes / GIB, "capacity": pool.gpu.memory_gib}
    return Chart(
        WORDS("memory.fits" if held.fits else "memory.too_large", **sizes, tokens=kv_tokens(held)),
        rows,
        bars.rule(x=pool.gpu.memory_gib, text=pool.gpu.name),
        WORDS("memory.logged" if held.logged else "memory.derived"),
        in_report=not held.fits or (in_report and (scope.short_of_kv or not held.logged)),
    )


def floors(scope: Scope, currency: str) -> Table | None:
    """Its throughputs are those from which the criteria take their hardware limit."""
    load, setup = scope.load, scope.setup
    if not scope.fits or scope.contradicted:
        return None
    rows: list[dict[str, Any]] = []
    for pool, prefill in limits.layouts(setup):
        most = largest_batch(pool, load.unshared_context)
        batches = {*_BATCHES, load.concurrency or 1, most if load.context else 1}
        for batch in sorted(size for size in batches if 0 < size <= most):
            step = floor.decode_step(pool, batch, load.context)
            best = limits.best_possible(pool, prefill, replace(load, concurrency=batch))
            rate = best.get("output_tokens_per_s")
            rows.append(
                {"layout": str(pool.layout), "batch": batch, "step_ms": step.seconds * 1e3}
                | {f"{name}_ms": work.seconds * 1e3 for name, work in step.parts.items()}
                | {"output_tokens_per_s": rate}
                | {"cost": cost_per_million(setup.gpus, setup.price, rate)}
            )
    if not rows:
        return None
    at = min(rows, key=lambda row: abs(row["batch"] - (load.concurrency or 32)))
    reading = WORDS("floor.reading" if load.context else "floor.no_lengths")
    return Table(
        WORDS("floor.title", **at), frame(rows), columns("floor", currency), reading, False
    )


def curve(measured: Measurements, today: Today) -> Chart | None:
    sweep = measured.loads.sweep_of(measured.loads.operating)
    seen = {
        round(point.offered): point.output_tokens_per_s
        for point in sweep
        if (point.offered or 0) >= 1 and point.offered and not point.load_factor
    }
    loads = [*seen] or [max(1, round(today.workload.concurrency))]
    spaced = np.geomspace(max(1, min(loads) / 2), 2 * max(loads), 17)
    rows = []
    for load in sorted({*map(round, spaced), *seen}):
        found = predict(today.deployment, at_concurrency(today.workload, load), today.calibration)
        if found:
            row = {"concurrency": float(load), "measured": seen.get(load)}
            rows.append(row | found.range_of("output_tokens_per_s")._asdict())
    if not rows:
        return None
    table = frame(rows).cast({"measured": pl.Float64})
    line = charts.lines(
        table,
        "concurrency",
        "expected",
        low="low",
        high="high",
        points=False,
        log="x",
        x_title=WORDS("curve.x"),
        y_title=WORDS("curve.y"),
    )
    dots = charts.scatter(table, "concurrency", "measured", color=style.INK)
    return Chart(
        WORDS("curve.title", **rows[-1]), table, line + dots, WORDS("curve.reading"), False
    )


def predictions(measured: Measurements, today: Today) -> Table:
    rows = frame(list(map(_prediction_row, what_ifs(measured, today))))
    shown = columns("predictions", measured.variant.currency)
    return Table(WORDS("predictions.title"), rows, shown, WORDS("predictions.reading"), False)


def ranged(low: float, expected: float, high: float) -> str:
    """'24 (16 to 32)', or the one figure if all three read alike."""
    ends = units.number(low), units.number(high)
    return units.number(expected) + (f" ({ends[0]} to {ends[1]})" if ends[0] != ends[1] else "")


def _prediction_row(one: WhatIf) -> dict[str, Any]:
    row: dict[str, Any] = {"change": one.change, "gpus": one.gpus}
    row["concurrency"], got = round(one.concurrency), one.prediction
    figures = {"throughput": "output_tokens_per_s", "tpot": "tpot_ms", "ttft": "ttft_ms"}
    for name, figure in (figures | {"cost": "cost_per_million"}).items():
        span = got.range_of(figure) if got and getattr(got, figure) else None
        row[name] = span and ranged(*span)
        row |= {f"{name}_{end}": getattr(span, end, None) for end in ("low", "expected", "high")}
    return row if got else row | {"throughput": WORDS("predictions.no_fit")}
