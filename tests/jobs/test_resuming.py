"""After a failure, each job does only what is left, and never uses a result that is stale."""

import os
import shutil
import signal
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import anyloader as al
from anyloader import transforms as T
from anyloader._cli import main
from anyloader._dataset.reader import SampleReader
from anyloader._inspection.check import check
from anyloader._jobs import job
from anyloader._orders.image_sizes import _JpegHeaders, image_sizes
from anyloader._orders.token_counts import _Counting, token_counts
from anyloader._packing import indexing
from anyloader._storage.disk_cache import disk_cache
from tests.helpers import encode, numbers, picture, start_script
from tests.jobs.helpers import SIZE, put
from tests.packing.helpers import files
from tests.servers import serve
from tests.tars import write_shards

pytestmark = pytest.mark.usefixtures("short_runs")

FAILING = 90
LEAST = 3


@contextmanager
def loads(failing=None):
    """The indices that are loaded in the block, which ends at the `failing` one as by Ctrl-C."""
    loaded, load = set(), SampleReader.load

    def watched(self, index, *arguments):
        if index == failing:
            raise KeyboardInterrupt
        loaded.add(index)
        return load(self, index, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SampleReader, "load", watched)
        if failing is None:
            yield loaded
        else:
            with pytest.raises(KeyboardInterrupt):
                yield loaded


@contextmanager
def runs(work, monkeypatch, failing=None):
    """As `loads`, for the rows of a job that loads no samples."""
    done, do = set(), work.do

    def watched(self, rows, heartbeat):
        if failing in rows:
            raise KeyboardInterrupt
        done.update(rows)
        return do(self, rows, heartbeat)

    with monkeypatch.context() as patch:
        patch.setattr(work, "do", watched)
        with nullcontext() if failing is None else pytest.raises(KeyboardInterrupt):
            yield done


def saved():
    return sorted(Path(disk_cache().root).glob("runs1/*/*"))


def heights(data):
    return data.map(lambda image: len(image), field="image")


def indices(data, order):
    return [batch["index"].tolist() for batch in al.Loader(data, 4, order=order, workers=0)]


def as_tokens(data):
    return data.map(lambda sample: {"tokens": np.ones(len(sample["image"]), int)})


