"""Tables: CSV, TSV, JSON, JSON Lines, Parquet and Arrow, with images by path or inside."""

import os
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Protocol, Unpack, runtime_checkable

from anyloader._core.errors import check_integer
from anyloader._core.kinds import Kind, implied_kind
from anyloader._dataset.dataset import Dataset
from anyloader._media.decoding import Decoding, ImageOptions
from anyloader._sources.file_names import CODECS, IMAGE_EXTENSIONS, endings
from anyloader._sources.image_paths import as_root
from anyloader._sources.tables.columns import (
    BYTES,
    FILE,
    MISSING,
    NESTED,
    NO_FILL,
    NULL,
    TENSOR,
    TEXT,
    TYPED,
    TYPES,
    ColumnType,
    Kinds,
    decide,
    merge_kinds,
)
from anyloader._sources.tables.csv_layout import UnsureOfHeaderError
from anyloader._sources.tables.finding import find_tables
from anyloader._sources.tables.options import FORMATS, TextOptions
from anyloader._sources.tables.source import Part, Table, check_known, name_of, text_only_remedy
from anyloader._storage import Locations
from anyloader._storage.locations import each_of

# In a CSV, these are text even if every one of them looks like a number.
_TEXT_COLUMNS = frozenset({"text", "caption"})
# A table with one of these holds conversations, each of which may have any number of pictures.
_CONVERSATIONS = frozenset({"messages", "conversations", "texts"})
_FILE_NAME = "file_name"  # The column of images in a Hugging Face folder's metadata.


@runtime_checkable
class TableInMemory(Protocol):
    """A pandas or Polars DataFrame, an Arrow table, or anything else that Arrow can take."""

    def __arrow_c_stream__(self, requested_schema: object = None) -> object: ...


class IfPresent(list[str]):
    """As `columns`: read those of these that the table has. `fill` may then name others too."""


