"""These run wherever there is a GPU, and skip elsewhere. test_cuda_streams.py has more."""

import jax
import numpy as np
import pytest
import torch

import anyloader as al
from anyloader.adapters.grain import DataLoader as GrainLoader
from anyloader.adapters.torch import DataLoader as TorchLoader
from anyloader.testing import assert_parity
from tests.helpers import assert_same, augmented, numbers

cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
jax_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs JAX on a GPU")


def numbered(count):
    """Batches of 8 MB, in which every value is its sample's number."""
    return numbers(count).map(lambda s: {"x": np.full(1 << 18, s["x"], np.int32)})


@cuda
def test_cuda_gives_the_same_bytes(folder):
    data = augmented(al.image_folder(folder), 96)
    assert_parity(data, 16, device="cuda", frameworks=["torch"])
    batch = TorchLoader(data, 4, device="cuda").batch_at(0)
    assert batch["image"].is_cuda and batch["image"].dtype == torch.float32


@jax_gpu
def test_jax_on_a_gpu_gives_the_same_bytes(folder):
    data = augmented(al.image_folder(folder), 96)
    assert_parity(data, frameworks=["jax"])
    batch = GrainLoader(data, 8, drop_last=True).batch_at(0)
    assert {device.platform for device in batch["image"].devices()} == {"gpu"}
    assert_same(batch, al.Loader(data, 8).batch_at(0))


@jax_gpu
@pytest.mark.parametrize("workers", [0, 2])
def test_jax_buffers_outlive_a_busy_device(workers):
    @jax.jit
    def slow_step(x, weights):
        weights = jax.lax.fori_loop(0, 30, lambda _, w: jax.numpy.tanh(w @ w), weights)
        return x.min(axis=1), x.max(axis=1), weights

    weights, seen = np.ones((4096, 4096), np.float32), []
    with GrainLoader(numbered(320), 8, num_workers=workers) as loader:
        for batch in loader:
            *bounds, weights = slow_step(batch["x"], weights)
            seen.append(bounds)
    assert np.concatenate(seen, axis=1).tolist() == [list(range(320))] * 2
