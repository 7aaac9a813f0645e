import re
import runpy
import sys

import pytest

from tests.chat_helpers import SMOL
from tests.helpers import ROOT
from tests.text_helpers import hub_file


@pytest.mark.parametrize("name", ["packed_trainer", "packed_flax"])
def test_the_loss_of_packed_rows_is_that_of_their_samples(name, monkeypatch, capsys):
    hub_file(SMOL, "tokenizer.json")
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, "--steps", "1", "--samples", "24"])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    found = re.search(r"packed (\S+), one at a time (\S+)", capsys.readouterr().out)
    assert float(found[1]) == pytest.approx(float(found[2]), abs=1e-4)
