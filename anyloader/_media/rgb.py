"""From the colours that a file holds to uint8 RGB: more than 8 bits, profiles and transparency."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image

from anyloader._media import kernels
from anyloader._media.decoding import Decoding
from anyloader._media.formats.base import FEW_LEVELS, BadImageError, ImageReader
from anyloader._media.pixel_source import Box

# The values that usually stand for white, by dtype. The lowest one that covers the image is used.
_USUAL_WHITES = {
    "uint16": (65535,),
    "int32": (255, 65535, 2**31 - 1),
    "uint32": (255, 65535, 2**32 - 1),
    "float32": (1, 255, 65535),
}
_PROFILE_MODES = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_BLOCK = 1 << 18  # How many values are scaled at a time, which limits the memory that it takes.


class UnknownRangeError(BadImageError):
    """An image has more than 8 bits, and nothing tells which of its values is white."""


def to_rgb(image: ImageReader, box: Box, decoding: Decoding, profile: bytes = b"") -> np.ndarray:
    """uint8 (H, W, 3) with any strides. It is converted to sRGB from `profile`, if there is one."""
    if image.is_cmyk and (transform := _transform(profile, "CMYK")):
        return _apply(transform, image.inks(box))
    if image.dtype.itemsize == 1:
        colours = image.colours(box)
    else:
        colours = _in_eight_bits(image, box, decoding.value_range)
    channels = colours.shape[2]
    if channels == 3 and not profile:
        return colours
    rgb = colours[..., :3] if channels > 2 else np.broadcast_to(colours[..., :1], (*box[2:], 3))
    rgb = in_srgb(rgb, profile, channels < 3)
    if channels % 2 or decoding.background is None:
        return rgb
    return kernels.alpha.lay_on(rgb, colours[..., -1], decoding.background)


def in_srgb(rgb: np.ndarray, profile: bytes, is_grey: bool) -> np.ndarray:
    """Pixels (H, W, 3) converted from an ICC profile. One for another kind of image is ignored."""
    if is_grey and (transform := _transform(profile, "L")):
        return _apply(transform, rgb[..., :1])
    transform = _transform(profile, "RGB")
    return _apply(transform, rgb) if transform else rgb


@lru_cache(maxsize=32)
def _transform(profile: bytes, mode: str) -> Any:
    if not profile:
        return None
    from PIL import ImageCms

    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if _PROFILE_MODES.get(source.profile.xcolor_space) != mode:
            return None
        return ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, ValueError, ImageCms.PyCMSError) as error:
        raise BadImageError(f'color="srgb" cannot use its colour profile ({error})') from None


def _apply(transform: Any, values: np.ndarray) -> np.ndarray:
    image = Image.frombytes(transform.input_mode, values.shape[1::-1], values.tobytes())
    return np.asarray(transform.apply(image))


def _in_eight_bits(image: ImageReader, box: Box, value_range: Any) -> np.ndarray:
    """The colours under `box`, scaled to 8 bits in a way that does not depend on the box."""
    value_range = value_range or (image.white and (0, image.white))
    is_known = isinstance(value_range, tuple)
    colours = image.colours(box if is_known else Box(0, 0, image.height, image.width))
    shades = colours[..., : 3 if colours.shape[2] > 2 else 1]
    if not is_known:
        value_range = _extremes(shades) if value_range == "image" else _usual_range(shades)
        colours, shades = box.cut(colours), box.cut(shades)
    levels = _scaled(shades, *value_range)
    if colours.shape[2] % 2:
        return ~levels if image.is_negative else levels
    return np.dstack([levels, _scaled(colours[..., -1:], 0, np.iinfo(colours.dtype).max)])


def _extremes(values: np.ndarray) -> tuple[float, float]:
    if values.dtype.kind == "f" and not (is_finite := np.isfinite(values)).all():
        values = values[is_finite] if is_finite.any() else np.zeros(1)
    return values.min().item(), values.max().item()


def _usual_range(values: np.ndarray) -> tuple[float, float]:
    """The usual range for the dtype, unless that would clip the image or merge most of its values.

    Twelve bits in a 16-bit file look just like a dark image. Stretching it by its own values would
    change its brightness against the other images, so only the user can say which it is.
    """
    low, high = _extremes(values)
    whites = (white for white in _USUAL_WHITES[values.dtype.name] if low >= 0 and high <= white)
    if (white := next(whites, None)) is not None:
        # Try a sample of the pixels first. If it keeps enough levels, so does the whole image.
        for part in (values[::8, ::8], values):
            if (
                kept := np.count_nonzero(np.bincount(_scaled(part, 0, white).ravel()))
            ) > FEW_LEVELS:
                return 0, white
        if len(np.unique(values[np.isfinite(values)])) < 2 * kept or low == high:
            return 0, white
    raise UnknownRangeError(
        f"it holds {values.dtype} values from {low:g} to {high:g}, and does not say which value "
        "is white"
    )


def _scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """uint8 (H, W, C). Values outside the range are clipped, and NaN is black."""
    if values.dtype == np.uint16 and (black, white) == (0, 65535):
        return (values >> 8).astype(np.uint8)
    # Whole numbers are shared out evenly among the levels, as the high byte does it for 16 bits.
    is_counted = values.dtype.kind in "iu" and white - black >= 255
    span = white - black + 1 if is_counted else white - black or 1
    factor, half = (256, 0) if is_counted else (255, 0.5)
    out, rows = np.empty(values.shape, np.uint8), max(_BLOCK // values[0].size, 1)
    for top in range(0, len(values), rows):
        levels = (values[top : top + rows].astype(np.float64) - black) * factor / span + half
        out[top : top + rows] = np.fmin(np.fmax(levels, 0), 255)
    return out
