"""Reading a tar's headers: formats, links and damage, against `tarfile`."""

import os
import random
import tarfile

import pytest

import anyloader as al
from anyloader._sources.tar import quick_tarfile, scanning
from anyloader._sources.tar.shards import TarShards
from tests.tars import everything, write_shards, write_tar


@pytest.mark.parametrize("format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_members_equal_tarfiles_in_any_format_and_order(tmp_path, format):
    rng = random.Random(format)
    folders = ["", "./", "a.b/", "é猫/", "d" * 90 + "/" + "e" * 50 + "/"]
    names = [f"{rng.choice(folders)}{n}.{e}" for n in range(40) for e in ("JPG", "x.txt", "bin")]
    names[60:] = rng.sample(names[60:], 60)
    sizes = [0, 1, 511, 512, 513, 20000]
    path = write_tar(
        tmp_path / "a.tar", {n: rng.randbytes(rng.choice(sizes)) for n in names}, format
    )
    expected = {}
    with tarfile.open(path) as tar:
        for info in tar:
            folder, slash, base = info.name.rpartition("/")
            stem, extension = base.split(".", 1)
            sample = expected.setdefault(folder + slash + stem, {})
            sample[extension.lower()] = tar.extractfile(info).read()
    tars = TarShards([path])
    assert everything(tars) == list(expected.items())
    for n, members in enumerate(expected.values()):
        assert tars.members(n, frozenset({"bin"})).get("bin") == members.get("bin")


@pytest.mark.parametrize("format", [tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_fuzzed_tars_give_an_error_or_what_tarfile_gives(tmp_path, format):
    members = {f"{'long' * 30 * (n % 2)}{n}.bin": bytes([n + 1]) * 200 * n for n in range(5)}
    whole = write_tar(tmp_path / "a.tar", members, format).read_bytes().rstrip(b"\0")
    whole += bytes(-len(whole) % 512 + 1024)
    rng, refused = random.Random(format), 0
    for trial in range(300):
        data = bytearray(whole[: rng.randrange(len(whole))] if trial % 5 == 0 else whole)
        for _ in range(rng.randrange(3) if len(data) > 512 else 0):
            block = rng.randrange(len(data) // 512) * 512
            data[block + rng.choice([0, 1, 3, 124, 125, 134, 156, 345])] = rng.choice(
                b"\0\x80-79 LxS"
            )
            if trial % 2 and data[block + 257 : block + 262] == b"ustar":  # Mend the checksum.
                data[block + 148 : block + 156] = b" " * 8
                data[block + 148 : block + 155] = b"%06o\0" % sum(data[block : block + 512])
        (path := tmp_path / f"{trial}.tar").write_bytes(data)
        try:
            found = [
                each for _, sample in everything(TarShards([path])) for each in sample.values()
            ]
        except ValueError as error:
            assert str(error).startswith(str(path))
            refused += 1
            continue
        with tarfile.open(path, ignore_zeros=True) as tar:
            files = [each for each in tar if each.isreg() and "." in each.name.split("/")[-1]]
            assert found == [tar.extractfile(each).read() for each in files], trial
    assert 60 < refused < 260


def test_joined_tars_links_and_repeated_keys(tmp_path):
    def link(kind):
        info = tarfile.TarInfo("b.txt")
        info.type, info.linkname = kind, "a.txt"
        return [("a.txt", "one"), ("b.cls", "2"), (info, "")]

    one = write_tar(tmp_path / "1.tar", link(tarfile.LNKTYPE))
    (joined := tmp_path / "joined.tar").write_bytes(one.read_bytes() * 2)
    expected = [("a", {"txt": b"one"}), ("b", {"cls": b"2", "txt": b"one"})]
    assert everything(TarShards([joined])) == expected * 2
    with pytest.raises(ValueError, match=r"member 'b\.txt'.*symbolic link.*--dereference"):
        TarShards([write_tar(tmp_path / "2.tar", link(tarfile.SYMTYPE))])
    with pytest.raises(ValueError, match=r"member 'a\.TXT'.*already has"):
        TarShards([write_tar(tmp_path / "3.tar", {"a.txt": "", "a.TXT": ""})])


def test_the_dates_of_an_incremental_tar_are_no_folder(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.txt": "one"}, tarfile.GNU_FORMAT)
    data = bytearray(path.read_bytes())
    data[345:369], data[148:156] = b"14712345670\0" * 2, b" " * 8
    data[148:155] = b"%06o\0" % sum(data[:512])
    path.write_bytes(data)
    assert everything(TarShards([path])) == [("a", {"txt": b"one"})]


@pytest.mark.parametrize(
    ("name", "mode", "program"),
    [("a.tar", "gz", "gunzip"), ("a.tar.xz", "xz", "unxz")],
)
def test_a_compressed_tar_is_refused(tmp_path, name, mode, program):
    write_tar(tmp_path / name, {"a.txt": "a"}, mode=f"w:{mode}")
    with pytest.raises(ValueError, match=f"{name} is compressed.*{program}"):
        al.webdataset(tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "the file is empty"),
        (lambda data: b"<html>Not found", "is not a tar file: it starts b'<html>"),
        (lambda data: data[:1024], "no end marker.*after the member 'a.txt'"),
        (lambda data: data[:1024] + bytes(5 << 20), "zeros.*after the member 'a.txt'"),
        (lambda data: data[:1537], "member 'b.txt': the tar is cut short"),
        (lambda data: data[:1024] + b"c" + data[1025:], "header is damaged at byte 1,024"),
    ],
)
def test_a_damaged_tar_is_refused(tmp_path, damage, message):
    path = write_tar(tmp_path / "a.tar", {"a.txt": "one", "b.txt": "two"})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"a\.tar.*{message}.*again"):
        al.webdataset(path)


def test_the_quick_checksums_are_tarfiles():
    rng = random.Random(0)
    for header in (bytes(512), b"\xff" * 512, *(rng.randbytes(512) for _ in range(50))):
        quick, usual = list(quick_tarfile.checksums(header)), tarfile.calc_chksums(header)
        assert (quick[0], set(quick)) == (usual[0], set(usual))


def test_a_long_scan_goes_to_processes_and_gives_the_same_index(tmp_path, monkeypatch):
    paths = write_shards(tmp_path, [3, 1, 0, 4, 2], images=False)
    here, started = TarShards(paths), []

    def parallel_map(function, tasks, workers, real=scanning.parallel_map):
        started.append(workers)
        return real(function, tasks, 1)

    settings = {"_TRIAL_SECONDS": 0, "_PROCESS_SECONDS": 1e-9, "_TASK_SECONDS": 0}
    for name, value in {**settings, "count_of": lambda _: 3, "parallel_map": parallel_map}.items():
        monkeypatch.setattr(scanning, name, value)
    monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / "emptied"))
    there = TarShards(paths)
    assert (everything(there), there.digest, started) == (everything(here), here.digest, [3])
    os.truncate(paths[3], 1000)
    with pytest.raises(ValueError, match=r"003\.tar.*cut short"):
        TarShards(paths)
