"""One value for every sample of a dataset, as a flat array, without decoding where that can be."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from anyloader._core.digest import fingerprint
from anyloader._core.errors import PipelineError, is_samples_fault
from anyloader._core.trees import Sample, read_field
from anyloader._dataset.jobs import Reading
from anyloader._jobs.job import IF_WORTH_IT, JobWorkers
from anyloader._media.pixels import Pixels
from anyloader._storage.index import DependOn, Index, cached_index
from anyloader.transforms._base import Transform, require_field

if TYPE_CHECKING:
    from anyloader._dataset.dataset import Dataset

Steps = tuple[Transform, ...]
_MOST_TRIED = 1000  # How many bad samples may come before the one that shows the fields.


def find_follower(data: Dataset, choice: str, field: str | None) -> Transform | None:
    """The first transform that obeys an order's `choice`, on `field` if one is given."""
    steps = tuple(step for each in data._reader.walk() for step in each.pipeline.transforms)
    at = follower_place(steps, choice, field)
    return None if at is None else steps[at]


def follower_place(steps: Steps, choice: str, field: str | None) -> int | None:
    """The place of that transform among `steps`."""
    for at, step in enumerate(steps):
        effects = step.effects()
        reads = effects.reads or ("image",)
        if choice in effects.follows and not step._children() and field in (None, reads[0]):
            return at
    return None


def gather(
    data: Dataset, read: Callable[[Dataset, Steps], np.ndarray], later: Steps = (), field: str = ""
) -> np.ndarray:
    """`read(innermost dataset, all its samples' transforms)` for each, in the order of `data`.

    A view that makes the wanted `field` itself counts as innermost.
    """
    steps, view = (*data._reader.pipeline.transforms, *later), data._reader.view
    if view is None or view.own_field == stored_name(field, steps):
        return read(data, steps)
    return view.gather(lambda part: gather(part, read, steps, field))


def stored_name(name: str, steps: Steps) -> str:
    """What the source calls the field that is called `name` after `steps`."""
    for step in reversed(steps):
        name = step.effects()._name_before(name)
    return name


def stored_column(data: Dataset, name: str) -> Sequence[Any] | np.ndarray | None:
    """A field as the source holds it, or None if the samples have to be loaded to find it."""
    try:
        column = data.source.column(name)
    except ValueError:  # A transform makes that field, or a bad row is to be named by loading it.
        if data.source.runs_user_code:
            raise
        return None
    if column is not None and len(column) != len(data):
        raise ValueError(
            f"{data.source!r} gave {len(column)} values for the column {name!r}, and has "
            f"{len(data)} samples. Its column() must give one for each."
        )
    return column


def is_function(step: Transform) -> bool:
    return step._runs_user_code and not step._is_users_class


def field_values(data: Dataset, name: str, workers: JobWorkers = IF_WORTH_IT) -> np.ndarray:
    """A field of small values, such as labels, as the pipeline leaves it. Dots reach into dicts."""
    # Only the rows that `data` holds are read, since a subset may have left out bad ones.
    leaves: list[tuple[Dataset, Steps]] = []
    starts = [0]

    def numbered(leaf: Dataset, steps: Steps) -> np.ndarray:
        leaves.append((leaf, steps))
        starts.append(starts[-1] + len(leaf))
        return np.arange(*starts[-2:])

    numbers = gather(data, numbered, field=name)
    if data._reader.view is None:
        wanted, places = numbers, numbers
    else:
        wanted, places = np.unique(numbers, return_inverse=True)
    rows = np.split(wanted, wanted.searchsorted(starts[1:-1]))
    parts = [
        _leaf_values(leaf, steps, name, own - start, workers)
        for (leaf, steps), own, start in zip(leaves, rows, starts, strict=False)
        if len(own)
    ]
    if len({(part.dtype.kind in "biuf", part.shape[1:]) for part in parts}) > 1:
        parts = [_as_array([value for part in parts for value in part.tolist()])]
    values = np.concatenate(parts)[places] if parts else np.empty(0)
    if len(values) and values.dtype == object and all(each is None for each in values):
        # No source has it. A view may add it, as a mix adds `source`.
        with data._reader.keep_globals():
            require_field(data._reader.load(0, 0), name, "A column")
        return _scan(data, range(len(data)), name, workers)
    return values


