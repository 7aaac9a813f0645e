"""Opening any format through Pillow, and undoing what it does to values of more than 8 bits."""

import sys
from typing import Any

import numpy as np
from PIL.ExifTags import Base as Tag

from anyloader._media.formats.base import (
    FEW_LEVELS,
    TRUNCATED,
    UINT8,
    UINT16,
    BadImageError,
    ImageReader,
    check_size,
    damaged,
)
from anyloader._media.formats.pillow import PillowFile, cut, open_lazily
from anyloader._media.pixel_source import Box

# For each of Pillow's raw modes that takes the high bytes of 16-bit colour, the mode that takes the
# low bytes.
_LOW_BYTES = {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in (("B", "L"), ("L", "B"), ("N", "B" if sys.byteorder == "little" else "L"))
}
_INTERLEAVED = 1  # A TIFF's PlanarConfiguration.
# The start of a JPEG 2000 codestream. The depth of its first component is 42 bytes further on.
_CODESTREAM = b"\xff\x4f\xff\x51"


def open_other(data: bytes) -> ImageReader:
    image = open_lazily(data)
    check_size(image.height, image.width)
    if image.format == "JPEG" and data.rfind(b"\xff\xd9") < 0:
        raise BadImageError(TRUNCATED)
    if image.format == "TIFF" and len(image.getbands()) > 1 and _tiff_bits(image) > 8:
        return _DeepColourTiff(data, image) if _has_low_bytes(image) else _CutTiff(data, image)
    if image.format == "PPM" and (top := _binary_ppm_top(image)):
        return _Ppm(data, image, top)
    if image.format == "JPEG2000" and (bits := _jpeg2000_bits(data)) > 8:
        return _DeepJpeg2000(data, image, bits)
    return PillowFile(data, image)


class _DeepColourTiff(PillowFile):
    """16-bit colour, which Pillow cuts to its high bytes.

    A second decode that pretends to have the other byte order gives the low bytes.
    """

    def __init__(self, data: bytes, image: Any) -> None:
        super().__init__(data, image)
        self.dtype = UINT16

    def values(self, box: Box) -> np.ndarray:
        high = super().values(box)
        with self._decoded(_LOW_BYTES) as image:
            return high << 8 | cut(image, box, UINT8)


class _CutTiff(PillowFile):
    """16-bit colour whose low bytes Pillow cannot give: CMYK, or a plane for each channel."""

    _REMEDY = "can be read only to 8 bits. Save it as a PNG, or as a TIFF of interleaved RGB"

    def inks(self, box: Box) -> np.ndarray:
        return super().values(box)

    def values(self, box: Box) -> np.ndarray:
        raise BadImageError(f"its values are wanted, and this kind of 16-bit TIFF {self._REMEDY}")

    def colours(self, box: Box) -> np.ndarray:
        whole = super().colours(Box(0, 0, self.height, self.width))
        if 0 < whole[..., :3].max() < FEW_LEVELS:
            raise BadImageError(f"it uses few of its 16 bits, and this kind of TIFF {self._REMEDY}")
        return box.cut(whole)


class _Ppm(PillowFile):
    """A PGM or PPM file whose highest value is `top`. Pillow would rescale its values."""

    def __init__(self, data: bytes, image: Any, top: int) -> None:
        super().__init__(data, image)
        self._pixels_at = image.tile[0][2]
        if top > 255:
            self.dtype, self.white = UINT16, top if top < 65535 else None

    def values(self, box: Box) -> np.ndarray:
        shape, stored = (self.height, self.width, self.channels), self.dtype.newbyteorder(">")
        try:
            values = np.ndarray(shape, stored, self._data, self._pixels_at)
        except TypeError:
            raise damaged("it ends before its last row") from None
        return box.cut(values).astype(self.dtype)


class _DeepJpeg2000(PillowFile):
    """JPEG 2000 of more than 8 bits, whose grey values Pillow shifts up to fill 16 bits.

    Colour is refused, because Pillow turns its brightest values black.
    """

    def __init__(self, data: bytes, image: Any, bits: int) -> None:
        super().__init__(data, image)
        if self.dtype != UINT16 or bits > 16:
            raise BadImageError(
                f"this JPEG 2000 image of {bits} bits would not be decoded correctly. Save it as "
                "a PNG or a TIFF"
            )
        self._shift, self.white = 16 - bits, 2**bits - 1 if bits < 16 else None

    def values(self, box: Box) -> np.ndarray:
        return super().values(box) >> self._shift


def _tiff_bits(image: Any) -> int:
    return image.tag_v2.get(Tag.BitsPerSample, [1])[0]


def _has_low_bytes(image: Any) -> bool:
    is_interleaved = image.tag_v2.get(Tag.PlanarConfiguration, _INTERLEAVED) == _INTERLEAVED
    return is_interleaved and {tile.args[0] in _LOW_BYTES for tile in image.tile} == {True}


def _binary_ppm_top(image: Any) -> int:
    """The highest value that a PGM or PPM file allows, or 0 if Pillow reads it as it is."""
    decoder, _, _, arguments = image.tile[0]
    return arguments[-1] if decoder == "ppm" else 65535 if arguments == "I;16B" else 0


def _jpeg2000_bits(data: bytes) -> int:
    at = data.find(_CODESTREAM, max(data.find(b"jp2c"), 0) if data[:4] != _CODESTREAM else 0)
    return (data[at + 42] & 0x7F) + 1 if 0 <= at < len(data) - 42 else 0
