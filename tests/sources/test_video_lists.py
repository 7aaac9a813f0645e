"""Video lists, frame lists, Something-Something and AVA files, clean and as people save them."""

import json
import random
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from tests.helpers import encode
from tests.video_helpers import (
    numbered,
    numbers_in,
    write_frame_list,
    write_something,
    write_video,
)

PATHS = ["a/drinking (31).mp4", "b, c; d.MOV", "é 2.webm"]


def listed(folder, text, name="list.csv", **options):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    source = al.video_list(folder / name, **options).source
    paths = [source.path(index).removeprefix(f"{folder}/") for index in range(len(source))]
    return paths, None if source.labels is None else source.labels.tolist(), source.classes


@pytest.mark.parametrize(
    ("top", "row"),
    [
        ("", "{} {}\n"),
        ("\ufeff", "{}\t{}\r\n\r\n"),
        ("", "{},{}\r"),
        ("", '"{} {}"\n'),
        ("", '"{}";"{}";;\n;;\n'),
        ("", "  {}   {}  \n"),
        ("Path Label\n", "{} {}\n"),
        ("sep=,\nMy clips\n\nvideo,class\n", "{},{}\n"),
        ("Video list\n", "{} {}\n"),
        ("which one|class id\n", "{}|{}\n"),
        ("id,Label,File Name,split\n", '7,"{1}","{0}",train\n'),
    ],
)
def test_lists_as_people_save_them(tmp_path, top, row):
    for labels, classes in (([2, 0, 1], None), (["z z", "a b", "c"], ["a b", "c", "z z"])):
        text = top + "".join(map(row.format, PATHS, labels))
        assert listed(tmp_path, text) == (PATHS, [2, 0, 1], classes)


def test_other_kinds_of_list(tmp_path):
    assert listed(tmp_path, "a.mp4\nb c.mp4\n") == (["a.mp4", "b c.mp4"], None, None)
    assert listed(tmp_path, "x 3\ny.mp4 -1") == (["x", "y.mp4"], [3, -1], None)
    assert listed(tmp_path, "x: y::3.0", separator="::") == (["x: y"], [3], None)
    assert listed(tmp_path, "a\\b.mp4 1", root=tmp_path / "r")[0] == ["r/a/b.mp4"]


def test_the_official_kinetics_table(tmp_path):
    text = "label,youtube_id,time_start,time_end,split\nair drumming,-3B,30,40,train\n"
    assert listed(tmp_path, text) == (["-3B_000030_000040.mp4"], [0], ["air drumming"])
    (tmp_path / "air_drumming").mkdir()
    assert listed(tmp_path, text)[0] == ["air_drumming/-3B_000030_000040.mp4"]
    (tmp_path / "val/air drumming").mkdir(parents=True)
    assert listed(tmp_path, text, "val.csv")[0] == ["val/air drumming/-3B_000030_000040.mp4"]
    with pytest.raises(ValueError, match=r"line 3: .* no path"):
        listed(tmp_path, text + "Total,,30,40,\n")


@pytest.mark.parametrize("name", ["eval", "dev", "Validation", "testing"])
def test_the_training_list_is_found_under_usual_names(tmp_path, name):
    listed(tmp_path, "1.mp4 cat\n2.mp4 ant\n", "latest_train.txt")
    assert listed(tmp_path, "3.mp4 cat\n", f"latest_{name}.txt")[1] == [1]


