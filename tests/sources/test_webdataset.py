import io
import json
import os
import pickle
import random
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image

import anyloader as al
from anyloader._cli import main
from anyloader._core.errors import PipelineError
from anyloader._sources.tar import index as tar_index
from anyloader._sources.tar.shards import TarShards
from anyloader._storage import index as indexes
from anyloader._storage import read_range
from tests.helpers import assert_same, augmented, encode, indices, picture
from tests.tars import jpeg, write_shards, write_tar


def everything(tars):
    return [(tars.key(i), tars.members(i)) for i in range(len(tars))]


def labels(data):
    return [data[i]["label"] for i in range(len(data))]


def npy(array, **options):
    np.save(stream := io.BytesIO(), array, **options)
    return stream.getvalue()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_samples_equal_the_webdataset_librarys(tmp_path):
    wds = pytest.importorskip("webdataset")
    with wds.ShardWriter(str(tmp_path / "%02d.tar"), maxcount=4, verbose=0) as writer:
        for n in range(10):
            fields = {"txt": f"größe 猫 {n}", "cls": n, "json": {"n": n}, "npy": np.arange(3) + n}
            image = {"jpg": jpeg(n)} if n % 3 else {"png": picture(9, 7, n)}
            writer.write({"__key__": f"v1.0/{n}", **image, **fields})
    pattern = f"{tmp_path}/{{00..02}}.tar"
    expected = list(wds.WebDataset(pattern, shardshuffle=False).decode("rgb8"))
    data = al.webdataset(pattern)
    assert len(data) == len(expected) == 10
    for n, theirs in enumerate(expected):
        named = {"image": theirs.get("jpg", theirs.get("png")), "text": theirs["txt"]}
        rest = {"label": theirs["cls"], "json": theirs["json"], "npy": theirs["npy"]}
        assert_same(data[n], named | rest)
    assert al.webdataset(pattern, ["__key__", "label"])[7] == {"__key__": "v1.0/7", "label": 7}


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
        assert {name: read_range(*place) for name, place in tars.places(n).items()} == members
        assert tars.members(n, frozenset({"bin"})).get("bin") == members.get("bin")


def test_every_way_to_name_the_shards(tmp_path):
    paths = write_shards(tmp_path / "data", [2, 0, 3], images=False)
    folder = paths[0].parent
    (folder / "._000.tar").write_bytes(b"\0\5\26\7")
    (folder / "000_stats.json").write_text("{}")
    named = [folder, paths, f"{folder}/*.tar", f"{folder}/{{000..002}}.tar", f"file://{folder}"]
    for shards in named:
        assert labels(al.webdataset(shards)) == [0, 1, 2, 3, 4]
    assert labels(al.webdataset(["00{2,1}.tar", "000.tar"], root=folder)) == [2, 3, 4, 0, 1]
    with pytest.raises(FileNotFoundError, match=r"003\.tar"):
        al.webdataset(f"{folder}/{{000..003}}.tar")
    with pytest.raises(ValueError, match=r"000\.tar is named 2 times"):
        al.webdataset([folder, paths[0]])
    with pytest.raises(ValueError, match="do not pair up"):
        al.webdataset(f"{folder}/{{000..003.tar")


def test_a_folder_of_several_splits_is_refused(tmp_path):
    write_tar(tmp_path / "set-train-0.tar", {"a.cls": "1"})
    write_tar(tmp_path / "set-validation-0.tar", {"b.cls": "2"})
    with pytest.raises(ValueError, match="several splits"):
        al.webdataset(tmp_path)
    assert labels(al.webdataset(f"{tmp_path}/**/*.tar")) == [1, 2]


