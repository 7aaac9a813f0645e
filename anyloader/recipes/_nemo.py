"""NeMo's CLIP: training from tar shards, and zero-shot evaluation."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

import anyloader.transforms as T
from anyloader._dataset.dataset import Dataset
from anyloader._sources.arrays import from_arrays
from anyloader._sources.folder import image_folder
from anyloader._sources.tar.webdataset import webdataset
from anyloader._storage import Locations
from anyloader._text.opening import TokenizerLike
from anyloader.recipes._megatron import GlobalBatches
from anyloader.recipes._prompts import ClassNames, Templates, fill, read_names, read_templates
from anyloader.recipes._recipe import OwnTransform, Recipe, image_transform
from anyloader.transforms._fields import Rename
from anyloader.transforms._image.geometric import Size, as_size


def clip(
    train_shards: Locations | None = None,
    val_shards: Locations | None = None,
    *,
    local_root_path: str | os.PathLike[str] | None = None,
    tokenizer: TokenizerLike | None = None,
    context_length: int = 77,
    pad_id: int | None = None,
    image_size: Size = 224,
    mean: Sequence[float] | float = T.CLIP_MEAN,
    std: Sequence[float] | float = T.CLIP_STD,
    micro_batch_size: int = 32,
    global_batch_size: int | None = None,
    consumed_samples: int = 0,
    drop_last: bool = True,
    zero_shot_root: str | os.PathLike[str] | None = None,
    class_names: ClassNames | None = None,
    templates: Templates | None = None,
    train_transform: OwnTransform = None,
    eval_transform: OwnTransform = None,
) -> Recipe:
    """CLIP's training on WebDataset shards and its zero-shot evaluation, as NeMo loads them.

    Args:
        train_shards: Paths or URLs, braces, globs, a folder, or NeMo's .pkl manifests.
        val_shards: The same for validation.
        local_root_path: Where relative shard names start.
        tokenizer: Anything that `al.tokenizer` takes. Without one, `captions` are strings.
        context_length: The number of tokens in each row.
        pad_id: The id to pad with. By default it is the tokenizer's.
        image_size: The side of the images, or their (height, width).
        mean: The mean of each channel, for `T.Normalize`.
        std: The standard deviation of each channel.
        micro_batch_size: The rows that each process gets in one step of the loader.
        global_batch_size: The rows that one step of the optimiser accumulates, over all processes.
        consumed_samples: Start where a run stood after this many samples.
        drop_last: Whether to drop an epoch's last partial global batch. Otherwise it is padded.
        zero_shot_root: A folder of images with a subfolder for each class.
        class_names: The words for each of those classes: a list, a dict by folder, or a file.
        templates: Prompts such as "a photo of a {}.", as a list or a file.
        train_transform: Replaces the training images' transform. It is a transform, a list of them,
            or a function of a Pillow image, such as torchvision's `Compose`.
        eval_transform: The same for evaluation.

    Returns:
        A recipe with those of `train`, `val`, `zero_shot_images` and `zero_shot_texts` whose files
        were given. A batch has `images`, float32 (B, 3, H, W), and `captions` and `caption_mask`,
        int64 (B, context_length). A batch of `zero_shot_texts` is one class in every template. Its
        `train_transform`, `eval_transform` and `tokenize` also work alone.

    Examples:
        >>> recipe = al.recipes.clip("shards/*.tar", tokenizer="tokenizer.json", micro_batch_size=2)
        >>> batch = al.Loader(recipe.train).batch_at(0)
        >>> batch["images"].shape, batch["captions"].shape
        ((2, 3, 224, 224), (2, 77))
    """
    height, width = as_size(image_size)
    finish = T.Normalize(mean, std), T.ChannelsFirst()
    crop = T.RandomResizedCrop((height, width), scale=(0.9, 1.0), interpolation="bicubic")
    train_transform = image_transform(train_transform, crop, *finish)
    resize = T.Resize(height if height == width else (height, width), "bicubic")
    eval_transform = image_transform(eval_transform, resize, T.CenterCrop((height, width)), *finish)
    extras: dict[str, Any] = {"train_transform": train_transform, "eval_transform": eval_transform}
    text: Any = Rename({"text": "captions"})
    if tokenizer is not None:
        names: dict[str, Any] = {"tokens": "captions", "mask": "caption_mask"}
        text = T.Tokenize(tokenizer, context_length, pad_id=pad_id, **names)
        extras |= {"tokenize": text, "tokenizer": text.tokenizer}

    def pairs(shards: Locations, transform: T.Compose) -> Dataset:
        data = webdataset(shards, root=local_root_path, fields=("image", "text"))
        return data.map(transform, text).rename(image="images")

    splits: dict[str, Dataset] = {}
    complete = {"batch_size": micro_batch_size, "last_batch": "pad"}
    if train_shards is not None:
        splits["train"] = pairs(train_shards, train_transform).with_defaults(
            batch_size=micro_batch_size,
            shuffle=True,
            last_batch="drop" if drop_last else "pad",
            order=None if global_batch_size is None else GlobalBatches(global_batch_size),
            consumed_samples=consumed_samples,
        )
    if val_shards is not None:
        splits["val"] = pairs(val_shards, eval_transform).with_defaults(**complete)
    folders = None
    if zero_shot_root is not None:
        images = image_folder(zero_shot_root).map(eval_transform)
        folders = images.classes
        images = images.rename(image="images", label="labels")
        splits["zero_shot_images"] = images.with_defaults(**complete)
    if class_names is not None and templates is not None:
        extras["class_names"] = classes = read_names(class_names, folders)
        splits["zero_shot_texts"] = _prompts(classes, read_templates(templates)).map(text)
    elif class_names is not None or templates is not None:
        raise ValueError("Zero-shot texts need both class_names and templates.")
    return Recipe(splits, **extras)


def _prompts(names: list[str], templates: list[Any]) -> Dataset:
    texts = [fill(template, name) for name in names for template in templates]
    data = from_arrays({"text": texts, "labels": np.arange(len(texts)) // len(templates)})
    return data.with_defaults(batch_size=len(templates), shard=False)
