from tests.helpers import write_folder


def prepare(folder):
    write_folder(folder / "imagenet/train", ["ant", "bee", "cat"], 4)
    write_folder(folder / "imagenet/val", ["ant", "bee", "cat"], 1)
