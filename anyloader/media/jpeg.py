"""JPEG headers, and decoding no more of a JPEG than a crop needs."""

import re
import struct
from typing import NamedTuple

import numpy as np
import simplejpeg

from anyloader.media.pixels import Box

_BASELINE = (0xC0, 0xC1)
_PROGRESSIVE = 0xC2
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')
# What libjpeg says when a scan goes on after the last row that it was asked for.
_STOPPED_EARLY = re.compile(r"extraneous bytes before marker 0xd[0-79]")
# Upsampled chroma is blended with its neighbour, up to this many pixels away.
CHROMA_REACH = 2


class Header(NamedTuple):
    height: int
    width: int
    orientation: int
    progressive: bool
    frame_at: int  # Offset of the frame header's height, which its width follows.
    scan_at: int  # Offset of the first scan's coded data.


def read_header(data: bytes) -> Header | None:
    """The header of an 8-bit grey or colour JPEG. None leaves the file to Pillow."""
    if data[:2] != b"\xff\xd8":
        return None
    at, frame_at, kind, exif, xmp = 2, 0, 0, 0, 0
    try:
        while True:
            prefix, marker, length = struct.unpack_from(">BBH", data, at)
            if prefix != 0xFF or not 0xC0 <= marker < 0xFF or length < 2:
                return None
            start, at = at + 4, at + 2 + length
            if marker == 0xDA:
                break
            if marker in _FRAME_MARKERS:
                frame_at, kind = start + 1, marker
            elif marker == 0xE1 and data[start : start + 6] == b"Exif\0\0":
                exif = exif or _exif_orientation(data[start + 6 : at])
            elif marker == 0xE1 and (found := _XMP_ORIENTATION.search(data, start, at)):
                xmp = int(found[1])
        if kind not in _BASELINE and kind != _PROGRESSIVE:
            return None
        bits, height, width, components = struct.unpack_from(">BHHB", data, frame_at - 1)
    except struct.error:
        return None
    if bits != 8 or components not in (1, 3) or not height or not width:
        return None
    return Header(height, width, exif or xmp or 1, kind == _PROGRESSIVE, frame_at, at)


def _exif_orientation(tiff: bytes) -> int:
    """The orientation tag, or 0. Pillow's reader would add a tenth to a small photo's time."""
    order = "<" if tiff[:2] == b"II" else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (entries,) = struct.unpack_from(order + "H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == 0x0112:
                (value,) = struct.unpack_from(order + ("I" if kind == 4 else "H"), tiff, at + 8)
                return value if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 0


def is_whole(data: bytes, header: Header) -> bool:
    """Whether the end marker is there. Cameras may append more after it."""
    if len(data) > header.scan_at and data[-2:] == b"\xff\xd9":
        return True
    return data.find(b"\xff\xd9", header.scan_at) >= 0


def decode(data: bytes, header: Header, box: Box) -> np.ndarray | None:
    """The RGB pixels under `box`, as stored. None leaves an unusual file to Pillow."""
    height = header.height
    needed = box.top + box.height + CHROMA_REACH
    stream: bytes | bytearray = data
    if needed < height and not header.progressive:
        # With a lower height in its header, the decoder stops below the crop.
        height, stream = needed, bytearray(data)
        struct.pack_into(">H", stream, header.frame_at, height)
    pixels = np.empty((height, header.width, 3), np.uint8)
    try:
        simplejpeg.decode_jpeg(stream, buffer=pixels)
    except ValueError as complaint:
        if "premature end" in str(complaint).lower():
            raise
        if not _STOPPED_EARLY.search(str(complaint)):
            return None
    return box.cut(pixels)
