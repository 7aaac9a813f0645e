from tests.helpers import write_folder


def prepare(folder):
    write_folder(folder / "photos/train", ["ant", "bee", "cat"], 2)
    write_folder(folder / "photos/val", ["bee", "cat"], 2)
