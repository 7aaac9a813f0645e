"""Encoding a video anew, so that any of its frames is only a few from a keyframe."""

import io
import math

from anyloader._core.errors import needs_extra
from anyloader._media.pixel_source import Box
from anyloader._media.pixels import Pixels
from anyloader._media.video.file import VideoClip

_GOP = 8
_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's numbers for what it converts RGB to by default.


def is_smaller_as_file(clip: VideoClip) -> bool:
    """Whether the whole video takes fewer bytes than the pixels of this part of it."""
    return clip.file.extent[1] <= math.prod(clip.shape)


def reencode(clip: VideoClip, size: tuple[int, int], quality: int) -> bytes:
    """An upright H.264 MP4 of about `size`, with consecutive frames at the same intervals."""
    with needs_extra("video"):
        import av

    file, timeline, numbers = clip.file, clip.file.timeline, clip.numbers.tolist()
    whole = Box(0, 0, *file.size)
    frames = (
        file.frames()
        if len(numbers) == len(file)
        else (file.read([each], whole, numbers[at + 1 :])[0] for at, each in enumerate(numbers))
    )
    times = timeline.ticks[numbers] - timeline.ticks[numbers[0]]
    height, width = (max(side // 2 * 2, 2) for side in size)  # As 4:2:0 needs.
    options = {"crf": str(round(51 - quality / 3)), "preset": "veryfast", "tune": "fastdecode"}
    with av.open(out := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=timeline.rate, options=options)
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height, width, "yuv420p"
        stream.time_base = codec.time_base = timeline.tick
        codec.gop_size, codec.max_b_frames, codec.thread_count = _GOP, 0, 1
        codec.colorspace, codec.color_range = _BT601, _LIMITED_RANGE
        for ticks, rgb in zip(times.tolist(), frames, strict=True):
            small = Pixels.from_array(rgb).resize(height, width, "bicubic").render()
            frame = av.VideoFrame.from_ndarray(small, format="rgb24")
            frame.pts, frame.time_base = ticks, timeline.tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return out.getvalue()
