import json

import pytest

from tests.docs_data import conversations


def prepare(folder):
    pytest.importorskip("transformers")
    conversations.prepare(folder)
    rows = json.loads((folder / "llava.json").read_text())
    (folder / "llava_val.json").write_text(json.dumps(rows[:5]))
