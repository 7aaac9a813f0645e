"""What a script changes between epochs reaches the workers, as under a stock torch loader."""

import importlib
import os
import sys
import textwrap
import threading
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from tests.helpers import join, numbers, run_script


def make_dataset():
    class Resizing:
        """Defined here so that it travels by value, and workers need not import pytest."""

        size = 1

        def __init__(self):
            self.handle = None

        def __len__(self):
            return 6

        def __getitem__(self, index):
            self.handle = self.handle or threading.Lock()
            return {"size": self.size, "worker": os.getpid()}

    return Resizing()


def values(batches, name):
    return set(join(list(batches))[name].tolist())


def test_attributes_reach_the_same_workers_at_each_epoch():
    dataset = make_dataset()
    with al.Loader(dataset, 2, num_workers=1) as loader:
        worker = values(loader, "worker")
        for size in (2, 3):
            type(dataset).size = size
            assert values(loader, "size") == {size}
        for dataset.size in (4, 5):
            assert values(islice(loader, 2), "size") == {dataset.size}
        assert values(loader, "worker") == worker


def test_attributes_of_a_transform_reach_the_workers():
    class Add(T.Transform):
        amount = 0

        def transform(self, sample, rng):
            return {"x": sample["x"] + self.amount}

    add = Add()
    with al.Loader(numbers(2).map(add), 1, num_workers=1) as loader:
        for add.amount in (10, 20):
            assert values(loader, "x") == {add.amount, add.amount + 1}


def test_a_loop_of_several_epochs_takes_changes_and_a_peek_leaves_none_behind():
    dataset = make_dataset()
    with al.Loader(dataset, 2, num_epochs=None, num_workers=1) as loader:
        batches = iter(loader)
        for size in (1, 2, 3):
            dataset.size = size
            assert values(islice(batches, 2), "size") == {size}
            dataset.size = 99
            assert values([next(iter(loader))], "size") == {99}
            dataset.size = size
            assert values([next(batches)], "size") == {size}


def test_arrays_that_are_changed_in_place_reach_the_workers(tmp_path):
    labels = np.zeros((4, 5000), int)
    mapped = np.memmap(tmp_path / "x", int, "w+", shape=(4, 5000))
    with al.Loader(al.from_arrays({"a": labels, "b": mapped}), 2, num_workers=1) as loader:
        for array in (labels, mapped, mapped):
            list(loader)
            while not loader._engine.pool.is_ready(loader._engine.pool._window[0].at):
                pass
            array[0, 0] += 1
            batch = next(iter(loader))
            assert (batch["a"][0, 0], batch["b"][0, 0]) == (labels[0, 0], mapped[0, 0])


def test_an_unchanged_pipeline_keeps_its_copy_and_the_batches_made_ahead(folder, tmp_path):
    def started(_):
        with open(tmp_path / "starts", "a") as file:
            file.write("x")

    dataset = make_dataset()
    photos = al.image_folder(folder).subset(range(6)).select("label").map(lambda sample: sample)
    for data in (dataset, photos):
        with al.Loader(data, 2, True, num_workers=1, worker_init_fn=started) as loader:
            list(loader), loader.state_dict(), len(loader), repr(loader)
            data[0]  # Opens a handle here, which cannot be pickled.
            list(loader), list(loader)
            assert loader._engine.pool._issued == 3 * 3 + 2
    assert (tmp_path / "starts").read_text() == "xx"


def test_a_batch_of_a_class_from_the_script_leaves_that_class_alone():
    code = """
        import anyloader as al

        class Scaled:
            def __init__(self, samples):
                self.value = SCALE

        with al.Loader([{"x": 0}, {"x": 1}], 1, collate_fn=Scaled, num_workers=1) as loader:
            for SCALE in (1, 2, 3):
                print(*[batch.value for batch in loader if type(batch) is Scaled], Scaled(0).value)
    """
    assert run_script(code) == "1 1 1\n2 2 2\n3 3 3\n"


def test_a_change_that_cannot_be_sent_is_never_ignored():
    dataset = make_dataset()
    with al.Loader(dataset, 2, num_workers=1) as loader:
        list(loader)
        dataset.size, dataset.lock = 2, threading.Lock()
        with pytest.raises(TypeError, match="cannot be sent"):
            list(loader)


