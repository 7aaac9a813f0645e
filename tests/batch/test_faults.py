"""Bad samples, passing faults and dying workers, each against an undisturbed run."""

import errno
import os
import random
import shutil
import signal
import time
import zlib
from itertools import islice

import numpy as np
import pytest

import anyloader as al
from anyloader._storage import retries
from anyloader.testing import assert_parity
from tests.helpers import assert_same, augmented, indices, join, numbers, run_script, start_script

BAD = [0, 1, 2]


@pytest.fixture(scope="module")
def broken(folder, tmp_path_factory):
    """The folder, whose first three files are half a JPEG, empty, and a web page."""
    root = shutil.copytree(folder, tmp_path_factory.mktemp("broken") / "all")
    half = (root / "ant/000.jpg").read_bytes()[:900]
    for number, content in enumerate([half, b"", b"<html>Not found</html>"]):
        (root / f"ant/00{number}.jpg").write_bytes(content)
    return augmented(al.image_folder(root))


@pytest.mark.parametrize(("index", "cause"), [(0, "truncated"), (1, "empty"), (2, "<html>")])
def test_a_bad_sample_raises_with_its_path_and_the_remedy(broken, index, cause):
    with pytest.raises(al.BadSampleError, match=rf"ant/00{index}\.jpg.*{cause}.*on_error"):
        al.Loader(broken, 1).batch_at(index)


@pytest.mark.parametrize("policy", ["replace", "mask"])
def test_policies_keep_ranks_in_step_and_leave_good_rows_alone(folder, broken, policy, caplog):
    loaders = [
        al.Loader(broken, 3, on_error=policy, num_workers=0, rank=r, world_size=2) for r in (0, 1)
    ]
    rows = join([batch for step in zip(*loaders, strict=True) for batch in step])
    clean = join(list(al.Loader(augmented(al.image_folder(folder)), 6, num_workers=0)))
    assert_same({name: rows[name][3:] for name in clean}, {n: v[3:] for n, v in clean.items()})
    if policy == "mask":
        assert rows["index"][~rows["valid"]].tolist() == BAD
    else:
        assert "valid" not in rows and min(rows["index"]) >= 3
        assert np.array_equal(rows["label"], clean["label"][rows["index"]])
    assert [[failure.sample for failure in each.failures] for each in loaders] == [BAD, []]
    assert "ant/001.jpg" in loaders[0].failures[1].reason and "ant/001.jpg" in caplog.text
    assert_parity(broken, on_error=policy, num_workers=int(policy == "mask"))


def test_too_many_failures_stop_the_run():
    data = numbers(200).map(lambda sample: {"x": 1 // (int(sample["x"]) % 4)})
    with pytest.raises(al.BadSampleError, match=r"over the max_failure_rate.*ZeroDivisionError"):
        list(al.Loader(data, 10, on_error="replace", num_workers=0))
    assert (
        len(list(al.Loader(data, 10, on_error="mask", max_failure_rate=0.3, num_workers=0))) == 20
    )
    with pytest.raises(al.BadSampleError, match="so did 100 others"):
        list(al.Loader(data.subset([0, 4]), 1, on_error="replace", num_workers=0))


def test_a_passing_fault_is_retried_and_is_never_a_bad_sample(monkeypatch):
    monkeypatch.setattr(retries, "RETRY_PAUSES", (0, 0))
    faults = [OSError(errno.ESTALE, "Stale file handle"), ConnectionResetError()]

    def flaky(sample):
        if sample["x"] == 2 and faults:
            raise faults.pop()
        return sample

    loader = al.Loader(numbers(4).map(flaky), 4, on_error="replace", num_workers=0)
    assert indices(loader) == [[0, 1, 2, 3]] and not faults and not loader.failures
    for lasting in ([OSError(errno.EIO, "I/O error")] * 3, [OSError(errno.EMFILE, "Too many")]):
        faults += lasting
        with pytest.raises(OSError, match="While loading sample 2"):
            list(loader)


def test_workers_killed_at_random_leave_the_stream_unchanged():
    data = numbers(240).random_map(lambda s, rng: time.sleep(0.001) or {"x": rng.random(3000)})
    rng, batches = random.Random(0), []
    with al.Loader(data, 8, True, num_workers=2) as loader:
        for step, batch in enumerate(loader):
            batches.append(batch)
            if step % 5 == 0:
                time.sleep(rng.random() / 100)
                os.kill(rng.choice(loader._engine.pool.workers).process.pid, signal.SIGKILL)
    assert_same(batches, list(al.Loader(data, 8, True, num_workers=0)))


def test_a_sample_that_keeps_killing_workers_is_named_and_follows_the_policy():
    data = numbers(20).map(lambda s: os.kill(os.getpid(), signal.SIGKILL) if s["x"] == 3 else s)
    with al.Loader(data, 2, num_workers=1) as loader:
        with pytest.raises(al.BadSampleError, match="sample 3: it keeps killing worker"):
            list(loader)
    with al.Loader(data, 2, num_workers=1, on_error="mask") as loader:
        assert join(list(islice(loader, 3)))["valid"].tolist() == [1, 1, 1, 0, 1, 1]


def test_workers_that_cannot_start_give_an_error():
    with al.Loader(numbers(4), 2, num_workers=1, worker_init_fn=lambda _: os._exit(7)) as loader:
        with pytest.raises(RuntimeError, match="exit status 7"):
            list(loader)


def test_a_stuck_worker_times_out_naming_its_sample():
    data = numbers(20).map(lambda sample: time.sleep(999 * (sample["x"] == 5)) or sample)
    with al.Loader(data, 2, num_workers=1, timeout=1) as loader:
        with pytest.raises(TimeoutError, match="on sample 5"):
            list(loader)


def test_a_killed_trainer_resumes_with_nothing_lost_or_repeated(folder, tmp_path):
    code = """
        import json, os, sys, zlib
        import anyloader as al
        from tests.helpers import augmented
        data = augmented(al.image_folder(sys.argv[1]))
        loader = al.Loader(data, 4, True, num_epochs=2, num_workers=1)
        if os.path.exists(sys.argv[2]):
            loader.load_state_dict(json.load(open(sys.argv[2])))
        for step, batch in enumerate(loader):
            print(zlib.crc32(batch["image"]), flush=True)
            if step == 4 and not os.path.exists(sys.argv[2]):
                with open(sys.argv[2], "w") as file:
                    json.dump(loader.state_dict(), file)
                os.kill(os.getpid(), 9)
    """
    with start_script(code, folder, tmp_path / "state") as trainer:
        before = trainer.communicate(timeout=240)[0]  # Returns once no process holds the pipe.
    unbroken = al.Loader(augmented(al.image_folder(folder)), 4, True, num_epochs=2, num_workers=0)
    expected = [str(zlib.crc32(batch["image"])) for batch in unbroken]
    assert (before + run_script(code, folder, tmp_path / "state")).split() == expected
