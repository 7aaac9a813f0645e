"""Each kind of store, on a mock on loopback. No credentials are looked up."""

import gzip
import os
import threading
from collections import Counter
from contextlib import contextmanager

import pytest

import anyloader as al
from anyloader import _storage as storage
from anyloader._core.errors import PipelineError
from anyloader._storage import remote, retries, schemes
from tests.helpers import assert_same
from tests.servers import KEYS, Handler, serve
from tests.storage import mock_stores
from tests.storage.test_remote import check_replacing, settle
from tests.tars import jpeg, write_shards, write_tar

fsspec = pytest.importorskip("fsspec")

SHARDS = "{000..001}.tar"
STORES = {
    "http": (Handler, "{url}"),
    "s3": (mock_stores.S3, "s3://bucket"),
    "gs": (mock_stores.Google, "gs://bucket"),
    "hf": (mock_stores.Hub, "hf://datasets/me/set"),
}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Starts a store of some kind with two shards, and gives the server and the shards' folder."""
    write_shards(tmp_path / "data", [3, 2], images=False, padding=4000)

    @contextmanager
    def start(kind, **options):
        handler, folder = STORES[kind]
        with serve(tmp_path / "data", **{"handler": handler, **options}) as server:
            variables = {
                **KEYS,
                "ANYLOADER_CACHE": str(tmp_path / "cache"),
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
                "NO_GCE_CHECK": "true",
                "HF_HUB_DISABLE_XET": "1",
                "no_proxy": "127.0.0.1",
            }
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            settings = {
                "s3": {"endpoint_url": server.url},
                "gs": {"endpoint_url": server.url, "token": "anon", "project": "none"},
                "hf": {"endpoint": server.url, "token": False},
            }
            for scheme, each in settings.items():
                monkeypatch.setitem(fsspec.config.conf, scheme, each)
            monkeypatch.setattr(retries, "RETRY_PAUSES", (0,) * 6)
            schemes._store.cache_clear()
            yield server, folder.format(url=server.url)
            settle()
        schemes._store.cache_clear()

    return start


def labels(data, **options):
    with al.Loader(data, 5, **{"num_workers": 0, **options}) as loader:
        return next(iter(loader))["label"].tolist()


@pytest.mark.parametrize("kind", STORES)
@pytest.mark.parametrize("limit", ["", "0"])
def test_an_outage_is_retried_once_over_and_not_by_each_layer(store, monkeypatch, kind, limit):
    with store(kind) as (server, folder):
        data = al.webdataset(f"{folder}/{SHARDS}")
        assert labels(data) == [0, 1, 2, 3, 4]
        monkeypatch.setenv("ANYLOADER_CACHE", os.environ["ANYLOADER_CACHE"] + " emptied")
        monkeypatch.setenv("ANYLOADER_CACHE_SIZE", limit)
        asked = Counter()
        server.fault = lambda it: asked.update([(it.path, it.headers["Range"])]) or 503
        with pytest.raises(ConnectionError, match="answered 503"):
            labels(data, on_error="replace")
        settle()
        assert max(asked.values()) in (7, 8)  # One download ahead, the read, and six retries.


def test_slow_attempts_count_against_the_time_for_retries(monkeypatch):
    now = [0.0]

    def wait(seconds):
        now[0] += seconds

    def time_out():
        wait(30)
        raise TimeoutError

    clock = type("Clock", (), {"monotonic": lambda: now[0], "sleep": wait})
    monkeypatch.setattr(retries, "time", clock)
    with pytest.raises(TimeoutError):
        retries.retrying(retries.retrying, time_out)
    assert 90 < now[0] < 91  # The first attempt, and the two that start within 35 s of its end.


@pytest.mark.parametrize("kind", ["s3", "gs", "hf"])
def test_settings_of_fsspec_reach_the_workers(store, monkeypatch, kind):
    with store(kind) as (server, folder):
        monkeypatch.setenv("ANYLOADER_CACHE_SIZE", "0")
        # Without the settings a worker would ask the real service, so give it a dead end.
        for name in ("AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST", "HF_ENDPOINT"):
            monkeypatch.setenv(name, f"{server.url}/unconfigured")
        monkeypatch.setenv("FSSPEC_GS_TOKEN", "anon")
        server.fault = lambda request: 403 if "unconfigured" in request.path else None
        data = al.webdataset(f"{folder}/{SHARDS}")
        assert labels(data, num_workers=1) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("kind", STORES)
def test_a_refusal_is_not_retried(store, kind):
    with store(kind) as (server, folder):
        asked = Counter()
        server.fault = lambda it: asked.update([(it.command, it.path)]) or 403
        with pytest.raises(PermissionError, match=r"000\.tar: access was refused"):
            al.webdataset(f"{folder}/000.tar")
        assert max(asked.values()) == 1


def test_a_gated_repository_is_refused_at_once(store):
    with store("hf") as (server, folder):
        asked = []
        server.fault = lambda it: "/resolve/" in it.path and (asked.append(it.path) or 401)
        with pytest.raises(PermissionError, match="refused"):
            al.webdataset(f"{folder}/000.tar")
        assert len(asked) == 1


@pytest.mark.parametrize("kind", ["gs", "s3"])
def test_an_account_that_may_get_but_not_list_opens_named_shards(store, monkeypatch, kind):
    def only_gets(request):
        return None if ".tar" in request.path.partition("?")[0] else 403

    with store(kind) as (server, folder):
        server.fault = only_gets
        monkeypatch.setattr(remote, "_WORTH_LISTING", 2)
        assert labels(al.webdataset(f"{folder}/{SHARDS}")) == [0, 1, 2, 3, 4]
        with pytest.raises(PermissionError):
            al.webdataset(f"{folder}/*.tar")


