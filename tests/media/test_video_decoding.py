"""Every frame that is delivered equals that of a plain decode, whatever the file."""

import gc
import os
import struct
from fractions import Fraction

import av
import numpy as np
import psutil
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._core.errors import PipelineError
from anyloader._media.video import decoder as video_decoder
from anyloader._media.video import file as video
from anyloader._media.video import timeline as video_timeline
from tests.video_helpers import decode_plainly, numbers_in, write_video

IRREGULAR = np.cumsum(np.random.default_rng(0).choice([15, 33, 120], 60))
PYRAMID = "keyint=12:scenecut=0:bframes=3:b-adapt=0"
HEVC = "log-level=none:pools=none:frame-threads=1:keyint=12:min-keyint=12:b-adapt=0"


def ten_bits(stream):
    stream.codec_context.pix_fmt = "yuv420p10le"


KINDS = {
    "closed.mp4": {"x264_params": PYRAMID},
    "open.mp4": {"x264_params": f"{PYRAMID}:open-gop=1:keyint=14"},
    "no_b.mp4": {"x264_params": "keyint=7:bframes=0"},
    "fragments.mp4": {"x264_params": PYRAMID, "movflags": "frag_keyframe+empty_moov"},
    "variable.mp4": {"x264_params": PYRAMID, "times": IRREGULAR},
    "late.mp4": {"x264_params": PYRAMID, "times": 8000 + 40 * np.arange(60)},
    "variable.mkv": {"x264_params": f"{PYRAMID}:open-gop=1", "times": IRREGULAR},
    "open.ts": {"x264_params": f"{PYRAMID}:open-gop=1"},
    "closed.flv": {"x264_params": PYRAMID},
    "h264.avi": {"x264_params": PYRAMID},
    "bare.h264": {"x264_params": PYRAMID},
    "refresh.mp4": {"x264_params": "keyint=12:intra-refresh=1:bframes=0"},
    "interlaced.mp4": {"x264_params": f"{PYRAMID}:tff=1"},
    "mpeg4.avi": {"codec": "mpeg4", "bf": "2", "g": "12"},
    "mpeg2.mpg": {"codec": "mpeg2video", "bf": "2", "g": "12"},
    "hevc.mp4": {"codec": "libx265", "x265_params": HEVC, "setup": ten_bits, "size": (64, 80)},
    "layers.mp4": {
        "codec": "libx265",
        "x265_params": f"{HEVC}:temporal-layers=3",
        "size": (64, 80),
    },
    "odd.webm": {"codec": "libvpx-vp9", "g": "20", "size": (49, 81), "cpu-used": "8"},
    "one.mp4": {"count": 1},
}
# These need a plain decode for some frames: always right, but slower.
SLOW = {"refresh.mp4", "bare.h264", "mpeg2.mpg"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")

    def make(name):
        path = folder / name
        return path if path.exists() else write_video(path, **KINDS[name])

    return make


@pytest.fixture(autouse=True)
def nothing_remembered():
    vars(video._recent).clear()


def check_selections(path, expected, **where):
    clip, rng = al.open_video(path, **where), np.random.default_rng(0)
    assert clip.shape == expected.shape
    count = len(expected)
    singles = [[number] for number in range(count)]
    for numbers in singles + [rng.integers(0, count, n).tolist() for n in (2, 3, 3, 5, 8, 30)]:
        assert np.array_equal(clip.take(numbers).render(), expected[numbers]), numbers
    assert np.array_equal(clip.render(), expected)


@pytest.mark.parametrize("is_long", [False, True])
@pytest.mark.parametrize("name", KINDS)
def test_chosen_frames_equal_a_plain_decode(made, name, is_long, monkeypatch):
    expected = decode_plainly(made(name))
    assert numbers_in(expected) == list(range(len(expected)))
    if is_long:
        monkeypatch.setattr(video, "_IN_MEMORY_BYTES", 0)
    if name not in SLOW:
        monkeypatch.delattr(video_decoder.Decoder, "sequence")
    check_selections(made(name), expected)


def remux(source, target, change):
    """Copy the packets that `change(packets)` gives, without decoding them."""
    with av.open(str(source)) as old, av.open(str(target), "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        for packet in change([packet for packet in old.demux(video=0) if packet.size]):
            packet.stream = stream
            new.mux(packet)
    return target


def start_early(packets):
    """As a cut without re-encoding does: an edit list hides the first five frames."""
    for packet in packets:
        packet.pts, packet.dts = (t - 5 * packets[1].duration for t in (packet.pts, packet.dts))
    return packets


def from_second_keyframe(packets):
    return packets[[n for n, packet in enumerate(packets) if packet.is_keyframe][1] :]


def without_display_times(packets):
    for packet in packets:
        packet.pts = packet.dts = packet.dts + 2 * packets[1].duration
    return packets


@pytest.mark.parametrize(
    ("name", "change", "first"),
    [
        ("closed.mp4", start_early, 5),
        ("open.mp4", from_second_keyframe, 14),
        ("closed.mp4", without_display_times, 0),
    ],
)
def test_files_that_were_cut_or_copied_carelessly(made, tmp_path, name, change, first):
    path = remux(made(name), tmp_path / "copy.mp4", change)
    expected = decode_plainly(path)
    assert numbers_in(expected) == list(range(first, 60))
    check_selections(path, expected)


def test_an_overstated_frame_count_is_not_believed(made, tmp_path):
    data = bytearray(made("mpeg4.avi").read_bytes())
    for chunk, offset in ((b"avih", 24), (b"strh", 40)):
        struct.pack_into("<I", data, data.index(chunk) + offset, 431)
    (path := tmp_path / "overstated.avi").write_bytes(data)
    with av.open(str(path)) as container:
        assert container.streams.video[0].frames == 431
    check_selections(path, decode_plainly(path))


@pytest.mark.parametrize("is_long", [False, True])
def test_bytes_and_parts_of_files_open_alike(made, tmp_path, is_long, monkeypatch):
    monkeypatch.setattr(video, "_IN_MEMORY_BYTES", 0 if is_long else 1 << 24)
    data, expected = made("open.mp4").read_bytes(), decode_plainly(made("open.mp4"))
    (path := tmp_path / "shard.tar").write_bytes(bytes(512) + data + bytes(700))
    check_selections(data, expected)
    check_selections(path, expected, origin="a.mp4 in shard.tar", extent=(512, len(data)))
    file = al.open_video(path, "a.mp4 in shard.tar", (512, len(data)))._source.file
    assert (file.origin, file.read_bytes()) == ("a.mp4 in shard.tar", data)
    assert np.array_equal(list(file.frames()), expected)


@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_rotation_comes_before_any_crop(tmp_path, degrees, mirrored):
    path = tmp_path / "turned.mp4"
    write_video(path, 3, setup=lambda stream: stream.set_display_rotation(degrees, hflip=mirrored))
    upright = np.rot90(decode_plainly(path), degrees // 90, axes=(1, 2))
    upright = upright[:, :, ::-1] if mirrored else upright
    clip = al.open_video(path)
    assert clip.shape == upright.shape
    steps = T.Compose([T.RandomResizedCrop(20), T.RandomHorizontalFlip()])
    assert np.array_equal(steps({"video": clip}, 1)["video"], steps(upright, 1))


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize(("space", "red", "blue"), [(1, 0.2126, 0.0722), (6, 0.299, 0.114)])
def test_colours_follow_the_files_matrix_and_range(tmp_path, space, red, blue, full):
    with av.open(str(path := tmp_path / "flat.webm"), "w") as container:
        stream = container.add_stream("libvpx-vp9", 30, {"lossless": "1"}, height=16, width=16)
        stream.codec_context.colorspace, stream.codec_context.color_range = space, 1 + full
        planes = np.repeat(np.uint8([110, 100, 170]), [256, 64, 64]).reshape(24, 16)
        frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
        frame.colorspace, frame.color_range = space, 1 + full
        container.mux([*stream.encode(frame), *stream.encode()])
    y, u, v = (110, -28, 42) if full else (94 * 255 / 219, -28 * 255 / 224, 42 * 255 / 224)
    r, b = y + 2 * (1 - red) * v, y + 2 * (1 - blue) * u
    expected = (r, (y - red * r - blue * b) / (1 - red - blue), b)
    assert np.abs(al.open_video(path).render() - expected).max() < 2.5


def test_only_the_needed_frames_are_decoded(tmp_path, monkeypatch):
    path = write_video(tmp_path / "a.mp4", 120, x264_params=f"{PYRAMID}:keyint=20")
    decoded, decode = [], video_decoder._decode

    def counting(*arguments):
        for frame in decode(*arguments):
            decoded.append(frame.pts)
            yield frame

    monkeypatch.setattr(video_decoder, "_decode", counting)
    assert numbers_in(T.SelectFrames([16, 100])(al.open_video(path))) == [16, 100]
    assert len(decoded) == 9  # An I-frame, four P-frames, three B-frames for them, an I-frame.

    decoded.clear()
    (tmp_path / "list.csv").write_text("a.mp4 0")
    steps = T.SampleClip(8, 8, position="view"), T.ViewCrop(48)
    views = al.video_views(al.video_list(tmp_path / "list.csv").map(*steps), 10, 3)
    assert sum(len(batch["index"]) for batch in al.Loader(views, 4, num_workers=0)) == 30
    assert len(decoded) == len(set(decoded))


def write_bad_videos(folder, made):
    fast = write_video(folder / "fast.mp4", movflags="faststart").read_bytes()
    whole = made("closed.mp4").read_bytes()
    start = whole.index(b"mdat") + 4
    contents = {
        "empty.mp4": b"",
        "page.mp4": b"<html>Not found</html>" * 50,
        "no_index.mp4": whole[: whole.index(b"moov") - 4],
        "zeros.mp4": whole[:start] + bytes(3000) + whole[start + 3000 :],
        "cut.mp4": fast[:-200],
        "cut.mkv": made("variable.mkv").read_bytes()[:-2000],
        "cut.avi": made("mpeg4.avi").read_bytes()[:-4000],
        "playlist.mp4": b"ffconcat version 1.0\nfile fast.mp4\n",
    }
    for name, data in contents.items():
        (folder / name).write_bytes(data)
    with av.open(str(folder / "audio.mp4"), "w") as container:
        stream = container.add_stream("aac", 8000, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.zeros((1, 4096), np.float32), "fltp", "mono")
        frame.sample_rate = 8000
        container.mux([*stream.encode(frame), *stream.encode()])
    (folder / "folder.mp4").mkdir()
    os.mkfifo(folder / "pipe.mp4")
    return [*contents, "audio.mp4", "folder.mp4", "pipe.mp4", "missing.mp4"]


def test_a_bad_video_names_its_file_or_is_masked(made, tmp_path):
    names = write_bad_videos(tmp_path, made)
    (tmp_path / "list.csv").write_text("".join(f"{name} 0\n" for name in [*names, "fast.mp4"]))
    data = al.video_list(tmp_path / "list.csv").map(T.SelectFrames([0, 3]))
    for index, name in enumerate(names):
        problem = "truncated" if "cut" in name else "no video" if "audio" in name else ""
        with pytest.raises(al.BadSampleError, match=f"{tmp_path / name}: .*{problem}"):
            data[index]
    loader = al.Loader(data.subset([4, 12, 11]), 3, on_error="mask", num_workers=0)
    (batch,) = loader
    assert (batch["valid"].tolist(), batch["index"].tolist()) == ([False, True, False], [0, 1, 2])
    assert [failure.sample for failure in loader.failures] == [0, 2]


@pytest.mark.parametrize("name", ["open.mp4", "variable.mkv", "mpeg4.avi"])
def test_damaged_bytes_give_frames_or_a_bad_sample(made, name):
    whole, rng = np.frombuffer(made(name).read_bytes(), np.uint8), np.random.default_rng(0)
    for _ in range(60):
        data = whole.copy()
        reach = rng.choice([200, 1200, len(data)])  # Headers lie at the ends.
        data[rng.integers(-reach, reach, 4)] = rng.integers(0, 256, 4)
        try:
            clip = T.SampleClip(4, 4)(al.open_video(data.tobytes(), "fuzzed"), 0)
        except al.BadSampleError as error:
            assert str(error).startswith("fuzzed: ")
        else:
            assert (len(clip), clip.shape[3], clip.dtype) == (4, 3, np.uint8)


def test_limits_are_refused_before_decoding(made, monkeypatch):
    monkeypatch.setattr(video, "MAX_CLIP_PIXELS", 59 * 48 * 80)
    with pytest.raises(PipelineError, match=r"60 frames of 80x48 .* SampleClip"):
        al.open_video(made("closed.mp4")).render()
    monkeypatch.setattr(video_timeline, "MAX_FRAMES", 59)
    for name in ("open.mp4", "open.ts"):
        with pytest.raises(al.BadSampleError, match="limit of 59 frames"):
            al.open_video(made(name))


def test_a_small_file_of_very_many_packets_is_not_held_in_memory(made, monkeypatch):
    monkeypatch.setattr(video_decoder, "_MOST_KEPT", 10)
    check_selections(made("open.mp4"), decode_plainly(made("open.mp4")))
    assert al.open_video(made("open.mp4"))._source.file._decoder._kept is None


def test_a_file_that_is_written_again_is_read_again(tmp_path):
    for count in (5, 9):
        assert len(al.open_video(write_video(tmp_path / "a.mp4", count)).render()) == count


def test_a_slow_timeline_is_made_once(made, monkeypatch):
    monkeypatch.setattr("anyloader._storage.index._WORTH_SECONDS", 0)
    monkeypatch.setattr("anyloader._storage.index.is_settled", lambda date: True)
    al.open_video(made("h264.avi"))
    al.open_video(made("one.mp4"))
    monkeypatch.delattr(video_timeline, "from_decoding")
    check_selections(made("h264.avi"), decode_plainly(made("h264.avi")))


@pytest.mark.parametrize("name", ["variable.mp4", "variable.mkv"])
def test_a_variable_rate_is_sampled_by_time(made, name):
    times = (IRREGULAR - IRREGULAR[0]) / 1000
    fps = 59 / times[-1]
    span = 6 * 8 * fps / 30
    for view in range(4):
        clip = T.SampleClip(6, 8, position=(view, 4), times="times")
        sample = clip({"video": al.open_video(made(name))})
        wanted = ((60 - span) * view / 4 + np.linspace(0, span - 1, 6)) / fps
        expected = [int(np.flatnonzero(times <= time)[-1]) for time in wanted]
        assert numbers_in(sample["video"]) == expected
        assert np.allclose(sample["times"], times[expected])


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi"])
def test_rounded_times_still_count_as_a_constant_rate(tmp_path, name):
    path = write_video(tmp_path / name, 20, Fraction(30000, 1001))
    assert al.open_video(path)._source.timing()[:2] == (Fraction(30000, 1001), None)


def test_memory_threads_and_files_level_off(made, tmp_path, monkeypatch):
    names = write_bad_videos(tmp_path, made)
    for number in range(20):
        write_video(tmp_path / f"{number}.mp4", 6 + number % 2 * 10, size=(16, 32))
        names += [f"{number}.mp4"] * 4
    sizes = sorted((tmp_path / f"{number}.mp4").stat().st_size for number in range(20))
    monkeypatch.setattr(video, "_IN_MEMORY_BYTES", sizes[0])  # Half of them count as long.
    (tmp_path / "list.csv").write_text("".join(f"{name} 0\n" for name in names))
    data = al.video_list(tmp_path / "list.csv").map(T.SampleClip(2, 2), T.CenterCrop(8))
    options = {"on_error": "replace", "max_failure_rate": 1, "num_epochs": None, "num_workers": 0}
    batches, process, levels = iter(al.Loader(data, 46, True, **options)), psutil.Process(), []
    gc.collect()
    gc.disable()  # Nothing may wait for a collection to be freed.
    try:
        for steps in (10, 50):
            for _ in range(steps):
                assert next(batches)["video"].shape == (46, 2, 8, 8, 3)
            levels.append((process.memory_info().rss, process.num_threads(), process.num_fds()))
    finally:
        gc.enable()
    memory, threads, files = np.diff(levels, axis=0)[0]
    assert (memory < 4 << 20, threads <= 0, files <= 0) == (True, True, True), levels
