"""HDR, joined recordings, changing sizes, and converting only a part of each frame."""

from fractions import Fraction

import av
import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._media.pixel_source import Box
from anyloader._media.video import colors
from anyloader._media.video import file as video
from tests.media.test_video_decoding import PYRAMID, check_selections, remux
from tests.video_helpers import decode_plainly, numbers_in, write_video

PQ, HLG, BT2020 = 16, 18, 9
# ITU-R BT.2087.
TO_BT2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]


def hdr_video(path, light, transfer):
    """A cell of 16 x 16 for each colour, given as BT.709 light in which white is 1."""
    nits = 203 * light @ np.transpose(TO_BT2020)
    if transfer == PQ:
        power = (nits / 10_000) ** (2610 / 16384)
        signal = ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    else:
        scene = (nits / 1000) ** (1 / 1.2)
        bright = 0.17883277 * np.log(np.maximum(12 * scene - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)
    y = signal @ [0.2627, 0.6780, 0.0593]
    u, v = (signal[:, 2] - y) / 1.8814, (signal[:, 0] - y) / 1.4746
    frame = av.VideoFrame(16 * len(light), 16, "yuv444p10le")
    for plane, cells in zip(
        frame.planes, [64 + 876 * y, 512 + 896 * u, 512 + 896 * v], strict=True
    ):
        rows = np.frombuffer(plane, np.uint16).reshape(16, -1)
        rows[:, : frame.width] = cells.round().repeat(16)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 30, {"qp": "0"}, height=16, width=frame.width)
        stream.codec_context.pix_fmt = "yuv420p10le"
        for each in (stream.codec_context, frame):
            each.colorspace, each.color_primaries, each.color_trc = BT2020, BT2020, transfer
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize("transfer", [PQ, HLG])
def test_hdr_video_has_its_ordinary_colours(tmp_path, transfer):
    sdr = np.array([[200, 40, 40], [70, 180, 60], [50, 60, 190], [128] * 3, [20] * 3, [0] * 3])
    bright = [[1] * 3, [2] * 3, [4.9] * 3, [4, 2, 1]]
    path = hdr_video(tmp_path / "a.mov", np.vstack([(sdr / 255) ** 2.4, bright]), transfer)
    found = al.open_video(path).render()[0, 8, 8::16].astype(int)
    assert np.abs(found[:6] - sdr).max() <= 4
    assert 225 < found[6, 0] < found[7, 0] < found[8, 0] < 255  # Highlights stay apart.
    assert np.allclose((found[9] / found[9, 0]) ** 2.4, [1, 0.5, 0.25], atol=0.02)


def joined(folder, name, parts):
    (folder / name).write_bytes(b"".join(part.read_bytes() for part in parts))
    return folder / name


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("starts", [(80, 880, 1680), (80, 80, 80), (5000, 100, 900_000)])
def test_joined_transport_streams_play_one_after_another(tmp_path, starts, is_long, monkeypatch):
    monkeypatch.setattr(video, "_IN_MEMORY_BYTES", 0 if is_long else 1 << 24)
    options = {"fps": 25, "x264_params": PYRAMID}
    parts = [
        write_video(tmp_path / f"{n}.ts", times=start + 40 * np.arange(20), **options)
        for n, start in enumerate(starts)
    ]
    path = joined(tmp_path, "all.ts", parts)
    check_selections(path, np.concatenate(list(map(decode_plainly, parts))))
    assert np.allclose(al.open_video(path)._source.times(), np.arange(60) / 25)


def test_a_transport_stream_that_lost_data_is_still_a_bad_sample(tmp_path):
    data = write_video(tmp_path / "a.ts", 30, size=(96, 160), g="10").read_bytes()
    with av.open(str(tmp_path / "a.ts")) as container:
        start = [packet.pos for packet in container.demux(video=0) if packet.is_keyframe][1]
    with pytest.raises(al.BadSampleError, match="damaged"):
        al.open_video(data[: start + 2 * 188] + data[start + 4 * 188 :]).render()


