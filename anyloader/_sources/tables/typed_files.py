"""What Parquet and Arrow files share: an Arrow schema, and columns that are read one by one."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from anyloader._core.digest import digest
from anyloader._sources.pieces import Pieces
from anyloader._sources.tables.columns import (
    BYTES,
    FILE,
    NESTED,
    NULL,
    TENSOR,
    TEXT,
    TYPED,
    WIDE,
    ColumnType,
    Kinds,
    merge_kinds,
)
from anyloader._sources.tables.values import Values, dtype_of

# For a column of integers or booleans: whether it has a gap, and its lowest and highest values.
Survey = Callable[[str], Iterable[tuple[int, Sequence[Any]]]]


class Description:
    """What the schemas of a table's files say, gathered file by file."""

    def __init__(self) -> None:
        self.counts: list[int] = []
        self._checksums: list[object] = []
        self._kinds: dict[str, Kinds] = {}
        self._classes: list[str] | None = None
        self._images: list[str] = []
        self._first = ""

    def add(
        self, name: str, schema: pa.Schema, rows: int, checksum: object, survey: Survey
    ) -> None:
        """Adds a file. Its `checksum` goes into the table's identity."""
        if len(set(schema.names)) < len(schema.names):
            raise ValueError(f"{name} has two columns with one name: {schema.names}.")
        self.counts.append(rows)
        self._checksums.append(checksum)
        if not rows:
            return
        found = {field.name: dict.fromkeys(_kinds(field, survey), name) for field in schema}
        merge_kinds(self._kinds, self._first, found, name)
        features = _hugging_face_features(schema)
        names = features.get("label", {}).get("names")
        if self._classes and names and names != self._classes:
            raise ValueError(f"{name} and {self._first} give their labels different names.")
        self._classes, self._first = self._classes or names, self._first or name
        self._images = self._images or [
            column
            for column, feature in features.items()
            if feature.get("_type") == "Image" and feature.get("decode", True) and column in found
        ]

    def notes(self) -> dict[str, Any]:
        """All of it as JSON, for `TypedFiles`."""
        found = {"kinds": self._kinds, "classes": self._classes, "images": self._images}
        return found | {"counts": self.counts, "digest": digest(self._checksums)}


class TypedFiles(ABC):
    """Files one after another. A column `x` of files is stored as `x.bytes` and `x.path`."""

    def __init__(self, locations: list[str], notes: dict[str, Any]) -> None:
        self.locations, self.files = locations, Pieces(notes["counts"])
        self.kinds: dict[str, Kinds] = notes["kinds"]
        self.digest: str = notes["digest"]
        self.classes: list[str] | None = notes["classes"]
        self.image_columns: Sequence[str] = notes["images"]

    def _runs_of(self, name: str) -> Pieces | None:
        """How a stored column is divided into runs, or None if no file has it."""
        return self.files

    @abstractmethod
    def _values(self, name: str, number: int) -> Values | None:
        """One of those runs, or None if its file lacks the column."""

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
            name = self._stored_name(column)
            if FILE not in self.kinds.get(name, ()) and (runs := self._runs_of(name)):
                found += runs.gather(rows, partial(self._many, name))
            else:
                found.append([self._cell(row, column) for row in rows.tolist()])
        return found

    def prefetch(self, rows: Iterable[int], names: Sequence[str]) -> None:  # noqa: B027
        """Starts to fetch what these rows will need from a remote file."""

    def value(self, index: int, name: str) -> Any:
        """One value of a stored column."""
        if not (runs := self._runs_of(name)):
            return None
        number, row = runs.find(index)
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


def stored_names(field: pa.Field) -> list[str]:
    """The names that a column is stored under: two for a file, and otherwise its own."""
    return [f"{field.name}.bytes", f"{field.name}.path"] if _is_file(field.type) else [field.name]


def survey_of(values: pa.ChunkedArray) -> tuple[int, Sequence[Any]]:
    """One item of a `Survey`, from the values themselves."""
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    return values.null_count, [each.as_py() for each in pc.min_max(values).values()]


def _is_file(kind: pa.DataType) -> bool:
    return pa.types.is_struct(kind) and {member.name for member in kind} == {"bytes", "path"}


def _kinds(field: pa.Field, survey: Survey) -> Iterator[str]:
    kind = field.type.value_type if pa.types.is_dictionary(field.type) else field.type
    if (dtype := np.dtype(bool) if pa.types.is_boolean(kind) else dtype_of(kind)) is not None:
        yield from (dtype.name, TYPED)
        # Gaps leave the type of floats as it is, so they need not be looked for.
        for gaps, extremes in [(1, ())] if dtype.kind == "f" else survey(field.name):
            yield from [NULL] * bool(gaps)
            yield from (WIDE for each in extremes if abs(each or 0) > 2**53)
        return
    if kind in (pa.string(), pa.large_string(), pa.string_view()):
        yield TEXT
    elif not pa.types.is_null(kind):
        yield NESTED
    yield NULL
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        yield BYTES
    elif _is_file(kind):
        yield FILE
    elif isinstance(kind, pa.FixedShapeTensorType):
        yield TENSOR


def _hugging_face_features(schema: pa.Schema) -> dict[str, dict[str, Any]]:
    """What Hugging Face says about each column, where it wrote the file."""
    try:
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"]
        return {name: each for name, each in features.items() if isinstance(each, dict)}
    except (TypeError, KeyError, ValueError, AttributeError, RecursionError):
        return {}
