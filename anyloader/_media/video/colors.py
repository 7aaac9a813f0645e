"""Turning decoded frames into 8-bit RGB, and only the part of them that is wanted."""

import re
from typing import Any

import numpy as np

from anyloader._media.pixel_source import Box
from anyloader._media.video.container import av

_PQ, _HLG = 16, 18  # FFmpeg's numbers for the two transfer functions of HDR video.
# A part of a frame converts to the same pixels as the whole, on two conditions. It must be cut on
# this grid, and it must have this margin, since colour is interpolated between neighbours.
_GRID, _MARGIN = 16, 4
_CUTTABLE = re.compile("yuvj?4(20|22|44)p")
_LEAST_SAVING = 100_000  # Cutting a frame takes about as long as converting this many pixels.


class RgbConverter:
    """Converts the frames of one video, whose first frame has this height and width."""

    def __init__(self, height: int, width: int) -> None:
        self._height, self._width = height, width
        self._reformatter = av.video.reformatter.VideoReformatter()
        self._cutter: tuple[object, Any] | None = None

    def __call__(self, frame: Any, box: Box) -> np.ndarray:
        """uint8 (H, W, 3) under `box`, by the frame's own colour matrix and range."""
        part = self._part_around(frame, box)
        if part is None:  # A stream may change its size midway, so this may also resize.
            part = Box(0, 0, self._height, self._width)
        else:
            frame = self._cut(frame, part)
        is_hdr = frame.color_trc in (_PQ, _HLG)
        rgb = self._reformatter.reformat(
            frame,
            part.width,
            part.height,
            "rgb48le" if is_hdr else "rgb24",
            src_color_range=frame.color_range,
            threads=1,
        )
        inner = Box(box.top - part.top, box.left - part.left, box.height, box.width)
        pixels = inner.cut(rgb.to_ndarray())
        if not is_hdr:
            return pixels
        from anyloader._media.video.tone_mapping import tone_map

        return tone_map(pixels, frame.color_trc == _HLG, frame.color_primaries)

    def _part_around(self, frame: Any, box: Box) -> Box | None:
        """The part of the frame to convert for `box`, or None for all of it."""
        height, width = self._height, self._width
        if (frame.height, frame.width) != (height, width) or height % 4 or width % 4:
            return None
        top, bottom = _span(box.top, box.height, height)
        left, right = _span(box.left, box.width, width)
        part = Box(top, left, bottom - top, right - left)
        is_worth_it = height * width - part.height * part.width >= _LEAST_SAVING
        return part if is_worth_it and _CUTTABLE.match(frame.format.name) else None

    def _cut(self, frame: Any, part: Box) -> Any:
        """A part of the frame as a new one, since cropping it in place would affect others."""
        form = part, frame.format.name, frame.colorspace, frame.color_range
        if self._cutter is None or self._cutter[0] != form:
            graph = av.filter.Graph()  # type: ignore[attr-defined]
            graph.threads = 1
            source = (
                f"video_size={frame.width}x{frame.height}:pix_fmt={frame.format.name}:"
                f"time_base=1/1:colorspace={frame.colorspace}:range={frame.color_range}"
            )
            crop = graph.add("crop", f"{part.width}:{part.height}:{part.left}:{part.top}")
            graph.link_nodes(graph.add("buffer", source), crop, graph.add("buffersink")).configure()
            self._cutter = form, graph
        self._cutter[1].push(frame)
        return self._cutter[1].pull()


def _span(first: int, count: int, length: int) -> tuple[int, int]:
    """Where to cut an axis around `count` pixels from `first`."""
    start = max(first - _MARGIN, 0) // _GRID * _GRID
    return start, min(-(-(first + count + _MARGIN) // _GRID) * _GRID, length)
