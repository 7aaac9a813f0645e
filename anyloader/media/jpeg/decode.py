"""Decoding no more of a JPEG than a crop needs."""

import numpy as np
import simplejpeg

from anyloader.media.jpeg.header import Header
from anyloader.media.pixels import Box


def decode(data: bytes, header: Header, box: Box) -> np.ndarray | None:
    """The RGB pixels under `box`, as stored. None leaves an unusual file to Pillow."""
    if not header.progressive and (pixels := decode_baseline(data, box)) is not None:
        return pixels
    pixels = np.empty((header.height, header.width, 3), np.uint8)
    try:
        simplejpeg.decode_jpeg(data, buffer=pixels)
    except ValueError as complaint:
        if "premature end" in str(complaint).lower():  # Pillow would paint the rest grey.
            raise
        return None
    return box.cut(pixels)


def decode_baseline(data: bytes, box: Box) -> np.ndarray | None:
    """The RGB pixels under `box` from our own decoder, or None if it declines the file."""
    from anyloader.media.jpeg import units

    out = np.empty(3 * box.height * box.width + units.OUT_PADDING, np.uint8)
    return np.ndarray((box.height, box.width, 3), np.uint8, out) if _run(data, box, out) else None


def is_sound(data: bytes, header: Header, box: Box | None = None) -> bool:
    """Whether our own decoder takes the file, and finds its codes in order: all, or up to `box`."""
    box = box or Box(0, 0, header.height, header.width)
    return not header.progressive and _run(data, box, np.empty(0, np.uint8))


def _run(data: bytes, box: Box, out: np.ndarray) -> bool:
    from anyloader.media.jpeg import units, workspace

    return units.decode_box(np.frombuffer(data, np.uint8), *box, out, *workspace.scratch(len(data)))
