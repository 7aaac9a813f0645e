"""Length and aspect-ratio buckets."""

import functools
import operator
import os
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers

import anyloader as al
from anyloader import transforms as T
from anyloader._orders import image_sizes as sizing
from anyloader._orders import token_counts as counting
from anyloader._storage import index
from anyloader.testing import assert_parity
from anyloader.transforms._image.buckets import ResizeToBucket
from tests.helpers import assert_same, encode, indices, join, numbers, picture

SHAPES = [(8, 16), (12, 12), (16, 8)]
SIZES = [(20, 44), (30, 28), (50, 24)]  # Nearest to those shapes.


def write_shapes(root, kinds):
    """Plain JPEGs, JPEGs that are stored on their side, and PNGs."""
    root.mkdir(parents=True, exist_ok=True)
    exif = Image.Exif()
    exif[0x0112] = 6
    for number, kind in enumerate(kinds):
        image = picture(*SIZES[kind], seed=number)
        if number % 5 == 1:
            content = encode(np.rot90(image).copy(), exif=exif)
        else:
            content = encode(image, "PNG" if number % 5 == 2 else "JPEG")
        (root / f"{number:03}.jpg").write_bytes(content)
    return al.image_folder(root)


@pytest.fixture(scope="module")
def shaped(tmp_path_factory):
    kinds = np.random.default_rng(0).integers(0, 3, 90)
    return write_shapes(tmp_path_factory.mktemp("shapes"), kinds), kinds


