"""How a CSV or TSV file is laid out: its delimiter, and the lines that are no rows."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress, islice
from typing import NamedTuple

from anyloader._sources.file_names import VIDEO_EXTENSIONS, endings
from anyloader._sources.header import (
    FILE_NAME,
    GAPS,
    NUMBER,
    TOP_LINES,
    cell_like_a_row,
    find_headers,
    is_usual,
    is_value,
    rank_delimiters,
)
from anyloader._sources.lines import DELIMITERS, EXCEL_NOTE, Line, whole_lines
from anyloader._sources.tables.options import TextOptions
from anyloader._sources.windows import Window

TITLE_HINT = "If lines come above the header, pass skip_lines=..."
_AS_IT_IS = "If it is a row, pass header=True."
# Only a header with one of these names is looked for below a title.
_KEY_NAME = re.compile(r"(image|img|file(name|path)?|path|caption|text|label|id)(_\w+)?", re.I)
_NAME = re.compile(r"[^\W\d][\w -]{0,39}|")
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)


class UnsureOfHeaderError(ValueError):
    """A first line may be a row. `names` are its cells."""

    names: Sequence[str] = ()


class Dialect(NamedTuple):
    delimiter: str
    skip_spaces: bool  # As in "image, caption".
    line: int  # That of the header, or of the first row if there is no header.
    has_quotes: bool  # Whether a name in the header is quoted.


def find_dialect(window: Window, options: TextOptions) -> Dialect | None:
    """The dialect that the first lines of a file show, where `options` leave it open.

    It is None if the window does not hold a whole line.
    """
    every = islice(whole_lines(window), options.skip_lines, None)
    lines = list(islice((line for line in every if line.text.strip(f" {DELIMITERS}")), TOP_LINES))
    delimiter, form = options.delimiter, endings(window.location)[0]
    usual = "\t" if form in (".tsv", ".tab") else ","
    if lines and (note := EXCEL_NOTE.fullmatch(lines[0].text)):
        delimiter, lines = delimiter or note[1], lines[1:]
    if not lines:
        return None
    if not options.names and not options.header:
        lines = _below_title(lines, delimiter or ("\t" if usual == "\t" else DELIMITERS))
    delimiter, first = delimiter or _delimiter(lines, usual, options.names), lines[0]
    if options.names:
        return Dialect(delimiter, False, first.number, False)
    later_cells = first.without_quotes.split(delimiter)[1:]
    if form == ".txt" and not (options.format or later_cells):
        raise ValueError(
            f"{first.where}: this is no header of several columns. To make a row of each line, "
            'pass names=["text"], delimiter="\\t", quoted=False.'
        )
    is_spaced = bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)
    return Dialect(delimiter, is_spaced, first.number, first.text != first.without_quotes)


def _below_title(lines: list[Line], delimiters: str) -> list[Line]:
    """The lines from the header on, if those above it are narrower and can be nothing else."""
    header = next(find_headers(lines, delimiters, _KEY_NAME.fullmatch), None)
    if not (header and any(map(_KEY_NAME.fullmatch, header.names))):
        return lines
    place = lines.index(header.line)
    for first, *others in (line.cells(header.delimiter) for line in lines[:place]):
        is_narrow = len(others) + 1 < len(header.names) or not any(others)
        if not is_narrow or _KEY_NAME.fullmatch(first) or re.fullmatch(FILE_NAME, first):
            return lines
    return lines[place:] if all(map(_NAME.fullmatch, header.names)) else lines


def _delimiter(lines: list[Line], usual: str, names: Sequence[str] | None) -> str:
    """The delimiter of these lines. `usual` is the one that the file's name stands for."""
    ranks = rank_delimiters(lines, DELIMITERS)
    if names:
        ranks = {each: rank for each, rank in ranks.items() if rank[1] == len(names) - 1}
    best = [each for each, rank in ranks.items() if rank == max(ranks.values())]
    # The commas of a TSV are text, unless every line has as many.
    if "\t" in ranks or (usual == "\t" and best and not ranks[best[0]][0]):
        return "\t"
    if len(best) > 1:
        problem = f"any of {best} could separate the cells."
        raise ValueError(f"{lines[0].where}: {problem} Pass delimiter=...")
    if not best and not names and len(lines) > 2:
        for each, (is_steady, _) in rank_delimiters(lines[1:], "\t;|").items():
            if is_steady and each != usual:
                raise ValueError(
                    f"{lines[0].where}: this is one cell, and the lines below are separated by "
                    f"{each!r}. {TITLE_HINT} Otherwise pass delimiter={usual!r}."
                )
    return best[0] if best else usual


