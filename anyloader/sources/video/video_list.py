"""Lists of video files and their labels, as Kinetics has them."""

import os
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice

import numpy as np

from anyloader.core.digest import digest
from anyloader.core.trees import Sample
from anyloader.dataset.dataset import Dataset
from anyloader.dataset.source import Source
from anyloader.media.video.file import open_video
from anyloader.sources.classes import Training, checked_classes, in_class_order, number_classes
from anyloader.sources.splits import training_beside
from anyloader.sources.video.lines import (
    DELIMITERS,
    HEADER_LINES,
    Line,
    Location,
    as_integer,
    read_lines,
    root_for,
    under,
    unquoted,
)
from anyloader.storage import resolve
from anyloader.storage.index import DependOn, Index, Strings, cached_index

_EXTENSIONS = (
    "mp4|m4v|mov|mkv|webm|avi|mpe?g|m2?ts|ts|flv|wmv|asf|ogv|3gp|3g2|mxf|gif|y4m|ivf|h26[45]|hevc"
)
# The path ends with the last extension, so both it and the label may hold any separator.
_PATH = re.compile(rf'(.*\.(?:{_EXTENSIONS})"?)(?![^\s{DELIMITERS}])', re.IGNORECASE)
# One word and a number, or a file of any extension and a label.
_RECORD = re.compile(rf'^\S+[\s{DELIMITERS}]+[0-9]+$|\S\.[A-Za-z]\w{{0,4}}"?[\s{DELIMITERS}]+\S')
_PATH_COLUMNS = (
    *("path", "video_path", "file_path", "filepath", "filename", "file_name", "file", "video"),
    *("clip_path", "clip", "video_name", "name", "youtube_id"),
)
_LABEL_COLUMNS = ("label", "labels", "class", "category", "action", "target", "class_name")
_KINETICS_COLUMNS = ("youtube_id", "time_start", "time_end")

_Record = tuple[Line, str, str]  # With its path and its label.


class VideoList(Source):
    def __init__(
        self, location: str, root: str, classes: Sequence[str] | None, separator: str | None
    ) -> None:
        self.location, self.root = location, root
        index = _index(location, separator)
        self.paths, self._lines = Strings(index, "paths"), index.arrays["lines"]
        self.labels, self.classes = _number_labels(location, index, classes, separator)
        self._digest = digest(index.notes["digest"], self.labels)
        self._folders: list[str] | None = None
        if index.notes["official"]:
            self._find_downloads(index.notes["names"])

    def _find_downloads(self, names: list[str]) -> None:
        """The official files name no folder. There may be one for the split and for each class."""
        split = under(self.root, os.path.splitext(os.path.basename(self.location))[0])
        if os.path.isdir(split):
            self.root = split
        most = 0
        for space in " _":
            folders = (under(self.root, name.replace(" ", space)) for name in names if name)
            if (found := sum(map(os.path.isdir, folders))) > most:
                most, self._folders = found, [n.replace(" ", space) for n in self.classes or ()]

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"video_list({self.location!r})"

    def __getitem__(self, index: int) -> Sample:
        video = open_video(self.path(index))
        if self.labels is None:
            return {"video": video}
        return {"video": video, "label": self.labels[index]}

    def path(self, index: int) -> str:
        if self._folders is None or self.labels is None:
            return under(self.root, self.paths[index])
        return under(self.root, f"{self._folders[self.labels[index]]}/{self.paths[index]}")

    def locate(self, index: int) -> str:
        return f"{self.path(index)}, from line {self._lines[index]} of {self.location}"

    def column(self, name: str) -> np.ndarray | None:
        return self.labels if name == "label" else None

    def identity(self) -> str:
        return f"video_list:{self._digest}"


def _index(location: str, separator: str | None) -> Index:
    return cached_index("videolist2", (location, separator), partial(_scan, location, separator))


def _scan(location: str, separator: str | None, depend_on: DependOn) -> Index:
    depend_on(location)
    official, records = _records(location, separator)
    paths, labels = [], []
    numbers: list[int] = []
    names: dict[str, int] = {}
    first_kind = None
    for line, path, label in records:
        value = as_integer(label)
        kind = "no label" if not label else "a class name" if value is None else "a number"
        if not path:
            raise line.error("there is no path. Correct or remove the line.")
        if kind != (first_kind := first_kind or kind):
            raise line.error(
                f"this line has {kind}, and line {numbers[0]} has {first_kind}. Give every video "
                "one label, as a number or as a name."
            )
        paths.append(path)
        numbers.append(line.number)
        labels.append(names.setdefault(label, len(names)) if value is None else value)
    if not paths:
        raise ValueError(f"{location} lists no videos. Expected lines such as 'clip.mp4 3'.")
    arrays = Strings.pack("paths", paths)
    notes = {"names": list(names), "official": official, "digest": digest(*arrays.values())}
    return Index(arrays | {"lines": np.array(numbers), "labels": np.array(labels)}, notes)


