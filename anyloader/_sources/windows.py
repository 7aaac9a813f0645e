"""A text file in windows of about a megabyte, so that reading it takes little memory.

A table's `identity()` is made of each window's checksum, and saved loader state refers to it. So
the sizes of the windows, and the places where their readers cut them, must never change.
"""

import codecs
import io
import lzma
import re
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, partial
from typing import IO

import numpy as np

from anyloader._core.limits import MAX_COLUMNS, MAX_ROW_BYTES
from anyloader._sources.file_names import CODECS, endings
from anyloader._storage import Stamp, open_file

_WINDOW_BYTES = 1 << 20
_GROWN_BYTES = 1 << 23
_NOT_UTF8 = 'Save it as UTF-8. table() also takes an encoding, such as encoding="cp1252".'


@dataclass
class Window:
    """Part of a file. Its reader sets `used`, and the next window begins there."""

    location: str
    data: bytes
    line: int
    is_last: bool
    used: int = 0
    in_array: bool = False  # Whether its rows are the items of a JSON array.

    @cached_property
    def newline(self) -> str:
        """The character that lines are counted by."""
        return "\n" if self.data.find(b"\n", 0, -1) >= 0 else "\r"

    @property
    def lines_end(self) -> int:
        """The place after the last whole line."""
        return len(self.data) if self.is_last else self.data.rfind(self.newline.encode()) + 1

    def cuts_a_long_row(self, cell: str, delimiter: str) -> bool:
        """Whether this window has grown to hold one long row, and still ends inside that row.

        It is then not worth parsing, which takes many times the memory of the text. `cell` is a
        pattern for one cell of the row.
        """
        if len(self.data) <= _GROWN_BYTES or self.is_last:
            return False
        pattern = rf"[\s,]*+\{{?(?:{cell}{re.escape(delimiter)}){{0,{MAX_COLUMNS}}}+{cell}(.?)"
        after = re.match(pattern.encode(), self.data, re.DOTALL)[1]  # type: ignore[index]
        if after == delimiter.encode():
            raise self.error(0, f"this row is over the limit of {MAX_COLUMNS:,} columns.")
        return after not in (b"\r", b"\n", b"}")

    def line_at(self, at: int) -> int:
        before = np.frombuffer(self.data, np.uint8, at)  # NumPy counts faster than `bytes` does.
        return self.line + int(np.count_nonzero(before == ord(self.newline)))

    def error(self, at: int, problem: str) -> ValueError:
        return ValueError(f"{self.location}, line {self.line_at(at)}: {problem}")

    def text(self, start: int, stop: int) -> str:
        """The characters between two places, without one that `stop` cuts through."""
        try:
            return codecs.utf_8_decode(memoryview(self.data)[start:stop])[0]
        except UnicodeDecodeError as error:
            raise self.error(start + error.start, f"this is not UTF-8. {_NOT_UTF8}") from None


def windows(
    location: str, version: Stamp | None, encoding: str | None, hint: str
) -> Generator[Window]:
    """Windows that cover a file. The last ends in a newline. `hint` explains an endless row."""
    with unpacked(location, version) as stream:
        read = _as_utf8(location, stream, encoding) if encoding else stream.read
        data, line = read(_WINDOW_BYTES).removeprefix(codecs.BOM_UTF8), 1
        while True:
            # A long row doubles the window, until it is known to be over the limit.
            size = len(data)
            data += read(min(max(_WINDOW_BYTES, size), MAX_ROW_BYTES + 1 - size))
            is_last = len(data) == size
            window = Window(location, data + b"\n" if is_last else data, line, is_last)
            if (at := data.find(b"\0")) >= 0:
                problem = f"this is not UTF-8 text: it has a NUL byte. {_NOT_UTF8}"
                raise window.error(at, problem)
            yield window
            if is_last:
                return
            if len(data) - window.used > MAX_ROW_BYTES:
                problem = f"this row is over the limit of {MAX_ROW_BYTES:,} bytes. {hint}"
                raise window.error(window.used, problem)
            data, line = data[window.used :], window.line_at(window.used)


def _as_utf8(location: str, stream: IO[bytes], encoding: str) -> Callable[[int], bytes]:
    text = io.TextIOWrapper(stream, encoding, newline="")

    def read(characters: int) -> bytes:
        try:
            return text.read(characters).encode()
        except UnicodeError as error:
            raise ValueError(f"{location} is not {encoding} ({error}). {_NOT_UTF8}") from None

    return read


@contextmanager
def unpacked(location: str, version: Stamp | None = None) -> Iterator[IO[bytes]]:
    """A binary stream of a text file, decompressed as the end of its name says."""
    with open_file(location, version) as file:
        if (codec := CODECS.get(endings(location)[1])) is None:
            yield file
            return
        import pyarrow as pa  # Programs that read no tables need not wait for it.

        unpack = (
            lzma.open if codec == "xz" else partial(pa.CompressedInputStream, compression=codec)
        )
        try:
            yield unpack(file)
        except (OSError, EOFError, lzma.LZMAError) as error:
            if is_from_storage(error):
                raise
            raise ValueError(
                f"{location} is cut short, damaged or not {codec} ({error}). Copy it again."
            ) from None


def is_from_storage(error: Exception) -> bool:
    """Whether the disk or the store failed. For bad data, Arrow raises a plain OSError."""
    return isinstance(error, OSError) and (type(error) is not OSError or error.errno is not None)
