"""Tables: CSV, TSV, JSON, JSON Lines and Parquet, with images by path or inside."""

import copy
import os
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import groupby
from typing import Any, Protocol

import numpy as np

from anyloader.core.digest import digest
from anyloader.core.errors import Origin, bad_sample, check_integer, suggest
from anyloader.core.trees import Sample
from anyloader.dataset.dataset import Dataset
from anyloader.dataset.source import Source
from anyloader.media.image import open_image
from anyloader.media.image_cache import ImageCache
from anyloader.media.pixels import Pixels
from anyloader.sources.image_paths import as_root, open_image_at
from anyloader.sources.pieces import Pieces, join
from anyloader.sources.splits import expand_one_split
from anyloader.sources.tables.columns import (
    BYTES,
    FILE,
    NESTED,
    NO_FILL,
    TYPED,
    TYPES,
    ColumnType,
    Kinds,
    decide,
    merge_kinds,
)
from anyloader.sources.tables.options import CsvOptions
from anyloader.storage import Locations, is_remote, parent
from anyloader.storage.locations import bare, each_of

_FORMATS = {
    **dict.fromkeys((".csv", ".tsv", ".tab"), "csv"),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
# In a CSV, these are text even if every one of them looks like a number.
_TEXT_COLUMNS = frozenset({"text", "caption"})
_COLUMN_STEP = 1 << 16


class Part(Protocol):
    """Files of one format. Their values are raw: a `ColumnType` gives them their type."""

    locations: list[str]
    kinds: dict[str, Kinds]
    digest: str
    classes: list[str] | None

    def __len__(self) -> int: ...

    def location(self, index: int) -> str: ...

    def locate(self, index: int) -> str: ...

    def row(self, index: int, columns: Sequence[ColumnType]) -> list[Any]: ...

    def read(self, rows: np.ndarray, columns: Sequence[ColumnType]) -> list[Any]: ...

    def prefetch(self, rows: Iterable[int], names: Sequence[str]) -> None: ...


class Table(Source):
    def __init__(
        self,
        parts: list[Part],
        kinds: dict[str, Kinds],
        columns: dict[str, ColumnType],
        image: ColumnType | None,
        image_root: str | None,
        exif: bool,
    ) -> None:
        self._parts, self._pieces = parts, Pieces(map(len, parts))
        self._kinds, self._columns, self._image = kinds, columns, image
        self._image_root, self._exif = image_root, exif
        self._is_remote = any(is_remote(each) for part in parts for each in part.locations)
        self.classes = parts[0].classes

    def __len__(self) -> int:
        return len(self._pieces)

    def __repr__(self) -> str:
        return f"table({_name(self._parts)})"

    @property
    def fields(self) -> list[str]:
        return list(self._columns)

    @property
    def columnar(self) -> bool:
        return all(each.is_flat and each is not self._image for each in self._columns.values())

    def __getitem__(self, index: int) -> Sample:
        return self.read_cached(index, None)

    def read_cached(self, index: int, cache: ImageCache | None) -> Sample:
        number, row = self._pieces.find(index)
        part, sample = self._parts[number], {}
        values = part.row(row, list(self._columns.values()))
        for (field, column), value in zip(self._columns.items(), values, strict=True):
            if column is self._image:
                sample[field] = self._open_image(column.one(value), part, row, cache)
                continue
            try:
                sample[field] = column.one(value)
            except (ValueError, OverflowError) as error:
                problem = f"{column.name!r} cannot be read as {column.dtype}: {error}"
                raise bad_sample(part.locate(row), problem) from None
        return sample

    def read_batch(self, indices: np.ndarray) -> Sample:
        found = self._read(indices, list(self._columns.values()))
        return dict(zip(self._columns, found, strict=True))

    def column(self, name: str) -> Any:
        """One field of every row: an array of numbers, or else a list. Images give their paths."""
        column = self._columns[self._require(name)]
        if column is self._image:
            if BYTES in self._kinds[column.name]:
                raise ValueError(f"{name!r} holds the images themselves, which have no paths.")
            column = ColumnType(column.name, as_text=True, fill=column.fill)
        every = np.arange(len(self))
        steps = np.split(every, every[_COLUMN_STEP::_COLUMN_STEP])
        try:
            return join([self._read(rows, [column])[0] for rows in steps])
        except (ValueError, OverflowError):
            if column.dtype is not None:
                alone = self.narrow([name])
                for index in range(len(self)):
                    alone[index]  # Raises the error that names the row.
            raise

    def narrow(self, fields: Sequence[str]) -> "Table":
        """The same table, reading only these fields."""
        narrowed = copy.copy(self)
        narrowed._columns = {name: self._columns[self._require(name)] for name in fields}
        return narrowed

    def prefetch(self, indices: Iterable[int]) -> None:
        names = [column.name for column in self._columns.values()]
        found = [self._pieces.find(index) for index in indices] if self._is_remote else []
        for number in {number for number, _ in found}:
            self._parts[number].prefetch((row for at, row in found if at == number), names)

    def locate(self, index: int) -> str:
        number, row = self._pieces.find(index)
        return self._parts[number].locate(row)

    def identity(self) -> str:
        return f"table:{digest([part.digest for part in self._parts])}"

    def _require(self, name: str) -> str:
        _check_known(name, self._columns, self._parts)
        return name

    def _read(self, rows: np.ndarray, columns: list[ColumnType]) -> list[Any]:
        return self._pieces.gather(rows, partial(self._read_part, columns))

    def _read_part(self, columns: list[ColumnType], number: int, rows: np.ndarray) -> list[Any]:
        found = self._parts[number].read(rows, columns)
        return [column.many(values) for column, values in zip(columns, found, strict=True)]

    def _open_image(self, value: Any, part: Part, row: int, cache: ImageCache | None) -> Pixels:
        origin = Origin(part.locate, row)
        if isinstance(value, dict):
            value = value.get("bytes") or value.get("path")
        if isinstance(value, bytes):
            return open_image(value, origin, self._exif)
        if not isinstance(value, str) or not value:
            raise bad_sample(origin, f"expected an image or its path, and found {value!r:.40}")
        root = self._image_root or parent(part.location(row))
        return open_image_at(root, value, origin, self._exif, cache)


def _name(parts: list[Part]) -> str:
    first, *others = (location for part in parts for location in part.locations)
    return first + (f" and {len(others)} more" if others else "")


def _check_known(name: str, known: Mapping[str, Any], parts: list[Part], remedy: str = "") -> None:
    if name not in known:
        raise ValueError(f"{_name(parts)} has no column {name!r}. {suggest(name, known)}{remedy}")


def _format(location: str) -> str:
    extension = os.path.splitext(bare(location))[1]
    if extension.lower() not in _FORMATS:
        raise ValueError(
            f"{location} does not end in {', '.join(_FORMATS)}. Unpack it if it is compressed, "
            'since rows are read in place, or pass format="csv", "json" or "parquet".'
        )
    return _FORMATS[extension.lower()]


def _open_parts(locations: list[str], format: str | None, options: CsvOptions) -> list[Part]:
    # These import Arrow, which programs without tables need not wait for.
    from anyloader.sources.tables.parquet import ParquetFiles
    from anyloader.sources.tables.text_files import TextFiles

    parts: list[Part] = []
    for kind, files in groupby(locations, lambda location: format or _format(location)):
        if kind == "parquet":
            parts.append(ParquetFiles(list(files)))
        else:
            parts.append(TextFiles(list(files), options if kind == "csv" else None))
    if not any(map(len, parts)):
        raise ValueError(f"{_name(parts)} has no rows.")
    return [part for part in parts if len(part)]


def _find_image_column(
    kinds: dict[str, Kinds], name: str | None, needed: bool, parts: list[Part]
) -> str | None:
    if name is None or name in kinds:
        return name
    if len(alike := [each for each in kinds if each.lower() == name.lower()]) == 1:
        return alike[0]
    if needed:
        _check_known(name, kinds, parts, " Say which holds the images with image_column=...")
    return None


def _wanted_type(name: str, given: Any) -> type | None:
    if given is None or given in TYPES.values():
        return given
    if given not in TYPES:
        raise ValueError(f"types[{name!r}] must be one of {', '.join(TYPES)}, not {given!r}.")
    return TYPES[given]


def table(
    paths: Locations,
    image_root: str | os.PathLike[str] | None = None,
    image_column: str | None = "image",
    *,
    columns: Sequence[str] | None = None,
    types: Mapping[str, type | str] | None = None,
    fill: Mapping[str, Any] | None = None,
    exif: bool = True,
    format: str | None = None,
    delimiter: str | None = None,
    quoted: bool | None = None,
    names: Sequence[str] | None = None,
    skip_lines: int = 0,
) -> Dataset:
    """A sample for each row of some CSV, TSV, JSON, JSON Lines or Parquet files.

    `image_column` becomes `image`. It holds bytes, or paths from `image_root` (by default the
    table's own folder). `columns` are the ones to read, `types` overrides the type that a column's
    values give it, and `fill` stands in for its empty or missing ones. `delimiter`, `quoted`,
    `names` (for a file with no header) and `skip_lines` (above the header) are for CSV and TSV.
    """
    if format is not None and (format := _FORMATS.get(f".{format.lower()}")) is None:
        raise ValueError('format must be "csv", "tsv", "json", "jsonl" or "parquet".')
    if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n\0'):
        raise ValueError(f"delimiter must be one ASCII character, not {delimiter!r}.")
    if names is not None and (isinstance(names, str) or not 0 < len(set(names)) == len(names)):
        raise ValueError(f"names must be a list of different names, not {names!r}.")
    skip_lines = check_integer("skip_lines", skip_lines)
    options = CsvOptions(delimiter, quoted, tuple(names) if names else None, skip_lines)
    locations = [at for each in each_of(paths) for at in expand_one_split(each, tuple(_FORMATS))]
    if not locations:
        raise ValueError("table was given no files.")
    parts = _open_parts(locations, format, options)
    kinds: dict[str, Kinds] = {}
    for part in parts:
        merge_kinds(kinds, parts[0].locate(0), part.kinds, part.locate(0))

    needed = image_column != "image" or image_root is not None
    image_column = _find_image_column(kinds, image_column, needed, parts)
    chosen = kinds if columns is None else [columns] if isinstance(columns, str) else columns
    if image_column is not None and "image" not in kinds:
        chosen = [image_column if name == "image" else name for name in chosen]
    types, fill = types or {}, fill or {}
    for name in (*chosen, *types, *fill):
        _check_known(name, kinds, parts)
    if not chosen:
        raise ValueError(f"{_name(parts)} has no columns to read.")
    if image_column != "image" and {"image", image_column} <= {*chosen}:
        raise ValueError(
            f"{image_column!r} becomes the field 'image', and {_name(parts)} has a column of that "
            "name too. Leave that one out with columns=[...]."
        )
    fields: dict[str, ColumnType] = {}
    for name in chosen:
        wanted = _wanted_type(name, types.get(name))
        if name == image_column:
            wanted = None if kinds[name].keys() & {BYTES, FILE} else str
        elif name.lower() in _TEXT_COLUMNS and not kinds[name].keys() & {TYPED, NESTED}:
            wanted = wanted or str
        column = decide(name, kinds[name], wanted, fill.get(name, NO_FILL))
        fields["image" if name == image_column else name] = column
    image = fields["image"] if image_column in chosen else None
    root = None if image_root is None else as_root(image_root)
    return Dataset(Table(parts, kinds, fields, image, root, exif))
