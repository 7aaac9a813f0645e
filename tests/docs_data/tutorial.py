import re

from tests.helpers import ROOT


def prepare(folder):
    """Save each block that starts with a file's name, as the reader is told to."""
    text = (ROOT / "docs/tutorial.md").read_text()
    for name, code in re.findall(r"^```py\n# (\w+\.py)\n(.*?)^```", text, re.MULTILINE | re.DOTALL):
        (folder / name).write_text(code)
