"""Indexes: flat arrays that are cached outside the data, written atomically, rebuilt when stale."""

import json
import logging
import re
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from anyloader import _storage as storage
from anyloader._core.digest import digest
from anyloader._storage import Stamp
from anyloader._storage.files import atomic_write, cache_dir, file_lock, is_settled
from anyloader._storage.mapping import MappedFile, remove_unless_mapped

_MAGIC = b"anyloader index 1\n"
_LINE = re.compile(rb".*+\n")
_ALIGNMENT = 64
# Indexes that are built faster than this are not worth a file.
_WORTH_SECONDS = 0.02
# A new index gets a new name: the workers of a job that is running open the old one by its own.
_VERSIONS_KEPT = 4
_MAX_HEAD_BYTES = 256 << 20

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

    def holds(self, text: str) -> bool:
        """Whether the strings, joined together, contain `text`."""
        return re.search(re.escape(text.encode()), self.data.data) is not None

    def __iter__(self) -> Iterator[str]:
        return map(self.__getitem__, range(len(self)))


DependOn = Callable[[str], None]


def cached_index(
    kind: str,
    key: Any,
    build: Callable[[DependOn], Index],
    known: Mapping[str, Stamp] | None = None,
) -> Index:
    """The index that `build(depend_on)` makes, from the cache if it is still fresh.

    `key` holds whatever the result depends on, absolute paths included; `kind` should end in a
    version. `build` calls `depend_on(path)` before it reads a file or lists a folder, and the index
    is stale once any of those changes. Of several processes, one builds and the others wait.
    `known` has stamps that the caller has just taken. Their files count as watched.
    """
    known = known or {}
    folder = cache_dir() / "indexes" / f"{kind}-{digest(key)}"
    if index := _read_if_fresh(folder, known):
        return index
    with ExitStack() as stack:
        with suppress(OSError):  # Without a usable cache, every process builds its own.
            stack.enter_context(file_lock(folder / "lock"))
        if index := _read_if_fresh(folder, known):
            return index
        stamps = dict(known)
        settled = all(is_settled(each.date) for each in stamps.values())

        def depend_on(location: str) -> None:
            nonlocal settled
            stamps[location] = storage.stamp(location)
            settled &= is_settled(stamps[location].date)

        started = time.time()
        index = build(depend_on)
        if not settled or time.time() - started < _WORTH_SECONDS:
            return index
        watched = Strings.pack("watched", stamps) | {
            "stamps": np.array([*stamps.values()], np.int64)
        }
        try:
            for left in folder.glob(".*.partial"):  # By a builder that was killed.
                left.unlink()
            write_index(
                folder / f"{time.time_ns()}.index", Index(index.arrays | watched, index.notes)
            )
            for old in sorted(folder.glob("*.index"))[:-_VERSIONS_KEPT]:
                remove_unless_mapped(old)
        except OSError as error:
            logger.warning("The index was not cached (%s). Set ANYLOADER_CACHE.", error)
        return _read_if_fresh(folder, stamps) or index


def _read_if_fresh(folder: Path, known: Mapping[str, Stamp]) -> Index | None:
    try:
        index = read_index(max(folder.glob("*.index")), cached=True)
        watched = list(Strings(index, "watched"))
        unknown = [name for name in watched if name not in known]
        now = {**known, **dict(zip(unknown, storage.stamps(unknown), strict=True))}
        fresh = [list(now[name]) for name in watched] == index.arrays["stamps"].tolist()
        return index if fresh else None
    except (OSError, ValueError, KeyError):
        return None


def write_index(path: Path, index: Index) -> None:
    """One file: a magic line, a line of JSON and its CRC-32, then each array's aligned bytes."""
    layout, pieces, size, checksum = {}, [], 0, 0
    for name, array in index.arrays.items():
        layout[name] = (array.dtype.str, array.shape, size)
        size += _aligned(array.nbytes)
        data = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
        pieces += [data, memoryview(bytes(_aligned(array.nbytes) - array.nbytes))]
    for piece in pieces:
        checksum = zlib.crc32(piece, checksum)
    line = json.dumps({"arrays": layout, "size": size, "crc": checksum, "notes": index.notes})
    head = b"%b%b %08x\n" % (_MAGIC, line.encode(), zlib.crc32(line.encode()))
    with atomic_write(path) as file:
        file.write(head.ljust(_aligned(len(head))))
        file.writelines(pieces)


def read_index(path: Path, *, shown: str | None = None, cached: bool = False) -> Index:
    """Map an index into memory. A damaged one raises ValueError, which calls it `shown`.

    Every byte is checked. For a `cached` one, that is remembered (see `MappedFile.passes`).
    """
    called = shown or path
    whole = np.asarray(mapped := MappedFile(path, pin=cached))
    if whole[: len(_MAGIC)].tobytes() != _MAGIC:
        raise ValueError(f"{called} is not an index that this version of anyloader can read.")
    found = _LINE.match(whole.data, len(_MAGIC), _MAX_HEAD_BYTES)
    line = found[0] if found else b""

    def is_whole(file: np.ndarray) -> bool:
        return zlib.crc32(file[start:].data) == head["crc"]

    try:
        text, _, checksum = line.rpartition(b" ")
        if checksum != b"%08x\n" % zlib.crc32(text):
            raise ValueError("the checksum of its header is wrong")
        head, start = json.loads(text), _aligned(len(_MAGIC) + len(line))
        if len(whole) != start + head["size"]:
            raise ValueError("its size is wrong")
        if not (mapped.passes(is_whole) if cached else is_whole(whole)):
            raise ValueError("the checksum of its arrays is wrong")
        arrays = {
            name: np.ndarray(shape, _plain_dtype(dtype), whole, start + offset)
            for name, (dtype, shape, offset) in head["arrays"].items()
        }
        return Index(arrays, head["notes"])
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise ValueError(f"{called} is damaged: {error}.") from None


def _plain_dtype(name: str) -> np.dtype:
    if (dtype := np.dtype(name)).hasobject:
        raise ValueError("it holds objects")
    return dtype


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT
