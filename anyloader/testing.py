"""`assert_parity`: check that a pipeline gives the same bytes however it is loaded."""

import json
import math
from collections.abc import Iterable, Sequence
from importlib import import_module
from itertools import islice
from typing import Any

import numpy as np
from tqdm import tqdm

from anyloader._core.trees import Path, field_name, leaves
from anyloader._dataset.defaults import override
from anyloader._dataset.wrap import Indexable, wrap
from anyloader._loader.loader import Loader
from anyloader._media.conversion import from_user
from anyloader.adapters._frameworks import installed, loader_class

__all__ = ["assert_parity"]

Fields = dict[Path, Any]


def assert_parity(
    data: Indexable,
    batch_size: int | None = None,
    *,
    steps: int = 4,
    world_sizes: Sequence[int] = (1, 2, 4),
    num_workers: int = 2,
    frameworks: Iterable[str] | None = None,
    sharding: object = None,
    device: object = "cpu",
    progress: bool | None = False,
    **options: Any,
) -> list[str]:
    """Check that every way of loading a dataset gives the same global batches, byte for byte.

    One NumPy loader without workers is the reference. Each other way gives the first steps, and
    then, from saved state, the steps on each side of the epoch's end.

    Args:
        data: A dataset, or anything that `al.wrap` takes.
        batch_size: The global batch size. By default it is the dataset's own, or else a small one
            that suits all ranks and devices.
        steps: How many steps to compare at each place.
        world_sizes: The numbers of ranks to try, where the batches can be divided among them.
        num_workers: The number of workers to try, beside none.
        frameworks: Which of "torch" and "jax" to try. By default, those that are installed.
        sharding: The JAX loader's `sharding`.
        device: The torch loader's `device`.
        progress: Whether to show a bar. None shows one only on a terminal.
        **options: Loader arguments. By default these are the dataset's own, or else shuffling with
            a padded last batch.

    Returns:
        The names of the ways that were checked.

    Raises:
        AssertionError: Two ways differ. The message names the way, the batch and the field.

    Examples:
        >>> data = al.image_folder("photos").map(T.RandomResizedCrop(16))
        >>> al.testing.assert_parity(data, frameworks=[], num_workers=0, world_sizes=[2])
        ['numpy with 0 workers', 'numpy on 2 ranks']
    """
    names = installed() if frameworks is None else ["numpy", *frameworks]
    loaders = {name: loader_class(name) for name in names}
    devices = import_module("jax").device_count() if "jax" in loaders else 1
    data = wrap(data)
    usual = override({"shuffle": True, "last_batch": "pad"}, data.defaults)
    options = override(usual, {"batch_size": batch_size, **options, "num_epochs": None})
    size = options.pop("batch_size", None) or options.get("global_batch_size")
    options["global_batch_size"] = size or math.lcm(8, devices, *world_sizes)
    options.pop("num_workers", None)
    options.pop("workers", None)
    if options.get("last_batch") == "auto":  # It would pad in some of the loaders only.
        options["last_batch"] = "pad"
    extras = {"numpy": {}, "torch": {"device": device}, "jax": {"sharding": sharding}}

    reference = Loader(data, num_workers=0, **options)
    windows = _windows(reference, steps)

    bar = tqdm(unit=" loaders", leave=False, disable=None if progress is None else not progress)

    def run(name: str, workers: int = 0, **more: Any) -> list[Fields]:
        with loaders[name](data, num_workers=workers, **options, **extras[name], **more) as loader:
            batches = []
            for state, count in windows:
                loader.load_state_dict(json.loads(json.dumps(state)))
                batches += [_on_host(batch) for batch in islice(loader, count)]
        bar.update()
        return batches

    expected, checked = run("numpy"), []
    for name in loaders:
        for workers in sorted({0, num_workers}):
            checked.append(f"{name} with {workers} workers")
            _compare(expected, run(name, workers), checked[-1], narrowed=name == "jax")
    for world in (each for each in world_sizes if each > 1 and _can_deal(data, each, options)):
        ranks = [run("numpy", rank=rank, world_size=world) for rank in range(world)]
        if not options.get("shard", True):
            for batches in ranks:
                _compare(expected, batches, f"numpy on {world} ranks")
        elif options.get("collate_fn") is None:  # One that only sees its own rows may do anything.
            checked.append(f"numpy on {world} ranks")
            _compare_rows(expected, ranks, checked[-1])
        if "torch" in loaders:
            checked.append(f"torch on {world} ranks")
            for rank, batches in enumerate(ranks):
                _compare(batches, run("torch", rank=rank, world_size=world), checked[-1])
    bar.close()
    return checked


