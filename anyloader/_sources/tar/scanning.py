"""Scanning many shards as a dataset is opened: here, on threads or in processes, as it pays."""

import os
import time
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import TypeVar

from anyloader import _storage as storage
from anyloader._sources.tar.scan import KeyRule, Shard, scan_shard
from anyloader._storage import Stamp
from anyloader._storage.threads import Threads
from anyloader._workers.options import count_of
from anyloader._workers.parallel import parallel_map

# The most that every host of a job may scan for itself. A remote scan downloads everything, and
# one on a mounted filesystem reads only the headers.
_EACH_HOST_REMOTE_BYTES = 1 << 30
_EACH_HOST_BYTES = 64 << 30
_TRIAL_SECONDS = 0.1  # Scanning for this long shows how much work the rest is.
_PROCESS_SECONDS = 0.75  # The least work that repays starting a process.
_TASK_SECONDS = 0.1

_T = TypeVar("_T")
_threads = Threads(16)


def scan_shards(stamps: Mapping[str, Stamp], rule: KeyRule) -> list[Shard]:
    """The index of each of these shards, in order."""
    _refuse_scan_by_every_host({location: stamp.size for location, stamp in stamps.items()})
    shards, done = list[Shard](), 0
    started, worked = time.perf_counter(), time.thread_time()
    for location, stamp in stamps.items():
        if storage.is_remote(location) or (done and time.perf_counter() > started + _TRIAL_SECONDS):
            break
        shards.append(scan_shard(location, stamp, rule))
        done += stamp.size
    rest = list(stamps.items())[len(shards) :]
    left = sum(stamp.size for _, stamp in rest)
    seconds = (time.thread_time() - worked) * left / done if done else 0
    if (processes := min(count_of(None), len(rest), int(seconds / _PROCESS_SECONDS))) < 2:
        return shards + _scan_here(rule, dict(rest))
    size = max(int(len(rest) * _TASK_SECONDS / seconds), 1)
    tasks = (dict(rest[start : start + size]) for start in range(0, len(rest), size))
    return shards + list(chain(*parallel_map(partial(_scan_here, rule), tasks, processes)))


def _scan_here(rule: KeyRule, stamps: Mapping[str, Stamp]) -> list[Shard]:
    return map_files(lambda each: scan_shard(each, stamps[each], rule), list(stamps))


def map_files(function: Callable[[str], _T], locations: list[str]) -> list[_T]:
    """`function` of each location: in turn at first, and on threads if that mostly waits."""
    results, started, worked = list[_T](), time.perf_counter(), time.thread_time()
    for location in locations:
        waited = time.perf_counter() - started - (spent := time.thread_time() - worked)
        if storage.is_remote(location) or waited > 2 * spent + 0.1:
            break
        results.append(function(location))
    return results + _threads.map(function, locations[len(results) :])


def _refuse_scan_by_every_host(sizes: Mapping[str, int]) -> None:
    total = sum(sizes.values())
    remote = sum(size for location, size in sizes.items() if storage.is_remote(location))
    if (remote > _EACH_HOST_REMOTE_BYTES or total > _EACH_HOST_BYTES) and _on_several_hosts():
        raise ValueError(
            f"{len(sizes):,} shards ({total / 1e9:,.1f} GB), such as {next(iter(sizes))}, "
            "are in no index, and every host of this job would scan them all. Run `anyloader "
            "index SHARDS` once. If the data is read-only, add `--output FILE` and pass "
            "index=FILE to webdataset()."
        )


def _on_several_hosts() -> bool:
    """By what torchrun, Open MPI, Slurm and Cloud TPU tell their processes."""

    def count(name: str) -> int:
        return int(value) if (value := os.environ.get(name, "")).isdecimal() else 0

    return (
        0 < count("LOCAL_WORLD_SIZE") < count("WORLD_SIZE")
        or 0 < count("OMPI_COMM_WORLD_LOCAL_SIZE") < count("OMPI_COMM_WORLD_SIZE")
        or count("SLURM_STEP_NUM_NODES") > 1
        or "," in os.environ.get("TPU_WORKER_HOSTNAMES", "")
    )
