"""Shards and Parquet from servers on loopback, against an undisturbed run on local files."""

import asyncio
import errno
import json
import logging
import os
import pickle
import random
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import anyloader as al
from anyloader import _storage as storage
from anyloader._core.errors import PipelineError
from anyloader._orders.shard_local import ShardLocal
from anyloader._storage import disk_cache, remote, retries
from anyloader._storage.ahead import downloads
from anyloader._storage.locations import reveal
from anyloader._storage.stores import wait
from tests.helpers import assert_same, augmented
from tests.servers import KEYS, serve, serve_s3
from tests.sources.test_shard_index import run_index
from tests.tars import write_shards, write_tar

fsspec = pytest.importorskip("fsspec")
pytest.importorskip("aiohttp")

BLOCK = 16384
SHARDS = "{000..003}.tar"


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), [20, 1, 13, 14], padding=4000)[0].parent


@pytest.fixture(scope="module")
def expected(shards):
    return epoch(shards)


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """The folder of an empty cache of small blocks. Retries do not wait."""
    monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(remote, "BLOCK", BLOCK)
    monkeypatch.setattr(retries, "RETRY_PAUSES", (0,) * 6)
    yield tmp_path / "cache/data1/blocks"
    settle()


@pytest.fixture
def server(shards):
    with serve(shards) as running:
        yield running
        settle()


def settle():
    """Wait for the downloads that run ahead."""
    wait(asyncio.sleep(0))
    while remote._queued or downloads._running:
        time.sleep(0.001)


def epoch(shards, **options):
    data = shards if isinstance(shards, al.Dataset) else al.webdataset(shards)
    with al.Loader(augmented(data, 8), 8, True, **{"num_workers": 0, **options}) as loader:
        return list(loader)


def total(folder):
    return sum(each.stat().st_size for each in folder.iterdir() if "." not in each.name[:-4])


@pytest.mark.parametrize("name", [SHARDS, "", "*.tar"])
def test_urls_give_the_batches_of_the_files_and_are_downloaded_once(server, shards, expected, name):
    for _ in range(2):
        assert_same(epoch(f"{server.url}/{name}"), expected)
    assert total(shards) <= sum(server.sent) <= total(shards) + 8  # With the stamps.


@pytest.mark.parametrize("limit", ["", "0"])
def test_a_server_without_ranges_or_tags(shards, expected, monkeypatch, limit):
    monkeypatch.setenv("ANYLOADER_REMOTE_CACHE", limit)
    with serve(shards, ranges=False, tags=False) as server:
        assert_same(epoch(f"{server.url}/{SHARDS}"), expected)


def test_any_range_of_a_file_is_right(server, shards):
    whole, url, rng = (shards / "000.tar").read_bytes(), f"{server.url}/000.tar", random.Random(0)
    assert storage.read_file(url) == whole
    with storage.open_file(url) as file:
        for _ in range(100):
            start = rng.choice([rng.randrange(len(whole)), BLOCK, 2 * BLOCK - 1])
            size = min(rng.choice([0, 1, BLOCK, 3 * BLOCK + 1]), len(whole) - start)
            file.seek(start)
            assert file.read(size) == whole[start : start + size]
            assert storage.read_range(url, start, size, 0) == whole[start : start + size]
        assert (file.seek(-5, 2), file.read(), file.read(1)) == (len(whole) - 5, whole[-5:], b"")
    with pytest.raises(al.BadSampleError, match="ends before"):
        storage.read_range(url, len(whole) - 1, 2, 0)
    with pytest.raises(al.BadSampleError, match=r"no\.jpg: there is no such file"):
        storage.read_file(f"{server.url}/no.jpg")
    with pytest.raises(FileNotFoundError, match=r"004\.tar"):
        al.webdataset(f"{server.url}/{{000..004}}.tar")


