from tests.helpers import write_folder


def prepare(folder):
    write_folder(folder / "photos/train", ["ant", "bee", "cat"], 2)
    (folder / "pairs.csv").write_text(
        'id,file,caption,votes\n007,ant/000.jpg,"An ant, walking",3\n008,bee/000.jpg,NA,\n'
    )
