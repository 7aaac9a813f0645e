"""Ray workers under other launchers, and on a cluster of their own."""

import os
import re
import runpy
import subprocess
import sys

import pytest

import anyloader as al
from tests.helpers import ROOT, indices, numbers, run_script

slow = pytest.mark.skipif(
    "ANYLOADER_SLOW_TESTS" not in os.environ, reason="Set ANYLOADER_SLOW_TESTS=1 to run it."
)


def test_a_local_cluster_stays_on_loopback_and_ends_with_its_last_workers():
    code = """
        import os, signal, socket, threading, time, numpy as np, psutil, pytest, anyloader as al
        os.environ.pop("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", None)  # The loader must see to that.
        os.environ.pop("RAY_ADDRESS", None)
        data, me = al.from_arrays({"x": np.arange(4)}), psutil.Process()
        with socket.socket() as unused, pytest.raises(ConnectionError, match="No Ray cluster"):
            unused.bind(("127.0.0.1", 0))
            address = "%s:%d" % unused.getsockname()
            list(al.Loader(data, 2, workers=al.RayWorkers(1, address=address)))
        first, second = (al.Loader(data, 2, workers=al.RayWorkers(1)) for _ in range(2))
        (thread := threading.Thread(target=list, args=[first])).start()
        thread.join()
        assert len(list(second)) == 2 and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
        cluster = me.children(recursive=True)
        assert not any("dashboard.py" in " ".join(each.cmdline()) for each in cluster)
        ends = [(c.laddr, c.raddr) for each in (me, *cluster) for c in each.net_connections()]
        hosts = {end.ip.removeprefix("::ffff:") for pair in ends for end in pair if end}
        assert hosts == {"127.0.0.1"}
        first.close()
        assert len(list(second)) == 2
        second.close()
        while any(each.is_running() and each.status() != "zombie" for each in cluster):
            time.sleep(0.05)
        import ray
        print(ray.is_initialized())
    """
    assert run_script(code).endswith("False\n")


def test_workers_leave_a_full_placement_group_that_captures_its_children(ray_cluster):
    """Ray Train runs each rank in such a group."""
    import ray
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    group = ray.util.placement_group([{"CPU": 1}])
    inside = PlacementGroupSchedulingStrategy(group, placement_group_capture_child_tasks=True)
    data, workers = numbers(4), al.RayWorkers(1, start_timeout=30)

    @ray.remote(scheduling_strategy=inside)
    def train():
        with al.Loader(data, 2, workers=workers) as loader:
            return [batch["x"].tolist() for batch in loader], loader._engine.pool._launcher._guests

    try:
        assert ray.get(train.remote()) == ([[0, 1], [2, 3]], {})
    finally:
        ray.util.remove_placement_group(group)


def test_the_example(ray_cluster, folder, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["ray_workers", str(folder), "--workers=1", "--epochs=2"])
    runpy.run_path(str(ROOT / "examples" / "ray_workers.py"), run_name="__main__")
    assert "Rank 0, epoch 1: 42 images" in capsys.readouterr().out


@slow
def test_inside_ray_train_each_rank_has_its_own_workers_and_rows(ray_cluster, tmp_path):
    from ray.train import RunConfig, ScalingConfig
    from ray.train.torch import TorchTrainer

    def train():
        import ray.train.torch

        from anyloader.adapters.torch import DataLoader

        workers = al.RayWorkers(1, num_cpus=0.5)
        loader = ray.train.torch.prepare_data_loader(DataLoader(data, 2, True, workers=workers))
        rank = ray.train.get_context().get_world_rank()
        (tmp_path / f"{rank}.txt").write_text(str([batch["x"].tolist() for batch in loader]))

    data = numbers(8)
    scaling = ScalingConfig(num_workers=2, resources_per_worker={"CPU": 0.5})
    TorchTrainer(train, scaling_config=scaling, run_config=RunConfig(storage_path=tmp_path)).fit()
    for rank in range(2):
        expected = indices(al.Loader(data, 2, True, rank=rank, world_size=2, num_workers=0))
        assert (tmp_path / f"{rank}.txt").read_text() == str(expected)


@slow
def test_the_example_under_torchrun(ray_cluster, folder):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    arguments = [folder, "--workers=1", f"--address={ray_cluster.address}", "--epochs=1"]
    command = [*torchrun, ROOT / "examples" / "ray_workers.py", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stderr
    found = re.findall(r"Rank (\d), epoch 0: (\d+) images, loss (\S+)", done.stdout)
    assert sorted((rank, images) for rank, images, _ in found) == [("0", "21"), ("1", "21")]
    assert all(float(loss) == pytest.approx(1.1, abs=0.5) for _, _, loss in found)
