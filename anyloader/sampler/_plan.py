"""`Sampler.plan`: one global step, as a pure function of the epoch and the position."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count
from typing import Literal, NamedTuple

import numpy as np

from anyloader._core.context import Context, StepChoices
from anyloader._core.errors import PipelineError
from anyloader._core.kinds import NO_KINDS
from anyloader._core.randomness import Rng, hash_at, make_key
from anyloader._core.stopwatch import UNTIMED, Stopwatch
from anyloader.sampler.orders import Plain, Schedule, Step


class Cursor(NamedTuple):
    """A place in a run. `position` counts the samples that came before in that epoch."""

    epoch: int
    position: int


def draw_keys(seed: int, epoch: int, start: int, stop: int) -> np.ndarray:
    """The key of the random draws at each of the positions start..stop-1, as uint64."""
    return hash_at(make_key("draws", seed, epoch), np.arange(start, stop, dtype=np.uint64))


class Plan(NamedTuple):
    """One global step. Rows from `samples` on are filler, with the index len(data).

    If `choices.packing` is set, `indices` is (rows, slots), and an empty slot has that index too.
    """

    seed: int
    at: Cursor
    indices: np.ndarray
    samples: int
    choices: StepChoices
    following: Cursor
    substitute: Callable[[int, Rng], int]  # See `Schedule.substitute`.
    order: Literal["sequential", "shuffled", "chosen"] = "chosen"

    def context(self, stopwatch: Stopwatch = UNTIMED) -> Context:
        """A new context for one of its samples."""
        return Context(self.choices, NO_KINDS, self.at.epoch, self.order, stopwatch)

    @property
    def keys(self) -> np.ndarray:
        """The key of each sample's random draws."""
        epoch, position = self.at
        return draw_keys(self.seed, epoch, position, position + self.samples)


@dataclass(frozen=True)
class Sampler:
    """Turns a schedule into plans. It keeps no position, so every call says where it stands."""

    schedule: Schedule

    def plan(self, epoch: int, position: int) -> Plan:
        """The step that starts at this position, or the next epoch's first if none is left."""
        at, step = self.seek(Cursor(epoch, position))
        setting = self.schedule.setting
        indices = self.schedule.indices(at.epoch, at.position, at.position + step.samples)
        if step.choices.packing:
            indices = np.where(indices < 0, setting.size, indices)
        if not type(self.schedule).__module__.startswith("anyloader."):
            indices = np.asarray(indices, np.int64)
            if (
                indices.shape != (step.samples,)
                or ((indices < 0) | (indices >= setting.size)).any()
            ):
                raise PipelineError(
                    f"{type(self.schedule).__name__}.indices must give {step.samples} indices from "
                    f"0 to {setting.size - 1} at {at}, and gave {indices!r:.200}."
                )
        if filler := step.width - step.samples:
            indices = np.concatenate([indices, np.full((filler, *indices.shape[1:]), setting.size)])
        following, substitute = self.after(at, step), self.schedule.substitute
        plan = Plan(setting.seed, at, indices, step.samples, step.choices, following, substitute)
        if isinstance(self.schedule, Plain):
            return plan._replace(order="shuffled" if setting.shuffle else "sequential")
        return plan

    def seek(self, cursor: Cursor) -> tuple[Cursor, Step]:
        """Where the next step starts, and that step. At an epoch's end, it is in the next epoch."""
        while (step := self.schedule.step(*cursor)) is None:
            if not cursor.position:
                setting = self.schedule.setting
                raise ValueError(
                    f"There is no batch to give: the dataset has {setting.size} samples, the "
                    f"global batch size is {setting.batching.size} and last_batch is "
                    f"{setting.batching.last_batch!r}. "
                    "Use more samples or a smaller batch, or keep the last batch."
                )
            cursor = Cursor(cursor.epoch + 1, 0)
        return cursor, step

    def after(self, at: Cursor, step: Step) -> Cursor:
        """The position after `step`. After an epoch's last step, it is past any dropped samples."""
        position = at.position + step.samples
        if self.schedule.step(at.epoch, position) is None:
            position = self.schedule.samples(at.epoch)
        return Cursor(at.epoch, position)

    def skip(self, samples: int) -> Cursor:
        """Where a run stands once it has handed over `samples`. Dropped tails do not count."""
        for epoch in count():
            self.seek(Cursor(epoch, 0))  # Refuses an epoch without steps.
            last = self.schedule.position(epoch, self.schedule.steps(epoch) - 1)
            if samples < (served := last + self.seek(Cursor(epoch, last))[1].samples):
                break
            samples -= served
        return Cursor(epoch, samples)

    def at_end(self, cursor: Cursor) -> bool:
        return cursor.position > 0 and self.schedule.step(*cursor) is None
