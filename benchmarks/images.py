"""The main job on an image folder: shuffle, RandomResizedCrop(224), flip, normalise."""

from functools import partial

import anyloader as al
from anyloader import transforms as T
from benchmarks import harness, image_peers


def main_job(data: al.Dataset, uint8: bool = False) -> al.Dataset:
    normalize = [] if uint8 else [T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD)]
    return data.map(
        T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *normalize, T.ChannelsFirst()
    )


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("folder", help="an image folder of JPEG files")
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--uint8", action="store_true", help="leave out the normalisation")
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    options = parser.parse_args()

    source = al.image_folder(options.folder).source
    files, labels = [source.locate(i) for i in range(len(source))], source.labels.tolist()
    job = image_peers.Job(
        files, labels, options.batch_size, options.workers, options.uint8, options.device
    )
    peers = {
        "torch, Pillow, torchvision": partial(image_peers.stock_torch, job),
        "torch, decode_image, v2": partial(image_peers.tuned_torchvision, job),
    }
    if options.device == "cpu":
        peers |= {
            "SPDL, OpenCV": partial(image_peers.spdl, job),
            "Grain threads, OpenCV": partial(image_peers.grain, job, processes=False),
            "Grain processes, OpenCV": partial(image_peers.grain, job, processes=True),
            "DALI (CPU)": partial(image_peers.dali, job),
        }
    ours = harness.everywhere(
        lambda: main_job(al.image_folder(options.folder), options.uint8),
        batch_size=options.batch_size,
        num_workers=options.workers,
        device=options.device,
    )
    dtype = "uint8" if options.uint8 else "float32"
    title = f"{len(files)} images, {dtype} batches of {options.batch_size} on {options.device}"
    harness.compare(title, ours, peers, options)


if __name__ == "__main__":
    main()
