import random

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from torchvision import transforms as tv

import anyloader as al
from anyloader import transforms as T
from tests.helpers import assert_same, numbers, picture


def first(data, size=None, **options):
    return next(iter(al.Loader(data, size or len(data), num_workers=0, **options)))


def test_arrays_give_the_same_batch_whole_or_row_by_row():
    columns = {
        "x": np.arange(24, dtype=np.float16).reshape(4, 6).T,
        "tensor": torch.arange(6, dtype=torch.int16),
        "text": np.array(list("abcdef")),
        "nested": {"flag": [True, False] * 3, "big": np.arange(6, dtype=">i4")},
    }
    parts = al.from_arrays(columns).subset(slice(1, None)), al.from_arrays(columns).subset([-1, 0])
    data = al.concat(parts).rename(x="y")
    assert al.Loader(data, 2).num_workers == 0
    whole, by_row = (first(each, shuffle=True) for each in (data, data.map(lambda sample: sample)))
    assert_same(whole, by_row)
    rows = np.array([1, 2, 3, 4, 5, 5, 0])[whole["index"]]
    assert np.array_equal(whole["y"], columns["x"][rows])
    assert whole["text"] == columns["text"][rows].tolist()
    assert whole["tensor"].dtype == by_row["tensor"].dtype == np.int16


def test_subsets():
    data = numbers(10)
    assert first(data.subset(np.arange(10) % 4 == 0))["x"].tolist() == [0, 4, 8]
    assert first(data.subset(range(9, 0, -4)))["x"].tolist() == [9, 5, 1]
    chosen = [
        first(numbers(100).subset(fraction=0.29, seed=seed))["x"].tolist() for seed in (0, 0, 1)
    ]
    assert len(set(chosen[0])) == 29 and chosen[0] == chosen[1] != chosen[2]
    for rows in ([10], [0.5], 3):
        with pytest.raises((IndexError, ValueError)):
            data.subset(rows)


def test_reserved_and_missing_fields_are_explained():
    data = al.from_arrays({"index": np.arange(3), "label": np.arange(3)})
    with pytest.raises(ValueError, match=r"rename\(index="):
        first(data)
    assert list(first(data.rename({"index": "id"}))) == ["id", "label", "index"]
    with pytest.raises(ValueError, match="Did you mean 'label'"):
        data.select("labels")[0]
    with pytest.raises(ValueError, match="one name"):
        data.rename(index="label")[0]
    with pytest.raises(ValueError, match="one length"):
        al.from_arrays({"a": [1], "b": [1, 2]})


def test_a_function_gets_plain_arrays_that_it_may_write_to(folder):
    def scribble(sample):
        assert type(sample["image"]) is np.ndarray
        sample["image"] += 1
        return sample

    images = np.zeros((2, 4, 4, 3), np.uint8)
    assert first(al.from_arrays({"image": images}).map(scribble))["image"].min() == 1
    assert images.max() == 0
    data = al.image_folder(folder)
    assert np.array_equal(data.map(scribble)[3]["image"], data[3]["image"] + 1)
    assert data.map(lambda label: label + 5, field="label")[0]["label"] == 5
    with pytest.raises(ValueError, match="returned NoneType"):
        data.map(lambda sample: None)[0]


def test_a_sample_met_twice_gets_different_draws():
    data = al.from_arrays({"image": picture(200, 200)[None]}).subset([0] * 64).map(T.RandomCrop(4))
    data = data.random_map(lambda sample, rng: {**sample, "draw": rng.random()})
    batches = list(al.Loader(data, 64, num_epochs=2, num_workers=0))
    assert len({image.tobytes() for batch in batches for image in batch["image"]}) >= 126
    assert len({draw for batch in batches for draw in batch["draw"]}) == 128
    assert batches[0]["draw"][9] == data.sample(9)["draw"]


def global_draws(sample=None):
    return {"draws": np.array([random.random(), np.random.random(), torch.rand(()).item()])}


def test_global_generators_are_seeded_per_sample_and_put_back():
    data = numbers(8).map(global_draws)
    runs = []
    for load in (lambda: first(data), lambda: data.sample(0), lambda: None):
        random.seed(1), np.random.seed(1), torch.manual_seed(1)
        load()
        runs.append(global_draws())
    assert_same(runs[:2], [runs[2]] * 2)
    assert_same(first(data), first(data))
    assert len(np.unique(first(data)["draws"])) == 24


def test_a_torch_dataset_comes_unchanged(folder):
    augment = tv.Compose([tv.RandomResizedCrop(8), tv.ToTensor()])
    source = torchvision.datasets.ImageFolder(folder, augment)
    data = al.wrap(source, fields=("image", "label"))
    images, labels = first(data, as_tuple=("image", "label"))
    assert images.shape == (42, 3, 8, 8) and labels.tolist() == source.targets
    assert np.array_equal(images, first(data)["image"]) and data.classes == source.classes
    own = first(al.wrap(source), collate_fn=torch.utils.data.default_collate)
    assert np.array_equal(own[0], images)
    with pytest.raises(ValueError, match=r"fields=\('image', 'label'\)"):
        first(al.wrap(source))