def test_weights_that_change_are_refused():
    loader = al.Loader(numbers(4), 2, order=al.Weighted(weights := np.ones(4)), num_workers=0)
    assert len(list(loader)) == len(list(loader)) == 2
    weights[0] = 0
    with pytest.raises(al.PipelineError, match="Make a new loader"):
        list(loader)


@pytest.mark.parametrize("name", ["batch_size", "seed", "shuffle", "num_workers"])
def test_an_argument_cannot_be_assigned_in_vain(name):
    loader = al.Loader(numbers(4), 2, num_workers=0)
    loader.batch_size, loader.note = 2, "A subclass may keep its arguments, and anything else."
    with pytest.raises(AttributeError, match=f"{name} is fixed"):
        setattr(loader, name, 1)


@pytest.mark.parametrize("indices", [[3, 0], [-1, 0], [4, 0], [0]])
def test_the_indices_of_a_users_order_are_checked(indices):
    class Fixed(al.Schedule):
        def identity(self):
            return {"order": "fixed"}

        def indices(self, epoch, start, stop):
            return indices

    order = SimpleNamespace(schedule=lambda data, setting: Fixed(setting))
    loader = al.Loader(numbers(4), 2, order=order, num_workers=0)
    if indices == [3, 0]:
        assert loader.batch_at(0)["x"].tolist() == indices
    else:
        with pytest.raises(al.PipelineError, match="2 indices from 0 to 3"):
            loader.batch_at(0)


def test_a_dataset_whose_length_changes_is_refused():
    loader = al.Loader(samples := [{"x": 1}, {"x": 2}], 2, num_workers=0)
    list(loader)
    samples.append({"x": 3})
    with pytest.raises(ValueError, match=r"had 2 samples.*now has 3.*new loader"):
        list(loader)


@pytest.fixture
def write_modules(tmp_path, monkeypatch):
    def write(folder="project", **modules):
        (root := tmp_path / folder).mkdir()
        for name, code in modules.items():
            (root / f"{name}.py").write_text(textwrap.dedent(code))
            names.append(name)
        monkeypatch.syspath_prepend(root)
        return [importlib.import_module(name) for name in modules]

    names = []
    yield write
    for name in names:
        del sys.modules[name]


CONFIG = """
    import argparse, threading

    class Node(dict):
        __getattr__ = dict.__getitem__

    class Paths:
        root = "default"

        def join(self):
            return "plain"

    cfg, args, number, REGISTRY = Node(data=Node(size=0)), None, 0, {}
    current = PRESET = {"name": "first"}
    MISSING, lock = object(), threading.Lock()

    def load():
        return "plain"

    def is_missing(value=MISSING):
        return value is MISSING
"""
DATA = """
    import functools, os, sys
    from os import environ
    import PIL.ImageFile
    import my_config
    from my_config import cfg

    @functools.cache
    def cached():
        return cfg.data.size

    def default(config=cfg):
        return config.data.size

    class Data:
        def __len__(self):
            return 2

        def __getitem__(self, index):
            import my_late

            with my_config.lock:
                return {"seen": repr([
                    cfg.data.size, cached(), default(), my_config.args.size, my_config.number,
                    my_config.Paths.root, my_config.current, my_config.PRESET, my_config.load(),
                    my_config.Paths().join(), my_config.is_missing(),
                    my_config.REGISTRY, my_late.value, sys.argv[1:],
                    environ.get("MY_SPLIT"), environ is os.environ,
                    os.getcwd(), PIL.ImageFile.LOAD_TRUNCATED_IMAGES,
                ]), "imported": "my_unused" in sys.modules}

    my_config.REGISTRY["data"] = Data
"""


