"""Encoding a video anew, so that any of its frames is only a few from a keyframe."""

import io

from anyloader.core.errors import needs_extra
from anyloader.media.pixels import Pixels
from anyloader.media.video.file import VideoFile

_GOP = 8
_BT601, _LIMITED_RANGE = 6, 1  # FFmpeg's numbers for what it converts RGB to by default.


def reencode(file: VideoFile, size: tuple[int, int], quality: int) -> bytes:
    """An upright H.264 MP4 of about `size`, with the same frames at the same times."""
    with needs_extra("video"):
        import av

    timeline = file.timeline
    height, width = (max(side // 2 * 2, 2) for side in size)  # As 4:2:0 needs.
    options = {"crf": str(round(51 - quality / 3)), "preset": "veryfast", "tune": "fastdecode"}
    with av.open(out := io.BytesIO(), "w", format="mp4") as container:
        stream = container.add_stream("libx264", rate=timeline.rate, options=options)
        codec = stream.codec_context
        codec.height, codec.width, codec.pix_fmt = height, width, "yuv420p"
        stream.time_base = codec.time_base = timeline.tick
        codec.gop_size, codec.max_b_frames, codec.thread_count = _GOP, 0, 1
        codec.colorspace, codec.color_range = _BT601, _LIMITED_RANGE
        for ticks, rgb in zip(timeline.ticks.tolist(), file.frames(), strict=True):
            small = Pixels.from_array(rgb).resize(height, width, "bicubic").render()
            frame = av.VideoFrame.from_ndarray(small, format="rgb24")
            frame.pts, frame.time_base = ticks, timeline.tick
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return out.getvalue()
