"""Batch stages: the part of a transform's work that needs a whole batch."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Protocol

import numpy as np

from anyloader._core.errors import PipelineError
from anyloader._core.kinds import FieldKinds
from anyloader._core.trees import Sample
from anyloader.sampler._plan import Plan


class StepView(Protocol):
    """What a batch stage may see of its global step, beyond this process's batch."""

    @property
    def plan(self) -> Plan: ...

    @property
    def rows(self) -> np.ndarray:
        """The rows of the plan that the batch holds."""

    @property
    def joined(self) -> bool:
        """Whether all processes' rows become one array, as in JAX, so that shapes must agree."""

    @property
    def kinds(self) -> FieldKinds:
        """The kinds of the batch's fields."""

    def sample(self, row: int, pixels: bool = True) -> Sample:
        """Any row of the plan after its transforms, with its pixels not yet decoded.

        Without `pixels`, images may be left untransformed, which is much quicker.
        """

    def batch(self, rows: np.ndarray) -> Sample:
        """Any rows of the plan, collated and taken through the stages before this one."""


class BatchStage(ABC):
    """Runs on each collated batch. Equal stages, as in two parts of a concat, run once."""

    # Whether it reads finished images, so that `Normalize` cannot be left to the device.
    reads_pixels = False
    # Whether its work can be done only by a loader, so that a pack of samples would lose it.
    shapes_batch = True
    # Whether the batch has lists with one value for each row, in place of stacked arrays.
    lists_rows = False

    @property
    def name(self) -> str:
        """What to call it in errors and in `loader.stats`."""
        return type(self).__name__

    @abstractmethod
    def finish(self, batch: Sample, step: StepView) -> Sample:
        """The new batch. Its arrays may be changed in place."""

    def finish_samples(self, samples: list[Sample]) -> list[Sample]:
        """Its work on the samples of a batch that another library's loader will collate."""
        raise PipelineError(
            f"{self.name} works on whole batches, which only anyloader's own loaders "
            "make. Load this dataset with anyloader.adapters.torch.DataLoader."
        )

    def finish_packed(self, batch: Sample, field: str) -> Sample:
        """Its work on a batch whose rows each hold several samples, packed by `field`."""
        raise PipelineError(
            f"{self.name} works on batches with one sample in each row, so it cannot be "
            "used with PackedSequences. Leave one of them out."
        )

    def renamed(self, names: Mapping[str, str]) -> "BatchStage":
        """The same stage, for a batch whose fields a later step has renamed, old to new."""
        return self

    def mixed_fields(self) -> tuple[str, ...]:
        """The fields in which it blends one row with another."""
        return ()


def mixing_stages(stages: Iterable[BatchStage]) -> list[BatchStage]:
    """Those that blend rows, as MixUp and CutMix do."""
    return [stage for stage in stages if stage.mixed_fields()]
