from tests.helpers import encode, picture


def prepare(folder):
    (folder / "shaped").mkdir()
    for number, size in enumerate([(60, 40), (40, 60)] * 2):
        (folder / f"shaped/{number}.jpg").write_bytes(encode(picture(*size)))
