import gzip

from datasets import ClassLabel, Dataset, Features, Image

from tests.helpers import write_folder


def prepare(folder):
    write_folder(folder / "photos/train", ["ant", "bee", "cat"], 2)
    (folder / "pairs.csv").write_text(
        'id,file,caption,votes\n007,ant/000.jpg,"An ant, walking",3\n008,bee/000.jpg,NA,\n'
    )
    (folder / "captions.txt").write_text("image,caption\n000.jpg,An ant .\n")
    (folder / "ids.csv.gz").write_bytes(gzip.compress(b"id,label\n000,1\n"))
    photo = (folder / "photos/train/ant/000.jpg").read_bytes()
    (folder / "listed").mkdir()
    (folder / "listed/0.jpg").write_bytes(photo)
    (folder / "listed/metadata.jsonl").write_text('{"file_name": "0.jpg", "text": "An ant"}\n')
    features = Features(image=Image(), label=ClassLabel(names=["ant", "bee"]))
    rows = Dataset.from_dict({"image": [{"bytes": photo}], "label": [0]}, features)
    rows.save_to_disk(folder / "saved")
    for split in ("train", "test"):
        rows.to_parquet(folder / f"clone/data/{split}-00000-of-00001.parquet")
