"""Per-sample augmentations, against torchvision on Pillow images and on tensors."""

import itertools
import random
import textwrap
from collections import Counter

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode, v2
from torchvision.transforms.v2 import functional as F

import anyloader as al
from anyloader import transforms as T
from anyloader._batch.collate import Collator
from anyloader._core.errors import PipelineError
from anyloader._core.randomness import Rng
from anyloader._media.pixel_source import Box
from anyloader._media.pixels import Pixels, as_pixels
from anyloader._media.unnormalized import Unnormalized
from anyloader.transforms._image.auto_augment import OPERATIONS, Operation
from anyloader.transforms._image.erasing import Erasure
from tests.helpers import picture, run_script

NORMALIZE = T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD)
JITTER = T.ColorJitter(0.4, 0.4, 0.4, 0.1)
WARPS = ("ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate")
BLENDS = ("Brightness", "Color", "Contrast", "Sharpness")
EVERY_KIND = [
    JITTER,
    T.RandAugment(3),
    T.RandAugment(3, interpolation="bilinear", fill=90),
    T.TrivialAugmentWide(interpolation="bicubic"),
    T.RandomGrayscale(0.7),
    T.RandomSolarize(100, 0.7),
    T.GaussianBlur(7),
    T.RandomErasing(0.7, value="random"),
    T.RandomVerticalFlip(0.7),
]


def images(count=12):
    """Smooth, noisy, dull and grey pictures of many sizes."""
    rng = np.random.default_rng(0)
    for seed in range(count):
        image = picture(*rng.integers(12, 70, 2) + 60 * (seed < 4), seed)
        noise = rng.integers(0, 256, image.shape, np.uint8)
        yield (image, noise, image // 3 + 40, image[..., 0])[seed % 4]


def applied(transform, image, drawn):
    return transform.apply(as_pixels(image, "test"), drawn).render().astype(float)


def on_pillow(function, image):
    return np.asarray(function(Image.fromarray(image)))


def on_tensor(function, image):
    tensor = torch.from_numpy(np.atleast_3d(image).copy()).permute(2, 0, 1)
    return function(tensor).permute(1, 2, 0).numpy().reshape(image.shape)


def draws(transform, count, size=(384, 384)):
    return [transform.draw(Rng(key), *size) for key in range(count)]


def torchvisions(name, amount, interpolation="nearest", fill=None):
    """torchvision's own code for one RandAugment operation."""
    policy = v2.RandAugment(fill=fill)
    if name in BLENDS:
        amount -= 1
    elif name == "Solarize":
        amount /= 255
    return lambda image: policy._apply_image_or_video_transform(
        image, name, amount, InterpolationMode(interpolation), policy._fill
    )


@pytest.mark.parametrize("name", ["brightness", "contrast", "saturation"])
def test_blends_equal_pillows_and_are_near_the_tensors(name):
    for image, factor in itertools.product(images(), (0.0, 0.2, 0.79, 1.0, 1.4, 1.9)):
        found = applied(JITTER, image, [(name, factor)])
        theirs = lambda x: getattr(F, f"adjust_{name}")(x, factor)  # noqa: B023, E731
        assert np.array_equal(found, on_pillow(theirs, image))
        assert np.abs(found - on_tensor(theirs, image)).max() <= 2


def test_hue_is_within_a_level_of_the_tensors():
    levels = np.array([0, 1, 2, 37, 90, 127, 128, 200, 254, 255], np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), -1).reshape(25, 40, 3)
    for image, turns in itertools.product([cube, *images(4)], (-0.5, -0.1, -1e-9, 0.013, 0.4, 0.5)):
        found = applied(JITTER, image, [("hue", turns)])
        theirs = lambda x: F.adjust_hue(x, turns)  # noqa: B023, E731
        assert np.abs(found - on_tensor(theirs, image)).max() <= 1
        assert np.abs(found - on_pillow(theirs, image)).max() <= 16  # Its hue has only 8 bits.


