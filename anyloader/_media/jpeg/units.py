"""The decoder itself: it follows the tokens unit by unit, and makes pixels of the wanted ones.

This is also where damage is found. The entropy decoder accepts any bits, and here its tokens must
make up whole units, with each restart marker exactly where it belongs.
"""

import numpy as np
from numba import int32, int64, uint8

from anyloader._core.jit import contiguous, helper, kernel
from anyloader._media.jpeg import workspace as ws
from anyloader._media.jpeg.entropy import next_tokens, start_tokens
from anyloader._media.jpeg.layout import read_layout
from anyloader._media.jpeg.samples import finish_row, start_samples, transform_group
from anyloader._media.jpeg.stream import next_interval, prepare_stream
from anyloader._media.kernels.memory import get8, get16, get32, put16
from anyloader._media.kernels.resize import across_table
from anyloader._media.kernels.vectors import WIDEST, Code, Register, Value, operation
from anyloader._media.pixel_source import Across, Box

_BYTE, _NO_TABLE = np.dtype(np.uint8), np.empty((0, 0, 0), np.int32)
_OUT_PADDING = 3 * WIDEST


@operation
def _find_marks(code: Code, first: Value, stop: Value, marks: Value) -> Value:
    """List the offsets of the tokens that are a DC coefficient, a restart or an error.

    Returns the address after the list. Offsets are written six at a time, to save branches.
    """
    out = Register(marks)
    with code.loop(stop - first, 256) as at:
        found = ((first + at).load(32, 64) & (ws.ROW_BYTES - 1)).compare("==", 0).mask()
        beyond = (at + 256 - (stop - first)).at_least(0) >> 2
        bits = Register(found & code.constant(-1).shift_down(beyond))
        size = bits.value.call("ctpop") * 4
        with code.loop(size.at_least(1), 24) as written:
            for i in range(6):
                offset = at + bits.value.call("cttz", code.constant(0, 1)) * 4
                (out.value + written + 4 * i).store(offset.to(32))
                bits.value &= bits.value - 1
        out.value += size
    return out.value


@operation
def _scatter(code: Code, work: Value, first: Value, stop: Value, start: Value) -> Value:
    """Write each token's value to its coefficient.

    `start` is the address of the current unit's coefficients. The result is the same afterwards.
    """
    unit, places = Register(start), work + ws.PLACE_OF

    def put(token: Value) -> None:
        place = places + token.load(16).to(64)
        unit.value += (place + 4).load(32).to(64)
        (unit.value + place.load(32).to(64)).store((token + 2).load(16))

    most = (stop - first) & -16
    with code.loop(most, 16) as at:
        for i in range(0, 16, 4):
            put(first + at + i)
    with code.loop(stop - first - most, 4) as at:
        put(first + most + at)
    return unit.value


@operation
def _clear(code: Code, start: Value, size: Value) -> None:
    with code.loop(size, code.width) as at:
        (start + at).store(code.constant(0, 8, code.width))


@helper()
def _follow_units(work: int) -> bool:
    """Go through the stream as far as the last wanted unit. False if it is damaged."""
    job = ws.job(work)
    across, left, right, units = job.across, job.left, job.right, job.across * job.down
    last = (job.bottom - 1) * across + right - 1
    unit = next_interval(work, 0)  # The next one to start.
    row, column = divmod(unit, across)
    restart, interval_end = min(unit + job.interval, units), job.interval_ends
    # Units are collected into a group for the inverse DCT. These are the number in the group so
    # far, and the row and column of its first.
    held = held_row = held_column = 0
    place = work + ws.COEFFICIENTS - 16
    while True:
        share = (last + 1 - unit) / (units - unit) if job.interval >= units > unit else 1.0
        first, stop = next_tokens(work, share)
        unplaced = first
        for mark in range(work + ws.MARKS, _find_marks(first, stop, work + ws.MARKS), 4):
            token = first + get32(mark)
            block = get16(token) // ws.ROW_BYTES
            if block == 0 or block >= ws.RESTART_ROW:  # A unit has ended.
                is_wanted = left <= column < right and job.top <= row and job.out != 0
                if block == ws.RESTART_ROW:
                    if unit != restart or get16(token + 2) != get16(interval_end):
                        return False
                    following = next_interval(work, unit)
                    if following != unit and unit <= last:
                        unit, is_wanted = following, False
                        row, column = divmod(unit, across)
                    restart, interval_end = min(unit + job.interval, units), interval_end + 2
                    for i in range(3):
                        ws.component(work, i).prediction = 0
                elif block == ws.ERROR_ROW or unit == restart:
                    return False
                if held and (held == ws.GROUP or column == 0 or not is_wanted or unit > last):
                    _scatter(work, unplaced, token, place)
                    if not transform_group(work, held_row, held_column, held):
                        return False
                    if held_column + held == right:
                        finish_row(work, held_row)
                    held = 0
                if unit > last:
                    return True
                if block == ws.RESTART_ROW:
                    continue
                if is_wanted and not held:
                    held_row, held_column = row, column
                    unplaced, place = token, work + ws.COEFFICIENTS - 16
                held += is_wanted
                unit, column = unit + 1, column + 1
                if column == across:
                    row, column = row + 1, 0
            # A DC coefficient is coded as the difference from the one before it.
            part = ws.component(work, get8(work + ws.BLOCKS + block))
            part.prediction += get16(token + 2)
            put16(token + 2, part.prediction)
        if held:
            place = _scatter(work, unplaced, stop, place)


