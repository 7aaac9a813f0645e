"""Image files as `Pixels`: any format, upright, RGB, and decoded only when needed."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageFile, ImageOps

from anyloader.errors import BadSampleError, bad_sample
from anyloader.limits import MAX_PIXELS
from anyloader.media import jpeg, jpeg_header
from anyloader.media.image_cache import ACTIVE
from anyloader.media.pixels import Box, Pixels
from anyloader.storage import read_file

# Only these are tried: some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_PILLOW_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, struct.error)
_ORIENTATION_TAG = 0x0112
# For each EXIF orientation, how the stored pixels become upright: (reverse the rows, reverse
# the columns, then transpose).
_TURNS = {
    1: (False, False, False),
    2: (False, True, False),
    3: (True, True, False),
    4: (True, False, False),
    5: (False, False, True),
    6: (True, False, True),
    7: (True, True, True),
    8: (False, True, True),
}


class EncodedImage:
    """The bytes of an image file as a `PixelSource`. `origin` names it in errors."""

    __slots__ = ("_header", "_opened", "_turn", "data", "origin", "shape")
    dtype = np.dtype(np.uint8)

    def __init__(self, data: bytes, origin: object, exif: bool = True) -> None:
        self.data = data
        self.origin = origin
        self._opened: Image.Image | None = None
        self._header = jpeg_header.read_header(data)
        height, width, orientation = self._header[:3] if self._header else self._inspect()
        self._check_size(height, width)
        if self._header and not jpeg_header.is_whole(data, self._header):
            raise bad_sample(origin, "the JPEG is truncated: it has no end marker")
        self._turn = _TURNS[orientation if exif and orientation in _TURNS else 1]
        self.shape: tuple[int, ...] = (width, height, 3) if self._turn[2] else (height, width, 3)

    @property
    def ignores_orientation(self) -> bool:
        """Whether its file says that it should be turned, and it is not."""
        return not any(self._turn) and any(EncodedImage(self.data, self.origin)._turn)

    def read(self, box: Box) -> np.ndarray:
        upside_down, mirrored, transposed = self._turn
        top, left, height, width = box
        rows, columns = self.shape[:2]
        if transposed:
            top, left, height, width, rows, columns = left, top, width, height, columns, rows
        top = rows - top - height if upside_down else top
        left = columns - left - width if mirrored else left
        pixels = self._decode(Box(top, left, height, width))
        if pixels.shape != (height, width, 3):  # The kernels rely on this.
            raise bad_sample(self.origin, "the image is not of the size that its header gives")
        if upside_down or mirrored:
            pixels = pixels[:: -1 if upside_down else 1, :: -1 if mirrored else 1]
        return pixels.swapaxes(0, 1) if transposed else pixels

    def verify(self) -> None:
        """Decode all of it, and also refuse damage that a decoder would paint over."""
        is_jpeg = self.data[:2] == b"\xff\xd8"
        if damage := (jpeg.find_damage(self.data, self._header) if is_jpeg else None):
            raise bad_sample(self.origin, f"the JPEG is damaged ({damage})")
        if damage is None or self._header is None:
            self.read(Box(0, 0, *self.shape[:2]))

    def _decode(self, box: Box) -> np.ndarray:
        try:
            if self._header and (pixels := jpeg.decode(self.data, self._header, box)) is not None:
                return pixels
            with _strict_pillow(), self._open() as image:
                self._check_size(image.height, image.width)  # It may read another frame header.
                return box.cut(to_rgb(image))
        except BadSampleError:
            raise
        except (*_PILLOW_ERRORS, Image.DecompressionBombError) as error:
            raise bad_sample(self.origin, f"the image is truncated or damaged ({error})") from None

    def _inspect(self) -> tuple[int, int, int]:
        """Height, width and orientation, from the header of a file that is left to Pillow."""
        try:
            self._opened = image = self._open()
            if image.format == "PNG" and (chunk := _png_exif(self.data)):
                image.info["exif"] = chunk
            # Pillow turns a TIFF by itself. For a PNG, its own getexif would decode it.
            exif = Image.Image.getexif(image) if image.info and image.format != "TIFF" else {}
            found = image.height, image.width, exif.get(_ORIENTATION_TAG, 1)
            ending = {"PNG": b"IEND", "JPEG": b"\xff\xd9"}.get(image.format or "", b"")
        except Image.DecompressionBombError:
            raise bad_sample(
                self.origin, f"it is over the limit of {MAX_PIXELS:,} pixels"
            ) from None
        except _PILLOW_ERRORS:
            start = bytes(self.data[:16])
            problem = (
                f"not a readable image (it starts {start!r})" if start else "the file is empty"
            )
            raise bad_sample(self.origin, problem) from None
        if self.data.rfind(ending) < 0:
            raise bad_sample(self.origin, "the image is truncated: it has no end marker")
        return found

    def _open(self) -> Image.Image:
        """The image that `_inspect` opened, once, and after that a new one."""
        opened, self._opened = self._opened, None
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            return opened or Image.open(io.BytesIO(self.data), formats=_readable_formats())

    def _check_size(self, height: int, width: int) -> None:
        if not 0 < height * width <= MAX_PIXELS:
            problem = f"it has {width}x{height} pixels, and the limit is {MAX_PIXELS:,}"
            raise bad_sample(self.origin, problem)


def _png_exif(data: bytes) -> bytes:
    """A PNG's EXIF chunk. Pillow finds one that follows the pixels only by decoding them."""
    at, kind = 8, b""
    while at + 8 <= len(data) and kind != b"IEND":
        size, kind = struct.unpack_from(">I4s", data, at)
        if kind == b"eXIf":
            return data[at + 8 : at + 8 + size]
        at += 12 + size
    return b""


