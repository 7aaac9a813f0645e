"""Sources whose samples are those of other datasets: subsets and concatenations."""

import copy
from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from anyloader._core.context import Context
from anyloader._core.digest import digest
from anyloader._core.errors import PipelineError
from anyloader._core.trees import Allocate, Path, Sample, leaves, map_leaves
from anyloader._dataset.order import Order
from anyloader._dataset.source import BuiltInSource
from anyloader.transforms._batch.labels import add_field

if TYPE_CHECKING:
    from anyloader._dataset.dataset import Dataset
    from anyloader._dataset.reader import SampleReader

CollateFn = Callable[[list[Any]], Any]


class ColumnsDiffer(PipelineError):
    """The parts of a concatenation give columns that cannot be joined as they are."""


class StepPart(NamedTuple):
    """The dataset from which the steps of one part are made, and that part's own `collate_fn`."""

    data: "Dataset"
    collate_fn: CollateFn | None


class View(BuiltInSource):
    """A source whose samples are those of other datasets, transforms included."""

    parts: Sequence["Dataset"]
    # Whether it has weights or a strategy, which only its own order can follow.
    needs_order = False
    # A field that the view adds itself, and that its `column` gives without loading any sample.
    own_field: str | None = None

    @abstractmethod
    def find(self, index: int) -> tuple["Dataset", int]:
        """The part that holds a sample, and its index there."""

    def __getitem__(self, index: int) -> Sample:
        return self.load(index, 0, Context())

    def load(self, index: int, key: int, context: Context) -> Sample:
        """As `SampleReader.load`."""
        part, index = self.find(index)
        return part._reader.load(index, key, context)

    def load_columns(self, indices: np.ndarray, allocate: Allocate, context: Context) -> Sample:
        """As `SampleReader.load_columns`, for a view that is `columnar`."""
        raise NotImplementedError

    @property
    def columnar(self) -> bool:
        return type(self).load_columns is not View.load_columns

    def gather(self, values_of: Callable[["Dataset"], np.ndarray]) -> np.ndarray:
        """One value for each of its samples, from one for each sample of each part."""
        values = {id(part): values_of(part) for part in self.parts if len(part)}
        found = map(self.find, range(len(self)))
        return np.array([values[id(part)][index] for part, index in found])

    def with_parts(self, change: Callable[["Dataset"], "Dataset"]) -> Self:
        """The same view of changed parts, each of which keeps its length."""
        new = copy.copy(self)
        new.parts = tuple(map(change, self.parts))
        return new

    def order_with(self, order: Order | None) -> Order | None:
        """The order to use when a loader is given `order`."""
        inner = (each.view for part in self.parts for each in part._reader.walk())
        if any(view is not None and view.needs_order for view in inner):
            raise ValueError(
                f"{self!r} would lose the weights or strategy of the mix inside it. Take subsets "
                "of the parts, or join them, before mixing."
            )
        return order

    def step_parts(self, whole: "Dataset", has_collate_fn: bool) -> Sequence[StepPart]:
        """For a view whose steps each come from one part, how to make the steps of each part.

        `whole` is the dataset whose source this is. `StepChoices.part` says which part a step
        takes.
        """
        return ()


class Subset(View):
    def __init__(self, data: "Dataset", rows: Any) -> None:
        self.parts, self.classes = (data,), data.source.classes
        self._rows = row_numbers(rows, len(data))

    @property
    def rows(self) -> range | np.ndarray:
        return self._rows

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"subset of {self.parts[0].source!r}"

    def find(self, index: int) -> tuple["Dataset", int]:
        return self.parts[0], int(self._rows[index])

    def load(self, index: int, key: int, context: Context) -> Sample:
        context.order = "chosen"
        return super().load(index, key, context)

    def load_columns(self, indices: np.ndarray, allocate: Allocate, context: Context) -> Sample:
        return self.parts[0]._reader.load_columns(self.rows_at(indices), allocate, context)

    def rows_at(self, indices: np.ndarray) -> np.ndarray:
        rows = self._rows
        return rows.start + rows.step * indices if isinstance(rows, range) else rows[indices]

    def narrow(self, fields: Sequence[str]) -> "Subset":
        return self.with_parts(lambda part: part.select(fields))

    def gather(self, values_of: Callable[["Dataset"], np.ndarray]) -> np.ndarray:
        return values_of(self.parts[0])[np.asarray(self.rows, np.int64)]

    def identity(self) -> str:
        return f"subset:{digest(self.parts[0]._reader.identity, len(self.parts[0]), self.rows)}"


class Located(Subset):
    """Every sample of a dataset, with a field that says where it lies."""

    own_field: str

    def __init__(self, data: "Dataset", field: str, is_alone: bool = False) -> None:
        super().__init__(data, slice(None))
        self.own_field, self._is_alone = field, is_alone

    def __repr__(self) -> str:
        return repr(self.parts[0].source)

    @property
    def columnar(self) -> bool:
        return False

    def load(self, index: int, key: int, context: Context) -> Sample:
        (part,) = self.parts
        sample = {} if self._is_alone else part._reader.load(index, key, context)
        return add_field(sample, self.own_field, part.locate(index))

    def column(self, name: str) -> list[str] | None:
        return list(map(self.parts[0].locate, range(len(self)))) if name == self.own_field else None

    def narrow(self, fields: Sequence[str]) -> "Subset":
        """If only the paths are wanted, no file is opened, so that a bad one can be left out."""
        return Located(self.parts[0], self.own_field, {*fields} == {self.own_field})

    def identity(self) -> str:
        return self.parts[0]._reader.identity


