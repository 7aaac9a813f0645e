"""`from_arrays` leaves HDF5 and Zarr arrays on disk."""

import tracemalloc

import h5py
import numpy as np
import pytest
import zarr

import anyloader as al
from anyloader import transforms as T
from tests.helpers import assert_same

COLUMNS = {
    "image": np.random.default_rng(0).integers(0, 256, (24, 9, 9, 3), np.uint8),
    "label": np.arange(24) % 3,
}


def from_hdf5(folder, columns):
    with h5py.File(folder / "a.h5", "w") as file:
        file.update(columns)
        return al.from_arrays(file)


def from_zarr(folder, columns):
    return al.from_arrays({n: zarr.create_array(folder / n, data=v) for n, v in columns.items()})


@pytest.mark.parametrize("store", [from_hdf5, from_zarr])
def test_batches_and_state_equal_those_of_arrays_in_memory(store, tmp_path):
    stored, memory = store(tmp_path, COLUMNS), al.from_arrays(COLUMNS)
    for steps, workers in [((), 0), ([T.RandomCrop(8)], 0), ([T.RandomResizedCrop(8)], 1)]:
        found, expected = (
            al.Loader(data.map(*steps), 8, order=al.ClassBalanced(), num_workers=count)
            for data, count in ((stored, workers), (memory, 0))
        )
        assert_same(list(found), list(expected))
        assert found.state_dict() == expected.state_dict()


def test_only_the_rows_of_a_batch_are_read(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (10**6, 1000), np.float32, chunks=(4, 1000), fillvalue=7)
        file["name"] = ["a", "b"] * 500_000
        wide = zarr.create_array(tmp_path / "z", shape=(10**6, 1000), chunks=(4, 1000), dtype="f4")
        tracemalloc.start()
        data = al.from_arrays({"x": file["x"], "z": wide, "name": file["name"]})
        batch = al.Loader(data, 2, num_workers=0).batch_at(5)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert (batch["x"] == 7).all() and batch["name"] == [b"a", b"b"] and peak < 20e6
