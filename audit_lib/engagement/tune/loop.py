"""Measure, diagnose, try the top item, and keep it only if cost fell beyond noise."""

import os
import time
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from statistics import fmean
from typing import Any

import yaml

from audit_lib import units
from audit_lib.engagement.gather import server_address
from audit_lib.engagement.inputs import Inputs
from audit_lib.engagement.tune.bench import Bench, Progress
from audit_lib.engagement.tune.journal import Trial, Tuning, saved_trials
from audit_lib.engagement.tune.server import ServerFailed
from audit_lib.errors import AuditError, ParamsError
from audit_lib.files import write_whole
from audit_lib.measure.compare import MARGIN, Comparison
from audit_lib.measure.points import Point
from audit_lib.model.flags import ASSIGNMENT, apply_flags
from audit_lib.model.shell import shell_command
from audit_lib.params import BASELINE
from audit_lib.params.cost import Tune
from audit_lib.roadmap.diagnosis import Item
from audit_lib.roadmap.proof import broken_targets, prove
from audit_lib.words import Words
from audit_lib.workspace import current_root

WORDS = Words(__file__)

_STEADY = 1.15
_REPORTED = ("customer", "currency", "hardware", "targets", "demand", "sglang_version", "report")


def tune(params_file: Path, out_dir: Path | None, progress: Progress) -> Tuning:
    """Goes on from an earlier tuning of the same params, whatever its budget was."""
    inputs = Inputs.load(params_file, out_dir or current_root() / "reports")
    settings, server = inputs.params.tune, inputs.params.server
    if settings is None:
        raise ParamsError(f"{params_file}: tune.launch: give the command that starts the server.")
    if server is None or not server.url:
        raise ParamsError(f"{params_file}: server.url: give the address that tune.launch serves.")
    bench = Bench.open(inputs, settings, server, progress)
    lock = inputs.home.server_lock(server_address(server.url))
    try:
        lock.acquire(timeout=0)
    except TimeoutError:
        raise AuditError(f"Another audit or tuning is using {server.url}.") from None
    try:
        return _search(bench, settings)
    finally:
        lock.release()


def _search(bench: Bench, settings: Tune) -> Tuning:
    trials = saved_trials(bench.folder)
    bench.forget_all_but([trial.name for trial in trials])
    trials = trials or [_baseline(bench)]
    while True:
        Tuning(bench.folder, tuple(trials)).save()
        kept = [trial for trial in trials if trial.decision in ("baseline", "kept")]
        words = bench.words
        for trial in kept:
            words = _with(words, trial)
        best = kept[-1].name
        bench.point(best)
        items = bench.result(best)[1].items
        item = next((one for one in items if _worth_trying(one, words, trials)), None)
        if item is None:
            stopped = WORDS("stopped.finished")
        elif len(trials) > settings.max_trials:
            stopped = WORDS("stopped.max_trials", item=item.id)
        elif sum(trial.seconds for trial in trials) >= 60 * settings.max_minutes:
            stopped = WORDS("stopped.max_minutes", item=item.id)
        else:
            trials.append(_try(bench, item, best, words, f"{len(trials):02d}-{item.id}"))
            continue
        left = tuple(one.title for one in items if not _by_flags(one))
        overall = bench.comparison(BASELINE, best).summary if best != BASELINE else ""
        tuning = Tuning(bench.folder, tuple(trials), shell_command(words), overall, stopped, left)
        tuning.save()
        _write_params(bench, trials)
        return tuning


def _with(words: list[str], change: Item | Trial) -> list[str]:
    """The launch command with a change's variables and flags."""
    leading = list(takewhile(ASSIGNMENT.match, words))
    variables = dict(word.split("=", 1) for word in leading) | dict(change.set_env)
    command = apply_flags(words[len(leading) :], change.set_flags, change.remove_flags)
    return [*(f"{name}={value}" for name, value in variables.items()), *command]


def _by_flags(item: Item) -> bool:
    """A lossy change needs an accuracy check, which tune cannot make."""
    has_flags = bool(item.set_flags or item.remove_flags or item.set_env)
    return has_flags and item.automatic and not item.lossy and item.role == "unified"


def _worth_trying(item: Item, words: list[str], trials: list[Trial]) -> bool:
    """An item comes back only with new values, and only if it paid the last time."""
    earlier = [trial for trial in trials if trial.item == item.id]
    commands = [_with(words, trial) for trial in earlier]
    command = _with(words, item)
    paid = all(trial.decision == "kept" for trial in earlier)
    return _by_flags(item) and paid and sorted(command) not in map(sorted, [words, *commands])


