"""Sampling in time, the spatial transforms of video models, views and boxes."""

from fractions import Fraction

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._batch.maker import BatchMaker
from anyloader._core.errors import PipelineError
from tests.helpers import picture
from tests.video_helpers import decode_plainly, numbers_in, write_video


def counting(count):
    """A clip whose pixels are their frame's number."""
    return np.broadcast_to(np.arange(count)[:, None, None, None], (count, 2, 2, 3))


def chosen(transform, count, seed=0, **fields):
    return transform({"video": counting(count), **fields}, seed)["video"][:, 0, 0, 0].tolist()


@pytest.mark.parametrize(
    ("count", "fps", "position", "expected"),
    [
        (300, 30, (3, 10), [70, 79, 88, 97, 106, 115, 124, 133]),
        (20, 30, "random", [0, 9, 18, 19, 19, 19, 19, 19]),
        (250, 25, (5, 10), [98, 105, 113, 120, 128, 135, 143, 150]),
        (300, 60, "center", [86, 104, 122, 140, 158, 176, 194, 213]),
    ],
)
def test_clips_follow_the_formula(tmp_path, count, fps, position, expected):
    video = al.open_video(write_video(tmp_path / "a.mp4", count, fps))
    sample = T.SampleClip(8, 8, position=position, times="times")({"video": video})
    assert numbers_in(sample["video"]) == expected
    assert np.allclose(sample["times"], np.array(expected) / fps)


def test_positions_are_exact_where_floats_are_not():
    expected = [int(Fraction(511 * i, 63)) for i in range(64)]
    assert chosen(T.SampleClip(64, 8, position=(0, 1)), 600) == expected
    assert chosen(T.SampleClip(1, 8, position="center"), 20) == [6]


def test_the_rate_can_count_the_videos_own_frames(tmp_path):
    video = al.open_video(write_video(tmp_path / "a.mp4", 30, 10))
    assert numbers_in(T.SampleClip(4, 1, position=(0, 1), fps=None)(video)) == [0, 1, 2, 3]
    late = T.Compose([T.RandomGrayscale(1), T.SampleClip(4, 3, position=(0, 1))])
    assert numbers_in(late(video)) == [0, 1, 2, 3]


def test_spread_views_reach_both_ends():
    ends = [chosen(T.SampleClip(8, 8, position=(v, 10), spread=True), 300) for v in (0, 9)]
    assert (ends[0][0], ends[1][-1]) == (0, 299)
    assert chosen(T.SampleClip(8, 8, position=(0, 1), spread=True), 300)[0] == 118


def test_random_clips_start_anywhere():
    starts = np.bincount([chosen(T.SampleClip(2, 2), 9, seed)[0] for seed in range(500)])
    assert len(starts) == 5
    assert starts.min() > 70


def test_segments():
    assert chosen(T.SampleSegments(4, position="center"), 11) == [1, 3, 6, 9]
    drawn = np.array([chosen(T.SampleSegments(4), 11, seed) for seed in range(100)])
    assert (drawn.min(0).tolist(), drawn.max(0).tolist()) == ([0, 2, 5, 8], [2, 5, 8, 10])
    assert chosen(T.SampleSegments(3), 1) == [0, 0, 0]


def test_a_clip_around_a_keyframe():
    assert chosen(T.KeyframeClip(4, 4), 100, keyframe=60) == [52, 56, 60, 64]
    assert chosen(T.KeyframeClip(4, 4), 6, keyframe=3) == [0, 0, 3, 5]


def test_select_frames(tmp_path):
    assert chosen(T.SelectFrames([3, -1, 3, 0]), 9) == [3, 8, 3, 0]
    with pytest.raises(al.BadSampleError, match=r"a\.mp4: it has 5 frames"):
        T.SelectFrames([5])(al.open_video(write_video(tmp_path / "a.mp4", 5)))
    with pytest.raises(PipelineError, match="needs a clip"):
        T.SelectFrames([0])(picture(8, 8))


