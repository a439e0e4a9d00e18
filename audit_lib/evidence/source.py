"""A file as readers see it: unpacked, in UTF-8, bounded in size, and whole as far as it goes."""

import codecs
import io
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from audit_lib.evidence import json_text, limits
from audit_lib.evidence.unpacking import CHUNK_BYTES, as_stream, snapshot, unpacked
from audit_lib.text import codec_for, without_colour
from audit_lib.words import Words

WORDS = Words(__file__)

HEAD_BYTES = 256 * 1024
_BLOCK_CHARACTERS = 8 * 2**20
_LINES_ABOVE_JSON = 40
# What `copytruncate` leaves where a rotated log's earlier lines were.
_HOLE = bytes(8)


class Source:
    """`name` is what messages call the file. What it has grown beyond `size_bytes` is not read.

    Readers add what they had to skip to `warnings`; `doubts` are those that could change the cost.
    """

    def __init__(self, path: Path, name: str | None = None, size_bytes: int | None = None) -> None:
        self.path = path
        self.name = name or path.name
        self.size_bytes = path.stat().st_size if size_bytes is None else size_bytes
        self.warnings: list[str] = []
        self.doubts: list[str] = []
        self._start = self._lines_above = 0

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def doubt(self, message: str) -> None:
        self.warn(message)
        if message not in self.doubts:
            self.doubts.append(message)

    def take_warnings(self, other: "Source", prefix: str = "") -> None:
        for warning in other.warnings:
            (self.doubt if warning in other.doubts else self.warn)(prefix + warning)

    def open(self) -> io.BufferedReader:
        """The content as a stream of bytes. Text in another encoding becomes UTF-8."""
        chunks = self._content()
        if self._codec != "utf-8":
            chunks = map(str.encode, codecs.iterdecode(chunks, self._codec, "replace"))
        stream = as_stream(chunks)
        stream.read(self._start)
        return stream

    @cached_property
    def head(self) -> bytes:
        with self.open() as stream:
            return stream.read(HEAD_BYTES)

    @cached_property
    def head_text(self) -> str:
        return _as_text(self.head)

    def read(self) -> bytes:
        """The whole content in UTF-8, for formats that cannot be streamed."""
        return self._whole(self.open())

    def raw(self) -> bytes:
        """The whole content of a binary format."""
        return self._whole(as_stream(self._content()))

    def _whole(self, stream: io.BufferedReader) -> bytes:
        with stream:
            limits.check_in_memory(self.size_bytes)
            chunks, size = [], 0
            while chunk := stream.read(CHUNK_BYTES):
                chunks.append(chunk)
                size += len(chunk)
                limits.check_in_memory(size)
        return b"".join(chunks)

    def text(self) -> str:
        return _as_text(self.read())

    def blocks(self) -> Iterator[str]:
        """Streamed text, some megabytes of whole lines at a time. A carriage return ends a line."""
        with io.TextIOWrapper(self.open(), "utf-8", "replace") as stream:
            while block := stream.read(_BLOCK_CHARACTERS):
                block += stream.readline(limits.LINE_CHARACTERS)
                yield _plain(block.replace("\0", ""))

    def lines(self) -> Iterator[str]:
        for block in self.blocks():
            yield from block.removesuffix("\n").split("\n")

    @cached_property
    def documents(self) -> list[Any]:
        """Every whole JSON value in the file: one for JSON, many for JSON Lines."""
        return list(json_text.values([self.text()], self._lines_above, self.warn))

    def each_document(self) -> Iterator[Any]:
        """`documents`, streamed where the file has one a line."""
        if json_text.one_a_line(self.head_text):
            return json_text.values(self.blocks(), self._lines_above, self.warn)
        return iter(self.documents)

    def skip_to_json(self) -> bool:
        """Start at JSON that was pasted under a title, a prompt or a Markdown fence, if any was."""
        head = self.head.decode("latin-1")  # one character for each byte
        opening = json_text.OPENING.search(head)
        above = head[: opening.end()] if opening else ""
        if not above.strip() or above.count("\n") > _LINES_ABOVE_JSON or "\0" in above:
            return False
        if json_text.PART_OF_JSON.search(above):
            self.warn(WORDS("json.text_above"))
        self._start, self._lines_above = len(above), above.count("\n")
        for cached in ("head", "head_text", "documents"):
            self.__dict__.pop(cached, None)
        return True

    @contextmanager
    def plain_file(self, suffix: str = "") -> Iterator[Path]:
        """The content as a file on disk, for SQLite and NVIDIA's tools. Treat it as read-only."""
        on_disk = next(snapshot(self.path, len(self.raw_head)), b"")
        if on_disk == self.raw_head and self.path.name.endswith(suffix):
            yield self.path
            return
        with tempfile.TemporaryDirectory() as folder:
            copy = Path(folder, f"evidence{suffix}")
            with copy.open("wb") as target:
                target.writelines(self._content())
            yield copy

    @cached_property
    def raw_head(self) -> bytes:
        """Unpacked but not decoded, for binary formats."""
        with as_stream(self._content()) as stream:
            return stream.read(HEAD_BYTES)

    @cached_property
    def _codec(self) -> str:
        return codec_for(self.raw_head)

    def _content(self) -> Iterator[bytes]:
        chunks = unpacked(self.path, self.size_bytes, self.warn)
        first = next(chunks, b"")
        if first.startswith(_HOLE):
            first = next(filter(None, (one.lstrip(b"\0") for one in chain([first], chunks))), b"")
        return chain([first], chunks)


class Rewritten(Source):
    """Text that was made from a file, such as a workbook's sheet, in that file's name."""

    def __init__(self, source: Source, text: str) -> None:
        self._utf8 = text.encode()
        super().__init__(source.path, source.name, len(self._utf8))
        self._codec = "utf-8"

    def _content(self) -> Iterator[bytes]:
        return iter([self._utf8])


def _as_text(utf8: bytes) -> str:
    """With plain line ends."""
    return _plain(io.TextIOWrapper(io.BytesIO(utf8), "utf-8", "replace").read())


def _plain(text: str) -> str:
    """Without colour codes, and the no-break spaces of text that was copied from a chat."""
    return without_colour(text).replace("\u00a0", " ")
