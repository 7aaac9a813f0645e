"""What may follow MixUp or CutMix. They run last, so a later step must not care when it runs."""

from collections.abc import Collection

from anyloader.errors import PipelineError
from anyloader.transforms.base import ImageTransform, Transform
from anyloader.transforms.functions import Rename, Select
from anyloader.transforms.mixup import Mixing
from anyloader.transforms.output import ChannelsFirst, Normalize


def mixed_fields(step: Transform) -> list[str]:
    """The fields that `step` mixes between the rows of a batch."""
    return list(stage.fields()) if isinstance(stage := step.batch_stage(), Mixing) else []


def check_after_mixing(step: Transform, mixed: Collection[str]) -> None:
    """Refuse `step` if its result would differ from running it after the `mixed` fields' mixing."""
    if not _is_indifferent(step, mixed):
        raise PipelineError(
            f"{step} cannot follow MixUp or CutMix: they mix finished batches, so it would see "
            "each sample before the mixing. Put it before them, or point it at another field "
            "with field=. Normalize and ChannelsFirst may follow."
        )


def _is_indifferent(step: Transform, mixed: Collection[str]) -> bool:
    if isinstance(step, Normalize | ChannelsFirst | Select) or mixed_fields(step):
        return True
    if isinstance(step, Rename):
        return not any(name in mixed for pair in step.names.items() for name in pair)
    if step.children() and not hasattr(step, "field"):
        # A Normalize that only some rows get does not commute with mixing them.
        inner = [each for each in step.walk() if not each.children()]
        return all(_keeps_off(each, mixed) for each in inner)
    return _keeps_off(step, mixed)


def _keeps_off(step: Transform, mixed: Collection[str]) -> bool:
    names = getattr(step, "field", None)
    if names is None and isinstance(step, ImageTransform):
        names = ("image", "video")
    names = (names,) if isinstance(names, str) else names
    return names is not None and not any(name in mixed for name in names)
