"""From the files, folders, globs and archives that the params name to one bundle of evidence."""

import errno
import glob
import hashlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from audit_lib.errors import AuditError, EvidenceError
from audit_lib.evidence import archives, limits
from audit_lib.evidence.bundle import Evidence, FileReading
from audit_lib.evidence.formats import read_file
from audit_lib.evidence.unpacking import as_stream, snapshot
from audit_lib.files import Cache, digest
from audit_lib.words import Words

__all__ = [
    "Found",
    "collect",
    "find",
    "matches",
    "read_all",
    "read_file",
    "read_found",
    "still_holds",
]

WORDS = Words(__file__)

Mapper = Callable[[Callable[[Any], Any], Iterable[Any]], Iterable[Any]]
_NO_CACHE = Cache()


@dataclass(frozen=True)
class Found:
    """A file on disk, and the short name that results call it by.

    It is a snapshot: `sha256` is of the first `size_bytes`, and no more than those are read.
    """

    path: Path
    name: str
    sha256: str | None = None
    size_bytes: int = 0


def still_holds(file: Found) -> bool:
    """Whether the snapshot can be read again: the file is as it was, or has only grown."""
    try:
        return _sha256(file.path, file.size_bytes) == file.sha256
    except OSError:
        return False


def _sha256(path: Path, size_bytes: int) -> str:
    return hashlib.file_digest(as_stream(snapshot(path, size_bytes)), "sha256").hexdigest()


def collect(paths: Iterable[Path]) -> Evidence:
    return read_all(find(paths))


def matches(path: Path) -> list[Path]:
    """The path itself if it exists, else what it matches as a glob."""
    if path.exists():
        return [path]
    root = _searched(path)
    pattern = str(path.absolute().relative_to(root))
    found = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (skips hidden files)
    return sorted(root / name for name in found)


def _searched(pattern: Path) -> Path:
    return next(parent for parent in pattern.absolute().parents if parent.exists())


def find(paths: Iterable[Path], cache: Cache = _NO_CACHE, skip: Sequence[Path] = ()) -> list[Found]:
    """Every file once, in order. A folder or a glob passes over the paths in `skip` below it."""
    depths: dict[Path, int] = {}
    skipped = {path.resolve() for path in skip}
    for path in paths:
        roots = matches(path) or [path]
        if not path.exists():
            below = {one for one in skipped if _searched(path).resolve() in one.parents}
            roots = [r for r in roots if below.isdisjoint((r.resolve(), *r.resolve().parents))]
        for root in map(Path, map(os.path.abspath, roots)):
            for file in _walk(root, set(skipped)):
                depths.setdefault(file, len(file.parts) - len(root.parts) + 1)
                limits.check_files(len(depths), str(path))
    return [_identify(path, name, cache) for path, name in _short_names(depths).items()]


def read_all(files: Sequence[Found], cache: Cache = _NO_CACHE, mapper: Mapper = map) -> Evidence:
    """Files with the same content count once."""
    read = partial(read_found, cache=cache)
    fresh = [file for file in files if not cache.has(_key(file))]
    done = dict(zip(fresh, mapper(read, fresh), strict=True))
    readings, first_with = [], dict[object, str]()
    for file in files:
        for reading in done[file] if file in done else read(file):
            identity = reading.content or reading.sha256
            if reading.records and identity in first_with:
                note = WORDS("files.repeated", first=first_with[identity])
                reading = replace(reading, records=(), warnings=(note,), doubts=())
            first_with.setdefault(identity, reading.name)
            readings.append(reading)
    return Evidence(tuple(readings))


def read_found(file: Found, cache: Cache = _NO_CACHE) -> list[FileReading]:
    """One reading, or one for each member of an archive."""
    try:
        if file.path.exists() and not file.path.is_file():
            error = EvidenceError(*WORDS["problems.not_a_file"])
            return [FileReading(file.name, problem=str(error))]
        budget = archives.Budget(file.path.stat().st_size)
        return cache.remember(_key(file), lambda: list(_read(file, cache.folder, budget, 0)))
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):  # no fault of the file's
            raise AuditError(f"The disk filled while {file.name} was unpacked.") from None
        problem = WORDS("files.unreadable", why=str(error.strerror))
        return [FileReading(file.name, problem=problem)]


def _key(file: Found) -> str:
    return f"file-{digest(file.name, file.sha256)}"


def _read(
    file: Found, scratch: Path | None, budget: archives.Budget, depth: int
) -> Iterator[FileReading]:
    if not archives.is_archive(file.path):
        size = file.size_bytes if file.sha256 else None
        yield replace(read_file(file.path, file.name, size), sha256=file.sha256)
        return
    if scratch:
        scratch.mkdir(parents=True, exist_ok=True)
    before = budget.members
    try:
        if depth == limits.ARCHIVE_DEPTH:
            raise EvidenceError(f"It is an archive inside {depth} others", "Unpack the outer ones")
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            for name, copy in archives.unpack(file.path, Path(folder), budget):
                member = _identify(copy, f"{file.name}/{name}", _NO_CACHE)
                yield from _read(member, scratch, budget, depth + 1)
                copy.unlink()
        if budget.members == before:
            raise EvidenceError("The archive is empty", "Pack it again")
    except EvidenceError as error:
        yield FileReading(file.name, file.sha256, file.size_bytes, problem=str(error))


def _identify(path: Path, name: str, cache: Cache) -> Found:
    name = "".join(letter if letter.isprintable() else "?" for letter in name)
    try:
        if path.is_file() and (size := path.stat().st_size) <= limits.UNPACKED_BYTES:
            sha256 = cache.sha256(path)
            growing = path.stat().st_size != size
            return Found(path, name, _sha256(path, size) if growing else sha256, size)
    except OSError:
        pass
    return Found(path, name)


def _walk(root: Path, skipped: set[Path]) -> Iterator[Path]:
    """`skipped` also gathers the folders entered, so that a link cannot lead in a circle."""
    if not root.is_dir():
        yield root
        return
    skipped.add(root.resolve())
    try:
        children = sorted(root.iterdir())
    except OSError:
        yield root
        return
    for child in children:
        if not archives.is_clutter((child.name,)) and child.resolve() not in skipped:
            yield from _walk(child, skipped)


def _short_names(depths: dict[Path, int]) -> dict[Path, str]:
    """The last `depth` parts of each path, and more where two would have the same name."""
    while True:
        names = {path: "/".join(path.parts[-depth:]) for path, depth in depths.items()}
        taken = Counter(names.values())
        if len(taken) == len(names):
            return names
        depths = {path: depth + (taken[names[path]] > 1) for path, depth in depths.items()}
