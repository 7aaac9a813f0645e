"""The SOURCE argument that the commands share."""

import argparse
import glob
import mimetypes
import os
import re
import runpy
import sys
from collections.abc import Mapping
from contextlib import suppress
from importlib import import_module
from typing import Any

from anyloader import _storage as storage
from anyloader._config.config import from_config
from anyloader._core.errors import BadSampleError, suggest
from anyloader._dataset.dataset import Dataset
from anyloader._dataset.wrap import wrap
from anyloader._loader.loader import Loader
from anyloader._sources.coco import coco_captions
from anyloader._sources.file_names import endings
from anyloader._sources.folder import image_folder
from anyloader._sources.lmdb import lmdb
from anyloader._sources.tables.options import FORMATS
from anyloader._sources.tables.table import table
from anyloader._sources.tar.pack_manifest import MANIFEST
from anyloader._sources.tar.webdataset import webdataset
from anyloader._sources.tfds.dataset import tfds
from anyloader._sources.tfds.plain import SHARD_NAME, tfrecord
from anyloader._sources.video.video_list import video_list

_VARIABLE = re.compile(r"(.+\.py|[A-Za-z_][\w.]*):([A-Za-z_]\w*)")
_KINDS = ("folder", "table", "shards", "coco", "lmdb", "tfds", "tfrecord", "videos", "config")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "source",
        metavar="SOURCE",
        help="an image folder, a table, shards, a config, or module:variable (a dataset, a "
        "loader, a recipe, or a function that returns one)",
    )
    parser.add_argument("--kind", choices=_KINDS, help="what SOURCE is, if its name does not say")
    parser.add_argument("--split", help="of a config, a recipe, or a dataset with several")
    parser.add_argument("--root", help="the folder that a table's or a list's paths start from")
    parser.add_argument("--image-column", default="image", help="of a table")
    parser.add_argument(
        "--ignore", action="append", default=[], help="a pattern for what to leave out of a folder"
    )


def open_source(arguments: argparse.Namespace) -> Dataset:
    """The dataset that SOURCE names. One from a loader carries that loader's arguments."""
    name, root = arguments.source, arguments.root
    found: Any
    if not arguments.kind and not os.path.exists(name) and (named := _VARIABLE.fullmatch(name)):
        found = _variable(*named.groups())
    else:
        kind = arguments.kind or _kind(name)
        found = {
            "folder": lambda: image_folder(name, ignore=arguments.ignore),
            "table": lambda: table(name, root, arguments.image_column, split=arguments.split),
            "shards": lambda: webdataset(name),
            "coco": lambda: coco_captions(
                name, root or os.path.dirname(name), split=arguments.split
            ),
            "lmdb": lambda: lmdb(name),
            "tfds": lambda: tfds(name, arguments.split or "train"),
            "tfrecord": lambda: tfrecord(name),
            "videos": lambda: video_list(name, root, ignore=arguments.ignore),
            "config": lambda: from_config(name),
        }[kind]()
        if kind == "table" and not arguments.kind:
            _refuse_unread_files(name, found)
        if arguments.ignore and kind not in ("folder", "videos"):
            raise ValueError(f"--ignore is for a folder of images or videos, which {name} is not.")
        if arguments.split and kind not in ("table", "coco", "tfds", "config"):
            raise ValueError(
                f"{name} has no splits. Leave out --split, and name that split's files."
            )
    if isinstance(found, Mapping):
        split = arguments.split or ("train" if "train" in found else next(iter(found), ""))
        if split not in found:
            raise ValueError(f"{name} has no split {split!r}. {suggest(split, found)}")
        found = found[split]
    if isinstance(found, Loader):
        return found._as_one_process()
    return wrap(found)


def _refuse_unread_files(name: str, data: Dataset) -> None:
    """Refuse a table that lists files as text, which `check` would pass without opening one."""
    with suppress(BadSampleError):
        row = data._reader.load(0, 0) if len(data) else {}
        for column, cell in row.items():
            if "image" in row or not isinstance(cell, str):
                continue
            types = {str(mimetypes.guess_type(word)[0]).split("/")[0] for word in cell.split()}
            if types & {"image", "video"}:
                flag = "--kind videos" if "video" in types else f"--image-column {column!r}"
                raise ValueError(
                    f"{name} seems to list files, such as {cell!r:.80}. Pass {flag} to read them, "
                    "or --kind table to take them as text."
                )


def _kind(name: str) -> str:
    lowered = name.partition("?")[0].lower()
    if os.path.isdir(name):
        for pattern, kind in (
            ("*.tar", "shards"),
            (MANIFEST, "shards"),
            ("state.json", "table"),  # Hugging Face writes a dataset_info.json too.
            ("dataset_dict.json", "table"),
            ("dataset_info.json", "tfds"),
            ("data.mdb", "lmdb"),
            ("*.parquet", "table"),
            ("data/*.parquet", "table"),
        ):
            if glob.glob(pattern, root_dir=name):
                return kind
        shards = (each for each in os.scandir(name) if SHARD_NAME.search(each.name))
        return "tfrecord" if any(each.is_file() for each in shards) else "folder"
    if any(map(SHARD_NAME.search, (lowered, *glob.glob(name)))):
        return "tfrecord"
    if lowered.endswith((".yaml", ".yml")):
        return "config"
    if lowered.endswith(".json") and os.path.isfile(name):
        with open(name, "rb") as file:
            start = file.read(1 << 16).lstrip(b"\xef\xbb\xbf \t\r\n")
        if start.startswith(b"{") and re.search(
            rb'"(annotations|licenses|images)"\s*:\s*\[', start
        ):
            return "coco"
        if start.startswith(b"{") and re.search(rb'"datasets"\s*:', start):
            return "config"
    if endings(lowered)[0] in FORMATS:
        return "table"
    if lowered.endswith((".lmdb", ".mdb")):
        return "lmdb"
    if lowered.endswith((".tar", ".pkl", ".gz", ".tgz")) or storage.is_remote(name):
        return "shards"
    if not os.path.exists(name):
        raise FileNotFoundError(f"{name} does not exist.")
    if lowered.endswith(".py"):
        raise ValueError(f"Say which dataset or loader of {name} is meant, as in {name}:loader.")
    raise ValueError(f"Cannot tell what {name} is. Say so with --kind: {', '.join(_KINDS)}.")


def _variable(module: str, name: str) -> Any:
    sys.path.insert(
        0, os.path.dirname(os.path.abspath(module)) if module.endswith(".py") else os.getcwd()
    )
    names = runpy.run_path(module) if module.endswith(".py") else vars(import_module(module))
    if name not in names:
        public = [each for each in names if not each.startswith("_")]
        raise ValueError(f"{module} has no {name!r}. {suggest(name, public)}")
    found = names[name]
    return found() if callable(found) and not hasattr(found, "__getitem__") else found
