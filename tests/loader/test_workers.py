import gc
import os
import pickle
import signal
import threading
import time
from itertools import islice

import lmdb
import numpy as np
import psutil
import pytest

import anyloader as al
from tests.helpers import assert_same, augmented, indices, numbers, run_script, start_script


def large(count):
    """Batches that are big enough to be handed over in shared memory."""
    return numbers(count).map(lambda sample: {"x": np.full(20_000, sample["x"])})


def processes(loader):
    return [psutil.Process(worker.process.pid) for worker in loader._engine.pool.workers]


def assert_gone(watched):
    deadline = time.monotonic() + 20
    for process in watched:
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)


def test_batches_depend_on_the_seed_and_not_on_the_workers(folder):
    data = augmented(al.image_folder(folder))
    runs = {
        (seed, workers): list(
            al.Loader(data, 8, True, seed=seed, num_epochs=2, num_workers=workers)
        )
        for seed, workers in [(0, 0), (0, 1), (1, 0), (1, 3)]
    }
    assert_same(runs[0, 1], runs[0, 0])
    assert_same(runs[1, 3], runs[1, 0])
    assert indices(runs[0, 0]) != indices(runs[1, 0])


def test_kept_batches_are_never_overwritten_and_slots_are_reused():
    with al.Loader(large(600), 2, num_workers=2) as loader:
        kept = [batch["x"][1:, ::2] for batch in loader]
        assert [rows[0, -1] for rows in kept] == list(range(1, 600, 2))
        del kept
        labels = [batch["index"] for batch in loader]
        assert sum(len(worker.mappings) for worker in loader._engine.pool.workers) < 30
        last = next(iter(loader))
        assert not last["x"].flags.owndata and len(labels) == 300
    gc.collect()
    assert last["x"][:, 0].tolist() == [0, 1]


def test_prefetch_crosses_epochs_is_bounded_and_follows_jumps():
    with al.Loader(large(8), 2, True, num_workers=2, prefetch_bytes=700_000) as loader:
        reference = al.Loader(large(8), 2, True, num_workers=0)
        assert indices(loader) == indices(reference)
        assert [ticket.at for ticket in loader._engine.pool._window] == [(1, 0), (1, 2)]
        for each in (loader, reference):
            each.set_epoch(7)
        assert_same(list(islice(loader, 2)), list(islice(reference, 2)))
        assert loader.state_dict() == reference.state_dict()
        assert_same(list(loader), list(reference))


