"""The programs in the released manual still run, on the files that they were released with."""

import re
import sys
import tarfile
from pathlib import Path
from types import ModuleType

import pytest

from tests.helpers import ROOT

with tarfile.open(Path(__file__).with_name("files.tar.xz")) as archive:
    PAGES = [Path(name).name for name in archive.getnames() if re.match(r"manual/\w+\.md", name)]

# The changelog's upgrade steps, where a released program needs one.
UPGRADES = {'noisy[0]["image"], noisy[0]': 'noisy.sample(0)["image"], noisy.sample(0)'}


def blocks(page, languages):
    return re.findall(
        rf"^```(?:{languages})\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL
    )


def still_shown(page):
    """Whether today's page has all the same blocks, in order, so that test_docs.py runs them."""
    today = ROOT / page.name if page.name == "README.md" else ROOT / "docs" / page.name
    remaining = iter(blocks(today, "python|yaml|csv") if today.exists() else ())
    return all(block in remaining for block in blocks(page, "python|yaml|csv"))


@pytest.mark.parametrize("name", PAGES)
def test_the_released_program_runs(name, released, monkeypatch, request):
    page = released / "manual" / name
    if still_shown(page) and not any("released" in each for each in request.config.args):
        pytest.skip("Today's page has the same code. Name tests/released to run it all the same.")
    monkeypatch.chdir(page.with_suffix(""))
    # Workers get its functions by value, as they get a script's.
    monkeypatch.setitem(sys.modules, "__main__", program := ModuleType("__main__"))
    for number, code in enumerate(blocks(page, "python"), 1):
        for old, new in UPGRADES.items():
            code = code.replace(old, new)
        exec(compile(code, f"block {number} of {page}", "exec"), vars(program))
    vars(program).clear()  # Which ends the workers of its loaders.
