"""Repeated augmentation."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from anyloader._core.errors import check_integer
from anyloader._core.randomness import make_key
from anyloader._dataset.dataset import Dataset
from anyloader.sampler._permutation import permute_range
from anyloader.sampler.orders import Schedule, Setting


@dataclass(frozen=True)
class Repeated:
    """Repeated augmentation: each chosen sample comes several times, with draws of its own.

    As with timm's and DeiT's samplers, an epoch keeps its length, and so holds a random
    1 / `times` of the samples. It is always shuffled. Copies are never neighbours in a batch, so
    MixUp and CutMix never mix a sample with itself.

    Args:
        times: The number of copies. They share a global batch, unless it has under 2 x `times`
            rows: then they come in successive steps.

    Examples:
        >>> loader = al.Loader(al.wrap(range(12), "x"), 6, order=al.Repeated(3))
        >>> np.unique_counts(loader.batch_at(0)["x"]).counts.tolist()
        [3, 3]
    """

    times: int = 3

    def __post_init__(self) -> None:
        check_integer("times", self.times, 1)

    def schedule(self, data: Dataset, setting: Setting) -> Schedule:
        return _Copies(setting, int(self.times))


class _Copies(Schedule):
    """A shuffled order in which each group of samples comes `times` times in a row."""

    def __init__(self, setting: Setting, times: int) -> None:
        super().__init__(setting)
        self._times, rows = times, setting.batching.size
        self._group = rows if rows < 2 * times else 1

    @property
    def _has_equal_steps(self) -> bool:
        # The steps are equal, but buckets must not regroup them, since that would part the copies.
        return False

    def identity(self) -> dict[str, Any]:
        return {"order": "repeated", "times": self._times, "repeated_group": self._group}

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        rows, times, group = np.arange(stop - start), self._times, self._group
        stride = times if len(rows) >= 3 * times else -(-len(rows) // 2)
        positions = start + np.argsort(rows % stride, kind="stable")
        places = positions // (group * times) * group + positions % group
        if len(rows) > 1 and (places == np.roll(places, 1)).any():
            places = positions  # This step is too short to keep copies apart, so it gets none.
        key, first = make_key("shuffle", self.setting.seed, epoch), int(places.min())
        return permute_range(key, self.setting.size, first, int(places.max()) + 1)[places - first]
