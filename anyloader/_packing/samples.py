"""Loading the samples that go into a pack, and what happens to one that is bad."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from anyloader._core.context import Context
from anyloader._core.errors import BadSampleError, cause_of, is_samples_fault
from anyloader._core.kinds import FieldKinds
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._packing.inputs import input_hash
from anyloader._packing.recoding import Recoding
from anyloader._workers.work import Heartbeat
from anyloader.sampler._plan import draw_keys

NO_HASH = b""  # Stands for a sample that could not be loaded.


@dataclass(frozen=True)
class Samples:
    """A dataset, with the choices that decide what a pack of it holds."""

    data: Dataset
    recoding: Recoding
    skip_bad: bool

    def __len__(self) -> int:
        return len(self.data)

    def describe(self, index: int) -> str:
        return self.data._reader.describe(index)

    def load(
        self,
        rows: range,
        heartbeat: Heartbeat,
        use: Callable[[int, Sample, FieldKinds], object] = lambda *_: None,
    ) -> tuple[list[bytes], list[dict[str, Any]]]:
        """Give each sample to `use`, with its index and its kinds of field.

        Returns:
            The hash of each sample, and the index and the reason of each that was left out.
        """
        reader, hashes, skipped = self.data._reader, [NO_HASH] * len(rows), []
        reader.prefetch(rows)
        for index, key in zip(rows, draw_keys(0, 0, rows.start, rows.stop).tolist(), strict=True):
            try:
                heartbeat(index)
                with reader.keep_globals():
                    sample = reader.load(index, key, context := Context())
                self.recoding.check(sample, context.kinds)
                hashes[index - rows.start] = input_hash(sample, context.kinds)
                use(index, sample, context.kinds)
            except Exception as error:
                if not is_samples_fault(error):
                    raise
                if not self.skip_bad:
                    raise BadSampleError(
                        f"{self.describe(index)} cannot be packed. {cause_of(error)} Repair it and "
                        "run this again, or leave such samples out with --skip-bad (skip_bad=True)."
                    ) from error
                skipped.append({"index": index, "reason": cause_of(error)})
        return hashes, skipped
