"""Nodes that have their own copy of the data, other data, or other software."""

import os
import shutil
import sys

import h5py
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._workers.parallel import parallel_map
from anyloader._workers.ray import bootstrap, files, software
from tests.docs_data import reference
from tests.helpers import assert_same, encode, picture, write_folder
from tests.tars import write_tar


@pytest.fixture
def places(ray_cluster, request):
    """One path, the folder that a node sees under it, and workers on that node."""
    if not ray_cluster.has_own_folders:
        pytest.skip("This system lets no process have its own view of a folder.")
    node, name = ray_cluster.nodes[0], request.node.originalname[-20:] + os.urandom(2).hex()
    (ours := ray_cluster.differing / name).mkdir()
    return ours, node.folder / name, al.RayWorkers(1, resources=node.resources), node.id


def copy(ours, theirs):
    shutil.copytree(ours, theirs, copy_function=shutil.copyfile, dirs_exist_ok=True)


def test_every_source_works_on_a_node_with_its_own_copy_and_cache(places, monkeypatch):
    ours, theirs, workers, _ = places
    reference.prepare_examples(ours)
    monkeypatch.chdir(ours)
    # Indexes are then kept in the trainer's cache, which the node does not use.
    monkeypatch.setattr("anyloader._storage.index._WORTH_SECONDS", 0)
    monkeypatch.setattr("anyloader._storage.files.TICK_SECONDS", -1)
    rows = pa.table({"x": np.arange(20_000), "text": [f"row {n}" for n in range(20_000)]})
    pq.write_table(rows, "rows.parquet")
    with pa.ipc.new_file("rows.arrow", rows.schema) as file:
        file.write_table(rows)
    (ours / "rows.jsonl").write_text("".join(f'{{"x": {n}}}\n' for n in range(20_000)))
    write_tar(ours / "many.tar", {f"{n}.txt": b"%d" % n for n in range(5000)})
    np.save("x.npy", np.arange(40_000).reshape(-1, 2))
    with h5py.File("x.h5", "w") as file:
        file["x"] = np.arange(9)
    clip = T.SampleClip(2)
    sources = [
        al.image_folder("photos"),
        al.image_folder("photos").cache("tiles"),
        al.pack(al.image_folder("photos"), "packed", num_workers=0),
        al.coco_captions("captions.json", "photos"),
        al.coco_detection("instances.json", "photos", masks=True),
        al.lmdb("serialized_train.lmdb"),
        al.paired_files(image="VOC/JPEGImages", mask="VOC/SegmentationClass"),
        al.table("pairs.csv", "photos", image_column="file"),
        *map(al.table, ("rows.parquet", "rows.arrow", "rows.jsonl")),
        al.webdataset("many.tar"),
        al.tfds("toy", "train", data_dir="tensorflow_datasets"),
        al.tfrecord("imagenet/train-*", first_label=1),
        al.ava("ava/frames.csv", ground_truth="ava/boxes.csv").map(clip),
        al.frame_list("ssv2/train.csv").map(clip),
        al.video_list("kinetics/train.csv").map(clip),
        al.from_arrays({"x": np.load("x.npy", mmap_mode="r")}),
        al.from_arrays({"x": h5py.File("x.h5")["x"]}),
    ]
    copy(ours, theirs)

    def ends(number):
        data = sources[number]
        assert not any(os.environ["ANYLOADER_CACHE"] != cache and cache in line for line in maps())
        return [data.sample(0), data.sample(len(data) - 1)]

    def maps():
        with open("/proc/self/maps") as file:
            return file.readlines()

    cache, numbers = os.environ["ANYLOADER_CACHE"], range(len(sources))
    assert any(cache in line for line in maps())
    assert_same(list(parallel_map(ends, numbers, workers)), list(map(ends, numbers)))


def lose_an_image(ours, theirs):
    (theirs / "photos/bee/001.jpg").unlink()
    return al.image_folder(ours / "photos").map(T.CenterCrop(8)), "001.jpg cannot be read on"


def change_a_shard_but_not_its_size_or_date(ours, theirs):
    for folder, text in ((ours, b"yes"), (theirs, b"not")):
        write_tar(folder / "a.tar", {"0.txt": text})
        os.utime(folder / "a.tar", ns=(5, 5))
    return al.webdataset(ours / "a.tar"), "a.tar has other content on"


def change_a_tables_rows(ours, theirs):
    for folder, count in ((ours, 4), (theirs, 5)):
        pq.write_table(pa.table({"x": range(count)}), folder / "a.parquet")
    return al.table(ours / "a.parquet"), r"a.parquet has \d+ bytes on"