def table(
    paths: Locations | TableInMemory,
    image_root: str | os.PathLike[str] | None = None,
    image_column: str | None = "image",
    *,
    split: str | None = None,
    columns: Sequence[str] | None = None,
    types: Mapping[str, type | str] | None = None,
    fill: Mapping[str, object] | None = None,
    image_suffix: str = "",
    format: str | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    quoted: bool | None = None,
    names: Sequence[str] | None = None,
    header: bool = False,
    skip_lines: int = 0,
    **decoding: Unpack[ImageOptions],
) -> Dataset:
    """A sample for each row of CSV, TSV, JSON, JSON Lines, Parquet or Arrow files.

    Args:
        paths: A file, braces, a glob, a folder or a list of these, or a pandas or Arrow table. Text
            files may be compressed. Hugging Face's folders open as they are.
        image_root: Where the paths of images start. By default it is the folder of the row's own
            file, or the working directory for a table in memory.
        image_column: The column that becomes `image`. It holds paths, ids, bytes or Hugging Face's
            `{bytes, path}`, or lists of them. With None, no column is opened as an image.
        split: The split to read, where a folder holds several.
        columns: The columns to read. By default all are read.
        types: `str`, `int`, `float` or `bool` for some columns, in place of the type that their
            values give them. A cell that does not fit is a bad sample.
        fill: For some columns, the value that stands in for an empty or missing cell. With
            `{"image": []}`, or in a table of conversations, a row may have any number of images.
        image_suffix: What is added to each id in `image_column` to make its file's name, such as
            ".jpg". On a disk it is needed only where an id has several files.
        format: "csv", "tsv", "json", "jsonl", "parquet" or "arrow", where a name does not say.
        encoding: That of text files, as Python names it. By default it is UTF-8.
        delimiter: The character between the cells of a CSV, in place of what its header shows.
        quoted: Whether quotes enclose the cells of a CSV, or are plain text.
        names: The columns of a CSV that has no header.
        header: True says that the first line of a CSV is its header and the others are rows,
            however they look.
        skip_lines: How many lines of a CSV come above its header.
        **decoding: `exif`, `background`, `color` and `value_range`, as `open_image` describes them.

    Returns:
        A dataset with a field for each column. Each column has one type in all the rows.

    Examples:
        >>> sample = al.table("pairs.csv", "photos", image_column="file")[0]
        >>> sample["image"].shape, sample["caption"]
        ((40, 70, 3), 'An ant')
    """
    if format is not None and (format := FORMATS.get(f".{format.lower()}")) is None:
        raise ValueError('format must be "csv", "tsv", "json", "jsonl", "parquet" or "arrow".')
    if delimiter is not None and (len(delimiter.encode()) != 1 or delimiter in '"\r\n\0'):
        raise ValueError(f"delimiter must be one ASCII character, not {delimiter!r}.")
    if names is not None and (isinstance(names, str) or not 0 < len(set(names)) == len(names)):
        raise ValueError(f"names must be a list of different names, not {names!r}.")
    if names and header:
        raise ValueError("names is for a file with no header. To replace one, add skip_lines=1.")
    skip_lines, names = check_integer("skip_lines", skip_lines), tuple(names) if names else None
    options = TextOptions(format, encoding, delimiter, quoted, names, header, skip_lines)
    choices, image_column = (
        Decoding.of(decoding),
        None if image_column is None else f"{image_column}",
    )
    try:
        parts, lists_images = _open_parts(paths, split, options)
    except UnsureOfHeaderError as error:
        is_chosen = image_column != "image" or image_root is not None
        named = {
            image_column if is_chosen else None,
            *(columns or ()),
            *(types or ()),
            *(fill or ()),
        }
        if named.isdisjoint(error.names):
            raise
        # The caller has named one of its cells as a column, so that line is the header.
        parts, lists_images = _open_parts(paths, split, options._replace(header=True))
    kinds: dict[str, Kinds] = {}
    for part in parts:
        merge_kinds(kinds, parts[0].locate(0), part.kinds, part.locate(0))

    is_chat = image_column and any(NESTED in kinds.get(name, ()) for name in _CONVERSATIONS)
    if is_chat and image_column == "image" and "image" not in kinds and "images" in kinds:
        image_column = "images"
    clips = {name: "video" for name in ("videos", "video") if is_chat and name in kinds}
    needs_images = image_root is not None and not is_chat
    images = _image_columns(parts, kinds, image_column, needs_images, lists_images) | clips
    column_of = {field: name for name, field in images.items() if field not in kinds}
    if isinstance(columns, IfPresent):
        columns = [name for name in columns if column_of.get(name, name) in kinds] or None
        fill = {name: value for name, value in (fill or {}).items() if name in kinds}
    wanted = kinds if columns is None else [columns] if isinstance(columns, str) else columns
    chosen, types, fill = [column_of.get(name, name) for name in wanted], types or {}, fill or {}
    odd = [name for name in images if is_chat and kinds[name].keys() & {MISSING, NULL, NESTED}]
    odd += [name for name in images if kinds[name].keys() >= {TEXT, NESTED}]
    fill = {name: [] for name in (*odd, *clips)} | dict(fill)
    lists = {images[n] for n in fill if n in images and (is_chat or isinstance(fill[n], list))}
    for name in (*chosen, *types, *fill):
        check_known(name, kinds, parts)
    if not chosen:
        raise ValueError(f"{name_of(parts)} has no columns to read.")
    fields: dict[str, ColumnType] = {}
    for name in chosen:
        field, kind = images.get(name, name), _wanted_type(name, types.get(name))
        if field != name and field in chosen:
            raise ValueError(
                f"{name!r} becomes the field {field!r}, and {name_of(parts)} has a column of that "
                "name too. Leave that one out with columns=[...]."
            )
        if name in images:
            _check_has_images(name, field, kinds[name], name in fill)
            kind = None if kinds[name].keys() & {BYTES, FILE, NESTED} or field in lists else str
        elif name.lower() in _TEXT_COLUMNS and not kinds[name].keys() & {TYPED, NESTED}:
            kind = kind or str
        fields[field] = decide(name, kinds[name], kind, fill.get(name, NO_FILL))
    files: dict[str, Kind | None] = {
        field: implied_kind(field) for name, field in images.items() if TENSOR not in kinds[name]
    }
    root = None if image_root is None else as_root(image_root)
    return Dataset(Table(parts, kinds, fields, files, root, image_suffix, choices, lists))