@pytest.mark.parametrize("first", [2, 6, 20])
@pytest.mark.parametrize("name", ["a.ts", "a.h264", "a.mkv", "a.mp4"])
def test_a_video_whose_size_changes_keeps_its_first(tmp_path, name, first):
    kind = "h264" if "h264" in name else "ts"
    parts = [
        write_video(tmp_path / f"{n}.{kind}", size=size, times=times, bf="0")
        for n, (size, times) in enumerate(
            [((48, 80), 40 * np.arange(first)), ((96, 120), 40 * np.arange(first, 30))]
        )
    ]
    path = joined(tmp_path, f"joined.{kind}", parts)
    if not name.endswith(kind):
        path = remux(path, tmp_path / name, list)
    frames = al.open_video(path).render()
    assert frames.shape == (30, 48, 80, 3)
    assert numbers_in(frames) == [*range(first), *range(30 - first)]
    with av.open(str(path)) as container:
        assert np.array_equal(frames[0], next(container.decode(video=0)).to_ndarray(format="rgb24"))


def test_pixels_that_are_not_square_stay_as_stored(tmp_path):
    def stretch(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)

    path = write_video(tmp_path / "a.mp4", 3, setup=stretch)
    assert np.array_equal(al.open_video(path).render(), decode_plainly(path))


@pytest.mark.parametrize("size", [(96, 128), (92, 124), (90, 126)])
@pytest.mark.parametrize(
    ("form", "options"),
    [
        ("yuv420p", {}),
        ("yuv420p", {"x264_params": "tff=1"}),
        ("yuvj420p", {}),
        ("yuv422p", {}),
        ("yuv444p", {}),
        ("yuv420p10le", {}),
        ("yuv420p10le", {"x264_params": "tff=1"}),
        ("yuv420p10le", {"x264_params": "transfer=arib-std-b67:colormatrix=bt2020nc"}),
        ("yuv410p", {"codec": "ffv1"}),
    ],
)
def test_a_crop_has_the_pixels_of_the_whole_frame(tmp_path, form, options, size, monkeypatch):
    def setup(stream):
        stream.codec_context.pix_fmt = form
        stream.set_display_rotation(90 * (size[0] // 2), hflip=size[0] == 92)

    if "tff" in str(options) and size[0] % 4:
        size = size[0] + 2, size[1]
    monkeypatch.setattr(colors, "_LEAST_SAVING", 1)
    path = write_video(tmp_path / "a.mkv", 2, size=size, setup=setup, **options)
    clip, rng = al.open_video(path), np.random.default_rng(0)
    whole = np.stack(list(clip._source.file.frames()))
    for step in range(40):
        (top, bottom), (left, right) = (np.sort(rng.choice(n + 1, 2, False)) for n in clip.size)
        box, frame = Box(*map(int, (top, left, bottom - top, right - left))), [step // 2 % 2]
        assert np.array_equal(clip.take(frame).crop(box).render(), box.cut(whole[frame])), box


def test_a_stretch_has_the_frames_that_begin_in_it(tmp_path):
    clip = al.open_video(write_video(tmp_path / "a.mkv", 60))
    for start, end, frames in [
        (0, 0.1, [0, 1, 2]),
        (1 / 3, 0.4, [10, 11]),
        (0.51, 0.52, [15]),
        (0, 0.0001, [0]),
        (1.9, 3, [57, 58, 59]),
        (1.99, np.inf, [59]),
    ]:
        assert numbers_in(video.stretch_of(clip, start, end).render()) == frames
    late = video.stretch_of(clip, 1, 1.5)
    assert numbers_in(T.SampleClip(3, 5, position="center")(late)) == [30, 37, 44]
    for start, end in [(2.1, 3), (0, 60)]:
        with pytest.raises(al.BadSampleError, match=r"a.mkv: it lasts 2.* no stretch"):
            video.stretch_of(clip, start, end)
