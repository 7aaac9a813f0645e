"""The states, packs and portable index that users stored with the release still open.

The release made the expected values: see `make.py`. If a test here fails, mend the code.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from tests.helpers import assert_same
from tests.released.cases import CASES, PACKS, TRANSFORMS, batches_of, describe, open_loader

SAVED = json.loads(Path(__file__).with_name("states.json").read_text())


@pytest.fixture(autouse=True)
def beside_the_files(released, monkeypatch):
    monkeypatch.chdir(released / "data")


def assert_resumes(data, saved, **options):
    with open_loader(data, **options) as loader:
        loader.load_state_dict(saved["state"])
        found = describe(batches_of(loader))
    assert found["rows"] == saved["rows"]
    # A source may have gained fields since.
    assert {name: found["fields"].get(name) for name in saved["fields"]} == saved["fields"]


@pytest.mark.parametrize("name", SAVED)
def test_a_saved_state_leads_to_the_same_batches(name):
    assert_resumes(CASES[name](), SAVED[name])


def test_every_case_has_a_saved_state():
    assert list(CASES) == list(SAVED)


def test_workers_give_the_same_batches():
    assert_resumes(CASES["main_job"](), SAVED["main_job"], num_workers=1)


@pytest.mark.parametrize(
    ("saved", "other"),
    [
        ("folder", "folder_with_odd_names"),
        ("csv", "csv_quoted"),
        ("folder", "seeded"),
        ("folder", "plain"),
        ("mix", "mix_weighted"),
    ],
)
def test_the_state_of_another_run_is_refused(saved, other):
    with pytest.raises(ValueError, match="state"):
        open_loader(CASES[other]()).load_state_dict(SAVED[saved]["state"])


@pytest.mark.parametrize("folder", PACKS)
def test_a_pack_holds_all_of_its_source(folder):
    case, source, _ = PACKS[folder]
    source, packed = source(), al.webdataset(f"packs/{folder}")
    assert len(packed) == len(source)
    for row in range(len(source)):
        assert_same(packed[row], source[row])
    # The state knows the pack as its source, so a run can move between them.
    open_loader(source).load_state_dict(SAVED[case]["state"])


@pytest.mark.parametrize("folder", PACKS)
def test_packing_again_returns_the_pack_unchanged(folder, tmp_path):
    _, source, options = PACKS[folder]
    copy = shutil.copytree(f"packs/{folder}", tmp_path / "copy")
    before = {path: path.read_bytes() for path in copy.iterdir()}
    assert len(al.pack(source(), copy, num_workers=0, **options)) == len(source())
    assert {path: path.read_bytes() for path in copy.iterdir()} == before


def test_a_pack_keeps_its_class_names():
    assert al.webdataset("packs/photos").classes == ["ant", "bee", "cat"]


@pytest.mark.filterwarnings("error")
def test_the_portable_index_is_used_in_place_of_a_scan(tmp_path):
    """The shard's first header is wiped, which a scan would trip over."""
    folder = shutil.copytree("indexed", tmp_path / "copy")
    with open(folder / "0.tar", "r+b") as shard:
        shard.write(b"?" * 512)
    data, whole = al.webdataset(folder), al.webdataset("shards")
    assert len(data) == len(whole) == 11
    for row in range(1, 11):
        assert_same(data[row], whole[row])


@pytest.mark.parametrize("name", [name for name in TRANSFORMS if name != "evaluation"])
def test_augmentation_follows_the_seed(name):
    """The rows are not shuffled, so only the draws can differ."""
    first, again, other = (
        describe(batches_of(open_loader(CASES[name](), shuffle=False, seed=seed)))
        for seed in (1, 1, 2)
    )
    assert first == again
    assert first["rows"] == other["rows"] and first["fields"] != other["fields"]


def test_the_next_seed_does_not_repeat_the_next_epoch():
    data = al.image_folder("photos").map(T.RandomResizedCrop(12))
    later = open_loader(data, shuffle=False, seed=0).batch_at(0, epoch=1)
    other = open_loader(data, shuffle=False, seed=1).batch_at(0, epoch=0)
    assert not np.array_equal(later["image"], other["image"])
