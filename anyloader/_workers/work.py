"""What workers are given to do."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle

from anyloader._core.trees import Allocate

NO_SAMPLE = -1

# Called with each sample's index before it is loaded, and then with NO_SAMPLE. It may raise.
Heartbeat = Callable[[int], None]
# Completes, in the trainer, a result that has crossed the network in a smaller form.
Finish = Callable[[Any, Allocate], Any]


class Turn(NamedTuple):
    """What a worker offers to the task that it is running."""

    allocate: Allocate  # Arrays from this reach the trainer without being pickled.
    heartbeat: Heartbeat
    is_remote: bool  # Whether the worker is on Ray, and so perhaps on one of many machines.


class Work(ABC):
    """Is sent to each worker once, and there turns tasks into results.

    Any worker may get any task, and a task runs again if its worker dies. So a result must depend
    on nothing but its task.
    """

    @property
    def goes_in_turn(self) -> bool:
        """Whether workers take tasks in a fixed rotation, so that they can prepare their next."""
        return False

    def pickled(self, task: Any) -> bytes:
        """A task as it is sent to a worker."""
        return cloudpickle.dumps(task)

    @abstractmethod
    def run(self, task: Any, turn: Turn) -> Any:
        """The result of one task."""

    @abstractmethod
    def describe(self, index: int) -> str:
        """For messages: the sample whose index was given to the heartbeat."""

    def start(self, number: int) -> None:  # noqa: B027
        """Called in the worker of this number, before it runs any task of this work."""

    def watched(self) -> object:
        """The part of this work that the script might change while workers have a copy."""
        return self
