"""COCO's objects against pycocotools, and files that are paired by their names."""

import json
import random

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO

import anyloader as al
from anyloader import transforms as T
from anyloader._inspection.check import check
from anyloader.testing import assert_parity
from tests.helpers import assert_same, encode, picture

SIDES = ["nose", "left_eye", "right_eye"]


def write_coco(folder, change=lambda content: None):
    rng = np.random.default_rng(0)
    images = [
        {"id": 9 - n, "file_name": f"{n}.jpg", "height": 30 + n, "width": 44} for n in range(8)
    ]
    objects = []
    for image in images:
        (folder / image["file_name"]).write_bytes(encode(picture(image["height"], 44)))
        for number in range(0 if image["id"] == 4 else 3):
            noise = rng.random((image["height"], 44)) < rng.choice([0.02, 0.5, 1])
            code = coco_mask.encode(np.asfortranarray(noise, np.uint8))
            flat = np.r_[False, noise.T.ravel()]
            runs = np.diff([0, *np.flatnonzero(np.diff(flat)), noise.size]).tolist()
            polygons = rng.uniform(-3, 45, (2, 10)).round(2).tolist()
            shapes = [polygons, code | {"counts": code["counts"].decode()}, code | {"counts": runs}]
            objects.append(
                {
                    "id": len(objects),
                    "image_id": image["id"],
                    "category_id": [90, 3, 17][number],
                    "bbox": [2 + number, 3, 50, 10.5],
                    "segmentation": shapes[number],
                    "iscrowd": int(number == 2),
                    "keypoints": [5, 5, 2, 8, 4, 2, 2, 3, 1],
                }
            )
    names = {17: "cat", 3: "car", 90: "brush"}
    categories = [{"id": id, "name": name, "keypoints": SIDES} for id, name in names.items()]
    random.Random(0).shuffle(objects)
    content = {"images": images, "annotations": objects, "categories": categories}
    change(content)
    (folder / "a.json").write_text(json.dumps(content))
    return folder / "a.json"


@pytest.mark.filterwarnings("ignore:__array__:DeprecationWarning")
def test_objects_equal_pycocotools(tmp_path):
    path = write_coco(tmp_path)
    data, coco = al.coco_detection(path, tmp_path, masks=True, keypoints=True), COCO(path)
    assert data.classes == ["background", "car", "cat", "brush"]
    assert [each["image_id"] for each in data] == sorted(coco.imgs)
    for sample in data:
        objects = coco.imgToAnns[sample["image_id"]]
        assert data.category_ids[sample["labels"]].tolist() == [o["category_id"] for o in objects]
        assert sample["iscrowd"].tolist() == [each["iscrowd"] for each in objects]
        assert sample["boxes"].tolist() == [[each["bbox"][0], 3, 44, 13.5] for each in objects]
        assert sample["masks"].shape == (len(objects), *sample["image"].shape[:2])
        assert all(map(np.array_equal, sample["masks"], map(coco.annToMask, objects)))
    flipped = data.map(T.RandomHorizontalFlip(1))[0]["keypoints"][0]
    assert flipped.tolist() == [[38, 5, 2], [41, 3, 1], [35, 4, 2]]
    assert not al.coco_detection(path, tmp_path, crowds=False)[0]["iscrowd"].any()


def test_numbers_that_are_written_as_text_give_the_same_objects(tmp_path):
    path = write_coco(tmp_path)
    content = json.loads(path.read_text(), parse_int=str, parse_float=str)
    (tmp_path / "text.json").write_text(json.dumps(content))
    for crowds in (True, False):
        numbers, text = (
            al.coco_detection(each, tmp_path, True, True, crowds=crowds)[0]
            for each in (path, tmp_path / "text.json")
        )
        assert_same(text, numbers)