def _records(location: str, separator: str | None) -> tuple[bool, Iterator[_Record]]:
    """Whether the file is one of the official Kinetics tables, and its records."""
    lines = read_lines(location)
    top = list(islice(lines, HEADER_LINES))
    start = next((n for n, line in enumerate(top) if _PATH.match(line.text)), None)
    for number, line in enumerate(top[:start]):
        for delimiter in [separator] if separator and len(separator) == 1 else f"{DELIMITERS} ":
            columns = [re.sub(r"[ -]", "_", cell.lower()) for cell in line.cells(delimiter)]
            path = next((name for name in _PATH_COLUMNS if name in columns), None)
            label = next((name for name in _LABEL_COLUMNS if name in columns), None)
            if (official := set(_KINETICS_COLUMNS) <= set(columns)) or (path and label):
                rows = chain(top[number + 1 :], lines)
                wanted = _KINETICS_COLUMNS if official else (path,)
                return official, (_by_name(row, delimiter, columns, wanted, label) for row in rows)
    # A title or another header is passed over, unless it could be a record.
    while start and not _RECORD.search(top[0].text):
        top, start = top[1:], start - 1
    return False, (_by_place(line, separator) for line in chain(top, lines))


def _by_name(
    line: Line, delimiter: str, columns: list[str], path: Sequence[str | None], label: str | None
) -> _Record:
    cells = line.cells(delimiter)
    named = [name for name in columns if name]
    if any(cells[len(columns) :]) and named == [*path, label]:
        return _by_place(line, None)  # The delimiter is in the path or the label, unquoted.
    if any(cells[len(columns) :]) or len(cells) <= max(map(columns.index, named)):
        raise line.error(f"expected {len(named)} cells, for {named}. Correct or remove the line.")
    row: dict[str | None, str] = dict(zip(columns, cells, strict=False))
    if len(path) == 1 or not row[path[0]]:
        return line, row[path[0]], row.get(label, "")
    start, end = (as_integer(row[name]) for name in path[1:])
    if start is None or end is None:
        raise line.error("time_start and time_end must be whole seconds.")
    return line, f"{row[path[0]]}_{start:06}_{end:06}.mp4", row.get(label, "")


def _by_place(line: Line, separator: str | None) -> _Record:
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
    several = re.fullmatch(
        rf"[-+.0-9]+(\s+[-+.0-9]+)+|[^\"]*[{DELIMITERS}].*|[0-9]*\.[0-9]+", label
    )
    if several and as_integer(label) is None:
        raise line.error(
            f"expected one label, a whole number or a class name, and found {label!r}. For more "
            "columns, add a header that names 'path' and 'label'."
        )
    return line, unquoted(path), unquoted(label)


def _training_lists(location: str, separator: str | None) -> Iterator[Training]:
    for path, is_certain in training_beside(location):
        try:
            names = _index(path, separator).notes["names"]
        except (ValueError, OSError):
            if is_certain:
                raise
            continue  # It is some other kind of file.
        yield Training(path, in_class_order(filter(None, names)), is_certain)


def _number_labels(
    location: str, index: Index, given: Sequence[str] | None, separator: str | None
) -> tuple[np.ndarray | None, list[str] | None]:
    """Each video's label, and the name of each label."""
    labels, names, classes = index.arrays["labels"], index.notes["names"], checked_classes(given)
    if names == [""]:
        return None, classes
    if not names:
        return labels, classes

    def locate(place: int) -> str:
        return f"{location}, line {index.arrays['lines'][np.argmax(labels == place)]}"

    classes, numbers = number_classes(names, classes, _training_lists(location, separator), locate)
    return numbers[labels], classes


def video_list(
    path: Location,
    root: Location | None = None,
    classes: Sequence[str] | None = None,
    *,
    separator: str | None = None,
) -> Dataset:
    """`video` and `label`, from lines of a path under `root` and a class number or name.

    `root` defaults to the list's folder. A name's label is its place in `classes`: by default the
    sorted names of the training list beside this one, so that splits agree, or else its own.
    With `separator`, lines are split at the last one instead of after the file's extension.
    """
    location = resolve(path)
    return Dataset(VideoList(location, root_for(location, root), classes, separator or None))
