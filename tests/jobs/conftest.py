import os

import pytest

from anyloader._jobs import job
from tests.jobs.helpers import SIZE, put


@pytest.fixture
def short_runs(tmp_path, monkeypatch):
    """Even these small jobs then count as long ones, and have many runs."""
    monkeypatch.setenv("ANYLOADER_CACHE", str(tmp_path / "cache"))
    for name, value in {"_TRIAL_SECONDS": -1, "_WORTH_SECONDS": -1, "_MOST_ROWS": 8}.items():
        monkeypatch.setattr(job, name, value)
    monkeypatch.setattr(job, "_WORK_FOR_A_KEY", 0)


@pytest.fixture
def photos(tmp_path):
    (root := tmp_path / "photos").mkdir()
    for n in range(SIZE):
        put(root / f"{n:03}.png", 4 + n % 7)
    os.utime(root, (1e9, 1e9))
    return root