def test_splits_agree_on_class_numbers(tmp_path):
    listed(tmp_path, "1.mp4 cat\n2.mp4 ant\n3.mp4 bee\n", "k_train.txt")
    assert listed(tmp_path, "4.mp4 cat\n", "k_val.txt")[1:] == ([2], ["ant", "bee", "cat"])
    assert listed(tmp_path, "4.mp4 cat\n", classes=["x", "cat"])[1] == [1]
    with pytest.raises(ValueError, match=r"line 2: 'Cat' is not among .*k_train"):
        listed(tmp_path, "4.mp4 cat\n5.mp4 Cat\n", "k_test.txt")


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a.mp4 1\n\nb.mp4\n", "line 3: .* no label"),
        ("a.mp4 1\nb.mp4 cat\n", "line 2: .* a class name, and the first video has a number"),
        ("a.mp cat\nb.mp4 dog\n", "line 1 .* separator="),
        ("a.dv\nb.mp4\n", "line 1 .* a separator"),
        ("my clip.dv 1\nb.mp4 2\n", "line 1 .* separator="),
        ("a.mp4 300 5\n", "line 1: .* one label"),
        ("a.mp4,1,train\n", "line 1 .* one label"),
        ("a.mp4 0.5\n", "line 1: .* one label"),
        ('path,labels\na.mp4,"1,2"\n', "line 2: .* one label"),
        ("a.mp4 1\nwhat is this\n", "line 2 .* separator="),
        ("path,label,split\na.mp4,1\n", "line 2.* 3 cells"),
        ("a.mp4\ta man cooks\nb.mp4\ta dog runs\n", "may be a caption"),
        ("path,start,end\na.mp4,0,1\na.mp4,3,2\n", r"line 3: its start \(3\)"),
        ("a.mp4 run\nb.mp4 Run.\n", "line 2: 'Run.' is almost the same as 'run'"),
        ('path,start,end\na.mp4,"1,200",1300\n', "line 2: '1,200' is not a time"),
        ("path,start,end\na.mp4,soon,1\n", "line 2: 'soon' is not a time"),
        ("a.mp4 1\n".encode("utf-16"), "line 1: .* UTF-8"),
        ("a.mp4 1\né.mp4 2\n".encode("latin-1"), "line 2: .* UTF-8"),
        ("a" * 20_000, "line 1.* limit"),
        ("\n\n", "no videos"),
        ("path,label\n", "no videos"),
    ],
)
def test_a_doubtful_list_names_the_line(tmp_path, text, problem):
    with pytest.raises(ValueError, match=f"list.csv.*{problem}"):
        listed(tmp_path, text)


def test_a_list_gives_whole_videos_and_knows_its_content(tmp_path):
    write_video(tmp_path / "a 1.mp4", 7)
    (path := tmp_path / "list.csv").write_text("a 1.mp4 4\n")
    data = al.video_list(path, tmp_path)
    assert (numbers_in(data[0]["video"]), data[0]["label"]) == (list(range(7)), 4)
    path.write_text("a 1.mp4 5\n")
    assert al.video_list(path)._reader.identity != data._reader.identity


@pytest.mark.parametrize("separator", [" ", "\t", ",", ";"])
def test_frame_lists(tmp_path, separator):
    for number in range(4):
        (tmp_path / f"f {number}.png").write_bytes(encode(numbered(number), "PNG"))
    rows = [
        ["original_vido_id", "video_id", "frame_id", "path", "labels"],
        ["b", "0", "0", "f 2.png", '"1,3"'],
        ["a", "1", "0", "f 3.png", '""'],
        ["b", "0", "1", "f 0.png", "4"],
    ]
    text = "\ufeffFrames\r\n\r\n" + "".join(separator.join(row) + "\r\n" for row in rows)
    (tmp_path / "list.csv").write_bytes(text.encode())
    data = al.frame_list(tmp_path / "list.csv", num_classes=5)
    assert [data[0]["name"], data[1]["name"], len(data)] == ["b", "a", 2]
    assert np.array_equal(data[0]["video"], [numbered(2), numbered(0)])  # RGB, in line order.
    assert [data[i]["label"].tolist() for i in (0, 1)] == [[0, 1, 0, 1, 1], [0] * 5]


