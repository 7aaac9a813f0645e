"""What may follow MixUp or CutMix. They run last, so a later step must not care when it runs."""

from collections import Counter
from collections.abc import Collection

from anyloader.core.errors import PipelineError
from anyloader.transforms.base import ImageTransform, Transform
from anyloader.transforms.batch.mixup import Mixing
from anyloader.transforms.functions import Rename, Select
from anyloader.transforms.image.output import ChannelsFirst, Normalize

_MIXED = "mixed field "


def note_mixing(step: Transform, places: Counter[str]) -> None:
    """Check `step` against the mixing that `places` records so far, and record its own."""
    mixed = [place.removeprefix(_MIXED) for place in places if place.startswith(_MIXED)]
    if isinstance(stage := step.batch_stage(), Mixing):
        if repr(stage) in places:
            raise PipelineError(f"{step} is in the pipeline twice. Leave one out.")
        places.update([repr(stage), *(_MIXED + name for name in stage.names)])
    elif mixed and not _is_indifferent(step, mixed):
        raise PipelineError(
            f"{step} cannot follow MixUp or CutMix: they mix finished batches, so it would see "
            "each sample before the mixing. Put it before them, or point it at another field "
            "with field=. Normalize, ChannelsFirst, select and rename may follow."
        )
    elif isinstance(step, Rename):
        places.update(_MIXED + new for old, new in step.names.items() if old in mixed)


def _is_indifferent(step: Transform, mixed: Collection[str]) -> bool:
    if isinstance(step, Rename):
        return all(old in mixed or new not in mixed for old, new in step.names.items())
    # Not one that is nested: a Normalize that only some rows get does not commute with mixing.
    return isinstance(step, Normalize | ChannelsFirst | Select) or _keeps_off(step, mixed)


def _keeps_off(step: Transform, mixed: Collection[str]) -> bool:
    if step.children() and not hasattr(step, "field"):
        return all(_keeps_off(child, mixed) for child in step.children())
    names = getattr(step, "field", None)
    if names is None and isinstance(step, ImageTransform):
        names = ("image", "video")
    names = (names,) if isinstance(names, str) else names
    return names is not None and not any(name in mixed for name in names)
