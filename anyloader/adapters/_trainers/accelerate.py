"""The torch loader under Accelerate."""

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from anyloader.adapters._trainers import internals
from anyloader.adapters._trainers.link import Link

if TYPE_CHECKING:
    from anyloader._loader.loader import Batches
    from anyloader.adapters.torch._loader import DataLoader


@dataclass(eq=False)
class _Position:
    """Where a pass stands, in the attributes that Accelerate reads from the active loader."""

    end_of_dataloader: bool = False
    remainder: int = 0
    is_uneven: bool = False  # The ranks have different numbers of rows.


class AcceleratorLink(Link):
    """Takes an `Accelerator`'s ranks and device, and tells it where each pass ends."""

    ranks: tuple[int, int]

    def __init__(self, loader: "DataLoader", accelerator: Any, placed: bool | None = None) -> None:
        """`placed` says whether batches go to the accelerator's device. None leaves that to it."""
        self.alike = internals.Prepared(accelerator).alike()
        self.ranks = (
            accelerator.process_index // self.alike,
            accelerator.num_processes // self.alike,
        )
        self.accelerator = weakref.ref(accelerator)
        self._gradient_state = accelerator.gradient_state
        self._measured_with = loader._measured_with
        if accelerator.split_batches and (size := loader.options.batch_size):
            loader._change(batch_size=None, global_batch_size=size)
        if accelerator.device_placement if placed is None else placed:
            loader._default_device(accelerator.device)

    def check_scheduler(self, loader: "DataLoader") -> None:
        """Refuse a prepared scheduler that may have been sized from a length that is too small.

        Before `prepare`, a stock loader's length counts the batches of all processes, and a
        prepared scheduler makes up for that by stepping once for each process.
        """
        accelerator, options, processes = self.accelerator(), loader.options, self.ranks[1]
        if self._measured_with is None or accelerator is None or processes == 1:
            return
        if not accelerator.step_scheduler_with_optimizer:
            return
        times = 1 if accelerator.split_batches else accelerator.num_processes
        whole = options.global_batch_size or (options.batch_size or 0) * processes
        if self._measured_with * times > whole and internals.Prepared(accelerator).has_scheduler():
            raise ValueError(
                "len(loader) was read before prepare(), where a stock loader gives "
                f"{self._measured_with * times // whole} times as much. A prepared scheduler that "
                "was sized from it would end early. Prepare the loader first, and then give the "
                f"scheduler len(loader) * {times} steps for each epoch. To read the length before "
                "prepare() for another purpose, use loader.steps_per_epoch."
            )

    def watch(self, loader: "DataLoader", batches: "Batches") -> Iterator[Any]:
        self.check_scheduler(loader)
        ranks = loader._placement().processes
        with internals.as_active_loader(self._gradient_state, position := _Position()):
            loader.end_of_dataloader = False
            for batch in batches:
                step = batches._latest[1]
                loader.end_of_dataloader = position.end_of_dataloader = batches._is_over
                position.remainder = step.samples % step.width
                position.is_uneven = step.width % ranks > 0
                yield batch


def join(loader: "DataLoader", accelerator: Any, placed: bool | None = None) -> None:
    """Tie `loader` to the `accelerator` that prepares it, unless that has been done."""
    link = loader._link
    if not (isinstance(link, AcceleratorLink) and link.accelerator() is accelerator):
        loader._link = link = AcceleratorLink(loader, accelerator, placed)
        accelerator.gather = partial(_gather, accelerator.gradient_state)
    link.check_scheduler(loader)


def accelerator_of(loader: "DataLoader") -> Any:
    """The `Accelerator` that has prepared `loader`, or None."""
    if not internals.accelerate_is_running():
        return None
    known = loader._link.accelerator() if isinstance(loader._link, AcceleratorLink) else None
    if known is not None and internals.holds(known, loader):
        return known
    made = internals.instances("accelerate", "Accelerator")
    return next((each for each in made if internals.holds(each, loader)), None)


def join_its_accelerator(loader: "DataLoader") -> None:
    if (accelerator := accelerator_of(loader)) is None:
        raise RuntimeError(
            "This loader cannot find the Accelerator that prepares it, and needs its settings. "
            "Call anyloader.adapters.accelerate.prepare(accelerator, ...) in place of "
            "accelerator.prepare(...)."
        )
    join(loader, accelerator)


def _gather(gradient_state: Any, tensors: Any) -> Any:
    """`Accelerator.gather`, which by itself needs as many rows on every rank."""
    from accelerate.utils import gather

    position = gradient_state.active_dataloader
    is_uneven = isinstance(position, _Position) and position.is_uneven
    return gather_uneven(tensors) if is_uneven else gather(tensors)


def gather_uneven(tensors: Any) -> Any:
    """Each tensor's rows from all ranks, which may have different numbers of them."""
    from accelerate.utils import gather, pad_across_processes, recursively_apply

    def joined(tensor: torch.Tensor) -> torch.Tensor:
        tensor = torch.atleast_1d(tensor)
        counts = gather(torch.tensor([len(tensor)], device=tensor.device)).tolist()
        padded = gather(pad_across_processes(tensor)).chunk(len(counts))
        return torch.cat([rows[:count] for rows, count in zip(padded, counts, strict=True)])

    return recursively_apply(joined, tensors, error_on_other_type=True)
