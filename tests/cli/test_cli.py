"""The `anyloader` command: check, bench and parity, on each kind of source."""

import json
import shutil
import textwrap

import numpy as np
import pytest

import anyloader as al
from anyloader._cli import main
from tests.helpers import encode, picture
from tests.recipe_files import write_coco, write_shards
from tests.video_helpers import write_ava, write_kinetics


@pytest.fixture
def run(capsys):
    def run(*arguments):
        code = main([*map(str, arguments), "--json"])
        return code, json.loads(capsys.readouterr().out)

    return run


def script(folder, code):
    (path := folder / "pipeline.py").write_text("import anyloader as al\n" + textwrap.dedent(code))
    return f"{path}:data"


def test_check_counts_classes_and_sizes(run, folder):
    code, found = run("check", folder, "--workers", 0)
    assert (code, found["samples"], found["good"], found["bad"]) == (0, 42, 42, [])
    balance = found["fields"]["label"]["classes"]
    assert [(c["name"], c["samples"]) for c in balance] == [("ant", 14), ("bee", 14), ("cat", 14)]
    heights = found["fields"]["image"]["height"]
    assert (heights["min"], heights["median"], heights["max"]) == (40, 58, 79)


def test_check_lists_every_bad_file_with_its_cause(run, folder, tmp_path, capsys):
    root = shutil.copytree(folder, tmp_path / "copy")
    whole = encode(picture(200, 300))
    middle = len(whole) // 2
    files = {
        "cut.jpg": (whole[:middle], "truncated"),
        "empty.jpg": (b"", "empty"),
        "hole.jpg": (whole[:middle] + whole[middle + 900 :], "damaged"),
        "doubled.jpg": (whole[: middle + 900] + whole[middle:], "damaged"),
        "page\x1b[2J.jpg": (b"<html>", "not a readable image"),
    }
    for name, (content, _) in files.items():
        (root / "bee" / name).write_bytes(content)
    (root / "bee/padded.jpg").write_bytes(whole[:-2] + bytes(40) + whole[-2:])
    code, found = run("check", root)
    assert (code, found["good"]) == (1, 43)
    causes = {each["where"].rpartition("/")[2]: each["cause"] for each in found["bad"]}
    assert causes.keys() == files.keys()
    assert all(cause in causes[name] for name, (_, cause) in files.items())
    assert main(["check", str(root), "--workers", "0"]) == 1
    assert "page\\x1b[2J.jpg" in capsys.readouterr().out


def test_check_goes_on_when_nothing_is_good_and_when_a_sample_kills_its_worker(run, tmp_path):
    name = script(
        tmp_path,
        """
        import os
        print("Not JSON")
        data = al.from_arrays({"x": range(120)}).map(lambda s: os.abort() if s["x"] == 7 else 1 / 0)
        """,
    )
    code, found = run("check", name, "--workers", 1)
    assert (code, len(found["bad"])) == (1, 120)
    assert "crashes" in found["bad"][7]["cause"] and "ZeroDivision" in found["bad"][8]["cause"]


def test_check_measures_captions_in_tables_shards_and_coco(run, tmp_path):
    captions = ["a dog", "", "one two three four"]
    write_shards(tmp_path, [3], captions.__getitem__)
    write_coco(tmp_path / "coco", "train", [captions])
    (tmp_path / "0.jpg").write_bytes(encode(picture(9, 9)))
    rows = "".join(f"0.jpg;{text}\r\n" for text in captions)
    (tmp_path / "t.csv").write_text(f"\ufeffimage;caption\r\n{rows}")
    coco = (tmp_path / "coco/annotations/captions_train2017.json", "--root")
    for field, *source in (
        ("text", tmp_path),
        ("caption", tmp_path / "t.csv"),
        ("captions", *coco, tmp_path / "coco/train2017"),
    ):
        code, found = run("check", *source, "--workers", 0)
        words = found["fields"][field]["words"]
        assert (code, words) == (0, {"min": 0, "median": 2, "p99": 4, "max": 4, "zero": 1})


