"""Decoding no more of a JPEG than a crop needs. libjpeg-turbo makes every pixel."""

import re
import struct

import numpy as np
import simplejpeg

from anyloader.media.jpeg_header import Header
from anyloader.media.jpeg_scan import Scan
from anyloader.media.pixels import Box

# What libjpeg says when a scan goes on after the last row that it was asked for.
_STOPPED_EARLY = re.compile(r"extraneous bytes before marker 0xd[0-79]")
_SPARE_BYTES = re.compile(r"(\d+) extraneous bytes")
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


def find_damage(data: bytes) -> str | None:
    """What is wrong with the coded data: "" if nothing, and None if only Pillow can tell."""
    try:
        simplejpeg.decode_jpeg(data)
    except ValueError as error:
        complaint = str(error)
        if spare := _SPARE_BYTES.search(complaint):
            # Some writers pad the end of a scan. What damage leaves over is of many values.
            end = data.rfind(b"\xff\xd9")
            is_padding = len(set(data[end - int(spare[1]) : end])) <= 2
            return None if is_padding or not _STOPPED_EARLY.search(complaint) else complaint
        return complaint if "corrupt" in complaint.lower() else None
    return ""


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
