"""COCO's annotations of objects: boxes, masks and keypoints."""

import json
import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Unpack

import numpy as np

from anyloader._core.digest import digest
from anyloader._core.errors import Origin, bad_sample, needs_extra
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._media.decoding import Decoding, ImageOptions
from anyloader._media.image_cache import ImageCache
from anyloader._media.instance_masks import InstanceMasks
from anyloader._media.pixels import Pixels
from anyloader._sources.coco import CocoImages, one_file
from anyloader._sources.coco_files import Entry, entries, read_object
from anyloader._sources.file_names import same_form
from anyloader._sources.image_paths import as_root, open_image_at
from anyloader._storage.index import DependOn, Index, Strings, cached_index

# No image is this large, and the time that a polygon takes grows with its coordinates.
_FARTHEST = 1 << 17

logger = logging.getLogger("anyloader")


class CocoDetection(CocoImages):
    _maker = "coco_detection"

    def __init__(
        self,
        annotations: str,
        image_root: str,
        asked: tuple[bool, bool, bool],
        classes: Sequence[str] | None,
        decoding: Decoding,
    ) -> None:
        scan = partial(_scan, annotations, *asked)
        index = cached_index("coco-objects2", (annotations, asked), scan)
        super().__init__(annotations, image_root, decoding, index)
        self._arrays, notes = index.arrays, index.notes
        self._shapes = Strings(index, "shapes") if asked[0] else None
        self._has_keypoints, self.keypoint_pairs = asked[1], notes["pairs"]
        names = [same_form(name) for _, name in notes["categories"]]
        self.classes = ["background", *names] if classes is None else list(map(same_form, classes))
        if unknown := [name for name in names if name not in self.classes]:
            raise ValueError(f"{annotations} has categories that classes lacks: {unknown[:10]}.")
        own = range(1, len(names) + 1) if classes is None else map(self.classes.index, names)
        self._labels = np.fromiter(own, np.int64)
        ids = dict(zip(self._labels.tolist(), (id for id, _ in notes["categories"]), strict=True))
        self.category_ids = [ids.get(label, -1) for label in range(len(self.classes))]
        if notes["empty"]:
            logger.warning(
                "%s has %d objects whose box has no area inside its image, such as %s. No detector "
                "can train on those, so they are left out.",
                annotations,
                *notes["empty"],
            )

    def read_cached(self, index: int, cache: ImageCache | None) -> Sample:
        arrays, origin = self._arrays, Origin(self.locate, index)
        rows = slice(*arrays["starts"][index : index + 2].tolist())
        height, width = arrays["sizes"][index].tolist()
        sample = {"image": self._image(index, (height, width), cache)} if self._with_images else {}
        sample |= {
            "image_id": json.loads(str(self._ids[index])),
            "boxes": arrays["boxes"][rows],
            "labels": self._labels[arrays["categories"][rows]],
            "iscrowd": arrays["iscrowd"][rows],
        }
        if self._shapes is not None:
            shapes = [self._shapes[row] for row in range(rows.start, rows.stop)]
            sample["masks"] = Pixels._of(InstanceMasks(shapes, (height, width), origin), flat=True)
        if self._has_keypoints:
            sample["keypoints"] = arrays["keypoints"][rows]
        return sample

    def _image(self, index: int, size: tuple[int, int], cache: ImageCache | None) -> Any:
        """The image, with or without its EXIF turn: whichever has the size that the file states."""
        opened = partial(open_image_at, self.image_root, self._files[index], self.locate(index))
        if (image := opened(self.decoding, cache)).size == size:
            return image
        if (
            other := opened(replace(self.decoding, exif=not self.decoding.exif), cache)
        ).size == size:
            return other
        raise bad_sample(
            self.locate(index),
            f"its annotations are for an image of {size[1]}x{size[0]}, and {self._files[index]} "
            f"has {image.size[1]}x{image.size[0]} pixels",
        )


def _scan(location: str, masks: bool, keypoints: bool, crowds: bool, depend_on: DependOn) -> Index:
    depend_on(location)
    content = read_object(location)

    def section(name: str) -> list[Entry]:
        items = content.get(name, [] if name == "annotations" else None)  # Test files have none.
        if not isinstance(items, list):
            remedy = " For captions, use coco_captions()." * (name == "categories")
            raise ValueError(f'{location} has no "{name}" list, as COCO\'s instances have.{remedy}')
        return list(entries(location, name, items))

    images, categories = (_by_id(section(name)) for name in ("images", "categories"))
    if not images:
        raise ValueError(f"{location} has no images.")
    sizes = np.array([[e.numbers("height", ()), e.numbers("width", ())] for e in images.values()])
    numbers = {id: n for n, id in enumerate(images)}, {id: n for n, id in enumerate(categories)}
    objects = [each for each in section("annotations") if crowds or not each.flag("iscrowd")]
    image, category = (
        np.array([_number(each, name, known) for each in objects], np.int64)
        for name, known in zip(("image_id", "category_id"), numbers, strict=True)
    )
    boxes = np.array([each.numbers("bbox", (4,)) for each in objects]).reshape(-1, 4)
    boxes[:, 2:] += boxes[:, :2]
    boxes = boxes.clip(0, np.tile(sizes[image, ::-1], 2)).astype(np.float32)
    has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
    empty = np.flatnonzero(~has_area)
    rows = np.flatnonzero(has_area)[np.argsort(image[has_area], kind="stable")]
    kept = [objects[row] for row in rows.tolist()]
    arrays = {
        "sizes": sizes.astype(np.int64),
        "starts": image[rows].searchsorted(np.arange(len(images) + 1)),
        **Strings.pack("files", (each.text("file_name") for each in images.values())),
        **Strings.pack("ids", map(json.dumps, images)),
    }
    notes = {
        "digest": digest(*(arrays[name] for name in arrays if name != "starts")),
        "categories": [(id, each.text("name")) for id, each in categories.items()],
        "empty": [len(empty), f"annotations[{objects[empty[0]].number}]"] if len(empty) else None,
        "pairs": _side_pairs(list(categories.values())),
    }
    arrays |= {
        "boxes": boxes[rows],
        "categories": category[rows],
        "iscrowd": np.array([each.flag("iscrowd") for each in kept], np.int64),
    }
    if masks:
        arrays |= Strings.pack("shapes", map(_shape, kept, sizes[image[rows]].tolist()))
    if keypoints:
        arrays["keypoints"] = _keypoints(location, kept)
    return Index(arrays, notes)


