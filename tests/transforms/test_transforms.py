"""Geometry and normalisation, against Pillow and torchvision."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as tv

import anyloader as al
from anyloader import transforms as T
from anyloader._core.randomness import Rng
from anyloader._media.image import open_image
from tests.helpers import encode, picture

FILTERS = {"bilinear": Image.BILINEAR, "bicubic": Image.BICUBIC}
NORMALIZE = T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD)


def distance(found, expected):
    assert found.shape == np.shape(expected)
    return np.abs(found.astype(float) - np.asarray(expected)).max()


@pytest.mark.parametrize("name", FILTERS)
def test_resize_is_within_rounding_of_pillow(name):
    rng = random.Random(0)
    for seed in range(120):
        image = picture(rng.randint(1, 150), rng.randint(2, 150), seed)
        size = rng.randint(1, 90), rng.randint(1, 90)
        for each in (image, image[..., 0]):
            expected = Image.fromarray(each).resize(size[::-1], FILTERS[name])
            assert distance(T.Resize(size, name)(each), expected) <= 1 + (name == "bicubic")
        floats = image[..., 0].astype(np.float32)
        expected = Image.fromarray(floats).resize(size[::-1], FILTERS[name])
        assert distance(T.Resize(size, name)(floats), expected) < 1e-3


@pytest.mark.parametrize("name", FILTERS)
def test_a_fine_checkerboard_is_antialiased(name):
    board = np.repeat((np.indices((1024, 1024)).sum(0) % 2 * 255).astype(np.uint8)[..., None], 3, 2)
    expected = Image.fromarray(board).resize((224, 224), FILTERS[name])
    assert distance(T.Resize(224, name)(board), expected) <= 1


def test_resize_without_antialiasing_and_by_nearest_match_torch():
    image = picture(90, 70)
    tensor = torch.from_numpy(image).permute(2, 0, 1)[None].float()
    for ours, mode in [
        (T.Resize((32, 24), antialias=False), "bilinear"),
        (T.Resize((32, 24), "nearest"), "nearest-exact"),
    ]:
        expected = torch.nn.functional.interpolate(tensor, (32, 24), mode=mode)[0].permute(1, 2, 0)
        assert distance(ours(image), expected.numpy()) <= 1


@pytest.mark.parametrize("shape", [(48, 64), (64, 48), (37, 37), (21, 95)])
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Resize", (22,)),
        ("Resize", ([22],)),
        ("Resize", (22, tv.InterpolationMode.BICUBIC, 30)),
        ("CenterCrop", (20,)),
        ("CenterCrop", ((15, 18),)),
        ("CenterCrop", (51,)),
        ("RandomHorizontalFlip", (1,)),
    ],
)
def test_fixed_geometry_matches_torchvision(shape, name, arguments):
    image = picture(*shape)
    expected = getattr(tv, name)(*arguments)(Image.fromarray(image))
    assert distance(getattr(T, name)(*arguments)(image), expected) <= (name == "Resize")


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_random_crop_pads_as_torchvision_does(mode):
    image, arguments = picture(10, 12), ((16, 16), (1, 2, 3, 4), False, 9, mode)
    assert (
        distance(T.RandomCrop(*arguments)(image), tv.RandomCrop(*arguments)(Image.fromarray(image)))
        == 0
    )


def test_random_crop_reaches_every_offset_and_refuses_small_images():
    corners = {T.RandomCrop(4).draw(Rng(key), 6, 5).crop[:2] for key in range(200)}
    assert corners == {(top, left) for top in range(3) for left in range(2)}
    assert T.RandomCrop(9, pad_if_needed=True)(picture(6, 20)).shape == (9, 9, 3)
    with pytest.raises(ValueError, match="cannot crop a 6x20"):
        T.RandomCrop(9)(picture(6, 20))


def test_random_resized_crop_draws_as_torchvision_does():
    torch.manual_seed(0)
    crop, blank = T.RandomResizedCrop(8), torch.empty(3, 300, 500)
    ours = np.array([crop.draw(Rng(key), 300, 500).crop for key in range(3000)])
    theirs = np.array(
        [tv.RandomResizedCrop.get_params(blank, crop.scale, crop.ratio) for _ in ours]
    )
    quantiles = [np.quantile(boxes, [0.1, 0.5, 0.9], axis=0) for boxes in (ours, theirs)]
    assert distance(*quantiles) < 12
    narrow = T.RandomResizedCrop(8, scale=(0.9, 1))
    assert narrow.draw(Rng(0), 720, 1280).crop == (0, 160, 720, 960)


def test_normalize_refuses_statistics_from_0_to_255_for_uint8_only():
    image = np.full((2, 2, 3), 255, np.uint8)
    with pytest.raises(al.PipelineError, match=r"Use Normalize\(\[0.4\], \[0.2\]\)"):
        T.Normalize(102, 51)(image)
    with pytest.raises(al.PipelineError, match="0 to 255"):
        T.Normalize(0, 255)(image)
    assert np.allclose(T.Normalize(0.4, 0.2)(image), 3)
    assert np.allclose(T.Normalize(102, 51)(image.astype(np.float32)), 3)


def test_normalize_matches_torchvision_and_never_rescales_floats():
    image = picture(9, 31)
    expected = tv.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD)(tv.ToTensor()(image)).numpy()
    for steps in ([NORMALIZE, T.ChannelsFirst()], [T.ChannelsFirst(), NORMALIZE]):
        for given in (image, image.astype(np.float32) / 255):
            found = T.Compose(steps)(given)
            assert found.dtype == np.float32 and distance(found, expected) < 1e-6
    grey = T.Compose([T.Normalize([0.5], [0.5]), T.ChannelsFirst()])(image[..., 0])
    assert distance(grey, image[None, ..., 0] / 127.5 - 1) < 1e-6


@pytest.mark.parametrize("channels", [1, 3, 4])
def test_every_layout_is_written_as_numpy_would_write_it(channels):
    rng = np.random.default_rng(channels)
    affine = rng.normal(size=(2, channels)).astype(np.float32)
    for height, width in [(1, 1), (3, 5), (4, 4), (1, 17), (7, 9), (8, 16)]:
        whole = rng.integers(0, 256, (2, height, width + 2, channels), np.uint8)
        for clip in (whole[:, :, :width].copy(), whole[:, :, 1:-1], whole[:, ::-1, :1:-1]):
            plain = al.Pixels.from_array(clip)
            normalized = plain._normalize(affine), clip * affine[0] + affine[1]
            for pixels, expected in ((plain, clip), normalized):
                assert np.array_equal(pixels.render(), expected)
                assert np.array_equal(pixels.channels_first().render(), np.moveaxis(expected, 3, 0))


def test_pixels_keep_their_layout_and_refuse_what_lies_outside():
    plain = al.Pixels.from_array(picture(9, 7)).flip()
    for change in (lambda p: p.resize(5, 6, "bilinear"), lambda p: p.pad((1, 0, 2, 3), 9)):
        expected = np.moveaxis(change(plain).render(), 2, 0)
        assert np.array_equal(change(plain.channels_first()).render(), expected)
    assert np.array_equal(plain.crop((1, 2, 3, 4)).render(), plain.render()[1:4, 2:6])
    with pytest.raises(ValueError, match="does not lie inside"):
        plain.crop((1, 2, 3, 6))
    for out in (np.empty((9, 6, 3), np.uint8), np.empty((7, 9, 3), np.uint8).swapaxes(0, 1)):
        with pytest.raises(ValueError, match="out must be"):
            plain.render(out)


def test_fused_transforms_equal_those_applied_one_at_a_time():
    rng = random.Random(3)
    for seed in range(250):
        makers = [
            lambda: T.RandomResizedCrop(
                rng.randint(5, 40), interpolation=rng.choice(list(FILTERS))
            ),
            lambda: T.Resize(rng.randint(5, 60), rng.choice([*FILTERS, "nearest"])),
            lambda: T.CenterCrop(rng.randint(5, 30)),
            lambda: T.RandomCrop(5, padding=rng.choice([None, 2])),
            lambda: T.RandomHorizontalFlip(0.7),
        ]
        steps = [rng.choice(makers)() for _ in range(rng.randint(1, 5))]
        steps.insert(
            rng.randint(0, len(steps)), NORMALIZE if seed % 2 else T.RandomHorizontalFlip()
        )
        steps += [T.ChannelsFirst()] * (seed % 3 == 0)
        exif = Image.Exif()
        exif[0x0112] = rng.randint(1, 8)
        data = encode(picture(rng.randint(20, 90), rng.randint(20, 90), seed), exif=exif)
        fused = open_image(data, "test")
        stepwise = fused.render()
        for key, step in enumerate(steps):
            fused = step.transform({"image": fused}, Rng(key))["image"]
            stepwise = step.transform({"image": stepwise}, Rng(key))["image"].render()
        assert fused.render().tobytes() == stepwise.tobytes(), steps


def test_one_draw_serves_a_whole_clip():
    clip = np.stack([picture(30, 40, seed) for seed in range(3)])
    steps = T.Compose(
        [T.RandomResizedCrop(12), T.RandomHorizontalFlip(), NORMALIZE, T.ChannelsFirst()]
    )
    assert np.array_equal(steps(clip, 5), np.stack([steps(frame, 5) for frame in clip], axis=1))


def test_an_image_and_its_mask_share_a_draw():
    mask = np.zeros((40, 40), np.int32)
    mask[:, 25:] = 7
    image = np.repeat((mask * 36).astype(np.uint8)[..., None], 3, 2)
    both = ("image", "mask")
    steps = T.Compose([T.RandomResizedCrop(32, field=both), T.RandomHorizontalFlip(field=both)])
    for seed in range(20):
        out = steps({"image": image, "mask": mask}, seed)
        assert set(np.unique(out["mask"])) <= {0, 7} and out["mask"].dtype == np.int32
        assert ((out["image"][..., 0] > 126) == (out["mask"] == 7)).mean() > 0.96


def test_channels_first_input_is_refused():
    for image in (np.zeros((3, 20, 20), np.float32), np.zeros((3, 4, 20, 20), np.uint8)):
        with pytest.raises(ValueError, match="channels last"):
            T.CenterCrop(2)(image)
    with pytest.raises(ValueError, match="channels last"):
        T.Compose([T.ChannelsFirst(), T.Resize(4)])(picture(9, 9))


def test_a_transform_keeps_its_draws_when_others_are_added():
    data = al.from_arrays({"image": picture(30, 30)[None]})
    crop = T.RandomCrop(8)
    expected = data.map(crop).sample(0)["image"]
    assert np.array_equal(
        data.map(lambda s: s).select("image").map(T.Compose([crop])).sample(0)["image"], expected
    )
    twice = data.map(T.RandomHorizontalFlip()).subset([0] * 40).map(T.RandomHorizontalFlip())
    assert len({twice.sample(i)["image"].tobytes() for i in range(40)}) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.Resize(0),
        lambda: T.Resize(8, "cubic"),
        lambda: T.RandomResizedCrop(8, scale=(1, 0.5)),
        lambda: T.RandomHorizontalFlip(2),
        lambda: T.RandomCrop(8, padding=(1, 2, 3)),
        lambda: T.Normalize([0], [0]),
        lambda: T.Compose([T.RandomHorizontalFlip]),
    ],
)
def test_bad_arguments_are_refused_at_once(make):
    with pytest.raises((ValueError, TypeError)):
        make()
