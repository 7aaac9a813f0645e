"""How an epoch's samples are cut into steps, and how a step is divided among processes."""

from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

# A loader replaces "auto" by one of the others before it starts.
LastBatch = Literal["short", "pad", "drop", "auto"]
Rows = range | np.ndarray


class Placement(Protocol):
    """Where the rows of a global batch go. Equal placements must compare equal."""

    @property
    def processes(self) -> int:
        """The global batch is `batch_size` times this."""

    @property
    def least(self) -> int:
        """The fewest rows that a step may have."""

    @property
    def multiple(self) -> int:
        """The rows of every step must be a multiple of this."""

    def rows(self, width: int) -> Rows:
        """Which rows this process holds of a step with `width` rows, in ascending order."""


@dataclass(frozen=True)
class Ranks:
    """Rank r of `processes` holds the r-th contiguous block of each step."""

    rank: int
    processes: int
    multiple = 1

    def __post_init__(self) -> None:
        if not 0 <= self.rank < self.processes:
            raise ValueError(
                f"rank={self.rank} is outside world_size={self.processes}. Ranks count from 0 to "
                "world_size - 1."
            )

    @property
    def least(self) -> int:
        return self.processes

    def rows(self, width: int) -> range:
        share, extra = divmod(width, self.processes)
        start = self.rank * share + min(self.rank, extra)
        return range(start, start + share + (self.rank < extra))


@dataclass(frozen=True)
class Batching:
    """Cuts samples into steps of `size` rows. `last_batch` says what becomes of the remainder.

    `least` and `multiple` are those of the `Placement`. Every answer depends only on how many
    samples are left, so a run that resumes anywhere is cut like an unbroken one.
    """

    size: int
    last_batch: LastBatch
    least: int = 1
    multiple: int = 1

    def __post_init__(self) -> None:
        for count, what in ((self.least, "ranks"), (self.multiple, "device shards")):
            if self.size % count:
                raise ValueError(
                    f"A global batch of {self.size} rows does not divide over {count} {what}. "
                    f"Use a multiple of {count}."
                )

    def steps(self, left: int) -> int:
        return left // self.size if self.last_batch == "drop" else -(-left // self.size)

    def take(self, left: int) -> int:
        """How many of the `left` samples the next step takes, or 0 if there is no next step."""
        if self.last_batch == "short" and 0 < left - self.size < self.least:
            return -(-left // 2)  # Two even steps, since the last would leave a rank empty.
        if self.last_batch == "drop" and left < self.size:
            return 0
        return min(left, self.size)

    def width(self, taken: int) -> int:
        """The rows, filler included, of a step with `taken` samples."""
        return self.size if self.last_batch == "pad" else taken

    def offset(self, samples: int, step: int) -> int:
        """How many of `samples` come before `step`."""
        before = max(step - 1, 0) * self.size
        return before + self.take(samples - before) if step else 0

    def check(self, left: int) -> None:
        """Raise now if the last step of `left` samples could not be divided among the ranks."""
        if self.last_batch != "short" or not left:
            return
        tail = left - self.offset(left, self.steps(left) - 1)
        if tail < self.least:
            problem = f"{self.least} ranks, none of which may get an empty batch"
        elif tail % self.multiple:
            problem = f"{self.multiple} device shards"
        else:
            return
        raise ValueError(
            f"{left} samples in global batches of {self.size} end with {left % self.size}, "
            f'which cannot be dealt to {problem}. Pass last_batch="pad" to fill the last batch '
            'and mark its rows in batch["valid"], or last_batch="drop" to leave those samples out.'
        )
