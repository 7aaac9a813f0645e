import numpy as np
import pytest

import anyloader as al
import anyloader.recipes as recipes
from anyloader import transforms as T
from anyloader.testing import assert_parity
from tests.helpers import assert_same, picture
from tests.recipe_files import write_coco, write_virtex_lmdb
from tests.text_helpers import Numbers

CAPTIONS = [["A CAFÉ on the Left", f"dog {'and dog ' * (n % 4)}"] for n in range(27)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("virtex")
    for split, captions in (("train", CAPTIONS), ("val", CAPTIONS[:11])):
        write_coco(root / "coco", split, captions)
        write_virtex_lmdb(root / "lmdb", split, captions)
    al.train_sentencepiece(["a cafe on the left", "dog and right"], root / "words.model", 40)
    return root


def open_recipe(root, kind="lmdb", **options):
    small = {"tokenizer": root / "words.model", "image_size": 16, "global_batch_size": 8}
    return recipes.captioning(root / kind, **small | options)


def texts(recipe, data):
    batches = al.Loader(data, num_workers=0, num_epochs=2)
    return {recipe.tokenizer.decode(row) for batch in batches for row in batch["caption_tokens"]}


def test_rows_are_reversed_before_padding_and_keep_their_end(tmp_path):
    write_virtex_lmdb(tmp_path, "val", [["5 6"], ["7"], ["5 6 7"], ["0"]])
    recipe = recipes.captioning(tmp_path, tokenizer=Numbers())
    assert list(recipe) == ["val"] and recipe.val.defaults == {"global_batch_size": 256}
    batch = al.Loader(recipe.val, 2).batch_at(0)
    assert batch.pop("image").shape == (2, 3, 224, 224)
    assert {name: each.tolist() for name, each in batch.items()} == {
        "image_id": [10, 11],
        "caption_tokens": [[1, 5, 6, 2], [1, 7, 2, 0]],
        "noitpac_tokens": [[2, 6, 5, 1], [2, 7, 1, 0]],
        "caption_lengths": [4, 3],
        "caption_mask": [[1, 1, 1, 1], [1, 1, 1, 0]],
        "index": [0, 1],
    }
    recipe = recipes.captioning(tmp_path, tokenizer=Numbers(), max_length=4, pad_id=-100)
    batch = al.Loader(recipe.val, 2).batch_at(1)
    assert batch["caption_tokens"].tolist() == [[1, 5, 6, 2], [1, 0, 2, -100]]
    assert batch["noitpac_tokens"].tolist() == [[2, 6, 5, 1], [2, 0, 1, -100]]


def test_coco_files_and_lmdb_give_the_same_batches(root):
    for split, steps in (("train", 3), ("val", 2)):
        loaders = (al.Loader(open_recipe(root, k)[split], num_workers=0) for k in ("coco", "lmdb"))
        from_files, from_lmdb = map(list, loaders)
        assert len(from_files) == steps
        assert_same(from_files, from_lmdb)


def test_training_draws_and_mirrors_captions_and_validation_takes_the_first(root):
    mirrored = {"a cafe on the left", "a cafe on the right"}
    recipe = open_recipe(root)
    assert texts(recipe, recipe.train) > mirrored | {"dog"}
    assert texts(recipe, open_recipe(root, single_caption=True).train) == mirrored
    assert texts(recipe, recipe.val) == {"a cafe on the left"}


def test_a_percentage_is_floored_keyed_and_for_training_only(root):
    def ids(**options):
        data = open_recipe(root, percentage=50, **options).train.select("image_id")
        return [data[i]["image_id"] for i in range(len(data))]

    assert len(set(ids())) == 13 and ids() == ids(kind="coco") != ids(subset_seed=1)
    assert len(open_recipe(root, percentage=50).val) == 11
    with pytest.raises(ValueError, match="above 0 and at most 100"):
        open_recipe(root, percentage=0)


@pytest.mark.parametrize(
    ("shape", "options", "resized", "corner"),
    [
        ((480, 640), {}, (224, 299), (0, 37)),
        ((224, 297), {}, (224, 297), (0, 36)),
        ((480, 640), {"eval_resize": 256}, (256, 341), (16, 58)),
    ],
)
def test_the_long_side_is_rounded_and_the_offset_floored(shape, options, resized, corner):
    image, (top, left) = picture(*shape), corner
    found = recipes.captioning(tokenizer=Numbers(), **options).eval_transform(image)
    centre = T.Resize(resized)(image)[top : top + 224, left : left + 224]
    expected = (centre / 255 - T.IMAGENET_MEAN) / T.IMAGENET_STD
    assert np.allclose(found, expected.transpose(2, 0, 1), atol=1e-5)


def test_without_antialiasing_the_resize_is_plain_bilinear():
    import torch

    image = picture(60, 60)
    recipe = recipes.captioning(tokenizer=Numbers(), image_size=20, antialias=False)
    planes = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    expected = torch.nn.functional.interpolate(planes, 20, mode="bilinear")[0].permute(1, 2, 0)
    found = recipe.eval_transform(image).transpose(1, 2, 0) * T.IMAGENET_STD + T.IMAGENET_MEAN
    assert np.abs(found * 255 - expected.numpy()).max() < 1.01
    orange = recipe.eval_transform(np.full((9, 9, 3), (255, 128, 0), np.uint8))[:, 0, 0]
    assert orange == pytest.approx([2.2489, 0.2052, -1.8044], abs=1e-4)


def test_a_folder_with_neither_layout_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"neither serialized_train\.lmdb nor train2017"):
        recipes.captioning(tmp_path, tokenizer=Numbers())


def test_parity(root):
    recipe = open_recipe(root)
    assert_parity(recipe.train, steps=2, world_sizes=[4], num_workers=1)
    assert_parity(recipe.val, world_sizes=[2], num_workers=0)
