"""All that anyloader reads or changes of Lightning's and Accelerate's private state.

Each class here checks the library's version and the names that it needs before it touches them.
So a version that works differently raises `UnknownTrainerError`, and never loads the wrong data.
"""

import gc
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter
from typing import Any

# The oldest version that works, and the first that is not known to.
_VERSIONS = {
    "accelerate": ((0, 34), (2, 0)),
    "lightning": ((2, 4), (3, 0)),
    "lightning_fabric": ((2, 4), (3, 0)),
    "pytorch_lightning": ((2, 4), (3, 0)),
    "transformers": ((4, 57), (6, 0)),
}
_COUNTS = ("ready", "started", "processed", "completed")


class UnknownTrainerError(RuntimeError):
    """A trainer's version is one that anyloader cannot drive."""


def version_of(library: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", sys.modules[library].__version__)[:2]))


def check(library: str, owner: Any = None, *names: str) -> None:
    """Raise unless `library` has a known version, and `owner` has the dotted `names`."""
    oldest, unknown = _VERSIONS[library]
    if not oldest <= version_of(library) < unknown:
        raise _unknown(library, "")
    try:
        for name in names:
            attrgetter(name)(owner)
    except AttributeError as error:  # Trainers swallow this error if it comes from a property.
        raise _unknown(library, f" ({error})") from None


def _unknown(library: str, cause: str) -> UnknownTrainerError:
    oldest, unknown = (".".join(map(str, each)) for each in _VERSIONS[library])
    return UnknownTrainerError(
        f"anyloader cannot drive {library} {sys.modules[library].__version__}{cause}. It needs "
        f"at least {oldest} and less than {unknown}. Install a version that docs/trainers.md "
        "lists, or upgrade anyloader."
    )


def instances(module: str, name: str) -> list[Any]:
    """The living objects of a class, or none if the program has not imported its module.

    Accelerate and Fabric have no hook that tells a loader who has set it up.
    """
    if module not in sys.modules:
        return []
    if not hasattr(sys.modules[module], name):
        raise _unknown(module.partition(".")[0], f" (it has no {module}.{name})")
    classes = [getattr(sys.modules[module], name)]
    for each in classes:
        classes.extend(each.__subclasses__())
    return [each for each in gc.get_referrers(*classes) if issubclass(type(each), classes[0])]


class FitLoop:
    """The counters and the prefetched batch of a Lightning `Trainer`."""

    def __init__(self, library: str, trainer: Any) -> None:
        check(
            library,
            trainer,
            "fit_loop._combined_loader",
            "fit_loop._combined_loader_states_to_load",
            "fit_loop._data_fetcher",
            "fit_loop._load_combined_loader_states",
            "fit_loop.restarting",
            *(f"fit_loop.epoch_loop.batch_progress.current.{name}" for name in _COUNTS),
        )
        self._library, self._loop = library, trainer.fit_loop

    def holds_a_batch(self) -> bool:
        """Whether Lightning has fetched a batch that it has not trained on."""
        if (fetcher := self._loop._data_fetcher) is None:  # After `fit`, which threw it away.
            return self._loop.max_batches == float("inf")
        return bool(getattr(fetcher, "batches", None))  # Only some kinds of fetcher prefetch.

    def load_forgotten_states(self) -> None:
        """Restore the loaders if Lightning set them up before it had read the checkpoint.

        It does so when `configure_optimizers` reads `trainer.estimated_stepping_batches`.
        """
        if self._loop.restarting and self._loop._combined_loader_states_to_load:
            self._loop._load_combined_loader_states()
            iter(self._loop._data_fetcher)

    def start_a_new_epoch(self) -> None:
        # The base class's setter, since the fit loop's own answers True under any `max_steps`.
        type(self._loop.epoch_loop).restarting.fset(self._loop, False)

    def set_length(self, loader: Any, length: int) -> None:
        """Tell Lightning how many batches `loader` has in this epoch, since it asks only once."""
        loop, trainer = self._loop, self._loop.trainer
        combined, limit = loop._combined_loader, trainer.limit_train_batches
        check(self._library, loop, "_combined_loader.limits", "_data_fetcher.length")
        batches = min(length, limit) if isinstance(limit, int) else max(int(length * limit), 1)
        for place, each in enumerate(combined.flattened):
            if each is loader:
                combined.limits[place] = batches  # In place, since its iterator shares the list.
        if (total := len(combined)) != loop.max_batches:
            loop.max_batches = loop._data_fetcher.length = total
            if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch:
                trainer.val_check_batch = max(int(total * trainer.val_check_interval), 1)
        if loop.epoch_loop.restarting and loop.epoch_loop.batch_progress.is_last_batch:
            # Lightning sees that the saved epoch had ended only if its count reaches this length.
            self.batches_done = max(self.batches_done, total)

    @property
    def batches_done(self) -> int:
        """How many batches of the current epoch Lightning has counted."""
        return self._loop.epoch_loop.batch_progress.current.ready

    @batches_done.setter
    def batches_done(self, count: int) -> None:
        current, shift = self._loop.epoch_loop.batch_progress.current, count - self.batches_done
        for name in _COUNTS:
            setattr(current, name, getattr(current, name) + shift)


class SavedLoop:
    """The fit loop's part of a Lightning checkpoint. Changes go to the checkpoint in memory."""

    def __init__(self, library: str, checkpoint: dict[str, Any]) -> None:
        check(library)
        try:
            loop = checkpoint["loops"]["fit_loop"]
            self.loader_states: list[Any] = loop["state_dict"]["combined_loader"]
            self._epochs, self._batches = loop["epoch_progress"], loop["epoch_loop.batch_progress"]
            for counter in (self._epochs, self._batches):
                for name in _COUNTS:
                    int(counter["current"][name]), int(counter["total"][name])
            self._was_last = self._batches["is_last_batch"]
        except KeyError as error:
            raise _unknown(library, f" (its checkpoint has no {error})") from None
        self._library = library

    @staticmethod
    def states_in(checkpoint: dict[str, Any]) -> list[Any]:
        """The training loaders' states in any checkpoint, of which most have none."""
        loop = checkpoint.get("loops", {}).get("fit_loop", {})
        return loop.get("state_dict", {}).get("combined_loader", [])

    def settle(self) -> bool:
        """Make the counters say what the loaders have done, and return whether an epoch ended.

        Lightning counts an epoch as done when `max_steps`, `max_time` or `should_stop` cuts it
        short, and would leave out the rest of it.
        """
        epochs, batches = self._epochs["current"], self._batches["current"]
        if epochs["ready"] != epochs["processed"]:
            return version_of(self._library) < (2, 5) and self._count_latest_batch()
        # A hook that ends an epoch on purpose leaves a batch ready and not completed.
        was_cut = not self._was_last and 0 < batches["ready"] == batches["completed"]
        for counter in (epochs, self._epochs["total"]):
            counter["processed"] = counter["completed"] = counter["processed"] - was_cut
        return not was_cut

    def _count_latest_batch(self) -> bool:
        """Do what Lightning does from 2.5 on with a checkpoint made as a batch ended."""
        batches = self._batches["current"]
        had_ended = self._was_last and batches["completed"] < batches["processed"]
        for counter in (batches, self._batches["total"]):
            counter["completed"] = counter["processed"]
        for counter in (self._epochs["current"], self._epochs["total"]) if had_ended else ():
            counter["processed"] = counter["completed"] = counter["ready"]
        return had_ended


def forget_arguments(loader: Any) -> None:
    """Drop the arguments that Lightning notes when a loader is made inside one of its hooks.

    To copy the loader it would pass them again beside its own, which clash with positional ones.
    """
    for name in [name for name in vars(loader) if name.startswith(("__pl_saved", "__pl_attrs"))]:
        del vars(loader)[name]


def fabrics_around(loader: Any) -> list[Any] | None:
    """The program's `Fabric` objects if one of them has wrapped `loader`, and otherwise None."""
    for package in ("lightning.fabric", "lightning_fabric"):
        for wrapper in instances(f"{package}.wrappers", "_FabricDataLoader"):
            check(package.partition(".")[0], wrapper, "_dataloader")
            if wrapper._dataloader is loader:
                return instances(package, "Fabric")
    return None


def accelerate_is_running() -> bool:
    """Whether the program may be using Accelerate. Where that cannot be told, it is assumed."""
    module = sys.modules.get("accelerate.state")
    return module is not None and bool(getattr(module.PartialState, "_shared_state", True))


def holds(accelerator: Any, loader: Any) -> bool:
    """Whether `accelerator` has prepared `loader`. One whose constructor failed has no list."""
    return any(each is loader for each in vars(accelerator).get("_dataloaders", ()))


class Prepared:
    """What an `Accelerator` has prepared, and how its processes are laid out."""

    def __init__(self, accelerator: Any) -> None:
        names = ("gradient_state._add_dataloader", "gradient_state._remove_dataloader")
        check("accelerate", accelerator, "_dataloaders", "_schedulers", *names)
        self._accelerator = accelerator

    def has_scheduler(self) -> bool:
        return bool(self._accelerator._schedulers)

    def alike(self) -> int:
        """How many neighbouring processes hold parts of one model, and so need the same rows."""
        accelerator, version = self._accelerator, version_of("accelerate")
        if version < (1, 4):
            return 1
        if version < (1, 7) and not hasattr(accelerator, "_prepare_device_mesh"):
            plugin = getattr(accelerator.state, "torch_tp_plugin", None)
            mesh = plugin and plugin.torch_device_mesh
        else:
            check("accelerate", accelerator, "_prepare_device_mesh")
            mesh = accelerator._prepare_device_mesh()
        sizes = dict(zip(mesh.mesh_dim_names, mesh.shape, strict=True)) if mesh else {}
        return sizes.get("tp", 1) * sizes.get("cp", 1)


@contextmanager
def as_active_loader(gradient_state: Any, position: Any) -> Iterator[None]:
    """Have Accelerate read `end_of_dataloader` and `remainder` from `position`."""
    gradient_state._add_dataloader(position)
    try:
        yield
    finally:
        gradient_state._remove_dataloader(position)
