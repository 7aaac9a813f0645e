"""How readers deal with a worker's own copy of the data, on another machine than the trainer's."""

import os


class Witness:
    """Compares a worker's files with the trainer's. On its own machine there is no need."""

    def note_read(self, path: str) -> None:
        """Called with each data file that is needed, even if it turns out to be missing."""

    def note_cache(self, folder: str) -> None:
        """Called before reading from a cache, whose files may differ between machines."""

    def is_faithful(self, path: str, status: os.stat_result, version: tuple[int, ...]) -> bool:
        """Whether a file with another date or inode is still a true copy of what was opened.

        `version` begins with the date of the trainer's file at that time, and ends with its size.
        """
        return False


witness = Witness()  # A worker on Ray replaces it.
