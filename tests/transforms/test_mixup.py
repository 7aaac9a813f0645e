"""MixUp and CutMix, against torchvision and across ranks."""

import numpy as np
import pytest
import torch
from torchvision.transforms import v2

import anyloader as al
from anyloader import transforms as T
from anyloader._batch.maker import BatchMaker
from anyloader._core.context import StepChoices
from anyloader._core.errors import PipelineError
from anyloader._core.randomness import Rng
from anyloader.sampler._plan import Cursor, Plan
from anyloader.testing import assert_parity
from tests.helpers import assert_same, augmented, join, picture, write_folder

MIXUP, CUTMIX = T.MixUp(alpha=0.8, num_classes=22), T.CutMix(num_classes=22)
EITHER = T.RandomChoice([MIXUP, CUTMIX])
FINISH = T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD), T.ChannelsFirst()
IMAGES = np.stack([picture(12, 20, seed) for seed in range(22)])
DATA = al.from_arrays({"image": IMAGES, "label": np.arange(22)})


def load(data, size=6, **options):
    return list(al.Loader(data, global_batch_size=size, num_workers=0, **options))


def test_mixup_equals_torchvisions_for_the_same_weight():
    for found, plain in zip(load(DATA.map(*FINISH, MIXUP)), load(DATA.map(*FINISH)), strict=True):
        images, labels = (torch.from_numpy(plain[name]) for name in ("image", "label"))
        own = float(found["label"][0, labels[0]])
        params = {"lam": own, "labels": labels, "batch_size": len(labels)}
        for name, given in (("image", images), ("label", labels)):
            expected = v2.MixUp(num_classes=22).transform(given, params)
            assert found[name].dtype == np.float32
            assert np.abs(found[name] - expected.numpy()).max() < 1e-6


def test_bytes_are_mixed_with_rounding_and_the_source_is_kept():
    original = IMAGES.copy()
    (batch,) = load(DATA.map(MIXUP), 22)
    assert batch["image"].dtype == np.uint8 and np.array_equal(IMAGES, original)
    assert np.abs(batch["image"] - np.tensordot(batch["label"], IMAGES, 1)).max() < 0.501


@pytest.mark.parametrize("frames", [(), (2,)])
@pytest.mark.parametrize("layout", [[], [T.ChannelsFirst()]])
def test_cutmix_pastes_one_box_and_weighs_the_labels_by_it(layout, frames):
    own = np.arange(22).reshape(-1, *[1] * len(frames), 1, 1, 1)
    solid = np.broadcast_to(own, (22, *frames, 12, 20, 3)).astype(np.uint8)
    mask = solid.reshape(22, -1, 12, 20, 3)[:, 0, ..., 0].astype(int)
    data = al.from_arrays({"image": solid, "mask": mask, "label": np.arange(22)})
    for batch in load(data.map(*layout, T.CutMix(num_classes=22, field=("image", "mask")))):
        images = np.moveaxis(batch["image"], 1, -1) if layout else batch["image"]
        pasted = batch["mask"][0] != batch["index"][0]
        assert np.array_equal(pasted, np.outer(pasted.any(1), pasted.any(0)))
        for row, (index, partner) in enumerate(np.c_[batch["index"], np.roll(batch["index"], 1)]):
            assert (images[row] == np.where(pasted, partner, index)[..., None]).all()
            shares = batch["label"][row, [index, partner]]
            assert np.allclose(shares, [1 - pasted.mean(), pasted.mean()])


def test_draws_are_distributed_as_torchvisions():
    torch.manual_seed(0)
    image, levels = np.empty((3, 60, 90), np.float32), [0.1, 0.3, 0.5, 0.7, 0.9]
    for ours, theirs in ((MIXUP, v2.MixUp(alpha=0.8)), (CUTMIX, v2.CutMix())):
        found = [ours._draw(Rng(key), image.shape[-2:]).own for key in range(2000)]
        params = [theirs.make_params([torch.from_numpy(image)]) for _ in found]
        expected = [each.get("lam_adjusted", each.get("lam")) for each in params]
        assert np.allclose(np.quantile(found, levels), np.quantile(expected, levels), atol=0.05)


@pytest.mark.parametrize("mixing", [[EITHER], [MIXUP, CUTMIX], [T.RandomApply([EITHER], 0.6)]])
@pytest.mark.parametrize("last_batch", ["pad", "short"])
def test_ranks_join_to_the_global_batch(mixing, last_batch):
    data, options = DATA.map(T.RandomCrop(9), *mixing, *FINISH), {"last_batch": last_batch}
    expected = load(data, 6, shuffle=True, **options)
    for world in (2, 3, 6) if last_batch == "pad" else (2, 3):
        ranks = [
            load(data, 6, shuffle=True, rank=rank, world_size=world, **options)
            for rank in range(world)
        ]
        assert_same([join(step) for step in zip(*ranks, strict=True)], expected)