def test_only_chosen_frames_are_read_and_bad_ones_are_named(tmp_path):
    data = al.frame_list(write_frame_list(tmp_path / "list.csv", {"a": 9}), fps=15)
    (tmp_path / "frames/4.jpg").unlink()
    (tmp_path / "frames/5.jpg").write_bytes(encode(numbered(5, 24, 40)))
    sample = data.map(T.SampleClip(2, 4, position=(0, 1), times="times"), T.CenterCrop(20))[0]
    expected = [np.asarray(Image.open(tmp_path / f"frames/{n}.jpg"))[14:34, 30:50] for n in (0, 3)]
    assert np.array_equal(sample["video"], expected)
    assert sample["times"].tolist() == [0, 0.2]
    for number, problem in ((4, "No such file"), (5, "this frame is 40x24")):
        with pytest.raises(al.BadSampleError, match=f"{number}.jpg: {problem}"):
            data.map(T.SelectFrames([number]))[0]


def test_something_something(tmp_path):
    stem = write_something(tmp_path, 2) / "something-something-v2"
    files = tmp_path / "some.json", f"{stem}-labels.json", tmp_path / "train.csv"
    records = [{"id": 1, "template": "Putting [something]\xa0on [something] "}]
    files[0].write_text(json.dumps([*records, {"id": "9", "template": "Pushing [something]"}]))
    with pytest.raises(ValueError, match=r"record 1 .* '9' is not in .*skip_missing"):
        al.something_something(*files)
    data = al.something_something(*files, skip_missing=True)
    assert (len(data), len(data[0]["video"]), data[0]["label"]) == (1, 12, 1)
    assert data.classes == ["Pushing something", "Putting something on something"]
    files[0].write_text(json.dumps([{"id": "0", "template": "Pushing [somthing]"}]))
    with pytest.raises(ValueError, match="Did you mean 'Pushing something'"):
        al.something_something(*files)


TRUTH = """\
a,0903,0.1,0.25,0.5,1.0,80,7
a,0902,0.1,0.25,0.5,1.0,1,7
b,0904,0.2,0.25,0.5,1.0,,0
a,0902,0.1,0.25,0.5,1.0,12,7
a,0902,0.10,0.25,0.5,1.0,3,8
a,0901,0.1,0.25,0.5,1.0,1,7
a,1799,0.1,0.25,0.5,1.0,1,7
a,0905
"""


@pytest.mark.parametrize(
    "text",
    [
        TRUTH,
        "\ufeffvideo,second,x1,y1,x2,y2,action,id\n\n" + TRUTH.replace("\n", "\r\n"),
        TRUTH.replace(",", ";").replace(".", ","),
        TRUTH.replace(",", "\t"),
    ],
)
def test_ava(tmp_path, text):
    frames = write_frame_list(tmp_path / "frames.csv", {"b": 2, "a": 2})
    (truth := tmp_path / "truth.csv").write_bytes(text.encode())
    (guess := tmp_path / "guess.csv").write_text("a,903,0,0,1,1,,0.9\na,906,0,0,1,1,,0.899\n")
    data = al.ava(frames, ground_truth=truth, predictions=[guess])
    metadata = [data[index]["metadata"].tolist() for index in range(len(data))]
    assert metadata == [[[0, 904]], [[1, 902]] * 2, [[1, 903]] * 2]
    assert not data[0]["label"].any()
    assert [np.flatnonzero(row).tolist() for row in data[1]["label"]] == [[0, 11], [2]]
    assert (data[2]["keyframe"], data[2]["label"].shape) == (90, (2, 80))
    assert data[2]["boxes"].tolist() == [[8, 12, 40, 48], [0, 0, 80, 48]]
    assert np.allclose(data[2]["ori_boxes"], [[0.1, 0.25, 0.5, 1], [0, 0, 1, 1]])
    assert len(al.ava(frames, ground_truth=truth, every=4)) == 1


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("a,902,10,20,110,120,1,1", "shares of the frame"),
        ("a,902,0,0,1,1,81,1", "from 1 to 80"),
        ("a,902,0,0,1,1,1,", "score"),
        ("a,902,0,0,1", "expected video"),
        ("c,902,0,0,1,1,1,1", "skip_missing"),
    ],
)
def test_a_bad_ava_row_names_the_line(tmp_path, row, problem):
    frames = write_frame_list(tmp_path / "frames.csv", {"a": 1})
    (tmp_path / "boxes.csv").write_text(f"a,902,0,0,1,1,1,1\n{row}\n")
    with pytest.raises(ValueError, match=f"boxes.csv, line 2 .*{problem}"):
        al.ava(frames, predictions=tmp_path / "boxes.csv")


