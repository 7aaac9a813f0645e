"""The rows of a video list: lines of a path and a label, or a table with a header."""

import re
from array import array
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import compress, islice
from typing import Any, NamedTuple, cast

import numpy as np

from anyloader._core.digest import digest
from anyloader._core.errors import Origin
from anyloader._sources.file_names import VIDEO_EXTENSIONS, endings
from anyloader._sources.header import TOP_LINES, HeaderLine, find_headers, trimmed
from anyloader._sources.lines import DELIMITERS, Line, as_integer, read_lines, unquoted
from anyloader._sources.tables.options import FORMATS
from anyloader._sources.tables.source import Table
from anyloader._sources.tables.table import table
from anyloader._sources.video.list_columns import Roles, find_roles, role_of
from anyloader._sources.video.paths import under
from anyloader._storage import exists, is_remote
from anyloader._storage.index import DependOn, Index, Strings, cached_index

_EXTENSIONS = "|".join(map(re.escape, VIDEO_EXTENSIONS))
# The path ends with the last extension, so both it and the label may hold any separator.
_PATH = re.compile(rf'(.*(?:{_EXTENSIONS})"?)(?![^\s{DELIMITERS}])', re.IGNORECASE)
# One word and a number, or a file of any extension.
_RECORD = re.compile(
    rf'^\S+[\s{DELIMITERS}]+[0-9]+$|\S\.[A-Za-z]\w{{0,4}}"?(?:$|[\s{DELIMITERS}]+\S)'
)
_SEVERAL_NUMBERS = re.compile(r"[\[(]?[-+.0-9]+(?:[\s,;|]+[-+.0-9]+)+[\])]?|-?[0-9]*\.[0-9]+")
_LAST_WORD = re.compile(rf"(?<![\s{DELIMITERS}])[\s{DELIMITERS}]++[^\s{DELIMITERS}]*+$")


class _VideoRow(NamedTuple):
    path: str
    label: str
    stretch: tuple[float, ...] = ()


class ListFile:
    """One video list. A list with more than a path and a label is read as a table.

    Attributes:
        roles: What the columns mean, or None if there is no header.
        others: The names of the columns that have no role.
        index: `paths`, `labels` and any `stretches`. If the labels are names, they are places in
            the note `names`, which is `[""]` if there are no labels.
    """

    def __init__(
        self, location: str, root: str, separator: str | None, roles: Mapping[str, str | None]
    ) -> None:
        self.location, self._separator = location, separator
        self.roles: Roles | None = None
        self._header: HeaderLine | None = None
        self._skipped = 0  # The number of the last line above the rows.
        names: Sequence[str] = ()
        form, packing = endings(location)
        if packing or FORMATS.get(form, "csv") != "csv":
            names = self.read_table(None).fields
            self.roles = find_roles(location, names, (), roles)
        else:
            with closing(read_lines(location)) as lines:
                top = list(islice(lines, TOP_LINES))
            self._header = header = _header_among(top, root, separator, roles)
            self._skipped = header.line.number if header else _end_of_title(top, root)
            if header:
                names = header.names
                videos = compress(names, map(_is_video, header.first_row))
                self.roles = find_roles(location, names, list(videos), roles)
            elif roles:
                raise ValueError(f"{location} has no header with the columns of roles={roles}.")
        self.others = [n for n in names if n and self.roles and n not in self.roles.columns]
        self._table: Table | None = None
        if self.roles and (not self._header or list(names) != list(self.roles[:2])):
            columns = self.roles.columns
            self._table = self.read_table(columns, dict.fromkeys(columns, str))
        key = location, separator, self.roles, self._skipped
        self.index = cached_index("videolist4", key, self._scan)
        if not self.roles and self.index.notes["names"] == [""]:
            _refuse_label_first(self.locate(0), Strings(self.index, "paths")[0], root)

    def read_table(
        self,
        columns: Sequence[str] | None,
        types: Mapping[str, type | str] | None = None,
        fill: Mapping[str, Any] | None = None,
    ) -> Table:
        """These columns of the list, by the rules of `table`."""
        options: dict[str, Any] = {"columns": columns, "types": types, "fill": fill}
        if self._header:
            options |= {"format": "csv", "delimiter": self._header.delimiter, "header": True}
            options["skip_lines"] = self._skipped - 1
        return cast(Table, table(self.location, None, None, **options).source)

    def locate_name(self, place: int) -> str:
        """Where the class name at this place of the note `names` first comes."""
        return self.locate(int(np.argmax(self.index.arrays["labels"] == place)))

    def locate(self, row: int) -> str:
        """The file and line of a row."""
        if self._table is not None:
            return self._table.locate(row)
        return f"{self.location}, line {self.index.arrays['lines'][row]}"

    def _scan(self, depend_on: DependOn) -> Index:
        depend_on(self.location)
        if self._table is not None and self.roles:
            return _index(self.location, _table_rows(self._table, self.roles), self._table.locate)
        numbers = array("q")

        def rows() -> Iterator[_VideoRow]:
            for line in read_lines(self.location):
                if line.number > self._skipped:
                    numbers.append(line.number)
                    cells = trimmed(line.cells(self._header.delimiter)) if self._header else []
                    is_plain = len(cells) == 2
                    yield (
                        _VideoRow(cells[0], cells[1]) if is_plain else _split(line, self._separator)
                    )

        index = _index(self.location, rows(), lambda row: f"{self.location}, line {numbers[row]}")
        return Index(index.arrays | {"lines": np.array(numbers)}, index.notes)


