"""The sizes and the crop offset that SDXL is conditioned on."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace

import numpy as np

from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample
from anyloader._media.pixels import as_pixels
from anyloader.transforms._base import Effects, Transform, require_field
from anyloader.transforms._batch.labels import add_field
from anyloader.transforms._image.geometric import Geometric, move_points

_FIELDS = ("original_size", "crop_top_left", "target_size")


class SizeConditioning(Transform):
    """Apply resizes, crops and flips to `image`, and record what they did, as SDXL needs.

    It adds three int64 fields of shape (2,). `original_size` and `target_size` are the height and
    width before and after. `crop_top_left` is the rows and columns that are missing above and to
    the left of the result, counted in its own pixels. Padding makes them negative.

    Args:
        transforms: Any of `Resize`, `ResizeToBucket`, the crops, `Pad` and `RandomHorizontalFlip`.

    Examples:
        >>> sample = T.SizeConditioning([T.Resize(24), T.CenterCrop(24)])({"image": image})
        >>> sample["original_size"].tolist(), sample["crop_top_left"].tolist()
        ([48, 64], [0, 4])
    """

    def __init__(self, transforms: Sequence[Geometric]) -> None:
        if not isinstance(transforms, Sequence) or not all(
            isinstance(each, Geometric) and each.field in (None, "image") for each in transforms
        ):
            raise TypeError(
                "SizeConditioning takes a list of resizes, crops and horizontal flips of the field "
                f"'image', not {transforms}. Put other transforms after it."
            )
        self.transforms = tuple(transforms)

    def __repr__(self) -> str:
        return f"SizeConditioning({list(self.transforms)})"

    def _bucket_shapes(self) -> Sequence[Sequence[int]]:
        return [shape for each in self.transforms for shape in each._bucket_shapes()]

    def effects(self) -> Effects:
        effects = Effects._of_all(self.transforms, draws=False)
        return replace(effects, writes=(*(effects.writes or ()), *_FIELDS))

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        size = original = as_pixels(require_field(sample, "image", self), self).size
        corners = np.array([(0, 0), original[::-1]], np.float64)  # Of the whole image, as x and y.
        for step in self.transforms:
            own = Rng(rng.bits(), rng.context)
            drawn = step.draw(copy(own), *size)
            width, height = move_points(corners, drawn, size, clips=False).tolist()
            if drawn.flip:
                corners[:, 0] = width - corners[::-1, 0]
            sample, size = step.transform(sample, own), (height, width)
        for name, pair in zip(_FIELDS, (original, -corners[0, ::-1].round(), size), strict=True):
            add_field(sample, name, np.array(pair, np.int64))
        return sample
