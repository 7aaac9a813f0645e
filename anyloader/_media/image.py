"""Image files as `Pixels`: any format, upright, and decoded only when needed."""

from dataclasses import replace
from typing import Unpack

import numpy as np
from PIL import Image, ImageOps
from PIL.ExifTags import Base as Tag

from anyloader._core.errors import BadSampleError, bad_sample
from anyloader._core.kinds import PICTURES, Kind
from anyloader._media.decoding import DEFAULT, Decoding, ImageOptions
from anyloader._media.formats import png
from anyloader._media.formats.base import UINT8, BadImageError, ImageReader, check_size, damaged
from anyloader._media.formats.others import open_other
from anyloader._media.formats.pillow import PillowImage, profile_of
from anyloader._media.formats.webp import open_webp
from anyloader._media.image_cache import ImageCache
from anyloader._media.jpeg import decode as jpeg
from anyloader._media.jpeg import header as jpeg_header
from anyloader._media.jpeg.damage import find_damage
from anyloader._media.orientation import EXIF_ORIENTATIONS, UPRIGHT
from anyloader._media.pixel_source import Across, Box, Decoded, PixelSource
from anyloader._media.pixels import Pixels
from anyloader._media.rgb import UnknownRangeError, in_srgb, to_rgb
from anyloader._storage import read_file

_RANGE_REMEDY = (
    "Give the source the values that stand for black and white, such as value_range=(0, 4095) for "
    '12 bits or (0, 65535) for 16, or value_range="image" to stretch each image over its own '
    'values. If the field is no picture, declare its kind, as in with_kinds(name="depth").'
)


class EncodedImage(PixelSource):
    """The bytes of an image file as a `PixelSource`. `origin` names it in errors.

    An image becomes uint8 RGB, as `decoding` says. A field of any other `kind`, such as a mask,
    keeps the values that the file stores. If the kind is not known, the values are kept only where
    RGB would lose them, which is in files with a palette or with more than 8 bits.
    """

    def __init__(
        self,
        data: bytes,
        origin: object,
        decoding: Decoding = DEFAULT,
        kind: Kind | None = "image",
        is_cached: bool = False,
    ) -> None:
        self.data, self.origin, self.decoding = data, origin, decoding
        self._kind, self._is_cached = kind, is_cached
        self._header = jpeg_header.read_header(data) if kind in PICTURES or not kind else None
        self._reader: ImageReader | None = None  # This reads any file that is not a plain JPEG.
        # The reader, if the file's stored values are kept and not turned into RGB.
        self._kept: ImageReader | None = None
        try:
            if self._header:
                height, width, orientation = self._header[:3]
                check_size(height, width)
                if not jpeg_header.is_whole(data, self._header):
                    raise BadImageError("the JPEG is truncated: it has no end marker")
            else:
                self._reader = reader = _reader_of(data)
                height, width, orientation = reader.height, reader.width, reader.orientation
                self._kept = reader if _keeps_values(reader, kind) else None
            is_converted = decoding.color == "srgb" and not self._kept
            self._profile = profile_of(data) if is_converted else b""
        except BadImageError as error:
            raise bad_sample(origin, error) from None
        self._is_tagged = orientation in EXIF_ORIENTATIONS
        is_turned = decoding.exif and self._is_tagged
        self._orientation = EXIF_ORIENTATIONS[orientation] if is_turned else UPRIGHT
        channels, self.dtype = (self._kept.channels, self._kept.dtype) if self._kept else (3, UINT8)
        self.shape = (*self._orientation.upright_size(height, width), channels)

    @property
    def extension(self) -> str:
        """The usual extension of its format, without the dot."""
        return self._reader.extension if self._reader else "jpg"

    @property
    def choices(self) -> list[str]:
        """Its decoding options as the words that a pack stores, to decode it the same way later."""
        return replace(self.decoding, exif=self.decoding.exif or not self._is_tagged).words()

    @property
    def is_rgb(self) -> bool:
        """Whether it is decoded as a picture, and not as the values that it stores."""
        return self._kept is None

    def pixels(self) -> Pixels:
        return Pixels._of(self, self.shape[2] == 1)

    def as_kind(self, kind: Kind) -> Pixels | None:
        if (kind in PICTURES and self.is_rgb) or kind == self._kind:
            return None
        return EncodedImage(self.data, self.origin, self.decoding, kind).pixels()

    def through(self, cache: ImageCache) -> "EncodedImage":
        if self._is_cached or not self.is_rgb:
            return self
        return EncodedImage(cache.of_bytes(self.data), self.origin, self.decoding, self._kind, True)

    def name(self) -> object:
        return self.origin

    def read(self, box: Box) -> np.ndarray:
        turn = self._orientation
        stored = box if turn is UPRIGHT else turn.stored_box(box, self.shape)
        pixels = self._decode(stored)
        if pixels.shape != (*stored[2:], self.shape[2]):  # The kernels rely on this.
            raise bad_sample(self.origin, "the image is not of the size that its header gives")
        return turn.upright(pixels)

    def read_resized(self, box: Box, across: Across) -> np.ndarray | None:
        if not self._header or self._header.progressive or self._profile or any(self._orientation):
            return None
        return jpeg.decode_baseline(self.data, box, across)

    def verify(self) -> None:
        """Decode the whole image, and also refuse damage that a decoder would silently hide."""
        is_jpeg = self.data[:2] == b"\xff\xd8"
        if damage := (find_damage(self.data, self._header) if is_jpeg else None):
            raise bad_sample(self.origin, f"the JPEG is damaged ({damage})")
        if damage is None or self._header is None:
            self.read(Box(0, 0, *self.shape[:2]))

    def _decode(self, box: Box) -> np.ndarray:
        try:
            if self._kept:
                return self._kept.values(box)
            if self._header and (pixels := self._decode_jpeg(self._header, box)) is not None:
                return pixels
            return to_rgb(self._reader or open_other(self.data), box, self.decoding, self._profile)
        except UnknownRangeError as error:
            raise BadSampleError(f"{self.origin}: {error}. {_RANGE_REMEDY}") from None
        except BadImageError as error:
            raise bad_sample(self.origin, error) from None

    def _decode_jpeg(self, header: jpeg_header.JpegHeader, box: Box) -> np.ndarray | None:
        try:
            pixels = jpeg.decode(self.data, header, box)
        except ValueError as error:
            raise damaged(error) from None
        if pixels is None or not self._profile:
            return pixels
        return in_srgb(pixels, self._profile, is_grey=len(header.components) == 3)


