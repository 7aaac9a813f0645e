"""The members of a combined order. Each has its own schedule over a part of the dataset."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyloader._core.context import StepChoices
from anyloader._core.digest import digest
from anyloader._core.randomness import Rng, make_key
from anyloader._orders.blocks import Blocked
from anyloader._orders.shares import Shares, arrange
from anyloader.sampler.orders import Schedule, Setting


@dataclass(frozen=True, eq=False)
class SubSchedule:
    """One member, such as a bucket or a dataset of a mix. `choices` apply to all its steps."""

    name: str  # For messages, as in "dataset 'a'".
    schedule: Schedule
    # For each of its samples, the index in the whole dataset. They ascend.
    rows: range | np.ndarray
    choices: StepChoices

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        own, rows = self.schedule.indices(epoch, start, stop), self.rows
        found = own + rows.start if isinstance(rows, range) else rows[own]
        # In packed rows, a negative index marks an empty slot and must stay negative.
        return found if own.ndim == 1 else np.where(own < 0, own, found)

    def place(self, index: int) -> int | None:
        """The member's own index of the dataset's sample `index`, or None if it lacks that."""
        rows = self.rows
        at = index - rows.start if isinstance(rows, range) else int(rows.searchsorted(index))
        return at if 0 <= at < len(rows) and rows[at] == index else None


def member_seed(setting: Setting, number: int) -> int:
    """A seed for each member, so that two of the same size are not shuffled alike."""
    return make_key("lane", setting.seed, number)


def substitute_within(members: Sequence[SubSchedule], index: int, rng: Rng) -> int:
    """A substitute for `index`, from the member that holds it."""
    member, place = next((each, at) for each in members if (at := each.place(index)) is not None)
    return int(member.rows[member.schedule.substitute(place, rng)])


def members_identity(members: Sequence[SubSchedule]) -> str:
    return digest(
        *(part for member in members for part in (member.rows, member.schedule.identity()))
    )


class SampleInterleave(Blocked):
    """Interleaves single samples from the members, in proportion to their weights.

    Each member runs through its own epochs one after another, regardless of where the epochs of the
    mix end. So none of its samples comes again before all of them have come.
    """

    def __init__(
        self,
        setting: Setting,
        members: Sequence[SubSchedule],
        weights: Sequence[float] | None,
        length: int | None,
    ) -> None:
        self._sizes = [member.schedule.samples(0) for member in members]
        super().__init__(setting, length or sum(self._sizes))
        self._members, self._shares = members, Shares(weights or self._sizes)

    def identity(self) -> dict[str, Any]:
        return {
            "order": "shuffled mix" if self.setting.shuffle else "mix",
            "weights": ":".join(f"{each:.12g}" for each in self._shares.fractions),
            "epoch_size": self.length,
            "part_orders": members_identity(self._members),
        }

    def block(self, epoch: int, start: int, stop: int) -> np.ndarray:
        before, after = (self._shares.counts(epoch * self.length + at) for at in (start, stop))
        pieces = []
        for member, size, low, high in zip(
            self._members, self._sizes, before.tolist(), after.tolist(), strict=True
        ):
            while low < high:
                own_epoch, at = divmod(low, size)
                pieces.append(member.indices(own_epoch, at, min(at + high - low, size)))
                low += len(pieces[-1])
        key = make_key("mix", self.setting.seed, epoch, start) if self.setting.shuffle else None
        indices = np.empty(stop - start, np.int64)
        indices[np.argsort(arrange(after - before, key), kind="stable")] = np.concatenate(pieces)
        return indices

    def substitute(self, index: int, rng: Rng) -> int:
        return substitute_within(self._members, index, rng)

    def weights(self) -> np.ndarray | None:
        inner = [member.schedule.weights() for member in self._members]
        passes = [
            share * self.length / size if size else 1
            for share, size in zip(self._shares.fractions, self._sizes, strict=True)
        ]
        if all(each is None for each in inner) and np.allclose(passes, 1, 0, 1e-12):
            return None
        return np.concatenate(
            [
                times * (np.ones(len(member.rows)) if own is None else own)
                for member, own, times in zip(self._members, inner, passes, strict=True)
            ]
        )
