"""`data.split` gives parts that share no sample, and that cover the dataset."""

import numpy as np
import pytest

import anyloader as al
from tests.helpers import numbers


def rows(parts):
    return {name: [int(each["x"]) for each in part] for name, part in parts.items()}


@pytest.mark.parametrize("seed", range(20))
def test_parts_are_disjoint_and_of_their_shares(seed):
    rng = np.random.default_rng(seed)
    size, shares = int(rng.integers(60, 200)), rng.dirichlet([8, 4, 4])
    label, patient = rng.integers(0, 4, size), rng.integers(0, size // 3, size)
    data = al.from_arrays({"x": np.arange(size), "label": label, "patient": patient.astype(str)})
    fractions = dict(zip(("train", "val", "test"), shares, strict=True))
    for options in (
        {},
        {"stratify": "label"},
        {"by": "patient"},
        {"by": patient, "stratify": label},
    ):
        found = rows(data.split(seed=seed, **options, **fractions))
        assert sorted(row for part in found.values() for row in part) == list(range(size))
        for name, part in found.items():
            slack = np.bincount(patient).max() * 1.5 if "by" in options else 1.5
            assert abs(len(part) - fractions[name] * size) <= slack and part == sorted(part)
            if "by" in options:
                assert np.isin(patient, patient[part]).sum() == len(part)
            elif options:
                counts = np.bincount(label[part], minlength=4)
                assert np.abs(counts - fractions[name] * np.bincount(label)).max() < 2


def test_a_split_depends_on_its_seed_alone():
    found = rows(numbers(20).split(train=0.8, val=0.2))
    assert found == rows(numbers(20).split(val=0.2, train=0.8))
    assert found != rows(numbers(20).split(train=0.8, val=0.2, seed=1))
    assert found["val"] == [1, 2, 6, 13]  # These rows must never change.


def test_many_small_strata_do_not_all_round_one_way():
    parts = numbers(300).split(train=0.9, val=0.1, stratify=np.arange(300) // 2)
    assert (len(parts["train"]), len(parts["val"])) == (270, 30)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"train": 0.8}, "add up to 1"),
        ({"train": 80, "val": 20}, "add up to 1"),
        ({"train": 0.99, "val": 0.01}, "'val' would be empty"),
        ({"train": 0.5, "val": 0.5, "by": [1, None] * 5}, "none missing"),
        ({"train": 0.5, "val": 0.5, "by": "xx"}, "Did you mean 'x'"),
    ],
)
def test_what_cannot_be_split_is_refused(options, cause):
    with pytest.raises(ValueError, match=cause):
        numbers(10).split(**options)