@pytest.mark.parametrize("limit", ["", "0"])
def test_dropped_connections_and_503s_change_nothing(server, expected, monkeypatch, limit):
    monkeypatch.setenv("ANYLOADER_REMOTE_CACHE", limit)
    faults = {}

    def three_in_four(request):
        asked = request.path, request.headers["Range"]
        faults[asked] = count = faults.get(asked, -1) + 1
        return [503, "drop", "cut", None][count % 4]

    server.fault = three_in_four
    assert_same(epoch(f"{server.url}/{SHARDS}", on_error="replace"), expected)
    assert sum(faults.values()) > 80


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        (503, ConnectionError),
        ("drop", ConnectionError),
        (403, PermissionError),
        (404, PipelineError),
    ],
)
def test_a_lasting_fault_is_no_bad_sample_and_shows_no_credentials(
    server, expected, monkeypatch, tmp_path, caplog, fault, error
):
    caplog.set_level(logging.DEBUG)
    monkeypatch.setenv("ANYLOADER_REMOTE_CACHE", "0")
    secret = "SEC" + "RET"
    host = server.url.replace("//", f"//me:{secret}@")
    url = f"{host}/{SHARDS}?X-Amz-Signature={secret}&k={secret}"
    loader = al.Loader(augmented(al.webdataset(url), 8), 8, True, num_workers=0, on_error="mask")
    server.fault = lambda request: fault
    with pytest.raises(error, match=r"127\.0\.0\.1:\d+/00\d\.tar") as caught:
        next(iter(loader))
    assert not loader.failures
    shown = [
        traceback.format_exception(caught.value),
        caplog.text,
        loader.state_dict(),
        loader.data,
    ]
    stored = [(each, each.is_file() and each.read_bytes()) for each in tmp_path.rglob("*")]
    assert secret not in repr([shown, stored])


def test_credentials_reach_the_workers_and_new_ones_keep_the_cache(server, expected, monkeypatch):
    monkeypatch.setattr(remote, "BLOCK", 1 << 21)  # As in the workers.

    def check(request):
        allowed = request.headers["Authorization"] == "Basic bWU6cEBzcw=="
        return None if allowed and request.path.endswith(f"&sig=a%2F{token}") else 403

    server.fault, token = check, 1
    url = f"{server.url.replace('//', '//me:p%40ss@')}/{SHARDS}?sv=1&sig=a%2F"
    data = al.webdataset(f"{url}1")
    monkeypatch.setenv("ANYLOADER_REMOTE_CACHE", "0")
    assert_same(epoch(data, num_workers=1), expected)
    monkeypatch.delenv("ANYLOADER_REMOTE_CACHE")
    server.sent.clear()
    token = 2
    assert_same(epoch(f"{url}2"), expected)
    assert server.sent == [1] * 4


@pytest.mark.parametrize(
    "url",
    [
        *(f"http://127.0.0.1/get?{name}=@@" for name in ("id", "skip", "sku", "se", "pageToken")),
        *(f"http://127.0.0.1/get?{name}=@@" for name in ("token", "sig", "expires", "x-amz-id")),
        "http://127.0.0.1/get?sv=1&sig=a&skip=@@",
        "http://127.0.0.1/get?X-Amz-Signature=a&versionId=@@",
        "http://user@@:password@127.0.0.1/get",
    ],
)
def test_urls_that_differ_only_in_their_parameters_are_different_files(url):
    first, second = (storage.resolve(url.replace("@@", n)) for n in "12")
    assert first != second
    assert reveal(pickle.loads(pickle.dumps(first))) == url.replace("@@", "1")


@pytest.mark.parametrize(
    "signed",
    [
        "X-Amz-Date=@&X-Amz-Credential=@&X-Amz-Security-Token=@&X-Amz-Signature=@",
        "X-Goog-Date=@&X-Goog-Signature=@",
        "AWSAccessKeyId=@&Expires=@&Signature=@",
        "Policy=@&Signature=@&Key-Pair-Id=@",
        "sv=@&se=@&sp=r&skoid=@&sig=@",
    ],
)
def test_a_renewed_signature_names_the_same_file(signed):
    assert len({storage.resolve(f"http://127.0.0.1/a?{signed.replace('@', n)}") for n in "12"}) == 1


