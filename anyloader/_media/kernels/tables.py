"""Mapping bytes through a table, which is how they become floats."""

import numpy as np
from numba import uint8, uint16, uint32

from anyloader._core.jit import kernel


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
