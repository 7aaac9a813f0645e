"""A job: one function over all the rows of something, in parallel, and resumed after a failure."""

import logging
import sys
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, Self, TypeVar

from anyloader._jobs.keys import UnkeyableError, key_of
from anyloader._jobs.saved_runs import FinishedRun, SavedRuns, is_current, record_of
from anyloader._storage import forget_files
from anyloader._storage.watching import watching
from anyloader._workers.options import Workers, count_of, one_of, with_count
from anyloader._workers.parallel import parallel_map
from anyloader._workers.work import Heartbeat

if TYPE_CHECKING:
    from tqdm import tqdm

# The first rows are done in this process. Their pace says whether workers would repay their start.
_TRIAL_SECONDS, _WORTH_SECONDS = 0.2, 2
# A run takes about this long. With more workers than this, it takes longer in proportion.
_RUN_SECONDS, _MANY_WORKERS = 0.25, 64
_MOST_ROWS = 16384
# The most that is hashed for a key, which takes far less time than doing the rows.
_KEY_BYTES, _KEY_BYTES_FOR_A_ROW = 64 << 20, 1024
# The key is made again once the rows have taken this many times as long as making it does.
_WORK_FOR_A_KEY = 30
# A job that cannot resume says so if this much of it is left.
_LONG_SECONDS = 120

_T = TypeVar("_T")
logger = logging.getLogger("anyloader")


@dataclass(frozen=True)
class IfWorthIt:
    """Workers that are started only if this process would need more than two seconds."""

    workers: Workers | None = None


IF_WORTH_IT = IfWorthIt()
# Any other workers are always started, and None is one for each core.
JobWorkers = Workers | IfWorthIt | None


def asked_for(workers: Workers | None) -> JobWorkers:
    """The workers that a user has given, checked, or else local ones if they are worth it."""
    return IF_WORTH_IT if workers is None else one_of(workers, None)


class RowWork(ABC, Generic[_T]):
    """What a job does with a run of rows. It is sent to each worker once.

    Attributes:
        fewest_rows: The length of the shortest run that is worth making.
        timeout: The seconds that a worker may spend between two heartbeats. 0 is no limit.
    """

    fewest_rows, timeout = 1, 0

    @abstractmethod
    def __len__(self) -> int:
        """The number of rows."""

    @abstractmethod
    def do(self, rows: range, heartbeat: Heartbeat) -> _T:
        """The result for these rows, made of plain values and arrays."""

    @abstractmethod
    def describe(self, index: int) -> str:
        """For messages: what the index that was given to the heartbeat stands for."""

    def retry_bad(self, rows: range, result: _T, heartbeat: Heartbeat) -> _T:
        """A saved result, with its bad rows done again: their cause may not show in any stamp."""
        return result

    def inputs(self) -> object:
        """All that the results depend on, apart from the files that are read by name."""
        return self

    def memory(self) -> str | None:
        """A digest of what a user's function may remember of the rows, such as the ids so far."""
        return None


class _RunTask(NamedTuple):
    rows: range
    saved: FinishedRun | None = None


class _RunOutcome(NamedTuple):
    run: FinishedRun
    seconds: float | None  # None if the saved run was still good.
    may_be_saved: bool | None  # Also for the runs before it that had None, which is "not known".


