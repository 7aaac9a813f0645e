"""Arrow's own files, as Hugging Face's `save_to_disk` writes them, and tables in memory."""

import os
import re
import shutil
import sys
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from xxhash import xxh3_64_hexdigest

from anyloader._sources.tables import arrow_cache
from anyloader._sources.tables.reading import TableFile, as_damage, indexed
from anyloader._sources.tables.typed_files import Description, TypedFiles, stored_names, survey_of
from anyloader._sources.tables.values import Values, plain
from anyloader._storage import is_remote, open_file
from anyloader._storage.disk_cache import disk_cache
from anyloader._storage.index import Index
from anyloader._storage.mapping import MappedFile

_END_BYTES = 1 << 18  # Of each end of a file, which go into its identity.
_IN_MEMORY = "The table in memory"
_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


class _StoredColumns:
    """The stored columns of one Arrow table."""

    def __init__(self, table: pa.Table) -> None:
        self._table, self._values = table, dict[str, Values]()
        self._fields = {name: field.name for field in table.schema for name in stored_names(field)}

    def get(self, name: str) -> Values | None:
        if name not in self._values and (field := self._fields.get(name)) is not None:
            chunks = self._table[field].chunks
            if field != name:
                member = chunks[0].type.get_field_index(name.rpartition(".")[2])
                chunks = [chunk.flatten()[member] for chunk in chunks]
            self._values[name] = Values([plain(chunk) for chunk in chunks])
        return self._values.get(name)


class ArrowFiles(TypedFiles):
    """Files that are mapped into memory where they lie, unless they are remote or compressed."""

    def __init__(self, locations: list[str]) -> None:
        index, self._files = indexed("arrow1", locations, _scan)
        super().__init__(locations, index.notes)
        self._open: arrow_cache.OpenRuns[_StoredColumns] = arrow_cache.OpenRuns()

    def _values(self, name: str, number: int) -> Values | None:
        self._files[number].check()  # Reading a mapped file that was cut short ends the process.
        return self._open.get(number, self._load).get(name)

    def _load(self, number: int) -> tuple[_StoredColumns, int]:
        return _StoredColumns(_read(self._files[number])[0]), 0


class MemoryTable(TypedFiles):
    """A copy of a table, as one array of bytes, which the workers get in shared memory."""

    def __init__(self, given: Any) -> None:
        if (pandas := sys.modules.get("pandas")) and isinstance(frame := given, pandas.DataFrame):
            given = frame.apply(_paths_as_text)
        try:
            table = pa.table(given)
        except (pa.ArrowException, OverflowError) as error:
            raise ValueError(
                f"{_IN_MEMORY} has a column that Arrow cannot hold: {error}. Give that column one "
                "type, or use from_arrays(), which takes arrays and any other values."
            ) from None
        # What pandas adds, which depends on its version, is no part of the rows.
        table = table.drop_columns([*filter(_PANDAS_INDEX.fullmatch, table.column_names)])
        kept = {
            key: text for key, text in (table.schema.metadata or {}).items() if key != b"pandas"
        }
        table, stream = table.replace_schema_metadata(kept), pa.BufferOutputStream()
        with pa.ipc.new_stream(stream, table.schema) as writer:
            writer.write_table(table.combine_chunks())
        self._content = np.frombuffer(stream.getvalue(), np.uint8)
        description, checksum = Description(), xxh3_64_hexdigest(self._content.data)
        description.add(_IN_MEMORY, table.schema, len(table), checksum, partial(_survey, table))
        super().__init__([_IN_MEMORY], description.notes())
        self._folder = os.getcwd()
        self._open: arrow_cache.OpenRuns[_StoredColumns] = arrow_cache.OpenRuns()

    def location(self, index: int) -> str:
        return os.path.join(self._folder, _IN_MEMORY)  # Paths of images start from that folder.

    def _values(self, name: str, number: int) -> Values | None:
        return self._open.get(number, self._load).get(name)

    def _load(self, number: int) -> tuple[_StoredColumns, int]:
        return _StoredColumns(pa.ipc.open_stream(pa.py_buffer(self._content)).read_all()), 0


def _paths_as_text(column: Any) -> Any:
    """A pandas column, with text for the Path objects that Arrow does not take."""
    if column.dtype != object or not any(isinstance(each, os.PathLike) for each in column):
        return column
    return column.map(lambda each: os.fspath(each) if isinstance(each, os.PathLike) else each)


def _survey(table: pa.Table, name: str) -> list[Any]:
    return [survey_of(table[name])]


def _scan(files: list[TableFile]) -> Index:
    description = Description()
    for file in files:
        table, data = _read(file)
        with as_damage(file.location, "Arrow"):
            table.validate(full=True)
            checksum = [xxh3_64_hexdigest(e.data) for e in (data[:_END_BYTES], data[-_END_BYTES:])]
            survey = partial(_survey, table)
            description.add(file.location, table.schema, len(table), [len(data), *checksum], survey)
    return Index({}, description.notes())


def _read(file: TableFile) -> tuple[pa.Table, np.ndarray]:
    """A file's rows, which take no memory of this process's own, and its bytes."""

    def download(target: Any) -> None:
        with open_file(file.location, file.stamp) as source:
            shutil.copyfileobj(source, target, 1 << 20)

    if is_remote(file.location):
        data = disk_cache().mapped(arrow_cache.entry_name(("copy", file)), download)
    else:
        data = np.asarray(MappedFile(file.location))
    buffer = pa.py_buffer(data)

    def batches() -> Any:
        if data[:6].tobytes() != b"ARROW1":
            return pa.ipc.open_stream(buffer)
        reader = pa.ipc.open_file(buffer)
        each = map(reader.get_batch, range(reader.num_record_batches))
        return pa.RecordBatchReader.from_batches(reader.schema, each)

    with as_damage(file.location, "Arrow"):
        # A stream that was cut between two batches would pass for a shorter one.
        if not data[-8:].tobytes().endswith((b"ARROW1", b"\xff\xff\xff\xff\0\0\0\0")):
            raise pa.ArrowInvalid("it has no end marker")
        first = next((batch for batch in batches() if len(batch)), None)
        if first is None or _lies_in(buffer, first):
            return batches().read_all(), data
        return pa.Table.from_batches(arrow_cache.stored(("unpacked", file), batches)), data


def _lies_in(file: pa.Buffer, batch: pa.RecordBatch) -> bool:
    """Whether Arrow reads this batch in place, which it cannot if the file is compressed."""
    buffers = (each for column in batch.columns for each in column.buffers() if each and each.size)
    return all(0 <= each.address - file.address < file.size for each in buffers)
