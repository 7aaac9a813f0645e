"""`Patchify`: an image at its own aspect ratio, as a sequence of patches."""

import math
from dataclasses import KW_ONLY, dataclass
from functools import lru_cache
from typing import Any

import numpy as np

from anyloader._core.errors import PipelineError, check_choice, check_integer
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample, remove_field
from anyloader._media.derived import Derived
from anyloader._media.pixel_source import Box
from anyloader._media.pixels import FILTER_RADIUS, Pixels, as_pixels
from anyloader.transforms._base import Effects, Transform, require_field
from anyloader.transforms._image.lists import as_several, map_items

PATCH_FIELDS = ("patches", "patch_positions", "patch_mask", "grid", "image_tokens")


@dataclass(frozen=True)
class Patchify(Transform):
    """Resize an image, at its own aspect ratio, to fit `max_patches`, and cut it into patches.

    The size is the one that SigLIP 2's NaFlex processor chooses. It follows from the file's
    header, so nothing is decoded until the batch is made. Put `Normalize` before it.

    | Result | Shape | Holds |
    |---|---|---|
    | `patches` | (max_patches, patch_size² x C) | Each patch as (height, width, C), then zeros |
    | `patch_positions` | (max_patches, 2) | The int64 row and column of each patch |
    | `patch_mask` | (max_patches,) | int64, 1 on the image's own patches |
    | `grid` | (2,) | The int64 number of rows and of columns |
    | `image_tokens` | () | The number of patches over `merge`², which `Chat` reads |

    A list of images gives a list of each.

    Args:
        patch_size: The side of a patch, in pixels.
        max_patches: The most patches that an image may have.
        merge: The side of the squares of patches that the model merges into one token, such as 2
            for Qwen-VL. The grid is a multiple of it, and each square's patches come together.
        upscale: False keeps a small image at its own size, rounded up to whole patches.
        interpolation: "bilinear", "bicubic" or "nearest".
        field: The field of the image, which is removed.

    Examples:
        >>> sample = T.Patchify(patch_size=16, max_patches=12)({"image": image})
        >>> sample["patches"].shape, sample["grid"].tolist()
        ((12, 768), [3, 4])
    """

    patch_size: int
    max_patches: int
    _: KW_ONLY
    merge: int = 1
    upscale: bool = True
    interpolation: str = "bilinear"
    field: str = "image"

    def __post_init__(self) -> None:
        check_integer("patch_size", self.patch_size, 1)
        check_integer("max_patches", self.max_patches, check_integer("merge", self.merge, 1) ** 2)
        check_choice("interpolation", self.interpolation, FILTER_RADIUS)

    def effects(self) -> Effects:
        writes = (self.field, *PATCH_FIELDS)
        return Effects((self.field,), writes, draws=False, follows=frozenset({"packing"}))

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        value, context = require_field(sample, self.field, self), rng.context
        remove_field(sample, self.field)
        if taken := sample.keys() & PATCH_FIELDS:
            raise PipelineError(f"Patchify would overwrite the field {min(taken)!r}. Rename it.")
        context.kinds = context.kinds.declare(dict.fromkeys(PATCH_FIELDS, "plain"))
        if not isinstance(value, list):
            return sample | self._cut(value, pads=not context.packs("patches"))
        cut = map_items(self._cut, as_several(value, self.field))
        for name in PATCH_FIELDS:
            sample[name] = cut.like(each[name] for each in cut)
            sample[name].blank = cut.blank and cut.blank[name]
        return sample

    def _restore(self, sample: Sample) -> Sample:
        def whole(patches: np.ndarray, positions: np.ndarray, grid: np.ndarray) -> np.ndarray:
            (rows, columns), side = grid.tolist(), self.patch_size
            order = np.lexsort(positions[: rows * columns].T[::-1])
            squares = patches[order].reshape(rows, columns, side, side, -1)
            return squares.swapaxes(1, 2).reshape(rows * side, columns * side, -1)

        if not sample.keys() >= set(names := ("patches", "patch_positions", "grid")):
            return sample
        images = list(map(whole, *(as_several(sample[name], name) for name in names)))
        return {n: v for n, v in sample.items() if n not in PATCH_FIELDS} | {self.field: images}

    def _cut(self, value: Any, pads: bool = True) -> Sample:
        image = as_pixels(value, f"Patchify on {self.field!r}")._as_kind("image")
        if image._planar or len(image._source.shape) > 3:
            raise PipelineError(
                f"Patchify takes images of (H, W, C), not {image.shape}. Leave out ChannelsFirst."
            )
        side, merge = self.patch_size * self.merge, self.merge
        rows, columns = _grid(*image.size, side, self.max_patches // merge**2, self.upscale)
        plain = image._normalize(None)
        # Without this, a second resize would decode the image now.
        if plain._resized or plain._flipped:
            plain = Derived(plain).pixels()
        resized = plain.resize(rows * side, columns * side, self.interpolation)
        count = rows * columns * merge**2
        length = self.max_patches if pads else count
        places = np.moveaxis(np.indices((rows * merge, columns * merge)), 0, -1)
        positions = np.zeros((length, 2), np.int64)
        positions[:count] = _squares(places, 1, merge)[:, 0]
        patches = _Patches(resized._normalize(image._affine), self.patch_size, merge, length)
        mask, grid = (np.arange(length) < count).astype(np.int64), np.array(places.shape[:2])
        made = _PatchPixels._of(patches, flat=True), positions, mask, grid, np.array(rows * columns)
        return dict(zip(PATCH_FIELDS, made, strict=True))


@lru_cache(maxsize=4096)
def _grid(height: int, width: int, side: int, most: int, upscale: bool) -> tuple[int, int]:
    """The rows and columns at the largest scale that fits, found by SigLIP 2's own bisection."""

    def at(scale: float) -> tuple[int, int]:
        return math.ceil(height * scale / side), math.ceil(width * scale / side)

    low, high = 1e-6, 100.0
    while high - low >= 1e-5:
        middle = (low + high) / 2
        low, high = (middle, high) if math.prod(at(middle)) <= most else (low, middle)
    return at(low if upscale else min(low, 1))


def _squares(image: np.ndarray, size: int, merge: int) -> np.ndarray:
    """(H, W, C) as (patches, size², C)."""
    rows, columns = (each // (size * merge) for each in image.shape[:2])
    lines = image.reshape(rows, merge, size, columns, merge, -1).transpose(0, 3, 1, 4, 2, 5)
    return lines.reshape(rows * columns * merge**2, size * size, -1)


class _Patches(Derived):
    """The patches of `image`, as a one-channel picture with `length` rows of one patch each."""

    def __init__(self, image: Pixels, size: int, merge: int, length: int) -> None:
        super().__init__(image)
        self.shape = (length, size * size * image.channels, 1)
        self._size, self._merge = size, merge

    def read(self, box: Box) -> np.ndarray:
        return box.cut(self.write(np.empty(self.shape, self.dtype)))

    def write(self, out: np.ndarray) -> np.ndarray:
        """Rearrange the bytes, and only then make floats of them."""
        squares = _squares(self.image._normalize(None).render(), self._size, self._merge)
        used = out[: len(squares)].reshape(squares.shape)
        Pixels.from_array(squares)._normalize(self.image._affine).render(used)
        out[len(squares) :] = 0
        return out


class _PatchPixels(Pixels):
    def render(self, out: np.ndarray | None = None) -> np.ndarray:
        if out is not None and self._is_untouched and isinstance(self._source, _Patches):
            return self._source.write(out)
        return super().render(out)
