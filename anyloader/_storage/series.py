"""Numbered files, of which an interrupted download or copy leaves some out."""

import re
from collections import defaultdict
from collections.abc import Sequence
from fnmatch import fnmatchcase
from itertools import islice

from anyloader._storage.locations import bare

_OF_TOTAL = re.compile(r"(.*?)(?<!\d)(\d{1,9})([-_]of[-_](\d{1,7}))(?!\d)(.*)", re.DOTALL)
_LAST_NUMBER = re.compile(r"(.*?)(?<!\d)(\d{1,9})([^\d.]*)()((?:\.[a-zA-Z]\w*)*)", re.DOTALL)
_DATE = re.compile(r"(?<!\d)(19|20)\d\d[-_.][01]\d([-_.][0-3]\d)?\D*$")
_SHOWN = 5


def check_series(given: str, found: Sequence[str]) -> None:
    """Refuse the files that a folder or a glob gave if one of a numbered series is missing.

    Names such as `train-00001-of-00003` say how many there are. In a plain series such as
    `00000.tar`, `00001.tar`, only a gap can be seen. What the glob itself leaves out is no gap.

    Args:
        given: The folder or the glob.
        found: Its files.
    """
    if list(found) == [given]:
        return
    groups: dict[tuple[str, ...], dict[int, re.Match[str]]] = defaultdict(dict)
    for location in found:
        folder, _, name = bare(location).rpartition("/")
        parts = _OF_TOTAL.fullmatch(name)
        if parts or (not _DATE.search(name) and (parts := _LAST_NUMBER.fullmatch(name))):
            groups[folder, parts[1], parts[3]][int(parts[2])] = parts
    pattern = bare(given).rpartition("/")[2]
    for (folder, before, after), present in groups.items():
        first = present[min(present)]
        absent = (n for n in _expected(present) if n not in present)
        names = (f"{before}{n:0{len(first[2])}}{after}{first[5]}" for n in absent)
        if fnmatchcase(first[0], pattern):
            names = (name for name in names if fnmatchcase(name, pattern))
        if missing := list(islice(names, _SHOWN + 1)):
            listed = ", ".join(missing[:_SHOWN]) + (" and more" if missing[_SHOWN:] else "")
            raise FileNotFoundError(
                f"{folder} has numbered files such as {first[0]}, but lacks {listed}. Finish "
                "downloading or copying them. To read only those that are there, pass them as a "
                "list, such as sorted(glob.glob(...))."
            )


def _expected(present: dict[int, re.Match[str]]) -> range:
    lowest, highest = min(present), max(present)
    if total := present[lowest][4]:
        start = int(highest == int(total))  # Some writers count from 1.
        return range(start, start + int(total))
    # A counter starts at 0 or 1, or is padded with zeros, and leaves few numbers out. Years, ids
    # and the offsets of first rows do not look like that.
    is_dense = 2 * len(present) > highest - lowest
    has_steps_of_one = any(n + 1 in present for n in present)
    is_padded = present[lowest][2].startswith("0")
    is_counter = (is_dense or has_steps_of_one) if lowest <= 1 else (is_padded and is_dense)
    return range(lowest, min(highest, lowest + 10**6)) if is_counter else range(0)
