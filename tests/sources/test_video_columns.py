"""What the columns of a video list mean, and folders of videos."""

import json
import os
import pickle

import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader.recipes import kinetics
from tests.video_helpers import numbers_in, write_video


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("clip") / "clip.mp4", 40, 10)


@pytest.fixture
def opened(tmp_path, clip):
    """Opens a list with this text, beside some videos of 4 seconds."""

    def open_list(text, videos=("a.mp4", "b.mp4"), name="list.csv", **options):
        for path in (tmp_path / each for each in videos):
            path.parent.mkdir(parents=True, exist_ok=True)
            if not path.exists():
                os.link(clip, path)
        (tmp_path / name).write_text(text)
        return al.video_list(tmp_path / name, **options)

    return open_list


def test_an_id_stands_for_the_one_video_of_that_name(opened):
    data = opened("video_id,caption\n007,A cat\n1.10,A dog\n", ["007.mp4", "1.10.mkv"])
    assert [os.path.basename(data.source.path(n)) for n in (0, 1)] == ["007.mp4", "1.10.mkv"]
    assert fields(data) == [{"caption": "A cat"}, {"caption": "A dog"}]


def fields(data):
    return [{name: v for name, v in sample.items() if name != "video"} for sample in data]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('video,caption\na.mp4,"A cat,\nasleep"\n', {"caption": "A cat,\nasleep"}),
        ("vid;description\na.mp4;cat\n", {"description": "cat"}),
        ("path num_frames\na.mp4 40\n", {"num_frames": 40}),
        (
            "Clips\n\nid\tclass\tfile\tscore\n007\t2\ta.mp4\t0.5\n",
            {"label": 2, "id": "007", "score": 0.5},
        ),
        ("video,source,index\n7,a.mp4,3\n", {"video_column": 7, "index_column": 3}),
    ],
)
def test_only_a_label_column_gives_labels_and_the_others_are_fields(opened, text, expected):
    assert fields(opened(text)) == [expected]


def test_fields_can_be_chosen_typed_and_batched(opened, tmp_path):
    text = "path,verb,text,votes\na.mp4,run,A dog,\nb.mp4,eat,A cat,2\n"
    data = opened(text, roles={"label": "verb"}, fill={"votes": 0}, types={"votes": float})
    assert (data.classes, data.source.column("text")) == (["eat", "run"], ["A dog", "A cat"])
    small = pickle.loads(pickle.dumps(data)).map(T.SelectFrames([0]))
    (batch,) = al.Loader(small, 2, num_workers=0)
    assert (batch["label"].tolist(), batch["votes"].tolist()) == ([1, 0], [0.0, 2.0])
    assert fields(data.select("video", "text"))[1] == {"text": "A cat"}
    assert fields(opened(text, columns=["verb"]))[0] == {"verb": "run"}
    with pytest.raises(ValueError, match="no column 'verbs'"):
        opened(text, roles={"label": "verbs"})
    opened("path,label,split\na.mp4,1,train\n", name="train.csv")
    assert list(kinetics(tmp_path).train[0]) == ["video", "label"]


def test_json_lines(opened):
    row = {"path": "a.mp4", "label": 3, "start": 1.0, "end": 1.2, "tags": ["x"]}
    data = opened(json.dumps(row) + "\n", name="list.jsonl")
    assert (numbers_in(data[0]["video"]), fields(data)) == ([10, 11], [{"label": 3, "tags": ["x"]}])


@pytest.mark.parametrize(
    ("names", "cells"),
    [
        ("start,end", "3,3.3"),
        ("Start Time (s),End Time (s)", '"3,0","3,3"'),
        ("start_timestamp,stop_timestamp", "00:00:03.00,0:03.3"),
        ("start_ms,end_ms", "3000,3300"),
        ("start_frame,stop_frame", "30,32"),
        ("begin,finish", "3,3.3"),
        ("begin,duration", "3,0.3"),
    ],
)
def test_start_and_end_select_the_stretch(opened, names, cells):
    data = opened(f"path,{names}\na.mp4,{cells}\nb.mp4,,\n")
    assert [numbers_in(each["video"]) for each in data] == [[30, 31, 32], list(range(40))]
    assert fields(data) == [{}, {}]


