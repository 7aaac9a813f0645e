"""Kernels that copy the wanted part of a scan into a plain stream of bits.

The copy drops the zero that follows each 0xFF, and keeps only the restart intervals that hold a
wanted unit. In a tiled file, those are the tiles under the crop. Each interval is followed by
sixteen one bits, which no Huffman code can be, to mark its end.
"""

from anyloader._core.jit import helper
from anyloader._media.jpeg import workspace as ws
from anyloader._media.kernels.memory import get8, put8, put16, trailing_zeros
from anyloader._media.kernels.vectors import WIDEST, Code, Value, operation

RESTART, END_OF_IMAGE = 0xD0, 0xD9


@operation
def _copy_and_find(code: Code, target: Value, source: Value) -> Value:
    """Copy WIDEST bytes. Returns a bit for each one that is 0xFF."""
    chunk = source.load(8, WIDEST)
    target.store(chunk)
    return chunk.compare("==", -1).mask()


@operation
def _pad(code: Code, target: Value) -> None:
    target.store(code.constant(-1, 8, ws.STREAM_PADDING))


@helper()
def next_interval(work: int, unit: int) -> int:
    """The first unit of the first wanted restart interval from `unit` on."""
    job = ws.job(work)
    row, column = divmod(max(unit, job.top * job.across), job.across)
    wanted = (row + (column >= job.right)) * job.across
    wanted += column if job.left <= column < job.right else job.left
    return wanted - wanted % job.interval


@helper()
def prepare_stream(work: int, end: int, stream: int, interval_ends: int) -> bool:
    """Copy the wanted part of a scan that ends by `end`. False if its markers are out of order.

    `stream` has room for the scan and STREAM_PADDING more bytes, and `interval_ends` for the scan.
    The latter gets the low 16 bits of the address that follows each interval's sixteen ones.
    """
    job = ws.job(work)
    units, last = job.across * job.down, (job.bottom - 1) * job.across + job.right - 1
    job.interval = job.interval or units
    job.interval_ends, job.first_bit = interval_ends, 8 * stream
    source, target, kept = job.scan, stream, stream
    unit, number, wanted = 0, 0, next_interval(work, 0)
    while unit <= last:
        if source + WIDEST < end:
            found = _copy_and_find(target, source)
            if not found:
                source, target = source + WIDEST, target + WIDEST
                continue
            source, target = source + trailing_zeros(found), target + trailing_zeros(found)
        elif source + 1 >= end:
            return False
        else:
            put8(target, get8(source))
            if get8(source) != 0xFF:
                source, target = source + 1, target + 1
                continue
        marker, source, target = get8(source + 1), source + 2, target + 1
        if marker == 0:
            continue
        while marker == 0xFF and source < end:  # Any number of these may precede a marker.
            marker, source = get8(source), source + 1
        if marker != (RESTART + (number & 7) if unit + job.interval < units else END_OF_IMAGE):
            return False
        if unit == wanted:
            put8(target, 0xFF)
            kept = target + 1
            put16(interval_ends, kept)
            interval_ends, wanted = interval_ends + 2, next_interval(work, unit + job.interval)
        unit, number, target = unit + job.interval, number + 1, kept
    _pad(kept)
    job.end_bit = 8 * kept
    return True
