"""Other values for the params. Those that describe another deployment become a predicted change."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from audit_lib.engagement.inputs import Inputs
from audit_lib.measure.measurements import Measurements
from audit_lib.params import BASELINE, Params
from audit_lib.params.loading import with_values
from audit_lib.params.scope import Model
from audit_lib.present.html import Shown, shown
from audit_lib.present.report.tried import prediction
from audit_lib.private import without_secrets
from audit_lib.roadmap.study import Study
from audit_lib.words import Words

_WORDS = Words(__file__, "what_if.toml")
CHANGE = "what-if"
_PRICE = "hardware.price_per_gpu_hour"
_OF_THE_GPU = ("hardware.gpu", "hardware.spec")
_DEPLOYMENT = (
    *_OF_THE_GPU,
    "hardware.count",
    "hardware.gpus_per_node",
    "launch",
    *(f"model.{key}" for key in Model.model_fields),
)


@dataclass(frozen=True)
class WhatIf:
    """`inputs` and `baseline` are those of the real audit. `stated` are its params under all the
    values so far, and `changed` are the values that went into the predicted change.
    """

    inputs: Inputs
    baseline: Measurements
    stated: Mapping[str, Any] | None = None
    changed: Mapping[str, Any] = field(default_factory=dict)

    def shown(self, study: Study) -> Shown | None:
        if not self.changed:
            return None
        values = ", ".join(
            f"{key} = {value}" for key, value in without_secrets(self.changed).items()
        )
        name = change_name(self.inputs.params)
        forecast, today = study.review(name).predicted, study.today()
        predicted, found = forecast.results(), forecast.prediction
        unaided = found and not found.calibration.anchors and today and today.measured
        usual = today.usual.output_tokens_per_s if unaided and today and today.usual else None
        subject = _WORDS("subject", name=name, values=values)
        prices = {study.measured(one).setup.price for one in (BASELINE, name)}
        same_price = (
            "hardware.gpu" in self.changed and predicted["saving"] and len(prices - {None}) < 2
        )
        rest = _WORDS("rest", same_price=same_price, usual=usual, **predicted)
        message = f"{prediction(subject, predicted)} {rest}"
        return shown(message, "message", message=message)


def suppose(start: WhatIf, values: Mapping[str, Any]) -> tuple[Inputs, WhatIf]:
    inputs, baseline = start.inputs, start.baseline
    stated = replace(inputs, data=with_values(start.stated or inputs.data, values))
    stated.check_paths()
    before, after = inputs.params, stated.params
    differing = [
        key
        for key in _DEPLOYMENT
        if _value(after, key) is not None and _value(after, key) != _value(before, key)
    ]
    moved = {
        key: _value(after, key)
        for key in differing
        if _has_measurements(baseline) and _contradicts(baseline, after, key)
    }
    what_if = replace(start, stated=stated.data, changed=moved)
    if not moved:
        return stated, what_if
    change = dict(moved)
    if "hardware.gpu" in moved:
        # Today's price and figures are not those of another GPU.
        for key in (_PRICE, "hardware.spec"):
            change[key] = _value(after, key) if _value(after, key) != _value(before, key) else None
        change[_PRICE] = change[_PRICE] or _listed_price(after, moved["hardware.gpu"])
    data = with_values(stated.data, {key: _value(before, key) for key in change})
    entry: dict[str, Any] = {"name": change_name(before)}
    for key, value in change.items():
        section, _, name = key.rpartition(".")
        (entry.setdefault(section, {}) if section else entry)[name] = value
    changes: list[Any] = next((data.pop(key) for key in list(data) if key.lower() == "changes"), [])
    return replace(inputs, data=data | {"changes": [*changes, entry]}), what_if


def change_name(params: Params) -> str:
    name = CHANGE
    while name in params.variants():
        name += "+"
    return name


def _value(params: Params, key: str) -> Any:
    value: Any = params.model_dump(mode="json", include={key.split(".")[0]})
    for part in key.split("."):
        value = value[part]
    return value


def _listed_price(params: Params, gpu: str) -> float | None:
    prices = params.plan.gpu_prices if params.plan else {}
    return next((price for name, price in prices.items() if name.lower() == gpu.lower()), None)


def _has_measurements(baseline: Measurements) -> bool:
    return any(file.kind not in (None, "model_config") for file in baseline.evidence.files)


def _contradicts(baseline: Measurements, after: Params, key: str) -> bool:
    """Whether the params or the evidence say otherwise. If not, the value only states a fact."""
    setup, variant = baseline.setup, baseline.variant
    section, _, name = key.rpartition(".")
    launched = bool(setup.servers or variant.launch or variant.model.layout)
    match key:
        case "hardware.gpu":
            return bool(setup.gpu_name) and str(after.hardware.gpu).lower() != (
                str(setup.gpu_name).lower()
            )
        case "hardware.count":
            return setup.gpus not in (None, after.hardware.count)
        case "hardware.spec":
            renamed = after.hardware.gpu not in (None, variant.hardware.gpu)
            return bool(setup.gpu or (renamed and _contradicts(baseline, after, "hardware.gpu")))
        case "hardware.gpus_per_node":
            return variant.hardware.gpus_per_node is not None
        case "model.config":
            return setup.model is not None
        case "model.weights":
            return launched or setup.model is not None or variant.model.weights is not None
    return launched or (section == "model" and getattr(variant.model, name) is not None)
