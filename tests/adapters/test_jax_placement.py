"""How the JAX loader lays batches out: meshes, memories, trees of shardings and microbatches."""

from dataclasses import dataclass

import grain
import jax
import numpy as np
import pytest
import torch
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import anyloader as al
from anyloader import transforms as T
from anyloader.adapters.grain import DataLoader, gather
from tests.helpers import assert_same, numbers
from tests.jobs.common import samples

gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs JAX on a GPU")
CPUS = jax.devices("cpu")
MESH = Mesh(np.array(CPUS).reshape(4, 2), ("data", "model"))
ROWS = NamedSharding(MESH, P("data"))


def first(data, size=8, **options):
    return next(iter(DataLoader(data, size, **{"num_workers": 0, "sharding": ROWS, **options})))


def specs(batch):
    return jax.tree.map(lambda array: tuple(array.sharding.spec), batch)


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=gpu)])
@pytest.mark.parametrize("axes", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
@pytest.mark.parametrize("memory", [None, "pinned_host"])
@pytest.mark.parametrize("on_device", [False, True])
def test_batches_come_under_a_mesh_a_guard_and_in_any_memory(platform, axes, memory, on_device):
    mesh = Mesh(np.array(jax.devices(platform)[:2]), ("data",), axis_types=(axes,))
    sharding = NamedSharding(mesh, P("data"), memory_kind=memory)
    data = samples(16).map(T.RandomErasing(), T.MixUp(num_classes=3))
    with jax.set_mesh(mesh), jax.transfer_guard("disallow"):
        loader = DataLoader(
            data, 8, sharding=sharding, normalize_on_device=on_device, num_workers=0
        )
        batches = list(loader)
        assert gather((batch, batch["index"]) for batch in batches).tolist() == list(range(16))
    assert {batch["image"].sharding for batch in batches} == {sharding}
    assert_same(batches, list(al.Loader(data, 8, num_workers=0)))


@pytest.mark.parametrize(("platform", "expected"), [("cpu", False), ("gpu", True), ("tpu", False)])
def test_only_gpus_normalise_by_default(platform, expected):
    loader = DataLoader(samples(8), 8, sharding=ROWS)
    loader._devices.platform = platform
    assert loader._normalizes_on_device() == expected


def test_a_bare_spec_takes_the_mesh_that_is_set():
    later = DataLoader(numbers(8), 8, sharding=P("data"))
    with pytest.raises(ValueError, match="set_mesh"):
        len(later)
    with jax.set_mesh(MESH):
        earlier = DataLoader(numbers(8), 8, sharding={"x": P("data")})
        assert later.batch_at(0)["x"].sharding == ROWS
    assert earlier.batch_at(0)["x"].sharding == ROWS


def test_a_tree_of_shardings_reaches_nested_fields_tuples_and_registered_classes():
    @jax.tree_util.register_dataclass
    @dataclass
    class Pair:
        a: object
        b: object

    data = numbers(8).map(lambda s: {"views": {"a": np.ones(2), "b": np.ones(2)}, "x": s["x"]})
    with jax.set_mesh(MESH):
        batch = first(data, sharding={"views": {"a": P("data", "model"), "b": P()}})
        assert specs(batch["views"]) == {"a": ("data", "model"), "b": ()}
        assert specs(batch["x"]) == ("data",)
        pair = first(data, sharding=(P(), P("model")), as_tuple=("x", "index"))
        assert specs(pair) == ((), ("model",))
        made = first(
            data, sharding=Pair(P("data"), P()), collate_fn=lambda _: Pair(*np.ones((2, 8)))
        )
        assert specs(made) == Pair(("data",), ())
        with pytest.raises(ValueError, match=r"'views'\['c'\].*'a', 'b'"):
            first(data, sharding={"views": {"c": P()}})


def test_sharding_applies_to_a_first_axis_that_a_collate_fn_has_changed():
    def collate(rows):
        return lambda samples: {"x": np.arange(rows), "count": np.array(len(samples))}

    batch = first(numbers(8), collate_fn=collate(16))
    assert specs(batch) == {"x": ("data",), "count": ()} and batch["x"].tolist() == list(range(16))
    with pytest.raises(ValueError, match=r"'x' has the shape \(9,\).*P\(\)"):
        first(numbers(8), collate_fn=collate(9))
    assert first(numbers(8), collate_fn=collate(9), sharding=None)["x"].is_fully_replicated


def test_the_index_of_a_huge_dataset_fits_or_names_a_remedy_that_works():
    def last(count, **options):
        class Huge:
            def __len__(self):
                return count

            def __getitem__(self, index):
                return {"x": index % 8}

        return first(Huge(), consumed_samples=count - 8, **options)

    assert last(3 << 30)["index"].tolist() == list(range((3 << 30) - 8, 3 << 30))
    with pytest.raises(OverflowError, match="with_index=False"):
        last(1 << 33)
    assert last(1 << 33, with_index=False)["x"].tolist() == list(range(8))


@pytest.mark.parametrize("on_device", [False, True])
def test_microbatches_cut_the_same_rows_and_shard_the_second_axis(on_device):
    data = samples(21).map(T.CutMix(num_classes=3))
    options = {"batch_size": 16, "shuffle": True, "last_batch": "pad", "num_workers": 0}
    sharding = {"image": NamedSharding(MESH, P("data", "model"))}
    cut = DataLoader(
        data, sharding=sharding, microbatches=2, normalize_on_device=on_device, **options
    )
    batches = list(cut)
    for batch, whole in zip(batches, al.Loader(data, **options), strict=True):
        assert batch["name"] == whole.pop("name")
        for name, array in whole.items():
            assert np.array_equal(batch[name], array.reshape(2, 8, *array.shape[1:]))
    assert specs([batch["image"], batch["valid"]]) == [(None, "data", "model"), (None, "data")]
    found = gather((batch, (batch["index"], batch["name"])) for batch in batches)
    assert (found[0].tolist(), found[1]) == (list(range(21)), [f"n°{i}" for i in range(21)])
    with pytest.raises(ValueError, match="microbatches"):
        first(numbers(24), 12, microbatches=2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"microbatches": 2, "normalize_on_device": True},
        {"as_tuple": ("image", "label")},
        {"collate_fn": lambda rows: {"x": np.zeros(2 * len(rows))}},
    ],
)
def test_the_element_spec_describes_a_batch_without_loading_one(options):
    loaded = []
    data = samples(16).select("image", "label").map(lambda s: loaded.append(1) or s)
    loader = DataLoader(data, 8, sharding=ROWS, num_workers=1, **options)
    spec = loader.element_spec
    assert len(loaded) == (8 if "collate_fn" in options else 1) and loader._engine.pool is None
    assert loader.state_dict()["position"] == 0
    assert grain.experimental.get_element_spec(loader) == spec
    batch = loader.batch_at(0)
    described = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=a.sharding), batch
    )
    assert spec == described
    jax.jit(lambda tree: tree).lower(spec).compile()(batch)


