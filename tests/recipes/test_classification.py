"""timm's augmentations, smoothed labels, repeated augmentation and the ImageNet recipe."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from timm.data import auto_augment, create_transform, mixup

import anyloader as al
from anyloader import transforms as T
from anyloader._core.randomness import Rng
from anyloader.recipes import imagenet
from anyloader.testing import assert_parity
from anyloader.transforms._image.timm_augment import OPERATIONS, operation
from tests.helpers import assert_same, numbers, picture, write_folder

IMAGE = picture(61, 83)


def distance(ours, theirs):
    return np.abs(np.asarray(ours, np.float64) - np.asarray(theirs))


@pytest.mark.parametrize("name", OPERATIONS)
def test_each_operation_is_timms(name, monkeypatch):
    for magnitude, sign, radius in [(0, 1, 2), (2.3, -1, 1), (8.7, 1, 2), (10, -1, 2), (13, 1, 1)]:
        monkeypatch.setattr(auto_augment, "_randomly_negate", lambda v, sign=sign: sign * v)
        hparams = {"interpolation": radius + 1, "magnitude_max": 15}
        theirs = auto_augment.AugmentOp(name, 1, magnitude, hparams)(Image.fromarray(IMAGE))
        drawn = operation(name, magnitude / 10, sign, 61, 83)._replace(radius=radius)
        found = distance(T.TimmRandAugment()._edit(IMAGE[None].copy(), [drawn])[0], theirs)
        if name == "GaussianBlur":
            assert found.mean() < 1.5
        else:
            assert found.max() <= name.startswith(("Rotate", "Shear", "Translate", "Auto"))


@pytest.mark.parametrize(
    "text",
    [
        "rand-m9-mstd0.5-inc1",
        "rand",
        "rand-m12-mmax15-n3-p0.8-mstd101",
        "rand-m7-tweights-n3",
        "rand-t3aw-mstd1",
        "rand-t3a-n1-p1",
    ],
)
def test_operations_and_magnitudes_are_drawn_as_in_timm(text, monkeypatch):
    theirs, ours, calls = auto_augment.rand_augment_transform(text, {"img_mean": 0}), [], []
    for op in theirs.ops:
        op.level_fn = lambda level, _, name=op.name: calls.append((name, level / 10)) or ()
        op.aug_fn = lambda image, **_: image
    random.seed(0), np.random.seed(0)
    monkeypatch.setattr(
        "anyloader.transforms._image.timm_augment.operation",
        lambda *given: ours.append(given[:2]) or operation(*given),
    )
    policy = T.rand_augment_transform(text, {"img_mean": 0})
    for key in range(2500):
        theirs(None), policy.draw(Rng(key), 9, 9)
    counts, expected = (Counter(name for name, _ in each) for each in (ours, calls))
    for name in counts | expected:
        assert abs(counts[name] - expected[name]) < 4 * (counts[name] + expected[name]) ** 0.5
    for measure in (np.mean, np.std, np.max):
        found, wanted = (measure([level for _, level in each]) for each in (ours, calls))
        assert found == pytest.approx(wanted, abs=0.03)


@pytest.mark.parametrize("text", ["original", "rand-x3", "rand-m", "rand-p2", "rand-t3a-m-1"])
def test_other_strings_are_refused(text):
    with pytest.raises(ValueError, match=r"RandAugment string|from 0 to 1"):
        T.TimmRandAugment(text)
    with pytest.raises(TypeError, match="TimmRandAugment"):
        T.RandAugment(text)


def test_a_mask_stays_on_its_object():
    mask = np.zeros((64, 64), np.uint8)
    mask[20:44, 24:40] = 1
    policy = T.TimmRandAugment("rand-p1", fill=0, transforms=["Rotate", "TranslateXRel", "ShearY"])
    for seed in range(10):
        moved = policy({"image": np.dstack([mask * 255] * 3), "mask": mask}, seed)
        assert ((moved["image"][..., 0] > 127) != moved["mask"]).sum() < 30


def test_three_augment_is_grey_solarized_or_blurred():
    image, seen = Image.fromarray(IMAGE), Counter()
    for key in range(90):
        drawn = T.ThreeAugment().draw(Rng(key), 61, 83)
        found = T.ThreeAugment().transform({"image": IMAGE, "boxes": []}, Rng(key))["image"]
        theirs = {
            "Color": image.convert("L").convert("RGB"),
            "Solarize": ImageOps.solarize(image),
            "GaussianBlur": image.filter(ImageFilter.GaussianBlur(drawn.amount)),
        }[drawn.name]
        assert distance(found.render(), theirs).mean() <= 1.5 * (drawn.name == "GaussianBlur")
        seen[drawn.name] += 1
    assert len(seen) == 3 and min(seen.values()) > 18


def test_random_interpolation_draws_for_each_image_also_in_a_stack():
    data = al.from_arrays({"image": np.stack([IMAGE[:32, :32]] * 40)})
    kinds = ("random", "bilinear", "bicubic")
    crops = [data.map(T.RandomResizedCropAndInterpolation(20, interpolation=k)) for k in kinds]
    either, linear, cubic = (al.Loader(each, batch_size=40).batch_at(0)["image"] for each in crops)
    is_linear, is_cubic = ((either == each).all((1, 2, 3)) for each in (linear, cubic))
    assert (is_linear != is_cubic).all() and 10 < is_linear.sum() < 30


def test_smoothed_labels_are_timms_in_mixed_and_unmixed_steps():
    labels = np.arange(4)
    data = al.from_arrays({"image": np.eye(4, dtype=np.float32)[..., None], "label": labels})
    mixing = T.RandomApply([T.MixUp(num_classes=5, label_smoothing=0.1)])
    loader, shares = al.Loader(data.map(mixing), batch_size=4), set()
    for epoch in range(8):
        batch = loader.batch_at(0, epoch)
        shares.add(share := float(batch["image"][0, 0, 0]))
        own = mixup.mixup_target(torch.tensor(labels), 5, 1.0, 0.1).numpy()
        assert np.allclose(batch["label"], share * own + (1 - share) * np.roll(own, 1, 0))
    assert 1 in shares and len(shares) > 2
    soft = data.map(T.OneHot(5, 0.1))
    assert np.allclose(al.Loader(soft, batch_size=4).batch_at(0)["label"], own)
    assert T.OneHot(3)({"label": 1})["label"].tolist() == [0, 1, 0]
    with pytest.raises(ValueError, match="label 3"):
        T.OneHot(3)({"label": 3})
    with pytest.raises(ValueError, match="same label_smoothing"):
        T.RandomChoice([T.MixUp(label_smoothing=0.1), T.CutMix()])


def test_copies_are_never_neighbours():
    rng = random.Random(0)
    for _ in range(150):
        size, rows, times = rng.randint(1, 90), rng.randint(1, 20), rng.randint(1, 5)
        order = al.Repeated(times)
        loader = al.Loader(numbers(size), batch_size=rows, order=order, num_workers=0)
        steps = [batch["index"] for batch in loader]
        assert sum(map(len, steps)) == size
        assert all(len(each) == 1 or (each != np.roll(each, 1)).all() for each in steps)
        whole = Counter(np.concatenate([[], *(each for each in steps if len(each) == rows)]))
        assert max(whole.values(), default=0) <= times
        assert sum(count < times for count in whole.values()) <= (rows if rows < 2 * times else 1)


def test_copies_go_to_different_ranks_and_epochs_choose_anew():
    options = {"batch_size": 4, "order": al.Repeated(3), "world_size": 3}
    ranks = [al.Loader(numbers(600), rank=rank, **options) for rank in range(3)]
    assert len({tuple(each.batch_at(5)["index"]) for each in ranks}) == 1
    assert not set(ranks[0].batch_at(0)["index"]) & set(ranks[0].batch_at(0, 1)["index"])


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(3, 32, 32), (3, 24, 40)])
def test_evaluation_follows_a_timm_data_config(mode, size):
    config = {"input_size": size, "interpolation": "bicubic", "crop_pct": 0.9, "crop_mode": mode}
    config |= {"mean": (0.5, 0.4, 0.3), "std": (0.5, 0.5, 0.5)}
    ours, theirs = imagenet(data_config=config).eval_transform, create_transform(**config)
    for image in (IMAGE, picture(97, 45)):
        assert distance(ours(image), theirs(Image.fromarray(image))).max() < 2.01 / 255 / 0.5


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("imagenet")
    write_folder(root / "train", ["ant", "bee", "cat"], 7)
    write_folder(root / "val", ["ant", "bee", "cat"], 1)
    return root


@pytest.mark.parametrize("style", ["torchvision", "torchvision_v2", "deit", "deit3"])
def test_each_style_has_parity_a_preview_and_the_same_batches_from_a_pack(root, style, tmp_path):
    options = {"style": style, "batch_size": 8, "input_size": 24, "train_size": 16}
    recipe = imagenet(root, **options)
    batch = al.Loader(recipe.train).batch_at(0)
    assert batch["image"].shape == (8, 3, 16, 16)
    assert batch["label"].shape == ((8,) if style == "torchvision" else (8, 3))
    assert al.Loader(recipe.val).batch_at(0)["label"].tolist() == [0, 1, 2]
    ways = {"num_workers": 1} if style == "deit" else {"num_workers": 0, "frameworks": []}
    assert_parity(recipe.train, steps=1, world_sizes=[4], **ways)
    al.preview(recipe.train).save(tmp_path / "sheet.png")
    packed = al.pack(al.image_folder(root / "train"), tmp_path / "pack", num_workers=0)
    assert_same(al.Loader(imagenet(train=packed, **options).train).batch_at(0), batch)
    assert_parity(recipe.val, steps=1, world_sizes=[], num_workers=0)


def test_the_recipe_is_a_builder_and_names_a_wrong_setting(root):
    config = {"root": str(root), "style": "deit", "input_size": 16, "dtype": "float16"}
    image = al.from_builder("imagenet", config).val[0]["image"]
    assert (image.shape, image.dtype) == ((3, 16, 16), np.float16)
    with pytest.raises(ValueError, match="mixup_alpha"):
        imagenet(mixup_alfa=1)
