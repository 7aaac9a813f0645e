"""Which folders are classes, and which files are samples."""

import os
import random
from unicodedata import normalize

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torchvision

import anyloader as al
from tests.helpers import encode, picture

JPEG = encode(picture(8, 8))


def tree(root, paths):
    """A JPEG at each path of the text, whatever its name. A path that ends in / is a folder."""
    for path in paths.split():
        (root / os.path.dirname(path)).mkdir(parents=True, exist_ok=True)
        if not path.endswith("/"):
            (root / path).write_bytes(JPEG)
    return root


def named(root, **options):
    """The name of each sample's class."""
    data = al.image_folder(root, **options)
    labels = [sample.get("label") for sample in data]
    assert set(labels) <= {None} or data.source.column("label").tolist() == labels
    return [None if label is None else data.classes[label] for label in labels]


@pytest.mark.parametrize(
    "paths",
    [
        "annotations/1.xml cat/1.jpg dog/1.jpg empty/ empty/too/",
        "pets/cat/1.jpg pets/dog/1.jpg __MACOSX/pets/cat/._1.jpg README.md",
        "v1/pets/cat/1.jpg v1/pets/dog/more/1.jpg v1/labels/1.txt",
        "train/cat/1.jpg train/dog/1.jpg",
        "cat/images/1.jpg dog/images/1.jpg",
    ],
)
def test_wrappers_and_folders_without_images_are_no_classes(tmp_path, paths):
    data = al.image_folder(tree(tmp_path, paths))
    assert (data.classes, [sample["label"] for sample in data]) == (["cat", "dog"], [0, 1])
    assert named(tmp_path, classes=["dog", "x", "cat"]) == ["cat", "dog"]


@pytest.mark.parametrize("paths", ["images/1.jpg labels/1.txt", "val2017/1.jpg", "a/a/1.jpg"])
def test_a_wrapper_around_unlabelled_images(tmp_path, paths):
    assert named(tree(tmp_path, paths)) == [None]


def test_a_single_class_is_not_a_wrapper(tmp_path):
    assert named(tree(tmp_path / "one", "cat/1.jpg cat/more/1.jpg")) == ["cat"] * 2
    tree(tmp_path / "deep", "train/ant/1.jpg train/cat/1.jpg val/cat/a/1.jpg val/cat/b/1.jpg")
    assert al.image_folder(tmp_path / "deep/val")[0]["label"] == 1
    assert named(tmp_path / "deep/val", classes=["cat"]) == ["cat"] * 2


@pytest.mark.parametrize(
    "paths",
    [
        "train/cat/1.jpg val/cat/1.jpg annotations/",
        "train/1.jpg test/1.jpg samples/1.jpg",
        "train2017/1.jpg val2017/1.jpg",
        "training_set/cat/1.jpg test_set/cat/1.jpg",
        "zip/seg_train/1.jpg zip/seg_test/1.jpg zip/seg_pred/1.jpg",
        "val/1.jpg test/1.jpg",
        "cat/1.jpg dog/1.jpg test/1.jpg",
        "train/cat/1.jpg extra/1.jpg",
        "fold1/cat/1.jpg fold1/dog/1.jpg fold2/cat/1.jpg fold2/dog/1.jpg",
        "images/1.jpg masks/1.png",
    ],
)
def test_splits_are_no_classes(tmp_path, paths):
    with pytest.raises(ValueError, match=r"holds the .* not classes.* classes=\["):
        al.image_folder(tree(tmp_path, paths))


@pytest.mark.parametrize(
    "names", ["car train", "bullet_train test_tube train", "invalid valid", "contest latest"]
)
def test_classes_may_sound_like_splits(tmp_path, names):
    paths = " ".join(f"{name}/1.jpg" for name in names.split())
    assert named(tree(tmp_path, paths)) == names.split()


def test_splits_are_classes_on_request(tmp_path):
    root = tree(tmp_path, "test/1.jpg train/1.jpg")
    assert named(root, classes=["train", "test"]) == ["test", "train"]


def test_splits_agree_or_are_refused_whatever_they_are_called(tmp_path):
    tree(tmp_path, "learn/a/1.jpg learn/b/1.jpg learn/c/1.jpg")
    tree(tmp_path, "holdout/c/1.jpg exam/b/1.jpg exam/c/1.jpg start/a/1.jpg")
    assert al.image_folder(tmp_path / "learn").classes == ["a", "b", "c"]
    assert al.image_folder(tmp_path / "holdout")[0]["label"] == 2
    assert al.image_folder(tmp_path / "start")[0]["label"] == 0
    with pytest.raises(ValueError, match=r"lacks \['a'\].*classes=\['a', 'b', 'c'\]"):
        al.image_folder(tmp_path / "exam")
    assert al.image_folder(tmp_path / "exam", ["b", "c"])[0]["label"] == 0


def test_the_training_split_is_read_by_the_same_rules(tmp_path):
    tree(tmp_path, "train/t/annotations/ train/t/cat/1.jpg train/t/dog/1.jpg val/v/w/dog/1.jpg")
    assert al.image_folder(tmp_path / "val").classes == ["cat", "dog"]


