import json

from tests.tfds_data import write_examples


def prepare(folder):
    coco = {
        "images": [{"id": 9, "file_name": "ant/000.jpg"}],
        "annotations": [{"image_id": 9, "caption": text} for text in ("An ant.", "An insect.")],
    }
    (folder / "captions.json").write_text(json.dumps(coco))
    images = [
        {"filepath": "ant", "filename": f"{n:03}.jpg", "cocoid": n, "split": split}
        | {"sentences": [{"raw": "An ant."}]}
        for n, split in enumerate(["train", "restval", "test"])
    ]
    (folder / "dataset_coco.json").write_text(json.dumps({"images": images}))
    for shard, name in enumerate(["ant", "bee", "cat"]):
        labelled = {"image/class/label": shard + 1, "image/class/text": name}
        files = sorted((folder / "photos" / name).iterdir())
        rows = [labelled | {"image/encoded": file.read_bytes()} for file in files]
        write_examples(folder / f"imagenet/train-{shard:05}-of-00003", rows)
