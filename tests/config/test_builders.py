"""Builders, processors and configs."""

import functools
import json
import operator
import os
import sys
from itertools import islice
from typing import ClassVar

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._config.processors import make_processor
from anyloader._config.standard import BUILDERS
from anyloader.recipes import Recipe
from tests.helpers import assert_same, indices, start_script, write_folder


@al.register_builder("counting")
class Counting(al.Builder):
    default_config: ClassVar = {"size": 6, "words": {"first": "a", "second": "b"}, "test": True}

    def load(self, config, split):
        if split == "test" and not config["test"]:
            return None
        text = " ".join(config["words"].values())
        return al.from_arrays({"x": np.arange(config["size"]), "text": [text] * config["size"]})


def counting(**keys):
    return {"builder": "counting", **keys}


def written(tmp_path, text, name="config.yaml"):
    (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return tmp_path / name


def test_a_users_config_overrides_the_builders_key_by_key():
    config = {"words": {"second": "c"}, "test": False, "splits": {"val": {"size": 2}}}
    recipe = al.from_builder(Counting, config)
    assert {split: len(data) for split, data in recipe.items()} == {"train": 6, "val": 2}
    assert recipe.train[0]["text"] == "a c"
    assert al.from_builder("counting").train[0]["text"] == "a b"
    with pytest.raises(KeyError, match="no split 'test'"):
        recipe["test"]


def test_splits_number_their_classes_as_training_does(tmp_path):
    classes = {"val": ["b", "c"], "train": ["a", "b", "c"], "test": ["x", "y"]}
    for split, names in classes.items():
        write_folder(tmp_path / split / "images", names, 1)
    splits = {split: {"root": f"{split}/images"} for split in classes}
    recipe = al.from_builder("image_folder", {"splits": splits}, data_dir=tmp_path)
    assert [recipe[split][0]["label"] for split in classes] == [1, 0, 0]


def test_a_default_config_may_be_a_file(tmp_path):
    class FromFile(Counting):
        default_config = written(tmp_path, "{size: 3, words: {a: z}, test: no, loader: {seed: 4}}")

    recipe = al.from_builder(FromFile())
    assert (list(recipe), len(recipe.val), recipe.val.defaults["seed"]) == (["train", "val"], 3, 4)
    assert al.from_builder(FromFile, loader={"seed": 5}).val.defaults["seed"] == 5


def test_loader_defaults_and_their_precedence():
    recipe = al.from_builder("counting")
    assert recipe.train.defaults == {"global_batch_size": 512, "shuffle": True}
    assert (
        recipe.val.defaults == recipe.test.defaults == {**recipe.train.defaults, "shuffle": False}
    )
    with pytest.raises(ValueError, match="512 rows does not divide over 3 ranks"):
        len(al.Loader(recipe.train, rank=0, world_size=3))
    own = {"loader": {"batch_size": 2}, "splits": {"test": {"loader": {"batch_size": 3}}}}
    recipe = al.from_builder("counting", own, loader={"global_batch_size": 4, "seed": 1})
    assert recipe.val.defaults == {"batch_size": 2, "seed": 1, "shuffle": False}
    assert indices(al.Loader(recipe.test)) == [[0, 1, 2], [3, 4, 5]]


def test_training_options_never_cost_evaluation_a_sample():
    training = {"shuffle": True, "drop_last": True, "num_epochs": None, "on_error": "replace"}
    loader = {"batch_size": 4, "order": {"type": "ClassBalanced", "params": {"field": "x"}}}
    splits = {"test": {"loader": {"drop_last": True}}}
    loaders = al.loaders(al.from_builder("counting", loader=loader | training, splits=splits))
    assert indices(loaders["val"]) == [[0, 1, 2, 3], [4, 5]]
    assert indices(loaders["test"]) == [[0, 1, 2, 3]]
    assert [len(each) for each in indices(islice(loaders["train"], 3))] == [4, 4, 4]


def test_batches_say_their_dataset_and_split():
    batch = next(iter(al.Loader(al.from_builder("counting").val)))
    assert list(batch) == ["x", "text", "index", "dataset_name", "dataset_type"]
    assert (batch["dataset_name"], batch["dataset_type"]) == ("counting", "val")
    assert "dataset_name" not in next(iter(al.Loader(al.from_builder("counting", tags=False).val)))
    recipe = al.from_builder("counting")
    both = al.Loader(al.concat([recipe.train, recipe.val]), 4).batch_at(0)
    assert both["dataset_type"] == "train+val"


PHOTOS = """
dataset_config:
  pets:
    builder: image_folder
    processors:
      crop: {type: CenterCrop, params: {size: 16}}
      flip:
      scale: {type: Normalize, params: {mean: IMAGENET_MEAN, std: [2e-1, 0.2, 0.2]}}
      layout: ChannelsFirst
    splits:
      train:
        root: pets/train
        processors:
          crop: {type: RandomResizedCrop, params: {size: 16, scale: [5e-1, 1]}}
          flip: RandomHorizontalFlip
      val: {root: pets/val}
loader: {batch_size: 010, num_workers: 0}
tags: false
"""


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax"])
def test_a_file_gives_the_batches_of_the_same_pipeline_in_python(tmp_path, framework):
    for split in ("train", "val"):
        write_folder(tmp_path / "pets" / split, ["cat", "dog"], 4)
    ending = T.Normalize(T.IMAGENET_MEAN, 0.2), T.ChannelsFirst()
    starts = {
        "train": (T.RandomResizedCrop(16, (0.5, 1)), T.RandomHorizontalFlip()),
        "val": (T.CenterCrop(16),),
    }
    path = written(tmp_path, b"\xef\xbb\xbf" + PHOTOS.replace("\n", "\r\n").encode())
    assert al.from_config(path).val.defaults["batch_size"] == 10
    loaders = al.loaders(path, framework, batch_size=8)
    assert list(loaders) == ["train", "val"]
    for split, loader in loaders.items():
        data = al.image_folder(tmp_path / "pets" / split).map(*starts[split], *ending)
        assert_same(list(loader), list(al.Loader(data, 8, split == "train", num_workers=0)))


def test_json_with_a_string_of_names_and_a_missing_entry(tmp_path):
    config = {"datasets": "counting, small", "dataset_config": {"small": counting(size=2)}}
    with pytest.warns(UserWarning, match="no 'counting'"):
        recipe = al.from_config(written(tmp_path, json.dumps(config), "CONFIG.JSON"))
    assert [(b["dataset_name"], len(b["x"])) for b in al.Loader(recipe.val)] == [
        ("counting", 6),
        ("small", 2),
    ]


def test_a_strategy_is_for_training_and_sources_keep_their_numbers():
    datasets = {"a": counting(size=3, test=False), "b": counting(loader={"batch_size": 3})}
    config = {"datasets": datasets, "loader": {"batch_size": 2}, "mixing": "round_robin"}
    loaders = al.loaders(config)
    rows = [(b["dataset_name"], len(b["x"])) for b in islice(loaders["train"], 6)]
    assert rows == [("a", 2), ("b", 3), ("a", 1), ("b", 3), ("a", 2), ("b", 3)]
    assert [b["x"].tolist() for b in loaders["val"]] == [[0, 1], [2], [0, 1, 2], [3, 4, 5]]
    assert [b["source"].tolist() for b in loaders["test"]] == [[1, 1, 1]] * 2
    assert [len(b["x"]) for b in al.loaders(config, batch_size=1)["val"]] == [1, 1, 1, 3, 3]
    with pytest.raises(ValueError, match="never ends"):
        len(al.loaders(config | {"loader": {"num_epochs": 2}})["train"])


def test_mixing_by_sample_from_a_config():
    mixing = {"type": "samples", "params": {"weights": {"b": 3, "a": 1}, "epoch_size": 40}}
    recipe = al.from_config({"datasets": {"a": counting(), "b": counting()}, "mixing": mixing})
    (batch,) = al.Loader(recipe.train)
    assert np.bincount(batch["source"]).tolist() == [10, 30]
    assert functools.reduce(operator.iadd, indices(al.Loader(recipe.val)), []) == list(range(12))


def with_processor(entry):
    return {"datasets": {"counting": {"processors": {"p": entry}}}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"dataset": "counting"}, "Did you mean 'datasets'"),
        ({}, "must name one dataset or more"),
        ({"datasets": "counting,counting"}, "name one twice"),
        ({"datasets": {"image_foldr": {}}}, "Did you mean 'image_folder'"),
        ({"datasets": {"image_folder": {"rot": "."}}}, "Did you mean 'root'"),
        ({"datasets": {"image_folder": {}}}, "missing a required argument: 'root'"),
        ({"datasets": {"counting": {"sise": 1}}}, "Did you mean 'size'"),
        ({"datasets": {"counting": {"splits": {"val": {"sise": 1}}}}}, "Did you mean 'size'"),
        ({"datasets": {"counting": {}}, "splits": {"vall": {}}}, "Did you mean 'val'"),
        ({"datasets": {"counting": {}}, "loader": {"batchsize": 1}}, "Did you mean 'batch_size'"),
        ({"datasets": {"counting": {}}, "loader": {"shuffle": "false"}}, "true or false"),
        ({"datasets": {"counting": {}}, "loader": {"order": "Weigted"}}, "mean 'Weighted'"),
        ({"datasets": {"counting": {}}, "mixing": "roundrobin"}, "Did you mean 'round_robin'"),
        ({"datasets": {"a": counting(loader={"seed": 1}), "b": counting()}}, "cannot differ in"),
        (with_processor({"params": {}}), r"processors\.p: It needs a type"),
        (with_processor({"type": "Resise"}), "Did you mean 'Resize'"),
        (with_processor({"type": "Resize", "param": {}}), "Did you mean 'params'"),
        (with_processor({"type": "Resize", "params": {"sise": 3}}), "Did you mean 'size'"),
        (with_processor({"type": "os.system"}), "no processor 'os.system'"),
        ({"datasets": {"a": {"builder": "os:system"}}}, "no builder 'os:system'"),
        ({"datasets": {"counting": {}}, "loader": {"collate_fn": "eval"}}, "cannot name code"),
    ],
)
def test_a_wrong_config_is_named(config, message):
    with pytest.raises(ValueError, match=message):
        al.from_config(config)


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("c.yaml", "datasets: !!python/object/apply:os.mkdir [ran]", "python/object"),
        ("c.yaml", "datasets: a\ndatasets: b", "'datasets' is given twice"),
        ("c.json", '{"datasets": "a", "datasets": "b"}', "'datasets' is given twice"),
        ("c.json", '{"datasets": "a",}', "line 1"),
        ("c.yaml", "", "must hold a mapping"),
        ("c.yaml", ALIASES, "more than 500,000 values"),
        ("c.yaml", "#" * 2**20 + "\n", "over the limit"),
    ],
    ids=range(7),
)
def test_a_wrong_file_is_named_and_runs_nothing(tmp_path, monkeypatch, name, text, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=f"{name} is not a usable config(.|\n)*{message}"):
        al.from_config(written(tmp_path, text, name))
    assert os.listdir() == [name]


