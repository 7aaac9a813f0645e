"""TimeSformer's and SlowFast's loading of Kinetics, Something-Something v2 and AVA."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

import anyloader.transforms as T
from anyloader._core.errors import check_choice, suggest
from anyloader._dataset.dataset import Dataset
from anyloader._orders.multigrid import Multigrid
from anyloader._sources.video import ava as video_ava
from anyloader._sources.video import something_something as video_something
from anyloader._sources.video.ava import Files
from anyloader._sources.video.paths import Location
from anyloader._sources.video.video_list import video_list
from anyloader._sources.video.views import video_views
from anyloader._storage import exists, join, resolve
from anyloader.recipes._recipe import Recipe

_MODELS = ("timesformer", "slowfast", "c2d", "i3d", "slow", "x3d")


@dataclass(frozen=True)
class _VideoSettings:
    """The keyword arguments that the three recipes share."""

    model: str = "timesformer"
    frames: int = 8
    alpha: int = 8
    jitter: Sequence[int] = (256, 320)
    inverse_jitter: bool = False
    flip: bool = True
    crop_size: int = 224
    test_crop_size: int = 256
    antialias: bool = False
    mean: Sequence[float] | float = 0.45
    std: Sequence[float] | float = 0.225
    reverse_channels: bool = False
    global_batch_size: int = 64
    test_global_batch_size: int = 8
    short_cycle: bool = False
    long_cycle: bool = False
    epochs: int | None = None
    lr_steps: Sequence[int] = (0,)
    epoch_factor: float = 1.5

    def __post_init__(self) -> None:
        check_choice("model", self.model, _MODELS)
        if np.shape(self.jitter) != (2,) or not self.crop_size <= self.jitter[0] <= self.jitter[1]:
            raise ValueError(
                "jitter must be the least and the greatest short side, and no less than "
                f"crop_size={self.crop_size}, not {self.jitter!r}."
            )

    @classmethod
    def of(
        cls, recipe: Callable[..., Recipe], options: dict[str, Any], **defaults: Any
    ) -> "_VideoSettings":
        own = inspect.getfullargspec(recipe)
        known = [*own.args, *own.kwonlyargs, *(each.name for each in fields(cls))]
        for name in options.keys() - known:
            raise TypeError(f"This recipe has no argument {name!r}. {suggest(name, known)}")
        return cls(**defaults | options)

    def augment(self) -> list[T.Transform]:
        low, high = self.jitter
        flip = [T.RandomHorizontalFlip(inclusive_boxes=True)] if self.flip else []
        resize = T.RandomShortSide(low, high, self.inverse_jitter, antialias=self.antialias)
        return [resize, T.RandomCrop(self.crop_size), *flip]

    def resize(self, size: int) -> T.Transform:
        return T.Resize(size, antialias=self.antialias)

    def center(self, size: int, crop: int) -> list[T.Transform]:
        return [self.resize(size), T.CenterCrop(crop, rounding="ceil")]

    def finish(self) -> list[T.Transform]:
        steps: list[T.Transform] = [T.Normalize(self.mean, self.std), T.ChannelsFirst()]
        if self.reverse_channels:
            mean, std = (np.ravel(each)[::-1].tolist() for each in (self.mean, self.std))
            steps[:1] = T.ReverseChannels(), T.Normalize(mean, std)
        if self.model != "timesformer":
            steps.append(T.Pathways(self.alpha if self.model == "slowfast" else None))
        return steps

    def recipe(
        self, train: Dataset | None, val: Dataset | None, test: Dataset | None, **extras: Any
    ) -> Recipe:
        multigrid = Multigrid(
            self.crop_size,
            self.frames,
            short_cycle=self.short_cycle,
            long_cycle=self.long_cycle,
            epochs=self.epochs,
            lr_steps=self.lr_steps,
            epoch_factor=self.epoch_factor,
        )

        def training(order: Multigrid) -> Dataset | None:
            if train is None:
                return None
            data = train.with_defaults(
                global_batch_size=self.global_batch_size, shuffle=True, drop_last=True
            )
            return (
                data.with_defaults(order=order) if order.short_cycle or order.long_cycle else data
            )

        def ordered(data: Dataset | None, size: int) -> Dataset | None:
            return (
                None if data is None else data.with_defaults(global_batch_size=size, shuffle=False)
            )

        splits = {
            "train": training(multigrid),
            "val": ordered(val, self.global_batch_size),
            "test": ordered(test, self.test_global_batch_size),
            "precise_bn": training(replace(multigrid, for_statistics=True)),
        }
        return Recipe(splits, multigrid=multigrid, **extras)


def _found(folder: Location, *names: str) -> list[str | None]:
    """The location of each file that is in `folder`. At least one must be."""
    folder = resolve(folder)
    found = [location if exists(location := join(folder, name)) else None for name in names]
    if not any(found):
        raise FileNotFoundError(
            f"{folder} has none of {', '.join(names)}. Give the folder that holds these lists."
        )
    return found


def kinetics(
    data_dir: Location,
    root: Location | None = None,
    *,
    rate: int = 8,
    fps: float = 30,
    views: int = 10,
    crops: int = 3,
    spread_views: bool = False,
    classes: Sequence[str] | None = None,
    separator: str | None = None,
    **options: Any,
) -> Recipe:
    """Kinetics, as TimeSformer and SlowFast load it.

    Args:
        data_dir: The folder of the video lists `train.csv`, `val.csv` and `test.csv`. A split
            whose list is missing is left out.
        root: Where the lists' paths start. By default it is `data_dir`.
        rate: The stride between the frames of a clip.
        fps: The frame rate that `rate` refers to.
        views: The number of test clips from each video.
        crops: The number of test crops from each view.
        spread_views: Whether the last view reaches the end of the video.
        classes: The name of each label, as for `video_list`.
        separator: What ends a path in the lists, as for `video_list`.
        **options: What the video recipes share, such as `model`, `frames`, `crop_size` and
            `global_batch_size`. The manual's page on video lists them all.

    Returns:
        The datasets `train`, `val`, `test` and `precise_bn`. A batch has `label`, `index` and
        `video`, which is float32 (B, 3, T, H, W), or a list of those for a model with pathways.

    Examples:
        >>> recipe = al.recipes.kinetics("kinetics", frames=4, global_batch_size=2)
        >>> al.Loader(recipe.train).batch_at(0)["video"].shape
        (2, 3, 4, 224, 224)
    """
    settings = _VideoSettings.of(kinetics, options)
    train, val, test = (
        None if path is None else video_list(path, root, classes, separator=separator, columns=())
        for path in _found(data_dir, "train.csv", "val.csv", "test.csv")
    )
    clip, finish = T.SampleClip(settings.frames, rate, fps=fps), settings.finish()
    eval_transform = T.Compose(
        [
            replace(clip, position="center"),
            *settings.center(settings.jitter[0], settings.crop_size),
            *finish,
        ]
    )
    if test is not None:
        size = settings.test_crop_size
        short_side = size if crops > 1 else max(settings.jitter[0], size)
        view = replace(clip, position="view", spread=spread_views)
        test = test.map(view, settings.resize(short_side), T.ViewCrop(size), *finish)
    return settings.recipe(
        None if train is None else train.map(clip, *settings.augment(), *finish),
        None if val is None else val.map(eval_transform),
        None if test is None else video_views(test, views, crops),
        eval_transform=eval_transform,
    )


def something_something(
    data_dir: Location,
    root: Location | None = None,
    *,
    crops: int = 3,
    skip_missing: bool = False,
    **options: Any,
) -> Recipe:
    """Something-Something v2, as TimeSformer and SlowFast load it.

    Args:
        data_dir: The folder of the frame lists `train.csv` and `val.csv`, and of the official
            `something-something-v2-{labels,train,validation}.json`.
        root: Where the frames' paths start. By default it is `data_dir`.
        crops: The number of test crops from each validation video.
        skip_missing: Leave out the videos that the frame lists lack.
        **options: As for `kinetics`. Here `flip` is off and `inverse_jitter` on by default.

    Returns:
        The same datasets and fields as `kinetics`.

    Examples:
        >>> al.recipes.something_something("ssv2", frames=4).val[0]["video"].shape
        (3, 4, 224, 224)
    """
    settings = _VideoSettings.of(something_something, options, flip=False, inverse_jitter=True)
    stem = join(resolve(data_dir), "something-something-v2")

    def split(name: str, frames: str | None) -> Dataset | None:
        if frames is None:
            return None
        return video_something.something_something(
            f"{stem}-{name}.json", f"{stem}-labels.json", frames, root, skip_missing=skip_missing
        )

    train, val = map(split, ("train", "validation"), _found(data_dir, "train.csv", "val.csv"))
    clip, finish, test = T.SampleSegments(settings.frames), settings.finish(), None
    if train is not None:
        train = train.map(clip, *settings.augment(), *finish)
    if val is not None:
        val, size = val.map(replace(clip, position="center")), settings.test_crop_size
        test = video_views(val.map(settings.resize(size), T.ViewCrop(size), *finish), 1, crops)
        val = val.map(*settings.center(settings.jitter[0], settings.crop_size), *finish)
    return settings.recipe(train, val, test)


def ava(
    root: Location,
    *,
    train_frames: Files = None,
    train_boxes: Files = None,
    train_predictions: Files = None,
    val_frames: Files = None,
    val_predictions: Files = None,
    rate: int = 2,
    min_score: float = 0.9,
    full_val: bool = False,
    layout: str = "joined",
    max_boxes: int | None = None,
    skip_missing: bool = False,
    **options: Any,
) -> Recipe:
    """AVA, as SlowFast loads it. Each file argument takes one path or several.

    Args:
        root: Where the frames' paths start.
        train_frames: The frame lists of the training films.
        train_boxes: Their true boxes.
        train_predictions: Their predicted boxes, which training joins to the true ones.
        val_frames: The frame lists of the validation films.
        val_predictions: Their predicted boxes.
        rate: The stride between the frames of a clip.
        min_score: The least score of a predicted box that is used.
        full_val: Validate on every second, and not on every fourth.
        layout: `"joined"` gives the M boxes of a batch as (M, 5), each led by its sample's row.
            `"padded"` gives (B, max_boxes, 4), and a `box_mask`.
        max_boxes: The rows to pad to. By default it is the most that any sample of the split has.
        skip_missing: Leave out the films that the frame lists lack.
        **options: As for `kinetics`. Here the default is SlowFast with 32 frames.

    Returns:
        The same datasets as `kinetics`, whose batches also have `boxes`, `ori_boxes` and
        `metadata`. `label` has a multi-hot row for each box.

    Examples:
        >>> files = {"train_frames": "ava/frames.csv", "train_boxes": "ava/boxes.csv"}
        >>> recipe = al.recipes.ava("ava", **files, layout="padded", frames=4, global_batch_size=2)
        >>> al.Loader(recipe.train).batch_at(0)["boxes"].shape
        (2, 3, 4)
    """
    check_choice("layout", layout, ("joined", "padded"))
    if train_frames is None and val_frames is None:
        raise ValueError("Give train_frames, val_frames or both.")
    usual = {"model": "slowfast", "frames": 32, "alpha": 4, "test_global_batch_size": 1}
    settings = _VideoSettings.of(ava, options, inverse_jitter=True, **usual)
    names: dict[str, list[str]] = {}

    def split(name: str, frames: Files, spatial: list[T.Transform], **given: Any) -> Dataset | None:
        if frames is None:
            return None
        data = video_ava.ava(frames, root, min_score=min_score, skip_missing=skip_missing, **given)
        source: Any = data.source
        names[name] = source.video_names
        per_box: dict[str, Any] = {
            "boxes": ("boxes", "ori_boxes"),
            "per_box": ("label", "metadata"),
        }
        count = max_boxes or source.max_boxes
        collate = T.JoinBoxes(**per_box) if layout == "joined" else T.PadBoxes(count, **per_box)
        inside = T.ClipBoxes(inclusive_boxes=True)
        data = data.map(T.KeyframeClip(settings.frames, rate), inside, *spatial, inside)
        kept = data.select("video", "label", "boxes", "ori_boxes", "metadata")
        return kept.map(*settings.finish(), collate)

    size, truth = settings.test_crop_size, {"ground_truth": train_boxes}
    predicted, every = {"predictions": val_predictions}, 1 if full_val else 4
    return settings.recipe(
        split("train", train_frames, settings.augment(), predictions=train_predictions, **truth),
        split("val", val_frames, settings.center(size, size), every=every, **predicted),
        split("test", val_frames, [settings.resize(size)], **predicted),
        video_names=names,
    )
