import re

from tests.helpers import ROOT, write_folder


def prepare(folder):
    page = (ROOT / "docs/builders.md").read_text()
    (folder / "config.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    for split in ("train", "val"):
        write_folder(folder / "pets" / split, ["cat", "dog"], 2)
    (folder / "questions.csv").write_text("text\n" + "Is it red?\n" * 8)
    (folder / "vocab.txt").write_text("is\nit\nred\n")
