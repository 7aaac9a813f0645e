"""The delimiter and the header of a text file with columns, such as a CSV or a list of videos."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import compress, pairwise
from typing import NamedTuple

from anyloader._sources.file_names import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS
from anyloader._sources.lines import DELIMITERS, Line

TOP_LINES = 20  # A title and a header are among the first so many lines.

_OTHER_ENDINGS = "wav|mp3|flac|m4a|ogg|opus|npy|npz|pt|dcm|txt|pdf"
_MEDIA_ENDINGS = "|".join(each[1:] for each in (*IMAGE_EXTENSIONS, *VIDEO_EXTENSIONS))
FILE_NAME = rf"(?i:.*\.({_MEDIA_ENDINGS}|{_OTHER_ENDINGS})(#\d+)?|.*://.*)"
NUMBER = re.compile(r"[-+$]?\.?\d[\d.,:/ eE+%-]*")
GAPS = ("", "na", "n/a", "nan", "null", "none", "?", "unknown")

_HOLDS_A_FILE = re.compile(rf'\S\.({_MEDIA_ENDINGS})(?![^\s"#{DELIMITERS}])', re.IGNORECASE)
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_COLUMN_WORDS = re.compile(
    "(image|img|file|filename|filepath|path|url|video|caption|text|sentence|comment|description"
    "|title|question|answer|prompt|label|class|category|target|id|key|name|index|split|score"
    "|photo|picture|source|word|tag)s?"
)
_SENTENCE_WORDS = 3


class HeaderLine(NamedTuple):
    """A line that may name the columns, and the cells of the line below it."""

    line: Line
    delimiter: str
    names: list[str]
    first_row: list[str]


def rank_delimiters(lines: Sequence[Line], choices: str) -> dict[str, tuple[bool, int]]:
    """Those of `choices` that the first line has outside quotes, the likeliest first.

    Each comes with its rank: whether all the lines have as many of it, and then how many that is.
    A space is the last resort, since any text has spaces.
    """
    ranks = {}
    for each in choices:
        first, *others = (line.without_quotes.count(each) for line in lines)
        if first:
            ranks[each] = (False, 0) if each == " " else (set(others) <= {first}, first)
    return dict(sorted(ranks.items(), key=lambda item: item[1], reverse=True))


def find_headers(
    lines: Sequence[Line], delimiters: str, is_known: Callable[[str], object]
) -> Iterator[HeaderLine]:
    """The lines above the first name of a file that read as the names of several columns.

    Such a line shows two of these signs: a name that `is_known`, a second such name, as many cells
    as the line below it, or words right above the name of a file.
    """
    for line, below in pairwise(lines):
        if _HOLDS_A_FILE.search(line.text):
            return
        is_above_a_file = bool(_HOLDS_A_FILE.search(below.text))
        for delimiter in rank_delimiters([line, below], delimiters):
            names, row = line.cells(delimiter), below.cells(delimiter)
            known = sum(bool(is_known(name)) for name in names)
            fits = len(row) == len(names) or len(trimmed(row)) == len(trimmed(names))
            are_words = all(name[0].isalpha() for name in names if name)
            signs = known + fits + (is_above_a_file and are_words and delimiter != " ")
            if signs > 1 and len(trimmed(names)) > 1:
                yield HeaderLine(line, delimiter, trimmed(names), trimmed(row))


def trimmed(cells: list[str]) -> list[str]:
    """Without the empty cells that a spreadsheet leaves at the end."""
    return cells[: max((place + 1 for place, cell in enumerate(cells) if cell), default=0)]


def cell_like_a_row(names: list[str], below: list[list[str]]) -> str | None:
    """A cell that casts doubt on a header, or None. `below` has each column's first cells."""
    if files := [name for name in names if re.fullmatch(FILE_NAME, name)]:
        return files[0]
    if _are_numbered(names) or any(map(_names_its_values, names, below)):
        return None
    columns = list(zip(names, below, strict=True))
    usual = [(name, cells) for name, cells in columns if is_usual(name) and name not in cells]
    if not usual:
        doubts = list(compress(names, map(_is_like_a_row, names, below)))
        return next(iter(doubts or ([] if any(map(_stands_out, names, below)) else names)), None)
    # A row can hold a word such as `text` too, so the other cells may still give it away.
    others = [(name, cells) for name, cells in columns if not is_usual(name)]
    doubts = [name for name, cells in others if _is_like_its_cells(name, cells)]
    if others and not any(_stands_out(name, cells) for name, cells in usual):
        doubts += [n for n, cells in others if _is_sentence(n) and any(map(_is_sentence, cells))]
        doubts += [n for n, cells in usual if 2 * sum(map(is_usual, cells)) >= len(cells) > 0]
    return next(iter(doubts), None)


