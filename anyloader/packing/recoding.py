"""What becomes of each image and video in a pack: tiled without loss, or smaller on request."""

import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import simplejpeg
from PIL import Image

from anyloader.core.errors import PipelineError, check_integer
from anyloader.core.trees import Sample
from anyloader.media.image import EncodedImage
from anyloader.media.jpeg.tiles import tiled
from anyloader.media.pixels import Pixels, as_pixels
from anyloader.media.video.file import VideoClip, VideoFile
from anyloader.media.video.frames import FrameFiles
from anyloader.packing.video_encoding import reencode
from anyloader.sources.tar.pack_members import AS_STORED, File, Frames

_DEFAULT_QUALITY = 90
# What tiles may add to the JPEGs of a chunk. With tar's headers, photos stay under 1.05 times.
_GROWTH = 0.031
_KINDS = {"JPEG": "jpg", "MPO": "jpg", "JPEG2000": "jp2"}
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
            raise ValueError("quality is from 1 to 100, and raw pixels have none.")

    def check(self, sample: Sample) -> None:
        """Refuse to store a film for each of its seconds, or to put annotations out of place."""
        if "keyframe" in sample and getattr(sample.get("video"), "shape", (0,))[0] > _LONGEST_CLIP:
            raise PipelineError(
                "Each sample holds a whole film around its keyframe. Choose its frames with "
                "map() before packing."
            )
        for name, value in sample.items() if self.max_side else ():
            is_mask = "mask" in name and len(getattr(value, "shape", ())) > 1
            if is_mask or any(word in name.lower() for word in _IN_PIXELS):
                raise PipelineError(
                    f"max_side would shrink the images but not {name!r}. Resize both with map() "
                    "and pack without max_side, or leave that field out with select()."
                )

    def size(self, height: int, width: int) -> tuple[int, int]:
        scale = min((self.max_side or np.inf) / max(height, width), 1)
        return max(round(height * scale), 1), max(round(width * scale), 1)


class Recoder:
    """Recodes the samples of one chunk, which share an allowance for growth."""

    def __init__(self, recoding: Recoding, jpegtran: str | None) -> None:
        self._recoding, self._jpegtran = recoding, jpegtran
        self._spare = 0.0

    def __call__(self, name: str, value: Any) -> Any:
        is_picture = name in ("image", "video") and getattr(value, "dtype", None) == np.uint8
        if isinstance(value, np.ndarray) and is_picture and value.ndim > 2 and value.shape[-1] == 3:
            value = as_pixels(value, name)
        if not isinstance(value, Pixels):
            return value
        source = value.source if value.is_untouched else None
        if isinstance(source, VideoClip) and np.array_equal(
            source.numbers, range(len(source.file))
        ):
            return self._video(source.file)
        if isinstance(source, FrameFiles):
            numbers = source.numbers.tolist()
            frames = [self(name, Pixels.of(source.open_frame(n))) for n in sorted(set(numbers))]
            return Frames(frames, {"numbers": numbers, "fps": str(source.fps)})
        if value.planar or value.dtype != np.uint8 or value.channels != 3 or "mask" in name:
            return self._stored(source) if isinstance(source, EncodedImage) else value.render()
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
        with Image.open(io.BytesIO(image.data)) as opened:
            kind = _KINDS.get(opened.format or "", str(opened.format).lower())
        data = self._tiled(image.data) if kind == "jpg" else image.data
        return File(f"{AS_STORED}.{kind}" if image.ignores_orientation else kind, data)

    def _tiled(self, data: bytes) -> bytes:
        self._spare += _GROWTH * len(data)
        recoded = tiled(data, self._spare, self._jpegtran)
        self._spare -= len(recoded) - len(data)
        return recoded

    def _video(self, file: VideoFile) -> File:
        recoding = self._recoding
        if recoding.raw:
            raise PipelineError("Videos cannot be packed raw. Use max_side for short GOPs.")
        if recoding.max_side or recoding.quality:
            quality = recoding.quality or _DEFAULT_QUALITY
            return File("mp4", reencode(file, recoding.size(*file.size), quality))
        file.verify()
        data = file.read_bytes()
        # Only a hint for other tools: the format is always read from the bytes.
        kind = {b"RIFF": "avi", b"\x1aE\xdf\xa3": "webm" if b"webm" in data[:64] else "mkv"}
        return File(kind.get(data[:4], "mp4"), data)
