import json
import zlib
from collections import Counter

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._orders import packed_rows
from anyloader.adapters import grain, torch
from tests.chat_helpers import IMAGE, PAD, write_llava, write_tokenizer


def lognormal(count, length, median, seed=0):
    sizes = np.random.default_rng(seed).lognormal(np.log(median), 1, count)
    return sizes.astype(int).clip(1, length)


class Runs:
    """Sample i is `sizes[i]` tokens, which count up from 1000 * i."""

    def __init__(self, sizes, bad=()):
        self.sizes, self.bad = sizes, bad

    def __len__(self):
        return len(self.sizes)

    def __getitem__(self, i):
        if i in self.bad:
            raise al.BadSampleError("damaged")
        tokens = 1000 * i + np.arange(self.sizes[i])
        return {"tokens": tokens, "loss_mask": tokens % 3 > 0, "number": i, "name": f"n{i}"}


SIZES = lognormal(300, 64, 10)


def loader(data=None, size=4, length=64, **options):
    options = {"shuffle": True, "num_workers": 0, "order": al.PackedSequences(length)} | options
    return al.Loader(Runs(SIZES) if data is None else data, global_batch_size=size, **options)


def rows_of(batches):
    pairs = (pair for b in batches for pair in zip(b["index"], b["valid"], strict=True))
    return [tuple(index[valid].tolist()) for index, valid in pairs if valid.any()]


def planned(sizes, length, epoch=0, **options):
    order = al.PackedSequences(length, sizes=sizes)
    schedule = loader(Runs(sizes), order=order, **options)._bind().sampler.schedule
    return schedule.indices(epoch, 0, schedule.samples(epoch))


@pytest.mark.parametrize("shuffle", [False, True])
def test_every_sample_comes_whole_and_once_with_all_its_fields(shuffle):
    batches = list(loader(shuffle=shuffle, last_batch="pad"))
    assert sorted(i for row in rows_of(batches) for i in row) == list(range(300))
    assert len({tuple(np.shape(v) for k, v in b.items() if k != "name") for b in batches}) == 1
    for batch in batches:
        assert (batch["labels"][~batch["valid"].any(1)] == -100).all()
        for row, slot in np.argwhere(batch["valid"]):
            i = batch["index"][row, slot]
            own, expected = slice(*batch["cu_seqlens"][row, slot : slot + 2]), Runs(SIZES)[i]
            assert (
                np.flatnonzero(batch["segment_ids"][row] == slot + 1).tolist() == [*range(64)][own]
            )
            assert batch["positions"][row, own].tolist() == list(range(SIZES[i]))
            for name in ("tokens", "loss_mask"):
                np.testing.assert_array_equal(batch[name][row, own], expected[name])
            labels = np.where(expected["loss_mask"], expected["tokens"], -100)
            assert batch["labels"][row, own].tolist() == [-100, *labels[1:]]
            assert (batch["number"][row, slot], batch["name"][row][slot]) == (i, f"n{i}")
        assert (batch["labels"][batch["segment_ids"] == 0] == -100).all()


def test_the_rows_that_saved_states_refer_to_never_change():
    """If this fails, saved runs would repeat and skip samples. Do not update the numbers."""

    def spread(count, most):
        return 1 + np.arange(count) ** 2 % 1009 % most

    def checksum(rows):
        return zlib.crc32(json.dumps(rows).encode())

    few = loader(Runs(spread(12, 11)), 1, 16, seed=7)
    assert [rows_of(few) for _ in range(2)] == [
        [(2, 6), (4, 8), (11, 9, 1, 7, 0), (10, 5, 3)],
        [(6, 8), (7, 5), (4, 2, 9), (0, 1, 11, 10, 3)],
    ]
    assert rows_of(loader(Runs(spread(12, 11)), 1, 16, shuffle=False)) == [
        (0, 2, 10),
        (1, 6, 8),
        (3, 4),
        (5, 7, 9, 11),
    ]

    picture, sizes = np.zeros((2, 2, 3), "u1"), spread(90, 23)
    samples = [{"tokens": [1] * n, "image": [picture] * (i % 3)} for i, n in enumerate(sizes)]
    mixed = al.mix({"a": Runs(sizes[:60]), "b": Runs(sizes[60:])}, {"a": 1, "b": 3})
    others = al.wrap(samples).map(T.ListImages(3)), mixed
    assert [checksum(rows_of(loader(data, 1, seed=7))) for data in others] == [
        1539028478,
        2964430848,
    ]

    blocks = [planned(spread(count, 50), 128, 1, seed=7) for count in (140_000, 200_000)]
    assert [checksum(rows.tolist()) for rows in blocks] == [235871238, 1058368550]


