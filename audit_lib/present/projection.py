"""Sliders for price, targets and load, a toggle for each roadmap item, and a box for flags."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from audit_lib import units
from audit_lib.errors import AuditError
from audit_lib.measure import cost
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.points import meets_targets
from audit_lib.model.ranges import Range
from audit_lib.params.cost import Demand
from audit_lib.present.controls import LABEL_WIDTH, Number
from audit_lib.present.html import render
from audit_lib.present.report.items import rounded, share_range
from audit_lib.roadmap.asking import ask, refusal
from audit_lib.roadmap.diagnosis import Diagnosis
from audit_lib.roadmap.plans.buying import replica_rate
from audit_lib.roadmap.pricing import fleet_after
from audit_lib.roadmap.study import Study
from audit_lib.words import Words

WORDS = Words(__file__)

Tile = tuple[str, str, str]

_TARGETS = {True: WORDS("tiles.met"), False: WORDS("tiles.missed"), None: ""}
_STYLE = {"style": {"description_width": LABEL_WIDTH}, "layout": {"width": "42em"}}


def tiles(diagnosis: Diagnosis, ids: Sequence[str], price: float, demand: float) -> list[Tile]:
    """At the operating point, which is always a measured load. A price or demand of 0 is none."""
    measured = diagnosis.pools[0].measured
    point, params = measured.loads.operating, measured.variant
    assert point is not None
    saving = diagnosis.combined_saving(ids)
    left = 1 - (saving.expected if saving else 0)
    seconds = cost.gpu_seconds_per_million(point.gpus, point.rate())
    today = cost.cost_per_million(point.gpus, price, point.rate()) if price else seconds
    unit = params.currency if price else "GPU-seconds"
    why = f"{units.sentence(measured.loads.why)}. {_TARGETS[meets_targets(point, params.targets)]}"
    latency = WORDS("tiles.latency", ttft=point.ttft.p95, tpot=point.tpot.p95)
    found = [
        (WORDS("tiles.load"), units.sentence(point.load), f"{why} {latency}"),
        (WORDS("tiles.today"), units.money(today, unit), WORDS("tiles.per", tokens=point.tokens)),
        (
            WORDS("tiles.projected"),
            units.money(today and today * left, unit),
            WORDS("tiles.less", share=share_range(saving)) if saving else WORDS("tiles.unticked"),
        ),
    ]
    if demand and (fleet := _fleet(diagnosis.arranged(ids), price, demand)):
        found.append(fleet)
    return found


def _fleet(diagnosis: Diagnosis, price: float, demand: float) -> Tile | None:
    """Counted as the report counts, so a change that shrinks a server frees a part of today's."""
    measured = diagnosis.pools[0].measured
    headroom = measured.demand.headroom if measured.demand else 0
    wanted = Demand.model_validate({"peak_output_tokens_per_s": demand, "headroom": headroom})
    budget = replace(diagnosis.budget, demand=wanted, carries=replica_rate(measured))
    now = budget.replicas(0)
    after = fleet_after(budget, diagnosis.items, diagnosis.combined_saving())
    if not (now and after and budget.gpus):
        return None
    before, then = now * budget.gpus, round(after.expected * budget.gpus)
    monthly = cost.monthly_cost(before - then, price)
    amount = units.money(rounded(monthly), measured.variant.currency) if monthly else None
    return WORDS("tiles.gpus"), f"{before:,} \u2192 {then:,}", WORDS("tiles.cash", amount=amount)


def asked(measured: Measurements, flags: str) -> Tile:
    """What the model says of today's deployment with these flags added."""
    label = WORDS("tiles.flags")
    try:
        if refused := refusal(measured, flags):
            return label, WORDS("tiles.no_prediction"), refused
        (row,) = ask(measured, flags=flags)
    except AuditError as error:
        return label, WORDS("tiles.no_prediction"), str(error)
    if row["saving_share"] is None:
        return label, WORDS("tiles.no_prediction"), row["caution"] or ""
    saving = Range(row["low_saving_share"], row["saving_share"], row["high_saving_share"])
    detail = WORDS("tiles.modelled", ms=units.number(row["tpot_ms"]), saving=share_range(saving))
    rate = f"{units.number(row['output_tokens_per_s'])} tokens/s"
    return label, rate, f"{detail} {row['caution'] or ''}"


