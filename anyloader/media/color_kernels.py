"""Colour operations, in place on contiguous uint8 (T, H, W, C). Importing this loads Numba.

C is 1 or 3, and statistics are each frame's own. The arithmetic is integer or plain float32, so
every processor gives the same bytes. Numba widens every integer result to 64 bits: the casts
back are what lets the loops use narrow vector lanes.
"""

import numpy as np
from numba import float32, int16, int32, uint8, uint32, uint64

from anyloader.media.jit import kernel

_LANES = 768  # A run of bytes that holds whole pixels and whole vectors.


@kernel(inline="always")
def blend(value: int, base: int, factor: float) -> int:
    """base + factor * (value - base), clipped and rounded down, as Pillow has it."""
    exact = float32(base) + float32(factor) * (float32(value) - float32(base))
    return uint8(min(max(int32(exact), int32(0)), int32(255)))


@kernel(inline="always")
def _grey(red: int, green: int, blue: int) -> int:
    return uint8(
        int32(19595 * int32(red) + 38470 * int32(green) + 7471 * int32(blue) + 32768) >> 16
    )


@kernel()
def _blend_all(values: np.ndarray, base: int, factor: float) -> None:
    for i in range(len(values)):
        values[i] = blend(values[i], base, factor)


@kernel()
def brightness(frames: np.ndarray, factor: float) -> None:
    _blend_all(frames.reshape(-1), 0, factor)


