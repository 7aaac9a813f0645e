import json

from tests.helpers import write_folder


def prepare(folder):
    write_folder(folder / "photos/train", ["ant", "bee", "cat"], 2)
    write_folder(folder / "photos/val", ["bee", "cat"], 2)
    coco = {
        "images": [{"id": 9, "file_name": "ant/000.jpg"}],
        "annotations": [{"image_id": 9, "caption": text} for text in ("An ant.", "An insect.")],
    }
    (folder / "captions.json").write_text(json.dumps(coco))
