"""Two processes under jax.distributed, with two devices each, Flax and Orbax."""

import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import anyloader as al
from tests.helpers import ROOT, indices, start_script
from tests.jobs import common, flax_parts
from tests.jobs.common import KILLED_AT, SAVED_AT, STEPS_PER_EPOCH, unbroken

pytestmark = pytest.mark.xdist_group("jax.distributed")

MESH = Mesh(np.array(jax.devices("cpu")[:4]), ("data",))
ALL = list(range(8))
ROWS = {
    "plain": ([0, 1, 2, 3], [4, 5, 6, 7]),
    "reversed": ([4, 5, 6, 7], [0, 1, 2, 3]),
    "interleaved": ([0, 1, 4, 5], [2, 3, 6, 7]),
    "model inside": ([0, 1, 2, 3], [4, 5, 6, 7]),
    "model across": (ALL, ALL),
    "explicit": (ALL, ALL),
    "replicated": (ALL, ALL),
    "both on rows": ([0, 1, 4, 5], [2, 3, 6, 7]),
    "height across": (ALL, ALL),
}


def launch(*arguments):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    code = "import runpy; runpy.run_module('tests.jobs.jax_job', run_name='__main__')"
    environment = {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}

    def run(rank):
        with start_script(code, *arguments, address, rank, env=environment, cwd=ROOT) as process:
            try:
                return process.communicate(timeout=400)[1]
            finally:
                process.kill()

    with ThreadPoolExecutor(2) as threads:
        return "".join(threads.map(run, range(2)))


def assert_is_the_run(steps, start=0, stop=None):
    found, losses = zip(*steps, strict=True)
    assert list(found) == indices(unbroken())[start:stop]
    np.testing.assert_allclose(losses, common.reference_losses()[start:stop], rtol=1e-5)


@pytest.fixture(scope="module")
def place(tmp_path_factory):
    return tmp_path_factory.mktemp("jax")


@pytest.fixture(scope="module")
def processes(place):
    return common.reports(place, launch("first", place))


@pytest.fixture(scope="module")
def resumed(place, processes):
    assert_is_the_run(flax_parts.train(MESH, place / "one"))
    (place / "resumed").mkdir()
    return common.reports(place / "resumed", launch("second", place))


@pytest.mark.parametrize("layout", ROWS)
def test_each_process_reads_only_its_rows_of_the_one_process_batch(processes, layout):
    expected = unbroken()
    for each, rows in zip(processes, ROWS[layout], strict=True):
        found = each["layouts"][layout]
        assert found["read"] == rows
        assert found["names"] == [expected[STEPS_PER_EPOCH - 1]["name"][row] for row in rows]
        assert len(found["pieces"]) == 8 * STEPS_PER_EPOCH
        for step, name, shape, index, piece in found["pieces"]:
            whole = expected[step][name]
            assert shape == whole.shape
            assert piece.tobytes() == whole[index].astype(piece.dtype).tobytes()


def test_microbatches_span_the_processes(processes):
    (whole,) = al.Loader(common.samples(21), 21, num_workers=0)
    for images, names in (each["microbatched"] for each in processes):
        assert images.tobytes() == whole["image"].tobytes() and names == whole["name"]


def test_without_sharding_each_process_has_every_row(processes):
    assert [each["unsharded"] for each in processes] == [ALL, ALL]


@pytest.mark.parametrize(
    "name", ["seed", "samples", "the global batch size", "epoch", "last_batch", "position"]
)
def test_every_process_is_told_what_they_disagree_on(processes, name):
    for each in processes:
        assert f" {name} is " in each["errors"][name] and "on process 1" in each["errors"][name]
        assert each["errors"]["alone"] is None


def test_distributed_evaluation_gives_the_one_process_metric(processes):
    alone = flax_parts.evaluate(NamedSharding(MESH, P("data")))
    assert alone["name"] == [f"n°{i}" for i in range(21)] and alone["logits"].shape == (21, 3)
    for found in (found for each in processes for found in each["evaluations"]):
        assert found["name"] == alone["name"]
        np.testing.assert_allclose(found["logits"], alone["logits"], atol=1e-5)
        assert found["logits"].argmax(1).tolist() == alone["logits"].argmax(1).tolist()


@pytest.mark.parametrize("saved_by", ["two", "one"])
def test_a_killed_flax_run_resumes_on_two_processes(processes, resumed, saved_by):
    for before, after in zip(processes, resumed, strict=True):
        assert_is_the_run(before["steps"], stop=KILLED_AT)
        assert_is_the_run(after[saved_by], start=SAVED_AT)


def test_a_killed_flax_run_resumes_on_one_process(processes, place):
    assert_is_the_run(flax_parts.train(MESH, place / "two", restore="json"), start=SAVED_AT)
