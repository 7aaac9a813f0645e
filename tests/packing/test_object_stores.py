"""Packing to S3 and to Google Cloud Storage, each served on loopback."""

import json
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import anyloader as al
from anyloader._cli import main
from anyloader._packing import chunks, shard_files, shards
from anyloader._storage import schemes
from anyloader._storage.folders import folder_at
from tests.helpers import assert_same, numbers
from tests.packing.google_bucket import WritableGoogle
from tests.packing.helpers import files, pack
from tests.servers import KEYS, serve, serve_s3

fsspec = pytest.importorskip("fsspec")
pytestmark = pytest.mark.filterwarnings("ignore:jpegtran was not found")


@pytest.fixture(scope="module", autouse=True)
def buckets(tmp_path_factory):
    variables = {
        **KEYS,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        "NO_GCE_CHECK": "true",
        "no_proxy": "127.0.0.1",
    }
    with (
        serve_s3(tmp_path_factory.mktemp("s3")) as s3,
        serve(tmp_path_factory.mktemp("gs"), handler=WritableGoogle) as google,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in variables.items():
            patch.setenv(name, value)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": s3})
        anonymous = {"endpoint_url": google.url, "token": "anon", "project": "none"}
        patch.setitem(fsspec.config.conf, "gs", anonymous)
        patch.setattr(chunks, "_CHUNK_SAMPLES", 10)
        store("s3://").mkdir("bucket")
        yield
    schemes._store.cache_clear()


def store(url):
    return schemes.store_of(url).fs


def objects(url):
    return {name.rpartition("/")[2]: store(url).cat_file(name) for name in store(url).find(url)}


def changed(change):
    return numbers(40).map(lambda sample: {"x": change(int(sample["x"]))})


def failing_at(bad, sign=1):
    return changed(lambda x: 1 // 0 if x == bad else sign * x)


@pytest.mark.parametrize("dest", ["s3://bucket/life", "gs://bucket/life/"])
def test_a_pack_in_a_store_lives_as_a_local_one_does(dest, tmp_path):
    def versions():
        return {name: schemes.store_of(dest).fs.ukey(name) for name in store(dest).find(dest)}

    with pytest.raises(al.BadSampleError):
        pack(failing_at(35), dest, shard_bytes=1)
    with pytest.raises(ValueError, match="only 30 of 40"):
        al.webdataset(dest)
    first = {name: version for name, version in versions().items() if name.endswith(".tar")}
    assert pack(failing_at(None), dest, shard_bytes=1)[39] == {"x": 39}
    pack(failing_at(None), tmp_path / "plain", shard_bytes=1)
    assert objects(dest) == files(tmp_path / "plain")
    assert len(first) == 3 and first.items() < (finished := versions()).items()
    pack(failing_at(None), dest)
    assert versions() == finished

    store(dest).pipe_file(f"{dest.rstrip('/')}/README", b"mine")
    with pytest.raises(al.BadSampleError):
        pack(failing_at(35, sign=-1), dest)
    assert al.webdataset(dest)[39] == {"x": 39}
    assert pack(failing_at(None, sign=-1), dest)[39] == {"x": -39}
    pack(failing_at(None, sign=-1), tmp_path / "negated")
    assert objects(dest) == files(tmp_path / "negated") | {"README": b"mine"}


def test_nothing_of_the_users_is_touched():
    mine = {"tars/shard-000000.tar": b"1", "deep/a/b": b"2", "file": b"3", "train-notes": b"4"}
    store("s3://").pipe({f"bucket/mine/{name}": content for name, content in mine.items()})
    store("s3://").call_s3("put_object", Bucket="bucket", Key="mine/train/")  # As a console does.
    for name, cause in [("tars", "not empty"), ("deep", "not empty"), ("file", "is a file")]:
        with pytest.raises(FileExistsError, match=cause):
            pack(numbers(3), f"s3://bucket/mine/{name}")
    packed = pack(numbers(3), "s3://bucket/mine/train")
    with pytest.raises(FileExistsError, match="another pack"):
        pack(numbers(4), "s3://bucket/mine/train")
    with pytest.raises(ValueError, match="is what the dataset reads"):
        pack(packed.rename(x="y"), "s3a://bucket/mine/train/")
    assert {name: store("s3://").cat_file(f"bucket/mine/{name}") for name in mine} == mine
    with pytest.raises(FileNotFoundError, match="create the bucket"):
        pack(numbers(3), "s3://misspelt/train")
    with pytest.raises(ValueError, match="only for reading"):
        pack(numbers(3), "http://127.0.0.1:1/train")


def test_one_process_writes_at_a_time_and_a_killed_ones_lock_lapses(monkeypatch, caplog):
    monkeypatch.setattr("anyloader._storage.files.LEASE_SECONDS", 0.4)
    folder, released = folder_at("s3://bucket/locked"), threading.Event()

    def after_release(sample):
        assert released.is_set()
        return sample

    with ThreadPoolExecutor(1) as pool:
        with folder.locked():
            waiting = pool.submit(pack, numbers(3).map(after_release), folder.location)
            threading.Event().wait(0.8)
            released.set()
        assert len(waiting.result()) == 3 and "is locked" in caplog.text
    store("s3://").pipe_file("bucket/killed/.lock.owner", b"a process that was killed")
    pack(numbers(3), "s3://bucket/killed")
    assert objects("s3://bucket/killed") == objects(folder.location)
    store("s3://").pipe_file("bucket/empty/.lock.owner", b"")
    with folder_at("s3://bucket/empty").locked() as token:
        assert objects("s3://bucket/empty")[".lock.owner"].startswith(token.encode())


@pytest.mark.parametrize(
    ("removed", "cause"), [("shard-000000.tar", "now missing"), (".lock.owner", "taken over")]
)
def test_a_pack_that_is_disturbed_is_not_marked_as_finished(removed, cause):
    dest = f"s3://bucket/disturbed{removed}-pack"
    with pytest.raises(al.PipelineError, match=cause):
        data = changed(lambda x: (x == 35 and folder_at(dest).remove(removed)) or x)
        pack(data, dest, shard_bytes=1)
    assert not json.loads(objects(dest)["anyloader-pack.json"])["complete"]
    assert pack(changed(int), dest, shard_bytes=1).column("x").tolist() == list(range(40))


def test_workers_upload_whole_shards_from_the_command_line(photos, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(chunks, "_CHUNK_SAMPLES", 2)
    monkeypatch.setattr(shards, "_EXACT_SHARDS", 1)
    pack(al.image_folder(photos), tmp_path, shard_bytes=1 << 18)
    written_here, write = [], shard_files.ShardFiles.write

    def watched(self, number, made):
        written_here.append(number)
        return write(self, number, made)

    monkeypatch.setattr(shard_files.ShardFiles, "write", watched)
    command = ["pack", str(photos), "s3://bucket/photos", "--shard-mb", "0.25", "--json"]
    assert main([*command, "--workers", "1"]) == 0
    found = json.loads(capsys.readouterr().out)
    assert (found["samples"], written_here) == (18, [0]) and found["shards"] > 3
    assert objects("s3://bucket/photos") == files(tmp_path)
    assert_same(al.webdataset("s3://bucket/photos")[17], al.image_folder(photos)[17])
    assert main([*command, "--raw"]) == 2 and "another pack" in capsys.readouterr().err
