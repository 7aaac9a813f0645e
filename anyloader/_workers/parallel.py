"""The one parallel map under the whole-dataset jobs."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain, count, islice
from typing import Any, TypeVar

import numpy as np

from anyloader._workers.launching import do_without_workers, launcher_for
from anyloader._workers.options import RayWorkers, Workers, count_of, one_of
from anyloader._workers.pool import Lookahead, Pool
from anyloader._workers.snapshot import Unsendable
from anyloader._workers.work import Turn, Work

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class _Calls(Work):
    function: Callable[..., Any]
    describer: Callable[[int], str] | None

    def run(self, task: Any, turn: Turn) -> Any:
        return self.function(task, turn.heartbeat) if self.describer else self.function(task)

    def describe(self, index: int) -> str:
        assert self.describer
        return self.describer(index)


class _Numbered:
    """Tasks by their number. Each is kept until it is done, since the pool may ask for it twice."""

    def __init__(self, tasks: Iterable[Any]) -> None:
        self._tasks = enumerate(tasks)
        self._kept: dict[int, Any] = {}
        self._error: Exception | None = None

    def locate(self, number: int) -> tuple[int, Any, int] | None:
        if number not in self._kept and not self._error:
            try:
                self._kept.update(islice(self._tasks, 1))
            except Exception as error:  # The results of the earlier tasks come first.
                self._error = error
        return (number, self._kept[number], number + 1) if number in self._kept else None

    def __iter__(self) -> Iterator[int]:
        for number in count():
            if not self.locate(number):
                break
            yield number
            del self._kept[number]
        if self._error:
            raise self._error


def parallel_map(
    function: Callable[..., _Result],
    tasks: Iterable[Any],
    workers: Workers | None = None,
    *,
    describe: Callable[[int], str] | None = None,
    timeout: float = 0,
) -> Generator[_Result, None, None]:
    """`function` of each task, in order. The workers end when the generator ends or is closed.

    Args:
        function: It is sent to each worker once. A task runs again if its worker dies, and an
            error is raised when its task's result is due.
        tasks: They are taken only a little ahead of the results.
        workers: A `RayWorkers`, or a number of local processes, where 0 means this process. By
            default there is one for each core.
        describe: Puts a sample's index into words. With it, the call is `function(task,
            heartbeat)`. `heartbeat(index)` says which sample comes next, and raises a
            `BadSampleError` if that sample keeps killing workers.
        timeout: The seconds that a worker may spend between two heartbeats. 0 is no limit.
    """
    workers, work, tasks = one_of(workers, None), _Calls(function, describe), iter(tasks)
    first = list(islice(tasks, 1))
    tasks, pool = chain(first, tasks), None
    if first and (chosen := count_of(None) if workers is None else workers):
        try:
            pool = Pool(work, launcher_for(chosen), Lookahead.within(None), timeout)
        except Unsendable as error:
            do_without_workers(error, workers is not None)
    if pool is None:
        turn = Turn(np.empty, lambda index: None, is_remote=False)
        yield from (work.run(task, turn) for task in tasks)
        return
    with closing(pool):
        for number in (numbered := _Numbered(tasks)):
            yield pool.get(number, numbered.locate).value


@contextmanager
def keep_cluster(workers: Workers | None) -> Iterator[None]:
    """Stay connected to Ray between several maps, so that a local cluster starts only once."""
    with closing(launcher_for(workers)) if isinstance(workers, RayWorkers) else nullcontext():
        yield
