"""Random access to one column of some Parquet row groups, which are decoded only once.

Images and other large values are found once, and then read from the file itself. Anything else
is kept decoded: in memory for a small dataset, and otherwise in mapped files in the cache, which
a host's processes share.
"""

import errno
import logging
import os
import shutil
import threading
import zlib
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from itertools import chain
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from anyloader.core.digest import digest
from anyloader.core.errors import bad_sample
from anyloader.sources.pieces import Pieces
from anyloader.storage import Range, Stamp, is_remote, open_file, read_range, stamp
from anyloader.storage.files import atomic_write, cache_dir, file_lock
from anyloader.storage.retries import changed

RUN_BYTES = 1 << 25
_STEP_BYTES, _STEP_ROWS = 1 << 22, 4096  # Decoded at a time.
_LARGE_VALUE_BYTES = 1024
_MEMORY_BYTES = 1 << 28  # For each process.
_OPEN_RUNS = 16_384  # Linux allows a process 65,530 mappings.
_DISK_SHARE = 0.5  # Of what is free, the cache's own files counted as free.
_PLACES = "anyloader places"

logger = logging.getLogger("anyloader")


class Run(NamedTuple):
    location: str
    stamp: Stamp
    footer: int  # Its checksum.
    column: str  # With a dot for a member of a struct.
    groups: range
    on_disk: bool


class Values:
    """A run's rows."""

    def __init__(self, run: Run, batches: list[pa.RecordBatch], in_memory: bool) -> None:
        self._run = run
        self._chunks = [batch.column(0) for batch in batches]
        self._pieces = Pieces(map(len, self._chunks))
        self._in_place = batches[0].schema.names == [_PLACES]
        self.memory = sum(batch.nbytes for batch in batches) if in_memory else 0
        kind = self._chunks[0].type
        self._arrays = [_view(chunk) for chunk in self._chunks]
        listed = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        self._vectors = listed and dtype_of(kind.value_type) is not None

    def one(self, row: int) -> Any:
        number, row = self._pieces.find(row)
        scalar = self._chunks[number][row]
        if self._in_place and scalar.is_valid:
            return self._fetch(scalar.as_py())
        if self._vectors and scalar.is_valid and (vector := _view(scalar.values)) is not None:
            return vector
        return scalar.as_py()

    def ranges(self, row: int) -> list[Range]:
        """What `one` will read from the file."""
        number, row = self._pieces.find(row)
        place = self._in_place and self._chunks[number][row].as_py()
        return [(self._run.location, place[0], place[1], self._run.stamp)] if place else []

    def many(self, rows: np.ndarray) -> list[Any]:
        """One column, as `Pieces.gather` wants it."""
        if self._in_place or self._vectors:
            return [[self.one(row) for row in rows.tolist()]]
        return self._pieces.gather(rows, self._take)

    def _take(self, number: int, rows: np.ndarray) -> list[Any]:
        if (array := self._arrays[number]) is not None:
            return [array[rows]]
        chunk = self._chunks[number]
        if len(rows) < 16:
            return [[chunk[row].as_py() for row in rows.tolist()]]
        return [chunk.take(_from_numpy(rows)).to_pylist()]

    def _fetch(self, numbers: list[int]) -> bytes:
        from anyloader.sources.tables.parquet_pages import ValueExtent

        place, run = ValueExtent(*numbers), self._run
        _check_unchanged(run)
        stored = read_range(run.location, place.offset, place.size, run.stamp)
        with as_damage(run.location):
            return place.value(stored)


def dtype_of(kind: pa.DataType) -> np.dtype | None:
    """The dtype for one of Arrow's types of number."""
    if pa.types.is_floating(kind):
        return np.dtype(f"float{kind.bit_width}")
    return np.dtype(str(kind)) if pa.types.is_integer(kind) else None


# Arrow's own conversions to and from NumPy import pandas, where that is installed.
def _view(array: pa.Array) -> np.ndarray | None:
    if (dtype := dtype_of(array.type)) is None or array.null_count:
        return None
    data = array.buffers()[1] or b""
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)


