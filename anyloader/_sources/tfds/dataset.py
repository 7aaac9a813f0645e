"""Datasets that TensorFlow Datasets prepared, read without it and without TensorFlow."""

import copy
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from typing import Any, Unpack

import numpy as np

from anyloader import _storage as storage
from anyloader._core.digest import digest
from anyloader._core.errors import BadSampleError, Origin, PipelineError, bad_sample, suggest
from anyloader._core.kinds import Kind
from anyloader._core.trees import Sample
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.source import BuiltInSource
from anyloader._media.decoding import Decoding, ImageOptions
from anyloader._sources.json_files import read_json
from anyloader._sources.pieces import Pieces
from anyloader._sources.tfds.example import parse_example
from anyloader._sources.tfds.features import Leaf, find_leaves
from anyloader._sources.tfds.records import FORMATS, Records
from anyloader._sources.tfds.slices import SplitObject, as_text, stretches_of

_INFO = "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_VERSION = re.compile(r"\d+\.\d+\.\d+")


class Tfds(BuiltInSource):
    def __init__(
        self, folder: str, split: str | SplitObject, keep_grey: bool, decoding: Decoding
    ) -> None:
        self.folder, self.decoding = folder, decoding
        with _described_by(folder, _INFO) as info:
            kind = info.get("fileFormat") or "tfrecord"
            shards = {each["name"]: _shards(folder, info, each, kind) for each in info["splits"]}
            sizes = {each["name"]: each.get("numBytes") for each in info["splits"]}
            named = [info.get(key) for key in ("name", "configName", "version")]
        with _described_by(folder, "features.json") as features:
            self._leaves = list(find_leaves(features, Leaf((), keep_grey=keep_grey)))
        if kind not in FORMATS or not all(leaf.path for leaf in self._leaves):
            raise ValueError(
                f"{folder} must be prepared as one of {list(FORMATS)}, with a dict of features."
            )
        self.split = as_text(split, shards)
        self._stretches = stretches_of(self.split, shards)
        if not self._stretches:
            raise ValueError(f"The split {self.split!r} of {folder} has no records.")
        self._pieces = Pieces(len(each.records) for each in self._stretches)
        counts = {each.location: each.holds for each in self._stretches}
        numbers = {location: number for number, location in enumerate(counts)}
        self._shards = [numbers[each.location] for each in self._stretches]
        self._records = _open_shards(kind, counts)
        self.is_remote = storage.is_remote(folder)
        taken = [(each.location.removeprefix(folder), each.records) for each in self._stretches]
        self._digest = digest(named, sorted(sizes.items()), taken)
        self.classes, self.kinds = _class_names(folder), _kinds(self._leaves)

    def __len__(self) -> int:
        return len(self._pieces)

    def __repr__(self) -> str:
        return f"tfds({self.folder!r}, {self.split!r})"

    def __getitem__(self, index: int) -> Sample:
        data, origin = self._records.read(*self._find(index)), Origin(self.locate, index)
        sample: Sample = {}
        leaf = None
        try:
            stored = parse_example(data)
            for leaf in self._leaves:
                branch = sample
                for key in leaf.path[:-1]:
                    branch = branch.setdefault(key, {})
                branch[leaf.path[-1]] = leaf.decode(stored, origin, self.decoding)
        except (BadSampleError, PipelineError):
            raise
        except (ValueError, OSError, zlib.error) as error:
            problem = f"the feature {leaf.key!r} cannot be read: {error}" if leaf else error
            raise bad_sample(origin, problem) from None
        return sample

    def narrow(self, fields: Sequence[str]) -> "Tfds":
        """The same records, decoding only these fields."""
        known = dict.fromkeys(leaf.path[0] for leaf in self._leaves)
        for name in fields:
            if name not in known:
                raise ValueError(f"{self!r} has no feature {name!r}. {suggest(name, known)}")
        narrowed = copy.copy(self)
        narrowed._leaves = [leaf for leaf in self._leaves if leaf.path[0] in fields]
        return narrowed

    def column(self, name: str) -> Any:
        """One field of every sample. This reads every record, but decodes no image."""
        alone = self.narrow([name])
        if any(leaf.kind in ("image", "video") for leaf in alone._leaves):
            raise ValueError(f"{name!r} holds the images themselves, which have no paths.")
        values = [alone[index][name] for index in range(len(self))]
        return np.array(values) if isinstance(values[0], np.generic) else values

    def prefetch(self, indices: Iterable[int]) -> None:
        self._records.prefetch(map(self._find, indices))

    def locate(self, index: int) -> str:
        number, row = self._pieces.find(index)
        return f"{self._stretches[number].location}, record {self._stretches[number].records[row]}"

    def identity(self) -> str:
        return f"tfds:{self._digest}"

    def _find(self, index: int) -> tuple[int, int]:
        number, row = self._pieces.find(index)
        return self._shards[number], self._stretches[number].records[row]


