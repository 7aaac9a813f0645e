"""Writes the small datasets that `cases.py` opens. Only `make.py` runs this, beside a release."""

import io
import json
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.helpers import encode, picture
from tests.recipe_files import write_albef, write_coco, write_shards, write_virtex_lmdb
from tests.tars import write_tar
from tests.text_helpers import write_clip_bpe
from tests.tfds_data import import_tfds, prepare

ANIMALS = ["ant", "bee", "cat"]
PHOTOS = [f"{ANIMALS[n % 3]}/{n}.jpg" for n in range(11)]
CAPTIONS = [" ".join(["a dog on the left", *["cat"] * (n % 5), "é猫"[n % 2]]) for n in range(11)]
CONFIG = """\
datasets: pets, questions
dataset_config:
  pets:
    builder: image_folder
    root: photos
    processors:
      crop: {type: RandomResizedCrop, params: {size: 12}}
      scale: {type: Normalize, params: {mean: IMAGENET_MEAN, std: IMAGENET_STD}}
  questions:
    builder: table
    paths: tables/plain.csv
    columns: [text]
    processors:
      words: {type: vocab, params: {vocab: words.txt, max_length: 6, preprocessor: simple_sentence}}
mixing:
  type: ratios
  params: {sampling_ratios: {pets: 2, questions: 1}, steps_per_epoch: 4}
loader: {global_batch_size: 4, drop_last: true}
"""


def write(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content.encode() if isinstance(content, str) else content)


def photo(number):
    """Every fourth is large enough to be tiled in a pack."""
    height, width = (88, 120) if number % 4 == 0 else (20 + 3 * number, 45 - 2 * number)
    return encode(picture(height, width, number), subsampling=number % 3, progressive=number == 5)


def write_folders():
    for number, name in enumerate(PHOTOS):
        write(f"photos/{name}", photo(number))
    for number, name in enumerate(["10/a", "10/b", "2/a", "2/b", "1/c"]):
        write(f"numbered/{name}.jpg", photo(number))
        write(f"flat/{name.replace('/', '')}.jpg", photo(number))
    for number, name in enumerate(["train/ant/0", "train/bee/0", "train/cat/0", "val/cat/0"]):
        write(f"splits/{name}.jpg", photo(number))
        write(f"splits/{name}1.jpg", photo(number + 4))
    odd = ["Zebra/B.JPG", "Zebra/a.jpeg", "Zebra/deep/a.jpg", "a b/10.jpg", "a b/9.jpg"]
    odd += ["caf\u00e9/\u00e9.jpg", "cafe\u0301s/e\u0301.jpg", "cafe\u0301s/f.jpg"]
    for number, name in enumerate(odd):
        write(f"odd/{name}", photo(number))
    write("odd/Zebra/._a.jpeg", b"not an image")
    write("odd/Zebra/notes.txt", b"not an image")
    write("odd/Zebra/grey.jpg", encode(picture(20, 24)[..., 0]))
    write("odd/Zebra/c.png", encode(picture(20, 24), "PNG"))
    write("odd/Zebra/d.webp", encode(picture(20, 24), "WEBP", lossless=True))
    write("odd/Zebra/turned.jpg", encode(picture(20, 24), exif=TURNED))


# EXIF data that holds only an orientation of 6.
TURNED = b"Exif\0\0MM\0*\0\0\0\x08\0\x01\x01\x12\0\x03\0\0\0\x01\0\x06\0\0\0\0\0\0"