@pytest.mark.parametrize("kind", ["gs", "hf"])
def test_a_glob_downloads_each_byte_once(store, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(remote, "BLOCK", 4096)
    with store(kind) as (server, folder):
        assert labels(al.webdataset(f"{folder}/*.tar")) == [0, 1, 2, 3, 4]
        settle()
        size = sum(each.stat().st_size for each in (tmp_path / "data").iterdir())
        assert size <= sum(server.sent) <= size + 2


@pytest.mark.parametrize("kind", ["gs", "hf"])
def test_a_replaced_file_is_noticed(store, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("anyloader._storage.stores._TRUSTED_SECONDS", 0)
    with store(kind) as (_, folder):
        put = lambda text: write_tar(tmp_path / "data/a.tar", {"a.txt": text})  # noqa: E731
        check_replacing(f"{folder}/a.tar", put, monkeypatch)


@pytest.mark.parametrize("kind", ["s3", "gs", "hf"])
def test_images_that_a_table_names_are_downloaded_once(store, tmp_path, kind):
    for n in range(4):
        (path := tmp_path / f"data/{n}.jpg").write_bytes(jpeg(n))
        os.utime(path, (1e9, 1e9))
    (table := tmp_path / "rows.csv").write_text("image\n0.jpg\n1.jpg\n2.jpg\n3.jpg\nno.jpg\n")

    def epoch(root):
        return list(al.Loader(al.table(table, image_root=root), 2, num_workers=0, on_error="mask"))

    with store(kind) as (server, folder):
        for _ in range(2):
            assert_same(epoch(folder), epoch(tmp_path / "data"))
        settle()
        assert {size for size in server.sent if size > 1} == {len(jpeg(n)) for n in range(4)}
        server.sent.clear()
        epoch(folder)
        assert set(server.sent) <= {1}


def test_an_expired_token_of_s3_is_named(store, monkeypatch):
    with store("s3") as (server, folder):
        monkeypatch.setenv("ANYLOADER_CACHE_SIZE", "0")
        data = al.webdataset(f"{folder}/000.tar")
        server.fault = lambda request: (400, "<Error><Code>ExpiredToken</Code></Error>")
        for action in (lambda: data[0], lambda: al.webdataset(f"{folder}/000.tar")):
            with pytest.raises(PermissionError, match=r"refused \(ExpiredToken\).*expired"):
                action()


def test_a_signed_redirect_is_followed_as_it_was_written(store):
    with store("http", handler=mock_stores.Hub) as (_, folder):
        assert labels(al.webdataset(f"{folder}/resolve/{SHARDS}")) == [0, 1, 2, 3, 4]


def test_proxy_variables_are_followed(store, monkeypatch):
    with store("http") as (origin, folder), store("http", handler=mock_stores.Proxy) as (proxy, _):
        origin.fault = lambda request: 403
        monkeypatch.setenv("http_proxy", proxy.url)
        monkeypatch.setenv("no_proxy", "")
        monkeypatch.delenv("NO_PROXY", raising=False)
        assert labels(al.webdataset(f"{folder}/{SHARDS}")) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("style", ["gzip", "gzip in ranges", "unsized"])
@pytest.mark.parametrize("limit", ["", "0"])
def test_a_server_that_compresses_or_tells_no_size(store, tmp_path, monkeypatch, style, limit):
    monkeypatch.setattr(remote, "BLOCK", 16384)
    with store("http", handler=mock_stores.Encoding) as (server, folder):
        server.style = style
        monkeypatch.setenv("ANYLOADER_CACHE_SIZE", limit)
        assert labels(al.webdataset(f"{folder}/{SHARDS}")) == [0, 1, 2, 3, 4]
        (tmp_path / "data/rows.gz").write_bytes(packed := gzip.compress(b"rows"))
        assert storage.read_file(f"{folder}/rows.gz") == packed


def test_an_object_that_is_stored_compressed_is_refused_with_the_cause(store, tmp_path):
    write_tar(tmp_path / "data/encoded.tar", {"a.txt": ""})
    with store("gs") as (_, folder), pytest.raises(PipelineError, match="Content-Encoding: gzip"):
        al.webdataset(f"{folder}/encoded.tar")


def test_a_file_with_no_version_is_never_served_from_an_earlier_opening(store, tmp_path):
    with store("http", tags=False) as (server, folder):
        for text in ("old", "new"):
            write_tar(tmp_path / "data/a.tar", {"a.bin": bytes(5000), "a.txt": text})
            data = al.webdataset(f"{folder}/a.tar")
            server.sent.clear()
            assert data[0]["text"] == text
            assert not server.sent  # Within one opening, the cache serves.
            assert text.encode() in storage.read_file(f"{folder}/a.tar")


def test_settings_that_cannot_be_sent_stop_only_their_own_store(store, tmp_path, monkeypatch):
    with store("http") as (_, folder):
        remote_data = al.webdataset(f"{folder}/{SHARDS}")
        monkeypatch.setenv("ANYLOADER_CACHE_SIZE", "0")
        monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / "emptied"))
        monkeypatch.setitem(fsspec.config.conf, "http", {"lock": threading.Lock()})
        assert labels(al.webdataset(tmp_path / "data"), num_workers=1) == [0, 1, 2, 3, 4]
        with pytest.raises(PipelineError, match="cannot be pickled for the workers"):
            labels(remote_data, num_workers=1)
