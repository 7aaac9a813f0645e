"""Decoding no more of a JPEG than a crop needs. libjpeg-turbo makes every pixel."""

import re
import struct

import numpy as np
import simplejpeg

from anyloader.media.jpeg.header import Header
from anyloader.media.jpeg.scan import Scan
from anyloader.media.pixels import Box

# What libjpeg says when a scan goes on after the last row that it was asked for.
_STOPPED_EARLY = re.compile(r"extraneous bytes before marker 0xd[0-79]")
_SPARE_BYTES = re.compile(r"(\d+) extraneous bytes before marker 0x(..)")
# Upsampled chroma is blended with its neighbour, up to this many pixels away.
_CHROMA_REACH = 2
# Below this many pixels, preparing a cut takes longer than it saves.
_WORTH_CUTTING = 96 * 96


def decode(data: bytes, header: Header, box: Box) -> np.ndarray | None:
    """The RGB pixels under `box`, as stored. None leaves an unusual file to Pillow."""
    if header.progressive:
        return _decode(data, header.height, header.width, box)
    height = min(box.top + box.height + _CHROMA_REACH, header.height)
    spared = height * header.width - box.height * box.width
    if spared > _WORTH_CUTTING and (scan := Scan.of(data, header)):
        cover = scan.cover(box, _CHROMA_REACH)
        if scan.is_worth_cutting(cover) and (cut := scan.cut(cover)) is not None:
            inner = Box(box.top - cover.top, box.left - cover.left, box.height, box.width)
            return _decode(cut, cover.height, cover.width, inner)
    if height == header.height:
        return _decode(data, height, header.width, box)
    lowered = bytearray(data)  # With a lower height in its header, the decoder stops early.
    struct.pack_into(">H", lowered, header.frame_at, height)
    return _decode(lowered, height, header.width, box)


def find_damage(data: bytes, header: Header | None) -> str | None:
    """What is wrong with the coded data: "" if nothing, and None if only Pillow can tell."""
    if not (complaint := _complaint(data)):
        return ""
    if header:
        complaint = _complaint(_with_plain_header(data, header))
    if not (spare := _SPARE_BYTES.search(complaint)):
        return complaint if "corrupt" in complaint.lower() else None
    if not header and not _STOPPED_EARLY.search(complaint):
        return None  # They may lie between the segments of the header.
    # Some writers pad a scan or a restart interval. What damage leaves over is of many values.
    count, marker = int(spare[1]), re.compile(re.escape(bytes.fromhex(f"ff{spare[2]}")))
    ends = (found.start() for found in marker.finditer(data, header.scan_at if header else 0))
    is_padding = any(len(set(data[end - count : end])) <= 2 for end in ends if end >= count)
    return None if is_padding else complaint


def _complaint(data: bytes) -> str:
    try:
        simplejpeg.decode_jpeg(data)
    except ValueError as error:
        return str(error)
    return ""


def _with_plain_header(data: bytes, header: Header) -> bytes:
    """libjpeg tells only its first complaint, so a harmless one would hide any damage."""
    kept = (data[start - 4 : stop] for marker, start, stop in header.segments if marker < 0xE0)
    head = b"".join([data[:2], *kept])
    if not header.progressive:  # Some cameras write zeros for the range of coefficients.
        head = head[:-3] + b"\0\x3f\0"
    return head + data[header.scan_at :]


def _decode(
    stream: bytes | bytearray | np.ndarray, height: int, width: int, box: Box
) -> np.ndarray | None:
    pixels = np.empty((height, width, 3), np.uint8)
    try:
        simplejpeg.decode_jpeg(stream, buffer=pixels)
    except ValueError as complaint:
        if "premature end" in str(complaint).lower():
            raise
        if not _STOPPED_EARLY.search(str(complaint)):
            return None
    return box.cut(pixels)
