"""Field kinds: what a field holds, which decides how it is decoded and how it is transformed."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, get_args

Kind = Literal["image", "video", "mask", "masks", "depth", "boxes", "keypoints", "per_box", "plain"]
KINDS: tuple[Kind, ...] = get_args(Kind)
Pairs = Sequence[Sequence[int]]
PICTURES = frozenset({"image", "video"})
# These have a value for each pixel of their picture, which must never be blended or rescaled.
PIXEL_MAPS = frozenset({"mask", "masks", "depth"})
COORDINATES = frozenset({"boxes", "keypoints"})
ANNOTATIONS = PIXEL_MAPS | COORDINATES

_IMPLIED: dict[object, Kind] = {kind: kind for kind in KINDS if kind != "per_box"}


def implied_kind(name: object) -> Kind | None:
    """The kind of an undeclared field. It has one only if its name is exactly that of a kind."""
    return _IMPLIED.get(name)


@dataclass(frozen=True, slots=True)
class FieldKinds:
    """The kinds of one sample's fields. A dot in a name reaches into a nested dict.

    Attributes:
        declared: What sources, transforms and `with_kinds` have said. "json.*" stands for every
            key inside the field "json".
        owners: For a field that does not go with the sample's main image, the picture that it
            goes with. Each of several views is its own, and owns its annotations.
        keypoint_pairs: The keypoints that are each other's left and right, if the source knows.
    """

    declared: Mapping[str, Kind] = field(default_factory=dict)
    owners: Mapping[str, str] = field(default_factory=dict)
    keypoint_pairs: Pairs | None = None

    def of(self, name: str) -> Kind | None:
        """The kind of a field, or None if neither a declaration nor its name gives one."""
        return self.declared.get(name) or _IMPLIED.get(name)

    def inside(self, parent: str, key: object) -> Kind | None:
        """The kind of one entry of a field that is a dict."""
        declared = self.declared
        whole = "plain" if declared.get(parent) == "plain" else declared.get(f"{parent}.*")
        return declared.get(f"{parent}.{key}") or whole or _IMPLIED.get(key)

    def declare(self, kinds: Mapping[str, Kind], owner: str | None = None) -> "FieldKinds":
        owners = self.owners if owner is None else {**self.owners, **dict.fromkeys(kinds, owner)}
        return FieldKinds({**self.declared, **kinds}, owners, self.keypoint_pairs)

    def shared(self) -> dict[str, Kind]:
        """The declarations of the fields that go with the main image."""
        return {name: kind for name, kind in self.declared.items() if name not in self.owners}

    def without(self, names: Collection[str]) -> "FieldKinds":
        """The kinds once these fields are gone, so that a later field may use their names."""
        return FieldKinds(
            {name: kind for name, kind in self.declared.items() if name not in names},
            {name: owner for name, owner in self.owners.items() if name not in names},
            self.keypoint_pairs,
        )

    def renamed(self, names: Mapping[str, str]) -> "FieldKinds":
        """The kinds after a rename.

        A field keeps its kind. But if its new name is that of a kind, it takes that one, unless it
        was declared plain.
        """
        declared = {
            renamed_field(name, names): kind
            for name, kind in self.declared.items()
            if name not in names
        }
        for old, new in names.items():
            kind = self.of(old)
            if kind == "plain" or (kind and new not in _IMPLIED):
                declared[new] = kind
            elif new in _IMPLIED:
                declared.pop(new, None)
        owners = {names.get(n, n): names.get(owner, owner) for n, owner in self.owners.items()}
        return FieldKinds(declared, owners, self.keypoint_pairs)


NO_KINDS = FieldKinds()


def renamed_field(name: str, names: Mapping[str, str]) -> str:
    """What a field is called after a renaming, also if it lies inside one that was renamed."""
    if name in names:
        return names[name]
    parent, dot, rest = name.partition(".")
    return names.get(parent, parent) + dot + rest
