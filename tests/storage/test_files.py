"""Finding files, locking them, and the indexes that are cached for them."""

import errno
import fcntl
import os
import pickle
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from braceexpand import braceexpand

import anyloader as al
from anyloader import _storage as storage
from anyloader._core.errors import PipelineError
from anyloader._storage import files, index, locations, mapping
from tests.helpers import run_script


def touch(folder, names):
    for name in names.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ("t-00000-of-00003.x t-00002-of-00003.x", "t-00001-of-00003.x"),
        ("t-00000-of-00003.x t-00001-of-00003.x", "t-00002-of-00003.x"),
        ("t-00001-of-00003-ab12.x t-00002-of-00003-cd34.x", "t-00000-of-00003"),
        ("t-1_of_3.x t-3_of_3.x", "t-2_of_3.x"),
        ("a/00000.x a/00001.x b/00000.x b/00002.x", "00001.x"),
        ("part8.x part1.x part2.x", "part3.x, part4.x, part5.x, part6.x, part7.x"),
        ("0.x 2.x.gz", "1.x"),
        ("c.0500.x c.0501.x c.0503.x", "c.0502.x"),
    ],
)
def test_a_missing_numbered_file_is_refused(tmp_path, names, missing):
    touch(tmp_path, names)
    for given in (tmp_path, f"{tmp_path}/**/*.x*"):
        with pytest.raises(FileNotFoundError, match=f"lacks {missing}"):
            storage.expand(given, (".x", ".x.gz"))
    assert len(storage.expand([tmp_path / each for each in names.split()])) == len(names.split())


@pytest.mark.parametrize(
    "names",
    [
        "t-00001-of-00002.x t-00002-of-00002.x v-00000-of-00001.x",
        "0.x 1.x.gz 2.x",
        "8.x 9.x 10.x",
        "00500.x 00501.x",
        "2019.x 2020.x 2022.x",
        "2024-01-05.x 2024-01-08.x 2024-01-09.x",
        "n01440764.x n01440765.x n01443537.x",
        "000000.x 010000.x 020000.x",
        "part-00000-5e1f-c000.x part-00003-5e1f-c000.x",
    ],
)
def test_other_numbers_are_no_gap(tmp_path, names):
    touch(tmp_path, names)
    assert len(storage.expand(tmp_path, (".x", ".x.gz"))) == len(names.split())


def test_what_a_glob_leaves_out_is_no_gap(tmp_path):
    touch(tmp_path, " ".join(f"t-{n:02}-of-12.x {n:02}.y" for n in range(12)))
    assert len(storage.expand(f"{tmp_path}/t-0*.x")) == 10
    assert len(storage.expand(f"{tmp_path}/0[013].y")) == 3


