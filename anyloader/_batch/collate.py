"""The default collate: samples are written into the batch as they arrive."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from anyloader._core.errors import PipelineError
from anyloader._core.trees import (
    Allocate,
    Listed,
    Path,
    Ragged,
    Record,
    Sample,
    field_name,
    leaves,
    map_leaves,
)
from anyloader._media.derived import Patched
from anyloader._media.pixels import Pixels, lookup_table
from anyloader._media.unnormalized import Patch, Unnormalized

_NUMBERS = {bool: np.dtype(bool), int: np.dtype(np.int64), float: np.dtype(np.float64)}


class Collector(Protocol):
    """Collects one field from every row of a batch."""

    def put(self, row: int, value: Any) -> None:
        """Store a row's value, or raise `Mismatch` if it cannot be stacked with the first.

        A row is put a second time when a bad sample is replaced.
        """

    def finish(self) -> Any: ...


class CollateError(PipelineError):
    """Samples differ in a way that keeps them from being stacked."""


class Mismatch(Exception):
    """A value cannot be stacked with an earlier one.

    Args:
        earlier: A description of the earlier value.
        value: The value that differs from it.
        rows: The rows of the two. By default, the first row and the one that is being filled.
        path: Where the values lie in their samples.
    """

    def __init__(
        self, earlier: str, value: Any, rows: tuple[int, int] | None = None, path: Path = ()
    ) -> None:
        self.earlier, self.value, self.rows, self.path = earlier, value, rows, path

    def explain(self, first: str, second: str) -> CollateError:
        """The error for users. `first` and `second` name the two samples."""
        remedy = (
            "Make them alike (resize or crop images, pad or cast the rest), keep the field as a "
            "list with T.AsList, leave it out with select(), or pass a collate_fn. For boxes, map "
            "PadBoxes or ListTargets."
        )
        value, name = self.value, ".".join(map(str, self.path))
        if _is_numeric_array(value) and self.earlier.startswith(f"shape {value.shape} and"):
            wide = "float32" if "float" in f"{self.earlier} {value.dtype}" else "int64"
            remedy = f'Give them one dtype: data.map(lambda x: x.astype("{wide}"), field="{name}").'
        elif isinstance(value, np.ndarray | Pixels) and self._differs_in_channels(value.shape):
            remedy = (
                "One has colour channels and the other has none. If these are masks, map a "
                f'function with field="{name}" that turns colours into class numbers.'
            )
        return CollateError(
            f"Cannot collate {field_name(self.path) if self.path else 'the samples'}: {first} has "
            f"{self.earlier}, but {second} has {_describe(value)}. {remedy}"
        )

    def _differs_in_channels(self, shape: tuple[int, ...]) -> bool:
        others = [shape[:2]] if len(shape) == 3 else [(*shape, 3), (*shape, 4)]
        return len(shape) > 1 and any(self.earlier.startswith(f"shape {e} and") for e in others)


def _describe(value: Any) -> str:
    if isinstance(value, np.ndarray | Pixels):
        return f"shape {value.shape} and dtype {value.dtype}"
    if isinstance(value, Mapping):
        return f"the keys {list(value)}"
    if isinstance(value, list | tuple):
        return f"a list of {len(value)}"
    return f"{value!r:.40} ({_NUMBERS.get(type(value), type(value).__name__)})"


class Collator:
    """Stacks `rows` samples.

    With `defer`, a pending `Normalize` is left to the device. With `channels_last`, images of the
    shape (C, H, W) lie in memory as (H, W, C).
    """

    def __init__(
        self,
        rows: int,
        allocate: Allocate = np.empty,
        defer: bool = False,
        channels_last: bool = False,
    ) -> None:
        self.rows, self.allocate = rows, allocate
        self.defer, self.channels_last = defer, channels_last
        self._root: Collector | None = None

    def put(self, row: int, sample: Sample) -> None:
        """Add a sample. Rows must come in order, and row 0 decides how each field is collected."""
        if not row or self._root is None:
            self._root = self._collector(sample)
        self._root.put(row, sample)

    def finish(self) -> Sample:
        assert self._root is not None
        return self._root.finish()

    def _collector(self, first: Any) -> Collector:
        if isinstance(first, Listed):
            return _ListCollector(self)
        if isinstance(first, Ragged):
            return _RaggedCollector(self.rows)
        if _is_numeric_array(first):
            return _ArrayCollector(first, self)
        if isinstance(first, Record):
            return _RecordCollector(self)
        if isinstance(first, Mapping):
            return _TreeCollector(
                first, {key: self._collector(value) for key, value in first.items()}
            )
        if isinstance(first, list | tuple) and any(_is_numeric_array(v) for _, v in leaves(first)):
            return _TreeCollector(
                first, {i: self._collector(value) for i, value in enumerate(first)}
            )
        return _ValueCollector(self.rows)


def _is_numeric_array(value: Any) -> bool:
    return isinstance(value, np.ndarray | Pixels) and value.dtype.kind not in "OSUT"


class _TreeCollector:
    """Dicts, lists and tuples, with a collector for each of their entries."""

    def __init__(self, first: Any, columns: dict[Any, Collector]) -> None:
        self._columns = columns
        self._kind: Any = dict if isinstance(first, Mapping) else type(first)
        self._described = _describe(first)

    def put(self, row: int, value: Any) -> None:
        if self._kind is dict:
            alike = isinstance(value, dict | Mapping) and value.keys() == self._columns.keys()
        else:
            alike = isinstance(value, list | tuple) and len(value) == len(self._columns)
        if not alike:
            raise Mismatch(self._described, value)
        for key, column in self._columns.items():
            try:
                column.put(row, value[key])
            except Mismatch as mismatch:
                mismatch.path = (key, *mismatch.path)
                raise

    def finish(self) -> Any:
        done = {}
        for key, column in self._columns.items():
            try:
                done[key] = column.finish()
            except Mismatch as mismatch:
                mismatch.path = (key, *mismatch.path)
                raise
        if self._kind is dict:
            return done
        return list(done.values()) if self._kind is list else tuple(done.values())


class _ArrayCollector:
    """Arrays, and pixels that are rendered straight into their row."""

    def __init__(self, first: np.ndarray | Pixels, collator: Collator) -> None:
        self._shape, self._dtype = first.shape, first.dtype
        self._rows, self._allocate = collator.rows, collator.allocate
        self._affine, self._planar, self._is_moved = None, False, False
        self._patches: dict[int, Patch] = {}
        if isinstance(first, Pixels) and (first._planar or not first._flat):
            self._affine = _unpatched(first)[0]._affine if collator.defer else None
            self._planar = first._planar
            self._is_moved = collator.channels_last and first._planar and not first._flat
        self._out = self._empty(self._dtype if self._affine is None else np.dtype(np.uint8))

    def put(self, row: int, value: Any) -> None:
        lazy = isinstance(value, Pixels)
        alike = lazy or isinstance(value, np.ndarray | np.generic)
        if not alike or value.shape != self._shape or value.dtype != self._dtype:
            raise Mismatch(f"shape {self._shape} and dtype {self._dtype}", value)
        if self._affine is not None:
            self._patches.pop(row, None)
            image, patch = _unpatched(value) if lazy else (value, None)
            if lazy and image._affine is self._affine and image._planar == self._planar:
                value = image._normalize(None)
                self._patches |= {row: patch} if patch else {}
            else:
                self._normalize_here(row)
        if lazy and not self._is_moved:
            value.render(self._out[row])
        elif lazy and value._planar and not value._flat:
            replace(value, _planar=False).render(np.moveaxis(self._out[row], 0, -1))
        else:
            self._out[row] = value.render() if lazy else value

    def _empty(self, dtype: np.dtype) -> np.ndarray:
        rows, dtype = self._rows, dtype.newbyteorder("=")
        if not self._is_moved:
            return self._allocate((rows, *self._shape), dtype)
        return np.moveaxis(self._allocate((rows, *self._shape[1:], self._shape[0]), dtype), -1, 1)

    def _normalize_here(self, rows: int) -> None:
        """Finish the first `rows` rows here, since a device can apply only one `Normalize`."""
        unfinished, self._affine, self._out = self.finish(), None, self._empty(self._dtype)
        for row in range(rows):
            self._out[row] = unfinished[row]

    def finish(self) -> np.ndarray | Unnormalized:
        if self._affine is None:
            return self._out
        axis = 1 if self._planar else self._out.ndim - 1
        return Unnormalized(self._out, lookup_table(self._affine), axis, self._patches)


def _unpatched(image: Pixels) -> tuple[Pixels, Patch | None]:
    """If `RandomErasing` was the last step, the image before it and the box that it erases.

    Otherwise, the image as it is and None.
    """
    if isinstance(image._source, Patched) and replace(image, _planar=False)._is_untouched:
        return replace(image._source.image, _planar=image._planar), image._source.patch
    return image, None


class _ListCollector:
    """Values that are not stacked. Each row's images are decoded into memory of their own."""

    def __init__(self, collator: Collator) -> None:
        self._allocate = collator.allocate
        self._values: list[Any] = [None] * collator.rows

    def put(self, row: int, value: Any) -> None:
        if not isinstance(value, Listed):
            raise Mismatch("a value that is kept in a list", value)
        self._values[row] = map_leaves(self._finished, value.value)

    def finish(self) -> list[Any]:
        return self._values

    def _finished(self, _: Path, leaf: Any) -> Any:
        if isinstance(leaf, Pixels):
            return leaf.render(self._allocate(leaf.shape, leaf.dtype))
        return np.array(leaf) if isinstance(leaf, np.ndarray) else leaf


