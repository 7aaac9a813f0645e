"""Habits that people bring from other loaders give fresh, seedable and complete data."""

import random

import grain
import numpy as np
import pytest
import torch

import anyloader as al
from anyloader import transforms as T
from tests.helpers import assert_same, numbers, picture, run_script, write_folder
from tests.text_helpers import Numbers

IMAGES = np.stack([picture(24, 24, seed) for seed in range(8)])
DATA = al.from_arrays({"image": IMAGES, "label": np.arange(8) % 2})
CROP = T.RandomResizedCrop(8)


def different(epochs):
    return len({np.asarray(row).tobytes() for epoch in epochs for row in epoch})


def epochs_of(loader, count=3, name="image"):
    return [np.concatenate([np.asarray(batch[name]) for batch in loader]) for _ in range(count)]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_stock_torch_loader_gets_fresh_draws_that_its_seed_repeats(workers):
    def run(seed):
        torch.manual_seed(seed)
        return epochs_of(torch.utils.data.DataLoader(DATA.map(CROP), 4, num_workers=workers))

    first = run(0)
    assert different(first + run(1)) >= 46 and np.array_equal(first, run(0))


def test_a_transform_that_was_run_by_hand_leaves_draws_to_torch():
    T.Compose([dict]).transform({"x": 1}, al.Rng(0))
    draws = []
    for _ in range(2):
        torch.manual_seed(0)
        draws.append(DATA.map(CROP)[0]["image"])
    assert np.array_equal(*draws)


def test_grains_own_loader_gets_fresh_draws():
    source = grain.MapDataset.source(DATA.map(CROP)).batch(4).to_iter_dataset()
    assert different(epochs_of(source)) >= 23


def test_without_torch_the_draws_follow_pythons_generator():
    run_script("""
        import random, sys, numpy as np, anyloader as al
        data = al.from_arrays({"x": [0]}).random_map(lambda x, rng: rng.random(), field="x")
        def run(seed):
            random.seed(seed)
            return [data[0]["x"] for _ in range(3)]
        assert run(1) == run(1) and len({*run(1), *run(2)}) == 6 and "torch" not in sys.modules
    """)


def test_sample_replays_what_a_loader_gives():
    data = DATA.map(CROP)
    batch = al.Loader(data, 8, seed=3, num_workers=0).batch_at(0, epoch=2)
    assert_same(np.stack([data.sample(i, 3, 2)["image"] for i in range(8)]), batch["image"])


def test_other_loaders_apply_a_batch_stage_or_refuse_it():
    def first(data):
        return next(iter(torch.utils.data.DataLoader(data, 2)))

    texts = al.from_arrays({"text": ["7", "7 8"]}).map(T.Tokenize(Numbers(), 9, "longest"))
    assert first(texts)["tokens"].tolist() == [[1, 7, 2, 0], [1, 7, 8, 2]]
    mixed = DATA.map(T.MixUp(num_classes=2))
    boxes = al.from_arrays({"boxes": np.ones((2, 1, 4))}).map(T.JoinBoxes())
    for data in (mixed, boxes, al.mix({"a": DATA, "b": DATA}, {"a": 1, "b": 3})):
        with pytest.raises(al.PipelineError, match="anyloader's"):
            first(data)
    with pytest.raises(al.PipelineError, match=r"data\.sample\(i\)"):
        grain.MapDataset.source(mixed)[0]
    assert np.array_equal(mixed.sample(1)["image"], IMAGES[1])


class Noise(T.Transform):
    def transform(self, sample, rng):
        return {"image": np.array([random.random(), np.random.rand(), torch.rand(()).item()])}


class NoisyImage(T.ImageTransform):
    def apply(self, image, drawn):
        return image.render() + np.random.rand()


class Cropping:
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return {"image": CROP(IMAGES[index])}


class BatchCropping(Cropping):
    def read_batch(self, indices):
        return {"image": np.stack([CROP(IMAGES[index]) for index in indices])}


@pytest.mark.parametrize(
    "data",
    [
        DATA.map(lambda image: CROP(image), field="image"),
        al.wrap(Cropping()),
        al.wrap(BatchCropping()),
        DATA.map(Noise()),
        DATA.map(T.RandomApply([NoisyImage()], 1)),
    ],
)
def test_users_code_follows_the_loaders_seed(data):
    def run(seed, size=8, **options):
        return epochs_of(al.Loader(data, size, seed=seed, num_workers=0, **options))

    state = torch.get_rng_state(), random.getstate()
    first = run(0)
    assert different(first + run(1)) >= 46 and np.array_equal(first, run(0))
    assert np.array_equal(np.array(first)[:, 4:], run(0, 4, rank=1, world_size=2))
    assert torch.equal(state[0], torch.get_rng_state()) and state[1] == random.getstate()


