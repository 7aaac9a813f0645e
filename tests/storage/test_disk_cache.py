import errno
import fcntl
import os
import random

import pytest

from anyloader._storage import disk_cache, files, mapping
from anyloader._storage.disk_cache import DiskCache

SIZES = [0, 1, 32767, 32768, 32769, 65536, 100_000]


@pytest.fixture
def cache(tmp_path):
    return DiskCache(tmp_path / "cache", 1 << 20, evicts=True)


def never(file):
    raise AssertionError("The entry was made again.")


@pytest.mark.parametrize("size", SIZES)
def test_an_entry_comes_back_whole_in_parts_and_mapped(cache, size):
    rng = random.Random(size)
    cache.write("a/b", data := rng.randbytes(size))
    assert cache.read("a/b") == cache.mapped("a/b", never).tobytes() == data
    for _ in range(50 if size else 0):
        start, stop = sorted(rng.sample(range(size + 1), 2))
        assert cache.read("a/b", start, stop - start) == data[start:stop]


@pytest.mark.parametrize("size", SIZES)
def test_any_damage_is_noticed(cache, tmp_path, size):
    rng = random.Random(size)
    data, path = rng.randbytes(size), tmp_path / "cache/a/b"
    cache.write("a/other", bytes(size))
    cache.write("a/b", data)
    good = path.read_bytes()
    spoiled = [b"", good + b"\0", bytes(len(good)), (tmp_path / "cache/a/other").read_bytes()]
    for at in rng.choices(range(len(good)), k=8):
        spoiled += [good[:at], good[:at] + bytes([good[at] ^ 1]) + good[at + 1 :]]
    for bad in spoiled:
        path.write_bytes(bad)
        assert cache.read("a/b") is None
        path.write_bytes(bad)
        assert cache.mapped("a/b", lambda file: file.write(data)).tobytes() == data
        assert path.read_bytes() == good


def test_a_large_entry_is_checked_once_and_again_after_any_write(cache, tmp_path, monkeypatch):
    monkeypatch.setattr(mapping, "_ALWAYS_CHECKED_BYTES", 10)
    monkeypatch.setattr(files, "TICK_SECONDS", -1)
    data, path = b"x" * 1000, tmp_path / "cache/a/b"
    cache.write("a/b", data)
    cache.mapped("a/b", never)
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "_checksums", never)
        assert cache.mapped("a/b", never).tobytes() == data
    before = path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with open(path, "r+b") as file:
            file.write(b"y")
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert cache.mapped("a/b", lambda file: file.write(data)).tobytes() == data


def test_one_limit_covers_all_entries_but_spares_those_in_use(cache):
    held = cache.mapped("tables/held", lambda file: file.write(bytes(2 << 20)))
    cache.mapped("tables/idle", lambda file: file.write(bytes(300_000)))
    for number in range(30):
        cache.write(f"blocks/{number}", bytes(100_000))
    assert cache.has("tables/held")
    assert not cache.has("tables/idle")
    assert 5 <= sum(cache.has(f"blocks/{number}") for number in range(30)) <= 10
    del held
    for number in range(30, 40):
        cache.write(f"blocks/{number}", bytes(100_000))
    assert not cache.has("tables/held")


def test_mapped_entries_hold_no_descriptors(cache):
    before = len(os.listdir("/dev/fd"))
    held = [cache.mapped(f"a/{number}", lambda file: file.write(b"x")) for number in range(20)]
    assert len(os.listdir("/dev/fd")) <= before
    assert not held[0].flags.writeable


def test_without_a_usable_disk_an_entry_is_made_in_memory(tmp_path, caplog):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file/cache", 1 << 20, evicts=True)
    assert cache.mapped("a/b", lambda file: file.write(b"data")).tobytes() == b"data"
    assert "ANYLOADER_CACHE" in caplog.text


def test_a_fault_of_the_data_is_raised_and_leaves_nothing(cache, tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        cache.mapped("a/b", lambda file: (tmp_path / "missing").read_bytes())
    assert os.listdir(tmp_path / "cache/a") == []
    assert cache.takes_more


@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP])
def test_a_filesystem_without_locks_still_caches(cache, monkeypatch, number):
    def refuse(*arguments):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", refuse)
    cache.mapped("a/b", lambda file: file.write(b"data"))
    assert cache.mapped("a/b", never).tobytes() == b"data"
    for block in range(30):
        cache.write(f"blocks/{block}", bytes(100_000))
    assert cache.has("blocks/29")
    assert not cache.has("blocks/0")