def write_tables():
    rows = [
        {"image": name, "text": CAPTIONS[n], "label": n % 3, "id": f"{n:03}", "score": n / 4}
        for n, name in enumerate(PHOTOS)
    ]

    def lines(rows, separator=",", end="\n", header=True):
        cells = [rows[0].keys()] * header + [row.values() for row in rows]
        return "".join(separator.join(map(str, each)) + end for each in cells)

    def json_lines(rows):
        return "".join(json.dumps(row) + "\n" for row in rows)

    write("tables/plain.csv", lines(rows))
    write("tables/plain.tsv", lines(rows, "\t"))
    write("tables/headless.csv", lines(rows, header=False))
    write("tables/excel.csv", "\ufeff" + lines(rows, ";", "\r\n") + ";;;;\r\n\r\n")
    write("tables/titled.csv", "Pairs of 2024\n\n" + lines(rows))
    quoted = [row | {"text": f'"{row["text"]}, ""said""\nnobody"'} for row in rows]
    write("tables/quoted.csv", lines(quoted).replace("\nbee", "\n\nbee").rstrip())
    write("tables/gaps.csv", "text,votes\nNA,3\nnull,\n,5\nb,6\nc,\n")
    write("tables/array.json", json.dumps(rows, indent=1, ensure_ascii=False))
    write("tables/lines.jsonl", json_lines(rows))
    nested = [{"meta": {"n": n, "name": f"n{n}"}, "pair": [n, 2 * n]} for n in range(9)]
    write("tables/nested.jsonl", json_lines(nested).replace("\n", "\r\n\r\n"))
    write("tables/parts/part-10.csv", lines(rows[:4]))
    write("tables/parts/part-2.csv", lines(rows[4:9]))
    write("tables/parts/part-3.jsonl", json_lines(rows[9:]))
    long = [{"text": f"line {n % 997} of a long table", "label": n % 997} for n in range(50_000)]
    write("tables/long.csv", lines(long))
    write("tables/long.jsonl", json_lines(long))
    write("tables/long.json", json.dumps(long, indent=1))
    quoted = [row | {"text": f'"{row["text"]},\r\n""so"""'} for row in long]
    write("tables/long_quoted.csv", "\ufeff" + lines(quoted, end="\r\n"))
    pq.write_table(pa.Table.from_pylist(rows), "tables/paths.parquet", row_group_size=4)
    inside = [row | {"image": {"bytes": photo(n), "path": None}} for n, row in enumerate(rows)]
    for number, (part, codec) in enumerate([(inside[:7], "snappy"), (inside[7:], "none")]):
        path = f"tables/train-{number:05}-of-00002.parquet"
        pq.write_table(pa.Table.from_pylist(part), path, row_group_size=3, compression=codec)


def write_caption_sets():
    captions = [[CAPTIONS[n], "to the right", "a cat"][: 2 + n % 2] for n in range(9)]
    write_coco(Path("coco"), "train", captions)
    write_virtex_lmdb(Path("virtex"), "train", captions)
    Path("virtex/serialized_train.lmdb-lock").unlink()
    images = [{"id": 7 * n % 11, "file_name": name} for n, name in enumerate(PHOTOS)]
    notes = [{"image_id": n % 11, "caption": CAPTIONS[n % 7]} for n in range(25)]
    write("unsorted.json", json.dumps({"images": images, "annotations": notes}))
    for name in ("albef", "nemo"):
        Path(name).mkdir()
    write_albef(Path("albef"), [(f"id{n // 2}", CAPTIONS[n]) for n in range(9)], captions[:5])
    write_shards(Path("nemo"), [11, 10], lambda number: CAPTIONS[number % 11])
    write_clip_bpe(Path("tokenizer.json"))
    write("words.txt", "a\ndog\non\nthe\n")
    write("config.yaml", CONFIG)


def write_tars():
    def members(n):
        array = io.BytesIO()
        np.save(array, np.arange(3, dtype=np.float32) * n)
        parts = {"jpg": photo(n), "txt": CAPTIONS[n], "cls": str(n % 3), "npy": array.getvalue()}
        parts["json"] = json.dumps({"width": n, "name": f"n{n}"})
        stem = f"{'long' * 30}/{n}" if n == 6 else f"{97 * n % 11:04}"
        return [(f"{stem}.{extension}", data) for extension, data in parts.items()]

    for folder in ("shards", "indexed"):
        write_tar(Path(f"{folder}/0.tar"), [each for n in range(5) for each in members(n)])
        apart = [each for n in range(5, 11) for each in members(n)]
        write_tar(Path(f"{folder}/1.tar"), apart[::2] + apart[1::2])


