"""Orders: what a loader's `order=` takes, and which one a dataset ends up with."""

from typing import TYPE_CHECKING, Protocol, runtime_checkable

from anyloader.sampler.orders import Plain, Schedule, Setting

if TYPE_CHECKING:
    from anyloader._dataset.dataset import Dataset


@runtime_checkable
class Order(Protocol):
    """What a loader's `order=` takes. An order decides which samples come when.

    Any class with the method `schedule` is an order. `Schedule` shows how to write your own.

    Examples:
        >>> labels = al.from_arrays({"label": [0, 0, 0, 1]})
        >>> sorted(al.Loader(labels, 4, order=al.ClassBalanced()).batch_at(0)["label"].tolist())
        [0, 0, 1, 1]
    """

    def schedule(self, data: "Dataset", setting: Setting) -> Schedule:
        """Which samples of `data` come at each position, under the loader's `setting`."""


def bind(data: "Dataset", setting: Setting, order: Order | None) -> Schedule:
    """The schedule of `data` under a loader's `order`. A mix combines that with its own."""
    if data._reader.view is not None:
        order = data._reader.view.order_with(order)
    return order.schedule(data, setting) if order else Plain(setting)