def test_a_detection_pipeline_has_parity_a_preview_and_a_pack(tmp_path):
    data = al.coco_detection(write_coco(tmp_path), tmp_path, masks=True)
    steps = [
        T.ScaleJitter((32, 32)),
        T.RandomCrop(32, pad_if_needed=True),
        T.RandomHorizontalFlip(),
    ]
    fixed = data.map(*steps, T.Normalize(0.5, 0.5), T.PadBoxes(3))
    assert_parity(fixed, batch_size=8)
    packed = al.pack(data, tmp_path / "pack", num_workers=0)._with_transforms(
        [fixed._reader.pipeline]
    )
    assert_same(*(al.Loader(each, 8, num_workers=0).batch_at(0) for each in (packed, fixed)))
    for each in (fixed, data.map(*steps, T.ListTargets())):
        (card, *_) = al.preview(each, batch_size=4).cards
        assert [strip.title.split(":")[0].split(".")[-1] for strip in card.strips] == [
            "image",
            "masks",
        ]


def test_a_pack_keeps_the_category_ids_and_the_sides_of_keypoints(tmp_path):
    data = al.coco_detection(write_coco(tmp_path), tmp_path, keypoints=True).subset([0, 1])
    for _ in ("written", "compared"):
        packed = al.pack(data, tmp_path / "pack", num_workers=0)
        assert packed.category_ids.tolist() == [-1, 3, 17, 90]
        assert_same(*(each.map(T.RandomHorizontalFlip(1))[0] for each in (packed, data)))


def test_the_image_is_turned_as_its_annotations_were_drawn(tmp_path):
    path, exif = write_coco(tmp_path), Image.Exif()
    exif[0x0112] = 6
    (tmp_path / "7.jpg").write_bytes(encode(picture(37, 44), exif=exif))
    (tmp_path / "6.jpg").write_bytes(encode(picture(44, 36), exif=exif))
    (tmp_path / "4.jpg").write_bytes(encode(picture(20, 20)))
    data = al.coco_detection(path, tmp_path)
    assert [data[n]["image"].shape[:2] for n in (0, 1)] == [(37, 44), (36, 44)]
    with pytest.raises(al.BadSampleError, match=r"44x34, and 4\.jpg has 20x20"):
        data[3]


def first(name, value):
    return lambda content: content["annotations"][0].update({name: value})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (first("category_id", 4), "category_id 4, which the file does not list"),
        (first("bbox", [1, 2, 3]), "expected 4 numbers in 'bbox'"),
        (first("segmentation", [[0, 0, 1e9, 0, 5, 5]]), "expected polygons"),
        (first("segmentation", {"counts": [5], "size": [1, 5]}), "expected polygons"),
        (lambda content: content.pop("categories"), "coco_captions"),
    ],
)
def test_a_wrong_annotation_is_named(tmp_path, change, cause):
    with pytest.raises(ValueError, match=cause):
        al.coco_detection(write_coco(tmp_path, change), tmp_path, masks=True)


def test_a_box_with_no_area_is_left_out_aloud(tmp_path, caplog):
    data = al.coco_detection(write_coco(tmp_path, first("bbox", [5, 5, 0, 3])), tmp_path)
    assert sum(len(each["boxes"]) for each in data) == 20 and "annotations[0]" in caplog.text


def test_damaged_run_lengths_are_refused_or_stay_inside_the_mask():
    from anyloader._media.kernels.maps import paint_runs

    rng = np.random.default_rng(0)
    code = coco_mask.encode(np.asfortranarray(rng.random((9, 7)) < 0.4, np.uint8))["counts"]
    for _ in range(2000):
        damaged, canvas = np.frombuffer(bytearray(code), np.uint8), np.zeros((27, 7), np.uint8)
        damaged[rng.integers(len(damaged), size=2)] = rng.integers(256, size=2)
        paint_runs(damaged[: rng.integers(1, 2 * len(code))], canvas[9:18])
        assert not canvas[:9].any() and not canvas[18:].any()