def test_a_stretch_is_part_of_the_identity_and_can_be_declined(opened):
    text = "path,label,start,end\na.mp4,0,30,40\n"
    with pytest.raises(al.BadSampleError, match="lasts 4 seconds"):
        opened(text)[0]
    whole = opened(text, roles={"start": None, "end": None})
    assert (len(whole[0]["video"]), whole[0]["start"]) == (40, 30)
    assert (
        whole._reader.identity
        == opened("a.mp4 0\n")._reader.identity
        != opened(text)._reader.identity
    )
    frames = opened(text, roles={"start_frame": "start", "end_frame": "end"})
    assert numbers_in(frames[0]["video"]) == list(range(30, 40))


def test_numbers_lie_within_the_classes(opened):
    def labels(text, **options):
        return opened(text, **options).source.labels.tolist()

    classes = ["Archery", "Bowling", "Diving"]
    assert labels("Archery/a.avi 1\nBowling/b.avi 2\n", classes=classes) == [0, 1]
    assert labels("Archery/a.avi 0\nBowling/b.avi 1\n", classes=classes) == [0, 1]
    assert labels("Diving/a.avi\nBowling/b.avi\n", classes=classes) == [2, 1]
    assert labels("a.avi 1\nb.avi 3\n", classes=classes, first_label=1) == [0, 2]
    assert labels("a.avi 1\nb.avi 3\n") == [1, 3]
    with pytest.raises(ValueError, match=r"line 2: the label 3 .* 0 to 2.*first_label=1"):
        labels("a.avi 1\nb.avi 3\n", classes=classes)
    with pytest.raises(ValueError, match="line 1: the label 0"):
        labels("a.avi 0\n", first_label=1)


def test_long_class_names_are_not_taken_for_captions(opened):
    rows = "a.mp4,pushing a cart\nb.mp4,riding a bike\n"
    assert len(opened(rows * 2).classes) == len(opened(f"path,label\n{rows}").classes) == 2
    opened(rows * 2, name="train.csv")
    assert opened(rows, name="val.csv")[1]["label"] == 1


@pytest.mark.parametrize("row", ["first,cat", "first cat", "clips/the first\tcat"])
def test_a_first_row_without_an_extension_is_not_passed_over(opened, row):
    separator = row[-4]
    text, videos = f"{row}\nb.mp4{separator}dog\n", (row[:-4], "b.mp4")
    assert fields(opened(text, videos, separator=separator)) == [{"label": 0}, {"label": 1}]
    with pytest.raises(ValueError, match="line 1"):
        opened(text, videos)


@pytest.mark.parametrize("gap", ", ")
def test_a_label_before_the_path_needs_a_header(opened, gap):
    with pytest.raises(ValueError, match=r"line 1: there is no file .*'label,path'"):
        opened(f"run{gap}a.mp4\n")
    assert opened(f"label{gap}path\nrun{gap}a.mp4\n").classes == ["run"]


def test_a_folder_of_class_folders(opened, tmp_path):
    videos = ["train/z/ant/1.MP4", "train/z/bee/x/1.avi", "train/z/bee/2", "val/bee/1.mp4"]
    opened("a.mp4 0\n", [f"set/{name}" for name in videos])
    (tmp_path / "set/train/z/annotations").mkdir()
    train, val = (al.video_list(tmp_path / "set" / split) for split in ("train", "val"))
    assert train.classes == val.classes == ["ant", "bee"]
    assert [each["label"] for each in (*train, *val)] == [0, 1, 1, 1]
    assert numbers_in(val[0]["video"]) == list(range(40))
    assert fields(al.video_list(tmp_path / "set/val/bee")) == [{}]
    with pytest.raises(ValueError, match="holds the splits"):
        al.video_list(tmp_path / "set")


def test_unicode_forms_are_one_name(opened):
    text = "caf\xe9.mp4 th\xe9\ncafe\u0301.mp4 the\u0301\n"
    data = opened(text, ["cafe\u0301.mp4"])
    assert (data.classes, fields(data)) == (["th\xe9"], [{"label": 0}] * 2)
