"""What JAX's processes do together: compare their loaders, and gather outputs."""

import pickle
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax._src import distributed  # The client has no public name.
from jax.experimental import multihost_utils

from anyloader._core.digest import digest
from anyloader._core.trees import Path, is_flat_list, leaves, map_leaves
from anyloader._loader.gather import Kept, join, labels, valid_rows
from anyloader._media.conversion import from_user


class ClientPeers:
    """The `Peers` of some processes under `jax.distributed`."""

    store_ended: tuple[type[Exception], ...] = ()  # It waits for every process before it ends.

    def __init__(self, members: Sequence[int]) -> None:
        self._client: Any = distributed.global_state.client
        self.name, self.count = f"process {jax.process_index()}", len(members)
        self.leads = jax.process_index() == min(members)
        self._prefix = f"anyloader/{digest(members)}/"

    def first(self, key: str, value: str) -> str:
        with suppress(jax.errors.JaxRuntimeError):  # It has a value already.
            self._client.key_value_set(self._prefix + key, value)
        return self._client.key_value_try_get(self._prefix + key)

    def add(self, key: str, amount: int) -> int:
        return self._client.key_value_increment(self._prefix + key, amount)

    def collectives(self) -> int:
        return 0


def keep(batch: Any, outputs: Any) -> Kept:
    """One step for `gather`, with only the valid rows of `outputs`, on the host.

    For a batch that spans processes this is a collective.

    Args:
        batch: The loader's batch, or a dict of its `index` and, if it has one, its `valid`.
        outputs: An array, a list of strings, or a dict or tuple of them, with a row for each of
            the batch's. With `microbatches`, an array may have the batch's two leading axes.

    Returns:
        A `(batch, outputs)` pair of copies, which does not keep the batch in memory.

    Examples:
        >>> loader = DataLoader(al.from_arrays({"x": np.arange(3)}), 8, last_batch="pad")
        >>> gather([keep(batch, batch["x"] * 2) for batch in loader]).tolist()
        [0, 2, 4]
    """
    names = labels(batch)
    grid = np.arange(np.size(names["index"])).reshape(shape := np.shape(names["index"]))
    width, held = grid.size, grid.ravel()
    if spans := _spans_processes(names["index"]):
        arrays = (leaf for _, leaf in leaves(batch) if isinstance(leaf, jax.Array) and leaf.ndim)
        shards = (shard for array in arrays for shard in array.addressable_shards)
        held = np.unique(np.concatenate([grid[s.index[: grid.ndim]] for s in shards], axis=None))

    def flat(leaf: Any) -> Any:
        """Microbatches, or the slots of packed rows, as one axis of rows."""
        is_cut = (
            len(shape) > 1 and isinstance(leaf, np.ndarray) and leaf.shape[: len(shape)] == shape
        )
        return leaf.reshape(width, *leaf.shape[len(shape) :]) if is_cut else leaf

    def whole(_: Path, leaf: Any) -> Any:
        if _spans_processes(leaf):
            return flat(multihost_utils.process_allgather(leaf, tiled=True))
        leaf = flat(from_user(leaf))
        has_rows = is_flat_list(leaf) or np.ndim(leaf)
        if not (spans and has_rows and len(leaf) == len(held) < width):
            return leaf
        # Strings, or something else that was made from this process's rows alone.
        found = dict(
            pair for pairs in _exchange(list(zip(held, leaf, strict=True))) for pair in pairs
        )
        rows = [found[row] for row in range(width)]
        return rows if isinstance(leaf, list) else np.stack(rows)

    with jax.transfer_guard("allow"):
        return valid_rows(map_leaves(whole, names), map_leaves(whole, outputs))


def gather(steps: Iterable[tuple[Any, Any]]) -> Any:
    """The outputs of every valid row, once each and in dataset order, as NumPy arrays.

    If the batches span processes, every process must call this, and each gets the whole result.

    Args:
        steps: Holds or yields a `(batch, outputs)` pair for each step, as `keep` takes them.

    Returns:
        A tree like `outputs`, in which each array has a row for each sample.

    Examples:
        >>> loader = DataLoader(al.from_arrays({"x": np.arange(3)}), 8, True, last_batch="pad")
        >>> gather((batch, batch["x"] * 2) for batch in loader).tolist()
        [0, 2, 4]
    """
    return join([keep(*step) for step in steps])


def _spans_processes(value: Any) -> bool:
    return isinstance(value, jax.Array) and not value.is_fully_addressable


def _exchange(value: Any) -> list[Any]:
    """Every process's `value`."""
    data = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(len(data))).max())
    size = 1 << longest.bit_length()  # Few sizes, since each is compiled. Pickle ignores the rest.
    padded = multihost_utils.process_allgather(np.pad(data, (0, size - len(data))))
    return [pickle.loads(each.tobytes()) for each in padded]
