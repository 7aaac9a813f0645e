from tests.video_helpers import write_ava, write_kinetics, write_something


def prepare(folder):
    write_kinetics(folder / "kinetics", videos=2, train=7)
    (folder / "kinetics/events.csv").write_text(
        "path,action,start,end,caption\n"
        'clips/clip 0.mp4,wave,0,0.5,"A hand goes up, twice"\n'
        "clips/clip 0.mp4,sit,1,1.2,Someone sits down\n"
    )
    write_something(folder / "ssv2", videos=2)
    write_ava(folder / "ava")
