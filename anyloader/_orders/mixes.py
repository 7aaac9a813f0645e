"""Several datasets as one, by sample or by whole batch, and the orders that go with that."""

from abc import abstractmethod
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

import numpy as np

from anyloader._core.context import NO_CHOICES, Context, StepChoices
from anyloader._core.digest import digest
from anyloader._core.errors import check_integer
from anyloader._core.registry import call_with
from anyloader._core.trees import Allocate, Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.order import Order, bind
from anyloader._dataset.views import Concat, StepPart, View
from anyloader._dataset.wrap import Indexable, wrap
from anyloader._orders.batch_interleave import BatchInterleave
from anyloader._orders.blocks import Blocked
from anyloader._orders.buckets import Buckets
from anyloader._orders.packed import PackedSequences
from anyloader._orders.shares import by_name
from anyloader._orders.strategies import STRATEGIES, Strategy
from anyloader._orders.sub_schedules import SampleInterleave, SubSchedule, member_seed
from anyloader.sampler.orders import Plain, Schedule, Setting
from anyloader.transforms._batch.labels import Label, add_field

BATCH_SIZES = ("batch_size", "global_batch_size")


class DatasetMix(Concat):
    """Named datasets, laid end to end. Each sample gets `source`, the number of its dataset."""

    # The loader arguments in which one part of the mix may differ from the others.
    own_options: tuple[str, ...] = ()
    needs_order = True

    def __init__(self, datasets: Mapping[str, Indexable | None]) -> None:
        if not isinstance(datasets, Mapping) or all(d is None for d in datasets.values()):
            raise TypeError('A mix takes datasets by name, as in {"web": a, "books": b}.')
        # A dataset that is None still uses up a number. So a split that lacks one of the datasets
        # gives the others the same `source` as the other splits do.
        self.names = [name for name, data in datasets.items() if data is not None]
        self.numbers = [list(datasets).index(name) for name in self.names]
        super().__init__(wrap(data) for data in datasets.values() if data is not None)
        first = self.parts[0].defaults
        self.shared = {
            name: value
            for name, value in first.items()
            if all(name in part.defaults and part.defaults[name] == value for part in self.parts)
        }
        self.own = [
            {
                n: v
                for n, v in part.defaults.items()
                if n in self.own_options and n not in self.shared
            }
            for part in self.parts
        ]

    def __repr__(self) -> str:
        return f"mix({self.names})"

    def identity(self) -> str:
        return f"mix:{digest(self.names, super().identity())}"

    def load(self, index: int, key: int, context: Context) -> Sample:
        number = bisect_right(self.starts, index) - 1
        sample = self.parts[number]._reader.load(index - self.starts[number], key, context)
        return add_field(sample, "source", self.numbers[number])

    def load_columns(self, indices: np.ndarray, allocate: Allocate, context: Context) -> Sample:
        numbers = np.searchsorted(self.starts[1:], indices, side="right")
        return add_field(
            super().load_columns(indices, allocate, context),
            "source",
            np.take(self.numbers, numbers),
        )

    @abstractmethod
    def schedule(self, members: list[SubSchedule], setting: Setting) -> Schedule:
        """The schedule of the whole mix, made from the schedules of its parts."""

    def _choices(self, number: int) -> StepChoices:
        return NO_CHOICES

    def members(self, data: Dataset, setting: Setting, order: Order | None) -> list[SubSchedule]:
        """The schedule of each part. The loader's `order` applies to those that have no order."""
        members = []
        for number, (name, part, own) in enumerate(
            zip(self.names, self.parts, self.own, strict=True)
        ):
            size = own.get("global_batch_size") or own.get("batch_size", 0) * setting.processes
            try:
                its = replace(
                    setting,
                    size=len(part),
                    shuffle=own.get("shuffle", setting.shuffle),
                    seed=member_seed(setting, number),
                    batching=replace(setting.batching, size=size or setting.batching.size),
                )
                schedule = bind(part.map(data._reader.pipeline), its, own.get("order") or order)
            except ValueError as error:
                error.add_note(f"In the dataset {name!r} of a mix.")
                raise
            rows = range(*self.starts[number : number + 2])
            members.append(SubSchedule(f"dataset {name!r}", schedule, rows, self._choices(number)))
        return members


