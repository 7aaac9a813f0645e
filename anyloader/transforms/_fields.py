"""Transforms that choose and rename fields, and that declare their kinds."""

from collections.abc import Mapping
from dataclasses import dataclass

from anyloader._core.errors import PipelineError
from anyloader._core.kinds import Kind
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample
from anyloader._media.conversion import decode_by_kind
from anyloader.transforms._base import Effects, Transform, require_field


@dataclass(frozen=True)
class Select(Transform):
    fields: tuple[str, ...]
    _columnar = True

    def effects(self) -> Effects:
        return Effects((), (), draws=False, keeps=self.fields, is_linear=True)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        if (kinds := rng.context.kinds).declared:
            rng.context.kinds = kinds.without(sample.keys() - self.fields)
        return {name: require_field(sample, name, "select") for name in self.fields}


@dataclass(frozen=True)
class Rename(Transform):
    names: dict[str, str]
    _columnar = True

    def effects(self) -> Effects:
        return Effects((), (), draws=False, renames=self.names, is_linear=True)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        for old in self.names.keys() - sample.keys():
            require_field(dict.fromkeys(sample), old, "rename")
        renamed = {self.names.get(name, name): value for name, value in sample.items()}
        if len(renamed) < len(sample):
            raise PipelineError(
                f"rename({self.names}) gives two of the fields {list(sample)} one name. "
                "Choose another, or leave one of them out with select()."
            )
        rng.context.kinds = kinds = rng.context.kinds.renamed(self.names)
        return decode_by_kind(renamed, kinds)


@dataclass(frozen=True, repr=False)
class DeclareKinds(Transform):
    kinds: Mapping[str, Kind]
    _columnar = True

    def effects(self) -> Effects:
        return Effects((), (), draws=False, is_linear=True)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        for name in self.kinds:
            require_field(sample, name, "with_kinds")
        rng.context.kinds = kinds = rng.context.kinds.declare(self.kinds)
        return decode_by_kind(sample, kinds)

    def __repr__(self) -> str:
        return f"with_kinds({dict(self.kinds)})"
