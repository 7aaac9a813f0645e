"""Class numbers, which must be the same in every split of a dataset."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from anyloader._core.errors import suggest
from anyloader._sources.file_names import same_form


class UnsureOfClassesError(ValueError):
    """Nothing says whether some data is a split of the data beside it."""


class Training(NamedTuple):
    """A training split that some data may belong with."""

    location: str
    classes: list[str]
    is_certain: bool = False  # Whether the two names show it, as `k400_train` and `k400_val` do.


def in_class_order(names: Iterable[str]) -> list[str]:
    """Each name once: by number if all are numbers (2 before 10), and otherwise as sorted text."""
    spellings = {same_form(name): name for name in sorted(names)}
    ordered = [spellings[name] for name in sorted(spellings)]
    return sorted(ordered, key=int) if all(name.isdecimal() for name in ordered) else ordered


def training_of(own: Sequence[str], candidates: Iterable[Training]) -> Training | None:
    """The first candidate that is certain, or that shares a class with the `own` ones."""
    names = set(map(same_form, own))
    for each in candidates:
        if each.classes and (each.is_certain or not names.isdisjoint(map(same_form, each.classes))):
            return each
    return None


def checked_classes(given: Sequence[str] | None) -> list[str] | None:
    """A user's `classes` argument as a list of strings."""
    if given is None:
        return None
    classes = [str(name) for name in given]
    if isinstance(given, str | set) or len(set(map(same_form, classes))) < len(classes):
        raise ValueError("classes must be a list of different names, in the order of labels.")
    return classes


def number_classes(
    own: Sequence[str],
    given: list[str] | None,
    candidates: Iterable[Training],
    locate: Callable[[int], str],
) -> tuple[list[str], np.ndarray]:
    """The name of each label, and the label of each of the `own` class names.

    Names that differ only in Unicode form are one class, which keeps its first source's spelling.

    Args:
        own: The class names that the data holds.
        given: The user's classes, which win.
        candidates: The training splits whose classes come next. They are read only if needed.
        locate: Says where the data holds `own[n]`, for the error if that is not a class.
    """
    if given is not None:
        classes, where = given, "the given classes"
    elif training := training_of(own, candidates):
        classes = training.classes
        where = f"the classes of {training.location}, which labels must agree with"
    else:
        classes, where = in_class_order(own), "its own classes"
    numbers = {same_form(name): number for number, name in enumerate(classes)}
    for place, name in enumerate(own):
        if same_form(name) not in numbers:
            raise ValueError(
                f"{locate(place)}: {name!r} is not among {where}. Correct it, or pass "
                f"classes=[...] with every name, for all the splits. {suggest(name, classes)}"
            )
    return classes, np.array([numbers[same_form(name)] for name in own], np.int64)