def _can_deal(data: Any, world_size: int, options: dict[str, Any]) -> bool:
    try:
        loader = Loader(data, rank=0, world_size=world_size, **options)
        loader._bind().sampler.schedule.check(0, 0)
        return loader.steps_per_epoch > 0
    except ValueError:
        return False


def _windows(loader: Loader, steps: int) -> list[tuple[dict[str, Any], int]]:
    """The states to start from, and how many steps to take from each."""
    start, total = loader.state_dict(), loader.steps_per_epoch
    late = max(total - max(steps, 2), 0)
    position = loader._bind().sampler.schedule.position(0, late)
    ending = ({**start, "position": position}, total - late + min(steps, total))
    return [(start, min(steps, late)), ending] if late else [ending]


def _on_host(batch: Any) -> Fields:
    def copied(array: np.ndarray) -> np.ndarray:
        # Torch's bfloat16 comes to the host as float32, which holds it exactly.
        return np.array(array, np.float32 if array.dtype.name == "bfloat16" else None)

    found = leaves(from_user(batch))
    return {path: copied(leaf) if isinstance(leaf, np.ndarray) else leaf for path, leaf in found}


def _compare(expected: list[Fields], found: list[Fields], way: str, narrowed: bool = False) -> None:
    for step, (left, right) in enumerate(zip(expected, found, strict=True)):
        if left.keys() != right.keys():
            names = [field_name(path) for path in left.keys() ^ right.keys()]
            raise AssertionError(f"{way}: only one side has the fields {names}.")
        for path, value in left.items():
            other = right[path]
            if narrowed and isinstance(value, np.ndarray) and value.dtype.kind in "iufc":
                value = value.astype(import_module("jax").dtypes.canonicalize_dtype(value.dtype))
            _check(value, other, f"{way}: {field_name(path)} in batch {step} of the check")


def _compare_rows(expected: list[Fields], ranks: list[list[Fields]], way: str) -> None:
    """Compare the ranks' rows in sequence, since a short tail may be cut differently."""
    joined = [batch for step in zip(*ranks, strict=True) for batch in step]
    both = expected + joined
    counter = ("index",) if ("index",) in expected[0] else next(iter(expected[0]))
    for path in expected[0]:
        columns = [batch.get(path) for batch in both]
        if not all(
            isinstance(column, np.ndarray | list) and len(column) == len(batch[counter])
            for column, batch in zip(columns, both, strict=True)
        ):
            continue  # Not one row for each sample, so not something that ranks' parts add up to.
        left, right = ([row for b in side for row in b[path]] for side in (expected, joined))
        _check(len(left), len(right), f"{way}: the number of rows")
        for row, (value, other) in enumerate(zip(left, right, strict=True)):
            if isinstance(value, np.ndarray) and value.ndim == other.ndim == 1:
                width = min(len(value), len(other))  # Padding to the longest row may differ.
                value, other = value[:width], other[:width]
            _check(value, other, f"{way}: {field_name(path)} in row {row} of the check")


def _check(expected: Any, found: Any, where: str) -> None:
    if isinstance(expected, np.ndarray | np.generic):
        found = np.asarray(found)
        if (expected.shape, expected.dtype) != (found.shape, found.dtype):
            problem = f"is {found.dtype}{found.shape} and not {expected.dtype}{expected.shape}"
        elif expected.tobytes() != found.tobytes():
            problem = f"differs in {np.count_nonzero(expected != found)} of {found.size} values"
        else:
            return
    elif expected != found:
        problem = f"is {found!r:.80} and not {expected!r:.80}"
    else:
        return
    raise AssertionError(
        f"{where} {problem}. Usually a function or source keeps state between calls, reads the "
        "clock or holds its own generator: use data.random_map(lambda sample, rng: ...)."
    )
