"""A table as a source: rows from its files, in their columns' types, with the images opened."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Protocol

import numpy as np

from anyloader import _storage as storage
from anyloader._core.digest import digest
from anyloader._core.errors import BadSampleError, Origin, PipelineError, bad_sample, suggest
from anyloader._core.kinds import Kind
from anyloader._core.trees import Sample, Several
from anyloader._dataset.source import BuiltInSource
from anyloader._media.decoding import Decoding
from anyloader._media.image import EncodedImage
from anyloader._media.image_cache import ImageCache
from anyloader._media.pixels import Pixels
from anyloader._media.video.file import open_video
from anyloader._sources.image_paths import image_urls, open_image_at
from anyloader._sources.pieces import Pieces, join
from anyloader._sources.tables.columns import BYTES, FILE, ColumnType, Kinds
from anyloader._storage import is_remote, parent

_COLUMN_STEP = 1 << 16
_FILE_KINDS = ("image", "mask", "depth")


class Part(Protocol):
    """Files of one format. Their values are raw: a `ColumnType` gives them their type."""

    locations: list[str]
    kinds: dict[str, Kinds]
    digest: str
    classes: list[str] | None
    image_columns: Sequence[str]  # Those that the files themselves declare to hold images.

    def __len__(self) -> int: ...

    def location(self, index: int) -> str: ...

    def locate(self, index: int) -> str: ...

    def row(self, index: int, columns: Sequence[ColumnType]) -> list[Any]: ...

    def read(self, rows: np.ndarray, columns: Sequence[ColumnType]) -> list[Any]: ...

    def prefetch(self, rows: Iterable[int], names: Sequence[str]) -> None: ...


class Table(BuiltInSource):
    """The source behind `table`.

    Args:
        parts: The files, in order.
        found: The kinds of value in each of their columns.
        columns: The column that each field is read from.
        files: The fields whose cells are image files or their paths, each with its kind if known.
        image_root: Where paths start, if not from the folder of the row's own file.
        image_suffix: What is added to the paths in `image`.
        decoding: How images are decoded.
        lists: Those of `files` that are a list in every row, whatever its cell holds.
    """

    def __init__(
        self,
        parts: list[Part],
        found: dict[str, Kinds],
        columns: dict[str, ColumnType],
        files: dict[str, Kind | None],
        image_root: str | None,
        image_suffix: str,
        decoding: Decoding,
        lists: set[str],
    ) -> None:
        self._lists = lists
        self._parts, self._pieces = parts, Pieces(map(len, parts))
        self._found, self._columns, self._files = found, columns, files
        self._image_root, self._image_suffix, self._decoding = image_root, image_suffix, decoding
        places = [image_root or "", *(each for part in parts for each in part.locations)]
        self.is_remote = any(map(is_remote, places))
        self.classes = parts[0].classes

    def __len__(self) -> int:
        return len(self._pieces)

    def __repr__(self) -> str:
        return f"table({name_of(self._parts)})"

    @property
    def fields(self) -> list[str]:
        """The names of a sample's fields."""
        return list(self._columns)

    @property
    def columnar(self) -> bool:
        return all(each.is_flat and name not in self._files for name, each in self._columns.items())

    def __getitem__(self, index: int) -> Sample:
        return self.read_cached(index, None)

    def read_cached(self, index: int, cache: ImageCache | None) -> Sample:
        number, row = self._pieces.find(index)
        part, sample = self._parts[number], {}
        values = part.row(row, list(self._columns.values()))
        for (field, column), value in zip(self._columns.items(), values, strict=True):
            try:
                sample[field] = column.one(value)
            except (ValueError, OverflowError) as error:
                problem = f"{column.name!r} cannot be read as {column.dtype}: {error}"
                raise bad_sample(part.locate(row), problem) from None
            if field in self._files and (field in self._lists or type(sample[field]) is list):
                cell = sample[field]
                cells = cell if type(cell) is list else [cell] if cell else []
                opened = (self._open(field, each, part, row, cache) for each in cells)
                sample[field] = Several(opened, field)
            elif field in self._files:
                sample[field] = self._open(field, sample[field], part, row, cache)
        return sample

    def read_batch(self, indices: np.ndarray) -> Sample:
        found = self._read(indices, list(self._columns.values()))
        return dict(zip(self._columns, found, strict=True))

    def read_many(self, indices: np.ndarray) -> list[Sample] | None:
        if self._files.keys() & self._columns.keys():
            return None
        columns = self.read_batch(indices)
        return [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]

    def column(self, name: str) -> Any:
        """One field of every row: an array of numbers, or else a list. Images give their paths."""
        column = self._columns[self._require(name)]
        if name in self._files:
            if BYTES in self._found[column.name]:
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

    def with_kinds(self, kinds: Mapping[str, Kind]) -> "Table":
        declared = copy.copy(self)
        declared._files = self._files | {
            name: kinds[name]
            for name, column in self._columns.items()
            if kinds.get(name) in _FILE_KINDS
            and (column.as_text or self._found[column.name].keys() & {BYTES, FILE})
        }
        return declared

    def narrow(self, fields: Sequence[str]) -> "Table":
        """The same table, reading only these fields."""
        narrowed = copy.copy(self)
        narrowed._columns = {name: self._columns[self._require(name)] for name in fields}
        return narrowed

    def prefetch(self, indices: Iterable[int]) -> None:
        names = [column.name for column in self._columns.values()]
        for part, rows in self._by_part(indices):
            part.prefetch(rows, names)

    def own_files(self, indices: Sequence[int]) -> list[str]:
        fields = [
            name
            for name, column in self._columns.items()
            if name in self._files  # Cells that hold the files themselves are not read twice.
            and (self._image_root or not self._found[column.name].keys() & {BYTES, FILE})
        ]
        columns, found = [self._columns[name] for name in fields], list[str]()
        for part, rows in self._by_part(indices if fields else ()):
            cells = zip(rows, *part.read(np.array(rows), columns), strict=True)
            for row, *values in cells:
                root = self._image_root or parent(part.location(row))
                for field, column, value in zip(fields, columns, values, strict=True):
                    cell = column.one(value.item() if isinstance(value, np.generic) else value)
                    found += image_urls(root, self._paths_in(field, cell))
        return found

    def locate(self, index: int) -> str:
        number, row = self._pieces.find(index)
        return self._parts[number].locate(row)

    def identity(self) -> str:
        return f"table:{digest([part.digest for part in self._parts])}"

    def _by_part(self, indices: Iterable[int]) -> Iterable[tuple[Part, list[int]]]:
        rows: dict[int, list[int]] = {}
        for number, row in map(self._pieces.find, indices):
            rows.setdefault(number, []).append(row)
        return [(self._parts[number], each) for number, each in rows.items()]

    def _paths_in(self, field: str, cell: Any) -> list[str]:
        suffix = self._image_suffix if field == "image" else ""
        cells = map(_content, cell if type(cell) is list else [cell])
        return [each + suffix for each in cells if each and isinstance(each, str)]

    def _require(self, name: str) -> str:
        check_known(name, self._columns, self._parts)
        return name

    def _read(self, rows: np.ndarray, columns: list[ColumnType]) -> list[Any]:
        return self._pieces.gather(rows, partial(self._read_part, columns))

    def _read_part(self, columns: list[ColumnType], number: int, rows: np.ndarray) -> list[Any]:
        found = self._parts[number].read(rows, columns)
        return [column.many(values) for column, values in zip(columns, found, strict=True)]

    def _open(
        self, field: str, cell: Any, part: Part, row: int, cache: ImageCache | None
    ) -> Pixels:
        origin, kind = Origin(part.locate, row), self._files[field]
        if not (cell := _content(cell)):
            raise BadSampleError(
                f"{origin}: expected an image or its path in {field!r}, and found {cell!r}. "
                + text_only_remedy(field)
            )
        root = self._image_root or parent(part.location(row))
        if kind == "video" and isinstance(cell, bytes | str):
            if isinstance(cell, str) and is_remote(cell):  # The data does not choose hosts.
                raise bad_sample(origin, "its video is a URL, and not a path from image_root")
            return open_video(cell if isinstance(cell, bytes) else storage.join(root, cell))
        if isinstance(cell, bytes):
            return EncodedImage(cell, origin, self._decoding, kind).pixels()
        if not isinstance(cell, str):  # No row is at fault, so `on_error` must not drop it.
            raise PipelineError(
                f"{origin}: expected one image or its path in {field!r}, and found {cell!r:.60}. "
                "Pass image_column=None to get the cells as they are, and open the images in a "
                "function with open_image()."
            )
        path = cell + self._image_suffix if field == "image" else cell
        return open_image_at(root, path, origin, self._decoding, cache, kind)


def _content(cell: Any) -> Any:
    """A cell as it is, or the bytes or the path in it if it has Hugging Face's form."""
    if isinstance(cell, dict) and cell.keys() & {"bytes", "path"}:
        return cell.get("bytes") or cell.get("path")
    return cell


def text_only_remedy(field: str) -> str:
    """What to do about a table in which only some rows have an image."""
    return (
        f"To keep the rows that have one, use data.subset([bool(path) for path in "
        f"data.column({field!r})]). To read all rows without them, pass image_column=None. "
        f"For a list of any number of images in each row, pass fill={{{field!r}: []}}."
    )


def name_of(parts: list[Part]) -> str:
    """What messages call a table."""
    first, *others = (location for part in parts for location in part.locations)
    return first + (f" and {len(others)} more" if others else "")


def check_known(name: str, known: Mapping[str, Any], parts: list[Part], remedy: str = "") -> None:
    """Refuses a column's name that is not among the `known` ones."""
    if name not in known:
        raise ValueError(f"{name_of(parts)} has no column {name!r}. {suggest(name, known)}{remedy}")