@dataclass
class _Runner:
    """Does one run, or finds that the saved one is still good.

    Attributes:
        is_saved: Whether results are to be saved, for which the files that they read are noted.
        is_alone: Whether it gets every row. A user's function may then keep state, such as the ids
            that it has seen, and would be wrong if a resumed job left rows out. So runs are saved
            only as far as the key is seen to stay the same.
    """

    work: RowWork[Any]
    is_saved: bool = False
    is_alone: bool = False
    _first_key: str | UnkeyableError | None = None
    _next_check: float = 0

    def __call__(self, task: _RunTask, heartbeat: Heartbeat) -> _RunOutcome:
        (rows, saved), work = task, self.work
        if self.is_saved and self.is_alone and not self._first_key:
            self._first_key = _key(work)
        if saved and is_current(saved.files or b""):
            run = saved._replace(result=work.retry_bad(rows, saved.result, heartbeat))
            return _RunOutcome(run, None, self._may_be_saved())
        started = time.perf_counter()
        with watching() if self.is_saved else nullcontext() as files:
            result = work.do(rows, heartbeat)
        seconds = time.perf_counter() - started
        run = FinishedRun(rows.start, rows.stop, result, record_of(files) if files else None)
        return _RunOutcome(run, seconds, self._may_be_saved())

    def _may_be_saved(self) -> bool | None:
        if self.is_saved and self.is_alone:
            if (now := time.perf_counter()) < self._next_check:
                return None
            self.is_saved = _key(self.work) == self._first_key  # No error equals another.
            self._next_check = now + (time.perf_counter() - now) * _WORK_FOR_A_KEY
        return self.is_saved


def _key(work: RowWork[Any]) -> str | UnkeyableError:
    pillow = sys.modules.get("PIL.ImageFile")
    settings = sys.version, bool(pillow and pillow.LOAD_TRUNCATED_IMAGES)
    most_bytes = _KEY_BYTES + _KEY_BYTES_FOR_A_ROW * len(work)
    try:
        return key_of((type(work), work.inputs(), settings), most_bytes)
    except UnkeyableError as error:
        return error.with_traceback(None)


