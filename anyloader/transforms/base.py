"""What a transform is, and the base of those that work on images and clips."""

import dataclasses
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import numpy as np

from anyloader.core.errors import PipelineError, suggest
from anyloader.core.randomness import Rng, preserved_globals
from anyloader.core.trees import Sample
from anyloader.media.conversion import for_user, from_user
from anyloader.media.pixels import Pixels, as_pixels
from anyloader.sampler.plan import Plan

Field = str | tuple[str, ...] | None
# Among the `params` of a sample whose images nobody will look at.
SKIP_PIXELS = "skip_pixels"
# Among the `params` of a multigrid step: what to multiply crop sizes and frame counts by.
CROP_SCALE, FRAMES_SCALE = "crop_scale", "frames_scale"
# Among those of a test view: (which, of how many), in time and in space.
VIEW, CROP = "view", "crop"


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

    def sample(self, row: int, pixels: bool = True) -> Sample:
        """Any row of the plan after its transforms, with its pixels not yet decoded.

        Without `pixels`, images may be left untransformed, which is much quicker.
        """

    def batch(self, rows: np.ndarray) -> Sample:
        """Any rows of the plan, collated and taken through the stages before this one."""


class BatchStage(Protocol):
    """Work that needs a whole batch. Equal stages, as in two parts of a concat, run once.

    A stage that has `renamed(names)` is replaced by its result at each later `rename`.
    """

    @property
    def reads_pixels(self) -> bool:
        """Whether it needs images finished, so that no `Normalize` can wait for the device."""

    def finish(self, batch: Sample, step: StepView) -> Sample:
        """The new batch. Its arrays may be changed in place."""


class Transform(ABC):
    """One step of a pipeline: a sample and its own random draws give a sample."""

    # Whether `transform` also works on a dict of whole columns, without drawing.
    columnar: ClassVar[bool] = False
    # Whether it also works on a `ImageBatch` of small images, with the draws of a `RowsRng`.
    stackable: ClassVar[bool] = False
    # Whether it calls users' code, around which the global generators are seeded.
    runs_user_code: ClassVar[bool] = False

    @abstractmethod
    def transform(self, sample: Sample, rng: Rng) -> Sample:
        """The new sample. The dict may be changed in place; the values in it may not."""

    def children(self) -> tuple["Transform", ...]:
        """The transforms that this one contains."""
        return ()

    def batch_stage(self) -> BatchStage | None:
        return None

    def walk(self) -> Iterator["Transform"]:
        yield self
        for child in self.children():
            yield from child.walk()

    def __call__(self, value: Any, rng: np.random.Generator | int | None = None) -> Any:
        """Transform one image, clip, string or sample. `rng`, or a seed, repeats the draws."""
        bits = secrets.token_bytes(8) if rng is None else np.random.default_rng(rng).bytes(8)
        name = None if isinstance(value, Mapping) else self._bare_field(value)
        sample = from_user(value if name is None else {name: value})
        users = any(each.runs_user_code for each in self.walk())
        with preserved_globals() if users else nullcontext():
            result = for_user(self.transform(sample, Rng(int.from_bytes(bits, "little"))))
        return result[name] if result.keys() == {name} else result

    def _bare_field(self, value: Any) -> str:
        """The field under which this transform expects a value that came without a dict."""
        named = (getattr(each, "field", None) for each in self.walk())
        usual = "text" if isinstance(value, str) else "image"
        return next((field for field in named if isinstance(field, str)), usual)


def require_field(sample: Sample, name: str, user: object) -> Any:
    """`sample[name]`, or an error that says which transform wanted it."""
    if name not in sample:
        raise PipelineError(f"{user} needs the field {name!r}. {suggest(name, sample)}")
    return sample[name]


def image_fields(field: Field, sample: Sample) -> tuple[str, ...]:
    """The fields that `field` stands for: by default "image", or "video" where there is none."""
    names = field or ("video" if "image" not in sample and "video" in sample else "image")
    return (names,) if isinstance(names, str) else names


@dataclass(frozen=True)
class ImageTransform(Transform):
    """Draws once, then applies the draw to an image, or to every frame of a clip.

    `field` defaults to "image", or to "video" in a sample without one. With several fields
    they share the draw: masks go through `apply_to_mask`, and later fields whose names end in
    "boxes" through `apply_to_boxes`. Without `field`, a sample's "boxes" go with its image.
    """

    field: Field = dataclasses.field(default=None, kw_only=True, repr=False)
    takes_channels_first: ClassVar[bool] = False

    def draw(self, rng: Rng, height: int, width: int) -> Any:
        """The parameters for an image of this size."""
        return None

    @abstractmethod
    def apply(self, image: Pixels, drawn: Any) -> Pixels | np.ndarray: ...

    def apply_to_mask(self, mask: Pixels, drawn: Any) -> Pixels | np.ndarray:
        return mask

    def apply_to_boxes(self, boxes: Any, drawn: Any, size: tuple[int, int]) -> Any:
        """Rows of x1, y1, x2, y2 in the pixels of an image that had this height and width."""
        return boxes

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        if SKIP_PIXELS in rng.params:
            return sample
        names = image_fields(self.field, sample)
        if self.field is None and "boxes" in sample:
            names = (*names, "boxes")
        drawn = size = None
        for name in names:
            if size is not None and name.endswith("boxes"):
                sample[name] = self.apply_to_boxes(require_field(sample, name, self), drawn, size)
                continue
            image = self._pixels(sample, name)
            if size is None:
                size, is_mask = image.size, "mask" in name
                drawn = self.draw(rng, *size)
            elif image.size != size:
                raise ValueError(
                    f"{self} shares one draw between {names}, but their sizes differ: "
                    f"{size} and {image.size}."
                )
            else:
                is_mask = "mask" in name or (image.channels == 1 and image.dtype.kind != "f")
            sample[name] = (self.apply_to_mask if is_mask else self.apply)(image, drawn)
        return sample

    def _pixels(self, sample: Sample, name: str) -> Pixels:
        image = sample.get(name)
        if not isinstance(image, Pixels):
            kind = type(self).__name__
            image = as_pixels(require_field(sample, name, kind), f"{kind} on {name!r}")
        if image.planar and not self.takes_channels_first:
            raise PipelineError(
                f"{self} needs channels last, but {name!r} has the channels-first shape "
                f"{image.shape}. Put it before ChannelsFirst (or torchvision's ToTensor)."
            )
        return image
