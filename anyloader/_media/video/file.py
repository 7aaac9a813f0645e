"""Video files as `Pixels`: upright RGB frames, decoded only when needed."""

import math
import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import numpy as np

from anyloader._core.errors import PipelineError, bad_sample
from anyloader._core.limits import MAX_CLIP_PIXELS
from anyloader._media.pixel_source import Box, PixelSource
from anyloader._media.pixels import Pixels
from anyloader._media.video.timing import Timing
from anyloader._storage import read_file, read_range, resolve, stamp

# A file of up to this size is read into memory at once. In a larger one, the decoder seeks.
_IN_MEMORY_BYTES = 1 << 24
# The most memory that decoded frames may take while they are kept for the next sample.
_REMEMBERED_BYTES = 1 << 28
_ROUNDING = 0.001  # In seconds: containers and annotations round times to milliseconds.


class _RecentVideo(threading.local):
    """The video that this thread opened last. A test takes several views of one in a row."""

    key: object = None
    file: Any = None


_recent = _RecentVideo()


class _Clip(NamedTuple):
    """The latest clip, kept for its next crop: first as decoded frames, and later as whole RGB."""

    numbers: list[int]
    decoded: list[tuple[int, Any]]
    rgb: np.ndarray | None


class VideoFile:
    """One video. `data` is its location or its bytes, and `extent` its (offset, size) there."""

    def __init__(
        self, data: bytes | str, origin: object, extent: tuple[int, int], version: Any
    ) -> None:
        from anyloader._media.video.container import VideoBytes
        from anyloader._media.video.decoder import Decoder

        self.data, self.origin, self.extent, self._version = data, origin, extent, version
        offset, size = extent
        if not size:
            raise bad_sample(origin, "the file is empty")
        keep = size <= _IN_MEMORY_BYTES
        source, offset = (self.read_bytes(), 0) if keep else (data, offset)
        place = (data, extent) if isinstance(data, str) else None
        self._decoder = Decoder(VideoBytes(source, origin, offset, size), place, keep)
        self.timeline = timeline = self._decoder.timeline
        self._stored = timeline.height, timeline.width
        self.size = timeline.orientation.upright_size(*self._stored)
        self._whole = Box(0, 0, *self._stored)
        self._last: _Clip | None = None
        self._coming: Iterator[tuple[int, Any]] = iter(())
        self._promised: set[int] = set()  # The numbers that `_coming` has yet to give.
        self._held: dict[int, Any] = {}

    def __len__(self) -> int:
        return len(self.timeline.ticks)

    def read_bytes(self) -> bytes:
        """The video as it is stored."""
        offset, size = self.extent
        if not isinstance(self.data, str):
            return self.data[offset : offset + size]
        if size == self._version[-1]:
            return read_file(self.data)
        return read_range(self.data, offset, size, self._version)

    def frames(self) -> Iterator[np.ndarray]:
        """Every frame in turn, as upright uint8 (H, W, 3), in the memory of one."""
        for _, frame in self._decoder.sequence():
            yield self.timeline.orientation.upright(self._decoder.to_rgb(frame, self._whole))

    def verify(self) -> None:
        """Decode every frame, which finds damage that a clip may never reach."""
        for _ in self._decoder.sequence():
            pass

    def read(self, numbers: list[int], box: Box, upcoming: Sequence[int] = ()) -> np.ndarray:
        """`box` of these frames, as upright uint8 (T, H, W, 3), which the caller does not write to.

        `upcoming` are frames that later calls may ask for. Those that are decoded on the way are
        kept, and the decoder pauses so that a later call can continue to the rest.
        """
        last, self._last = self._last, None
        # This is another crop of the same clip, and more will probably follow.
        if last and last.numbers == numbers:
            rgb = (
                self._convert(numbers, last.decoded, self._whole) if last.rgb is None else last.rgb
            )
            self._last = _Clip(numbers, [], rgb)
            return box.cut(rgb)
        del last
        check_clip_size(self.origin, len(numbers), *self._stored)
        frames = self._frames(set(numbers), upcoming)
        stored = self.timeline.orientation.stored_box(box, self.size)
        try:
            if len(numbers) * self.size[0] * self.size[1] * 3 > _REMEMBERED_BYTES:
                return self._convert(numbers, frames, stored)
            if upcoming:  # These are test views, which usually have several crops each.
                rgb = self._convert(numbers, frames, self._whole)
                self._last = _Clip(numbers, [], rgb)
                return box.cut(rgb)
            self._last = _Clip(numbers, list(frames), None)
            return self._convert(numbers, self._last.decoded, stored)
        except BaseException:
            self._forget()
            raise

    def _convert(
        self, numbers: list[int], frames: Iterable[tuple[int, Any]], stored: Box
    ) -> np.ndarray:
        out = np.empty((len(numbers), stored.height, stored.width, 3), np.uint8)
        places: dict[int, list[int]] = {}
        for place, number in enumerate(numbers):
            places.setdefault(number, []).append(place)
        for number, frame in frames:
            out[places[number]] = self._decoder.to_rgb(frame, stored)
        return self.timeline.orientation.upright(out)

    def _frames(self, wanted: set[int], upcoming: Sequence[int]) -> Iterator[tuple[int, Any]]:
        first = min(wanted)
        later = {number for number in upcoming if number >= first}
        if not wanted <= self._promised | self._held.keys():
            self._forget()
            self._promised = wanted | later
            self._coming = self._decoder.select(sorted(self._promised))
        yield from (each for each in self._held.items() if each[0] in wanted)
        self._held = {number: frame for number, frame in self._held.items() if number in later}
        most = _REMEMBERED_BYTES // (self.size[0] * self.size[1] * 3 // 2 + 1)
        while not wanted.isdisjoint(self._promised):
            number, frame = next(self._coming)
            self._promised.remove(number)
            if number in later and len(self._held) < most:
                self._held[number] = frame
            if number in wanted:
                yield number, frame
        if not self._promised:
            self._coming = iter(())  # Dropping the generator closes the file of a long video.

    def _forget(self) -> None:
        self._coming, self._promised, self._held = iter(()), set(), {}


