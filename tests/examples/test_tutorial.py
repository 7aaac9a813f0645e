"""The tutorial's own commands resume a run on two processes, with the same rows in both."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import anyloader as al
from tests.docs_data.tutorial import prepare
from tests.helpers import ROOT, write_folder
from tests.test_docs import blocks


@pytest.mark.parametrize("script", ["train_torch.py", "train_jax.py"])
def test_the_resumed_run_has_the_rows_of_an_unbroken_one(script, tmp_path):
    photos = write_folder(tmp_path / "photos", ["ant", "bee", "cat"], 4)
    prepare(tmp_path)
    with (tmp_path / "pipeline.py").open("a") as pipeline:  # Each worker takes a while to start.
        pipeline.write("train = train.with_defaults(num_workers=1)\n")
        pipeline.write("val = val.with_defaults(num_workers=0)\n")
    [commands] = [each for each in blocks(ROOT / "docs/tutorial.md", "sh") if script in each]
    with socket.create_server(("127.0.0.1", 0)) as free:
        commands = commands.replace("29600", str(free.getsockname()[1]))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "PYTHONPATH": str(ROOT), "XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    run = subprocess.run(
        ["bash", "-ec", commands],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert run.returncode == 0, run.stderr

    train = al.image_folder(photos).split(train=0.75, val=0.25, stratify="label")["train"]
    unbroken = al.Loader(train.select("label"), 4, shuffle=True, drop_last=True, num_workers=0)
    expected = [
        f"step {step}, process {process}: {rows.tolist()}"
        for step in range(6)
        for process, rows in enumerate(unbroken.batch_at(step)["index"].reshape(2, 2))
    ]
    assert sorted(re.findall(r"step \d, process \d: \[.*?\]", run.stdout)) == expected
    assert len(re.findall(r"\d of 3 right", run.stdout)) == 2
