"""Makes the fixtures in this folder. Run it with the code of a release, never with newer code.

    git worktree add ../release 417c90e
    cp -r tests/released ../release/tests/
    (cd ../release && python -m tests.released.make)
    cp ../release/tests/released/{files.tar.xz,states.json} tests/released/

In that copy, `pytest tests/released/test_stored.py` shows that the release passes those tests.

`files.tar.xz` holds, under `data`, the files that the cases read and the packs and the portable
index that the release wrote. Under `manual` it holds each page of the release's manual that has
code, beside the files that the code needs. `states.json` holds a saved state for each case, with
the batches that follow it.
"""

import json
import os
import shutil
import tarfile
from contextlib import chdir
from importlib import import_module
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import anyloader as al
from tests.helpers import write_folder
from tests.released.cases import CASES, PACKS, batches_of, describe, open_loader
from tests.released.inputs import write_inputs

HERE = Path(__file__).parent
command_line = import_module("anyloader.cli").main  # Only the release has this module.
ROOT = HERE.parent.parent


def record(data):
    loader = open_loader(data)
    batches = batches_of(loader)
    list(islice(batches, 5))  # For most cases, this is in the middle of the second epoch.
    return {"state": loader.state_dict(), **describe(batches)}


def copy_manual(manual):
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        if "```python" in page.read_text():
            folder = manual / page.stem
            write_folder(folder / "photos", ["ant", "bee", "cat"], 4)
            if find_spec(name := f"tests.docs_data.{page.stem.lower()}"):
                import_module(name).prepare(folder)
            shutil.copy(page, manual)
    # Frames that repeat take no room in the archive.
    for frame in manual.glob("video/*/frames/*.jpg"):
        frame.write_bytes(frame.with_stem(str(int(frame.stem) % 4)).read_bytes())


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", mtime=10**9, deep=False)


def main():
    with TemporaryDirectory() as name, chdir(name):
        os.environ["ANYLOADER_CACHE"] = f"{name}/cache"
        copy_manual(Path("manual").absolute())
        Path("data").mkdir()
        with chdir("data"):
            write_inputs()
            command_line(["index", "indexed"])
            for folder, (_, source, settings) in PACKS.items():
                al.pack(source(), f"packs/{folder}", num_workers=0, **settings)
            states = {name: record(case()) for name, case in CASES.items()}
        with tarfile.open(HERE / "files.tar.xz", "w:xz", preset=7) as archive:
            for folder in ("data", "manual"):
                archive.add(folder, filter=anonymous)
    lines = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in states.items())
    (HERE / "states.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