def test_settings_in_modules_reach_the_workers(write_modules, monkeypatch, tmp_path):
    config, data, late, unused = write_modules(
        my_config=CONFIG, my_data=DATA, my_late="value = 0", my_unused="value = 0"
    )
    with al.Loader(data.Data(), 2, num_workers=1) as loader:
        for n in (1, 2):
            config.cfg.data["size"] = config.number = late.value = unused.value = n
            config.args = config.argparse.Namespace(size=n, log=sys.stdout, lock=threading.Lock())
            config.Paths.root, config.current = f"root {n}", {"name": n}
            config.Paths.join = lambda self: self.root
            config.load = lambda n=n: f"patched {n}"
            monkeypatch.setattr(sys, "argv", ["train.py", f"--size={n}"])
            monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", n == 1)
            monkeypatch.setenv("MY_SPLIT", str(n))
            monkeypatch.chdir([tmp_path, tmp_path / "project"][n - 1])
            data.cached.cache_clear()
            (batch,) = loader
            assert batch["seen"] == [data.Data()[0]["seen"]] * 2
            assert not batch["imported"].any()


def test_a_value_that_many_modules_import_is_hashed_once_in_an_epoch(write_modules):
    vocabulary = """
        class Words:
            def __reduce__(self):
                with open(__file__ + ".pickled", "a") as file:
                    file.write("x")
                return Words, ()

        words = Words()

        def read(sample):
            return sample
    """
    users = {f"my_user_{n}": "from my_vocabulary import words" for n in range(5)}
    module, *_ = write_modules(my_vocabulary=vocabulary, **users)
    pickled = Path(module.__file__ + ".pickled")
    with al.Loader(numbers(2).map(module.read), 2, num_workers=1) as loader:
        list(loader)
        pickled.unlink()
        list(loader)
    assert pickled.read_text() == "x"


def test_imports_can_read_settings_and_do_not_register_twice(write_modules):
    registry = """
        root, checked, unchecked = None, [], []

        def register(name):
            assert name not in checked
            checked.append(name)

        def read(sample):
            import my_checked
            from my_unchecked import file, unchecked as alias
            return {"seen": repr([checked, unchecked, alias, file.name])}
    """
    (registry,) = write_modules(my_registry=registry)
    registry.root = registry.__file__
    write_modules(
        "plugins",
        my_checked="import my_registry; my_registry.register('a')",
        my_unchecked="from my_registry import *; unchecked.append('b'); file = open(root)",
    )
    with al.Loader(numbers(1).map(registry.read), 1, num_workers=1) as loader:
        assert next(iter(loader))["seen"] == [repr([["a"], ["b"], ["b"], registry.root])]


def test_whatever_a_module_imports_from_the_frameworks_does_no_harm(write_modules):
    imports = (
        f"from {name} import *" for name in ("builtins", "numpy", "torch", "jax", "jax.numpy")
    )
    write_modules(my_frameworks="\n".join(imports))
    with al.Loader(numbers(2).map(lambda sample: sample), 2, num_workers=1) as loader:
        assert values(loader, "x") == {0, 1}


def test_plain_settings_of_an_installed_package_reach_the_workers(write_modules):
    code = """
        cfg, _process = {"size": 0}, 0

        def read(sample):
            return {"x": [cfg["size"], _process]}
    """
    (library,) = write_modules("site-packages", my_library=code)
    library.cfg["size"] = library._process = 5
    with al.Loader(numbers(1).map(library.read), 1, num_workers=1) as loader:
        assert np.ravel(next(iter(loader))["x"]).tolist() == [5, 0]


def test_command_line_flags_reach_the_workers(tmp_path):
    (tmp_path / "options.py").write_text(
        "import argparse\nfrom absl import flags\nflags.DEFINE_integer('size', 0, '')\n"
        "parser = argparse.ArgumentParser()\nparser.add_argument('--crop', required=True)\n"
        "args = parser.parse_known_args()[0]\n"
    )
    code = """
        import sys, anyloader as al, options
        from absl import flags
        FLAGS = flags.FLAGS
        flags.DEFINE_integer("crop", 0, "")
        FLAGS(sys.argv)
        read = lambda _: {"seen": f"{FLAGS.size} {FLAGS.crop} {options.args.crop}"}
        loader = al.Loader(al.from_arrays({"x": [0]}).map(read), 1, num_workers=1)
        for FLAGS.size in (FLAGS.size, 9):
            print(*[batch["seen"][0] for batch in loader])
    """
    assert run_script(code, "--size=3", "--crop=4", cwd=tmp_path) == "3 4 4\n9 4 4\n"
