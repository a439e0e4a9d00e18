"""The output folder: each deployment's runs, and the captures, notes and cache beside them."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache
from importlib.util import find_spec
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from audit_lib.errors import AuditError, ParamsError
from audit_lib.files import Cache, digest, write_whole
from audit_lib.params.notes import Notes
from audit_lib.version import __version__

FORMAT = 1
_BESIDE_RUNS = {"captures", "synthetic", "tune", "notes.yaml", "notes.exhibits"}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


@cache
def code_fingerprint() -> str:
    """Changes with any edit to the library, and once NVIDIA's tools can open more of the files."""
    source = hashlib.sha256(bytes([bool(shutil.which("nsys")), bool(find_spec("ncu_report"))]))
    for path in sorted(Path(__file__).parent.rglob("*")):
        if path.suffix in (".py", ".toml", ".json"):
            source.update(path.read_bytes())
    return source.hexdigest()[:12]


def current_root() -> Path:
    """The current folder, or the one above `notebooks/`, where JupyterLab starts a kernel."""
    return Path.cwd().parent if Path.cwd().name == "notebooks" else Path.cwd()


def read_stored(path: Path) -> dict[str, Any]:
    """A `run.json` or `audit.json`, refused if a later release wrote it in a later format."""
    try:
        data = json.loads(path.read_text(encoding="utf-8"))
        newer = data["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise AuditError(f"{path} is missing or damaged ({error}).") from None
    if newer:
        raise AuditError(f"{path} has format {data['format']}, which needs a newer sglang-audit.")
    return dict(data)


@dataclass(frozen=True)
class Run:
    folder: Path

    @property
    def id(self) -> str:
        return self.folder.name

    @property
    def record(self) -> dict[str, Any]:
        return read_stored(self.folder / "run.json")

    @property
    def finished(self) -> bool:
        return self.record["finished"] is not None

    @property
    def results(self) -> dict[str, Any]:
        return read_stored(self.folder / "audit.json")

    @property
    def notes(self) -> Notes:
        """Those that its report was written with."""
        return Notes.parse(self.record.get("notes") or {}, self.folder / "run.json")

    def update(self, **fields: Any) -> None:
        record = self.record
        if record["finished"]:
            raise AuditError(f"Run {self.id} is finished, and a finished run is never changed.")
        write_whole(self.folder / "run.json", json.dumps(record | fields, indent=1))

    def keep_capture_cautions(self, step: str, cautions: list[str]) -> None:
        """What a live step could not capture, handed from its notebook to the report."""
        write_whole(self.folder / f".cautions-{step}.json", json.dumps(cautions))

    def take_capture_cautions(self, earlier: "Run") -> None:
        for file in earlier.folder.glob(".cautions-*.json"):
            write_whole(self.folder / file.name, file.read_bytes())

    def capture_cautions(self) -> list[str]:
        files = sorted(self.folder.glob(".cautions-*.json"))
        return list(dict.fromkeys(line for f in files for line in json.loads(f.read_bytes())))

    @contextmanager
    def claimed(self, patience_s: float = 0.2) -> Iterator[bool]:
        """Holds the run for one writer. Gives False if another holds it."""
        lock = FileLock(self.folder / ".lock")
        try:
            lock.acquire(timeout=patience_s)
        except Timeout:
            yield False
            return
        try:
            yield True
        finally:
            lock.release()

    @property
    def busy(self) -> bool:
        with self.claimed() as free:
            return not free


@dataclass(frozen=True)
class Deployment:
    """`<out>/<name>/`."""

    folder: Path

    @property
    def notes_file(self) -> Path:
        return self.folder / "notes.yaml"

    @property
    def exhibits(self) -> Path:
        """The consultant's own charts and tables, which the notes name."""
        return self.folder / "notes.exhibits"

    @property
    def cache(self) -> Cache:
        return Cache(self.folder / ".cache" / code_fingerprint())

    def captures(self, variant: str) -> Path:
        return self.folder / "captures" / variant

    def synthetic(self, variant: str, spec: Mapping[str, Any]) -> Path:
        return self.folder / "synthetic" / digest(spec, code_fingerprint())[:8] / variant

    def server_lock(self, address: str) -> FileLock:
        """Shared by all deployments in this output folder."""
        (self.folder.parent / ".locks").mkdir(parents=True, exist_ok=True)
        return FileLock(self.folder.parent / ".locks" / digest(address))

    def runs(self) -> list[Run]:
        """Oldest first. A folder whose record cannot be read is left alone."""
        started = {}
        for path in self.folder.glob("*/run.json"):
            try:
                started[Run(path.parent)] = str(read_stored(path)["started"])
            except (AuditError, KeyError):
                continue
        return sorted(started, key=started.__getitem__)

    def run(self, run_id: str) -> Run | None:
        if not re.fullmatch(r"\w[\w.+-]{0,79}", run_id) or run_id.lower() in _BESIDE_RUNS:
            raise ParamsError(f"run_id: {run_id!r} cannot name a run folder.")
        folder = self.folder / run_id
        return Run(folder) if (folder / "run.json").exists() else None

    def unfinished(self, inputs: str) -> Run | None:
        """The newest run with these inputs that is neither finished nor being worked on.

        One that began before a finished run is passed over: its report would count as the older.
        """
        for run in reversed(self.runs()):
            if run.finished:
                break
            if run.record["inputs_digest"] == inputs and not run.busy:
                return run
        return None

    def start(self, record: Mapping[str, Any], run_id: str | None = None) -> Run:
        run = Run(self.folder / run_id if run_id else self._new_folder())
        head = {"format": FORMAT, "run_id": run.id, "tool_version": __version__}
        state: dict[str, Any] = {"started": now(), "finished": None, "notebooks": {}}
        write_whole(run.folder / "run.json", json.dumps(head | state | dict(record), indent=1))
        return run

    def drop_stale_cache(self) -> None:
        for folder in (self.folder / ".cache").glob("*"):
            if folder != self.cache.folder:
                shutil.rmtree(folder, ignore_errors=True)

    def _new_folder(self) -> Path:
        stamp = datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")
        for attempt in count(1):
            folder = self.folder / (stamp if attempt == 1 else f"{stamp}-{attempt}")
            try:
                folder.mkdir(parents=True)
            except FileExistsError:
                continue
            break
        return folder