def test_a_folder_is_listed_whole_and_once(tmp_path, monkeypatch):
    touch(tmp_path, "a/one.x a/.hidden.x .git/two.x")
    (tmp_path / "a/loop").symlink_to(tmp_path)
    assert storage.expand(tmp_path, (".x",)) == [f"{tmp_path}/a/one.x"]

    def scandir(path, original=os.scandir):
        if path.endswith("/a"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return original(path)

    with monkeypatch.context() as patch, pytest.raises(PermissionError):
        patch.setattr(os, "scandir", scandir)
        storage.expand(tmp_path, (".x",))


def test_braces_are_counted_as_they_expand():
    rng = random.Random(0)

    def pattern(depth):
        choices = ["a", "", "{3..11}", "{09..02..3}", "{-2..2}", "{b..e}"]
        if depth and rng.random() < 0.5:
            return f"{{{pattern(depth - 1)},{pattern(depth - 1)}}}{rng.choice(choices)}"
        return rng.choice(choices)

    for each in (pattern(3) for _ in range(100)):
        assert locations._count_names(each) == len(list(braceexpand(each))), each


def test_input_past_the_limits_is_refused_within_a_gigabyte(tmp_path):
    code = """
        import os, resource, sys, tarfile
        import anyloader as al

        def tar(name, kind, size):
            info = tarfile.TarInfo("a.bin")
            info.type, info.size = kind, size
            with open(path := f"{sys.argv[1]}/{name}.tar", "wb") as file:
                file.write(info.tobuf(tarfile.GNU_FORMAT))
                file.truncate(size + 10240)
            return path

        cases = [
            "/{0..999999999}.tar",
            "/{a,{0..1999}{0..1999}{0..1999}}.tar",
            tar("name", tarfile.GNUTYPE_LONGNAME, 2 << 30),
            tar("pax", tarfile.XHDTYPE, 2 << 30),
            tar("member", tarfile.REGTYPE, 2 << 30),
        ]
        open_shards = al.webdataset
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
        for case in cases:
            try:
                open_shards(case)[0]
            except ValueError as error:
                print(error)
    """
    said = run_script(code, tmp_path).splitlines()
    assert ["limit" in line for line in said] == [True] * 5, said


def test_without_flock_a_lock_still_excludes_and_outlives_no_holder(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def add_one(_):
        with files.file_lock(tmp_path / "lock"):
            before = total[0]
            time.sleep(0.005)
            total[0] = before + 1

    monkeypatch.setattr(fcntl, "flock", refuse)
    total = [0]
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(add_one, range(12)))
    monkeypatch.setattr(files, "LEASE_SECONDS", 0.05)
    (tmp_path / "lock.lease").touch()  # As a killed holder leaves it.
    add_one(None)
    assert (total, os.listdir(tmp_path)) == ([13], [])


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Opens an index of the numbers up to 1,000, and counts in `builds` how often it is built."""
    monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(index, "_WORTH_SECONDS", -1)
    monkeypatch.setattr(files, "TICK_SECONDS", -1)

    def build(depend_on):
        open_index.builds += 1
        return index.Index({"numbers": np.arange(1000)})

    def open_index(size=0):
        known = {"/data": storage.Stamp(0, 0, size)}
        return index.cached_index("test1", "key", build, known).arrays["numbers"]

    open_index.builds = 0
    return open_index


@pytest.mark.parametrize("checked_bytes", [1 << 20, 10])
def test_damage_to_an_index_of_any_size_is_noticed(cached, tmp_path, monkeypatch, checked_bytes):
    monkeypatch.setattr(mapping, "_ALWAYS_CHECKED_BYTES", checked_bytes)
    cached(), cached()
    assert cached.builds == 1
    (path,) = tmp_path.glob("cache/indexes/*/*.index")
    before = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == before:
        with open(path, "r+b") as file:
            file.seek(4000)
            file.write(b"\xff")
    assert cached().tolist() == list(range(1000))


def test_an_index_in_use_is_kept_and_no_other_file_is_taken_for_it(cached, tmp_path):
    view = cached()[::-3]
    function, arguments = pickle.loads(sent := pickle.dumps(mapping.reduce_view(view)))
    assert np.array_equal(function(*arguments), view)
    for size in range(1, 8):
        cached(size)
    kept = sorted(tmp_path.glob("cache/indexes/*/*.index"))
    assert (len(kept), str(kept[0])) == (5, arguments[0].path)
    kept[1].replace(kept[0])
    assert mapping.reduce_view(view) is None
    with pytest.raises(PipelineError, match="was changed or removed"):
        pickle.loads(sent)


def test_workers_map_an_index_and_get_no_copy_of_it(tmp_path):
    class Where:
        def __init__(self):
            index.write_index(tmp_path / "a.index", index.Index({"n": np.arange(10_000)}))
            self.numbers = index.read_index(tmp_path / "a.index").arrays["n"]

        def __len__(self):
            return 1

        def __getitem__(self, number):
            return {"mapped": mapping.reduce_view(self.numbers) is not None}

    with al.Loader(al.wrap(Where()), 1, num_workers=1) as loader:
        assert next(iter(loader))["mapped"].all()
