"""`data.column`, `data.filter` and `data.with_paths`."""

import json
import os

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._jobs import job as jobs
from anyloader._storage import index
from tests.helpers import encode, numbers, picture
from tests.tars import write_tar

SCORES = [0.1, 0.5, None, 0.9, 0.4, 0.2]


def write_shard(path, scores=SCORES):
    """Its first image is damaged, but only decoding shows that."""
    members = {}
    for n, score in enumerate(scores):
        size = {"height": 8 + 8 * (n % 2), "width": 12}
        whole = encode(picture(*size.values()), "PNG")
        members[f"{n}.png"] = whole[:45] + bytes(20) + whole[65:] if n == 0 else whole
        members[f"{n}.json"] = json.dumps({"score": score, "url": f"u{n}", **size}).encode()
    write_tar(path, members)
    return al.webdataset(path)


def test_a_column_reaches_nested_fields_through_views_and_transforms(tmp_path):
    data = write_shard(tmp_path / "a.tar")
    expected = np.array(SCORES, float)
    assert np.array_equal(data.column("json.score"), expected, equal_nan=True)
    joined = al.concat([data.subset([4, 1]), data.map(T.Resize(4)).subset([3])]).rename(json="meta")
    assert joined.column("meta.score").tolist() == [0.4, 0.5, 0.9]
    assert joined.column("meta.url").tolist() == ["u4", "u1", "u3"]
    assert joined.map(lambda s: -s, field="meta.score").column("meta.score").sum() == -1.8
    assert al.mix({"a": numbers(1), "b": numbers(2)}).column("source").tolist() == [0, 1, 1]
    assert al.wrap([{"n": 2**60 + 1}, {"n": None}]).column("n").tolist() == [2**60 + 1, None]
    for name, cause in [("jsn.score", "There are: 'image', 'json'"), ("image", "holds images")]:
        with pytest.raises(al.PipelineError, match=cause):
            data.column(name)
    order = al.AspectBuckets([(4, 8), (8, 4)], sizes=("json.height", "json.width"))
    loader = al.Loader(data.select("json"), 3, order=order, num_workers=0)
    assert sorted(batch["index"].tolist() for batch in loader) == [[0, 2, 4], [1, 3, 5]]


def test_a_column_is_read_though_the_first_image_cannot_be_opened(tmp_path):
    images = [b"-", encode(picture(8, 8), "PNG"), b"-"]
    members = {f"{n}.png": image for n, image in enumerate(images)}
    members |= {f"{n}.json": json.dumps({"score": n}).encode() for n in range(3)}
    write_tar(tmp_path / "a.tar", dict(sorted(members.items())))
    assert al.webdataset(tmp_path / "a.tar").column("json.score").tolist() == [0, 1, 2]


def test_a_tars_column_is_read_once_until_the_tar_changes(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "_WORTH_SECONDS", 0)
    path = tmp_path / "a.tar"
    write_shard(path, [0.1, 0.2])
    os.utime(path, (1, 1))
    assert al.webdataset(path).column("json.score").tolist() == [0.1, 0.2]
    with monkeypatch.context() as patch:
        patch.setattr("anyloader._dataset.column_scans.Reading", None)
        assert al.webdataset(path).column("json.score").tolist() == [0.1, 0.2]
    write_shard(path, [0.3, 0.4])
    os.utime(path, (2, 2))
    assert al.webdataset(path).column("json.score").tolist() == [0.3, 0.4]


def test_a_filter_decodes_only_what_it_reads(tmp_path):
    data = write_shard(tmp_path / "a.tar")
    known = data.filter(lambda sample: sample["json"]["score"] is not None)
    good = known.filter(lambda sample: sample["json.score"] > 0.3, fields=["json.score"])
    assert (len(known), good.column("json.url").tolist()) == (5, ["u1", "u3", "u4"])
    assert len(good.filter(lambda sample: sample["image"].shape[0] == 16)) == 2
    with pytest.raises(al.BadSampleError, match=r"0\.png"):
        data.filter(lambda sample: sample["image"].mean() > 0)
    with pytest.raises(al.PipelineError, match="true or false"):
        data.filter(lambda sample: sample)


def test_workers_give_the_same_answers_and_errors(monkeypatch):
    monkeypatch.setattr(jobs, "_TRIAL_SECONDS", 0)
    monkeypatch.setattr(jobs, "_WORTH_SECONDS", 0)
    data = numbers(500).random_map(lambda s, rng: s | {"draw": rng.random(), "pid": os.getpid()})
    assert len(set(data.column("pid"))) > 1
    expected = [n for n in range(500) if data.sample(n)["draw"] < 0.5]
    assert data.filter(lambda sample: sample["draw"] < 0.5).column("x").tolist() == expected
    with pytest.raises(ZeroDivisionError, match="While reading sample 400") as caught:
        data.filter(lambda sample: 1 // (int(sample["x"]) - 400))
    assert len(caught.value.__notes__) == 1


def test_paths_come_on_request(folder):
    data = al.image_folder(folder).map(T.Resize((4, 4))).with_paths()
    batch = al.Loader(data, 2, num_workers=0).batch_at(0)
    assert batch["path"] == [f"{folder}/ant/000.jpg", f"{folder}/ant/001.jpg"]
    assert len(data.filter(lambda sample: "/bee/" in sample["path"], "path")) == 14
    assert data._reader.identity == al.image_folder(folder)._reader.identity


@pytest.mark.parametrize(
    ("index", "remedy"), [(slice(3), "subset"), ([1], "subset"), ("x", "column")]
)
def test_other_indices_say_what_to_write(index, remedy):
    with pytest.raises(TypeError, match=remedy):
        numbers(4)[index]


def test_a_bad_file_can_be_left_out_by_its_path(tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"<html>")
    (tmp_path / "b.jpg").write_bytes(encode(picture(8, 8)))
    data, paths = al.image_folder(tmp_path).with_paths(), [f"{tmp_path}/{n}.jpg" for n in "ab"]
    for each in (data, data.select("path"), data.map(T.CenterCrop(4)), data.subset([0, 1])):
        assert each.column("path").tolist() == paths
    assert data.rename(path="file").column("file").tolist() == paths
    good = data.filter(lambda sample: not sample["path"].endswith("a.jpg"), fields="path")
    assert [sample["image"].shape for sample in good] == [(8, 8, 3)]