def test_a_wrapped_grain_dataset_has_its_own_epochs():
    source = grain.MapDataset.range(12).seed(1)
    jittered = source.shuffle().random_map(lambda x, rng: x + rng.random())
    for each in (source.shuffle(), source.random_map(lambda x, rng: rng.random()), jittered):
        found = epochs_of(al.Loader(al.wrap(each, "x"), 4, num_workers=0), name="x")
        assert np.concatenate(found).tolist() == list(each.repeat(3))
    # What was held out of a shuffled dataset must stay out.
    for part in (
        al.wrap(source.shuffle(), "x").subset(range(6)),
        al.wrap(source.shuffle()[:6], "x"),
    ):
        assert different(epochs_of(al.Loader(part, 3, num_workers=0), name="x")) == 6
    with pytest.raises(al.PipelineError, match=r"data\.random_map"):
        al.Loader(al.wrap(jittered[:6], "x"), 3, num_workers=0).batch_at(0)


@pytest.mark.parametrize(
    "mistake",
    [lambda s: s["lable"], lambda s: s["x"].shap, lambda s: len(), lambda s: nothing],  # noqa: F821
)
def test_on_error_does_not_cover_a_mistake_that_few_samples_meet(mistake):
    data = numbers(8).map(lambda sample: mistake(sample) if sample["x"] == 5 else sample)
    with pytest.raises((KeyError, AttributeError, TypeError, NameError), match="BadSampleError"):
        list(al.Loader(data, 4, on_error="replace", num_workers=0))


def test_on_error_covers_a_value_that_is_missing():
    data = al.wrap([{"x": "a"}, {"x": None}]).map(lambda x: x.upper(), field="x")
    assert al.Loader(data, 2, on_error="mask", num_workers=0).batch_at(0)["valid"].tolist() == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    "join",
    [
        lambda a, b: al.concat([a, b]),
        lambda a, b: al.mix({"a": a, "b": b}),
        lambda a, b: al.mix_batches({"a": a, "b": al.concat([b, numbers(2)]).subset([0])}),
        lambda a, b: al.wrap(torch.utils.data.ConcatDataset([a, b])),
    ],
)
def test_labels_that_mean_different_classes_are_not_joined(join, tmp_path):
    a = al.image_folder(write_folder(tmp_path / "one" / "a", ["ant", "bee"], 1))
    b = al.image_folder(write_folder(tmp_path / "two" / "b", ["ant", "cat"], 1))
    with pytest.raises(ValueError, match="Label 1 is 'bee' in one dataset and 'cat' in another"):
        join(a, b.map(CROP))
    for apart in (b.rename(label="pet"), b.select("image"), b.map(lambda n: n * 2, field="label")):
        assert len(join(a, apart)) > 2


def test_orders_see_a_function_that_changes_only_some_rows():
    data = al.from_arrays({"label": np.arange(90) % 2, "weight": np.ones(90)})
    rare = al.wrap([{"n": n} for n in range(90)]).map(lambda s: {"label": int(s["n"] == 77)})
    for each in (rare, rare.rename(label="n").map(lambda n: n, field="n").rename(n="label")):
        batch = al.Loader(each, 90, order=al.ClassBalanced(), num_workers=0).batch_at(0)
        assert batch["label"].sum() == 45
    odd = data.map(lambda s: s | {"weight": float(s["label"])})
    assert al.Loader(odd, 90, order=al.Weighted("weight"), num_workers=0).batch_at(0)["label"].all()


def test_an_attribute_set_on_a_loaders_dataset_reaches_the_wrapped_one_or_raises():
    source = Cropping()
    source.size = 4
    data = al.wrap(source).map(CROP)
    data.size *= 2
    assert source.size == 8
    for each in (data, DATA):
        with pytest.raises(AttributeError, match="would have no effect"):
            each.transform = CROP


@pytest.mark.parametrize("workers", [0, 1])
def test_the_indices_of_a_torch_subset_may_change_between_epochs(workers):
    subset = torch.utils.data.Subset(numbers(8), [0, 1])
    with al.Loader(subset, 2, num_workers=workers) as loader:
        assert epochs_of(loader, 1, "x")[0].tolist() == [0, 1]
        subset.indices = [5, -1]
        assert epochs_of(loader, 1, "x")[0].tolist() == [5, 7]
        subset.indices = [1, 2, 3]
        with pytest.raises(ValueError, match="now has"):
            list(loader)


def test_an_index_error_in_a_function_does_not_end_a_loop_over_samples():
    with pytest.raises(IndexError):
        list(numbers(4).map(lambda sample: {"x": [7, 8][sample["x"]]}))