def test_nemo_manifests_are_read_without_running_them(tmp_path):
    write_shards(tmp_path / "data", [2, 1, 2], images=False)
    for name, shards in {"a": ["data/002.tar"], "b": ["data/{000..001}.tar"]}.items():
        manifest = {"tar_files": shards, "total_key_count": 2000, "chunk_size": 1000}
        (tmp_path / f"{name}.pkl").write_bytes(pickle.dumps(manifest))
    assert labels(al.webdataset(f"{tmp_path}/*.pkl")) == [3, 4, 0, 1, 2]
    (tmp_path / "moved").mkdir()
    (tmp_path / "data").rename(tmp_path / "moved/data")
    assert labels(al.webdataset(tmp_path / "a.pkl", root=tmp_path / "moved")) == [3, 4]
    with pytest.raises(FileNotFoundError, match=r"listed in .*a\.pkl.*root="):
        al.webdataset(tmp_path / "a.pkl")
    (tmp_path / "c.pkl").write_bytes(pickle.dumps({"tar_files": [Trap(tmp_path / "ran")]}))
    with pytest.raises(ValueError, match=r"c\.pkl"):
        al.webdataset(tmp_path / "c.pkl")
    assert not (tmp_path / "ran").exists()


def test_members_are_never_unpickled(tmp_path):
    trap = Trap(tmp_path / "ran")
    pickles = dict.fromkeys(("pkl", "pyd", "pth", "pickle"), pickle.dumps(trap))
    members = {f"a.{name}": data for name, data in pickles.items()}
    path = write_tar(tmp_path / "a.tar", members | {"a.npy": npy(np.array([trap]))})
    assert al.webdataset(path, list(pickles))[0] == pickles
    with pytest.raises(al.BadSampleError, match=r"a\.tar, member 'a\.npy'"):
        al.webdataset(path)[0]
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("counts", [[10, 10, 3], [23]])
def test_uneven_shards_give_every_rank_the_same_steps(tmp_path, counts):
    data = al.webdataset(write_shards(tmp_path, counts, images=False))
    loaders = [al.Loader(data, 2, True, rank=r, world_size=2, num_workers=0) for r in (0, 1)]
    seen = [[batch["label"].tolist() for batch in loader] for loader in loaders]
    assert [len(each) for each in (*seen, *loaders)] == [6] * 4
    assert sorted(n for rank in seen for batch in rank for n in batch) == list(range(23))