def _facts(bench: Bench, name: str) -> dict[str, Any]:
    point = bench.point(name)
    constraint = bench.result(name)[1].verdict.constraint
    return {"constraint": constraint, "tokens_per_s": point.rate(), "repeats": point.repeats}


def _baseline(bench: Bench) -> Trial:
    started = time.monotonic()
    try:
        bench.measure(BASELINE, bench.words)
        facts = _facts(bench, BASELINE)
    except ServerFailed as error:
        raise AuditError(f"The baseline could not be measured. {error}") from None
    return Trial(name=BASELINE, decision="baseline", seconds=time.monotonic() - started, **facts)


def _try(bench: Bench, item: Item, base: str, words: list[str], name: str) -> Trial:
    started = time.monotonic()
    trial = Trial(
        name=name,
        decision="failed",
        based_on=base,
        item=item.id,
        set_flags=dict(item.set_flags),
        remove_flags=list(item.remove_flags),
        set_env=dict(item.set_env),
    )
    predicting = bench.result(base)[1]
    changed = _with(words, item)
    try:
        bench.measure(name, changed)
        bench.point(name)
        if _needs_second_look(bench.comparison(base, name)):
            bench.measure(base, words, again_for=name)
            if bench.comparison(base, name).headline.standing != "ahead":
                bench.measure(name, changed, again_for=name)
        facts, comparison = _facts(bench, name), bench.comparison(base, name)
    except ServerFailed as error:
        return replace(trial, reason=str(error), seconds=time.monotonic() - started)
    targets, result = bench.variant.targets, comparison.headline
    proof = prove(predicting, [item.id], comparison, targets, item.saving_alone, True)
    doubt = _doubt(comparison, bench.repeats) if result.standing == "ahead" else None
    pays = result.standing == "ahead" and not doubt and not broken_targets(result, targets)
    rates = " to ".join(units.number(point.rate()) for point in (result.base, result.other))
    return replace(
        trial,
        decision="kept" if pays else "rejected",
        reason=WORDS(
            "trial.reason", rates=rates, tokens=result.base.tokens, why=doubt or proof.reason
        ),
        seconds=time.monotonic() - started,
        predicted=list(proof.predicted) if proof.predicted else None,
        measured=[proof.measured_low, proof.measured, proof.measured_high],
        proof="inconclusive" if doubt else proof.outcome,
        **facts,
    )


def _needs_second_look(comparison: Comparison) -> bool:
    """A possible gain among scattered repeats: such a machine also drifts between starts."""
    result = comparison.headline
    took_effect = any(one.kind in ("flag", "feature") for one in comparison.differences)
    scattered = bool(result.high and result.high > _STEADY * result.ratio)
    possible = took_effect and result.ratio > 1 + MARGIN
    return possible and (scattered or result.standing == "unclear")


def _doubt(comparison: Comparison, repeats: int) -> str | None:
    """Why a lead does not count, if it does not."""
    result = comparison.headline
    if min(result.base.repeats, result.other.repeats) < 2:
        return WORDS("trial.few_repeats")
    if any(one.confounds and one.kind == "workload" for one in comparison.differences):
        return WORDS("trial.other_load")
    before, after = (_by_start(point, repeats) for point in (result.base, result.other))
    if result.ratio * min(after) <= (1 + MARGIN) * max(before):
        return WORDS("trial.drift")
    return None


def _by_start(point: Point, repeats: int) -> list[float]:
    """Relative throughput in each start of the server."""
    return [fmean(point.samples[at : at + repeats]) for at in range(0, len(point.samples), repeats)]


def _write_params(bench: Bench, trials: list[Trial]) -> None:
    """Params for an offline audit of the baseline and of every trial that was measured."""

    def evidence(name: str) -> list[str]:
        return [os.path.relpath(path, bench.folder) for path in bench.files(name)]

    data, model = bench.inputs.data, bench.variant.model
    params = {
        "name": f"{bench.inputs.params.name[:74]}-tuned",
        **{key: data[key] for key in _REPORTED if key in data},
        "model": model.model_dump(mode="json", exclude_unset=True) or None,
        "evidence": evidence(BASELINE),
        "changes": [
            {
                "name": t.name,
                "based_on": t.based_on,
                "applies": [t.item],
                "evidence": evidence(t.name),
            }
            for t in trials
            if t.decision in ("kept", "rejected")
        ],
    }
    given = {key: value for key, value in params.items() if value}
    write_whole(bench.folder / "params.yaml", yaml.safe_dump(given, sort_keys=False))
