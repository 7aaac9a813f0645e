"""A folder with one subfolder of images for each class."""

import glob
import os
import re
from collections.abc import Sequence
from typing import Unpack

from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._media.decoding import Decoding, ImageOptions
from anyloader._media.image import open_image_file
from anyloader._media.image_cache import ImageCache
from anyloader._sources.class_folders import ClassFolders, Media
from anyloader._sources.file_names import IMAGE_EXTENSIONS
from anyloader._sources.tables.finding import lists_images
from anyloader._sources.tables.table import table
from anyloader._storage.locations import local_path

_IMAGES = Media(
    "images",
    IMAGE_EXTENSIONS,
    re.compile(
        rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0|II\*\0|MM\0\*|\0\0\0\x0cjP"
        rb"|\xff\x4f\xff\x51|....ftyp(?:avi[fs]|hei[cx]|mif1)",
        re.DOTALL,
    ),
    (
        *(".jxl", ".jxr", ".qoi", ".tga", ".pcx", ".ico", ".psd", ".svg", ".eps", ".exr", ".hdr"),
        *(".pfm", ".pam", ".dds", ".sgi", ".xbm", ".dcm", ".dicom", ".nii", ".nii.gz", ".fits"),
        *(".svs", ".ndpi", ".dng", ".raw", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".sr2"),
        *(".raf", ".orf", ".rw2", ".pef", ".srw", ".x3f", ".3fr", ".iiq"),
    ),
)
# Hugging Face keeps the images in these. Any image file beside them only illustrates the dataset.
_HUB_FILES = ("dataset_dict.json", "data-*-of-*.arrow", "data/*-of-*.parquet")


class ImageFolder(ClassFolders):
    """The source of `image_folder`."""

    def __init__(
        self,
        root: str,
        classes: Sequence[str] | None,
        ignore: str | Sequence[str],
        decoding: Decoding,
    ) -> None:
        super().__init__(root, _IMAGES, classes, ignore)
        self.decoding = decoding

    def __repr__(self) -> str:
        return f"image_folder({self.root!r})"

    def __getitem__(self, index: int) -> Sample:
        return self.read_cached(index, None)

    def read_cached(self, index: int, cache: ImageCache | None) -> Sample:
        return self.labelled(index, image=open_image_file(self.locate(index), self.decoding, cache))

    def identity(self) -> str:
        return f"image_folder:{self._digest}"


def image_folder(
    root: str | os.PathLike[str],
    classes: Sequence[str] | None = None,
    *,
    ignore: str | Sequence[str] = (),
    **decoding: Unpack[ImageOptions],
) -> Dataset:
    """The images of a folder that has a subfolder for each class.

    Args:
        root: A local folder. A folder inside it that only wraps the data is passed through.
        classes: The name of each label, in order. By default these are the classes of the
            training split beside `root`, so that splits agree, or else its own, sorted.
        ignore: Glob patterns for files and folders to leave out. `"*.cr2"` matches at any depth,
            and `"/*.jpg"` only in `root` itself.
        **decoding: `exif`, `background`, `color` and `value_range`, as `open_image` describes them.

    Returns:
        A dataset with `image`, uint8 (H, W, 3), and `label`, int64. If there are no class
        folders, it has only `image`. A Hugging Face folder of Arrow or Parquet files, or with a
        `metadata.jsonl`, is opened by `table`, unless `classes` or `ignore` is given.

    Raises:
        ValueError: If the folders are splits, or an image has no class or cannot be decoded in
            its format. The message gives the argument that settles it.

    Examples:
        >>> data = al.image_folder("photos")
        >>> len(data), data.classes, data[0]["image"].shape
        (12, ['ant', 'bee', 'cat'], (40, 70, 3))
    """
    root = local_path(root, "image_folder")
    if not os.path.isdir(root):
        raise FileNotFoundError(f"{root} is not a folder.")
    may_hand_over = classes is None and not ignore
    if may_hand_over and any(glob.glob(each, root_dir=root) for each in _HUB_FILES):
        return table(root, **decoding)
    try:
        source = ImageFolder(root, classes, ignore, Decoding.of(decoding))
    except ValueError:
        if may_hand_over and _has_metadata(root):  # The metadata says what its folders are.
            return table(root, **decoding)
        raise
    folders = root, source.root, os.path.dirname(source.locate(0))
    has_classes = len(source.classes or ()) > 1
    described = next(filter(_has_metadata, folders[: 2 if has_classes else 3]), None)
    if not (may_hand_over and described):
        return Dataset(source)
    data = table(described, **decoding)
    if has_classes or len(data) < len(source):
        doubt = "class folders" if has_classes else "images that it does not list"
        raise ValueError(
            f"{described} has a Hugging Face metadata file, and also {doubt}. Open it with "
            "table() to follow the metadata, or pass ignore='metadata.*' to follow the folders."
        )
    return data


def _has_metadata(folder: str) -> bool:
    """Whether a folder has the metadata file of a Hugging Face image folder."""
    paths = (f"{folder}/metadata.{form}" for form in ("jsonl", "csv", "parquet"))
    return any(os.path.isfile(path) and lists_images(path) for path in paths)