def _from_numpy(numbers: np.ndarray) -> pa.Array:
    buffer = pa.py_buffer(np.ascontiguousarray(numbers, np.int64))
    return pa.Array.from_buffers(pa.int64(), numbers.size, [None, buffer])


@contextmanager
def as_damage(origin: str) -> Iterator[None]:
    """Arrow's complaints as a bad sample. It passes on those of the storage as they are."""
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        is_arrows = isinstance(error, pa.ArrowException) or (
            type(error) is OSError and error.errno is None
        )
        if not is_arrows or isinstance(error, MemoryError):
            raise
        raise bad_sample(origin, f"this is damaged or not Parquet ({error})") from None


_open: OrderedDict[Run, Values] = OrderedDict()
_open_lock = threading.Lock()


def values_of(run: Run) -> Values:
    with _open_lock:
        if (values := _open.get(run)) is not None:
            _open.move_to_end(run)
            return values
        values = _open[run] = _load(run)
        excess = sum(each.memory for each in _open.values()) - _MEMORY_BYTES if values.memory else 0
        while len(_open) > _OPEN_RUNS or (excess > 0 and len(_open) > 1):
            excess -= _open.popitem(last=False)[1].memory
        return values


def _load(run: Run) -> Values:
    if run.on_disk:
        path = cache_dir() / "parquet1" / f"{digest(run)}.arrows"
        try:
            if not (batches := _map(path)):
                with file_lock(path.with_suffix(".lock")):
                    batches = _map(path) or _store(run, path)
            if batches:
                return Values(run, batches, in_memory=False)
        except OSError as error:
            if not _is_about(error, path):
                raise
            _warn_once(f"Parquet is not cached ({error.strerror}), so shuffling it may be slow.")
    return Values(run, list(_decode(run)), in_memory=True)


def _is_about(error: OSError, path: Path) -> bool:
    """Whether this is the cache's trouble, and not the data's."""
    if error.filename is None:
        return error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return path.is_relative_to(error.filename) or Path(error.filename).parent == path.parent


@lru_cache
def _warn_once(message: str) -> None:
    logger.warning("%s Set ANYLOADER_CACHE.", message)


def _map(path: Path) -> list[pa.RecordBatch] | None:
    """A cached run, unless it is missing or cut short. It holds no descriptor."""
    with suppress(OSError, pa.ArrowException), pa.memory_map(str(path)) as file:
        buffer = file.read_buffer()
        if buffer.size > 8 and buffer[-8:].to_pybytes() == b"\xff\xff\xff\xff\0\0\0\0":
            return list(pa.ipc.open_stream(buffer))
    return None


def _store(run: Run, path: Path) -> list[pa.RecordBatch] | None:
    batches = _decode(run)
    first = next(batches)
    with atomic_write(path) as file, pa.ipc.new_stream(file, first.schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)
    found = _map(path)
    if first.schema.names != [_PLACES]:
        _trim(path.parent)
    return found


def _trim(folder: Path) -> None:
    """Remove the oldest files while there are too many. Those in use stay mapped."""
    files = []
    for entry in os.scandir(folder):
        with suppress(FileNotFoundError):
            if not entry.name.endswith(".lock"):
                files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    used = sum(size for _, size, _ in files)
    excess = used - _DISK_SHARE * (used + shutil.disk_usage(folder).free)
    for _, size, path in sorted(files):
        if excess > 0 and path.endswith(".arrows"):
            Path(path).unlink(missing_ok=True)
            excess -= size


def footer_checksum(file: BinaryIO) -> int:
    end = file.seek(-8, os.SEEK_END)
    size = min(int.from_bytes(file.read(4), "little"), end)
    file.seek(end - size)
    return zlib.crc32(file.read(size))


def _check_unchanged(run: Run) -> None:
    """Another file under the same name would give other rows. Remote reads check themselves."""
    if is_remote(run.location) or (now := stamp(run.location)) == run.stamp:
        return
    if now.size != run.stamp.size or _footer_of(run.location, now) != run.footer:
        raise changed(run.location)


@cache
def _footer_of(location: str, version: Stamp) -> int:
    with open_file(location) as file:
        return footer_checksum(file)


