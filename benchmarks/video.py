"""The Kinetics recipe on H.264 clips, against torchcodec and decord behind a torch DataLoader.

The clips are made from the given photos on the first run, which takes a minute or two more.
"""

import re
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import anyloader as al
from anyloader.recipes import kinetics
from benchmarks import harness, video_peers
from benchmarks.video_clips import make_clips

# For each size: how many clips, their height and width, and the batch size.
SIZES = {"340x256": (6, 256, 340, 4), "720p": (3, 720, 1280, 2)}
# Each name is a file of its own to the loaders, so that none can reuse what it has opened.
NAMES, PACKED_NAMES = 600, 18


def link_clips(clips: list[str], folder: Path) -> list[str]:
    """Many names for the clips, and the lists of a Kinetics folder."""
    folder.mkdir()
    files = [folder / f"{number}.mp4" for number in range(NAMES)]
    for number, file in enumerate(files):
        file.symlink_to(clips[number % len(clips)])
    for split in ("train", "test"):
        (folder / f"{split}.csv").write_text("".join(f"{file.name} 0\n" for file in files))
    return list(map(str, files))


def training(title: str, folder: Path, job: video_peers.Job, options: Any) -> None:
    train = kinetics(folder, rate=job.rate).train
    height, width = al.open_video(job.files[0]).size
    # A short side of 256 and short GOPs. Enough names that one seldom comes twice running.
    some = al.Dataset(train.source).subset(range(PACKED_NAMES))
    packed = al.pack(some, folder / "packed", max_side=-(-256 * width // height))
    ours = {}
    for label, data in {"": train, ", packed": packed.map(train._reader.pipeline)}.items():
        make = partial(al.wrap, data)
        ours |= harness.everywhere(make, label, batch_size=job.batch_size, num_workers=job.workers)
    readers = video_peers.torchcodec, video_peers.decord
    peers = {each.__name__: partial(video_peers.train, each, job) for each in readers}
    harness.compare(f"{title}, batches of {job.batch_size}", ours, peers, options)


def testing(title: str, folder: Path, job: video_peers.Job, options: Any) -> None:
    ours = {
        f"anyloader torch, batches of {size}": harness.through(
            "torch",
            lambda: kinetics(folder, rate=job.rate).test,
            batch_size=size,
            num_workers=job.workers,
            shuffle=False,
        )
        for size in (job.batch_size, 30)
    }
    peers = {
        "the original's way": partial(video_peers.test, video_peers.original, job, 1),
        "torchcodec, a decode per view": partial(video_peers.test, video_peers.torchcodec, job, 3),
        "torchcodec, one per video": partial(video_peers.test, video_peers.torchcodec, job, 30),
    }
    harness.compare(title, ours, peers, options)


def sources(title: str, folder: Path, job: video_peers.Job, options: Any) -> None:
    """A folder of class folders, and a table with a stretch and a caption, against a plain list."""
    names = [Path(file).name for file in job.files]
    for number, name in enumerate(names):
        (link := folder / f"classes/{number % 2}/{name}").parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(folder / name)
    rows = "".join(f"{name},0,0,10,A caption for {name}\n" for name in names)
    (folder / "table.csv").write_text(f"path,label,start,end,caption\n{rows}")
    pipeline = kinetics(folder, rate=job.rate).train._reader.pipeline

    def reading(name: str) -> harness.Contender:
        return harness.through(
            "NumPy",
            lambda: al.video_list(folder / name).map(pipeline),
            batch_size=job.batch_size,
            num_workers=job.workers,
        )

    ours = {"folder": reading("classes"), "table": reading("table.csv")}
    harness.compare(title, ours, {"plain list": reading("train.csv")}, options)


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("photos", help="an image folder to make the clips from")
    parser.add_argument("--jobs", default="", help="a pattern for the jobs to run, such as 720p")
    options = parser.parse_args()

    seconds = options.seconds
    with tempfile.TemporaryDirectory() as temporary:
        for size, (count, height, width, batch_size) in SIZES.items():
            jobs = {f"train 8x{r}, {size}": (training, r, batch_size) for r in (32, 8)}
            if height == 256:
                jobs[f"test 8x8, 10 views, 3 crops, {size}"] = testing, 8, 8
                jobs[f"sources 8x8, {size}"] = sources, 8, batch_size
            if not (titles := [title for title in jobs if re.search(options.jobs, title)]):
                continue
            folder = Path(temporary, size)
            files = link_clips(make_clips(options.photos, count, height, width), folder)
            options.seconds = seconds if height == 256 else 2 * seconds  # Few clips a second.
            for title in titles:
                run, rate, rows = jobs[title]
                run(title, folder, video_peers.Job(files, rate, rows, options.workers), options)


if __name__ == "__main__":
    main()
