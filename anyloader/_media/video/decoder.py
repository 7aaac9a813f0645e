"""Decoding chosen frames of a video exactly, with as little other work as possible.

It jumps over groups of pictures (GOPs) that hold no wanted frame, skips unwanted frames that no
other refers to, and stops at the last packet that it needs. If the decoder gives anything but the
expected frames, the rest are found by a plain decode from the start.
"""

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import dropwhile, islice
from typing import Any

import numpy as np

from anyloader._core.errors import bad_sample
from anyloader._media.pixel_source import Box
from anyloader._media.video import timeline as video_timeline
from anyloader._media.video.colors import RgbConverter
from anyloader._media.video.container import VideoBytes, av, demux
from anyloader._media.video.timeline import NO_TIME, Timeline
from anyloader._storage.index import DependOn, Index, cached_index

NumberedFrames = Generator[tuple[int, Any], None, None]  # Each frame's number, and PyAV's frame.
Packets = Callable[[int, int], Sequence[Any] | Iterator[Any]]  # From a start up to a stop.

_INTRA = av.video.frame.PictureType.I
# The most packets that are kept in memory. Even a tiny one takes hundreds of bytes there.
_MOST_KEPT = 1 << 16


class _Surprise(Exception):
    """The video does not decode as its timeline said it would."""


class Decoder:
    """Frames of one video. Only one of its `select` generators may be in use at a time.

    With `keep`, the container and its packets stay in memory, so that nothing is read twice.
    `place` is the video's location and extent, or None if it is in memory. It is the key under
    which a timeline that took long to make is cached.
    """

    def __init__(self, encoded: VideoBytes, place: tuple[str, Any] | None, keep: bool) -> None:
        self._encoded = encoded
        self._kept: tuple[Any, list[Any]] | None = None
        index = self._keep_packets() if keep else None
        is_listed = self._kept is not None

        def build(depend_on: DependOn) -> Index:
            if place:
                depend_on(place[0])
            return (None if is_listed else self._scan()) or video_timeline.from_decoding(encoded)

        if index is None and place:
            index = cached_index("video2", place, build)
        self.timeline = Timeline(index or build(lambda _: None))
        self._convert = RgbConverter(self.timeline.height, self.timeline.width)

    def select(self, numbers: list[int]) -> NumberedFrames:
        """The frames with these numbers, which must be in ascending order."""
        done = 0
        with suppress(_Surprise, av.FFmpegError), closing(self._seek(numbers)) as frames:
            for frame in frames:
                yield numbers[done], frame
                done += 1
        if wanted := set(numbers[done:]):
            with closing(self.sequence()) as everything:
                for number, frame in islice(everything, numbers[-1] + 1):
                    if number in wanted:
                        yield number, frame

    def sequence(self) -> NumberedFrames:
        """Every frame, from a decoder of its own."""
        encoded, count, number = self._encoded, len(self.timeline.ticks), 0
        with encoded.open() as (container, stream), encoded.reporting():
            for frame in islice(container.decode(stream), count):
                if frame.is_corrupt:
                    raise bad_sample(encoded.origin, f"the video is damaged at frame {number}")
                yield number, frame
                number += 1
        if number < count:
            problem = f"the video is damaged: only {number} of its {count} frames can be decoded"
            raise bad_sample(encoded.origin, problem)

    def to_rgb(self, frame: Any, box: Box) -> np.ndarray:
        """uint8 (H, W, 3) under `box` of the frame as it is stored."""
        with self._encoded.reporting("its colours cannot be converted"):
            return self._convert(frame, box)

    def _keep_packets(self) -> Index | None:
        with ExitStack() as stack, self._encoded.reporting():
            container, stream = stack.enter_context(self._encoded.open())
            packets = list(islice(demux(container, stream), _MOST_KEPT + 1))
            if len(packets) > _MOST_KEPT:
                return None
            table = video_timeline.list_packets(self._encoded, stream, packets)
            index = video_timeline.from_packets(self._encoded, stream, table)
            self._kept = stream.codec_context, packets
            weakref.finalize(self, stack.pop_all().close)
        return index

    def _scan(self) -> Index | None:
        with self._encoded.open() as (container, stream), self._encoded.reporting():
            table = video_timeline.list_packets(self._encoded, stream, demux(container, stream))
            return video_timeline.from_packets(self._encoded, stream, table)

    def _seek(self, numbers: list[int]) -> Generator[Any, None, None]:
        timeline = self.timeline
        tags, starts = timeline.packets[numbers].tolist(), timeline.starts[numbers].tolist()
        if starts[0] < 0:
            raise _Surprise
        with self._reader() as (codec, packets):
            for start, run in _runs(starts, tags):
                yield from self._run(codec, packets, start, run)

    def _run(self, codec: Any, packets: Packets, start: int, run: list[int]) -> Iterator[Any]:
        """The frames of the packets in `run`, decoded from the keyframe at `start`."""
        wanted, expected = set(run), iter(run)
        # The codec may reorder frames although the times say that it does not. In that case, decode
        # a few more packets, skip none, and check that the frames come out in order.
        doubt = codec.reorder_depth if self.timeline.assumes_no_reordering else 0
        unwanted = "NONREF" if _can_skip(codec) and not doubt else "DEFAULT"
        is_whole, previous = not start, start - 1
        codec.flush_buffers()
        for frame in _decode(codec, packets(start, max(run) + 1 + doubt), start, wanted, unwanted):
            # A packet that is marked as a keyframe may only start a gradual refresh of the picture.
            is_whole = is_whole or (frame.pts == start and frame.pict_type == _INTRA)
            if frame.is_corrupt or (doubt and frame.pts != previous + 1):
                raise _Surprise
            previous = frame.pts
            if frame.pts in wanted:
                if not is_whole or frame.pts != next(expected, None):
                    raise _Surprise
                yield frame
        if next(expected, None) is not None:
            raise _Surprise

    @contextmanager
    def _reader(self) -> Iterator[tuple[Any, Packets]]:
        if self._kept:
            codec, kept = self._kept
            yield codec, lambda start, stop: kept[start:stop]
            return
        timeline = self.timeline
        with self._encoded.open() as (container, stream):

            def packets(start: int, stop: int) -> Iterator[Any]:
                if start:  # Otherwise this is the first run, and the file was just opened.
                    if (time := int(timeline.seek_times[start])) == NO_TIME:
                        raise _Surprise
                    container.seek(time, stream=stream)
                positions = timeline.positions[start:stop].tolist()
                found = dropwhile(lambda p: (p.pos or 0) < positions[0], demux(container, stream))
                for position, packet in zip(positions, found, strict=False):
                    if (packet.pos or 0) != position:
                        raise _Surprise
                    yield packet

            yield stream.codec_context, packets


