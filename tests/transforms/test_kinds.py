"""How each kind of field is decoded and transformed, against torchvision and Pillow."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import v2

import anyloader as al
from anyloader import transforms as T
from tests.helpers import assert_same, encode, picture
from tests.tars import write_tar
from tests.text_helpers import Numbers

FLIP = T.RandomHorizontalFlip(1)
HEIGHT, WIDTH = 40, 56


def scene(top=10, left=8, height=14, width=20):
    """A white rectangle, with every kind of annotation of it."""
    mask = np.zeros((HEIGHT, WIDTH), np.int64)
    mask[top : top + height, left : left + width] = 1000
    return {
        "image": np.repeat((mask > 0)[..., None], 3, -1).astype(np.uint8) * 255,
        "mask": mask,
        "masks": np.stack([mask > 0, mask == 0]),
        "depth": (mask * 40).astype(np.uint16),
        "boxes": np.array([[left, top, left + width, top + height]], np.float32),
        "keypoints": np.array([[[left + width // 2, top + height // 2, 2]]], np.float32),
    }


def dataset(sample, count=4):
    return al.from_arrays({name: np.stack([value] * count) for name, value in sample.items()})


def first_batch(data):
    return al.Loader(data, 4, num_workers=0).batch_at(0)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (FLIP, v2.RandomHorizontalFlip(1)),
        (T.RandomVerticalFlip(1), v2.RandomVerticalFlip(1)),
        (T.Resize((80, 28)), v2.Resize((80, 28), v2.InterpolationMode.NEAREST_EXACT)),
        (T.CenterCrop((30, 60)), v2.CenterCrop((30, 60))),
    ],
)
def test_annotations_move_as_in_torchvision(ours, theirs):
    given, size = scene(), (HEIGHT, WIDTH)
    found = dataset(given).map(ours)[0]
    expected = theirs(
        {
            "boxes": tv_tensors.BoundingBoxes(given["boxes"], format="XYXY", canvas_size=size),
            "keypoints": tv_tensors.KeyPoints(given["keypoints"][..., :2], canvas_size=size),
            **{n: tv_tensors.Image(given[n].astype(np.int32)) for n in ("mask", "masks", "depth")},
        }
    )
    for name, value in expected.items():
        mine = found[name][..., :2] if name == "keypoints" else found[name]
        assert np.array_equal(mine, value.numpy().reshape(mine.shape)), name
        assert found[name].dtype == given[name].dtype


def test_policies_move_every_annotation():
    given = scene()
    given["mask"][:], given["mask"][17, 18] = 0, 1
    moved = 0
    for seed in range(60):
        found = T.RandAugment(mask_fill=255)(given, seed)
        x, y, visible = found["keypoints"][0, 0]
        for row, column in np.argwhere(found["mask"] == 1):
            assert visible and max(abs(x - column), abs(y - row)) < 1.3
            moved += (row, column) != (17, 18)
        assert set(np.unique(found["depth"])) <= {0, 40000}
    assert moved > 15


def test_a_keypoint_that_is_cropped_away_is_no_longer_visible():
    sample = {"image": picture(20, 20), "keypoints": [[1, 1, 2], [10, 10, 2]]}
    assert T.CenterCrop(8)(sample)["keypoints"].tolist() == [[-5, -5, 0], [4, 4, 2]]


@pytest.mark.parametrize(
    "name",
    [
        lambda d: d.with_kinds(seg="mask").map(FLIP),
        lambda d: d.map(FLIP).with_kinds(seg="mask"),
        lambda d: al.concat([d.map(FLIP)] * 2).subset([0, 1, 5, 6]).with_kinds(seg="mask"),
        lambda d: d.map(FLIP).rename(seg="other").with_kinds(other="mask").rename(other="seg"),
        lambda d: d.rename(seg="mask").map(FLIP).rename(mask="seg"),
        lambda d: d.rename(seg="mask").rename(mask="seg").map(FLIP),
        lambda d: d.rename(seg="mask", image="pixels").rename(mask="seg").map(FLIP),
        lambda d: d.map(T.RandomHorizontalFlip(1, field=("image", "seg"))),
        lambda d: d.map(lambda s: s | {"mask": s.pop("seg")}, FLIP).rename(mask="seg"),
    ],
)
def test_a_mask_moves_however_it_came_by_its_name(name):
    given = scene()
    data = dataset({"image": given["image"], "seg": given["mask"], "boxes": given["boxes"]})
    batch = first_batch(name(data))
    assert np.array_equal(batch["seg"][0], given["mask"][:, ::-1])
    assert batch["boxes"][0].tolist() == [[28, 10, 48, 24]]


def test_nested_annotations_move_and_their_source_stays():
    given = scene()
    target = {"boxes": torch.from_numpy(given["boxes"]), "masks": torch.from_numpy(given["masks"])}
    found = al.wrap([(given["image"], target)], ("image", "target")).map(FLIP)[0]["target"]
    assert found["boxes"].tolist() == [[28, 10, 48, 24]] and target["boxes"][0, 0] == 8
    assert np.array_equal(found["masks"], given["masks"][..., ::-1])


@pytest.mark.parametrize("count", [0, 1, 3, 5, HEIGHT])
@pytest.mark.parametrize("name", ["mask", "masks"])
def test_any_number_of_stacked_masks(count, name):
    masks = np.random.default_rng(0).integers(0, 2, (count, HEIGHT, WIDTH), np.uint8)
    steps = T.Compose([FLIP, T.Resize((80, 112)), T.RandomCrop((84, 116), 2), T.ChannelsFirst()])
    found = steps({"image": picture(HEIGHT, WIDTH), name: masks})[name]
    expected = np.pad(masks[..., ::-1].repeat(2, 1).repeat(2, 2), [(0, 0), (2, 2), (2, 2)])
    assert found.shape == expected.shape and np.array_equal(found, expected)


@pytest.mark.parametrize("shape", [(40, 56), (40, 56, 2), (5, 40, 56)])
def test_an_undeclared_array_of_the_images_size_is_refused(shape):
    data = dataset({"image": picture(HEIGHT, WIDTH), "flow": np.ones(shape)})
    with pytest.raises(al.PipelineError, match=r'with_kinds\(\{"flow": "mask"\}\)'):
        al.Loader(data.map(FLIP), 4, num_workers=0, on_error="replace").batch_at(0)
    assert first_batch(data.map(T.ColorJitter(0.2)))["flow"].shape == (4, *shape)
    assert first_batch(data.with_kinds(flow="plain").map(T.Resize(8)))["flow"].shape == (4, *shape)


def test_a_transform_acts_on_the_field_that_it_is_pointed_at_or_raises():
    image = picture(HEIGHT, WIDTH)
    data = dataset(scene() | {"masked_image": image, "other": image[..., 0]})
    found = data.map(T.Normalize(0, 1, field="masked_image"))[0]
    assert np.allclose(found["masked_image"], image / 255) and found["image"].dtype == np.uint8
    for step, cause in [
        (T.Normalize(0, 1, field="mask"), "nothing to do with 'mask'"),
        (T.RandomHorizontalFlip(field="boxes"), "List it after its image"),
        (T.Resize(8, field="other"), "cannot tell whether 'other'"),
        (T.ColorJitter(0.3, field=("image", "other")), "cannot tell whether 'other'"),
    ]:
        with pytest.raises(al.PipelineError, match=cause):
            data.map(step)[0]
    smaller = data.map(T.Resize((10, 14), field="mask"))[0]
    assert set(np.unique(smaller["mask"])) == {0, 1000} and smaller["image"].shape == image.shape


def test_a_declared_second_image_shares_every_draw():
    image = picture(HEIGHT, WIDTH)
    data = dataset({"image": image, "twin": image}).with_kinds(twin="image")
    steps = T.RandomResizedCrop(16), T.ColorJitter(0.4), T.Normalize(0.5, 0.5), T.ChannelsFirst()
    batch = first_batch(data.map(*steps))
    assert batch["twin"].shape == (4, 3, 16, 16) and np.array_equal(batch["image"], batch["twin"])
    with pytest.raises(al.PipelineError, match="normalised twice"):
        data.map(*steps, T.Normalize(0.5, 0.5, field="twin"))[0]


def test_the_mask_of_some_tokens_is_plain():
    sample = {"image": picture(2, 6), "text": ["7 8", "8"]}
    tokenize = T.Tokenize(Numbers(), 6)
    before, after = T.Compose([tokenize, FLIP])(sample), T.Compose([FLIP, tokenize])(sample)
    assert before["mask"].shape == (2, 6)
    assert_same(before, after)
    assert FLIP({"image": picture(2, 6), "mask": np.array([1, 0])})["mask"].tolist() == [1, 0]


def test_views_own_their_annotations():
    given = scene()
    views = T.Views({"a": [], "b": [FLIP]})
    found = dataset(given).map(views, T.RandomVerticalFlip(1, field="a"))[0]
    assert np.array_equal(found["a_mask"], given["mask"][::-1])
    assert np.array_equal(found["b_masks"], given["masks"][..., ::-1])
    assert found["a_boxes"].tolist() == [[8, 16, 28, 30]]
    assert found["b_boxes"].tolist() == [[28, 10, 48, 24]]


def test_cutmix_pastes_masks_and_mixup_refuses_them():
    levels = np.arange(4, dtype=np.uint8)[:, None, None] * np.ones((4, 12, 12), np.uint8)
    data = al.from_arrays({"image": np.repeat(levels[..., None], 3, -1), "mask": levels})
    batch = first_batch(data.map(T.CutMix(labels_getter=None)).rename(mask="seg"))
    assert (
        np.array_equal(batch["seg"], batch["image"][..., 0]) and len(np.unique(batch["seg"][0])) > 1
    )
    with pytest.raises(al.PipelineError, match="cannot mix 'mask'"):
        first_batch(data.map(T.MixUp(labels_getter=None)))


def test_masks_of_each_frame_follow_the_choice_of_frames():
    frames = np.arange(6, dtype=np.uint8)[:, None, None] * np.ones((6, 8, 9), np.uint8)
    found = T.SelectFrames([4, 1])({"video": np.repeat(frames[..., None], 3, -1), "mask": frames})
    assert np.array_equal(found["mask"], frames[[4, 1]])


def test_a_users_transform_that_moves_pixels_must_move_every_annotation():
    @dataclass(frozen=True)
    class Roll(T.ImageTransform):
        def apply(self, image, drawn):
            return np.roll(image.render(), 1, 1)

        apply_to_mask = apply

    given = scene()
    found = Roll()({"image": given["image"], "mask": given["mask"]})
    assert np.array_equal(found["mask"], np.roll(given["mask"], 1, 1))
    with pytest.raises(al.PipelineError, match="Define apply_to_boxes"):
        Roll()(given)


def test_a_users_transform_says_whether_it_moves_pixels():
    class Invert(T.ImageTransform):
        def apply(self, image, drawn):
            return 255 - image.render()

    class InPlace(Invert):
        moves_pixels = False

    class Jitter(T.ColorJitter):
        pass

    given = scene()
    assert np.array_equal(Invert()({"image": given["image"]})["image"], 255 - given["image"])
    with pytest.raises(al.PipelineError, match="'mask' would have to follow"):
        Invert()(given)
    for known in (InPlace(), Jitter(0.5)):
        assert np.array_equal(known(given)["mask"], given["mask"])


@pytest.mark.parametrize("form", ["XYWH", "CXCYWH", None])
def test_boxes_in_another_format_are_never_moved_as_corners(form):
    boxes = [[30.0, 5, 10, 20]]
    if form:
        boxes = tv_tensors.BoundingBoxes([[9, 9, 12, 12]], format=form, canvas_size=(HEIGHT, WIDTH))
    data = al.wrap([{"image": scene()["image"], "boxes": boxes}])
    found = al.Loader(data, 1, num_workers=0).batch_at(0)["boxes"]
    assert type(found) is np.ndarray and np.array_equal(found[0], np.asarray(boxes))
    with pytest.raises(ValueError, match="is not x1, y1, x2, y2"):
        data.map(FLIP)[0]


@pytest.mark.parametrize("rows", [[[1, 2, 5, 6]], np.array([[1, 2, 5, 6]])])
def test_undeclared_boxes_are_not_left_behind(rows):
    data = al.wrap([{"image": scene()["image"], "objects": {"bbox": rows}}]).map(FLIP)
    with pytest.raises(al.PipelineError, match="may hold its boxes"):
        data[0]
    moved = data.with_kinds({"objects.bbox": "boxes"})[0]["objects"]["bbox"]
    assert moved.tolist() == [[WIDTH - 5, 2, WIDTH - 1, 6]]


@pytest.mark.parametrize(("dtype", "fill"), [(bool, 255), (np.uint8, -100)])
def test_a_fill_must_fit_its_mask(dtype, fill):
    data = al.wrap([{"image": scene()["image"], "mask": np.zeros((HEIGHT, WIDTH), dtype)}])
    for step in (T.Pad(2, mask_fill=fill), T.RandomRotation((45, 45), mask_fill=fill)):
        with pytest.raises(al.PipelineError, match="widen the mask"):
            data.map(step)[0]
        wide = data.map(lambda mask: mask.astype("int16"), field="mask")
        assert wide.map(step)[0]["mask"][0, 0] == fill


def test_torchvisions_target_is_listed_as_it_is():
    item = scene()["image"], {"boxes": [[1, 2, 5, 6]], "labels": np.array([3])}
    data = al.wrap([item], ("image", "target")).map(FLIP, T.ListTargets())
    (target,) = al.Loader(data, 1, num_workers=0).batch_at(0)["targets"]
    assert target["boxes"].tolist() == [[WIDTH - 5, 2, WIDTH - 1, 6]] and target["labels"] == 3


IDS = np.array([[0, 1, 2, 255]] * 3, np.uint8)
DEPTHS = np.array([[0, 100, 257, 65535]] * 3, np.uint16)


def palette_image():
    image = Image.fromarray(IDS)
    image.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
    return image


@pytest.fixture
def shard(tmp_path):
    files = {
        "jpg": encode(picture(3, 4)),
        "mask.png": encode(palette_image(), "PNG"),
        "depth.png": encode(DEPTHS, "PNG"),
        "seg.png": encode(palette_image(), "PNG"),
        "grey.png": encode(IDS, "PNG"),
        "json": b'{"boxes": [[0, 0, 1, 1]]}',
    }
    members = {f"{key}.{name}": data for key in range(4) for name, data in files.items()}
    write_tar(tmp_path / "a.tar", members)
    return al.webdataset(tmp_path / "a.tar")


def test_files_keep_their_values_by_their_kind(shard, tmp_path):
    data = shard.rename({"seg.png": "masks"}).with_kinds({"grey.png": "mask"})
    for each in (data, al.pack(data, tmp_path / "pack", quality=50, num_workers=0)):
        batch = first_batch(each.map(FLIP, T.Normalize(0, 1)).select(*each[0].keys() - {"json"}))
        for name, values in [("mask.png", IDS), ("masks", IDS), ("grey.png", IDS)]:
            assert batch[name].dtype == np.uint8 and np.array_equal(batch[name][0], values[:, ::-1])
        assert np.array_equal(batch["depth.png"][0], DEPTHS[:, ::-1])
        assert each.map(FLIP)[0]["json"] == {"boxes": [[0, 0, 1, 1]]}
    with pytest.raises(al.PipelineError, match="max_side would shrink the images but not"):
        al.pack(data, tmp_path / "small", max_side=2, num_workers=0)


def test_an_undeclared_file_loses_no_values_and_can_be_declared_a_picture(shard):
    assert np.array_equal(shard[0]["seg.png"], IDS)
    colours = np.asarray(palette_image().convert("RGB"))
    assert np.array_equal(shard.with_kinds({"seg.png": "image"})[0]["seg.png"], colours)
    with pytest.raises(al.PipelineError, match="has the same height and width"):
        shard.map(FLIP)[0]


def test_pillow_images_and_opened_files_follow_their_kind():
    file = encode(palette_image(), "PNG")
    colours = np.asarray(palette_image().convert("RGB"))
    for value in (palette_image(), al.open_image(file, "a.png"), file):
        data = al.wrap([{"x": value}])
        assert np.array_equal(data.with_kinds(x="mask")[0]["x"], IDS)
        assert np.array_equal(data.with_kinds(x="image")[0]["x"], colours)
        if value is not file:
            assert np.array_equal(data.rename(x="image")[0]["image"], colours)
            assert np.array_equal(data.rename(x="mask")[0]["mask"], IDS)
            assert np.array_equal(al.wrap([{"mask": value}])[0]["mask"], IDS)


def test_a_wrong_declaration_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'masks'"):
        dataset(scene()).with_kinds(depth="maks")
    with pytest.raises(al.PipelineError, match="Did you mean 'depth'"):
        dataset(scene()).with_kinds(dpeth="mask")[0]