def test_the_element_spec_has_strings_as_objects():
    spec = DataLoader(samples(16), 8, sharding=ROWS).element_spec["name"]
    assert (spec.shape, spec.dtype) == ((8,), object)


def test_a_builders_collate_fn_gets_the_datasets_own_tensors():
    class Tensors(al.Builder):
        def load(self, config, split):
            return [{"x": torch.full((2,), number)} for number in range(8)]

    def collate(rows):
        return torch.stack([row["x"] for row in rows])

    batch = first(al.from_builder(Tensors)["train"], collate_fn=collate, shuffle=False)
    assert batch[:, 0].tolist() == list(range(8))


def test_grains_transform_objects_work_in_map():
    class Double(grain.transforms.Map):
        def map(self, sample):
            return {"x": 2 * sample["x"]}

    class Jitter(grain.transforms.RandomMap):
        def random_map(self, sample, rng):
            return {"x": sample["x"] + rng.random()}

    class Even(grain.transforms.Filter):
        def filter(self, sample):
            return sample["x"] % 2 == 0

    values = np.asarray(first(numbers(8).map(Double(), Jitter()))["x"])
    assert np.floor(values).tolist() == list(range(0, 16, 2)) and len(set(values % 1)) == 8
    with pytest.raises(TypeError, match=r"data\.filter"):
        numbers(8).map(Even())


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("worker_count", "num_workers"),
        ("drop_remainder", "drop_last"),
        ("shard_options", "sharding"),
    ],
)
def test_grains_argument_names_say_what_to_write(name, advice):
    with pytest.raises(TypeError, match=advice):
        DataLoader(numbers(8), 8, **{name: 1})