JOBS = {
    "check": lambda data: check(data, 0).as_dict(),
    "column": lambda data: heights(data).column("image", workers=0).tolist(),
    "filter": lambda data: data.filter(
        lambda s: len(s["image"]) > 6, workers=0
    ).source.rows.tolist(),
    "sizes": lambda data: image_sizes(data, None, job.IfWorthIt(0)).tolist(),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_job_does_what_is_left_and_what_has_changed(name, photos, monkeypatch):
    with loads(FAILING):
        JOBS[name](al.image_folder(photos))
    assert saved()
    put(photos / "042.png", 9)
    with loads() as loaded:
        resumed = JOBS[name](al.image_folder(photos))
    assert {42, *range(FAILING, SIZE)} <= loaded and not loaded & set(range(10, 30))
    assert not saved()
    monkeypatch.setenv("ANYLOADER_CACHE", str(photos.parent / "empty"))
    assert resumed == JOBS[name](al.image_folder(photos))


def test_lengths_are_measured_on_the_loaders_workers_and_resume(photos, monkeypatch):
    monkeypatch.setattr("anyloader._orders.packed._PROBES", 1)
    data, order = as_tokens(al.image_folder(photos)), al.PackedSequences(20)
    monkeypatch.setattr("anyloader._workers.parallel.Pool", None)  # workers=0 must start none.
    with loads(FAILING):
        len(al.Loader(data, 4, order=order, workers=0))
    with loads() as loaded:
        len(al.Loader(data, 4, order=order, workers=0))
    assert set(range(FAILING, SIZE)) <= loaded and len(loaded) < 25
    with loads(FAILING):
        indices(data, order)
    given = al.PackedSequences(20, sizes=[4 + n % 7 for n in range(SIZE)])
    assert indices(data, order) == indices(data, given)


def test_a_check_reports_the_files_as_they_are_now(photos, tmp_path):
    # The table leaves out the endings, so sample 40 has no file whose stamp could change.
    (table := tmp_path / "rows.csv").write_text(
        "image\n" + "".join(f"n{n:03}\n" for n in range(SIZE))
    )
    os.utime(table, (1e9, 1e9))
    for path in sorted(photos.iterdir()):
        path.rename(photos / f"n{path.name}")
    (photos / "n040.png").unlink()
    for name in ("n003.png", "n041.png"):
        put(photos / name, None)
    with loads(FAILING):
        check(al.table(table, photos), 0)
    put(photos / "n040.png", 5)
    with loads() as loaded:
        report = check(al.table(table, photos), 0).as_dict()
    assert [each["index"] for each in report["bad"]] == [3, 41] and 10 not in loaded
    assert report == check(al.table(table, photos), 0).as_dict()
    with loads(FAILING):
        check(al.table(table, photos), 0)
    put(photos / "n003.png", 5)
    put(photos / "n050.png", None)
    assert [each["index"] for each in check(al.table(table, photos), 0).bad] == [41, 50]


def test_a_sample_that_was_mended_is_not_saved_without_its_file(photos, tmp_path, monkeypatch):
    monkeypatch.setattr("anyloader._jobs.saved_runs._SECONDS_BETWEEN_WRITES", 999)
    monkeypatch.setattr("anyloader._inspection.check._Checking.fewest_rows", 8)
    names = "".join(f"n{n:03}\n" for n in range(SIZE))
    (table := tmp_path / "rows.csv").write_text(f"image\n{names}")
    os.utime(table, (1e9, 1e9))
    for path in sorted(photos.iterdir()):
        path.rename(photos / f"n{path.name}")
    (photos / "n040.png").unlink()
    for mended in ([], ["n040.png", "n010.png"]):
        for name in mended:
            put(photos / name, 5)
        with loads(FAILING):
            check(al.table(table, photos), 0)
    put(photos / "n040.png", None)
    assert [each["index"] for each in check(al.table(table, photos), 0).bad] == [40]


def test_remote_files_are_checked_again_and_no_secret_is_saved(photos):
    (table := photos / "rows.csv").write_text(
        "image\n" + "".join(f"{n:03}.png\n" for n in range(SIZE))
    )
    os.utime(table, (1e9, 1e9))
    with serve(photos) as server:
        data = al.table(table, server.url.replace("//", "//me:secret@"))
        with loads(FAILING):
            check(data, 0)
        (photos / "042.png").write_bytes(b"damaged")
        assert not any(b"secret" in path.read_bytes() for path in saved())
        with loads() as loaded:
            assert [each["index"] for each in check(data, 0).bad] == [42] and 10 not in loaded


def test_a_file_that_was_only_just_written_is_read_again(photos):
    (photos / "042.png").touch()
    with loads(FAILING):
        JOBS["filter"](al.image_folder(photos))
    with loads() as loaded:
        JOBS["filter"](al.image_folder(photos))
    assert 42 in loaded and 20 not in loaded and 70 not in loaded


def test_a_filter_starts_over_unless_all_that_it_uses_is_known(tmp_path, monkeypatch):
    def rows(function, **options):
        return numbers(SIZE).filter(function, workers=0, **options).column("x").tolist()

    def interrupt(function, **options):
        with loads(FAILING):
            rows(function, **options)

    def by_global(sample):
        return sample["x"] < LEAST

    def by_file(sample):
        return sample["x"] < int((tmp_path / "least").read_text())

    interrupt(by_global)
    monkeypatch.setitem(globals(), "LEAST", 20)
    assert rows(by_global) == list(range(20))
    (tmp_path / "least").write_text("10")
    interrupt(by_file)
    interrupt(by_file, version="ten")
    with loads() as loaded:
        assert rows(by_file, version="ten") == list(range(10)) and 20 not in loaded
    interrupt(by_file, version="ten")
    (tmp_path / "least").write_text("30")
    assert rows(by_file) == rows(by_file, version="thirty") == list(range(30))

    def first_of_its_kind():
        seen = set()
        return lambda sample: (
            int(sample["x"]) % 5 not in seen and not seen.add(int(sample["x"]) % 5)
        )

    interrupt(first_of_its_kind())
    assert rows(first_of_its_kind()) == [0, 1, 2, 3, 4]

    def only_from(start, function):
        return lambda sample: sample["x"] >= start and function(sample)

    for work_for_a_key in (0, 1e9):
        monkeypatch.setattr(job, "_WORK_FOR_A_KEY", work_for_a_key)
        interrupt(only_from(50, first_of_its_kind()))
        assert rows(only_from(50, first_of_its_kind())) == [50, 51, 52, 53, 54]


def test_a_filters_version_does_not_vouch_for_the_data(tmp_path):
    class Stored:
        def __len__(self):
            return SIZE

        def __getitem__(self, index):
            return {"x": index * int((tmp_path / "sign").read_text())}

    def negative():
        return al.wrap(Stored()).filter(lambda sample: sample["x"] < 0, workers=0, version="1")

    (tmp_path / "sign").write_text("1")
    with loads(FAILING):
        negative()
    (tmp_path / "sign").write_text("-1")
    assert len(negative()) == SIZE - 1


def test_values_that_cannot_be_saved_do_not_stop_a_job(monkeypatch):
    monkeypatch.setattr("anyloader._jobs.saved_runs._SECONDS_BETWEEN_WRITES", 0)
    data = numbers(20).map(lambda sample: {"x": {"a": 1}.keys()})
    assert len(data.column("x", workers=0)) == 20


def test_the_scan_of_jpeg_headers_resumes(tmp_path, monkeypatch):
    def write(n, height):
        (path := tmp_path / f"jpegs/{n:02}.jpg").write_bytes(encode(picture(height, 6)))
        os.utime(path, (1e9, 1e9))

    def sizes():
        return image_sizes(al.image_folder(tmp_path / "jpegs"), None, job.IfWorthIt(0))

    (tmp_path / "jpegs").mkdir()
    for n in range(40):
        write(n, 4 + n)
    with runs(_JpegHeaders, monkeypatch, 30):
        sizes()
    write(20, 99)
    with runs(_JpegHeaders, monkeypatch) as done:
        assert sizes()[:, 0].tolist() == [99 if n == 20 else 4 + n for n in range(40)]
    assert {20, *range(30, 40)} <= done and 10 not in done


def test_the_count_of_tokens_resumes(tmp_path, monkeypatch):
    monkeypatch.setattr("anyloader._orders.token_counts._TEXTS_AT_ONCE", 4)
    monkeypatch.setattr(_Counting, "fewest_rows", 4)
    tokenizer = Tokenizer(models.WordLevel({"[PAD]": 0, "a": 1}, "[PAD]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(path := str(tmp_path / "tokenizer.json"))

    def counts(lengths):
        data = al.from_arrays({"text": ["a " * n for n in lengths]}).map(T.Tokenize(path, 64))
        return token_counts(data, None, job.IfWorthIt(0))[0].tolist()

    with runs(_Counting, monkeypatch, 30):
        counts(lengths := list(range(1, 41)))
    assert counts(lengths[::-1]) == lengths[::-1]
    with runs(_Counting, monkeypatch) as done:
        assert counts(lengths) == lengths
    assert 30 in done and 10 not in done


def test_saved_runs_that_are_damaged_lost_or_foreign_are_done_again(photos, monkeypatch):
    monkeypatch.setattr("anyloader._jobs.saved_runs._SECONDS_BETWEEN_WRITES", 0)
    expected = JOBS["column"](data := al.image_folder(photos))
    with loads(FAILING):
        JOBS["column"](data)
    first, *_, damaged, foreign, _ = entries = saved()
    first.unlink()
    damaged.write_bytes(b"\0" + damaged.read_bytes()[1:])
    name = str(foreign.relative_to(disk_cache().root))
    disk_cache().write(name, b"cos\nmkdir\n(V%b\ntR." % bytes(photos / "made"))
    before = (counter := Path(disk_cache().root, "used")).read_bytes()
    with loads() as loaded:
        assert JOBS["column"](data) == expected
    assert {int(each.name) for each in (first, damaged, foreign)} <= loaded
    assert int(entries[5].name) not in loaded and not (photos / "made").exists()
    assert counter.read_bytes() < before  # Their room in the cache's budget is free again.


def test_runs_of_another_version_are_not_used(photos, monkeypatch):
    with loads(FAILING):
        JOBS["check"](al.image_folder(photos))
    monkeypatch.setattr("anyloader._jobs.saved_runs._software", lambda: {"pillow": "99"})
    with loads() as loaded:
        JOBS["check"](al.image_folder(photos))
    assert len(loaded) == SIZE


def test_a_killed_job_is_resumed_by_another_process(tmp_path):
    code = """
        import os, sys, anyloader as al
        from anyloader._dataset.reader import SampleReader
        from anyloader._jobs import job, saved_runs
        job._MOST_ROWS, job._WORK_FOR_A_KEY, saved_runs._SECONDS_BETWEEN_WRITES = 8, 0, 0
        load, loaded = SampleReader.load, []
        def watched(self, index, *arguments):
            loaded.append(index)
            if index == int(sys.argv[2]):
                os.kill(os.getpid(), 9)
            return load(self, index, *arguments)
        SampleReader.load = watched
        WORDS = {"1", "33", "95"}
        data = al.webdataset(sys.argv[1]).filter(lambda s: s["text"].split()[1] in WORDS, workers=0)
        print(min(loaded) > 80, data.source.rows.tolist())
    """
    write_shards(tmp_path / "tars", [50, 50], images=False)
    for failing, status, out in ((FAILING, -signal.SIGKILL, ""), (-1, 0, "True [1, 33, 95]\n")):
        with start_script(code, tmp_path / "tars", failing) as process:
            assert (process.communicate(timeout=240)[0], process.returncode) == (out, status)


@pytest.fixture
def scanned(monkeypatch):
    """The names of the shards that are scanned."""
    names, scan = [], indexing.scan_shard

    def watched(location, *arguments):
        names.append(Path(location).stem)
        return scan(location, *arguments)

    monkeypatch.setattr(indexing, "scan_shard", watched)
    return names


def test_an_index_scans_only_the_shards_that_are_left_or_changed(tmp_path, scanned, monkeypatch):
    monkeypatch.setattr(job, "_MOST_ROWS", 1)
    paths = write_shards(tmp_path / "tars", [2] * 5, images=False)
    paths[3].write_bytes(b"no tar")
    assert main(["index", str(tmp_path / "tars")]) == 2
    for number, other in zip((1, 3), write_shards(tmp_path / "other", [3, 4], False), strict=True):
        shutil.copy2(other, paths[number])
    scanned.clear()
    assert main(["index", str(tmp_path / "tars")]) == 0
    assert scanned == ["001", "003", "004"] and not saved()
    assert main(["index", str(tmp_path / "tars"), "-o", str(tmp_path / "anew.index")]) == 0
    assert (tmp_path / "anew.index").read_bytes() == files(tmp_path / "tars")["anyloader.index"]


def test_a_pack_reads_neither_its_finished_shards_nor_their_samples(photos, scanned, monkeypatch):
    monkeypatch.setattr("anyloader._packing.chunks._CHUNK_SAMPLES", 10)

    def pack(name):
        al.pack(al.image_folder(photos), photos.parent / name, shard_bytes=1, workers=0)
        return files(photos.parent / name)

    with loads(FAILING):
        pack("resumed")
    put(photos / "072.png", 9)
    with loads() as loaded:
        resumed = pack("resumed")
    assert loaded == {0, *range(70, SIZE)} and not saved()
    assert scanned == ["shard-000000"]  # The first row of a job shows how long it will take.
    assert resumed == pack("whole")


def test_a_long_job_that_cannot_resume_says_so_once(monkeypatch, caplog):
    def printing(sample):
        print(sample["x"], flush=True)
        return True

    numbers(SIZE).filter(lambda sample: os.path.exists("."), workers=0)
    monkeypatch.setattr(job, "_LONG_SECONDS", -1)
    numbers(SIZE).filter(printing, workers=0)
    assert not caplog.text
    numbers(SIZE).filter(lambda sample: os.path.exists("."), workers=0)
    assert caplog.text.count("Filtering will start over") == 1 and "exists" in caplog.text


def test_an_error_says_that_the_job_will_go_on_only_if_it_will():
    def fails_late(sample):
        return 1 // (int(sample["x"]) - FAILING)

    with pytest.raises(ZeroDivisionError, match="go on from where it stopped"):
        numbers(SIZE).filter(fails_late, workers=0)
    with pytest.raises(ZeroDivisionError) as raised:
        numbers(SIZE).filter(lambda sample: os.path.exists(".") and fails_late(sample), workers=0)
    assert "go on" not in str(raised.value.__notes__)
