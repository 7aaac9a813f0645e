"""Reading uint8 frames (T, H, W, C) of any strides as flat bytes, inside kernels."""

import numpy as np
from numba import int64, uint8

from anyloader._core.jit import helper, strided
from anyloader._media.kernels.memory import copy_bytes, get8, prefetch, put8

FRAMES = strided(uint8, 4)
_ROWS_AHEAD = 4


@helper()
def row_address(frames: np.ndarray, frame: int, y: int, spare: int, overrun: int) -> int:
    """The address of one row as flat bytes. The caller may read `overrun` bytes past its end.

    It is the row's own address where that is safe, and otherwise `spare`, which gets a copy.
    """
    _, height, width, channels = frames.shape
    row = int64(frames.ctypes.data) + frame * frames.strides[0] + y * frames.strides[1]
    step, channel_step = frames.strides[2], frames.strides[3]
    if channel_step == 1 and step == channels:
        # The rows of a crop lie apart in memory, so the processor cannot foresee the next one.
        # Without this, a resize of pixels that are not in the cache takes over twice as long.
        prefetch(row + _ROWS_AHEAD * frames.strides[1], width * channels)
        if (height - 1 - y) * frames.strides[1] >= overrun or not overrun:
            return row
        copy_bytes(spare, row, width * channels)
    elif channels == 3:
        for x in range(width):
            for channel in range(3):
                put8(spare + 3 * x + channel, get8(row + x * step + channel * channel_step))
    else:
        for x in range(width):
            for channel in range(channels):
                put8(spare + channels * x + channel, get8(row + x * step + channel * channel_step))
    return spare


@helper()
def copy_frame(frames: np.ndarray, frame: int, target: int) -> None:
    """Copy one frame to the address `target`, with no gaps between its rows."""
    size = frames.shape[2] * frames.shape[3]
    for y in range(frames.shape[1]):
        row = row_address(frames, frame, y, target + y * size, 0)
        if row != target + y * size:
            copy_bytes(target + y * size, row, size)


@helper()
def frame_address(frames: np.ndarray, frame: int, spare: int) -> int:
    """The address of one frame as flat bytes: its own, or else `spare`, which gets a copy."""
    _, _, width, channels = frames.shape
    if frames.strides[1:] == (width * channels, channels, 1):
        return int64(frames.ctypes.data) + frame * frames.strides[0]
    copy_frame(frames, frame, spare)
    return spare