@dataclass(frozen=True)
class _MixOrder:
    """The order of a mix. `inner` is the loader's own order, which applies within each part."""

    inner: Order | None = None

    def schedule(self, data: Dataset, setting: Setting) -> Schedule:
        mix = cast(DatasetMix, data.source)
        return mix.schedule(mix.members(data, setting, self.inner), setting)


class SampleMix(DatasetMix):
    """The source of `mix`, which interleaves single samples."""

    own_options = ("order", "shuffle")

    def __init__(
        self,
        datasets: Mapping[str, Indexable | None],
        weights: Mapping[str, float] | None,
        epoch_size: int | None,
    ) -> None:
        super().__init__(datasets)
        self.weights = None if weights is None else by_name(weights, self.names, "weights")
        self.epoch_size = None if epoch_size is None else check_integer("epoch_size", epoch_size, 1)
        for name, part, weight in zip(self.names, self.parts, self.weights or (), strict=False):
            if weight and not len(part):
                raise ValueError(f"The dataset {name!r} is empty. Give it the weight 0.")
        if not len(self):
            raise ValueError("The datasets of this mix are all empty.")
        self.needs_order = bool(self.weights or epoch_size or any(self.own))

    def order_with(self, order: Order | None) -> Order:
        """Buckets and packing take samples from all parts. Other orders apply within each part.

        That keeps the weights of the mix. A mix without any is ordered like a single dataset.
        """
        spans_parts = isinstance(order, Buckets | PackedSequences) or not self.needs_order
        return order if order and spans_parts else _MixOrder(order)

    def schedule(self, members: list[SubSchedule], setting: Setting) -> Schedule:
        for member in members:
            if not isinstance(member.schedule, Plain | Blocked):
                raise ValueError(
                    f"The order of the {member.name} lays out whole batches, which mix() would "
                    "take apart. Use mix_batches(), or give the buckets to the loader."
                )
        return SampleInterleave(setting, members, self.weights, self.epoch_size)


class _OnePart(View):
    """A mix, with the same indices, for the steps in which only one of its parts is read.

    It lists only that part, so the transforms of the others do not affect those batches.
    """

    def __init__(self, whole: DatasetMix, number: int) -> None:
        self.parts, self._whole, self._number = (whole.parts[number],), whole, number

    def __len__(self) -> int:
        return len(self._whole)

    def find(self, index: int) -> tuple[Dataset, int]:
        return self._whole.find(index)

    def load(self, index: int, key: int, context: Context) -> Sample:
        return self._whole.load(index, key, context)

    def load_columns(self, indices: np.ndarray, allocate: Allocate, context: Context) -> Sample:
        columns = self.parts[0]._reader.load_columns(
            indices - self._whole.starts[self._number], allocate, context
        )
        return add_field(
            columns, "source", np.full(len(indices), self._whole.numbers[self._number])
        )


class BatchMix(DatasetMix):
    """The source of `mix_batches`, which takes each step from one part."""

    own_options = ("order", "shuffle", "collate_fn", *BATCH_SIZES)

    def __init__(
        self,
        datasets: Mapping[str, Indexable | None],
        strategy: Strategy,
        steps: int | None,
        tags: bool,
    ) -> None:
        super().__init__(datasets)
        self.tags = tags
        strategy.check(self.names)
        if steps is not None and not strategy.endless:
            raise ValueError(
                f"{strategy} ends when the data does, so it takes no steps_per_epoch. Leave that "
                "out, or choose a strategy that never ends."
            )
        self.strategy = strategy
        self.steps = None if steps is None else check_integer("steps_per_epoch", steps, 1)

    def order_with(self, order: Order | None) -> Order:
        return _MixOrder(order)

    def step_parts(self, whole: Dataset, has_collate_fn: bool) -> list[StepPart]:
        """For each part, the dataset from which its steps are made."""
        parts = []
        for number, (name, own) in enumerate(zip(self.names, self.own, strict=True)):
            is_tagged = self.tags and not has_collate_fn and not own.get("collate_fn")
            label = [Label("dataset_name", str(name), True)] if is_tagged else []
            data = Dataset(_OnePart(self, number), (whole._reader.pipeline, *label))
            parts.append(StepPart(data, own.get("collate_fn")))
        return parts

    def _choices(self, number: int) -> StepChoices:
        return StepChoices(part=number)

    def schedule(self, members: list[SubSchedule], setting: Setting) -> Schedule:
        for member in members:
            if not member.schedule.steps(0):
                batching = member.schedule.setting.batching
                raise ValueError(
                    f"The {member.name} has no batch to give: it has {len(member.rows)} samples, "
                    f"its global batch size is {batching.size} and last_batch is "
                    f"{batching.last_batch!r}. Leave it out, or give it a smaller batch."
                )
        return BatchInterleave(setting, members, self.names, self.strategy, self.steps)


