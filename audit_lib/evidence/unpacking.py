"""A file's bytes as a stream: no further than its snapshot, unpacked, and bounded in size."""

import io
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from xopen import xopen

from audit_lib.errors import EvidenceError
from audit_lib.evidence import limits
from audit_lib.words import Words

WORDS = Words(__file__)

CHUNK_BYTES = 2**20


def as_stream(chunks: Iterator[bytes]) -> io.BufferedReader:
    return io.BufferedReader(_Chunks(chunks), CHUNK_BYTES)


def snapshot(path: Path, size_bytes: int) -> Iterator[bytes]:
    """The first `size_bytes`, however far the file has grown since."""
    with path.open("rb") as file:
        while chunk := file.read(min(CHUNK_BYTES, size_bytes - file.tell())):
            yield chunk


def unpacked(path: Path, size_bytes: int, warn: Callable[[str], None]) -> Iterator[bytes]:
    """The snapshot, less any gzip, xz, bzip2 or zstd."""
    limits.check_unpacked(size_bytes, size_bytes)
    size, stream = 0, _opened(path, size_bytes)
    try:
        while chunk := stream.read1(CHUNK_BYTES):
            size += len(chunk)
            limits.check_unpacked(size, size_bytes)
            yield chunk
    except EOFError:
        warn(WORDS("files.cut_off"))
        yield _last_bytes(_opened(path, size_bytes), size)
    except (EvidenceError, MemoryError):
        raise
    except Exception as error:  # each compressor has errors of its own
        if isinstance(error, OSError) and error.errno:
            raise
        if not str(error).startswith("Not a gzipped file"):
            raise EvidenceError("The compressed data is damaged", "Copy the file again") from None
        yield _last_bytes(_opened(path, size_bytes), size)  # gunzip too ignores what follows


def _opened(path: Path, size_bytes: int) -> Any:
    """A stream has no name, so xopen goes by the content."""
    return xopen(as_stream(snapshot(path, size_bytes)), "rb", threads=0)


def _last_bytes(stream: Any, start: int) -> bytes:
    """A read that fails loses what it had unpacked, so the last stretch is taken byte by byte."""
    last = bytearray()
    with suppress(EOFError, OSError):
        while start:
            start -= len(stream.read1(min(start, CHUNK_BYTES)))
        while byte := stream.read1(1):
            last += byte
    return bytes(last)


class _Chunks(io.RawIOBase):
    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = filter(None, chunks)
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._chunks, b""))
        size = min(len(buffer), len(self._left))
        buffer[:size] = self._left[:size]
        self._left = self._left[size:]
        return size
