"""Loaders whose workers run on a Ray cluster of several nodes."""

import os
import signal
import time
from contextlib import ExitStack
from itertools import islice

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._loader.arrival import finish_batch
from anyloader._media.unnormalized import Unnormalized
from anyloader._workers.ray import launcher
from anyloader.adapters._frameworks import loader_class
from tests.helpers import assert_same, augmented, indices, numbers, start_script


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def nodes_of(loader):
    return {worker.node for worker in loader._engine.pool.workers if worker.is_running}


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("layout", ["last", "first", "first, but last in memory"])
def test_images_that_are_finished_on_arrival_have_the_same_bits(folder, dtype, layout):
    steps = [T.RandomResizedCrop(16), T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD, dtype=dtype)]
    steps += [T.RandomErasing(0.5, value="random"), *[T.ChannelsFirst()] * (layout != "last")]
    mixing = T.RandomChoice([T.MixUp(num_classes=3), T.CutMix(num_classes=3)])

    class Loader(al.Loader):
        def _channels_last(self):
            return "memory" in layout

    for data in (photos := al.image_folder(folder).map(*steps), photos.map(mixing)):
        options = {"rank": 1, "world_size": 2, "workers": al.RayWorkers(1)}
        engine = (loader := Loader(data, 4, True, **options))._bind()
        for step in range(5):
            sent = engine._work.maker.build(engine.sampler.plan(0, 8 * step), range(4, 8))
            assert isinstance(sent.batch["image"], Unnormalized)
            assert sent.batch["image"].images.dtype == np.uint8
            found, expected = finish_batch(sent, np.empty).batch, loader.batch_at(step)
            assert found["image"].tobytes() == expected["image"].tobytes()
            assert (found["image"].shape, found["image"].dtype) == (expected["image"].shape, dtype)


def test_batches_equal_local_ones_while_nodes_join_and_are_killed(ray_cluster, folder):
    data = augmented(al.image_folder(folder), 64)
    options = {"batch_size": 8, "shuffle": True, "num_epochs": 4, "drop_last": True}
    with al.Loader(data, **options, workers=1) as local:
        expected = list(local)
    with ExitStack() as stack:
        (doomed,) = ray_cluster.add_nodes(cpus=0, spare=4)
        stack.callback(doomed.kill)
        loaders, streams, kept = [], [], []
        # The last loader's second worker finds no room at first.
        for kind, count in ((loader_class("torch"), 1), (loader_class("jax"), 1), (al.Loader, 2)):
            workers = al.RayWorkers(count, num_cpus=0, resources={"spare": count})
            loaders.append(stack.enter_context(kind(data, **options, workers=workers)))
            streams.append(iter(loaders[-1]))
            kept.append(list(islice(streams[-1], 3)))
        assert "has room for 1 of the 2 workers" in loaders[-1].stats().advice
        (late,) = ray_cluster.add_nodes(cpus=0, spare=6)
        stack.callback(late.kill)
        wait_until(lambda: nodes_of(loaders[-1]) == {doomed.id, late.id})
        kept[-1] += islice(streams[-1], 8)
        assert all(each.mappings for each in loaders[-1]._engine.pool.workers)
        for loader in loaders:  # As if they had run for longer than start_timeout.
            loader._engine.pool._launcher._last_running -= 999
        doomed.kill()
        for found, stream, loader in zip(kept, streams, loaders, strict=True):
            found += stream
            assert nodes_of(loader) == {late.id}
            loader.close()
        wait_until(lambda: not ray_cluster.workers())
    for found in kept:
        assert_same(found, expected)
    for batch in kept[-1]:
        batch["image"] += 1
        batch["label"] += 1


