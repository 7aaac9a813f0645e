"""How a CSV or TSV file is laid out: its delimiter, and any title above the header."""

import re
from typing import NamedTuple

from anyloader._sources.tables.csv_header import FILE_NAME, TITLE_HINT
from anyloader._sources.tables.options import TextOptions, endings
from anyloader._sources.tables.windows import Window

SAMPLE_LINES = 20
_LINES_HINT = 'To make a row of each line, pass names=["text"], delimiter="\\t", quoted=False.'
_DELIMITERS = "\t,;|"
_TSV = (".tsv", ".tab")
_LINE = re.compile(rb"([^\r\n]*)(?:\r\n|\r|\n)")
_QUOTED = re.compile(r'"[^"]*"')
_USUAL_NAME = re.compile(r"(image|img|file(name|path)?|path|caption|text|label|id)(_\w+)?", re.I)
_NAME = re.compile(r"([^\W\d][\w -]{0,39})?")


class Dialect(NamedTuple):
    delimiter: str
    skip_spaces: bool  # As in "image, caption".
    start: int  # Of the first row, in the first window.
    has_quotes: bool  # Whether a name in the header is quoted.


def find_dialect(window: Window, options: TextOptions) -> Dialect | None:
    """The dialect that the first lines of a file show, where `options` leave it open.

    It is None if the window does not hold a whole line.
    """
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
        if len(lines) == SAMPLE_LINES:
            break
    if not lines:
        return None
    if not options.names and not options.header:
        is_tsv = endings(window.location)[0] in _TSV
        delimiters = delimiter or ("\t" if is_tsv else _DELIMITERS)
        del lines[: _title_lines([text for _, text in lines], delimiters)]
    start, first = lines[0]
    bare = [_QUOTED.sub("q", text) for _, text in lines]
    delimiter = delimiter or _guess_delimiter(window, start, bare, options)
    is_txt = endings(window.location)[0] == ".txt" and not (options.format or options.names)
    if is_txt and delimiter not in bare[0]:
        problem = "this is no header of several columns."
        raise window.error(start, f"{problem} {_LINES_HINT}")
    parts = bare[0].split(delimiter)[1:]
    spaced = bool(parts) and all(part.startswith(" ") for part in parts) and not options.names
    return Dialect(delimiter, spaced, start, first != bare[0] and not options.names)


def _title_lines(lines: list[str], delimiters: str) -> int:
    """How many lines lie above a header that is wider than they are and has a usual name in it."""
    bare = [_QUOTED.sub("q", line) for line in lines]
    for number, line in enumerate(lines[:-1]):
        if re.fullmatch(FILE_NAME, line.strip(_DELIMITERS)):
            break
        for each in delimiters:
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


def _guess_delimiter(window: Window, start: int, lines: list[str], options: TextOptions) -> str:
    usual = "\t" if endings(window.location)[0] in _TSV else ","
    counts = {each: lines[0].count(each) for each in _DELIMITERS if each in lines[0]}
    if options.names:
        counts = {each: n for each, n in counts.items() if n == len(options.names) - 1}
    # The commas of a TSV are text, unless every line has as many.
    if "\t" in counts or (
        usual == "\t" and counts and not any(_is_steady(lines, each) for each in counts)
    ):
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
                raise window.error(
                    start, f"{problem} {TITLE_HINT} Otherwise pass delimiter={usual!r}."
                )
    return best[0] if best else usual


def _is_steady(lines: list[str], delimiter: str) -> bool:
    return delimiter in lines[0] and len({line.count(delimiter) for line in lines}) == 1
