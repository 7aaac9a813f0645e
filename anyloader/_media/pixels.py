"""`Pixels`: an image or clip, plus the work still to be done on it.

Transforms only note their crop, resize, flip, normalisation and layout here. `render` then
decodes the region that is needed, resizes it and writes it out in one go. Work that cannot be
merged without changing a pixel, such as a second resize, renders what is pending first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.errors import PipelineError
from anyloader._core.kinds import Kind
from anyloader._core.stopwatch import DECODE, RESIZE, UNTIMED, Stopwatch
from anyloader._core.trees import Sample, map_leaves
from anyloader._media import kernels
from anyloader._media.pixel_source import Box, Decoded, PixelSource

# The code by which the kernels know each filter. From 0 up, it is how many pixels the filter
# reaches to each side. The two plain averages have no fixed reach, and get negative codes.
FILTER_RADIUS = {"nearest": 0, "bilinear": 1, "bicubic": 2, "lanczos": 3, "area": -1, "box": -2}
_UINT8, _FLOAT32 = np.dtype(np.uint8), np.dtype(np.float32)
_IDENTITY = np.zeros((2, 0), np.float32)


class _PendingResize(NamedTuple):
    box: Box  # The part of the source that is resized.
    height: int
    width: int
    radius: int
    antialias: bool


@dataclass(slots=True, eq=False)
class Pixels:
    """An image (H, W, C) or a clip (T, H, W, C) that is decoded only when it is needed.

    Sources and transforms pass these along in place of arrays. `shape`, `dtype` and `size` are
    known at once. `crop`, `resize`, `flip` and the like return a new one, which only notes the
    work. `render()` does it all, on as little of the file as it can, and gives the array.

    Examples:
        >>> pixels = al.Pixels.from_array(image).resize(24, 32, "bilinear").flip()
        >>> pixels.shape, pixels.render().dtype.name
        ((24, 32, 3), 'uint8')
    """

    # The pending work applies in the order of these fields.
    _source: PixelSource
    _resized: _PendingResize | None
    # The part that is kept of the resized image, or of the source if there is no resize.
    _window: Box
    _flipped: bool = False
    # A pending `Normalize`. For float32, it is each channel's factor and offset, as (2, C). For a
    # 16-bit float, it is a table (C, 256) with the result for each byte.
    _affine: np.ndarray | None = None
    _planar: bool = False
    # Whether the result has no axis for the source's one channel, as in masks (N, H, W).
    _flat: bool = False
    _stopwatch: Stopwatch = UNTIMED  # Gets the time that `render` takes.
    # The moves since a transform first added pixels, from which `PadToSize` finds the padding.
    # Each is a transform, its draw, and the size of the image before it.
    _moves: tuple[tuple[Any, Any, tuple[int, int]], ...] = ()

    @classmethod
    def _of(
        cls, source: PixelSource, flat: bool = False, stopwatch: Stopwatch = UNTIMED
    ) -> "Pixels":
        """The whole of `source`, with no work pending."""
        whole = Box(0, 0, *source.shape[-3:-1])
        return cls(source, None, whole, False, None, False, flat, stopwatch)

    @classmethod
    def from_array(cls, array: np.ndarray, flat: bool = False) -> "Pixels":
        """Pixels that stand for an array, which is not copied.

        Args:
            array: An image (H, W) or (H, W, C), or a clip (T, H, W, C).
            flat: Whether the array has no axis of channels, as a stack of masks (N, H, W) has none.
        """
        flat = flat or array.ndim == 2
        return cls._of(Decoded(array[..., None] if flat else array), flat)

    @property
    def size(self) -> tuple[int, int]:
        """Height and width."""
        return self._window[2:]

    @property
    def channels(self) -> int:
        """The number of channels."""
        return self._source.shape[-1]

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the array that `render` will give."""
        whole = self._source.shape
        if self._planar:
            return (whole[-1], *whole[:-3], *self._window[2:])
        frames = (*whole[:-3], *self._window[2:])
        return frames if self._flat else (*frames, whole[-1])

    @property
    def dtype(self) -> np.dtype:
        """The dtype of the array that `render` will give."""
        return self._source.dtype if self._affine is None else self._affine.dtype

    @property
    def _is_untouched(self) -> bool:
        """Whether no work is pending but decoding."""
        whole = self.size == self._source.shape[-3:-1] and self._affine is None
        return whole and not (self._resized or self._flipped or self._planar)

    def _as_kind(self, kind: Kind) -> "Pixels":
        """The same file decoded as a field of this kind is, if no transform has touched it."""
        other = self._source.as_kind(kind)
        return other if other and self._is_untouched else self

    def crop(self, box: tuple[int, int, int, int]) -> "Pixels":
        """Cut out a box of the image, or of each frame.

        Args:
            box: Its top, left, height and width. It must lie inside the image.
        """
        (top, left, height, width), window = box, self._window
        if min(*box, window.height - top - height, window.width - left - width) < 0:
            raise ValueError(f"The box {tuple(box)} does not lie inside an image of {self.size}.")
        left = window.width - left - width if self._flipped else left
        new = self._copy()
        new._window = Box(window.top + top, window.left + left, height, width)
        return new

    def flip(self, chosen: bool = True) -> "Pixels":
        """Mirror left and right.

        Args:
            chosen: False leaves the image as it is.
        """
        if not chosen:
            return self
        new = self._copy()
        new._flipped = not self._flipped
        return new

    def resize(self, height: int, width: int, filter_: str, antialias: bool = True) -> "Pixels":
        """Resize to this height and width.

        Args:
            height: The new height.
            width: The new width.
            filter_: "nearest", "bilinear", "bicubic", "lanczos", "area" or "box".
            antialias: Whether to smooth an image that is made smaller, as Pillow does.
        """
        if (height, width) == self.size:
            return self
        if self._resized or self._flipped or self._affine is not None:
            return self._holding(self._channels_last()).resize(height, width, filter_, antialias)
        new = self._copy()
        new._resized = _PendingResize(
            self._window, height, width, FILTER_RADIUS[filter_], antialias
        )
        new._window = Box(0, 0, height, width)
        return new

    def pad(
        self, sides: tuple[int, int, int, int], fill: ArrayLike, mode: str = "constant"
    ) -> "Pixels":
        """Add pixels around the image. This decodes it at once.

        Args:
            sides: How many to add at the left, top, right and bottom.
            fill: Their value, or one for each channel, if `mode` is "constant".
            mode: One of the modes of `np.pad`.
        """
        left, top, right, bottom = sides
        height, width = self.size
        frames = self._source.shape[:-3]
        inner = self._channels_last().reshape(*frames, height, width, self.channels)
        if mode == "constant":  # np.pad takes ten times as long on a small image.
            shape = (*frames, top + height + bottom, left + width + right, self.channels)
            padded = np.full(shape, fill, inner.dtype)
            Box(top, left, height, width).cut(padded)[...] = inner
        else:
            widths = [(0, 0)] * len(frames) + [(top, bottom), (left, right), (0, 0)]
            padded = np.pad(inner, widths, mode)  # type: ignore[call-overload]
        return self._holding(padded[..., 0] if self._flat else padded)

    def _normalize(self, affine: np.ndarray | None) -> "Pixels":
        """Map uint8 channel c to value * affine[0, c] + affine[1, c], or to affine[c, value]."""
        new = self._copy()
        new._affine = affine
        return new

    def channels_first(self) -> "Pixels":
        """Move the channels to the first axis."""
        new = self._copy()
        new._planar = True
        return new

    def take(self, frames: list[int], upcoming: Sequence[int] = ()) -> "Pixels":
        """Keep some frames of a clip.

        Args:
            frames: Their numbers, in the order in which they are wanted.
            upcoming: Frames that the next samples will probably take, and that may be kept for
                them.
        """
        new = self._copy()
        new._source = self._source.take(frames, list(upcoming))
        return new

    def _settle(self) -> "Pixels":
        """Decode, crop, resize and flip now, so that several uses of the result do that once."""
        stage = self._stopwatch.enter(RESIZE)
        frames = self._frames()
        self._stopwatch.enter(stage)
        new = Pixels._of(Decoded(frames if len(self._source.shape) == 4 else frames[0]))
        new._affine, new._planar, new._flat = self._affine, self._planar, self._flat
        new._stopwatch = self._stopwatch
        return new

    def render(self, out: np.ndarray | None = None) -> np.ndarray:
        """Decode the pixels and do all the pending work. Returns the array.

        Args:
            out: A C-contiguous array of this shape and dtype to write to. By default, a new one.
        """
        if self._affine is not None and self.dtype != _FLOAT32:
            values = self._normalize(None).render()
            out = np.empty(self.shape, self.dtype) if out is None else out
            axis = 0 if self._planar else out.ndim - 1 + self._flat
            return look_up(values, self._affine, axis, out)
        stage = self._stopwatch.enter(RESIZE)
        # Before `out` is allocated, since a source refuses a size that is over its limit.
        frames = self._frames()
        if out is None:
            out = np.empty(self.shape, self.dtype)
        if frames.dtype != _UINT8:
            out[...] = (np.moveaxis(frames, -1, 0) if self._planar else frames).reshape(out.shape)
        elif out.size != frames.size or out.dtype != self.dtype or not out.flags.c_contiguous:
            raise ValueError(f"out must be a C-contiguous {self.dtype} array of {self.shape}.")
        elif self._planar and self.channels > 1:  # One channel lies alike in both layouts.
            kernels.write.write_planes(frames, self._factors, out.reshape(-1), True)
        elif self._affine is None:
            kernels.write.write_bytes(frames, out.reshape(-1))
        else:
            kernels.write.write_floats(frames, self._affine, out.reshape(-1))
        self._stopwatch.enter(stage)
        return out

    @property
    def _factors(self) -> np.ndarray:
        return _IDENTITY if self._affine is None else self._affine

    def _copy(self) -> "Pixels":
        # Several times faster than dataclasses.replace, and called for each transform.
        geometry = self._source, self._resized, self._window, self._flipped
        return type(self)(
            *geometry, self._affine, self._planar, self._flat, self._stopwatch, self._moves
        )

    def _holding(self, array: np.ndarray) -> "Pixels":
        """`array`, which was made from these pixels with the channels last, in their place."""
        new = self.from_array(array, self._flat)
        new._planar, new._stopwatch = self._planar, self._stopwatch
        return new

    def _channels_last(self) -> np.ndarray:
        """As `render`, but without a pending `channels_first`."""
        new = self._copy()
        new._planar = False
        return new.render()

    def _frames(self) -> np.ndarray:
        """The window as (T, H, W, C), resized and flipped."""
        if self._resized is None:
            frames = self._read(self._window)
            return frames[:, :, ::-1] if self._flipped else frames
        box, height, width, radius, antialias = self._resized
        down = _axis(box.height, height, self._window.top, self._window.height, radius)
        across = _axis(box.width, width, self._window.left, self._window.width, radius)
        box_read = Box(box.top + down[4], box.left + across[4], down[5], across[5])
        passes, flip = [(2, across[:5]), (1, down[:5])], self._flipped
        narrowed = None
        if kernels.resize.goes_down_first(box.height, box.width, height, width):
            passes.reverse()
        elif radius:
            stage = self._stopwatch.enter(DECODE)
            narrowed = self._source.read_resized(box_read, (across[:5], radius, antialias, flip))
            self._stopwatch.enter(stage)
        if narrowed is not None:
            return kernels.resize.resize_down(narrowed[None], down[:5], radius, antialias)
        frames = self._read(box_read)
        # A photo that EXIF turns by a quarter is a transposed view. Resizing it as it lies in
        # memory, with the two axes swapped, gives the same bytes much faster.
        is_turned = frames.dtype == _UINT8 and frames.shape[3] == 3 == abs(frames.strides[1])
        if is_turned:
            frames, passes = frames.swapaxes(1, 2), [(3 - number, axis) for number, axis in passes]
        for number, axis in passes:
            if not radius or frames.dtype != _UINT8 or (number == 2 and frames.shape[3] != 3):
                frames = _resize_axis(frames, number, axis, radius, antialias)
            elif number == 1:
                frames = kernels.resize.resize_down(frames, axis, radius, antialias)
            else:
                flips_now, flip = flip and not is_turned, flip and is_turned
                frames = kernels.resize.resize_across(frames, axis, radius, antialias, flips_now)
        frames = frames.swapaxes(1, 2) if is_turned else frames
        return frames[:, :, ::-1] if flip else frames

    def _read(self, box: Box) -> np.ndarray:
        stage = self._stopwatch.enter(DECODE)
        pixels = self._source.read(box)
        self._stopwatch.enter(stage)
        return pixels[None] if pixels.ndim == 3 else pixels


