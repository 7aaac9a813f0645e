"""Random access to one column of some Parquet row groups, which are decoded only once.

Images and other large values are found once, and then read from the file itself. Anything else
is kept decoded: in memory for a small dataset, and otherwise in mapped files in the cache, which
a host's processes share.
"""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any, BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from anyloader.core.errors import bad_sample
from anyloader.sources.tables import arrow_cache
from anyloader.sources.tables.values import Values, from_numpy
from anyloader.storage import Range, Stamp, is_remote, open_file, read_range, stamp
from anyloader.storage.retries import changed

_STEP_BYTES, _STEP_ROWS = 1 << 22, 4096  # Decoded at a time.
_LARGE_VALUE_BYTES = 1024
_PLACES = "anyloader places"


class Run(NamedTuple):
    location: str
    stamp: Stamp
    footer: int  # Its checksum.
    column: str  # With a dot for a member of a struct.
    groups: range
    on_disk: bool


class InPlaceValues(Values):
    """Large values that stay in the file. What is stored is where each of them lies."""

    def __init__(self, run: Run, places: pa.Array) -> None:
        super().__init__([places])
        self._run = run

    def one(self, row: int) -> bytes | None:
        from anyloader.sources.tables.parquet_pages import ValueExtent

        if (numbers := super().one(row)) is None:
            return None
        place, run = ValueExtent(*numbers.tolist()), self._run
        _check_unchanged(run)
        now = run.stamp if is_remote(run.location) else stamp(run.location)
        stored = read_range(run.location, place.offset, place.size, now)
        with as_damage(run.location):
            return place.value(stored)

    def ranges(self, row: int) -> list[Range]:
        """What `one` will read from the file."""
        if (numbers := super().one(row)) is None:
            return []
        return [(self._run.location, int(numbers[0]), int(numbers[1]), self._run.stamp)]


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


def load(run: Run) -> tuple[Values, int]:
    """A run's values, and the memory that they take."""
    batches = arrow_cache.stored(run, lambda: _decode(run)) if run.on_disk else [*_decode(run)]
    chunks = [batch.column(0) for batch in batches]
    is_mapped = run.on_disk and arrow_cache.is_stored(run)
    values = InPlaceValues(run, *chunks) if _PLACES in batches[0].schema.names else Values(chunks)
    return values, 0 if is_mapped else sum(chunk.nbytes for chunk in chunks)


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
            if size > arrow_cache.RUN_BYTES:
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
    numbers = from_numpy(np.array([place or ValueExtent(0, 0) for place in places]))
    kind = pa.list_(pa.int64(), len(ValueExtent._fields))
    return pa.Array.from_buffers(kind, len(places), [pa.py_buffer(valid)], children=[numbers])
