"""Recoding a JPEG, without changing a pixel, so that its restart markers divide it into tiles."""

import shutil
import struct
import subprocess

import numpy as np
import simplejpeg

from anyloader._core.limits import MAX_PIXELS
from anyloader._media.jpeg.decode import is_sound
from anyloader._media.jpeg.header import JpegHeader, is_whole, read_header

INSTALL_JPEGTRAN = (
    "apt install libjpeg-turbo-progs (Debian, Ubuntu), dnf install libjpeg-turbo-utils, "
    "brew install jpeg-turbo, or conda install -c conda-forge libjpeg-turbo"
)
# What a tile adds to a file: a marker, the padding before it, and DC values that restart at zero.
_BYTES_PER_TILE = 4.7
# The decoder's work for one restart, measured in columns of pixels. Narrow tiles have more
# restarts, and wide ones make a crop decode more pixels that it does not need.
_RESTART_COST = 3
_TIMEOUT_SECONDS = 120
_HUFFMAN, _RESTARTS = 0xC4, 0xDD


def find_jpegtran() -> str | None:
    return shutil.which("jpegtran")


def tiled(data: bytes, spare_bytes: float, jpegtran: str | None = None) -> bytes:
    """`data` with the tiles that decode fastest and add at most about `spare_bytes`.

    A file that cannot be tiled is returned as it is. If the path of libjpeg-turbo's `jpegtran` is
    given, that program also optimises the Huffman codes and takes progressive files. Our own
    recoder does neither, but is ten times as fast.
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
    if restart_interval(data, header) == interval or not is_sound(data, header):
        return data
    return _with_restarts(data, header, interval) or data


def restart_interval(data: bytes, header: JpegHeader) -> int:
    """The units between restart markers, or 0. A unit is what JPEG calls an MCU."""
    found = [data[start:stop] for marker, start, stop in header.segments if marker == _RESTARTS]
    return int.from_bytes(found[-1]) if found else 0


def unit_size(header: JpegHeader) -> tuple[int, int]:
    """The height and width of a unit, in pixels."""
    factors = header.components[1::3] if len(header.components) > 3 else b"\x11"
    return 8 * max(each & 15 for each in factors), 8 * max(each >> 4 for each in factors)


def _with_restarts(data: bytes, header: JpegHeader, interval: int) -> bytes | None:
    """A sound file with a restart every `interval` units. None if its tables cannot code that."""
    from anyloader._media.jpeg.encode import recode_scan

    parts, tables = [data[:2]], {}
    for marker, start, stop in header.segments[:-1]:
        if marker not in (_HUFFMAN, _RESTARTS):
            parts.append(data[start - 4 : stop])
        while marker == _HUFFMAN and start < stop:
            name, end = data[start], start + 17 + sum(data[start + 1 : start + 17])
            table, start = data[start + 1 : end], end
            tables[name] = table if name >= 16 else _with_every_category(table)
    huffman = b"".join(bytes([name]) + table for name, table in tables.items())
    for marker, content in (_HUFFMAN, huffman), (_RESTARTS, interval.to_bytes(2)):
        parts.append(struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content)
    parts.append(data[header.segments[-1][1] - 4 : header.scan_at])
    scan = recode_scan(data, tables, interval)
    return scan and b"".join([*parts, scan])


def _with_every_category(table: bytes) -> bytes:
    """A DC table that can code any difference. The added codes come last, so none changes."""
    missing = bytes(range(12)).translate(None, table[16:])
    return table[:15] + bytes([(table[15] + len(missing)) & 255]) + table[16:] + missing


def _same_picture(first: bytes, second: bytes) -> bool:
    """Whether two files decode to the same pixels.

    Recoding can change a progressive file that lacks its last scans, since decoders smooth those.
    """
    try:
        pictures = [simplejpeg.decode_jpeg(each) for each in (first, second)]
    except ValueError:
        return False
    return np.array_equal(*pictures)


def _interval(header: JpegHeader, spare_bytes: float) -> int:
    """How many units make a tile, which must divide a row. 0 if tiles would not be worth it."""
    tall, wide = unit_size(header)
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
