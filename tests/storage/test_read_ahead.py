"""Files that rows name by path, read ahead from a server on loopback."""

import json
import os
import random
import shutil
import threading
import time
from collections import Counter
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import anyloader as al
from anyloader import _storage as storage
from anyloader import transforms as T
from anyloader._loader import read_ahead
from anyloader._loader.read_ahead import ReadAhead
from anyloader._storage import ahead, remote, retries, whole_files
from anyloader._storage.ahead import Downloads, Wanted
from tests.helpers import assert_same, encode
from tests.servers import serve
from tests.storage.test_remote import settle
from tests.tars import write_shards
from tests.video_helpers import write_video

pytest.importorskip("aiohttp")

COUNT = 24
NOISE = np.random.default_rng(0).integers(0, 256, (COUNT, 72, 72, 3), np.uint8)
NAMES = [f"{n}.jpg" for n in range(COUNT)]


def put(path, data):
    """Write a file that is old enough to be cached."""
    path.write_bytes(data)
    os.utime(path, (1e9, 1e9))


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serves images and several lists of them. `asked` counts the requests for each image."""
    monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(retries, "RETRY_PAUSES", (0,) * 6)
    for name, pixels in zip(NAMES, NOISE, strict=True):
        put(tmp_path / name, encode(pixels))
    (tmp_path / "rows.csv").write_text("\n".join(["image", *NAMES]))
    (tmp_path / "ids.csv").write_text("\n".join(["image", *map(str, range(COUNT))]))
    lists = [{"image": NAMES[n : n + 2]} for n in range(0, COUNT, 2)]
    (tmp_path / "lists.json").write_text(json.dumps(lists))
    pq.write_table(pa.table({"image": NAMES}), tmp_path / "rows.parquet")
    images = [{"id": n, "file_name": e, "height": 72, "width": 72} for n, e in enumerate(NAMES)]
    note = {"caption": "a", "bbox": [0, 0, 9, 9], "category_id": 1}
    notes = [{"id": n, "image_id": n, **note} for n in range(COUNT)]
    coco = {"images": images, "annotations": notes, "categories": [{"id": 1, "name": "a"}]}
    (tmp_path / "coco.json").write_text(json.dumps(coco))
    frames = [f'v{n // 4} {n // 4} {n % 4} {name} ""' for n, name in enumerate(NAMES)]
    (tmp_path / "frames.csv").write_text("\n".join(frames))
    with serve(tmp_path) as running:
        running.asked, running.faults = Counter(), {}

        def note_request(request):
            if (name := request.path[1:]).endswith((".jpg", ".mp4")):
                running.asked[name] += 1
            return running.faults.get(name)

        running.fault = note_request
        yield running
        settle()


@pytest.fixture
def unannounced(monkeypatch):
    """The images and videos that this process had to wait a whole request for."""
    found = []

    def note(location, request):
        found.extend([location] * location.endswith((".jpg", ".mp4")))
        return retries.with_retries(location, request)

    for module in (whole_files, remote):
        monkeypatch.setattr(module, "with_retries", note)
    return found


def epoch(data, batch_size=4, **options):
    options = {"shuffle": True, "num_workers": 0, **options}
    with al.Loader(data, batch_size, **options) as loader:
        return list(loader)


def rows(root):
    return al.table(f"{root}/rows.csv")


SOURCES = {
    "csv": lambda root, here: rows(root),
    "parquet": lambda root, here: al.table(f"{root}/rows.parquet"),
    "ids": lambda root, here: al.table(here / "ids.csv", image_root=root, image_suffix=".jpg"),
    "lists": lambda root, here: al.table(f"{root}/lists.json"),
    "captions": lambda root, here: al.coco_captions(here / "coco.json", root).select(["image"]),
    "objects": lambda root, here: al.coco_detection(here / "coco.json", root),
    "concat": lambda root, here: al.concat(
        [rows(root).subset(range(10)), rows(here), rows(root).subset(range(10, COUNT))]
    ),
    "mix": lambda root, here: al.mix({"far": rows(root), "near": rows(here)}),
    "shard-local": lambda root, here: rows(root).with_defaults(order=al.ShardLocal()),
}


@pytest.mark.parametrize("name", SOURCES)
def test_each_image_is_read_ahead_with_one_request(server, tmp_path, unannounced, name):
    assert_same(
        epoch(SOURCES[name](server.url, tmp_path)), epoch(SOURCES[name](tmp_path, tmp_path))
    )
    assert server.asked == Counter(NAMES)
    assert not unannounced


def test_the_frames_of_a_clip_are_fetched_together(server, tmp_path, unannounced):
    there, here = (epoch(al.frame_list(f"{at}/frames.csv"), 2) for at in (server.url, tmp_path))
    assert_same(there, here)
    assert server.asked.keys() == set(NAMES)
    assert not unannounced


@pytest.mark.parametrize("is_large", [False, True])
def test_videos_are_read_ahead(server, tmp_path, unannounced, monkeypatch, is_large):
    pytest.importorskip("av")
    write_video(tmp_path / "0.mp4", 6)
    for n in range(4):
        put(tmp_path / f"{n}.mp4", (tmp_path / "0.mp4").read_bytes())
    (tmp_path / "list.txt").write_text("".join(f"{n}.mp4 {n}\n" for n in (0, 0, 1, 2, 3)))
    monkeypatch.setattr(whole_files, "WHOLE_BYTES", 100 if is_large else 1 << 20)
    there, here = (
        epoch(al.video_list(f"{at}/list.txt").map(T.SampleClip(2)), 2, shuffle=False)
        for at in (server.url, tmp_path)
    )
    assert_same(there, here)
    assert server.asked == {f"{n}.mp4": 1 + is_large for n in range(4)}  # Its size, then a block.
    assert not unannounced


@pytest.mark.parametrize("workers", [0, 2])
def test_later_batches_are_asked_for_while_the_first_is_awaited(server, tmp_path, workers):
    note, has_all = server.fault, threading.Event()

    def hold_back(request):
        note(request)
        if len(server.asked) == COUNT:
            has_all.set()
        return 403 if request.path == "/0.jpg" and not has_all.wait(30) else None

    server.fault = hold_back
    there, here = rows(server.url), rows(tmp_path)
    assert_same(epoch(there, 2, shuffle=False, num_workers=workers), epoch(here, 2, shuffle=False))
    if not workers:  # Workers go on into the next epoch.
        assert server.asked == Counter(NAMES)


def test_a_server_that_closes_each_connection_gets_no_burst(server, tmp_path, monkeypatch):
    monkeypatch.setattr("tests.servers.Handler.protocol_version", "HTTP/1.0")
    monkeypatch.setattr("anyloader._storage.web._NEW_PER_SECOND", 0)
    waiting, most = set(), []

    def count(request):
        waiting.add(request)
        time.sleep(0.002)
        most.append(len(waiting))
        waiting.remove(request)

    server.fault = count
    assert_same(epoch(rows(server.url)), epoch(rows(tmp_path)))
    assert max(most) <= 2


def test_a_failure_is_raised_at_its_own_sample_after_one_round_of_retries(server, tmp_path):
    (tmp_path / "9.jpg").unlink()
    server.faults["14.jpg"] = 503
    batches = iter(al.Loader(rows(server.url), 4, num_workers=0, on_error="mask"))
    valid = [next(batches)["valid"].tolist() for _ in range(3)]
    assert valid == [[True] * 4, [True] * 4, [True, False, True, True]]
    with pytest.raises(ConnectionError, match=r"14\.jpg: the server answered 503") as caught:
        next(batches)
    assert "sample 14" in str(caught.value.__notes__)
    assert server.asked["14.jpg"] == 8  # One download ahead, the read, and six retries.


def test_a_later_epoch_downloads_only_the_images_that_changed(server, tmp_path):
    epoch(data := rows(server.url))
    next(iter(al.Loader(data, 4, num_workers=0)))  # It leaves the rest waiting in memory.
    settle()
    put(tmp_path / "20.jpg", changed := encode(NOISE[0]))
    assert_same(data[20], rows(tmp_path)[0])
    put(tmp_path / "21.jpg", changed)
    server.sent.clear()
    assert_same(epoch(data), epoch(rows(tmp_path)))
    assert [size for size in server.sent if size > 1] == [len(changed)]


@pytest.mark.parametrize("use", ["sample", "filter", "pack"])
def test_what_a_failed_job_has_read_ahead_is_not_used_later(use, server, tmp_path):
    put(tmp_path / "3.jpg", b"damaged")
    with pytest.raises(al.BadSampleError):
        al.pack(data := rows(server.url), tmp_path / "failed", workers=0)
    settle()
    for name in ("3.jpg", "5.jpg"):
        put(tmp_path / name, encode(NOISE[0, :8]))
    if use == "filter":
        assert len(data.filter(lambda sample: len(sample["image"]) == 8, workers=0)) == 2
    else:
        data = al.pack(data, tmp_path / "pack", workers=0) if use == "pack" else data
        assert len(data[5]["image"]) == 8


def test_images_that_would_not_all_fit_leave_the_cache_alone(server, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYLOADER_CACHE_SIZE", "50kB")
    assert_same(epoch(rows(server.url)), epoch(rows(tmp_path)))
    assert not (tmp_path / "cache/data1/files").exists()


def test_images_in_a_datasets_own_cache_are_not_downloaded(server, tmp_path, unannounced):
    data = rows(server.url).cache(tmp_path / "tiled")
    first = epoch(data)
    shutil.rmtree(tmp_path / "cache/data1/files")
    server.sent.clear()
    assert_same(epoch(data), first)
    assert server.sent == [1] * COUNT
    assert not unannounced


@pytest.mark.parametrize("order", [None, al.ShardLocal(4, 4, 8)])
def test_a_worker_with_a_cache_of_its_own_downloads_only_its_samples(server, tmp_path, order):
    folder = write_shards(tmp_path / "tars", [40, 40], False, padding=4000)[0].parent
    size = sum(each.stat().st_size for each in folder.iterdir())
    loader = al.Loader(al.webdataset(f"{server.url}/tars"), 4, True, order=order, num_workers=0)
    len(loader)
    engine = loader._engine
    shutil.rmtree(tmp_path / "cache/data1")
    server.sent.clear()
    steps = ReadAhead(engine.sampler, engine.data._reader)
    for position in range(0, 80, 16):  # The steps of the first of four workers.
        at = read_ahead.Cursor(0, position)
        steps.before(read_ahead.StepRows(at, range(4)), engine._upcoming(at, 4), is_alone=True)
        engine.maker.build(engine.sampler.plan(*at), range(4))
    settle()
    storage.block_policy.plan(is_alone=False, is_first_epoch=False)
    assert sum(server.sent) < 1.1 * size / 4


@pytest.mark.parametrize("seed", range(4))
def test_downloads_keep_to_their_budget_and_never_stall(monkeypatch, seed):
    monkeypatch.setattr(ahead, "BUDGET_BYTES", 1000)
    monkeypatch.setattr(ahead, "_FIRST_GUESS", 10)
    rng, downloads, peaks = random.Random(seed), Downloads(), []

    def wanted(key):
        async def fetch(accepts):
            is_accepted = accepts(key % 300)
            peaks.append(downloads._held)
            return key if is_accepted else None

        return Wanted(key, None, fetch)

    batches = [[wanted(rng.randrange(1, 900)) for _ in range(8)] for _ in range(40)]
    arrived = 0
    for batch, following in pairwise(batches):
        downloads.announce(batch)
        downloads.announce(following, later=True)
        for each in batch[: rng.choice([3, 8, 8])]:  # Some batches are abandoned.
            found = downloads.take(each.key)
            assert found in (None, each.key)
            arrived += found is not None
    assert arrived > 100
    assert max(peaks) < 1000 + 300  # The one that is being waited for may go over.
