"""Cutting a small JPEG out of a large one without decoding it, and tiling one to make that free.

The coded blocks under a crop are copied, bit for bit, behind a header of the crop's size, so a
decoder gives the same pixels for them. In an ordinary file, finding those blocks means stepping
over all that come before. In a tiled one, whose restart markers divide each row of units evenly,
the markers say where they are.
"""

import struct
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from anyloader.media.jpeg.header import Header
from anyloader.media.pixels import Box

_HUFFMAN, _RESTARTS = 0xC4, 0xDD
_NEEDED = frozenset({0xC0, 0xC1, 0xDB, 0xE0, 0xEE})  # Frame, quantisation and colour space.
_NEVER = 1 << 40  # As a restart interval.
_COST_OF_STEPPING = 0.25  # Over a unit, as a share of decoding it.


class Scan(NamedTuple):
    """The one scan of a baseline JPEG."""

    data: bytes
    header: Header
    unit: tuple[int, int]  # Height and width in pixels of what JPEG calls an MCU.
    blocks: tuple[tuple[int, int, int], ...]  # Of a unit: component, DC table and AC table.
    huffman: bytes  # The content of the Huffman segments.
    interval: int  # Units between restart markers, or 0.

    @classmethod
    def of(cls, data: bytes, header: Header) -> "Scan | None":
        """None if the file cannot be cut."""
        huffman, interval = b"", 0
        for marker, start, stop in header.segments:
            if marker == _HUFFMAN:
                huffman += data[start:stop]
            elif marker == _RESTARTS:
                interval = int.from_bytes(data[start:stop][:2])
        if header.progressive or header.scan_at > len(data) or len(huffman) > 0xFFF0:
            return None
        layout = _layout(header.components, data[header.segments[-1][1] : header.scan_at])
        return layout and cls(data, header, *layout, huffman, interval)

    @property
    def across(self) -> int:
        """The units in a row."""
        return -(-self.header.width // self.unit[1])

    @property
    def is_tiled(self) -> bool:
        return 0 < self.interval < self.across and self.across % self.interval == 0

    def cover(self, box: Box, reach: int) -> Box:
        """The whole units or tiles under `box`, with `reach` more pixels where chroma is shared."""
        tall, wide = self.unit
        tile = wide * self.interval if self.is_tiled else wide
        top, height = _span(box.top, box.height, reach * (tall > 8), tall, self.header.height)
        left, width = _span(box.left, box.width, reach * (wide > 8), tile, self.header.width)
        return Box(top, left, height, width)

    def is_worth_cutting(self, cover: Box) -> bool:
        """Whether that beats decoding every row down to the last of `cover`."""
        rows = cover.top + cover.height
        stepped = 0 if self.is_tiled else cover.height if self.interval else rows
        decoded = cover.height * cover.width / self.header.width
        return decoded + _COST_OF_STEPPING * stepped < rows

    def cut(self, cover: Box) -> np.ndarray | None:
        """A JPEG of only `cover`. None if the scan is damaged."""
        from anyloader.media.jpeg.kernels import splice_tiles

        if not self.is_tiled:
            return self._recode(cover, 0, keep_metadata=False)
        head = self._head(cover, self.huffman, self.interval, keep_metadata=False)
        spliced = splice_tiles(head, self._bytes(), self._area(cover, self.interval))
        return spliced if len(spliced) else None

    def with_restarts(self, interval: int) -> bytes | None:
        """The same picture with a restart every `interval` units. None if the scan is damaged."""
        recoded = self._recode(Box(0, 0, *self.header[:2]), interval, keep_metadata=True)
        return None if recoded is None else recoded.tobytes()

    def _recode(self, cover: Box, interval: int, keep_metadata: bool) -> np.ndarray | None:
        from anyloader.media.jpeg.kernels import cut_scan

        if not (coding := _coding(self.huffman, self.blocks)):
            return None
        huffman, *tables = coding
        head = self._head(cover, huffman, interval, keep_metadata)
        intervals = self.interval or _NEVER, interval or _NEVER
        recoded = cut_scan(head, self._bytes(), self._area(cover, 1), *intervals, *tables)
        return recoded if len(recoded) else None

    def _head(self, cover: Box, huffman: bytes, interval: int, keep_metadata: bool) -> np.ndarray:
        data, header = self.data, self.header
        parts = [b"\xff\xd8"]
        for marker, start, stop in header.segments[:-1]:
            if start == header.frame_at - 1:
                size = struct.pack(">HH", cover.height, cover.width)
                parts += data[start - 4 : start + 1], size, data[start + 5 : stop]
            elif marker in _NEEDED or (keep_metadata and marker >= 0xE0):
                parts.append(data[start - 4 : stop])
        parts += _segment(_HUFFMAN, huffman), _segment(_RESTARTS, interval.to_bytes(2))
        parts.append(data[header.segments[-1][1] - 4 : header.scan_at])
        return np.frombuffer(b"".join(parts), np.uint8)

    def _area(self, cover: Box, units: int) -> tuple[int, ...]:
        tall, wide = self.unit[0], self.unit[1] * units
        bottom, right = (
            -(-(cover.top + cover.height) // tall),
            -(-(cover.left + cover.width) // wide),
        )
        return self.across // units, cover.top // tall, cover.left // wide, bottom, right

    def _bytes(self) -> np.ndarray:
        return np.frombuffer(self.data, np.uint8, offset=self.header.scan_at)


def _span(start: int, length: int, margin: int, step: int, limit: int) -> tuple[int, int]:
    # At least 5 pixels: libjpeg upsamples a narrower image in another way.
    low = max(min(start - margin, limit - 5), 0) // step * step
    return low, min(-(-(start + length + margin) // step) * step, limit) - low


def _segment(marker: int, content: bytes) -> bytes:
    return struct.pack(">BBH", 0xFF, marker, len(content) + 2) + content


def unit_size(components: bytes) -> tuple[int, int]:
    """The height and width in pixels of a unit, from a frame header's components."""
    factors = components[1::3] if len(components) > 3 else b"\x11"
    return 8 * max(each & 15 for each in factors), 8 * max(each >> 4 for each in factors)


@lru_cache(maxsize=64)
def _layout(
    components: bytes, selectors: bytes
) -> tuple[tuple[int, int], tuple[tuple[int, int, int], ...]] | None:
    """A unit's size and blocks, from the frame's components and the scan header's content."""
    count = len(components) // 3
    interleaved = selectors[:1] == bytes([count]) and selectors[1:-3:2] == components[::3]
    if not interleaved or len(selectors) != 2 * count + 4 or selectors[-3:] != b"\0\x3f\0":
        return None
    sizes = [(each >> 4) * (each & 15) for each in components[1::3]] if count > 1 else [1]
    blocks = tuple(
        (component, tables >> 4, 16 + (tables & 15))
        for component, tables in enumerate(selectors[2:-3:2])
        for _ in range(sizes[component])
    )
    return (unit_size(components), blocks) if all(sizes) and len(blocks) <= 10 else None


@lru_cache(maxsize=16)  # Photos from one camera or program share their tables.
def _coding(
    huffman: bytes, blocks: tuple[tuple[int, int, int], ...]
) -> tuple[bytes, np.ndarray, np.ndarray] | None:
    """The Huffman tables to write a cut with, then the kernels' `tables` and `blocks`."""
    from anyloader.media.jpeg.bits import TABLE_SIZE, build_table

    specs, at = {}, 0
    while at < len(huffman):
        stop = at + 17 + sum(huffman[at + 1 : at + 17])
        specs[huffman[at]], at = huffman[at + 1 : stop], stop
    names = sorted({name for _, dc, ac in blocks for name in (dc, ac)})
    tables, content = np.zeros((len(names), TABLE_SIZE), np.uint16), b""
    for name, table in zip(names, tables, strict=True):
        spec = specs.get(name, b"") if name >= 16 else _with_every_category(specs.get(name, b""))
        if not build_table(np.frombuffer(spec, np.uint8), table, name >= 16):
            return None
        content += bytes([name]) + spec
    rows = [(component, names.index(dc), names.index(ac)) for component, dc, ac in blocks]
    return content, tables, np.array(rows, np.int64)


def _with_every_category(spec: bytes) -> bytes:
    """A DC table that can code any difference. The added codes come last, so none changes."""
    missing = bytes(range(12)).translate(None, spec[16:])
    return spec[:15] + bytes([sum(spec[15:16], len(missing)) & 255]) + spec[16:] + missing
