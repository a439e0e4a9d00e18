"""The object that every notebook opens."""

import shlex
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from audit_lib.engagement import gather, jupyter, notes, own_exhibits
from audit_lib.engagement.inputs import Inputs
from audit_lib.engagement.notes import Kind
from audit_lib.engagement.step import Step
from audit_lib.engagement.what_if import WhatIf, change_name, suppose
from audit_lib.engagement.workers import local_map
from audit_lib.errors import AuditError
from audit_lib.files import digest
from audit_lib.model.flags import flag_words
from audit_lib.params import BASELINE
from audit_lib.params.loading import validate
from audit_lib.params.notes import Notes, OwnExhibit
from audit_lib.params.schema import Change
from audit_lib.present.figures import figure, kind_label, text_table
from audit_lib.present.html import Shown, shown
from audit_lib.present.page import Page
from audit_lib.present.steps import STEPS, page_of
from audit_lib.roadmap.study import Study
from audit_lib.tables import Tables
from audit_lib.workspace import Deployment, Run

_NEEDS: dict[str, gather.Need] = {
    "load": "load",
    "timeline": "timeline",
    "experts": "experts",
    "cost": "load",
}
_CAUTIONS_SHOWN = 8
_LAST_OPENED: dict[str, Study] = {}


def study_for(inputs: Inputs) -> Study:
    """A kernel that opens the same params and files again goes on with the work that it has."""
    if inputs.live or not jupyter.in_notebook():
        return inputs.study(local_map)
    key = digest(inputs.out_dir, inputs.pinned is None, inputs.record())
    if key not in _LAST_OPENED:
        _LAST_OPENED.clear()
        _LAST_OPENED[key] = inputs.study(local_map)
    return _LAST_OPENED[key]


