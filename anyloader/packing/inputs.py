"""What went into a pack, as a hash of each sample before it was recoded.

It is taken from the samples themselves. So it covers the files, the source's options and every
transform, users' own functions included, none of which has to be described or trusted.
"""

from typing import Any

from xxhash import xxh3_128_digest

from anyloader.core.digest import fingerprint
from anyloader.core.kinds import FieldKinds
from anyloader.core.trees import Sample
from anyloader.media.image import EncodedImage
from anyloader.media.pixels import Pixels, PixelSource
from anyloader.media.video.file import VideoClip
from anyloader.media.video.frames import FrameFiles
from anyloader.packing.video_encoding import is_smaller_as_file
from anyloader.sources.tar.pack_members import to_members


def input_hash(sample: Sample, kinds: FieldKinds) -> bytes:
    """16 bytes that change with anything in the sample. Image files are read, and not decoded."""
    members = to_members(sample, lambda _, value: _described(value))
    return bytes.fromhex(fingerprint((list(sample), members, dict(kinds.shared()))))


def _described(value: Any) -> Any:
    if not isinstance(value, Pixels):
        return value
    pending = value.resized, value.window, value.flipped, value.affine, value.planar, value.flat
    return fingerprint((pending, _stored(value.source) or value.render()))


def _stored(source: PixelSource) -> tuple[Any, ...] | None:
    """All that decides its pixels, or None if only decoding can tell."""
    if isinstance(source, EncodedImage):
        return xxh3_128_digest(source.data), source.shape, source.is_rgb, source.choices
    if isinstance(source, FrameFiles):
        numbers = source.numbers.tolist()
        frames = [_described(Pixels.of(source.open_frame(each))) for each in sorted(set(numbers))]
        return numbers, frames, str(source.fps)
    if isinstance(source, VideoClip) and (
        len(source.numbers) == len(source.file) or is_smaller_as_file(source)
    ):
        return xxh3_128_digest(source.file.read_bytes()), source.numbers
    return None
