"""Parquet files as rows, through an index that is made from their footers."""

import os
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from anyloader._sources.pieces import Pieces
from anyloader._sources.tables import arrow_cache, parquet_runs
from anyloader._sources.tables.parquet_runs import ColumnRun, InPlaceValues, leaves_of
from anyloader._sources.tables.reading import TableFile, as_damage, indexed
from anyloader._sources.tables.typed_files import Description, TypedFiles, stored_names, survey_of
from anyloader._sources.tables.values import Values
from anyloader._storage import Range, is_remote, open_file, prefetch_ranges
from anyloader._storage.index import Index

# A dataset that decodes to less than this is kept in memory, and leaves nothing in the cache.
_SMALL_BYTES = 1 << 24
_ABSENT = -1


class ParquetFiles(TypedFiles):
    """Parquet files one after another. A run of a column is decoded when it is first read."""

    def __init__(self, locations: list[str]) -> None:
        index, self._files = indexed("parquet2", locations, _scan)
        super().__init__(locations, notes := index.notes)
        self._on_disk = notes["bytes"] > _SMALL_BYTES
        self._open: arrow_cache.OpenRuns[Values] = arrow_cache.OpenRuns()
        # For each column, the file, first row group, last + 1 and row count of each run.
        self._runs = {name: index.arrays[f"runs.{name}"] for name in notes["stored"]}
        self._pieces = {name: Pieces(runs[:, 3].tolist()) for name, runs in self._runs.items()}

    def prefetch(self, rows: Iterable[int], names: Sequence[str]) -> None:
        if not self._on_disk or not is_remote(self.locations[0]):
            return
        stored = [each for name in names for each in (name, f"{name}.bytes") if each in self._runs]
        ranges: list[Range] = []
        with suppress(OSError, ValueError):  # The read itself will say what is wrong.
            for row, name in product(rows, stored):
                number, row = self._pieces[name].find(row)
                if isinstance(values := self._values(name, number), InPlaceValues):
                    ranges += values.ranges(row)
        prefetch_ranges(ranges, sum(file.stamp.size for file in self._files))

    def _runs_of(self, name: str) -> Pieces | None:
        return self._pieces.get(name)

    def _values(self, name: str, number: int) -> Values | None:
        return (
            self._open.get((name, number), self._load)
            if self._runs[name][number, 1] != _ABSENT
            else None
        )

    def _load(self, key: tuple[str, int]) -> tuple[Values, int]:
        name, number = key
        file, first, stop, _ = self._runs[name][number].tolist()
        return parquet_runs.load(
            ColumnRun(self._files[file], name, range(first, stop), self._on_disk)
        )


def _scan(files: list[TableFile]) -> Index:
    description, size = Description(), 0
    runs: list[dict[str, list[tuple[int, int, int]]]] = []
    prefetch_ranges(((at, each.size - 1, 1, each) for at, each, _ in files if each.size), 0)
    for file in files:
        with as_damage(file.location), open_file(file.location, file.stamp) as stream:
            reader = pq.ParquetFile(stream, pre_buffer=False)
            _check_footer(metadata := reader.metadata, file.stamp.size)
            groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
            schema, leaves, rows = reader.schema_arrow, leaves_of(metadata), metadata.num_rows
            if rows != sum(abs(group.num_rows) for group in groups):
                raise pa.ArrowInvalid("its footer gives two different numbers of rows")
            survey = partial(_survey, reader, leaves)
            description.add(file.location, schema, rows, _footer_checksum(stream), survey)
            names = (name for field in schema for name in stored_names(field))
            runs.append({name: list(_runs(groups, leaves[name])) for name in names})
        size += sum(max(g.total_byte_size, 8 * g.num_rows * g.num_columns) for g in groups)

    stored, arrays = list(dict.fromkeys(name for each in runs for name in each)), {}
    for name in stored:
        table = [
            (file, *run)
            for file, each in enumerate(runs)
            for run in each.get(name, [(_ABSENT, _ABSENT, description.counts[file])])
        ]
        arrays[f"runs.{name}"] = np.array(table, np.int64).reshape(-1, 4)
    return Index(arrays, description.notes() | {"stored": stored, "bytes": size})


def _check_footer(metadata: pq.FileMetaData, size: int) -> None:
    """Raises for the kinds of damage at which pyarrow's `column()` would abort the process.

    Arrow's reader looks at every column of the footer before its first read, and reports what is
    wrong. So it is asked to read from a stand-in for the file, which is closed and has no bytes.
    """
    stand_in = pa.BufferReader(pa.foreign_buffer(0, size))
    reader = pq.ParquetFile(stand_in, metadata=metadata, pre_buffer=True)
    stand_in.close()
    try:
        reader.read(use_threads=False)
    except pa.ArrowInvalid as error:
        if "closed" not in str(error):
            raise


def _footer_checksum(file: BinaryIO) -> int:
    end = file.seek(-8, os.SEEK_END)
    size = min(int.from_bytes(file.read(4), "little"), end)
    file.seek(end - size)
    return zlib.crc32(file.read(size))


def _runs(groups: list[pq.RowGroupMetaData], leaves: list[int]) -> Iterator[tuple[int, int, int]]:
    """Row groups, put together while they are small: the first, the last + 1, and their rows."""
    first = rows = size = 0
    for number, group in enumerate(groups):
        stored = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
        rows, size = rows + group.num_rows, size + max(stored, 8 * group.num_rows)
        if rows and (size > arrow_cache.RUN_BYTES // 2 or number + 1 == len(groups)):
            yield first, number + 1, rows
            first, rows, size = number + 1, 0, 0


def _survey(
    reader: pq.ParquetFile, leaves: dict[str, list[int]], name: str
) -> Iterator[tuple[int, Sequence[Any]]]:
    """The gaps and extremes of each row group of a column, from the footer where it tells."""
    leaf = leaves[name][0]
    physical_type = reader.schema.column(leaf).physical_type
    for number in range(reader.num_row_groups):
        chunk = reader.metadata.row_group(number).column(leaf)
        if chunk.physical_type != physical_type:  # `statistics` would abort the process.
            raise pa.ArrowInvalid(f"its footer gives {name!r} two different types")
        known, may_be_wide = chunk.statistics, physical_type == "INT64"
        if known is not None and known.has_null_count and (known.has_min_max or not may_be_wide):
            yield known.null_count, [known.min, known.max] if may_be_wide else []
        else:
            yield survey_of(reader.read_row_group(number, [name], use_threads=False).column(name))
