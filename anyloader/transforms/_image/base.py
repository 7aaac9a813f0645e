"""The base of the transforms that work on images and clips, and on what goes with them."""

import dataclasses
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.errors import PipelineError
from anyloader._core.kinds import (
    ANNOTATIONS,
    COORDINATES,
    PICTURES,
    PIXEL_MAPS,
    FieldKinds,
    Kind,
    Pairs,
)
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample, is_flat_list, read_field, write_field
from anyloader._media.pixels import Pixels, as_pixels
from anyloader.transforms._base import Effects, Field, Transform, as_names, require_field
from anyloader.transforms._image.coordinates import check_corners, swap_sides
from anyloader.transforms._image.lists import listed_targets, transform_each
from anyloader.transforms._image.objects import USUAL_PER_BOX, drop_emptied
from anyloader.transforms._image.targets import (
    HeightWidth,
    Targets,
    annotations_of,
    as_map,
    named_targets,
)


@dataclass(frozen=True)
class ImageTransform(Transform):
    """Draws once, and applies the draw to an image, to every frame of a clip, and to their masks.

    A subclass defines `apply`, and `draw` if it has parameters. One that moves pixels also defines
    `apply_to_mask`, `apply_to_boxes` and `apply_to_keypoints`. It raises on a sample that has an
    annotation for which it lacks the method. One that leaves every pixel in its place says so with
    the class attribute `moves_pixels = False`, which only samples with annotations need.

    Args:
        field: The field to act on, or several that share one draw. By default these are "image"
            (or "video") and any other field that is declared to be of its kind. Whenever that
            image moves, the sample's masks, depth, boxes and keypoints move too.

    Attributes:
        moves_pixels: Whether masks, boxes and keypoints have to follow the image. It becomes true
            in a class that defines one of the `apply_to_` methods.

    Examples:
        >>> class Invert(T.ImageTransform):
        ...     def apply(self, image, drawn):
        ...         return 255 - image.render()
        >>> Invert()(image)[0, 0].tolist()
        [55, 155, 255]
    """

    field: Field = dataclasses.field(default=None, kw_only=True, repr=False)
    _uses_pixels = True
    _takes_channels_first: ClassVar[bool] = False
    moves_pixels: ClassVar[bool] = False
    # Whether users wrote it, and did not say if it moves pixels.
    _is_undecided: ClassVar[bool] = False
    # These three go into its `Effects`.
    _is_random: ClassVar[bool | None] = True
    _is_linear: ClassVar[bool] = False
    _follows: ClassVar[frozenset[str]] = frozenset()

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if vars(cls).keys() & {"apply_to_mask", "apply_to_boxes", "apply_to_keypoints"}:
            cls.moves_pixels = True
        own = (base for base in cls.__mro__ if base not in ImageTransform.__mro__)
        cls._is_undecided = not any(
            "moves_pixels" in vars(base) or base.__module__.startswith("anyloader.") for base in own
        )
        if cls._is_users_class and "_is_random" not in vars(cls):
            cls._is_random = None

    def draw(self, rng: Rng, height: int, width: int) -> Any:
        """The parameters for an image of this size, which the other methods get as `drawn`."""
        return None

    @abstractmethod
    def apply(self, image: Pixels, drawn: Any) -> Pixels | np.ndarray:
        """The new image. `image.render()` gives a new array, (H, W, C) or (T, H, W, C)."""

    def apply_to_mask(self, mask: Pixels, drawn: Any) -> Pixels | np.ndarray:
        """The new mask, whose values must not be blended. It is (H, W), or a stack (N, H, W)."""
        raise self._lacks("apply_to_mask")

    def apply_to_values(self, values: Pixels, drawn: Any) -> Pixels | np.ndarray:
        """As `apply_to_mask`, for depth and for stacks of masks, where 0 fills any new pixels."""
        return self.apply_to_mask(values, drawn)

    def apply_to_boxes(self, boxes: ArrayLike, drawn: Any, size: HeightWidth) -> np.ndarray:
        """The new rows of x1, y1, x2, y2, in an image that had this height and width."""
        raise self._lacks("apply_to_boxes")

    def apply_to_keypoints(self, keypoints: ArrayLike, drawn: Any, size: HeightWidth) -> np.ndarray:
        """The new (..., 2) x and y, or (..., 3) with visibility, in an image that had this size."""
        raise self._lacks("apply_to_keypoints")

    def effects(self) -> Effects:
        names = as_names(self.field)
        kinds = (frozenset() if names else PICTURES) | (ANNOTATIONS if self.moves_pixels else set())
        names = names or ()
        writes = (*names, *USUAL_PER_BOX) if self.moves_pixels else names  # Boxes may be dropped.
        return Effects(
            names, writes, kinds, self._is_random, follows=self._follows, is_linear=self._is_linear
        )

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        context = rng.context
        if context.skips_pixels:
            return sample
        if (self.field or not isinstance(sample.get("image"), Pixels)) and (
            lists := listed_targets(sample, as_names(self.field))
        ):
            return self._transform_lists(sample, lists, rng)
        if self.field is None and not context.kinds.declared and "image" in sample:
            # This is the usual case, so it has a short way of its own.
            image = self._picture(sample, "image")
            may_move = self.moves_pixels or self._is_undecided
            if not may_move or context.is_batch or _has_no_arrays_beside(sample):
                sample["image"] = self._apply_to_picture(image, self.draw(rng, *image.size))
                return sample
        user = type(self).__name__
        targets = named_targets(
            user, as_names(self.field), sample, context.kinds, self.moves_pixels
        )
        # If an undeclared mask was recognised beside its image, declare it for the later steps.
        if self.field:
            self._check_targets(sample, context.kinds)
            masks = {name: kind for name, kind in targets.items() if kind in ANNOTATIONS}
            context.kinds = context.kinds.declare(masks) if masks else context.kinds
        lead, size = self._lead(sample, targets)
        if self.moves_pixels and not context.is_batch:
            targets |= annotations_of(user, targets, sample, context.kinds, size)
        elif self._is_undecided:
            for name in annotations_of(user, targets, sample, context.kinds, None):
                raise PipelineError(
                    f"{user} does not say whether it moves pixels, which {name!r} would have to "
                    "follow. If it does, define apply_to_mask, apply_to_boxes or "
                    "apply_to_keypoints. If not, give it the class attribute moves_pixels = False."
                )
        boxes = next((read_field(sample, n) for n in targets if targets[n] == "boxes"), None)
        drawn = self._draw_beside(rng, size, boxes)
        for name, kind in targets.items():
            value = self._applied(sample, name, kind, drawn, lead, size)
            if kind == "keypoints" and self._mirrors(drawn):
                value = swap_sides(user, value, self._keypoint_sides(context.kinds))
            write_field(sample, name, value)
        if boxes is not None and self.moves_pixels:
            drop_emptied(sample, context.kinds, targets, boxes)
        return sample

    def _draw_beside(self, rng: Rng, size: HeightWidth, boxes: Any) -> Any:
        """As `draw`, for a transform that chooses by the sample's boxes. They may be None."""
        return self.draw(rng, *size)

    def _adds_pixels(self, drawn: Any) -> bool:
        """Whether this draw may put pixels into the result that show nothing of the image."""
        return False

    def _apply_to_picture(self, image: Pixels, drawn: Any) -> Pixels | np.ndarray:
        new = self.apply(image, drawn)
        if image._moves or self._adds_pixels(drawn):
            new = as_pixels(new, type(self).__name__)._copy()
            new._moves = image._moves + ((self, drawn, image.size),) * self.moves_pixels
        return new

    def _mirrors(self, drawn: Any) -> bool:
        """Whether this draw turns left into right, so that keypoints have to swap."""
        return False

    def _keypoint_sides(self, kinds: FieldKinds) -> Pairs | None:
        """The pairs of keypoints that change places in a mirror."""
        return kinds.keypoint_pairs

    def _transform_lists(self, sample: Sample, lists: list[str], rng: Rng) -> Sample:
        user, targets = type(self).__name__, dict.fromkeys(lists, "image")
        others = [name for name in as_names(self.field) or () if name not in lists]
        if self.moves_pixels:
            others += annotations_of(user, targets, sample, rng.context.kinds, None)  # type: ignore[arg-type]
        if others:
            raise PipelineError(
                f"{user} draws anew for each picture in the list {lists[0]!r}, so {others[0]!r} "
                f'cannot follow. Leave it out, or declare it "plain" with data.with_kinds().'
            )
        return transform_each(self, sample, lists, rng)

    def _acts_on(self, name: str, kind: Kind | None) -> bool:
        """Whether a field of this name and kind is among those that it is pointed at."""
        return name in (as_names(self.field) or ()) if self.field else kind in PICTURES

    def _check_targets(self, sample: Sample, kinds: FieldKinds) -> None:
        """Raise if it cannot be meant for the fields that `field` names."""

    def _lead(self, sample: Sample, targets: Targets) -> tuple[str, HeightWidth]:
        """The field for whose size the draw is made, and that size."""
        user = type(self).__name__
        for name, kind in targets.items():
            if self._is_picture(kind):
                return name, self._picture(sample, name, kind).size
            if kind in PIXEL_MAPS and self.moves_pixels:
                return name, as_map(user, name, require_field(sample, name, user), kind, None).size
        name, kind = next(iter(targets.items()))
        remedy = "List it after its image" if self.moves_pixels else "Point it at an image"
        raise PipelineError(
            f"{user} has nothing to do with {name!r} alone, whose kind is {kind}. {remedy}, or "
            f'declare data.with_kinds({{"{name}": "image"}}) if it is one.'
        )

    def _is_picture(self, kind: Kind) -> bool:
        """Whether to treat a field as a picture. A transform of values does so with named depth."""
        return kind in PICTURES or (kind == "depth" and not self.moves_pixels)

    def _applied(
        self, sample: Sample, name: str, kind: Kind, drawn: Any, lead: str, size: HeightWidth
    ) -> Any:
        user = type(self).__name__
        value = require_field(sample, name, user)
        apply: Callable[[Pixels, Any], Any]
        if self._is_picture(kind):
            pixels, apply = self._picture(sample, name, kind), self._apply_to_picture
        elif not self.moves_pixels or kind == "per_box":
            return value
        elif kind in COORDINATES:
            if kind == "keypoints":
                return self.apply_to_keypoints(value, drawn, size)
            check_corners(name, value)
            return self.apply_to_boxes(value, drawn, size)
        else:
            pixels = as_map(user, name, value, kind, size)
            apply = self.apply_to_mask if kind == "mask" else self.apply_to_values
        if pixels.size != size and (drawn is not None or self.moves_pixels):
            remedy = (
                f"Resize {name!r} first, with field={name!r}. If it does not lie on that image, "
                f'declare data.with_kinds({{"{name}": "plain"}}).'
            )
            if pixels.size == size[::-1]:
                remedy = (
                    "One is a quarter turn from the other, so a resize would not make them fit. "
                    "Usually an EXIF tag has turned the photo, and the annotation was drawn on its "
                    "stored pixels. In that case, open the dataset with exif=False."
                )
            raise ValueError(
                f"{self} shares one draw between {lead!r} and {name!r}, but their sizes differ: "
                f"{size} and {pixels.size}. {remedy}"
            )
        return apply(pixels, drawn)

    def _picture(self, sample: Sample, name: str, kind: Kind = "image") -> Pixels:
        image = sample.get(name)
        if not isinstance(image, Pixels):
            user = type(self).__name__
            image = as_pixels(require_field(sample, name, user), f"{user} on {name!r}")
        if image._flat:  # A file or a Pillow image whose kind was not known until now.
            image = image._as_kind(kind)
        if image._planar and not self._takes_channels_first:
            raise PipelineError(
                f"{self} needs channels last, but {name!r} has the channels-first shape "
                f"{image.shape}. Put it before ChannelsFirst (or torchvision's ToTensor)."
            )
        return image

    def _lacks(self, method: str) -> PipelineError:
        return PipelineError(
            f"{type(self).__name__} moves pixels, and this sample has a field that must move with "
            f'them. Define {method}, or declare that field "plain" with data.with_kinds().'
        )


def _has_no_arrays_beside(sample: Sample) -> bool:
    """Whether every field but "image" is a number, a string or one row of them, and stays put."""
    for name, value in sample.items():
        if not isinstance(value, _SCALARS) and name != "image":
            is_row = value.ndim == 1 if isinstance(value, np.ndarray) else is_flat_list(value)
            if not is_row or name in ANNOTATIONS:
                return False
    return True


_SCALARS = (int, float, str, np.generic)
