"""The last pass over an image, which normalises its pixels and lays them out in the batch.

An `affine` is float32 (2, C). Channel c of a pixel becomes value * affine[0, c] + affine[1, c],
rounded after each of the two steps, so that every processor gives the same bits.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import boolean, float32, int64, uint8, uint16, uint32

from anyloader._core.jit import contiguous, kernel
from anyloader._media.kernels.frames import FRAMES, copy_frame, frame_address
from anyloader._media.kernels.memory import get8, keep_alive
from anyloader._media.kernels.vectors import Code, Value, operation

_AFFINE = contiguous(float32, 2)
_STEP = 16  # RGB pixels are written this many at a time, as three vectors.
_FLOATS, _WORDS = (ir.VectorType(each, _STEP) for each in (ir.FloatType(), ir.IntType(32)))


def _rgb_writer(is_planar: bool, size: int) -> Any:
    """An operation that writes `count` RGB pixels, which must be at least `_STEP`.

    Each value takes `size` bytes: 1 is a plain copy, and 4 a float that `affine` has normalised.
    If `is_planar`, the channels go to three planes that lie `gap` values apart.
    """

    @operation
    def write(
        code: Code, out: Value, gap: Value, pixels: Value, count: Value, affine: Value
    ) -> None:
        factors = affine.load(32, 6) if size > 1 else None
        with code.loop(count, _STEP) as start:
            x = start.at_most(count - _STEP)  # The last step may overlap the one before it.
            loaded = (pixels + x * 3).load(8, 3 * _STEP)
            for third in range(3):
                if is_planar:
                    places, at = range(third, 3 * _STEP, 3), gap * third + x
                else:
                    places, at = range(third * _STEP, (third + 1) * _STEP), x * 3 + third * _STEP
                values = loaded.pick(places)
                if factors is not None:
                    values = _normalized(values, factors, [place % 3 for place in places])
                (out + at * size).store(values)

    return write


def _normalized(values: Value, factors: Value, channels: list[int]) -> Value:
    """The bits of the floats that some bytes become. `factors` has the bits of an `affine`."""
    builder = values.code.builder
    scale = builder.bitcast(factors.pick(channels).llvm, _FLOATS)
    shift = builder.bitcast(factors.pick(3 + each for each in channels).llvm, _FLOATS)
    floats = builder.fadd(builder.fmul(builder.sitofp(values.to(32).llvm, _FLOATS), scale), shift)
    return Value(values.code, builder.bitcast(floats, _WORDS))


_rgb_as_floats = _rgb_writer(is_planar=False, size=4)
_rgb_as_float_planes = _rgb_writer(is_planar=True, size=4)
_rgb_as_byte_planes = _rgb_writer(is_planar=True, size=1)


@kernel((FRAMES, uint8[::1]))
def write_bytes(frames: np.ndarray, out: np.ndarray) -> None:
    """Copy (T, H, W, C), however it is strided, into flat `out`."""
    count, height, width, channels = frames.shape
    for frame in range(count):
        copy_frame(frames, frame, int64(out.ctypes.data) + frame * height * width * channels)


@kernel((FRAMES, _AFFINE, float32[::1]))
def write_floats(frames: np.ndarray, affine: np.ndarray, out: np.ndarray) -> None:
    """As `write_bytes`, but normalised by `affine`."""
    count, height, width, channels = frames.shape
    area, pitch = height * width, width * channels
    spare = np.empty(area * channels, np.uint8)
    if channels == 3 and area >= _STEP:
        for frame in range(count):
            pixels = frame_address(frames, frame, int64(spare.ctypes.data))
            at = int64(out[frame * area * channels :].ctypes.data)
            _rgb_as_floats(at, 0, pixels, area, int64(affine.ctypes.data))
    else:  # With factors for a whole row, the innermost loop vectorises.
        scale, shift = np.empty(pitch, np.float32), np.empty(pitch, np.float32)
        for i in range(pitch):
            scale[i], shift[i] = affine[0, i % channels], affine[1, i % channels]
        for frame in range(count):
            copy_frame(frames, frame, int64(spare.ctypes.data))
            for y in range(height):
                row, line = spare[y * pitch :], out[(frame * height + y) * pitch :]
                for i in range(pitch):
                    line[i] = float32(row[i]) * scale[i] + shift[i]
    keep_alive(spare)


@kernel([(FRAMES, _AFFINE, kind[::1], boolean) for kind in (uint8, float32)])
def write_planes(frames: np.ndarray, affine: np.ndarray, out: np.ndarray, is_clip: bool) -> None:
    """Write (T, H, W, C) into flat `out` with the channels first, normalised if `out` is float.

    A clip becomes (C, T, H, W), and anything else (T, C, H, W).
    """
    count, height, width, channels = frames.shape
    area, factors = height * width, int64(affine.ctypes.data)
    spare = np.empty(area * channels, np.uint8)
    gap = area * count if is_clip else area  # From one channel of a frame to the next.
    for frame in range(count):
        pixels = frame_address(frames, frame, int64(spare.ctypes.data))
        target = out[frame * area * (1 if is_clip else channels) :]
        at = int64(target.ctypes.data)
        if channels != 3 or area < _STEP:
            for channel in range(channels):
                plane = target[channel * gap :]
                scale, shift = float32(1), float32(0)
                if out.itemsize > 1:
                    scale, shift = affine[0, channel], affine[1, channel]
                for i in range(area):
                    plane[i] = float32(get8(pixels + i * channels + channel)) * scale + shift
        elif out.itemsize > 1:
            _rgb_as_float_planes(at, gap, pixels, area, factors)
        else:
            _rgb_as_byte_planes(at, gap, pixels, area, factors)
    keep_alive(spare)


@kernel([(uint8[:, :, ::1], bits[:, ::1], bits[:, :, ::1]) for bits in (uint16, uint32)])
def look_up(values: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    """Make each `out[a, c, b]` the `table[c, values[a, c, b]]`."""
    before, channels, after = values.shape
    for a in range(before):
        if after == 1:  # Channels come last, and a loop of one step would cost more than its work.
            for c in range(channels):
                out[a, c, 0] = table[c, values[a, c, 0]]
            continue
        for c in range(channels):
            row, source, target = table[c], values[a, c], out[a, c]
            for b in range(after):
                target[b] = row[source[b]]
