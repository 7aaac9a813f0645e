import numpy as np

from tests import tfds_data
from tests.docs_data import conversations, detection, recipes, records, video
from tests.helpers import write_folder
from tests.recipe_files import write_virtex_lmdb


def prepare(folder):
    """The page itself reads no file."""


def prepare_examples(folder):
    """The files that the examples in docstrings read."""
    write_folder(folder / "photos", ["ant", "bee", "cat"], 4)
    for page in (conversations, detection, recipes, records, video):
        page.prepare(folder)
    (folder / "pairs.csv").write_text("file,caption\nant/000.jpg,An ant\n")
    write_virtex_lmdb(folder, "train", [["a dog"]])
    rows = [{"x": number} for number in range(4)]
    tfds_data.prepare(folder / "tensorflow_datasets", "tfrecord", {"x": np.int64}, {"train": rows})
