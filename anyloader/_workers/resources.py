"""This process's share of the machine: of its cores, and of its memory."""

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_MAX_DEFAULT_WORKERS = 32
_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
# Set by launchers that start the ranks of a machine as their own children.
_LAUNCHED_RANKS = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def default_workers(neighbours: int = 1) -> int:
    """One worker for each core of this rank's share. Above four cores, one is left to the trainer.

    `neighbours` is how many ranks share this machine, in case their launcher does not say.
    """
    own = usable_cores()
    shared = min(_allocated_cores(own), _quota())
    cores = max(int(min(own, shared / _local_ranks(neighbours))), 1)
    return min(cores if cores <= 4 else cores - 1, _MAX_DEFAULT_WORKERS)


def usable_cores() -> int:
    """The cores that this process's affinity and the quotas of its cgroups leave it."""
    return int(min(_affinity(0), _quota()))


def default_prefetch_bytes(neighbours: int) -> int:
    """An eighth of this rank's share of the memory."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for group in _cgroups("memory"):
        limits += _numbers(group / "memory.max") + _numbers(group / "memory.limit_in_bytes")
    return min(limits) // _local_ranks(neighbours) // 8


def _allocated_cores(own: int) -> int:
    """The cores of all the ranks on this machine together, given that this one may use `own`.

    That is more than `own` where the launcher has bound each rank to some of the cores.
    """
    tasks = _slurm_tasks("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
    if per_task := _variable("SLURM_CPUS_PER_TASK"):
        return per_task * (tasks or _slurm_tasks("SLURM_TASKS_PER_NODE") or 1)
    if on_node := _variable("SLURM_CPUS_ON_NODE"):
        return on_node
    if tasks or _variable(*_LAUNCHED_RANKS):
        with suppress(OSError):
            return max(own, _affinity(os.getppid()))  # The launcher itself is not bound.
    return own


def _local_ranks(neighbours: int) -> int:
    tasks = _slurm_tasks("SLURM_STEP_TASKS_PER_NODE", "SLURM_NTASKS_PER_NODE")
    # One Slurm task may start several ranks, so Slurm's count can be too low.
    return _variable(*_LAUNCHED_RANKS) or max(tasks, neighbours)


def _slurm_tasks(*names: str) -> int:
    """This node's entry in the first of these lists that is set, such as "4(x2),3", or 0."""
    for name in names:
        runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get(name, ""))
        if counts := [int(count) for count, times in runs for _ in range(int(times or 1))]:
            return counts[min(_variable("SLURM_NODEID"), len(counts) - 1)]
    return 0


def _variable(*names: str) -> int:
    """The first of these environment variables that holds a positive number, or 0."""
    texts = (os.environ.get(name, "") for name in names)
    return next((int(text) for text in texts if text.isdecimal() and int(text)), 0)


def _affinity(process: int) -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(process))
    return os.cpu_count() or 1


def _quota() -> float:
    """The cores' worth of time that the strictest cgroup allows, rounded up, or infinity."""
    quotas = [
        _numbers(group / "cpu.max")
        or _numbers(group / "cpu.cfs_quota_us") + _numbers(group / "cpu.cfs_period_us")
        for group in _cgroups("cpu")
    ]
    return min((math.ceil(q[0] / q[1]) for q in quotas if len(q) == 2), default=math.inf)


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's cgroup and of all that enclose it, in versions 1 and 2.

    A container may see only the inner part of the tree, so some of them may not exist.
    """
    roots = {"": _CGROUPS, controller: _CGROUPS / controller}
    yield from roots.values()
    with suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            parts = Path(path).parts[1:]
            for name in roots.keys() & controllers.split(","):
                yield from (roots[name].joinpath(*parts[: n + 1]) for n in range(len(parts)))


def _numbers(file: Path) -> list[int]:
    """The numbers in a control file, or none if it is missing or sets no limit."""
    try:
        words = file.read_text().split()
    except OSError:
        return []
    return [int(word) for word in words] if all(word.isdecimal() for word in words) else []
