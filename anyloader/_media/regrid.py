"""Moving masks and depth maps, by noting which stored row and column each new one shows.

Any chain of paddings, crops, flips and nearest-neighbour resizes is then one pass over the pixels.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from anyloader._media import kernels
from anyloader._media.derived import Derived
from anyloader._media.pixel_source import Box, PixelSource
from anyloader._media.pixels import Pixels


@dataclass(eq=False)
class Regridded(PixelSource):
    """`base`, shown through `rows` and `columns`. Where one is negative, the value is `fill`."""

    base: Pixels
    rows: np.ndarray
    columns: np.ndarray
    fill: float

    def __post_init__(self) -> None:
        frames, channels = self.base._source.shape[:-3], self.base.channels
        self.shape = (*frames, len(self.rows), len(self.columns), channels)
        self.dtype = self.base.dtype.newbyteorder("=")

    @classmethod
    def of(cls, pixels: Pixels, fill: float | None) -> "Regridded":
        """`pixels` as a grid that can be moved, and padded with `fill` unless that is None.

        An earlier grid is reused, unless it already has padding of another value.
        """
        source = pixels._source
        if isinstance(source, cls) and pixels._is_untouched:
            if fill is None or fill == source.fill:
                return source
            if min(source.rows.min(), source.columns.min()) >= 0:
                return replace(source, fill=fill)
        return cls(pixels, np.arange(pixels.size[0]), np.arange(pixels.size[1]), fill or 0)

    def showing(self, rows: np.ndarray, columns: np.ndarray) -> Pixels:
        """The same stored pixels, shown through other rows and columns."""
        shown = replace(self, rows=rows, columns=columns)
        return Pixels._of(shown, self.base._flat, self.base._stopwatch)

    def take(self, frames: list[int], upcoming: list[int]) -> "Regridded":
        return replace(self, base=self.base.take(frames))

    def read(self, box: Box) -> np.ndarray:
        rows = self.rows[box.top : box.top + box.height]
        columns = self.columns[box.left : box.left + box.width]
        (top, height), (left, width) = _reach(rows), _reach(columns)
        stored = Derived(self.base).read(Box(top, left, height, width))
        layers, channels = int(np.prod(self.shape[:-3])), self.shape[-1]
        # A row's channels are treated as further columns.
        across = ((columns - left)[:, None] * channels + np.arange(channels)).ravel()
        bits: Any = np.dtype(f"u{self.dtype.itemsize}")
        maps = np.ascontiguousarray(stored, self.dtype).reshape(layers, height, width * channels)
        out = np.empty((layers, len(rows), len(across)), bits)
        kernels.maps.gather(
            maps.view(bits), rows - top, across, np.array(self.fill, self.dtype).view(bits)[()], out
        )
        return out.view(self.dtype).reshape(*self.shape[:-3], box.height, box.width, channels)


def _reach(places: np.ndarray) -> tuple[int, int]:
    """The first stored row or column that is shown, and how many there are up to the last."""
    shown = places[places >= 0]
    return (int(shown.min()), int(np.ptp(shown)) + 1) if len(shown) else (0, 1)
