"""Image files as `Pixels`: any format, upright, and decoded only when needed."""

import io
import struct
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import numpy as np
from PIL import Image, ImageFile, ImageMode, ImageOps

from anyloader.core.errors import BadSampleError, PipelineError, bad_sample
from anyloader.core.kinds import PICTURES, Kind
from anyloader.core.limits import MAX_PIXELS
from anyloader.media.image_cache import ImageCache
from anyloader.media.jpeg import decode as jpeg
from anyloader.media.jpeg import header as jpeg_header
from anyloader.media.pixels import Box, Decoded, Pixels, PixelSource
from anyloader.storage import read_file

# Only these are tried: some of Pillow's other readers start outside programs.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF", "JPEG2000")
_PILLOW_ERRORS = (OSError, ValueError, SyntaxError, EOFError, IndexError, struct.error)
_ORIENTATION_TAG = 0x0112
_RGB = 3, np.dtype(np.uint8)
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


class EncodedImage(PixelSource):
    """The bytes of an image file as a `PixelSource`. `origin` names it in errors.

    A picture becomes uint8 RGB, and a field of any other `kind` keeps its stored values. One of
    no known kind keeps them where RGB would lose them: a palette's ids, and more than 8 bits.
    """

    def __init__(
        self,
        data: bytes,
        origin: object,
        exif: bool = True,
        kind: Kind | None = "image",
        is_cached: bool = False,
    ) -> None:
        self.data, self.origin = data, origin
        self._exif, self._kind, self._is_cached = exif, kind, is_cached
        self._opened: Image.Image | None = None
        self._header = jpeg_header.read_header(data) if kind in PICTURES or not kind else None
        height, width, orientation = self._header[:3] if self._header else self._inspect()
        self._check_size(height, width)
        if self._header and not jpeg_header.is_whole(data, self._header):
            raise bad_sample(origin, "the JPEG is truncated: it has no end marker")
        self._turn = _TURNS[orientation if exif and orientation in _TURNS else 1]
        self._mode = self._kept_mode()
        channels, self.dtype = _RGB if self._mode is None else _stored_form(self._mode)
        self.shape = (width, height, channels) if self._turn[2] else (height, width, channels)

    @property
    def ignores_orientation(self) -> bool:
        """Whether its file says that it should be turned, and it is not."""
        return not any(self._turn) and any(EncodedImage(self.data, self.origin)._turn)

    @property
    def encoded_bytes(self) -> int:
        return len(self.data)

    @property
    def is_rgb(self) -> bool:
        """Whether it is decoded as a picture, and not as the values that it stores."""
        return self._mode is None

    def pixels(self) -> Pixels:
        return Pixels.of(self, self.shape[2] == 1)

    def as_kind(self, kind: Kind) -> Pixels | None:
        if (kind in PICTURES and self.is_rgb) or kind == self._kind:
            return None
        return EncodedImage(self.data, self.origin, self._exif, kind).pixels()

    def through(self, cache: ImageCache) -> "EncodedImage":
        if self._is_cached or not self.is_rgb:
            return self
        return EncodedImage(cache.of_bytes(self.data), self.origin, self._exif, self._kind, True)

    def name(self) -> object:
        return self.origin

    def read(self, box: Box) -> np.ndarray:
        upside_down, mirrored, transposed = self._turn
        top, left, height, width = box
        rows, columns = self.shape[:2]
        if transposed:
            top, left, height, width, rows, columns = left, top, width, height, columns, rows
        top = rows - top - height if upside_down else top
        left = columns - left - width if mirrored else left
        pixels = self._decode(Box(top, left, height, width))
        if pixels.shape != (height, width, self.shape[2]):  # The kernels rely on this.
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
                return box.cut(to_rgb(image) if self._mode is None else _stored_values(image))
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

    def _kept_mode(self) -> str | None:
        """Pillow's mode of a file whose stored values are kept. None for one that becomes RGB."""
        if self._kind in PICTURES or self._opened is None:
            return None
        mode = self._opened.mode
        if self._kind is None:
            return mode if mode[0] in "PIF" else None
        if self._opened.format == "PNG" and self.data[24] == 16 and mode[0] != "I":
            raise PipelineError(
                f"{self.origin} has several channels of 16 bits, which would be cut to 8. Store "
                f"the {self._kind} as a grey PNG or a .npy array, or decode it with a function."
            )
        return mode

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
    """What a source puts in a sample for an image file, so that only its crop is ever decoded.

    Args:
        data: The bytes of the file, in any format that anyloader reads.
        origin: What to call it in an error, such as its path.
        exif: Whether to turn it upright by its orientation tag.

    Returns:
        Pixels of uint8 (H, W, 3). In a field whose kind is a mask or a depth map, they become the
        values that the file stores instead.
    """
    return Pixels.of(EncodedImage(data, origin, exif))


def open_image_file(location: str, exif: bool = True, cache: ImageCache | None = None) -> Pixels:
    """As `open_image`, for an image that is a file of its own."""
    data = cache.of_file(location) if cache else read_file(location)
    return Pixels.of(EncodedImage(data, location, exif, "image", cache is not None))


def _stored_form(mode: str) -> tuple[int, np.dtype]:
    described = ImageMode.getmode(mode)
    return len(described.bands), np.dtype(described.typestr).newbyteorder("=")


def _stored_values(image: Image.Image) -> np.ndarray:
    """(H, W, C) as the file holds it. A palette gives its ids."""
    channels, dtype = _stored_form(image.mode)
    # Pillow's booleans are the bytes 0 and 255, which NumPy's are not meant to be.
    values = np.asarray(image.convert("L") if image.mode == "1" else image, dtype)
    return values.reshape(image.height, image.width, channels)


def to_rgb(image: Image.Image) -> np.ndarray:
    """uint8 (H, W, 3), with 16 bits scaled and any alpha dropped."""
    if image.mode.startswith("I"):
        # The high byte, as Pillow takes it from 16-bit colour. For grey it would clip instead.
        grey = (np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)
        return np.repeat(grey[..., None], 3, axis=2)
    if image.mode == "P" and "transparency" in image.info:
        image = image.convert("RGBA")
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


class _OneChannel(Decoded):
    """A Pillow image that keeps its values, unless its field turns out to be a picture."""

    __slots__ = ("_image",)

    def __init__(self, image: Image.Image) -> None:
        super().__init__(_stored_values(image))
        self._image = image.copy()

    def as_kind(self, kind: Kind) -> Pixels | None:
        return Pixels.from_array(to_rgb(self._image)) if kind in PICTURES else None


def from_pillow(image: Image.Image, kind: Kind | None) -> np.ndarray | Pixels:
    """A user's Pillow image as RGB or, if it has one channel and is no picture, as its values."""
    # Only an image straight from its file: a processed copy still carries the tag.
    if image.format and image.getexif().get(_ORIENTATION_TAG, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if kind in PICTURES or len(image.getbands()) > 1:
        return to_rgb(image)
    return _stored_values(image)[..., 0] if kind else Pixels.of(_OneChannel(image), flat=True)
