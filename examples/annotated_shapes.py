"""Generated images of triangles, with COCO's annotations and with label maps."""

import json
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue")


def write_shapes(folder: Path, count: int = 32) -> Path:
    """Write images/, masks/ and instances.json in `folder`, and return the last."""
    rng, images, objects = np.random.default_rng(0), [], []
    for name in ("images", "masks"):
        (folder / name).mkdir()
    for number in range(count):
        size = rng.integers(96, 160, 2).tolist()
        image, mask = Image.new("RGB", size, "grey"), Image.new("L", size)
        for label in rng.integers(1, len(COLOURS) + 1, rng.integers(4)).tolist():
            x, y, side = rng.integers((0, 0, 24), (size[0] - 48, size[1] - 48, 48)).tolist()
            corners = [x, y, x + side, y, x, y + side]
            ImageDraw.Draw(image).polygon(corners, COLOURS[label - 1])
            ImageDraw.Draw(mask).polygon(corners, label)
            shape = {"bbox": [x, y, side, side], "segmentation": [corners]}
            objects.append({"image_id": number, "category_id": label, **shape})
        image.save(folder / f"images/{number}.jpg")
        mask.save(folder / f"masks/{number}.png")
        images.append(
            {"id": number, "file_name": f"{number}.jpg", "width": size[0], "height": size[1]}
        )
    categories = [{"id": label, "name": name} for label, name in enumerate(COLOURS, 1)]
    content = {"images": images, "annotations": objects, "categories": categories}
    (path := folder / "instances.json").write_text(json.dumps(content))
    return path
