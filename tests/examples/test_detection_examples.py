"""Mask R-CNN and a Flax segmentation model learn from the loaders' batches."""

import re
import runpy
import sys

import pytest

from tests.helpers import ROOT


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("mask_rcnn", ["--steps", "2", "--size", "48"]), ("segment_flax", ["--steps", "12"])],
)
def test_real_steps_are_taken(name, arguments, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", [name, "--workers", "0", *arguments])
    program = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    losses = [float(each) for each in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == int(arguments[1]) and all(0 < loss < 100 for loss in losses)
    if name == "mask_rcnn":  # Its mask head learns only from masks that reach it.
        assert program["model"].roi_heads.mask_predictor.mask_fcn_logits.weight.grad.any()
    else:
        assert losses[-1] < losses[0] / 2
