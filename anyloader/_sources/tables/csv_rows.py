"""CSV and TSV files as blocks of rows. Arrow parses them, and every cell stays as written."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.csv

from anyloader._core.errors import PipelineError
from anyloader._core.limits import MAX_COLUMNS
from anyloader._sources.tables.csv_dialect import (
    SAMPLE_LINES,
    Dialect,
    find_dialect,
)
from anyloader._sources.tables.csv_header import (
    SAMPLE_ROWS,
    TITLE_HINT,
    check_header,
    check_totals,
    check_units,
    column_names,
)
from anyloader._sources.tables.csv_kinds import text_columns, typed_block
from anyloader._sources.tables.options import TextOptions
from anyloader._sources.tables.reading import TableFile
from anyloader._sources.tables.values import arrow_file
from anyloader._sources.tables.windows import Block, Window, windows

_T = TypeVar("_T")
_OPEN_QUOTE = (
    'Is a quote left open? A quote inside a quoted cell is written "". If quotes are plain text '
    "in this file, pass quoted=False."
)
# A quoted cell that no program would have quoted, unless it quoted the header too.
_NEEDLESS_QUOTES = re.compile(rb'\0 *"[^\0",\t\r\n]*" *\0')
# Stray quotes do not pair up more often than this, each pair at the start and the end of a cell.
_CHANCE_PAIRS = 3
_WRONG_WIDTH = re.compile(r"Row #(\d+): Expected \d+ columns, got (\d+)")


class _Quotes(NamedTuple):
    edges: np.ndarray  # Where each quoted cell starts and stops, in turn.
    stray: int | None  # The first place where text follows a closing quote, which Arrow allows.
    are_padded: bool  # Whether spaces follow any.


def read_csv(
    file: TableFile, options: TextOptions, keep: Callable[["CsvReading"], _T]
) -> _T | None:
    """What `keep` makes of the right reading of a file, or None if it has no lines.

    `keep` may be given a wrong reading first.
    """
    with closing(windows(file, options.encoding, _OPEN_QUOTE)) as each:
        dialect = next(filter(None, (find_dialect(window, options) for window in each)), None)
    if dialect is None:
        return None
    reading = CsvReading(file, options, dialect, options.quoted is not False)
    if options.quoted is False:
        return keep(reading)
    # Programs that separate cells with tabs or bars often write text as it is, quotes and all.
    plain, may_be_plain = CsvReading(file, options, dialect, False), dialect.delimiter in "\t|"
    try:
        kept = keep(reading)
    except ValueError:
        others = [plain] if may_be_plain and not (dialect.has_quotes or options.quoted) else []
        if reading.has_backslashed_quote:  # As Spark writes a quote inside a cell.
            others.insert(0, CsvReading(file, options, dialect, True, backslashes=True))
        for other in others:
            with suppress(ValueError):
                return keep(other)
        raise
    if (
        options.quoted
        or dialect.has_quotes
        or not (reading.joined_line or reading.has_needless_quotes)
    ):
        return kept
    if reading.joined_cells > _CHANCE_PAIRS and not (may_be_plain and len(reading.names) > 1):
        return kept
    try:
        kept_plain = keep(plain)
    except PipelineError:
        raise
    except ValueError:
        return kept
    # Every line is also a whole row by itself, so two stray quotes may have joined some rows.
    if not reading.joined_line or (may_be_plain and len(plain.names) > 1):
        return kept_plain
    if plain.text_columns - reading.text_columns:  # Those lines do not look like the other rows.
        return kept
    raise ValueError(
        f"{file.location}, line {reading.joined_line}: a quote opens here and closes on a later "
        "line, but each of those lines could also be a row. If quotes are plain text in this "
        "file, pass quoted=False. If the cell does hold several lines, pass quoted=True."
    )


class CsvReading:
    """One pass over a file, in which quotes either enclose cells or are plain text.

    With `backslashes`, a backslash comes before each quote or backslash inside a quoted cell.
    """

    def __init__(
        self,
        file: TableFile,
        options: TextOptions,
        dialect: Dialect,
        quoted: bool,
        backslashes: bool = False,
    ) -> None:
        self._file, self._options, self._dialect, self._quoted = file, options, dialect, quoted
        self._backslashes = backslashes
        self.style = (
            options.names,
            dialect,
            quoted,
            backslashes,
        )  # With the text, it gives the rows.
        self.names = list(options.names or ())
        self.joined_line = 0  # The first line that ends inside quotes, if any does.
        self.joined_cells = 0  # How many quoted cells hold the end of a line.
        self.has_needless_quotes = self.has_backslashed_quote = False
        self._header = b""  # Its text, if it has several cells.
        self.text_columns: set[str] = set()  # Those with more than numbers and names of files.
        self._rows = 0
        at_start = rf"(?<![^{re.escape(dialect.delimiter)}\r\n]"
        rest = r'(?:[^"]++|"")*+(?:"|\Z)'
        if backslashes:
            rest = r'(?:[^"\\]++|\\[\s\S]?)*+(?:"|\Z)'
        opening = f'{at_start}) *+"' if dialect.skip_spaces else f'"{at_start}")'
        self._quoted_cell = re.compile(f"({opening}{rest} *)".encode())
        # Arrow would keep the spaces after a closing quote, and those that follow a delimiter.
        cell = f'(?:("{rest}) *)?' if quoted else "()"
        self._padded_cell = re.compile(f"{at_start}){' *' * dialect.skip_spaces}{cell}".encode())
        plain = rf"[^{re.escape(dialect.delimiter)}\r\n]*+"
        self._any_cell = f'(?: *+"{rest})?+{plain}' if quoted else plain
        blank = f" \t\r\n{dialect.delimiter}".encode()
        self._is_content = bytes(byte not in blank for byte in range(256))

    def __iter__(self) -> Iterator[tuple[Window, list[Block]]]:
        first, header_line, last_line = self._dialect.start, 0, 0
        last: list[pa.Array] = []
        for window in windows(self._file, self._options.encoding, _OPEN_QUOTE):
            if not first and window.cuts_a_long_row(self._any_cell, self._dialect.delimiter):
                continue
            quotes = self._find_quotes(window.data[first:])
            starts, stops, lines = self._find_rows(window, first, quotes)
            window.text(0, window.used)
            if not self.names and len(starts):
                self._read_header(window, starts[0], stops[0])
                header_line, starts, stops, lines = lines[0], starts[1:], stops[1:], lines[1:]
            if self._header and len(starts):  # Files that were joined with `cat` repeat it.
                again = re.finditer(re.escape(self._header) + b"[\r\n]", window.data)
                places = (each.start() for each in again)
                kept = ~np.isin(
                    starts, [at - 3 * window.data.endswith(BOM_UTF8, 0, at) for at in places]
                )
                starts, stops, lines = starts[kept], stops[kept], lines[kept]
            if len(starts):
                is_padded = self._dialect.skip_spaces or quotes.are_padded
                cells = self._parse(window, starts, stops, len(self.names), is_padded)
                columns = dict(zip(self.names, cells, strict=True))
                if header_line:
                    below = [_texts(each[:SAMPLE_ROWS]) for each in cells]
                    self._check(check_header, header_line, self.names, below)
                    self._check(check_units, lines[0], self.names, below)
                last, last_line = [each[-SAMPLE_ROWS:] for each in cells], lines[-1]
                block, header_line = (
                    typed_block(window.location, columns, lines, self._dialect.delimiter),
                    0,
                )
                self.text_columns |= text_columns(block, self.text_columns)
                yield window, [block]
            if quotes.stray is not None:
                raise window.error(window.used, f"text follows a closing quote. {_OPEN_QUOTE}")
            if window.is_last and window.used < len(window.data):
                raise window.error(window.used, f"the file ends inside this row. {_OPEN_QUOTE}")
            first = 0
        if header_line:
            self._check(check_header, header_line, self.names, [[] for _ in self.names])
        if last and not self._options.names:
            self._check(check_totals, last_line, list(map(_texts, last)))

    def _check(self, check: Callable[..., None], line: int, *cells: object) -> None:
        if not self._options.header:
            check(f"{self._file.location}, line {line}", *cells)

    def _find_quotes(self, data: bytes) -> _Quotes:
        self.has_backslashed_quote = self.has_backslashed_quote or b'\\"' in data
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
        places = quotes.edges.searchsorted(breaks, "right")
        is_quoted = places % 2 == 1
        bounds = np.concatenate([[0], breaks[~is_quoted] + 1])
        if len(joined := np.flatnonzero(is_quoted & (breaks < bounds[-1]))):
            self.joined_line = self.joined_line or window.line_at(first + breaks[joined[0]])
            self.joined_cells += len(np.unique(places[joined]))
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
        self._header = row.rstrip(b"\r\n") if width > 1 else b""

    def _parse(
        self, window: Window, starts: np.ndarray, stops: np.ndarray, width: int, is_padded: bool
    ) -> list[pa.Array]:
        """The cells of these rows, as one array of strings for each column."""
        gaps = np.flatnonzero(starts[1:] > stops[:-1] + 1)  # Arrow passes over an empty line.
        spans = zip(starts[np.r_[0, gaps + 1]], stops[np.r_[gaps, -1]], strict=True)
        rows = b"".join(window.data[start:stop] for start, stop in spans)
        if is_padded:
            rows = self._padded_cell.sub(rb"\1", rows)
        if self._backslashes:
            rows = self._quoted_cell.sub(lambda cell: _with_doubled_quotes(cell[0]), rows)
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


def _texts(cells: pa.Array) -> list[str]:
    return [cell.strip() for cell in cells.to_pylist()]


def _with_doubled_quotes(cell: bytes) -> bytes:
    return b"\\".join(part.replace(b'\\"', b'""') for part in cell.split(b"\\\\"))