def test_packs_are_new_in_each_epoch_and_the_length_is_the_same():
    made = loader()
    epochs = [(len(made), list(made)) for _ in range(4)]
    assert len({n for length, batches in epochs for n in (length, len(batches))}) == 1
    first, second = ({frozenset(r) for r in rows_of(b) if len(r) > 1} for _, b in epochs[:2])
    assert len(first & second) < 0.1 * len(first)
    assert rows_of([made.batch_at(len(made) * 3 + 2)]) == rows_of([epochs[3][1][2]])


@pytest.mark.parametrize("seed", range(6))
def test_any_lengths_in_any_blocks_fit_and_come_once(seed, monkeypatch):
    monkeypatch.setattr(packed_rows, "_LEAST_SAMPLES", 50)
    monkeypatch.setattr(packed_rows, "_LEAST_ROWS", 1)
    sizes = np.random.default_rng(seed).integers(seed % 2, 33, 1 + seed**2 * 20)
    epochs = [planned(sizes, 32, epoch, shuffle=seed != 3) for epoch in range(5)]
    assert len({len(rows) for rows in epochs}) == 1
    for rows in epochs:
        assert sorted(rows[rows >= 0]) == list(range(len(sizes))) and (rows[:, 0] >= 0).all()
        assert (sizes[rows] * (rows >= 0)).sum(1).max() <= 32


@pytest.mark.parametrize("length, median", [(2048, 150), (2048, 600), (8192, 400)])
def test_rows_are_full_and_as_well_shuffled_as_the_plain_order(length, median):
    sizes = lognormal(140_000, length, median)
    epochs = [planned(sizes, length, epoch) for epoch in range(2)]
    assert sizes.sum() / (len(epochs[0]) * length) >= 0.99
    places = [np.argsort(rows[rows >= 0]) for rows in epochs]
    for other in (np.arange(len(sizes)), sizes, places[1]):
        assert abs(np.corrcoef(places[0], other)[0, 1]) < 0.03


def test_it_resumes_on_any_number_of_ranks_and_batch_size():
    whole, first = rows_of(loader()), loader()
    batches = iter(first)
    seen = rows_of(next(batches) for _ in range(3))
    ranks = [loader(size=6, rank=r, world_size=3, last_batch="pad") for r in range(3)]
    for rank in ranks:
        rank.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert seen + rows_of(b for step in zip(*ranks, strict=True) for b in step) == whole
    with pytest.raises(ValueError, match="row_length"):
        loader(length=65).load_state_dict(first.state_dict())


def test_mixes_and_weights_keep_the_samples_of_each_epoch():
    parts = {"a": Runs(SIZES[:200]), "b": Runs(SIZES[200:])}
    weighted = al.Weighted(np.arange(300) % 3)
    for data, within in ((al.mix(parts, {"a": 1, "b": 3}), None), (Runs(SIZES), weighted)):
        packed = loader(data, 1, order=al.PackedSequences(64, within=within))
        plain = loader(data, 300, order=within, collate_fn=list)
        for _ in range(4):
            length, rows = len(packed), rows_of(packed)
            assert length == len(rows)
            expected = Counter(int(sample["index"]) for batch in plain for sample in batch)
            assert Counter(i for row in rows for i in row) == expected
    by_batch = rows_of(loader(al.mix_batches(parts)))
    assert sorted(i for row in by_batch for i in row) == list(range(300))


@pytest.mark.parametrize("policy", ["replace", "mask"])
def test_bad_samples_leave_their_neighbours_alone(policy):
    bad = {3, int(SIZES.argmin()), int(SIZES.argmax())}
    made = loader(Runs(SIZES, bad), order=al.PackedSequences(64, sizes=SIZES), on_error=policy)
    batches = list(made)
    assert {i for row in rows_of(batches) for i in row} == set(range(300)) - bad
    assert {failure.sample for failure in made.failures} == bad
    for batch in batches:
        for row, slot in np.argwhere(~batch["valid"]):
            assert (batch["labels"][row, batch["segment_ids"][row] == slot + 1] == -100).all()
    with pytest.raises(al.BadSampleError, match="damaged"):
        list(loader(Runs(SIZES, bad)))


