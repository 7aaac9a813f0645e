"""VirTex's forward and backward captioning."""

import os
from pathlib import Path

import anyloader.transforms as T
from anyloader._dataset.dataset import Dataset
from anyloader._sources.coco import coco_captions
from anyloader._sources.lmdb import lmdb
from anyloader._text.opening import TokenizerLike
from anyloader.recipes._recipe import OwnTransform, Recipe, image_transform
from anyloader.transforms._text.tokens import Padding


def captioning(
    root: str | os.PathLike[str] | None = None,
    *,
    tokenizer: TokenizerLike,
    global_batch_size: int = 256,
    image_size: int = 224,
    eval_resize: int | None = None,
    antialias: bool = True,
    max_length: int = 30,
    padding: Padding = "longest",
    pad_id: int | None = None,
    single_caption: bool = False,
    percentage: float = 100,
    subset_seed: int = 0,
    train_transform: OwnTransform = None,
    eval_transform: OwnTransform = None,
) -> Recipe:
    """Image captioning on COCO, as VirTex loads it.

    Args:
        root: A folder with `serialized_{split}.lmdb`, or else with COCO's `{split}2017/` and
            `annotations/captions_{split}2017.json`.
        tokenizer: Anything that `al.tokenizer` takes.
        global_batch_size: The rows in one step of all processes together.
        image_size: The side of the square images.
        eval_resize: The short side before validation's centre crop. By default it is `image_size`.
        antialias: Whether resizes antialias. VirTex's own checkpoints were trained without.
        max_length: The most tokens of a caption.
        padding: The width of a batch's captions, as for `T.Tokenize`.
        pad_id: The id to pad with. By default it is the tokenizer's.
        single_caption: Whether training always takes an image's first caption, and not a random
            one.
        percentage: The share of the training records to keep, up to 100.
        subset_seed: Chooses that share.
        train_transform: Replaces the training images' transform. It is a transform, a list of them,
            or a function of a Pillow image, such as torchvision's `Compose`.
        eval_transform: The same for evaluation.

    Returns:
        A recipe with `train` and `val`. A batch has `image`, float32 (B, 3, H, W), `image_id`, and
        int64 `caption_tokens`, `noitpac_tokens` (each row backwards), `caption_mask` and
        `caption_lengths`. Its `train_transform`, `eval_transform` and `tokenize` also work alone.

    Examples:
        >>> recipe = al.recipes.captioning("coco", tokenizer="tokenizer.json", global_batch_size=2)
        >>> batch = al.Loader(recipe.train).batch_at(0)
        >>> batch["image"].shape, batch["caption_tokens"].shape
        ((2, 3, 224, 224), (2, ...))
    """
    if not 0 < percentage <= 100:
        raise ValueError(f"percentage must be above 0 and at most 100, not {percentage!r}.")
    crop = T.RandomResizedCrop(image_size, (0.2, 1.0), (0.75, 1.333), antialias=antialias)
    finish = T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD), T.ChannelsFirst()
    jitter = T.RandomApply([T.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8)
    flip = T.RandomHorizontalFlipWithText()
    train_transform = image_transform(train_transform, crop, flip, jitter, *finish)
    resize = T.Resize(eval_resize or image_size, antialias=antialias, rounding="round")
    centre = T.CenterCrop(image_size, rounding="floor")
    eval_transform = image_transform(eval_transform, resize, centre, *finish)
    encode = T.Tokenize(
        tokenizer,
        max_length,
        padding,
        pad_id=pad_id,
        tokens="caption_tokens",
        reversed_tokens="noitpac_tokens",
        lengths="caption_lengths",
        mask="caption_mask",
    )
    tokenize = T.Compose([T.CleanText(strip_accents=True, lowercase=True), encode])
    train, val = (None, None) if root is None else _open(Path(root).expanduser())
    if train is not None:
        if percentage < 100:
            train = train.subset(fraction=percentage / 100, seed=subset_seed)
        choose = T.FirstCaption() if single_caption else T.RandomCaption()
        train = train.map(choose, train_transform, tokenize).with_defaults(
            global_batch_size=global_batch_size, shuffle=True, drop_last=True
        )
    if val is not None:
        val = val.map(T.FirstCaption(), eval_transform, tokenize)
        val = val.with_defaults(global_batch_size=global_batch_size)
    return Recipe(
        {"train": train, "val": val},
        train_transform=train_transform,
        eval_transform=eval_transform,
        tokenize=tokenize,
        tokenizer=encode.tokenizer,
    )


def _open(root: Path) -> list[Dataset | None]:
    found: list[Dataset | None] = []
    for split in ("train", "val"):
        packed, images = root / f"serialized_{split}.lmdb", root / f"{split}2017"
        if packed.exists():
            found.append(lmdb(packed))
        elif images.is_dir():
            found.append(coco_captions(root / f"annotations/captions_{split}2017.json", images))
        else:
            found.append(None)
    if found == [None, None]:
        raise FileNotFoundError(
            f"{root} has neither serialized_train.lmdb nor train2017/ with "
            "annotations/captions_train2017.json, nor the same for val. Give the folder that does."
        )
    return found
