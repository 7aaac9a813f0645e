"""The last steps of an image pipeline: the model's value range and layout."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from anyloader._core.errors import PipelineError, check_choice
from anyloader._core.kinds import PICTURES, FieldKinds, Kind
from anyloader._core.trees import Sample
from anyloader._media.pixels import Pixels, is_float, lookup_table
from anyloader.transforms._base import as_names
from anyloader.transforms._image.base import ImageTransform
from anyloader.transforms._image.targets import main_picture

IMAGENET_MEAN = (0.485, 0.456, 0.406)
"""The mean of red, green and blue in ImageNet, from 0 to 1, for `Normalize`."""
IMAGENET_STD = (0.229, 0.224, 0.225)
"""The standard deviation of red, green and blue in ImageNet, for `Normalize`."""
CLIP_MEAN = (0.48145466, 0.4578275, 0.40821073)
"""The mean of red, green and blue with which OpenAI's CLIP was trained, for `Normalize`."""
CLIP_STD = (0.26862954, 0.26130258, 0.27577711)
"""The standard deviation with which OpenAI's CLIP was trained, for `Normalize`."""
_WIDEST_STD = 4  # Values from 0 to 1 have at most 0.5. A little more may be a scale.
_DTYPES = ("float32", "float16", "bfloat16")


@dataclass(frozen=True)
class Normalize(ImageTransform):
    """Compute (x - mean) / std for each channel. uint8 is first divided by 255; floats never.

    Args:
        mean: One number for each channel, or one for all. For uint8, the scale is 0 to 1.
        std: Likewise. None of them may be zero.
        inplace: Accepted because torchvision has it. Nothing is ever changed in place.
        dtype: Of the result: "float32", "float16" or "bfloat16", or NumPy's, torch's or JAX's
            dtype of that name. A 16-bit value is the float32 one rounded to the nearest, and has
            the same bits in every loader. NumPy arrays get bfloat16 from `ml_dtypes`.
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> pixels = T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD)(image)
        >>> pixels.shape, pixels.dtype.name
        ((48, 64, 3), 'float32')
    """

    mean: Sequence[float] | float
    std: Sequence[float] | float
    inplace: bool = False
    dtype: object = "float32"
    _takes_channels_first = _makes_floats = _is_linear = True
    _batches_images, _is_random = "uint8", False

    def __post_init__(self) -> None:
        for name, given in (("mean", self.mean), ("std", self.std)):
            object.__setattr__(self, name, tuple(np.asarray(given, np.float64).ravel().tolist()))
        if not np.all(self.std):
            raise ValueError(f"std must have no zero, but is {self.std}.")
        # A scalar type has a name, and a dtype of NumPy or torch prints as one.
        name = getattr(self.dtype, "__name__", str(self.dtype).removeprefix("torch."))
        check_choice("dtype", name, _DTYPES)
        object.__setattr__(self, "dtype", name)

    def _check_targets(self, sample: Sample, kinds: FieldKinds) -> None:
        shared, main = kinds.shared(), main_picture(sample, kinds)
        for name in as_names(self.field) or ():
            value = sample.get(name)
            is_done = isinstance(value, Pixels) and value._affine is not None
            if is_done and name != main and shared.get(name) in PICTURES:
                raise PipelineError(
                    f"{name!r} would be normalised twice: a Normalize without field= acts on every "
                    "field that is declared an image. Leave this one out, or give both a field=."
                )

    def apply(self, image: Pixels, drawn: None) -> Pixels:
        if image.dtype == np.uint8:
            return image._normalize(_affine(self.mean, self.std, image.channels, 255, self.dtype))
        if not is_float(image.dtype):
            raise PipelineError(
                f"{self} takes uint8 or floats, not {image.dtype}. "
                "Convert the image to floats first."
            )
        scale, shift = _affine(self.mean, self.std, image.channels, 1)
        values = image.render().astype(np.float32, copy=False)
        values = (np.moveaxis(values, 0, -1) if image._planar else values) * scale + shift
        values = values.astype(_as_dtype(str(self.dtype)), copy=False)
        return (
            Pixels.from_array(values).channels_first()
            if image._planar
            else Pixels.from_array(values)
        )

    def _undo(self, name: str, kind: Kind | None, values: np.ndarray) -> np.ndarray:
        fits = is_float(values.dtype) and np.size(self.mean) in (1, values.shape[-1])
        if not fits or not self._acts_on(name, kind):
            return values
        return values * np.array(self.std, np.float32) + np.array(self.mean, np.float32)


def _as_dtype(name: str) -> np.dtype:
    if name != "bfloat16":
        return np.dtype(name)
    import ml_dtypes  # Only now, because it would double the time that a worker takes to start.

    return np.dtype(ml_dtypes.bfloat16)


@lru_cache(maxsize=64)
def _affine(
    mean: tuple[float, ...], std: tuple[float, ...], channels: int, top: int, dtype: str = "float32"
) -> np.ndarray:
    if not {len(mean), len(std)} <= {1, channels}:
        raise PipelineError(
            f"Normalize({mean}, {std}) does not fit an image of {channels} channels. "
            "Give one mean and one std for each channel, or one for all."
        )
    if top > 1 and (max(mean) > 1 or max(std) > _WIDEST_STD):
        right = ", ".join(str([round(each / top, 6) for each in given]) for given in (mean, std))
        raise PipelineError(
            f"Normalize({mean}, {std}) has statistics on the scale from 0 to 255, but it first "
            f"divides uint8 images by 255. Use Normalize({right})."
        )
    affine = np.empty((2, channels), np.float32)
    affine[0], affine[1] = 1 / (top * np.array(std)), -np.array(mean) / std
    return (
        affine if dtype == "float32" else lookup_table(affine).astype(_as_dtype(dtype), order="C")
    )


@dataclass(frozen=True)
class ChannelsFirst(ImageTransform):
    """Move the channels to the first axis, where torch's models expect them.

    An image (H, W, C) becomes (C, H, W), a clip (T, H, W, C) becomes (C, T, H, W), and a grey image
    (H, W) becomes (1, H, W). The dtype stays, and masks are left alone.

    Args:
        field: The field to act on, or several that share one draw. By default it is the image.

    Examples:
        >>> T.ChannelsFirst()(image).shape, T.ChannelsFirst()(video).shape
        ((3, 48, 64), (3, 32, 48, 64))
    """

    _batches_images, _is_random, _is_linear = "any", False, True

    def apply(self, image: Pixels, drawn: None) -> Pixels:
        return image.channels_first()
