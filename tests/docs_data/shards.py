from tests.tars import write_shards


def prepare(folder):
    write_shards(folder / "shards", [10, 10, 3])
