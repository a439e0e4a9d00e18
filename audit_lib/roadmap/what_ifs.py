"""What today's deployment would give at another load, or with one thing changed."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from audit_lib.measure.measurements import Measurements
from audit_lib.measure.setup import changed_deployment
from audit_lib.model import recipes
from audit_lib.model.deployment import Deployment
from audit_lib.model.predict import Prediction, predict
from audit_lib.model.server import server_of
from audit_lib.params.scope import Model
from audit_lib.roadmap.moves import State, at_concurrency
from audit_lib.roadmap.results import ADVICE
from audit_lib.roadmap.today import Today


class WhatIf(NamedTuple):
    """`prediction` is None when the deployment does not fit."""

    change: str
    gpus: int
    concurrency: float
    prediction: Prediction | None


def what_ifs(measured: Measurements, today: Today) -> list[WhatIf]:
    """Today's set-up at the target load, then one change at a time."""
    load = measured.variant.targets.concurrency or today.workload.concurrency
    cases = [(ADVICE("what_ifs.today"), today.deployment, load)]
    cases += [(ADVICE("what_ifs.half_load"), today.deployment, load // 2)] * (load >= 2)
    cases.append((ADVICE("what_ifs.twice_load"), today.deployment, 2 * load))
    start = State(today.deployment, at_concurrency(today.workload, load), today.calibration)
    cases += [(name, changed, load) for name, changed in _changes(measured, start)]

    def predicted(deployment: Deployment, load: float) -> Prediction | None:
        return predict(deployment, at_concurrency(today.workload, load), today.calibration)

    return [WhatIf(name, one.gpus, load, predicted(one, load)) for name, one, load in cases]


def _changes(measured: Measurements, start: State) -> Iterator[tuple[str, Deployment]]:
    today = start.deployment
    setup, variant, main = measured.setup, measured.variant, today.main
    unplanned = variant.model_copy(update={"model": Model(config=variant.model.config)})
    if setup.planned and (planned := changed_deployment(setup, unplanned, variant)):
        yield ADVICE("what_ifs.planned", layout=setup.planned.layout), planned
    yield (
        ADVICE("what_ifs.twice_replicas"),
        replace(today, main=replace(main, copies=2 * main.copies)),
    )
    if main.copies % 2 == 0:
        yield (
            ADVICE("what_ifs.half_replicas"),
            replace(today, main=replace(main, copies=main.copies // 2)),
        )
    server = server_of(today, main)
    if server.pool is None:
        return
    role, tp = server.role, server.settings.tp
    edits = {ADVICE("what_ifs.kv_fp8"): recipes.kv_fp8(today, role)}
    if server.pool.model.kv_copied:
        edits[ADVICE("what_ifs.dp_attention", ranks=tp)] = recipes.dp_attention(today, role, tp)
    if main.copies % 2 and tp % 2 == 0:
        edits[ADVICE("what_ifs.half_gpus", tp=tp // 2)] = recipes.parallel(today, role, tp=tp // 2)
    for name, edit in edits.items():
        if isinstance(changed := start.with_room(role, edit), Deployment):
            yield name, changed