def test_no_image_is_left_out_unless_it_is_ignored(tmp_path):
    tree(tmp_path, "z/cat/1.jpg z/dog/1.jpg z/cover.png")
    with pytest.raises(ValueError, match=r"'cover.png'.*ignore=\['/z/\*.png'\]"):
        al.image_folder(tmp_path)
    assert named(tmp_path, ignore=["/z/*.png"]) == ["cat", "dog"]
    assert named(tmp_path, ignore=["cat", "dog"]) == ["z"]
    tree(tmp_path, "z/dog/2.CR2")
    with pytest.raises(ValueError, match=r"dog/2.CR2 .*ignore=\['\*.CR2'\]"):
        al.image_folder(tmp_path, ignore="cover.png")
    assert named(tmp_path, ignore=["cover.png", "*.CR2"]) == ["cat", "dog"]


def test_images_are_found_under_any_name(tmp_path):
    tree(tmp_path, "a/1 a/2.jpg_large a/3.jpg?w=3 a/4.HEIC a/4.jpg.bak a/4.txt")
    (tmp_path / "a/LICENSE").write_text("Words.")
    os.mkfifo(tmp_path / "a/pipe")
    assert list(al.image_folder(tmp_path).source.files) == [
        f"a/{name}" for name in ("1", "2.jpg_large", "3.jpg?w=3", "4.HEIC")
    ]


def test_unicode_forms_are_one_name(tmp_path):
    names = ["flan", "tart", "\xe9clair"]
    paths = " ".join(f"{name}/1.jpg" for name in names)
    tree(tmp_path / "set/train", paths)
    for root in (tmp_path / "set/val", tmp_path / "mac"):
        data = al.image_folder(tree(root, normalize("NFD", paths)))
        assert data.classes == names
        for index, sample in enumerate(data):
            assert f"/{names[sample['label']]}/" in normalize("NFC", data.locate(index))
    assert named(tmp_path / "mac", classes=names[::-1]) == [names[2], *names[:2]]
    assert al.image_folder(tree(tmp_path / "mac", paths)).classes == names


def test_random_trees_are_read_as_torchvision_reads_them(tmp_path):
    rng = random.Random(0)
    for number in range(20):
        names = rng.sample(["a", "B", "c.d", "e-1", "n01", "zz", "car", "train"], rng.randint(2, 5))
        paths = [f"{name}/0.jpg" for name in names]
        paths += [f"{rng.choice(names)}/{rng.choice(['', 'x/', 'y/'])}{n}.PNG" for n in range(5)]
        root = tree(tmp_path / f"{number}/data", " ".join(paths))
        source, reference = al.image_folder(root).source, torchvision.datasets.ImageFolder(root)
        assert [(source.locate(n), source.labels[n]) for n in range(len(source))] == reference.imgs


@pytest.mark.parametrize(("folder", "inner"), [("", ""), ("", "images/"), ("zip/", "")])
def test_a_folder_with_metadata_is_opened_with_its_captions(tmp_path, folder, inner):
    tree(tmp_path, f"{folder}{inner}1.jpg")
    row = f'{{"file_name": "{inner}1.jpg", "text": "A cat"}}\n'
    (tmp_path / f"{folder}metadata.jsonl").write_text(row)
    (sample,) = al.image_folder(tmp_path)
    assert (sample["image"].shape, sample["text"]) == ((8, 8, 3), "A cat")
    tree(tmp_path, f"{folder}{inner}2.jpg")
    with pytest.raises(ValueError, match=r"does not list.*table\(\)"):
        al.image_folder(tmp_path)
    assert len(al.image_folder(tmp_path, ignore="metadata.*")) == 2


def test_a_second_copy_of_the_classes_is_no_class(tmp_path):
    tree(tmp_path, "all/cat/1.jpg all/dog/1.jpg all/all/cat/1.jpg all/all/dog/1.jpg")
    with pytest.raises(ValueError, match=r"a copy.*ignore=\['/all/all'\]"):
        al.image_folder(tmp_path)
    assert named(tmp_path, ignore=["/all/all"]) == ["cat", "dog"]


def test_the_numbered_parts_of_img2dataset_are_no_classes(tmp_path):
    for part in ("00000", "00001"):
        tree(tmp_path, f"{part}/{part}0.jpg {part}_stats.json")
        (tmp_path / part / f"{part}0.txt").write_text(part)
    with pytest.raises(ValueError, match=r"img2dataset.*paired_files"):
        al.image_folder(tmp_path)
    pairs = al.paired_files(image=tmp_path, text=tmp_path)
    assert [sample["text"] for sample in pairs] == ["00000", "00001"]


def test_the_pictures_of_a_dataset_card_are_not_its_samples(tmp_path):
    tree(tmp_path, "assets/teaser.jpg data/")
    rows = pa.table({"image": [JPEG] * 2, "label": [5, 3]})
    pq.write_table(rows, tmp_path / "data/train-00000-of-00001.parquet")
    assert [sample["label"] for sample in al.image_folder(tmp_path)] == [5, 3]


def test_flickr_s_numbered_names_and_path_objects_name_their_files(tmp_path):
    (tree(tmp_path, "a.jpg") / "token.txt").write_text("a.jpg#0\tA dog .\n")
    assert al.table(tmp_path / "token.txt", names=["image", "caption"])[0]["image"].shape == (
        8,
        8,
        3,
    )
    frame = pd.DataFrame([[tmp_path / "a.jpg", 4]])
    sample = al.table(frame, image_column=0)[0]
    assert (sample["image"].shape, sample["1"]) == ((8, 8, 3), 4)
    with pytest.raises(TypeError, match=r"table\(\)"):
        al.wrap(frame)