@kernel()
def contrast(frames: np.ndarray, factor: float) -> None:
    area = frames.shape[1] * frames.shape[2]
    for frame in range(len(frames)):
        values, total = frames[frame].reshape(-1), 0
        if frames.shape[3] == 1:
            total = np.int64(values.sum())
        else:
            for y in range(frames.shape[1]):
                row, part = frames[frame, y].reshape(-1), uint32(0)
                for i in range(frames.shape[2]):
                    part = uint32(part + _grey(row[3 * i], row[3 * i + 1], row[3 * i + 2]))
                total += part
        _blend_all(values, (2 * total + area) // (2 * area), factor)


@kernel()
def saturation(frames: np.ndarray, factor: float) -> None:
    """A factor of 0 gives the grey image."""
    if frames.shape[3] == 1:
        return
    values = frames.reshape(-1)
    greys = np.empty(4 * _LANES, np.uint8)
    for start in range(0, len(values), len(greys)):
        run = values[start : start + len(greys)]
        for i in range(len(run) // 3):
            grey = _grey(run[3 * i], run[3 * i + 1], run[3 * i + 2])
            greys[3 * i], greys[3 * i + 1], greys[3 * i + 2] = grey, grey, grey
        for i in range(len(run)):
            run[i] = blend(run[i], greys[i], factor)


@kernel(inline="always")
def _ramp(distance: int, chroma: int) -> int:
    """How far a channel is above the lowest, at this distance from its own hue."""
    return min(max(int16(chroma + chroma - max(distance, int16(-distance))), int16(0)), chroma)


@kernel()
def hue(frames: np.ndarray, turns: float) -> None:
    """Turn the hue of HSV, which keeps a pixel's highest and lowest value.

    Measured in levels, the hue circle of a pixel is six times its chroma long. So nothing needs
    dividing, and 16 bits hold everything.
    """
    if frames.shape[3] == 1:
        return
    values = frames.reshape(-1)
    sixths = int(np.floor((turns % 1) * 6 * 256 + 0.5))
    whole, part = int16(sixths >> 8), int16(sixths & 255)
    for i in range(len(values) // 3):
        red, green, blue = int16(values[3 * i]), int16(values[3 * i + 1]), int16(values[3 * i + 2])
        high, low = max(red, max(green, blue)), min(red, min(green, blue))
        chroma = int16(high - low)
        at = int16(4 * chroma + red - green)
        at = int16(2 * chroma + blue - red) if high == green else at
        at = int16(green - blue) if high == red else at
        at = int16(at + whole * chroma + (np.uint16(part * chroma + 128) >> 8))
        circle = int16(6 * chroma)
        at = int16(at + circle) if at < 0 else at
        at = int16(at - circle) if at >= circle else at
        values[3 * i] = high - _ramp(int16(at - 3 * chroma), chroma)
        values[3 * i + 1] = low + _ramp(int16(at - 2 * chroma), chroma)
        values[3 * i + 2] = low + _ramp(int16(at - 4 * chroma), chroma)


@kernel()
def solarize(frames: np.ndarray, threshold: float) -> None:
    values, least = frames.reshape(-1), int16(np.ceil(threshold))
    for i in range(len(values)):
        values[i] = uint8(255 - values[i]) if int16(values[i]) >= least else values[i]


@kernel()
def posterize(frames: np.ndarray, bits: float) -> None:
    values, mask = frames.reshape(-1), uint8(0xFF00 >> int(bits))
    for i in range(len(values)):
        values[i] &= mask


@kernel()
def autocontrast(frames: np.ndarray) -> None:
    """Stretch each channel to the range 0 to 255."""
    channels = frames.shape[3]
    lows, highs = np.empty(_LANES, np.uint8), np.empty(_LANES, np.uint8)
    scales = np.empty(_LANES, np.int32)
    for frame in range(len(frames)):
        values = frames[frame].reshape(-1)
        lows[:], highs[:] = 255, 0
        for start in range(0, len(values), _LANES):
            run = values[start : start + _LANES]
            for i in range(len(run)):
                lows[i], highs[i] = min(lows[i], run[i]), max(highs[i], run[i])
        for channel in range(channels):
            low, high = 255, 0
            for i in range(channel, _LANES, channels):
                low, high = min(low, lows[i]), max(high, highs[i])
            if low == high:
                low, high = 0, 255
            for i in range(channel, _LANES, channels):
                lows[i], scales[i] = low, (255 << 16) // (high - low) + 1
        for start in range(0, len(values), _LANES):
            run = values[start : start + _LANES]
            for i in range(len(run)):
                run[i] = int32(uint8(run[i] - lows[i]) * scales[i]) >> 16


@kernel()
def equalize(frames: np.ndarray) -> None:
    """Flatten each channel's histogram."""
    channels, area = frames.shape[3], frames.shape[1] * frames.shape[2]
    # Six bytes at a time, each with its own counts, so that runs of one colour do not stall.
    counts, tables = np.empty((6, 256), np.uint32), np.empty((6, 256), np.uint8)
    for frame in range(len(frames)):
        values = frames[frame].reshape(-1)
        groups = len(values) // 6
        counts[:] = 0
        for i in range(groups):
            for lane in range(6):
                counts[lane, values[uint64(6 * i + lane)]] += 1
        for i in range(6 * groups, len(values)):
            counts[i % 6, values[i]] += 1
        for lane in range(5, channels - 1, -1):
            for level in range(256):
                counts[lane - channels, level] += counts[lane, level]
        for channel in range(channels):
            top = 255
            while not counts[channel, top]:
                top -= 1
            step = (area - counts[channel, top]) // 255
            below = step // 2
            for level in range(256):
                for lane in range(channel, 6, channels):
                    tables[lane, level] = min(below // step, 255) if step else level
                below += counts[channel, level]
        for i in range(groups):
            for lane in range(6):
                at = uint64(6 * i + lane)
                values[at] = tables[lane, values[at]]
        for i in range(6 * groups, len(values)):
            values[i] = tables[i % 6, values[i]]


@kernel()
def mix(values: np.ndarray, others: np.ndarray, own: float, other: float, half: float) -> None:
    """A weighted sum of two flat arrays of bytes or floats. `half` is 0.5 to round bytes."""
    for i in range(len(values)):
        values[i] = values[i] * own + others[i] * other + half
