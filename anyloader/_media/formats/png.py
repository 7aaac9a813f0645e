"""PNG files, decoded no further down or to the right than a crop reaches.

ISA-L inflates the rows, and one kernel undoes their filters. The values are Pillow's, except that
colour keeps all of its 16 bits.
"""

import struct
from functools import cache

import numpy as np
from isal import isal_zlib

from anyloader._media import kernels
from anyloader._media.formats import pillow
from anyloader._media.formats.base import (
    TRUNCATED,
    UINT16,
    BadImageError,
    ImageReader,
    check_size,
    damaged,
    with_alpha,
)
from anyloader._media.pixel_source import Box

START = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"
_HEADER = struct.Struct(">IIBBBBBI")
_CHUNK = struct.Struct(">I4s")
_AFTER_HEADER = len(START) + _HEADER.size
_GREY, _RGB, _PALETTE = 0, 2, 3
# By colour type: the channels, and the bits that each may have.
_FORMS = {
    _GREY: (1, (1, 2, 4, 8, 16)),
    _RGB: (3, (8, 16)),
    _PALETTE: (1, (1, 2, 4, 8)),
    4: (2, (8, 16)),
    6: (4, (8, 16)),
}
# The seven passes of an interlaced file: the first row and column, and the steps between them.
_PASSES = (
    *((0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4)),
    *((2, 0, 4, 2), (0, 1, 2, 2), (1, 0, 2, 1)),
)
_TEXT = (b"tEXt", b"zTXt", b"iTXt")
_TEXT_WITH_ORIENTATION = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")