def _axis(length: int, resized: int, first: int, count: int, radius: int) -> tuple[int, ...]:
    """The `axis` argument of a resize kernel, and then the number of inputs that it will read."""
    if count == resized:
        return length, resized, 0, count, 0, length
    scale = length / resized
    reach = max(radius, 1) * max(scale, 1) + 1
    low = max(int(first * scale - reach), 0)
    high = min(int((first + count) * scale + reach) + 1, length)
    return length, resized, first, count, low, high - low


def _resize_axis(
    frames: np.ndarray, number: int, axis: tuple[int, ...], radius: int, antialias: bool
) -> np.ndarray:
    """Resize along one axis, for what the fast kernels do not take: masks, grey and floats."""
    length, resized, first, count, origin = axis
    if not radius:
        centres = (2 * np.arange(first, first + count) + 1) * length // (2 * resized)
        return frames.take(centres - origin, axis=number)
    before, after = frames.shape[:number], frames.shape[number + 1 :]
    lines = np.array(frames, np.result_type(frames.dtype, np.float32), order="C")
    lines = lines.reshape(int(np.prod(before)), frames.shape[number], -1)
    result = kernels.resize.resize_lines(lines, axis, radius, antialias).reshape(
        *before, count, *after
    )
    if frames.dtype.kind in "iu":
        limits = np.iinfo(frames.dtype)
        result = np.floor(result + 0.5).clip(limits.min, limits.max)
    return result.astype(frames.dtype, copy=False)


