"""Pixel sources that are made from other pixels, so that augmentations can wait like decoding."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np

from anyloader._media import kernels
from anyloader._media.pixel_source import Across, Box, PixelSource
from anyloader._media.pixels import Pixels
from anyloader._media.unnormalized import Patch
from anyloader._media.video.timing import Timing

# Takes frames (T, H, W, C), which it may change in place, and gives frames of the same kind.
# They are contiguous, unless the image is channels-first.
Edit = Callable[[np.ndarray], np.ndarray]


class Derived(PixelSource):
    """A `PixelSource` with the size and dtype of `image`."""

    __slots__ = ("dtype", "image", "shape")

    def __init__(self, image: Pixels) -> None:
        self.image = image
        self.shape: tuple[int, ...] = (*image._source.shape[:-3], *image.size, image.channels)
        self.dtype = image.dtype

    def read(self, box: Box) -> np.ndarray:
        image = self.image
        if _is_plain(image):
            top, left, _, _ = image._window
            return image._source.read(Box(top + box.top, left + box.left, box.height, box.width))
        part = image.crop(box)
        # Floats are rendered in their final layout, which saves transposing them there and back.
        if part._planar and self.dtype != np.uint8:
            return np.moveaxis(part.render(), 0, -1)
        part._planar = part._flat = False
        return part.render()

    def take(self, frames: list[int], upcoming: list[int]) -> "Derived":
        """Some frames of a clip. A frame never depends on the others, so those are not decoded."""
        new = copy.copy(self)
        Derived.__init__(new, self.image.take(frames, upcoming))
        return new

    def timing(self) -> Timing | None:
        return self.image._source.timing()

    def times(self) -> np.ndarray | None:
        return self.image._source.times()

    def name(self) -> object:
        return self.image._source.name()

    def pixels(self, affine: np.ndarray | None = None) -> Pixels:
        """This source as `Pixels` with the layout of `image`, and with `affine` pending."""
        image = self.image
        new = Pixels._of(self, image._flat, image._stopwatch)
        new._affine, new._planar = affine, image._planar
        return new


class _Edited(Derived):
    """`image` after an `Edit`, which always needs the whole image."""

    __slots__ = ("_edit", "_stage")

    def __init__(self, image: Pixels, edit: Edit) -> None:
        super().__init__(image)
        self._edit = edit
        self._stage = image._stopwatch.stage  # That of the transform which asks for the edit.

    def read(self, box: Box) -> np.ndarray:
        whole = super().read(Box(0, 0, *self.image.size))
        # `whole` is then the source's own memory, which the edit must not change. An earlier edit's
        # result is new memory, and needs no copy.
        if _is_plain(self.image):
            copies = None if isinstance(self.image._source, _Edited) else True
            whole = np.array(whole, order="K" if self.image._planar else "C", copy=copies)
        outer = self.image._stopwatch.enter(self._stage)
        whole = self._edit(whole[None])[0] if whole.ndim == 3 else self._edit(whole)
        self.image._stopwatch.enter(outer)
        return box.cut(whole)


class Patched(_Edited):
    """`image` with one box erased. The collator can take the two apart, for a device to finish."""

    __slots__ = ("patch",)

    def __init__(self, image: Pixels, patch: Patch) -> None:
        super().__init__(image, patch.paste)
        self.patch = patch


class _UpsideDown(Derived):
    __slots__ = ()

    def read(self, box: Box) -> np.ndarray:
        mirrored = box._replace(top=self.shape[-3] - box.top - box.height)
        return super().read(mirrored)[..., ::-1, :, :]


class Padded(PixelSource):
    """An image on a larger canvas of one colour. Only the part that is read is ever made."""

    def __init__(self, image: Pixels, sides: tuple[int, int, int, int], fill: Any) -> None:
        left, top, right, bottom = sides
        height, width = image.size
        self._inner, self._place, self._fill = Derived(image), Box(top, left, height, width), fill
        self.shape = (top + height + bottom, left + width + right, image.channels)
        self.dtype = image.dtype

    def read(self, box: Box) -> np.ndarray:
        place = self._place
        top, left = max(box.top, place.top), max(box.left, place.left)
        height = min(box.top + box.height, place.top + place.height) - top
        width = min(box.left + box.width, place.left + place.width) - left
        shown = Box(top - place.top, left - place.left, height, width)
        if (height, width) == box[2:]:
            return self._inner.read(shown)
        out = self._canvas(box.height, box.width)
        if min(height, width) > 0:
            inside = Box(top - box.top, left - box.left, height, width)
            inside.cut(out)[...] = self._inner.read(shown)
        return out

    def read_resized(self, box: Box, across: Across) -> np.ndarray | None:
        """Only the rows that cross the image are resized, since the others would stay plain."""
        top = max(box.top, self._place.top)
        height = min(box.top + box.height, self._place.top + self._place.height) - top
        if self.dtype != np.uint8 or self.shape[2] != 3 or not 0 < height < box.height:
            return None
        band = self.read(Box(top, box.left, height, box.width))
        resized = kernels.resize.resize_across(band[None], *across)[0]
        out = self._canvas(box.height, resized.shape[1])
        out[top - box.top :][:height] = resized
        return out

    def _canvas(self, height: int, width: int) -> np.ndarray:
        canvas = np.empty((height, width, self.shape[2]), self.dtype)
        canvas[0] = self._fill
        canvas[1:] = canvas[0]  # NumPy is slow to repeat one pixel, and quick to repeat a row.
        return canvas


class Shared(Derived):
    """Decodes `image` once for several views, and only the part that they need together."""

    __slots__ = ("_held", "_needed")

    def __init__(self, image: Pixels) -> None:
        super().__init__(image)
        self._needed = Box(0, 0, *image.size)
        self._held: np.ndarray | None = None

    def take(self, frames: list[int], upcoming: list[int]) -> Derived:
        return Derived(self.image.take(frames, upcoming))

    def narrow_to(self, readers: list[Pixels]) -> None:
        """Limit the decoding to what `readers` need. Nothing else may read from this afterwards."""
        boxes = [self._reach(reader) for reader in readers]
        if boxes and self._held is None:
            top, left = min(box.top for box in boxes), min(box.left for box in boxes)
            bottom = max(box.top + box.height for box in boxes)
            right = max(box.left + box.width for box in boxes)
            self._needed = Box(top, left, bottom - top, right - left)

    def read(self, box: Box) -> np.ndarray:
        top, left, _, _ = self._needed
        if self._held is None:
            self._held = super().read(self._needed)
        return Box(box.top - top, box.left - left, box.height, box.width).cut(self._held)

    def _reach(self, reader: Pixels) -> Box:
        """The box of `image` that one reader will ask for."""
        while reader._source is not self:
            if not isinstance(reader._source, Derived):
                return self._needed
            reader = reader._source.image
        return reader._resized.box if reader._resized else reader._window


def _is_plain(image: Pixels) -> bool:
    """Whether nothing but a crop is pending."""
    return image._resized is None and not image._flipped and image._affine is None


def edited(image: Pixels, edit: Edit) -> Pixels:
    return _Edited(image, edit).pixels()


def upside_down(image: Pixels) -> Pixels:
    return _UpsideDown(image._normalize(None)).pixels(image._affine)
