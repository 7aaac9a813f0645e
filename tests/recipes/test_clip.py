import json
import pickle

import numpy as np
import pytest
from PIL import Image
from torchvision import transforms as V

import anyloader as al
import anyloader.recipes as recipes
from anyloader import transforms as T
from anyloader.testing import assert_parity
from tests.helpers import assert_same, indices, join, picture
from tests.recipe_files import write_shards
from tests.text_helpers import Numbers

SMALL = {"tokenizer": Numbers(), "context_length": 5, "image_size": 8, "micro_batch_size": 2}


def open_recipe(*shards, **options):
    return recipes.clip(*shards, **SMALL | options)


def on_ranks(data, world_size=2, **options):
    place = {"world_size": world_size, "num_workers": 0}
    return [al.Loader(data, rank=rank, **place, **options) for rank in range(world_size)]


def global_batches(data, world_size, size, **options):
    steps = zip(*on_ranks(data, world_size, **options), strict=True)
    rows = join([batch for step in steps for batch in step])
    return {name: each.reshape(-1, size, *each.shape[1:]) for name, each in rows.items()}


def test_the_defaults_are_the_originals(tmp_path):
    shards = write_shards(tmp_path, [33], kind="png")
    [batch] = al.Loader(recipes.clip(shards, tokenizer=Numbers()).train, num_workers=0)
    assert batch.keys() == {"images", "captions", "caption_mask", "index"}
    assert (batch["images"].shape, batch["captions"].shape) == ((32, 3, 224, 224), (32, 77))
    assert batch["captions"][:, 1].tolist() == batch["index"].tolist() != list(range(32))
    assert recipes.clip(shards).train[5]["captions"] == "5"


def test_tokenizing_alone():
    tokenize = open_recipe().tokenize
    assert tokenize("7 8")["captions"].tolist() == [1, 7, 8, 2, 0]
    assert tokenize(["7 8", "7 8 9 10 11"])["captions"].tolist() == [
        [1, 7, 8, 2, 0],
        [1, 7, 8, 9, 2],
    ]


@pytest.mark.parametrize(
    ("shape", "size"),
    [((480, 640), 224), ((224, 297), 224), ((224, 299), 224), ((60, 40), [20, 30])],
)
def test_evaluation_images_are_torchvisions(shape, size):
    image = Image.fromarray(picture(*shape))
    steps = [V.Resize(size, V.InterpolationMode.BICUBIC), V.CenterCrop(size), V.ToTensor()]
    expected = V.Compose([*steps, V.Normalize(T.CLIP_MEAN, T.CLIP_STD)])(image).numpy()
    found = recipes.clip(image_size=size).eval_transform(image)
    assert np.abs(found - expected).max() < 1.01 / 255 / min(T.CLIP_STD)


def test_a_wide_training_image_always_gives_its_centre():
    image, transform = picture(720, 1280), recipes.clip().train_transform
    centre = recipes.clip(image_size=224).train_transform.transforms[1:]
    expected = T.Compose([T.Resize((224, 224), "bicubic"), *centre])(image[:, 160:1120])
    assert_same([transform(image, rng=seed) for seed in range(3)], [expected] * 3)


def test_a_manifest_of_nine_shards_is_read_whole_on_two_ranks(tmp_path):
    write_shards(tmp_path, [4] * 9)
    manifest = {"tar_files": ["{000..008}.tar"], "total_key_count": 9000, "chunk_size": 1000}
    (tmp_path / "lists").mkdir()
    (path := tmp_path / "lists/train.pkl").write_bytes(pickle.dumps(manifest))
    ranks = [
        np.ravel(indices(r)) for r in on_ranks(open_recipe(path, local_root_path=tmp_path).train)
    ]
    assert sorted(np.concatenate(ranks)) == list(range(36))
    assert all(len(set(rank // 4)) > 5 for rank in ranks)


@pytest.mark.parametrize(
    ("size", "consumed", "options", "expected"),
    [
        (10, 0, {}, [[[0, 1], [4, 5], [8, 9]], [[2, 3], [6, 7], [10, 10]]]),
        (11, 4, {}, [[[4, 5], [8, 9]], [[6, 7], [10, 11]]]),
        (11, 4, {"last_batch": "short"}, [[[4, 5], [8, 9]], [[6, 7], [10]]]),
        (10, 0, {"drop_last": True}, [[[0, 1], [4, 5]], [[2, 3], [6, 7]]]),
    ],
)
def test_megatrons_dealing_with_filler_for_empty_batches(
    tmp_path, size, consumed, options, expected
):
    settings = {"global_batch_size": 4, "consumed_samples": consumed, "drop_last": False}
    data = open_recipe(write_shards(tmp_path, [size]), **settings).train
    ranks = [list(loader) for loader in on_ranks(data, shuffle=False, **options)]
    assert [indices(batches) for batches in ranks] == expected
    if not options:
        assert ranks[1][-1]["valid"].tolist() == [size == 11, False]


@pytest.mark.parametrize(("size", "drop_last", "steps"), [(14, True, 2), (10, False, 3)])
def test_the_length_is_what_iteration_gives(tmp_path, size, drop_last, steps):
    recipe = open_recipe(write_shards(tmp_path, [size]), global_batch_size=8, drop_last=drop_last)
    for loader in on_ranks(recipe.train):
        assert len(loader) == len(list(loader)) == steps


def test_accumulation_sees_the_same_global_batches_and_resumes_exactly(tmp_path):
    shards = write_shards(tmp_path, [10, 10, 3, 7])

    def run(micro, world_size, consumed=0):
        sizes = {"micro_batch_size": micro, "global_batch_size": 8, "consumed_samples": consumed}
        return global_batches(open_recipe(shards, **sizes).train, world_size, 8, num_epochs=3)

    whole = run(8, 1)
    assert len(whole["index"]) == 9
    for micro, world_size, done in ((2, 2, 0), (1, 2, 2), (2, 4, 3), (4, 1, 7)):
        assert_same(run(micro, world_size, 8 * done), {k: v[done:] for k, v in whole.items()})


def test_consumed_samples_act_as_a_restored_state(tmp_path):
    shards = write_shards(tmp_path, [11])
    unbroken = al.Loader(open_recipe(shards).train, num_workers=0)
    list(unbroken)
    next(batches := iter(unbroken)), next(batches)
    resumed = al.Loader(open_recipe(shards, consumed_samples=14).train, num_workers=0)
    resumed.set_epoch(1)
    assert resumed.state_dict() == unbroken.state_dict()
    assert_same(list(resumed), list(batches))
    assert len(list(resumed)) == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"global_batch_size": 6}, "must be a multiple of 4"),
        ({"global_batch_size": 24}, "no batch to give"),
        ({"global_batch_size": 8, "consumed_samples": 2}, "straddle"),
    ],
)
def test_sizes_that_do_not_fit_are_refused_before_the_first_step(tmp_path, options, message):
    data = open_recipe(write_shards(tmp_path, [20]), **options).train
    with pytest.raises(ValueError, match=message):
        next(iter(on_ranks(data)[0]))


