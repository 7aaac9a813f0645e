"""How the pixels that an image or a video stores are turned to be shown upright."""

from typing import NamedTuple

import numpy as np

from anyloader._media.pixel_source import Box


class Orientation(NamedTuple):
    """The steps that make stored pixels upright, in the order in which they apply."""

    transposed: bool = False
    upside_down: bool = False
    mirrored: bool = False

    def upright_size(self, height: int, width: int) -> tuple[int, int]:
        """The height and width at which stored pixels of this size are shown."""
        return (width, height) if self.transposed else (height, width)

    def stored_box(self, box: Box, size: tuple[int, ...]) -> Box:
        """Where a box of the upright picture, which has this `size`, lies in the stored one."""
        top, left, height, width = box
        top = size[0] - top - height if self.upside_down else top
        left = size[1] - left - width if self.mirrored else left
        return Box(left, top, width, height) if self.transposed else Box(top, left, height, width)

    def upright(self, pixels: np.ndarray) -> np.ndarray:
        """An upright view of stored pixels (..., H, W, C)."""
        pixels = pixels.swapaxes(-3, -2) if self.transposed else pixels
        if self.upside_down or self.mirrored:
            return pixels[..., :: -1 if self.upside_down else 1, :: -1 if self.mirrored else 1, :]
        return pixels


UPRIGHT = Orientation()
# By the value of EXIF's orientation tag. Any other value means that the pixels are upright.
EXIF_ORIENTATIONS = {
    2: Orientation(mirrored=True),
    3: Orientation(upside_down=True, mirrored=True),
    4: Orientation(upside_down=True),
    5: Orientation(transposed=True),
    6: Orientation(transposed=True, mirrored=True),
    7: Orientation(transposed=True, upside_down=True, mirrored=True),
    8: Orientation(transposed=True, upside_down=True),
}
