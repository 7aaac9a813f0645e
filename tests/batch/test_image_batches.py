"""Small images, in arrays or files, give the same bytes a batch at a time as one at a time."""

import random
from dataclasses import dataclass

import numpy as np
import pytest
import torch

import anyloader as al
from anyloader import transforms as T
from anyloader._batch.columns import ColumnReader
from anyloader._core.randomness import Rng, RowsRng
from anyloader.adapters.torch import DataLoader
from tests.helpers import assert_same, encode, picture


@pytest.fixture
def stacked(monkeypatch):
    """The batches whose images went as one `ImageBatch`."""
    batches, make = [], ColumnReader._with_images

    def recording(*arguments):
        batches.append(make(*arguments))
        return batches[-1]

    monkeypatch.setattr(ColumnReader, "_with_images", recording)
    return batches


def images(shape, count=21):
    pixels = np.random.default_rng(0).integers(0, 256, (count, *shape), np.uint8)
    return {"image": pixels, "label": np.arange(count), "name": [f"n{i}" for i in range(count)]}


def one_at_a_time(columns):
    return al.from_arrays(columns | {"image": list(columns["image"])})


def random_steps(rng):
    mode = rng.choice(["constant", "edge", "reflect"])
    choices = [
        T.RandomCrop(rng.randint(5, 14), rng.choice([None, 2, (1, 3)]), True, 7, mode),
        T.RandomHorizontalFlip(rng.choice([0, 0.5, 1])),
        T.RandomHorizontalFlip(),
        T.CenterCrop(rng.randint(4, 16)),
        T.RandomResizedCrop(
            (rng.randint(2, 20), rng.randint(2, 20)),
            rng.choice([(0.08, 1), (0, 0.01), (1, 1)]),
            rng.choice([(3 / 4, 4 / 3), (3, 4)]),
            rng.choice(["nearest", "bilinear", "bicubic"]),
            rng.random() < 0.8,
        ),
        T.Resize(rng.randint(4, 20), rng.choice(["nearest", "bilinear", "bicubic"])),
    ]
    ending = [step for step in (T.Normalize(0.4, 0.3), T.ChannelsFirst()) if rng.random() < 0.7]
    return rng.sample(choices, rng.randint(1, 5)) + rng.sample(ending, len(ending))


@pytest.mark.parametrize("seed", range(4))
def test_any_pipeline_gives_the_bytes_of_the_usual_way(seed):
    rng = random.Random(seed)
    for _ in range(25):
        columns, steps = images((12, 15, rng.choice([1, 3, 3, 4]))), random_steps(rng)
        data = al.from_arrays(columns).subset(slice(1, None)).map(*steps)
        usual = one_at_a_time(columns).subset(slice(1, None)).map(*steps)
        assert (
            ColumnReader.choose(data._reader).images == "image"
            and ColumnReader.choose(usual._reader).files
        )
        options = {"seed": seed, "num_workers": 0, "last_batch": "pad", "rank": 1, "world_size": 2}
        expected = list(al.Loader(usual, 6, True, **options))
        assert_same(list(al.Loader(data, 6, True, **options)), expected)
        assert_same(list(DataLoader(data, 6, True, normalize_on_device=True, **options)), expected)


