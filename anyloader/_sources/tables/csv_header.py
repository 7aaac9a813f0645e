"""The lines of a CSV that may be no rows: its header, units below that, and totals at its end."""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import TYPE_CHECKING

from anyloader._sources.file_names import IMAGE_EXTENSIONS, VIDEO_EXTENSIONS

if TYPE_CHECKING:  # It imports Arrow.
    from anyloader._sources.tables.windows import Window

TITLE_HINT = "If lines come above the header, pass skip_lines=..."
SAMPLE_ROWS = 200
_VIDEO_HINT = " A list of videos is opened by video_list(), or with --kind videos in a command."
_OTHER_ENDINGS = "wav|mp3|flac|m4a|ogg|opus|npy|npz|pt|dcm|txt|pdf"
_MEDIA_ENDINGS = "|".join(each[1:] for each in (*IMAGE_EXTENSIONS, *VIDEO_EXTENSIONS))
FILE_NAME = rf"(?i:.*\.({_MEDIA_ENDINGS}|{_OTHER_ENDINGS})(#\d+)?|.*://.*)"
_NUMBER = re.compile(r"[-+$]?\.?\d[\d.,:/ eE+%-]*")
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+")
_COLUMN_WORDS = re.compile(
    "(image|img|file|filename|filepath|path|url|video|caption|text|sentence|comment|description"
    "|title|question|answer|prompt|label|class|category|target|id|key|name|index|split|score"
    "|photo|picture|source|word|tag)s?"
)
_SENTENCE_WORDS = 3
_TOTAL = re.compile(r"(grand |sub)?(totals?|sum|average|mean):?", re.IGNORECASE)
_GAPS = ("", "na", "n/a", "nan", "null", "none", "?", "unknown")
_AS_IT_IS = "If it is a row, pass header=True."


class UnsureOfHeaderError(ValueError):
    """A first line may be a row. `names` are its cells."""

    names: Sequence[str] = ()


def column_names(window: "Window", start: int, cells: list[str]) -> list[str]:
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


def check_header(where: str, names: list[str], below: list[list[str]]) -> None:
    """Refuses a header that looks like a row or a title. `below` has each column's first cells."""
    lower = ([_is_usual(c) and cells.count(c) == 1 for c in cells[:2]] for cells in below)
    later = map(sum, zip(*lower, strict=True))  # How many names each of the next two rows has.
    if not any(map(_is_usual, names)) and max(later, default=0) >= min(len(names), 2):
        raise ValueError(
            f"{where}: this could be a title. {TITLE_HINT} Otherwise pass header=True."
        )
    has_usual_name = any(
        _is_usual(name) and name not in cells for name, cells in zip(names, below, strict=True)
    )
    numbers = [int(name) for name in names if re.fullmatch("[0-9]{1,9}", name)]
    # Such as the years of a time series, or the 0, 1, 2 of an array's columns.
    are_numbered = len(numbers) > 2 and numbers == [*range(numbers[0], numbers[0] + len(numbers))]
    is_typed = any(
        cells
        and name.lower() not in (f"unnamed_{number}", *_GAPS)
        and not _is_value(name)
        and all(map(_is_value, cells))
        for number, (name, cells) in enumerate(zip(names, below, strict=True))
    )
    values = [name for name in names if re.fullmatch(FILE_NAME, name)]
    if not (values or has_usual_name or is_typed or are_numbered):
        values = list(compress(names, map(_is_like_a_row, names, below)))
        values = values or ([] if any(map(_stands_out, names, below)) else names)
    if values:
        is_video = any(word.lower().endswith(VIDEO_EXTENSIONS) for word in values[0].split())
        error = UnsureOfHeaderError(
            f"{where}: {values[0][:60]!r} looks like a value, so this may be a row, not a header. "
            "Name the columns with names=[...]. If it is the header, pass header=True."
            + _VIDEO_HINT
            * is_video
        )
        error.names = names
        raise error


def check_units(where: str, names: list[str], below: list[list[str]]) -> None:
    """Refuses a first row that has words above numbers, and no value of its own."""
    is_unit = (
        len(cells) > 2 and cells[0].lower() not in _GAPS and all(map(_NUMBER.fullmatch, cells[1:]))
        for cells in below
    )
    units = [cells[0] for cells in compress(below, is_unit)]
    others = sum(bool(cells[0]) for cells in below) - len(units)
    is_bare = not others or len(units) - units.count("-") > others
    if units and is_bare and len(names) > 1 and not any(_is_value(c[0]) for c in below):
        raise ValueError(
            f"{where}: {units[0][:60]!r} stands above numbers, so this may be a line of units. "
            f"Remove it, or pass names={names!r:.200} and skip_lines=... {_AS_IT_IS}"
        )


def check_totals(where: str, last: list[list[str]]) -> None:
    """Refuses a last row that has only a word such as `Total`, and numbers.

    `last` has each column's last cells.
    """
    words = [cells for cells in last if cells[-1] and not _NUMBER.fullmatch(cells[-1])]
    is_total = len(words) == 1 and _TOTAL.fullmatch(word := words[0][-1]) and len(last) > 1
    if is_total and not any(map(_TOTAL.fullmatch, words[0][:-1])) and word[0].isupper():
        raise ValueError(f"{where}: this may be a line of totals. Remove it. {_AS_IT_IS}")


def _stands_out(name: str, cells: list[str]) -> bool:
    """Whether a name is written as no cell below it is, or those cells all repeat."""

    def form(text: str) -> tuple[int, ...]:
        return text[:1].isupper(), " " in text, "_" in text, min(len(text), 3), _is_value(text)

    if name.startswith("unnamed_") and all(map(_is_value, cells)):
        return name == "unnamed_0"  # The index that pandas writes. Any other is a gap.
    counts = Counter(cells)
    return form(name) not in map(form, counts) or 1 not in counts.values()


def _is_usual(name: str) -> bool:
    """Whether it is a name such as `caption`, `Image Name` or `comment_number`."""
    known = [_COLUMN_WORDS.fullmatch(word.lower()) for word in _WORD.findall(name)]
    is_plain = any(known) and not re.search(r"\d\d|[^\w -]", name)
    return is_plain and (" " not in name.strip() or all(known))


def _is_value(cell: str) -> bool:
    """Whether it is a number, a date or the name of a file."""
    return bool(_NUMBER.fullmatch(cell := cell.strip()) or re.fullmatch(FILE_NAME, cell))


def _is_like_a_row(name: str, cells: list[str]) -> bool:
    if (
        _is_value(name)
        or (len(name) > 1 and name in cells)
        or name.lower() in ("true", "false", *_GAPS)
    ):
        return True
    if len(words := name.split()) >= _SENTENCE_WORDS or name.endswith((".", "。", "!")):
        return True
    if len(words) > 1 and any(cell.startswith(f"{words[0]} ") for cell in cells):
        return True
    # Ids differ only in their digits or, as hashes do, have one length. Paths have slashes.
    is_code, lengths = re.search(r"\d", name) and len(name) > 5, {len(cell) for cell in cells}
    shapes = {re.sub(r"\d+", "0", cell) for cell in cells if re.search(r"\d", cell)}
    is_path = "/" in name and bool(cells) and all("/" in cell for cell in cells)
    return (
        is_path or re.sub(r"\d+", "0", name) in shapes or bool(is_code and lengths == {len(name)})
    )