def test_any_rows_of_a_step_can_be_built():
    rng, builder = np.random.default_rng(0), BatchMaker(DATA.map(MIXUP, CUTMIX))
    for samples in range(1, 9):
        indices = np.r_[rng.permutation(22)[:samples], np.full(8 - samples, 22)]
        plan = Plan(0, Cursor(0, samples), indices, samples, StepChoices(), Cursor(0, 0), None)
        whole, rows = builder.build(plan, range(8)).batch, np.sort(rng.permutation(8)[:4])
        assert_same(builder.build(plan, rows).batch, {k: v[rows] for k, v in whole.items()})


def test_filler_is_never_mixed_into_a_sample():
    short, padded = (load(DATA.map(MIXUP), last_batch=rule)[-1] for rule in ("short", "pad"))
    valid = padded.pop("valid")
    assert valid.sum() == 4
    assert_same({name: column[valid] for name, column in padded.items()}, short)


def test_ranks_agree_on_a_partner_that_had_to_be_replaced(tmp_path):
    root = write_folder(tmp_path / "images", ["a", "b"], 4)
    (root / "a" / "003.jpg").write_bytes(b"not an image")
    data = augmented(al.image_folder(root)).map(T.MixUp(num_classes=2))
    halves = [load(data, 8, rank=r, world_size=2, on_error="replace")[0] for r in range(2)]
    assert_same(join(halves), load(data, 8, on_error="replace")[0])


def test_a_choice_is_made_for_each_batch_and_labels_keep_their_shape():
    solid = np.broadcast_to(np.arange(2.0).reshape(2, 1, 1, 1), (2, 30, 30, 3))
    choice = T.RandomChoice([T.MixUp(num_classes=2), T.CutMix(num_classes=2, alpha=9)], p=[3, 1])
    data = al.from_arrays({"image": solid, "label": np.arange(2)}).map(T.RandomApply([choice], 0.8))
    batches = load(data, 2, num_epochs=600)
    assert {(b["label"].shape, b["label"].dtype) for b in batches} == {((2, 2), np.dtype("f4"))}
    kinds = [2 if np.ptp(b["image"][0]) else int(b["image"][0].any()) for b in batches]
    assert np.allclose(np.bincount(kinds) / 600, [0.2, 0.6, 0.2], atol=0.06)


def test_every_framework_gets_the_same_mixed_batches(folder):
    choice = T.RandomChoice([T.MixUp(num_classes=3), T.CutMix(num_classes=3)])
    data = augmented(al.image_folder(folder)).map(T.RandomErasing(), choice)
    assert_parity(data, 8, steps=2, num_workers=1)


@pytest.mark.parametrize(
    "follow",
    [
        lambda data: data.map(T.RandomHorizontalFlip()),
        lambda data: data.map(T.RandomErasing()),
        lambda data: data.map(lambda sample: sample),
        lambda data: data.map(lambda label: label + 1, field="label"),
        lambda data: data.map(T.RandomApply([FINISH[0]])),
        lambda data: data.map(T.Views({"a": []})),
        lambda data: data.rename(image="pixels").map(T.CenterCrop(4, field="pixels")),
        lambda data: data.subset(range(4)).map(T.CenterCrop(4)),
        lambda data: data.map(EITHER),
    ],
)
def test_what_cannot_follow_the_mixing_is_refused(follow):
    with pytest.raises(PipelineError, match=r"cannot follow MixUp or CutMix|twice"):
        follow(DATA.map(EITHER))


def test_the_mixing_follows_its_fields_through_a_rename():
    names, data = {"image": "x", "label": "y"}, DATA.map(EITHER)
    expected = load(data, rank=1, world_size=2)
    found = load(data.rename(names).subset(range(22)), rank=1, world_size=2)
    assert_same(found, [{names.get(k, k): v for k, v in batch.items()} for batch in expected])


def test_what_does_not_depend_on_the_mixing_may_follow_it():
    data = al.from_arrays({"pixels": IMAGES, "target": np.arange(22), "id": np.arange(22)})
    data = data.map(T.MixUp(num_classes=22, field="pixels", labels_getter="target"))
    data = data.map(lambda id_: -id_, field="id").rename(id="key").select("pixels", "target", "key")
    batch = load(data)[0]
    assert batch["key"].tolist() == [0, -1, -2, -3, -4, -5] and batch["target"].shape == (6, 22)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: load(DATA.map(T.MixUp())), "num_classes given"),
        (lambda: load(DATA.map(T.MixUp(num_classes=5))), "met the label 5"),
        (lambda: load(DATA.select("image").map(CUTMIX)), "needs the field 'label'"),
        (lambda: T.RandomChoice([MIXUP, T.RandomVerticalFlip()]), "nothing else"),
        (lambda: load(DATA.map(MIXUP), collate_fn=list), "Leave out collate_fn"),
        (lambda: load(al.concat([DATA.map(MIXUP), DATA])), "over the joined dataset"),
        (lambda: T.MixUp(alpha=0), "alpha"),
        (lambda: MIXUP(IMAGES[0]), "runs in a loader"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
