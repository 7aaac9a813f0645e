"""Each trainer's example, stopped in mid-epoch and started again, ends as an unbroken run does."""

import re
import runpy
import sys
from functools import cache

import pytest
from accelerate.state import AcceleratorState, GradientState

from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:lightning")


@cache
def datasets():
    """The examples' own, made once and loaded without workers, which take a while to start."""
    made = runpy.run_path(str(ROOT / "examples" / "shapes_task.py"))["datasets"]()
    return {name: data.with_defaults(num_workers=0) for name, data in made.items()}


@pytest.mark.parametrize("name", ["torchrun", "lightning", "fabric", "accelerate", "flax_orbax"])
def test_a_resumed_run_ends_as_an_unbroken_one(name, tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("shapes_task.datasets", datasets)
    monkeypatch.setattr(sys, "argv", [name, str(tmp_path / "stopped"), "--steps", "13"])

    def loss():
        AcceleratorState._reset_state(True), GradientState._reset_state()
        return float(re.search(r"Loss (\S+), .* of 101 images", capsys.readouterr().out)[1])

    main = runpy.run_path(str(ROOT / "examples" / f"train_{name}.py"), run_name="__main__")["main"]
    losses = [loss()]
    for folder, steps in (("stopped", 0), ("stopped", 19), ("unbroken", 19)):  # An epoch has 16.
        main(tmp_path / folder, steps)
        losses.append(loss())
    assert losses[1] < 2.7  # With no step at all: chance is ln(16), or 2.77.
    assert losses[0] > losses[2] == pytest.approx(losses[3], abs=2e-4)
