"""Generated tar shards."""

import io
import os
import tarfile

from tests.helpers import encode, picture


def write_tar(path, members, format=tarfile.PAX_FORMAT, mode="w"):
    """`members` has a name or a TarInfo, and bytes or text, for each file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=format) as tar:
        for name, data in members.items() if isinstance(members, dict) else members:
            info = tarfile.TarInfo(name) if isinstance(name, str) else name
            data = data.encode() if isinstance(data, str) else data
            info.size = len(data)
            tar.addfile(info, io.BytesIO(data))
    os.utime(path, (1e9, 1e9))  # An index of files that were only just written is not cached.
    return path


def jpeg(seed):
    return encode(picture(24, 32, seed))


def write_shards(folder, counts, images=True, padding=0):
    """Sample n has the text "caption n" and the label n, and `padding` bytes in a .bin."""
    paths, start = [], 0
    for shard, count in enumerate(counts):
        members = {}
        for n in range(start, start + count):
            members |= {f"{n:06}.jpg": jpeg(n)} if images else {}
            members |= {f"{n:06}.txt": f"caption {n}", f"{n:06}.cls": str(n)}
            members |= {f"{n:06}.bin": n.to_bytes(4) * (padding // 4)} if padding else {}
        paths.append(write_tar(folder / f"{shard:03}.tar", members))
        start += count
    return paths


def everything(tars):
    """Each sample's key and the bytes of its members."""
    return [(tars.key(i), tars.members(i)) for i in range(len(tars))]


def labels(data):
    return [data[i]["label"] for i in range(len(data))]


class Trap:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)