def write_tfds():
    kinds = import_tfds().features
    features = {
        "image": kinds.Image(),
        "text": kinds.Text(),
        "label": kinds.ClassLabel(names=ANIMALS),
        "mask": kinds.Image(shape=(4, 5, 1)),
        "depth": kinds.Image(shape=(4, 5, 1), dtype=np.uint16),
        "vector": kinds.Tensor(shape=(2,), dtype=np.float32),
    }
    grid = np.arange(20).reshape(4, 5)
    for file_format in ("tfrecord", "array_record", "parquet"):
        rows = [
            {"image": io.BytesIO(photo(n)), "text": CAPTIONS[n], "label": n % 3}
            | {"mask": io.BytesIO(encode((grid + n).astype(np.uint8), "PNG"))}
            | {"depth": io.BytesIO(encode((grid * 999 + n).astype(np.uint16), "PNG"))}
            | {"vector": [n, n / 2]}
            for n in range(11)
        ]
        splits = {"train": rows[:8], "test": rows[8:]}
        prepare(Path("tfds", file_format).absolute(), file_format, features, splits, shards=2)


def write_videos():
    """The clips are lossless RGB, which every build of FFmpeg decodes to the same bytes."""
    Path("videos").mkdir()
    scene = picture(24, 32) & 0xE0
    for number in range(5):
        with av.open(f"videos/clip {number}.mp4", "w") as container:
            options = {"qp": "0", "g": "12"}
            stream = container.add_stream("libx264rgb", 30, options, height=24, width=32)
            stream.pix_fmt = "rgb24"
            for time in range(14 + 4 * number):
                frame = av.VideoFrame.from_ndarray(np.roll(scene, (number, time), axis=(0, 1)))
                container.mux(stream.encode(frame))
            container.mux(stream.encode())
    for split, count in (("train", 23), ("val", 5), ("test", 2)):
        write(f"videos/{split}.csv", "".join(f"clip {n % 5}.mp4 {n % 4}\n" for n in range(count)))
    write("videos/named.txt", "".join(f"clip {n}.mp4,{ANIMALS[-n % 3]}\n" for n in range(5)))
    write("videos/bare.txt", "".join(f"clip {n}.mp4\n" for n in range(5)))
    rows = "".join(f"{n},clip {n}.mp4,{n % 2}\n" for n in range(5))
    write("videos/headed.csv", "id,path,label\n" + rows)

    for time in range(16):
        write(f"frames/{time}.jpg", encode(np.roll(scene, time, axis=1)))

    def frame_list(path, counts):
        lines = ["original_vido_id video_id frame_id path labels"]
        for video, (name, count) in enumerate(counts.items()):
            lines += [
                f'{name} {video} {n} {(n + video) % 16}.jpg "{n % 2},3"' for n in range(count)
            ]
        write(path, "\n".join(lines) + "\n")

    classes = {"Pushing something": "0", "Putting something on something": "1"}
    templates = ["Pushing [something]", "Putting [something] on [something]"]
    records = [{"id": str(3 * n % 7), "template": templates[n % 2]} for n in range(7)]
    frame_list("frames/train.csv", {str(n): 9 + n for n in range(7)})
    write("frames/something-something-v2-train.json", json.dumps(records))
    write("frames/something-something-v2-labels.json", json.dumps(classes))
    frame_list("frames/films.csv", {"filmB": 200, "filmA": 200})
    boxes = [
        f"{film},{second:04},0.{1 + person}00,0.200,0.{6 + person}00,0.900,{action},0.95\n"
        for film in ("filmA", "filmB")
        for second in range(902, 906)
        for person in range(1 + second % 3)
        for action in (1 + person, 80)
    ]
    write("frames/boxes.csv", "".join(boxes))


def write_inputs():
    """Into the current folder."""
    for each in (write_folders, write_tables, write_caption_sets, write_tars, write_tfds):
        each()
    write_videos()
