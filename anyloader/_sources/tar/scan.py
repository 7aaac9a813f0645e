"""One tar file's headers, read as samples: which members belong together, and where they lie."""

import re
import tarfile
import zlib
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple, cast

import numpy as np

from anyloader._core.errors import PipelineError
from anyloader._sources.file_names import is_hidden
from anyloader._sources.tar.quick_tarfile import TarFile
from anyloader._storage import Stamp, open_file
from anyloader._storage.index import Index, Strings

KeyRule = Literal["first_dot", "last_dot"]

HEADER = 512
# A header's name, mode, owner and size: what a read compares with the index.
CHECKED = 136
MEMBER = np.dtype([("offset", "<u8"), ("size", "<u4"), ("check", "<u4")])
# `first` is a row of the members. `layout` stands for their extensions, in order. `span` counts
# the bytes from their first header to their end, and is 0 if they do not lie together.
SAMPLE = np.dtype([("first", "<u8"), ("layout", "<u4"), ("span", "<u4")])
# More than the zeros that end a tar, so that some of its last member is among them.
TAIL_BYTES = 12288
MAX_MEMBER_BYTES = (1 << 32) - 1
MAX_LAYOUTS = 10_000

_MAX_HEADER_BYTES = 1 << 20  # Of a long name or a PAX header.
_MAX_PADDING = 4 << 20  # Zeros after the last member. Tar writes about 10 KiB.
_MAX_EXTENSIONS = 1000
# Skipping this many bytes between two members is cheaper than a second read.
_GAP = 16384
_NOT_FILES = (tarfile.DIRTYPE, tarfile.CHRTYPE, tarfile.BLKTYPE, tarfile.FIFOTYPE, b"V", b"D")
_AGAIN = "Download or write this shard again, or leave it out."
_METADATA = re.compile(r"__[^/]*__($|/)")
_DOCUMENT = re.compile(r"(?i)readme|licen[cs]e|copying|notice|changelog|version|\w*sums|_success")
_COMPRESSED = {
    b"\x1f\x8b": "gunzip",
    b"BZh": "bunzip2",
    b"\xfd7zXZ": "unxz",
    b"\x28\xb5\x2f\xfd": "unzstd",
    b"\x1f\x9d": "uncompress",
    b"PK\x03\x04": "unzip",
    b"\x04\x22\x4d\x18": "unlz4",
}

Member = tuple[int, int, int]  # A row of MEMBER.


class Shard(NamedTuple):
    """The index of one tar file. Its members and layouts are numbered from 0."""

    samples: np.ndarray
    members: np.ndarray
    keys: Strings
    layouts: list[tuple[str, ...]]
    ignored: int  # Files that are not data, such as macOS companions.
    tail: int  # The CRC-32 of the last TAIL_BYTES, to know a copy by.
    unnamed: str  # The first file that may be data but has no extension, or "".


def scan_shard(location: str, version: Stamp, rule: KeyRule) -> Shard:
    """The index of the tar file at `location`."""
    with open_file(location, version) as file:
        return scan_file(file, location, rule)


def scan_file(file: BinaryIO, location: str, rule: KeyRule) -> Shard:
    """Group the members by key. They need not be next to each other: `tar` does not sort."""
    groups: list[tuple[str, dict[str, Member]]] = []
    by_key: dict[str, dict[str, Member]] = {}
    ignored, unnamed = 0, ""
    end = file.seek(0, 2)
    for name, member in _files(file, end, location):
        folder, slash, base = name.rpartition("/")
        stem, dot, extension = base.partition(".") if rule == "first_dot" else base.rpartition(".")
        if (is_clutter := _is_clutter(name, folder, base)) or not dot:
            ignored += 1
            if not (unnamed or is_clutter or _DOCUMENT.fullmatch(base)):
                unnamed = name
            continue
        if isinstance(member, str):
            raise ValueError(f"{location}, member {name!r}: {member}.")
        key, extension = folder + slash + stem, extension.lower()
        group = by_key.get(key)
        if group is not None and extension in group and group is groups[-1][1]:
            raise ValueError(
                f"{location}, member {name!r}: the sample {key!r} already has a "
                f"{extension!r}. Give each sample its own key, and write the shard again."
            )
        if group is None or extension in group:  # A key may come again for another sample.
            groups.append((key, group := {}))
            by_key[key] = group
        group[extension] = member
    file.seek(max(end - TAIL_BYTES, 0))
    return Shard(*_tabulate(location, groups), ignored, zlib.crc32(file.read()), unnamed)


def _is_clutter(name: str, folder: str, base: str) -> bool:
    if base[:1] in ("", ".") or base == "Thumbs.db" or (name[0] == "_" and _METADATA.match(name)):
        return True
    # Only the nearest folder may be a dot folder: whole datasets lie below ~/.cache.
    last = folder[folder.rfind("/") + 1 :]
    return "__MACOSX" in folder or (last not in ("", ".", "..") and is_hidden(last))


