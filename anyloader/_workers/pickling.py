"""Pickling into shared memory, with large arrays left out of the pickle, and digests of pickles."""

import io
import mmap
import os
import pickle
import sys
import weakref
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import cloudpickle
import numpy as np
import xxhash

from anyloader._core.held_file import HeldFile
from anyloader._storage.mapping import reduce_view
from anyloader._workers.memory import Arena, address

# Smaller arrays are copied, so that keeping a batch's labels does not keep its images.
_SHARE_FROM_BYTES = 1 << 16
# A write through a mapping need not change the file's date, so such arrays are read up to here.
_READ_MAPPED_BYTES = 256 << 20

# Offsets and sizes in a shared file: of each large array, and last of the pickle itself.
Extents = list[tuple[int, int]]

# Put this last in what a `PipelinePickler` gets. A worker then names the classes met so far when it
# sends them back. Sent whole, a script's class would overwrite the trainer's with an older copy.
CLASSES_MET = object()
_classes_by_number: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()
_numbers_in_trainer: weakref.WeakKeyDictionary[type, int] = weakref.WeakKeyDictionary()


def _remember_numbers(classes: dict[int, type]) -> None:
    _numbers_in_trainer.update({kind: number for number, kind in classes.items()})


def _own_class(number: int) -> type:
    return _classes_by_number[number]


class Pickler(cloudpickle.Pickler):
    """Treats tensors as arrays, so that they too travel in shared memory."""

    _names_classes = True

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            if value.dtype.isbuiltin != 2:
                return NotImplemented
            # Such as bfloat16, which NumPy would copy into the pickle.
            return np.ndarray.view, (value.view(f"u{value.itemsize}"), value.dtype)
        if isinstance(value, type) and self._names_classes:
            if value in _numbers_in_trainer:
                return _own_class, (_numbers_in_trainer[value],)
            if _classes_by_number.get(id(value)) is value:  # The trainer pickles for itself.
                return _own_class, (id(value),)
        torch = sys.modules.get("torch")
        if torch and type(value) is torch.Tensor:
            try:
                return torch.from_numpy, (value.numpy(),)
            except (TypeError, RuntimeError):
                return NotImplemented
        return super().reducer_override(value)


class PipelinePickler(Pickler):
    """For what goes to the workers. A view of a memory-mapped file travels as its place there.

    Attributes:
        modules: The names of the modules whose classes and functions it has met.
    """

    _names_classes = False
    _names_indexes = True

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.modules: set[str] = set()
        self.mapped: list[np.ndarray] = []
        self._classes: dict[int, type] = {}

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, np.ndarray):
            return self._reduce_mapped(value)
        if value is CLASSES_MET:
            _classes_by_number.update(self._classes)
            return _remember_numbers, (self._classes,)
        if isinstance(value, type | FunctionType):
            self.modules.add(value.__module__)
            reduced = super().reducer_override(value)
            if isinstance(value, type) and reduced is not NotImplemented:
                self._classes[id(value)] = value
            return reduced
        if isinstance(value, ModuleType):
            self.modules.add(value.__name__)
        elif (flags := sys.modules.get("absl.flags")) and value is flags.FLAGS:
            return getattr, (flags, "FLAGS")  # It refuses pickling. Its values go as settings.
        return super().reducer_override(value)

    def _reduce_mapped(self, array: np.ndarray) -> Any:
        if array.nbytes < _SHARE_FROM_BYTES:
            return NotImplemented
        if self._names_indexes and (place := reduce_view(array)):
            return place
        root: Any = array
        while isinstance(root.base, np.ndarray):
            root = root.base
        is_shared = isinstance(root, np.memmap) and root.filename and root.mode != "c"
        if not is_shared or (file := _file_behind(root)) is None:
            return NotImplemented
        self.mapped.append(array)
        offset = root.offset + address(array) - address(root)
        return np.ndarray, (array.shape, array.dtype, file, offset, array.strides)


class PortablePickler(PipelinePickler):
    """For workers on other machines, which lack the indexes in the cache of this one."""

    _names_indexes = False


class _WholeFile:
    """Is unpickled as a read-only mapping of a file, one for all the arrays that lie in it."""

    def __init__(self, file: HeldFile) -> None:
        self.file = file

    def __reduce__(self) -> tuple[Any, ...]:
        return _map_again, (self.file,)


def _map_again(file: HeldFile) -> np.memmap:
    return np.memmap(file.name(), mode="r")


_files: weakref.WeakKeyDictionary[mmap.mmap, _WholeFile] = weakref.WeakKeyDictionary()


def _file_behind(root: np.memmap) -> _WholeFile | None:
    """The file that `root` maps, which need not be the one that has its name by now."""
    mapping: Any = root.base
    if mapping not in _files:
        name = str(root.filename)
        try:
            _files[mapping] = _WholeFile(HeldFile(name, _descriptor_behind(address(root))))
        except OSError:
            return None
    return _files[mapping]


def _descriptor_behind(start: int) -> str | None:
    """A path to the descriptor that Python keeps for the mapping at `start`. None off Linux."""
    if not (maps := Path("/proc/self/maps")).exists():
        return None
    for line in maps.read_bytes().splitlines():
        span, _, _, _, inode, *name = line.split(maxsplit=5)
        low, high = (int(each, 16) for each in span.split(b"-"))
        if low <= start < high:
            break
    found = {}
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            if [os.readlink(bytes(link))] == name:
                found[link.stat().st_ino] = str(link)
    if len(found) == 1:  # Overlay filesystems may number a file differently in the two places.
        return found.popitem()[1]
    if int(inode) in found:
        return found[int(inode)]
    raise FileNotFoundError("No open descriptor belongs to the mapping.")


def dump(value: Any, arena: Arena, kind: type[Pickler] = Pickler) -> Extents:
    """Pickle `value` into `arena`. Arrays that are already there are not copied."""
    extents: Extents = []

    def is_small(buffer: pickle.PickleBuffer) -> bool:
        if (raw := buffer.raw()).nbytes < _SHARE_FROM_BYTES:
            return True
        extents.append(arena.place(raw))
        return False

    stream = io.BytesIO()
    kind(stream, protocol=5, buffer_callback=is_small).dump(value)
    return [*extents, arena.place(stream.getbuffer())]


def load(memory: np.ndarray, extents: Extents, copy: bool = False) -> Any:
    """What `dump` wrote. Unless copied, its large arrays are views that keep `memory` alive."""
    *buffers, pickled = (memory[offset : offset + size] for offset, size in extents)
    return pickle.loads(pickled.data, buffers=[each.copy() if copy else each for each in buffers])


class _HashOnlyFile:
    """A file that keeps only the hash of what is written to it."""

    def __init__(self) -> None:
        self.hash = xxhash.xxh3_128()

    def write(self, data: Any) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)


def pickle_digest(
    value: Any, kind: type[PipelinePickler] = PipelinePickler
) -> tuple[bytes, frozenset[str]]:
    """A digest that changes whenever `value` does, and the modules that its code comes from.

    Contiguous arrays are hashed where they lie, so this needs next to no memory.
    """
    stream = _HashOnlyFile()
    pickler = kind(stream, protocol=5, buffer_callback=stream.write)
    pickler.dump(value)
    for array in pickler.mapped:
        if array.flags.writeable and array.nbytes <= _READ_MAPPED_BYTES:
            stream.write(np.ascontiguousarray(array).view(np.uint8))
    return stream.hash.digest(), frozenset(pickler.modules)