class Png(ImageReader):
    """The bytes of a file that begins with `START`."""

    extension = "png"

    def __init__(self, data: bytes) -> None:
        if len(data) < _AFTER_HEADER:
            raise BadImageError(TRUNCATED)
        width, height, bits, form, _, filters, interlaced, crc = _HEADER.unpack_from(data, 16)
        self.channels, allowed = _FORMS.get(form, (0, ()))
        if isal_zlib.crc32(data[12:29]) != crc or bits not in allowed or filters:
            raise damaged("its header is not valid")
        check_size(height, width)
        self.height, self.width, self.has_palette = height, width, form == _PALETTE
        self._data, self._bits, self._form, self._interlaced = data, bits, form, interlaced
        if bits == 16:
            self.dtype = UINT16
        elif bits == 1 and form == _GREY:
            self.dtype = np.dtype(bool)
        self._parts: list[tuple[int, int]] = []  # Where the content of each IDAT chunk lies.
        self._tables: dict[bytes, bytes] = {}
        self._read_chunks(data)

    def values(self, box: Box) -> np.ndarray:
        samples = self._samples(box)
        if self._bits >= 8 or self.has_palette:
            return samples
        return samples.view(bool) if self._bits == 1 else self._as_bytes(samples)

    def colours(self, box: Box) -> np.ndarray:
        samples, transparent = self._samples(box), self._tables.get(b"tRNS")
        if self.has_palette:
            colours = self._palette().view(np.uint32)[:, 0].take(samples).view(np.uint8)
            return colours if transparent else colours[..., :3]
        if self._bits < 8:
            samples = self._as_bytes(samples)
        if transparent and self._form in (_GREY, _RGB) and len(transparent) >= 2 * self.channels:
            key = np.frombuffer(transparent, ">u2", self.channels) & ((1 << self._bits) - 1)
            return with_alpha(samples, self._as_bytes(key) if self._bits < 8 else key)
        return samples

    def _read_chunks(self, data: bytes) -> None:
        at, last, exif, may_be_turned = _AFTER_HEADER, len(data) - 8, b"", False
        while at <= last:
            size, kind = _CHUNK.unpack_from(data, at)
            start, stop = at + 8, at + 8 + size
            if kind == b"IDAT":
                self._parts.append((start, stop))
            elif kind == b"IEND":
                break
            elif kind in (b"PLTE", b"tRNS"):
                if not self._is_intact(start, stop):
                    raise damaged(f"its {kind.decode()} chunk fails its checksum")
                self._tables[kind] = data[start:stop]
            elif kind == b"eXIf":  # Pillow would miss one that follows the pixels.
                exif = exif or data[start:stop]
            elif kind in _TEXT:
                may_be_turned |= data.startswith(_TEXT_WITH_ORIENTATION, start)
            at = stop + 4
        else:
            if data.rfind(b"IEND") < 0:
                raise BadImageError(TRUNCATED)
        if exif or may_be_turned:
            self.orientation = pillow.orientation_of(data, exif)

    def _is_intact(self, start: int, stop: int) -> bool:
        found = isal_zlib.crc32(memoryview(self._data)[start - 4 : stop])
        return found == int.from_bytes(self._data[stop : stop + 4])

    def _samples(self, box: Box) -> np.ndarray:
        """uint8 or uint16 (H, W, C) of the stored numbers."""
        if self._interlaced:
            return box.cut(self._woven())
        pitch = self._pitch(self.width)
        return self._unfiltered(self._inflated((box[0] + box[2]) * pitch), 0, pitch, box)

    def _pitch(self, width: int) -> int:
        """The bytes in a row of `width` pixels, including the one that names the row's filter."""
        return (width * self.channels * self._bits + 15) >> 3

    def _inflated(self, count: int) -> np.ndarray:
        """At least the first `count` bytes of the filtered rows.

        The checksum of the compressed stream lies at its end, which a crop may not reach. So the
        chunks' own checksums are used. Some writers get those wrong, so if one fails, the whole
        stream is read and its checksum decides.
        """
        data, parts, is_intact = memoryview(self._data), [], True
        for start, stop in self._parts:
            parts.append(data[start:stop])
            is_intact &= self._is_intact(start, stop)
        whole = self.height * self._pitch(self.width)
        # Interlacing adds a few bytes for each row.
        limit = count if is_intact and count < whole else whole + 8 * self.height + 16
        inflater = isal_zlib.decompressobj()
        try:
            rows = inflater.decompress(b"".join(parts), limit)
        except isal_zlib.error as error:  # type: ignore[misc]
            raise damaged(error) from None
        if len(rows) < count:
            raise damaged("it ends before its last row")
        if not is_intact and not inflater.eof:
            raise damaged("its pixels fail their checksum")
        return np.frombuffer(rows, np.uint8)

    def _unfiltered(self, rows: np.ndarray, at: int, pitch: int, box: Box) -> np.ndarray:
        """The samples under `box` of the image, or pass, whose filtered rows begin at `at`."""
        top, left, height, width = box
        channels, bits = self.channels, self._bits
        out = np.empty((height + 1, self._pitch(left + width) - 1), np.uint8)
        if not kernels.png.unfilter(rows, at, pitch, top, (channels * bits + 7) >> 3, out):
            raise damaged("a row has an unknown filter")
        samples = out[1:]
        if bits == 16:
            samples = samples.view(">u2").astype(np.uint16)
        elif bits < 8:
            samples = _unpacked(bits).take(samples).view(np.uint8)
        return samples.reshape(height, -1, channels)[:, left : left + width]

    def _woven(self) -> np.ndarray:
        """The whole of an interlaced image."""
        sizes = [
            (len(range(top, self.height, down)), len(range(left, self.width, across)))
            for top, left, down, across in _PASSES
        ]
        rows = self._inflated(sum(height * self._pitch(width) for height, width in sizes if width))
        dtype = np.uint16 if self._bits == 16 else np.uint8
        whole, at = np.empty((self.height, self.width, self.channels), dtype), 0
        for (top, left, down, across), (height, width) in zip(_PASSES, sizes, strict=True):
            if height and width:
                pitch, box = self._pitch(width), Box(0, 0, height, width)
                whole[top::down, left::across] = self._unfiltered(rows, at, pitch, box)
                at += height * pitch
        return whole

    def _as_bytes(self, greys: np.ndarray) -> np.ndarray:
        """Greys of fewer than 8 bits, spread over 0 to 255."""
        return greys * np.uint8(255 // ((1 << self._bits) - 1))

    def _palette(self) -> np.ndarray:
        """RGBA (256, 4). Ids past the palette's end are black."""
        colours, alpha = self._tables.get(b"PLTE"), self._tables.get(b"tRNS", b"")
        if not colours:
            raise damaged("its palette is missing")
        palette = np.empty((256, 4), np.uint8)
        palette[:, :3] = np.frombuffer(colours.ljust(768, b"\0"), np.uint8, 768).reshape(256, 3)
        palette[:, 3] = np.frombuffer(alpha.ljust(256, b"\xff"), np.uint8, 256)
        return palette


@cache
def _unpacked(bits: int) -> np.ndarray:
    """A table that unpacks a byte of `bits`-bit samples. An entry has a byte for each sample."""
    samples = np.arange(256)[:, None] >> np.arange(8 - bits, -1, -bits) & ((1 << bits) - 1)
    return samples.astype(np.uint8).view(f"u{8 // bits}")[:, 0]
