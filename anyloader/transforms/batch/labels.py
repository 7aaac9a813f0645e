"""Fields that the library adds to a user's samples and batches."""

from dataclasses import dataclass
from typing import Any

from anyloader.core.errors import PipelineError
from anyloader.core.randomness import Rng
from anyloader.core.trees import Sample
from anyloader.transforms.base import Effects, Transform
from anyloader.transforms.stages import BatchStage, StepView


def add_field(sample: Sample, name: str, value: Any) -> Sample:
    if name in sample:
        raise PipelineError(
            f"The field {name!r} is written for you. Give the dataset's own another name first: "
            f'data.rename({name}="my_{name}").'
        )
    sample[name] = value
    return sample


@dataclass(frozen=True)
class Label(Transform, BatchStage):
    """Gives every batch one plain string in `field`. Samples are left as they are.

    The labels of joined datasets are joined too, as in "train+val", unless this `replaces` them.
    """

    field: str
    text: str
    replaces: bool = False
    columnar = True
    shapes_batch = False

    def effects(self) -> Effects:
        return Effects((), (), draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        return sample

    def batch_stage(self) -> "Label":
        return self

    def finish(self, batch: Sample, step: StepView) -> Sample:
        return self._labelled(batch)

    def finish_samples(self, samples: list[Sample]) -> list[Sample]:
        return [self._labelled(each) for each in samples]

    def _labelled(self, fields: Sample) -> Sample:
        if isinstance(earlier := fields.get(self.field), str):
            return fields | {self.field: self.text if self.replaces else f"{earlier}+{self.text}"}
        return add_field(fields, self.field, self.text)