def test_a_name_cannot_be_taken_twice():
    for name in ("counting", "image_folder"):
        with pytest.raises(ValueError, match="taken twice"):
            al.register_builder(name)(type("Other", (al.Builder,), {}))
    with pytest.raises(ValueError, match="taken twice"):
        al.register_processor("Resize")(lambda: None)
    al.register_builder("counting")(Counting)
    with pytest.raises(NotImplementedError, match="load"):
        al.from_builder(al.Builder)


def test_another_package_offers_a_builder_as_an_entry_point(tmp_path, monkeypatch):
    code = "import anyloader as al\ndef make(n=2): return al.from_arrays({'x': range(n)})"
    written(tmp_path, code, "offering.py")
    (info := tmp_path / "offering-1.dist-info").mkdir()
    written(info, "Name: offering\nVersion: 1", "METADATA")
    points = "[anyloader.builders]\noffered = offering:make\ntable = offering:make"
    written(info, points, "entry_points.txt")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ValueError, match="Did you mean 'offered'"):
        al.from_builder("ofered")
    assert "offering" not in sys.modules
    assert len(al.from_builder("offered", {"n": 5}).train) == 5
    with pytest.raises(ValueError, match="taken twice"):
        BUILDERS.get("table")


def test_a_recipe_keeps_its_splits_options_and_extras(tmp_path):
    calls = []

    def recipe(root: str | os.PathLike[str], word: str = "") -> Recipe:
        calls.append((root, word))
        data = al.from_arrays({"x": range(4)}).with_defaults(batch_size=3, drop_last=True)
        return Recipe({"train": data, "val_texts": data.with_defaults(drop_last=False)}, maps=[1])

    made = al.from_builder(recipe, {"root": "here", "word": "here"}, data_dir=str(tmp_path))
    assert calls == [(str(tmp_path / "here"), "here")]
    assert (made.maps, [len(al.Loader(data)) for data in made.values()]) == ([1], [1, 2])