def column_names(window: Window, start: int, cells: list[str]) -> list[str]:
    """The names in the cells of the header, which begins at `start`."""
    names = [cell.strip() for cell in cells]
    if len(names) > 1 and not any(names[1:]):
        problem = f"only the first of {len(names)} columns has a name."
        raise window.error(start, f"{problem} {TITLE_HINT} Otherwise name the others.")
    names = [name or f"unnamed_{number}" for number, name in enumerate(names)]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        problem = f"the header has {twice[0]!r} twice."
        raise window.error(start, f"{problem} Rename one, or pass names=[...], skip_lines=1.")
    return names


def check_first_rows(
    location: str, lines: tuple[int, int], names: list[str], below: list[list[str]]
) -> None:
    """Refuses a header that looks like a title or a row, and a first row that looks like units.

    `lines` are those of the header and of the first row. `below` has each column's first cells.
    """
    header, first_row = (f"{location}, line {line}" for line in lines)
    lower = ([is_usual(c) and cells.count(c) == 1 for c in cells[:2]] for cells in below)
    later = map(sum, zip(*lower, strict=True))  # How many names each of the next two rows has.
    if not any(map(is_usual, names)) and max(later, default=0) >= min(len(names), 2):
        raise ValueError(
            f"{header}: this could be a title. {TITLE_HINT} Otherwise pass header=True."
        )
    if (cell := cell_like_a_row(names, below)) is not None:
        hint = ""
        if any(word.lower().endswith(VIDEO_EXTENSIONS) for word in cell.split()):
            hint = (
                " A list of videos is opened by video_list(), or with --kind videos in a command."
            )
        error = UnsureOfHeaderError(
            f"{header}: {cell[:60]!r} looks like a value, so this may be a row, not a header. "
            f"Name the columns with names=[...]. If it is the header, pass header=True.{hint}"
        )
        error.names = names
        raise error
    # Units are words above numbers, in a row that has no value of its own.
    is_unit = (
        len(cells) > 2 and cells[0].lower() not in GAPS and all(map(NUMBER.fullmatch, cells[1:]))
        for cells in below
    )
    if (units := [cells[0] for cells in compress(below, is_unit)]) and len(names) > 1:
        others = sum(bool(cells[0]) for cells in below) - len(units)
        is_bare = not others or len(units) - units.count("-") > others
        if is_bare and not any(is_value(cells[0]) for cells in below):
            raise ValueError(
                f"{first_row}: {units[0][:60]!r} stands above numbers, so this may be a line of "
                f"units. Remove it, or pass names={names!r:.200} and skip_lines=... {_AS_IT_IS}"
            )


def check_totals(where: str, last: list[list[str]]) -> None:
    """Refuses a last row that has only a word such as `Total`, and numbers.

    `last` has each column's last cells.
    """
    words = [cells for cells in last if cells[-1] and not NUMBER.fullmatch(cells[-1])]
    is_total = len(words) == 1 and _TOTAL.fullmatch(word := words[0][-1]) and len(last) > 1
    if is_total and not any(map(_TOTAL.fullmatch, words[0][:-1])) and word[0].isupper():
        raise ValueError(f"{where}: this may be a line of totals. Remove it. {_AS_IT_IS}")
