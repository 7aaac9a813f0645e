"""A pack as a dataset. `al.webdataset` comes here when it finds a manifest."""

import os
from bisect import bisect_left, bisect_right
from fractions import Fraction
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

from anyloader import _storage as storage
from anyloader._core.digest import digest
from anyloader._core.errors import BadSampleError, Origin, PipelineError, bad_sample
from anyloader._core.kinds import PIXEL_MAPS, FieldKinds
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._media.conversion import decode_by_kind
from anyloader._media.image import EncodedImage
from anyloader._media.pixels import Pixels, as_pixels
from anyloader._media.video.file import VideoClip, open_video
from anyloader._media.video.frames import FrameFiles
from anyloader._sources.tar.fields import DECODING_ERRORS
from anyloader._sources.tar.pack_manifest import Manifest
from anyloader._sources.tar.pack_members import (
    IMAGE_KINDS,
    VIDEO_KINDS,
    from_json,
    from_npy,
    parse_extension,
)
from anyloader._sources.tar.shards import TarShards
from anyloader._storage.local import check_unchanged
from anyloader._storage.mapping import MappedFile
from anyloader._storage.retries import changed

_MAPPED_SHARDS = 256
_DAMAGE = (*DECODING_ERRORS, TypeError, LookupError, ArithmeticError)


class Pack(TarShards, BuiltInSource):
    is_stamped = True

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.manifest = manifest = Manifest.read(folder)
        if not manifest.complete:
            raise ValueError(
                f"{folder} holds only {manifest.samples:,} of {manifest.source_samples:,} samples, "
                "because packing did not finish. Run the same command again to continue it."
            )
        super().__init__(storage.join(folder, shard["name"]) for shard in manifest.shards)
        for shard, start, stop in zip(manifest.shards, self.starts, self.starts[1:], strict=False):
            if stop - start != shard["samples"]:
                raise ValueError(
                    f"{storage.join(folder, shard['name'])} has {stop - start:,} samples, and was "
                    f"packed with {shard['samples']:,}. Copy or pack it again."
                )
        self.classes, self.kinds = manifest.classes, manifest.kinds
        self.keypoint_pairs, self.category_ids = manifest.keypoint_pairs, manifest.category_ids
        self._field_kinds = FieldKinds(manifest.kinds)
        self._has_maps = bool(manifest.kinds or PIXEL_MAPS.intersection(manifest.fields))
        self._mapped = bool(manifest.settings.get("raw")) and not storage.is_remote(folder)

    def __repr__(self) -> str:
        return f"webdataset({self.folder!r})"

    def __getitem__(self, index: int) -> Sample:
        return self.sample_of(self._map(index) if self._mapped else self.members(index), index)

    def sample_of(self, members: dict[str, Any], index: int) -> Sample:
        """The sample that these members hold. An error names it as the one at `index`."""

        def member(extension: str) -> Any:
            return _open(members[extension], extension, Origin(self.locate, index, extension))

        try:
            sample = from_json(bytes(members["json"]), member, _clip) if "json" in members else {}
            for extension in members:
                if (name := parse_extension(extension)[0]) is not None:
                    sample[name] = member(extension)
        except (BadSampleError, PipelineError):
            raise
        except _DAMAGE as error:
            raise bad_sample(self.locate(index), f"it is damaged ({error!r:.200})") from error
        if self._has_maps:
            sample = decode_by_kind(sample, self._field_kinds)
        return {name: sample.pop(name) for name in self.manifest.fields if name in sample} | sample

    def row_of(self, index: int) -> int | None:
        """Where the source's sample `index` lies in the pack, or None if it was left out."""
        skipped, place = self.manifest.skipped, itemgetter("index")
        before = bisect_left(skipped, index, key=place)
        return None if bisect_right(skipped, index, key=place) > before else index - before

    def _map(self, index: int) -> dict[str, memoryview]:
        location, version, rows, _ = self._find(index, None)
        try:
            shard = _mapping(location, version)
            check_unchanged(location, os.stat(location), version)
        except FileNotFoundError:
            raise changed(location) from None
        return {name: shard[offset : offset + size] for name, (offset, size, _) in rows}

    def identity(self) -> str:
        """That of the packed dataset, so that a run can move to the pack in mid-epoch."""
        skipped = [each["index"] for each in self.manifest.skipped]
        return f"pack:{digest(self.manifest.source, skipped)}" if skipped else self.manifest.source


def _open(data: Any, extension: str, origin: object) -> Any:
    _, kind, decoding = parse_extension(extension)
    if kind == "npy":
        return from_npy(data)
    data = bytes(data)
    if kind in IMAGE_KINDS:
        return EncodedImage(data, origin, decoding).pixels()
    if kind in VIDEO_KINDS:
        return open_video(data, str(origin))
    if kind == "txt":
        return data.decode(errors="surrogatepass")
    return int(data) if kind == "cls" else data


def _clip(frames: list[Any], details: dict[str, Any]) -> Pixels:
    frames = [as_pixels(each, "a frame") for each in frames]
    if isinstance(video := frames[0]._source, VideoClip):
        return Pixels._of(video.take(details["numbers"], []))
    images: dict[int, Any] = dict(
        zip(sorted(set(details["numbers"])), (each._source for each in frames), strict=True)
    )
    numbers, fps = np.array(details["numbers"]), Fraction(details["fps"])
    return Pixels._of(FrameFiles(images.__getitem__, numbers, frames[0].size, fps))


@lru_cache(maxsize=_MAPPED_SHARDS)
def _mapping(location: str, version: object) -> memoryview:
    return np.asarray(MappedFile(location, pin=False)).data


def open_pack(location: str) -> Dataset:
    return Dataset(Pack(location))
