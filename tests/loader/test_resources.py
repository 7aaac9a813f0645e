"""What loaders take of the machine: cores, memory and open files."""

import os
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

import anyloader as al
from anyloader._workers import resources
from tests.helpers import numbers

MB = 1 << 20


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """A machine of 128 cores, of which this process and its parent may use some."""

    def set_up(own, parent=128, cgroups="", files=None, **variables):
        for name in [name for name in os.environ if "SLURM" in name or "LOCAL" in name]:
            monkeypatch.delenv(name)
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        for name, text in {"own": cgroups, **(files or {})}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(os, "cpu_count", lambda: 128)
        monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(parent if pid else own))
        monkeypatch.setattr(resources, "_CGROUPS", tmp_path)
        monkeypatch.setattr(resources, "_OWN_CGROUPS", tmp_path / "own")

    return set_up


@pytest.mark.parametrize(
    ("own", "parent", "variables", "workers"),
    [
        (128, 128, {}, 32),
        (3, 128, {}, 3),
        (32, 32, {"LOCAL_WORLD_SIZE": 4}, 7),
        (16, 128, {"LOCAL_WORLD_SIZE": 4}, 15),  # The launcher has bound each rank.
        (64, 128, {"OMPI_COMM_WORLD_LOCAL_SIZE": 8}, 15),  # Four ranks share each socket.
        (32, 32, {"SLURM_NTASKS_PER_NODE": 4}, 7),
        (32, 128, {"SLURM_NTASKS_PER_NODE": 4, "SLURM_CPUS_ON_NODE": 32}, 7),
        (8, 8, {"SLURM_NTASKS_PER_NODE": 4, "SLURM_CPUS_PER_TASK": 8}, 7),
        (128, 128, {"SLURM_NTASKS_PER_NODE": 4, "SLURM_CPUS_PER_TASK": 8}, 7),
        (32, 32, {"SLURM_NTASKS_PER_NODE": 1, "SLURM_CPUS_PER_TASK": 32, "LOCAL_WORLD_SIZE": 4}, 7),
        (32, 32, {"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_NODEID": 2}, 15),
        (32, 32, {"SLURM_TASKS_PER_NODE": 32, "SLURM_CPUS_ON_NODE": 32}, 31),  # sbatch, no srun.
        (2, 2, {"LOCAL_WORLD_SIZE": 8}, 1),
    ],
)
def test_ranks_divide_their_allocation(machine, own, parent, variables, workers):
    machine(own, parent, **variables)
    assert al.Loader(numbers(4).map(dict), 2).num_workers == workers


@pytest.mark.parametrize(
    ("cgroups", "files"),
    [
        ("0::/", {"cpu.max": "3200000 100000", "memory.max": str(64 * MB)}),
        (
            "0::/pods/one/app",
            {
                "pods/cpu.max": "6400000 100000",
                "pods/one/cpu.max": "3200000 100000",
                "pods/one/app/cpu.max": "max 100000",
                "pods/memory.max": str(64 * MB),
                "pods/one/app/memory.max": "max",
            },
        ),
        (
            "4:memory:/slurm/job/step\n2:cpu,cpuacct:/slurm/job/step\n0::/",
            {
                "cpu/cpu.cfs_quota_us": "-1",
                "cpu/cpu.cfs_period_us": "100000",
                "cpu/slurm/job/cpu.cfs_quota_us": "3200000",
                "cpu/slurm/job/cpu.cfs_period_us": "100000",
                "memory/slurm/job/memory.limit_in_bytes": str(64 * MB),
            },
        ),
    ],
)
def test_ranks_divide_the_strictest_cgroup(machine, cgroups, files):
    machine(128, cgroups=cgroups, files=files, LOCAL_WORLD_SIZE=4)
    assert (resources.usable_cores(), resources.default_workers()) == (32, 7)
    assert resources.default_prefetch_bytes(1) == 2 * MB


def shared_bytes(loader):
    """The memory in the workers' slots, as the kernel counts it."""
    blocks = {}
    for worker in loader._engine.pool.workers:
        for link in Path(f"/proc/{worker.process.pid}/fd").iterdir():
            try:
                if "memfd:anyloader" in os.readlink(link):
                    blocks[link.stat().st_ino] = link.stat().st_blocks
            except FileNotFoundError:
                continue
    for descriptor in loader._engine.pool._snapshot.message[1]:  # The pipeline and the settings.
        blocks.pop(os.fstat(descriptor).st_ino, None)
    return 512 * sum(blocks.values())


def settle(loader):
    pool = loader._engine.pool
    while any(worker.queue for worker in pool.workers):
        pool._collect(1)
    time.sleep(0.002)


@pytest.mark.parametrize("budget", [0, 5 * MB, 9 * MB])
def test_prefetch_bytes_caps_the_memory_from_the_start_and_as_batches_grow(budget):
    sizes = [2] * 10 + [1, 4, 1, 2] * 3
    data = numbers(len(sizes)).map(lambda s: {"x": np.full(sizes[s["x"]] * MB, s["x"], np.uint8)})
    with al.Loader(data, 1, num_workers=3, prefetch_bytes=budget) as loader:
        for step, batch in enumerate(loader):
            settle(loader)
            assert batch["x"].shape == (1, sizes[step] * MB) and (batch["x"] == step).all()
            held = 2 * max(sizes[: step + 3]) * MB  # The slots of this batch and the last.
            assert shared_bytes(loader) < budget + held + MB / 2
            if 0 < step < 5:
                assert len(loader._engine.pool._window) == budget // (2 * MB + 1000)


def test_spare_slots_are_given_back_even_while_the_loader_is_idle():
    data = numbers(12).map(lambda sample: {"x": np.ones(MB, np.uint8)})
    with al.Loader(data, 1, num_workers=1) as loader:
        kept = list(loader)
        settle(loader)
        assert shared_bytes(loader) > 10 * MB
        del kept
        assert shared_bytes(loader) < 5 * MB
        assert all(batch["x"].all() for batch in loader)


def test_a_loader_keeps_one_file_open_for_each_worker():
    data = numbers(40).map(lambda sample: {"x": np.ones(20_000)})
    with al.Loader(data, 1, num_workers=3) as loader:
        loader.batch_at(0)
        before = psutil.Process().num_fds()
        kept = list(loader)
        assert psutil.Process().num_fds() - before <= 3 + 2 and len(kept) == 40


def test_the_default_budget_grows_for_many_workers_which_then_reuse_their_slots(monkeypatch):
    monkeypatch.setattr("anyloader._workers.pool.default_prefetch_bytes", lambda _: 5 * MB)
    data = numbers(300).map(lambda sample: {"x": np.ones(MB, np.uint8)})
    with al.Loader(data, 1, num_workers=5) as loader:
        assert all(batch["x"].all() for batch in loader)
        pool = loader._engine.pool
        assert len(pool._window) == 2 * 5 and pool._slots._made < 100
