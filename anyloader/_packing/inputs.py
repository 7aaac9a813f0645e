"""What went into a pack, as a hash of each sample before it was recoded.

It is taken from the samples themselves. So it covers the files, the source's options and every
transform, users' own functions included, none of which has to be described or trusted.
"""

from collections.abc import Mapping
from typing import Any

from xxhash import xxh3_128_digest

from anyloader._core.digest import fingerprint
from anyloader._core.kinds import FieldKinds, Kind, implied_kind
from anyloader._core.trees import Record, Sample
from anyloader._media.image import EncodedImage
from anyloader._media.pixel_source import PixelSource
from anyloader._media.pixels import Pixels
from anyloader._media.video.file import VideoClip
from anyloader._media.video.frames import FrameFiles
from anyloader._packing.video_encoding import is_smaller_as_file
from anyloader._sources.tar.pack_members import to_members
from anyloader._sources.tar.pack_reader import Pack


def input_hash(sample: Sample, kinds: FieldKinds) -> bytes:
    """16 bytes that change with anything in the sample. Image files are read, and not decoded."""
    members = to_members(sample, lambda _, value: _described(value))
    return bytes.fromhex(fingerprint((list(sample), members, dict(kinds.shared()))))


def is_stored(pack: Pack, index: int, members: dict[str, bytes], kinds: FieldKinds) -> bool:
    """Whether `pack` has the values of these members for the source's sample `index`.

    Images are decoded for this, since one JPEG can be tiled in several ways.
    """
    if (row := pack.row_of(index)) is None or _told(kinds.shared()) != _told(pack.kinds):
        return False
    if members == pack.members(row):
        return True
    samples = pack.sample_of(members, row), pack[row]
    new, old = (to_members(each, lambda _, value: _decoded(value)) for each in samples)
    return new == old


def _told(kinds: Mapping[str, Kind]) -> dict[str, Kind]:
    """The declarations that change what a transform does to a field."""
    return {name: kind for name, kind in kinds.items() if kind != (implied_kind(name) or "plain")}


def _decoded(value: Any) -> Any:
    if isinstance(value, Record):  # Version 1 stored these as plain dicts.
        return dict(value)
    if not isinstance(value, Pixels) or isinstance(source := value._source, VideoClip):
        return _described(value)
    if isinstance(source, FrameFiles):
        frames = (Pixels._of(source.open_frame(each)).render() for each in source.numbers.tolist())
        return [*map(fingerprint, frames), str(source.fps)]
    return value.render()


def _described(value: Any) -> Any:
    if not isinstance(value, Pixels):
        return value
    pending = (
        value._resized,
        value._window,
        value._flipped,
        value._affine,
        value._planar,
        value._flat,
    )
    return fingerprint((pending, _stored(value._source) or value.render()))


def _stored(source: PixelSource) -> tuple[Any, ...] | None:
    """The bytes and choices that decide its pixels, or None if it has to be decoded."""
    if isinstance(source, EncodedImage):
        return xxh3_128_digest(source.data), source.shape, source.is_rgb, source.choices
    if isinstance(source, FrameFiles):
        numbers = source.numbers.tolist()
        frames = [_described(Pixels._of(source.open_frame(each))) for each in sorted(set(numbers))]
        return numbers, frames, str(source.fps)
    if isinstance(source, VideoClip) and (
        len(source.numbers) == len(source.file) or is_smaller_as_file(source)
    ):
        return xxh3_128_digest(source.file.read_bytes()), source.numbers
    return None