def row_numbers(rows: Any, size: int) -> range | np.ndarray:
    if isinstance(rows, slice):
        return range(size)[rows]
    if isinstance(rows, range) and rows and 0 <= rows[0] < size and 0 <= rows[-1] < size:
        return rows
    array = np.asarray(rows)
    if array.dtype == bool and array.shape == (size,):
        return np.flatnonzero(array)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise ValueError(
            f"subset takes indices, a slice or a mask of {size} booleans, not {rows!r:.80}. "
            "For the first n samples, write subset(range(n))."
        )
    array = array.astype(np.int64)
    if (outside := array[(array < -size) | (array >= size)]).size:
        raise IndexError(f"Index {outside[0]} is outside a dataset of {size} samples.")
    return np.where(array < 0, array + size, array)


class Concat(View):
    def __init__(self, parts: Iterable["Dataset"]) -> None:
        self.parts = tuple(parts)
        _check_labels_agree(self.parts)
        self.starts = [0, *accumulate(map(len, self.parts))]
        names = [None if (each := p.source.classes) is None else list(each) for p in self.parts]
        self.classes = names[0] if all(each == names[0] for each in names) else None

    def __len__(self) -> int:
        return self.starts[-1]

    def __repr__(self) -> str:
        return f"concat({[part.source for part in self.parts]})"

    def find(self, index: int) -> tuple["Dataset", int]:
        number = bisect_right(self.starts, index) - 1
        return self.parts[number], index - self.starts[number]

    def load_columns(self, indices: np.ndarray, allocate: Allocate, context: Context) -> Sample:
        numbers = np.searchsorted(self.starts, indices, side="right") - 1
        pieces = []
        for number in np.flatnonzero(np.bincount(numbers)).tolist():
            rows = np.flatnonzero(numbers == number)
            there = indices[rows] - self.starts[number]
            pieces.append((rows, self.parts[number]._reader.load_columns(there, np.empty, context)))
        return _join_columns(pieces, allocate)

    def gather(self, values_of: Callable[["Dataset"], np.ndarray]) -> np.ndarray:
        parts = [part for part in self.parts if len(part)] or self.parts[:1]
        return np.concatenate([values_of(part) for part in parts])

    def identity(self) -> str:
        return f"concat:{digest(*[(part._reader.identity, len(part)) for part in self.parts])}"


def _check_labels_agree(parts: Sequence["Dataset"]) -> None:
    known: dict[int, str] = {}
    for part in parts:
        for names in _label_names(part._reader):
            for label, name in enumerate(names):
                if known.setdefault(label, name) != name:
                    raise ValueError(
                        f"Label {label} is {known[label]!r} in one dataset and {name!r} in "
                        "another. Open them all with one list of names, as in image_folder(root, "
                        "classes=names). For separate tasks, give each one's labels a field of its "
                        'own with rename(label="..."), or renumber them with '
                        'map(function, field="label").'
                    )


def _label_names(data: "SampleReader") -> list[Sequence[str]]:
    """The class names of each source whose `label` reaches the end of `data` as it is."""
    for effects in (step.effects() for step in data.pipeline.transforms):
        is_dropped = effects.keeps is not None and "label" not in effects.keeps
        if is_dropped or "label" in (*effects.renames, *(effects.writes or ())):
            return []
    if data.parts:
        return [names for part in data.parts for names in _label_names(part)]
    return [] if data.source.classes is None else [data.source.classes]


def column_forms(columns: Sample) -> dict[Path, Any]:
    """For each column, the shape and dtype of a row, or else the type of its values."""
    return {
        path: type(column[0]) if isinstance(column, list) else (column.shape[1:], column.dtype)
        for path, column in leaves(columns)
    }


def _join_columns(pieces: Sequence[tuple[np.ndarray, Sample]], allocate: Allocate) -> Sample:
    """Join pieces into one batch. Each piece has its rows in the batch, and its columns."""
    size = sum(len(rows) for rows, _ in pieces)
    flat = [dict(leaves(columns)) for _, columns in pieces]
    forms = [column_forms(columns) for _, columns in pieces]
    if any(form != forms[0] for form in forms):
        raise ColumnsDiffer("The parts' columns differ, so they must be collated sample by sample.")

    def joined(path: Path, model: Any) -> Any:
        is_list = isinstance(model, list)
        out: Any = [None] * size if is_list else allocate((size, *model.shape[1:]), model.dtype)
        for (rows, _), columns in zip(pieces, flat, strict=True):
            if is_list:
                for row, value in zip(rows.tolist(), columns[path], strict=True):
                    out[row] = value
            else:
                out[rows] = columns[path]
        return out

    return map_leaves(joined, pieces[0][1])
