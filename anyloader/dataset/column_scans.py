"""One value for every sample of a dataset, as a flat array, without decoding where that can be."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from anyloader.core.errors import is_samples_fault
from anyloader.core.trees import Sample
from anyloader.transforms.base import Transform, require_field

if TYPE_CHECKING:
    from anyloader.dataset.dataset import Dataset

Steps = tuple[Transform, ...]


def find_follower(data: Dataset, choice: str, field: str | None) -> Transform | None:
    """The first transform that obeys an order's `choice`, on `field` if one is given."""
    steps = tuple(step for each in data.walk() for step in each.pipeline.transforms)
    at = follower_place(steps, choice, field)
    return None if at is None else steps[at]


def follower_place(steps: Steps, choice: str, field: str | None) -> int | None:
    """The place of that transform among `steps`."""
    for at, step in enumerate(steps):
        effects = step.effects()
        reads = effects.reads or ("image",)
        if choice in effects.follows and not step.children() and field in (None, reads[0]):
            return at
    return None


def gather(
    data: Dataset, read: Callable[[Dataset, Steps], np.ndarray], later: Steps = ()
) -> np.ndarray:
    """`read(innermost dataset, all its samples' transforms)` for each, in the order of `data`."""
    steps = (*data.pipeline.transforms, *later)
    if data.view is None:
        return read(data, steps)
    return data.view.gather(lambda part: gather(part, read, steps))


def stored_name(name: str, steps: Steps) -> str:
    """What the source calls the field that is called `name` after `steps`."""
    for step in reversed(steps):
        name = step.effects().name_before(name)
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
    return step.runs_user_code and not step.is_users_class


def read_samples(
    data: Dataset, steps: Steps, rows: Iterable[int], read: Callable[[Sample], Any], bad: Any
) -> Iterator[Any]:
    """`read` of some samples after `steps`. One that cannot be loaded gives `bad`, if not None."""
    from tqdm import tqdm

    data = data.with_transforms(steps)
    with data.keep_globals():
        for row in tqdm(rows, "Reading a field", unit=" samples", delay=5, disable=None):
            try:
                yield read(data.load(int(row), 0))
            except Exception as error:
                if bad is None or not is_samples_fault(error):
                    error.add_note(
                        f"While reading {data.describe(int(row))} for a field of every sample."
                    )
                    raise
                yield bad


def field_values(data: Dataset, name: str) -> np.ndarray:
    """A field of small values, such as labels, as the pipeline leaves it."""

    def read(leaf: Dataset, steps: Steps) -> np.ndarray:
        dropped = [at for at, step in enumerate(steps) if _drops(step, name, steps[at + 1 :])]
        steps = steps[: min(dropped, default=None)]  # An order may use what the batch leaves out.
        # Only the steps up to the last that may change the field have to run.
        names = [stored_name(name, steps[at:]) for at in range(len(steps) + 1)]
        writers = [at + 1 for at, s in enumerate(steps) if s.effects().may_write(names[at + 1])]
        last = max(writers, default=0)
        if not last and (stored := stored_column(leaf, names[0])) is not None:
            return _as_array(stored)

        def value(sample: Sample) -> Any:
            return require_field(sample, names[last], "An order or a split")

        return _as_array(list(read_samples(leaf, steps[:last], range(len(leaf)), value, None)))

    return gather(data, read)


def _drops(step: Transform, name: str, later: Steps) -> bool:
    """Whether `step` leaves the field out, and nothing later can bring it back."""
    keeps = step.effects().keeps
    if keeps is None or any(each.effects().may_write(name) for each in later):
        return False
    return stored_name(name, later) not in keeps


def _as_array(values: Any) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:  # Ragged.
        return np.fromiter(values, object)
