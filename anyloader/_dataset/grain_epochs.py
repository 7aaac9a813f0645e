"""A Grain `MapDataset` gives its later epochs at the indices past its length."""

import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from anyloader._core.context import Context
from anyloader._core.errors import PipelineError


class GrainEpochs(NamedTuple):
    """What changes from one epoch of a wrapped `MapDataset` to the next."""

    draws: bool
    shuffles: bool
    slices_shuffle: bool  # Whether it slices after a shuffle, so each epoch has other samples.

    @classmethod
    def of(cls, source: Any) -> "GrainEpochs | None":
        grain = sys.modules.get("grain")
        if grain is None or not isinstance(source, grain.MapDataset):
            return None
        slices = (node for node in _nodes(source) if type(node).__name__ == "SliceMapDataset")
        sliced = any(_has(node, "Shuffle") for node in slices)
        return cls(_has(source, "RandomMap"), _has(source, "Shuffle"), sliced)

    def epoch(self, context: Context) -> int:
        """Which epoch of the Grain dataset to read a sample from.

        If a subset or an order chose the index, it must mean the same sample in every epoch.
        """
        if context.epoch is None:
            return 0
        if self.shuffles and (self.slices_shuffle or context.order == "chosen"):
            if self.draws:
                raise PipelineError(
                    "This Grain dataset's random_map can draw anew only together with its shuffle, "
                    "which would change the samples that a slice, subset or order has chosen. Wrap "
                    "it before its random_map, and give the function to data.random_map()."
                )
            return 0
        reshuffles = self.shuffles and context.order == "sequential"
        return context.epoch if self.draws or reshuffles else 0


def _nodes(node: Any) -> Iterator[Any]:
    yield node
    for parent in node.parents:
        yield from _nodes(parent)


def _has(source: Any, operation: str) -> bool:
    """Grain does not export the classes of its operations, so they are known by name."""
    return any(type(node).__name__.endswith(f"{operation}MapDataset") for node in _nodes(source))
