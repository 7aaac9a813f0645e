"""Video files and their labels: from a list, as Kinetics has them, or from class folders."""

import copy
import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anyloader._core.digest import digest
from anyloader._core.errors import check_integer
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._media.video.file import frames_between, open_video, stretch_of
from anyloader._sources.class_folders import ClassFolders, Media
from anyloader._sources.classes import (
    Training,
    checked_classes,
    in_class_order,
    number_classes,
    training_of,
)
from anyloader._sources.file_names import VIDEO_EXTENSIONS, same_form
from anyloader._sources.splits import training_beside
from anyloader._sources.tables.source import Table
from anyloader._sources.video.list_files import ListFile
from anyloader._sources.video.paths import Location, root_for, under
from anyloader._storage import is_remote, resolve
from anyloader._storage.index import Strings

_VIDEOS = Media(
    "videos",
    VIDEO_EXTENSIONS,
    re.compile(rb"....ftyp(?:iso|mp4|qt|3g|avc|M4V)|\x1aE\xdf\xa3|RIFF....AVI |\0\0\x01\xba", re.S),
    (".rm", ".rmvb", ".dv", ".nut", ".mjpeg", ".mjpg", ".swf", ".yuv", ".braw", ".r3d"),
)
_TAKEN = ("video", "label", "index", "valid")  # Fields that no other column may become.
_MOST_NAMES_USED_ONCE = 1000


class VideoFolder(ClassFolders):
    """The source of `video_list` for a folder."""

    def __repr__(self) -> str:
        return f"video_list({self.root!r})"

    def __getitem__(self, index: int) -> Sample:
        return self.labelled(index, video=open_video(self.locate(index)))

    def identity(self) -> str:
        return f"video_folder:{self._digest}"


class VideoList(BuiltInSource):
    """The source of `video_list` for a file. `others` has the columns that become fields."""

    def __init__(
        self,
        file: ListFile,
        root: str,
        labels: np.ndarray | None,
        classes: list[str] | None,
        others: Table | None,
    ) -> None:
        self._file, self.root, self._others = file, root, others
        self.paths, self._stretches = Strings(file.index, "paths"), file.index.arrays["stretches"]
        self.is_remote = is_remote(root) or self.paths.holds("://")
        self._in_frames = file.roles is not None and file.roles.per_second is None
        stretches = (self._stretches, self._in_frames) if len(self._stretches) else ()
        self._digest = digest(file.index.notes["digest"], labels, *stretches)
        self.labels = _labels_by_folder(self.paths, classes) if labels is None else labels
        self.classes = classes and list(map(same_form, classes))
        columns = others.fields if others else ()
        self._fields = {f"{name}_column" if name in _TAKEN else name: name for name in columns}
        self._folders: list[str] | None = None
        if file.roles and file.roles.is_kinetics:
            self._find_downloads(classes or [])

    def _find_downloads(self, classes: list[str]) -> None:
        """The official files name no folder. There may be one for the split and for each class."""
        split = under(self.root, os.path.splitext(os.path.basename(self._file.location))[0])
        if os.path.isdir(split):
            self.root = split
        most = 0
        for space in " _":
            folders = [name.replace(" ", space) for name in classes]
            if (found := sum(os.path.isdir(under(self.root, name)) for name in folders)) > most:
                most, self._folders = found, folders

    def __len__(self) -> int:
        return len(self.paths)

    def __repr__(self) -> str:
        return f"video_list({self._file.location!r})"

    def __getitem__(self, index: int) -> Sample:
        video = open_video(self.path(index))
        if len(self._stretches):
            cut = frames_between if self._in_frames else stretch_of
            video = cut(video, *self._stretches[index].tolist())
        sample: Sample = {"video": video}
        if self.labels is not None:
            sample["label"] = self.labels[index]
        if self._others is not None:
            row = self._others[index]
            sample |= {field: row[name] for field, name in self._fields.items()}
        return sample

    def own_files(self, indices: Sequence[int]) -> list[str]:
        return [self.path(index) for index in indices]

    def path(self, index: int) -> str:
        """The location of a row's video."""
        if self._folders is None or self.labels is None:
            return _with_ending(under(self.root, self.paths[index]))
        return under(self.root, f"{self._folders[self.labels[index]]}/{self.paths[index]}")

    def locate(self, index: int) -> str:
        return f"{self.path(index)}, from {self._file.locate(index)}"

    def column(self, name: str) -> Any:
        if self._others is not None and name in self._fields:
            return self._others.column(self._fields[name])
        return self.labels if name == "label" else None

    def narrow(self, fields: Sequence[str]) -> "VideoList":
        narrowed = copy.copy(self)
        if self._others is not None:
            narrowed._fields = {key: name for key, name in self._fields.items() if key in fields}
            kept = list(narrowed._fields.values())
            narrowed._others = self._others.narrow(kept) if kept else None
        return narrowed

    def identity(self) -> str:
        return f"video_list:{self._digest}"


def _with_ending(path: str) -> str:
    """On a disk, an id stands for the one video file that has this name and any ending."""
    if path.lower().endswith(VIDEO_EXTENSIONS) or is_remote(path) or os.path.isfile(path):
        return path
    files = [path + each for each in VIDEO_EXTENSIONS if os.path.isfile(path + each)]
    return files[0] if len(files) == 1 else path


def _labels_by_folder(paths: Strings, classes: list[str] | None) -> np.ndarray | None:
    """The class of each path's folder, if every folder is one of the `classes`."""
    numbers = {same_form(name): number for number, name in enumerate(classes or ())}
    folders = (os.path.basename(os.path.dirname(path.replace("\\", "/"))) for path in paths)
    try:
        return np.fromiter((numbers[same_form(name)] for name in folders), np.int64)
    except KeyError:
        return None


