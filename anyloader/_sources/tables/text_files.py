"""CSV or JSON files as rows. They are parsed once, into the Arrow cache."""

import tempfile
import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_64

from anyloader._core.digest import digest
from anyloader._core.errors import PipelineError
from anyloader._sources.file_names import endings
from anyloader._sources.pieces import Pieces
from anyloader._sources.tables import arrow_cache
from anyloader._sources.tables.columns import (
    NESTED,
    NULL,
    TEXT,
    Block,
    ColumnType,
    Kinds,
    merge_kinds,
)
from anyloader._sources.tables.csv_rows import read_csv
from anyloader._sources.tables.json_rows import check_width, not_rows, read_json
from anyloader._sources.tables.options import TextOptions
from anyloader._sources.tables.reading import TableFile, refuse_placeholder, table_files
from anyloader._sources.tables.values import JsonValues, Values, as_json, from_numpy
from anyloader._sources.windows import Window
from anyloader._storage import Stamp
from anyloader._storage.disk_cache import disk_cache
from anyloader._storage.index import Index, cached_index
from anyloader._storage.mapping import MappedFile
from anyloader._storage.retries import changed

# A table smaller than this is parsed by each process, and leaves nothing in the cache.
_SMALL_BYTES = 1 << 18
# A CSV's floats are stored as text, for `types=` may ask for that, and again as numbers under the
# column's name with this ending, which no name can have.
_AS_FLOATS = "\0"


class _TextRun:
    """A run's columns by name, and the line of each row, which is stored as the last column."""

    def __init__(self, batch: pa.RecordBatch) -> None:
        *columns, lines = batch.columns
        self.lines = Values([lines])
        self.columns = {
            name: (JsonValues if each.type == pa.binary() else Values)([each])
            for name, each in zip(batch.schema.names, columns, strict=False)
        }

    def many(self, column: ColumnType, rows: np.ndarray) -> np.ndarray | list[Any]:
        floats = self.columns.get(column.name + _AS_FLOATS) if column.is_all_floats else None
        values = floats or self.columns.get(column.name)
        return values.many(rows) if values else [None] * len(rows)


@dataclass
class _Parsed:
    """What one file holds. A run's key is a hash of its text and of how that was read."""

    keys: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    checksums: list[int] = field(default_factory=list)
    kinds: dict[str, Kinds] = field(default_factory=dict)
    first_row: str = ""
    size: int = 0  # Of its text.
    is_array: bool = False


class _NotStoredError(Exception):
    """A run is not in the cache, or is damaged."""