def lookup_table(affine: np.ndarray) -> np.ndarray:
    """A table (C, 256) of the value that each byte becomes under `affine`, for use on a device."""
    if affine.dtype != _FLOAT32:
        return affine
    ramp = np.repeat(np.arange(256, dtype=np.uint8)[None, :, None], affine.shape[1], axis=2)
    return Pixels.from_array(ramp)._normalize(affine).channels_first().render()[:, 0]


def look_up(values: np.ndarray, table: np.ndarray, axis: int, out: np.ndarray) -> np.ndarray:
    """Replace each byte by its entry in a 16-bit `table` (C, 256). The channels are on `axis`."""
    shape = np.prod(values.shape[:axis], dtype=int), len(table), -1
    kernels.write.look_up(
        values.reshape(shape), table.view(np.uint16), out.view(np.uint16).reshape(shape)
    )
    return out


def time_pixels(sample: Sample, stopwatch: Stopwatch) -> Sample:
    """`sample`, whose images now report to `stopwatch` whenever they come to be decoded."""
    for name, value in sample.items():
        if isinstance(value, Pixels):
            if value._stopwatch is not stopwatch:
                sample[name] = _timed(value, stopwatch)
        elif isinstance(value, list) and value and isinstance(value[0], Pixels):
            sample[name] = map_leaves(lambda _, each: _timed(each, stopwatch), value)
    return sample


def _timed(value: Any, stopwatch: Stopwatch) -> Any:
    if isinstance(value, Pixels):
        value = value._copy()
        value._stopwatch = stopwatch
    return value


def as_pixels(value: Any, where: object) -> Pixels:
    """A sample's value as `Pixels`. `where` names the transform and field in an error."""
    if isinstance(value, Pixels):
        return value
    if not isinstance(value, np.ndarray) or not 2 <= value.ndim <= 4:
        found = f"shape {value.shape}" if isinstance(value, np.ndarray) else type(value).__name__
        raise PipelineError(
            f"{where}: expected an image (H, W, C) or a clip (T, H, W, C), found {found}. "
            "Point the transform at the field of the image with field=, or open the image first."
        )
    if is_channels_first(value):  # Nothing is copied: the view is only marked as channels-first.
        return Pixels.from_array(np.moveaxis(value, 0, -1)).channels_first()
    return Pixels.from_array(value)


def is_float(dtype: np.dtype) -> bool:
    # NumPy does not know that bfloat16 is a float.
    return dtype.kind == "f" or dtype.name == "bfloat16"


def is_channels_first(array: np.ndarray) -> bool:
    return array.ndim > 2 and array.shape[-1] > 4 and array.shape[0] in (1, 3, 4)
