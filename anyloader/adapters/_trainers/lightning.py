"""The torch loader under Lightning's `Trainer` and under Fabric."""

import weakref
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, cast

from anyloader.adapters._trainers import internals
from anyloader.adapters._trainers.link import Link, Linked

if TYPE_CHECKING:
    from anyloader._loader.loader import Batches
    from anyloader.adapters.torch._loader import DataLoader

_STATE_KEYS = {"version", "epoch", "position", "phase", "dataset", "samples"}

# The trainers whose callbacks have been set up, oldest first, each with the name of its library.
_trainers: "weakref.WeakKeyDictionary[Any, str]" = weakref.WeakKeyDictionary()


class Hooks:
    """The hooks of the callback that Lightning adds to every `Trainer` by itself.

    They change nothing in a run that has no anyloader loader.
    """

    library: str
    _epoch_had_ended: bool | None = None  # None unless the run resumes from a loader's state.

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        _trainers.pop(trainer, None)
        _trainers[trainer] = self.library
        self._epoch_had_ended = None

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        states = internals.SavedLoop.states_in(checkpoint)
        if any(isinstance(each, Mapping) and each.keys() >= _STATE_KEYS for each in states):
            self._epoch_had_ended = internals.SavedLoop(self.library, checkpoint).settle()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        had_ended, self._epoch_had_ended = self._epoch_had_ended, None
        if had_ended is None:
            return
        loop = internals.FitLoop(self.library, trainer)
        if had_ended:
            loop.start_a_new_epoch()
            return
        loop.load_forgotten_states()
        first, *others = _training_loaders(trainer)
        if isinstance(first, Linked) and not others:
            _recount(loop, cast("DataLoader", first))

    def on_train_batch_start(
        self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int
    ) -> None:
        # A run may stop after one batch of an epoch, which the loader would take for a peek.
        for loader in _training_loaders(trainer):
            if isinstance(loader, Linked):
                cast("DataLoader", loader)._progress.confirm()

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        loaders = _training_loaders(trainer)
        if not any(isinstance(each, Linked) for each in loaders):
            return
        states = internals.SavedLoop(self.library, checkpoint).loader_states
        if internals.FitLoop(self.library, trainer).holds_a_batch():
            stateful = [each for each in loaders if hasattr(each, "load_state_dict")]
            for place, loader in enumerate(stateful):
                if isinstance(loader, Linked):
                    states[place] = cast("DataLoader", loader)._state_one_batch_ago()


def _training_loaders(trainer: Any) -> list[Any]:
    """The loaders in `trainer.train_dataloader`, which may be nested in dicts and lists."""

    def flat(loaders: Any) -> list[Any]:
        if isinstance(loaders, Mapping):
            loaders = list(loaders.values())
        if isinstance(loaders, list | tuple):
            return [loader for each in loaders for loader in flat(each)]
        return [loaders]

    return flat(trainer.train_dataloader)


def _recount(loop: internals.FitLoop, loader: "DataLoader") -> None:
    """After a restore under another global batch size, correct Lightning's count of batches.

    It would end the epoch by its old count, and leave samples out.
    """
    if loader.options.num_epochs != 1 or not (done := loop.batches_done):
        return
    schedule, (epoch, position) = loader._bind().sampler.schedule, loader._progress.mark.cursor
    steps = schedule.steps(epoch)
    if done >= steps or schedule.position(epoch, done) != position:
        left = schedule.samples(epoch) - position
        loop.batches_done = steps - schedule.setting.batching.steps(left)


def _ranks(strategy: Any) -> tuple[int, int]:
    # Strategies for one device have no such attribute.
    found = getattr(strategy, "distributed_sampler_kwargs", None) or {}
    return found.get("rank", 0), found.get("num_replicas", 1)


class TrainerLink(Link):
    """Takes a `Trainer`'s ranks, and turns its epochs into the loader's."""

    def __init__(self, trainer: Any) -> None:
        internals.FitLoop(_trainers[trainer], trainer)  # An unknown version stops here.
        self._trainer = weakref.ref(trainer)
        self.ranks = _ranks(trainer.strategy)
        self._span = 0  # How many of the loader's epochs one of Lightning's takes, once known.

    def set_epoch(self, loader: "DataLoader", epoch: int) -> None:
        trainer = self._trainer()
        loaders = _training_loaders(trainer) if trainer and trainer.training else []
        if trainer is None or not any(each is loader for each in loaders):
            loader.set_epoch(epoch)
            return
        if (batches := trainer.num_training_batches) == float("inf"):
            return  # Its one epoch has begun already, with the batch that it prefetches.
        each_loop = loader.options.num_epochs
        if each_loop is not None and len(loaders) == 1:
            self._span = each_loop
        elif not self._span:
            # Lightning may run through this loader several times, and no epoch may come again.
            epochs = range(each_loop or 1)
            steps = sum(map(loader._bind().sampler.schedule.steps, epochs))
            self._span = len(epochs) * -(-batches // max(steps, 1))
        loader._progress.set_epoch(epoch * self._span, self._span)
        if each_loop is not None:  # Multigrid's epochs, for one, differ in length.
            internals.FitLoop(_trainers[trainer], trainer).set_length(loader, len(loader))

    def watch(self, loader: "DataLoader", batches: "Batches") -> Iterator[Any]:
        return batches if loader._index_log is None else _logging(loader._index_log, batches)


def _logging(log: Any, batches: "Batches") -> Iterator[Any]:
    """`batches`, with the indices of each left where Lightning's prediction writers look."""
    seen = log.seen_batch_indices = []
    for batch in batches:
        seen.append(batches._latest_indices())
        yield batch


class FabricLink(Link):
    """Takes Fabric's ranks, and leaves the count of epochs to the loader."""

    def __init__(self, loader: "DataLoader", fabrics: list[Any]) -> None:
        choices = {_ranks(each.strategy) for each in fabrics}
        if len(choices) > 1 and loader._ranks is None and loader.process_group is None:
            raise ValueError(
                "This program has several Fabric objects with different ranks, and a loader cannot "
                "tell which of them set it up. Give the loader rank and world_size."
            )
        self.ranks = next(iter(choices), None)

    def set_epoch(self, loader: "DataLoader", epoch: int) -> None:
        """Do nothing: Fabric counts passes from 0, even after a restore."""


def running_trainer() -> Any:
    """The innermost `Trainer` that is fitting, evaluating or predicting, or None."""
    return next((each for each in reversed(list(_trainers)) if _is_running(each)), None)


def _is_running(trainer: Any) -> bool:
    return trainer.state.status == "running"


def link_for(loader: "DataLoader") -> Link | None:
    """The link to the `Trainer` or the Fabric that has set `loader` up, if one has."""
    if (trainer := running_trainer()) is not None:
        return TrainerLink(trainer)
    if (fabrics := internals.fabrics_around(loader)) is not None:
        return FabricLink(loader, fabrics)
    for package in ("lightning.pytorch", "pytorch_lightning"):
        if any(map(_is_running, internals.instances(package, "Trainer"))):
            raise RuntimeError(
                "This Trainer lacks anyloader's LoaderCallback, without which a resumed run can "
                "skip or repeat batches. Install anyloader with pip, so that Lightning finds the "
                "callback, and add to trainer.callbacks instead of replacing that list."
            )
    return None


def is_worker_seeding(function: Any) -> bool:
    """Whether this is what `seed_everything(workers=True)` gives loaders as `worker_init_fn`."""
    return getattr(getattr(function, "func", None), "__name__", "") == "pl_worker_init_function"
