"""Turning weights into whole numbers of draws, exactly and at any point of an endless run."""

from collections.abc import Mapping, Sequence
from fractions import Fraction
from itertools import accumulate
from math import isfinite, lcm
from numbers import Real
from typing import Any

import numpy as np

from anyloader._core.errors import suggest
from anyloader.sampler._permutation import permute


class Shares:
    """Divides a number of draws among parts in proportion to their weights.

    It splits the draws between the two halves of the list of parts, and then within each half.
    Unlike rounding each share, this never lowers a part's count when the draws increase.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        # Going through text makes 0.7 exactly 7/10, which the nearest float is not.
        exact = [Fraction(str(weight)) for weight in weights]
        scale = lcm(*(each.denominator for each in exact))
        self._sums = [0, *accumulate(int(each * scale) for each in exact)]
        self.fractions = [float(each * scale / self._sums[-1]) for each in exact]

    def counts(self, draws: int) -> np.ndarray:
        """How many of the first `draws` go to each part."""
        return np.array(self._split(int(draws), 0, len(self.fractions)))

    def _split(self, draws: int, low: int, high: int) -> list[int]:
        if high - low == 1 or not draws:
            return [draws] * (high - low)
        middle, sums = (low + high) // 2, self._sums
        whole = sums[high] - sums[low]
        left = (2 * draws * (sums[middle] - sums[low]) + whole) // (2 * whole)
        return self._split(left, low, middle) + self._split(draws - left, middle, high)


def arrange(counts: np.ndarray, key: int | None) -> np.ndarray:
    """Each number i, repeated counts[i] times: shuffled by `key`, or else evenly spread."""
    numbers = np.repeat(np.arange(len(counts), dtype=np.min_scalar_type(len(counts))), counts)
    if key is not None:
        return numbers[permute(key, len(numbers), np.arange(len(numbers)))]
    moments = np.concatenate([(np.arange(count) + 0.5) / max(count, 1) for count in counts])
    return numbers[np.argsort(moments, kind="stable")]


def by_name(weights: Any, names: Sequence[str], what: str) -> list[float]:
    """Check a user's weights by name, and list them in the order of `names`.

    `what` is the name of the argument, for errors.
    """
    if not isinstance(weights, Mapping):
        raise TypeError(
            f"{what} must be a dict with a number for each dataset's name, as in "
            f"{dict.fromkeys(names, 1)}, not {weights!r}."
        )
    for name in weights.keys() - set(names):
        raise ValueError(
            f"{what} has the key {name!r}, which is no dataset of this mix. {suggest(name, names)}"
        )
    if missing := [name for name in names if name not in weights]:
        raise ValueError(
            f"{what} must name every dataset, and lacks {missing}. To leave one out, give it 0."
        )
    values = [weights[name] for name in names]
    usable = all(isinstance(each, Real) and isfinite(each) and not each < 0 for each in values)
    if not usable or not any(values):
        raise ValueError(f"{what} must be numbers from 0 up, and not all 0, but are {weights}.")
    return [float(each) for each in values]
