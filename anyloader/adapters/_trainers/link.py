"""What a trainer changes about the torch loader that it has set up."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from anyloader._loader.loader import Batches
    from anyloader.adapters.torch._loader import DataLoader


class Link:
    """A loader's tie to its trainer. This base class stands for a plain script, which has none.

    A link holds neither the loader nor the trainer strongly. The trainer holds the loader, and a
    cycle would keep the loader's workers alive.
    """

    # This process's data-parallel rank and the number of such ranks, if the trainer knows them.
    # They differ from the process group's under tensor parallelism.
    ranks: tuple[int, int] | None = None

    def set_epoch(self, loader: "DataLoader", epoch: int) -> None:
        """Carry out `loader.sampler.set_epoch(epoch)`."""
        loader.set_epoch(epoch)

    def watch(self, loader: "DataLoader", batches: "Batches") -> Iterator[Any]:
        """The iterator that the program gets for one pass."""
        return batches


class Linked:
    """The base class by which code in this package knows the torch loader without importing it."""

    _link = Link()
