"""How a CSV or TSV file is laid out: its delimiter, any title, and its header."""

import re
from collections import Counter
from typing import NamedTuple

from anyloader.sources.file_names import IMAGE_EXTENSIONS
from anyloader.sources.tables.options import CsvOptions
from anyloader.sources.tables.windows import Window

TITLE_HINT = "If lines come above the header, pass skip_lines=..."
SAMPLE_LINES = 20
_DELIMITERS = "\t,;|"
_LINE = re.compile(rb"([^\r\n]*)(?:\r\n|\r|\n)")
_QUOTED = re.compile(r'"[^"]*"')
_USUAL_NAME = re.compile(r"(image|img|file(name|path)?|path|caption|text|label|id)(_\w+)?", re.I)
_NAME = re.compile(r"([^\W\d][\w -]{0,39})?")


class Dialect(NamedTuple):
    delimiter: str
    skip_spaces: bool  # As in "image, caption".
    start: int  # Of the first row, in the first window.
    has_quotes: bool  # In the header.


def find_dialect(window: Window, options: CsvOptions) -> Dialect:
    """The dialect that the first lines of a file show, where `options` leave it open."""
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
        raise ValueError(f"{window.location} has no header and no rows.")
    if not options.names:
        del lines[: _title_lines([text for _, text in lines])]
    start, first = lines[0]
    bare = [_QUOTED.sub("q", text) for _, text in lines]
    delimiter = delimiter or _guess_delimiter(window, start, bare, options)
    parts = bare[0].split(delimiter)[1:]
    spaced = bool(parts) and all(part.startswith(" ") for part in parts) and not options.names
    return Dialect(delimiter, spaced, start, '"' in first and not options.names)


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
                raise window.error(
                    start, f"{problem} {TITLE_HINT} Otherwise pass delimiter={usual!r}."
                )
    return best[0] if best else usual


def _is_steady(lines: list[str], delimiter: str) -> bool:
    return delimiter in lines[0] and len({line.count(delimiter) for line in lines}) == 1


def column_names(window: Window, start: int, cells: list[str]) -> list[str]:
    """The names in the cells of the header, which begins at `start`."""
    names = [cell.strip() for cell in cells]
    if len(names) > 1 and not any(names[1:]):
        problem = f"only the first of {len(names)} columns has a name."
        raise window.error(start, f"{problem} {TITLE_HINT} Otherwise name the others.")
    if any(name.lower().endswith(IMAGE_EXTENSIONS) or "://" in name for name in names):
        raise window.error(start, "this is a row, not a header. Name the columns with names=[...].")
    names = [name or f"unnamed_{number}" for number, name in enumerate(names)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        problem = f"the header has {twice[0]!r} twice."
        raise window.error(start, f"{problem} Rename one, or pass names=[...], skip_lines=1.")
    return names
