"""The datasets and the destinations that `pack` refuses, before it writes anything."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from anyloader import _storage as storage
from anyloader._core.digest import digest
from anyloader._core.trees import map_leaves
from anyloader._dataset.dataset import Dataset
from anyloader._media.pixels import Pixels
from anyloader._sources.folder import ImageFolder
from anyloader._sources.tar.shards import TarShards
from anyloader._sources.tar.webdataset import WebDataset
from anyloader._storage.folders import Folder

_TRIAL_DRAWS = 12
_FROZEN = (
    "Packing would freeze one outcome of {} for all epochs. Pack the data without it, and map it "
    "over al.webdataset(dest)."
)


def check_source(data: Dataset, folder: Folder) -> None:
    """Raise if `data` is empty or random, or if a pack in `folder` would change it."""
    place = _real(folder.location)
    if not len(data):
        raise ValueError("The dataset has no samples to pack.")
    for each in data._reader.walk():
        for step in each.pipeline.transforms:
            stages = (inner._batch_stage() for inner in step._walk())
            if step.effects().draws or any(stage and stage.shapes_batch for stage in stages):
                raise ValueError(_FROZEN.format(step))
        root = isinstance(each.source, ImageFolder) and os.path.realpath(each.source.root)
        if root and Path(place).is_relative_to(root):
            raise ValueError(f"{folder} would become a class of {root}. Pack to another place.")
        tars = each.source.tars if isinstance(each.source, WebDataset) else each.source
        if isinstance(tars, TarShards) and any(
            os.path.dirname(_real(location)) == place for location in tars.locations
        ):
            raise ValueError(f"{folder} is what the dataset reads. Pack to another place.")
    if data._reader.runs_user_code and _is_random(data):
        raise ValueError(_FROZEN.format("a random step of the dataset"))


def _is_random(data: Dataset) -> bool:
    """Whether the first sample changes with the draws. Users' code does not declare that."""

    def outcome(_: Any, leaf: Any) -> Any:
        if not isinstance(leaf, Pixels):
            return (
                digest(leaf)
                if isinstance(leaf, np.ndarray | np.number | str | int | float)
                else None
            )
        source: Any = leaf._source
        content = getattr(source, "numbers", getattr(source, "array", None))
        return leaf._resized, leaf._window, leaf._flipped, digest(content)

    try:
        with data._reader.keep_globals():
            samples = (data._reader.load(0, key) for key in range(_TRIAL_DRAWS))
            return len({repr(map_leaves(outcome, each)) for each in samples}) > 1
    except Exception:  # It is reported when that sample is packed.
        return False


def _real(location: str) -> str:
    """A path without links, or a URL without its scheme, since a store may have several."""
    return location.partition(":")[2] if storage.is_remote(location) else os.path.realpath(location)
