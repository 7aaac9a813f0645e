"""The manual's code runs, and its links lead somewhere.

A page's ```python blocks run in order as one program, beside an image folder "photos" and
whatever `prepare` in tests/docs_data/<page>.py adds. A ```py block is only parsed.
"""

import ast
import re
import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import pytest

from tests.helpers import ROOT, write_folder

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
by_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def blocks(page, language):
    """The code of each block, after as many empty lines as lie above it in the page."""
    text = page.read_text()
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    return ["\n" * text.count("\n", 0, each.start(1)) + each[1] for each in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings}


@by_page
def test_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    # One worker shows as well as several that the page's code reaches it, and starts sooner.
    monkeypatch.setattr("anyloader._workers.resources._MAX_DEFAULT_WORKERS", 1)
    write_folder(tmp_path / "photos", ["ant", "bee", "cat"], 4)
    if find_spec(name := f"tests.docs_data.{page.stem.lower().replace('-', '_')}"):
        import_module(name).prepare(tmp_path)
    # Workers get its functions by value, as they get a script's.
    monkeypatch.setitem(sys.modules, "__main__", program := ModuleType("__main__"))
    for code in blocks(page, "python"):
        exec(compile(code, str(page), "exec"), vars(program))
    for code in blocks(page, "py"):
        assert ast.parse(code, str(page)).body
    vars(program).clear()  # Which ends the workers of its loaders.


@by_page
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        assert path.exists(), target
        assert not anchor or anchor in anchors(path), anchor
