"""The comparison of ranks when one is late, and when the store fails."""

import socket
from datetime import timedelta

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from anyloader._loader import agreement
from anyloader.adapters.torch import DataLoader
from anyloader.adapters.torch._processes import GroupPeers
from anyloader.sampler._plan import Cursor
from tests.helpers import indices, numbers

START = Cursor(0, 0)


@pytest.fixture
def two_ranks(monkeypatch):
    """This process as rank 0 of two, in a group that sends nothing."""
    monkeypatch.setattr(agreement, "PATIENCE_SECONDS", 0)
    dist.init_process_group("fake", FakeStore(), rank=0, world_size=2)
    yield
    dist.destroy_process_group()


def peers(store, name="rank 0"):
    made = GroupPeers(None)
    made._store, made.name, made.leads = store, name, name == "rank 0"
    return made


def test_a_backend_without_a_store_is_not_compared(two_ranks):
    assert indices(DataLoader(numbers(8), 2)) == [[0, 1], [4, 5]]


def test_a_late_rank_that_differs_is_found_by_both_at_their_next_check(two_ranks):
    store, first, late = dist.HashStore(), agreement.Agreement(), agreement.Agreement()
    first.check(peers(store), {"seed": 0}, START, 1, False)
    late.check(peers(store, "rank 1"), {"seed": 1}, START, 1, False)
    for rank, side in enumerate([first, late]):
        with pytest.raises(ValueError, match="seed is 0 on rank 0 and 1 on rank 1"):
            side.check(peers(store, f"rank {rank}"), {"seed": rank}, START, 2, False)


def test_a_store_that_has_ended_is_no_error_but_a_broken_one_is(two_ranks):
    listener = socket.create_server(("127.0.0.1", 0))
    place = {"host_name": "127.0.0.1", "port": listener.getsockname()[1]}
    server = dist.TCPStore(**place, is_master=True, master_listen_fd=listener.detach())
    client = dist.TCPStore(**place, timeout=timedelta(seconds=5))
    del server
    agreement.Agreement().check(peers(client), {"seed": 0}, START, 1, False)
    with pytest.raises(RuntimeError):
        agreement.Agreement().check(peers(FakeStore()), {"seed": 0}, START, 1, False)
