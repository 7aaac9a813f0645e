"""Which files hold a table's rows. Folders also hold other splits, descriptions and leftovers."""

import os
import re
from fnmatch import fnmatchcase
from typing import NamedTuple

import yaml

from anyloader import _storage as storage
from anyloader._core.errors import suggest
from anyloader._sources.file_names import CODECS, OTHER_PACKING, endings
from anyloader._sources.json_files import read_json
from anyloader._sources.spark_parts import check_parts
from anyloader._sources.splits import expand_one_split
from anyloader._sources.tables.options import FORMATS
from anyloader._sources.windows import unpacked
from anyloader._storage.locations import bare

_ENDINGS = [form + packing for packing in ("", *CODECS, *OTHER_PACKING) for form in FORMATS]
_SUFFIXES = (*_ENDINGS, "/captions.txt")
# What Spark, Hugging Face, img2dataset, Kaggle and macOS leave beside the rows.
_NO_ROWS = re.compile(
    r"(.*/)?(_temporary/.*|_spark_metadata/.*|__MACOSX/.*|cache-[0-9a-f]{16}[^/]*\.arrow"
    r"|(dataset_infos?|dataset_dict|state|\d+_stats|dataset-metadata|datapackage|croissant)\.json)"
)
_METADATA = ("metadata.jsonl", "metadata.csv", "metadata.parquet")
_CARD = re.compile(r"---\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_IF_ROWS = "A file of this name describes a dataset. If it holds rows, pass the files as a list."
_PEEK_BYTES = 1 << 18


class Found(NamedTuple):
    locations: list[str]
    lists_images: bool = False  # They are the metadata of a Hugging Face image folder.


def find_tables(given: str | os.PathLike[str], split: str | None) -> Found:
    """The files with rows that a file, braces, a glob or a folder names, in order."""
    place = storage.resolve(given)
    spelled = re.split(r"[*?\[{]", bare(place))[0]
    has_ending = bare(place).lower().endswith((*_ENDINGS, ".txt"))
    is_remote_folder = storage.is_remote(place) and spelled == bare(place) and not has_ending
    splits = _declared_splits(place) if os.path.isdir(place) else {}
    try:
        locations = (
            storage.expand(given, _SUFFIXES)
            if split or splits
            else expand_one_split(given, _SUFFIXES, ", or with split= in table()")
        )
    except FileNotFoundError as error:
        if os.path.isdir(place) and "names no file" in str(error):
            raise FileNotFoundError(
                f"{place} names no file that ends in {', '.join(FORMATS)}."
            ) from None
        raise
    is_folder = os.path.isdir(place) or (is_remote_folder and locations != [place])
    folder = bare(place).rstrip("/") + "/" if is_folder else spelled[: spelled.rfind("/") + 1]
    names = {bare(each).removeprefix(folder): each for each in locations}
    if is_folder or re.search(r"[*?\[]", bare(place)):
        names = _without_leftovers(place, names)
    if is_folder and is_remote_folder:
        splits = _declared_splits(place)
    elif not is_folder and not split and len(names) == len(set(locations)):
        return Found(locations)
    names = _of_split(place, names, splits, split)
    if metadata := [each for each in names.values() if is_folder and lists_images(each)]:
        return Found(metadata, lists_images=True)
    return Found(list(names.values()))


def lists_images(location: str) -> bool:
    """Whether this is the metadata of a Hugging Face image folder, with a column `file_name`."""
    if os.path.basename(bare(location)).lower() not in _METADATA:
        return False
    version = storage.stamp(location)
    with storage.open_file(location, version) as file:
        if endings(location)[0] == ".parquet":  # Its names are at the end.
            file.seek(max(version.size - _PEEK_BYTES, 0))
            return b"file_name" in file.read()
        return b"file_name" in file.read(_PEEK_BYTES).lstrip().partition(b"\n")[0]


def _without_leftovers(place: str, names: dict[str, str]) -> dict[str, str]:
    if any("/_delta_log/" in f"/{name}" for name in names):
        raise ValueError(
            f"{place} is a Delta Lake table, whose folder also holds deleted rows. Pass the list "
            "of its current files, or the table itself, as the deltalake package gives them."
        )
    kept = {name: each for name, each in names.items() if not _NO_ROWS.fullmatch(name)}
    for name, location in list(kept.items()):
        if packing := endings(name)[1]:
            twin = kept.get(name[: -len(packing)])
            if twin and (packing not in CODECS or _unpacks_to(location, twin)):
                del kept[name]  # As `gunzip --keep` leaves it.
    for name, location in names.items():
        if name.rpartition("/")[2] == "state.json":  # It lists the files of a `save_to_disk`.
            folder, state = name.removesuffix("state.json"), read_json(location, dict, _IF_ROWS)
            for listed in state.get("_data_files", ()):
                if (file := folder + listed["filename"]) not in kept:
                    raise FileNotFoundError(f"{place} lacks {file}. Finish saving or copying it.")
    check_parts(place, kept.values())
    kept = {name: at for name, at in kept.items() if not _is_empty_first_part(at)} or kept
    if not kept:
        raise FileNotFoundError(f"{place} has no table: {next(iter(names))} holds no rows.")
    return kept


def _is_empty_first_part(location: str) -> bool:
    """Spark always writes a first part, which has no bytes if its task had no rows."""
    folder, name = os.path.split(location)
    is_first = name.startswith("part-00000") and os.path.isfile(f"{folder}/_SUCCESS")
    return is_first and not os.path.getsize(location)


def _unpacks_to(packed: str, other: str) -> bool:
    with unpacked(packed) as first, unpacked(other) as second:
        while (data := first.read(1 << 20)) == second.read(1 << 20):
            if not data:
                return True
    return False


def _declared_splits(folder: str) -> dict[str, list[str]]:
    """The patterns of each split's files, from `dataset_dict.json` or a dataset card.

    The splits of a card's other configurations than the default are called `config/split`.
    """
    if storage.exists(listing := storage.join(folder, "dataset_dict.json")):
        return {
            name: [f"{name}/*"] for name in read_json(listing, dict, _IF_ROWS).get("splits", ())
        }
    if not storage.exists(card := storage.join(folder, "README.md")):
        return {}
    head = _CARD.match(storage.read_file(card).decode("utf-8-sig", "replace"))
    if not head or not re.search("^configs:", head[1], re.MULTILINE):
        return {}
    splits = {}
    try:
        for config in (configs := yaml.safe_load(head[1])["configs"]):
            name, files = config["config_name"], config.get("data_files", "*")
            is_default = len(configs) == 1 or name == "default" or config.get("default")
            below = f"{config['data_dir'].rstrip('/')}/" if "data_dir" in config else ""
            if isinstance(files, list) and isinstance(files[0], dict):
                files = {each["split"]: each["path"] for each in files}
            for split, paths in (files if isinstance(files, dict) else {"": files}).items():
                label = split if is_default else f"{name}/{split or 'train'}"
                splits[label] = [below + p for p in ([paths] if isinstance(paths, str) else paths)]
    except (yaml.YAMLError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(
            f"{card}: its `configs` cannot be read ({error!r:.200}). Name the files with a glob."
        ) from None
    return {} if splits == {"": ["*"]} else splits


def _of_split(
    place: str, names: dict[str, str], splits: dict[str, list[str]], split: str | None
) -> dict[str, str]:
    files = {
        label: found
        for label, patterns in splits.items()
        if (found := {n: at for n, at in names.items() if _matches(n, patterns)})
    }
    if split is None:
        defaults = [label for label in files if "/" not in label]
        if len(choices := defaults or [*files]) > 1:
            raise ValueError(
                f"{place} holds several splits: {', '.join(map(repr, list(files)[:30]))}. Choose "
                f"one, as with split={choices[0]!r} in table()."
            )
        return files[choices[0]] if files else names
    if split in files:
        return files[split]
    word = re.compile(rf"(?<![a-z]){re.escape(split)}(?![a-z])", re.IGNORECASE)
    found = {name: at for name, at in files.get("", names).items() if word.search(name)}
    if not found or (files and "" not in files):
        raise ValueError(f"{place} has no split {split!r}. {suggest(split, files or names)}")
    return found


def _matches(name: str, patterns: list[str]) -> bool:
    forms = (os.path.normpath(each).replace("**/", "*") for each in patterns)
    return any(fnmatchcase(name, form) for form in forms)
