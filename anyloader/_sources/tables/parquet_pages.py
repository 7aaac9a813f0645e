"""Where the large values of a Parquet column lie in its file, so that each can be read alone.

Parquet stores bytes as they are, in pages that are compressed whole. But Snappy, the usual codec,
starts afresh every 64 KiB, so a value can be had from just the blocks around it.
"""

import struct
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

import numba
import numpy as np
import pyarrow as pa

from anyloader._core.jit import kernel
from anyloader._storage import MAX_RECORD_BYTES

CODECS = ("UNCOMPRESSED", "SNAPPY")
_BLOCK_BYTES = 1 << 16
_SNAPPY = pa.Codec("snappy")
# Fields and values of Parquet's page header.
_TYPE, _SIZE, _STORED_SIZE, _DATA_V1, _DATA_V2 = 1, 2, 3, 5, 8
_DICTIONARY_PAGE, _PLAIN = 2, 0


class ValueExtent(NamedTuple):
    offset: int  # In the file.
    size: int
    unpacked: int = 0  # The size of these bytes once decompressed, if they are Snappy blocks.
    start: int = 0  # Of the value, in what they decompress to.
    stop: int = 0

    def value(self, stored: bytes) -> bytes:
        if not self.unpacked:
            return stored
        head, size = bytearray(), self.unpacked
        while size:
            head.append(size & 127 | (128 if size > 127 else 0))
            size >>= 7
        whole = _SNAPPY.decompress(bytes(head) + stored, self.unpacked)
        return whole.slice(self.start, self.stop - self.start).to_pybytes()


def find_places(file: BinaryIO, chunk: Any, has_levels: bool) -> dict[int, ValueExtent]:
    """The places of a column chunk's values, by their hash. Those stored oddly are left out."""
    at = chunk.dictionary_page_offset if chunk.has_dictionary_page else 0
    at = at or chunk.data_page_offset
    end = at + chunk.total_compressed_size
    places: dict[int, ValueExtent] = {}
    try:
        while at < end:
            file.seek(at)
            header = _read_struct(file)
            at = file.tell()
            size = min(chunk.total_uncompressed_size, MAX_RECORD_BYTES)
            if not (0 <= header[_STORED_SIZE] <= end - at and 0 <= header[_SIZE] <= size):
                break
            packed = chunk.compression == "SNAPPY"
            places.update(_page_places(file, at, header, packed, has_levels))
            at += header[_STORED_SIZE]
    except (ValueError, LookupError, TypeError, struct.error):
        pass  # If the file is damaged, Arrow's own reader says so.
    return places


def _page_places(
    file: BinaryIO, at: int, header: dict[int, Any], packed: bool, has_levels: bool
) -> Iterator[tuple[int, ValueExtent]]:
    levels = 0
    if (v2 := header.get(_DATA_V2)) is not None:  # Its levels come first, and uncompressed.
        encoding, levels, packed = v2[4], v2[5] + v2[6], packed and v2.get(7, True)
    else:
        encoding = _PLAIN if header[_TYPE] == _DICTIONARY_PAGE else header[_DATA_V1][2]
    if encoding != _PLAIN or not 0 <= levels < min(header[_STORED_SIZE], header[_SIZE]):
        return
    file.seek(at := at + levels)
    page = stored = file.read(header[_STORED_SIZE] - levels)
    if packed:
        try:
            page = _SNAPPY.decompress(stored, header[_SIZE] - levels, asbytes=True)
        except OSError:
            return
        offsets, positions = snappy_blocks(np.frombuffer(stored, np.uint8))
    stop = 4 + struct.unpack_from("<I", page)[0] if has_levels and _DATA_V1 in header else 0
    while (start := stop + 4) <= len(page):
        stop = start + struct.unpack_from("<I", page, stop)[0]
        if not packed or start == stop:
            yield hash(page[start:stop]), ValueExtent(at + start, stop - start)
            continue
        first, last = positions.searchsorted(start, "right") - 1, positions.searchsorted(stop)
        base, unpacked = positions[first], positions[last] - positions[first]
        if unpacked <= stop - start + 4 * _BLOCK_BYTES:
            extent = at + offsets[first], offsets[last] - offsets[first]
            yield hash(page[start:stop]), ValueExtent(*extent, unpacked, start - base, stop - base)


@kernel((numba.types.Array(numba.uint8, 1, "C", readonly=True),), boundscheck=True)
def snappy_blocks(data: np.ndarray) -> np.ndarray:
    """Where valid Snappy data can be cut: offsets in it, over positions in what it unpacks to."""
    at = position = 0
    while data[at] > 127:
        at += 1
    at += 1
    cuts = [(at, 0)]
    while at < len(data):
        tag = numba.int64(data[at])
        kind, length = tag & 3, (tag >> 2) + 1
        extra = max(length - 60, 0) if kind == 0 else 1 << (kind - 1)
        number = 0
        for place in range(extra):
            number |= numba.int64(data[at + 1 + place]) << 8 * place
        at += 1 + extra
        if kind == 0:  # Bytes as they are.
            length = number + 1 if extra else length
            at += length
        else:  # A copy of earlier ones, from `number` back.
            if kind == 1:
                length, number = (tag >> 2 & 7) + 4, number | tag >> 5 << 8
            while len(cuts) > 1 and position - number < cuts[-1][1]:
                cuts.pop()
        position += length
        if position % _BLOCK_BYTES == 0 or at >= len(data):
            cuts.append((at, position))
    return np.array(cuts).T


def _read_varint(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)[0]
        number |= (byte & 127) << shift
        if byte < 128:
            break
    return number


def _read_struct(file: BinaryIO, depth: int = 0) -> dict[int, Any]:
    """The numbers, booleans and structs in a struct of Thrift's compact protocol."""
    fields: dict[int, Any] = {}
    number = 0
    while tag := file.read(1)[0]:
        step, kind = tag >> 4, tag & 15
        number += step
        if kind in (1, 2) and step:
            fields[number] = kind == 1
        elif kind in (4, 5, 6) and step:
            value = _read_varint(file)
            fields[number] = value >> 1 ^ -(value & 1)
        elif kind == 8 and step:
            file.seek(min(_read_varint(file), MAX_RECORD_BYTES) + file.tell())
        elif kind == 12 and step and depth < 4:
            fields[number] = _read_struct(file, depth + 1)
        else:
            raise ValueError("This is no page header.")
    return fields
