"""The transforms and batches of detection and segmentation, against torchvision."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2
from torchvision.transforms.v2 import functional as F

import anyloader as al
from anyloader import transforms as T
from anyloader.adapters import grain
from tests.helpers import picture

HEIGHT, WIDTH = 60, 80
BOXES = np.array([[4, 6, 24, 26], [50, 30, 76, 56], [30, 2, 44, 16]], np.float32)


def objects():
    """Three rectangles, each as bright as 80 times its label."""
    masks = np.zeros((3, HEIGHT, WIDTH), np.uint8)
    for mask, (left, top, right, bottom) in zip(masks, BOXES.astype(int), strict=True):
        mask[top:bottom, left:right] = 1
    mask = np.tensordot([1, 2, 3], masks, 1).astype(np.uint8)
    centres = np.c_[(BOXES[:, :2] + BOXES[:, 2:]) / 2, [2] * 3].astype(np.float32)
    return {
        "image": np.repeat(mask[..., None] * 80, 3, -1),
        "mask": mask,
        "masks": masks,
        "boxes": BOXES.copy(),
        "labels": np.array([1, 2, 3]),
        "keypoints": centres[:, None],
    }


def their_boxes(boxes):
    return tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(HEIGHT, WIDTH))


def test_paddings_and_resizes_equal_torchvisions():
    given = objects() | {"image": picture(HEIGHT, WIDTH)}
    for name, arguments, tolerance in [
        ("Pad", ((1, 2, 3, 4), 9), 0),
        ("Pad", ((5, 7), 0, "reflect"), 0),
        ("ScaleJitter", ((100, 50), (1.31, 1.31)), 1),
        ("RandomShortestSize", ([90], 100), 1),
        ("RandomShortestSize", (45,), 1),
    ]:
        found, theirs = getattr(T, name)(*arguments)(given), getattr(v2, name)(*arguments)
        image = theirs(Image.fromarray(given["image"]))
        boxes = BOXES + (5, 7) * 2 if "reflect" in arguments else theirs(their_boxes(BOXES))
        assert np.abs(found["image"].astype(int) - np.asarray(image)).max() <= tolerance
        assert np.allclose(found["boxes"], boxes, atol=1e-4)
        mask = Image.fromarray(given["mask"])
        expected = theirs(mask) if name == "Pad" else mask.resize(image.size, Image.NEAREST)
        # Where a pixel's centre lies exactly between two others, either is the nearest.
        assert np.mean(found["mask"] != expected) <= (0 if name == "Pad" else 0.03)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear"])
def test_warps_equal_torchvisions(interpolation):
    given = objects() | {"image": picture(HEIGHT, WIDTH)}
    image, mode = Image.fromarray(given["image"]), v2.InterpolationMode(interpolation)
    for name, options in [
        ("RandomRotation", {"degrees": (25, 25)}),
        ("RandomRotation", {"degrees": (-70, -70), "expand": True}),
        ("RandomRotation", {"degrees": (90, 90), "expand": True}),
        ("RandomRotation", {"degrees": (10, 10), "center": [20, 30]}),
        ("RandomAffine", {"degrees": (15, 15), "scale": (0.8, 0.8), "shear": (9, 9, -5, -5)}),
    ]:
        found = getattr(T, name)(interpolation=interpolation, fill=7, **options)(given)
        theirs = getattr(v2, name)(interpolation=mode, fill=7, **options)
        expected, boxes = theirs(image, their_boxes(BOXES))
        assert found["image"].shape == np.asarray(expected).shape, options
        differs = np.abs(found["image"].astype(int) - np.asarray(expected)).max(-1) > 1
        assert differs.mean() < (0.025 if options.get("expand") else 0.002), options
        assert np.abs(found["boxes"] - boxes.numpy()).max() <= (1 if "expand" in options else 0.03)


def test_random_parameters_have_torchvisions_distributions():
    torch.manual_seed(0)
    inputs = [torch.zeros(3, HEIGHT, WIDTH), their_boxes(BOXES)]
    crops = [T.RandomIoUCrop()._draw_beside(al.Rng(n), (HEIGHT, WIDTH), BOXES) for n in range(400)]
    theirs = [v2.RandomIoUCrop().make_params(inputs) for _ in range(250)]
    expected = [
        [each[key] for key in ("top", "left", "height", "width")] for each in theirs if each
    ]
    found = [each.crop for each in crops if each.crop]
    assert abs(len(found) / 400 - len(expected) / 250) < 0.1
    assert np.abs(np.mean(found, 0) - np.mean(expected, 0)).max() < 3.5
    pads = [T.RandomZoomOut(p=1).draw(al.Rng(n), HEIGHT, WIDTH).pad for n in range(5000)]
    expected = [v2.RandomZoomOut().make_params(inputs)["padding"] for _ in pads]
    assert np.abs(np.mean(pads, 0) - np.mean(expected, 0)).max() < 5
    shifts = [T.RandomAffine(0, (0.1, 0.5)).draw(al.Rng(n), 60, 80).matrix for n in range(300)]
    assert np.abs(shifts).max(0)[[2, 5]].tolist() == [8, 30]


def test_photometric_distortion_equals_torchvisions_operations():
    image, distort = picture(20, 20), T.RandomPhotometricDistort(hue=(0, 0))
    orders = set()
    for key in range(60):
        expected = Image.fromarray(image)
        for name, amount in (drawn := distort.draw(al.Rng(key), 20, 20)):
            if name != "channels":
                expected = getattr(F, f"adjust_{name}")(expected, amount)
        found = distort._edit(image[None].copy(), drawn)[0] if drawn else image
        channels = np.moveaxis(np.asarray(expected), -1, 0).tolist()
        orders.add(tuple(channels.index(each) for each in np.moveaxis(found, -1, 0).tolist()))
    assert len(orders) == 6


@pytest.mark.parametrize("seed", range(4))
def test_after_any_chain_every_annotation_lies_on_its_object(seed):
    rng, nearest = random.Random(seed), {"interpolation": "nearest"}
    choices = [
        T.Pad((3, 9), mask_fill=255),
        T.ScaleJitter((90, 90), (0.7, 1.5), **nearest),
        T.RandomShortestSize([50, 70], 100, **nearest),
        T.RandomIoUCrop(),
        T.RandomZoomOut(side_range=(1, 2)),
        T.RandomRotation(40, expand=seed % 2),
        T.RandomAffine(20, (0.3, 0.3), (0.8, 1.2), 10),
        T.RandomCrop(48, pad_if_needed=True),
        T.RandomHorizontalFlip(),
        T.RandomVerticalFlip(),
        T.RandomResizedCrop(64, (0.6, 1), **nearest),
        T.Resize((50, 64), **nearest),
        T.CenterCrop(44),
        T.RandomShortSide(40, 60, **nearest),
    ]
    given = objects() | {"depth": objects()["mask"] * np.uint16(20_000)}
    dropped = 0
    for number in range(50):
        found = T.Compose(rng.choices(choices, k=rng.randint(1, 4)))(given, number)
        shown = found["image"][..., 0] // 80
        assert np.array_equal(found["depth"], shown * np.uint16(20_000))
        assert np.array_equal(np.where(found["mask"] == 255, 0, found["mask"]), shown)
        rows = zip(*(found[n] for n in ("labels", "boxes", "masks", "keypoints")), strict=True)
        for label, box, mask, ((x, y, visible),) in rows:
            assert np.array_equal(mask, shown == label) and (box[2:] > box[:2]).all()
            places = np.argwhere(mask)[:, ::-1] + 0.5
            assert (places > box[:2] - 1.5).all() and (places < box[2:] + 1.5).all()
            assert not visible or not len(places) or np.abs(places - (x, y)).max(1).min() < 2.5
        dropped += 3 - len(found["labels"])
    assert dropped > 5


def test_an_emptied_box_takes_its_rows_along_or_asks():
    sample = objects() | {"names": ["a", "b", "c"], "iscrowd": [0, 1, 0]}
    data, crop = al.wrap([sample]), T.CenterCrop((20, 80))
    found = data.with_kinds(names="per_box").map(crop)[0]
    assert (found["names"], found["iscrowd"], len(found["masks"])) == (["a", "b"], [0, 1], 2)
    views = data.with_kinds(names="plain").map(T.Views({"a": [crop], "b": []}))[0]
    assert (views["a_labels"].tolist(), views["b_labels"].tolist()) == ([1, 2], [1, 2, 3])
    with pytest.raises(al.PipelineError, match="'names' may have a row for it"):
        data.map(crop)[0]


def test_a_flip_swaps_left_and_right_or_asks():
    sample = {"image": picture(10, 10), "keypoints": [[[5, 1], [2, 4], [8, 5]]]}
    found = T.RandomHorizontalFlip(1, keypoint_pairs=[(1, 2)])(sample)["keypoints"]
    assert found.tolist() == [[[4, 1], [1, 5], [7, 4]]]
    assert T.RandomVerticalFlip(1, keypoint_pairs=[])(sample)["keypoints"][0, 1].tolist() == [2, 5]
    with pytest.raises(al.PipelineError, match="keypoint_pairs="):
        T.RandomHorizontalFlip(1)(sample)


def varied():
    empty = {name: value[:0] for name, value in objects().items() if name not in ("image", "mask")}
    data = al.wrap([objects(), objects() | empty] * 8)
    return data.map(T.RandomShortestSize([40, 56], 72), T.RandomIoUCrop(), T.ChannelsFirst())


def test_lists_of_targets_hold_each_rows_own_sample():
    data = varied()
    batch = al.Loader(data.map(T.ListTargets()), 4, num_workers=1).batch_at(0)
    for row, (image, target) in enumerate(zip(batch["image"], batch["targets"], strict=True)):
        expected = data.sample(row)
        assert all(np.array_equal(v, expected[n]) for n, v in (target | {"image": image}).items())
    with pytest.raises(al.PipelineError, match="PadToSize and PadBoxes"):
        grain.DataLoader(data.map(T.ListTargets()), 8, num_workers=0).batch_at(0)
    ragged = al.from_arrays({"x": [np.ones(2), np.ones(3)]}).map(T.AsList("x"))
    assert [len(row) for row in al.Loader(ragged, 2, num_workers=0).batch_at(0)["x"]] == [2, 3]


def test_fixed_shapes_say_which_pixels_and_rows_are_real():
    steps = T.RandomShortestSize([40, 56], 72), T.RandomIoUCrop()
    source = varied()._with_transforms(steps)
    data = source.map(T.PadToSize(72, mask_fill=255), T.PadBoxes(5))
    batch = al.Loader(data, 4, num_workers=0).batch_at(0)
    assert batch["masks"].shape == (4, 5, 72, 72) and batch["keypoints"].shape == (4, 5, 1, 3)
    for row in range(4):
        own = source.sample(row)
        assert batch["pixel_mask"][row].sum() == own["mask"].size
        assert np.array_equal(batch["mask"][row] != 255, batch["pixel_mask"][row])
        assert np.array_equal(batch["labels"][row][batch["box_mask"][row]], own["labels"])
    with pytest.raises(al.PipelineError, match="Resize it to fit first"):
        source.map(T.PadToSize(8))[0]


@pytest.mark.parametrize(
    "padding",
    [
        T.RandomCrop(64, pad_if_needed=True),
        T.CenterCrop(60),
        T.RandomZoomOut(side_range=(1.2, 1.5), p=1),
        T.RandomRotation((30, 40)),
    ],
)
def test_the_pixel_mask_shows_the_padding_of_earlier_transforms(padding):
    white = al.wrap([{"image": np.full((30, 41, 3), 255, np.uint8)}])
    later = T.RandomGrayscale(1), T.RandomVerticalFlip(), T.Resize((50, 55), "nearest")
    data = white.map(padding, *later).rename(image="x").map(T.PadToSize(64, field="x"))
    for seed in range(5):
        found = data.sample(0, seed)
        assert np.array_equal(found["pixel_mask"], found["x"][..., 0] > 0)
        assert not found["pixel_mask"][:50, :55].all()


def test_masks_that_do_not_fit_name_the_remedy():
    image = np.zeros((8, 12, 3), np.uint8)
    with pytest.raises(ValueError, match="exif=False"):
        T.CenterCrop(4)({"image": image, "mask": np.zeros((12, 8), np.uint8)})
    data = al.wrap([{"mask": np.ones((2, 2), dtype)} for dtype in ("uint8", "uint16")])
    with pytest.raises(al.PipelineError, match=r'astype\("int64"\), field="mask"'):
        al.Loader(data, 2, num_workers=0).batch_at(0)
