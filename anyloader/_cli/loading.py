"""The loader arguments of the commands that make batches, and a pipeline for data without one."""

import argparse
from typing import Any, get_args

import anyloader.transforms as T
from anyloader._cli import source, workers
from anyloader._core.errors import BadSampleError, OnError
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.defaults import override
from anyloader._media.pixels import Pixels
from anyloader.sampler._batching import LastBatch

_TRIES = 100


def configure(parser: argparse.ArgumentParser, with_ray: bool = False) -> None:
    source.configure(parser)
    group = parser.add_argument_group("loader arguments, in place of the source's own")
    group.add_argument("--batch-size", type=int, help="the global one")
    group.add_argument("--seed", type=int)
    group.add_argument("--shuffle", action=argparse.BooleanOptionalAction, help="default: yes")
    group.add_argument("--last-batch", choices=get_args(LastBatch))
    group.add_argument("--on-error", choices=get_args(OnError))
    if with_ray:
        workers.configure(group, "the source's own, or one for each core")
    else:
        group.add_argument("--workers", type=int, metavar="N", help="the number of processes")


def open_pipeline(
    arguments: argparse.Namespace, batch_size: int | None = None, for_viewing: bool = False
) -> tuple[Dataset, list[str]]:
    """SOURCE, carrying its loader arguments, and a note if transforms had to be added to it."""
    data = source.open_source(arguments)
    given = {
        "global_batch_size": arguments.batch_size,
        "seed": arguments.seed,
        "shuffle": arguments.shuffle,
        "last_batch": arguments.last_batch,
        "on_error": arguments.on_error,
        "num_workers": arguments.workers,
    }
    options = override(override({}, {"shuffle": True, "batch_size": batch_size}), data.defaults)
    options = override(options, {name: v for name, v in given.items() if v is not None})
    data = data.with_defaults(**options | {"as_tuple": None})
    if data._reader.is_transformed or data._reader.runs_user_code:
        return data, []
    sample = _first_good_sample(data)
    if not (steps := _usual_steps(sample, for_viewing)):
        return data, []
    if not for_viewing:  # Other fields, such as metadata, often cannot be stacked.
        data = data.select(
            [n for n in sample if n in ("image", "video", "label", "text", "keyframe")]
        )
    names = ", ".join(type(step).__name__ for step in steps)
    return data.map(*steps), [f"The source has no transforms, so these were used: {names}."]


def _first_good_sample(data: Dataset) -> Sample:
    for index in range(min(len(data), _TRIES)):
        try:
            return data._reader.load(index, 0)
        except BadSampleError:
            continue
    return {}  # The loader reports it.


def _usual_steps(sample: Sample, for_viewing: bool) -> list[Any]:
    steps: list[Any] = []
    if isinstance(sample.get("video"), Pixels):
        whole = T.SampleSegments(8, position="center") if for_viewing else T.SampleClip(8, 8)
        steps.append(T.KeyframeClip(8, 8) if "keyframe" in sample else whole)
    if not for_viewing and (steps or isinstance(sample.get("image"), Pixels)):
        steps += T.RandomResizedCrop(224), T.RandomHorizontalFlip()
        steps += T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD), T.ChannelsFirst()
    return steps