@pytest.mark.parametrize(
    ("alpha", "expected"), [(4, [0, 4, 8, 13, 17, 22, 26, 31]), (8, [0, 10, 20, 31]), (32, [0])]
)
def test_pathways(alpha, expected):
    clip = np.stack([picture(12, 16, seed) for seed in range(32)])
    steps = [T.RandomResizedCrop(8), T.RandomHorizontalFlip(), T.Normalize(0.45, 0.225)]
    whole = T.Compose([*steps, T.ChannelsFirst()])(clip, 1)
    slow, fast = T.Compose([*steps, T.ChannelsFirst(), T.Pathways(alpha)])(clip, 1)
    assert np.array_equal(fast, whole)
    assert np.array_equal(slow, whole[:, expected])
    assert np.array_equal(T.Pathways(None)(clip), [clip])


def test_a_clip_is_transformed_as_each_of_its_frames_would_be(tmp_path):
    path = write_video(tmp_path / "a.mp4", 12)
    steps = T.Compose([T.RandomShortSide(30, 60), T.RandomCrop(24), T.RandomHorizontalFlip()])
    for seed in range(4):
        expected = [steps(frame, seed) for frame in decode_plainly(path)[[1, 7]]]
        found = T.Compose([T.SelectFrames([1, 7]), steps])(al.open_video(path), seed)
        assert np.array_equal(found, expected)