def test_a_hugging_face_dataset_comes_unchanged():
    datasets = pytest.importorskip("datasets")
    image = Image.fromarray(picture(6, 6))
    columns = {"image": [image, image.convert("L")], "annotation": [image.convert("P")] * 2}
    source = datasets.Dataset.from_dict({**columns, "label": [1, 0], "ids": [[1, 2], [3, 4]]})
    data = al.wrap(source.cast_column("label", datasets.ClassLabel(names=["no", "yes"])))
    batch = first(data)
    assert np.array_equal(batch["image"], [image, image.convert("L").convert("RGB")])
    assert np.array_equal(batch["annotation"][0], image.convert("P"))
    assert batch["ids"].tolist() == [[1, 2], [3, 4]] and data.classes == ["no", "yes"]


def test_collate_keeps_structure_and_types():
    rows = [
        {
            "n": i,
            "f": i / 2,
            "s": str(i),
            "tags": ["t"] * i,
            "views": [np.ones(2), {"u": np.uint8(i)}],
        }
        for i in range(2)
    ]
    batch = first(al.wrap(rows))
    assert (batch["n"].dtype, batch["f"].dtype, batch["views"][1]["u"].dtype) == ("i8", "f8", "u1")
    assert (batch["s"], batch["tags"], batch["views"][0].shape) == (["0", "1"], [[], ["t"]], (2, 2))


@pytest.mark.parametrize(
    ("left", "right"),
    [
        (1, 2.7),
        (1, None),
        ("a", 1),
        ([1], [1, 2]),
        (np.zeros((2, 3)), np.zeros((2, 1))),
        (np.zeros(2), np.zeros(2, np.float32)),
        ({"a": 1}, {"a": 1, "b": 2}),
    ],
)
def test_a_mismatch_names_the_field_and_both_samples(left, right):
    with pytest.raises(ValueError, match=r"'v'\['w'\]: sample [02] has .* sample [02] has"):
        first(al.wrap([{"v": {"w": value}} for value in (left, left, right)]), on_error="replace")


def test_columns_of_different_dtypes_are_not_joined():
    with pytest.raises(ValueError, match=r"'x': sample 0 has .* sample 2 has"):
        first(al.concat([numbers(2), al.from_arrays({"x": np.ones(2)})]))


def test_a_collate_fn_gets_finished_samples(folder):
    samples = first(al.image_folder(folder).subset([0, 1]), 3, collate_fn=list, last_batch="pad")
    assert [s["image"].shape for s in samples[:2]] == [(40, 70, 3), (43, 68, 3)]
    assert [(s["index"], s["valid"]) for s in samples] == [(0, True), (1, True), (2, False)]


def test_a_dataset_carries_loader_defaults_that_arguments_override():
    data = (
        numbers(11).with_defaults(global_batch_size=4, drop_last=True).select("x").subset(range(10))
    )
    assert [len(batch["x"]) for batch in al.Loader(data)] == [4, 4]
    assert [len(batch["x"]) for batch in al.Loader(data, 6, last_batch="short")] == [6, 4]


def test_a_wrapped_source_names_its_records_and_its_content():
    class Records(list):
        def locate(self, index):
            return f"line {index + 1}"

        def identity(self):
            return repr(self)

    data = al.wrap(Records([{"x": 1}, {"x": 0}])).map(lambda sample: {"y": 1 // sample["x"]})
    with pytest.raises(ZeroDivisionError, match="line 2"):
        al.Loader(data, 2, num_workers=0).batch_at(0)
    with pytest.raises(ValueError, match="dataset was"):
        al.Loader(Records([{"x": 1}] * 2), 2).load_state_dict(al.Loader(data, 2).state_dict())


def test_torch_splits_and_joins_keep_augmentation_mixing_and_their_own_rows(folder):
    data = al.image_folder(folder).map(T.RandomResizedCrop(8), T.MixUp(num_classes=3))
    train, val = torch.utils.data.random_split(data, [0.5, 0.5])
    pairs = [
        (train, data.subset(train.indices)),
        (train + val, data.subset(train.indices + val.indices)),
    ]
    for pair in pairs:
        assert_same(*(list(al.Loader(each, 7, num_epochs=2, num_workers=0)) for each in pair))
    with pytest.raises(ValueError, match="dataset"):
        al.Loader(val, 7).load_state_dict(al.Loader(train, 7).state_dict())


def test_a_collate_fn_gets_the_values_of_a_wrapped_dict_as_they_are():
    rows = [{"pixels": torch.ones(2), "image": Image.new("L", (3, 3))}]
    (sample,) = first(al.wrap(rows), collate_fn=list)
    assert torch.is_tensor(sample["pixels"]) and sample["image"].mode == "L"
    assert sample["index"] == 0 and "index" not in rows[0]


def test_our_dataset_inside_a_users_is_augmented_anew_for_each_read():
    inner = al.wrap(range(4), "x").random_map(lambda sample, rng: {"x": rng.random()})

    class Pairs:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return {"pair": [inner[index]["x"], inner[index]["x"]]}

    before = inner.sample(0)
    runs = [list(al.Loader(Pairs(), 4, num_epochs=2, num_workers=n)) for n in (0, 1)]
    assert_same(*runs)
    assert len(np.unique([batch["pair"] for batch in runs[0]])) == 16 and inner.sample(0) == before


def test_torchvisions_transforms_are_refused_unless_they_take_arrays(folder):
    from torchvision.transforms import v2

    photos, flip = al.image_folder(folder), v2.RandomHorizontalFlip(1)
    for transform in (flip, v2.Compose([flip, v2.ToImage()])):
        with pytest.raises(TypeError, match="ToPILImage"):
            photos.map(transform)
    flipped = photos.map(v2.Compose([v2.ToPILImage(), flip]), field="image")
    assert np.array_equal(flipped[0]["image"], photos[0]["image"][:, ::-1])
