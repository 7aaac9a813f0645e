"""Images that a table or an annotation file names by path."""

import os

from anyloader.errors import BadSampleError, bad_sample
from anyloader.media.image import open_image
from anyloader.media.pixels import Pixels
from anyloader.storage import read_file


def as_root(given: str | os.PathLike[str]) -> str:
    """An `image_root` that still holds in a worker with another working directory."""
    if "://" in (root := os.fspath(given)):
        return root
    if not os.path.isdir(root := os.path.abspath(os.path.expanduser(root))):
        raise FileNotFoundError(f"The image_root {root} is not a folder.")
    return root


def open_image_at(root: str, path: str, origin: object, exif: bool) -> Pixels:
    """The image at `path` from `root`. `origin` is the record that names it."""
    is_remote = "://" in root
    if "://" in path and not (is_remote and path.startswith(f"{root.rstrip('/')}/")):
        # The data does not get to choose which hosts are contacted.
        raise bad_sample(origin, "its image is a URL that is not under image_root")
    if "://" not in path:
        if "\\" in path and (is_remote or not os.path.exists(os.path.join(root, path))):
            path = path.replace("\\", "/")  # Written on Windows.
        path = os.path.join(root, path.lstrip("/") if is_remote else path)
    try:
        return open_image(read_file(path), path, exif)
    except BadSampleError as error:
        hint = (
            "" if is_remote or os.path.exists(path) else f" Paths start from image_root={root!r}."
        )
        raise BadSampleError(f"{origin}: {error}{hint}") from None
