"""Writes a run's report and results, and only then marks it finished."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import PurePath
from typing import Any

from audit_lib.engagement.inputs import Inputs
from audit_lib.engagement.own_exhibits import own_exhibits
from audit_lib.engagement.results import results_of
from audit_lib.errors import AuditError
from audit_lib.evidence.metrics import Metrics
from audit_lib.evidence.telemetry.records import GpuTelemetry
from audit_lib.evidence.trace import Trace
from audit_lib.files import write_whole
from audit_lib.measure.timeline.grouping import Member
from audit_lib.params.notes import Notes
from audit_lib.present.html import render
from audit_lib.present.papers import write_papers
from audit_lib.present.report import exports
from audit_lib.present.report.blocks import STRUCTURE
from audit_lib.present.report.content import Report
from audit_lib.present.report.masking import Mask
from audit_lib.present.report.pdf import to_pdf
from audit_lib.present.steps import STEPS, page_of
from audit_lib.private import places_in
from audit_lib.roadmap.study import Study
from audit_lib.workspace import Run

# Values that programs match on, or that are masked before they are drawn.
_NEVER_MASKED = (*STRUCTURE, "$schema", "constraint", "kind", "step", "exhibit", "field")
# A file called `decode`, `64` or `H200` names nobody, and masking it would garble the prose.
_BARE = re.compile(r"[^\W\d_]*|[a-zA-Z]{0,2}[\d.,]+")


@dataclass(frozen=True)
class Draft:
    """A run's files by name, and the notes under which they were made."""

    files: Mapping[str, str | bytes]
    notes: Notes
    finished: str


def publish(inputs: Inputs, run: Run, study: Study, ahead: Draft | None = None) -> None:
    """A draft that was made `ahead` is used, unless the notes have changed since."""
    if inputs.identity() != run.record["inputs_digest"]:
        raise AuditError("The evidence changed during this run. Start again once it is complete.")
    notes = Notes.load(inputs.home.notes_file)
    made = ahead if ahead and ahead.notes == notes else draft(inputs, run, study, notes)
    write_papers(run.folder)
    for name, content in made.files.items():
        write_whole(run.folder / name, content)
    run.update(inputs=inputs.record()["inputs"], notes=notes.model_dump(), finished=made.finished)
    inputs.home.drop_stale_cache()


def draft(inputs: Inputs, run: Run, study: Study, notes: Notes) -> Draft:
    study = study.under(notes)
    pages = {step: page_of(step, study) for step in STEPS}
    results = results_of(study, pages, notes, run)
    mask = _mask(study) if study.params.report.mask_names or study.params.report.mask else None
    made = Report(study, pages, results, own_exhibits(inputs, notes), inputs.home.cache, mask)
    shown: list[Any] = [made.content(), list(map(asdict, made.entries)), results]
    report, entries, results = mask(shown) if mask else shown
    outputs: dict[str, str | bytes] = {
        name: build() for page in pages.values() for name, build in page.files.items()
    }
    outputs |= {
        "report.html": render("report.html", **report),
        "report.pdf": to_pdf(report),
        "roadmap.md": exports.markdown(report),
        "roadmap.csv": exports.as_csv(entries, report["synthetic"]).encode(
            "utf-8-sig", errors="replace"
        ),
        "commands.sh": exports.script(report),
        "audit.json": json.dumps(results, indent=1, allow_nan=False),
    }
    return Draft(outputs, notes, results["finished"])


def _mask(study: Study) -> Mask:
    names: dict[str, str] = {}
    for name, variant in study.variants.items():
        measured = study.measured(name)
        addresses = [one.url for one in (variant.server, variant.prometheus) if one]
        for metrics in measured.evidence.of(Metrics):
            addresses += " ".join(metrics.samples["server"].unique()).split()
        for server in measured.setup.servers:
            settings = {**server.settings.args, **server.settings.env}
            addresses += places_in(settings, "address")
            names |= dict.fromkeys(places_in(settings, "path"), "path")
        for telemetry in measured.evidence.of(GpuTelemetry):
            addresses += [one for one in telemetry.samples["device"].unique() if ":" in one]
        for address in addresses:
            host = re.split(r"[:/]", address.split("//")[-1])[0]
            names |= {host: "host"} if re.match(r"\w*[a-zA-Z]", host) else {}
        files = [file.name for file in measured.evidence.files]
        captures = [Member(trace, trace.gpus[0], 0).stem for trace in measured.evidence.of(Trace)]
        for file in files + captures:
            spellings = (file, PurePath(file).name)
            names |= {one: "file" for one in spellings if not _BARE.fullmatch(one)}
    return Mask(names | dict.fromkeys(study.params.report.mask, "name"), _NEVER_MASKED)
