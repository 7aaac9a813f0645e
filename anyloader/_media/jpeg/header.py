"""What a JPEG's header says."""

import re
import struct
from typing import NamedTuple

_BASELINE = (0xC0, 0xC1)
_PROGRESSIVE = 0xC2
_FRAME_MARKERS = frozenset(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC}
_WORTH_KEEPING = 4096  # The largest header, in bytes, that is remembered for the next file.
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([1-8])')


class JpegHeader(NamedTuple):
    height: int
    width: int
    orientation: int
    progressive: bool
    frame_at: int  # Offset of the frame header's height, which its width follows.
    scan_at: int  # Offset of the first scan's coded data.
    components: bytes  # Of the frame header: for each, its id, sampling factors and table.
    # Each segment's marker, and the start and end of its content.
    segments: list[tuple[int, int, int]]


_latest: tuple[bytes, JpegHeader | None] = b"\0", None


def read_header(data: bytes) -> JpegHeader | None:
    """The header of an 8-bit grey or colour JPEG. None leaves the file to Pillow."""
    global _latest
    if data[:2] != b"\xff\xd8":
        return None
    start, header = _latest
    if data.startswith(start):  # The files of a dataset of one size often have the same header.
        return header
    if (header := _parse(data)) and header.scan_at <= min(len(data), _WORTH_KEEPING):
        _latest = data[: header.scan_at], header
    return header


def _parse(data: bytes) -> JpegHeader | None:
    at, frame_at, kind, exif, xmp = 2, 0, 0, 0, 0
    segments = []
    try:
        while True:
            prefix, marker, length = struct.unpack_from(">BBH", data, at)
            if prefix != 0xFF or not 0xC0 <= marker < 0xFF or length < 2:
                return None
            start, at = at + 4, at + 2 + length
            segments.append((marker, start, at))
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
    listed = data[frame_at + 5 : frame_at + 5 + 3 * components]
    if bits != 8 or len(listed) not in (3, 9) or not height or not width:
        return None
    return JpegHeader(
        height, width, exif or xmp or 1, kind == _PROGRESSIVE, frame_at, at, listed, segments
    )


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


def is_whole(data: bytes, header: JpegHeader) -> bool:
    """Whether the end marker is there. Cameras may append more after it."""
    if len(data) > header.scan_at and data[-2:] == b"\xff\xd9":
        return True
    return data.find(b"\xff\xd9", header.scan_at) >= 0
