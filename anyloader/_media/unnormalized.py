"""A batch of images that is still uint8, together with the work that is left for the device.

That work is a `Normalize`, then a `RandomErasing`, then a MixUp or CutMix. It is described as table
look-ups, copies and operations that round once, so that every device gives the host's bits.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from anyloader._media.pixel_source import Box


class Patch(NamedTuple):
    """A box of an image or of all frames of a clip, and the finished values that it gets."""

    box: Box
    values: np.ndarray  # (height, width, C), or (1, width, C) if all of its rows are alike.

    def paste(self, frames: np.ndarray) -> np.ndarray:
        self.box.cut(frames)[...] = self.values
        return frames


class PendingMix(NamedTuple):
    """A MixUp or CutMix. A row's partner is another row or, if it is negative, one of `spare`."""

    partners: np.ndarray
    spare: np.ndarray  # Partners from outside these rows. They are already normalised.
    own: float  # The weight of a row's own values, if there is no box.
    box: Box | None  # The part that is copied from the partner.

    @property
    def weights(self) -> tuple[np.float32, np.float32]:
        return np.float32(self.own), np.float32(1 - self.own)


@dataclass(frozen=True, eq=False)
class Unnormalized:
    """uint8 images that a device finishes: byte v of channel c becomes table[c, v].

    Its `shape` and `dtype` are those of the finished batch.
    """

    images: np.ndarray
    table: np.ndarray
    channel_axis: int
    patches: Mapping[int, Patch] = field(default_factory=dict)  # By row.
    mix: PendingMix | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.images.shape

    @property
    def ndim(self) -> int:
        return self.images.ndim

    @property
    def dtype(self) -> np.dtype:
        return self.table.dtype

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, row: int) -> np.ndarray:
        """One row, normalised and erased on the host, but not mixed."""
        pixels = np.moveaxis(self.images[row], self.channel_axis - 1, -1)
        finished = np.stack([table[pixels[..., c]] for c, table in enumerate(self.table)], -1)
        if (patch := self.patches.get(row)) is not None:
            patch.paste(finished)
        return np.moveaxis(finished, -1, self.channel_axis - 1)

    def take(self, rows: np.ndarray) -> "Unnormalized":
        """Some rows, in ascending order. Their partners among the other rows become spare ones."""
        if len(rows) == len(self):
            return self
        places = {row: place for place, row in enumerate(rows.tolist())}
        patches = {places[row]: patch for row, patch in self.patches.items() if row in places}
        if (mix := self.mix) is not None:
            partners = mix.partners[rows].tolist()
            outside = sorted(set(partners) - places.keys())
            spare = np.array([mix.spare[at] if at < 0 else self[at] for at in outside], self.dtype)
            places |= {at: number - len(outside) for number, at in enumerate(outside)}
            spare = spare.reshape(-1, *self.shape[1:])
            mix = mix._replace(partners=np.array([places[at] for at in partners]), spare=spare)
        is_block = rows[-1] - rows[0] + 1 == len(rows)
        images = self.images[rows[0] : rows[-1] + 1] if is_block else self.images[rows]
        return replace(self, images=images, patches=patches, mix=mix)

    def values(self) -> tuple[np.ndarray, dict[int, int]]:
        """The table and the patches' values as one flat array, and where each patch starts."""
        parts = [self.table, *(patch.values for patch in self.patches.values())]
        starts = np.cumsum([part.size for part in parts[:-1]], dtype=int).tolist()
        return np.concatenate(parts, axis=None), dict(zip(self.patches, starts, strict=True))
