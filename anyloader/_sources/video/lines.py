"""What the readers of video lists, frame lists and AVA files share."""

import csv
import io
import os
import re
from collections.abc import Generator
from typing import NamedTuple

from anyloader._core.limits import MAX_LINE
from anyloader._sources.file_names import unicode_forms
from anyloader._storage import is_remote, join, open_file, parent, resolve

Location = str | os.PathLike[str]

DELIMITERS = "\t,;|"
HEADER_LINES = 10  # A title and a header are among the first so many.
_BLANK = f' "\n\xa0{DELIMITERS}'
_UNDECODABLE = re.compile("[\0\udc80-\udcff]")
_EXCEL_NOTE = re.compile(r'"?sep=.?"?')
# A spreadsheet takes a line with spaces between its fields for one cell, and may quote it so.
_ONE_CELL = re.compile(r'"((?:[^"]|"")*)"')
_WHOLE = re.compile(r"[-+]?[0-9]{1,18}(\.0*)?")


class Line(NamedTuple):
    location: str
    number: int
    text: str

    def error(self, problem: str) -> ValueError:
        return ValueError(f"{self.location}, line {self.number} ({self.text!r:.120}): {problem}")

    def cells(self, delimiter: str) -> list[str]:
        """Split at `delimiter`, or if that is a space at any run of them. Quotes are removed."""
        if '"' not in self.text:
            cells = self.text.split(delimiter.strip(" ") or None)
        else:
            text = self.text.replace("\t", " ") if delimiter == " " else self.text
            cells = next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))
        return [cell.strip() for cell in cells]


def read_lines(location: str) -> Generator[Line, None, None]:
    """The lines that hold more than separators, without the spaces at their ends."""
    with io.TextIOWrapper(open_file(location), "utf-8-sig", "surrogateescape") as file:
        for number, text in enumerate(iter(lambda: file.readline(MAX_LINE + 1), ""), 1):
            line = Line(location, number, unquoted(text.strip(" \n\xa0")))
            if _UNDECODABLE.search(text):
                raise line.error("this is not UTF-8 text. Save the file as UTF-8.")
            if len(text) > MAX_LINE:
                raise line.error(f"the line is over the limit of {MAX_LINE:,} characters.")
            if text.strip(_BLANK) and not (number == 1 and _EXCEL_NOTE.match(text)):
                yield line


def unquoted(text: str) -> str:
    match = _ONE_CELL.fullmatch(text)
    return match[1].replace('""', '"').strip() if match else text


def as_integer(text: str) -> int | None:
    """The whole number that a cell holds, even as a spreadsheet's 3.0, or None."""
    return int(text.partition(".")[0]) if _WHOLE.fullmatch(text) else None


def root_for(location: str, root: Location | None) -> str:
    """The folder that the paths in a list start from: by default, the list's own."""
    return parent(location) if root is None else resolve(root)


def under(root: str, path: str) -> str:
    """The location of a path in a list, which may have been written on Windows or a Mac."""
    if is_remote(path):
        return resolve(path)
    places = [join(root, form) for form in unicode_forms(path.replace("\\", "/"))]
    return next(filter(os.path.exists, places), places[0]) if len(places) > 1 else places[0]