class TextFiles:
    """Files that are all CSV or all JSON, one after another."""

    classes: list[str] | None = None
    image_columns: Sequence[str] = ()

    def __init__(self, locations: list[str], is_json: bool, options: TextOptions) -> None:
        self.locations, self._is_json, self._options = locations, is_json, options
        self._versions = table_files(locations)
        known = {file.location: file.stamp for file in self._versions}
        is_packed = any(endings(location)[1] for location in locations)
        self._on_disk = is_packed or sum(each.size for each in known.values()) > _SMALL_BYTES
        self._open: arrow_cache.OpenRuns[_TextRun] = arrow_cache.OpenRuns()
        index = cached_index("text5", (locations, is_json, options), lambda _: self._scan(), known)
        self.kinds: dict[str, Kinds] = index.notes["kinds"]
        self.digest: str = index.notes["digest"]
        self._keys, self._files = index.arrays["keys"].tolist(), index.arrays["files"].tolist()
        self._runs = Pieces(index.arrays["counts"].tolist())

    def __len__(self) -> int:
        return len(self._runs)

    def location(self, index: int) -> str:
        return self.locations[self._files[self._runs.find(index)[0]]]

    def locate(self, index: int) -> str:
        number, row = self._runs.find(index)
        line = f"{self.location(index)}, line {self._run(number).lines.one(row)}"
        if not self._is_json or len(self) == 1:
            return line
        first = self._runs.starts[bisect_left(self._files, self._files[number])]
        return f"{line}, row {index - first} (from 0)"  # A JSON array is often all on one line.

    def row(self, index: int, columns: Sequence[ColumnType]) -> list[Any]:
        number, row = self._runs.find(index)
        found = self._run(number).columns
        return [found[each.name].one(row) if each.name in found else None for each in columns]

    def read(self, rows: np.ndarray, columns: Sequence[ColumnType]) -> list[Any]:
        return self._runs.gather(rows, partial(self._read_run, columns, set()))

    def prefetch(self, rows: Iterable[int], names: Sequence[str]) -> None:
        """Nothing is left to fetch: a remote file was read whole when it was parsed."""

    def _read_run(
        self, columns: Sequence[ColumnType], checked: set[int], number: int, rows: np.ndarray
    ) -> list[Any]:
        """Columns of one run. `checked` gathers the files that this batch has found unchanged."""
        run = self._run(number, is_checked=self._files[number] in checked)
        checked.add(self._files[number])
        return [run.many(column, rows) for column in columns]

    def _run(self, number: int, is_checked: bool = False) -> _TextRun:
        version = self._versions[file := self._files[number]]
        if not is_checked and (now := version.stamp_now()) != version.stamp:
            self._parse_again(file, now)  # It may only have been touched.
        return self._open.get(self._keys[number], partial(self._load, file))

    def _load(self, file: int, key: int) -> tuple[_TextRun, int]:
        def missing() -> list[pa.RecordBatch]:
            raise _NotStoredError

        if not self._on_disk:
            self._parse_again(file, self._versions[file].stamp)
        else:
            # One process parses the file again, and the others then find its runs.
            with disk_cache().claim(arrow_cache.entry_name(self.locations[file])):
                with suppress(_NotStoredError):
                    return _TextRun(*arrow_cache.stored(key, missing)), 0
                self._parse_again(file, self._versions[file].stamp)
        return self._open.get(key, partial(self._load, file)), 0

    def _parse_again(self, file: int, version: Stamp) -> None:
        """Opens all of a file's runs, and makes sure that they are the ones it had at first."""
        location = self.locations[file]
        expected = self._keys[bisect_left(self._files, file) : bisect_left(self._files, file + 1)]
        try:
            is_same = version.size == self._versions[file].stamp.size
            is_same = is_same and self._parse(TableFile(location, version)).keys == expected
        except ValueError as error:
            raise (error if isinstance(error, PipelineError) else changed(location)) from None
        if not is_same:
            raise changed(location)
        self._versions[file] = TableFile(location, version)

    def _scan(self) -> Index:
        files = [self._parse(each) for each in self._versions]
        if self._is_json and self._options.format != "jsonl":
            self._check_objects_are_rows(files)
        kinds: dict[str, Kinds] = {}
        filled = [each for each in files if each.keys]
        for each in filled:
            merge_kinds(kinds, filled[0].first_row, each.kinds, each.first_row)
        arrays = {
            "keys": np.array([key for each in files for key in each.keys], np.uint64),
            "counts": np.array([count for each in files for count in each.counts], np.int64),
            "files": np.repeat(np.arange(len(files)), [len(each.keys) for each in files]),
        }
        size = sum(each.size for each in files)
        check_width(self.locations[0], int(arrays["counts"].sum()), len(kinds), size)
        contents = [digest(each.checksums) for each in files]
        return Index(arrays, {"kinds": kinds, "digest": digest(contents)})

    def _check_objects_are_rows(self, files: list[_Parsed]) -> None:
        """A .json file of one object is a row only if other files show that it is like theirs."""
        single = [each.counts == [1] and not each.is_array for each in files]
        alike = Counter(frozenset(each.kinds) for each in files)
        of_rows = {frozenset(each.kinds) for each, s in zip(files, single, strict=True) if not s}
        for location, parsed in compress(zip(self.locations, files, strict=True), single):
            keys = frozenset(parsed.kinds)
            is_flat = all(NESTED not in kinds for kinds in parsed.kinds.values())
            is_row = keys in of_rows or (is_flat and alike[keys] > 1)
            if not is_row and endings(location)[0] not in (".jsonl", ".ndjson"):
                raise not_rows(location, parsed.kinds)

    def _parse(self, file: TableFile) -> _Parsed:
        refuse_placeholder(file)
        if self._is_json:
            return self._store(read_json(file, self._options.encoding))
        parsed = read_csv(file, self._options, lambda reading: self._store(reading, reading.style))
        parsed = parsed or _Parsed()  # Spark writes an empty file for a part with no rows.
        # Spreadsheets leave columns behind that have no name and no values.
        for number, (name, kinds) in enumerate([*parsed.kinds.items()]):
            if name == f"unnamed_{number}" and kinds.keys() == {NULL}:
                del parsed.kinds[name]
        return parsed

    def _store(
        self, reading: Iterable[tuple[Window, list[Block]]], style: object = None
    ) -> _Parsed:
        """Gathers the blocks into runs, and keeps each."""
        parsed, state = _Parsed(), xxh3_64(ascii(style).encode())
        pending: list[Block] = []
        size = rows = 0

        def finish_run() -> None:
            parsed.keys.append(key := state.intdigest())
            parsed.counts.append(rows)
            self._open.get(key, lambda _: (_TextRun(self._keep(key, self._join(pending))), 0))
            pending.clear()

        for window, blocks in reading:
            parsed.checksums.append(zlib.crc32(text := memoryview(window.data)[: window.used]))
            state.update(b"%d:" % window.line)
            state.update(text)
            for block in blocks:
                where = f"{window.location}, line {block.lines[0]}"
                merge_kinds(parsed.kinds, parsed.first_row, block.kinds, where)
                parsed.first_row, rows = parsed.first_row or where, rows + len(block.lines)
            pending += blocks
            size += window.used
            parsed.size, parsed.is_array = parsed.size + window.used, window.in_array
            if size + 4 * rows * len(parsed.kinds) > 2 * arrow_cache.RUN_BYTES:
                finish_run()
                size = rows = 0
        if pending:
            finish_run()
        return parsed

    def _join(self, blocks: list[Block]) -> pa.RecordBatch:
        """One batch. A column whose type differs between the blocks goes back to being text."""
        columns = {}
        for name in dict.fromkeys(name for block in blocks for name in block.columns):
            arrays = [
                each.columns[name] if name in each.columns else as_json([None] * len(each.lines))
                for each in blocks
            ]
            if len({array.type for array in arrays}) > 1 and not self._is_json:
                arrays = [array.cast(pa.string()) for array in arrays]
            elif len({array.type for array in arrays}) > 1:
                arrays = [a if a.type == pa.binary() else as_json(a.to_pylist()) for a in arrays]
            columns[name] = cells = pa.concat_arrays(arrays)
            kinds = {kind for block in blocks for kind in block.kinds.get(name, ())}
            if not self._is_json and "float64" in kinds and not kinds & {TEXT, NULL, "bool"}:
                columns[name + _AS_FLOATS] = pc.ascii_trim(cells, " ").cast(pa.float64())
        lines = from_numpy(np.concatenate([block.lines for block in blocks]))
        return pa.RecordBatch.from_arrays([*columns.values(), lines], [*columns, "line"])

    def _keep(self, key: int, batch: pa.RecordBatch) -> pa.RecordBatch:
        """The same rows, in a file unless the table is small."""
        if not self._on_disk:
            return batch
        (batch,) = arrow_cache.stored(key, lambda: [batch])
        if not arrow_cache.is_stored(
            key
        ):  # The cache is full. To drop the run would mean parsing again.
            with suppress(OSError), tempfile.NamedTemporaryFile() as file:
                arrow_cache.write_batches(file, [batch])
                file.flush()
                (batch,) = arrow_cache.read_batches(np.asarray(MappedFile(file.name)))
        return batch