class _RaggedCollector:
    """Arrays that may differ in length, which stay a list for a batch stage to join."""

    def __init__(self, rows: int) -> None:
        self._parts: list[Any] = [None] * rows

    def put(self, row: int, value: Any) -> None:
        self._parts[row] = np.asarray(value)

    def finish(self) -> list[np.ndarray]:
        filled = [(row, part) for row, part in enumerate(self._parts) if len(part)]
        for row, part in filled[1:]:
            first, model = filled[0]
            if (part.shape[1:], part.dtype) != (model.shape[1:], model.dtype):
                raise Mismatch(_describe(model), part, (first, row))
        return self._parts


class _RecordCollector:
    """JSON objects. A missing key counts as null, and what cannot be stacked stays a list."""

    def __init__(self, collator: Collator) -> None:
        self._collator = collator
        self._records: list[Any] = [None] * collator.rows

    def put(self, row: int, value: Any) -> None:
        self._records[row] = value

    def finish(self) -> Any:
        return self._column(self._records)

    def _column(self, values: list[Any]) -> Any:
        given = [each for each in values if each is not None]
        if given and all(isinstance(each, Mapping) for each in given):
            keys = dict.fromkeys(key for each in given for key in each)
            return {key: self._column([(each or {}).get(key) for each in values]) for key in keys}
        types = set(map(type, values))
        if len(types) > 1 and types <= {int, float, type(None)}:
            # JAX makes float32 of it, which would round a large whole number, such as an id.
            is_exact = all(type(each) is float or abs(each) <= 1 << 24 for each in given)
            return np.array(values, np.float64) if is_exact else values
        if not any(isinstance(each, np.ndarray | Pixels) for each in given):
            collector: Collector = _ValueCollector(len(values))
            faults: tuple[type[Exception], ...] = (Mismatch, PipelineError)
        else:  # Arrays do not come from JSON but from a transform, so they must stack as usual.
            collector, faults = self._collator._collector(given[0]), ()
        with suppress(*faults):
            for row, value in enumerate(values):
                collector.put(row, value)
            return collector.finish()
        return values


