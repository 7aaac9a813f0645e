"""One tar file's headers, read as samples: which members belong together, and where they lie.

`tarfile` takes many times as long for each header, and takes a file that was cut short for a
whole one.
"""

import re
import zlib
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

import numpy as np

from anyloader.sources.folder import is_hidden
from anyloader.storage import Stamp, open_file
from anyloader.storage.index import Index, Strings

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

_MAX_NAME_BYTES = 1 << 20
_MAX_EXTENSIONS = 1000
# Skipping this many bytes between two members is cheaper than a second read.
_GAP = 16384
_ZEROS = bytes(HEADER)
_FILE, _PAX, _LONG_NAME, _LONG_LINK, _HARD_LINK = b"0\x007", b"xX", *b"LK1"
_WITHOUT_DATA, _UNUSED = b"123456", b"3456gVD"
_METADATA = re.compile(r"__[^/]*__($|/)")
_COMPRESSED = {
    b"\x1f\x8b": "gunzip",
    b"BZh": "bunzip2",
    b"\xfd7zXZ": "unxz",
    b"\x28\xb5\x2f\xfd": "unzstd",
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


def scan_shard(location: str, version: Stamp, rule: KeyRule) -> Shard:
    """Group the members by key. They need not be next to each other: `tar` does not sort."""
    groups: list[tuple[str, dict[str, Member]]] = []
    by_key: dict[str, dict[str, Member]] = {}
    ignored = 0
    with open_file(location, version) as file:
        end = file.seek(0, 2)
        for name, member in _files(file, end, location):
            folder, slash, base = name.rpartition("/")
            stem, dot, extension = (
                base.partition(".") if rule == "first_dot" else base.rpartition(".")
            )
            if not dot or _is_clutter(name, folder, base):
                ignored += 1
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
        return _tabulate(location, groups, ignored, zlib.crc32(file.read(TAIL_BYTES)))


def _is_clutter(name: str, folder: str, base: str) -> bool:
    if base[0] == "." or base == "Thumbs.db" or (name[0] == "_" and _METADATA.match(name)):
        return True
    # Only the nearest folder may be a dot folder: whole datasets lie below ~/.cache.
    last = folder[folder.rfind("/") + 1 :]
    return "__MACOSX" in folder or (last not in ("", ".", "..") and is_hidden(last))


def _tabulate(
    location: str, groups: list[tuple[str, dict[str, Member]]], ignored: int, tail: int
) -> Shard:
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
    return Shard(
        np.array(samples, SAMPLE), np.array(members, MEMBER), keys, list(layouts), ignored, tail
    )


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
    seen: dict[bytes, Member | str] = {}
    pending: dict[bytes, bytes] = {}  # What extra headers have said about the next member.
    position, closed, name = 0, False, b""

    def damaged(problem: str) -> ValueError:
        place = f"after the member {_text(name)!r:.200}" if name else "before any member"
        return ValueError(
            f"{location}: {problem} at byte {min(position, end):,}, {place}. Download or write "
            "this shard again, or leave it out."
        )

    while position < end:
        file.seek(position)
        header = file.read(HEADER)
        if (header == _ZEROS and not pending) or (closed and not any(header)):
            # Go on: where tars were joined with `cat`, more members follow.
            position, closed = position + HEADER, True
            continue
        if (size := _size(header)) is None:
            if not position:
                raise _not_a_tar(location, header)
            raise damaged("the tar is cut short" if len(header) < HEADER else "a header is damaged")
        kind, closed = header[156], False
        if kind in _PAX or kind in (_LONG_NAME, _LONG_LINK):
            try:
                extra = _extra(kind, file, size)
            except ValueError:
                raise damaged("an extended header is damaged or cut short") from None
            if pending.keys() & extra.keys():
                raise damaged("two extended headers contradict each other")
            pending |= extra
        else:
            name = pending.get(b"path") or _name(header)
            size = 0 if kind in _WITHOUT_DATA else int(pending.get(b"size", size))
            if position + HEADER + size > end:
                raise ValueError(
                    f"{location}, member {_text(name)!r:.200}: the tar is cut short inside it. "
                    "Download or write this shard again, or leave it out."
                )
            if kind not in _UNUSED and not name.endswith(b"/"):
                seen[name] = member = _member(header, position, size, pending, seen)
                yield _text(name), member
            if pending:
                pending = {}
        position += HEADER + -(-size // HEADER) * HEADER
    if not closed:
        raise damaged("the tar is cut short: it has no end marker" if end else "the file is empty")


def _member(
    header: bytes,
    position: int,
    size: int,
    extra: dict[bytes, bytes],
    seen: dict[bytes, Member | str],
) -> Member | str:
    kind = header[156]
    if kind == _HARD_LINK:  # How tar stores a file that it has met under another name.
        target = extra.get(b"linkpath") or header[157:257].partition(b"\0")[0]
        return seen.get(target, "it links to no earlier member. Write the shard again")
    if kind not in _FILE or b"sparse" in extra:
        return (
            "it is a symbolic link or a sparse file. Write the shard again with "
            "tar --dereference, and without --sparse"
        )
    if size > MAX_MEMBER_BYTES:
        return f"its {size:,} bytes are over the limit of {MAX_MEMBER_BYTES:,}. Split it"
    return position + HEADER, size, zlib.crc32(header[:CHECKED])


def _size(header: bytes) -> int | None:
    """The size that a header gives, or None if it is no header."""
    if len(header) < HEADER:
        return None
    field, stored = header[124:136], header[148:156]
    try:
        expected = int(stored.partition(b"\0")[0], 8)
        octal = field.partition(b"\0")[0] or b"0"
        size = int.from_bytes(field[1:]) if field[0] == 0x80 else int(octal, 8)
    except ValueError:
        return None
    # The checksum adds up the bytes, with its own as spaces. So does Adler-32, and much faster.
    total = (zlib.adler32(header) & 0xFFFF) - 1 - sum(stored) + 8 * ord(" ")
    return size if size >= 0 and (total - expected) % 65521 == 0 else None


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    if header[345] and header[257:263] == b"ustar\0":
        return header[345:500].partition(b"\0")[0] + b"/" + name
    return name


def _extra(kind: int, file: BinaryIO, size: int) -> dict[bytes, bytes]:
    """What a GNU long name or a PAX header says, under PAX's keys."""
    if size > _MAX_NAME_BYTES or len(data := file.read(size)) < size:
        raise ValueError
    if kind not in _PAX:
        return {b"path" if kind == _LONG_NAME else b"linkpath": data.partition(b"\0")[0]}
    found, start = {}, 0
    while start < size and data[start]:  # Records of the form "<length> <key>=<value>\n".
        space = data.index(b" ", start)
        stop = start + int(data[start:space])
        if not space < stop <= size or data[stop - 1] != ord("\n"):
            raise ValueError
        key, _, value = data[space + 1 : stop - 1].partition(b"=")
        if key == b"size" and int(value) < 0:
            raise ValueError
        found[b"sparse" if key.startswith(b"GNU.sparse") else key] = value
        start = stop
    return found


def _text(name: bytes) -> str:
    return name.decode(errors="surrogateescape")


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