def _open_shards(kind: str, counts: dict[str, int]) -> Records:
    try:
        return FORMATS[kind](list(counts), list(counts.values()))
    except FileNotFoundError:
        if not (missing := next((each for each in counts if not storage.exists(each)), None)):
            raise
        raise FileNotFoundError(
            f"The shard {missing} is missing, though {_INFO} lists it. Copy or prepare the dataset "
            "again, or read only the shards before it, with a split such as 'train[:4shard]'."
        ) from None


@contextmanager
def _described_by(folder: str, name: str) -> Iterator[Any]:
    """The content of one of TFDS's JSON files. An error in the block means that it is damaged."""
    if not storage.exists(location := storage.join(folder, name)):
        raise FileNotFoundError(f"{location} is missing. Prepare the dataset again with TFDS 4.")
    content = read_json(location, dict, "Prepare the dataset again.")
    try:
        yield content
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{location} is not as TFDS writes it ({error!r:.200}). Prepare the dataset again."
        ) from None


def _shards(folder: str, info: Any, split: Any, kind: str) -> list[tuple[str, int]]:
    """The location and the count of records of each shard of a split."""
    counts = [int(count) for count in split.get("shardLengths", ())]
    digits = max(len(str(len(counts))), 5)
    words = {"DATASET": info["name"], "SPLIT": split["name"], "FILEFORMAT": kind}
    words["NUM_SHARDS"] = f"{len(counts):0{digits}}"
    shards = []
    for number, count in enumerate(counts):
        words["SHARD_INDEX"] = f"{number:0{digits}}"
        words["SHARD_X_OF_Y"] = f"{words['SHARD_INDEX']}-of-{words['NUM_SHARDS']}"
        template = split.get("filepathTemplate") or _TEMPLATE
        name = re.sub(r"\{(\w+)\}", lambda match: words[match[1]], template)
        if count < 0 or name.startswith("/") or ".." in name.split("/") or not name.isprintable():
            raise ValueError(f"a shard is named {name!r} and has {count} records")
        shards.append((storage.join(folder, name), count))
    return shards


def _kinds(leaves: list[Leaf]) -> dict[str, Kind]:
    """The kinds of the fields whose features say more than their names."""
    fields = {leaf.key: leaf for leaf in leaves if len(leaf.path) == 1}
    kinds = {name: leaf.field_kind for name, leaf in fields.items() if leaf.field_kind}
    for name in fields.keys() & {"mask", "depth"}:
        size = fields[name].shape[:2]
        # It is no map of the image's pixels if its size is fixed, and is not the image's.
        if -1 not in size and size != fields.get("image", fields[name]).shape[:2]:
            kinds[name] = "plain"
    return kinds


def _class_names(folder: str) -> list[str] | None:
    if not storage.exists(location := storage.join(folder, "label.labels.txt")):
        return None
    lines = storage.read_file(location).decode("utf-8-sig").split("\n")
    return [line.strip() for line in lines if line.strip()]


