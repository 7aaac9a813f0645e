"""Decoding no more of a JPEG than a crop needs."""

from functools import cache
from importlib import import_module
from typing import Any

import numpy as np
import simplejpeg

from anyloader._media.jpeg.header import JpegHeader
from anyloader._media.pixel_source import Across, Box


def decode(data: bytes, header: JpegHeader, box: Box) -> np.ndarray | None:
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


def decode_baseline(data: bytes, box: Box, across: Across | None = None) -> np.ndarray | None:
    """The RGB pixels under `box` from our own decoder, or None if it declines the file.

    With `across`, each row is resized as soon as it is made, and is never stored at its full width.
    """
    return _units().decode_box(data, box, across)


def is_sound(data: bytes, header: JpegHeader, box: Box | None = None) -> bool:
    """Whether our own decoder takes the file and finds no damage, in all of it or up to `box`."""
    box = box or Box(0, 0, header.height, header.width)
    return not header.progressive and _units().check_box(data, box)


@cache
def _units() -> Any:
    """The decoder's module, which loads Numba and so is imported only once it is needed."""
    return import_module("anyloader._media.jpeg.units")
