"""HDR video (HLG and PQ) as ordinary 8-bit RGB.

Light is scaled so that the reference white of ITU-R BT.2408, 203 nits, is 1. Shadows and midtones
then keep their values, and highlights are squeezed into the top of the range, keeping their hue.
The curve is fixed, so a pixel does not depend on the rest of its frame. FFmpeg's scaler can also
map tones, but it takes seconds to set up for each size of frame.
"""

from functools import cache

import numba
import numpy as np

from anyloader._core.jit import kernel, strided

_WHITE_NITS = 203
_KNEE = np.float32(0.6)  # The light above which highlights are squeezed.
_GAMMA = 2.4  # Of an ordinary screen, by ITU-R BT.1886.
_IN_BITS, _OUT_STEPS = 12, 4095
_FROM_BT2020 = ((1.6605, -0.5876, -0.0728), (-0.1246, 1.1329, -0.0083), (-0.0182, -0.1006, 1.1187))
_FROM_P3 = ((1.2249, -0.2249, 0), (-0.0421, 1.0421, 0), (-0.0196, -0.0786, 1.0983))
# From linear light in the primaries with FFmpeg's number to the same in BT.709's.
_MATRICES = {1: np.eye(3), 12: _FROM_P3}


def tone_map(rgb: np.ndarray, is_hlg: bool, primaries: int) -> np.ndarray:
    """uint8 (H, W, 3) from a uint16 HLG or PQ signal. Unknown primaries count as BT.2020's."""
    matrix = np.array(_MATRICES.get(primaries, _FROM_BT2020), np.float32)
    return _map(rgb, _light(is_hlg), matrix, _codes())


@cache
def _light(is_hlg: bool) -> np.ndarray:
    """The light of each level of the signal, by the formulas of ITU-R BT.2100."""
    signal = np.linspace(0, 1, 1 << _IN_BITS)
    if is_hlg:  # On a screen of 1,000 nits. The system gamma is applied to each channel.
        bright = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        nits = 1000 * np.where(signal <= 0.5, signal**2 / 3, bright) ** 1.2
    else:
        power = signal ** (1 / 78.84375)
        ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
        nits = 10_000 * ratio ** (1 / 0.1593017578125)
    return (nits / _WHITE_NITS).astype(np.float32)


@cache
def _codes() -> np.ndarray:
    """A table from the square root of light to a byte. The root gives shadows enough entries."""
    return np.round(255 * np.linspace(0, 1, _OUT_STEPS + 1) ** (2 / _GAMMA)).astype(np.uint8)


@kernel((strided(numba.uint16, 3), numba.float32[::1], numba.float32[:, ::1], numba.uint8[::1]))
def _map(rgb: np.ndarray, light: np.ndarray, matrix: np.ndarray, codes: np.ndarray) -> np.ndarray:
    height, width, _ = rgb.shape
    out = np.empty((height, width, 3), np.uint8)
    line, steps = np.empty((3, width), np.float32), np.empty((3, width), np.uint16)
    zero, one, half = np.float32(0), np.float32(1), np.float32(0.5)
    room, last = one - _KNEE, np.float32(_OUT_STEPS)
    rr, rg, rb, gr, gg, gb, br, bg, bb = matrix.ravel()
    for y in range(height):
        for x in range(width):
            for channel in range(3):
                line[channel, x] = light[rgb[y, x, channel] >> (16 - _IN_BITS)]
        for x in range(width):  # With no look-ups in it, this loop is vectorised.
            r, g, b = line[0, x], line[1, x], line[2, x]
            red = max(rr * r + rg * g + rb * b, zero)
            green = max(gr * r + gg * g + gb * b, zero)
            blue = max(br * r + bg * g + bb * b, zero)
            peak = max(red, green, blue, _KNEE)
            scale = (_KNEE + room * (peak - _KNEE) / (room + peak - _KNEE)) / peak
            steps[0, x] = np.int32(np.sqrt(red * scale) * last + half)
            steps[1, x] = np.int32(np.sqrt(green * scale) * last + half)
            steps[2, x] = np.int32(np.sqrt(blue * scale) * last + half)
        for x in range(width):
            for channel in range(3):
                out[y, x, channel] = codes[steps[channel, x]]
    return out