def test_an_exception_arrives_when_due_with_its_traceback():
    def explode(sample):
        return {"x": 1 // (int(sample["x"]) - 5)}

    with al.Loader(numbers(8).map(explode), 2, num_workers=2) as loader:
        batches = iter(loader)
        assert indices(islice(batches, 2)) == [[0, 1], [2, 3]]
        with pytest.raises(ZeroDivisionError, match="While loading sample 5") as caught:
            next(batches)
        assert "in explode" in str(caught.value.__cause__)
        assert loader.state_dict()["position"] == 4


def test_memory_mapped_arrays_are_not_copied_to_workers(tmp_path):
    np.save(tmp_path / "x.npy", np.arange(4_000_000).reshape(2000, -1))
    data = al.from_arrays({"x": np.load(tmp_path / "x.npy", mmap_mode="r")[10:]})
    with al.Loader(data, 2, num_workers=1) as loader:
        assert next(iter(loader))["x"][:, 1].tolist() == [20_001, 22_001]
        assert loader._engine.pool._snapshot._work_file.arena.size < 1_000_000


def test_a_pipeline_that_cannot_be_pickled():
    lock = threading.Lock()
    data = numbers(4).map(lambda sample: {**sample, "locked": lock.locked()})
    with pytest.warns(UserWarning, match="cannot be sent"):
        assert indices(al.Loader(data, 4)) == [[0, 1, 2, 3]]
    with pytest.raises(TypeError, match="num_workers=0"):
        list(al.Loader(data, 4, num_workers=1))


def test_closing_or_dropping_a_loader_leaves_nothing():
    gc.collect()
    me = psutil.Process()
    before = me.num_fds(), threading.active_count()
    loader = al.Loader(large(8), 2, num_workers=2)
    list(loader)
    workers = processes(loader)
    loader.close()
    assert len(list(loader)) == 4
    workers += processes(loader)
    del loader
    assert not any(worker.is_running() for worker in workers)
    assert me.num_fds() <= before[0] and threading.active_count() <= before[1]


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_workers_end_with_their_trainer_even_when_stuck(how):
    code = """
        import signal, time, numpy as np, anyloader as al
        signal.signal(signal.SIGINT, signal.default_int_handler)
        data = al.from_arrays({"x": np.arange(9)}).map(lambda s: time.sleep(999 * s["x"]) or s)
        for batch in al.Loader(data, 1, num_workers=2):
            print("running", flush=True)
    """
    segments = set(os.listdir("/dev/shm"))
    with start_script(code, process_group=0) as trainer:
        assert trainer.stdout.readline() == "running\n"
        workers = psutil.Process(trainer.pid).children()
        os.killpg(trainer.pid, how)
        errors = trainer.communicate(timeout=60)[1]
    assert len(workers) == 2 and errors.count("Traceback") <= 1
    assert_gone(workers)
    assert not [name for name in set(os.listdir("/dev/shm")) - segments if "sem." not in name]


def test_workers_start_beside_jax_without_a_main_guard_and_import_no_framework():
    code = """
        import sys, warnings, numpy as np, anyloader as al
        assert not {"torch", "jax", "grain", "numba"} & set(sys.modules)
        import jax
        jax.jit(lambda x: x + 1)(1)
        warnings.simplefilter("error")
        data = al.from_arrays({"x": np.arange(2)}).map(lambda s: {"jax": "jax" in sys.modules})
        print(next(iter(al.Loader(data, 2, num_workers=1)))["jax"])
    """
    assert run_script(code) == "[False False]\n"


def test_batches_do_not_live_in_dev_shm():
    with al.Loader(large(8), 4, num_workers=1) as loader:
        next(iter(loader))
        paths = [each.path for each in processes(loader)[0].memory_maps()]
    assert any("memfd:anyloader" in path for path in paths)
    assert not any(path.startswith("/dev/shm") for path in paths)


@pytest.mark.parametrize("when", ["before the start", "before a worker is replaced"])
@pytest.mark.parametrize("how", ["replaced", "deleted"])
def test_workers_read_the_mapped_file_that_the_trainer_opened(tmp_path, when, how):
    def change():
        np.save(tmp_path / "new.npy", np.full((8, 2000), 2))
        os.replace(tmp_path / "new.npy", path) if how == "replaced" else path.unlink()

    np.save(path := tmp_path / "x.npy", np.full((8, 2000), 1))
    data = al.from_arrays({"x": np.load(path, mmap_mode="r")})
    with al.Loader(data, 2, num_workers=1) as loader:
        if when != "before the start":
            list(loader)
            processes(loader)[0].kill()
        change()
        assert [batch["x"].max() for batch in loader] == [1] * 4
        assert loader._engine.pool._snapshot._work_file.arena.used < 50_000


def test_a_forked_child_keeps_its_batches_and_can_load_on_its_own():
    code = """
        import os, numpy as np, anyloader as al
        data = al.from_arrays({"i": np.arange(40)}).map(lambda s: {"x": np.full(20_000, s["i"])})
        reading, writing = os.pipe()
        batches = iter(al.Loader(data, 2, num_workers=1))
        kept = [next(batches) for _ in range(5)]
        if not (child := os.fork()):
            os.read(reading, 1)
            print([int(batch["x"].max()) for batch in (*kept, next(batches))], flush=True)
            os._exit(0)
        del kept
        assert [batch["x"].max() for batch in batches] == list(range(11, 40, 2))
        os.write(writing, b"x")
        os.waitpid(child, 0)
    """
    assert run_script(code) == "[1, 3, 5, 7, 9, 11]\n"


def test_workers_read_the_lmdb_file_that_the_trainer_opened(tmp_path):
    for number in (1, 2):
        with lmdb.open(str(tmp_path / "new"), subdir=False, lock=False) as file:
            with file.begin(write=True) as writing:
                writing.put(b"0", pickle.dumps((number, np.zeros((2, 2, 3), np.uint8), ["a"])))
        os.replace(tmp_path / "new", tmp_path / "data")
        if number == 1:
            data = al.lmdb(tmp_path / "data")
    with al.Loader(data, 1, num_workers=1) as loader:
        assert next(iter(loader))["image_id"].tolist() == [1]
