"""ALBEF's image-text retrieval."""

import os
from dataclasses import replace
from typing import Any

import numpy as np

import anyloader.transforms as T
from anyloader._core.context import Context
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.views import View
from anyloader._sources.arrays import from_arrays
from anyloader._sources.tables.table import table
from anyloader._storage import Locations
from anyloader._text.opening import TokenizerLike
from anyloader.recipes._recipe import OwnTransform, Recipe, image_transform
from anyloader.transforms._text.captions import flat_texts
from anyloader.transforms._text.tokens import Padding


def retrieval(
    train_files: Locations | None = None,
    test_files: Locations | None = None,
    image_root: str | os.PathLike[str] | None = None,
    *,
    tokenizer: TokenizerLike = "google-bert/bert-base-uncased",
    batch_size: int = 32,
    test_batch_size: int | None = None,
    image_size: int = 384,
    max_length: int = 30,
    padding: Padding = "max_length",
    add_end: bool = False,
    pad_id: int | None = None,
    train_transform: OwnTransform = None,
    eval_transform: OwnTransform = None,
) -> Recipe:
    """Image-text retrieval, as ALBEF loads it.

    Args:
        train_files: Tables with a record for each caption: `image`, `caption` and `image_id`.
        test_files: Tables with a record for each image: `image`, and a list as its `caption`.
        image_root: Where the images' paths start.
        tokenizer: Anything that `al.tokenizer` takes.
        batch_size: The rows in a training batch of each process.
        test_batch_size: The rows in a test batch. By default it is `batch_size`.
        image_size: The side of the square images.
        max_length: The most tokens of a caption.
        padding: The width of a training batch's texts, as for `T.Tokenize`.
        add_end: Whether texts get the tokenizer's end token.
        pad_id: The id to pad with. By default it is the tokenizer's.
        train_transform: Replaces the training images' transform. It is a transform, a list of them,
            or a function of a Pillow image, such as torchvision's `Compose`.
        eval_transform: The same for evaluation.

    Returns:
        A recipe whose `train` has `images`, float32 (B, 3, H, W), and int64 `text`, `text_atts` and
        `idx`. Every rank gets `test_images` and `test_texts` whole and in order, and
        `image_to_text` and `text_to_image` map between their row numbers. Its `train_transform`,
        `eval_transform` and `tokenize` also work alone.

    Examples:
        >>> files = {"train_files": "coco_train.json", "image_root": "images"}
        >>> recipe = al.recipes.retrieval(**files, tokenizer="tokenizer.json")
        >>> al.Loader(recipe.train, batch_size=2).batch_at(0)["images"].shape
        (2, 3, 384, 384)
    """
    finish = T.Normalize(T.CLIP_MEAN, T.CLIP_STD), T.ChannelsFirst()
    train_transform = image_transform(
        train_transform,
        T.RandomResizedCrop(image_size, scale=(0.5, 1.0), interpolation="bicubic"),
        T.RandomHorizontalFlip(),
        T.RandAugment(num_ops=2, magnitude=7),
        *finish,
    )
    resize = T.Resize((image_size, image_size), "bicubic")
    eval_transform = image_transform(eval_transform, resize, *finish)
    clean = T.CleanText(remove=",.'!?\"()*#:;~", to_space="-/", strip_end=True)
    encode = T.Tokenize(
        tokenizer, max_length, add_end=add_end, pad_id=pad_id, tokens="text", mask="text_atts"
    )
    tokenize = T.Compose([clean, encode])
    splits: dict[str, Dataset] = {}
    maps: dict[str, Any] = {}
    if train_files is not None:
        columns = ["image", "caption", "image_id"]
        rows = table(train_files, image_root, columns=columns, types={"image_id": str})
        splits["train"] = (
            Dataset(_NumberedImages(rows))
            .rename(caption="text")
            .map(train_transform, clean, replace(encode, padding=padding))
            .rename(image="images")
            .with_defaults(batch_size=batch_size, shuffle=True, drop_last=True)
        )
    if test_files is not None:
        rows = table(test_files, image_root, columns=["image", "caption"])
        texts, maps = _texts(rows.source)
        whole = {"batch_size": test_batch_size or batch_size, "shard": False, "last_batch": "auto"}
        images = table(test_files, image_root, columns=["image"]).map(eval_transform)
        splits["test_images"] = images.rename(image="images").with_defaults(**whole)
        splits["test_texts"] = from_arrays(tokenize({"text": texts})).with_defaults(**whole)
    return Recipe(
        splits,
        **maps,
        train_transform=train_transform,
        eval_transform=eval_transform,
        tokenize=tokenize,
        tokenizer=encode.tokenizer,
    )


class _NumberedImages(View):
    """A table whose `image_id` becomes `idx`: 0, 1, ... by first appearance."""

    def __init__(self, rows: Dataset) -> None:
        self.parts = (rows,)
        source: Any = rows.source
        ids = source.column("image_id")
        numbers: dict[str | None, int] = {}
        self._idx = np.array([numbers.setdefault(each, len(numbers)) for each in ids], np.int64)
        for blank in numbers.keys() & {None, ""}:  # They would count as captions of one image.
            where = source.locate(int(np.argmax(self._idx == numbers[blank])))
            raise ValueError(f"{where} has no image_id. Give it one, or remove the record.")

    def __len__(self) -> int:
        return len(self._idx)

    def __repr__(self) -> str:
        return repr(self.parts[0].source)

    def find(self, index: int) -> tuple[Dataset, int]:
        return self.parts[0], index

    def load(self, index: int, key: int, context: Context) -> Sample:
        sample = super().load(index, key, context)
        del sample["image_id"]
        return sample | {"idx": int(self._idx[index])}

    def identity(self) -> str:
        return self.parts[0]._reader.identity


def _texts(source: Any) -> tuple[list[str], dict[str, Any]]:
    """Every caption of a test table, and the maps between their rows and those of the images."""
    texts: list[str] = []
    image_to_text: dict[int, list[int]] = {}
    for image, captions in enumerate(source.column("caption")):
        try:
            own, _ = flat_texts(captions, "caption")
        except ValueError:
            raise ValueError(
                f"{source.locate(image)}: expected a list of strings as the caption, found "
                f"{captions!r:.60}. Correct the record or remove it."
            ) from None
        image_to_text[image] = list(range(len(texts), len(texts) + len(own)))
        texts += own
    text_to_image = [image for image, rows in image_to_text.items() for _ in rows]
    return texts, {"image_to_text": image_to_text, "text_to_image": text_to_image}
