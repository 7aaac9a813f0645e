"""`wrap` uses each optional member that `al.Source` describes, with or without that base class."""

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from tests.helpers import picture


@pytest.fixture(params=[object, al.Source])
def base(request):
    class Numbers(request.param):
        def __init__(self):
            self.calls = []

        def __len__(self):
            return 8

        def __getitem__(self, index):
            self.calls.append(index)
            return {"x": index, "label": int(index == 0)}

    return Numbers


def test_two_methods_are_enough(base):
    data = al.wrap(base())
    assert al.Loader(data, 4, num_workers=0).batch_at(1)["x"].tolist() == [4, 5, 6, 7]
    assert data.locate(2) == "wrap(Numbers)[2]" and not data._reader.columnar


def test_prefetch_comes_before_the_reads(base):
    class Slow(base):
        def prefetch(self, indices):
            self.calls.append(indices)

    source = Slow()
    al.Loader(al.wrap(source).subset([5, 1, 2]), 3, num_workers=0).batch_at(0)
    assert source.calls == [[5, 1, 2], 5, 1, 2]


def test_an_order_reads_the_column_and_no_sample(base):
    class Labelled(base):
        def column(self, name):
            return {"label": [1, 0, 0, 0, 0, 0, 0, 0]}[name]

    source = Labelled()
    loader = al.Loader(source, 8, order=al.ClassBalanced(), num_workers=0)
    assert len(loader) == 1 and not source.calls
    assert loader.batch_at(0)["label"].sum() == 4
    assert al.Loader(source, 7, order=al.Weighted("x"), num_workers=0).batch_at(0)["x"].min() > 0


@pytest.mark.parametrize("on_error", ["raise", "replace"])
def test_the_error_of_a_batched_read_is_not_swallowed(base, on_error):
    class Broken(base):
        def read_batch(self, indices):
            raise ValueError("no such table")

    with pytest.raises(ValueError, match="no such table"):
        al.Loader(Broken(), 4, on_error=on_error).batch_at(0)


def test_a_batched_read_with_the_wrong_arguments_or_rows_is_refused(base):
    class Allocating(base):
        def read_batch(self, indices, allocate):
            return {"x": indices}

    class Short(base):
        def read_batch(self, indices):
            return {"x": indices[1:]}

    with pytest.raises(TypeError, match=r"Allocating\.read_batch cannot be called as"):
        al.wrap(Allocating())
    with pytest.raises(al.PipelineError, match="3 rows of 'x' for 4 indices"):
        al.Loader(Short(), 4).batch_at(0)


def test_a_bad_sample_in_a_batched_read_is_found(base):
    class Holed(base):
        def __getitem__(self, index):
            return {"x": 8 // (index - 1)}

        def read_batch(self, indices):
            return {"x": np.array([self[index]["x"] for index in indices.tolist()])}

    assert al.Loader(Holed(), 3, on_error="mask").batch_at(0)["valid"].tolist() == [1, 0, 1]


def test_a_source_declares_kinds():
    class Segmented(al.Source):
        kinds = {"seg": "mask"}  # noqa: RUF012

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return {"image": picture(2, 3), "seg": np.arange(6).reshape(2, 3)}

    found = al.wrap(Segmented()).map(T.RandomHorizontalFlip(1))[0]
    assert found["seg"].tolist() == [[2, 1, 0], [5, 4, 3]]


def test_a_source_may_reuse_its_array(folder):
    file, shared = next(folder.glob("*/*.jpg")).read_bytes(), np.zeros(2)

    class Reusing:
        def __len__(self):
            return 4

        def __getitem__(self, index):
            shared[:] = index
            return {"image": al.open_image(file, "a.jpg"), "x": shared}

    assert al.Loader(Reusing(), 4, num_workers=0).batch_at(0)["x"][:, 0].tolist() == [0, 1, 2, 3]
