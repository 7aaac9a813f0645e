"""LMDB files as VirTex writes them: a pickled (image_id, image, captions) under "0", "1", ..."""

import os
import threading
import weakref
from typing import Any, Unpack

import numpy as np

from anyloader._core.digest import digest
from anyloader._core.errors import bad_sample, needs_extra
from anyloader._core.held_file import HeldFile
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._media.decoding import Decoding, ImageOptions
from anyloader._media.image import EncodedImage
from anyloader._sources.unpickle import loads_plain
from anyloader._storage import MAX_RECORD_BYTES
from anyloader._storage.locations import local_path

_IDENTITY_RECORDS = 8


class _Handle:
    """A read-only environment. LMDB allows a process one for each file, and none across a fork."""

    def __init__(self, file: HeldFile) -> None:
        path = file.path
        with needs_extra("lmdb"):
            import lmdb as library
        self.owner = os.getpid()
        self.errors = library.Error
        try:
            self.environment = library.open(
                file.name(), subdir=False, readonly=True, lock=False, readahead=False
            )
        except library.Error as error:
            raise ValueError(
                f"{path} cannot be opened as an LMDB file ({error}). If your own code has it open, "
                "close it first."
            ) from None
        # LMDB maps the file, so reading past its end would kill the process.
        pages = self.environment.info()["last_pgno"] + 1
        if os.path.getsize(file.name()) < pages * self.environment.stat()["psize"]:
            self.environment.close()
            raise ValueError(f"{path} is cut short. Copy or write it again.")


_handles: weakref.WeakValueDictionary[tuple[int, int], _Handle] = weakref.WeakValueDictionary()
_handles_lock = threading.Lock()


def _shared_handle(file: HeldFile) -> _Handle:
    status = os.stat(file.name())
    key = status.st_dev, status.st_ino
    with _handles_lock:
        handle = _handles.get(key)
        if handle is None or handle.owner != os.getpid():
            if handle is not None:
                handle.environment.close()
            handle = _handles[key] = _Handle(file)
        return handle


class Lmdb(BuiltInSource):
    def __init__(self, path: str, decoding: Decoding) -> None:
        self.decoding = decoding
        self.path, self._file = path, HeldFile(path)
        self._handle: _Handle | None = None
        self._size = self._open().environment.stat()["entries"]
        if not self._size or self._read(0) is None or self._read(self._size - 1) is None:
            raise ValueError(
                f"{path} has {self._size} entries, which are not under the keys b'0', b'1', ... "
                "with no others. For another layout, write a class that reads it and use wrap()."
            )

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"lmdb({self.path!r})"

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_handle": None}

    def __getitem__(self, index: int) -> Sample:
        origin = self.locate(index)
        if (data := self._read(index)) is None:
            raise bad_sample(origin, "there is no such key")
        match loads_plain(data, origin):
            case (int() | np.integer() | str() as image_id, image, [*captions]) if all(
                isinstance(caption, str) for caption in captions
            ):
                return {
                    "image": _image(image, origin, self.decoding),
                    "image_id": image_id if isinstance(image_id, str) else int(image_id),
                    "captions": captions,
                }
        raise bad_sample(origin, "the record is not (image_id, image, list of captions)")

    def locate(self, index: int) -> str:
        return f"{self.path}, key {index}"

    def identity(self) -> str:
        """From some evenly spread records, so that a huge file costs nothing."""
        rows = range(0, self._size, self._size // _IDENTITY_RECORDS + 1)
        records = (np.frombuffer(self._read(row) or b"", np.uint8) for row in rows)
        return f"lmdb:{digest(*records)}"

    def _open(self) -> _Handle:
        if self._handle is None or self._handle.owner != os.getpid():
            self._handle = _shared_handle(self._file)
        return self._handle

    def _read(self, index: int) -> bytes | None:
        handle = self._open()
        try:
            with handle.environment.begin(buffers=True) as transaction:
                if (value := transaction.get(b"%d" % index)) is None:
                    return None
                if len(value) <= MAX_RECORD_BYTES:
                    return bytes(value)
                problem: object = f"the record is over the limit of {MAX_RECORD_BYTES:,} bytes"
        except handle.errors as error:
            problem = error
        raise bad_sample(self.locate(index), problem)


def _image(image: Any, origin: str, decoding: Decoding) -> Any:
    if isinstance(image, bytes):
        return EncodedImage(image, origin, decoding).pixels()
    if isinstance(image, np.ndarray) and image.dtype == np.uint8 and image.size:
        if image.ndim == 2:
            return np.repeat(image[..., None], 3, axis=2)
        if image.shape[2:] == (3,):
            return image
    raise bad_sample(origin, "the image is neither a uint8 array (H, W, 3) nor an image file")


def lmdb(
    path: str | os.PathLike[str],
    percentage: float = 100,
    seed: int = 0,
    **decoding: Unpack[ImageOptions],
) -> Dataset:
    """Open an LMDB file as VirTex writes it. Its pickles are read as data, and cannot run code.

    Args:
        path: The file, or a folder with a `data.mdb`. Under the keys b"0", b"1" and so on it holds
            a pickled (image_id, image, captions), whose image is an array or an image file's bytes.
        percentage: The share of the records to keep, rounded down.
        seed: Chooses that share at random.
        **decoding: For image files, the options that `open_image` describes.

    Returns:
        A dataset with `image`, uint8 (H, W, 3), `image_id`, and `captions`, a list of strings.

    Examples:
        >>> al.lmdb("serialized_train.lmdb")[0]["captions"]
        ['a dog']
    """
    if not 0 < percentage <= 100:
        raise ValueError(f"percentage must be above 0 and at most 100, not {percentage!r}.")
    path = local_path(path, "lmdb")
    if os.path.isdir(path):
        path = os.path.join(path, "data.mdb")
    data = Dataset(Lmdb(path, Decoding.of(decoding)))
    return data if percentage == 100 else data.subset(fraction=percentage / 100, seed=seed)
