"""The loader's own interface, and the path on which batches go to a device one step early."""

import inspect
from itertools import islice

import pytest

import anyloader as al
from anyloader.loader.options import Options
from tests.helpers import indices, numbers


class SendsAhead(al.Loader):
    """Takes the path of a GPU loader, and always has the next batch sent ahead."""

    sent = 0

    def _sends_ahead(self):
        pool = self._engine.pool
        while pool._window[0].done is None:
            pool._collect(1)
        return True

    def _send(self, batch, width, memory):
        self.sent += 1
        return batch


@pytest.mark.filterwarnings("ignore:Only the first batch")
def test_a_batch_that_was_sent_ahead_is_delivered_only_where_it_belongs():
    def run(loader):
        seen = indices(islice(loader, 2))  # A break, after which the next epoch starts.
        state = loader.state_dict()
        seen += indices(islice(loader, 3))
        loader.set_epoch(7)
        seen += indices(loader)
        loader.load_state_dict(state)
        for batch in loader:
            seen += indices([batch, next(iter(loader))])
        return seen

    with SendsAhead(numbers(40), 4, True, num_workers=1) as loader:
        found = run(loader)
        assert found == run(al.Loader(numbers(40), 4, True, num_workers=0))
        assert loader.sent > len(found)


def test_an_error_that_was_met_ahead_waits_for_its_own_step():
    data = numbers(12).map(lambda sample: {"x": 1 // (int(sample["x"]) - 5)})
    with SendsAhead(data, 2, num_workers=1) as loader:
        assert indices(islice(loader, 2)) == [[0, 1], [2, 3]]
        batches = iter(loader)
        assert indices(islice(batches, 2)) == [[0, 1], [2, 3]]
        with pytest.raises(ZeroDivisionError):
            next(batches)


def test_help_describes_every_argument():
    described = inspect.getdoc(al.Loader)
    for name in ["data", "rank", "world_size", *Options.__annotations__]:
        assert f"\n    {name}: " in described
