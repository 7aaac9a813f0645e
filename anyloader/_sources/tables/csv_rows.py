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
from anyloader._sources.header import FILE_NAME, TOP_LINES
from anyloader._sources.tables.columns import TEXT, Block
from anyloader._sources.tables.csv_kinds import matches, typed_block
from anyloader._sources.tables.csv_layout import (
    TITLE_HINT,
    Dialect,
    check_first_rows,
    check_totals,
    column_names,
    find_dialect,
)
from anyloader._sources.tables.options import TextOptions
from anyloader._sources.tables.reading import TableFile
from anyloader._sources.tables.values import arrow_file
from anyloader._sources.windows import Window, windows

_T = TypeVar("_T")
_OPEN_QUOTE = (
    'Is a quote left open? A quote inside a quoted cell is written "". If quotes are plain text '
    "in this file, pass quoted=False."
)
# A quoted cell that no program would have quoted, unless it quoted the header too.
_NEEDLESS_QUOTES = re.compile(rb' *"[^",\t\r\n]*" *')
# With more cells of several lines than this, the quotes are meant, and not strays that paired up.
_CHANCE_PAIRS = 3
_SAMPLE_ROWS = 200  # The header is compared with the first so many, and the totals with the last.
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
    with closing(windows(file.location, file.stamp, options.encoding, _OPEN_QUOTE)) as each:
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
    if _text_columns(plain) - _text_columns(reading):  # Those lines are unlike the other rows.
        return kept
    raise ValueError(
        f"{file.location}, line {reading.joined_line}: a quote opens here and closes on a later "
        "line, but each of those lines could also be a row. If quotes are plain text in this "
        "file, pass quoted=False. If the cell does hold several lines, pass quoted=True."
    )