def test_color_jitter_draws_every_order_and_the_whole_ranges():
    drawn = draws(T.ColorJitter(0.4, (0.5, 0.7), 1.5, 0.1), 4800)
    orders = Counter(tuple(name for name, _ in each) for each in drawn)
    assert len(orders) == 24 and 150 < min(orders.values()) <= max(orders.values()) < 250
    ranges = {"brightness": (0.6, 1.4), "contrast": (0.5, 0.7), "saturation": (0, 2.5)}
    for name, (low, high) in {**ranges, "hue": (-0.1, 0.1)}.items():
        found = np.quantile([dict(each)[name] for each in drawn], np.linspace(0, 1, 5))
        assert np.allclose(found, np.linspace(low, high, 5), atol=0.03 * (high - low))
    assert draws(T.ColorJitter(hue=0, contrast=(1, 1)), 1) == [[]]


def test_color_jitter_applies_its_parts_in_the_drawn_order():
    image = picture(20, 30)
    for drawn in draws(T.ColorJitter(0.8, 0.8, 0.8), 12):
        expected = Image.fromarray(image)
        for name, amount in drawn:
            expected = getattr(F, f"adjust_{name}")(expected, amount)
        assert np.array_equal(applied(JITTER, image, drawn), expected)


def test_grayscale_and_solarize_equal_torchvisions():
    for image in images():
        grey = T.RandomGrayscale(1)(image)
        assert np.array_equal(grey, on_pillow(v2.RandomGrayscale(1), image))
        assert np.abs(grey.astype(int) - on_tensor(v2.RandomGrayscale(1), image)).max() <= 1
        for threshold in (0, 128, 195.5, 255):
            expected = on_tensor(v2.RandomSolarize(threshold, 1), image)
            assert np.array_equal(T.RandomSolarize(threshold, 1)(image), expected)


@pytest.mark.parametrize("size", [1, 3, (3, 9), 23])
def test_blur_is_within_a_level_of_torchvisions(size):
    for image, sigma in itertools.product(images(8), (0.1, 0.45, 1.0, 2.0, 9.0)):
        expected = on_tensor(v2.GaussianBlur(size, sigma), image)
        assert np.abs(T.GaussianBlur(size, sigma)(image).astype(int) - expected).max() <= 1


def test_blur_takes_images_smaller_than_its_kernel():
    taps = np.exp(-0.5 * (np.arange(-11, 12) / 4) ** 2)
    for shape in [(1, 1), (1, 7), (2, 2), (5, 3), (40, 2)]:
        image = picture(*shape)
        padded = np.pad(image, [(11, 11), (11, 11), (0, 0)], "reflect")
        windows = np.lib.stride_tricks.sliding_window_view(padded, (23, 23), (0, 1))
        expected = windows @ taps @ taps / taps.sum() ** 2
        assert np.abs(T.GaussianBlur(23, 4)(image) - expected).max() < 1.2
    sigmas = draws(T.GaussianBlur(3), 2000)
    assert np.allclose(np.quantile(sigmas, [0, 0.5, 1]), [0.1, 1.05, 2], atol=0.06)


def test_rand_augment_draws_the_table_at_magnitude_7():
    drawn = draws(T.RandAugment(2, 7), 5600)
    amounts = {name: Counter() for name in OPERATIONS}
    for name, amount, _ in itertools.chain(*drawn):
        amounts[name][round(amount, 9)] += 1
    expected = {
        **dict.fromkeys(["Identity", "AutoContrast", "Equalize"], (0,)),
        **dict.fromkeys(["ShearX", "ShearY"], (-0.07, 0.07)),
        **dict.fromkeys(["TranslateX", "TranslateY"], (-40, 40)),
        **dict.fromkeys(BLENDS, (0.79, 1.21)),
        "Rotate": (-7, 7),
        "Posterize": (7,),
        "Solarize": (195.5,),
    }
    assert {name: tuple(sorted(counts)) for name, counts in amounts.items()} == expected
    for counts in amounts.values():
        assert all(abs(count * len(counts) - 800) < 130 for count in counts.values())
    assert 330 < sum(first.name == second.name for first, second in drawn) < 470


