"""Affine warps of contiguous uint8 (T, H, W, C). Importing this loads Numba.

A `matrix` (a, b, c, d, e, f) maps the point (x, y) of the result to (ax + by + c, dx + ey + f)
in the source, with pixel centres at the halves. Positions are stepped in fixed point.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import float64, int64, types, uint8
from numba.extending import intrinsic

from anyloader._core.jit import contiguous, kernel, strided
from anyloader._media.kernels.memory import copy_bytes, keep_alive

_Coefficients = tuple[float, float, float, float, float, float]

_BITS = 32  # The bits in the fraction of a position.
_PHASE_BITS = 10  # The top bits of that fraction, which choose the weights.


def _weight_tables() -> tuple[np.ndarray, np.ndarray]:
    """For each phase, the weights of the triangle and of Pillow's cubic for warps (a = -1)."""
    t = (np.arange(1 << _PHASE_BITS) + 0.5) / (1 << _PHASE_BITS)
    cubic = [-t * (1 - t) * (1 - t), 1 + t * t * (t - 2), t * (1 + t - t * t), t * t * (t - 1)]
    return np.stack([1 - t, t], 1).astype(np.float32), np.stack(cubic, 1).astype(np.float32)


_LINEAR, _CUBIC = _weight_tables()


def _interpolator(taps: int) -> Any:
    """An intrinsic that writes the weighted sum of a square of pixels, as 4 bytes.

    It takes the addresses of the target and of the first pixel, the bytes from one pixel and
    from one row to the next, and the addresses of the weights across and down.
    """
    i8, i32, i64, f32 = ir.IntType(8), ir.IntType(32), ir.IntType(64), ir.FloatType()
    quad, whole, real = (ir.VectorType(kind, 4) for kind in (i8, i32, f32))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        target, first, step, pitch, across, down = arguments

        def load(address: Any, kind: Any) -> Any:
            return builder.load(builder.inttoptr(address, kind.as_pointer()), align=1)

        def weighted(values: list[Any], weights: Any) -> Any:
            total = None
            for tap, value in enumerate(values):
                weight = load(builder.add(weights, i64(4 * tap)), ir.VectorType(f32, 1))
                term = builder.fmul(value, builder.shuffle_vector(weight, weight, whole(None)))
                total = term if total is None else builder.fadd(total, term)
            return total

        def pixel(x: int, y: int) -> Any:
            offset = builder.add(builder.mul(step, i64(x)), builder.mul(pitch, i64(y)))
            return builder.sitofp(builder.zext(load(builder.add(first, offset), quad), whole), real)

        rows = [weighted([pixel(x, y) for x in range(taps)], across) for y in range(taps)]
        levels = builder.fptosi(builder.fadd(weighted(rows, down), real([0.5] * 4)), whole)
        for comparison, bound in (("<", whole([0] * 4)), (">", whole([255] * 4))):
            levels = builder.select(builder.icmp_signed(comparison, levels, bound), bound, levels)
        builder.store(builder.trunc(levels, quad), builder.inttoptr(target, quad.as_pointer()), 1)

    def typed(typing: Any, target: Any, first: Any, step: Any, pitch: Any, x: Any, y: Any) -> Any:
        return types.none(*[types.int64] * 6), generate

    return intrinsic(typed)


_bilinear, _bicubic = _interpolator(2), _interpolator(4)


@kernel(inline="always")
def _fixed(value: float, bits: int) -> int:
    """`value` in fixed point, rounded to a fraction of only `bits`."""
    return int64(np.floor(value * (1 << bits) + 0.5)) << (_BITS - bits)


