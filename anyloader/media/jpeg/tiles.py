"""Recoding a JPEG, without changing a pixel, so that its restart markers divide it into tiles."""

import shutil
import subprocess

import numpy as np
import simplejpeg

from anyloader.core.limits import MAX_PIXELS
from anyloader.media.jpeg.header import Header, is_whole, read_header
from anyloader.media.jpeg.scan import Scan, unit_size

INSTALL_JPEGTRAN = (
    "apt install libjpeg-turbo-progs (Debian, Ubuntu), dnf install libjpeg-turbo-utils, "
    "brew install jpeg-turbo, or conda install -c conda-forge libjpeg-turbo"
)
# A marker, the padding before it, and DC values that start from zero again.
_BYTES_PER_TILE = 4.7
# In pixels: what a tile's restart costs the decoder, beside the width that a crop wastes.
_RESTART_COST = 3
_TIMEOUT_SECONDS = 120


def find_jpegtran() -> str | None:
    return shutil.which("jpegtran")


def tiled(data: bytes, spare_bytes: float, jpegtran: str | None = None) -> bytes:
    """`data` with the tiles that decode fastest and add at most about `spare_bytes`.

    Anything that cannot be tiled comes back as it is. libjpeg-turbo's `jpegtran` also shortens the
    codes and takes progressive files. Without it this is ten times as fast, but does neither.
    """
    header = read_header(data)
    if not header or header.height * header.width > MAX_PIXELS or not is_whole(data, header):
        return data
    if not (interval := _interval(header, spare_bytes)):
        return data
    if jpegtran:
        command = [jpegtran, "-copy", "all", "-optimize", "-restart", f"{interval}B"]
        done = subprocess.run(command, input=data, capture_output=True, timeout=_TIMEOUT_SECONDS)
        return done.stdout if not done.returncode and _same_picture(data, done.stdout) else data
    scan = Scan.of(data, header)
    return (scan and scan.interval != interval and scan.with_restarts(interval)) or data


def _same_picture(first: bytes, second: bytes) -> bool:
    """Decoders smooth a progressive file that lacks its last scans, but not its recoded copy."""
    try:
        pictures = [simplejpeg.decode_jpeg(each) for each in (first, second)]
    except ValueError:
        return False
    return np.array_equal(*pictures)


def _interval(header: Header, spare_bytes: float) -> int:
    """The units in a tile, which must divide a row. 0 if the file is better left alone."""
    tall, wide = unit_size(header.components)
    if not tall or not wide or min(header.height, header.width) <= 64:
        return 0
    across, down = -(-header.width // wide), -(-header.height // tall)
    affordable = [
        units
        for units in range(1, across + 1)
        if across % units == 0 and _BYTES_PER_TILE * down * across / units <= spare_bytes
    ]

    def cost(units: int) -> float:  # For a crop of two thirds of the width.
        return units * wide + _RESTART_COST * (2 / 3 * across / units)

    return min(affordable, key=cost, default=0)