@pytest.mark.parametrize("name", ["a;", "a\tb", "a|b"])
def test_a_first_ava_row_is_never_taken_for_a_title(tmp_path, name):
    frames = write_frame_list(tmp_path / "frames.csv", {"a": 1})
    (tmp_path / "boxes.csv").write_text(f"{name},902,0,0,1,1,1,1\na,903,0,0,1,1,1,1\n")
    with pytest.raises(ValueError, match=r"line 1 .* is not in"):
        al.ava(frames, ground_truth=tmp_path / "boxes.csv")


def test_fuzzed_files_give_a_dataset_or_name_themselves(tmp_path):
    write_something(tmp_path, 2)
    frames = write_frame_list(tmp_path / "short.csv", {"filmA": 2, "filmB": 2})
    stem, path = tmp_path / "something-something-v2", tmp_path / "fuzzed.csv"
    records, labels, train = f"{stem}-train.json", f"{stem}-labels.json", tmp_path / "train.csv"
    readers = [
        (b'a b.mp4 1\nc.avi,2\n"d.mp4" 3\n', lambda: al.video_list(path)),
        (b"path,label\na.mp4,x y\nb.mp4,z\n", lambda: al.video_list(path)),
        (b"label,youtube_id,time_start,time_end\nx,a,1,11\n", lambda: al.video_list(path)),
        (frames.read_bytes().replace(b'""', b'"1,2"', 1), lambda: al.frame_list(path)),
        (b"filmA,0902,0.1,0.2,0.6,0.9,1,0.95\n" * 4, lambda: al.ava(frames, predictions=path)),
        (Path(records).read_bytes(), lambda: al.something_something(path, labels, train)),
        (Path(labels).read_bytes(), lambda: al.something_something(records, path, train)),
    ]
    pieces = [
        *(bytes([c]) for c in b' \t\r\n",;|-.09[]{}\\\0\xff'),
        b"9" * 30,
        b".mp4",
        b"nan",
        b"",
    ]
    rng = random.Random(0)
    for clean, read in readers:
        opened = 0
        for _ in range(200):
            data = bytearray(clean)
            for _ in range(rng.randint(1, 3)):
                at = rng.randrange(len(data))
                data[at : at + rng.choice([0, 1, 1, 6])] = rng.choice(pieces)
            path.write_bytes(data)
            try:
                opened += len(read()) > 0
            except ValueError as error:
                assert "fuzzed.csv" in str(error), data
        assert opened


def test_files_past_the_limits_are_refused(tmp_path, monkeypatch):
    frames = write_frame_list(tmp_path / "frames.csv", {"a": 1})
    (long := tmp_path / "long.csv").write_text("a " * 10_000)
    monkeypatch.setattr("anyloader._sources.video.something_something._MOST_JSON_BYTES", 1000)
    for read in (
        lambda: al.frame_list(long),
        lambda: al.ava(frames, ground_truth=long),
        lambda: al.something_something(long, long, frames),
    ):
        with pytest.raises(ValueError, match=r"long.csv.* over the limit"):
            read()


def test_random_lists_are_read_back_exactly(tmp_path):
    rng = random.Random(0)
    for _ in range(150):
        words = ["a", "1", "(2)", "é", "x.mp4", "-", "it's", ",", ";", "."]
        paths = [f"v{' '.join(rng.choices(words, k=3))}.mp4" for _ in range(4)]
        labels, separator = rng.choices(range(400), k=4), rng.choice(" \t,;|")
        text = rng.choice(["\n", "\r\n\n"]).join(map(f"{{}}{separator}{{}}".format, paths, labels))
        assert listed(tmp_path, text) == (paths, labels, None)
        assert listed(tmp_path, text, separator=separator) == (paths, labels, None)
