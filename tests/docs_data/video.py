from tests.video_helpers import write_ava, write_kinetics, write_something


def prepare(folder):
    write_kinetics(folder / "kinetics", videos=2, train=7)
    write_something(folder / "ssv2", videos=2)
    write_ava(folder / "ava")
