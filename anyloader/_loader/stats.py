"""`loader.stats()`: how fast batches came, how long training waited, and what to do about it."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from anyloader._core.stopwatch import COLLATE, DECODE, READ, RESIZE

TRAINING, DELIVERY = "training", "delivery"
# Training that waits for less than this share of its time has nothing to gain from the loader.
_NEGLIGIBLE_WAIT = 0.05
_ADVICE = {
    TRAINING: "The loader keeps up: training hardly waits for it.",
    DELIVERY: (
        "The workers were idle for most of the time that training waited. Either the network or "
        "this process cannot take batches in as fast as they are made, or a node was lost. Put "
        "Normalize last, so that images travel as bytes, and try larger batches."
    ),
    READ: (
        "Reading the source takes longest. If its storage is slow, use more workers than cores, "
        "data.cache(dir) on a local disk, or for remote shards order=al.ShardLocal(). A wrapped "
        "dataset also decodes here: one of anyloader's own sources decodes only what is needed."
    ),
    DECODE: (
        "Decoding takes longest. For JPEGs, data.cache(dir) or `anyloader pack` decode only the "
        "tiles under the crop, without loss. `anyloader pack --max-side` shrinks large images and "
        "videos, and `--raw` stores pixels."
    ),
    RESIZE: (
        "Resizing and writing pixels takes longest. Crop before resizing, resize only once, and "
        "put Normalize last, so that an accelerator can finish it."
    ),
    COLLATE: "Joining samples into batches takes longest. Drop unused fields with select().",
}
_TRANSFORM_ADVICE = (
    "{} takes longest. Run it after the crop or resize, on fewer pixels. If it is your own, see "
    "whether a built-in transform does its work, or do it once with `anyloader pack`."
)


@dataclass(frozen=True)
class Stats:
    """How one process's loader has performed. Print it for a table.

    Attributes:
        batches: The number of batches that were handed over.
        samples: The number of rows in them.
        seconds: The time spent in loops over the loader, both training and waiting.
        samples_per_second: `samples` divided by `seconds`.
        waited_seconds: The part of `seconds` that was spent waiting for batches.
        waited_share: The same as a share, from 0 to 1.
        startup_seconds: The wait for each worker's first batch. Once there are later batches, no
            other figure includes it.
        workers: The number of workers. On Ray, those that wait for room do not count.
        stages: The seconds that a worker spends on one sample in each stage, longest first.
        bottleneck: The longest stage, or "training" if the loader keeps up. It is "delivery" if
            training waits while workers on Ray are idle, and None before the first batch.
        advice: What to do about the bottleneck.
    """

    batches: int
    samples: int
    seconds: float
    samples_per_second: float
    waited_seconds: float
    waited_share: float
    startup_seconds: float
    workers: int
    stages: dict[str, float]
    bottleneck: str | None
    advice: str

    def as_dict(self) -> dict[str, Any]:
        """The same figures as JSON values, for a logger."""
        return asdict(self)

    def __repr__(self) -> str:
        total, width = sum(self.stages.values()), max(map(len, self.stages), default=0)
        lines = [
            f"{self.samples_per_second:,.0f} samples/s over {self.batches:,} batches, with "
            f"{self.workers} workers. Start-up took {self.startup_seconds:.2f} s.",
            f"Waited for {self.waited_seconds:.2f} of {self.seconds:.2f} s "
            f"({self.waited_share:.0%}).",
            *(
                f"  {stage:<{width}} {1e6 * seconds:>12,.1f} us a sample {seconds / total:>5.0%}"
                for stage, seconds in self.stages.items()
            ),
            f"Bottleneck: {self.bottleneck}. {self.advice}",
        ]
        return "\n".join(lines) if self.batches else self.advice


class Meter:
    """Adds up a loader's batches."""

    def __init__(self) -> None:
        self._startup = 0.0
        self._warming = 0  # Batches still to come that are some worker's first.
        self._is_warm = False  # Whether a batch has come since those.
        self._clear()

    def expect_start(self, workers: int) -> None:
        self._warming = max(workers, 1)

    def record(
        self, samples: int, trained: float, waited: float, stages: Mapping[str, float]
    ) -> None:
        """One batch, which was asked for after `trained` seconds and came after `waited`."""
        if self._warming:
            self._warming -= 1
            self._startup += waited
            if self._is_warm:  # Start-up batches are counted only while there are no others.
                return
        elif not self._is_warm:
            self._is_warm = True
            self._clear()
        self._batches += 1
        self._samples += samples
        self._trained += trained
        self._waited += waited
        for stage, seconds in stages.items():
            self._stages[stage] += seconds

    def stats(self, workers: int, hint: str, is_columnar: bool, is_remote: bool) -> Stats:
        """The figures so far. `hint` says how more workers could be at work, if they could."""
        seconds = self._trained + self._waited
        share = self._waited / seconds if seconds else 0.0
        stages = {name: total / self._samples for name, total in self._stages.most_common()}
        bottleneck = next(iter(stages), None) if share >= _NEGLIGIBLE_WAIT else TRAINING
        worked = self._stages.total() / max(workers, 1)
        if is_remote and bottleneck != TRAINING and worked < self._waited / 2:
            bottleneck = DELIVERY
        advice = _ADVICE.get(bottleneck or "") or _TRANSFORM_ADVICE.format(bottleneck)
        if not self._batches:
            bottleneck, advice = None, "No batch has been loaded yet."
        elif is_columnar and bottleneck == READ:
            advice = "Whole batches are sliced from columns. Larger ones cost less for each sample."
        elif bottleneck != TRAINING and hint:
            advice = f"{hint} {advice}"
        rate = self._samples / seconds if seconds else 0.0
        counts = self._batches, self._samples, seconds, rate, self._waited, share
        return Stats(*counts, self._startup, workers, stages, bottleneck, advice)

    def reset(self) -> None:
        self._startup = 0.0
        self._clear()

    def _clear(self) -> None:
        self._batches = self._samples = 0
        self._trained = self._waited = 0.0
        self._stages: Any = Counter()