@pytest.fixture(scope="module")
def tokenize(tmp_path_factory):
    words = Tokenizer(models.WordLevel({"<pad>": 0, "<unk>": 1, "w": 2}, "<unk>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    words.save(str(path := tmp_path_factory.mktemp("words") / "tokenizer.json"))
    return T.Tokenize(path, 16, padding=[4, 8])


def texts(lengths):
    return [" ".join("w" * length) for length in lengths]


def test_every_image_comes_once_in_its_nearest_shape(shaped):
    data, kinds = shaped
    data = data.map(ResizeToBucket(SHAPES))
    loader = al.Loader(data, 8, shuffle=True, order=al.AspectBuckets(), num_workers=0)
    assert len(loader) == sum(-(-np.bincount(kinds) // 8))
    batches = list(loader)
    assert sorted(functools.reduce(operator.iadd, indices(batches), [])) == list(range(90))
    for batch in batches:
        assert {SHAPES[kind] for kind in kinds[batch["index"]]} == {batch["image"].shape[1:3]}
        assert np.array_equal(batch["image"][0], data[batch["index"][0]]["image"])


def test_the_crop_is_the_largest_of_the_buckets_shape():
    image = picture(40, 100)
    expected = Image.fromarray(image[:, 10:90]).resize((16, 8), Image.BILINEAR)
    assert np.abs(ResizeToBucket(SHAPES)(image).astype(int) - expected).max() <= 1
    assert len({ResizeToBucket(SHAPES, "random")(image, seed).tobytes() for seed in range(9)}) > 4


def test_sizes_are_read_once_and_again_when_a_file_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "is_settled", lambda date: True)
    monkeypatch.setattr(index, "_WORTH_SECONDS", 0)
    data = write_shapes(tmp_path, [0, 2, 2, 1])
    (tmp_path / "003.jpg").write_bytes(b"broken")
    expected = [[20, 44], [50, 24], [50, 24], [0, 0]]
    assert sizing.image_sizes(data, None).tolist() == expected
    with monkeypatch.context() as patch:
        patch.setattr(sizing, "_JpegHeaders", None)
        assert sizing.image_sizes(data.subset([2, 0]), None).tolist() == [[50, 24], [20, 44]]
    (tmp_path / "000.jpg").write_bytes(encode(picture(9, 7)))
    assert sizing.image_sizes(data, None)[0].tolist() == [9, 7]
    assert sizing.image_sizes(al.image_folder(tmp_path, exif=False), None)[1].tolist() == [24, 50]
    os.remove(tmp_path / "000.jpg")
    loader = al.Loader(
        data.map(ResizeToBucket(SHAPES)),
        8,
        order=al.AspectBuckets(),
        on_error="mask",
        num_workers=0,
    )
    assert [batch["valid"].tolist() for batch in loader] == [[False, True, True, False]]


def test_sizes_of_images_that_a_function_makes_or_a_table_states():
    table = al.from_arrays({"h": [20, 50, 21], "w": [44, 24, 40]})
    data = table.map(
        lambda row: row | {"image": picture(row["h"], row["w"])}, ResizeToBucket(SHAPES)
    )
    for sizes in (None, ("h", "w"), [[1, 2], [2, 1], [1, 2]]):
        loader = al.Loader(data, 2, order=al.AspectBuckets(sizes=sizes), num_workers=0)
        assert indices(loader) == [[1], [0, 2]]


def test_two_sources_and_three_shapes_on_four_ranks_resumed_on_two(shaped):
    photos, kinds = shaped
    parts = {"few": photos.subset(range(20)), "many": photos.subset(range(20, 90))}
    data = al.mix(parts, {"few": 70, "many": 30}, epoch_size=200)
    data = data.map(ResizeToBucket(SHAPES, crop="random"))
    options = {"global_batch_size": 8, "shuffle": True, "order": al.AspectBuckets()}
    options |= {"last_batch": "pad", "num_epochs": 2, "num_workers": 0}
    whole = list(al.Loader(data, **options))
    four = [al.Loader(data, rank=rank, world_size=4, **options) for rank in range(4)]
    steps = list(islice(zip(*four, strict=True), 11))
    two = [al.Loader(data, rank=rank, world_size=2, **options) for rank in range(2)]
    for loader in two:
        loader.load_state_dict(four[0].state_dict())
    steps += zip(*two, strict=True)
    assert all(len({batch["image"].shape for batch in step}) == 1 for step in steps)
    assert_same(list(map(join, steps)), whole)
    sources = np.concatenate([batch["source"][batch["valid"]] for batch in whole])
    assert (len(sources), sources.mean()) == (400, pytest.approx(0.3, abs=0.01))
    for batch in whole:
        assert {SHAPES[k] for k in kinds[batch["index"][batch["valid"]]]} == {
            batch["image"].shape[1:3]
        }


def test_length_buckets_compile_once_each(tokenize):
    import jax

    from anyloader.adapters.grain import DataLoader

    lengths = np.random.default_rng(0).integers(1, 20, 1003)
    data = al.from_arrays({"text": texts(lengths)}).map(tokenize)
    traces = []
    step = jax.jit(lambda batch: traces.append(batch["tokens"].shape) or batch["mask"].sum(1))
    seen = []
    for batch in DataLoader(data, 64, True, order=al.LengthBuckets(), last_batch="pad"):
        rows = np.asarray(batch["index"])[valid := np.asarray(batch["valid"])]
        assert np.array_equal(np.asarray(step(batch))[valid], lengths[rows].clip(max=16))
        assert lengths[rows].min() > {4: 0, 8: 4, 16: 8}[batch["tokens"].shape[1]]
        seen += rows.tolist()
    assert sorted(traces) == [(64, 4), (64, 8), (64, 16)]
    assert sorted(seen) == list(range(1003))


def test_texts_are_measured_as_the_pipeline_leaves_them(tokenize, monkeypatch):
    def counts(data, *steps):
        found, certain = counting.token_counts(data.map(*steps, tokenize), None)
        return found.tolist(), certain

    data = al.from_arrays({"caption": ["w . . w", "w"]}).rename(caption="text")
    assert counts(data) == ([4, 1], True)
    assert counts(data, T.CleanText(remove=".")) == ([2, 1], True)
    assert counts(data.map(lambda text: text + " w", field="text")) == ([5, 2], False)
    several = al.from_arrays({"captions": [texts([1, 5]), texts([3])]})
    monkeypatch.setattr(type(several.source), "column", lambda s, n: s._columns[n], raising=False)
    assert counts(several, T.RandomCaption()) == ([5, 3], True)
    assert counts(several, T.FirstCaption()) == ([1, 3], True)
    monkeypatch.setattr(counting, "_TEXTS_AT_ONCE", 2)
    monkeypatch.setattr(index, "_WORTH_SECONDS", 0)
    for lengths in ([1, 2, 3, 4, 5], [1, 2, 3, 4, 6], [1, 2, 3, 4, 5]):
        assert counts(al.from_arrays({"text": texts(lengths)})) == (lengths, True)


@pytest.mark.parametrize("certain", [True, False])
def test_ranks_have_one_width_at_each_step(tokenize, certain):
    data = al.from_arrays({"text": texts(np.arange(50) % 12 + 1)})
    if not certain:
        data = data.random_map(lambda text, rng: text + " w" * rng.integers(3), field="text")
    options = {"order": al.LengthBuckets(), "last_batch": "pad", "num_workers": 0}
    ranks = [
        al.Loader(data.map(tokenize), 2, True, rank=r, world_size=2, **options) for r in (0, 1)
    ]
    assert all(a["tokens"].shape == b["tokens"].shape for a, b in zip(*ranks, strict=True))


def test_short_buckets_can_take_more_rows(tokenize):
    data = al.from_arrays({"text": texts([3] * 16 + [7] * 8 + [12] * 4)}).map(tokenize)
    loader = al.Loader(data, 2, order=al.LengthBuckets(scale_batch=True))
    assert Counter(batch["tokens"].shape for batch in loader) == {(8, 4): 2, (4, 8): 2, (2, 16): 2}


def test_dropping_never_shuts_out_a_whole_bucket():
    for sizes in ([1, 5, 5, 5, 5, 5], [1, 1, 1, 1, 1, 9]):
        order = al.LengthBuckets([2, 6, 10], sizes=sizes)
        loader = al.Loader(numbers(6), 4, True, order=order, drop_last=True, num_epochs=20)
        assert set(join(list(loader))["x"]) == set(range(6))


def test_balanced_classes_within_buckets():
    data = al.from_arrays({"label": np.arange(120) < 12, "size": np.arange(120) % 4})
    order = al.LengthBuckets([1, 3], sizes="size", within=al.ClassBalanced())
    batches = list(al.Loader(data, 10, order=order))
    assert join(batches)["label"].sum() == 60
    assert all(len(set(batch["size"] // 2)) == 1 for batch in batches)


def test_what_buckets_cannot_do_is_said(tokenize):
    with pytest.raises(ValueError, match=r"padding=\[16, 32, 64\]"):
        len(al.Loader(numbers(4), 2, order=al.LengthBuckets([4])))
    with pytest.raises(ValueError, match="needs shapes"):
        len(al.Loader(numbers(4), 2, order=al.AspectBuckets()))
    order = al.LengthBuckets([1, 2], sizes=[2, 2, 2, 1])
    with pytest.raises(ValueError, match="In bucket 1, 1 samples"):
        len(al.Loader(numbers(4), 1, order=order, rank=0, world_size=2))
    state = al.Loader(numbers(4), 2, order=order).state_dict()
    with pytest.raises(ValueError, match="global_batch_size was '2' and is now '4'"):
        al.Loader(numbers(4), 4, order=order).load_state_dict(state)
    with pytest.raises(ValueError, match="mix_batches"):
        len(al.Loader(al.mix({"a": numbers(4).with_defaults(order=order), "b": numbers(4)}), 2))


def test_parity_of_buckets(shaped):
    data = shaped[0].map(ResizeToBucket(SHAPES, "random"), T.Normalize(0.5, 0.5), T.ChannelsFirst())
    assert "torch on 4 ranks" in assert_parity(data, 8, order=al.AspectBuckets(), num_workers=1)
