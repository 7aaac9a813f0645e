"""Indexes: flat arrays that are cached outside the data, written atomically, rebuilt when stale."""

import json
import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from anyloader.files import atomic_write, cache_dir, file_lock
from anyloader.sources.source import digest
from anyloader.storage import stamp

_MAGIC = b"anyloader index 1\n"
_ALIGNMENT = 64
# A file changed twice within one tick of its filesystem's clock can keep its timestamp.
_TICK_SECONDS = 2.0
# Indexes that are built faster than this are not worth a file.
_WORTH_SECONDS = 0.02
# A new index gets a new name: the workers of a job that is running open the old one by its own.
_VERSIONS_KEPT = 4

logger = logging.getLogger("anyloader")


@dataclass(frozen=True)
class Index:
    arrays: dict[str, np.ndarray]
    notes: dict[str, Any] = field(default_factory=dict)  # Small JSON values.


class Strings:
    """Many strings in two flat arrays, which workers share instead of copying."""

    def __init__(self, index: Index, name: str) -> None:
        self.data, self.ends = index.arrays[f"{name}.data"], index.arrays[f"{name}.ends"]

    @staticmethod
    def pack(name: str, strings: Iterable[str]) -> dict[str, np.ndarray]:
        """The arrays to put in an index."""
        data, ends = bytearray(), [0]
        for string in strings:
            data += string.encode(errors="surrogatepass")
            ends.append(len(data))
        return {f"{name}.data": np.frombuffer(data, np.uint8), f"{name}.ends": np.array(ends)}

    def __len__(self) -> int:
        return len(self.ends) - 1

    def __getitem__(self, number: int) -> str:
        start, stop = self.ends[number : number + 2].tolist()
        return str(self.data[start:stop].data, errors="surrogatepass")

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


Watch = Callable[[str], None]


def cached_index(kind: str, key: Any, build: Callable[[Watch], Index]) -> Index:
    """The index that `build(watch)` makes, from the cache if it is still fresh.

    `key` holds whatever the result depends on, absolute paths included; `kind` should end in a
    version. `build` calls `watch(path)` before it reads a file or lists a folder, and the index
    is stale once any of those changes. Of several processes, one builds and the others wait.
    """
    folder = cache_dir() / "indexes" / f"{kind}-{digest(key)}"
    if index := _read_if_fresh(folder):
        return index
    with ExitStack() as stack:
        with suppress(OSError):  # Without a usable cache, every process builds its own.
            stack.enter_context(file_lock(folder / "lock"))
        if index := _read_if_fresh(folder):
            return index
        stamps: dict[str, tuple[int, int, int]] = {}
        started = time.time()
        index = build(lambda watched: stamps.__setitem__(watched, stamp(watched)))
        settled = all(abs(started - s[0] / 1e9) > _TICK_SECONDS for s in stamps.values())
        if not settled or time.time() - started < _WORTH_SECONDS:
            return index
        watched = Strings.pack("watched", stamps) | {
            "stamps": np.array([*stamps.values()], np.int64)
        }
        try:
            write_index(
                folder / f"{time.time_ns()}.index", Index(index.arrays | watched, index.notes)
            )
            for old in sorted(folder.glob("*.index"))[:-_VERSIONS_KEPT]:
                old.unlink()
        except OSError as error:
            logger.warning("The index was not cached (%s). Set ANYLOADER_CACHE.", error)
        return _read_if_fresh(folder) or index


def _read_if_fresh(folder: Path) -> Index | None:
    try:
        index = read_index(max(folder.glob("*.index")))
        stamps = zip(Strings(index, "watched"), index.arrays["stamps"].tolist(), strict=True)
        return index if all(list(stamp(name)) == old for name, old in stamps) else None
    except (OSError, ValueError, KeyError):
        return None


def write_index(path: Path, index: Index) -> None:
    """One file: a magic line, a line of JSON, then each array's bytes at an aligned offset."""
    layout, size = {}, 0
    for name, array in index.arrays.items():
        layout[name] = (array.dtype.str, array.shape, size)
        size += _aligned(array.nbytes)
    head = _MAGIC + json.dumps({"arrays": layout, "size": size, "notes": index.notes}).encode()
    with atomic_write(path) as file:
        file.write((head + b"\n").ljust(_aligned(len(head) + 1)))
        for array in index.arrays.values():
            file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
            file.write(bytes(_aligned(array.nbytes) - array.nbytes))


def read_index(path: Path) -> Index:
    """Map an index into memory. A damaged one raises ValueError."""
    with open(path, "rb") as file:
        if file.read(len(_MAGIC)) != _MAGIC:
            raise ValueError(f"{path} is not an index that this version of anyloader can read.")
        line = file.readline()
        whole = np.memmap(file, mode="r")
    try:
        head, start = json.loads(line), _aligned(len(_MAGIC) + len(line))
        if len(whole) != start + head["size"]:
            raise ValueError("its size is wrong")
        arrays = {
            name: np.ndarray(shape, _plain_dtype(dtype), whole, start + offset)
            for name, (dtype, shape, offset) in head["arrays"].items()
        }
        return Index(arrays, head["notes"])
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: {error}.") from None


def _plain_dtype(name: str) -> np.dtype:
    if (dtype := np.dtype(name)).hasobject:
        raise ValueError("it holds objects")
    return dtype


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