@cache
def _readable_formats() -> list[str]:
    Image.init()
    return [each for each in _FORMATS if each in Image.OPEN]


@contextmanager
def _strict_pillow() -> Iterator[None]:
    """Many training scripts tell Pillow, for the whole process, to accept truncated files."""
    lenient, ImageFile.LOAD_TRUNCATED_IMAGES = ImageFile.LOAD_TRUNCATED_IMAGES, False
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES = lenient


def open_image(data: bytes, origin: object, exif: bool = True) -> Pixels:
    """What a sample holds for an image's bytes. `exif=False` ignores its orientation."""
    cache = ACTIVE.get()
    return Pixels.of(EncodedImage(cache.of_bytes(data) if cache else data, origin, exif))


def open_image_file(location: str, exif: bool = True) -> Pixels:
    """As `open_image`, for an image that is a file of its own."""
    cache = ACTIVE.get()
    data = cache.of_file(location) if cache else read_file(location)
    return Pixels.of(EncodedImage(data, location, exif))


def to_rgb(image: Image.Image) -> np.ndarray:
    """uint8 (H, W, 3), with 16 bits scaled and any alpha dropped."""
    if image.mode.startswith("I"):
        # The high byte, as Pillow takes it from 16-bit colour. For grey it would clip instead.
        grey = (np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)
        return np.repeat(grey[..., None], 3, axis=2)
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def from_pillow(image: Image.Image, field: Any) -> np.ndarray:
    """A user's Pillow image as an array.

    It becomes RGB, unless it has one channel and `field` is not named like an image: masks and
    depth maps keep their values.
    """
    # Only an image straight from its file: a processed copy still carries the tag.
    if image.format and image.getexif().get(_ORIENTATION_TAG, 1) != 1:
        image = ImageOps.exif_transpose(image)
    name = str(field).lower()
    is_picture = ("image" in name or "img" in name) and "mask" not in name
    return to_rgb(image) if is_picture or len(image.getbands()) > 1 else np.asarray(image)
