"""The images or videos of a folder, labelled by the subfolders that they lie in."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, islice
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from anyloader._core.digest import digest
from anyloader._core.trees import Sample
from anyloader._dataset.source import BuiltInSource
from anyloader._media.pixels import Pixels
from anyloader._sources.classes import (
    Training,
    UnsureOfClassesError,
    checked_classes,
    in_class_order,
    number_classes,
)
from anyloader._sources.file_names import is_hidden, same_form
from anyloader._sources.splits import (
    is_held_out,
    is_split_name,
    mentions_a_split,
    named_as_splits,
    training_beside,
)
from anyloader._storage.index import DependOn, Index, Strings, cached_index

# Annotations, backups and unfinished downloads. No file with such a name is opened to see.
_OTHER_FILES = (
    *(".txt", ".caption", ".cls", ".json", ".jsonl", ".xml", ".xmp", ".csv", ".tsv", ".md"),
    *(".yaml", ".yml", ".npy", ".npz", ".pt", ".pkl", ".mat", ".wav", ".m4a", ".mp3", ".srt"),
    *(".bak", ".old", ".orig", ".tmp", ".part", ".crdownload", ".thm", "~"),
)
_MOST_SPLITS = 12  # More folders than this are not the splits of one dataset.
_HOLDERS = ("images", "imgs", "jpegimages", "videos")  # Names that say nothing of a class.
_SPLITS_THAT_MAY_BE_CLASSES = ("train", "training", "valid", "dev")


class Media(NamedTuple):
    """How to tell the files of one medium."""

    noun: str
    extensions: tuple[str, ...]
    first_bytes: re.Pattern[bytes]  # For a file whose name does not say what it is.
    unreadable: tuple[str, ...]  # The extensions of formats that are not decoded.


class _Tree(NamedTuple):
    """Lists the files of one medium below `root`, apart from those that match `ignore`."""

    root: str
    media: Media
    ignore: tuple[str, ...]

    def entries(self, folder: str) -> Iterator[tuple[str, bool]]:
        """The name of each file and subfolder, in no order, and whether it is a folder."""
        media, extensions = self.media, self.media.extensions + self.media.unreadable
        with os.scandir(folder) as entries:
            for entry in entries:
                if is_hidden(entry.name) or (self.ignore and self._is_ignored(entry.path)):
                    continue
                name = entry.name.lower()
                if entry.is_dir():
                    yield entry.name, True
                elif name.endswith(extensions):
                    yield entry.name, False
                elif not name.endswith(_OTHER_FILES) and entry.is_file():
                    with suppress(PermissionError), open(entry.path, "rb", 0) as file:
                        if media.first_bytes.match(file.read(16)):
                            yield entry.name, False

    def _is_ignored(self, path: str) -> bool:
        inner = PurePosixPath(same_form(path.removeprefix(self.root)))
        return any(inner.match(same_form(pattern)) for pattern in self.ignore)

    def listed(self, folder: str) -> tuple[list[str], list[str]]:
        """The subfolders and the files of a folder, sorted."""
        found: tuple[list[str], list[str]] = [], []
        for name, is_folder in self.entries(folder):
            found[not is_folder].append(name)
        return sorted(found[0]), sorted(found[1])

    def walk(self, folder: str, depend_on: DependOn, above: tuple[str, ...]) -> Iterator[str]:
        """The paths of the files below a folder. Links are followed, but not in loops."""
        if (real := os.path.realpath(folder)) in above:
            return
        depend_on(folder)
        folders, files = self.listed(folder)
        yield from (f"{folder}/{name}" for name in files)
        for name in folders:
            yield from self.walk(f"{folder}/{name}", depend_on, (*above, real))

    def holds_any(self, folder: str, above: tuple[str, ...]) -> bool:
        """Whether `walk` would find a file. This stops at the first."""
        return (real := os.path.realpath(folder)) not in above and any(
            not is_folder or self.holds_any(f"{folder}/{name}", (*above, real))
            for name, is_folder in self.entries(folder)
        )

    def filled(self, folder: str) -> Iterator[str]:
        """The subfolders that have files somewhere below them."""
        above = (os.path.realpath(folder),)
        folders = (name for name, is_folder in self.entries(folder) if is_folder)
        return (name for name in folders if self.holds_any(f"{folder}/{name}", above))

    def has_loose_files(self, folder: str) -> bool:
        return not all(is_folder for _, is_folder in self.entries(folder))

    def unwrapped(self, folder: str, classes: Sequence[str] = ()) -> str:
        """`folder`, or the one inside it that holds the data, as unzipping often leaves it."""
        known = set(map(same_form, classes))
        while not self.has_loose_files(folder):
            first = list(islice(self.filled(folder), 2))
            if len(first) != 1 or same_form(name := first[0]) in known:
                break
            inner = f"{folder}/{name}"
            is_no_class = is_split_name(name) or name.lower() in _HOLDERS
            is_no_class |= name == os.path.basename(folder)
            could_be_a_class = not is_no_class and self.has_loose_files(inner)
            if could_be_a_class and len(list(islice(self.filled(inner), 2))) < 2:
                break
            folder = inner
        return folder

    def class_names(self, folder: str) -> list[str]:
        """The classes of another split."""
        tree = self._replace(root=folder)
        return in_class_order(tree.filled(tree.unwrapped(folder)))


class ClassFolders(BuiltInSource):
    """The files below a folder, and their labels if they lie in class folders.

    Attributes:
        root: The folder that holds the class folders, or the files if there are no classes.
        files: The path of each file from there.
        labels: int64 (N,), or None.
    """

    def __init__(
        self, root: str, media: Media, classes: Sequence[str] | None, ignore: str | Sequence[str]
    ) -> None:
        tree = _Tree(root, media, (ignore,) if isinstance(ignore, str) else tuple(ignore))
        given, outer = checked_classes(classes), root
        trainings = [] if given is not None else list(islice(_trainings(tree, root), _MOST_SPLITS))
        known = given or [name for each in trainings for name in each.classes]
        self.root = root = tree.unwrapped(root, known)
        key = os.path.realpath(outer), root.removeprefix(outer), media.noun, tree.ignore
        index = cached_index("folder2", key, partial(_scan, tree, root))
        self.files, folders = Strings(index, "files"), index.notes["folders"]
        self.labels: np.ndarray | None = None
        spelled = None
        if folders:
            if given is None:
                _refuse_splits(tree, root, folders)
            inner = _trainings(tree, root) if root != outer else ()
            candidates = chain(trainings, inner, _unnamed_splits(tree, outer, folders))
            spelled, numbers = number_classes(folders, given, candidates, lambda _: root)
            self.labels = np.repeat(numbers, np.diff(index.arrays["starts"]))
            self.classes = list(map(same_form, spelled))
        elif given is not None:
            raise ValueError(
                f"classes were given, but the {media.noun} of {root} are not in subfolders."
            )
        self._digest = digest(index.notes["digest"], spelled)

    def __len__(self) -> int:
        return len(self.files)

    def labelled(self, index: int, **fields: Pixels) -> Sample:
        """A sample with these fields, and with its label if there are any."""
        return {**fields} if self.labels is None else {**fields, "label": self.labels[index]}

    def locate(self, index: int) -> str:
        return f"{self.root}/{self.files[index]}"

    def column(self, name: str) -> np.ndarray | None:
        return self.labels if name == "label" else None


def _scan(tree: _Tree, root: str, depend_on: DependOn) -> Index:
    noun, real = tree.media.noun, os.path.realpath(root)

    def watch(folder: str) -> None:
        depend_on(real + folder.removeprefix(root))

    watch(root)
    folders, loose = tree.listed(root)
    found = {
        name: [path[len(root) + 1 :] for path in tree.walk(f"{root}/{name}", watch, (real,))]
        for name in folders
    }
    folders = [name for name in folders if found[name]]
    # Saved state refers to this order, so it follows the names as they are spelled on the disk.
    folders.sort(key=int if all(map(str.isdecimal, folders)) else str)
    files = list(chain.from_iterable(found[name] for name in folders)) or loose
    if not files:
        raise ValueError(
            f"{root} has no {noun}. Looked for: {' '.join(tree.media.extensions)}. A folder of "
            "images is opened by image_folder(), one of videos by video_list(), one of Parquet or "
            "Arrow files by table(), and shards by webdataset() or tfrecord()."
        )
    if odd := next((name for name in files if name.lower().endswith(tree.media.unreadable)), None):
        raise ValueError(
            f"{root}/{odd} is in a format that anyloader does not decode. Convert such {noun}, or "
            f"leave them out with ignore=['*{os.path.splitext(odd)[1]}']."
        )
    if folders and loose:
        pattern = f"{root.removeprefix(tree.root)}/*{os.path.splitext(loose[0])[1]}"
        raise ValueError(
            f"{root} has {len(loose):,} {noun} beside its class folders, such as {loose[0]!r}, "
            f"which have no label. Move them, or leave them out with ignore=[{pattern!r}]. If "
            f"they are the data, leave out the folders, as with ignore=[{folders[0]!r}]."
        )
    arrays = Strings.pack("files", files)
    starts = np.cumsum([0, *(len(found[name]) for name in folders)])
    notes = {"folders": folders, "digest": digest(*arrays.values())}
    return Index(arrays | {"starts": starts}, notes)


def _refuse_splits(tree: _Tree, root: str, folders: list[str]) -> None:
    """Refuse folders whose names or subfolders show that they are splits, parts or copies."""
    splits = named_as_splits(folders)
    if len(splits) == 1 and splits[0].lower() in _SPLITS_THAT_MAY_BE_CLASSES:
        splits = [] if tree.has_loose_files(f"{root}/{splits[0]}") else splits
    paths = [f"{root}/{name}" for name in folders]
    if os.path.exists(f"{paths[0]}_stats.json"):
        raise ValueError(
            f"{root} holds the numbered parts that img2dataset writes, not classes. Open it with "
            f"paired_files(image={root!r}, text={root!r})."
        )
    for name in folders if len(folders) > 2 and not splits else ():
        others = (each for each in folders if each != name)
        if all(os.path.isdir(f"{root}/{name}/{each}") for each in others) and not os.path.isdir(
            f"{root}/{name}/{name}"
        ):
            copy = f"{root}/{name}"
            raise ValueError(
                f"{copy} holds all the other class folders again, so it may be a copy of "
                f"them. Leave it out with ignore=[{copy.removeprefix(tree.root)!r}], or "
                f"pass classes={in_class_order(folders)!r:.300} if it is a class."
            )
    if not splits and 1 < len(paths) <= _MOST_SPLITS and not any(map(tree.has_loose_files, paths)):
        shared = set.intersection(*({same_form(n) for n in tree.filled(path)} for path in paths))
        splits = folders if len(shared) > 1 else []
    if splits or not set(_HOLDERS).isdisjoint(map(str.lower, folders)):
        held = f"the splits {splits}" if splits else f"the parts {folders!r:.300}"
        raise ValueError(
            f"{root} holds {held}, not classes. Open one of them, or pass "
            f"classes={in_class_order(folders)!r:.300} if these really are classes."
        )


def _trainings(tree: _Tree, root: str) -> Iterator[Training]:
    for path, is_certain in training_beside(root):
        if os.path.isdir(path):
            yield Training(path, tree.class_names(path), is_certain)


def _unnamed_splits(tree: _Tree, root: str, folders: list[str]) -> Iterator[Training]:
    """For data with no training split by name: the folders beside it that have its classes.

    A held-out split follows one that has them all. Otherwise nothing tells two splits from two
    datasets, so this refuses if their numbers would differ.
    """
    parent, name = os.path.split(root)
    if mentions_a_split(name) and not is_held_out(name):
        return
    own, found = list(map(same_form, in_class_order(folders))), []
    with suppress(OSError), os.scandir(parent) as entries:
        beside = (each.path for each in entries if not is_hidden(each.name) and each.is_dir())
        others = sorted(islice(beside, _MOST_SPLITS + 1))
        for path in others if len(others) <= _MOST_SPLITS else ():
            shared = sum(os.path.isdir(f"{path}/{each}") for each in folders)
            if path != root and 2 * shared > len(own):
                found.append(Training(path, tree.class_names(path)))
    for other in sorted(found, key=lambda each: -len(each.classes)):
        theirs = list(map(same_form, other.classes))
        every = in_class_order({*own, *theirs})
        if is_held_out(name) and theirs == every:
            yield other
        elif every[: len(own)] != own:
            raise UnsureOfClassesError(
                f"{root} has most of its classes in common with {other.location}, but lacks "
                f"{sorted(set(every) - set(own))[:5]}, so their labels would differ. If they are "
                f"splits of one dataset, give both classes={every!r:.300}. If not, pass "
                f"classes={own!r:.300}."
            )
