"""Random access to one column of some Parquet row groups, which are decoded only once.

Images and other large values are found once, and then read from the file itself. Anything else
is kept decoded: in memory for a small dataset, and otherwise in mapped files in the cache, which
a host's processes share.
"""

import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from anyloader._sources.tables import arrow_cache
from anyloader._sources.tables.reading import TableFile, as_damage
from anyloader._sources.tables.values import Values, from_numpy, plain
from anyloader._storage import Range, open_file, read_range

_STEP_BYTES, _STEP_ROWS = 1 << 22, 4096  # Decoded at a time.
_LARGE_VALUE_BYTES = 1024
_PLACES = "anyloader places"


class ColumnRun(NamedTuple):
    file: TableFile
    column: str  # With a dot for a member of a struct.
    groups: range
    on_disk: bool


class InPlaceValues(Values):
    """Large values that stay in the file. What is stored is where each of them lies."""

    def __init__(self, file: TableFile, places: pa.Array) -> None:
        super().__init__([places])
        self._file = file

    def one(self, row: int) -> bytes | None:
        from anyloader._sources.tables.parquet_pages import ValueExtent

        if (numbers := super().one(row)) is None:
            return None
        place, file = ValueExtent(*numbers.tolist()), self._file
        stored = read_range(file.location, place.offset, place.size, file.check())
        with as_damage(file.location):
            return place.value(stored)

    def ranges(self, row: int) -> list[Range]:
        """What `one` will read from the file."""
        if (numbers := super().one(row)) is None:
            return []
        return [(self._file.location, int(numbers[0]), int(numbers[1]), self._file.stamp)]


def load(run: ColumnRun) -> tuple[Values, int]:
    """A run's values, and the memory that they take."""
    batches = arrow_cache.stored(run, lambda: _decode(run)) if run.on_disk else [*_decode(run)]
    chunks = [batch.column(0) for batch in batches]
    is_mapped = run.on_disk and arrow_cache.is_stored(run)
    values = (
        InPlaceValues(run.file, *chunks) if _PLACES in batches[0].schema.names else Values(chunks)
    )
    return values, 0 if is_mapped else sum(chunk.nbytes for chunk in chunks)


def leaves_of(metadata: pq.FileMetaData) -> dict[str, list[int]]:
    """For each column, and each member of a struct, the numbers of the leaves that store it."""
    paths, below = [column.path for column in metadata.schema], defaultdict(list)
    for number, path in enumerate(paths):
        while "." in path:
            below[path := path.rpartition(".")[0]].append(number)
    return below | {path: [number] for number, path in enumerate(paths)}


class _OpenParquet(pq.ParquetFile):
    """An open file. Opening takes time for each column, so all the columns share one."""

    def __init__(self, file: TableFile) -> None:
        self.stream = open_file(file.location, file.stamp)
        weakref.finalize(self, self.stream.close)
        super().__init__(
            self.stream, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        self.leaves = leaves_of(self.metadata)


@lru_cache(maxsize=8)
def _reader(file: TableFile, process: int, thread: int) -> _OpenParquet:
    return _OpenParquet(file)


def _decode(run: ColumnRun) -> Iterator[pa.RecordBatch]:
    origin = f"{run.file.location}, row groups {run.groups[0]} to {run.groups[-1]}"
    with as_damage(origin):
        run.file.check()
        reader = _reader(run.file, os.getpid(), threading.get_ident())
        if run.on_disk and (places := _places(run, reader)) is not None:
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
        run.file.check()  # What was read while it was being rewritten must not be kept.


def _bytes_per_row(run: ColumnRun, reader: _OpenParquet) -> float:
    metadata, leaves = reader.metadata, reader.leaves[run.column]
    groups = [metadata.row_group(number) for number in run.groups]
    size = sum(group.column(leaf).total_uncompressed_size for group in groups for leaf in leaves)
    return max(size / max(sum(group.num_rows for group in groups), 1), 1)


def _arrays(run: ColumnRun, reader: _OpenParquet, groups: range) -> Iterator[pa.Array]:
    step = min(int(_STEP_BYTES / _bytes_per_row(run, reader)) + 1, _STEP_ROWS)
    missing = sum(reader.metadata.row_group(number).num_rows for number in groups)
    for batch in reader.iter_batches(step, list(groups), [run.column], use_threads=False):
        is_member = run.column not in batch.schema.names
        array = batch.column(0).flatten()[0] if is_member else batch.column(run.column)
        missing -= len(array)
        yield plain(array)
    if missing:
        raise pa.ArrowInvalid("it does not have the rows that its footer counts")


def _places(run: ColumnRun, reader: _OpenParquet) -> pa.Array | None:
    """Where each value lies in the file, if they are large and can all be read alone."""
    metadata = reader.metadata
    leaf, *others = reader.leaves[run.column]
    column = metadata.schema.column(leaf)
    is_bytes = column.physical_type == "BYTE_ARRAY" and column.logical_type.type == "NONE"
    if others or not is_bytes or column.path != run.column or column.max_repetition_level:
        return None
    if _bytes_per_row(run, reader) < _LARGE_VALUE_BYTES:
        return None
    from anyloader._sources.tables.parquet_pages import CODECS, ValueExtent, find_places

    places: list[ValueExtent | None] = []
    for number in run.groups:
        if (chunk := metadata.row_group(number).column(leaf)).compression not in CODECS:
            return None
        known = find_places(reader.stream, chunk, column.max_definition_level > 0)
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
