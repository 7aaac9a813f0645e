"""How a dataset reads its source: through which cache, and with which kinds of field."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from anyloader._core import stopwatch
from anyloader._core.kinds import FieldKinds, Kind
from anyloader._core.trees import Sample, map_leaves
from anyloader._dataset.source import Source
from anyloader._media.conversion import decode_by_kind
from anyloader._media.image_cache import ImageCache
from anyloader._media.pixels import Pixels


@dataclass(frozen=True)
class Reader:
    kinds: Mapping[str, Kind] = field(default_factory=dict)  # From `with_kinds`.
    cache: ImageCache | None = None

    def read(self, source: Source, index: int, kinds: FieldKinds) -> Sample:
        stage = stopwatch.enter(stopwatch.READ)
        cache = self.cache
        sample = source[index] if cache is None else source.read_cached(index, cache)
        if self.kinds or source.runs_user_code:
            sample = decode_by_kind(sample, kinds)
        if cache is not None:
            sample = map_leaves(lambda _, leaf: _through(cache, leaf), sample)
        stopwatch.enter(stage)
        return sample


def _through(cache: ImageCache, leaf: object) -> object:
    if not isinstance(leaf, Pixels) or not leaf.is_untouched:
        return leaf
    source = leaf.source.through(cache)
    return leaf if source is leaf.source else Pixels.of(source, leaf.flat)