def write_files(root, names):
    for name in names:
        (path := root / name).parent.mkdir(parents=True, exist_ok=True)
        if name.lower().endswith(".txt"):
            path.write_bytes(b"\xef\xbb\xbfA caption\r\n")
        elif name.endswith(".png"):
            ids = Image.fromarray(np.full((6, 8), len(name), np.uint8))
            ids.putpalette(list(range(256)) * 3)
            ids.save(path)
        else:
            path.write_bytes(encode(picture(6, 8)))


def test_files_are_paired_by_their_stems(tmp_path):
    names = ["i/b.JPG", "i/b.txt", "i/x/a.1.jpeg", "i/x/a.1.TXT", "m/b.png", "m/x/a.1.png"]
    write_files(tmp_path, [*names, "i/._b.jpg"])
    data = al.paired_files(image=tmp_path / "i", mask=tmp_path / "m", text=tmp_path / "i")
    assert [(s["mask"][0, 0], s["text"]) for s in data] == [(7, "A caption"), (11, "A caption")]
    assert data.map(T.Resize((3, 4)))[1]["mask"].shape == (3, 4)
    assert data.locate(1) == str(tmp_path / "i/x/a.1.jpeg")
    write_files(tmp_path, ["i/c.jpg"])
    with pytest.raises(ValueError, match=r"i/c\.jpg has no partner in mask="):
        al.paired_files(image=tmp_path / "i", mask=tmp_path / "m")
    (tmp_path / "train.txt").write_text("x/a.1\r\n\r\nb\r\n")
    listed = al.paired_files(
        image=tmp_path / "i", mask=tmp_path / "m", stems=tmp_path / "train.txt"
    )
    assert [each["mask"][0, 0] for each in listed] == [11, 7]


def test_patterns_pair_files_whose_names_end_differently(tmp_path):
    ends = ["left/ulm/ulm_1_left.jpg", "fine/ulm/ulm_1_fine_ids.png", "fine/ulm/ulm_1_fine_c.png"]
    write_files(tmp_path, ends)
    image, mask = f"{tmp_path}/left/**/*_left.jpg", f"{tmp_path}/fine/*/*_fine_ids.png"
    assert al.paired_files(image=image, mask=mask)[0]["mask"][0, 0] == len(ends[1])
    with pytest.raises(ValueError, match="give a pattern"):
        al.paired_files(image=tmp_path / "left", mask=tmp_path / "fine")
    write_files(tmp_path, ["both/a.jpg", "both/a.png"])
    with pytest.raises(ValueError, match="could both be the 'image'"):
        al.paired_files(image=tmp_path / "both", mask=tmp_path / "both")


def test_a_stem_with_its_extension_is_refused_with_the_right_one(tmp_path):
    Image.new("RGB", (4, 4)).save(tmp_path / "a.jpg")
    with pytest.raises(ValueError, match=r"without its extension\. Write 'a'"):
        al.paired_files(image=tmp_path, stems=["a.jpg"])


def test_objects_that_are_opened_as_captions_name_the_right_call(tmp_path):
    objects = [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [0, 0, 1, 1]}]
    content = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": objects}
    (tmp_path / "instances.json").write_text(json.dumps(content))
    with pytest.raises(ValueError, match="coco_detection"):
        al.coco_captions(tmp_path / "instances.json", tmp_path)


@pytest.mark.parametrize("modes", [("P", "RGB"), ("RGB", "L")])
def test_a_mask_of_colours_among_plain_ones_is_reported_and_explained(tmp_path, modes):
    for name, mode in zip("ab", modes, strict=True):
        Image.new("RGB", (4, 6)).save(tmp_path / f"{name}.jpg")
        Image.fromarray(picture(6, 4)).convert(mode).save(tmp_path / f"{name}.png")
    data = al.paired_files(image=f"{tmp_path}/*.jpg", mask=f"{tmp_path}/*.png")
    assert len(check(data, 0).as_dict()["fields"]["mask"]["types"]) == 2
    with pytest.raises(al.PipelineError, match="colours into class numbers"):
        next(iter(al.Loader(data, 2, num_workers=0)))
