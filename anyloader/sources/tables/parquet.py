"""Parquet files as rows, through an index that is made from their footers."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from anyloader.core.digest import digest
from anyloader.sources.pieces import Pieces
from anyloader.sources.tables import arrow_cache, parquet_runs
from anyloader.sources.tables.columns import (
    BYTES,
    FILE,
    NESTED,
    NULL,
    TEXT,
    TYPED,
    WIDE,
    ColumnType,
    Kinds,
    merge_kinds,
)
from anyloader.sources.tables.parquet_runs import (
    InPlaceValues,
    Run,
    as_damage,
    footer_checksum,
    leaves_of,
)
from anyloader.sources.tables.values import Values, dtype_of
from anyloader.storage import Range, Stamp, is_remote, open_file, prefetch_ranges, stamps
from anyloader.storage.index import DependOn, Index, cached_index

# A dataset that decodes to less than this is kept in memory, and leaves nothing in the cache.
_SMALL_BYTES = 1 << 24
_ABSENT = -1


class ParquetFiles:
    def __init__(self, locations: list[str]) -> None:
        self.locations = locations
        self._stamps = stamps(locations)
        scan = partial(_scan, locations, self._stamps)
        known = dict(zip(locations, self._stamps, strict=True))
        index = cached_index("parquet1", locations, scan, known)
        self.kinds: dict[str, Kinds] = index.notes["kinds"]
        self.digest: str = index.notes["digest"]
        self.classes: list[str] | None = index.notes["classes"]
        self._on_disk = index.notes["bytes"] > _SMALL_BYTES
        self._open: arrow_cache.OpenRuns[Values] = arrow_cache.OpenRuns()
        self._footers = index.arrays["footers"].tolist()
        self.files = Pieces(index.arrays["counts"].tolist())
        # For each column, the file, first row group, last + 1 and row count of each run.
        self._runs = {name: index.arrays[f"runs.{name}"] for name in index.notes["stored"]}
        self._pieces = {name: Pieces(runs[:, 3].tolist()) for name, runs in self._runs.items()}

    def __len__(self) -> int:
        return len(self.files)

    def location(self, index: int) -> str:
        return self.locations[self.files.find(index)[0]]

    def locate(self, index: int) -> str:
        file, row = self.files.find(index)
        return f"{self.locations[file]}, row {row} (from 0)"

    def row(self, index: int, columns: Sequence[ColumnType]) -> list[Any]:
        return [self._cell(index, column) for column in columns]

    def read(self, rows: np.ndarray, columns: Sequence[ColumnType]) -> list[Any]:
        found = []
        for column in columns:
            if (name := self._stored_name(column)) in self._pieces:
                found += self._pieces[name].gather(rows, partial(self._many, name))
            else:
                found.append([self._cell(row, column) for row in rows.tolist()])
        return found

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
        prefetch_ranges(ranges, sum(each.size for each in self._stamps))

    def value(self, index: int, name: str) -> Any:
        if name not in self._pieces:
            return None
        number, row = self._pieces[name].find(index)
        values = self._values(name, number)
        return None if values is None else values.one(row)

    def _cell(self, index: int, column: ColumnType) -> Any:
        name = self._stored_name(column)
        if FILE not in self.kinds.get(name, ()):
            return self.value(index, name)
        file = {member: self.value(index, f"{name}.{member}") for member in ("bytes", "path")}
        return file if any(each is not None for each in file.values()) else self.value(index, name)

    def _stored_name(self, column: ColumnType) -> str:
        """As text, a file is its path."""
        is_file = column.as_text and FILE in self.kinds.get(column.name, ())
        return f"{column.name}.path" if is_file else column.name

    def _many(self, name: str, number: int, rows: np.ndarray) -> list[Any]:
        values = self._values(name, number)
        return [[None] * len(rows) if values is None else values.many(rows)]

    def _values(self, name: str, number: int) -> Values | None:
        file, first, stop, _ = self._runs[name][number].tolist()
        if first == _ABSENT:
            return None
        where = self.locations[file], self._stamps[file], self._footers[file]
        run = Run(*where, name, range(first, stop), self._on_disk)
        return self._open.get(run, parquet_runs.load)


def _scan(locations: list[str], versions: list[Stamp], depend_on: DependOn) -> Index:
    kinds: dict[str, Kinds] = {}
    runs: list[dict[str, list[tuple[int, int, int]]]] = []
    footers, counts, size, classes, first = [], [], 0, None, ""
    files = list(zip(locations, versions, strict=True))
    prefetch_ranges(((at, each.size - 1, 1, each) for at, each in files if each.size), 0)
    for location, version in files:
        with as_damage(location), open_file(location, version) as file:
            reader = pq.ParquetFile(file)
            metadata, schema = reader.metadata, reader.schema_arrow
            if len(set(schema.names)) < len(schema.names):
                raise ValueError(f"{location} has two columns with one name: {schema.names}.")
            found = {field.name: _kinds(reader, field, location) for field in schema}
            footers.append(footer_checksum(file))
            runs.append({name: list(_runs(metadata, name)) for name in _stored(found)})
        groups = [metadata.row_group(number) for number in range(metadata.num_row_groups)]
        counts.append(sum(group.num_rows for group in groups))
        size += sum(max(g.total_byte_size, 8 * g.num_rows * g.num_columns) for g in groups)
        if not counts[-1]:
            continue
        merge_kinds(kinds, first, found, location)
        names = _class_names(schema)
        if classes and names and names != classes:
            raise ValueError(f"{location} and {first} give their labels different names.")
        classes, first = classes or names, first or location

    stored = list(dict.fromkeys(name for each in runs for name in each))
    arrays = {"footers": np.array(footers), "counts": np.array(counts)}
    for name in stored:
        table = [
            (file, *run)
            for file, each in enumerate(runs)
            for run in each.get(name, [(_ABSENT, _ABSENT, counts[file])])
        ]
        arrays[f"runs.{name}"] = np.array(table, np.int64).reshape(-1, 4)
    notes = {"kinds": kinds, "classes": classes, "stored": stored, "bytes": size}
    return Index(arrays, notes | {"digest": digest(footers)})


def _stored(kinds: dict[str, Kinds]) -> Iterator[str]:
    for name, each in kinds.items():
        yield from (f"{name}.bytes", f"{name}.path") if FILE in each else (name,)


def _runs(metadata: pq.FileMetaData, name: str) -> Iterator[tuple[int, int, int]]:
    """Row groups, put together while they are small: the first, the last + 1, and their rows."""
    leaves = leaves_of(metadata, name)
    first = rows = size = 0
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        stored = sum(group.column(leaf).total_uncompressed_size for leaf in leaves)
        rows, size = rows + group.num_rows, size + max(stored, 8 * group.num_rows)
        if rows and (size > arrow_cache.RUN_BYTES // 2 or number + 1 == metadata.num_row_groups):
            yield first, number + 1, rows
            first, rows, size = number + 1, 0, 0


def _kinds(reader: pq.ParquetFile, field: pa.Field, location: str) -> Kinds:
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    dtype = np.dtype(bool) if pa.types.is_boolean(kind) else dtype_of(kind)
    if dtype is not None:
        found = [dtype.name, TYPED, *_gaps_and_width(reader, field.name, dtype)]
    elif pa.types.is_null(kind):
        found = [NULL]
    elif kind in (pa.string(), pa.large_string(), pa.string_view()):
        found = [TEXT, NULL]
    elif kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        found = [NESTED, NULL, BYTES]
    elif pa.types.is_struct(kind) and {member.name for member in kind} == {"bytes", "path"}:
        found = [NESTED, NULL, FILE]
    else:
        found = [NESTED, NULL]
    return dict.fromkeys(found, location)


def _gaps_and_width(reader: pq.ParquetFile, name: str, dtype: np.dtype) -> Iterator[str]:
    """NULL and WIDE, if they apply to a column of numbers: from the footer where it tells."""
    leaf = leaves_of(reader.metadata, name)[0]
    may_be_wide = dtype.kind in "iu" and dtype.itemsize == 8
    for number in range(reader.num_row_groups):
        known = reader.metadata.row_group(number).column(leaf).statistics
        if known is not None and known.has_null_count and (known.has_min_max or not may_be_wide):
            nulls, extremes = known.null_count, [known.min, known.max] if may_be_wide else []
        else:
            import pyarrow.compute as pc

            values = reader.read_row_group(number, [name], use_threads=False).column(name)
            nulls = values.null_count
            extremes = list(pc.min_max(values).as_py().values()) if may_be_wide else []
        if nulls:
            yield NULL
        if any(abs(each or 0) > 2**53 for each in extremes):
            yield WIDE


def _class_names(schema: pa.Schema) -> list[str] | None:
    """Those of `label`, where Hugging Face wrote the file."""
    try:
        return json.loads(schema.metadata[b"huggingface"])["info"]["features"]["label"]["names"]
    except (TypeError, KeyError, ValueError, RecursionError):
        return None
