"""What the CSV and JSON scanners share: a moving window on a file, and the rows found in it."""

import codecs
import zlib
from collections.abc import Generator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from anyloader.core.limits import MAX_ROW_BYTES
from anyloader.sources.tables.columns import HUGE, MISSING, NESTED, NULL, TEXT, TYPED, WIDE, Kinds
from anyloader.storage import open_file

_WINDOW_BYTES = 1 << 20
# The kinds that each result of `classify` stands for.
_KINDS = (
    *((MISSING,), (NULL,), ("bool",), ("int64",), ("int64", WIDE), ("int64", HUGE)),
    *(("float64",), (TEXT,), (NESTED,)),
)


class CsvOptions(NamedTuple):
    delimiter: str | None = None
    quoted: bool | None = None
    names: tuple[str, ...] | None = None
    skip_lines: int = 0


def unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if cell.startswith('"') else cell


class Block(NamedTuple):
    """Some rows in a row."""

    starts: np.ndarray  # In the file.
    lines: np.ndarray
    cells: np.ndarray  # (row, column, 2): spans from the row's start. A missing value's is empty.
    kinds: dict[str, Kinds]  # In the order of the columns.
    checksum: int


@dataclass
class Window:
    """Part of a file. Its scanner sets `used`, and the next window begins there."""

    location: str
    data: bytes
    offset: int
    line: int
    final: bool
    used: int = 0

    @cached_property
    def array(self) -> np.ndarray:
        return np.frombuffer(self.data, np.uint8)

    @cached_property
    def _breaks(self) -> np.ndarray:
        return np.flatnonzero(self.array == ord("\n" if b"\n" in self.data[:-1] else "\r"))

    def line_at(self, at: int) -> int:
        return self.line + int(np.searchsorted(self._breaks, at))

    def where(self, at: int) -> str:
        return f"{self.location}, line {self.line_at(at)}"

    def error(self, at: int, problem: str) -> ValueError:
        return ValueError(f"{self.where(at)}: {problem}")

    def text(self, start: int, stop: int) -> str:
        try:
            return self.data[start:stop].decode()
        except UnicodeDecodeError as error:
            raise self.error(start + error.start, "this is not UTF-8. Save it as UTF-8.") from None

    def block(
        self, names: list[str], starts: np.ndarray, spans: np.ndarray, codes: np.ndarray
    ) -> Block:
        """The rows at `starts`, from their cells. `codes` are what `classify` made of those."""
        found: dict[str, Kinds] = {}
        codes = codes.reshape(len(starts), len(names))
        present = np.bitwise_or.reduce(np.uint16(1) << codes, axis=0).tolist()
        for name, column, bits in zip(names, codes.T, present, strict=True):
            found[name] = {}
            for code in (code for code in range(len(_KINDS)) if bits >> code & 1):
                where = self.where(starts[np.argmax(column == code)])
                found[name] = dict.fromkeys(_KINDS[code], where) | found[name]
        cells = spans - starts[:, None, None]
        lines = self.line + np.searchsorted(self._breaks, starts)
        checksum = zlib.crc32(self.array[: self.used].data)
        return Block(self.offset + starts, _narrowed(lines), _narrowed(cells), found, checksum)


def mark_typed(kinds: Kinds) -> None:
    """Note that the numbers among these kinds are numbers by their format."""
    if number := next((k for k in ("bool", "int64", "float64") if k in kinds), None):
        kinds[TYPED] = kinds[number]


def _narrowed(array: np.ndarray) -> np.ndarray:
    return array.astype(np.min_scalar_type(array.max(initial=0)))


def windows(location: str, hint: str) -> Generator[Window]:
    """Windows that cover a file. The last ends in a newline. `hint` explains an endless row."""
    with open_file(location) as file:
        data = file.read(_WINDOW_BYTES)
        offset = len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0
        data, line = data[offset:], 1
        while True:
            more = file.read(max(_WINDOW_BYTES, len(data)))
            window = Window(location, data + (more or b"\n"), offset, line, final=not more)
            if (at := window.data.find(b"\0")) >= 0:
                problem = "this is not UTF-8 text: it has a NUL byte."
                raise window.error(
                    at, f"{problem} Unpack it, save it as UTF-8, or remove that byte."
                )
            yield window
            if window.final:
                return
            data, line = window.data[window.used :], window.line_at(window.used)
            offset += window.used
            if len(data) > MAX_ROW_BYTES:
                problem = f"this row is over the limit of {MAX_ROW_BYTES:,} bytes. {hint}"
                raise window.error(window.used, problem)
