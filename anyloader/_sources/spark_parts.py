"""The numbered parts that Spark writes, of which an interrupted copy leaves some out."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

from anyloader import _storage as storage
from anyloader._storage.locations import bare

# The number of the task that wrote the part, and the id of its job.
_PART = re.compile(r"part-(\d{5})-(.+)[-.]c\d{3}\..+")
_REMEDY = "To read only the parts that are there, pass them as a list, such as sorted(glob(...))."


def check_parts(given: str, locations: Iterable[str]) -> None:
    """Refuses the files that a folder or a glob gave if one of Spark's parts may be missing.

    Spark writes no file for a task with no rows, so a gap alone proves nothing. It is taken as
    Spark's own where each part has its checksum file beside it, and in a partition's folder such
    as `year=2020`, to which most tasks write nothing.
    """
    jobs: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for location in locations:
        folder, _, name = bare(location).rpartition("/")
        if location != given and (part := _PART.fullmatch(name)):
            jobs[folder, part[2]][int(part[1])] = location
    pattern = bare(given).rpartition("/")[2]
    for (folder, job), parts in jobs.items():
        first = parts[min(parts)]
        name = bare(first).rpartition("/")[2]
        listed = os.listdir(folder) if not storage.is_remote(first) else ()
        checked = {
            int(part[1])
            for each in listed
            if (part := _PART.fullmatch(each[1:])) and part[2] == job and each.endswith(".crc")
        }
        expected = checked
        if not checked >= parts.keys() and "=" not in folder.rpartition("/")[2]:
            expected = checked | {*range(max(parts))}
        for number in sorted(expected - parts.keys()):
            missing = f"part-{number:05}{name[10:]}"
            if fnmatchcase(name, pattern) and not fnmatchcase(missing, pattern):
                continue  # The glob leaves it out.
            if number in checked:
                problem = f"has the checksum of {missing}, but lacks that part. Finish copying it."
            else:
                problem = (
                    f"has Spark's {name}, but lacks part-{number:05}. Either that part had no "
                    "rows, or it was not copied."
                )
            raise FileNotFoundError(f"{folder} {problem} {_REMEDY}")