def change_a_file_that_users_code_opens(ours, theirs):
    (theirs / "photos/ant/000.jpg").write_bytes(encode(picture(9, 9)))
    data = al.wrap([{"file": ours / "photos/ant/000.jpg"}])
    return data.map(lambda sample: {"x": len(sample["file"].read_bytes())}), "000.jpg has .* on"


def lose_a_file_that_a_c_library_opens(ours, theirs):
    (theirs / "photos/bee/001.jpg").unlink()
    data = al.wrap([{"file": str(each)} for each in ours.glob("photos/*/*")])
    return data.map(lambda sample: {"x": pa.OSFile(sample["file"]).size()}), "failed on"


@pytest.mark.parametrize(
    "damage",
    [
        lose_an_image,
        change_a_shard_but_not_its_size_or_date,
        change_a_tables_rows,
        change_a_file_that_users_code_opens,
        lose_a_file_that_a_c_library_opens,
    ],
)
def test_a_node_with_other_data_is_named_whatever_on_error_says(places, damage):
    ours, theirs, workers, node = places
    write_folder(ours / "photos", ["ant", "bee"], 2)
    copy(ours, theirs)
    data, problem = damage(ours, theirs)
    with pytest.raises(al.PipelineError, match=f"{problem} the Ray node .*{node}"):
        list(al.Loader(data, 4, on_error="replace", workers=workers))


@pytest.mark.parametrize("theirs_is", ["stale", "missing"])
def test_a_node_without_the_scripts_module_is_named(places, monkeypatch, theirs_is):
    ours, theirs, workers, node = places
    theirs.mkdir()
    (ours / "mine.py").write_text("def double(x): return 2 * x")
    if theirs_is == "stale":
        (theirs / "mine.py").write_text("def double(x): return 3 * x")
    monkeypatch.syspath_prepend(ours)
    monkeypatch.setitem(sys.modules, "mine", __import__("mine"))
    try:
        with pytest.raises(al.PipelineError, match=f"mine.*{node}.*working_dir"):
            list(parallel_map(sys.modules["mine"].double, [1], workers))
    finally:
        monkeypatch.undo()
        del sys.modules["mine"]


def test_a_node_with_another_decoder_is_named(places, monkeypatch):
    ours, theirs, workers, node = places
    (theirs / "simplejpeg-0.1.dist-info").mkdir(parents=True)
    (theirs / "simplejpeg-0.1.dist-info/METADATA").write_text("Name: simplejpeg\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(ours)
    with pytest.raises(al.PipelineError, match=f"{node}.* has simplejpeg 0.1"):
        list(parallel_map(abs, [1], workers))


def test_other_code_under_the_same_version_number_is_another_anyloader():
    own = bootstrap.installed()
    software.check_installed("node 7", {"anyloader": own["anyloader"]})
    with pytest.raises(al.PipelineError, match="node 7 has anyloader with the checksum 0"):
        software.check_installed("node 7", own | {"anyloader": "with the checksum 0"})
    with pytest.raises(al.PipelineError, match="anyloader is not installed on node 7"):
        software.check_installed("node 7", {})
    with pytest.raises(al.PipelineError, match=r"node 7 has PIL 1\.0"):
        software.modules_to_compare("node 7", {"PIL": ("PIL/__init__.py", "1.0")}, ())


def test_which_files_are_compared_and_how(tmp_path):
    def compare(name, theirs, only_size=False, is_data=True):
        def ask(paths):
            return lambda: [files.content(str(tmp_path / theirs), only_size)]

        files.TrainerFiles(only_size).compare("node 7", {str(tmp_path / name): is_data}, ask)

    for name, text in {"a.jpg": "one", "b.jpg": "two", "c.jpg": "three"}.items():
        (tmp_path / name).write_text(text)
    compare("a.jpg", "b.jpg", only_size=True)
    compare("none", "none")  # A bad sample on both machines is left to on_error.
    compare("none", "a.jpg", is_data=False)
    for wrong in (("a.jpg", "c.jpg", True), ("a.jpg", "b.jpg"), ("a", "none"), ("none", "a.jpg")):
        with pytest.raises(al.PipelineError, match="node 7"):
            compare(*wrong)

    (link := tmp_path / "link.jpg").symlink_to("a.jpg")
    node, paths = files.NodeFiles(), [str(tmp_path / name) for name in ("a.jpg", "none", link)]
    node.shared.add(str(tmp_path))
    assert list(node.sort_out(paths).files) == paths[1:]
