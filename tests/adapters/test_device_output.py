"""Images that are finished on a device, in 16 bits or with their channels last."""

import jax
import ml_dtypes
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import anyloader as al
from anyloader import transforms as T
from anyloader._media.unnormalized import Unnormalized
from anyloader.adapters.grain import DataLoader as GrainLoader
from anyloader.adapters.torch import DataLoader as TorchLoader
from anyloader.testing import assert_parity
from tests.helpers import numbers

GRID = Mesh(np.array(jax.devices("cpu")[:4]).reshape(2, 2), ("data", "model"))
EITHER = T.RandomChoice([T.MixUp(num_classes=3), T.CutMix(num_classes=3)])
# What may follow a Normalize and still be left to the device.
PIPELINES = {
    "plain": [T.ChannelsFirst()],
    "erased": [T.RandomErasing(value=(1, -2, 0.3)), T.ChannelsFirst()],
    "noise": [T.ChannelsFirst(), T.RandomErasing(value="random")],
    "MixUp": [T.MixUp(num_classes=3)],
    "CutMix": [T.CutMix(num_classes=3)],
    "all": [T.RandomErasing(value="random"), T.ChannelsFirst(), EITHER],
}
OPTIONS = {"global_batch_size": 8, "shuffle": True, "last_batch": "pad", "num_workers": 0}


def pictures(count=21, shape=(10, 12, 3), field="image"):
    images = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    return al.from_arrays({field: images, "label": np.arange(count) % 3})


def bits(images):
    if isinstance(images, torch.Tensor):
        return tuple(images.shape), images.contiguous().view(torch.uint8).numpy().tobytes()
    return images.shape, np.asarray(images).tobytes()


def assert_devices_agree(data, field="image"):
    expected = [batch[field] for batch in al.Loader(data, **OPTIONS)]
    sharding = NamedSharding(GRID, P("data", None, "model"))
    on_jax = GrainLoader(data, sharding=sharding, normalize_on_device=True, **OPTIONS)
    assert [bits(batch[field]) for batch in on_jax] == list(map(bits, expected))
    for rank, layout in enumerate([torch.contiguous_format, torch.channels_last]):
        options = {"rank": rank, "world_size": 2, "memory_format": layout, **OPTIONS}
        for on_device in (True, False):
            found = TorchLoader(data, normalize_on_device=on_device, **options)
            for batch, whole in zip(found, expected, strict=True):
                assert bits(batch[field]) == bits(whole[4 * rank :][:4])
                assert str(batch[field].dtype) == f"torch.{whole.dtype}"


@pytest.mark.parametrize("name", PIPELINES)
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_only_bytes_travel_and_every_device_gives_the_hosts_bits(name, dtype):
    data = pictures().map(T.Normalize(T.CLIP_MEAN, T.CLIP_STD, dtype=dtype), *PIPELINES[name])
    engine = TorchLoader(data, normalize_on_device=True, **OPTIONS)._bind()
    sent = engine.maker.build(engine.sampler.plan(0, 0), range(8)).batch["image"]
    assert isinstance(sent, Unnormalized) and sent.images.dtype == np.uint8
    assert_devices_agree(data)


@pytest.mark.parametrize(
    "steps",
    [
        [T.RandomErasing(), T.RandomErasing(), T.ChannelsFirst()],
        [T.RandomErasing(), T.RandomHorizontalFlip(), T.ChannelsFirst()],
        [T.ChannelsFirst(), T.MixUp(num_classes=3), T.CutMix(num_classes=3)],
    ],
)
def test_what_a_device_cannot_do_is_done_on_the_host(steps):
    assert_devices_agree(pictures().map(T.Normalize(0.4, 0.3, dtype="float16"), *steps))


def test_clips_are_finished_on_the_device_too():
    clips = pictures(8, (2, 10, 12, 3), "video")
    assert_devices_agree(clips.map(T.Normalize(0.4, 0.3), *PIPELINES["all"]), "video")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("shape", [(10, 12, 3), (70, 70, 3), (10, 12)])
@pytest.mark.parametrize("layout", [[], [T.ChannelsFirst()]])
@pytest.mark.parametrize("before", [[], [T.Normalize(0, 1)]])
def test_sixteen_bits_are_float32_as_torch_rounds_it(dtype, shape, layout, before):
    def images(dtype):
        steps = *before, T.Normalize(0.45, 0.22, dtype=dtype), *layout
        return al.Loader(pictures(4, shape).map(*steps), 4, num_workers=0).batch_at(0)["image"]

    found, expected = images(dtype), torch.from_numpy(images("float32")).to(getattr(torch, dtype))
    assert found.dtype.name == dtype and bits(found) == bits(expected)


def test_the_check_of_parity_takes_bfloat16():
    assert_parity(pictures().map(T.Normalize(0.4, 0.3, dtype="bfloat16")), num_workers=0)


def test_a_dtype_may_be_any_frameworks():
    names = [torch.bfloat16, jax.numpy.bfloat16, ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)]
    assert {T.Normalize(0, 1, dtype=each).dtype for each in names} == {"bfloat16"}
    with pytest.raises(ValueError, match="float16"):
        T.Normalize(0, 1, dtype="int8")


def test_bfloat16_and_channels_last_come_from_a_worker_without_a_copy():
    data = pictures(8, (96, 96, 3)).map(T.Normalize(0.5, 0.25, dtype="bfloat16"), T.ChannelsFirst())
    with TorchLoader(data, 4, memory_format=torch.channels_last, num_workers=1) as loader:
        images = next(iter(loader))["image"]
        slots = [
            np.frombuffer(each, np.uint8)
            for each in loader._engine.pool.workers[0].mappings.values()
        ]
        assert any(np.shares_memory(images.view(torch.int16).numpy(), each) for each in slots)
    assert images.dtype == torch.bfloat16 and images.is_contiguous(
        memory_format=torch.channels_last
    )
    assert bits(images) == bits(al.Loader(data, 4, num_workers=0).batch_at(0)["image"])


def test_a_bfloat16_field_is_a_real_tensor():
    data = numbers(4).map(lambda s: {"x": np.full(2, s["x"] + 0.5, ml_dtypes.bfloat16)})
    found = TorchLoader(data, 4, num_workers=0).batch_at(0)["x"]
    assert found.dtype == torch.bfloat16 and found[:, 0].tolist() == [0.5, 1.5, 2.5, 3.5]
