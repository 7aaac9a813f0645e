"""How the members of a tar sample become its fields."""

import io
import json
import pickle

import numpy as np
import pytest
from PIL import Image

import anyloader as al
from anyloader._cli import main
from tests.helpers import assert_same, encode, picture
from tests.tars import Trap, jpeg, labels, write_tar


def npy(array, **options):
    np.save(stream := io.BytesIO(), array, **options)
    return stream.getvalue()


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


def test_members_are_never_unpickled(tmp_path):
    trap = Trap(tmp_path / "ran")
    pickles = dict.fromkeys(("pkl", "pyd", "pth", "pickle"), pickle.dumps(trap))
    members = {f"a.{name}": data for name, data in pickles.items()}
    path = write_tar(tmp_path / "a.tar", members | {"a.npy": npy(np.array([trap]))})
    assert al.webdataset(path, list(pickles))[0] == pickles
    with pytest.raises(al.BadSampleError, match=r"a\.tar, member 'a\.npy'"):
        al.webdataset(path)[0]
    assert not (tmp_path / "ran").exists()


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


def test_macos_companions_are_ignored_and_never_split_a_sample(tmp_path):
    junk = b"\0\5\26\7"
    members = {"./._a.jpg": junk, "./a.jpg": jpeg(1), "./._a.txt": junk, "__MACOSX/a.jpg": junk}
    members |= {"./a.txt": "cat", "./.DS_Store": junk, "x/__MACOSX/y/a.jpg": junk, "LICENSE": ""}
    data = al.webdataset(write_tar(tmp_path / "a.tar", members))
    assert len(data) == 1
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