def small_files(root, odd=None):
    """Twenty JPEG and PNG files of one size. `odd` has other contents for some of them."""
    for number in range(20):
        (folder := root / "ab"[number // 10]).mkdir(exist_ok=True)
        image, kind = picture(12, 15, number), ("JPEG", "PNG")[number % 2]
        content = encode(image[..., 0] if number % 5 == 0 else image, kind)
        (folder / f"{number:02}.{kind}").write_bytes((odd or {}).get(number, content))
    return al.image_folder(root)


def by_rows(monkeypatch, data, *arguments, **options):
    with monkeypatch.context() as patch:
        patch.setattr(ColumnReader, "choose", lambda data: None)
        return list(al.Loader(data, *arguments, **options))


def test_small_files_give_the_bytes_of_the_usual_way(tmp_path, stacked, monkeypatch):
    rng, folder = random.Random(0), small_files(tmp_path)
    options = {"seed": 1, "num_workers": 0, "last_batch": "pad"}
    for _ in range(30):
        data = folder.map(*random_steps(rng))
        expected = by_rows(monkeypatch, data, 8, True, **options)
        assert_same(list(al.Loader(data, 8, True, **options)), expected)
    assert len(stacked) == 90


def test_a_bad_small_file_fails_alone_and_by_name(tmp_path, stacked, monkeypatch):
    whole = encode(picture(12, 15), quality=100)
    data = small_files(tmp_path, {6: whole[:-150] + b"\xff\xd9"}).map(T.RandomResizedCrop(9))
    with pytest.raises(al.BadSampleError, match=r"06\.JPEG"):
        list(al.Loader(data, 5, num_workers=0))
    stacked.clear()
    options = {"seed": 0, "num_workers": 0, "on_error": "mask"}
    batches = list(al.Loader(data, 5, **options))
    assert [int(batch["valid"].sum()) for batch in batches] == [5, 4, 5, 5] and len(stacked) == 3
    assert_same(batches, by_rows(monkeypatch, data, 5, **options))


def test_small_files_of_another_size_go_the_usual_way(tmp_path, stacked, monkeypatch):
    data = small_files(tmp_path, {8: encode(picture(15, 12))}).map(T.RandomResizedCrop(9))
    options = {"seed": 0, "num_workers": 0}
    assert_same(list(al.Loader(data, 5, **options)), by_rows(monkeypatch, data, 5, **options))
    assert len(stacked) == 1


def test_draws_of_many_rows_equal_those_of_each():
    keys = np.random.default_rng(0).integers(0, 2**64, 500, np.uint64)
    many, each = RowsRng(keys), [Rng(key) for key in keys.tolist()]
    for bound in (1, 9, 1000, 2**32 - 1):
        assert many.below(bound).tolist() == [rng.below(bound) for rng in each]
        assert many.random().tolist() == [rng.random() for rng in each]


@dataclass(frozen=True)
class Coin(T.RandomHorizontalFlip):
    def draw(self, rng, height, width):
        return super().draw(rng, height, width)._replace(flip=bool(rng.below(2)))


def test_what_a_stack_cannot_do_goes_the_usual_way(stacked):
    small, flip = al.from_arrays(images((8, 8, 3))), T.RandomHorizontalFlip()
    for data in (
        al.from_arrays(images((80, 80, 3))).map(flip),
        al.from_arrays(images((8, 8))).map(flip),
        al.from_arrays(images((8, 8, 3)) | {"boxes": np.ones((21, 1, 4))}).map(flip),
        al.from_arrays(images((8, 8, 3)) | {"mask": np.ones((21, 8, 8), int)}).map(flip),
        small.map(Coin()),
        small.map(T.Normalize(0, 1), T.RandomCrop(8, 2)),
        small.map(flip, T.ColorJitter(0.3)),
    ):
        batch = al.Loader(data, 8, num_workers=0).batch_at(0)
        assert not stacked
        assert_same(batch["image"], np.stack([data.sample(i)["image"] for i in range(8)]))


@pytest.mark.parametrize("shuffle", [False, True])
def test_the_parts_of_a_concat_may_differ(shuffle):
    usual, kept = images((12, 12, 3), 8), ("image", "label")
    crop = T.CenterCrop(6)
    clips = {"video": np.arange(8 * 96, dtype=np.uint8).reshape(8, 2, 4, 4, 3)}
    for parts, finish in (
        ([usual, images((9, 7, 3), 8)], lambda data: data.map(crop)),
        ([usual, usual | {"extra": np.ones(8)}], lambda data: data.select(kept)),
        ([usual, usual | {"boxes": np.ones((8, 1, 4))}], lambda d: d.map(crop).select(kept)),
        ([usual | clips], lambda data: data.select("video").map(crop)),
        *[([usual, images((12, 12), 8)], lambda data: data.map(crop))] * (not shuffle),
    ):
        fast, slow = (
            list(al.Loader(finish(al.concat(map(load, parts))), 8, shuffle, num_workers=0))
            for load in (al.from_arrays, one_at_a_time)
        )
        assert_same(fast, slow)


def test_batch_mixes_and_a_choice_of_mixing_are_stacked(stacked):
    parts = {"a": images((8, 8, 3), 24), "b": images((8, 8, 3), 8)}
    choice = T.RandomChoice([T.MixUp(num_classes=24), T.CutMix(num_classes=24)])
    fast, slow = (
        al.mix_batches({name: load(part) for name, part in parts.items()}).map(
            T.RandomHorizontalFlip(), choice
        )
        for load in (al.from_arrays, one_at_a_time)
    )
    assert_same(*(list(al.Loader(data, 8, num_workers=0)) for data in (fast, slow)))
    assert len(stacked) == 4


@pytest.mark.parametrize("draw", [random.random, np.random.rand, lambda: torch.rand(1).item()])
def test_a_batched_read_that_draws_gives_way_to_seeded_samples(draw):
    class Noisy:
        def __len__(self):
            return 8

        def __getitem__(self, index):
            return {"x": draw()}

        def read_batch(self, indices):
            return {"x": np.array([draw() for _ in indices])}

    whole = [batch["x"] for batch in al.Loader(Noisy(), 4, num_epochs=2)]
    half = [batch["x"] for batch in al.Loader(Noisy(), 2, num_epochs=2, rank=1, world_size=2)]
    assert len(np.unique(whole)) == 16 and np.array_equal(np.array(whole)[:, 2:], half)
