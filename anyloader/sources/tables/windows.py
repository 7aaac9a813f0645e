"""A text file in windows of about a megabyte, so that reading it takes little memory.

A table's `identity()` is made of each window's checksum, and saved loader state refers to it. So
the sizes of the windows, and the places where their readers cut them, must never change.
"""

import codecs
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from anyloader.core.limits import MAX_ROW_BYTES
from anyloader.sources.tables.columns import Kinds
from anyloader.storage import Stamp, open_file

_WINDOW_BYTES = 1 << 20


class TextFile(NamedTuple):
    """One version of a file."""

    location: str
    stamp: Stamp


class Block(NamedTuple):
    """Consecutive rows: their columns, the kinds of value in each, and each row's line."""

    columns: dict[str, pa.Array]
    kinds: dict[str, Kinds]
    lines: np.ndarray


@dataclass
class Window:
    """Part of a file. Its reader sets `used`, and the next window begins there."""

    location: str
    data: bytes
    line: int
    is_last: bool
    used: int = 0

    @cached_property
    def newline(self) -> str:
        """The character that lines are counted by."""
        return "\n" if self.data.find(b"\n", 0, -1) >= 0 else "\r"

    def line_at(self, at: int) -> int:
        return self.line + self.data.count(self.newline.encode(), 0, at)

    def error(self, at: int, problem: str) -> ValueError:
        return ValueError(f"{self.location}, line {self.line_at(at)}: {problem}")

    def text(self, start: int, stop: int) -> str:
        """The characters between two places, without one that `stop` cuts through."""
        try:
            return codecs.utf_8_decode(memoryview(self.data)[start:stop])[0]
        except UnicodeDecodeError as error:
            raise self.error(start + error.start, "this is not UTF-8. Save it as UTF-8.") from None


def windows(file: TextFile, hint: str) -> Generator[Window]:
    """Windows that cover a file. The last ends in a newline. `hint` explains an endless row."""
    with open_file(*file) as stream:
        data, line = stream.read(_WINDOW_BYTES).removeprefix(codecs.BOM_UTF8), 1
        while True:
            # A long row doubles the window, until it is known to be over the limit.
            size = len(data)
            data += stream.read(min(max(_WINDOW_BYTES, size), MAX_ROW_BYTES + 1 - size))
            is_last = len(data) == size
            window = Window(file.location, data + b"\n" if is_last else data, line, is_last)
            if (at := data.find(b"\0")) >= 0:
                problem = "this is not UTF-8 text: it has a NUL byte."
                raise window.error(
                    at, f"{problem} Unpack it, save it as UTF-8, or remove that byte."
                )
            yield window
            if is_last:
                return
            if len(data) - window.used > MAX_ROW_BYTES:
                problem = f"this row is over the limit of {MAX_ROW_BYTES:,} bytes. {hint}"
                raise window.error(window.used, problem)
            data, line = data[window.used :], window.line_at(window.used)
