"""A shuffle for slow storage, under which each host reads only about its own share of the data.

Each epoch, the dataset is cut into runs of neighbouring samples, and the runs are shuffled. That
sequence is split evenly into streams, which take turns to give one sample each. The streams are
grouped into lanes, and each lane fills the same rows of every global batch. So the host that holds
those rows only ever reads that lane's streams, whatever the number of hosts.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from anyloader._core.errors import check_integer
from anyloader._core.randomness import hash_at, make_key
from anyloader._dataset import prefetching
from anyloader._dataset.dataset import Dataset
from anyloader.sampler._batching import Rows
from anyloader.sampler._permutation import permute
from anyloader.sampler.orders import Plain, Schedule, Setting

_LANES = 64
_STREAMS = 256
_RUN_BYTES = 16 << 20
_RUN_SAMPLES = 256  # The length of a run, if the size of the samples is not known.
# A run is divided into this many pieces. A stream shuffles the samples within one piece, and
# prefetches the piece that follows it.
_PIECES = 8
# The next epoch is prefetched only if a stream has at least this many pieces. In a shorter epoch,
# that would waste a large share of the downloads if no other epoch followed.
_LONG_EPOCH = 15


@dataclass(frozen=True)
class ShardLocal:
    """An order that shuffles data in an object store so that each host reads only a part of it.

    It shuffles runs of neighbouring samples, which can be fetched with one request each. It applies
    only with `shuffle=True`.

    Args:
        lanes: The number of equal parts of a global batch that each read their own runs. It must
            divide the global batch size, and should be at least the number of hosts. The default is
            the first divisor from 64 up, or the batch size if that is smaller.
        streams: How many places in the data are read at a time, over all lanes.
        run_length: How many neighbouring samples make a run. By default, about 16 MiB of them.

    Examples:
        >>> data = al.webdataset("shards/*.tar", ["text"])
        >>> loader = al.Loader(data, 4, shuffle=True, order=al.ShardLocal(), num_workers=0)
        >>> sorted(index for batch in loader for index in batch["index"]) == list(range(20))
        True
    """

    lanes: int | None = None
    streams: int = _STREAMS
    run_length: int | None = None

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if value is not None or name == "streams":
                object.__setattr__(self, name, check_integer(name, value, 1))

    def schedule(self, data: Dataset, setting: Setting) -> Schedule:
        if not setting.shuffle:
            return Plain(setting)
        batch = setting.batching.size
        lanes = self.lanes or next(n for n in range(min(_LANES, batch), batch + 1) if not batch % n)
        if batch % lanes:
            raise ValueError(
                f"A global batch of {batch} rows does not divide over {lanes} lanes. Use a "
                f"multiple of {lanes}."
            )
        streams = -(-self.streams // lanes) * lanes
        return _ShardLocalSchedule(
            setting, data, lanes, streams, self.run_length or _run_length(data)
        )


def _run_length(data: Dataset) -> int:
    sources = [each.source for each in data._reader.walk() if not each.parts]
    if not all(each.nbytes for each in sources):
        return _RUN_SAMPLES
    return max(_RUN_BYTES * sum(map(len, sources)) // sum(each.nbytes for each in sources), 1)


class _ShardLocalSchedule(Schedule):
    """Position p holds sample p // streams of stream p % streams, which is in lane p % lanes."""

    def __init__(self, setting: Setting, data: Dataset, lanes: int, streams: int, run: int) -> None:
        super().__init__(setting)
        self.data, self.lanes, self.streams, self.run = data, lanes, streams, run
        self.piece = -(-run // _PIECES)
        self.lengths = setting.size // streams + (np.arange(streams) < setting.size % streams)
        # A lane's streams lie side by side, and so do lanes, so that hosts seldom share a run.
        by_lane = np.argsort(np.arange(streams) % lanes, kind="stable")
        self.starts = np.empty(streams, np.int64)
        self.starts[by_lane] = np.cumsum(self.lengths[by_lane]) - self.lengths[by_lane]
        self._announced: set[tuple[int, int]] = set()  # The (epoch, piece)s already prefetched.

    def identity(self) -> dict[str, Any]:
        shape = {"lanes": self.lanes, "streams": self.streams, "run_length": self.run}
        return {"order": "shard-local", **shape}

    def indices(self, epoch: int, start: int, stop: int) -> np.ndarray:
        key = make_key("shard-local", self.setting.seed, epoch)
        depth, stream = np.divmod(self._positions(key, start, stop), self.streams)
        first = depth - depth % self.piece
        # A stream's last piece may be short.
        size = np.minimum(self.lengths[stream] - first, self.piece)
        inside = depth - first
        whole = size == self.piece
        inside[whole] = permute(hash_at(key, 1), self.piece, inside[whole])
        piece = self.starts[stream] + first
        shift = (hash_at(hash_at(key, 2), piece.astype(np.uint64)) >> 1).astype(np.int64) % size
        return self._samples(key, piece + (inside + shift) % size)

    def read_ahead(self, epoch: int, position: int, rows: Rows) -> None:
        """Prefetch the current and the next piece of each stream that feeds `rows`, once each."""
        number = position // self.streams // self.piece
        upcoming = [(epoch, number)]
        if (number + 1) * self.piece < self.lengths[0]:
            upcoming.append((epoch, number + 1))
        elif number >= _LONG_EPOCH:
            upcoming.append((epoch + 1, 0))
        new = [each for each in upcoming if each not in self._announced]
        if not new or position + self.setting.batching.size > self.setting.size:
            return  # In a short step the lanes do not have their usual rows.
        self._announced = set(upcoming)
        lanes = np.asarray(rows) * self.lanes // self.setting.batching.size
        streams = np.flatnonzero(np.isin(np.arange(self.streams) % self.lanes, lanes))
        for its_epoch, its_number in new:
            depths = np.arange(its_number * self.piece, (its_number + 1) * self.piece)
            places = (self.starts[streams, None] + depths)[depths < self.lengths[streams, None]]
            key = make_key("shard-local", self.setting.seed, its_epoch)
            prefetching.on_this_host(self.data._reader, self._samples(key, places).tolist())

    def _positions(self, key: int, start: int, stop: int) -> np.ndarray:
        """The positions of a step in the order of its rows: by lane, and shuffled in each."""
        positions = np.arange(start, stop)
        chance = hash_at(hash_at(key, 3), positions.astype(np.uint64))
        return positions[np.lexsort((chance, positions % self.lanes))]

    def _samples(self, key: int, places: np.ndarray) -> np.ndarray:
        """The samples at some places of the shuffled runs."""
        size = self.setting.size
        # Both rotations change with the epoch. The first moves the one short run, and the second
        # moves the places at which the dataset is cut into runs.
        run, inside = np.divmod((places + hash_at(key, 4) % size) % size, self.run)
        whole = run < size // self.run
        run[whole] = permute(hash_at(key, 5), size // self.run, run[whole])
        return (run * self.run + inside + hash_at(key, 6) % size) % size
