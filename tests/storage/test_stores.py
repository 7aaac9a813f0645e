"""Each kind of store, on a mock on loopback. No credentials are looked up."""

import os
from collections import Counter
from contextlib import contextmanager

import pytest

import anyloader as al
from anyloader.storage import retries, schemes
from tests.servers import KEYS, Handler, serve
from tests.storage import mock_stores
from tests.storage.test_remote import settle
from tests.tars import write_shards

fsspec = pytest.importorskip("fsspec")

SHARDS = "{000..001}.tar"
STORES = {
    "http": (Handler, "{url}"),
    "s3": (mock_stores.S3, "s3://bucket"),
    "gs": (mock_stores.Google, "gs://bucket"),
}


@pytest.fixture
def store(tmp_path, monkeypatch):
    """Starts a store of some kind with two shards, and gives the server and the shards' folder."""
    write_shards(tmp_path / "data", [3, 2], images=False, padding=4000)

    @contextmanager
    def start(kind, **options):
        handler, folder = STORES[kind]
        with serve(tmp_path / "data", handler=handler, **options) as server:
            variables = {
                **KEYS,
                "ANYLOADER_CACHE": str(tmp_path / "cache"),
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
                "NO_GCE_CHECK": "true",
                "no_proxy": "127.0.0.1",
            }
            for name, value in variables.items():
                monkeypatch.setenv(name, value)
            settings = {
                "s3": {"endpoint_url": server.url},
                "gs": {"endpoint_url": server.url, "token": "anon", "project": "none"},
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
