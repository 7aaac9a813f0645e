"""Dividing a dataset's rows into random parts of given shares."""

import math
from collections.abc import Mapping
from numbers import Real

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.randomness import make_key
from anyloader.sampler._permutation import permute


def split_rows(
    size: int,
    fractions: Mapping[str, float],
    seed: int,
    groups: ArrayLike | None,
    strata: ArrayLike | None,
) -> dict[str, np.ndarray]:
    """The ascending rows of each part, as `Dataset.split` describes them.

    Users' saved states and evaluations rest on these rows, so they must never change.
    """
    shares = list(fractions.values())
    are_numbers = all(isinstance(each, Real) and float(each) >= 0 for each in shares)
    if len(shares) < 2 or not are_numbers or not math.isclose(sum(shares), 1, abs_tol=1e-6):
        raise ValueError(
            "split takes two or more fractions that add up to 1, as in split(train=0.8, val=0.2), "
            f"not {dict(fractions)}."
        )
    names = sorted(fractions)  # So that the order of the arguments does not matter.
    group = np.arange(size) if groups is None else _numbered("by", groups, size)
    sizes = np.bincount(group)
    stratum = np.zeros(len(sizes), np.int64)
    if strata is not None:
        stratum = _commonest(group, _numbered("stratify", strata, size))
    # The groups are laid end to end, shuffled within each stratum. Each goes to the part that its
    # middle falls in, when every stratum is cut by the fractions.
    shuffled = permute(make_key("split", seed), len(sizes), np.arange(len(sizes)))
    order = shuffled[np.argsort(stratum[shuffled], kind="stable")]
    part = np.empty(len(sizes), np.int64)
    wanted = np.array([fractions[name] for name in names]) / sum(shares)
    # What each part is still due. It carries over from one stratum to the next, so that many small
    # strata do not all round the same way.
    owed = np.zeros(len(names))
    for members in np.split(order, np.flatnonzero(np.diff(stratum[order])) + 1):
        own = sizes[members]
        owed += wanted * own.sum()
        due = owed.clip(0)
        ends = np.cumsum(due) * own.sum() / (due.sum() or 1)
        part[members] = ends[:-1].searchsorted(np.cumsum(own) - own / 2, "right")
        owed -= np.bincount(part[members], own, len(names))
    rows = {name: np.flatnonzero(part[group] == names.index(name)) for name in fractions}
    for name in (name for name in fractions if fractions[name] and not len(rows[name])):
        units = "samples" if groups is None else "groups"
        raise ValueError(
            f"The part {name!r} would be empty: there are only {len(sizes)} {units}. Give it a "
            "larger fraction."
        )
    return rows


def _numbered(argument: str, values: ArrayLike, size: int) -> np.ndarray:
    """0, 1, ... for the different values, in sorted order."""
    array = np.asarray(values)
    if array.dtype == object and all(isinstance(each, str) for each in array.flat):
        array = array.astype(str)
    has_gaps = array.dtype == object or (array.dtype.kind == "f" and np.isnan(array).any())
    if array.shape != (size,) or has_gaps:
        raise ValueError(
            f"split({argument}=...) needs one number or string for each of {size} samples, with "
            f"none missing. It got {array.dtype} of the shape {array.shape}."
        )
    return np.unique(array, return_inverse=True)[1]


def _commonest(group: np.ndarray, value: np.ndarray) -> np.ndarray:
    """For each group, the value that most of its samples have."""
    values = value.max(initial=0) + 1
    pairs, counts = np.unique(group * values + value, return_counts=True)
    pairs = pairs[np.lexsort((counts, pairs // values))]
    is_last = np.diff(pairs // values, append=-1) != 0
    return pairs[is_last] % values
