"""Images that a table or an annotation file names by path."""

import os
import re
from collections.abc import Callable, Iterable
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
    if storage.is_remote(root):
        location = image_url(root, path)
    else:
        location = None if storage.is_remote(path) else _on_disk(root, path, origin)
    if location is None:
        raise bad_sample(origin, "its image is a URL that is not under image_root")
    try:
        if kind == "image":
            return open_image_file(location, decoding, cache)
        return EncodedImage(storage.read_file(location), location, decoding, kind).pixels()
    except BadSampleError as error:
        raise BadSampleError(f"{origin}: {error}{_hint(root, path, location)}") from None


def image_url(root: str, path: str) -> str | None:
    """The URL that `path` stands for under a remote `root`, or None if it points elsewhere."""
    if storage.is_remote(path):
        # The data does not get to choose which hosts are contacted.
        if not path.startswith(prefix := f"{root.rstrip('/')}/"):
            return None
        path = path.removeprefix(prefix)
    return storage.join(root, _plain(path, lambda _: False))


def image_urls(root: str, paths: Iterable[str]) -> list[str]:
    """The files that `open_image_at` would download for these paths."""
    urls = (image_url(root, path) for path in paths) if storage.is_remote(root) else ()
    return [url for url in urls if url]


def _on_disk(root: str, path: str, origin: object) -> str:
    path = _plain(path, lambda name: os.path.exists(os.path.join(root, name)))
    if path.isascii() and path.lower().endswith(IMAGE_EXTENSIONS):
        return os.path.join(root, path)
    return _find(root, path, origin)


def _plain(path: str, exists: Callable[[str], bool]) -> str:
    """A path without a caption's number or Windows's backslashes, unless its file has them."""
    if "#" in path and (numbered := _NUMBERED.fullmatch(path)) and not exists(path):
        path = numbered[1]
    return path.replace("\\", "/") if "\\" in path and not exists(path) else path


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
    """What may be wrong with the arguments, if the image could not be opened."""
    path = _plain(path, lambda _: False)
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
