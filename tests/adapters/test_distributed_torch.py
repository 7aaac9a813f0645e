"""Two ranks under torchrun, in a plain script, Lightning, Fabric and Accelerate."""

import numpy as np
import pytest

import anyloader as al
from anyloader.adapters.torch import DataLoader
from tests.helpers import ROOT, assert_same, indices, start_script
from tests.jobs import common
from tests.jobs.common import EPOCHS, KILLED_AT, SAVED_AT, TRAINING, samples, unbroken
from tests.jobs.lightning_parts import Model, saving, trainer

pytestmark = pytest.mark.xdist_group("torchrun")

# torchrun's own store would listen on every interface. It adopts this one, which does not.
# Older versions of torch take a listening socket only without libuv.
TORCHRUN = """
    import socket, sys
    from torch.distributed import TCPStore, run
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False,
                     use_libuv=False, multi_tenant=True, master_listen_fd=listener.detach())
    run.main(["--nproc-per-node=2", "--master-addr=127.0.0.1", "--local-addr=127.0.0.1",
              f"--master-port={port}", "-m", "tests.jobs.torch_job", *sys.argv[1:]])
"""


def torchrun(*arguments):
    environment = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": "", "USE_LIBUV": "0"}
    with start_script(TORCHRUN, *arguments, env=environment, cwd=ROOT) as process:
        try:
            return process.communicate(timeout=400)[1]
        finally:
            process.terminate()


def fit_alone(checkpoint=None, **options):
    model, loader = Model(), DataLoader(samples(40), num_workers=0, **TRAINING)
    trainer(max_epochs=EPOCHS, limit_val_batches=0, **options).fit(
        model, loader, ckpt_path=checkpoint
    )
    return model


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("torchrun")


@pytest.fixture(scope="module")
def ranks(place):
    output = torchrun("first", place)
    found = common.reports(place, output)
    assert "SIGKILL" in output
    return found


@pytest.fixture(scope="module")
def resumed(place, ranks):
    fit_alone(callbacks=[saving(place / "alone", every_n_train_steps=SAVED_AT)])
    (place / "resumed").mkdir()
    return common.reports(place / "resumed", torchrun("second", place))


def assert_joins_to(by_rank, expected):
    names = ("index", "image")
    steps = zip(*by_rank, strict=True)
    joined = [{name: np.concatenate([b[name] for b in step]) for name in names} for step in steps]
    assert_same(joined, [{name: batch[name] for name in names} for batch in expected])


def test_a_loader_made_before_the_process_group_gives_the_one_process_batches(ranks):
    assert_joins_to([each["plain"]["batches"] for each in ranks], unbroken())
    assert [each["plain"]["attributes"] for each in ranks] == [[5, 4, 20, 0], [5, 4, 20, 1]]


def test_ranks_of_one_replica_get_the_same_rows_and_gather_counts_them_once(ranks):
    whole = [list(range(21))[start : start + 4] for start in range(0, 21, 4)]
    for each in ranks:
        assert each["plain"]["own group"] == each["evaluation"]["replicas"] == whole
        assert each["plain"]["own group gathered"] == list(range(21))


@pytest.mark.parametrize(("name", "count"), [("short", 21), ("pad", 21), ("one sample", 1)])
def test_distributed_evaluation_gives_the_one_process_metric(ranks, name, count):
    (whole,) = al.Loader(samples(count), count, num_workers=0)
    logits = whole["image"].reshape(count, -1) @ common.initial_weights()
    for each in ranks:
        found = each["plain"][name]
        assert found["name"] == whole["name"]
        np.testing.assert_allclose(found["logits"], logits, atol=1e-5)
        accuracy = np.mean(found["logits"].numpy().argmax(1) == whole["label"])
        assert accuracy == np.mean(logits.argmax(1) == whole["label"])


