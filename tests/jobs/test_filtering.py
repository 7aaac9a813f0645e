"""Which samples a filter sees, and what it does about bad ones."""

import shutil

import pytest

import anyloader as al
from tests.helpers import numbers
from tests.jobs.helpers import SIZE, put

pytestmark = pytest.mark.usefixtures("short_runs")


def test_by_default_a_filter_that_remembers_samples_gets_them_all(monkeypatch):
    def is_new(sample):
        return (half := int(sample["x"]) % 50) not in seen and not seen.add(half)

    monkeypatch.setattr("anyloader._workers.options.default_workers", lambda: 2)
    seen = set()
    assert numbers(SIZE).filter(is_new).source.rows.tolist() == list(range(50))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_filter_can_leave_out_bad_samples_and_says_so(photos, workers, caplog):
    def is_large(sample):
        return sample["image"].size > 0 and sample["path"][-5] != "0"

    data = al.image_folder(photos).with_paths()
    put(photos / "007.png", None)
    (photos / "031.png").unlink()
    with pytest.raises(al.BadSampleError, match=r"007\.png.*skip_bad=True") as raised:
        data.filter(is_large, workers=workers)
    assert "on_error" not in str(raised.value)
    kept = data.filter(is_large, workers=workers, skip_bad=True).source.rows.tolist()
    assert kept == [n for n in range(SIZE) if n % 10 and n not in (7, 31)]
    assert f"left out 2 of {SIZE}" in caplog.text and "007.png" in caplog.text


def test_skipping_bad_samples_hides_neither_a_mistake_nor_that_all_are_bad(photos):
    def is_tall(sample):
        height, width = sample["image"].shape
        return height > width

    data = al.image_folder(photos)
    with pytest.raises(ValueError, match="too many values"):
        data.filter(is_tall, workers=0, skip_bad=True)
    with pytest.raises(ZeroDivisionError):
        data.map(lambda sample: 1 / 0).filter(bool, workers=0, skip_bad=True)
    shutil.rmtree(photos)
    with pytest.raises(al.BadSampleError, match=f"None of the {SIZE} samples"):
        data.filter(is_tall, workers=0, skip_bad=True)
