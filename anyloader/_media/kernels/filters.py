"""Blurring and sharpening of contiguous uint8 (T, H, W, C). Importing this loads Numba."""

import numpy as np
from numba import float64, int16, int64, uint8, uint16

from anyloader._core.jit import kernel
from anyloader._media.kernels import simd
from anyloader._media.kernels.color import blend
from anyloader._media.kernels.memory import copy_bytes, keep_alive

_FRAMES = uint8[:, :, :, ::1]
# The outermost taps are left out while all of them together weigh less than this.
_NEGLIGIBLE = 1 / 2048


@kernel()
def _gaussian(size: int, sigma: float) -> np.ndarray:
    """An odd number of int16 weights, and a zero that completes the last pair."""
    radius = size // 2
    side, total = np.empty(radius + 1), -1.0
    for i in range(radius + 1):
        side[i] = np.exp(-0.5 * (i / sigma) * (i / sigma))
        total += 2 * side[i]
    dropped = 0.0
    while radius and dropped + 2 * side[radius] < _NEGLIGIBLE * total:
        dropped += 2 * side[radius]
        radius -= 1
    weights = np.zeros(2 * radius + 2, np.int16)
    outer, given = 0.0, 0
    for i in range(radius):  # Rounding the running sum keeps the errors from adding up.
        outer += side[radius - i] / (total - dropped)
        weights[i] = weights[2 * radius - i] = int(outer * (1 << simd.PRECISION) + 0.5) - given
        given += weights[i]
    weights[radius] = (1 << simd.PRECISION) - 2 * given
    return weights


@kernel(inline="always")
def _reflect(at: int, length: int) -> int:
    """Mirror a position about the edge pixels until it is inside."""
    while not 0 <= at < length and length > 1:
        at = -at if at < 0 else 2 * length - 2 - at
    return at if length > 1 else 0


@kernel(inline="always")
def _add_rows(rows: np.ndarray, weights: np.ndarray, target: int, count: int) -> None:
    """The weighted sum of the bytes at the addresses `rows`, in whole vectors of 32."""
    weights_at = int64(weights.ctypes.data)
    for x in range(0, count, 32):
        sums = simd.start_sums()
        for pair in range(len(weights) // 2):
            first, second = rows[2 * pair] + x, rows[2 * pair + 1] + x
            sums = simd.add_down(sums, first, second, weights_at + 4 * pair)
        simd.store_down(sums, target + x)


@kernel((_FRAMES, int64, int64, float64))
def gaussian_blur(frames: np.ndarray, columns: int, rows: int, sigma: float) -> np.ndarray:
    """Blur with a kernel of `columns` by `rows` taps, reflecting the image at its edges."""
    count, height, width, channels = frames.shape
    across, down = _gaussian(columns, sigma), _gaussian(rows, sigma)
    margin, reach, pitch = len(across) // 2 - 1, len(down) // 2 - 1, width * channels
    if not margin and not reach:
        return frames
    padded = np.zeros((width + len(across)) * channels + 32, np.uint8)
    # Rows that are blurred across wait in a ring until the last row that needs them is done.
    mask = 1
    while mask < len(down):
        mask = 2 * mask + 1
    ring = np.empty((mask + 1, (pitch + 31) & -32), np.uint8)
    out = np.empty(frames.size + 32, np.uint8)
    shifts, taps = np.empty(len(across), np.int64), np.empty(len(down), np.int64)
    for tap in range(len(across)):
        shifts[tap] = int64(padded.ctypes.data) + tap * channels
    source, target = int64(frames.ctypes.data), int64(out.ctypes.data)
    ring_at, stride = int64(ring.ctypes.data), ring.shape[1]
    for _ in range(count):
        read = 0
        for y in range(height):
            while read < min(y + reach + 1, height):
                copy_bytes(shifts[margin], source, pitch)
                for x in range(1, margin + 1):
                    for outside in (-x, width - 1 + x):
                        inside = margin + _reflect(outside, width)
                        for c in range(channels):
                            padded[(margin + outside) * channels + c] = padded[
                                inside * channels + c
                            ]
                _add_rows(shifts, across, ring_at + (read & mask) * stride, pitch)
                read, source = read + 1, source + pitch
            for tap in range(len(down)):
                taps[tap] = ring_at + (_reflect(y - reach + tap, height) & mask) * stride
            _add_rows(taps, down, target, pitch)
            target += pitch
    keep_alive((frames, padded, ring, across, down))
    return out[: frames.size].reshape(frames.shape)


@kernel((_FRAMES, float64))
def sharpness(frames: np.ndarray, factor: float) -> np.ndarray:
    """Blend with a 3x3 blur whose centre weighs 5 of 13. The outermost pixels are kept."""
    count, height, width, channels = frames.shape
    rows = frames.reshape(count, height, width * channels)
    out = rows.copy()
    sums = np.empty(width * channels, np.int16)
    middle, right = sums[channels:], sums[2 * channels :]
    for frame in range(count):
        for y in range(1, height - 1):
            above, row, below = rows[frame, y - 1], rows[frame, y], rows[frame, y + 1]
            for i in range(len(sums)):
                sums[i] = int16(above[i]) + int16(row[i]) + int16(below[i])
            target = out[frame, y, channels:]
            for i in range(len(right)):
                total = uint16(sums[i] + middle[i] + right[i] + 4 * int16(target[i]) + 6)
                target[i] = blend(target[i], uint8(total // uint16(13)), factor)
    return out.reshape(frames.shape)