def _find_folder(given: str, data_dir: str | os.PathLike[str] | None) -> str:
    """The folder of one version of one config."""
    name, version = given, "*"
    if match := re.fullmatch(r"(.*):([\d*]+\.[\d*]+\.[\d*]+)", given):
        name, version = match.groups()
    root = data_dir or os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets"
    folders = [storage.resolve(name)]
    if not storage.is_remote(name) and not os.path.isabs(name):
        under_root = storage.join(storage.resolve(root), name)
        folders = [under_root] if data_dir else [*folders, under_root]
    for folder in folders:
        if "*" not in version and storage.exists(storage.join(folder, f"{version}/{_INFO}")):
            return storage.join(folder, version)
        if version == "*" and storage.exists(storage.join(folder, _INFO)):
            return folder
        if os.path.isdir(folder) and (
            found := _newest(folder, version) or _config(folder, version)
        ):
            return found
    raise FileNotFoundError(
        f"There is no prepared dataset {storage.resolve(given) if '://' in given else given!r} at "
        f"{' or '.join(folders)}. Give the folder that holds its {_INFO}, or pass data_dir=... "
        "Nothing is downloaded: prepare it first, with `tfds build`."
    )


def _newest(folder: str, pattern: str) -> str | None:
    versions = [
        name
        for name in os.listdir(folder)
        if _VERSION.fullmatch(name) and fnmatchcase(name, pattern)
        if os.path.isfile(os.path.join(folder, name, _INFO))
    ]
    newest = max(versions, key=lambda name: [*map(int, name.split("."))], default=None)
    return newest and os.path.join(folder, newest)


def _config(folder: str, pattern: str) -> str | None:
    """The default config of a dataset, or its only one."""
    folders = {name: os.path.join(folder, name) for name in sorted(os.listdir(folder))}
    configs = {
        n: v for n, at in folders.items() if os.path.isdir(at) and (v := _newest(at, pattern))
    }
    if os.path.isfile(os.path.join(folder, ".config/metadata.json")):
        with _described_by(folder, ".config/metadata.json") as metadata:
            if (default := metadata["default_config_name"]) in configs:
                return configs[default]
    if len(configs) > 1:
        raise ValueError(f"{folder} holds {list(configs)}. Name one, as in 'dataset/config'.")
    return next(iter(configs.values()), None)


def tfds(
    name_or_dir: str | os.PathLike[str],
    split: str | SplitObject,
    *,
    data_dir: str | os.PathLike[str] | None = None,
    keep_grey: bool = False,
    **decoding: Unpack[ImageOptions],
) -> Dataset:
    """Open a dataset that TensorFlow Datasets prepared as TFRecord, ArrayRecord or Parquet.

    Neither TFDS nor TensorFlow is imported, and nothing is downloaded.

    Args:
        name_or_dir: The dataset's folder or URL, or "name/config:version" to look in `data_dir`.
        split: As in TFDS: "train[:90%]", "train[:4shard]+test", "all", or one of the objects that
            `tfds.even_splits` gives.
        data_dir: Where names are looked up. By default $TFDS_DATA_DIR, or ~/tensorflow_datasets.
        keep_grey: Whether an `image` or a video that is declared with one channel, as MNIST's is,
            keeps it. By default it becomes RGB.
        **decoding: `exif`, `background`, `color` and `value_range`, as `open_image` describes them.

    Returns:
        A dataset with a field for each feature, in the order of the shards. Images are uint8
        (H, W, 3). Other image features of one channel, such as masks and depth maps, are (H, W, 1)
        in their declared dtype. `classes` has the names of `label`.

    Examples:
        >>> len(al.tfds("toy", "train[:50%]", data_dir="tensorflow_datasets"))
        2
    """
    folder = _find_folder(os.fspath(name_or_dir), data_dir)
    return Dataset(Tfds(folder, split, keep_grey, Decoding.of(decoding)))
