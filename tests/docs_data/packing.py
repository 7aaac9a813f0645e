from tests.helpers import write_folder


def prepare(folder):
    write_folder(folder / "photos", ["ant", "bee", "cat"], 4)
