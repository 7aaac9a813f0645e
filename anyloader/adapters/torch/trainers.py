"""What Lightning, Fabric and Accelerate mean when they touch the torch loader.

They set up a stock loader by building another around its dataset and sampler. They leave this
one as it is, and so never tell it their ranks, their device or which of them counts its epochs.
It finds out from the trainer's function that is asking. Each such function is pinned by a test,
and where none is found the loader behaves as it does in a plain script.
"""

import sys
import warnings
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch

from anyloader.loader.loader import Batches
from anyloader.sampler.batching import Ranks

if TYPE_CHECKING:
    from anyloader.adapters.torch.loader import DataLoader

_TRAINERS = ("lightning", "lightning_fabric", "pytorch_lightning", "accelerate")
_DEPTH = 8


def _asking(module: str, function: str) -> dict[str, Any] | None:
    """The variables of a trainer's `function`, if that is among the nearest callers."""
    frame: FrameType | None = sys._getframe(2)
    for _ in range(_DEPTH):
        if frame is None:
            break
        if frame.f_code.co_name == function:
            path = frame.f_globals.get("__name__", "").split(".")
            if path[0] in _TRAINERS and path[-1] == module:
                return frame.f_locals
        frame = frame.f_back
    return None


def join_lightning(loader: "DataLoader") -> bool:
    """Take the ranks of a Trainer or Fabric that is setting `loader` up, if one is.

    They are not the process group's under tensor parallelism, or on one device of a larger job.
    """
    if found := _asking("data_connector", "_process_dataloader"):
        strategy = found["trainer"].strategy
        if found["stage"] == "train":
            _settle_epoch(found["trainer"].fit_loop)
    elif found := _asking("fabric", "_setup_dataloader"):
        strategy = found["self"].strategy
    else:
        return False
    ranks = getattr(strategy, "distributed_sampler_kwargs", None) or {}
    loader._trainer_ranks = Ranks(ranks.get("rank", 0), ranks.get("num_replicas", 1))
    return True


def _settle_epoch(loop: Any) -> None:
    """Mend Lightning's count as it resumes from a checkpoint made after an epoch's last hooks.

    It would leave out the rest of an epoch that `max_steps`, `max_time` or `should_stop` cut
    short. And under `max_steps` it would charge a finished epoch's batches to the next one.
    """
    epochs, batches = loop.epoch_progress, loop.epoch_loop.batch_progress
    is_closed = epochs.current.ready == epochs.current.processed
    if not (loop.is_resuming and loop._combined_loader_states_to_load and is_closed):
        return
    # A hook that ends an epoch on purpose leaves a batch ready and not completed.
    was_cut = not batches.is_last_batch and 0 < batches.current.ready == batches.current.completed
    if was_cut:
        for count in (epochs.current, epochs.total):
            count.processed = count.completed = count.processed - 1
    # The base class's setter, since the fit loop's own answers True whenever there is a max_steps.
    type(loop.epoch_loop).restarting.fset(loop, was_cut)


def rebuilt_by_lightning(loader: "DataLoader", batch_sampler: Any) -> bool:
    """Make `loader` the copy that Lightning is constructing to predict or overfit, if it is."""
    # Lightning would replay these arguments beside its own, which clash with positional ones.
    for name in [name for name in vars(loader) if name.startswith("__pl_saved")]:
        del vars(loader)[name]
    if batch_sampler is None or not (found := _asking("data", "_update_dataloader")):
        return False
    original = found["dataloader"]
    options = original.options
    if isinstance(found["sampler"], torch.utils.data.SequentialSampler):
        loader._copy(original, replace(options, shuffle=False))
    else:
        rule = None if original.drop_last else options.last_batch
        loader._copy(original, replace(options, drop_last=False, last_batch=rule))
        loader._index_log = batch_sampler
    return True


def logging_indices(loader: "DataLoader", batches: Batches) -> Iterator[Any]:
    """`batches`, with the indices of each left where Lightning's prediction writers look."""
    seen = loader._index_log.seen_batch_indices = []
    for batch in batches:
        seen.append(batches.latest_indices())
        yield batch


