"""Which fields of a sample an image transform acts on, and as what kind."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from anyloader._core.errors import PipelineError
from anyloader._core.kinds import ANNOTATIONS, COORDINATES, PICTURES, PIXEL_MAPS, FieldKinds, Kind
from anyloader._core.trees import PLAIN_TYPES, Sample, is_flat_list
from anyloader._media.pixels import Pixels, as_pixels
from anyloader.transforms._base import Names, require_field

HeightWidth = tuple[int, int]
Targets = dict[str, Kind]
# Other libraries' names for boxes. They come in several formats, so none implies a kind.
_BOX_NAMES = frozenset({"bbox", "bboxes", "box", "bounding_boxes", "gt_bboxes", "gt_boxes"})


def main_picture(sample: Sample, kinds: FieldKinds) -> str | None:
    """The field that a sample's annotations describe: "image", "video" or the first declared so."""
    for name in ("image", "video"):
        if name in sample and kinds.of(name) in PICTURES:
            return name
    shared = (name for name in sample if name not in kinds.owners)
    return next((name for name in shared if kinds.of(name) in PICTURES), None)


def named_targets(
    user: str, names: Names, sample: Sample, kinds: FieldKinds, moves: bool
) -> Targets:
    """The fields that the transform `user` is pointed at, with those that hold pixels first.

    Without `names`, these are the main picture and any other that is declared like it.
    """
    main = main_picture(sample, kinds)
    if names is None:
        targets: Targets = {main or "image": "image"}
        if kinds.declared and main and main not in kinds.owners:
            alike = (name for name in sample if kinds.of(name) == kinds.of(main))
            targets |= {name: "image" for name in alike if name not in kinds.owners}
        return targets
    targets = {}
    for name in names:
        value, kind = require_field(sample, name, user), kinds.of(name)
        if kind is None and "." in name and name not in sample:
            kind = kinds.inside(*name.rsplit(".", 1))
        if kind is None and targets:
            lead = require_field(sample, next(iter(targets)), user)
            kind = _kind_beside(user, name, value, as_pixels(lead, user).size, moves)
        elif kind is None and moves and main and _has_one_channel(value):
            raise _undecided(user, name)
        targets[name] = "image" if kind is None or kind == "plain" else kind
    return dict(sorted(targets.items(), key=lambda item: item[1] not in PICTURES))


def _kind_beside(user: str, name: str, value: Any, size: HeightWidth, moves: bool) -> Kind:
    """The kind of an undeclared field that is listed after a picture of this size."""
    if not isinstance(value, np.ndarray | Pixels):
        return "boxes" if isinstance(value, list | tuple) else "image"
    if value.shape != size and (value.shape[1:] == (4,) or value.shape == (0,)):
        return "boxes"
    is_stack = moves and value.shape[1:] == size and value.shape[:2] != size
    if not is_stack and not _has_one_channel(value):
        return "image"
    if value.dtype.kind in "biu" and (moves or value.dtype != np.uint8):
        return "masks" if is_stack else "mask"
    if value.dtype.kind == "f" and not moves:
        return "image"
    raise _undecided(user, name)


def _has_one_channel(value: Any) -> bool:
    is_array = isinstance(value, np.ndarray | Pixels)
    return is_array and (len(value.shape) == 2 or value.shape[-1:] == (1,))


def _undecided(user: str, name: str) -> PipelineError:
    return PipelineError(
        f"{user} cannot tell whether {name!r} is a grey image, whose values it may change, or a "
        f'map whose values must stay. Say which with data.with_kinds({{"{name}": "image"}}), or '
        'with "mask" or "depth".'
    )