def _leaf_values(
    leaf: Dataset, steps: Steps, name: str, rows: np.ndarray, workers: JobWorkers
) -> np.ndarray:
    dropped = [at for at, step in enumerate(steps) if _drops(step, name, steps[at + 1 :])]
    steps = steps[: min(dropped, default=None)]  # An order may use what the batch leaves out.
    # Only the steps up to the last that may change the field have to run.
    names = [stored_name(name, steps[at:]) for at in range(len(steps) + 1)]
    writers = [at + 1 for at, s in enumerate(steps) if s.effects()._may_write(names[at + 1])]
    last = max(writers, default=0)
    if not last and (stored := stored_column(leaf, names[0])) is not None:
        return _as_array(stored)[rows]
    data = leaf._with_transforms(steps[:last])
    if not last and (own := holding_fields(data, names[:1])):
        data = data.select(own)._with_transforms(())
    scan = partial(_scan, data, rows, names[last], workers)
    if last or not leaf.source.is_stamped or leaf.source.runs_user_code:
        return scan()
    found: list[np.ndarray] = []

    def index(_: DependOn) -> Index:
        found.append(values := scan())
        return Index({} if values.dtype.hasobject else {"values": values})

    key = fingerprint((leaf.source, leaf._reader.options.kinds, names[0], rows))
    kept = cached_index("column1", key, index).arrays.get("values")
    return kept if kept is not None else found[0] if found else scan()


def _scan(data: Dataset, rows: range | np.ndarray, name: str, workers: JobWorkers) -> np.ndarray:
    reading = Reading(data, rows, partial(_value, name))
    return _as_array(reading.values(f"Reading {name!r}", workers))


def _value(name: str, sample: Sample) -> Any:
    try:
        value = read_field(sample, name)
    except KeyError:
        return None
    if isinstance(value, Pixels):
        raise PipelineError(
            f"{name!r} holds images, which are too large for a column. Map a function that puts "
            "the number that you want in a field of its own, or use filter()."
        )
    return value


def holding_fields(data: Dataset, names: Sequence[str]) -> list[str] | None:
    """The fields that hold these, perhaps nested, in the first good sample. None if not all."""
    own: list[str] = []
    for index in range(min(len(data), _MOST_TRIED)):
        try:
            with data._reader.keep_globals():
                own = list(data._reader.load(index, 0))
            break
        except Exception as error:
            if not is_samples_fault(error):
                raise
    inside = ([each for each in own if f"{name}.".startswith(f"{each}.")] for name in names)
    found = [max(fields, key=len, default=None) for fields in inside]
    return None if None in found else list(dict.fromkeys(map(str, found)))


def _drops(step: Transform, name: str, later: Steps) -> bool:
    """Whether `step` leaves the field out, and nothing later can bring it back."""
    keeps = step.effects().keeps
    if keeps is None or any(each.effects()._may_write(name) for each in later):
        return False
    return not any(f"{stored_name(name, later)}.".startswith(f"{kept}.") for kept in keeps)


def _as_array(values: Any) -> np.ndarray:
    """Numbers with gaps become floats with NaN, unless that would round a whole number."""
    if isinstance(values, np.ndarray) and values.dtype != object:
        return values
    types = set(map(type, values))
    if types == {str} or not types & {str, bytes, dict, type(None)}:
        with suppress(ValueError):  # They are ragged.
            return np.array(values, np.dtypes.StringDType() if types == {str} else None)
    elif types - {type(None)} and types <= {int, float, type(None)}:
        is_exact = all(abs(each) <= 2**53 for each in values if type(each) is int)
        return np.array(values, np.float64 if is_exact else object)
    return np.fromiter(values, object, len(values))