def set_epoch(loader: "DataLoader", epoch: int) -> None:
    """`loader.sampler.set_epoch(epoch)`."""
    if _asking("wrappers", "__iter__"):
        return  # Fabric counts from 0 after a restore. The loader's own count is right.
    if not (found := _asking("fit_loop", "on_advance_start")):
        loader.set_epoch(epoch)
        return
    # One of Lightning's epochs may take several of the loader's, and none may come again.
    loop, span = found["self"], loader.options.num_epochs
    if loop.max_batches == float("inf"):
        return  # Its one epoch has begun already, with the batch that it prefetches.
    schedule = loader._bind().sampler.schedule
    if span is None or len(loop._combined_loader.flattened) > 1:
        epochs = range(span or 1)
        span = len(epochs) * -(-loop.max_batches // max(sum(map(schedule.steps, epochs)), 1))
    loader._progress.set_epoch(epoch * span, span)


def lightning_holds_a_batch() -> bool:
    """Whether Lightning is saving while it holds a batch that it has not trained on."""
    if not (found := _asking("fit_loop", "on_save_checkpoint")):
        return False
    if (fetcher := found["self"]._data_fetcher) is None:  # After `fit`, which threw it away.
        return found["self"].max_batches == float("inf")
    return bool(getattr(fetcher, "batches", None))


def align_lightning(loader: "DataLoader") -> None:
    """After a restore under another global batch size, recount the batches that Lightning has done.

    It would end the epoch by its old count, and leave samples out.
    """
    if not (found := _asking("fit_loop", "_load_combined_loader_states")):
        return
    loop, schedule = found["self"], loader._bind().sampler.schedule
    if loader.options.num_epochs != 1 or len(loop._combined_loader.flattened) > 1:
        return
    done, (epoch, position) = loop.epoch_loop.batch_progress.current, loader._progress.mark.cursor
    steps, left = schedule.steps(epoch), schedule.samples(epoch) - position
    if not done.ready or (done.ready < steps and schedule.position(epoch, done.ready) == position):
        return
    shift = steps - schedule.setting.batching.steps(left) - done.ready
    for name in ("ready", "started", "processed", "completed"):
        setattr(done, name, getattr(done, name) + shift)


def join_accelerate(loader: "DataLoader") -> None:
    """Take the device and the ranks of an Accelerator that is preparing `loader`, if one is."""
    if not (found := _asking("accelerator", "prepare_data_loader")):
        return
    accelerator, placed = found["self"], found["device_placement"]
    is_new, loader._gradient_state = loader._gradient_state is None, accelerator.gradient_state
    accelerator.gather = partial(_gather_for_accelerate, accelerator.gradient_state)
    mesh = accelerator._prepare_device_mesh()
    sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) if mesh else {}
    alike = sizes.get("tp", 1) * sizes.get("cp", 1)  # Neighbours that need the same rows.
    rank, count = accelerator.process_index, accelerator.num_processes
    loader._trainer_ranks = Ranks(rank // alike, count // alike)
    if is_new and loader._was_measured and count > 1 and accelerator.step_scheduler_with_optimizer:
        warnings.warn(
            "len(loader) was already this process's number of steps before prepare(), where a "
            f"stock loader gives {count} times that. If a scheduler that you prepare was sized "
            "from it, multiply by accelerator.num_processes, or the schedule will end early.",
            stacklevel=2,
        )
    if accelerator.split_batches and (size := loader.options.batch_size):
        loader._change(batch_size=None, global_batch_size=size)
    if accelerator.device_placement if placed is None else placed:
        loader._default_device(accelerator.device)


def telling_accelerate(
    loader: "DataLoader", batches: Batches, stream: Iterator[Any]
) -> Iterator[Any]:
    """`stream`, with its end marked for gradient accumulation and `gather_for_metrics`."""
    loader.end_of_dataloader, loader.remainder = False, 0
    ranks = loader._placement().processes
    loader._gradient_state._add_dataloader(loader)
    try:
        for batch in stream:
            step = batches.latest[1]
            loader.end_of_dataloader, loader.remainder = batches.is_over, step.samples % step.width
            loader._step_is_uneven = step.width % ranks > 0
            yield batch
    finally:
        loader._gradient_state._remove_dataloader(loader)


def _gather_for_accelerate(gradient_state: Any, tensors: Any) -> Any:
    """`Accelerator.gather`, which by itself needs as many rows on every rank."""
    from accelerate.utils import gather, pad_across_processes, recursively_apply

    def uneven(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        counts = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = gather(pad_across_processes(tensor)).chunk(len(counts))
        return torch.cat([rows[:count] for rows, count in zip(padded, counts, strict=True)])

    if getattr(gradient_state.active_dataloader, "_step_is_uneven", False):
        return recursively_apply(uneven, tensors, error_on_other_type=True)
    return gather(tensors)


def refuse_skipping() -> None:
    if _asking("data_loader", "skip_first_batches"):
        raise TypeError(
            "skip_first_batches would replace this loader with a stock one, and is not needed. "
            "accelerator.save_state() saves a prepared loader's position, and after load_state() "
            "the loader itself goes on from there."
        )
