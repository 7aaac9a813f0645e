"""The memory that the JPEG kernels work in: one block for each thread, with fixed regions.

The kernels pass around `work`, the block's address, and find a region by adding its offset. Every
size here is a bound that holds for any file, however damaged. Most of the block is never touched.
"""

import mmap
import threading

import numpy as np

from anyloader._media.kernels.memory import record
from anyloader._media.kernels.vectors import WIDEST

MAX_SIDE = 65_500  # As in libjpeg.
MAX_BLOCKS = 10  # In a unit, which is what JPEG calls an MCU.
MAX_KEPT_HEADER = 4096

# A Huffman table has three parts: an entry for each value of the next WINDOW bits, an entry for
# each value of the next LONG_WINDOW bits (for longer codes), and a copy of the counts and symbols
# that it was built from.
WINDOW, LONG_WINDOW = 10, 17
LONG_ENTRIES = (4 << WINDOW) + WIDEST
SPECIFICATION = LONG_ENTRIES + (4 << LONG_WINDOW)
TABLE_BYTES = SPECIFICATION + WIDEST + 320

# A state of the decoder is the address of a slot in one of these rows. See `tables.py`.
ROW_BYTES = 2048
RESTART_ROW, ERROR_ROW = MAX_BLOCKS, MAX_BLOCKS + 1
TABLE_OF = (ERROR_ROW + 1) * ROW_BYTES + 1280  # From a slot to the Huffman table of its state.
PLACE_OF = 2 * (ERROR_ROW + 2) * ROW_BYTES  # From a state to where its coefficient goes.

# A round decodes LANES parts of the stream side by side, in bursts of BURST symbols each.
LANES, BURST, MAX_BURSTS = 6, 48, 340
MAX_TOKENS = BURST * MAX_BURSTS
LANE_BYTES = 4 * MAX_TOKENS + 7 * WIDEST
CHECKPOINT_BYTES = 16 * LANES
STREAM_PADDING = 4 * BURST + 2 * WIDEST  # A symbol and its value take less than 4 bytes.

# The inverse DCT takes up to GROUP units at once. Each block of a unit has a plane of 8 rows.
GROUP = 16
GROUP_PITCH = 16 * GROUP
GROUP_PLANE = 8 * GROUP_PITCH

# The samples of each component are kept for the last two rows of units.
MAX_PITCH, MAX_RING_ROWS = MAX_SIDE + 8 * WIDEST, 64

# For each component: what to multiply its 64 coefficients by, then their limits, all int16.
QUANTISER_BYTES, LIMITS = 256, 128

REGIONS: list[range] = []
_GAP = 16_384  # Regions lie a page apart, so that tests can forbid the memory between them.


def _region(size: int) -> int:
    start = -(-REGIONS[-1].stop // _GAP) * _GAP + _GAP if REGIONS else 0
    REGIONS.append(range(start, start + size))
    return start


# The states come first, so that the tag of a state is also its offset in the block.
_region(PLACE_OF + (ERROR_ROW + 1) * ROW_BYTES)
JOB = _region(512)
COMPONENTS = _region(512)
QUANTISERS = _region(3 * QUANTISER_BYTES)
BLOCKS = _region(MAX_BLOCKS)  # For each block of a unit, the number of its component.
DEFINITIONS = _region(8 * 12)  # Where the file has its 8 Huffman and 4 quantisation tables.
LATEST_HEADER = _region(MAX_KEPT_HEADER)
CHECKPOINTS = _region(CHECKPOINT_BYTES * (MAX_BURSTS + 1))
TOKENS = _region((LANES + 1) * LANE_BYTES)
MARKS = _region(4 * (MAX_TOKENS + WIDEST))
COEFFICIENTS = _region(MAX_BLOCKS * GROUP_PLANE + GROUP_PITCH)
TABLES = _region(8 * TABLE_BYTES)
UPSAMPLED = _region(3 * MAX_PITCH)
PIXEL_ROW = _region(6 * MAX_PITCH)  # Resizing reads up to as much again past its end.
RINGS = _region(3 * MAX_RING_ROWS * MAX_PITCH + WIDEST)
_ALIGNMENT = 1 << 16

job = record(
    # From the header. Sizes are in pixels, but `across`, `down` and `interval` count units.
    "height width components blocks unit_height unit_width across down interval "
    "header_size scan "
    # The units that are wanted, and the pixels that are wanted of them.
    "top left bottom right box_top box_left box_bottom box_right "
    # Where those pixels go, and the table that resizes them on the way, if there is one.
    "out out_width across_table across_blocks across_groups "
    # The stream: its first and last bit, and where each of its restart intervals ends.
    "first_bit end_bit interval_ends "
    # How far the entropy decoder has come, and how far through the lanes of its last round.
    "bit state lane checkpoint bursts "
    # The rings of samples, and the next row of pixels to be made from them.
    "pitch ring_mask next_row",
    JOB,
)
# `wide` and `tall` are the sampling factors, and `columns` and `rows` the size in samples.
# `prediction` is the last DC coefficient that was read, and `written` the last that was encoded.
component = record("wide tall columns rows dc_table ac_table prediction written ring", COMPONENTS)


class _Workspace(threading.local):
    def __init__(self) -> None:
        # Private, or a forked worker would share it with its parent.
        self.memory = mmap.mmap(-1, REGIONS[-1].stop + 2 * _ALIGNMENT, access=mmap.ACCESS_COPY)
        start = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.address = (start + _ALIGNMENT) & -_ALIGNMENT


_workspace = _Workspace()


def scratch(size: int) -> tuple[np.ndarray, np.ndarray, int]:
    """The `stream`, `interval_ends` and `work` that the kernels need for a file of `size` bytes."""
    return np.empty(size + STREAM_PADDING, np.uint8), np.empty(size, np.uint8), _workspace.address