def _tabulate(
    location: str, groups: list[tuple[str, dict[str, Member]]]
) -> tuple[np.ndarray, np.ndarray, Strings, list[tuple[str, ...]]]:
    layouts: dict[tuple[str, ...], int] = {}
    samples = []
    members: list[Member] = []
    for key, group in groups:
        layout = layouts.setdefault(tuple(group), len(layouts))
        if len(layouts) > MAX_LAYOUTS or len(group) > _MAX_EXTENSIONS:
            raise too_many_extensions(f"{location}, member '{key}.{next(reversed(group))}'")
        rows = list(group.values())
        samples.append((len(members), layout, _span(rows)))
        members += rows
    keys = Strings(Index(Strings.pack("keys", (key for key, _ in groups))), "keys")
    return np.array(samples, SAMPLE), np.array(members, MEMBER), keys, list(layouts)


def too_many_extensions(where: str) -> ValueError:
    return ValueError(
        f"{where}: the members have too many different extensions. A name is split into key and "
        'extension at its first dot. If the keys hold dots, pass key="last_dot".'
    )


def _span(members: list[Member]) -> int:
    start = end = members[0][0] - HEADER
    for offset, size, _ in members:
        if not HEADER <= offset - end <= _GAP:
            return 0
        end = offset + size
    return end - start if end - start < 1 << 28 else 0


def _files(file: BinaryIO, end: int, location: str) -> Iterator[tuple[str, Member | str]]:
    """Each file's name, and where its bytes lie or else why they cannot be read."""
    seen: dict[str, Member | str] = {}
    for info in _headers(file, end, location):
        if info.type in _NOT_FILES or info.name.endswith("/"):
            continue
        file.seek(info.offset_data - HEADER)
        header, name = file.read(HEADER), info.name
        if header[257:265] == tarfile.GNU_MAGIC and (date := header[345:357].strip(b"\0")):
            # `tar --incremental` keeps dates here, which tarfile takes for a folder's name.
            name = name.removeprefix(f"{date.decode(errors='replace')}/")
        member: Member | str = info.offset_data, info.size, zlib.crc32(header[:CHECKED])
        if info.islnk():  # How tar stores a file that it has met under another name.
            member = seen.get(info.linkname, "it links to no earlier member. Write the shard again")
        elif not info.isreg() or info.issparse():
            member = (
                "it is a symbolic link or a sparse file. Write the shard again with "
                "tar --dereference, and without --sparse"
            )
        elif info.size > MAX_MEMBER_BYTES:
            member = f"its {info.size:,} bytes are over the limit of {MAX_MEMBER_BYTES:,}. Split it"
        seen[name] = member
        yield name, member


def _headers(file: BinaryIO, end: int, location: str) -> Iterator[tarfile.TarInfo]:
    """The members of a tar, or of several that were joined with `cat`.

    `tarfile` stops quietly at a damaged header or an early end, so this looks for the end marker.
    """
    position, name = 0, ""

    def damaged(problem: str) -> ValueError:
        place = f"after the member {name!r:.200}" if name else "before any member"
        return ValueError(
            f"{location}: {problem} at byte {min(position, end):,}, {place}. {_AGAIN}"
        )

    if not end:
        raise damaged("the file is empty")
    while position < end:
        file.seek(position)
        try:
            tar = TarFile(fileobj=cast(BinaryIO, _SmallReads(file)), encoding="utf-8")
            while (info := tar.next()) and info.size >= 0:
                tar.members.clear()  # type: ignore[attr-defined]
                name, position = info.name, tar.offset
                if position > end:
                    break
                yield info
        except PipelineError:
            raise
        except OverflowError as error:
            raise damaged(str(error)) from None
        except (tarfile.ReadError, ValueError, RecursionError):
            pass  # What lies at `position` is then no end marker.
        if position > end:
            raise ValueError(
                f"{location}, member {name!r:.200}: the tar is cut short inside it. {_AGAIN}"
            )
        file.seek(position)
        if (block := file.read(HEADER)) != bytes(HEADER):
            if not position:
                raise _not_a_tar(location, block)
            cut = len(block) < HEADER
            raise damaged(
                "the tar is cut short, with no end marker," if cut else "a header is damaged"
            )
        zeros = HEADER
        while (block := file.read(HEADER)) and not block.strip(b"\0"):
            if (zeros := zeros + HEADER) > _MAX_PADDING:
                raise damaged("there is a stretch of zeros, as an unfinished download leaves,")
        position = position + zeros if block else end


class _SmallReads:
    """A file for `tarfile`, which would read as many bytes as a damaged header asks for."""

    def __init__(self, file: BinaryIO) -> None:
        self._read, self.seek, self.tell = file.read, file.seek, file.tell

    def read(self, size: int) -> bytes:
        if not 0 <= size <= _MAX_HEADER_BYTES:
            raise OverflowError(f"a header is damaged or over the limit of {_MAX_HEADER_BYTES:,}")
        return self._read(size)


def _not_a_tar(location: str, start: bytes) -> ValueError:
    for magic, program in _COMPRESSED.items():
        if start.startswith(magic):
            return ValueError(
                f"{location} is compressed, so its samples cannot be read one by one. Decompress "
                f"it with {program}, which leaves a plain tar. Images gain little from compression."
            )
    return ValueError(
        f"{location} is not a tar file: it starts {start[:24]!r}. Download or write it again, or "
        "leave it out."
    )
