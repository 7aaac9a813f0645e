"""What a file's name says about it."""

import os
import unicodedata

from anyloader._storage.locations import bare

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k", ".heic", ".heif", ".hif"),
)
VIDEO_EXTENSIONS = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts"),
    *(".flv", ".wmv", ".asf", ".ogv", ".3gp", ".3g2", ".mxf", ".gif", ".y4m", ".ivf"),
    *(".h264", ".h265", ".hevc"),
)
CODECS = {
    **dict.fromkeys((".gz", ".gzip"), "gzip"),
    **dict.fromkeys((".zst", ".zstd"), "zstd"),
    ".bz2": "bz2",
    ".xz": "xz",
    ".lz4": "lz4",
}
# Tables that are packed in these ways cannot be read, and must not be passed over either.
OTHER_PACKING = (".zip", ".7z", ".rar", ".snappy", ".deflate", ".lzo", ".br", ".z")


def endings(location: str) -> tuple[str, str]:
    """The endings for a file's format and its compression, as (".csv", ".gz") or (".csv", "")."""
    stem, last = os.path.splitext(bare(location).lower())
    is_packed = last in CODECS or last in OTHER_PACKING
    return (os.path.splitext(stem)[1], last) if is_packed else (last, "")


def is_hidden(name: str) -> bool:
    """Dot files, which include macOS `._` companions, and the folders that tools leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "lost+found")


def same_form(name: str) -> str:
    """One spelling for names that differ only in Unicode form, as after a copy from a Mac."""
    return unicodedata.normalize("NFC", name)


def unicode_forms(path: str) -> list[str]:
    """The spellings that a file may have on the disk, beginning with the one given."""
    return [*dict.fromkeys([path, same_form(path), unicodedata.normalize("NFD", path)])]
