"""What a file's name says about it."""

import unicodedata

IMAGE_EXTENSIONS = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff"),
    *(".ppm", ".pgm", ".pbm", ".pnm", ".avif", ".jp2", ".j2k", ".heic", ".heif", ".hif"),
)
VIDEO_EXTENSIONS = (
    *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".mts", ".m2ts", ".ts"),
    *(".flv", ".wmv", ".asf", ".ogv", ".3gp", ".3g2", ".mxf", ".gif", ".y4m", ".ivf"),
    *(".h264", ".h265", ".hevc"),
)


def is_hidden(name: str) -> bool:
    """Dot files, which include macOS `._` companions, and the folders that tools leave behind."""
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir", "lost+found")


def same_form(name: str) -> str:
    """One spelling for names that differ only in Unicode form, as after a copy from a Mac."""
    return unicodedata.normalize("NFC", name)


def unicode_forms(path: str) -> list[str]:
    """The spellings that a file may have on the disk, beginning with the one given."""
    return [*dict.fromkeys([path, same_form(path), unicodedata.normalize("NFD", path)])]
