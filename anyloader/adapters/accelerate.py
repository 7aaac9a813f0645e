"""`Accelerator.prepare` for programs that must say more than a loader can find out by itself."""

from collections.abc import Sequence
from typing import Any

from anyloader._core.errors import needs_extra

with needs_extra("accelerate"):
    from accelerate import Accelerator

from anyloader.adapters._trainers.accelerate import join
from anyloader.adapters.torch import DataLoader

__all__ = ["prepare"]


def prepare(
    accelerator: Accelerator, *objects: Any, device_placement: Sequence[bool | None] | None = None
) -> Any:
    """Call `accelerator.prepare(*objects)`, and tell each torch loader among them its settings.

    `accelerator.prepare` itself is enough under the accelerator's own settings. This function is
    for what it does not pass on to a loader, which is its `device_placement` argument, and for a
    program that has called `gc.freeze()`, which hides the accelerator from the loader.

    Args:
        accelerator: The accelerator that prepares the objects.
        *objects: Models, optimizers, schedulers and loaders, as for `accelerator.prepare`.
        device_placement: For each object, whether to put it on the accelerator's device. None
            follows `accelerator.device_placement`. A loader that was given a `device` keeps it.

    Returns:
        What `accelerator.prepare` returns. anyloader's loaders come back as the same objects.

    Examples:
        >>> from accelerate import Accelerator
        >>> from anyloader.adapters.torch import DataLoader
        >>> loader = DataLoader(al.wrap(range(8), "x"), batch_size=4)
        >>> prepare(Accelerator(), loader, device_placement=[False]) is loader
        True
    """
    placements = None if device_placement is None else list(device_placement)
    for each, placed in zip(objects, placements or [None] * len(objects), strict=True):
        if isinstance(each, DataLoader):
            join(each, accelerator, placed)
    return accelerator.prepare(*objects, device_placement=placements)