def test_a_key_inside_a_stores_url_is_refused():
    with pytest.raises(ValueError, match=r"^s3://data/a.tar has a key inside the URL"):
        al.webdataset("s3://key:sec/ret@data/a.tar")


def test_truncated_and_missing_cache_files_are_fetched_again(server, expected, cache):
    data = al.webdataset(f"{server.url}/{SHARDS}")
    for number, block in enumerate(sorted(cache.iterdir())):
        os.truncate(block, number * 300) if number % 3 else block.unlink()
    assert_same(epoch(data), expected)
    for block in cache.iterdir():  # As a power cut may leave them.
        block.write_bytes(bytes(block.stat().st_size))
    assert_same(epoch(data), expected)


def test_the_cache_keeps_to_its_limit(server, shards, expected, cache, monkeypatch):
    monkeypatch.setenv("ANYLOADER_REMOTE_CACHE", "100kB")
    data = al.webdataset(f"{server.url}/{SHARDS}")
    assert total(shards) > 400_000
    server.sent.clear()
    assert_same(epoch(data), expected)
    assert sum(server.sent) < 1.3 * total(shards)  # Bare ranges, and not a block for each sample.
    order = ShardLocal(2, 2, 8)
    assert_same(epoch(data, order=order), epoch(shards, order=order))
    settle()
    assert 50_000 < total(cache) <= 100_000
    monkeypatch.setenv("ANYLOADER_REMOTE_CACHE", "lots")
    with pytest.raises(PipelineError, match="must be a size"):
        epoch(data, on_error="replace")


@pytest.mark.parametrize("trouble", ["full", "unusable"])
def test_a_cache_disk_in_trouble_only_warns(server, expected, cache, monkeypatch, caplog, trouble):
    def full_after_five(*paths, replace=os.replace):
        if len(list(cache.glob("[!.]*[0-9]"))) >= 5:
            raise OSError(errno.ENOSPC, "No space left on device")
        replace(*paths)

    if trouble == "full":
        monkeypatch.setattr(os, "replace", full_after_five)
    else:
        cache.parent.parent.write_text("A file, where the folder should be.")
    assert_same(epoch(f"{server.url}/{SHARDS}", on_error="replace"), expected)
    assert "not being cached" in caplog.text
    assert not disk_cache.disk_cache().takes_more


def test_a_hosts_ranks_download_each_block_once(server, shards):
    url = f"{server.url}/000.tar"
    version, server.delay = storage.stamp(url), 0.02
    server.sent.clear()
    with ThreadPoolExecutor(4) as ranks:
        found = ranks.map(lambda _: remote.RemoteFile(url, version).read(0, version.size), range(4))
        assert set(found) == {(shards / "000.tar").read_bytes()}
    assert sum(server.sent) == version.size


def check_replacing(url, put, monkeypatch):
    """A file replaced by one of the same size is never served from the cache, or mixed up."""
    put("old")
    before = al.webdataset(url)
    assert before[0] == {"text": "old"}
    put("new")
    assert al.webdataset(url)[0] == {"text": "new"}
    monkeypatch.setenv("ANYLOADER_CACHE", os.environ["ANYLOADER_CACHE"] + " emptied")
    with pytest.raises(PipelineError, match=r"a\.tar was changed or removed"):
        before[0]


def test_a_replaced_file_is_noticed(tmp_path, monkeypatch):
    with serve(tmp_path) as server:
        put = lambda text: write_tar(tmp_path / "a.tar", {"a.txt": text})  # noqa: E731
        check_replacing(f"{server.url}/a.tar", put, monkeypatch)