class Prepared(al.Builder):
    default_config: ClassVar = {"size": 3, "scale": 1}
    build_keys = ("size",)
    built = 0

    def build(self, config):
        Prepared.built += 1
        np.save(self.folder / "x.npy", np.arange(config["size"]))

    def load(self, config, split):
        return al.from_arrays({"x": np.load(self.folder / "x.npy") * config["scale"]})


def test_a_build_is_repeated_only_when_its_inputs_change(tmp_path, monkeypatch):
    def last(**config):
        data = al.from_builder(Prepared, config, build_dir=tmp_path).train
        return data[-1]["x"], Prepared.built

    assert [last(), last(), last(scale=2), last(size=5), last()] == [
        *((2, 1), (2, 1), (4, 1), (4, 2), (2, 2))
    ]
    monkeypatch.setattr(Prepared, "version", 2)
    assert last() == (2, 3)


RANK = """
    import os, sys, time
    import anyloader as al

    class Slow(al.Builder):
        def build(self, config):
            assert not os.listdir(self.folder)
            with open("builds", "a") as log:
                log.write(sys.argv[1] + " ")
            (self.folder / "first").write_text("1")
            if sys.argv[1] == "crash":
                os.kill(os.getpid(), 9)
            time.sleep(0.5)
            (self.folder / "second").write_text("2")

        def load(self, config, split):
            return [{"x": (self.folder / name).read_text()} for name in ("first", "second")]

    print(al.from_builder(Slow, build_dir="built").test[1]["x"])
"""


