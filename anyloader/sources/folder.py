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
from anyloader.sources.classes import Training, checked_classes, in_class_order, number_classes
from anyloader.sources.splits import HELD_OUT, TRAIN, training_beside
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
        self.labels: np.ndarray | None = None
        if folders:
            if classes is None:
                _refuse_splits(root, folders)
            given, candidates = checked_classes(classes), _training_folders(root)
            self.classes, labels = number_classes(folders, given, candidates, lambda _: root)
            self.labels = np.repeat(labels, counts)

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


def _scan(root: str, depend_on: DependOn) -> Index:
    root = os.path.realpath(root)
    depend_on(root)
    folders, loose = _list(root)
    folders = in_class_order(folders)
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


def _refuse_splits(root: str, folders: list[str]) -> None:
    names = {name.lower() for name in folders}
    if names & TRAIN and names & HELD_OUT and names <= TRAIN | HELD_OUT:
        raise ValueError(
            f"{root} holds the splits {folders}, not classes. Open one of them, or pass "
            f"classes={folders} if these really are classes."
        )


def _training_folders(root: str) -> Iterator[Training]:
    for path, is_certain in training_beside(root):
        if os.path.isdir(path):
            yield Training(path, in_class_order(_list(path)[0]), is_certain)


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