def is_usual(name: str) -> bool:
    """Whether it is a usual name of a column, such as `caption`, `Image Name` or `comment_no`."""
    known = [_COLUMN_WORDS.fullmatch(word.lower()) for word in _WORD.findall(name)]
    is_plain = any(known) and not re.search(r"\d\d|[^\w -]", name)
    return is_plain and (" " not in name.strip() or all(known))


def is_value(cell: str) -> bool:
    """Whether it is a number, a date or the name of a file."""
    return bool(NUMBER.fullmatch(cell := cell.strip()) or re.fullmatch(FILE_NAME, cell))


def _are_numbered(names: list[str]) -> bool:
    """Whether they count up, as the years of a time series or the 0, 1, 2 of an array do."""
    numbers = [int(name) for name in names if re.fullmatch("[0-9]{1,9}", name)]
    return len(numbers) > 2 and all(after == before + 1 for before, after in pairwise(numbers))


def _names_its_values(name: str, cells: list[str]) -> bool:
    """Whether it is a word above nothing but numbers or files."""
    is_word = name.lower() not in GAPS and not name.startswith("unnamed_") and not is_value(name)
    return is_word and bool(cells) and all(map(is_value, cells))


def _stands_out(name: str, cells: list[str]) -> bool:
    """Whether a name is written as no cell below it is, or those cells all repeat."""

    def form(text: str) -> tuple[int, ...]:
        return text[:1].isupper(), " " in text, "_" in text, min(len(text), 3), is_value(text)

    if name.startswith("unnamed_") and all(map(is_value, cells)):
        return name == "unnamed_0"  # The index that pandas writes. Any other is a gap.
    counts = Counter(cells)
    return form(name) not in map(form, counts) or 1 not in counts.values()


def _is_sentence(text: str) -> bool:
    return len(text.split()) >= _SENTENCE_WORDS or text.endswith((".", "。", "!"))


def _is_like_a_row(name: str, cells: list[str]) -> bool:
    if is_value(name) or _is_sentence(name) or name.lower() in ("true", "false", *GAPS):
        return True
    first_word, space, _ = name.partition(" ")
    starts_alike = bool(space) and any(cell.startswith(f"{first_word} ") for cell in cells)
    return starts_alike or _is_like_its_cells(name, cells)


def _is_like_its_cells(name: str, cells: list[str]) -> bool:
    """Whether it comes again below, or is a number, an id or a path as the cells below are."""
    if not cells or (len(name) > 1 and name in cells):
        return bool(cells)
    if re.search(r"\d", name):
        is_hash = len(name) > 5 and {len(cell) for cell in cells} == {len(name)}
        if is_hash or _shape(name) in map(_shape, cells):
            return True
    is_boolean = {each.lower() for each in (name, *cells)} <= {"true", "false"}
    return is_boolean or all("/" in each for each in (name, *cells))


def _shape(text: str) -> str:
    """The same for ids and numbers that differ only in digits. Years often name columns."""
    return "year" if re.fullmatch(r"(19|20)\d\d", text) else re.sub(r"^-?\d+|\d+", "0", text)