def annotations_of(
    user: str, targets: Targets, sample: Sample, kinds: FieldKinds, size: HeightWidth | None
) -> Targets:
    """The other fields that move when `targets` do.

    An undeclared array with their height and width, if `size` gives those, is an error.
    """
    found: Targets = {}
    if not any(kind in PICTURES for kind in targets.values()):
        return found
    for name, kind, value in array_fields(sample, kinds):
        if name in targets:
            continue
        if kind is None and size and _has_size(value, size):
            raise PipelineError(
                f"{user} moves the image, and {name!r} has the same height and width. Say what it "
                f'is with data.with_kinds({{"{name}": "mask"}}), or "masks", "depth" or "image". '
                'With "plain", it moves only when a transform\'s field= names it.'
            )
        if kind is None and size and _may_be_boxes(name, value):
            raise PipelineError(
                f"{user} moves the image, and {name!r} may hold its boxes. If they are x1, y1, x2, "
                f'y2 in pixels, declare data.with_kinds({{"{name}": "boxes"}}). Convert any other '
                'format first, or declare them "plain" to leave them as they are.'
            )
        if kind in ANNOTATIONS and (kind in COORDINATES or _may_be_map(value)):
            owner = kinds.owners.get(name) or main_picture(sample, kinds)
            if owner is None or owner in targets:
                found[name] = kind
        elif kind in PIXEL_MAPS and isinstance(value, str) and name in kinds.declared:
            found[name] = kind  # A path that nothing opened, which `as_map` refuses.
    return found


def array_fields(
    fields: Mapping[str, Any], kinds: FieldKinds, parent: str | None = None
) -> Iterator[tuple[str, Kind | None, Any]]:
    """The name, kind and value of each field that is more than a number, nested ones too."""
    for key, value in fields.items():
        if value is None or isinstance(value, int | float | np.generic):
            continue
        name = key if parent is None else f"{parent}.{key}"
        kind = kinds.of(name) if parent is None else kinds.inside(parent, key)
        if isinstance(value, dict) and kind not in ANNOTATIONS:
            yield from array_fields(value, kinds, name)
        else:
            yield name, kind, value


def _has_size(value: Any, size: HeightWidth) -> bool:
    if isinstance(value, list | tuple) and value:
        value = value[0]
    if not isinstance(value, np.ndarray | Pixels):
        return False
    return size in (value.shape[:2], value.shape[-2:], value.shape[-3:-1])


def _may_be_boxes(name: str, value: Any) -> bool:
    is_named = name.rpartition(".")[2] in _BOX_NAMES and isinstance(value, np.ndarray | list)
    return is_named and _may_be_map(value) and any(np.shape(row) == (4,) for row in value[:1])


def _may_be_map(value: Any) -> bool:
    """Whether it could be a map of pixels. A string, or a row such as a mask of tokens, cannot."""
    if isinstance(value, np.ndarray):
        return value.ndim > 1
    return not isinstance(value, str) and not is_flat_list(value)


def check_fill(user: object, fill: int, mask: Pixels) -> int:
    """Return `fill` if the mask's dtype can hold it. In a boolean mask, 255 would become true."""
    if mask.dtype.kind != "f" and np.array(fill).astype(mask.dtype) != fill:
        raise PipelineError(
            f"{user} cannot fill a mask of {mask.dtype} with {fill}. Choose another mask_fill, or "
            'widen the mask first, as with map(lambda mask: mask.astype("int16"), field="mask").'
        )
    return fill


def as_map(user: str, name: str, value: Any, kind: Kind, size: HeightWidth | None) -> Pixels:
    """A mask, a stack of masks or a depth map as `Pixels`. `size` is that of its picture."""
    if isinstance(value, Pixels):
        return value._as_kind(kind)
    if isinstance(value, list | tuple) and value:
        layers = [each.render() if isinstance(each, Pixels) else each for each in value]
        value = np.array(layers) if len({np.shape(each) for each in layers}) == 1 else value
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biuf" or value.ndim < 2:
        shown = repr(value) if type(value) in PLAIN_TYPES else f"a {type(value).__name__}"
        raise PipelineError(
            f"{user} must move {name!r} with the image, but it holds {shown:.60} and no array of "
            f'pixels. Turn it into one first, or declare data.with_kinds({{"{name}": "plain"}}).'
        )
    if value.ndim != 3:
        return as_pixels(value, f"{user} on {name!r}")
    fits = value.shape[1:] == size, value.shape[:2] == size
    is_stack = (
        fits[0] if fits[0] != fits[1] else kind == "masks" or (not size and value.shape[2] > 4)
    )
    return Pixels.from_array(value, flat=is_stack)