@lru_cache(maxsize=8)
def _metadata(location: str, version: Stamp, footer: int) -> pq.FileMetaData:
    with open_file(location, version) as file:
        return pq.read_metadata(file)


def leaves_of(metadata: pq.FileMetaData, column: str) -> list[int]:
    """The numbers of the stored columns that make up `column`."""
    paths = [metadata.schema.column(number).path for number in range(metadata.num_columns)]
    exact = [number for number, path in enumerate(paths) if path == column]
    return exact or [number for number, path in enumerate(paths) if path.startswith(f"{column}.")]


def _decode(run: Run) -> Iterator[pa.RecordBatch]:
    _check_unchanged(run)
    origin = f"{run.location}, row groups {run.groups[0]} to {run.groups[-1]}"
    with as_damage(origin), open_file(run.location, run.stamp) as file:
        metadata = _metadata(run.location, run.stamp, run.footer)
        reader = pq.ParquetFile(
            file,
            metadata=metadata,
            buffer_size=1 << 20,
            pre_buffer=False,
            page_checksum_verification=True,
        )
        if run.on_disk and (places := _places(run, reader, file)) is not None:
            yield pa.record_batch([places], [_PLACES])
            return
        pending: list[pa.Array] = []
        size = 0
        for array in _arrays(run, reader, run.groups):
            if size > RUN_BYTES:
                yield pa.record_batch([pa.concat_arrays(pending)], ["values"])
                pending, size = [], 0
            pending.append(array)
            size += array.nbytes
        yield pa.record_batch([pa.concat_arrays(pending)], ["values"])


def _bytes_per_row(run: Run, metadata: pq.FileMetaData) -> float:
    leaves = leaves_of(metadata, run.column)
    groups = [metadata.row_group(number) for number in run.groups]
    size = sum(group.column(leaf).total_uncompressed_size for group in groups for leaf in leaves)
    return max(size / max(sum(group.num_rows for group in groups), 1), 1)


def _arrays(run: Run, reader: pq.ParquetFile, groups: range) -> Iterator[pa.Array]:
    step = min(int(_STEP_BYTES / _bytes_per_row(run, reader.metadata)) + 1, _STEP_ROWS)
    missing = sum(reader.metadata.row_group(number).num_rows for number in groups)
    for batch in reader.iter_batches(step, list(groups), [run.column], use_threads=False):
        is_member = run.column not in batch.schema.names
        array = batch.column(0).flatten()[0] if is_member else batch.column(run.column)
        if pa.types.is_dictionary(array.type):
            array = array.dictionary_decode()
        missing -= len(array)
        yield array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array
    if missing:
        raise pa.ArrowInvalid("it does not have the rows that its footer counts")


def _places(run: Run, reader: pq.ParquetFile, file: Any) -> pa.Array | None:
    """Where each value lies in the file, if they are large and can all be read alone."""
    metadata = reader.metadata
    leaf, *others = leaves_of(metadata, run.column)
    column = metadata.schema.column(leaf)
    is_bytes = column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
    if others or not is_bytes or column.path != run.column or column.max_repetition_level:
        return None
    if _bytes_per_row(run, metadata) < _LARGE_VALUE_BYTES:
        return None
    from anyloader.sources.tables.parquet_pages import CODECS, ValueExtent, find_places

    places: list[ValueExtent | None] = []
    for number in run.groups:
        if (chunk := metadata.row_group(number).column(leaf)).compression not in CODECS:
            return None
        known = find_places(file, chunk, column.max_definition_level > 0)
        # Arrow says which value each row has, through any dictionary and any nulls.
        for array in _arrays(run, reader, range(number, number + 1)):
            for value in array.to_pylist():
                if value is not None and hash(value) not in known:
                    return None
                places.append(None if value is None else known[hash(value)])
    valid = np.packbits([place is not None for place in places], bitorder="little")
    numbers = _from_numpy(np.array([place or ValueExtent(0, 0) for place in places]))
    kind = pa.list_(pa.int64(), len(ValueExtent._fields))
    return pa.Array.from_buffers(kind, len(places), [pa.py_buffer(valid)], children=[numbers])
