"""ImageNet classification, as torchvision, timm and DeiT train and evaluate it."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

import anyloader.transforms as T
from anyloader._core.errors import check_choice, check_integer
from anyloader._core.randomness import Rng
from anyloader._core.registry import check_keys
from anyloader._dataset.dataset import Dataset
from anyloader._orders.repeated import Repeated
from anyloader._sources.folder import image_folder
from anyloader.recipes._recipe import Recipe
from anyloader.transforms._image.geometric import Geometry, Size, Sized, as_size


@dataclass(frozen=True)
class _ImageNetSettings:
    """The first six are the keys of a timm model's data config."""

    input_size: Size = 224
    interpolation: str = "bilinear"
    mean: Sequence[float] = T.IMAGENET_MEAN
    std: Sequence[float] = T.IMAGENET_STD
    crop_pct: float = 0.875
    crop_mode: str = "center"
    train_size: Size | None = None
    train_interpolation: str | None = None
    scale: Sequence[float] = (0.08, 1.0)
    hflip: float = 0.5
    auto_augment: str | None = None
    color_jitter: float = 0.0
    re_prob: float = 0.0
    re_mode: str = "pixel"
    mixup_alpha: float = 0.0
    cutmix_alpha: float = 0.0
    label_smoothing: float = 0.0
    repeats: int = 1
    dtype: str = "float32"

    def __post_init__(self) -> None:
        check_choice("crop_mode", self.crop_mode, ("center", "squash", "border"))
        check_choice("re_mode", self.re_mode, ("pixel", "const"))
        check_integer("repeats", self.repeats, 1)
        if not self.crop_pct > 0:
            raise ValueError(f"crop_pct must be above 0, not {self.crop_pct!r}.")

    @property
    def size(self) -> tuple[int, int]:
        given = self.input_size  # timm's starts with the channels.
        return as_size(given[-2:] if isinstance(given, Sequence) else given)

    @property
    def fill(self) -> tuple[int, ...]:
        return tuple(min(round(255 * each), 255) for each in self.mean)

    def finish(self) -> list[T.Transform]:
        return [T.Normalize(self.mean, self.std, dtype=self.dtype), T.ChannelsFirst()]

    def training(self) -> T.Compose:
        filter_ = self.train_interpolation or self.interpolation
        crop = T.RandomResizedCrop(self.train_size or self.size, self.scale, interpolation=filter_)
        steps: list[T.Transform] = [crop, T.RandomHorizontalFlip(self.hflip)]
        if self.auto_augment == "ta_wide":
            steps.append(T.TrivialAugmentWide(interpolation=self.interpolation))
        elif self.auto_augment == "3a":
            steps.append(T.ThreeAugment())
        elif self.auto_augment:
            steps.append(T.TimmRandAugment(self.auto_augment, filter_, self.fill))
        if jitter := self.color_jitter:
            steps.append(T.ColorJitter(jitter, jitter, jitter))
        steps += self.finish()
        if self.re_prob:
            value: Any = "random" if self.re_mode == "pixel" else 0
            steps.append(T.RandomErasing(self.re_prob, (0.02, 1 / 3), (0.3, 1 / 0.3), value))
        return T.Compose(steps)

    def evaluation(self) -> T.Compose:
        rows, columns = (math.floor(side / self.crop_pct) for side in self.size)
        resize: T.Transform
        if self.crop_mode == "squash":
            resize = T.Resize((rows, columns), self.interpolation)
        elif self.crop_mode == "center" and rows == columns:
            resize = T.Resize(rows, self.interpolation)
        else:
            resize = _KeepRatio((rows, columns), self.interpolation, self.crop_mode == "border")
        has_border = self.crop_mode == "border"
        crop = _CenterCropOrPad(self.size, self.fill) if has_border else T.CenterCrop(self.size)
        return T.Compose([resize, crop, *self.finish()])

    def labelling(self, classes: int | None) -> list[T.Transform]:
        alphas = {T.MixUp: self.mixup_alpha, T.CutMix: self.cutmix_alpha}
        if not self.label_smoothing and not any(alphas.values()):
            return []
        if not classes:
            raise ValueError("The training data does not list its classes. Pass num_classes.")
        mixers = [
            kind(alpha=alpha, num_classes=classes, label_smoothing=self.label_smoothing)
            for kind, alpha in alphas.items()
            if alpha
        ]
        return [T.RandomChoice(mixers) if mixers else T.OneHot(classes, self.label_smoothing)]


