"""Arrays that stay on disk, as those of HDF5, Zarr and Dask do, read only a few rows at a time."""

import os
import sys
from typing import Any

import numpy as np

from anyloader._core.held_file import HeldFile


class StoredArray:
    """Rows of a chunked array, by one index or an array of them."""

    def __init__(self, array: Any) -> None:
        self._array = array
        self.shape, self.dtype = tuple(array.shape), np.dtype(array.dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: int) -> Any:
        row = np.asarray(self._opened()[int(index)])
        return row.item() if not row.ndim and self.dtype.kind in "OSUT" else row[()]

    def take(self, indices: np.ndarray) -> np.ndarray:
        rows, places = np.unique(indices, return_inverse=True)  # These libraries want them sorted.
        return np.asarray(self._opened()[rows], self.dtype.newbyteorder("="))[places]

    def whole(self) -> np.ndarray:
        return np.asarray(self._opened()[...])

    def _opened(self) -> Any:
        return self._array


class _Hdf5(StoredArray):
    """An h5py dataset cannot be pickled, and dies with its `File`, so this one opens its own."""

    def __init__(self, array: Any) -> None:
        super().__init__(array)
        array.file.flush()
        self._file, self._name = HeldFile(os.path.abspath(array.file.filename)), array.name

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_array": None}

    def _opened(self) -> Any:
        if not self._array:
            import h5py

            name = self._file.name()
            try:  # The trainer may have it open for writing, and so hold its lock.
                self._array = h5py.File(name, "r", locking=False)[self._name]
            except OSError:  # This process has it open already, and HDF5 wants the same settings.
                self._array = h5py.File(name, "r")[self._name]
        return self._array


def as_stored(column: Any) -> StoredArray | None:
    """`column` as a `StoredArray`, if it is a chunked array of rows that a worker can reach."""
    if (h5py := sys.modules.get("h5py")) and isinstance(column, h5py.Dataset):
        is_file = column.ndim and column.file.driver == "sec2"
        return _Hdf5(column) if is_file else None
    is_chunked = all(hasattr(column, name) for name in ("chunks", "shape", "dtype", "__getitem__"))
    return StoredArray(column) if is_chunked and column.shape else None
