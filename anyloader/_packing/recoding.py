"""What becomes of each image and video in a pack: tiled without loss, or smaller on request."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import simplejpeg

from anyloader._core.errors import PipelineError, check_integer
from anyloader._core.kinds import PICTURES, PIXEL_MAPS, FieldKinds, Kind
from anyloader._core.trees import Sample
from anyloader._media.image import EncodedImage
from anyloader._media.jpeg.tiles import tiled
from anyloader._media.pixels import Pixels, as_pixels
from anyloader._media.video.file import VideoClip
from anyloader._media.video.frames import FrameFiles
from anyloader._packing.video_encoding import is_smaller_as_file, reencode
from anyloader._sources.tar.pack_members import File, Frames
from anyloader.transforms._image.targets import Targets, annotations_of, main_picture

_DEFAULT_QUALITY = 90
# The share that tiles may add to a chunk's JPEGs. With tar's headers, photos grow by under 5%.
_GROWTH = 0.031
_LONGEST_CLIP = 1024
_IN_PIXELS = ("box", "keypoint", "segmentation", "polygon")


@dataclass(frozen=True)
class Recoding:
    """The choices that change what is stored."""

    max_side: int | None = None
    quality: int | None = None
    raw: bool = False

    def __post_init__(self) -> None:
        if self.max_side is not None:
            check_integer("max_side", self.max_side, 2)
        if self.quality is not None and (
            self.raw or check_integer("quality", self.quality, 1) > 100
        ):
            raise ValueError(
                "quality is from 1 to 100, and cannot be given together with raw=True."
            )

    def check(self, sample: Sample, kinds: FieldKinds) -> None:
        """Refuse a sample that holds a whole film, or annotations that `max_side` would not fit."""
        video = sample.get("video") if "keyframe" in sample else None
        if isinstance(video, Pixels | np.ndarray) and video.shape[0] > _LONGEST_CLIP:
            raise PipelineError(
                "Each sample holds a whole film around its keyframe. Choose its frames with "
                "map() before packing."
            )
        if not self.max_side or (main := main_picture(sample, kinds)) is None:
            return
        targets: Targets = {
            name: "image" for name, value in sample.items() if _is_picture(kinds.of(name), value)
        }
        size = as_pixels(sample[main], main).size
        unknown = (name for name in sample if kinds.of(name) is None)
        named = [name for name in unknown if any(word in name.lower() for word in _IN_PIXELS)]
        for name in (*annotations_of("max_side", targets, sample, kinds, size), *named):
            raise PipelineError(
                f"max_side would shrink the images but not {name!r}. Resize both with map() and "
                "pack without max_side, leave that field out with select(), or declare it "
                '"plain" with with_kinds() if it is not in pixels.'
            )

    def size(self, height: int, width: int) -> tuple[int, int]:
        scale = min((self.max_side or np.inf) / max(height, width), 1)
        return max(round(height * scale), 1), max(round(width * scale), 1)


def _is_picture(kind: Kind | None, value: Any) -> bool:
    """Whether it may lose detail. An undeclared image may be a mask, unless it is lossy already."""
    if kind is not None or not isinstance(value, Pixels):
        return kind in PICTURES
    if isinstance(value._source, EncodedImage):
        return value._source.data[:2] == b"\xff\xd8"
    return isinstance(value._source, VideoClip | FrameFiles)


class Recoder:
    """Recodes the samples of one chunk, which share an allowance for growth."""

    def __init__(self, recoding: Recoding, jpegtran: str | None) -> None:
        self._recoding, self._jpegtran = recoding, jpegtran
        self._spare = 0.0

    def __call__(self, kinds: FieldKinds, name: str, value: Any) -> Any:
        kind = kinds.of(name)
        is_picture = _is_picture(kind, value)
        is_bytes = isinstance(value, np.ndarray) and value.dtype == np.uint8
        if is_picture and is_bytes and value.ndim > 2 and value.shape[-1] == 3:
            value = as_pixels(value, name)
        if not isinstance(value, Pixels):
            return value
        source = value._source if value._is_untouched else None
        if isinstance(source, VideoClip) and (video := self._video(source)):
            return video
        if isinstance(source, FrameFiles):
            numbers = source.numbers.tolist()
            frames = [Pixels._of(source.open_frame(number)) for number in sorted(set(numbers))]
            frames = [self(FieldKinds({name: "image"}), name, frame) for frame in frames]
            return Frames(frames, {"numbers": numbers, "fps": str(source.fps)})
        if value._planar or value.dtype != np.uint8 or value.channels != 3 or not is_picture:
            # A file is read back as RGB unless the manifest knows its field's kind.
            is_file = isinstance(source, EncodedImage) and (source.is_rgb or kind in PIXEL_MAPS)
            is_raw = self._recoding.raw and kind is None
            return (
                self._stored(cast(EncodedImage, source))
                if is_file and not is_raw
                else value.render()
            )
        recoding = self._recoding
        size = recoding.size(*value.size)
        is_lossy = recoding.quality or size != value.size
        if isinstance(source, EncodedImage) and not is_lossy and not recoding.raw:
            return self._stored(source)
        pixels = value.resize(*size, "bicubic").render()
        if recoding.raw or pixels.ndim > 3 or not is_lossy:
            return pixels
        quality = recoding.quality or _DEFAULT_QUALITY
        return File(
            "jpg", self._tiled(simplejpeg.encode_jpeg(pixels, quality, colorsubsampling="420"))
        )

    def _stored(self, image: EncodedImage) -> File:
        image.verify()
        data = self._tiled(image.data) if image.extension == "jpg" else image.data
        return File(".".join([*image.choices, image.extension]), data)

    def _tiled(self, data: bytes) -> bytes:
        self._spare += _GROWTH * len(data)
        recoded = tiled(data, self._spare, self._jpegtran)
        self._spare -= len(recoded) - len(data)
        return recoded

    def _video(self, clip: VideoClip) -> File | Frames | None:
        """A video file for the clip, or None if its pixels are to be stored."""
        recoding, file = self._recoding, clip.file
        is_whole = np.array_equal(clip.numbers, range(len(file)))
        if recoding.raw and is_whole:
            raise PipelineError(
                "Videos cannot be packed raw. To make clips quicker to decode, pass max_side or "
                "quality, which add a keyframe every 8 frames."
            )
        if recoding.raw:
            return None
        if recoding.max_side or recoding.quality:
            if (np.diff(clip.numbers) != 1).any():
                return None
            quality = recoding.quality or _DEFAULT_QUALITY
            return File("mp4", reencode(clip, recoding.size(*file.size), quality))
        if not is_whole and not is_smaller_as_file(clip):
            return None
        file.verify()
        data = file.read_bytes()
        # Only a hint for other tools: the format is always read from the bytes.
        kind = {b"RIFF": "avi", b"\x1aE\xdf\xa3": "webm" if b"webm" in data[:64] else "mkv"}
        stored = File(kind.get(data[:4], "mp4"), data)
        return stored if is_whole else Frames([stored], {"numbers": clip.numbers.tolist()})