@pytest.mark.parametrize("name", ["RandAugment", "TrivialAugmentWide"])
def test_policies_reach_the_magnitudes_of_torchvisions(name):
    ours = [T.RandAugment(magnitude=m) for m in range(31)]
    policies, count = (ours, 150) if name == "RandAugment" else ([T.TrivialAugmentWide()], 15000)
    found = {op for each in policies for ops in draws(each, count, (100, 300)) for op in ops}
    for operation, (table, signed) in getattr(v2, name)._AUGMENTATION_SPACE.items():
        if (levels := table(31, 100, 300)) is not None:
            # In float32, a shift of 16 pixels comes out just under, and would be cut to 15.
            levels = (levels + 1e-5).trunc() if "Translate" in operation else levels.double()
            levels = torch.cat([levels, -levels]) if signed else levels
            levels = levels * (255 if operation == "Solarize" else 1)
            levels = levels + (signed and operation not in WARPS)
            amounts = sorted(op.amount for op in found if op.name == operation)
            assert np.allclose(amounts, levels.unique(), atol=1e-4), operation


@pytest.mark.parametrize("name", [name for name in OPERATIONS if name not in WARPS])
def test_colour_operations_match_torchvisions(name):
    amounts = {"Posterize": (2, 4, 7, 8), "Solarize": (0, 195.5, 255)}.get(name, (0.1, 0.75, 1.9))
    flat = np.full((20, 20, 3), 77, np.uint8)
    for image, amount in itertools.product([*images(), flat, picture(2, 9)], amounts):
        found = applied(T.RandAugment(), image, [Operation(name, float(amount))])
        theirs = torchvisions(name, amount)
        assert np.abs(found - on_pillow(theirs, image)).max() <= (name == "AutoContrast")
        allowed = 2 if name in BLENDS else name == "AutoContrast"
        assert np.abs(found - on_tensor(theirs, image)).max() <= allowed


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize("name", WARPS)
def test_warps_match_pillows(name, interpolation):
    amounts = {"Sh": (-0.07, 0.2, 0.23, 0.99), "Tr": (-9, 4, 80), "Ro": (-7, 30, 90, 135)}[name[:2]]
    policy = T.RandAugment(interpolation=interpolation, fill=99)
    apart = total = 0
    for image, amount in itertools.product(images(8), amounts):
        found = applied(policy, image, [Operation(name, float(amount))])
        expected = on_pillow(torchvisions(name, amount, interpolation, 99), image)
        apart += np.count_nonzero(np.abs(found - expected) > (interpolation != "nearest"))
        total += found.size
    # A centre that falls exactly on the image's edge may count as inside or outside.
    assert apart <= (0 if interpolation == "nearest" or "Translate" in name else 0.002 * total)


def test_a_fill_colour_reaches_the_uncovered_pixels():
    moved = applied(T.RandAugment(fill=(1, 2, 3)), picture(8, 8), [Operation("TranslateX", 3.0)])
    assert (moved[:, :3] == (1, 2, 3)).all() and np.array_equal(moved[:, 3:], picture(8, 8)[:, :5])


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, bool])
def test_masks_follow_the_moves_and_nothing_else(dtype):
    mask = (picture(30, 41)[..., 0] > 128).astype(dtype)
    image, both = np.repeat(mask[..., None], 3, 2).astype(np.uint8), ("image", "mask")
    policy = T.RandAugment(3, 20, field=both)
    for key in range(30):
        found = policy.transform({"image": image, "mask": mask}, Rng(key))["mask"].render()
        moves = [op for op in policy.draw(Rng(key), 30, 41) if op.name in WARPS]
        assert found.dtype == dtype
        assert np.array_equal(found, applied(policy, image, moves)[..., 0])
    ignored = T.RandAugment(fill=128, mask_fill=255).apply_to_mask(
        as_pixels(np.ones((4, 4), np.int16), "test"), [Operation("TranslateY", 1.0)]
    )
    assert ignored.render()[:, 0].tolist() == [255, 1, 1, 1]
    steps = [
        T.ColorJitter(0.9, field=both),
        T.GaussianBlur(5, field=both),
        T.RandomErasing(1, field=both),
        T.RandomVerticalFlip(1, field=both),
    ]
    assert np.array_equal(T.Compose(steps)({"image": image, "mask": mask})["mask"], mask[::-1])


