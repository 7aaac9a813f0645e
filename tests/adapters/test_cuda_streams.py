"""The torch loader on CUDA. Each test runs on faked streams, and on a GPU if there is one."""

import gc
import time
from dataclasses import dataclass
from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

import anyloader as al
from anyloader import transforms as T
from anyloader.adapters.torch import DataLoader
from anyloader.adapters.torch._transfer import own_gpu
from tests.adapters.fake_cuda import FakeCuda
from tests.adapters.test_device_output import PIPELINES, bits, pictures
from tests.helpers import numbers, run_script

real = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
two = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
VALUES = 1 << 15


@pytest.fixture
def fake(monkeypatch):
    with FakeCuda(monkeypatch) as cuda:
        yield cuda
        gc.collect()
    assert not cuda.faults and not cuda.locked


@pytest.fixture(params=["faked", pytest.param("real", marks=real)])
def gpu(request):
    """`stall` keeps the current stream busy, and `peak` gives the most bytes since `start`."""
    if request.param == "faked":
        cuda = request.getfixturevalue("fake")
        return SimpleNamespace(stall=lambda: None, start=cuda.homes.clear, peak=cuda.allocated)

    def start():
        torch.cuda.reset_peak_memory_stats()
        made.before = torch.cuda.memory_allocated()

    made = SimpleNamespace(stall=lambda: torch.cuda._sleep(60_000_000), start=start)
    made.peak = lambda: torch.cuda.max_memory_allocated() - made.before
    return made


def numbered(count):
    """Every value is its sample's number."""
    return numbers(count).map(lambda s: {"x": np.full(VALUES, s["x"], np.int32)})


def assert_numbered(tensors):
    found = torch.cat([each.cpu() for each in tensors])
    assert found.amin(1).tolist() == found.amax(1).tolist() == list(range(len(found)))


def locked_bytes(loader):
    return sum(each.size for each in loader._cuda._pinned)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("busy", ["trainer's stream", "copy stream"])
def test_buffers_outlive_a_busy_stream(gpu, workers, busy):
    seen = []
    with DataLoader(numbered(160), 4, device="cuda", num_workers=workers) as loader:
        with torch.cuda.stream(own := torch.cuda.Stream()):
            for batch in loader:
                with torch.cuda.stream(loader._cuda._stream if busy == "copy stream" else own):
                    gpu.stall()  # The host runs far ahead of this.
                seen.append(batch["x"])
            assert len(seen) == 40 and bool(locked_bytes(loader)) == bool(workers)
            assert_numbered(seen)


def test_locked_memory_stays_within_prefetch_bytes(gpu):
    budget, seen, most = 3 * 4 * 4 * VALUES, [], 0
    with DataLoader(
        numbered(160), 4, device="cuda", num_workers=2, prefetch_bytes=budget
    ) as loader:
        for batch in loader:
            seen.append(batch["x"])
            most = max(most, locked_bytes(loader))
    assert 0 < most <= budget
    assert_numbered(seen)


def test_a_users_own_copy_of_a_custom_batch_is_never_overwritten(gpu):
    @dataclass
    class Custom:
        x: torch.Tensor

    def collate(samples):
        x = torch.from_numpy(np.stack([each["x"] for each in samples]))
        return Custom(x) if samples[0]["index"] >= 40 else {"x": x}

    seen = []
    with DataLoader(numbered(160), 4, device="cuda", collate_fn=collate, num_workers=1) as loader:
        for batch in loader:  # The first batches have their slots locked.
            gpu.stall()
            is_dict = isinstance(batch, dict)
            seen.append(batch["x"] if is_dict else batch.x.to("cuda", non_blocking=True))
    assert_numbered(seen)


