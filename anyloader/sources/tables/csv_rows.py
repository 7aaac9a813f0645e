"""CSV and TSV files as blocks of rows. Arrow parses them, and every cell stays as written."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.csv

from anyloader.core.limits import MAX_COLUMNS
from anyloader.sources.tables.csv_dialect import (
    SAMPLE_LINES,
    TITLE_HINT,
    Dialect,
    column_names,
    find_dialect,
)
from anyloader.sources.tables.csv_kinds import typed_block
from anyloader.sources.tables.options import CsvOptions
from anyloader.sources.tables.values import arrow_file
from anyloader.sources.tables.windows import Block, TextFile, Window, windows

_T = TypeVar("_T")
_OPEN_QUOTE = (
    'Is a quote left open? A quote inside a quoted cell is written "". If quotes are plain text '
    "in this file, pass quoted=False."
)
# A quoted cell that no program would have quoted, unless it quoted the header too.
_NEEDLESS_QUOTES = re.compile(rb'\0 *"[^\0",\t\r\n]*" *\0')
_WRONG_WIDTH = re.compile(r"Row #(\d+): Expected \d+ columns, got (\d+)")


class _Quotes(NamedTuple):
    edges: np.ndarray  # Where each quoted cell starts and stops, in turn.
    stray: int | None  # The first place where text follows a closing quote, which Arrow allows.
    are_padded: bool  # Whether spaces follow any.


def read_csv(file: TextFile, options: CsvOptions, keep: Callable[["CsvReading"], _T]) -> _T:
    """What `keep` makes of the right reading of a file. It may be given a wrong one first."""
    with closing(windows(file, _OPEN_QUOTE)) as each:
        dialect = find_dialect(next(each), options)
    reading = CsvReading(file, options, dialect, options.quoted is not False)
    if options.quoted is not None or dialect.delimiter != "\t":
        return keep(reading)
    # Some programs quote the cells of a TSV. Others write text as it is, quotes and all.
    plain = CsvReading(file, options, dialect, quoted=False)
    try:
        kept = keep(reading)
    except ValueError:
        with suppress(ValueError):
            return keep(plain)
        raise
    # If every line is also a whole row by itself, then two stray quotes have joined some.
    joins_rows = reading.joins_lines and len(reading.names) > 1
    if not dialect.has_quotes and (joins_rows or reading.has_needless_quotes):
        with suppress(ValueError):
            return keep(plain)
    return kept


class CsvReading:
    """One pass over a file, in which quotes either enclose cells or are plain text."""

    def __init__(self, file: TextFile, options: CsvOptions, dialect: Dialect, quoted: bool) -> None:
        self._file, self._dialect, self._quoted = file, dialect, quoted
        self.style = (options.names, dialect, quoted)  # With the text, this decides the rows.
        self.names = list(options.names or ())
        self.joins_lines = self.has_needless_quotes = False
        self._rows = 0
        at_start = rf"(?<![^{re.escape(dialect.delimiter)}\r\n]"
        rest = r'(?:[^"]++|"")*+(?:"|\Z)'
        opening = f'{at_start}) *+"' if dialect.skip_spaces else f'"{at_start}")'
        self._quoted_cell = re.compile(f"({opening}{rest} *)".encode())
        # Arrow would keep the spaces after a closing quote, and those that follow a delimiter.
        cell = f'(?:("{rest}) *)?' if quoted else "()"
        self._padded_cell = re.compile(f"{at_start}){' *' * dialect.skip_spaces}{cell}".encode())
        blank = f" \t\r\n{dialect.delimiter}".encode()
        self._is_content = bytes(byte not in blank for byte in range(256))

    def __iter__(self) -> Iterator[tuple[Window, list[Block]]]:
        first = self._dialect.start
        for window in windows(self._file, _OPEN_QUOTE):
            quotes = self._find_quotes(window.data[first:])
            starts, stops, lines = self._find_rows(window, first, quotes)
            window.text(0, window.used)
            if not self.names and len(starts):
                self._read_header(window, starts[0], stops[0])
                starts, stops, lines = starts[1:], stops[1:], lines[1:]
            if len(starts):
                is_padded = self._dialect.skip_spaces or quotes.are_padded
                cells = self._parse(window, starts, stops, len(self.names), is_padded)
                columns = dict(zip(self.names, cells, strict=True))
                yield window, [typed_block(window.location, columns, lines, self._dialect)]
            if quotes.stray is not None:
                raise window.error(window.used, f"text follows a closing quote. {_OPEN_QUOTE}")
            if window.is_last and window.used < len(window.data):
                raise window.error(window.used, f"the file ends inside this row. {_OPEN_QUOTE}")
            first = 0

    def _find_quotes(self, data: bytes) -> _Quotes:
        pieces = self._quoted_cell.split(data) if self._quoted else [data]
        edges = np.cumsum(list(map(len, pieces)))[:-1]
        ends, array = edges[1::2][edges[1::2] < len(data)], np.frombuffer(data, np.uint8)
        strays = ends[~np.isin(array[ends], list(f"\r\n{self._dialect.delimiter}".encode()))]
        if self._dialect.delimiter == "\t" and not self.has_needless_quotes:
            cells = b"\0".join([b"", *pieces[1::2], b""])
            self.has_needless_quotes = bool(_NEEDLESS_QUOTES.search(cells))
        return _Quotes(edges, next(iter(strays), None), bool((array[ends - 1] == ord(" ")).any()))

    def _find_rows(self, window: Window, first: int, quotes: _Quotes) -> tuple[np.ndarray, ...]:
        """The starts, stops and lines of the whole rows, none of which Arrow tells.

        Rows of nothing but spaces and delimiters are left out.
        """
        data = window.data[first:][: quotes.stray]
        array = np.frombuffer(data, np.uint8)
        breaks = np.flatnonzero((array == ord("\n")) | (array == ord("\r")))
        is_quoted = quotes.edges.searchsorted(breaks, "right") % 2 == 1
        bounds = np.concatenate([[0], breaks[~is_quoted] + 1])
        self.joins_lines |= bool((breaks[is_quoted] < bounds[-1]).any())
        window.used = first + int(bounds[-1])
        is_content = np.frombuffer(data.translate(self._is_content), bool, bounds[-1])
        kept = np.logical_or.reduceat(is_content, bounds[:-1])
        starts, stops = bounds[:-1][kept], bounds[1:][kept]
        newlines = breaks[array[breaks] == ord(window.newline)]
        return first + starts, first + stops, window.line_at(first) + newlines.searchsorted(starts)

    def _read_header(self, window: Window, start: int, stop: int) -> None:
        row = window.data[start:stop]
        outside = self._quoted_cell.sub(b"", row) if self._quoted else row
        if (width := outside.count(self._dialect.delimiter.encode()) + 1) > MAX_COLUMNS:
            raise window.error(start, f"the header is over the limit of {MAX_COLUMNS:,} columns.")
        cells = self._parse(window, np.array([start]), np.array([stop]), width, True)
        self.names, self._rows = column_names(window, start, [c[0].as_py() for c in cells]), 0

    def _parse(
        self, window: Window, starts: np.ndarray, stops: np.ndarray, width: int, is_padded: bool
    ) -> list[pa.Array]:
        """The cells of these rows, as one array of strings for each column."""
        lengths = np.diff(np.stack([starts, stops], 1).ravel(), prepend=0)
        wanted = np.repeat(np.arange(len(lengths)) % 2 == 1, lengths)
        rows = np.frombuffer(window.data, np.uint8, len(wanted))[wanted].tobytes()
        if is_padded:
            rows = self._padded_cell.sub(rb"\1", rows)
        names = [str(number) for number in range(width)]
        try:
            table = pyarrow.csv.read_csv(
                arrow_file(b"\n", rows),  # At the very start, Arrow would drop a byte-order mark.
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(rows) + 1, column_names=names
                ),
                pyarrow.csv.ParseOptions(
                    delimiter=self._dialect.delimiter,
                    quote_char=self._quoted and '"',
                    newlines_in_values=True,
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(names, pa.string())
                ),
            )
        except pa.ArrowInvalid as error:
            if not (found := _WRONG_WIDTH.search(str(error))):
                raise window.error(starts[0], f"these rows cannot be read ({error}).") from None
            row = int(found[1]) - 1
            raise window.error(
                starts[row],
                f"expected {width} cells, for {self.names!r:.200}, and found {found[2]}. Correct "
                "the row: a cell that holds the delimiter or a newline must be in quotes."
                + (f" {TITLE_HINT}" if self._rows + row < SAMPLE_LINES else ""),
            ) from None
        self._rows += len(starts)
        return [pa.concat_arrays(column.chunks) for column in table.columns]