class Audit:
    """One deployment's audit. Get one from `open_audit`."""

    def __init__(
        self,
        inputs: Inputs,
        run: Run | None,
        remeasure: bool = False,
        what_if: WhatIf | None = None,
    ) -> None:
        self._inputs = inputs
        self._run = run
        self._remeasure = remeasure
        self._what_if = what_if
        self._closed = False
        self._last_study = study_for(inputs) if run else inputs.study(local_map)
        self._pages: dict[tuple[str, str], Page] = {}
        self._tables = Tables(lambda: self._study)

    @property
    def name(self) -> str:
        return self._study.params.name

    @property
    def variants(self) -> list[str]:
        """`baseline`, then the changes."""
        return list(self._study.variants)

    @property
    def folder(self) -> Path | None:
        """The run folder. A what-if has none."""
        self._check_inputs()
        return self._run.folder if self._run else None

    @property
    def synthetic(self) -> bool:
        study = self._study
        return any(study.measured(name).evidence.synthetic for name in study.variants)

    @property
    def tables(self) -> Tables:
        """The evidence and what was measured in it, as polars tables."""
        return self._tables

    def results(self) -> dict[str, Any]:
        """What `audit.json` would hold. Nothing is drawn or written."""
        from audit_lib.engagement.results import results_of

        pages, study = {step: self._page(step, BASELINE) for step in STEPS}, self._study
        return results_of(study, pages, study.notes, self._run)

    def step(self, name: str, variant: str = BASELINE) -> Step:
        """One of scope, load, timeline, kernels, experts, cost and roadmap."""
        for kind, value, known in (("step", name, STEPS), ("variant", variant, self.variants)):
            if value not in known:
                raise AuditError(f"There is no {kind} {value!r}. Choose from {', '.join(known)}.")
        return Step(self, name, variant)

    def what_if(self, values: Mapping[str, Any]) -> "Audit":
        """The same evidence under other params, such as `{"hardware.count": 16}`; not saved.

        Values that describe another deployment than the measured one become a change that is
        predicted. The baseline stays as it was measured.
        """
        start = self._what_if or WhatIf(self._inputs, self._study.measured())
        self._check_inputs()
        inputs, what_if = suppose(start, values)
        return Audit(inputs, None, what_if=what_if)

    def predict(
        self,
        flags: str = "",
        *,
        concurrency: float | Sequence[float] | None = None,
        input_tokens: float | None = None,
        output_tokens: float | None = None,
        variant: str = BASELINE,
        **change: Any,
    ) -> pl.DataFrame:
        """Ask the model, calibrated on the evidence. It gives one row for each concurrency.

        `flags` are added to today's launch command. Any other keyword is a key of a change in the
        params, such as `launch=...` or `hardware={"gpu": "B200"}`. What is left out stays as it is
        today, the load included. Nothing is saved.
        """
        from audit_lib.roadmap.asking import ask

        self.step("roadmap", variant)
        study, changed = self._study, None
        if change:
            name, params = change_name(study.params), study.params
            entry = change | {"name": name, "based_on": variant}
            asked = validate(Change, entry, self._inputs.params_file)
            changed = params.model_copy(update={"changes": [*params.changes, asked]}).variants()[
                name
            ]
        loads = () if concurrency is None else np.atleast_1d(concurrency).tolist()
        rows = ask(study.measured(variant), changed, flags, loads, (input_tokens, output_tokens))
        return pl.DataFrame(rows, infer_schema_length=None)

    def combine(self, ids: Sequence[str] | None = None, variant: str = BASELINE) -> pl.DataFrame:
        """The roadmap's items (default: all), priced again in this order, with the cost left.

        Each saving is the share of today's cost that the item adds to those above it.
        """
        self.step("roadmap", variant)
        diagnosis = self._study.diagnosis(variant)
        ids = diagnosis.order if ids is None else [ids] if isinstance(ids, str) else list(ids)
        if unknown := [name for name in ids if name not in [item.id for item in diagnosis.items]]:
            known = ", ".join(diagnosis.order) or "none"
            raise AuditError(f"The roadmap has no item {unknown[0]!r}. Its items: {known}.")
        return diagnosis.arranged(ids).steps()

    @property
    def notes(self) -> pl.DataFrame:
        """All your notes, own items, dismissals, moves and exhibits, with their ids."""
        return notes.listed(self._study.notes)

    def note(self, text: str, step: str = "summary") -> None:
        """Add a remark to the report's first page, or to one step's section."""
        notes.put_note(self._home_to_write(), text, step)

    def remove_note(self, note_id: str) -> None:
        """Take back whatever has this id in `notes`. A remark may also be named by its text."""
        notes.remove(self._home_to_write(), str(note_id))

    def add_item(
        self,
        item_id: str,
        title: str,
        reason: str,
        saving: float | str | Sequence[float | str] | None = None,
        flags: str | Mapping[str, Any] = "",
    ) -> None:
        """Add a change of your own to the roadmap. It is marked as your judgement.

        `saving` is a share of today's cost: 0.1, or `(low, expected, high)`.
        """
        home = self._home_to_write()
        if item_id in self._computed_ids():
            raise AuditError(f"The roadmap already has an item {item_id!r}. Choose another id.")
        typed = shlex.join(flag_words(flags)) if isinstance(flags, Mapping) else flags
        entry = {"title": title, "reason": reason, "saving": saving, "flags": typed}
        notes.put(home, "added", item_id, entry)

    def dismiss_item(self, item_id: str, reason: str) -> None:
        """Take an item off the roadmap. The report lists it with your reason."""
        self._judge("dismissed", item_id, reason)

    def move_item(self, item_id: str, position: int, reason: str) -> None:
        """Put an item at a place in the roadmap, counted from 1."""
        self._judge("moved", item_id, {"position": position, "reason": reason})

    def add_exhibit(
        self, name: str, content: Any, title: str, step: str = "summary", reading: str = ""
    ) -> Shown:
        """Put a table or chart of your own into the report, and show it as it will look there.

        `title` states the finding, and `reading` says how to read it. The same name replaces it.
        """
        home = self._home_to_write()
        entry = {"title": title, "step": step, "reading": reading}
        entry |= own_exhibits.store(self._inputs, content)
        own = validate(OwnExhibit, entry, home.notes_file)
        drawn = figure(own_exhibits.load(self._inputs, name, own), home.cache)
        notes.put(home, "exhibits", name, entry)
        return shown(title, "figure", figure=drawn, synthetic=self.synthetic)

    def report(self) -> Shown:
        """Write the report and `audit.json`, which finishes the run.

        If the notes or captures change after that, the next call writes a new run.
        """
        from audit_lib.engagement.publish import publish

        self._check_inputs()
        inputs = self._inputs
        if self._run is None:
            raise AuditError("A what-if has no run. Put its values in the params and run again.")
        if inputs.edited():
            raise AuditError(
                f"{inputs.params_file} has changed since this audit was opened, so no report was "
                "written. Run the notebook again from the top. Your notes are kept."
            )
        if self._run.finished and inputs.pinned is None and not inputs.reported_in(self._run):
            self._run = inputs.next_run(self._run)
        with self._run.claimed() as free:
            if not free:
                message = "The report is written once all the notebooks have run."
            elif self._run.finished and inputs.pinned is None:
                message = f"Nothing has changed. The report is {self._run.folder / 'report.html'}"
            elif self._run.finished:
                message = (
                    f"This run is finished, so its report stays as it is: {self._run.folder}. "
                    "For a new one, open the audit again without a run_id."
                )
            else:
                with jupyter.status_line() as progress:
                    progress("Writing the report")
                    publish(inputs, self._run, inputs.study(local_map))
                message = f"The report is {self._run.folder / 'report.html'}"
        return shown(message, "message", message=message)

    def __repr__(self) -> str:
        if self._closed:
            return "An audit that is closed, because opening another one failed"
        predicted = self._predicted()
        head = f"Audit of {self.name}, {self._state()}"
        return f"{head}\n{predicted.text}" if predicted else head

    def _repr_html_(self) -> str | None:
        if self._closed:
            return None
        if predicted := self._predicted():
            return predicted.html
        rows, cautions = [], []
        with jupyter.status_line() as progress:
            for name in self.variants:
                progress(f"Reading the evidence for {name}")
                files = self._study.measured(name).evidence.files
                kinds = Counter(file.kind for file in files if file.kind)
                held = ", ".join(f"{kind_label(kind)} ({n})" for kind, n in kinds.items())
                rows += [[name, held]] if held else []
                cautions += [f"{f.name} was left out. {f.problem}" for f in files if f.problem]
                cautions += [f"{f.name}: {warning}" for f in files for warning in f.warnings]
        more = len(cautions) - _CAUTIONS_SHOWN
        return shown(
            repr(self),
            "audit",
            name=self.name,
            state=self._state(),
            synthetic=self.synthetic,
            kinds=text_table(["Variant", "Evidence (files)"], rows),
            cautions=cautions[:_CAUTIONS_SHOWN] + [f"The report lists {more} more."] * (more > 0),
        ).html

    def _state(self) -> str:
        if self._run is None:
            return "a what-if that is not saved"
        if self._inputs.pinned is not None:
            return f"run {self._run.id}, finished: shown with the params, files and notes it had"
        return f"run {self._run.id}{', finished' * self._run.finished}"

    def _predicted(self) -> Shown | None:
        return self._what_if.shown(self._study) if self._what_if else None

    def _check_inputs(self) -> None:
        if self._closed:
            raise AuditError(
                "The last attempt to open an audit failed, so this one from before it is closed. "
                "Put that error right, then run the notebook again from the top."
            )
        inputs = self._what_if.inputs if self._what_if else self._inputs
        if inputs.edited() and jupyter.first_in_cell(f"edited {id(inputs)}"):
            print(
                f"{inputs.params_file.name} has changed since this audit was opened, and this "
                "result does not follow it. Run the notebook again from the top.",
                file=sys.stderr,
            )

    @property
    def _study(self) -> Study:
        """Under the notes as they are now: another notebook may have added to them."""
        self._check_inputs()
        if (now := self._inputs.notes()) != self._last_study.notes:
            self._last_study = self._last_study.under(now)
            self._pages.clear()
        return self._last_study

    def _page(self, step: str, variant: str) -> Page:
        study = self._study
        if (step, variant) not in self._pages:
            self._pages[step, variant] = page_of(step, study, variant)
        return self._pages[step, variant]

    def _gather(self, step: str, variant: str, progress: Callable[[str], None]) -> list[str]:
        inputs, variants = self._inputs, self._study.variants
        if step not in _NEEDS or not inputs.live or not self._run or inputs.pinned is not None:
            return []
        if self._run.finished:
            self._run = inputs.next_run(self._run)
        # Step 05 measures each change again. It asks for the baseline only if 01 never did.
        cautions = []
        for name in variants if step == "cost" else [variant]:
            again = self._remeasure and (step != "cost" or name != BASELINE)
            cautions += gather.gather(inputs, _NEEDS[step], [variants[name]], again, progress)
        self._run.keep_capture_cautions(step, cautions)
        self._last_study = inputs.study(local_map)
        self._pages.clear()
        return cautions

    def _home_to_write(self) -> Deployment:
        self._check_inputs()
        if self._run is None:
            raise AuditError("A what-if saves nothing. Call this on the audit that it came from.")
        if self._inputs.pinned is not None and jupyter.first_in_cell(f"pinned {id(self)}"):
            print(f"Run {self._run.id} stays as it was finished. This is kept for the next run.")
        return self._inputs.home

    def _judge(self, kind: Kind, item_id: str, entry: object) -> None:
        home = self._home_to_write()
        known = [*self._computed_ids(), *Notes.load(home.notes_file).added]
        if item_id not in known:
            listed = ", ".join(known) or "none"
            raise AuditError(f"The roadmap has no item {item_id!r}. Its items: {listed}.")
        notes.put(home, kind, item_id, entry)

    def _computed_ids(self) -> list[str]:
        return [item.id for item in self._study.computed().items]