def test_boxes_stay_around_what_they_marked():
    mask, both = np.zeros((90, 120), np.uint8), ("image", "mask", "boxes")
    mask[35:50, 45:80] = 1
    sample = {"image": picture(90, 120), "mask": mask, "boxes": [[45, 35, 80, 50]]}
    steps = T.Compose([T.RandAugment(1, 15, field=both), T.RandomVerticalFlip(field=both)])
    for seed in range(80):
        found = steps(sample, seed)
        y, x = np.nonzero(found["mask"])
        assert np.abs(found["boxes"] - [x.min(), y.min(), x.max() + 1, y.max() + 1]).max() <= 1.5
    assert T.RandAugment(9)({"image": picture(9, 9), "boxes": []}, 0)["boxes"].shape == (0, 4)


def test_erasing_draws_as_torchvision_does():
    torch.manual_seed(0)
    ours = [patch.box for patch in draws(T.RandomErasing(), 5000, (60, 100)) if patch]
    blank, eraser = [torch.empty(3, 60, 100)], v2.RandomErasing()
    theirs = [[p[key] for key in "ijhw"] for p in (eraser.make_params(blank) for _ in ours)]
    quantiles = [np.quantile(boxes, [0.1, 0.5, 0.9], axis=0) for boxes in (ours, theirs)]
    assert abs(len(ours) - 2500) < 120 and np.abs(np.subtract(*quantiles)).max() <= 3


@pytest.mark.parametrize("value", [0, (1, 2, 3)])
@pytest.mark.parametrize("before", [[], [NORMALIZE], [T.ChannelsFirst()], "both"])
def test_erasing_equals_torchvisions_anywhere_in_the_pipeline(before, value):
    before = [NORMALIZE, T.ChannelsFirst()] if before == "both" else before
    pending = T.Compose(before).transform({"image": Pixels.from_array(picture(20, 30))}, Rng(0))
    image = pending["image"]
    found = T.RandomErasing(value=value).apply(image, Erasure(Box(3, 4, 5, 6), 0)).render()
    axis = 0 if image._planar else -1
    given = torch.from_numpy(np.moveaxis(image.render(), axis, 0))
    expected = F.erase(given, 3, 4, 5, 6, torch.tensor(value).reshape(-1, 1, 1))
    assert found.dtype == image.dtype and np.array_equal(np.moveaxis(found, axis, 0), expected)


def test_erasing_noise_is_normal_in_floats_and_uniform_in_bytes():
    eraser, patch = T.RandomErasing(value="random"), Erasure(Box(0, 0, 60, 60), 5)
    floats = applied(eraser, np.zeros((60, 60, 3), np.float32), patch)
    levels = applied(eraser, np.zeros((60, 60, 3), np.uint8), patch)
    assert np.allclose([floats.mean(), floats.std()], [0, 1], atol=0.04)
    assert np.allclose([levels.mean(), levels.std()], [127.5, 73.9], atol=3)


