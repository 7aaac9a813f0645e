"""The parallel map on local workers."""

import os
import signal
import threading
from contextlib import closing
from itertools import count, islice

import numpy as np
import psutil
import pytest

import anyloader as al
from anyloader._workers.parallel import parallel_map
from tests.helpers import indices, numbers


@pytest.mark.parametrize("workers", [0, 2])
def test_results_and_errors_come_in_order(workers):
    def tasks():
        yield from (np.full(40_000 * (n % 3), n) for n in range(30))
        raise KeyError("no more")

    results = parallel_map(lambda task: task + 1, tasks(), workers)
    kept = list(islice(results, 30))
    assert [each.sum() for each in kept] == [(n + 1) * 40_000 * (n % 3) for n in range(30)]
    with pytest.raises(KeyError, match="no more"):
        next(results)


def test_tasks_are_taken_lazily_and_closing_ends_the_workers():
    tasks = count()
    with closing(parallel_map(lambda _: os.getpid(), tasks, 2)) as results:
        processes = set(islice(results, 10))
    assert next(tasks) <= 10 + 2 * 2 and len(processes) == 2
    assert not any(map(psutil.pid_exists, processes))
    assert list(parallel_map(abs, [], 2)) == []


def test_a_sample_that_keeps_killing_workers_is_named_when_it_is_due():
    def read(task, heartbeat):
        heartbeat(task)
        return os.kill(os.getpid(), signal.SIGKILL) if task == 2 else task

    results = parallel_map(read, range(4), 1, describe="row {}".format)
    assert [next(results), next(results)] == [0, 1]
    with pytest.raises(al.BadSampleError, match="row 2: it keeps killing"):
        next(results)


def test_a_function_that_cannot_be_sent_runs_here_unless_workers_were_asked_for():
    lock = threading.Lock()
    with pytest.warns(UserWarning, match="cannot be sent"):
        assert list(parallel_map(lambda _: lock.locked(), [1])) == [False]
    with pytest.raises(TypeError, match="cannot be sent"):
        list(parallel_map(lambda _: lock.locked(), [1], 1))


def test_workers_takes_a_number_and_excludes_num_workers():
    with al.Loader(numbers(4).with_defaults(num_workers=3), 2, workers=1) as loader:
        assert indices(loader) == [[0, 1], [2, 3]] and loader.stats().workers == 1
    for wrong, remedy in [
        ({"workers": al.RayWorkers(2), "num_workers": 0}, "Leave out num_workers"),
        ({"num_workers": al.RayWorkers(2)}, r"Pass workers=RayWorkers\(2\)"),
        ({"workers": "ray"}, "al.RayWorkers"),
    ]:
        with pytest.raises(ValueError, match=remedy):
            al.Loader(numbers(4), 2, **wrong)
    with pytest.raises(ValueError, match="at least 1"):
        al.RayWorkers(0)
