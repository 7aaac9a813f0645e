"""TFDS's splits and slices, such as `train[:10%]+test`, as stretches of shards."""

import re
from collections.abc import Iterator, Mapping
from itertools import accumulate, pairwise
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol, runtime_checkable

from anyloader._core.errors import suggest

_BOUND = r"(?:(-?\d[\d_]*(?:\.\d+(?=%))?)(%|shard)?)?"
_SPLIT = re.compile(rf"([\w-]+)(?:\[{_BOUND}(:?){_BOUND}\])?")

# For each split, the location of each shard and its count of records.
Shards = Mapping[str, list[tuple[str, int]]]


@runtime_checkable
class SplitObject(Protocol):
    """What `tfds.even_splits` and `tfds.split_for_jax_process` give, or a `ReadInstruction`."""

    def to_absolute(self, split_infos: Any) -> list[Any]: ...


class Stretch(NamedTuple):
    """Records of one shard that a split takes."""

    location: str
    holds: int
    records: range


def as_text(split: str | SplitObject, shards: Shards) -> str:
    """A split in TFDS's notation, as a plain string, so that no worker has to import TFDS."""
    if isinstance(split, str):
        return "".join(split)  # A `tfds.Split` is a subclass of str.
    if not isinstance(split, SplitObject):
        raise TypeError(
            f"split takes one split, such as 'train[:90%]' or tfds.even_splits('train', 4)[0], "
            f"not {split!r:.200}. For several datasets, call tfds() once for each."
        )
    lengths = {name: [count for _, count in each] for name, each in shards.items()}
    infos = {n: SimpleNamespace(num_examples=sum(c), shard_lengths=c) for n, c in lengths.items()}
    return "+".join(
        f"{each.splitname}[{each.from_ or 0}:{'' if each.to is None else each.to}]"
        for each in split.to_absolute(infos)
    )


def stretches_of(split: str, shards: Shards) -> list[Stretch]:
    """The records that a split takes, in order."""
    return [each for part in split.split("+") for each in _take(part, shards)]


def _take(part: str, shards: Shards) -> Iterator[Stretch]:
    """The records of one split or slice, such as `train[:10%]`."""
    match = _SPLIT.fullmatch(part := part.strip())
    if part == "all":
        yield from (each for name in shards for each in _take(name, shards))
        return
    if match and match[1] not in shards:
        raise ValueError(f"There is no split {match[1]!r}. {suggest(match[1], shards)}")
    units = {unit for unit in match.group(3, 6) if unit} if match else set()
    is_single = "[" in part and ":" not in part
    if not match or len(units) > 1 or (is_single and (match[3] != "shard" or match[5])):
        raise ValueError(
            f"{part!r} is not a split. Write one like train, train[:1000], train[10%:20%], "
            "train[:4shard] or train+test."
        )
    ends = [0, *accumulate(count for _, count in shards[match[1]])]
    unit = max(units, default="")
    start, stop = (_bound(part, text, unit, ends) for text in match.group(2, 5))
    if is_single:
        stop = _bound(part, str(int(match[2]) + 1), unit, ends) or None
    rows = range(ends[-1])[start:stop]
    for (location, count), (first, last) in zip(shards[match[1]], pairwise(ends), strict=True):
        if taken := range(max(rows.start, first) - first, min(rows.stop, last) - first):
            yield Stretch(location, count, taken)


def _bound(part: str, text: str | None, unit: str, ends: list[int]) -> int | None:
    if text is None:
        return None
    limit = {"%": 100, "shard": len(ends) - 1, "": ends[-1]}[unit]
    if abs(number := float(text)) > limit:
        raise ValueError(
            f"{part!r} goes past the end: the split has {limit:,}{unit or ' records'}."
        )
    if unit == "shard":
        return ends[int(number) - (number < 0)]
    return round(number * ends[-1] / 100) if unit else int(number)
