"""Multigrid training: larger batches of smaller clips, in a short and a long cycle."""

import math
from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from fractions import Fraction
from functools import cached_property
from itertools import accumulate, pairwise
from statistics import mean
from typing import Any, NamedTuple

from anyloader._core.context import StepChoices
from anyloader._core.errors import check_integer
from anyloader._dataset.dataset import Dataset
from anyloader.sampler._batching import Batching
from anyloader.sampler.orders import Plain, Setting, Step

# The short cycle's first two crops, as shares of the full size. The third is the stage's own.
_SHORT_CYCLE = (0.5, math.sqrt(0.5))
# The long cycle's shapes, as shares of the full number of frames and of the full crop size.
_LONG_CYCLE = ((0.25, math.sqrt(0.5)), (0.5, math.sqrt(0.5)), (0.5, 1), (1, 1))


class Stage(NamedTuple):
    """Epochs of one shape, whose batches are `multiplier` times the loader's."""

    end: int  # The first epoch after it.
    multiplier: int
    frames: int
    size: int
    lr_step: int  # Which of the learning rate's steps it stands for.


@dataclass(frozen=True)
class Multigrid:
    """An order for multigrid training, in which some steps have more rows of smaller clips.

    The pipeline needs a `RandomCrop` or a `RandomResizedCrop`, whose size the order scales.

    Args:
        size: The size of the pipeline's crop.
        frames: The number of frames in the pipeline's clips.
        short_cycle: Whether the size of the crop changes with every step.
        long_cycle: Whether the size and the number of frames change over the epochs.
        epochs: The number of epochs that training would take without multigrid.
        lr_steps: The epochs at which its learning rate would drop. The long cycle needs both.
        epoch_factor: The long cycle lasts this many times `epochs`.
        for_statistics: Keep the stages of the long cycle and leave out the short one, to compute
            precise batch norm statistics.

    Examples:
        >>> data = al.wrap([{"video": video}] * 7).map(T.SampleClip(8), T.RandomCrop(32))
        >>> loader = al.Loader(data, 1, order=al.Multigrid(32, 8))
        >>> [loader.batch_at(step)["video"].shape for step in range(3)]
        [(4, 8, 16, 16, 3), (2, 8, 23, 23, 3), (1, 8, 32, 32, 3)]
    """

    size: int
    frames: int = 1
    _: KW_ONLY
    short_cycle: bool = True
    long_cycle: bool = False
    epochs: int | None = None
    lr_steps: Sequence[int] = (0,)
    epoch_factor: float = 1.5
    for_statistics: bool = False

    def __post_init__(self) -> None:
        check_integer("size", self.size, 2)
        check_integer("frames", self.frames, 4 if self.long_cycle else 1)
        steps = tuple(check_integer("Each of lr_steps", step) for step in self.lr_steps)
        object.__setattr__(self, "lr_steps", steps if steps[:1] == (0,) else (0, *steps))
        if self.long_cycle:
            ends = (*self.lr_steps, check_integer("epochs", self.epochs, 1))
            if len(self.lr_steps) < 2 or any(a >= b for a, b in pairwise(ends)):
                raise ValueError(
                    "The long cycle needs lr_steps, the rising epochs at which the learning rate "
                    f"drops, all below epochs={self.epochs}. Found {list(steps)}."
                )
            if not self.epoch_factor > 0:
                raise ValueError(f"epoch_factor must be positive, not {self.epoch_factor!r}.")

    @property
    def _short_sizes(self) -> list[float]:
        """The unrounded sizes of the short cycle's smaller crops."""
        return [self.size * factor for factor in _SHORT_CYCLE] if self.short_cycle else []

    @cached_property
    def stages(self) -> list[Stage]:
        """The long cycle. The last stage has the full shape, and lasts beyond its `end`."""
        if not self.long_cycle:
            return [Stage(self.epochs or 0, 1, self.frames, self.size, 0)]
        shapes = [(round(self.frames * t), round(self.size * s)) for t, s in _LONG_CYCLE]
        smaller = self._short_sizes
        # Each shape should get about the same number of steps, so its number of epochs is
        # proportional to its mean batch size.
        weights = [mean(self._multiplier(t, each) for each in (*smaller, s)) for t, s in shapes]
        parts = [
            ((stop - start) * weight / sum(weights), shape, number)
            for number, (start, stop) in enumerate(pairwise(self.lr_steps))
            for shape, weight in zip(shapes, weights, strict=True)
        ]
        epochs = self.epochs or 0
        rest = (epochs - self.lr_steps[-1]) * weights[-1] / mean(weights)
        parts.append((rest, shapes[-1], len(self.lr_steps) - 1))
        ends = list(accumulate(part[0] for part in parts))
        return [
            Stage(
                round(end / ends[-1] * epochs * self.epoch_factor), self._multiplier(t, s), t, s, n
            )
            for end, (_, (t, s), n) in zip(ends, parts, strict=True)
        ]

    def stage_at(self, epoch: int) -> Stage:
        """The stage of the long cycle that `epoch` is in, with its `frames` and `size`."""
        return next((stage for stage in self.stages if epoch < stage.end), self.stages[-1])

    def schedule(self, data: Dataset, setting: Setting) -> "_Grid":
        if not data._reader.obeys("crop_scale"):
            raise ValueError(
                "Multigrid enlarges batches as it shrinks crops, so the pipeline needs a "
                "RandomCrop or a RandomResizedCrop."
            )
        return _Grid(setting, self)

    def _multiplier(self, frames: int, size: float) -> int:
        return round(self.frames * self.size**2 / (frames * size**2))