def test_what_cannot_be_packed_is_refused():
    with pytest.raises(ValueError, match=r"sample \d+ has 64 tokens, and a row has room for 63"):
        len(loader(length=63))
    with pytest.raises(al.PipelineError, match="planned to fit"):
        list(loader(order=al.PackedSequences(64, sizes=SIZES // 2)))
    cut = al.wrap(Runs(SIZES)).random_map(lambda t, rng: t[: rng.integers(9)], field="tokens")
    with pytest.raises(al.PipelineError, match="random draws"):
        len(loader(cut))


@pytest.mark.parametrize("adapter", [torch, grain])
def test_gather_gives_each_sample_once(adapter):
    options = {"order": al.PackedSequences(64), "last_batch": "pad", "num_workers": 0}
    made = adapter.DataLoader(Runs(SIZES), 8, shuffle=True, **options)
    assert adapter.gather((b, b["number"]) for b in made).tolist() == list(range(300))


def test_tokenize_is_packed_without_its_padding(tmp_path):
    texts = [" ".join([f"w{10 + n}"] * (1 + n % 7)) for n in range(30)]
    data = al.from_arrays({"text": texts}).map(T.Tokenize(write_tokenizer(tmp_path), 5, "longest"))
    for batch in loader(data.rename(tokens="ids"), order=al.PackedSequences(13, "ids")):
        for ids, row in zip(batch["ids"].tolist(), rows_of([batch]), strict=True):
            own = [10 + n for n in row for _ in range(min(1 + n % 7, 5))]
            assert ids == own + [PAD] * (13 - len(own))


def test_patches_are_packed(tmp_path):
    rng = np.random.default_rng(0)
    images = [rng.integers(256, size=(*rng.integers(4, 30, 2), 3), dtype="u1") for _ in range(30)]
    data = al.wrap([{"image": each, "label": 7} for each in images])
    data = data.map(T.Normalize(0.5, 0.5), T.Patchify(4, 32, upscale=False))
    for batch in loader(data, order=al.PackedSequences(64, "patches")):
        for row, slot in np.argwhere(batch["valid"]):
            alone, own = data[batch["index"][row, slot]], batch["segment_ids"][row] == slot + 1
            for name in ("patches", "patch_positions"):
                expected = alone[name][alone["patch_mask"] == 1]
                np.testing.assert_array_equal(batch[name][row, own], expected)


def test_conversations_keep_their_images_in_every_loader(tmp_path):
    arguments = {"tokenizer": write_tokenizer(tmp_path), "max_length": 96, "batch_size": 2}
    arguments |= {"patch_size": 4, "max_patches": 9, "mean": 0, "std": 1 / 255}
    flat = al.recipes.conversations(write_llava(tmp_path), **arguments).train
    for batch in al.Loader(flat, num_workers=0):
        owners = batch["index"][batch["image_row"], batch["image_segment"] - 1]
        assert owners.tolist() == [n for row in rows_of([batch]) for n in row for _ in range(n % 3)]
        np.testing.assert_allclose(batch["patches"][:, 0, 0], owners, atol=1e-3)
        assert (batch["tokens"] == IMAGE).sum() == batch["patch_mask"].sum()
    for card in al.preview(flat).cards:
        n = int(card.title.split()[3])
        assert [strip.frames[0].getpixel((0, 0)) for strip in card.strips] == [(n, n, n)] * (n % 3)
    padded = al.recipes.conversations(tmp_path / "llava.json", max_images=2, **arguments).train
    assert {batch["patches"].shape for batch in al.Loader(padded, num_workers=0)} == {(2, 2, 9, 48)}
    al.testing.assert_parity(padded, 8, steps=1, world_sizes=(2,), num_workers=1)


def test_images_are_balanced_between_ranks():
    sizes, images = lognormal(4000, 64, 10), np.random.default_rng(1).poisson(0.5, 4000)
    pictures = [[np.zeros((2, 2, 3), "u1")] * count for count in images]
    samples = [{"tokens": [1] * n, "image": each} for n, each in zip(sizes, pictures, strict=True)]
    schedule = loader(al.wrap(samples).map(T.ListImages()))._bind().sampler.schedule
    rows = schedule.indices(0, 0, 800)
    loads = (images[rows] * (rows >= 0)).sum(1)
    assert loads.reshape(-1, 8).sum(1).std() < 0.6 * loads.std() * 8**0.5  # That of a random deal.


def test_stored_lengths_follow_the_table_and_the_pipeline(tmp_path, monkeypatch):
    monkeypatch.setattr("anyloader._storage.index._WORTH_SECONDS", 0)
    path, tokenizer = tmp_path / "chats.json", write_tokenizer(tmp_path)
    for words, most, rows in ((1, 32, 2), (9, 32, 4), (9, 8, 2)):
        turns = [{"from": "human", "value": ""}, {"from": "gpt", "value": "w10 " * words}]
        path.write_text(json.dumps([{"conversations": turns}] * 4))
        assert len(loader(al.table(path).map(T.Chat(tokenizer, most)), 1, 16)) == rows


def test_the_recipe_reads_only_the_columns_that_it_needs(tmp_path):
    turns = [{"from": "human", "value": "w10"}, {"from": "gpt", "value": "w11"}]
    rows = [{"id": 1}, {"id": "b", "model": ""}, {"id": 3, "system": "w12"}]
    path = tmp_path / "chats.jsonl"
    path.write_text("".join(json.dumps(row | {"conversations": turns}) + "\n" for row in rows))
    data = al.recipes.conversations(val=path, tokenizer=write_tokenizer(tmp_path)).val
    lengths = [int(sample["mask"].sum()) for sample in data]
    assert lengths[0] == lengths[1] < lengths[2]