@kernel((contiguous(uint8, 1), *[int64] * 4, int32[:, :, ::1], int64, *[uint8[::1]] * 3, int64))
def _decode(
    data: np.ndarray,
    top: int,
    left: int,
    height: int,
    width: int,
    table: np.ndarray,
    out_width: int,
    out: np.ndarray,
    stream: np.ndarray,
    interval_ends: np.ndarray,
    work: int,
) -> bool:
    """Decode part of a JPEG.

    Args:
        data: The file.
        top, left, height, width: The pixels that are wanted.
        table, out_width: An `across_table` that resizes their rows, or an empty one, and the width
            of the result.
        out: Room for those pixels as RGB, and _OUT_PADDING more bytes. If it is empty, the codes
            are only checked.
        stream: Room for the file and STREAM_PADDING more bytes.
        interval_ends: Room for the file.
        work: The address of this thread's workspace.

    Returns:
        False if the file is unusual or damaged, and so is left to the library.
    """
    job, start = ws.job(work), int64(data.ctypes.data)
    if min(len(stream) - ws.STREAM_PADDING, len(interval_ends)) < len(data):
        return False
    if not read_layout(work, start, start + len(data)):
        return False
    if not (0 <= top < top + height <= job.height and 0 <= left < left + width <= job.width):
        return False
    if 0 < len(out) < 3 * height * out_width + _OUT_PADDING:
        return False
    job.out = int64(out.ctypes.data) if len(out) else 0
    job.out_width, job.across_table = out_width, int64(table.ctypes.data)
    job.across_blocks, job.across_groups = len(table), table.shape[1] // 2
    job.box_top, job.box_left, job.box_bottom, job.box_right = top, left, top + height, left + width
    # Where samples are shared, a pixel is blended with the one beside it.
    above, beside = int64(job.unit_height > 8), int64(job.unit_width > 8)
    job.top = max(top - above, 0) // job.unit_height
    job.left = max(left - beside, 0) // job.unit_width
    job.bottom = min((top + height + above - 1) // job.unit_height + 1, job.down)
    job.right = min((left + width + beside - 1) // job.unit_width + 1, job.across)
    scratch = int64(stream.ctypes.data), int64(interval_ends.ctypes.data)
    if not prepare_stream(work, start + len(data), *scratch):
        return False
    start_tokens(work)
    start_samples(work)
    if _follow_units(work):
        return True
    _clear(work + ws.COEFFICIENTS, ws.MAX_BLOCKS * ws.GROUP_PLANE)
    return False


def decode_box(data: bytes, box: Box, across: Across | None) -> np.ndarray | None:
    """The pixels under `box`, resized by `across`, or None if the file is left to the library."""
    (_, _, height, width), table = box, _NO_TABLE
    if across:
        table, width = across_table(width, *across), across[0][3]
    out, file = np.empty(3 * height * width + _OUT_PADDING, _BYTE), np.frombuffer(data, _BYTE)
    is_done = _decode(file, *box, table, width, out, *ws.scratch(len(data)))
    return np.ndarray((height, width, 3), _BYTE, out) if is_done else None


def check_box(data: bytes, box: Box) -> bool:
    """Whether the codes that `box` depends on are in order."""
    file, nothing = np.frombuffer(data, _BYTE), np.empty(0, _BYTE)
    return _decode(file, *box, _NO_TABLE, 0, nothing, *ws.scratch(len(data)))
