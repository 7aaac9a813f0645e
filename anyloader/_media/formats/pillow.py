"""Any format, and users' own images, through Pillow. It always decodes the whole image."""

import io
import struct
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageMode
from PIL.ExifTags import Base as Tag

from anyloader._core.errors import needs_extra
from anyloader._core.limits import MAX_PIXELS
from anyloader._media.formats.base import (
    UINT8,
    BadImageError,
    ImageReader,
    damaged,
    with_alpha,
)
from anyloader._media.pixel_source import Box

# Only these are tried: some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_EXTENSIONS = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2", "HEIF": "heic"}
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, RuntimeError, struct.error)
_UNSIGNED = 1  # A TIFF's SampleFormat.


class PillowImage(ImageReader):
    """An image that Pillow has opened."""

    def __init__(self, image: Image.Image) -> None:
        self._image = image
        self.width, self.height = image.size
        self.extension = _EXTENSIONS.get(image.format or "", str(image.format).lower())
        mode = ImageMode.getmode(image.mode)
        self.channels, self.dtype = len(mode.bands), np.dtype(mode.typestr).newbyteorder("=")
        self.has_palette, self.is_cmyk = image.mode in ("P", "PA"), image.mode == "CMYK"
        if self.extension == "tiff" and self.dtype.itemsize > 1:
            tags = image.tag_v2  # type: ignore[attr-defined]
            bits, form = tags[Tag.BitsPerSample][0], tags.get(Tag.SampleFormat, [_UNSIGNED])[0]
            self.is_negative = bits == 16 and tags.get(Tag.PhotometricInterpretation) == 0
            self.white = 4095 if bits == 12 else None
            if (bits, form) == (32, _UNSIGNED):  # Pillow takes these for signed numbers.
                self.dtype = np.dtype(np.uint32)

    def values(self, box: Box) -> np.ndarray:
        with self._decoded() as image:
            # Pillow stores true as the byte 255, and NumPy's booleans must be 0 or 1.
            return cut(image.convert("L") if image.mode == "1" else image, box, self.dtype)

    def colours(self, box: Box) -> np.ndarray:
        transparent = self._image.info.get("transparency")
        if self.dtype.itemsize > 1:
            values = self.values(box)
            return values if transparent is None else with_alpha(values, transparent)
        with self._decoded() as image:
            if image.has_transparency_data:
                mode = "LA" if image.mode in ("L", "LA", "La") else "RGBA"
            else:
                mode = "L" if image.mode in ("1", "L") else "RGB"
            return cut(image if image.mode == mode else image.convert(mode), box, UINT8)

    @contextmanager
    def _decoded(self) -> Iterator[Image.Image]:
        yield self._image


class PillowFile(PillowImage):
    """The bytes of a file. It keeps no pixels, so each read decodes it anew."""

    def __init__(self, data: bytes, image: Any) -> None:
        super().__init__(image)
        self._data, self._is_unread = data, True
        if self.extension != "tiff":  # Pillow turns a TIFF by itself.
            self.orientation = _orientation(image)

    @contextmanager
    def _decoded(self, raw_modes: Mapping[str, str] | None = None) -> Iterator[Image.Image]:
        """`raw_modes` replaces Pillow's names for how the file's bytes are to be unpacked."""
        image: Any = self._image if self._is_unread else open_lazily(self._data)
        self._is_unread = False
        if raw_modes:
            image.tile = [
                tile._replace(args=(raw_modes[tile.args[0]], *tile.args[1:])) for tile in image.tile
            ]
        try:
            with _own_settings():
                image.load()
            yield image
        except (*_ERRORS, Image.DecompressionBombError) as error:
            raise damaged(error) from None
        finally:
            image.close()


def orientation_of(data: bytes, exif: bytes = b"") -> int:
    """The orientation that a file's metadata gives, with `exif` in place of its own if given."""
    image = open_lazily(data)
    if exif:
        image.info["exif"] = exif
    return _orientation(image)


def profile_of(data: bytes) -> bytes:
    """The ICC profile that a file holds, or no bytes."""
    return open_lazily(data).info.get("icc_profile") or b""


def open_lazily(data: bytes) -> Any:
    """The Pillow image of a file, of which only the header has been read."""
    try:
        if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS and b"avi" not in _brands(data):
            with needs_extra("heic"):
                from pillow_heif import HeifImageFile
            return HeifImageFile(io.BytesIO(data))
        with _own_settings():
            return Image.open(io.BytesIO(data), formats=_readable_formats())
    except Image.DecompressionBombError:
        raise BadImageError(f"it is over the limit of {MAX_PIXELS:,} pixels") from None
    except _ERRORS:
        problem = f"not a readable image (it starts {bytes(data[:16])!r})"
        raise BadImageError(problem if data else "the file is empty") from None


def _brands(data: bytes) -> bytes:
    """The formats that a HEIF or AVIF file says it conforms to."""
    return data[16 : int.from_bytes(data[:4])]


@contextmanager
def _own_settings() -> Iterator[None]:
    """Use our own size limit and refuse truncated files, whatever the script has set in Pillow."""
    theirs = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
    # Pillow only warns above its limit, and refuses an image above twice that.
    ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = False, MAX_PIXELS // 2
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = theirs


@cache
def _readable_formats() -> list[str]:
    Image.init()
    return [each for each in _FORMATS if each in Image.OPEN]


def _orientation(image: Image.Image) -> int:
    try:
        # Call the base class's method, because the PNG class's own would decode the image.
        return Image.Image.getexif(image).get(Tag.Orientation, 1) if image.info else 1
    except _ERRORS as error:
        raise damaged(f"its EXIF data: {error}") from None


def cut(image: Image.Image, box: Box, dtype: np.dtype) -> np.ndarray:
    """Copying pixels out of Pillow is slow, so only those under `box` are copied."""
    top, left, height, width = box
    if top + height > image.height or left + width > image.width:
        raise BadImageError("the image is not of the size that its header gives")
    if (width, height) != image.size:
        with _own_settings():
            image = image.crop((left, top, left + width, top + height))
    return np.asarray(image).astype(dtype, copy=False).reshape(height, width, -1)