def _open_parts(
    paths: Locations | TableInMemory, split: str | None, options: TextOptions
) -> tuple[list[Part], bool]:
    """The parts that have rows, and whether they are the metadata of Hugging Face folders."""
    # These import Arrow, which programs without tables need not wait for.
    from anyloader._sources.tables.arrow_files import ArrowFiles, MemoryTable
    from anyloader._sources.tables.parquet import ParquetFiles
    from anyloader._sources.tables.text_files import TextFiles

    parts: list[Part] = []
    if type(paths).__module__.startswith("datasets."):
        raise TypeError("table() takes files and folders. Give a Hugging Face dataset to wrap().")
    if isinstance(paths, Mapping):
        raise TypeError("table() takes files and folders. Give a dict of columns to from_arrays().")
    if isinstance(paths, TableInMemory):
        if split is not None:
            raise ValueError("A table in memory has no splits. Choose its rows first.")
        parts, found = [MemoryTable(paths)], []
    elif not (found := [find_tables(each, split) for each in each_of(paths)]):
        raise ValueError("table was given no files.")
    locations = (location for each in found for location in each.locations)
    for kind, files in groupby(locations, lambda location: _format(location, options.format)):
        if kind in ("csv", "json"):
            parts.append(TextFiles(list(files), kind == "json", options))
        else:
            parts.append((ParquetFiles if kind == "parquet" else ArrowFiles)(list(files)))
    if not any(map(len, parts)):
        raise ValueError(f"{name_of(parts)} has no rows.")
    return [part for part in parts if len(part)], any(each.lists_images for each in found)


def _format(location: str, given: str | None) -> str:
    form, packing = endings(location)
    if packing and packing not in CODECS:
        raise ValueError(
            f"{location} is packed in a way that cannot be read. Unpack it. Text tables may end in "
            f"{', '.join(CODECS)}."
        )
    if (found := given or (FORMATS | {".txt": "csv"}).get(form)) is None:
        raise ValueError(
            f"{location} does not end in {', '.join(FORMATS)}. Say what it is, as with "
            'format="csv", "json" or "parquet". For a workbook, pass pandas.read_excel(path).'
        )
    return "json" if found == "jsonl" else found


def _image_columns(
    parts: list[Part], kinds: dict[str, Kinds], name: str | None, has_root: bool, are_listed: bool
) -> dict[str, str]:
    """The columns that are opened as images, and the field that each becomes."""
    if name is None:
        return {}
    images = {each: each for each in parts[0].image_columns}
    for each in kinds if are_listed else ():
        if f"_{each}".endswith(f"_{_FILE_NAME}"):
            (first,) = parts[0].row(0, [ColumnType(each)])
            if str(first).lower().endswith(IMAGE_EXTENSIONS):  # It may list sound or video instead.
                images[each] = each.removesuffix(_FILE_NAME)[:-1] or "image"
    alike = [name] if name in kinds else [each for each in kinds if each.lower() == name.lower()]
    if len(alike) == 1 and not (name == "image" and images.get(_FILE_NAME)):
        return {each: field for each, field in images.items() if field != "image"} | {
            alike[0]: "image"
        }
    if name != "image" or (has_root and not images):
        check_known(name, kinds, parts, " Say which holds the images with image_column=...")
    return images


def _check_has_images(name: str, field: str, kinds: Kinds, is_filled: bool) -> None:
    if MISSING in kinds and not is_filled:
        raise ValueError(
            f"{kinds[MISSING]}: there is no {name!r}, which other rows have. If some rows have no "
            f"image, pass fill={{{name!r}: None}}. {text_only_remedy(field)}"
        )


def _wanted_type(name: str, given: Any) -> type | None:
    if given is None or given in TYPES.values():
        return given
    if given not in TYPES:
        raise ValueError(f"types[{name!r}] must be one of {', '.join(TYPES)}, not {given!r}.")
    return TYPES[given]
