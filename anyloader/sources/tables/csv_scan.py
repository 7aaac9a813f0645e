"""Finds the rows and cells of a CSV or TSV file."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from anyloader.core.limits import MAX_COLUMNS
from anyloader.sources.folder import IMAGE_EXTENSIONS
from anyloader.sources.tables import kernels
from anyloader.sources.tables.columns import GROUPED, NULL, STRAY
from anyloader.sources.tables.text_scan import Block, CsvOptions, Window, unquote, windows

_DELIMITERS = "\t,;|"
_LINE = re.compile(rb"([^\r\n]*)(?:\r\n|\r|\n)")
_QUOTED = re.compile(r'"[^"]*"')
# A quoted cell that no program would have quoted, unless it quoted the header too.
_NEEDLESS_QUOTES = re.compile(rb'\0"[^\0",\t\r\n]*"\0')
_LOCAL_NUMBER = re.compile(r"-?\d{1,12}([.,\xa0]\d{3}){0,4}[,\xa0]\d+(\.\d+)?")
_GROUPED_NUMBERS = re.compile(rb'(?:[" ]*-?[1-9]\d{0,2}\.\d{3}[" ]*\0)+')
_OPEN_QUOTE = (
    'Is a quote left open? A quote inside a quoted cell is written "". If quotes are plain text '
    "in this file, pass quoted=False."
)
_TITLE = "If lines come above the header, pass skip_lines=..."
_SAMPLE_LINES = 20
_USUAL_NAME = re.compile(r"(image|img|file(name|path)?|path|caption|text|label|id)(_\w+)?", re.I)
_NAME = re.compile(r"([^\W\d][\w -]{0,39})?")


class _Dialect(NamedTuple):
    delimiter: str
    skip_spaces: bool  # As in "image, caption".
    start: int  # Of the first row, in the first window.
    has_quotes: bool  # In that row.


class _Reading(NamedTuple):
    blocks: list[Block]
    quoted: bool
    needless_quotes: bool


def scan_csv(location: str, options: CsvOptions) -> tuple[list[Block], bool]:
    """The rows, and whether quotes enclose cells."""
    with closing(windows(location, _OPEN_QUOTE)) as each:
        dialect = _dialect(next(each), options)
    if options.quoted is not None or dialect.delimiter != "\t":
        return _read(location, options, dialect, options.quoted is not False)[:2]
    # Some programs quote the cells of a TSV. Others write text as it is, quotes and all.
    try:
        reading = _read(location, options, dialect, True)
    except ValueError as error:
        try:
            return _read(location, options, dialect, False)[:2]
        except ValueError:
            raise error from None
    if reading.quoted and not dialect.has_quotes:
        try:
            plain = _read(location, options, dialect, False)
        except ValueError:
            return reading[:2]
        # Every line is a whole row by itself, so two stray quotes have joined some of them.
        joined = len(plain.blocks[0].kinds) > 1 and _count(plain) != _count(reading)
        if joined or reading.needless_quotes:
            return plain[:2]
    return reading[:2]


def _count(reading: _Reading) -> int:
    return sum(len(block.starts) for block in reading.blocks)


def _dialect(window: Window, options: CsvOptions) -> _Dialect:
    delimiter = options.delimiter
    lines: list[tuple[int, str]] = []
    for number, match in enumerate(_LINE.finditer(window.data[: _last_break(window.data)])):
        if number < options.skip_lines:
            continue
        text = window.text(*match.span(1))
        if not lines and (declared := re.fullmatch(r'"?sep=([ -~\t])"?', text)):  # Excel's note.
            delimiter = delimiter or declared[1]
        elif text.strip(f" {_DELIMITERS}"):
            lines.append((match.start(), text))
        if len(lines) == _SAMPLE_LINES:
            break
    if not lines:
        raise ValueError(f"{window.location} has no header and no rows.")
    if not options.names:
        del lines[: _title_lines([text for _, text in lines])]
    start, first = lines[0]
    bare = [_QUOTED.sub("q", text) for _, text in lines]
    delimiter = delimiter or _guess_delimiter(window, start, bare, options)
    parts = bare[0].split(delimiter)[1:]
    spaced = bool(parts) and all(part.startswith(" ") for part in parts) and not options.names
    return _Dialect(delimiter, spaced, start, '"' in first and not options.names)


def _title_lines(lines: list[str]) -> int:
    """How many lines lie above a header that is wider than they are and has a usual name in it."""
    bare = [_QUOTED.sub("q", line) for line in lines]
    for number, line in enumerate(lines):
        for each in _DELIMITERS:
            names = [cell.strip(' "') for cell in line.split(each)]
            if not any(map(_USUAL_NAME.fullmatch, names)):
                continue
            is_header = all(map(_NAME.fullmatch, names)) and _is_steady(bare[number:][:2], each)
            above = (title.split(each) for title in bare[:number])
            # A spreadsheet writes empty cells after a title.
            are_titles = all(len(cells) < len(names) or not any(cells[1:]) for cells in above)
            return number if is_header and are_titles else 0
    return 0


def _last_break(data: bytes) -> int:
    return max(data.rfind(b"\n"), data.rfind(b"\r")) + 1


def _guess_delimiter(window: Window, start: int, lines: list[str], options: CsvOptions) -> str:
    usual = "\t" if window.location.lower().endswith((".tsv", ".tab")) else ","
    counts = {each: lines[0].count(each) for each in _DELIMITERS if each in lines[0]}
    if options.names:
        counts = {each: n for each, n in counts.items() if n == len(options.names) - 1}
    if "\t" in counts:
        return "\t"
    if len(counts) > 1:
        counts = {each: n for each, n in counts.items() if _is_steady(lines, each)} or counts
    best = [each for each, count in counts.items() if count == max(counts.values())]
    if len(best) > 1:
        raise window.error(start, f"any of {best} could separate the cells. Pass delimiter=...")
    if not best and not options.names and len(lines) > 2:
        for each in "\t;|":
            if each != usual and _is_steady(lines[1:], each):
                problem = f"this is one cell, and the lines below are separated by {each!r}."
                raise window.error(start, f"{problem} {_TITLE} Otherwise pass delimiter={usual!r}.")
    return best[0] if best else usual


def _is_steady(lines: list[str], delimiter: str) -> bool:
    return delimiter in lines[0] and len({line.count(delimiter) for line in lines}) == 1


def _read(location: str, options: CsvOptions, dialect: _Dialect, quoted: bool) -> _Reading:
    names, first = list(options.names or ()), dialect.start
    blocks: list[Block] = []
    any_quoted = needless = False
    for window in windows(location, _OPEN_QUOTE):
        cells, ends, used, stray = kernels.split_csv(
            window.array[first:], ord(dialect.delimiter), quoted, dialect.skip_spaces
        )
        cells, window.used, first = cells + first, first + used, 0
        window.text(0, window.used)
        if not names and len(ends):
            names = _header(window, cells[: ends[0]], quoted)
            cells, ends = cells[ends[0] :], ends[1:] - ends[0]
        if len(ends):
            _check_widths(window, cells, ends, names, is_first=not blocks)
            spans = cells.reshape(len(ends), len(names), 2)
            codes = kernels.classify(window.array, cells, False, quoted)
            blocks.append(window.block(names, spans[:, 0, 0], spans, codes))
            codes = codes.reshape(spans.shape[:2])
            _note_strays(window, blocks[-1], spans, codes)
            if dialect.delimiter == ";":  # As spreadsheets write where 1.250 is 1250.
                _note_grouped(window, blocks[-1], spans, codes)
            if quoted and len(enclosed := cells[window.array[cells[:, 0]] == ord('"')]):
                any_quoted = True
                joined = b"\0" + kernels.join_spans(window.array, enclosed, 0).tobytes()
                needless = needless or bool(_NEEDLESS_QUOTES.search(joined))
        if stray:
            raise window.error(window.used, f"text follows a closing quote. {_OPEN_QUOTE}")
        if window.final and window.used < len(window.data):
            raise window.error(window.used, f"the file ends inside this row. {_OPEN_QUOTE}")
    return _Reading(list(_without_empty_columns(blocks)), any_quoted, needless)


def _note_strays(window: Window, block: Block, spans: np.ndarray, codes: np.ndarray) -> None:
    """Mark the columns in which a decimal comma, or an odd cell, keeps numbers from being read."""
    is_text = codes == kernels.TEXT
    numbers = ((codes >= kernels.INT) & (codes <= kernels.FLOAT)).sum(axis=0)
    outnumbered = numbers > is_text.sum(axis=0)
    for column, kinds in enumerate(block.kinds.values()):
        if is_text[row := is_text[:, column].argmax(), column]:
            start, stop = spans[row, column]
            cell = unquote(window.text(start, stop)).strip()
            is_code = cell.isascii() and cell.isdigit()  # Such as 007.
            if _LOCAL_NUMBER.fullmatch(cell) or (outnumbered[column] and not is_code):
                kinds[STRAY] = f"{window.where(start)}: {cell[:40]!r}"


def _note_grouped(window: Window, block: Block, spans: np.ndarray, codes: np.ndarray) -> None:
    """Mark the columns in which no cell shows that the point is a decimal one."""
    for column, kinds in enumerate(block.kinds.values()):
        if "float64" in kinds:
            floats = spans[codes[:, column] == kernels.FLOAT, column]
            if _GROUPED_NUMBERS.fullmatch(kernels.join_spans(window.array, floats, 0).tobytes()):
                kinds[GROUPED] = f"{kinds.pop('float64')}: {window.text(*floats[0])!r}"


def _header(window: Window, spans: np.ndarray, quoted: bool) -> list[str]:
    start = spans[0, 0]
    if len(spans) > MAX_COLUMNS:
        raise window.error(start, f"the header is over the limit of {MAX_COLUMNS:,} columns.")
    cells = [window.text(*span) for span in spans.tolist()]
    names = [(unquote(cell) if quoted else cell).strip() for cell in cells]
    if len(names) > 1 and not any(names[1:]):
        problem = f"only the first of {len(names)} columns has a name."
        raise window.error(start, f"{problem} {_TITLE} Otherwise name the others.")
    if any(name.lower().endswith(IMAGE_EXTENSIONS) or "://" in name for name in names):
        raise window.error(start, "this is a row, not a header. Name the columns with names=[...].")
    names = [name or f"unnamed_{number}" for number, name in enumerate(names)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        problem = f"the header has {twice[0]!r} twice."
        raise window.error(start, f"{problem} Rename one, or pass names=[...], skip_lines=1.")
    return names


def _check_widths(
    window: Window, cells: np.ndarray, ends: np.ndarray, names: list[str], is_first: bool
) -> None:
    counts = np.diff(ends, prepend=0)
    if len(wrong := np.flatnonzero(counts != len(names))):
        row = wrong[0]
        raise window.error(
            cells[ends[row] - counts[row], 0],
            f"expected {len(names)} cells, for {names!r:.200}, and found {counts[row]}. Correct "
            "the row: a cell that holds the delimiter or a newline must be in quotes."
            + (f" {_TITLE}" if is_first and row < _SAMPLE_LINES else ""),
        )


def _without_empty_columns(blocks: list[Block]) -> Iterator[Block]:
    """Drops the columns with no name and no values, which spreadsheets leave behind."""
    names = list(blocks[0].kinds) if blocks else []
    kept = [
        number
        for number, name in enumerate(names)
        if name != f"unnamed_{number}" or any(b.kinds[name].keys() != {NULL} for b in blocks)
    ]
    for block in blocks:
        kinds = {names[number]: block.kinds[names[number]] for number in kept}
        yield block._replace(cells=block.cells[:, kept], kinds=kinds)