def _text_columns(reading: "CsvReading") -> set[str]:
    """The columns that hold more than numbers and names of files."""
    return {
        name
        for _, (block,) in reading
        for name, cells in block.columns.items()
        if TEXT in block.kinds[name]
        and not matches(cells, FILE_NAME + " *", np.ones(len(cells))).all()
    }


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
        # The rows depend only on this and on the text.
        self.style = options.names, dialect, quoted, backslashes
        self.names = list(options.names or ())
        self.joined_line = 0  # The first line that ends inside quotes, if any does.
        self.joined_cells = 0  # How many quoted cells hold the end of a line.
        self.has_needless_quotes = self.has_backslashed_quote = False
        self._header = b""  # Its text, if it has several cells.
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
        self._is_blank = np.isin(np.arange(256), list(f" \t\r\n{dialect.delimiter}".encode()))
        self._ends_a_cell = np.isin(np.arange(256), list(f"\r\n{dialect.delimiter}".encode()))

    def __iter__(self) -> Iterator[tuple[Window, list[Block]]]:
        location, options, delimiter = self._file.location, self._options, self._dialect.delimiter
        self.names, self._header = list(options.names or ()), b""
        skipped, checks_lines = self._dialect.line - 1, not (options.header or options.names)
        last: list[pa.Array] = []
        for window in windows(location, self._file.stamp, options.encoding, _OPEN_QUOTE):
            title = re.match(rb"(?:[^\r\n]*+(?:\r\n?+|\n)){%d}+" % skipped, window.data)
            if not title or (not skipped and window.cuts_a_long_row(self._any_cell, delimiter)):
                continue
            quotes, skipped = self._find_quotes(window.data[title.end() :]), 0
            starts, stops, lines = self._find_rows(window, title.end(), quotes)
            window.text(0, window.used)  # This refuses bytes that are not UTF-8.
            if not self.names and len(starts):
                self._read_header(window, starts[0], stops[0])
                starts, stops, lines = starts[1:], stops[1:], lines[1:]
            if again := self._repeated_headers(window, starts, stops):
                starts, stops, lines = (np.delete(each, again) for each in (starts, stops, lines))
            if len(starts):
                is_padded = self._dialect.skip_spaces or quotes.are_padded
                cells = self._parse(window, starts, stops, len(self.names), is_padded)
                if checks_lines and not last:
                    below = [_texts(each[:_SAMPLE_ROWS]) for each in cells]
                    check_first_rows(location, (self._dialect.line, lines[0]), self.names, below)
                last, last_line = [each[-_SAMPLE_ROWS:] for each in cells], lines[-1]
                columns = dict(zip(self.names, cells, strict=True))
                yield window, [typed_block(location, columns, lines, delimiter)]
            if quotes.stray is not None:
                raise window.error(window.used, f"text follows a closing quote. {_OPEN_QUOTE}")
            if window.is_last and window.used < len(window.data):
                raise window.error(window.used, f"the file ends inside this row. {_OPEN_QUOTE}")
        if checks_lines and last:
            check_totals(f"{location}, line {last_line}", list(map(_texts, last)))
        elif checks_lines and self.names:
            no_cells: list[list[str]] = [[] for _ in self.names]
            check_first_rows(location, (self._dialect.line, 0), self.names, no_cells)

    def _repeated_headers(self, window: Window, starts: np.ndarray, stops: np.ndarray) -> list[int]:
        """The rows that are the header again, as in files that were joined with `cat`."""
        sizes = stops - starts - 1 - len(self._header)
        rows = (
            np.flatnonzero((sizes == 0) | (sizes == len(BOM_UTF8))).tolist() if self._header else ()
        )
        texts = ((row, window.data[starts[row] : stops[row] - 1]) for row in rows)
        return [row for row, text in texts if text.removeprefix(BOM_UTF8) == self._header]

    def _find_quotes(self, data: bytes) -> _Quotes:
        array = np.frombuffer(data, np.uint8)
        places = np.flatnonzero(array == ord('"')) if self._quoted else np.empty(0, int)
        before, after = array[places - 1], array.take(places + 1, mode="clip")
        self.has_backslashed_quote |= bool((before == ord("\\")).any())
        opens = self._ends_a_cell[before[::2]] | (places[::2] == 0)
        closes = self._ends_a_cell[after[1::2]]
        is_doubled = np.diff(places)[1::2] == 1
        opens[1:] |= is_doubled
        closes[: len(is_doubled)] |= is_doubled
        if opens.all() and closes.all() and not self._backslashes:
            # As programs write them, quotes open and close in turn. The pattern is much slower.
            places[1::2] += 1
            doubled = 2 * np.flatnonzero(is_doubled) + 1
            edges = np.delete(places, np.r_[doubled, doubled + 1])
        else:
            edges = np.cumsum(list(map(len, self._quoted_cell.split(data))))[:-1]
        if self._dialect.delimiter == "\t" and not self.has_needless_quotes:
            cells = zip(edges[::2].tolist(), edges[1::2].tolist(), strict=False)
            self.has_needless_quotes = any(_NEEDLESS_QUOTES.fullmatch(data, *at) for at in cells)
        ends = edges[1::2][edges[1::2] < len(data)]
        strays = ends[~self._ends_a_cell[array[ends]]]
        return _Quotes(edges, next(iter(strays), None), bool((array[ends - 1] == ord(" ")).any()))

    def _find_rows(self, window: Window, first: int, quotes: _Quotes) -> tuple[np.ndarray, ...]:
        """Where each whole row starts and stops, and its line. Arrow does not tell these.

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
        kept = ~self._is_blank[array[bounds[:-1]]]
        if (~kept & (np.diff(bounds) > 1)).any():  # Such a row may have text further on.
            kept = ~np.logical_and.reduceat(self._is_blank.take(array[: bounds[-1]]), bounds[:-1])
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
        rows = b"".join(memoryview(window.data)[start:stop] for start, stop in spans)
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
                + (f" {TITLE_HINT}" if self._rows + row < TOP_LINES else ""),
            ) from None
        self._rows += len(starts)
        return [pa.concat_arrays(column.chunks) for column in table.columns]


def _texts(cells: pa.Array) -> list[str]:
    return [cell.strip() for cell in cells.to_pylist()]


def _with_doubled_quotes(cell: bytes) -> bytes:
    return b"\\".join(part.replace(b'\\"', b'""') for part in cell.split(b"\\\\"))