@pytest.mark.parametrize(
    ("case", "name", "values"),
    [
        ("seed", "seed", (0, 1)),
        ("dataset", "samples", (64, 72)),
        ("batch size", "the global batch size", (8, 16)),
        ("epoch", "epoch", (0, 1)),
        ("last_batch", "last_batch", ("'short'", "'drop'")),
        ("position", "position", (0, 8)),
        ("lines", "seed", (6, 5)),
        ("ahead", "epoch", (5, 4)),
    ],
)
def test_every_rank_is_told_what_they_disagree_on(ranks, case, name, values):
    zero, one = (f"{value} on rank {rank}" for rank, value in enumerate(values))
    for each in ranks:
        message = each["errors"][case]
        assert f"{name} is {zero} and {one}" in message or f"{name} is {one} and {zero}" in message


def test_a_rank_that_does_not_shuffle_is_noticed(ranks):
    assert all("disagree" in each["errors"]["shuffle"] for each in ranks)


def test_a_rank_may_load_alone(ranks):
    assert [each["errors"]["alone"] for each in ranks] == [None, None]


def test_accelerate_shards_once_and_resumes_and_knows_where_epochs_end(ranks):
    found = [each["accelerate"] for each in ranks]
    assert_joins_to([each["batches"] for each in found], unbroken())
    assert_joins_to([each["resumed"] for each in found], unbroken()[SAVED_AT:])
    for each in found:
        assert each["same"] and each["gathered"] == [*range(21), *range(21), *range(17)]
        assert each["synced"] == [False, True, False, True, True] * EPOCHS


def test_a_prepared_scheduler_gives_the_stock_loaders_rates_or_is_refused(ranks):
    for each in ranks:
        stock, ours = each["accelerate"]["rates"]
        assert ours == stock == pytest.approx([0.8, 0.6, 0.4, 0.2, 0])
        assert "len(loader) * 2" in each["accelerate"]["sized early"]


def test_fabric_keeps_a_restored_position_and_goes_on_to_the_next_epoch(ranks):
    assert_joins_to([each["fabric"] for each in ranks], unbroken())


def test_lightning_validates_tests_predicts_and_overfits_on_each_sample_once(ranks):
    zero, one = (each["evaluation"] for each in ranks)
    assert zero["evaluations"] == [list(range(21))] * 3  # The third on one device.
    assert one["evaluations"] == [list(range(21))] * 2
    assert zero["predicted"] == [[0, 1, 2, 3], [8, 9, 10, 11], [16, 17, 18]]
    assert one["predicted"] == [[4, 5, 6, 7], [12, 13, 14, 15], [19, 20]]
    assert one["overfitted"] == [[4, 5, 6, 7], [12, 13, 14, 15]] * 2


def test_the_datamodule_under_ddp_trains_resumes_and_evaluates_on_each_sample_once(ranks):
    zero, one = (each["datamodule"] for each in ranks)
    assert_joins_to([zero["seen"], one["seen"]], unbroken())
    assert zero["evaluations"] == one["evaluations"] == [list(range(21))] * 3 + [list(range(9))]
    assert (zero["predicted"], one["predicted"]) == ([[0, 1, 2], [5, 6]], [[3, 4], [7, 8]])


@pytest.mark.parametrize("saved_by", ["two", "one"])
def test_a_killed_lightning_run_resumes_on_two_ranks(ranks, resumed, saved_by):
    assert_joins_to([each["fit"]["seen"] for each in ranks], unbroken()[:KILLED_AT])
    assert_joins_to([each[saved_by]["seen"] for each in resumed], unbroken()[SAVED_AT:])
    before = np.mean([each["fit"]["losses"][:SAVED_AT] for each in ranks], 0)
    after = np.mean([each[saved_by]["losses"] for each in resumed], 0)
    np.testing.assert_allclose([*before, *after], common.reference_losses(), rtol=1e-5)
    assert resumed[1][saved_by]["evaluations"] == [list(range(21))] * 2


def test_a_killed_lightning_run_resumes_on_one_process(ranks, place):
    model = fit_alone(place / f"step={SAVED_AT}.ckpt")
    assert indices(model.seen) == indices(unbroken()[SAVED_AT:])
    np.testing.assert_allclose(model.losses, common.reference_losses()[SAVED_AT:], rtol=1e-5)
