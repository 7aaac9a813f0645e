"""Mixes by sample and by batch, and weighted orders."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._orders.shares import Shares
from anyloader.testing import assert_parity
from tests.helpers import augmented, indices, join, numbers


def sized(**sizes):
    return {name: numbers(size) for name, size in sizes.items()}


def served(loader, steps=None):
    return " ".join(f"{b['dataset_name']}{b['x'].tolist()}" for b in islice(loader, steps))


def test_shares_are_close_to_their_weights_and_never_fall():
    rng = np.random.default_rng(0)
    for _ in range(30):
        weights = rng.random(rng.integers(1, 9)) ** 4
        weights[1:] *= rng.random(len(weights) - 1) > 0.2
        start = int(rng.choice([0, 10**12]))
        counts = np.array([Shares(weights).counts(start + n) for n in range(20)])
        assert (np.diff(counts, axis=0) >= 0).all()
        assert counts.sum(1).tolist() == list(range(start, start + 20))
        assert np.abs(counts[-1] - (start + 19) * weights / weights.sum()).max() < 1.6
        assert not counts[:, weights == 0].any()


@pytest.mark.parametrize("shuffle", [False, True])
def test_weights_go_by_name_and_no_sample_repeats_before_all_have_come(shuffle):
    data = al.mix(sized(a=13, b=87, c=5), weights={"c": 0, "b": 0.3, "a": 0.7}, epoch_size=100)
    loader = al.Loader(data, 10, shuffle)
    epochs = [join(list(loader)) for _ in range(13)]
    assert {tuple(np.bincount(epoch["source"])) for epoch in epochs} == {(70, 30)}
    rows = join(epochs)
    assert np.array_equal(rows["index"], rows["x"] + 13 * rows["source"])
    for source, size in enumerate((13, 87)):
        own = rows["x"][rows["source"] == source]
        passes = own[: len(own) // size * size].reshape(-1, size)
        assert (np.sort(passes) == np.arange(size)).all()
        assert len(np.unique(passes, axis=0)) == (len(passes) if shuffle else 1)
    assert data[13] == {"x": 0, "source": 1}


def test_without_weights_every_sample_comes_once_an_epoch():
    loader = al.Loader(al.mix(sized(a=20_001, b=7, c=0, d=1234)), 1000, shuffle=True)
    first, second = (join(list(loader))["index"] for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(21_242))
    assert (first != second).mean() > 0.99


def test_parts_of_one_size_are_shuffled_apart():
    rows = join(list(al.Loader(al.mix(sized(a=50, b=50)), 10, shuffle=True)))
    assert (rows["x"][rows["source"] == 0] != rows["x"][rows["source"] == 1]).mean() > 0.8


def test_a_seek_in_a_mix_of_billions_stores_nothing():
    huge = al.from_arrays({"x": np.broadcast_to(np.int8(0), 10**10)})
    loader = al.Loader(al.mix({"a": huge, "b": huge}, {"a": 9, "b": 1}), 2000, shuffle=True)
    assert 140 < loader.batch_at(10**9)["source"].sum() < 260


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"a": 1, "bb": 1}, "Did you mean 'b'"),
        ({"a": 1}, r"lacks \['b'\]"),
        ({"a": 1, "b": -1}, "from 0 up"),
        ({"a": 1, "b": float("nan")}, "from 0 up"),
        ({"a": 0, "b": 0}, "not all 0"),
        ([1, 2], "must be a dict"),
    ],
)
def test_wrong_weights(weights, message):
    with pytest.raises((ValueError, TypeError), match=message):
        al.mix(sized(a=2, b=2), weights)
    with pytest.raises((ValueError, TypeError), match=message):
        al.mix_batches(sized(a=2, b=2), "ratios", sampling_ratios=weights)


def test_weights_are_never_lost_silently():
    data = al.mix(sized(a=4, b=4), {"a": 3, "b": 1})
    for outer in (data.subset(range(6)), al.concat([data, data])):
        with pytest.raises(ValueError, match="would lose the weights"):
            len(al.Loader(outer, 2))
    outer = al.mix({"ab": data.rename(source="inner"), "c": data.rename(source="inner")})
    assert join(list(al.Loader(outer, 4)))["inner"].sum() == 4
    with pytest.raises(ValueError, match=r"rename\(source="):
        al.mix({"ab": data})[0]


def test_state_is_refused_under_other_weights():
    state = al.Loader(al.mix(sized(a=4, b=4), {"a": 3, "b": 1}), 2).state_dict()
    al.Loader(al.mix(sized(a=4, b=4), {"b": 0.25, "a": 0.75}), 4).load_state_dict(state)
    with pytest.raises(ValueError, match=r"weights was '0\.75:0\.25' and is now '0\.5:0\.5'"):
        al.Loader(al.mix(sized(a=4, b=4), {"a": 1, "b": 1}), 2).load_state_dict(state)


def test_round_robin_restarts_a_dataset_that_runs_out():
    loader = al.Loader(al.mix_batches(sized(a=3, b=6), "round_robin"), 2)
    assert served(loader, 8) == "a[0, 1] b[0, 1] a[2] b[2, 3] a[0, 1] b[4, 5] a[2] b[0, 1]"
    data = al.mix_batches(sized(a=1, b=1, c=1), "round_robin", start_idx=2, steps_per_epoch=2)
    loader = al.Loader(data, 2)
    assert [served(loader), served(loader), len(loader)] == ["c[0] a[0]", "b[0] c[0]", 2]


def test_a_restarted_dataset_has_a_new_order():
    loader = al.Loader(al.mix_batches(sized(a=8, b=80), "round_robin"), 8, shuffle=True)
    passes = indices(islice(loader, 0, 40, 2))
    assert {tuple(sorted(each)) for each in passes} == {tuple(range(8))}
    assert len({*map(tuple, passes)}) == 20


@pytest.mark.parametrize("seed", range(8))
def test_size_proportional_serves_every_dataset_to_its_end(seed):
    loader = al.Loader(al.mix_batches(sized(a=2, b=2, c=2)), 2, shuffle=True, seed=seed)
    assert sorted(batch["dataset_name"] for batch in loader) == ["a", "b", "c"]


def test_size_proportional_draws_by_size_and_counts_each_datasets_batches():
    loader = al.Loader(al.mix_batches(sized(a=100, b=300)), 10, shuffle=True)
    firsts = [loader.batch_at(0, epoch)["source"][0] for epoch in range(400)]
    assert np.mean(firsts) == pytest.approx(0.75, abs=0.06)
    loader = al.Loader(al.mix_batches(sized(a=3, b=3)), 2)
    assert (len(loader), served(loader)) == (4, "a[0, 1] a[2] b[0, 1] b[2]")


@pytest.mark.parametrize("idx", [1, "b"])
def test_constant_stops_with_its_dataset(idx):
    loader = al.Loader(al.mix_batches(sized(a=9, b=3), "constant", idx=idx), 2)
    assert (len(loader), served(loader)) == (2, "b[0, 1] b[2]")


@pytest.mark.parametrize(
    ("strategy", "params", "expected"),
    [
        ("random", {}, {"a": 200, "b": 200}),
        ("ratios", {"sampling_ratios": {"b": 3, "a": 1}}, {"a": 100, "b": 300}),
        ("ratios", {"sampling_ratios": {"b": 0, "a": 1}}, {"a": 400}),
    ],
)
def test_endless_strategies_keep_their_ratios(strategy, params, expected):
    data = al.mix_batches(sized(a=34, b=6), strategy, **params)
    assert Counter(b["dataset_name"] for b in islice(al.Loader(data, 2), 400)) == expected
    with pytest.raises(TypeError, match="endless"):
        len(al.Loader(data, 2))
    with pytest.raises(ValueError, match="never ends"):
        len(al.Loader(data, 2, num_epochs=1))


def test_a_strategy_of_ones_own():
    @al.register_strategy("warm_first")
    class WarmUp(al.Strategy):
        def choose(self, menu, epoch):
            return np.arange(menu.steps) % 2 * min(epoch, 1)

    loader = al.Loader(al.mix_batches(sized(a=5, b=3), "warm_first", steps_per_epoch=2), 1)
    assert loader.batch_at(5)["x"].tolist() == [1]
    assert [served(loader) for _ in range(3)] == ["a[0] a[1]", "a[2] b[0]", "a[3] b[1]"]


def test_datasets_differ_in_fields_batch_size_and_batch_stages(folder):
    photos = augmented(al.image_folder(folder)).map(T.MixUp(num_classes=3))
    datasets = {"photos": photos.with_defaults(batch_size=8), "numbers": numbers(10)}
    data = al.mix_batches(datasets)
    loader = al.Loader(data, 2, shuffle=True, rank=1, world_size=2, drop_last=True, num_workers=0)
    shapes = Counter((b["dataset_name"], b.get("label", b.get("x")).shape) for b in loader)
    assert shapes == {("photos", (8, 3)): 2, ("numbers", (2,)): 2}
    datasets["photos"] = photos.with_defaults(global_batch_size=16)
    assert "numpy on 4 ranks" in assert_parity(al.mix_batches(datasets), 8, num_workers=1)


def test_a_dataset_that_cannot_be_dealt_is_named_before_the_first_step():
    data = al.mix_batches(sized(a=8, b=3))
    with pytest.raises(ValueError, match=r"In dataset 'b', 3 samples.*last_batch=\"pad\""):
        next(iter(al.Loader(data, 1, rank=0, world_size=4)))
    with pytest.raises(ValueError, match="dataset 'b' has no batch to give"):
        len(al.Loader(data, 4, drop_last=True))


@pytest.mark.parametrize("shape", ["samples", "batches", "weighted"])
def test_a_substitute_is_a_sample_that_the_order_could_have_given(shape):
    def faulty(sample):
        return 1 / 0 if sample["x"] == 1 else sample

    datasets = {"a": numbers(4).map(faulty), "b": al.from_arrays({"y": np.arange(400)})}
    data, order = {
        "samples": (al.mix(datasets, {"a": 1, "b": 0}, epoch_size=4), None),
        "batches": (al.mix_batches(datasets, "constant"), None),
        "weighted": (numbers(400).map(faulty), al.Weighted(np.arange(400) < 4, 4)),
    }[shape]
    loader = al.Loader(data, 4, order=order, num_epochs=9, on_error="replace", num_workers=0)
    assert set(join([{"index": b["index"]} for b in loader])["index"]) == {0, 2, 3}


def test_weighted_gives_each_sample_within_one_of_its_share():
    weights = np.random.default_rng(0).random(300) ** 3 * (np.arange(300) % 7 > 0)
    data = al.from_arrays({"x": np.arange(300), "w": weights}).select("x")
    expected = 300 * weights / weights.sum()
    for given in (weights, "w"):
        loader = al.Loader(data, 100, order=al.Weighted(given))
        counts = np.array([np.bincount(join(list(loader))["x"], minlength=300) for _ in range(99)])
        assert np.abs(counts - expected).max() < 1
        assert np.abs(counts.mean(0) - expected).max() < 0.05
        assert not counts[:, ::7].any()
    with pytest.raises(ValueError, match="weight of sample 1 is nan"):
        len(al.Loader(numbers(2), 1, order=al.Weighted([1, np.nan])))
    with pytest.raises(ValueError, match="each of 2 samples"):
        len(al.Loader(numbers(2), 1, order=al.Weighted([1, 2, 3])))


def label_counts(data, order, field="label"):
    return np.bincount(join(list(al.Loader(data, 30, order=order, num_workers=0)))[field]).tolist()


def test_class_balance():
    labels = np.random.default_rng(0).permutation(np.repeat([0, 1, 2], [100, 16, 4]))
    data = al.from_arrays({"label": labels})
    assert label_counts(data, al.ClassBalanced()) == [40, 40, 40]
    assert label_counts(data, al.ClassBalanced(power=0.5, epoch_size=160)) == [100, 40, 20]
    assert label_counts(data.rename(label="y"), al.ClassBalanced("y"), "y") == [40, 40, 40]
    assert (
        label_counts(data.map(lambda y: int(y > 0), field="label"), al.ClassBalanced()) == [60] * 2
    )
    assert label_counts(al.wrap([(y,) for y in labels], "label"), al.ClassBalanced()) == [40] * 3
    with pytest.raises(ValueError, match="Did you mean 'label'"):
        label_counts(data, al.ClassBalanced("labels"))


def test_class_balance_of_folders_inside_a_mix(folder):
    photos = al.image_folder(folder).map(T.CenterCrop(4))
    skewed = al.concat([photos.subset(range(16)), photos.subset([41, 40])])
    assert label_counts(skewed, al.ClassBalanced()) == [6, 6, 6]
    merged = skewed.map(lambda sample: sample | {"label": sample["label"] // 2})
    assert label_counts(merged, al.ClassBalanced()) == [9, 9]
    data = al.mix({"a": skewed, "b": photos.subset(range(3))}, {"a": 6, "b": 1}, epoch_size=21)
    assert label_counts(data, al.ClassBalanced()) == [9, 6, 6]


def test_parity_of_a_mix_by_sample(folder):
    photos = al.image_folder(folder)
    balanced = augmented(photos.subset(range(17))).with_defaults(order=al.ClassBalanced())
    data = al.mix({"a": augmented(photos), "b": balanced}, {"a": 0.3, "b": 0.7})
    assert "jax with 1 workers" in assert_parity(data, 8, num_workers=1, steps=2)
