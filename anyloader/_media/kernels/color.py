"""Colour operations, in place on contiguous uint8 (T, H, W, C). Importing this loads Numba.

C is 1 or 3, and statistics such as the mean are taken for each frame. The arithmetic is integer or
plain float32, so every processor gives the same bytes. Numba widens every integer result to 64
bits, and the many casts narrow them again, so that more of them fit in a vector.
"""

from typing import Any

import numpy as np
from numba import float32, float64, int16, int32, int64, uint8, uint16, uint32, uint64
from numba.extending import intrinsic

from anyloader._core.jit import kernel

_FRAMES = uint8[:, :, :, ::1]
_MIXED = (uint8, float32), (float32, float32), (float64, float64)  # Values and their weights.
_LANES = 768  # A run of bytes that holds whole pixels and whole vectors.
_RUN = 4096  # Pixels that are worked on at a time, within the first-level cache.


def _in_16_bits(instruction: str) -> Any:
    """An intrinsic for one wrapping operation on two int16."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return getattr(builder, instruction)(*arguments)

    return intrinsic(lambda typing, first, second: (int16(int16, int16), generate))


_plus, _minus, _times = map(_in_16_bits, ("add", "sub", "mul"))


@kernel(inline="always")
def blend(value: int, base: int, factor: float) -> int:
    """base + factor * (value - base), clipped and rounded, as Pillow has it from 13.1 on."""
    exact = float32(base) + float32(factor) * (float32(value) - float32(base))
    return uint8(min(max(int32(exact + float32(0.5)), int32(0)), int32(255)))


@kernel(inline="always")
def _grey(red: int, green: int, blue: int) -> int:
    return uint8(
        int32(19595 * int32(red) + 38470 * int32(green) + 7471 * int32(blue) + 32768) >> 16
    )


@kernel()
def _blend_all(values: np.ndarray, base: int, factor: float) -> None:
    for i in range(len(values)):
        values[i] = blend(values[i], base, factor)


@kernel((_FRAMES, float64))
def brightness(frames: np.ndarray, factor: float) -> None:
    _blend_all(frames.reshape(-1), 0, factor)


@kernel()
def _split(run: np.ndarray, planes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A run of RGB pixels as three rows of `planes`. Loops over those vectorise far better."""
    count = len(run) // 3
    red, green, blue = planes[0, :count], planes[1, :count], planes[2, :count]
    for i in range(count):
        red[i], green[i], blue[i] = run[3 * i], run[3 * i + 1], run[3 * i + 2]
    return red, green, blue


@kernel()
def _merge(run: np.ndarray, red: np.ndarray, green: np.ndarray, blue: np.ndarray) -> None:
    for i in range(len(red)):
        run[3 * i], run[3 * i + 1], run[3 * i + 2] = red[i], green[i], blue[i]