@pytest.mark.parametrize("transform", EVERY_KIND, ids=lambda each: type(each).__name__)
def test_one_draw_serves_a_clip_and_the_input_is_kept(transform):
    clip = np.stack([picture(21, 34, seed) // (seed + 1) for seed in range(3)])
    clip.flags.writeable, original = False, clip.copy()
    for seed in range(25):
        assert np.array_equal(transform(clip, seed), [transform(frame, seed) for frame in clip])
    assert np.array_equal(clip, original)


def test_pending_work_equals_transforms_applied_one_at_a_time():
    rng = random.Random(0)
    moves = [T.RandomResizedCrop(14), T.RandomCrop(9, padding=3), T.RandomHorizontalFlip()]
    for seed, image in enumerate(images(200)):
        steps = rng.choices(EVERY_KIND + moves, k=4)
        last = [T.Normalize(0.5, 0.2), rng.choice([*moves, T.RandomVerticalFlip()])]
        steps += [*last, T.ChannelsFirst(), T.RandomErasing()][: rng.randint(0, 4)]
        pending = stepwise = image
        for key, step in enumerate(steps, 10 * seed):
            pending = step.transform({"image": pending}, Rng(key))["image"]
            stepwise = step.transform({"image": stepwise}, Rng(key))["image"].render()
        assert pending.shape == stepwise.shape and pending.render().tobytes() == stepwise.tobytes()


def test_a_trailing_normalize_can_still_wait_for_the_device():
    def collated(*steps):
        collator = Collator(1, defer=True)
        collator.put(0, T.Compose(steps).transform({"image": picture(20, 20)}, Rng(0)))
        return collator.finish()["image"]

    for steps in ([*EVERY_KIND, NORMALIZE], [NORMALIZE, T.RandomVerticalFlip(1)]):
        assert isinstance(collated(*steps, T.ChannelsFirst()), Unnormalized)
    assert isinstance(collated(NORMALIZE, T.RandomErasing(1)), Unnormalized)


@pytest.mark.parametrize(
    ("transform", "share"),
    [
        (T.RandomGrayscale(), 0.1),
        (T.RandomSolarize(128), 0.5),
        (T.RandomVerticalFlip(), 0.5),
        (T.RandomApply([JITTER], 0.8), 0.8),
        (T.RandomApply([JITTER], 0), 0),
        (T.RandomApply([JITTER], 1), 1),
        (T.RandomApply([T.RandomApply([T.RandomVerticalFlip()])]), 0.125),
    ],
)
def test_transforms_apply_as_often_as_stated(transform, share):
    image = Pixels.from_array(picture(8, 8))
    results = [transform.transform({"image": image}, Rng(key))["image"] for key in range(3000)]
    assert abs(np.mean([each is not image for each in results]) - share) <= 0.025 * (share % 1 > 0)


def test_random_choice_follows_its_weights():
    adds = [lambda sample, n=n: {"x": sample["x"] + n} for n in (1, 2, 3)]
    choice = T.RandomChoice([adds[0], adds[1], [adds[2], adds[2]]], p=[1, 0, 3])
    data = al.from_arrays({"x": np.zeros(1200, int)}).map(choice)
    counts = Counter(next(iter(al.Loader(data, batch_size=1200, num_workers=0)))["x"].tolist())
    assert counts.keys() == {1, 6} and abs(counts[1] - 300) < 50


def test_processors_without_vector_extensions_give_the_same_bytes():
    code = f"""
        import hashlib
        from anyloader.transforms import *
        from tests.helpers import picture
        resize = [Resize((13, 29), "bicubic"), Normalize(0.4, (0.2, 0.3, 0.4))]
        results = [each(picture(37, 50), seed) for each in {EVERY_KIND} for seed in range(25)]
        results.append(Compose(resize)(picture(70, 50)))
        digest = hashlib.sha256(b"".join(each.tobytes() for each in results)).hexdigest()
    """
    exec(textwrap.dedent(code), here := {})
    generic = run_script(code + "    print(digest)", env={"NUMBA_CPU_NAME": "generic"})
    assert generic.strip() == here["digest"]


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([NORMALIZE, JITTER], "before Normalize"),
        ([NORMALIZE, T.RandomGrayscale(0)], "before Normalize"),
        ([T.ChannelsFirst(), T.RandAugment()], "channels last"),
        ([T.RandomErasing(value=0.5)], "whole levels"),
        ([T.RandomErasing(value=(1, 2))], "3 channels"),
    ],
)
def test_misplaced_transforms_are_refused_whatever_the_draw(steps, message):
    with pytest.raises(PipelineError, match=message):
        T.Compose(steps)(picture(9, 9))


@pytest.mark.parametrize(
    "make",
    [
        lambda: T.ColorJitter(-0.1),
        lambda: T.ColorJitter(hue=0.6),
        lambda: T.ColorJitter((1.2, 0.8)),
        lambda: T.RandomSolarize(0.5),
        lambda: T.RandomSolarize(256),
        lambda: T.GaussianBlur(4),
        lambda: T.GaussianBlur(3, 0),
        lambda: T.RandAugment(magnitude=31),
        lambda: T.RandAugment(fill=(0, 0, 300)),
        lambda: T.RandAugment(interpolation="lanczos"),
        lambda: T.RandomErasing(value="pixel"),
        lambda: T.RandomErasing(scale=(0.5, 2)),
        lambda: T.RandomApply(JITTER),
        lambda: T.RandomChoice([]),
        lambda: T.RandomChoice([JITTER], p=[1, 2]),
        lambda: T.RandomChoice([JITTER], p=[0]),
    ],
)
def test_bad_arguments_are_refused_at_once(make):
    with pytest.raises((ValueError, TypeError)):
        make()
