"""Several views of one image."""

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._core.errors import PipelineError
from anyloader._core.randomness import Rng
from anyloader._media.conversion import for_user
from anyloader._media.image import EncodedImage, open_image
from anyloader._media.pixel_source import Box, Decoded
from anyloader._media.pixels import Pixels
from anyloader.testing import assert_parity
from tests.helpers import assert_same, encode, picture


def view(size, scale=(0.08, 1)):
    return [
        T.RandomResizedCrop(size, scale),
        T.RandomHorizontalFlip(),
        T.RandomApply([T.ColorJitter(0.4, 0.4, 0.2, 0.1)], 0.8),
        T.RandomGrayscale(0.2),
        T.RandomChoice([T.GaussianBlur(5), T.RandomSolarize(128), T.RandAugment()]),
        T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD),
        T.ChannelsFirst(),
    ]


@pytest.fixture
def reads(monkeypatch):
    """The box of each decode."""
    boxes, read = [], EncodedImage.read
    monkeypatch.setattr(
        EncodedImage, "read", lambda self, box: boxes.append(box) or read(self, box)
    )
    return boxes


def test_all_views_come_from_one_decode_and_equal_a_full_one(reads):
    file = encode(picture(60, 80))
    whole = open_image(file, "test").render()
    small = {f"local{i}": view(8, (0.05, 0.2)) for i in range(3)}
    odd = [[T.RandomVerticalFlip(), *view(9)], [lambda s: s, *view(9)], [T.Resize(30), *view(9)]]
    for key in range(40):
        views = T.Views({**small, "other": [view(16), *odd][key % 4]})
        reads.clear()
        found = for_user(views.transform({"image": open_image(file, "test")}, Rng(key)))
        assert len(reads) == 1
        assert_same(found, for_user(views.transform({"image": whole}, Rng(key))))


def test_only_what_the_views_need_is_decoded_and_only_when_it_is_needed(reads):
    views = T.Views({"wide": [T.CenterCrop((4, 40))], "tall": [T.CenterCrop((20, 4)), *view(4)]})
    sample = views.transform({"image": open_image(encode(picture(60, 80)), "test")}, Rng(0))
    assert not reads
    for_user(sample)
    assert reads[0].height <= 20 and reads[0].width == 40 and reads[0] != Box(0, 0, 60, 80)


def test_views_draw_apart_and_keep_their_draws_when_others_are_added():
    image = picture(40, 40)
    two = T.Views({"a": view(8), "b": view(8)})(image, 1)
    three = T.Views({"c": view(8), "b": view(8), "a": view(8)})(image, 1)
    assert list(two) == ["a", "b"] and not np.array_equal(two["a"], two["b"])
    assert_same({name: three[name] for name in two}, two)


def test_other_fields_stay_and_listed_ones_go_with_each_view():
    mask, both = np.arange(12).reshape(3, 4), ("image", "mask")
    views = T.Views({"a": T.RandomHorizontalFlip(1, field=both), "b": []}, field=("photo", "mask"))
    found = views({"photo": picture(3, 4), "mask": mask, "label": 7})
    flipped = {"a": picture(3, 4)[:, ::-1], "a_mask": mask[:, ::-1]}
    assert_same(found, {**flipped, "b": picture(3, 4), "b_mask": mask, "label": 7})
    clip = np.stack([picture(20, 20, seed) for seed in range(2)])
    assert T.Views({"a": view(8)})({"video": clip})["a"].shape == (3, 2, 8, 8)


def test_each_view_has_its_own_boxes():
    views = T.Views({"a": T.RandomVerticalFlip(1), "b": T.Resize((20, 20))})
    found = views({"image": picture(10, 10), "boxes": [[1, 2, 3, 4]]})
    assert list(found) == ["a", "a_boxes", "b", "b_boxes"]
    assert [found["a_boxes"].tolist(), found["b_boxes"].tolist()] == [
        [[1, 6, 3, 8]],
        [[2, 4, 6, 8]],
    ]


def test_frames_may_be_chosen_inside_a_view_or_after_an_augmentation():
    class Clip(Decoded):
        def take(self, frames, upcoming):
            return Decoded(self.array[frames])

        def read(self, box):
            raise AssertionError("The whole clip was decoded.")

    clip = np.stack([picture(9, 9, seed) for seed in range(4)])
    steps = [T.RandomSolarize(0, 1), T.RandomVerticalFlip(1), T.SelectFrames([3, 1])]
    found = T.Views({"a": steps, "b": T.SelectFrames([0])})({"video": Pixels._of(Clip(clip))})
    assert_same(found, {"a": 255 - clip[[3, 1], ::-1], "b": clip[:1]})


def test_mistakes_are_named():
    with pytest.raises(PipelineError, match="overwrite the field 'label'"):
        T.Views({"label": []})({"image": picture(4, 4), "label": 1})
    with pytest.raises(ValueError, match="whole batches"):
        T.Views({"a": [T.MixUp(num_classes=2)]})
    with pytest.raises(TypeError, match="names and transforms"):
        T.Views([view(8)])


def test_multi_crop_keeps_parity(folder):
    views = T.Views({"global": view(16), "local": [*view(8), T.RandomErasing(value="random")]})
    assert_parity(al.image_folder(folder).map(views), 8, steps=2, num_workers=1)
