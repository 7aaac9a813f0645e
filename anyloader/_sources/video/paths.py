"""Where the videos and frames that a list names lie."""

import os

from anyloader._sources.file_names import unicode_forms
from anyloader._storage import is_remote, join, parent, resolve

Location = str | os.PathLike[str]


def root_for(location: str, root: Location | None) -> str:
    """The folder that the paths in a list start from: by default, the list's own."""
    return parent(location) if root is None else resolve(root)


def under(root: str, path: str) -> str:
    """The location of a path in a list, which may have been written on Windows or a Mac."""
    if is_remote(path):
        return resolve(path)
    places = [join(root, form) for form in unicode_forms(path.replace("\\", "/"))]
    return next(filter(os.path.exists, places), places[0]) if len(places) > 1 else places[0]
