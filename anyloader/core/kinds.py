"""Field kinds: what a field holds, which decides how it is decoded and how it is transformed."""

from typing import Literal, get_args

Kind = Literal["image", "video", "mask", "masks", "depth", "boxes", "keypoints", "plain"]
KINDS: tuple[Kind, ...] = get_args(Kind)
PICTURES = frozenset({"image", "video"})
# These have a value for each pixel of their picture, which must never be blended or rescaled.
PIXEL_MAPS = frozenset({"mask", "masks", "depth"})
COORDINATES = frozenset({"boxes", "keypoints"})
ANNOTATIONS = PIXEL_MAPS | COORDINATES

_IMPLIED: dict[object, Kind] = {kind: kind for kind in KINDS}


def implied_kind(name: object) -> Kind | None:
    """The kind of a field that nothing declares: only a kind's exact name implies it."""
    return _IMPLIED.get(name)