def _is_video(cell: str) -> bool:
    return cell.lower().endswith(VIDEO_EXTENSIONS) and not is_remote(cell)


def _header_among(
    top: list[Line], root: str, separator: str | None, given: Mapping[str, str | None]
) -> HeaderLine | None:
    """The first header that has a column of videos."""
    delimiters = separator if separator and len(separator) == 1 else f"{DELIMITERS} "
    lines = [*top, Line("", 0, "")]  # The header may be all that there is.
    for header in find_headers(lines, delimiters, lambda n: role_of(n) or n in given.values()):
        has_videos = "video" in map(role_of, header.names) or given.get("video") in header.names
        if header.delimiter != " ":
            has_videos = has_videos or any(map(_is_video, header.first_row))
        if has_videos and header.names[-1].lower() != "list":  # "Video list" is a title.
            return None if _names_a_file(header.line, root) else header
    return None


def _end_of_title(top: list[Line], root: str) -> int:
    """The number of the last line above the first path that cannot be a row, or 0."""
    end = 0
    for line in top if any(_PATH.match(line.text) for line in top) else ():
        if _PATH.match(line.text) or _RECORD.search(line.text) or _names_a_file(line, root):
            break
        end = line.number
    return end


def _names_a_file(line: Line, root: str) -> bool:
    """Whether a line, or all of it but its last word, is the path of a file."""
    paths = {line.text, _LAST_WORD.sub("", line.text)}
    return not is_remote(root) and any(
        exists(under(root, unquoted(path))) for path in paths if not is_remote(path)
    )


def _refuse_label_first(where: str, path: str, root: str) -> None:
    """A line such as `run,a.mp4` reads as one path, unless the disk shows where the file is."""
    if is_remote(root) or is_remote(path) or exists(under(root, path)):
        return
    for gap in re.finditer(rf"[\s{DELIMITERS}]+", path):
        if not is_remote(rest := path[gap.end() :]) and exists(under(root, rest)):
            raise ValueError(
                f"{where}: there is no file {path!r:.80}, but its end names one. If other columns "
                "come before the path, name them in a first line such as 'label,path'."
            )


def _split(line: Line, separator: str | None) -> _VideoRow:
    """The path and the label of a line that has nothing else."""
    text, padding = line.text.strip(f" {DELIMITERS}"), f" \xa0{DELIMITERS}"
    if separator is None and (match := _PATH.match(text)):
        path, label = match[1], text[match.end() :].strip(padding)
    elif (separator or " ") in text:
        path, _, label = (part.strip() for part in text.rpartition(separator or " "))
        if separator is None and (as_integer(label) is None or len(path.split()) > 1):
            raise line.error(
                "expected a video file and a label. Correct or remove the line, or pass "
                "separator= if the files have no usual extension."
            )
    else:
        between = repr(separator) if separator else "a separator"
        raise line.error(f"expected a video file, {between} and a label.")
    if re.fullmatch(rf'[^"]*[{DELIMITERS}].*', label):
        raise line.error(_not_one_label(label))
    return _VideoRow(unquoted(path), unquoted(label))


def _not_one_label(label: str) -> str:
    return (
        f"expected one label, a whole number or a class name, and found {label!r:.80}. Other "
        "values become fields under a header that names them, such as 'path,label,score'."
    )


def _table_rows(source: Table, roles: Roles) -> Iterator[_VideoRow]:
    columns = [source.column(name) for name in roles.columns]
    for number, cells in enumerate(zip(*columns, strict=True)):
        row: dict[str | None, str] = {
            name: (cell or "").strip() for name, cell in zip(roles.columns, cells, strict=True)
        }
        path = row[roles.video]
        try:
            if roles.is_kinetics and path:
                start, end = as_integer(row[roles.start]), as_integer(row[roles.end])
                if start is None or end is None:
                    raise ValueError("time_start and time_end must be whole seconds")
                path = f"{path}_{start:06}_{end:06}.mp4"
            stretch = roles.stretch(row) if roles.has_stretch else ()
        except ValueError as error:
            raise ValueError(f"{source.locate(number)}: {error}. Correct the row.") from None
        yield _VideoRow(path, row.get(roles.label, ""), stretch)


def _index(location: str, rows: Iterable[_VideoRow], locate: Callable[[int], str]) -> Index:
    labels, stretches = array("q"), array("d")
    names: dict[str, int] = {}

    def paths() -> Iterator[str]:
        first_kind = None
        for number, (path, label, stretch) in enumerate(rows):
            value, where = as_integer(label), Origin(locate, number)
            kind = "no label" if not label else "a class name" if value is None else "a number"
            if not path:
                raise ValueError(f"{where}: there is no path. Correct or remove the row.")
            if value is None and label not in names and _SEVERAL_NUMBERS.fullmatch(label):
                raise ValueError(f"{where}: {_not_one_label(label)}")
            if kind != (first_kind := first_kind or kind):
                raise ValueError(
                    f"{where}: {path!r:.80} has {kind}, and the first video has {first_kind}. "
                    "Give every video one label, as a number or as a name."
                )
            labels.append(names.setdefault(label, len(names)) if value is None else value)
            stretches.extend(stretch)
            yield path

    arrays = Strings.pack("paths", paths())
    if not labels:
        raise ValueError(f"{location} lists no videos. Expected lines such as 'clip.mp4 3'.")
    notes = {"names": list(names), "digest": digest(*arrays.values())}
    arrays |= {"labels": np.array(labels), "stretches": np.array(stretches).reshape(-1, 2)}
    return Index(arrays, notes)
