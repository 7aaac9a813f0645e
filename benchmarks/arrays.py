"""Arrays in memory: shuffled CIFAR-sized rows, where the cost of a batch is nearly all overhead."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import anyloader as al
from benchmarks import harness


def columns(rows: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (rows, 32, 32, 3), np.uint8)
    return {"image": images, "label": rng.integers(0, 10, rows)}


def stock_torch(rows: int, batch_size: int, workers: int) -> Iterator[int]:
    import torch

    data = torch.utils.data.TensorDataset(*map(torch.from_numpy, columns(rows).values()))
    loader = torch.utils.data.DataLoader(
        data, batch_size, True, drop_last=True, num_workers=workers, persistent_workers=workers > 0
    )
    while True:
        yield from (len(labels) for _, labels in loader)


class Rows:
    def __init__(self, rows: int) -> None:
        self.images, self.labels = columns(rows).values()

    def __len__(self) -> int:
        return len(self.labels)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        return {"image": self.images[index], "label": self.labels[index]}


def stock_grain(rows: int, batch_size: int) -> Iterator[int]:
    """Without threads, as Grain advises for data in memory. Its batches stay NumPy arrays."""
    import grain

    data = grain.MapDataset.source(Rows(rows)).shuffle(seed=0).repeat().batch(batch_size)
    for batch in data.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)):
        yield len(batch["label"])


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--rows", type=int, default=50_000)
    parser.add_argument("--batch-size", type=int, default=256)
    parser.set_defaults(seconds=3)
    options = parser.parse_args()
    rows, size, workers = options.rows, options.batch_size, options.workers

    def data() -> al.Dataset:
        return al.from_arrays(columns(rows))

    ours = harness.everywhere(data, batch_size=size)
    peers = {
        "torch, no workers": partial(stock_torch, rows, size, 0),
        "torch, workers": partial(stock_torch, rows, size, workers),
        "Grain": partial(stock_grain, rows, size),
    }
    harness.compare(f"{rows} rows of 32x32x3 bytes, batches of {size}", ours, peers, options)


if __name__ == "__main__":
    main()