def test_check_decodes_videos_and_frames(run, tmp_path):
    folder = write_kinetics(tmp_path / "kinetics", 3, 3)
    (clip := folder / "clips/clip 1.mp4").write_bytes(clip.read_bytes()[:2000])
    code, found = run("check", folder / "train.csv", "--kind", "videos", "--workers", 0)
    assert (code, [each["index"] for each in found["bad"]]) == (1, [1])
    assert found["fields"]["video"]["frames"]["max"] == 54
    files = write_ava(tmp_path / "ava")
    name = script(tmp_path, f"data = al.recipes.ava(**{ {k: str(v) for k, v in files.items()} })")
    code, found = run("check", name, "--workers", 0)
    assert code == 0 and found["good"] == len(al.recipes.ava(**files).train)


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_bench_times_the_main_job_on_a_bare_folder(run, folder, framework):
    options = ("--seconds", 0.1, "--workers", 0, "--batch-size", 8, "--framework", framework)
    code, found = run("bench", folder, *options)
    assert code == 0 and found["samples"] == pytest.approx(8 * found["batches"], rel=0.2)
    assert {"read", "decode", "resize and write", "RandomResizedCrop"} <= found["stages"].keys()


def test_parity_passes_a_config_and_fails_a_pipeline_with_state(run, folder, tmp_path):
    config = {
        "datasets": {
            "image_folder": {
                "root": str(folder),
                "processors": [{"type": "RandomResizedCrop", "params": {"size": 8}}],
            }
        },
        "loader": {"global_batch_size": 8},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    quick = ("--workers", 0, "--frameworks", "torch")
    code, found = run("parity", tmp_path / "config.yaml", *quick)
    assert code == 0 and "torch on 4 ranks" in found["checked"]
    name = script(
        tmp_path,
        """
        import numpy as np
        rng = np.random.default_rng()
        data = al.Loader(al.wrap(range(32), "x").map(lambda s: {"y": rng.random()}), 8)
        """,
    )
    code, found = run("parity", name, *quick)
    assert code == 1 and "'y'" in found["difference"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["check", "nowhere"], "does not exist"),
        (["check", "numpy:arrray"], "Did you mean 'array'"),
        (["preview", ".", "-o", "sheet.pdf"], ".png or an .html"),
        (["bench", ".", "--seconds", "0"], "--seconds"),
    ],
)
def test_what_cannot_run_exits_with_2_and_the_cause(run, arguments, cause):
    code, found = run(*arguments)
    assert code == 2 and cause in found["error"]


def test_preview_replays_the_step_of_a_loader(run, folder, tmp_path):
    name = script(
        tmp_path,
        f"""
        images = al.image_folder({str(folder)!r}).map(al.transforms.Resize((8, 8)))
        data = al.Loader(images, 2, shuffle=True, seed=3, rank=0, world_size=2)
        """,
    )
    code, found = run("preview", name, "--epoch", 2, "--step", 5, "-o", tmp_path / "sheet.png")
    loader = al.Loader(al.image_folder(folder).select("label"), 4, True, seed=3, num_workers=0)
    loader.set_epoch(2)
    shown = [int(row["title"].split()[3]) for row in found["rows"]]
    assert code == 0 and np.array_equal(shown, list(loader)[5]["index"])
    assert (tmp_path / "sheet.png").read_bytes()[:4] == b"\x89PNG"


def test_check_does_not_pass_what_it_has_not_read(run, folder, tmp_path):
    for text, remedy in (
        ("file,caption\ngone.jpg,A dog\n", "--image-column 'file'"),
        ("a.mp4 0\nb.mp4 1\n", "--kind videos"),
    ):
        (path := tmp_path / f"{len(text)}.csv").write_text(text)
        assert remedy in run("check", path)[1]["error"]
        code = run("check", path, "--kind", "table", "--workers", 0)[0]
        assert code == (0 if text.startswith("file") else 2)  # The list has no header.
    assert "no splits" in run("check", folder, "--split", "val")[1]["error"]


def test_errors_speak_of_flags_and_name_their_type(run, tmp_path):
    (tmp_path / "a.jpg").write_bytes(b"<html>")
    assert "--on-error replace" in run("bench", tmp_path, "--workers", 0)[1]["error"]
    assert run("check", script(tmp_path, "{}['x']"))[1]["error"] == "KeyError: 'x'"
    assert "pipeline.py:loader" in run("check", tmp_path / "pipeline.py")[1]["error"]


def test_a_folder_may_hold_videos_or_files_to_ignore(run, tmp_path):
    clips = write_kinetics(tmp_path, videos=2) / "clips"
    options = "--kind", "videos", "--workers", 0, "--ignore", "* 0.mp4"
    code, found = run("check", clips, *options)
    assert (code, found["good"]) == (0, 1)