@pytest.mark.parametrize("last_batch", ["pad", "short"])
def test_validation_is_one_complete_pass_in_order(tmp_path, last_batch):
    data = open_recipe(None, write_shards(tmp_path, [3, 6, 1]), micro_batch_size=1).val
    options = {"last_batch": "short", "batch_size": 2} if last_batch == "short" else {}
    rows = join([b for step in zip(*on_ranks(data, 4, **options), strict=True) for b in step])
    assert rows["captions"][rows.get("valid", ...), 1].tolist() == list(range(10))


def test_zero_shot_gives_one_class_in_each_batch_on_every_rank(folder):
    names = ["missile", "goldfish", "missile"]
    templates = ["a {}.", "many {c}, {c}.", lambda name: f"the {name}"]
    options = {"zero_shot_root": folder, "class_names": names, "templates": templates}
    recipe = open_recipe(**options, tokenizer=None, micro_batch_size=8)
    pickle.dumps(recipe.zero_shot_texts)
    for loader in on_ranks(recipe.zero_shot_texts):
        batches = list(loader)
        assert [batch["labels"].tolist() for batch in batches] == [[0] * 3, [1] * 3, [2] * 3]
        assert batches[1]["captions"] == ["a goldfish.", "many goldfish, goldfish.", "the goldfish"]
    rows = global_batches(recipe.zero_shot_images, 2, 16)
    assert rows["labels"][rows["valid"]].tolist() == [0] * 14 + [1] * 14 + [2] * 14
    first = recipe.eval_transform(Image.open(folder / "ant/000.jpg"))
    assert np.array_equal(rows["images"][0, 0], first)


def test_a_thousand_classes_by_eighty_templates():
    names, templates = map(str, range(1000)), [f"{n} {{}}" for n in range(80)]
    recipe = recipes.clip(tokenizer=Numbers(), class_names=names, templates=templates)
    loader = al.Loader(recipe.zero_shot_texts)
    assert (len(loader), loader.batch_at(999)["captions"].shape) == (1000, (80, 77))
    assert recipe.zero_shot_texts[81]["captions"][:4].tolist() == [1, 1, 1, 2]


def test_names_and_templates_come_from_files_too(folder, tmp_path):
    (tmp_path / "names.txt").write_bytes("\ufeffNA\r\n\r\n007, {bee} \r\ncafé\r\n".encode())
    (tmp_path / "names.json").write_text(
        json.dumps({"cat": "café", "ant": "NA", "bee": "007, {bee}"})
    )
    (tmp_path / "templates.json").write_text('["a {}"]')
    for names in ("names.txt", "names.json"):
        files = {"class_names": str(tmp_path / names), "templates": tmp_path / "templates.json"}
        texts = recipes.clip(zero_shot_root=folder, **files).zero_shot_texts
        assert [texts[i]["captions"] for i in range(3)] == ["a NA", "a 007, {bee}", "a café"]


@pytest.mark.parametrize(
    ("names", "templates", "message"),
    [
        (["Classes", "a", "b", "c"], ["{}"], "4 names, starting with 'Classes', and there are 3"),
        ({"ant": "a"}, ["{}"], r"no name for the folders \['bee', 'cat'\]"),
        (["a", "b", "c"], ["a photo"], "'a photo' has no place for the class name"),
        (["a", "b", "c"], [], "at least one entry"),
        (["a", "b", "c"], None, "both class_names and templates"),
    ],
)
def test_wrong_names_or_templates_are_refused(folder, names, templates, message):
    with pytest.raises(ValueError, match=message):
        recipes.clip(zero_shot_root=folder, class_names=names, templates=templates)


def test_parity(tmp_path, folder):
    shards = write_shards(tmp_path, [20, 17])
    prompts = {"class_names": ["7", "8", "9"], "templates": ["3 {}"] * 8, "zero_shot_root": folder}
    recipe = open_recipe(shards, shards, micro_batch_size=8, global_batch_size=16, **prompts)
    assert list(recipe) == ["train", "val", "zero_shot_images", "zero_shot_texts"]
    for name, data in recipe.items():
        assert_parity(data, steps=2, world_sizes=[2], num_workers=int(name == "train"))
