"""Writing that a kill or a full disk cannot leave half done, and a cache built on it."""

import hashlib
import io
import json
import os
import pickle
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Any, TypeVar

_T = TypeVar("_T")
_REHASH_BELOW_BYTES = 8 * 2**20
_SLICE_BYTES = 4 * 2**20
_CHECKSUM_BYTES = 4
_CLOCK_TICK_NS = 2 * 10**9


def write_whole(path: Path, *parts: str | bytes) -> None:
    """Afterwards `path` holds either all of the parts or what it held before."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.tmp")
    try:
        with draft.open("wb") as file:
            for part in parts:
                file.write(part.encode(errors="replace") if isinstance(part, str) else part)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def digest(*parts: Any) -> str:
    """A short, stable name for JSON-like data."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=str).encode()).hexdigest()[:24]


def _checksum(chunks: Iterable[bytes]) -> bytes:
    return reduce(lambda crc, chunk: zlib.crc32(chunk, crc), chunks, 0).to_bytes(_CHECKSUM_BYTES)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Polars copies a frame four times to pickle it, so a large one goes in slices."""
        polars = sys.modules.get("polars")
        if polars and type(value) is polars.DataFrame:
            slices = min(value.height, value.estimated_size() // _SLICE_BYTES)
            if slices > 2:
                return polars.concat, (list(value.iter_slices(value.height // slices)),)
        return NotImplemented


@dataclass(frozen=True)
class Cache:
    """Disposable results, each under a key that names all it depends on. No folder, no caching."""

    folder: Path | None = None

    def has(self, key: str) -> bool:
        return self.folder is not None and (self.folder / key).exists()

    def remember(self, key: str, compute: Callable[[], _T]) -> _T:
        if self.folder is None:
            return compute()
        # An entry that is absent or damaged is made again. Damage may well unpickle, so each
        # entry starts with its checksum.
        with suppress(Exception), (self.folder / key).open("rb") as file:
            if file.read(_CHECKSUM_BYTES) == _checksum(iter(partial(file.read, 2**20), b"")):
                file.seek(_CHECKSUM_BYTES)
                kept: _T = pickle.load(file)
                return kept
        value = compute()
        with suppress(OSError):
            _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
            pickled = buffer.getvalue()
            write_whole(self.folder / key, _checksum([pickled]), pickled)
        return value

    def sha256(self, path: Path) -> str:
        """A large file is hashed again only once its change time, which no copy keeps, moves."""

        def compute() -> str:
            with path.open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()

        stat = path.stat()
        if stat.st_size < _REHASH_BELOW_BYTES or time.time_ns() - stat.st_ctime_ns < _CLOCK_TICK_NS:
            return compute()
        state = digest(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
        return self.remember(f"sha256-{state}", compute)