@kernel((_FRAMES, float64))
def contrast(frames: np.ndarray, factor: float) -> None:
    area, planes = frames.shape[1] * frames.shape[2], np.empty((3, _RUN), np.uint8)
    for frame in range(len(frames)):
        values, total = frames[frame].reshape(-1), 0
        for start in range(0, len(values), 3 * _RUN):
            red = green = blue = values[start : start + 3 * _RUN]
            if frames.shape[3] == 3:
                red, green, blue = _split(red, planes)
            part = uint32(0)
            for i in range(len(red)):
                part = uint32(part + _grey(red[i], green[i], blue[i]))
            total += part
        _blend_all(values, (2 * total + area) // (2 * area), factor)


@kernel((_FRAMES, float64))
def saturation(frames: np.ndarray, factor: float) -> None:
    """A factor of 0 gives the grey image."""
    values, planes = frames.reshape(-1), np.empty((4, _RUN), np.uint8)
    for start in range(0, len(values) if frames.shape[3] == 3 else 0, 3 * _RUN):
        run = values[start : start + 3 * _RUN]
        red, green, blue = _split(run, planes)
        greys = planes[3, : len(red)]
        for i in range(len(red)):
            greys[i] = _grey(red[i], green[i], blue[i])
        if factor == 0:
            _merge(run, greys, greys, greys)
            continue
        for plane in (red, green, blue):
            for i in range(len(plane)):
                plane[i] = blend(plane[i], greys[i], factor)
        _merge(run, red, green, blue)


@kernel(inline="always")
def _ramp(at: int, peak: int, chroma: int) -> int:
    """How far a channel whose own hue is `peak` lies above the lowest."""
    distance = max(_minus(at, peak), _minus(peak, at))
    return min(max(_minus(_plus(chroma, chroma), distance), int16(0)), chroma)


@kernel((_FRAMES, float64))
def hue(frames: np.ndarray, turns: float) -> None:
    """Turn the hue of HSV, which keeps a pixel's highest and lowest value.

    A pixel's hue is measured on a circle whose length is six times its chroma. That avoids all
    divisions, and lets every value fit in 16 bits.
    """
    values, planes = frames.reshape(-1), np.empty((3, _RUN), np.uint8)
    sixths = int(np.floor((turns % 1) * 6 * 256 + 0.5))
    whole, part = int16(sixths >> 8), int16(sixths & 255)
    for start in range(0, len(values) if frames.shape[3] == 3 else 0, 3 * _RUN):
        run = values[start : start + 3 * _RUN]
        reds, greens, blues = _split(run, planes)
        for i in range(len(reds)):
            red, green, blue = int16(reds[i]), int16(greens[i]), int16(blues[i])
            high, low = max(red, max(green, blue)), min(red, min(green, blue))
            chroma = _minus(high, low)
            two, three = _times(chroma, 2), _times(chroma, 3)
            four, circle = _times(chroma, 4), _times(chroma, 6)
            at = _plus(four, _minus(red, green))
            at = _plus(two, _minus(blue, red)) if high == green else at
            at = _minus(green, blue) if high == red else at
            fraction = uint16(_plus(_times(chroma, part), 128)) >> 8
            at = _plus(_plus(at, _times(chroma, whole)), fraction)
            at = _plus(at, circle) if at < int16(0) else at
            at = _minus(at, circle) if at >= circle else at
            reds[i] = _minus(high, _ramp(at, three, chroma))
            greens[i] = _plus(low, _ramp(at, two, chroma))
            blues[i] = _plus(low, _ramp(at, four, chroma))
        _merge(run, reds, greens, blues)


@kernel((_FRAMES, float64))
def solarize(frames: np.ndarray, threshold: float) -> None:
    values, least = frames.reshape(-1), int16(np.ceil(threshold))
    for i in range(len(values)):
        values[i] = uint8(255 - values[i]) if int16(values[i]) >= least else values[i]


@kernel((_FRAMES, float64))
def posterize(frames: np.ndarray, bits: float) -> None:
    values, mask = frames.reshape(-1), uint8(0xFF00 >> int(bits))
    for i in range(len(values)):
        values[i] &= mask


@kernel((_FRAMES,))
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


@kernel((_FRAMES,))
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


@kernel(
    [(kind[:, ::1], kind[:, ::1], int64[::1], weight, weight, weight) for kind, weight in _MIXED]
)
def mix(
    rows: np.ndarray, spare: np.ndarray, partners: np.ndarray, own: float, other: float, half: float
) -> None:
    """Make each row of a matrix a weighted sum of itself and a partner. `half` rounds bytes.

    A partner is an earlier row or, if negative, a row of `spare`.
    """
    for row in range(len(rows) - 1, -1, -1):
        values, at = rows[row], partners[row]
        others = spare[at] if at < 0 else rows[at]
        for i in range(len(values)):
            values[i] = values[i] * own + others[i] * other + half


@kernel((_FRAMES, int64, int64, int64))
def reorder(frames: np.ndarray, first: int, second: int, third: int) -> None:
    """Put the three channels in this order."""
    values, planes = frames.reshape(-1), np.empty((3, _RUN), np.uint8)
    for start in range(0, len(values), 3 * _RUN):
        run = values[start : start + 3 * _RUN]
        channels = _split(run, planes)
        _merge(run, channels[first], channels[second], channels[third])


# The kernels that change frames in place by one amount, under the names that transforms draw.
ADJUSTMENTS = {
    "brightness": brightness,
    "contrast": contrast,
    "saturation": saturation,
    "hue": hue,
    "posterize": posterize,
    "solarize": solarize,
}
