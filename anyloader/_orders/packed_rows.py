"""The schedule of `PackedSequences`: a position is a row, which holds several samples.

Rows are made a block of samples at a time, when a step needs them. So no process holds a whole
epoch, and the rows do not depend on the batch size or on the number of ranks.
"""

from bisect import bisect_right
from typing import Any, NamedTuple

import numpy as np

from anyloader._core.context import Packing, StepChoices
from anyloader._core.digest import digest
from anyloader._core.randomness import Rng, hash_at, make_key
from anyloader._orders.blocks import Recent
from anyloader.sampler._permutation import permute, permute_range
from anyloader.sampler.orders import Schedule, Step

# Saved positions refer to the rows that these give, so they must never change.
_LEAST_SAMPLES = 1 << 16
_LEAST_ROWS = 512  # The fewest rows in a block. Its last row is half empty on average.
_ATTEMPTS = 8
_GOLDEN = 0.6180339887498949
_SUBSTITUTES = 256


class Costs(NamedTuple):
    """Each sample's length and number of images, and a row's limits on samples and images."""

    sizes: np.ndarray  # int32
    images: np.ndarray
    max_samples: int
    max_images: int


class PackedRows(Schedule):
    """Packs the samples of each epoch of `inner`. The number of rows may differ between epochs."""

    def __init__(self, inner: Schedule, packing: Packing, costs: Costs) -> None:
        super().__init__(inner.setting)
        self._inner, self._packing, self._costs = inner, packing, costs
        self._length = inner.samples(0)
        per_row = packing.length * len(costs.sizes) // max(costs.sizes.sum(dtype=np.int64), 1)
        block = max(_LEAST_SAMPLES, _LEAST_ROWS * min(int(per_row), costs.max_samples))
        self._blocks = max(self._length // block, 1)
        self._tables, self._rows = Recent(), Recent()

    def identity(self) -> dict[str, Any]:
        inner = self._inner.identity()
        return inner | {
            "order": f"packed, {inner['order']}",
            "row_length": self._packing.length,
            "sample_lengths": digest(*self._costs),
        }

    def samples(self, epoch: int) -> int:
        return self._starts(epoch, self._length)[-1]

    def step(self, epoch: int, position: int) -> Step | None:
        batching = self.setting.batching
        taken = batching.take(self._left(epoch, position))
        choices = StepChoices(packing=self._packing)
        return Step(taken, batching.width(taken), choices) if taken > 0 else None

    def check(self, epoch: int, position: int) -> None:
        batching = self.setting.batching
        may_be_uneven = batching.multiple > 1 and batching.last_batch == "short"
        if may_be_uneven or self._left(epoch, position) < 2 * batching.size:
            super().check(epoch, position)

    def locate(self, epoch: int, step: int) -> tuple[int, int]:
        while step >= (steps := self.steps(epoch)) > 0:
            epoch, step = epoch + 1, step - steps
        return epoch, step

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        """For each row, its samples and then -1, as (stop - start, max_samples)."""
        starts, pieces = self._starts(epoch, stop), []
        for block in range(bisect_right(starts, start) - 1, bisect_right(starts, stop - 1)):
            rows = self._rows.fetch(self._block, epoch, block)
            pieces.append(rows[max(start - starts[block], 0) : stop - starts[block]])
        return np.concatenate(pieces)

    def substitute(self, index: int, rng: Rng) -> int:
        """A sample that needs no more room in the row than `index`, if one can be found."""
        sizes, images = self._costs[:2]
        for _ in range(_SUBSTITUTES):
            other = self._inner.substitute(index, rng)
            if other != index and sizes[other] <= sizes[index] and images[other] <= images[index]:
                break
        return other

    def _left(self, epoch: int, position: int) -> int:
        """The rows that are left after `position`, or at least two steps' worth of them.

        That is enough to cut the next step, and saves packing the rest of the epoch.
        """
        return self._starts(epoch, position + 2 * self.setting.batching.size)[-1] - position

    def _starts(self, epoch: int, row: int) -> list[int]:
        """The position at which each block starts. Blocks are packed until `row` is reached."""
        starts = self._tables.fetch(lambda _: [0], epoch)
        while starts[-1] < row and (block := len(starts) - 1) < self._blocks:
            starts[block + 1 :] = [starts[block] + self._count(epoch, block)]
        return starts

    def _bounds(self, block: int) -> tuple[int, int]:
        """The positions in the inner order at which a block starts and ends."""
        return self._length * block // self._blocks, self._length * (block + 1) // self._blocks

    def _count(self, epoch: int, block: int) -> int:
        """The number of rows in a block."""
        return len(self._rows.fetch(self._block, epoch, block))

    def _packed(self, epoch: int, block: int) -> tuple[np.ndarray, np.ndarray]:
        """The samples of a block, and the row of each."""
        samples = self._inner.indices(epoch, *self._bounds(block))
        return samples, self._pack(samples)

    def _pack(self, samples: np.ndarray) -> np.ndarray:
        from anyloader._orders.packing_kernels import pack_rows

        costs, length = self._costs, self._packing.length
        sizes, images = (each[samples].astype(np.int64) for each in costs[:2])
        ascending = np.argsort(sizes.astype(np.min_scalar_type(length)), kind="stable")
        return pack_rows(sizes, images, ascending, length, costs.max_samples, costs.max_images)

    def _block(self, epoch: int, block: int) -> np.ndarray:
        """The rows of a block in their final order, as an array (rows, max_samples)."""
        samples, rows = self._packed(epoch, block)
        by_row, counts = np.argsort(rows, kind="stable"), np.bincount(rows)
        firsts = counts.cumsum() - counts
        table = np.full((len(counts), self._costs.max_samples), -1)
        table[rows[by_row], np.arange(len(rows)) - firsts.repeat(counts)] = samples[by_row]
        if not self.setting.shuffle:
            return table[np.argsort(by_row[firsts])]
        # Rows are sorted by their number of images, and then dealt out by multiples of the golden
        # ratio, which spread evenly. So any run of rows, such as one rank's, gets its share of
        # those with few images and of those with many.
        key = make_key("rows", self.setting.seed, epoch, block)
        order = permute(key, len(table), np.arange(len(table)))
        order = order[
            np.argsort(np.bincount(rows, self._costs.images[samples])[order], stable=True)
        ]
        places = np.argsort((np.arange(len(table)) * _GOLDEN + key / 2**64) % 1, stable=True)
        return table[order[np.argsort(places)]]


class ShuffledRows(PackedRows):
    """Packs a plain shuffle so that every epoch has the same number of rows.

    Each block holds the same set of sample lengths in every epoch, so its rows can be counted once,
    at the start. An epoch fills those lengths with other samples, packs them in a new random order,
    and shuffles the blocks. If no such packing fits in the block's rows, it falls back on the
    packing from which they were counted.
    """

    def __init__(self, inner: Schedule, packing: Packing, costs: Costs) -> None:
        from anyloader._orders.packing_kernels import counting_sort

        super().__init__(inner, packing, costs)
        keys = costs.images * np.int32(costs.sizes.max() + 1)
        keys += costs.sizes
        self._by_cost, starts = counting_sort(keys)
        self._edges = np.unique(starts)  # Where each run of samples of equal cost starts.
        # One lucky packing must not set a number of rows that later ones cannot meet. So with few
        # blocks, each takes the worst of several packings. With many, each gets a spare row.
        attempts = range(max(4 // self._blocks, 1))
        spare = int(self._blocks > 2)
        blocks = (self._by_cost[self._places(block)] for block in range(self._blocks))
        self._counts = [
            min(
                spare + 1 + max(int(self._pack(_mixed(samples, n)).max()) for n in attempts),
                len(samples),
            )
            for samples in blocks
        ]

    def locate(self, epoch: int, step: int) -> tuple[int, int]:
        return Schedule.locate(self, epoch, step)

    def _places(self, block: int) -> np.ndarray:
        """The entries of `_by_cost` that belong to a block. They are the same in every epoch."""
        key = make_key("blocks", self.setting.seed)
        return permute_range(key, self._length, *self._bounds(block))

    def _taken(self, epoch: int, block: int) -> int:
        """Which block comes at place number `block` in this epoch."""
        key = make_key("block order", self.setting.seed, epoch)
        return int(permute_range(key, self._blocks, block, block + 1)[0])

    def _count(self, epoch: int, block: int) -> int:
        return self._counts[self._taken(epoch, block)]

    def _packed(self, epoch: int, block: int) -> tuple[np.ndarray, np.ndarray]:
        places, count = self._places(self._taken(epoch, block)), self._count(epoch, block)
        run = self._edges.searchsorted(places, "right") - 1
        first, key = self._edges[run], make_key("packs", self.setting.seed, epoch)
        shift = (hash_at(key, run.astype(np.uint64)) >> 2).astype(np.int64)
        own = self._by_cost[first + (places + shift) % (self._edges[run + 1] - first)]
        for attempt in (*(make_key(key, block, n) for n in range(_ATTEMPTS)), 0):
            rows = self._pack(samples := _mixed(own, attempt))
            if (made := rows.max() + 1) <= count:
                break
        # If it took fewer rows than the block must have, move single samples into the rest. The
        # first sample of each row stays, so that no row becomes empty.
        movable = np.delete(np.arange(len(rows)), np.unique(rows, return_index=True)[1])
        rows[movable[: count - made]] = np.arange(made, count)
        return samples, rows


def _mixed(samples: np.ndarray, key: int) -> np.ndarray:
    """`samples` shuffled by `key`. The key 0 leaves them as they are."""
    return samples[permute(key, len(samples), np.arange(len(samples)))] if key else samples