class _ValueCollector:
    """Numbers and lists of them, which become an array, or anything else, which stays a list."""

    def __init__(self, rows: int) -> None:
        self._values: list[Any] = [None] * rows

    def put(self, row: int, value: Any) -> None:
        is_text_array = isinstance(value, np.ndarray) and not _is_numeric_array(value)
        self._values[row] = value.tolist() if is_text_array else value

    def finish(self) -> Any:
        return collate_values(self._values)


def collate_values(values: list[Any]) -> Any:
    """The batch of one field whose values are not numeric arrays, such as numbers or strings."""
    kinds = set(map(type, values))
    kind = kinds.pop() if len(kinds) == 1 else object
    if issubclass(kind, np.integer | np.floating):
        return np.array(values)
    if kind in (str, *_NUMBERS):
        try:
            return values if kind is str else np.array(values, _NUMBERS[kind])
        except OverflowError:
            raise PipelineError(
                f"{max(values, key=abs)} does not fit in int64. "
                "Turn that field into text or floats."
            ) from None
    arrays: list[Any] = [_as_numbers(value) for value in values]
    first = next((row for row, a in enumerate(arrays) if a is not None), None)
    if first is None:
        return values
    model = arrays[first]
    for row, array in enumerate(arrays):
        if array is None or array.shape != model.shape or array.dtype != model.dtype:
            shown = [a if np.ndim(a) else values[r] for r, a in ((first, model), (row, array))]
            raise Mismatch(_describe(shown[0]), shown[1], (first, row))
    return np.array(arrays)


def _as_numbers(value: Any) -> np.ndarray | None:
    innermost = value
    while isinstance(innermost, list | tuple) and innermost:
        innermost = innermost[0]
    if not isinstance(innermost, int | float | np.number | np.bool_ | np.ndarray):
        return None
    try:
        array = np.asarray(value)
    except ValueError:  # Ragged, as the polygons of a mask are.
        return None
    return array if _is_numeric_array(array) else None
