"""Captions in COCO's or Karpathy's JSON, and the folder of images that they describe."""

import copy
import os
from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import Any, Self, Unpack

import numpy as np

from anyloader._core.digest import digest
from anyloader._core.errors import Origin, check_choice
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._media.decoding import Decoding, ImageOptions
from anyloader._media.image_cache import ImageCache
from anyloader._sources.coco_files import read_captions
from anyloader._sources.image_paths import as_root, image_urls, open_image_at
from anyloader._storage import expand, is_remote
from anyloader._storage.index import DependOn, Index, Strings, cached_index

_FIELDS = ("image", "image_id", "captions")


class CocoImages(BuiltInSource):
    """What the sources of COCO's captions and objects share: a sample for each listed image."""

    _maker: str  # The function that opens it.

    def __init__(self, annotations: str, image_root: str, decoding: Decoding, index: Index) -> None:
        self.annotations, self.image_root, self.decoding = annotations, image_root, decoding
        self.is_remote, self._with_images = is_remote(image_root), True
        self._ids = index.arrays["ids"] if "ids" in index.arrays else Strings(index, "ids")
        self._files, self._digest = Strings(index, "files"), index.notes["digest"]

    def __len__(self) -> int:
        return len(self._files)

    def __repr__(self) -> str:
        return f"{self._maker}({self.annotations!r})"

    def __getitem__(self, index: int) -> Sample:
        return self.read_cached(index, None)

    @abstractmethod
    def read_cached(self, index: int, cache: ImageCache | None) -> Sample: ...

    def own_files(self, indices: Sequence[int]) -> list[str]:
        paths = (self._files[index] for index in indices if self._with_images)
        return image_urls(self.image_root, paths)

    def narrow(self, fields: Sequence[str]) -> Self:
        narrowed = copy.copy(self)
        narrowed._with_images = "image" in fields
        return narrowed

    def locate(self, index: int) -> str:
        return f"{self.annotations}, image {self._ids[index]}"

    def identity(self) -> str:
        return f"{self._maker}:{self._digest}"


class CocoCaptions(CocoImages):
    _maker = "coco_captions"

    def __init__(self, annotations: str, root: str, splits: list[str], decoding: Decoding) -> None:
        index = cached_index("coco2", (annotations, splits), partial(_scan, annotations, splits))
        super().__init__(annotations, root, decoding, index)
        self._captions, self._starts = Strings(index, "captions"), index.arrays["starts"]

    def read_cached(self, index: int, cache: ImageCache | None) -> Sample:
        sample: Sample = {}
        if self._with_images:
            path, origin = self._files[index], Origin(self.locate, index)
            sample["image"] = open_image_at(self.image_root, path, origin, self.decoding, cache)
        image_id = self._ids[index] if isinstance(self._ids, Strings) else int(self._ids[index])
        return sample | {"image_id": image_id, "captions": self._texts(index)}

    def column(self, name: str) -> Any:
        """One field of every sample. Images give their paths."""
        check_choice("name", name, _FIELDS)
        if name == "image_id":
            return list(self._ids) if isinstance(self._ids, Strings) else self._ids.copy()
        return list(self._files if name == "image" else map(self._texts, range(len(self))))

    def _texts(self, index: int) -> list[str]:
        return [self._captions[n] for n in range(*self._starts[index : index + 2].tolist())]


def _scan(location: str, splits: list[str], depend_on: DependOn) -> Index:
    depend_on(location)
    images = read_captions(location, splits)
    ids: list[Any] = [each.id for each in images]
    arrays = {
        **(
            Strings.pack("ids", ids)
            if isinstance(ids[0], str)
            else {"ids": np.array(ids, np.int64)}
        ),
        "starts": np.cumsum([0, *(len(each.captions) for each in images)]),
        **Strings.pack("files", (each.file for each in images)),
        **Strings.pack("captions", (caption for each in images for caption in each.captions)),
    }
    return Index(arrays, {"digest": digest(*arrays.values())})


def one_file(annotations: str | os.PathLike[str]) -> str:
    """The location of the one file that a path, a glob or a folder names."""
    location, *others = expand(annotations, (".json",))
    if others:
        raise ValueError(f"{annotations} names several files. Open each, and concat() them.")
    return location


def coco_captions(
    annotations: str | os.PathLike[str],
    image_root: str | os.PathLike[str],
    *,
    split: str | Sequence[str] | None = None,
    **decoding: Unpack[ImageOptions],
) -> Dataset:
    """Open COCO's caption annotations, or Karpathy's splits of COCO or Flickr.

    Args:
        annotations: A JSON file or URL, such as captions_train2017.json or dataset_coco.json.
        image_root: Where the images' paths start. For dataset_coco.json, it is the folder that
            holds train2014 and val2014.
        split: For a file of Karpathy's that holds several: "val", "test", "train+restval", a list
            of such names, or "all".
        **decoding: `exif`, `background`, `color` and `value_range`, as `open_image` describes them.

    Returns:
        A dataset with a sample for each image, in the order of the ids. Its fields are `image`,
        uint8 (H, W, 3), `image_id`, and `captions`, a list of strings. The ids are integers, unless
        one of them is other text than a plain number, in which case all are text.

    Examples:
        >>> al.coco_captions("captions.json", "photos")[0]["captions"]
        ['An ant.', 'An insect.']
    """
    splits = split.split("+") if isinstance(split, str) else list(split or ())
    return Dataset(
        CocoCaptions(one_file(annotations), as_root(image_root), splits, Decoding.of(decoding))
    )
