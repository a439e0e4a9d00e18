"""What an audit reads: the params, the files they name, and what was captured or simulated."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from audit_lib.errors import AuditError, ParamsError
from audit_lib.evidence.bundle import Evidence
from audit_lib.evidence.collect import Found, Mapper, find, matches, read_all
from audit_lib.files import digest
from audit_lib.measure.measurements import Measurements
from audit_lib.model.launch import restated
from audit_lib.params import BASELINE, Params, Variant
from audit_lib.params.loading import parse_params, read_yaml
from audit_lib.params.notes import Notes
from audit_lib.private import without_secrets
from audit_lib.roadmap.study import Study
from audit_lib.workspace import Deployment, Run

# Below this many bytes of evidence, starting worker processes takes longer than the work.
_PARALLEL_FROM_BYTES = 6 * 2**20


@dataclass(frozen=True)
class Inputs:
    """`pinned` and `pinned_notes` fix the files and notes to those that a run finished with."""

    params_file: Path
    data: Mapping[str, Any]
    out_dir: Path
    pinned: Mapping[str, list[Found]] | None = None
    pinned_notes: Notes | None = None

    @classmethod
    def load(cls, params_file: Path, out_dir: Path) -> Self:
        inputs = cls(params_file.absolute(), read_yaml(params_file), out_dir.absolute())
        inputs.check_paths()
        return inputs

    @cached_property
    def params(self) -> Params:
        return parse_params(self.data, self.params_file)

    @property
    def home(self) -> Deployment:
        return Deployment(self.out_dir / self.params.name)

    @property
    def live(self) -> bool:
        return any(variant.server for variant in self.params.variants().values())

    def check_paths(self) -> None:
        for index, variant in enumerate(self.params.variants().values()):
            section = f"changes[{index - 1}]." if index else ""
            named = [(f"evidence[{n}]", path) for n, path in enumerate(variant.evidence)]
            for key, path in [*named, ("model.config", variant.model.config)]:
                if path and not matches(path):
                    raise ParamsError(
                        f"{self.params_file}: {section}{key}: nothing matches {path}. "
                        "Paths are relative to the params file."
                    )

    def given(self, variant: Variant) -> list[Found]:
        """The files that the params supply."""
        return self._find(self._given_paths(variant), self._named_by_others(variant))

    def files(self, variant: Variant) -> list[Found]:
        if self.pinned is not None:
            return self.pinned.get(variant.name, [])
        paths = self._given_paths(variant)
        if variant.server:
            from audit_lib.live.capture import captured

            paths += captured(variant, self.home.captures(variant.name))
        if variant.prometheus:
            from audit_lib.live.prometheus import fetched

            paths += fetched(variant.prometheus, self.home.captures(variant.name))
        return self._find(paths, self._named_by_others(variant))

    def read(self, files: list[Found], mapper: Mapper = map) -> Evidence:
        return read_all(files, self.home.cache, _worthwhile(mapper, files))

    def edited(self) -> bool:
        """Whether the params file now says something else. A finished run has its own copy."""
        try:
            return self.pinned is None and read_yaml(self.params_file) != self.data
        except ParamsError:
            return True

    def reported_in(self, run: Run) -> bool:
        """Whether that finished run had these params, files and notes."""
        then, now = run.record, self.record()
        same = all(then.get(key) == now[key] for key in ("inputs_digest", "inputs"))
        return same and run.notes == self.notes()

    def next_run(self, finished: Run) -> Run:
        """The run in which work goes on after a report, with what the captures had cautioned."""
        run = self.home.unfinished(self.identity())
        if run is None:
            run = self.home.start(
                self.record() | {"inputs_digest": finished.record["inputs_digest"]}
            )
            run.take_capture_cautions(finished)
        return run

    def notes(self) -> Notes:
        return self.pinned_notes or Notes.load(self.home.notes_file)

    def study(self, mapper: Mapper = map) -> Study:
        def measure(variant: Variant) -> Measurements:
            files = self.files(variant)
            evidence = self.read(files, mapper)
            if variant.based_on:
                from audit_lib.measure.setup import with_own_count

                base = study.measured(variant.based_on).evidence
                evidence = _with_model_of(base, evidence)
                variant = with_own_count(variant, evidence, base)
            read = digest([(file.name, file.sha256) for file in evidence.files])
            key = digest(repr(variant), read)

            def remember(name: str, compute: Callable[[], Any]) -> Any:
                alone = name in Measurements.OF_THE_EVIDENCE_ALONE
                return self.home.cache.remember(f"{name}-{read if alone else key}", compute)

            return Measurements(variant, evidence, _worthwhile(mapper, files), remember)

        study = Study(self.params, measure, self.notes())
        return study

    def identity(self) -> str:
        """Equal for two audits of the same params and the same supplied files."""
        variants = self.params.variants().values()
        return digest(self.data, [[(f.name, f.sha256) for f in self.given(v)] for v in variants])

    def record(self) -> dict[str, Any]:
        """What `run.json` keeps of the inputs."""
        return {
            "name": self.params.name,
            "params_file": str(self.params_file),
            "params": without_secrets(_with_plain_launches(self.data)),
            "inputs_digest": self.identity(),
            "inputs": {
                name: [
                    {"file": f.name, "path": str(f.path), "sha256": f.sha256, "bytes": f.size_bytes}
                    for f in self.files(variant)
                ]
                for name, variant in self.params.variants().items()
            },
        }

    def as_recorded(self, run: Run) -> Self:
        """The inputs of a finished run, provided that its files are still the same."""
        record = run.record
        pinned: dict[str, list[Found]] = {}
        for variant, files in record["inputs"].items():
            for file in files:
                now = [
                    found
                    for found in self._find([self._moved(Path(file["path"]), record)])
                    if found.sha256 == file["sha256"]
                ]
                if not now:
                    raise AuditError(
                        f"Run {run.id} read {file['path']}, which has since changed or gone. "
                        f"Its results are in {run.folder}. Leave run_id empty to audit afresh."
                    )
                pinned.setdefault(variant, []).append(replace(now[0], name=file["file"]))
        return replace(self, data=record["params"], pinned=pinned, pinned_notes=run.notes)

    def _moved(self, path: Path, record: Mapping[str, Any]) -> Path:
        """Where a recorded file is now, if the whole workspace was moved."""
        if path.exists():
            return path
        then = Path(record["params_file"]).parents
        for old, new in zip(then, self.params_file.parents, strict=False):
            if path.is_relative_to(old):
                return new / path.relative_to(old)
        return path

    def _find(self, paths: list[Path], others: Sequence[Path] = ()) -> list[Found]:
        ours = [self.out_dir, self.out_dir / "index.html", self.home.folder, self.params_file]
        return find(paths, self.home.cache, skip=[*ours, *others])

    def _named_by_others(self, variant: Variant) -> list[Path]:
        """A change's files are often kept inside the baseline's folder, and are no part of it."""
        own = {path.resolve() for path in variant.evidence}
        return [
            match
            for other in self.params.variants().values()
            for path in (other.evidence if other.name != variant.name else ())
            if path.exists() or own.intersection(path.resolve().parents)
            for match in matches(path)
            if match.name != "config.json"
        ]

    def _given_paths(self, variant: Variant) -> list[Path]:
        paths = list(variant.evidence)
        if config := variant.model.config:
            config = config / "config.json" if config.is_dir() else config
            scheme = config.with_name("hf_quant_config.json")
            paths += (
                [config, scheme] if config.name == "config.json" and scheme.exists() else [config]
            )
        if variant.synthetic:
            folder = self.home.synthetic(variant.name, variant.synthetic.model_dump())
            if not folder.exists():
                from audit_lib.example import write_evidence

                folder.parent.mkdir(parents=True, exist_ok=True)
                with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
                    draft = Path(scratch, BASELINE)
                    draft.mkdir()
                    write_evidence(variant.synthetic, draft)
                    with suppress(OSError):  # another notebook wrote the same files first
                        draft.rename(folder)
            paths.append(folder)
        return paths


def _worthwhile(mapper: Mapper, files: list[Found]) -> Mapper:
    return mapper if sum(file.size_bytes for file in files) >= _PARALLEL_FROM_BYTES else map


def _with_model_of(base: Evidence, change: Evidence) -> Evidence:
    """A change that brings no model config of its own serves the model of its base."""
    if any(file.kind == "model_config" for file in change.files):
        return change
    return Evidence(change.files + tuple(f for f in base.files if f.kind == "model_config"))


def _with_plain_launches(data: Mapping[str, Any]) -> dict[str, Any]:
    """A script's own variables would be withheld, and the run could then not be opened again."""
    plain = dict(data)
    if isinstance(data.get("launch"), str):
        with suppress(ValueError):
            plain["launch"] = restated(data["launch"])
    if isinstance(data.get("changes"), list):
        plain["changes"] = [_with_plain_launches(change) for change in data["changes"]]
    return plain
