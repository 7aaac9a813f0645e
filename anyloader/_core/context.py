"""What a transform is told about a sample, besides its fields and its random draws."""

from dataclasses import dataclass
from fractions import Fraction
from typing import Literal, NamedTuple

from anyloader._core.kinds import NO_KINDS, FieldKinds
from anyloader._core.stopwatch import UNTIMED, Stopwatch


class Packing(NamedTuple):
    """How the samples of a row are joined, where a row holds several."""

    length: int
    field: str
    # The names that `field` has where transforms make it, which do not pad it.
    origins: frozenset[str]
    per_token: tuple[str, ...]  # `field`, and the others that are packed along with it.
    pad: int
    loss_mask: str  # The names that the fields "loss_mask" and "labels" have after all renames.
    labels: str


class StepChoices(NamedTuple):
    """What an order chose for all the rows of one step. None is a choice that it did not make."""

    crop_scale: Fraction | None = None  # Multigrid multiplies crop sizes by this.
    frames_scale: Fraction | None = None  # And frame counts by this.
    shape: tuple[int, int] | None = None  # The height and width of an aspect bucket.
    length: int | None = None  # The number of tokens of a length bucket.
    fitting: str | None = None  # The field of tokens that is certain to fit in that length.
    part: int | None = None  # The dataset of a `mix_batches` that gives the whole step.
    packing: Packing | None = None

    def over(self, inner: "StepChoices") -> "StepChoices":
        """These choices, together with those of an order inside the one that made them."""
        if inner is NO_CHOICES:
            return self
        made = {name: value for name, value in self._asdict().items() if value is not None}
        return inner._replace(**made)


NO_CHOICES = StepChoices()


@dataclass(slots=True)
class Context:
    """Goes with one sample from its source through its transforms, which keep it up to date."""

    step: StepChoices = NO_CHOICES
    kinds: FieldKinds = NO_KINDS
    epoch: int | None = None  # None outside a loader.
    # How the sample came to be loaded. Unless it was "chosen", every sample comes once an epoch.
    order: Literal["sequential", "shuffled", "chosen"] = "chosen"
    stopwatch: Stopwatch = UNTIMED
    # For a test view of a video: (which, of how many), in time and in space.
    view: tuple[int, int] | None = None
    crop: tuple[int, int] | None = None
    # Whether nobody will look at the images, so that their transforms can be left out.
    skips_pixels: bool = False
    # Whether the fields are whole columns of a batch, and not one sample.
    is_batch: bool = False

    def packs(self, name: str) -> bool:
        """Whether the field that is being made under this name will be packed into a row."""
        return self.step.packing is not None and name in self.step.packing.origins
