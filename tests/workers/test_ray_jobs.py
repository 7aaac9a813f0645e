"""Each job gives on a Ray cluster of several nodes what it gives on this machine."""

import json
import time
from contextlib import contextmanager

import numpy as np
import pytest

import anyloader as al
from anyloader._cli import main
from anyloader._jobs import job
from anyloader._packing import chunks, shard_files, shards
from anyloader._workers.pool import Pool
from tests.packing.helpers import files, pack
from tests.tars import write_shards

pytest.importorskip("ray")
pytestmark = pytest.mark.filterwarnings("ignore:jpegtran was not found")


@pytest.fixture
def places(monkeypatch):
    """Where each result of a worker came from."""
    found, get = [], Pool.get

    def watched(self, *arguments):
        found.append((result := get(self, *arguments)).place)
        return result

    monkeypatch.setattr(Pool, "get", watched)
    return found


@pytest.fixture
def written_here(monkeypatch):
    """The numbers of the shards that this process writes. Workers may write all but the first."""
    numbers, write = [], shard_files.ShardFiles.write

    def watched(self, number, made):
        numbers.append(number)
        return write(self, number, made)

    monkeypatch.setattr(shard_files.ShardFiles, "write", watched)
    monkeypatch.setattr(chunks, "_CHUNK_SAMPLES", 2)
    monkeypatch.setattr(shards, "_EXACT_SHARDS", 1)
    monkeypatch.setattr(shards.ShardWriter, "_workers_for_a_writer", lambda self: 1)
    return numbers


@contextmanager
def losing_a_node(cluster, caplog, is_chosen):
    """Adds a third node, and kills it once it has a task of a pool for which `is_chosen` holds."""
    (node,), get = cluster.add_nodes(), Pool.get

    def watched(self, at, locate):
        if node.process.poll() is None and is_chosen(self._work.function):
            deadline = time.monotonic() + 120
            while self.running < 3 and time.monotonic() < deadline:
                self.is_ready(at)
                time.sleep(0.02)
            result = get(self, at, locate)
            if any(each.queue and each.node == node.id for each in self.workers):
                node.kill()
            return result
        return get(self, at, locate)

    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(Pool, "get", watched)
            yield al.RayWorkers(3)
        assert "A worker died" in caplog.text
    finally:
        node.kill()


def test_a_pack_has_the_same_bytes_though_a_node_is_lost(
    ray_cluster, folder, tmp_path, written_here, caplog
):
    data = al.concat([al.image_folder(folder)] * 3)
    pack(data, tmp_path / "local", shard_bytes=10_000)
    written_here.clear()
    with losing_a_node(
        ray_cluster, caplog, lambda function: isinstance(function, shard_files.ShardFiles)
    ) as workers:
        pack(data, tmp_path / "ray", shard_bytes=10_000, workers=workers)
    assert files(tmp_path / "ray") == files(tmp_path / "local")
    assert written_here == [0] and len(files(tmp_path / "ray")) > 20


def test_a_folder_that_the_nodes_cannot_see_gets_a_whole_pack(
    ray_cluster, folder, tmp_path, written_here, caplog
):
    if not ray_cluster.has_own_folders:
        pytest.skip("This system cannot give a node a folder of its own.")
    data, dest = al.image_folder(folder), ray_cluster.differing / "unseen pack"
    pack(data, tmp_path, shard_bytes=10_000)
    pack(data, dest, shard_bytes=10_000, workers=al.RayWorkers(1))
    assert files(dest) == files(tmp_path)
    assert "cannot see" in caplog.text and "This happened on" in caplog.text
    assert not any((node.folder / dest.name).exists() for node in ray_cluster.nodes)


def test_check_and_index_from_the_command_line(ray_cluster, tmp_path, places, capsys):
    paths = write_shards(tmp_path / "tars", [40, 30, 20])
    paths[1].write_bytes(paths[1].read_bytes().replace(b"\xff\xd8\xff", b"bad", 1))
    found = {}
    for name, workers in {"local": ["--workers", "0"], "ray": ["--ray"]}.items():
        assert main(["check", str(tmp_path / "tars"), "--json", *workers]) == 1
        found[name] = json.loads(capsys.readouterr().out)
        assert main(["index", str(tmp_path / "tars"), "-o", str(tmp_path / name), *workers]) == 0
        capsys.readouterr()
    assert found["ray"] == found["local"] and found["ray"]["bad"][0]["index"] == 40
    assert (tmp_path / "ray").read_bytes() == (tmp_path / "local").read_bytes()
    assert len(places) == 3 + 3 and all(places)


def test_column_filter_and_measuring(ray_cluster, folder, places, monkeypatch):
    data = al.image_folder(folder).map(lambda s: {"tokens": np.ones(len(s["image"]), int)})
    lengths = [40 + 3 * (n % 14) for n in range(42)]
    counted = data.map(lambda s: {"length": len(s["tokens"])})
    monkeypatch.setattr(job, "_TRIAL_SECONDS", -1)
    monkeypatch.setattr(job, "_WORTH_SECONDS", -1)

    def on_ray(call):
        places.clear()
        found = call(al.RayWorkers(1))
        assert places and all(places)
        return found

    def steps(workers, sizes=None):
        return len(al.Loader(data, 1, order=al.PackedSequences(125, sizes=sizes), workers=workers))

    assert on_ray(lambda workers: counted.column("length", workers=workers)).tolist() == lengths
    tall = on_ray(lambda workers: counted.filter(lambda s: s["length"] > 75, workers=workers))
    assert tall.source.rows.tolist() == [n for n in range(42) if lengths[n] > 75]
    assert on_ray(steps) == steps(0, lengths)