class _Phase(NamedTuple):
    """One step of the short cycle: its batch size, and the scale of its crops and frames."""

    batching: Batching
    choices: StepChoices


class _Epoch:
    """The steps of an epoch: `regular` ones that rotate through the phases, then an ending.

    The ending is cut by the `last_batch` rule, all of it in the phase that is then due.
    """

    def __init__(self, phases: list[_Phase], samples: int) -> None:
        self.phases, self.samples = phases, samples
        self._starts = [0, *accumulate(phase.batching.size for phase in phases)]
        self.regular = self._step_at(samples)
        rule = phases[0].batching
        if rule.last_batch == "short" and 0 < samples - self._start(self.regular) < rule.least:
            # The last step would leave a rank empty, so the ending takes in the step before it.
            self.regular = max(self.regular - 1, 0)
        self.ending, self.ending_at = phases[self.regular % len(phases)], self._start(self.regular)
        self.steps = self.regular + self.ending.batching.steps(samples - self.ending_at)

    def position(self, step: int) -> int:
        if step <= self.regular:
            return self._start(step)
        left = self.samples - self.ending_at
        return self.ending_at + self.ending.batching.offset(left, step - self.regular)

    def step(self, position: int) -> Step | None:
        if position >= self.ending_at:
            phase, taken = self.ending, self.ending.batching.take(self.samples - position)
        else:
            number = self._step_at(position)
            phase, taken = (
                self.phases[number % len(self.phases)],
                self._start(number + 1) - position,
            )
        return Step(taken, phase.batching.width(taken), phase.choices) if taken else None

    def _start(self, step: int) -> int:
        cycles, phase = divmod(step, len(self.phases))
        return cycles * self._starts[-1] + self._starts[phase]

    def _step_at(self, position: int) -> int:
        cycles, rest = divmod(position, self._starts[-1])
        return cycles * len(self.phases) + bisect_right(self._starts, rest) - 1


class _Grid(Plain):
    def __init__(self, setting: Setting, order: Multigrid) -> None:
        super().__init__(setting)
        self.order = order
        self._epochs = {stage: _Epoch(self._phases(stage), setting.size) for stage in order.stages}
        for epoch in self._epochs.values():
            if not epoch.steps:
                raise ValueError(
                    f"Multigrid makes a batch of {epoch.ending.batching.size}, and the dataset has "
                    f'{setting.size} samples. Lower the batch size, or pass last_batch="pad".'
                )

    def identity(self) -> dict[str, Any]:
        order = self.order
        shapes = [stage[:4] for stage in order.stages] if order.long_cycle else order.size
        return {
            "order": f"multigrid, {super().identity()['order']}",
            "global_batch_size": self.setting.batching.size,
            "short_cycle": bool(order.short_cycle and not order.for_statistics),
            "multigrid_shapes": str(shapes),
        }

    def steps(self, epoch: int) -> int:
        return self._epoch(epoch).steps

    def locate(self, epoch: int, step: int) -> tuple[int, int]:
        for stage in self.order.stages[:-1]:
            if epoch < stage.end:
                if step < (within := (stage.end - epoch) * self.steps(epoch)):
                    break
                epoch, step = stage.end, step - within
        return super().locate(epoch, step)

    def position(self, epoch: int, step: int) -> int:
        return self._epoch(epoch).position(step)

    def step(self, epoch: int, position: int) -> Step | None:
        return self._epoch(epoch).step(position)

    def check(self, epoch: int, position: int) -> None:
        """This also checks the later stages, so that a run does not fail after weeks."""
        current = self._epoch(epoch)
        for stage, each in self._epochs.items():
            if each is current or stage.end > epoch:
                start = max(each.ending_at, position if each is current else 0)
                each.ending.batching.check(each.samples - start)

    def _epoch(self, epoch: int) -> _Epoch:
        return self._epochs[self.order.stage_at(epoch)]

    def _phases(self, stage: Stage) -> list[_Phase]:
        order, batching = self.order, self.setting.batching
        smaller = [] if order.for_statistics else order._short_sizes
        phases = []
        for size in (*smaller, stage.size):
            rows = batching.size * stage.multiplier * round((stage.size / size) ** 2)
            crop, frames = Fraction(round(size), order.size), Fraction(stage.frames, order.frames)
            phases.append(_Phase(replace(batching, size=rows), StepChoices(crop, frames)))
        return phases