def _from_numbers(file: ListFile, classes: list[str] | None, first: int | None) -> np.ndarray:
    """Labels that are written as numbers, counted from 0."""
    written = file.index.arrays["labels"]
    if first is None:  # UCF101 counts from 1, and its folders show it.
        if classes is None:
            return written
        by_folder = _labels_by_folder(Strings(file.index, "paths"), classes)
        first = int(by_folder is not None and np.array_equal(by_folder + 1, written))
    labels = written - first
    if len(
        outside := np.flatnonzero((labels < 0) | (labels >= len(classes) if classes else False))
    ):
        last = f" to {first + len(classes) - 1}" if classes else ""
        raise ValueError(
            f"{file.locate(int(outside[0]))}: the label {written[outside[0]]} is outside the "
            f"classes, whose numbers go from {first}{last}. Correct it or the classes, or say "
            "where the list's numbers start, as with first_label=1."
        )
    return labels


def _refuse_captions(file: ListFile) -> None:
    """With no header to say so, text is a label only if it is used as class names are."""
    names, rows = file.index.notes["names"], len(file.index.arrays["labels"])
    is_wordy = 2 * sum(len(name.split()) > 2 for name in names) > len(names)
    if (
        not file.roles
        and 2 * len(names) > rows
        and (is_wordy or len(names) > _MOST_NAMES_USED_ONCE)
    ):
        raise ValueError(
            f"{file.location}: the text after each path, such as {names[0]!r:.80}, seldom repeats, "
            "so it may be a caption and not a class name. Say which with a first line, "
            "'path,caption' or 'path,label', or pass classes=[...]."
        )


def _refuse_respellings(file: ListFile) -> None:
    """Names that differ only as `Run` and `run.` do are most likely one class, typed twice."""
    seen: dict[str, str] = {}
    for place, name in enumerate(map(same_form, file.index.notes["names"])):
        plain = " ".join(unicodedata.normalize("NFKC", name).casefold().rstrip(".").split())
        if (first := seen.setdefault(plain, name)) != name:
            raise ValueError(
                f"{file.locate_name(place)}: {name!r} is almost the same as {first!r}. Spell them "
                "alike, or pass classes=[...] if they are two classes."
            )


def _training_lists(
    location: str, root: str, separator: str | None, roles: Mapping[str, str | None]
) -> Iterator[Training]:
    for path, is_certain in training_beside(location):
        try:
            names = ListFile(path, root, separator, roles).index.notes["names"]
        except (ValueError, OSError):
            if is_certain and not os.path.isdir(path):
                raise
            continue  # It is some other kind of file.
        yield Training(path, in_class_order(filter(None, names)), is_certain)


def video_list(
    path: Location,
    root: Location | None = None,
    classes: Sequence[str] | None = None,
    *,
    separator: str | None = None,
    first_label: int | None = None,
    roles: Mapping[str, str | None] | None = None,
    columns: Sequence[str] | None = None,
    types: Mapping[str, type | str] | None = None,
    fill: Mapping[str, object] | None = None,
    ignore: str | Sequence[str] = (),
) -> Dataset:
    """The videos that a list names, or those of a folder that has a subfolder for each class.

    Args:
        path: A file with lines of a path and a class number or name, a table with a header, or a
            local folder, which is read as `image_folder` reads one.
        root: Where a list's paths start. By default it is the list's folder.
        classes: The name of each label, in order. By default these are the names in the training
            split beside `path`, so that splits agree, or else its own, sorted.
        separator: Split each line at the last one of these, and not after the file's extension.
        first_label: The number that the list gives its first class, which becomes the label 0.
            By default it is 0, unless the list's folders are `classes` and show that it is 1.
        roles: The column of a table for `"video"`, `"label"`, `"start"` or `"end"`, where its name
            does not say, or None for a role that no column has.
        columns: Which other columns of a table become fields. By default all do.
        types: The types of such columns, as for `table`.
        fill: What stands in for their empty cells, as for `table`.
        ignore: For a folder, glob patterns for what to leave out, as for `image_folder`.

    Returns:
        A dataset with `video`, uint8 (T, H, W, 3), which is decoded only where it is needed. It
        has `label`, int64, if there are labels, and a field for each other column.

    Examples:
        >>> al.video_list("kinetics/train.csv").map(T.SampleClip(8))[0]["video"].shape
        (8, 64, 48, 3)
    """
    location, separator, roles = resolve(path), separator or None, roles or {}
    if os.path.isdir(location):
        if separator or roles or columns or types or fill or first_label is not None:
            raise ValueError(f"{location} is a folder, for which only classes and ignore apply.")
        return Dataset(VideoFolder(location, _VIDEOS, classes, ignore))
    if ignore:
        raise ValueError(f"ignore is for a folder, and {location} is a list.")
    start, names = root_for(location, root), checked_classes(classes)
    file = ListFile(location, start, separator, roles)
    own, labels = file.index.notes["names"], file.index.arrays["labels"]
    if not own:
        first = None if first_label is None else check_integer("first_label", first_label)
        labels = _from_numbers(file, names, first)
    elif any(own):
        trainings = [] if names else list(_training_lists(location, start, separator, roles))
        names, numbers = number_classes(own, names, trainings, file.locate_name)
        if classes is None and not training_of(own, trainings):
            _refuse_captions(file)
            _refuse_respellings(file)
        labels = numbers[labels]
    wanted = file.others if columns is None else [columns] if isinstance(columns, str) else columns
    others = file.read_table(wanted, types, fill) if wanted else None
    return Dataset(VideoList(file, start, None if own == [""] else labels, names, others))