def test_any_other_store_of_fsspec(shards, expected, tmp_path, monkeypatch):
    memory = fsspec.filesystem("memory")
    for path in shards.iterdir():
        memory.pipe(f"/set/{path.name}", path.read_bytes())
    assert_same(epoch("memory://set"), expected)

    def put(text):
        memory.pipe("/a.tar", write_tar(tmp_path / "a.tar", {"a.txt": text}).read_bytes())

    monkeypatch.setattr("anyloader._storage.stores._TRUSTED_SECONDS", 0)
    check_replacing("memory://a.tar", put, monkeypatch)
    with pytest.raises(PipelineError, match="no kind of URL"):
        al.webdataset("nonsense://a.tar")


def test_four_hosts_with_an_index_each_download_about_their_share(tmp_path, monkeypatch):
    folder = write_shards(tmp_path / "data", [150, 90, 200, 40], False, padding=2000)[0].parent
    run_index(folder)
    order = ShardLocal(lanes=8, streams=16, run_length=60)
    seen = []
    with serve(folder) as server:
        for host in range(4):
            monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / f"host{host}"))
            monkeypatch.setenv("ANYLOADER_REMOTE_CACHE", "2MB")  # Less than the data.
            server.sent.clear()
            data = al.webdataset(f"{server.url}/{SHARDS}")
            assert sum(server.sent) < 0.05 * total(folder)
            server.sent.clear()
            loader = al.Loader(data, 8, True, order=order, rank=host, world_size=4, num_workers=0)
            seen += [n for batch in loader for n in batch["label"].tolist()]
            settle()
            assert sum(server.sent) < 1.3 * total(folder) / 4
    assert sorted(seen) == list(range(480))


def test_parquet(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    rng = np.random.default_rng(0)
    for n in range(2):
        columns = {
            "id": np.arange(300) + 300 * n,
            "text": [rng.bytes(99).hex() for _ in range(300)],
        }
        pq.write_table(pa.table(columns), tmp_path / f"{n}.parquet", row_group_size=70)
    with serve(tmp_path) as server:
        faults = iter([None, 503, None, "drop", None, "cut"] * 3)
        server.fault = lambda request: next(faults, None)
        here, there = (
            list(al.Loader(al.table(f"{each}/{{0..1}}.parquet"), 100, True, num_workers=0))
            for each in (tmp_path, server.url)
        )
    assert_same(there, here)


def test_s3(shards, expected, tmp_path, monkeypatch, capsys):
    pytest.importorskip("s3fs")
    (tmp_path / "store").mkdir()
    with serve_s3(tmp_path / "store") as endpoint:
        settings = {"AWS_ENDPOINT_URL": endpoint, "AWS_DEFAULT_REGION": "us-east-1", **KEYS}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        s3 = fsspec.filesystem("s3", endpoint_url=endpoint, skip_instance_cache=True)
        s3.mkdir("data")
        s3.pipe({f"data/set/{path.name}": path.read_bytes() for path in shards.iterdir()})
        monkeypatch.setattr(remote, "BLOCK", 1 << 16)
        assert_same(epoch("s3://data/set"), expected)
        names = storage.expand("s3://data/set/*.tar")
        assert names == storage.expand(f"s3://data/set/{SHARDS}", (".tar",))
        monkeypatch.setattr(remote, "_WORTH_LISTING", 2)
        assert storage.stamps(names) == [storage.stamp(each) for each in names]
        run_index("s3://data/set/", "--json")
        assert json.loads(capsys.readouterr().out)["index"] == "s3://data/set/anyloader.index"
        with monkeypatch.context() as patch:
            patch.setenv("ANYLOADER_CACHE", str(tmp_path / "another host"))
            patch.setattr("anyloader._sources.tar.scanning.scan_shard", None)
            assert_same(epoch(f"s3://data/set/{SHARDS}", num_workers=1), expected)
        with pytest.raises(FileNotFoundError, match=r"s3://data/no\.tar"):
            al.webdataset("s3://data/no.tar")

        def put(text):
            s3.pipe("data/a.tar", write_tar(tmp_path / "a.tar", {"a.txt": text}).read_bytes())

        check_replacing("s3://data/a.tar", put, monkeypatch)