def mix(
    datasets: Mapping[str, Indexable | None],
    weights: Mapping[str, float] | None = None,
    *,
    epoch_size: int | None = None,
) -> Dataset:
    """Mix the samples of several datasets, which must give the same fields and shapes.

    No sample comes again before all the samples of its dataset have come.

    Args:
        datasets: The datasets by name. Each keeps its own transforms.
        weights: Each dataset's share of the samples, by name. By default every sample comes once in
            an epoch.
        epoch_size: The number of samples in an epoch. By default, that of all datasets together.

    Returns:
        A dataset whose samples also have `source`, the number of the dataset that they came from.

    Examples:
        >>> parts = {"web": al.wrap(range(8), "x"), "books": al.wrap(range(2), "x")}
        >>> data = al.mix(parts, weights={"web": 0.5, "books": 0.5})
        >>> np.bincount(al.Loader(data, 10, shuffle=True).batch_at(0)["source"]).tolist()
        [5, 5]
    """
    source = SampleMix(datasets, weights, epoch_size)
    return Dataset(source, (), source.shared)


def mix_batches(
    datasets: Mapping[str, Indexable | None],
    strategy: str | Strategy = "size_proportional",
    *,
    steps_per_epoch: int | None = None,
    tags: bool = True,
    **params: Any,
) -> Dataset:
    """Take each batch whole from one of several datasets, which may differ in fields and shapes.

    Args:
        datasets: The datasets by name. Each may carry its own batch size, from `with_defaults`.
        strategy: What chooses the dataset of each step: "size_proportional", "constant",
            "round_robin", "random", "ratios" or a `Strategy`. "round_robin", "random" and "ratios"
            never end.
        steps_per_epoch: Cuts a strategy that never ends into epochs of this many steps.
        tags: Whether batches get the string `dataset_name`.
        **params: The strategy's own arguments: `idx` for "constant", `start_idx` for "round_robin",
            and `sampling_ratios` for "ratios".

    Returns:
        A dataset whose batches also have `source`, the number of the dataset that they came from.

    Examples:
        >>> parts = {"a": al.from_arrays({"x": [1, 2]}), "b": al.from_arrays({"y": [3, 4]})}
        >>> data = al.mix_batches(parts, "round_robin", steps_per_epoch=3)
        >>> [batch["dataset_name"] for batch in al.Loader(data, 2)]
        ['a', 'b', 'a']
    """
    if not isinstance(strategy, Strategy):
        strategy = call_with(STRATEGIES.get(strategy), params, f"The strategy {strategy!r}")
    elif params:
        raise TypeError(
            f"Give {list(params)} to the strategy itself. "
            "mix_batches passes arguments on only to a strategy that is given by name."
        )
    assert isinstance(strategy, Strategy)
    source = BatchMix(datasets, strategy, steps_per_epoch, bool(tags))
    data = Dataset(source, (), source.shared)
    sizes = [{n: own[n] for n in BATCH_SIZES if n in own} for own in source.own]
    if all(sizes):  # A loader requires a batch size, even if every part has its own.
        data = data.with_defaults(**sizes[0])
    return data.with_defaults(num_epochs=None) if strategy.endless and not steps_per_epoch else data
