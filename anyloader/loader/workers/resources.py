"""This process's share of the machine."""

import math
import os
from pathlib import Path

_MAX_DEFAULT_WORKERS = 32
_LOCAL_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


def default_workers(neighbours: int = 1) -> int:
    """One for each core. With more than four cores, one is left to the trainer.

    `neighbours` is how many ranks share this machine, if its launcher does not say.
    """
    cores, ranks = usable_cores(), _local_ranks(neighbours)
    if cores > (os.cpu_count() or 1) // ranks:  # Not yet split by the launcher.
        cores = max(cores // ranks, 1)
    return min(cores if cores <= 4 else cores - 1, _MAX_DEFAULT_WORKERS)


def usable_cores() -> int:
    """The cores that affinity and a container's quota leave."""
    cores = (
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )
    quota = _cgroup("cpu.max") or _cgroup("cpu/cpu.cfs_quota_us") + _cgroup("cpu/cpu.cfs_period_us")
    return min(cores, math.ceil(quota[0] / quota[1])) if len(quota) == 2 else cores


def default_prefetch_bytes(neighbours: int) -> int:
    """An eighth of this process's share of the memory."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limits = [physical, *_cgroup("memory.max"), *_cgroup("memory/memory.limit_in_bytes")]
    return min(limits) // _local_ranks(neighbours) // 8


def _local_ranks(otherwise: int) -> int:
    counts = (os.environ.get(name, "") for name in _LOCAL_RANKS)
    return next((int(count) for count in counts if count.isdecimal() and int(count)), otherwise)


def _cgroup(name: str) -> list[int]:
    """The numbers in a control file, or none if it is missing or sets no limit."""
    try:
        words = Path("/sys/fs/cgroup", name).read_text().split()
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []
