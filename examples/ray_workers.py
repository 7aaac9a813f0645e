"""Train on an image folder while workers on a Ray cluster make the batches.

    python examples/ray_workers.py photos
    torchrun --nproc-per-node 8 examples/ray_workers.py photos --address head:6379 --workers 32

Without an address, or RAY_ADDRESS, it starts a cluster on this machine.
"""

import argparse

import torch
from torch import distributed, nn

import anyloader as al
from anyloader import transforms as T
from anyloader.adapters.torch import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", help="has a subfolder for each class, and is seen by every node")
parser.add_argument("--address", help="of the Ray cluster")
parser.add_argument("--workers", type=int, default=2, help="for each rank")
parser.add_argument("--epochs", type=int, default=3)
options = parser.parse_args()

data = al.image_folder(options.folder).map(
    T.RandomResizedCrop(64),
    T.RandomHorizontalFlip(),
    T.Normalize(T.IMAGENET_MEAN, T.IMAGENET_STD),  # Finished here, so only bytes travel.
    T.ChannelsFirst(),
)
model: nn.Module = nn.Sequential(
    nn.Conv2d(3, 16, 5, stride=4),
    nn.ReLU(),
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(16, len(data.classes)),
)
rank = 0
if distributed.is_torchelastic_launched():
    distributed.init_process_group("gloo")
    model, rank = nn.parallel.DistributedDataParallel(model), distributed.get_rank()
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

workers = al.RayWorkers(options.workers, address=options.address)
with DataLoader(data, batch_size=16, shuffle=True, workers=workers) as loader:
    for epoch in range(options.epochs):
        images = 0
        for batch in loader:
            loss = nn.functional.cross_entropy(model(batch["image"]), batch["label"])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            images += len(batch["label"])
        print(f"Rank {rank}, epoch {epoch}: {images} images, loss {loss.item():.3f} ")
if distributed.is_initialized():
    distributed.destroy_process_group()