class Job(Generic[_T]):
    """Use it in a `with` block. If that ends in an error, the finished runs stay in the cache.

    Args:
        work: What to do with each run of rows.
        title: For the progress bar, such as "Checking".
        unit: What a row is, for the progress bar.
        progress: Whether to show a bar. By default, only on a terminal.
    """

    def __init__(
        self, work: RowWork[_T], title: str, unit: str = "samples", progress: bool | None = None
    ) -> None:
        self._work, self._title, self._unit, self._progress = work, title, unit, progress
        self._seconds_a_row, self._longest, self._long_runs = 0.0, 0, 0
        self._remembers = False  # Whether the work is known to change its `memory`.
        self._hindrance = ""  # Why it cannot resume, until that has been said.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if saved := vars(self).get("_saved"):
            saved.flush() if error else saved.clear()
            if error and saved.has_any:
                error.add_note(
                    f"{self._title} will go on from where it stopped if you run it again."
                )

    def results(
        self, workers: JobWorkers, start: int = 0, stop: int | None = None
    ) -> Generator[tuple[range, _T], None, None]:
        """Each run of rows from `start` up to `stop`, in order, with its result."""
        stop = len(self._work) if stop is None else stop
        forget_files()
        with progress_bar(self._title, self._unit, start, stop, self._progress) as bar:
            if isinstance(workers, IfWorthIt):
                for rows, result in self._trial(start, stop):
                    yield rows, result
                    start = rows.stop
                    bar.update(len(rows))
                workers = 0 if self._remembers else workers.workers  # Each would get only some.
            workers = one_of(workers, None)
            with closing(self._in_workers(workers, start, stop)) as runs:
                for run in runs:
                    yield range(run.start, run.stop), run.result
                    bar.update(run.stop - run.start)

    def keep(self, run: FinishedRun) -> None:
        """Save a result that was found along the way of other work, for a later `results`."""
        if self._saved:
            self._saved.add(run)
            self._saved.flush()

    @cached_property
    def _saved(self) -> SavedRuns | None:
        """The runs under the key of this job, or None if it has no key."""
        if isinstance(key := _key(self._work), str):
            return SavedRuns(key)
        self._hindrance = str(key)
        return None

    def _trial(self, start: int, stop: int) -> Iterator[tuple[range, _T]]:
        """Do rows here, until all are done or it is clear that the rest would take long."""
        runner, spent, memory = _Runner(self._work), 0.0, None
        while start < stop:
            is_first = not self._longest  # That run may import and compile, so it is not timed.
            rows = range(start, min(start + self._run_length(1, stop - start), stop))
            run, seconds, _ = done = runner(_RunTask(rows), lambda index: None)
            self._note_pace(done)
            yield rows, run.result
            start, spent = rows.stop, 0 if is_first else spent + (seconds or 0)
            if memory:  # This was one more run, to see whether the work remembers its rows.
                self._remembers = self._work.memory() != memory
                return
            is_long = self._seconds_a_row * (stop - start) > _WORTH_SECONDS
            if spent > _TRIAL_SECONDS and is_long and not (memory := self._work.memory()):
                return

    def _in_workers(
        self, workers: Workers | None, start: int, stop: int
    ) -> Generator[FinishedRun, None, None]:
        if start == stop:
            return
        count = min(count_of(workers), -(-(stop - start) // self._work.fewest_rows))
        workers = workers and with_count(workers, count)
        runner = _Runner(self._work, is_saved=self._saved is not None, is_alone=count <= 1)
        # Each task in the making, with the entry in which it was saved, if it was.
        entries: deque[tuple[str | None, _RunTask]] = deque()
        to_save: list[tuple[FinishedRun, str | None, bool]] = []

        def tasks() -> Iterator[_RunTask]:
            for entry, task in self._tasks(count, start, stop):
                entries.append((entry, task))
                yield task

        describe, timeout = self._work.describe, self._work.timeout
        dones = parallel_map(runner, tasks(), workers, describe=describe, timeout=timeout)
        with closing(dones):
            for done in dones:
                self._note_pace(done)
                self._warn_if_long(stop - done.run.stop, count)
                (entry, task), is_new = entries.popleft(), done.seconds is not None
                # What `retry_bad` has mended is not saved, since its files were not noted.
                to_save.append(
                    (task.saved if task.saved and not is_new else done.run, entry, is_new)
                )
                if done.may_be_saved and self._saved:
                    for each in to_save:
                        self._saved.add(*each)
                if done.may_be_saved is not None:
                    to_save.clear()
                yield done.run

    def _tasks(self, count: int, start: int, stop: int) -> Iterator[tuple[str | None, _RunTask]]:
        """The saved runs, each with its entry, and new runs for the rows between them."""

        def new(until: int) -> Iterator[tuple[None, _RunTask]]:
            nonlocal start
            while start < until:
                rows = range(start, min(start + self._run_length(count, stop - start), until))
                start = rows.stop
                yield None, _RunTask(rows)

        for entry, run in self._saved or ():
            if start <= run.start and run.stop <= stop:
                yield from new(run.start)
                start = run.stop
                yield entry, _RunTask(range(run.start, run.stop), run)
        yield from new(stop)

    def _run_length(self, count: int, left: int) -> int:
        """How many rows the next run gets. Runs start short, and are short again near the end."""
        seconds = _RUN_SECONDS * max(count / _MANY_WORKERS, 1)
        length = min(int(seconds / (self._seconds_a_row or 1)), _MOST_ROWS)
        if count > 1:
            length = min(length, max(left // (2 * count), length // 8))
        return max(min(length, 4 * self._longest), self._work.fewest_rows)

    def _warn_if_long(self, rows_left: int, count: int) -> None:
        seconds = self._seconds_a_row * rows_left / max(count, 1)
        # The first run of a worker may import and compile, so its pace says little.
        self._long_runs = self._long_runs + 1 if seconds > _LONG_SECONDS else 0
        if self._hindrance and self._long_runs > count:
            message = "%s will start over if it is interrupted, because %s. See docs/jobs.md."
            logger.warning(message, self._title, self._hindrance)
            self._hindrance = ""

    def _note_pace(self, done: _RunOutcome) -> None:
        if done.seconds is not None:
            rows = done.run.stop - done.run.start
            self._seconds_a_row, self._longest = done.seconds / rows, max(self._longest, rows)


def progress_bar(
    title: str, unit: str, start: int, stop: int, is_shown: bool | None
) -> "tqdm[Any]":
    """A bar on standard error. With `is_shown=None`, only on a terminal and after a second."""
    from tqdm import tqdm

    hidden = None if is_shown is None else not is_shown
    delay = 0 if is_shown else 1
    return tqdm(None, title, stop, unit=f" {unit}", initial=start, disable=hidden, delay=delay)