def projection_widget(study: Study, variant: str) -> Any:
    """None without a measured point to project from."""
    import ipywidgets as widgets

    measured = study.measured(variant)
    params, sweep, targets = measured.variant, measured.loads.sweep, measured.variant.targets
    if not sweep:
        return None
    price_label = WORDS("controls.price", currency=params.currency)
    price = Number(price_label, params.hardware.price_per_gpu_hour, 5, 0.01)
    slowest_ttft = max(point.ttft.p95 or point.ttft.p99 or 1000 for point in sweep)
    slowest_tpot = max(point.tpot.p95 or point.tpot.p99 or 50 for point in sweep)
    ttft = Number(WORDS("controls.ttft"), targets.p95_ttft_ms, slowest_ttft)
    tpot = Number(WORDS("controls.tpot"), targets.p95_tpot_ms, slowest_tpot)
    fastest = max(point.sustained("output") or 0 for point in sweep)
    stated = measured.demand
    peak = (stated.peak or stated.mean) if stated else None
    demand = Number(WORDS("controls.demand"), peak, 5 * fastest)
    loads = sorted({point.concurrency for point in sweep if point.concurrency})
    loads = sorted({*loads, *filter(None, [targets.concurrency])})
    load = widgets.SelectionSlider(
        options=[(WORDS("controls.by_targets"), 0), *((str(n), n) for n in loads)],
        value=targets.concurrency or 0,
        description=WORDS("controls.concurrency"),
        **_STYLE,
    )
    flags = widgets.Text(continuous_update=False, **WORDS["controls.flags"], **_STYLE)
    toggles: dict[str, Any] = {}
    items, readout = widgets.VBox(), widgets.HTML()

    @cache
    def diagnosis_for(concurrency: int, ttft_ms: float, tpot_ms: float) -> Diagnosis:
        wanted = {"concurrency": concurrency, "p95_ttft_ms": ttft_ms, "p95_tpot_ms": tpot_ms}
        chosen = targets.model_copy(update={key: value or None for key, value in wanted.items()})
        return study.aiming_at(chosen).diagnosis(variant)

    def update(_: object = None) -> None:
        diagnosis = diagnosis_for(load.value, ttft.value, tpot.value)
        for item in diagnosis.items:
            if item.id not in toggles:
                toggles[item.id] = widgets.Checkbox(True, indent=False, layout={"width": "auto"})
                toggles[item.id].observe(update, "value")
            alone = share_range(item.saving_alone)
            toggles[item.id].description = WORDS("controls.item", title=item.title, saving=alone)
        items.children = [toggles[item.id] for item in diagnosis.items]
        ids = [item.id for item in diagnosis.items if toggles[item.id].value]
        found = tiles(diagnosis, ids, price.value, demand.value)
        found += [asked(diagnosis.pools[0].measured, flags.value)] if flags.value.strip() else []
        shown = [dict(zip(("label", "value", "detail"), tile, strict=True)) for tile in found]
        synthetic = measured.evidence.synthetic
        readout.value = render("cell.html", view="tiles", tiles=shown, synthetic=synthetic)

    def aim_at_latency() -> None:
        """A stated concurrency outranks the latency targets, so moving one lets them choose."""
        load.value = 0
        update()

    for number in (price, demand):
        number.on_change(update)
    for number in (ttft, tpot):
        number.on_change(aim_at_latency)
    for control in (load, flags):
        control.observe(update, "value")
    update()
    rows = [price.widget, load, ttft.widget, tpot.widget, demand.widget, flags]
    return widgets.VBox([*rows, items, readout])
