import json
import shutil

from PIL import Image


def prepare(folder):
    images, objects = [], []
    for name in ("JPEGImages", "SegmentationClass"):
        (folder / "VOC" / name).mkdir(parents=True)
    (folder / "colours").mkdir()
    for number, path in enumerate(sorted(folder.glob("photos/ant/*.jpg"))):
        with Image.open(path) as image:
            size = {"width": image.width, "height": image.height}
            image.quantize(4).save(folder / f"VOC/SegmentationClass/{number}.png")
            colours = Image.new("RGB", image.size, (128, 0, 0))
        colours.paste((0, 128, 0), (5, 5, 25, 25))
        colours.save(folder / f"colours/{number}.png")
        shutil.copy(path, folder / f"VOC/JPEGImages/{number}.jpg")
        images.append({"id": number, "file_name": f"ant/{path.name}", **size})
        shape = {"bbox": [5, 5, 20, 20], "segmentation": [[5, 5, 25, 5, 5, 25]]}
        objects.append({"image_id": number, "category_id": 7, **shape})
    content = {"images": images, "annotations": objects, "categories": [{"id": 7, "name": "ant"}]}
    (folder / "instances.json").write_text(json.dumps(content))
    (folder / "VOC/train.txt").write_text("0\n1\n2\n")
    (folder / "VOC/val.txt").write_text("3\n")
