"""Images that a table or an annotation file names by path."""

import os

from anyloader import storage
from anyloader.core.errors import BadSampleError, bad_sample
from anyloader.media.image import open_image_file
from anyloader.media.image_cache import ImageCache
from anyloader.media.pixels import Pixels


def as_root(given: str | os.PathLike[str]) -> str:
    """An `image_root` that still holds in a worker with another working directory."""
    root = storage.resolve(given)
    if not storage.is_remote(root) and not os.path.isdir(root):
        raise FileNotFoundError(f"The image_root {root} is not a folder.")
    return root


def open_image_at(
    root: str, path: str, origin: object, exif: bool, cache: ImageCache | None
) -> Pixels:
    """The image at `path` from `root`. `origin` is the record that names it."""
    is_remote = storage.is_remote(root)
    if storage.is_remote(path):
        # The data does not get to choose which hosts are contacted.
        if not is_remote or not path.startswith(prefix := f"{root.rstrip('/')}/"):
            raise bad_sample(origin, "its image is a URL that is not under image_root")
        path = path.removeprefix(prefix)
    if "\\" in path and (is_remote or not os.path.exists(os.path.join(root, path))):
        path = path.replace("\\", "/")  # Written on Windows.
    location = storage.join(root, path)
    try:
        return open_image_file(location, exif, cache)
    except BadSampleError as error:
        found = is_remote or os.path.exists(location)
        hint = "" if found else f" Paths start from image_root={root!r}."
        raise BadSampleError(f"{origin}: {error}{hint}") from None
