"""The lines of a text file, and the cells in a line."""

import csv
import io
import re
from collections.abc import Generator, Iterator
from typing import NamedTuple

from anyloader._core.limits import MAX_LINE
from anyloader._sources.windows import Window, windows

DELIMITERS = "\t,;|"
EXCEL_NOTE = re.compile(r'"?sep=([ -~\t])"?')  # Excel's first line, which names the delimiter.
_BLANK = f' "\xa0{DELIMITERS}'
_QUOTED = re.compile(r'"[^"]*"')
_SPLIT_CHARACTERS = 1 << 16  # The csv module refuses a cell of twice as many.
# A spreadsheet takes a line with spaces between its fields for one cell, and may quote it so.
_ONE_CELL = re.compile(r'"((?:[^"]|"")*)"')
_WHOLE = re.compile(r"[-+]?[0-9]{1,18}(\.0*)?")


class Line(NamedTuple):
    location: str
    number: int
    text: str

    @property
    def where(self) -> str:
        return f"{self.location}, line {self.number}"

    @property
    def without_quotes(self) -> str:
        """The text, with a letter in place of each quoted cell."""
        return _QUOTED.sub("q", self.text)

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.where} ({self.text!r:.120}): {problem}")

    def cells(self, delimiter: str) -> list[str]:
        """Split at `delimiter`, or if that is a space at any run of them. Quotes are removed."""
        if '"' not in (text := self.text[:_SPLIT_CHARACTERS]):
            cells = text.split(delimiter.strip(" ") or None)
        else:
            text = text.replace("\t", " ") if delimiter == " " else text
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        return [cell.strip() for cell in cells]


def whole_lines(window: Window) -> Iterator[Line]:
    """The lines that end in a window, without their line breaks."""
    texts = io.StringIO(window.text(0, window.lines_end), newline=None)
    return (Line(window.location, n, text[:-1]) for n, text in enumerate(texts, window.line))


def read_lines(location: str) -> Generator[Line]:
    """The lines of a list that hold more than delimiters, without the spaces at their ends."""
    too_long = f"the line is over the limit of {MAX_LINE:,} characters."
    for window in windows(location, None, None, ""):
        for _, number, text in whole_lines(window):
            line = Line(location, number, unquoted(text.strip(" \xa0")))
            if len(text) > MAX_LINE:
                raise line.error(too_long)
            if text.strip(_BLANK) and not (number == 1 and EXCEL_NOTE.match(text)):
                yield line
        window.used = window.lines_end
        if len(window.data) - window.used > 4 * MAX_LINE:  # A character has at most four bytes.
            raise window.error(window.used, too_long)


def unquoted(text: str) -> str:
    match = _ONE_CELL.fullmatch(text)
    return match[1].replace('""', '"').strip() if match else text


def as_integer(text: str) -> int | None:
    """The whole number that a cell holds, even as a spreadsheet's 3.0, or None."""
    return int(text.partition(".")[0]) if _WHOLE.fullmatch(text) else None
