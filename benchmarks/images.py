"""The main job on an image folder: shuffle, RandomResizedCrop(224), flip, normalise.

It is read in place, through a cache, packed and packed raw, beside every peer that is installed.
The raw pack of 256 px squares holds what TurboLoader's raw file does.
"""

import re
import tempfile
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import anyloader as al
from anyloader import transforms as T
from benchmarks import harness, image_peers


def main_job(data: al.Dataset, uint8: bool = False, size: int = 224) -> al.Dataset:
    normalize = [] if uint8 else [T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD)]
    return data.map(
        T.RandomResizedCrop(size), T.RandomHorizontalFlip(), *normalize, T.ChannelsFirst()
    )


def after_an_epoch(cached: al.Dataset) -> al.Dataset:
    for _ in al.Loader(cached.select("label"), 64):
        pass
    return cached


def turboloaders(job: image_peers.Job, tar: Path, options: Any) -> dict[str, harness.Contender]:
    """Its antialiased mode is the one that does the same work as the other loaders."""
    peers = {
        "TurboLoader, antialiased": partial(image_peers.turboloader, job, str(tar), antialias=True),
        "TurboLoader, not antialiased": partial(image_peers.turboloader, job, str(tar)),
    }
    if harness.is_chosen(peers, options):
        image_peers.write_tar(job, str(tar))
    return peers


def peers_for(job: image_peers.Job, scratch: Path, options: Any) -> dict[str, harness.Contender]:
    peers = {
        "torch, Pillow, torchvision": partial(image_peers.stock_torch, job),
        "torch, decode_image, v2": partial(image_peers.tuned_torchvision, job),
    }
    if job.device != "cpu":
        return peers | {"DALI (GPU)": partial(image_peers.dali, job)}
    peers |= {
        "SPDL, OpenCV": partial(image_peers.spdl, job),
        "Grain threads, OpenCV": partial(image_peers.grain, job, processes=False),
        "Grain processes, OpenCV": partial(image_peers.grain, job, processes=True),
        "DALI (CPU)": partial(image_peers.dali, job),
    }
    for name, mode in (("FFCV, JPEG (lossy)", "jpg"), ("FFCV, raw", "raw")):
        path = str(scratch / f"{mode}.beton")
        peers[name] = partial(image_peers.ffcv, job, path)
        if harness.is_chosen([name], options):
            with suppress(ImportError):  # Reported when it is to run.
                harness.isolated(partial(image_peers.write_ffcv, job, path, mode))
    if job.uint8:
        return peers
    tar, raw, name = scratch / "files.tar", str(scratch / "raw.tbl"), "TurboLoader, 256 px raw"
    peers |= turboloaders(job, tar, options) | {name: partial(image_peers.turboloader, job, raw)}
    if harness.is_chosen([name], options):
        if not tar.exists():
            image_peers.write_tar(job, str(tar))
        with suppress(ImportError):
            harness.isolated(partial(image_peers.write_tbl, job, str(tar), raw))
    return peers


def draw(medians: dict[str, float], path: str) -> None:
    from matplotlib import pyplot, rcParams

    rcParams["svg.fonttype"] = "none"
    shown = {n: m for n, m in medians.items() if not re.match("anyloader (NumPy|Grain)", n)}
    raw = [name for name in shown if name.endswith("raw")]
    groups = {"From JPEGs": [name for name in shown if name not in raw], "From raw pixels": raw}
    heights = [len(names) + 0.5 for names in groups.values()]
    figure, panels = pyplot.subplots(2, figsize=(7, 5.6), height_ratios=heights, layout="tight")
    for panel, (title, names) in zip(panels, groups.items(), strict=True):
        names.sort(key=shown.__getitem__)
        colours = ["#1f6feb" if name.startswith("anyloader") else "#9aa4af" for name in names]
        bars = panel.barh(names, [shown[name] for name in names], color=colours)
        panel.bar_label(bars, fmt="{:,.0f}", padding=3)
        panel.set_title(f"{title}, images a second", loc="left")
        panel.set(xticks=[], xmargin=0.1, frame_on=False)
    figure.savefig(path, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("folder", help="an image folder of JPEG files")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--uint8", action="store_true", help="leave out the normalisation")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--chart", metavar="FILE.svg", help="also draw the medians")
    options = parser.parse_args()

    folder = al.image_folder(options.folder)
    files = [folder.source.locate(i) for i in range(len(folder))]
    settings = {"batch_size": options.batch_size, "device": options.device}
    job = image_peers.Job(
        files,
        folder.source.labels.tolist(),
        workers=options.workers,
        uint8=options.uint8,
        **settings,
    )
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        squares = folder.map(T.Resize((image_peers.RESIZED,) * 2))
        forms = {
            "": lambda: folder,
            ", cached": lambda: after_an_epoch(folder.cache(scratch / "cache")),
            ", packed": lambda: al.pack(folder, scratch / "packed"),
            ", raw": lambda: al.pack(folder, scratch / "raw", raw=True),
            ", 256 px raw": lambda: al.pack(squares, scratch / "squares", raw=True),
        }
        title = (
            f"{len(files)} images, {'uint8' if options.uint8 else 'float32'} batches of "
            f"{options.batch_size} on {options.device}."
        )
        settings["num_workers"] = options.workers
        ours = {}
        for label, prepare in forms.items():
            if not harness.is_chosen(harness.everywhere(prepare, label, **settings), options):
                continue
            data = prepare()
            ours |= harness.everywhere(partial(main_job, data, options.uint8), label, **settings)
            if label == ", packed":
                growth = data.source.nbytes / sum(Path(file).stat().st_size for file in files)
                title += f" The pack is {growth:.3f}x their size."
        medians = harness.compare(title, ours, peers_for(job, scratch, options), options)
    if options.chart:
        draw(medians, options.chart)


if __name__ == "__main__":
    main()