_DEIT = _ImageNetSettings(interpolation="bicubic", mixup_alpha=0.8, cutmix_alpha=1.0, repeats=3)
_STYLES = {
    "torchvision": _ImageNetSettings(),
    "torchvision_v2": _ImageNetSettings(
        crop_pct=0.965,
        train_size=176,
        auto_augment="ta_wide",
        re_prob=0.1,
        re_mode="const",
        label_smoothing=0.1,
        mixup_alpha=0.2,
        cutmix_alpha=1.0,
        repeats=4,
    ),
    "deit": replace(_DEIT, auto_augment="rand-m9-mstd0.5-inc1", re_prob=0.25, label_smoothing=0.1),
    "deit3": replace(_DEIT, auto_augment="3a", color_jitter=0.3, crop_pct=1.0),
}


def imagenet(
    root: str | os.PathLike[str] | None = None,
    style: str = "torchvision",
    *,
    train: Dataset | None = None,
    val: Dataset | None = None,
    data_config: Mapping[str, Any] | None = None,
    num_classes: int | None = None,
    batch_size: int = 128,
    **settings: Any,
) -> Recipe:
    """`train` and `val`, whose `image` is (B, 3, H, W), in the style of a published training run.

    `label` is int64 (B,). In training with mixing or smoothing it is float32 (B, classes).
    `train_transform` and `eval_transform` also work alone, and need no files.

    Args:
        root: A folder that has `train/`, `val/` or both, each with a folder for each class.
        style: "torchvision", "torchvision_v2", "deit" or "deit3".
        train: Any dataset of `image` and `label`, such as a pack, in place of that folder.
        val: The same for evaluation.
        data_config: What `timm.data.resolve_model_data_config(model)` gives. It overrides `style`.
        num_classes: By default, as many as the training data lists.
        batch_size: For each process.
        **settings: These override both. They are the data config's keys (`input_size`,
            `interpolation`, `mean`, `std`, `crop_pct`, `crop_mode`), and `train_size`,
            `train_interpolation`, `scale`, `hflip`, `auto_augment`, `color_jitter`, `re_prob`,
            `re_mode`, `mixup_alpha`, `cutmix_alpha`, `label_smoothing`, `repeats` and `dtype`.

    Examples:
        >>> recipe = al.recipes.imagenet(train=al.image_folder("photos"), style="deit")
        >>> batch = al.Loader(recipe.train, batch_size=6).batch_at(0)
        >>> batch["image"].shape, batch["label"].shape
        ((6, 3, 224, 224), (6, 3))
    """
    check_choice("style", style, _STYLES)
    known = [each.name for each in fields(_ImageNetSettings)]
    given = check_keys({**(data_config or {}), **settings}, known, "The imagenet recipe")
    chosen = replace(_STYLES[style], **given)
    train_transform, eval_transform = chosen.training(), chosen.evaluation()
    if root is not None:
        folders = [Path(root).expanduser() / name for name in ("train", "val")]
        if not any(map(Path.is_dir, folders)):
            raise FileNotFoundError(
                f"{root} has neither train/ nor val/. Give the folder that does, or pass datasets "
                "as train= and val=."
            )
        train, val = (
            image_folder(folder) if data is None and folder.is_dir() else data
            for data, folder in zip((train, val), folders, strict=True)
        )
    if train is not None:
        labelling = chosen.labelling(num_classes or len(train.source.classes or ()))
        order = Repeated(chosen.repeats) if chosen.repeats > 1 else None
        train = train.map(train_transform, *labelling)
        train = train.with_defaults(
            batch_size=batch_size, shuffle=True, drop_last=True, order=order
        )
    if val is not None:
        val = val.map(eval_transform).with_defaults(batch_size=batch_size, last_batch="auto")
    splits = {"train": train, "val": val}
    return Recipe(splits, train_transform=train_transform, eval_transform=eval_transform)


@dataclass(frozen=True)
class _KeepRatio(Sized):
    """Resize, keeping the image's shape, so that it just covers `size` or just fits `inside`."""

    interpolation: Any = "bilinear"
    inside: bool = False
    _is_random = False

    def draw(self, rng: Rng, height: int, width: int) -> Geometry:
        ratio = (max if self.inside else min)(height / self._size[0], width / self._size[1])
        return Geometry(size=(max(round(height / ratio), 1), max(round(width / ratio), 1)))


@dataclass(frozen=True)
class _CenterCropOrPad(T.CenterCrop):
    fill: Any = 0