def _runs(starts: list[int], tags: list[int]) -> list[tuple[int, list[int]]]:
    """The stretches to decode without a seek: each one's first packet, and its wanted ones."""
    runs: list[tuple[int, list[int]]] = []
    reached = -2
    for start, tag in zip(starts, tags, strict=True):
        if start > reached + 1:
            runs.append((start, []))
        runs[-1][1].append(tag)
        reached = max(reached, tag)
    return runs


def _decode(codec: Any, packets: Any, start: int, wanted: set[int], unwanted: str) -> Iterator[Any]:
    """Decode packets. Each frame gets the number of its packet as its `pts`."""
    for number, packet in enumerate(packets, start):
        packet.pts = number
        codec.skip_frame = "DEFAULT" if number in wanted else unwanted
        yield from codec.decode(packet)
    yield from codec.decode(None)


def _can_skip(codec: Any) -> bool:
    """Whether what FFmpeg calls a non-reference frame is one that no other frame needs."""
    if codec.name != "hevc":
        return codec.name in ("h264", "mpeg2video")  # Not MPEG-4: it may pack two frames in one.
    # In HEVC, a higher temporal layer may refer to such a frame, so the header must say that there
    # is only one layer.
    header = codec.extradata or b""
    return len(header) > 21 and header[0] == 1 and header[21] >> 3 & 7 == 1