def _by_id(section: list[Entry]) -> dict[int | str, Entry]:
    found: dict[int | str, Entry] = {}
    for entry in section:
        if found.setdefault(entry.id("id"), entry).content != entry.content:
            raise ValueError(f"{entry} has the id of {found[entry.id('id')]}. Give each its own.")
    return dict(sorted(found.items(), key=lambda item: (isinstance(item[0], str), item[0])))


def _number(entry: Entry, name: str, numbers: dict[int | str, int]) -> int:
    if (number := numbers.get(entry.id(name))) is None:
        raise ValueError(
            f"{entry} has the {name} {entry.get(name)!r}, which the file does not list. Add it, or "
            "remove this object."
        )
    return number


def _shape(entry: Entry, size: list[float]) -> str:
    """An object's segmentation as JSON, once it is known to be safe to draw."""
    shape = entry.get("segmentation")
    try:
        if isinstance(shape, dict):
            counts = shape["counts"]
            runs = None if isinstance(counts, str) else np.array(counts, np.uint32)
            sides = [int(side) for side in shape["size"]]
            if sides == size and (runs is None or runs.sum() == size[0] * size[1]):
                return json.dumps(
                    {"counts": counts if runs is None else runs.tolist(), "size": sides}
                )
        elif (polygons := [np.array(each, np.float64) for each in shape]) and all(
            p.ndim == 1 and len(p) % 2 == 0 and np.abs(p).max() < _FARTHEST for p in polygons
        ):
            # Two points enclose nothing, and pycocotools would take them for a box.
            return json.dumps([p.tolist() for p in polygons if len(p) > 4], separators=(",", ":"))
    except (KeyError, TypeError, ValueError, OverflowError):
        pass
    raise ValueError(
        f"{entry}: expected polygons, or run lengths for an image of the size {size}, in "
        f"'segmentation', and found {shape!r:.100}. Correct it, or leave out masks=True."
    )


def _keypoints(location: str, objects: list[Entry]) -> np.ndarray:
    """float32 (objects, K, 3). An object that has none gets points that are not visible."""
    count = next((len(points) for each in objects if (points := each.get("keypoints"))), 0)
    if objects and (not count or count % 3):
        raise ValueError(
            f"{location} has no keypoints as x, y and visibility. COCO's are in the files whose "
            "names start with person_keypoints."
        )
    points = np.zeros((len(objects), count), np.float32)
    for row, each in enumerate(objects):
        if each.get("keypoints"):
            points[row] = each.numbers("keypoints", (count,))
    return points.reshape(len(objects), count // 3, 3)


def _side_pairs(categories: list[Entry]) -> list[tuple[int, int]] | None:
    """The keypoints named alike but for "left" and "right", if all categories name the same."""
    named = [names for each in categories if (names := each.get("keypoints"))]
    if not named or any(names != named[0] for names in named):
        return None
    names = [str(name).lower() for name in named[0]]
    sides = [(n, name.replace("left", "right")) for n, name in enumerate(names) if "left" in name]
    if not sides or any(other not in names for _, other in sides):
        return None
    return [(number, names.index(other)) for number, other in sides]


def coco_detection(
    annotations: str | os.PathLike[str],
    image_root: str | os.PathLike[str],
    masks: bool = False,
    keypoints: bool = False,
    *,
    crowds: bool = True,
    classes: Sequence[str] | None = None,
    **decoding: Unpack[ImageOptions],
) -> Dataset:
    """A sample for each image of a COCO file of objects, in the order of the ids.

    Its fields are `image`, `image_id` and, for its N objects, float32 `boxes` (N, 4) as x1, y1, x2,
    y2, int64 `labels` and `iscrowd`. Labels count from 1 with no gaps, since torchvision's models
    keep 0 for the background. `data.classes[label]` is a label's name, and
    `data.category_ids[label]` its id in the file. Boxes are clipped to their image.

    Args:
        annotations: A file such as instances_train2017.json.
        image_root: The folder that its file names start from.
        masks: Whether to add uint8 `masks` (N, H, W). This needs the `detection` extra.
        keypoints: Whether to add float32 `keypoints` (N, K, 3).
        crowds: Whether to keep the objects that stand for a whole crowd.
        classes: The name of each label from 0 up, such as those of the training split.
        **decoding: `exif`, `background`, `color` and `value_range`, as `open_image` describes them.

    Examples:
        >>> sample = al.coco_detection("instances.json", "photos", masks=True)[0]
        >>> sample["boxes"].tolist(), sample["labels"].tolist(), sample["masks"].shape
        ([[5.0, 5.0, 25.0, 25.0]], [1], (1, 40, 70))
    """
    if masks:
        with needs_extra("detection"):
            import pycocotools  # noqa: F401
    asked = bool(masks), bool(keypoints), bool(crowds)
    return Dataset(
        CocoDetection(
            one_file(annotations), as_root(image_root), asked, classes, Decoding.of(decoding)
        )
    )
