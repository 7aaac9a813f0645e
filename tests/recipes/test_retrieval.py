import json

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms as tv

import anyloader as al
import anyloader.recipes as recipes
from anyloader import transforms as T
from anyloader.adapters import grain
from anyloader.testing import assert_parity
from tests.helpers import indices, picture
from tests.recipe_files import write_albef
from tests.text_helpers import BERT, hub_file

SHIRT = "A man's T-shirt, red/blue!"
SHIRT_IDS = [101, 1037, 16042, 1056, 3797, 2417, 2630]
TRAIN = [("x", SHIRT), ("y", ""), ("x", "a [PAD] dog"), *((n // 2, "dog " * n) for n in range(35))]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("albef")
    write_albef(root, TRAIN, [[SHIRT, "A dog runs."], ["a dog"]])
    return root


def open_recipe(root, **options):
    options = {"tokenizer": hub_file(BERT, "tokenizer.json"), "image_size": 16, **options}
    return recipes.retrieval(root / "train.json", root / "test.json", root, **options)


def test_training_batches_have_the_originals_fields(root):
    recipe = open_recipe(root, image_size=384, batch_size=3, padding="longest")
    batch = al.Loader(recipe.train, shuffle=False).batch_at(0)
    assert batch.keys() == {"images", "text", "text_atts", "idx", "index"}
    assert (batch["images"].shape, batch["images"].dtype) == ((3, 3, 384, 384), np.float32)
    assert batch["text"].tolist() == [SHIRT_IDS, [101] + [0] * 6, [101, 1037, 0, 3899, 0, 0, 0]]
    assert batch["text_atts"].tolist() == [[1] * 7, [1] + [0] * 6, [1, 1, 1, 1, 0, 0, 0]]
    assert (batch["idx"].tolist(), batch["idx"].dtype) == ([0, 1, 0], np.int64)
    assert recipe.train[37]["text"].tolist() == [101] + [3899] * 29


def test_ids_run_on_through_several_files(root, tmp_path):
    rows = [{"image": "0.jpg", "caption": "a", "image_id": i} for i in (16777217, "y", 16777216)]
    (tmp_path / "more.json").write_text(json.dumps(rows))
    files = [root / "train.json", tmp_path / "more.json"]
    data = recipes.retrieval(files, image_root=root, tokenizer=open_recipe(root).tokenizer).train
    assert [data.select("idx")[i]["idx"] for i in (37, 38, 39, 40)] == [19, 20, 1, 21]


def test_training_reshuffles_shards_and_drops_the_tail(root):
    data = open_recipe(root, batch_size=4).train.select("idx")
    ranks = [al.Loader(data, rank=r, world_size=2, num_workers=0) for r in (0, 1)]
    first, second = (np.hstack([indices(loader) for loader in ranks]) for _ in range(2))
    assert first.shape == (4, 8) and len(np.unique(first)) == 32
    assert not np.array_equal(first, second)


def test_every_rank_gets_the_whole_test_set_and_its_maps(root):
    recipe = open_recipe(root, test_batch_size=2)
    assert recipe.image_to_text == {0: [0, 1], 1: [2]}
    assert recipe.text_to_image == [0, 0, 1]
    place = {"rank": 3, "world_size": 4, "num_workers": 0}
    [images] = al.Loader(recipe.test_images, **place)
    assert images.keys() == {"images", "index"}
    assert np.array_equal(images["images"][1], recipe.eval_transform(Image.open(root / "1.jpg")))
    first, last = al.Loader(recipe.test_texts, **place)
    assert first["text"][0].tolist() == SHIRT_IDS + [0] * 23
    assert first["text_atts"].sum(1).tolist() == [7, 4]
    assert (last["text"].shape, last["index"].tolist()) == ((1, 30), [2])


def test_the_end_token_is_off_for_lists_too_and_survives_a_cut_when_on(root):
    texts = open_recipe(root, max_length=4).tokenize(["a dog", "A dog runs."])["text"]
    assert texts.tolist() == [[101, 1037, 3899, 0], [101, 1037, 3899, 3216]]
    ended = open_recipe(root, max_length=4, add_end=True).tokenize("A dog runs.")["text"]
    assert ended.tolist() == [101, 1037, 3899, 102]
    padded = open_recipe(root, max_length=3, pad_id=7).tokenize("")
    assert (padded["text"].tolist(), padded["text_atts"].tolist()) == ([101, 7, 7], [1, 0, 0])


def test_test_images_ignore_aspect_and_are_pillows(root):
    transform, image = open_recipe(root, image_size=24).eval_transform, picture(50, 90)
    pillow = np.asarray(Image.fromarray(image).resize((24, 24), Image.BICUBIC))
    found = transform(image).transpose(1, 2, 0) * T.CLIP_STD + T.CLIP_MEAN
    assert np.abs(found * 255 - pillow).max() < 1.01
    orange = transform(np.full((9, 9, 3), (255, 128, 0), np.uint8))[:, 0, 0]
    assert orange == pytest.approx([1.9303, 0.1689, -1.4802], abs=1e-4)


def test_records_without_an_id_or_captions_are_named(root, tmp_path):
    tokenizer = open_recipe(root).tokenizer
    write_albef(tmp_path, [("x", "a"), ("", "b")], [["a"], ["b", None]])
    with pytest.raises(ValueError, match=r"train\.json.* has no image_id"):
        recipes.retrieval(tmp_path / "train.json", tokenizer=tokenizer)
    with pytest.raises(ValueError, match=r"test\.json.*list of strings"):
        recipes.retrieval(test_files=tmp_path / "test.json", tokenizer=tokenizer)


def test_the_defaults_have_one_shape_and_pad_where_devices_need_it(root):
    recipe = open_recipe(root, batch_size=8)
    assert {batch["text"].shape for batch in al.Loader(recipe.train.select("text"))} == {(8, 30)}
    [texts] = grain.DataLoader(recipe.test_texts, num_workers=0)
    assert texts["text"].shape == (8, 30) and texts["valid"].tolist() == [True] * 3 + [False] * 5


def test_an_image_transform_of_ones_own_is_ours_or_takes_a_pillow_image(root):
    theirs = tv.Compose([tv.Resize((5, 7)), tv.ToTensor()])
    recipe = open_recipe(root, train_transform=[T.CenterCrop(6)], eval_transform=theirs)
    assert recipe.train[0]["images"].shape == (6, 6, 3)
    expected = theirs(Image.open(root / "1.jpg")).numpy()
    assert np.array_equal(recipe.test_images[1]["images"], expected)
    for other in (recipes.clip, recipes.captioning):
        made = other(tokenizer=recipe.tokenizer, train_transform=theirs, eval_transform=theirs)
        for transform in (made.train_transform, made.eval_transform):
            assert np.array_equal(transform(Image.open(root / "1.jpg")), expected)


def test_parity(root):
    recipe = open_recipe(root, batch_size=8)
    assert len(assert_parity(recipe.train, steps=2, world_sizes=[4], num_workers=1)) == 8
    for data in (recipe.test_images, recipe.test_texts):
        assert_parity(data, world_sizes=[2], num_workers=0)
