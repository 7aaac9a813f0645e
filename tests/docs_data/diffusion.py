from tests.helpers import encode, picture


def prepare(folder):
    (folder := folder / "captioned").mkdir()
    for number, shape in enumerate([(40, 60), (50, 50)] * 2):
        (folder / f"{number}.jpg").write_bytes(encode(picture(*shape)))
        (folder / f"{number}.txt").write_text("a dog")
