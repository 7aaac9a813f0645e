"""Generated data and comparisons that several test files use."""

import io
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
from PIL import Image

import anyloader as al
from anyloader import transforms as T
from anyloader._core.trees import leaves
from anyloader._media.conversion import from_user

ROOT = Path(__file__).parent.parent


def picture(height, width, seed=0):
    """Smooth colour with noise on top, so that no two crops are alike."""
    rng = np.random.default_rng(seed)
    coarse = Image.fromarray(rng.integers(0, 256, (5, 5, 3), np.uint8))
    smooth = np.asarray(coarse.resize((width, height), Image.BICUBIC)).astype(int)
    return (smooth + rng.integers(-25, 25, smooth.shape)).clip(0, 255).astype(np.uint8)


def encode(image, format="JPEG", **options):
    stream = io.BytesIO()
    (Image.fromarray(image) if isinstance(image, np.ndarray) else image).save(
        stream, format, **options
    )
    return stream.getvalue()


def write_folder(root, classes, per_class):
    for label, name in enumerate(classes):
        (root / name).mkdir(parents=True)
        for i in range(per_class):
            image = picture(40 + 3 * i, 70 - 2 * (i % 16), seed=100 * label + i)
            (root / name / f"{i:03}.jpg").write_bytes(encode(image, subsampling=i % 3))
    return root


def augmented(data, size=16):
    return data.map(
        T.RandomResizedCrop(size),
        T.RandomHorizontalFlip(),
        T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD),
        T.ChannelsFirst(),
    )


def numbers(count):
    return al.from_arrays({"x": np.arange(count)})


def indices(batches):
    return [np.asarray(batch["index"]).tolist() for batch in batches]


def assert_same(found, expected):
    """Equal trees of batches, bit for bit, but for JAX's narrowing of integers."""
    found, expected = (dict(leaves(from_user(tree))) for tree in (found, expected))
    assert found.keys() == expected.keys()
    for path, value in expected.items():
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            assert (found[path].shape, found[path].dtype) == (value.shape, value.dtype), path
            assert found[path].tobytes() == value.tobytes(), path
        else:
            assert np.array_equal(found[path], value), path


def join(batches):
    return {name: np.concatenate([np.asarray(b[name]) for b in batches]) for name in batches[0]}


def start_script(code, *arguments, **options):
    """Run Python code in a fresh process that imports this checkout."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    environment = {**os.environ, "PYTHONPATH": path, **options.pop("env", {})}
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=environment, text=True, **pipes, **options)


def run_script(code, *arguments, **options):
    with start_script(code, *arguments, **options) as process:
        try:
            out, errors = process.communicate(timeout=240)
        finally:
            process.kill()
    assert process.returncode == 0, errors
    return out
