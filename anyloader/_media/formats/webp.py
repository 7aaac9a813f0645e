"""WebP files through the libwebp that Pillow is linked to, called directly.

Pillow has no way to ask it for a crop, and copies each image three times. Here it stops at the
crop's last row, and converts to RGB only the pixels under the crop.
"""

import ctypes
from ctypes import c_char_p, c_int, c_size_t, c_uint32, c_void_p
from functools import cache

import numpy as np

from anyloader._media.formats import pillow
from anyloader._media.formats.base import BadImageError, ImageReader, check_size, damaged
from anyloader._media.formats.others import open_other
from anyloader._media.pixel_source import Box

_ABI = 0x0209  # The version of the structures below. libwebp refuses one that it does not match.
_MODES = {3: 0, 4: 1}  # By the number of channels: libwebp's RGB and RGBA.
# Flags of the VP8X chunk: the image has alpha, and it has EXIF or XMP data.
_ALPHA_FLAG, _METADATA_FLAGS = 0x10, 0x0C
_LOSSY = 1  # A value of `format`.
_CHROMA_REACH = 2  # Upsampled chroma is blended with its neighbour, up to this many pixels away.


class _Features(ctypes.Structure):
    """`WebPBitstreamFeatures` of libwebp's decode.h."""

    _fields_ = (
        *((name, c_int) for name in ("width", "height", "has_alpha", "has_animation", "format")),
        ("padding", c_uint32 * 5),
    )


class _Output(ctypes.Structure):
    """`WebPDecBuffer`."""

    _fields_ = (
        *((name, c_int) for name in ("mode", "width", "height", "is_external_memory")),
        ("pixels", c_void_p),
        ("stride", c_int),
        ("size", c_size_t),
        # The rest of a union, whose larger member describes the planes of YUVA.
        *(("plane", c_void_p), ("strides", c_int * 4), ("sizes", c_size_t * 4)),
        ("padding", c_uint32 * 4),
        ("private_memory", c_void_p),
    )


class _DecoderConfig(ctypes.Structure):
    """`WebPDecoderConfig`."""

    _fields_ = (
        ("input", _Features),
        ("output", _Output),
        *((name, c_int) for name in ("bypass_filtering", "no_fancy_upsampling", "use_cropping")),
        ("crop", c_int * 4),  # Left, top, width and height.
        ("other_options", c_int * 12),
    )


class Webp(ImageReader):
    """A still image."""

    extension = "webp"

    def __init__(self, data: bytes, features: _Features) -> None:
        self._data = data
        self.height, self.width = features.height, features.width
        flags = data[20] if data[12:16] == b"VP8X" else 0
        # Like Pillow, ignore a lossy image's chunk of alpha if the header says that there is none.
        has_alpha = features.has_alpha and (features.format != _LOSSY or flags & _ALPHA_FLAG)
        self.channels = 4 if has_alpha else 3
        if flags & _METADATA_FLAGS:
            self.orientation = pillow.orientation_of(data)

    def values(self, box: Box) -> np.ndarray:
        # A crop must start on an even row and column, where a sample of the chroma does.
        top, left = max(box.top - _CHROMA_REACH, 0) & -2, max(box.left - _CHROMA_REACH, 0) & -2
        if self.channels == 4:  # libwebp can get the alpha wrong when it skips the first rows.
            top = 0
        height = min(box.top + box.height + _CHROMA_REACH, self.height) - top
        width = min(box.left + box.width + _CHROMA_REACH, self.width) - left
        pixels = np.empty((height, width, self.channels), np.uint8)
        config = _DecoderConfig(use_cropping=True, crop=(left, top, width, height))
        output = config.output
        output.mode, output.is_external_memory = _MODES[self.channels], True
        output.pixels, output.size = pixels.ctypes.data, pixels.size
        output.stride = width * self.channels
        # libwebp also reports damaged alpha as a lack of memory, so that is no MemoryError here.
        if status := _library().WebPDecode(self._data, len(self._data), config):
            raise damaged(f"libwebp's error {status}")
        return Box(box.top - top, box.left - left, box.height, box.width).cut(pixels)

    def colours(self, box: Box) -> np.ndarray:
        return self.values(box)


def open_webp(data: bytes) -> ImageReader:
    """A file that begins as a WebP does. An animation is left to Pillow."""
    if len(data) < 8 + int.from_bytes(data[4:8], "little"):
        raise BadImageError("the image is truncated: it is shorter than its header says")
    features = _Features()
    if not _is_callable() or _library().WebPGetFeaturesInternal(data, len(data), features, _ABI):
        return open_other(data)
    check_size(features.height, features.width)  # Pillow sets the memory aside before it checks.
    return open_other(data) if features.has_animation else Webp(data, features)


@cache
def _library() -> ctypes.CDLL:
    from PIL import _webp

    library = ctypes.CDLL(_webp.__file__)  # Its symbols include those of what it is linked to.
    library.WebPDecode.argtypes = c_char_p, c_size_t, ctypes.POINTER(_DecoderConfig)
    library.WebPGetFeaturesInternal.argtypes = c_char_p, c_size_t, ctypes.POINTER(_Features), c_int
    return library


@cache
def _is_callable() -> bool:
    """Pillow may be built without libwebp, or with a copy of it whose symbols are hidden."""
    try:
        _library()
    except (ImportError, OSError, AttributeError):
        return False
    return True
