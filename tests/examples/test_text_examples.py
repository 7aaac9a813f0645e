import re
import runpy
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize("name", ["clip_torch", "clip_flax"])
def test_a_few_steps_of_training_and_the_evaluation(name, monkeypatch, capsys):
    if name == "clip_torch":
        monkeypatch.setattr("torch.set_num_threads", lambda count: None)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, "--steps", "2", "--pairs", "64", "--workers", "0"])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert 3.5 < float(re.search(r"Step 0: loss (\S+)", printed)[1]) < 6  # About ln(64).
    assert re.search(r"accuracy: [\d.]+% of 320 images", printed)
