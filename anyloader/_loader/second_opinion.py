"""Making sure that a sample which failed on a Ray node is at fault, and not that node."""

from itertools import count

import numpy as np

from anyloader._batch.failures import Failure
from anyloader._core.errors import PipelineError
from anyloader._loader.read_ahead import StepRows
from anyloader._loader.work import BatchWork
from anyloader._workers.local import LocalLauncher
from anyloader._workers.pool import Lookahead, Pool
from anyloader.sampler._batching import Rows
from anyloader.sampler._plan import Cursor


class SecondOpinion:
    """Loads each such sample once more, in a worker on the trainer's machine.

    Comparing files does not cover those that users' code opens through a C library, as
    `cv2.imread` does, nor a node that lacks a codec.
    """

    def __init__(self, work: BatchWork, timeout: float) -> None:
        self._work, self._timeout = work, timeout
        self._pool: Pool | None = None
        self._confirmed: set[int] = set()
        self._numbers = count()

    def check(self, at: Cursor, rows: Rows, failures: list[Failure], node: str) -> None:
        """Raise if any of the samples that failed in these rows on `node` can be loaded here."""
        if not (new := [each for each in failures if each.sample not in self._confirmed]):
            return
        indices = self._work.sampler.plan(*at).indices[rows].reshape(len(rows), -1)
        suspects = np.asarray(rows)[np.isin(indices, [each.sample for each in new]).any(axis=1)]
        if not (self._pool and self._pool.is_open):
            self._pool = Pool(self._work, LocalLauncher(1), Lookahead(1, 0, 0), self._timeout)
        task = StepRows(at, suspects if len(suspects) else rows), ()
        number = next(self._numbers)
        try:
            made = self._pool.get(number, lambda n: (n, task, -1) if n == number else None).value
        except Exception:  # Nor does it load here, so nothing speaks against the node.
            made = None
        for failure in new:
            if made and all(each.sample != failure.sample for each in made.failures):
                raise PipelineError(
                    f"A sample that loads on the trainer's machine failed on {node}, so on_error "
                    "does not cover it. Give that node the same files and software, or keep the "
                    f"workers off it with RayWorkers(resources=...). It was {failure.reason}"
                )
            self._confirmed.add(failure.sample)

    def close(self) -> None:
        if self._pool:
            self._pool.close()