@kernel(inline="always")
def _inside(start: int, step: int, length: int, first: int, stop: int) -> tuple[int, int]:
    """The part of first..stop-1 where start + x * step lies within `length` pixels."""
    last = (length << _BITS) - 1
    if step < 0:
        start, step = last - start, -step
    if step:
        first, stop = max(first, -(start // step)), min(stop, (last - start) // step + 1)
    return (first, stop) if first < stop and (step or 0 <= start <= last) else (0, 0)


@kernel()
def _with_margin(frame: np.ndarray) -> np.ndarray:
    """A frame with its edge pixels repeated twice on each side, and a spare row for overruns."""
    height, width, channels = frame.shape
    padded = np.empty((height + 5, width + 4, channels), np.uint8)
    for y in range(height + 4):
        row, line = frame[min(max(y - 2, 0), height - 1)], padded[y]
        copy_bytes(int64(line[2:].ctypes.data), int64(row.ctypes.data), width * channels)
        for x in range(2):
            for c in range(channels):
                line[x, c], line[width + 2 + x, c] = row[0, c], row[width - 1, c]
    return padded


@kernel((contiguous(uint8, 4), types.UniTuple(float64, 6), int64, strided(uint8, 1)))
def warp(frames: np.ndarray, matrix: _Coefficients, radius: int, fill: np.ndarray) -> np.ndarray:
    """Warp by nearest neighbour (radius 0, any C), bilinearly (1) or bicubically (2).

    `fill` is the C bytes of a pixel whose centre falls outside the source.
    """
    count, height, width, size = frames.shape
    a, b, c, d, e, f = matrix
    bits = _BITS if radius else 16  # Pillow's, so that ties between two pixels fall the same way.
    across, down, pitch = _fixed(a, bits), _fixed(d, bits), width * size
    left, top = _fixed(c + a / 2 + b / 2, bits), _fixed(f + d / 2 + e / 2, bits)
    blank = np.empty((width, size), np.uint8)
    for x in range(width):
        for i in range(size):
            blank[x, i] = fill[i]
    out = np.empty(frames.size + 4, np.uint8)
    target, blank_at = int64(out.ctypes.data), int64(blank.ctypes.data)
    weights = _LINEAR if radius == 1 else _CUBIC
    weights_at, half = int64(weights.ctypes.data), 1 << (_BITS - 1)
    for frame in range(count):
        image = _with_margin(frames[frame]) if radius else frames[frame]
        source, stride = int64(image.ctypes.data), image.strides[0]
        source += (3 - radius) * (stride + size) if radius else 0
        for y in range(height):
            u, v = left + y * _fixed(b, bits), top + y * _fixed(e, bits)
            first, stop = _inside(u, across, width, 0, width)
            first, stop = _inside(v, down, height, first, stop)
            u, v, at = u + first * across, v + first * down, target + first * size
            if radius:
                u, v = u - half, v - half
                for _ in range(first, stop):
                    corner = source + (v >> _BITS) * stride + (u >> _BITS) * size
                    x_at = weights_at + 8 * radius * (np.uint32(u) >> (_BITS - _PHASE_BITS))
                    y_at = weights_at + 8 * radius * (np.uint32(v) >> (_BITS - _PHASE_BITS))
                    if radius == 1:
                        _bilinear(at, corner, size, stride, x_at, y_at)
                    else:
                        _bicubic(at, corner, size, stride, x_at, y_at)
                    u, v, at = u + across, v + down, at + size
            elif across == 1 << _BITS and not down:
                start = source + (v >> _BITS) * stride + (u >> _BITS) * size
                copy_bytes(at, start, (stop - first) * size)
            elif size == 3:  # A constant size compiles to a move, and not to a call of memcpy.
                for _ in range(first, stop):
                    copy_bytes(at, source + (v >> _BITS) * stride + (u >> _BITS) * 3, 3)
                    u, v, at = u + across, v + down, at + 3
            else:
                for _ in range(first, stop):
                    copy_bytes(at, source + (v >> _BITS) * stride + (u >> _BITS) * size, size)
                    u, v, at = u + across, v + down, at + size
            copy_bytes(target, blank_at, first * size)
            copy_bytes(target + stop * size, blank_at, (width - stop) * size)
            target += pitch
        keep_alive((image, blank, weights))
    return out[: frames.size].reshape(frames.shape)
