"""Supervised fine-tuning of language and vision-language models on conversations."""

import os
from collections.abc import Sequence
from typing import Any

import anyloader.transforms as T
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._orders.packed import PackedSequences
from anyloader._sources.tables.table import IfPresent, table
from anyloader._storage import Locations
from anyloader._text.opening import TokenizerLike
from anyloader.recipes._recipe import Recipe
from anyloader.transforms._base import as_names
from anyloader.transforms._fields import Select
from anyloader.transforms._image.lists import LIST_FIELDS
from anyloader.transforms._text.chat import PAIR, USUAL_FIELDS


def conversations(
    train: Locations | Dataset | None = None,
    val: Locations | Dataset | None = None,
    *,
    tokenizer: TokenizerLike,
    image_root: str | os.PathLike[str] | None = None,
    max_length: int = 2048,
    pack: bool = True,
    batch_size: int = 8,
    patch_size: int = 16,
    max_patches: int = 256,
    merge: int = 1,
    image_size: int | None = None,
    max_images: int | None = None,
    mean: Sequence[float] | float = 0.5,
    std: Sequence[float] | float = 0.5,
    **chat: Any,
) -> Recipe:
    """`train` and `val`, for the arguments that are given. Training is shuffled and packed.

    A batch has `tokens`, `mask`, `loss_mask` and `labels`, and `PackedSequences`' fields if it is
    packed. Images become `Patchify`'s fields or, with `image_size`, a float32 `image` of
    (3, image_size, image_size) each. Other fields, such as ids, are left out.

    Args:
        train: Tables such as LLaVA's or ShareGPT's JSON or Hugging Face's Parquet, or any dataset
            whose conversations `T.Chat` takes, such as a mix or tar shards.
        val: The same, for evaluation. It has one sample in each row, and ends with filler.
        tokenizer: Anything that `al.tokenizer` takes.
        image_root: Where the tables' paths of images start.
        max_length: The tokens in a row. Longer conversations are cut.
        pack: False gives each training sample a row of its own.
        batch_size: The rows of each process.
        patch_size: The side of a patch, in pixels.
        max_patches: The most patches in an image, which keeps its aspect ratio.
        merge: The side of the squares of patches that become one token.
        image_size: Resizes every image to this square, and does not cut it into patches.
        max_images: Pads each row to this many images, so that all shapes are fixed, as JAX needs.
        mean: For `Normalize`. The defaults are SigLIP's.
        std: Likewise.
        **chat: Further arguments of `T.Chat`, such as `image_token`.

    Examples:
        >>> recipe = al.recipes.conversations("llava.json", tokenizer="my-model", batch_size=2)
        >>> al.Loader(recipe.train, num_workers=0).batch_at(0)["segment_ids"].shape
        (2, 2048)
    """
    steps: list[T.Transform] = [T.ListImages(max_images)]
    if image_size is None:
        steps += [T.Normalize(mean, std), T.Patchify(patch_size, max_patches, merge=merge)]
        fields = ["patches", "patch_positions", "patch_mask", "grid"]
    else:
        steps += [T.Resize((image_size, image_size)), T.Normalize(mean, std), T.ChannelsFirst()]
        chat.setdefault("image_tokens", (image_size // (patch_size * merge)) ** 2)
        fields = ["image"]
    steps.append(T.Chat(tokenizer, max_length, **{"labels": "labels", **chat}))
    steps.append(Select(("tokens", "mask", "loss_mask", "labels", *fields)))

    def opened(files: Locations) -> Dataset:
        """Only the columns that `Chat` reads, so that untidy ids and the like do no harm."""
        texts = as_names(chat.get("field")) or (*USUAL_FIELDS, *PAIR)
        optional = dict.fromkeys(("system", "tools"))
        columns = dict.fromkeys(
            name.partition(".")[0] for name in (*texts, *optional, *LIST_FIELDS)
        )
        return table(files, image_root, columns=IfPresent(columns), fill=optional)

    def split(given: Locations | Dataset | None, **options: Any) -> Dataset | None:
        if given is None:
            return None
        data = given if isinstance(given, Dataset) else opened(given)
        return data.map(_Images(), *steps).with_defaults(batch_size=batch_size, **options)

    order = PackedSequences(max_length) if pack else None
    training = split(train, shuffle=True, order=order, last_batch="drop")
    return Recipe({"train": training, "val": split(val, last_batch="pad")})


class _Images(T.Transform):
    """Rename the field `images` to `image`, in the samples that have no `image`."""

    def effects(self) -> T.Effects:
        return T.Effects(("images",), ("images", "image"), draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        if "image" not in sample:
            sample["image"] = sample.pop("images", None)
        return sample
