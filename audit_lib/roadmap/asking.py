"""A question to the model from a notebook: today's deployment or a changed one, at any load."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from audit_lib.errors import AuditError
from audit_lib.measure.measurements import Measurements
from audit_lib.measure.setup import changed_deployment
from audit_lib.model import recipes
from audit_lib.model.deployment import Deployment, Workload
from audit_lib.model.flags import flags_of, parse_flags, split_command
from audit_lib.model.predict import predict, why_not
from audit_lib.model.saving import saving
from audit_lib.params import Variant
from audit_lib.roadmap.facts import gather_facts
from audit_lib.roadmap.forecast import row_of, unreported
from audit_lib.roadmap.mix import stated_lengths
from audit_lib.roadmap.moves import at_concurrency
from audit_lib.roadmap.results import ADVICE
from audit_lib.roadmap.today import deployment_of, today_of


def ask(
    measured: Measurements,
    change: Variant | None = None,
    flags: str = "",
    concurrency: Sequence[float] = (),
    lengths: tuple[float | None, float | None] = (None, None),
) -> list[dict[str, Any]]:
    """One row for each concurrency. Savings are against today's deployment at the same load."""
    today = today_of(measured)
    before = _deployed(measured)
    calibration = today.calibration if today else None
    after = _with_flags(_changed(measured, before, change), flags)
    caution = _caution(after) if after != before else ""
    rows = []
    for load in _loads(measured, today.workload if today else None, concurrency, lengths):
        found, saved = predict(after, load, calibration), saving(before, after, load, calibration)
        low, expected, high = saved or (None, None, None)
        unseen = ADVICE("ask.unseen") if flags.strip() and saved and not saved.expected else ""
        notes = [
            caution,
            unseen,
            *(found.outside if found else [why_not(after, load, calibration)]),
        ]
        rows.append(
            row_of(found)
            | {key: getattr(load, key) for key in ("concurrency", "input_tokens", "output_tokens")}
            | {"saving_share": expected, "low_saving_share": low, "high_saving_share": high}
            | {"calibrated": bool(found and found.calibration.anchors)}
            | {"caution": " ".join(filter(None, notes)) or None}
        )
    return rows


def refusal(measured: Measurements, flags: str) -> str:
    """Why SGLang would not start with these flags added, if it would not."""
    return _caution(_with_flags(_deployed(measured), flags))


def _deployed(measured: Measurements) -> Deployment:
    today = today_of(measured)
    return today.deployment if today else deployment_of(gather_facts(measured)[0])


def _changed(measured: Measurements, today: Deployment, change: Variant | None) -> Deployment:
    if change is None:
        return today
    if after := changed_deployment(measured.setup, measured.variant, change):
        return unreported(today, after)
    raise AuditError(ADVICE("ask.no_layout"))


def _with_flags(deployment: Deployment, typed: str) -> Deployment:
    try:
        flags = flags_of(parse_flags(split_command(typed)))
    except ValueError as error:
        raise AuditError(f"flags: {error}.") from None
    if typed.strip() and not flags:
        raise AuditError(ADVICE("ask.no_flags"))
    if unknown := [flag for flag in flags if not deployment.release.accepts(flag)]:
        raise AuditError(ADVICE("ask.unknown", flags=unknown, release=deployment.release.note))
    return deployment.edited(flags)


def _caution(deployment: Deployment) -> str:
    checked = recipes.valid(deployment, deployment.main.settings.role)
    return checked.why if isinstance(checked, recipes.Refused) and not checked.already else ""


def _loads(
    measured: Measurements,
    today: Workload | None,
    concurrency: Sequence[float],
    lengths: tuple[float | None, float | None],
) -> list[Workload]:
    if any(value is not None and not value > 0 for value in (*concurrency, *lengths)):
        raise AuditError(ADVICE("ask.positive"))
    usual = (today.input_tokens, today.output_tokens) if today else stated_lengths(measured)
    prompt, answer = (own or seen for own, seen in zip(lengths, usual or (0, 0), strict=True))
    concurrency = concurrency or ([today.concurrency] if today else [])
    if not (concurrency and prompt and answer):
        raise AuditError(ADVICE("ask.no_load"))
    load = replace(today or Workload(1, prompt, answer), input_tokens=prompt, output_tokens=answer)
    return [at_concurrency(load, one) for one in concurrency]
