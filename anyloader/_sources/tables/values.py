"""Python and NumPy values from Arrow's columns, and the other way round.

Arrow's own conversions import pandas where that is installed, which would cost each worker a
second and 60 MB. These work on the arrays' buffers instead.
"""

import json
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from anyloader._sources.pieces import Pieces

# For fewer rows than this, a call of Arrow's `take` costs more than it saves.
_FEW_ROWS = 12
_arrow_type = cache(pa.from_numpy_dtype)
_TAKE = pc.get_function("array_take")  # `Array.take` costs several microseconds more.


class Values:
    """Random access to one column, which lies in one or more Arrow arrays."""

    def __init__(self, chunks: Sequence[pa.Array]) -> None:
        self._chunks = chunks
        self._pieces = Pieces(map(len, chunks))
        self._arrays = [view(chunk) for chunk in chunks]
        kind = chunks[0].type
        self._has_tensors = isinstance(kind, pa.FixedShapeTensorType)
        is_list = isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
        self._has_vectors = is_list and dtype_of(kind.value_type) is not None

    def one(self, row: int) -> Any:
        """One row's value. A tensor, or a list of numbers, is an array."""
        number, row = self._pieces.find(row)
        scalar = self._chunks[number][row]
        if self._has_vectors and scalar.is_valid and (vector := view(scalar.values)) is not None:
            return vector
        if self._has_tensors and scalar.is_valid:  # Arrow's `to_numpy` mistakes a permutation.
            numbers = view(flat := scalar.value.values)
            array = np.array(flat.to_pylist()) if numbers is None else numbers
            return array.reshape(scalar.type.shape).transpose(
                scalar.type.permutation or range(len(scalar.type.shape))
            )
        return scalar.as_py()

    def many(self, rows: np.ndarray) -> np.ndarray | list[Any]:
        """The values of some rows: a list, or an array where they are numbers with no gaps."""
        if self._has_vectors or self._has_tensors:
            return [self.one(row) for row in rows.tolist()]
        if len(self._chunks) == 1:
            return self._take(0, rows)[0]
        if len(rows) < _FEW_ROWS * len(self._chunks):
            places = map(self._pieces.find, rows.tolist())
            return [self._chunks[number][row].as_py() for number, row in places]
        return self._pieces.gather(rows, self._take)[0]

    def _take(self, number: int, rows: np.ndarray) -> list[Any]:
        if (array := self._arrays[number]) is not None:
            return [array[rows]]
        chunk = self._chunks[number]
        if len(rows) < _FEW_ROWS:
            return [[chunk[row].as_py() for row in rows.tolist()]]
        return [_TAKE.call([chunk, from_numpy(rows)]).to_pylist()]


class JsonValues(Values):
    """A column that Arrow has no exact type for, kept as the JSON text of each value."""

    def one(self, row: int) -> Any:
        return json.loads(super().one(row) or "null")

    def many(self, rows: np.ndarray) -> list[Any]:
        return json.loads(b"[%b]" % b",".join([text or b"null" for text in super().many(rows)]))


def plain(array: pa.Array) -> pa.Array:
    """The same values in one of the types that `Values` reads."""
    if pa.types.is_dictionary(array.type):
        array = array.dictionary_decode()
    if isinstance(array.type, pa.ExtensionType):  # A process knows one only if it imported it.
        array = array.storage
    return array.cast(pa.large_string()) if pa.types.is_string_view(array.type) else array


def as_json(values: Sequence[Any]) -> pa.Array:
    """The array that `JsonValues` reads. It is of bytes, which tells it from one of strings."""
    texts = [b"" if value is None else json.dumps(value).encode() for value in values]
    return from_bytes(texts, pa.binary())


def dtype_of(kind: pa.DataType) -> np.dtype | None:
    """The dtype for one of Arrow's types of number, and None for any other type."""
    if pa.types.is_floating(kind):
        return np.dtype(f"float{kind.bit_width}")
    return np.dtype(str(kind)) if pa.types.is_integer(kind) else None


def view(array: pa.Array) -> np.ndarray | None:
    """The memory of an array of numbers with no gaps, and None for any other array."""
    if (dtype := dtype_of(array.type)) is None or array.null_count:
        return None
    data = array.buffers()[1] or b""
    return np.frombuffer(data, dtype, len(array), array.offset * dtype.itemsize)


def from_numpy(numbers: np.ndarray) -> pa.Array:
    """A flat Arrow array of the same numbers."""
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(_arrow_type(numbers.dtype), numbers.size, [None, buffer])


def from_bytes(values: list[bytes], kind: pa.DataType) -> pa.Array:
    """An array of `pa.string()` or `pa.binary()`, as `kind` says."""
    offsets = np.cumsum([0, *map(len, values)], dtype=np.int32)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(kind, len(values), buffers)


def arrow_file(*pieces: bytes) -> pa.BufferReader:
    """A copy in Arrow's own memory, since its threads may still read it while Python exits."""
    stream = pa.BufferOutputStream()
    stream.writelines(pieces)
    return pa.BufferReader(stream.getvalue())
