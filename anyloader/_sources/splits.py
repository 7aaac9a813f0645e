"""What the names of files and folders say about the splits of a dataset."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from anyloader import _storage as storage
from anyloader._storage.locations import bare

TRAIN = frozenset({"train", "training"})
HELD_OUT = frozenset({"val", "valid", "validation", "dev", "eval", "test", "testing"})

_HELD_OUT_PART = re.compile(r"e?val(?:idation|idate|id|uation)?|test(?:ing)?|dev", re.IGNORECASE)
_TRAIN_WORD = re.compile(r"(?<![a-z])train(?:ing)?(?![a-z])", re.IGNORECASE)
_TRAIN_SPELLINGS = ("train", "training", "Train", "Training", "TRAIN", "TRAINING")
# A split's name, with nothing around it but numbers and words that could not name a class.
_FILLER = r"(?:[\W\d_]|data|images?|imgs?|videos?|list|set|split)*"
_SPLIT_NAME = re.compile(
    rf"{_FILLER}(?:(?P<train>train(?:ing)?)|train[ _-]?val|{_HELD_OUT_PART.pattern}"
    rf"|h[oe]ld[ _-]?out|unlabell?ed){_FILLER}",
    re.IGNORECASE,
)
_LEVELS = 3  # How many parts at a path's end may name its split, as in `val/labels/list.csv`.


def is_split_name(name: str) -> bool:
    """Whether a name says only which split it is: `train`, `val2017`, `test_set`."""
    return _SPLIT_NAME.fullmatch(name) is not None


def is_held_out(name: str) -> bool:
    """Whether it is a split's name, and not that of a training split."""
    return is_split_name(name) and "train" not in name.lower()


def mentions_a_split(name: str) -> bool:
    """Whether any word of a name is a split's, as in `seg_train` but also in `test tube`."""
    return any(_splits_named(name))


def named_as_splits(names: list[str]) -> list[str]:
    """Those that are names of splits, or that differ only in one, as `a_train` and `a_test` do."""
    lowered = {name.lower(): name for name in names}
    found = set(filter(is_split_name, names))
    for name in names:
        for match in _HELD_OUT_PART.finditer(name):
            for train in TRAIN:
                other = (name[: match.start()] + train + name[match.end() :]).lower()
                found |= {name, lowered[other]} if other in lowered else set()
    return sorted(found)


def training_beside(location: str) -> Iterator[tuple[str, bool]]:
    """Where the training split of a file or folder may be, the likeliest first.

    Each place exists, and comes with whether its name leaves no doubt: `k400_train.txt` for
    `k400_val.txt`. The others are such as `train/images` for `val/images`, and `train` for `new`.
    """
    folder, below = location, ""
    for level in range(1 if storage.is_remote(location) else _LEVELS):
        folder, name = storage.parent(folder), os.path.basename(folder)
        if not name or _stem(name).lower() in TRAIN:
            return
        places = {}
        for match in _HELD_OUT_PART.finditer(name):
            for train in _TRAIN_SPELLINGS:
                other = name[: match.start()] + train + name[match.end() :]
                places[other + below.replace(match[0], train)] = places[other + below] = not level
        for other in _training_names(folder, name):
            places.setdefault(other + below, False)
        for path, is_certain in places.items():
            if os.path.isdir(place := storage.join(folder, path)) or storage.exists(place):
                yield place, is_certain
        below = f"/{name}{below}"


def _training_names(folder: str, name: str) -> Iterator[str]:
    """The entries of a local folder that could be the training split of its entry `name`."""
    others = []
    with suppress(OSError):
        others = [] if storage.is_remote(folder) else sorted(os.listdir(folder), key=str.lower)
    for other in others:
        if "train" not in other.lower() or not name.endswith(os.path.splitext(other)[1]):
            continue
        if _stem(other).lower() in TRAIN:
            yield other
        elif not _TRAIN_WORD.search(name):  # Two training splits must not follow each other.
            word, plain = _TRAIN_WORD.search(other), _SPLIT_NAME.fullmatch(_stem(other))
            is_alike = word and name.startswith(other[: word.start()])
            if (plain and plain["train"]) or (
                word and is_alike and name.endswith(other[word.end() :])
            ):
                yield other


def _stem(name: str) -> str:
    return os.path.splitext(name)[0]


def expand_one_split(
    given: str | os.PathLike[str], suffixes: tuple[str, ...], other_way: str = ""
) -> list[str]:
    """`storage.expand`, but a folder with files of both training and evaluation is refused.

    One folder often holds every split, and training on them all spoils the evaluation.
    """
    locations = storage.expand(given, suffixes)
    folder = bare(storage.resolve(given)).rstrip("/") + "/"
    names = [bare(each).removeprefix(folder) for each in locations if each.startswith(folder)]
    kinds = {_splits_named(name): name for name in names}
    if (train := kinds.get((True, False))) and (held_out := kinds.get((False, True))):
        raise ValueError(
            f"{folder} holds several splits, such as {train} and {held_out}. Name one with a "
            f"subfolder or a glob{other_way}. To read them all, pass the glob "
            f"'{folder}**/*{os.path.splitext(train)[1]}'."
        )
    return locations


def _splits_named(name: str) -> tuple[bool, bool]:
    words = set(re.findall("[a-z]+", name.lower()))
    return bool(words & TRAIN), bool(words & HELD_OUT)
