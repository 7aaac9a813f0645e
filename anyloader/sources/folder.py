"""A folder with one subfolder of images for each class."""

import os
import warnings
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from anyloader.core.digest import digest
from anyloader.core.trees import Sample
from anyloader.dataset.dataset import Dataset
from anyloader.dataset.source import Source
from anyloader.media.image import open_image_file
from anyloader.media.image_cache import ImageCache
from anyloader.sources.splits import HELD_OUT, TRAIN
from anyloader.storage.index import DependOn, Index, Strings, cached_index
from anyloader.storage.locations import local_path

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".avif", ".jp2"),
)


class ImageFolder(Source):
    def __init__(self, root: str, classes: Sequence[str] | None, exif: bool) -> None:
        self.root, self.exif = root, exif
        index = cached_index("folder1", os.path.realpath(root), partial(_scan, root))
        self.files = Strings(index, "files")
        self._digest = index.notes["digest"]
        folders, counts = index.notes["folders"], np.diff(index.arrays["starts"])
        if not len(self.files):
            raise ValueError(f"{root} has no images. Looked for: {' '.join(IMAGE_EXTENSIONS)}.")
        if loose := index.notes["loose"]:
            warnings.warn(
                f"{root} has {loose} images outside its class folders. They have no label and "
                "are left out.",
                stacklevel=3,
            )
        if classes is not None and not folders:
            raise ValueError(f"classes were given, but the images of {root} are not in subfolders.")
        self.classes = _choose_classes(root, folders, classes) if folders else None
        numbers = {name: number for number, name in enumerate(self.classes or ())}
        labels = np.array([numbers[name] for name in folders], np.int64)
        self.labels = np.repeat(labels, counts) if folders else None

    def __len__(self) -> int:
        return len(self.files)

    def __repr__(self) -> str:
        return f"image_folder({self.root!r})"

    def __getitem__(self, index: int) -> Sample:
        return self.read_cached(index, None)

    def read_cached(self, index: int, cache: ImageCache | None) -> Sample:
        image = open_image_file(self.locate(index), self.exif, cache)
        return (
            {"image": image}
            if self.labels is None
            else {"image": image, "label": self.labels[index]}
        )

    def locate(self, index: int) -> str:
        return f"{self.root}/{self.files[index]}"

    def column(self, name: str) -> np.ndarray | None:
        return self.labels if name == "label" else None

    def identity(self) -> str:
        return f"image_folder:{digest(self._digest, self.classes)}"


def is_hidden(name: str) -> bool:
    """Dot files, which include macOS `._` companions, and the folders that tools leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "lost+found")


def _list(folder: str) -> tuple[list[str], list[str]]:
    """The visible subfolders and image files of a folder, sorted."""
    folders, images = [], []
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if entry.is_dir():
                folders.append(entry.name)
            elif entry.name.lower().endswith(IMAGE_EXTENSIONS):
                images.append(entry.name)
    return sorted(folders), sorted(images)


def _walk(root: str, folder: str, depend_on: DependOn, above: tuple[str, ...]) -> Iterator[str]:
    """The images below root/folder, as paths from `root`. Links are followed, but not in loops."""
    path = f"{root}/{folder}"
    if (real := os.path.realpath(path)) in above:
        return
    depend_on(path)
    folders, images = _list(path)
    yield from (f"{folder}/{name}" for name in images)
    for name in folders:
        yield from _walk(root, f"{folder}/{name}", depend_on, (*above, real))


def _in_class_order(names: list[str]) -> list[str]:
    """By number if all the names are numbers (2 before 10), and otherwise as sorted text."""
    return sorted(names, key=int) if all(name.isdecimal() for name in names) else names


def _scan(root: str, depend_on: DependOn) -> Index:
    root = os.path.realpath(root)
    depend_on(root)
    folders, loose = _list(root)
    folders = _in_class_order(folders)
    files: list[str] = []
    starts = [0]
    for folder in folders:
        files += _walk(root, folder, depend_on, (root,))
        starts.append(len(files))
    if not files:  # No class folders: unlabelled images.
        files, folders, loose = loose, [], []
    arrays = Strings.pack("files", files)
    notes = {"folders": folders, "loose": len(loose), "digest": digest(*arrays.values())}
    return Index(arrays | {"starts": np.array(starts)}, notes)


def _choose_classes(root: str, folders: list[str], given: Sequence[str] | None) -> list[str]:
    if given is not None:
        classes, where = [str(name) for name in given], "the given classes"
        if isinstance(given, str | set) or len(set(classes)) < len(classes):
            raise ValueError("classes must be a list of different names, in the order of labels.")
    elif train := _train_beside(root, folders):
        classes, where = train[1], f"the classes of {train[0]}, which labels must agree with"
    else:
        names = {name.lower() for name in folders}
        if names & TRAIN and names & HELD_OUT and names <= TRAIN | HELD_OUT:
            raise ValueError(
                f"{root} holds the splits {folders}, not classes. Open one of them, or pass "
                f"classes={folders} if these really are classes."
            )
        return folders
    if unknown := sorted(set(folders) - set(classes)):
        raise ValueError(
            f"{root} has the folders {unknown[:10]}, which are not among {where}. Rename or "
            "remove them, or pass classes=[...] with every name, for all the splits."
        )
    return classes


def _train_beside(root: str, folders: list[str]) -> tuple[str, list[str]] | None:
    """The training folder beside `root` and its classes, if `root` is a split of the same data."""
    parent, name = os.path.split(root)
    if name.lower() in TRAIN:
        return None
    for spelling in (s for train in sorted(TRAIN) for s in (train, train.title(), train.upper())):
        if os.path.isdir(path := os.path.join(parent, spelling)):
            classes = _in_class_order(_list(path)[0])
            if classes and (name.lower() in HELD_OUT or set(classes) & set(folders)):
                return path, classes
    return None


def image_folder(
    root: str | os.PathLike[str], classes: Sequence[str] | None = None, *, exif: bool = True
) -> Dataset:
    """`image` and `label` from root/<class>/**/<file>; only `image` if there are no subfolders.

    A label is its folder's place in `classes`. By default these are the folders of `train`
    beside `root` if there is one, so that splits agree, and otherwise those of `root`.
    `exif=False` keeps images as stored, whatever their orientation tag says.
    """
    root = local_path(root, "image_folder")
    if not os.path.isdir(root):
        raise FileNotFoundError(f"{root} is not a folder.")
    return Dataset(ImageFolder(root, classes, exif))
