"""One folder often holds every split, and training on them all spoils the evaluation."""

import os
import re

from anyloader import storage
from anyloader.storage.locations import bare

TRAIN = frozenset({"train", "training"})
HELD_OUT = frozenset({"val", "valid", "validation", "dev", "eval", "test", "testing"})


def expand_one_split(given: str | os.PathLike[str], suffixes: tuple[str, ...]) -> list[str]:
    """`storage.expand`, but a folder with files of both training and evaluation is refused."""
    locations = storage.expand(given, suffixes)
    folder = bare(storage.resolve(given)).rstrip("/") + "/"
    names = [bare(each).removeprefix(folder) for each in locations if each.startswith(folder)]
    kinds = {_splits_named(name): name for name in names}
    if (train := kinds.get((True, False))) and (held_out := kinds.get((False, True))):
        raise ValueError(
            f"{folder} holds several splits, such as {train} and {held_out}. Name one with a "
            "subfolder or a glob. To read them all, pass the glob "
            f"'{folder}**/*{os.path.splitext(train)[1]}'."
        )
    return locations


def _splits_named(name: str) -> tuple[bool, bool]:
    words = set(re.findall("[a-z]+", name.lower()))
    return bool(words & TRAIN), bool(words & HELD_OUT)