def test_the_shuffle_is_global_and_gives_each_sample_once(tmp_path):
    data = al.webdataset(write_shards(tmp_path, [20] * 14, images=False))
    loader = al.Loader(data, 28, True, num_workers=0)
    plain = al.Loader(al.from_arrays({"x": np.arange(280)}), 28, True)
    for _ in range(2):
        epoch = [batch["label"].tolist() for batch in loader]
        assert epoch == indices(plain)
        assert sorted(n for batch in epoch for n in batch) == list(range(280))
        assert min(len({n // 20 for n in batch}) for batch in epoch) >= 10


def test_workers_resume_from_state_saved_on_another_copy(tmp_path):
    write_shards(tmp_path / "here", [5, 7])
    shutil.copytree(tmp_path / "here", tmp_path / "there")
    first = al.Loader(augmented(al.webdataset(tmp_path / "here")), 3, True, num_workers=0)
    batches = iter(first)
    next(batches)
    state = json.loads(json.dumps(first.state_dict()))
    with al.Loader(augmented(al.webdataset(tmp_path / "there")), 3, True, num_workers=1) as second:
        second.load_state_dict(state)
        assert_same(list(second), list(batches))
    other = al.webdataset([tmp_path / "here/001.tar", tmp_path / "here/000.tar"])
    with pytest.raises(ValueError, match="dataset was"):
        al.Loader(other, 3, True).load_state_dict(state)


def test_dots_in_names(tmp_path):
    def shard(*stems):
        members = {f"{stem}.{e}": v for stem in stems for e, v in (("jpg", jpeg(0)), ("txt", stem))}
        return write_tar(tmp_path / f"{len(stems)}.tar", members)

    assert al.webdataset(shard("v1.0/a"), ["__key__", "text"])[0]["__key__"] == "v1.0/a"
    dotted = shard("v1.0/a", "take 2.0", "take 2.1")
    with pytest.raises(ValueError, match=r"3\.tar, member 'take 2\.0\.jpg'.*last_dot"):
        al.webdataset(dotted)
    data = al.webdataset(dotted, key="last_dot")
    assert [data[n]["text"] for n in range(3)] == ["v1.0/a", "take 2.0", "take 2.1"]
    left = encode(picture(5, 6), "PNG")
    stereo = write_tar(tmp_path / "stereo.tar", {"b.left.png": left, "b.txt": "b"})
    assert_same(al.webdataset(stereo)[0], {"text": "b", "left.png": picture(5, 6)})
    with pytest.raises(ValueError, match=r"member 'b\.left\.png'"):
        al.webdataset([shard("v1.0/a"), stereo])


def test_macos_companions_are_counted_and_never_split_a_sample(tmp_path):
    junk = b"\0\5\26\7"
    members = {"./._a.jpg": junk, "./a.jpg": jpeg(1), "./._a.txt": junk, "__MACOSX/a.jpg": junk}
    members |= {"./a.txt": "cat", "./.DS_Store": junk, "x/__MACOSX/y/a.jpg": junk, "LICENSE": ""}
    data = al.webdataset(write_tar(tmp_path / "a.tar", members))
    assert (len(data), data.source.tars.ignored) == (1, 6)
    assert_same(data[0], {"image": np.asarray(Image.open(io.BytesIO(jpeg(1)))), "text": "cat"})


def test_text_and_labels_as_editors_save_them(tmp_path):
    texts = ["NA", "007", "", ' "two\nlines"; ']
    members = {}
    for n, text in enumerate(texts):
        members |= {f"{n}.TXT": f"\ufeff{text}\r\n", f"{n}.cls": f"\ufeff{n}\r\n"}
        members |= {f"{n}.json": '\ufeff{"id": "007"}'}
    data = al.webdataset(write_tar(tmp_path / "a.tar", members))
    expected = [{"text": t, "label": n, "json": {"id": "007"}} for n, t in enumerate(texts)]
    assert [data[n] for n in range(4)] == expected


def test_a_missing_partner_is_a_bad_sample(tmp_path):
    members = {"a.jpg": jpeg(0), "a.txt": "a", "b.jpg": jpeg(1), "c.jpg": jpeg(2), "c.txt": "c"}
    path = write_tar(tmp_path / "a.tar", members)
    named = r"a\.tar, member 'b\.jpg': it has no partner 'b\.txt'.*fields=\['image'\]"
    with pytest.warns(UserWarning, match=f"1 of 3 samples are incomplete.*{named}"):
        data = al.webdataset(path)
    with pytest.raises(al.BadSampleError, match=named):
        list(al.Loader(data, 3, num_workers=0))
    (batch,) = al.Loader(data, 3, num_workers=0, on_error="mask")
    assert batch["valid"].tolist() == [True, False, True]
    assert list(al.webdataset(path, ["image"])[1]) == list(data.select("image")[1]) == ["image"]
    with pytest.raises(ValueError, match=r"no field 'txt'\. Did you mean 'text'"):
        al.webdataset(path, ["txt"])


def test_a_second_image_and_own_decoders(tmp_path):
    mask = encode(np.eye(4, dtype=np.uint8) * 7, "PNG")
    np.savez_compressed(arrays := io.BytesIO(), x=np.arange(2))
    members = {"a.png": mask, "a.jpg": jpeg(0), "a.npz": arrays.getvalue(), "a.index": "3"}
    read = {"png": lambda data: np.asarray(Image.open(io.BytesIO(data)))}
    sample = al.webdataset(write_tar(tmp_path / "a.tar", members), decoders=read)[0]
    assert sample.pop("image").shape == (24, 32, 3)
    assert_same(sample, {"png": np.eye(4, dtype=int) * 7, "npz": {"x": np.arange(2)}, "index_": 3})


@pytest.mark.parametrize(
    ("name", "data"),
    [("jpg", jpeg(0)[:300]), ("txt", b"caf\xe9"), ("cls", "cat"), ("json", "[" * 99999)],
    ids=lambda value: value[:4],
)
def test_a_damaged_member_is_named(tmp_path, name, data):
    with pytest.raises(al.BadSampleError, match=rf"a\.tar, member 'x/b\.{name}'.*on_error"):
        al.webdataset(write_tar(tmp_path / "a.tar", {f"x/b.{name}": data}))[0]


@pytest.mark.parametrize(
    ("name", "mode", "program"),
    [("a.tar.gz", "gz", "gunzip"), ("a.tar", "gz", "gunzip"), ("a.tar.xz", "xz", "unxz")],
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
        (lambda data: data[:1537], "member 'b.txt': the tar is cut short"),
        (lambda data: data[:1024] + b"c" + data[1025:], "header is damaged at byte 1,024"),
    ],
)
def test_a_damaged_tar_is_refused(tmp_path, damage, message):
    path = write_tar(tmp_path / "a.tar", {"a.txt": "one", "b.txt": "two"})
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"a\.tar.*{message}.*again"):
        al.webdataset(path)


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


def test_the_index_is_cached_and_rebuilt_when_stale(tmp_path, monkeypatch):
    monkeypatch.setattr(indexes, "_WORTH_SECONDS", 0)
    paths = write_shards(tmp_path, [2, 2], images=False)
    al.webdataset(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(tar_index, "scan_shard", None)
        before = al.webdataset(tmp_path)
    write_tar(paths[1], {"x.txt": "", "x.cls": "8", "y.txt": "", "y.cls": "9"})
    assert labels(al.webdataset(tmp_path)) == [0, 1, 8, 9]
    assert sorted(tmp_path.iterdir()) == paths
    with pytest.raises(PipelineError, match=r"001\.tar, member '000002\.txt'.*changed"):
        list(al.Loader(before, 4, num_workers=0, on_error="replace"))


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


@pytest.mark.parametrize("how", ["written", "replaced with its date", "removed"])
def test_a_shard_that_changes_during_a_run_is_never_read(tmp_path, how):
    path = write_tar(tmp_path / "a.tar", {"a.cls": "1"})
    other = write_tar(tmp_path / "other", {"a.cls": "2"})
    data = al.webdataset(path)
    if how == "written":
        assert labels(data) == [1]
        path.write_bytes(other.read_bytes())
    elif how == "removed":
        path.unlink()
    else:
        while other.stat().st_ctime_ns == path.stat().st_ctime_ns:
            other.chmod(0o644)
        other.replace(path)
    with pytest.raises(PipelineError, match=r"a\.tar was changed or removed"):
        list(al.Loader(data, 1, num_workers=0, on_error="mask"))


def test_a_new_mode_or_link_does_no_harm(tmp_path):
    data = al.webdataset(path := write_tar(tmp_path / "a.tar", {"a.cls": "1"}))
    path.chmod(0o444)
    os.link(path, tmp_path / "backup")
    assert labels(data) == [1]


def test_a_missing_shard_is_refused_unless_the_others_are_named(tmp_path):
    first, second, third = write_shards(tmp_path, [1, 1, 1], images=False)
    second.unlink()
    for shards in (tmp_path, f"{tmp_path}/*.tar"):
        with pytest.raises(FileNotFoundError, match=r"lacks 001\.tar"):
            al.webdataset(shards)
    assert labels(al.webdataset([first, third])) == [0, 2]


@pytest.mark.parametrize("name", ["001.tar.zstd", "001.TAR.GZ", "001.tbz2", "001.tar.part"])
def test_a_compressed_or_unfinished_last_shard_is_not_passed_over(tmp_path, name):
    (path,) = write_shards(tmp_path, [2], images=False)
    (tmp_path / "000.tar.idx").write_text("An index of another library.")
    assert labels(al.webdataset(tmp_path)) == [0, 1]
    (tmp_path / name).write_bytes(path.read_bytes()[:1024] if "part" in name else b"\x1f\x8b")
    with pytest.raises(ValueError, match=f"{name}.*(compressed|cut short)"):
        al.webdataset(tmp_path)


def test_a_download_that_left_zeros_is_refused(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.txt": "one", "b.txt": "two"})
    os.truncate(path, 1024)
    os.truncate(path, 5 << 20)
    with pytest.raises(ValueError, match=r"zeros.*after the member 'a\.txt'"):
        al.webdataset(path)


@pytest.mark.parametrize("indexed", [False, True])
@pytest.mark.parametrize(("odd", "message"), [("b.note", "Few samples"), ("b_mask", "extension")])
def test_no_member_is_left_out_unless_the_fields_are_named(tmp_path, odd, message, indexed):
    path = write_tar(tmp_path / "a.tar", {"a.cls": "1", "b.cls": "2", odd: "", "c.cls": "3"})
    if indexed:
        assert main(["index", str(path)]) == 0
    with pytest.raises(ValueError, match=rf"(?=.*'{odd}')(?=.*{message}).*fields=\['label'\]"):
        al.webdataset(path)
    assert labels(al.webdataset(path, ["label"])) == [1, 2, 3]


def test_a_member_whose_name_another_has_taken_gets_its_own_field(tmp_path):
    members = {"a.txt": "short", "a.text": "long", "a.cls": "1", "a.label": "2"}
    sample = al.webdataset(write_tar(tmp_path / "a.tar", members))[0]
    assert sample == {"text": "short", "label": 1, "label_": 2, "text_": "long"}


def test_the_dates_of_an_incremental_tar_are_no_folder(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.txt": "one"}, tarfile.GNU_FORMAT)
    data = bytearray(path.read_bytes())
    data[345:369], data[148:156] = b"14712345670\0" * 2, b" " * 8
    data[148:155] = b"%06o\0" % sum(data[:512])
    path.write_bytes(data)
    assert everything(TarShards([path])) == [("a", {"txt": b"one"})]


def test_json_with_nulls_and_differing_keys_is_batched(tmp_path):
    notes = [
        {"key": "0", "score": None, "id": 2**53 + 1, "size": [1, 2], "exif": None, "w": 3},
        {"key": "1", "score": 0.5, "id": None, "size": [1], "exif": {"iso": 100}, "hash": 2**70},
        {"key": "2", "score": 1, "id": 7, "size": [], "exif": {"make": "X"}, "ok": True, "w": 4},
    ]
    members = {f"{n}.json": json.dumps(note | {"n": n}) for n, note in enumerate(notes)}
    data = al.webdataset(write_tar(tmp_path / "a.tar", members))
    expected = {
        "key": ["0", "1", "2"],
        "score": np.array([np.nan, 0.5, 1]),
        "id": [2**53 + 1, None, 7],
        "size": [[1, 2], [1], []],
        "exif": {"iso": np.array([np.nan, 100, np.nan]), "make": [None, None, "X"]},
        "w": np.array([3, np.nan, 4]),
        "n": np.arange(3),
        "hash": [None, 2**70, None],
        "ok": [None, None, True],
    }
    assert [data[n]["json"]["id"] for n in range(3)] == expected["id"]
    packed = al.pack(data, tmp_path / "pack", num_workers=0)
    for each in (data, data.map(lambda s: s), data.map(str, field="json.key"), packed):
        (batch,) = al.Loader(each, 3, num_workers=0)
        assert repr(batch["json"]) == repr(expected)


def test_the_choices_of_decoding_apply_and_are_part_of_a_pack(tmp_path):
    path = write_tar(tmp_path / "a.tar", {"a.png": encode(np.zeros((2, 2, 4), np.uint8), "PNG")})
    for background in (255, 7):
        data = al.webdataset(path, background=background)
        for each in (data, al.pack(data, tmp_path / "pack", num_workers=0)):
            assert np.unique(each[0]["image"]).tolist() == [background]
