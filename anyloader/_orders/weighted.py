"""Weighted and class-balanced sampling."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.digest import digest
from anyloader._core.errors import check_integer
from anyloader._core.randomness import Rng, make_key
from anyloader._dataset.column_scans import field_values
from anyloader._dataset.dataset import Dataset
from anyloader._jobs.job import IfWorthIt
from anyloader._orders.blocks import Blocked
from anyloader.sampler._permutation import permute_range
from anyloader.sampler.orders import Setting

_GOLDEN = 0x9E3779B97F4A7C15  # 2**64 over the golden ratio. Its multiples spread evenly.


class SystematicSampling(Blocked):
    """Draws `length` samples by weight, with far less variance than independent draws have.

    The weights are laid end to end, in the order `rows`, and `length` evenly spaced points on that
    line pick the samples. So in every epoch, each sample comes within one of its expected number of
    times, and so does any stretch of `rows`, such as a class. The points shift with each epoch.
    """

    def __init__(
        self, setting: Setting, weights: np.ndarray, length: int, rows: np.ndarray | None = None
    ) -> None:
        super().__init__(setting, length)
        self._rows = np.flatnonzero(weights) if rows is None else rows[weights[rows] > 0]
        self._ends = np.cumsum(weights[self._rows] / weights.max())
        self._ends *= length / self._ends[-1]

    def identity(self) -> dict[str, Any]:
        weights = digest(self._rows, self._ends)
        return {"order": "weighted", "weights": weights, "epoch_size": self.length}

    def block(self, epoch: int, start: int, stop: int) -> np.ndarray:
        seed = self.setting.seed
        shift = (make_key("comb", seed) + epoch * _GOLDEN) % 2**64 / 2**64
        points = permute_range(make_key("teeth", seed, epoch), self.length, start, stop)
        # Searching for the points in ascending order makes better use of the processor's cache.
        ascending = np.argsort(points)
        points[ascending] = self._under(points[ascending] + shift)
        return points

    def substitute(self, index: int, rng: Rng) -> int:
        return int(self._under(rng.random() * self.length))

    def weights(self) -> np.ndarray:
        weights = np.zeros(self.setting.size)
        weights[self._rows] = np.diff(self._ends, prepend=0)
        return weights

    def _under(self, places: Any) -> np.ndarray:
        """The samples whose weights lie at these places on the line."""
        return self._rows.take(self._ends.searchsorted(places, "right"), mode="clip")


def _length(epoch_size: int | None, setting: Setting) -> int:
    return setting.size if epoch_size is None else check_integer("epoch_size", epoch_size, 1)


@dataclass(frozen=True, eq=False)
class Weighted:
    """An order in which samples come in proportion to their weights. It always shuffles.

    Args:
        weights: A number from 0 up for each sample, or the name of a field that holds it.
        epoch_size: The number of samples in an epoch. By default it is `len(data)`.

    Examples:
        >>> loader = al.Loader(al.wrap(range(4), "x"), 4, order=al.Weighted([3, 1, 0, 0]))
        >>> sorted(loader.batch_at(0)["x"].tolist())
        [0, 0, 0, 1]
    """

    weights: ArrayLike | str
    epoch_size: int | None = None

    def schedule(self, data: Dataset, setting: Setting) -> SystematicSampling:
        given = self.weights
        if isinstance(given, str):
            given = field_values(data, given, IfWorthIt(setting.workers))
        weights = np.asarray(given, np.float64)
        if weights.shape != (len(data),):
            raise ValueError(
                f"Weighted needs one weight for each of {len(data)} samples, not the shape "
                f"{weights.shape}."
            )
        if (wrong := np.flatnonzero(~(np.isfinite(weights) & (weights >= 0)))).size:
            raise ValueError(
                f"The weight of {data._reader.describe(int(wrong[0]))} is {weights[wrong[0]]}. "
                "Weights must be numbers from 0 up."
            )
        if not weights.any():
            raise ValueError("Weighted needs a sample whose weight is above 0.")
        return SystematicSampling(setting, weights, _length(self.epoch_size, setting))


@dataclass(frozen=True)
class ClassBalanced:
    """An order in which every class comes equally often. It always shuffles.

    Args:
        field: The field that holds each sample's class, as one number or string.
        power: A sample's weight is 1 / (its class's size ** power). So 1 makes the classes equal, 0
            changes nothing, and 0.5 goes half way.
        epoch_size: The number of samples in an epoch. By default it is `len(data)`.

    Examples:
        >>> data = al.from_arrays({"label": [0] * 9 + [1]})
        >>> np.bincount(al.Loader(data, 10, order=al.ClassBalanced()).batch_at(0)["label"]).tolist()
        [5, 5]
    """

    field: str = "label"
    power: float = 1.0
    epoch_size: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.power <= 1:
            raise ValueError(f"power must be from 0 to 1, not {self.power!r}.")

    def schedule(self, data: Dataset, setting: Setting) -> SystematicSampling:
        labels = field_values(data, self.field, IfWorthIt(setting.workers))
        if labels.ndim != 1 or not len(labels) or labels.dtype == object:
            raise ValueError(
                f"ClassBalanced needs one number or string in {self.field!r} for every sample. "
                "With missing or multiple labels, give al.Weighted a weight for each sample."
            )
        _, classes, sizes = np.unique(labels, return_inverse=True, return_counts=True)
        # Rounded, since the last bits of a power differ between processors, and ranks must agree.
        weights = (sizes ** -float(self.power)).astype(np.float32) if self.power != 1 else 1 / sizes
        by_class = np.argsort(classes, kind="stable")
        length = _length(self.epoch_size, setting)
        return SystematicSampling(setting, weights.astype(np.float64)[classes], length, by_class)
