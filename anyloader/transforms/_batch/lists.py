"""Batches that hold a list of each row's value, where rows differ in shape."""

from collections.abc import Sequence
from dataclasses import dataclass

from anyloader._core.errors import PipelineError
from anyloader._core.randomness import Rng
from anyloader._core.trees import Listed, Sample
from anyloader.transforms._base import Effects, Transform, require_field
from anyloader.transforms._image.targets import main_picture
from anyloader.transforms._stages import BatchStage, StepView


@dataclass(frozen=True)
class _RefuseSharding(BatchStage):
    """Stops a batch of lists from reaching JAX. `user` is the transform that asked for lists."""

    user: str
    lists_rows = True

    @property
    def name(self) -> str:
        return self.user

    def finish(self, batch: Sample, step: StepView) -> Sample:
        if step.joined:
            raise PipelineError(
                f"{self.name} gives lists of arrays of any shape, which JAX cannot shard. Give "
                "every sample one shape with PadToSize and PadBoxes."
            )
        return batch


class _Listing(Transform):
    def _batch_stage(self) -> BatchStage:
        return _RefuseSharding(type(self).__name__)


@dataclass(frozen=True)
class AsList(_Listing):
    """Collate some fields as a list with one value for each row, in place of stacking them.

    Put it after every transform of those fields.

    Args:
        fields: A field's name, or several.

    Examples:
        >>> data = al.image_folder("photos").map(T.AsList("image"))
        >>> [each.shape for each in al.Loader(data, 2).batch_at(0)["image"]]
        [(40, 70, 3), (43, 68, 3)]
    """

    fields: str | Sequence[str]

    def effects(self) -> Effects:
        return Effects(self._names(), self._names(), draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        return sample | {name: Listed(require_field(sample, name, self)) for name in self._names()}

    def _names(self) -> tuple[str, ...]:
        return (self.fields,) if isinstance(self.fields, str) else tuple(self.fields)


@dataclass(frozen=True)
class ListTargets(_Listing):
    """Collate as torchvision's detection models want: `model(batch["image"], batch["targets"])`.

    `image` becomes a list of images, which may differ in size. `targets` becomes a list of dicts,
    each with all the other fields of its row. If those are one dict, as torchvision's datasets give
    it, that is the target. Put it last.

    Examples:
        >>> data = al.coco_detection("instances.json", "photos").map(T.ListTargets())
        >>> al.Loader(data, 2).batch_at(0)["targets"][0]["boxes"].tolist()
        [[5.0, 5.0, 25.0, 25.0]]
    """

    def effects(self) -> Effects:
        return Effects(None, None, draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        name = main_picture(sample, rng.context.kinds) or "image"
        image = require_field(sample, name, "ListTargets")
        others = {key: value for key, value in sample.items() if key != name}
        if len(others) == 1 and isinstance(target := next(iter(others.values())), dict):
            others = target
        return {name: Listed(image), "targets": Listed(others)}
