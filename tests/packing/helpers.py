"""Shorthands for the tests of packing."""

import anyloader as al


def pack(data, dest, **options):
    return al.pack(data, dest, **{"workers": 0, **options})


def size(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def files(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