def test_after_a_crash_one_of_several_processes_builds_and_the_others_wait(tmp_path):
    with start_script(RANK, "crash", cwd=tmp_path) as crashed:
        assert crashed.wait() == -9
    ranks = [start_script(RANK, "rank", cwd=tmp_path) for _ in range(3)]
    assert [rank.communicate() for rank in ranks] == [("2\n", "")] * 3
    assert (tmp_path / "builds").read_text() == "crash rank "


def processor(kind, folder="", **params):
    return make_processor({"type": kind, "params": params}, str(folder), "here")


def test_word_processors():
    assert processor("simple_word")("Man's,") == "man 's"
    assert processor("simple_sentence")("It's red, no?") == ["it", "'", "s", "red", "no"]
    assert processor("simple_sentence")({"text": " ?"}) == {"text": []}


@pytest.mark.parametrize("content", [b"it\nred\n'\n", b"\xef\xbb\xbfit\r\nred \r\n'\r\n\r\n"])
def test_vocab(tmp_path, content):
    written(tmp_path, content, "words.txt")
    file = {"type": "random", "vocab_file": "words.txt"}
    vocab = processor("vocab", tmp_path, vocab=file, preprocessor={"type": "simple_sentence"})
    found = vocab({"text": "It's red, no?"})
    assert (found["text"].tolist(), found["text"].dtype) == ([4, 6, 3, 5, 3] + [0] * 45, np.int64)
    assert found["tokens"] == ["it", "'", "s", "red", "no"] + ["<pad>"] * 45
    assert (found["length"], len(vocab.words)) == (5, 7)
    short = processor("vocab", tmp_path, vocab="words.txt", max_length=3)
    found = short({"tokens": ["<s>", "red", "</s>", "it"]})
    assert (found["text"].tolist(), found["length"]) == ([1, 5, 2], 3)
    with pytest.raises(ValueError, match="simple_sentence"):
        short({"text": "red"})


def test_processors_belong_to_one_use_of_a_builder(tmp_path):
    written(tmp_path, "b\na", "words.txt")

    def recipe(length):
        vocab = {"type": "vocab", "params": {"vocab": "words.txt", "max_length": length}}
        config = {"processors": ["simple_sentence", vocab]}
        return al.from_builder("counting", config, data_dir=tmp_path)

    first, second = recipe(3), recipe(1)
    batch = al.Loader(first.val, 2, num_workers=0).batch_at(0)
    assert (batch["text"].tolist(), batch["length"].tolist()) == ([[5, 4, 0]] * 2, [2, 2])
    assert second.val[0]["text"].tolist() == [5]
    assert first.processors["counting_vocab"].max_length == 3


def test_a_dataset_with_init_processors_calls_them_itself():
    @al.register_processor("suffixed")
    def suffixed(suffix, data_dir):
        return lambda text: text + suffix + os.path.basename(data_dir)

    class Questions:
        def init_processors(self):
            self.first = self.text_processor("a")

        def __len__(self):
            return 1

        def __getitem__(self, index):
            return {"text": self.text_processor(self.first)}

    class Own(al.Builder):
        def load(self, config, split):
            return Questions()

    entries = {"text_processor": {"type": "suffixed", "params": {"suffix": "-"}}, "unused": {}}
    recipe = al.from_builder(Own, {"processors": entries, "data_dir": "there"})
    assert recipe.train[0] == {"text": "a-there-there"}


def test_processors_nest(folder):
    jitter = {"type": "ColorJitter", "params": {"brightness": 0.5}}
    maybe = processor("RandomApply", transforms=[jitter, "RandomGrayscale"], p=1)
    image = al.image_folder(folder)[0]["image"]
    expected = T.RandomApply([T.ColorJitter(brightness=0.5), T.RandomGrayscale()], p=1)(image, 3)
    assert np.array_equal(maybe(image, 3), expected)
