"""Images that a table or an annotation file names by path."""

import os
import re
from contextlib import suppress
from itertools import islice

from anyloader import _storage as storage
from anyloader._core.errors import BadSampleError, PipelineError, bad_sample
from anyloader._core.kinds import Kind
from anyloader._media.decoding import Decoding
from anyloader._media.image import EncodedImage, open_image_file
from anyloader._media.image_cache import ImageCache
from anyloader._media.pixels import Pixels
from anyloader._sources.file_names import IMAGE_EXTENSIONS, unicode_forms

_ENDINGS = [form for each in IMAGE_EXTENSIONS for form in (each, each.upper())]
# Flickr8k and Flickr30k name the captions of an image as a.jpg#0, a.jpg#1 and so on.
_NUMBERED = re.compile(r"(.*\.jpe?g)#\d+", re.IGNORECASE)
_LISTED = 100  # How many of a folder's entries are searched for a hint.


def as_root(given: str | os.PathLike[str]) -> str:
    """An `image_root` that still holds in a worker with another working directory."""
    root = storage.resolve(given)
    if not storage.is_remote(root) and not os.path.isdir(root):
        raise FileNotFoundError(f"The image_root {root} is not a folder.")
    return root


def open_image_at(
    root: str,
    path: str,
    origin: object,
    decoding: Decoding,
    cache: ImageCache | None,
    kind: Kind | None = "image",
) -> Pixels:
    """The image at `path` from `root`, decoded as `kind`. `origin` is the record that names it.

    On a disk, the path may lack its ending, or be in another Unicode form than the file's name.
    """
    is_remote = storage.is_remote(root)
    if storage.is_remote(path):
        # The data does not get to choose which hosts are contacted.
        if not is_remote or not path.startswith(prefix := f"{root.rstrip('/')}/"):
            raise bad_sample(origin, "its image is a URL that is not under image_root")
        path = path.removeprefix(prefix)
    numbered = "#" in path and _NUMBERED.fullmatch(path)
    if numbered and (is_remote or not os.path.exists(os.path.join(root, path))):
        path = numbered[1]
    if "\\" in path and (is_remote or not os.path.exists(os.path.join(root, path))):
        path = path.replace("\\", "/")  # Written on Windows.
    location = storage.join(root, path)
    if not is_remote and not (path.isascii() and path.lower().endswith(IMAGE_EXTENSIONS)):
        location = _find(root, path, origin)
    try:
        if kind == "image":
            return open_image_file(location, decoding, cache)
        return EncodedImage(storage.read_file(location), location, decoding, kind).pixels()
    except BadSampleError as error:
        raise BadSampleError(f"{origin}: {error}{_hint(root, path, location)}") from None


def _find(root: str, path: str, origin: object) -> str:
    """The one local file that `path` stands for, or else just the two joined."""
    places = [os.path.join(root, form) for form in unicode_forms(path)]
    if found := next(filter(os.path.isfile, places), None):
        return found
    # A filesystem that ignores letter case finds one file under two endings.
    files = {
        ending.lower(): place + ending
        for place in places
        for ending in _ENDINGS
        if os.access(place + ending, os.F_OK)
    }
    if len(files) > 1:
        raise PipelineError(
            f"{origin}: {path!r} could be any of {sorted(files.values())}. Say which, as with "
            f"image_suffix={min(files)!r}."
        )
    return next(iter(files.values()), places[0])


def _hint(root: str, path: str, location: str) -> str:
    if storage.is_remote(root):
        is_id = not path.lower().endswith(IMAGE_EXTENSIONS)
        return ' If the table holds ids, pass their ending, as with image_suffix=".jpg".' * is_id
    if os.path.exists(location):
        return ""
    with suppress(OSError, PipelineError), os.scandir(root) as entries:
        for entry in islice(entries, _LISTED):
            if entry.is_dir() and os.path.isfile(_find(entry.path, path, "")):
                return f" There is such a file in {entry.name!r}: pass image_root={entry.path!r}."
    return f" Paths start from image_root={root!r}."
