"""The kernels that resize images. Importing this loads Numba.

An `axis` argument has five numbers: the length of the source, the resized length, the first output
that is wanted, the number that are wanted, and the position in the source at which the given frames
start. Only the wanted outputs are computed, and they equal those of a whole resize.
"""

import numpy as np
from numba import boolean, float32, float64, int64, types

from anyloader._core.jit import helper, kernel
from anyloader._media.kernels import simd
from anyloader._media.kernels.frames import FRAMES, copy_frame, row_address
from anyloader._media.kernels.memory import copy_bytes, keep_alive

_AXIS = types.UniTuple(int64, 5)


@helper()
def _lanczos(x: float) -> float:
    """sinc(x) sinc(x / 3), from a series, since the last bit of a sine differs between systems."""
    if not 1e-6 < x < 3:
        return 1.0 if x < 3 else 0.0
    square, third = (np.pi * (x / 3 - 0.5)) ** 2, 1.0
    for term in range(18, 0, -2):  # It ends as sin(pi x / 3).
        third = 1 - third * (square / (term * (term - 1)))
    return 3 * third * third * (3 - 4 * third * third) / (np.pi * x) ** 2


@helper()
def _taps(
    axis: tuple[int, ...], held: int, radius: int, antialias: bool
) -> tuple[np.ndarray, np.ndarray]:
    """For each output, its first input among the `held` ones, and the weights from there on.

    The weights are Pillow's. A radius of 1 is the triangle filter, 2 the Keys cubic with a = -0.5,
    and 3 Lanczos. -1 weighs the inputs by their area under the output, as OpenCV does, and -2 is
    Pillow's box filter.
    """
    length, resized, first, count, origin = axis
    scale = length / resized
    stretch = max(scale, 1.0) if antialias or radius < 0 else 1.0
    support = (scale + 1) / 2 if radius == -1 else max(radius, 0.5) * stretch
    starts = np.empty(count, np.int64)
    weights = np.zeros((count, int(2 * support) + 2))
    most = 1
    for i in range(count):
        centre = (first + i + 0.5) * scale
        low = max(int(centre - support + 0.5), origin)
        high = min(int(centre + support + 0.5), origin + held)
        total = 0.0
        for tap in range(high - low):
            x = abs(low + tap + 0.5 - centre) * (1 / stretch)
            if radius == 1:
                weight = max(1 - x, 0.0)
            elif radius == -1:
                weight = max(min(support - x * stretch, 1.0, scale), 0.0)
            elif radius == -2:
                weight = 1.0 if x < 0.5 or (x == 0.5 and low + tap + 0.5 > centre) else 0.0
            elif radius == 3:
                weight = _lanczos(x)
            elif x < 1:
                weight = (1.5 * x - 2.5) * x * x + 1
            else:
                weight = min(-0.5 * (((x - 5) * x + 8) * x - 4), 0.0) if x < 2 else 0.0
            weights[i, tap] = weight
            total += weight
        for tap in range(high - low):
            weights[i, tap] *= 1 / total
        starts[i] = low - origin
        most = max(most, high - low)
    return starts, weights[:, :most]