class VideoClip(PixelSource):
    """Frames of a `VideoFile` as a `PixelSource`."""

    dtype = np.dtype(np.uint8)

    def __init__(self, file: VideoFile, numbers: np.ndarray, upcoming: Sequence[int] = ()) -> None:
        self.file, self.numbers, self._upcoming = file, numbers, upcoming
        self.shape: tuple[int, ...] = (len(numbers), *file.size, 3)

    def read(self, box: Box) -> np.ndarray:
        return self.file.read(self.numbers.tolist(), box, self._upcoming)

    def take(self, frames: list[int], upcoming: list[int]) -> "VideoClip":
        return VideoClip(self.file, self.numbers[frames], self.numbers[upcoming].tolist())

    def timing(self) -> Timing | None:
        timeline = self.file.timeline
        return Timing.of(timeline.ticks[self.numbers], timeline.tick, timeline.rate)

    def times(self) -> np.ndarray:
        timeline = self.file.timeline
        return timeline.ticks[self.numbers] * float(timeline.tick)

    def name(self) -> object:
        return self.file.origin


def stretch_of(video: Pixels, start: float, end: float) -> Pixels:
    """The frames of a whole video that are first shown from `start` up to `end` seconds."""
    clip = cast(VideoClip, video._source)
    timeline, times = clip.file.timeline, clip.times()
    duration = times[-1] + float(1 / timeline.rate)
    # Annotations often end a little after their video does. An end far beyond it suggests another
    # unit of time, or the wrong video.
    if start >= duration or 2 * duration + 1 < end < math.inf:
        problem = f"it lasts {duration:g} seconds, so it has no stretch from {start:g} to {end:g}"
        raise bad_sample(clip.file.origin, problem)
    first, stop = np.searchsorted(times, [start - _ROUNDING, end - _ROUNDING]).tolist()
    if first == stop:  # The stretch lies between two frames. Take the one that is on show then.
        first -= stop > 0
    return Pixels._of(VideoClip(clip.file, clip.numbers[first : max(stop, first + 1)]))


def frames_between(video: Pixels, first: float, last: float) -> Pixels:
    """The frames of a whole video from the number `first` to the number `last`, counted from 0."""
    clip = cast(VideoClip, video._source)
    if first >= (count := len(clip.numbers)):
        raise bad_sample(clip.file.origin, f"it has {count} frames, so none from {first:g} on")
    return Pixels._of(VideoClip(clip.file, clip.numbers[int(first) : int(min(last, count)) + 1]))


def check_clip_size(origin: object, frames: int, height: int, width: int) -> None:
    if frames * height * width > MAX_CLIP_PIXELS:
        raise PipelineError(
            f"{origin}: {frames:,} frames of {width}x{height} are over the limit of "
            f"{MAX_CLIP_PIXELS:,} pixels in one clip. Choose frames first, with SampleClip or "
            "SelectFrames."
        )


def open_video(
    data: bytes | str | os.PathLike[str],
    origin: object = None,
    extent: tuple[int, int] | None = None,
) -> Pixels:
    """A video as a source puts it in a sample. Frames are decoded only when they are needed.

    Args:
        data: The path or URL of a video file, or its bytes.
        origin: What to call it in errors. By default it is the path.
        extent: The offset and size of the video, if it is only a part of `data`.

    Returns:
        `Pixels` that become upright RGB uint8 (T, H, W, 3). HDR video is tone-mapped.

    Raises:
        BadSampleError: If the file is missing, cut short or not a video.

    Examples:
        >>> al.open_video("kinetics/clips/clip 0.mp4").shape
        (40, 64, 48, 3)
    """
    data = resolve(data) if isinstance(data, str | os.PathLike) else data
    if origin is None:
        origin = data if isinstance(data, str) else "a video in memory"
    try:
        version = stamp(data) if isinstance(data, str) else (len(data),)
    except (FileNotFoundError, NotADirectoryError, PermissionError) as error:
        raise bad_sample(origin, error.strerror or "there is no such file") from None
    extent = extent or (0, version[-1])
    key = os.getpid(), origin, extent, version, data
    if _recent.key != key:
        _recent.key = _recent.file = None
        _recent.file = VideoFile(data, origin, extent, version)
        _recent.key = key
    return Pixels._of(VideoClip(_recent.file, np.arange(len(_recent.file))))
