"""Lanes: schedules of their own, each over some of a dataset, that one order draws from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anyloader.randomness import Rng, make_key
from anyloader.sampler.blocks import Blocked
from anyloader.sampler.orders import Schedule, Setting
from anyloader.sampler.shares import Shares, arrange
from anyloader.sources.source import digest


@dataclass(frozen=True, eq=False)
class Lane:
    name: str  # For messages, as in "dataset 'a'".
    schedule: Schedule
    rows: range | np.ndarray  # Ascending: the dataset's index of each of the lane's samples.
    params: Mapping[str, Any]

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        own, rows = self.schedule.indices(epoch, start, stop), self.rows
        return own + rows.start if isinstance(rows, range) else rows[own]

    def place(self, index: int) -> int | None:
        """Where the dataset's `index` is among the lane's samples, if it is."""
        rows = self.rows
        at = index - rows.start if isinstance(rows, range) else int(rows.searchsorted(index))
        return at if 0 <= at < len(rows) and rows[at] == index else None


def lane_seed(setting: Setting, number: int) -> int:
    """Lanes of one size must not share a permutation."""
    return make_key("lane", setting.seed, number)


def same_lane(lanes: Sequence[Lane], index: int, rng: Rng) -> int:
    """A substitute for `index`, from the lane that holds it."""
    lane, place = next((each, at) for each in lanes if (at := each.place(index)) is not None)
    return int(lane.rows[lane.schedule.substitute(place, rng)])


def lanes_identity(lanes: Sequence[Lane]) -> str:
    return digest(*(part for lane in lanes for part in (lane.rows, lane.schedule.identity())))


class Interleaved(Blocked):
    """Single samples from each lane, by weight.

    A lane is an endless stream of its own epochs, which runs on across those of the mix: none of
    its samples comes again before all have come.
    """

    def __init__(
        self,
        setting: Setting,
        lanes: Sequence[Lane],
        weights: Sequence[float] | None,
        length: int | None,
    ) -> None:
        self._sizes = [lane.schedule.samples(0) for lane in lanes]
        super().__init__(setting, length or sum(self._sizes))
        self._lanes, self._shares = lanes, Shares(weights or self._sizes)

    def identity(self) -> dict[str, Any]:
        return {
            "order": "shuffled mix" if self.setting.shuffle else "mix",
            "weights": ":".join(f"{each:.12g}" for each in self._shares.fractions),
            "epoch_size": self.length,
            "part_orders": lanes_identity(self._lanes),
        }

    def block(self, epoch: int, start: int, stop: int) -> np.ndarray:
        before, after = (self._shares.counts(epoch * self.length + at) for at in (start, stop))
        pieces = []
        for lane, size, low, high in zip(
            self._lanes, self._sizes, before.tolist(), after.tolist(), strict=True
        ):
            while low < high:
                own_epoch, at = divmod(low, size)
                pieces.append(lane.indices(own_epoch, at, min(at + high - low, size)))
                low += len(pieces[-1])
        key = make_key("mix", self.setting.seed, epoch, start) if self.setting.shuffle else None
        indices = np.empty(stop - start, np.int64)
        indices[np.argsort(arrange(after - before, key), kind="stable")] = np.concatenate(pieces)
        return indices

    def substitute(self, index: int, rng: Rng) -> int:
        return same_lane(self._lanes, index, rng)

    def weights(self) -> np.ndarray | None:
        inner = [lane.schedule.weights() for lane in self._lanes]
        passes = [
            share * self.length / size if size else 1
            for share, size in zip(self._shares.fractions, self._sizes, strict=True)
        ]
        if all(each is None for each in inner) and np.allclose(passes, 1, 0, 1e-12):
            return None
        return np.concatenate(
            [
                times * (np.ones(len(lane.rows)) if own is None else own)
                for lane, own, times in zip(self._lanes, inner, passes, strict=True)
            ]
        )