def _reader_of(data: bytes) -> ImageReader:
    if data[:16] == png.START:
        return png.Png(data)
    if data[:4] == b"RIFF" and data[8:12] == b"WEBP":
        return open_webp(data)
    return open_other(data)


def _keeps_values(image: ImageReader, kind: Kind | None) -> bool:
    return kind not in PICTURES if kind else image.has_palette or image.dtype.itemsize > 1


def open_image(data: bytes, origin: object, **decoding: Unpack[ImageOptions]) -> Pixels:
    """What a source puts in a sample for an image file, so that only its crop is ever decoded.

    Every source of images takes the last four arguments too.

    Args:
        data: The bytes of the file: JPEG, PNG, WebP, GIF, BMP, TIFF, PPM, AVIF, JPEG 2000 or, with
            the `heic` extra, HEIC.
        origin: What to call it in an error, such as its path.
        exif: Whether to turn it upright by its orientation tag. True by default.
        background: The colour that shows through a transparent image: a name such as "black", a
            grey level, or (red, green, blue) from 0 to 255. It is white by default. None drops the
            alpha channel, as Pillow's `convert("RGB")` does.
        color: "stored", the default, ignores the file's colour profile. "srgb" converts from it.
        value_range: For images with more than 8 bits, the values that become black and white, such
            as (0, 4095), or "image" for each image's own lowest and highest value. By default it
            is the usual range of the file's type, and an image that this would clip or reduce to
            a few levels is an error.

    Returns:
        Pixels of uint8 (H, W, 3). In a field whose kind is a mask or a depth map, they become the
        values that the file stores instead.

    Examples:
        >>> with open("photos/ant/000.jpg", "rb") as file:
        ...     al.open_image(file.read(), file.name).shape
        (40, 70, 3)
    """
    return Pixels._of(EncodedImage(bytes(data), origin, Decoding.of(decoding)))


def open_image_file(
    location: str, decoding: Decoding = DEFAULT, cache: ImageCache | None = None
) -> Pixels:
    """As `open_image`, for an image that is a file of its own."""
    data = cache.of_file(location) if cache else read_file(location)
    return Pixels._of(EncodedImage(data, location, decoding, "image", cache is not None))


def _in_kind(image: Image.Image, kind: Kind) -> np.ndarray:
    """A user's Pillow image as RGB if it is a picture, and otherwise as its values."""
    reader, box = PillowImage(image), Box(0, 0, image.height, image.width)
    if kind not in PICTURES:
        return reader.values(box)[..., 0] if reader.channels == 1 else reader.values(box)
    try:
        return np.ascontiguousarray(to_rgb(reader, box, DEFAULT))
    except UnknownRangeError as error:
        raise BadSampleError(
            f"A Pillow image cannot become RGB: {error}. Scale it to 8 bits in your own code, or "
            "return open_image(its file's bytes, name, value_range=(black, white)) in its place."
        ) from None


class _Undeclared(Decoded):
    """A Pillow image whose pixels depend on a kind that its field may yet be given."""

    __slots__ = ("_image",)

    def __init__(self, image: Image.Image) -> None:
        has_one_channel = len(image.getbands()) == 1
        super().__init__(np.atleast_3d(_in_kind(image, "plain" if has_one_channel else "image")))
        self._image = image.copy()

    def as_kind(self, kind: Kind) -> Pixels | None:
        if (kind in PICTURES) == (self.shape[2] == 3):
            return None
        return Pixels.from_array(_in_kind(self._image, kind))


def from_pillow(image: Image.Image, kind: Kind | None) -> np.ndarray | Pixels:
    """A user's Pillow image: RGB on white for a picture, and its values for any other kind.

    Until its kind is known, an image of one channel keeps its values and any other becomes RGB.
    """
    # Turn only an image that comes straight from its file. A processed copy has no format, and may
    # have been turned already although it still has the tag.
    if image.format and image.getexif().get(Tag.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if kind or (image.mode == "RGB" and not image.has_transparency_data):
        return _in_kind(image, kind or "image")
    source = _Undeclared(image)
    return Pixels._of(source, flat=source.shape[2] == 1)
