"""Arrays in memory, or memory-mapped, as a dataset."""

from collections.abc import Mapping, Sized
from typing import Any

import numpy as np

from anyloader._core.digest import digest
from anyloader._core.trees import Allocate, Path, Sample, field_name
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._media.conversion import from_user
from anyloader._sources.stored_arrays import StoredArray, as_stored

_IDENTITY_ROWS = 64
_IDENTITY_VALUES = 1024


class Arrays(BuiltInSource):
    def __init__(self, columns: Mapping[str, Any]) -> None:
        if not isinstance(columns, Mapping) or not columns:
            raise TypeError(
                'from_arrays takes a dict of columns, such as {"image": x, "label": y}. '
                "A DataFrame is opened by table()."
            )
        self._flat: dict[Path, Any] = {}
        self._columns = self._adopt(columns, ())
        lengths = {field_name(path): len(column) for path, column in self._flat.items()}
        if len(set(lengths.values())) != 1:
            raise ValueError(f"The columns must have one length, but have {lengths}.")
        self._is_columnar = all(map(_is_column, self._flat.values()))

    def _adopt(self, column: Any, path: Path) -> Any:
        if isinstance(column, Mapping):
            return {name: self._adopt(each, (*path, name)) for name, each in column.items()}
        if (stored := as_stored(column)) is not None:
            self._flat[path] = stored
            return stored
        if isinstance(column, str | bytes) or not hasattr(column, "__len__"):
            raise TypeError(f"{field_name(path)} must have one entry for each sample.")
        column = from_user(column if hasattr(column, "__array__") else list(column), path)
        if isinstance(column, np.ndarray):
            column = column.tolist() if column.dtype.kind in "OSUT" else np.asarray(column)
        elif all(isinstance(value, int | float | np.number | np.bool_) for value in column):
            column = np.array(column)
        self._flat[path] = column
        return column

    def __len__(self) -> int:
        return len(next(iter(self._flat.values())))

    def __repr__(self) -> str:
        return f"from_arrays({list(self._columns)})"

    @property
    def columnar(self) -> bool:
        return self._is_columnar

    def __getitem__(self, index: int) -> Sample:
        return _row(self._columns, index)

    def read_columns(self, indices: np.ndarray, allocate: Allocate) -> Sample:
        return _rows(self._columns, indices, allocate)

    def column(self, name: str) -> Any:
        column = self._columns.get(name)
        return column.whole() if isinstance(column, StoredArray) else column

    def identity(self) -> str:
        """From the shapes and some evenly spread rows, so that huge arrays cost nothing."""
        rows = range(0, len(self), len(self) // _IDENTITY_ROWS + 1)
        parts: list[Any] = []
        for path, column in sorted(self._flat.items(), key=lambda item: repr(item[0])):
            parts += [path, *(_glimpse(column[row]) for row in rows)]
        return f"from_arrays:{digest(*parts)}"


def _is_column(column: Any) -> bool:
    """Whether any of its rows together are an array, or a list of strings."""
    if isinstance(column, np.ndarray | StoredArray):
        return column.dtype.kind not in "OSUT"
    return all(isinstance(value, str | bytes) for value in column)


def _glimpse(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return digest(value.shape, np.asarray(value).flat[:: value.size // _IDENTITY_VALUES + 1])
    return value if isinstance(value, str | bytes) else None


def _row(column: Any, index: int) -> Any:
    if isinstance(column, dict):
        return {name: _row(each, index) for name, each in column.items()}
    return column[index]


def _rows(column: Any, indices: np.ndarray, allocate: Allocate) -> Any:
    if isinstance(column, dict):
        return {name: _rows(each, indices, allocate) for name, each in column.items()}
    if isinstance(column, list):
        return [column[index] for index in indices.tolist()]
    if isinstance(column, StoredArray):
        return column.take(indices)
    if not column.flags.c_contiguous or not column.dtype.isnative:  # `take` would copy all of it.
        return np.ascontiguousarray(column[indices], column.dtype.newbyteorder("="))
    out = allocate((len(indices), *column.shape[1:]), column.dtype)
    return column.take(indices, axis=0, out=out, mode="clip")  # "raise" buffers the output.


def from_arrays(columns: Mapping[str, Sized]) -> Dataset:
    """A dataset whose sample i holds row i of each column.

    Args:
        columns: Arrays, tensors or lists of one length, by the name of their field. Arrays are not
            copied. Memory-mapped, HDF5 and Zarr arrays stay on disk, and only the rows that a
            batch needs are read.

    Examples:
        >>> data = al.from_arrays({"image": np.zeros((5, 8, 8, 3), np.uint8), "label": range(5)})
        >>> len(data), data[0]["image"].shape
        (5, (8, 8, 3))
    """
    return Dataset(Arrays(columns))