@pytest.mark.parametrize(("inverse", "median"), [(False, 30), (True, 16.7)])
def test_short_side_jitter(inverse, median):
    jitter, image = T.RandomShortSide(10, 50, inverse), np.zeros((6, 8, 3), np.uint8)
    heights, widths = np.array([jitter(image, seed).shape[:2] for seed in range(600)]).T
    assert (heights.min(), heights.max() in (49, 50)) == (10, True)
    assert np.median(heights) == pytest.approx(median, rel=0.08)
    assert np.array_equal(widths, heights * 8 // 6)


def with_views(clips, views, crops, size):
    steps = T.SampleClip(2, 2, position="view"), T.Resize(size), T.ViewCrop(size)
    return al.video_views(al.wrap([{"video": clip} for clip in clips]).map(*steps), views, crops)


def test_views_and_crops_are_consecutive_indices():
    clips = [
        np.stack([np.roll(picture(240, 320, seed), n, 0) for n in range(14)]) for seed in (0, 1)
    ]
    data = with_views(clips, 10, 3, 256)
    resized = T.Resize(256)(clips[1][[5, 8]])
    assert (len(data), resized.shape[1:3]) == (60, (256, 341))
    for index, left in ((45, 0), (46, 43), (47, 85)):
        assert np.array_equal(data[index]["video"], resized[:, :, left : left + 256])
    assert np.array_equal(with_views(clips, 10, 1, 256)[15]["video"], resized[:, :, 43:299])
    tall = clips[0][:4, :9, :4]
    assert np.array_equal(with_views([tall], 1, 3, 4)[1]["video"], tall[[0, 3], 3:7])


def test_views_need_their_transforms():
    data = al.wrap([{"video": counting(9)}])
    with pytest.raises(ValueError, match='position="view"'):
        al.video_views(data.map(T.SampleClip(2, 2)), 10, 1)
    with pytest.raises(PipelineError, match="video_views"):
        data.map(T.ViewCrop(2))[0]


def test_pooling_counts_each_valid_view_once():
    data = with_views([counting(9)] * 3, 2, 1, 2)
    index, valid = [3, 0, 1, 2, 0, 6, 4], [True, True, True, False, True, True, False]
    scores = np.float32([[5, 1], [1, 2], [3, -4], [9, 9], [1, 2], [9, 9], [9, 9]])
    for how, first in (("sum", [4, -2]), ("mean", [2, -1]), ("max", [3, 2])):
        pooled = al.pool_views(data, scores, index, valid, how=how)
        assert pooled.scores.tolist() == [first, [5, 1], [0, 0]]
        assert pooled.counts.tolist() == [2, 1, 0]
    assert al.pool_views(data, scores[:1], [6]).counts.tolist() == [0, 0, 0]


@pytest.mark.parametrize("name", ["image", "video"])
def test_boxes_follow_every_resize_crop_and_flip(name):
    rng = np.random.default_rng(0)
    steps = [
        T.RandomCrop((70, 90), padding=(3, 5, 7, 9)),
        T.RandomHorizontalFlip(),
        T.RandomResizedCrop((60, 50), scale=(0.6, 1)),
        T.RandomShortSide(50, 90),
        T.RandomHorizontalFlip(),
        T.CenterCrop((96, 48)),
        T.Resize((80, 64)),
    ]
    for seed in range(40):
        (left, top), (right, bottom) = rng.integers(5, 30, 2), rng.integers(55, 80, 2)
        image = np.zeros((80, 100, 3), np.uint8)
        image[top:bottom, left:right] = 255
        value = image if name == "image" else image[None]
        moved = T.Compose(steps)({name: value, "boxes": [[left, top, right, bottom]]}, seed)
        rows, columns = np.nonzero(moved[name].reshape(80, 64, 3)[..., 0] > 127)
        found = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert moved["boxes"].dtype == np.float32
        assert np.abs(moved["boxes"] - found).max() <= 1


def test_boxes_in_detail():
    sample = {"image": np.zeros((224, 224, 3), np.uint8), "boxes": [[10, 20, 110, 120]]}
    flip = T.RandomHorizontalFlip(1, inclusive_boxes=True)
    assert flip(sample)["boxes"].tolist() == [[113, 20, 213, 120]]
    assert T.RandomHorizontalFlip(1)(sample)["boxes"].tolist() == [[114, 20, 214, 120]]
    assert T.RandomCrop(224)(sample)["boxes"].tolist() == [[10, 20, 110, 120]]
    assert T.Resize(9)({**sample, "boxes": []})["boxes"].shape == (0, 4)
    wide = {**sample, "boxes": [[-5, 3, 300, 224]]}
    assert T.ClipBoxes(inclusive_boxes=True)(wide)["boxes"].tolist() == [[0, 3, 223, 223]]
    both = T.Resize(112, field=("image", "face_boxes"))({**wide, "face_boxes": sample["boxes"]})
    assert both["face_boxes"].tolist() == [[5, 10, 55, 60]]
    assert both["boxes"].tolist() == [[-2.5, 1.5, 150, 112]]
    with pytest.raises(PipelineError, match="with_kinds"):
        T.Resize(9)({**sample, "boxes": [1, 2, 3]})


def people(*counts):
    boxes = [np.arange(4 * count).reshape(-1, 4) + 10 * row for row, count in enumerate(counts)]
    return al.wrap([{"boxes": each, "label": each[:, 0].tolist()} for each in boxes])


def test_joined_boxes_are_led_by_their_row():
    data = people(2, 1, 0, 2).map(T.JoinBoxes(per_box="label")).rename(label="actions")
    first, last = al.Loader(data, 3, last_batch="pad", num_workers=0)
    assert first["boxes"].tolist() == [[0, 0, 1, 2, 3], [0, 4, 5, 6, 7], [1, 10, 11, 12, 13]]
    assert (first["boxes"].dtype, first["actions"].tolist()) == (np.float32, [0, 4, 10])
    assert (last["boxes"][:, 0].tolist(), last["actions"].tolist()) == ([0, 0], [30, 34])
    assert type(data[0]["boxes"]) is np.ndarray
    assert al.Loader(data, 1, num_workers=0).batch_at(2)["boxes"].shape == (0, 5)


def test_padded_boxes_have_a_mask():
    data = people(2, 1, 0, 2).map(T.PadBoxes(2, per_box="label"))
    first, last = al.Loader(data, 3, last_batch="pad", num_workers=0)
    assert (first["boxes"].shape, first["label"].tolist()) == ((3, 2, 4), [[0, 4], [10, 0], [0, 0]])
    assert first["box_mask"].tolist() == [[True, True], [True, False], [False, False]]
    assert last["box_mask"].sum(axis=1).tolist() == [2, 0, 0]
    with pytest.raises(PipelineError, match="3 boxes"):
        people(3).map(T.PadBoxes(2))[0]


def test_joined_boxes_are_refused_where_processes_would_share_them():
    data = al.from_arrays({"boxes": np.ones((4, 1, 4))}).map(T.JoinBoxes())
    engine = al.Loader(data, 4)._bind()
    with pytest.raises(ValueError, match="PadBoxes"):
        BatchMaker(data, joined=True).build(engine.sampler.plan(0, 0), range(2))
