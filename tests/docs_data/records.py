import json


def prepare(folder):
    coco = {
        "images": [{"id": 9, "file_name": "ant/000.jpg"}],
        "annotations": [{"image_id": 9, "caption": text} for text in ("An ant.", "An insect.")],
    }
    (folder / "captions.json").write_text(json.dumps(coco))
