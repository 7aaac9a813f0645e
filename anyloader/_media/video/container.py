"""Opening a video's container with FFmpeg, after checking that the file is all there."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from anyloader._core.errors import BadSampleError, bad_sample, needs_extra
from anyloader._core.limits import MAX_PIXELS
from anyloader._storage import open_file

with needs_extra("video"):
    import av

# Only these are tried: playlists and the like would open other files, or the network.
_FORMATS = "mov,matroska,avi,mpegts,mpeg,mpegvideo,flv,asf,ogg,mxf,gif,ivf,yuv4mpegpipe,h264,hevc"
_MP4_FIRST_BOXES = (b"ftyp", b"moov", b"mdat", b"free", b"wide", b"skip")
_EBML, _SEGMENT = b"\x1a\x45\xdf\xa3", b"\x18\x53\x80\x67"
_MOST_BOXES = 64


@dataclass(frozen=True, eq=False)
class VideoBytes:
    """A video's bytes: in memory, or `size` of them from `offset` in the file at a location."""

    data: bytes | str
    origin: object
    offset: int
    size: int

    @contextmanager
    def open(self) -> Iterator[tuple[Any, Any]]:
        """The container and its main video stream. Everything is closed on the way out."""
        data = self.data
        with open_file(data) if isinstance(data, str) else io.BytesIO(data) as whole:
            file = _FilePart(whole, self.offset, self.size)
            if (declared := _declared_size(file)) > self.size:
                problem = f"the video is truncated: it has {self.size:,} of {declared:,} bytes"
                raise bad_sample(self.origin, problem)
            file.seek(0)
            with self.reporting("not a readable video"):
                container = av.open(
                    file,
                    "r",
                    options={"max_pixels": str(MAX_PIXELS), "threads": "1"},
                    container_options={"format_whitelist": _FORMATS, "protocol_whitelist": "none"},
                )
            with container:
                yield container, self._main_stream(container)

    @contextmanager
    def reporting(self, problem: str = "the video is truncated or damaged") -> Iterator[None]:
        """Turn FFmpeg's errors into `BadSampleError`, including those that it calls I/O errors."""
        try:
            yield
        except (BadSampleError, MemoryError):
            raise
        except (av.FFmpegError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise bad_sample(self.origin, f"{problem} ({reason})") from None

    def _main_stream(self, container: Any) -> Any:
        stream = container.streams.best("video")
        if stream is None or stream.disposition & av.stream.Disposition.attached_pic:
            raise bad_sample(self.origin, "the file has no video stream")
        if stream.codec_context is None:
            raise bad_sample(self.origin, "FFmpeg has no decoder for its video stream")
        stream.codec_context.thread_count = 1  # Workers already fill the cores.
        for other in container.streams:
            if other.index != stream.index:
                other.discard = av.stream.Discard.all
        return stream


def demux(container: Any, stream: Any) -> Iterator[Any]:
    return (packet for packet in container.demux(stream) if packet.size)


class _FilePart:
    """A part of a file, as a file."""

    def __init__(self, file: Any, offset: int, size: int) -> None:
        self._file, self._offset, self._size, self._position = file, offset, size, 0

    def read(self, count: int) -> bytes:
        if not 0 <= self._position < self._size:
            return b""
        self._file.seek(self._offset + self._position)
        data = self._file.read(min(count, self._size - self._position))
        self._position += len(data)
        return data

    def seek(self, distance: int, whence: int = io.SEEK_SET) -> int:
        self._position = distance + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position


def _declared_size(file: _FilePart) -> int:
    """How long an MP4, AVI or Matroska file says it is, or 0.

    FFmpeg would read a truncated file as a shorter video. The number of frames in the header cannot
    reveal that either, since many intact files overstate it.
    """
    head = file.read(128)
    if head[:4] == b"RIFF":
        size = int.from_bytes(head[4:8], "little")
        return 0 if size == 0xFFFFFFFF else 8 + size  # A stream of unknown length.
    if head[:4] == _EBML and (start := head.find(_SEGMENT) + 4) > 4 and head[start : start + 1]:
        length = 9 - head[start].bit_length()
        unknown = (1 << 7 * length) - 1
        size = int.from_bytes(head[start : start + length]) & unknown
        return 0 if size == unknown else start + length + size
    declared = position = 0
    for _ in range(_MOST_BOXES if head[4:8] in _MP4_FIRST_BOXES else 0):
        file.seek(position)
        box = file.read(16)
        size = int.from_bytes(box[8:] if box[:4] == b"\0\0\0\1" else box[:4])
        if size < 8:
            break
        position += size
        if box[4:8] in (b"mdat", b"moov", b"moof"):  # Anything else may be a camera's trailer.
            declared = position
    return declared