@helper()
def _fixed_point(weights: np.ndarray, multiple: int) -> np.ndarray:
    """The weights as int16, with each row padded by zeros to a multiple of `multiple`.

    Their running sum is rounded, and not each weight, so that every row adds up exactly to one.
    """
    count, taps = weights.shape
    fixed = np.zeros((count, -(-taps // multiple) * multiple), np.int16)
    for i in range(count):
        total, given = 0.0, 0
        for tap in range(taps):
            total += weights[i, tap]
            rounded = int(np.floor(total * (1 << simd.PRECISION) + 0.5))
            fixed[i, tap] = rounded - given
            given = rounded
    return fixed


@kernel((int64, _AXIS, int64, boolean, boolean))
def across_table(
    held: int, axis: tuple[int, ...], radius: int, antialias: bool, flip: bool
) -> np.ndarray:
    """The table with which `resize_row` changes the width of a row of `held` pixels.

    It has a block for each eight outputs: the `weights` of `simd.add_across`, and then its
    `starts`.
    """
    starts, weights = _taps(axis, held, radius, antialias)
    count = len(starts)
    pairs = _fixed_point(weights, 4).view(np.int32)
    table = np.zeros((-(-count // 8), pairs.shape[1] + 1, 32), np.int32)
    for x in range(count):
        i = count - 1 - x if flip else x
        table[x >> 3, pairs.shape[1], x & 7] = 3 * starts[i]
        for pair in range(pairs.shape[1]):
            for channel in range(3):
                table[x >> 3, pair, 8 * (x & 3) + (x & 4) + channel] = pairs[i, pair]
    return table


@helper()
def resize_row(row: int, table: int, blocks: int, groups: int, out: int) -> None:
    """Resize the RGB row at an address by a table of `blocks`, each with 4 * `groups` taps.

    This reads up to 12 * `groups` + 16 bytes past the row, and writes up to 32 past its result.
    """
    for block in range(blocks):
        weights = table + (256 * groups + 128) * block
        starts = weights + 256 * groups
        sums = simd.add_across(simd.start_sums(), row, starts, weights)
        for group in range(1, groups):
            sums = simd.add_across(sums, row + 12 * group, starts, weights + 256 * group)
        simd.store_across(sums, out + 24 * block)


@kernel((FRAMES, _AXIS, int64, boolean, boolean))
def resize_across(
    frames: np.ndarray, axis: tuple[int, ...], radius: int, antialias: bool, flip: bool
) -> np.ndarray:
    """Change the width of uint8 (T, H, W, 3), and mirror it at no cost."""
    count, height, held, _ = frames.shape
    table = across_table(held, axis, radius, antialias, flip)
    groups, pitch = table.shape[1] // 2, 3 * axis[3]
    spare = np.empty(3 * held + 12 * groups + 16, np.uint8)
    out = np.empty(count * height * pitch + 32, np.uint8)
    spare_at, target = int64(spare.ctypes.data), int64(out.ctypes.data)
    for frame in range(count):
        for y in range(height):
            row = row_address(frames, frame, y, spare_at, 12 * groups + 16)
            resize_row(row, int64(table.ctypes.data), len(table), groups, target)
            target += pitch
    keep_alive((spare, table))
    return out[: count * height * pitch].reshape(count, height, axis[3], 3)


@kernel((FRAMES, _AXIS, int64, boolean))
def resize_down(
    frames: np.ndarray, axis: tuple[int, ...], radius: int, antialias: bool
) -> np.ndarray:
    """Change the height of uint8 (T, H, W, C)."""
    count, held, width, channels = frames.shape
    tops, weights = _taps(axis, held, radius, antialias)
    fixed = _fixed_point(weights, 2)
    taps, pitch = fixed.shape[1], width * channels
    # `ring` has the addresses of the rows in use, and `spare` has room for a copy of each. Every
    # entry of the ring is always a valid address, since taps below the last row, whose weight is
    # zero, are still read.
    mask = 1
    while mask < taps:
        mask = 2 * mask + 1
    stride = (pitch + 31) & -32
    spare = np.empty((mask + 1) * stride, np.uint8)
    spare_at, rows = int64(spare.ctypes.data), np.empty(taps, np.int64)
    ring = np.empty(mask + 1, np.int64)
    for place in range(mask + 1):
        ring[place] = spare_at
    out = np.empty(count * len(tops) * pitch + 32, np.uint8)
    target = int64(out.ctypes.data)
    for frame in range(count):
        read = 0
        for y in range(len(tops)):
            for wanted in range(max(read, tops[y]), min(tops[y] + taps, held)):
                place = wanted & mask
                ring[place] = row_address(
                    frames, frame, wanted, spare_at + place * stride, stride - pitch
                )
                read = wanted + 1
            for tap in range(taps):
                rows[tap] = ring[(tops[y] + tap) & mask]
            weights_at, first, second = int64(fixed.ctypes.data) + 2 * taps * y, rows[0], rows[1]
            for x in range(0, stride, 32):
                sums = simd.add_down(simd.start_sums(), first + x, second + x, weights_at)
                for tap in range(2, taps, 2):
                    sums = simd.add_down(
                        sums, rows[tap] + x, rows[tap + 1] + x, weights_at + 2 * tap
                    )
                simd.store_down(sums, target + x)
            target += pitch
    keep_alive((spare, fixed))
    return out[: count * len(tops) * pitch].reshape(count, len(tops), width, channels)


@kernel([(kind[:, :, ::1], _AXIS, int64, boolean) for kind in (float32, float64)])
def resize_lines(
    lines: np.ndarray, axis: tuple[int, ...], radius: int, antialias: bool
) -> np.ndarray:
    """Resize the middle axis of a float array: for what the byte kernels cannot take."""
    count, held, depth = lines.shape
    starts, weights = _taps(axis, held, radius, antialias)
    out = np.zeros((count, len(starts), depth), lines.dtype)
    for line in range(count):
        for i in range(len(starts)):
            start = starts[i]
            for tap in range(min(weights.shape[1], held - start)):
                weight = weights[i, tap]
                if weight != 0:  # Or a NaN would spread to pixels that it is no part of.
                    for j in range(depth):
                        out[line, i, j] += weight * lines[line, start + tap, j]
    return out


@kernel((FRAMES, int64[:, ::1], int64, int64))
def cut_each(frames: np.ndarray, moves: np.ndarray, height: int, width: int) -> np.ndarray:
    """A box of each frame. `moves` has their tops, their lefts, and whether to mirror them."""
    count, _, _, channels = frames.shape
    out = np.empty((count, height, width, channels), np.uint8)
    for frame in range(count):
        top, left, mirrored = moves[:, frame]
        box = frames[frame : frame + 1, top : top + height, left : left + width]
        box = box[:, :, :: -1 if mirrored else 1]
        copy_frame(box, 0, int64(out[frame].ctypes.data))
    return out


@kernel((int64, int64, int64, int64))
def goes_down_first(height: int, width: int, new_height: int, new_width: int) -> bool:
    """Whether to change the height before the width. This is the rule of Pillow 13.

    The order affects the result, because values are rounded to bytes between the two passes.
    """
    return height - new_height > max(2 * (width - new_width), 0)


@kernel((FRAMES, int64[:, ::1], int64, int64, int64, boolean))
def resize_each(
    frames: np.ndarray, boxes: np.ndarray, height: int, width: int, radius: int, antialias: bool
) -> np.ndarray:
    """Resize a box of each RGB frame. `boxes` has their tops, lefts, heights and widths."""
    out = np.empty((len(frames), height, width, 3), np.uint8)
    for frame in range(len(frames)):
        top, left, rows, columns = boxes[:, frame]
        box = frames[frame : frame + 1, top : top + rows, left : left + columns]
        down, across = (rows, height, 0, height, 0), (columns, width, 0, width, 0)
        if goes_down_first(rows, columns, height, width):
            half = resize_down(box, down, radius, antialias)
            done = resize_across(half, across, radius, antialias, False)
        else:
            half = resize_across(box, across, radius, antialias, False)
            done = resize_down(half, down, radius, antialias)
        copy_bytes(int64(out[frame].ctypes.data), int64(done.ctypes.data), done.size)
        keep_alive(done)
    return out