def test_one_worker_sends_ahead_and_a_batch_sent_during_inference_can_be_trained_on(gpu):
    data = pictures().map(T.Normalize(0.5, 0.25))
    with DataLoader(data, 4, device="cuda", num_workers=1, num_epochs=None) as loader:
        batches = iter(loader)
        with torch.inference_mode():
            for _ in islice(batches, 500):
                if loader._engine.ahead is not None:
                    break
                time.sleep(0.02)  # A step, in which the worker gets ahead.
        assert loader._engine.ahead is not None
        assert not any(each.is_inference() for each in next(batches).values())


@pytest.mark.parametrize("workers", [0, 1])
def test_what_a_collate_fn_makes_reaches_the_gpu(gpu, workers):
    def collate(samples):
        rows = [torch.arange(int(each["x"]) + 1) for each in samples]
        return pack_sequence(rows, enforce_sorted=False), torch.eye(3).to_sparse(), rows[2], "name"

    with DataLoader(
        numbers(3), 3, device="cuda", collate_fn=collate, num_workers=workers
    ) as loader:
        ((packed, sparse, plain, name),) = loader
    assert packed.data.is_cuda and packed.batch_sizes.is_cpu and sparse.is_cuda and plain.is_cuda
    assert [each.tolist() for each in unpack_sequence(packed.cpu())] == [[0], [0, 1], [0, 1, 2]]
    assert sparse.cpu().to_dense().equal(torch.eye(3))
    assert (plain.tolist(), name) == ([0, 1, 2], "name")


def test_normalising_takes_little_more_than_its_result(gpu):
    data = al.from_arrays({"image": np.zeros((32, 128, 128, 3), np.uint8)})
    loader = DataLoader(data.map(T.Normalize(0.5, 0.25)), 32, device="cuda", num_workers=0)
    gpu.start()
    images = loader.batch_at(0)["image"]
    assert gpu.peak() <= 5.5 * images.numel()


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_gpu_gives_the_hosts_bits_in_the_layout_asked_for(gpu, name, dtype):
    data = pictures().map(T.Normalize(T.CLIP_MEAN, T.CLIP_STD, dtype=dtype), *PIPELINES[name])
    options = {"batch_size": 6, "num_workers": 0}
    found = DataLoader(data, device="cuda", memory_format=torch.channels_last, **options)
    for batch, expected in zip(found, al.Loader(data, **options), strict=True):
        images = batch["image"]
        assert images.is_cuda and images.is_contiguous(memory_format=torch.channels_last)
        assert images.dtype == getattr(torch, dtype)
        assert bits(images.cpu()) == bits(expected["image"])


def test_another_gpu_is_left_untouched(fake):
    with DataLoader(numbered(24), 4, device="cuda:1", num_workers=1) as loader:
        seen = [batch["x"] for batch in loader]
    assert {each.device.index for each in seen} == {1}
    del loader
    assert fake.touched == {1}


@two
def test_another_real_gpu_is_left_untouched():
    run_script("""
        import numpy as np, torch
        from anyloader.adapters.torch import DataLoader
        data = [{"x": np.zeros(1 << 15)}] * 24
        with DataLoader(data, 4, device="cuda:1", num_workers=1) as loader:
            assert {batch["x"].device.index for batch in loader} == {1}
        assert not torch._C._cuda_hasPrimaryContext(0)
    """)


SET_UP = {"pass": 1, "torch.cuda.set_device(0)": 0, "kept = torch.ones(1).to('cuda:1')": 1}


@pytest.mark.parametrize(("code", "index"), SET_UP.items())
def test_cuda_means_the_gpu_that_was_set_or_else_the_local_ranks(fake, monkeypatch, code, index):
    monkeypatch.setenv("LOCAL_RANK", "1")
    exec(code)
    assert DataLoader(numbers(4), 4, device="cuda").batch_at(0)["x"].device.index == index


@two
@pytest.mark.parametrize(("code", "index"), SET_UP.items())
def test_cuda_means_the_real_gpu_that_was_set_or_else_the_local_ranks(code, index):
    script = f"import torch; from {own_gpu.__module__} import own_gpu; {code}; print(own_gpu())"
    assert int(run_script(script, env={"LOCAL_RANK": "1"})) == index