def test_workers_get_changes_and_follow_the_policies(ray_cluster):
    class Scaled:
        scale = 1

        def __len__(self):
            return 8

        def __getitem__(self, index):
            if index == 3 and self.scale == 2:
                raise ValueError("damaged")
            time.sleep(999 * (index == 5 and self.scale == 3))
            return {"x": np.full(20_000, index * self.scale), "set_up": os.environ["SET_UP"]}

    def set_up(number):
        os.environ["SET_UP"] = str(number)

    source = Scaled()
    options = {
        "on_error": "mask",
        "timeout": 1,
        "worker_init_fn": set_up,
        "prefetch_bytes": 700_000,
    }
    with al.Loader(source, 2, workers=al.RayWorkers(1), **options) as loader:
        batches = list(loader)
        assert [batch["x"][1, 0] for batch in batches] == [1, 3, 5, 7]
        assert batches[0]["set_up"] == ["0", "0"] and batches[0]["x"].flags.writeable
        assert len(loader._engine.pool._window) == 2 and "read" in loader.stats().stages
        source.scale = 2
        assert [batch["x"][0, 0] for batch in loader] == [0, 4, 8, 12]
        assert [each.sample for each in loader.failures] == [3]
        source.scale = 3
        with pytest.raises(TimeoutError, match=r"on sample 5.*on the Ray node"):
            list(loader)
        wait_until(lambda: not ray_cluster.workers())  # Even before `close`.


def test_a_sample_that_keeps_killing_workers_is_named(ray_cluster, monkeypatch):
    monkeypatch.setattr("anyloader._workers.pool._DEATHS_PER_SAMPLE", 1)
    data = numbers(6).map(lambda s: os.kill(os.getpid(), signal.SIGKILL) if s["x"] == 3 else s)
    with al.Loader(data, 2, workers=al.RayWorkers(1)) as loader:
        batches = iter(loader)
        assert indices(islice(batches, 1)) == [[0, 1]]
        with pytest.raises(al.BadSampleError, match="sample 3: it keeps killing") as caught:
            next(batches)
    assert "on the Ray node" in caught.value.__notes__[-1]


def test_a_full_cluster_still_runs_one_worker_and_an_unfit_one_is_an_error(
    ray_cluster, monkeypatch, caplog
):
    import ray

    with pytest.raises(TimeoutError, match=r"needs \{'CPU': 1, 'nowhere': 1\}.*Add nodes"):
        workers = al.RayWorkers(2, resources={"nowhere": 1}, start_timeout=0)
        list(al.Loader(numbers(4), 2, workers=workers))
    with pytest.raises(ValueError, match="already connected"):
        list(al.Loader(numbers(4), 2, workers=al.RayWorkers(1, address="127.0.0.1:1")))
    monkeypatch.setattr(launcher, "_PATIENCE_SECONDS", 0.5)
    ray.get((everything := ray.util.placement_group([{"CPU": 1}] * 2)).ready())
    try:
        assert indices(al.Loader(numbers(4), 2, workers=al.RayWorkers(5))) == [[0, 1], [2, 3]]
    finally:
        ray.util.remove_placement_group(everything)
    assert "has room for 0 of RayWorkers(5)" in caplog.text


def test_a_second_loader_shares_the_room_that_the_first_has_taken(ray_cluster, monkeypatch):
    monkeypatch.setattr(launcher, "_PATIENCE_SECONDS", 999)
    workers = al.RayWorkers(1, resources={"node1": 100})
    with al.Loader(numbers(4), 2, workers=workers) as train:
        assert indices(train) == indices(al.Loader(numbers(4), 2, workers=workers))


def test_a_script_joins_by_address_and_leaves_nothing_when_it_is_killed(ray_cluster, tmp_path):
    (tmp_path / "beside.py").write_text("SCALE = 1\n")
    (tmp_path / "relative.txt").write_text("7")
    code = """
        import ctypes, os, numpy as np, anyloader as al, beside
        beside.SCALE = 10
        os.environ["STORE_SECRET"] = "sesame"

        class Rows:
            def __len__(self):
                return 3

            def __getitem__(self, index):
                ctypes.PyDLL(None).sleep(999 * index)  # Which holds the interpreter's lock.
                x = beside.SCALE * int(open("relative.txt").read())
                key, cache = map(os.environ.get, ("STORE_SECRET", "ANYLOADER_CACHE"))
                return {"x": x, "key": key, "cache": cache}

        for batch in al.Loader(Rows(), 1, workers=al.RayWorkers(1)):
            print(batch["x"][0], *batch["key"], *batch["cache"], flush=True)
    """
    with start_script(code, cwd=tmp_path, env={"RAY_ADDRESS": ray_cluster.address}) as trainer:
        try:
            line = trainer.stdout.readline() or trainer.stderr.read()
            assert line.startswith(f"70 sesame {ray_cluster.folder}/cache")
            running = ray_cluster.workers()
        finally:
            trainer.kill()
    assert len(running) == 2
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in running))
