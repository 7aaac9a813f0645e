"""Train torchvision's Mask R-CNN for a few steps, on generated shapes or on a COCO file."""

import argparse
import tempfile
from itertools import islice
from pathlib import Path

import torch
from annotated_shapes import write_shapes
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone

import anyloader as al
from anyloader import transforms as T
from anyloader.adapters.torch import DataLoader

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--coco", nargs=2, metavar=("ANNOTATIONS", "IMAGES"))
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--size", type=int, default=96, help="of an image's short side")
parser.add_argument("--workers", type=int)
arguments = parser.parse_args()
size = arguments.size

with tempfile.TemporaryDirectory() as scratch:
    files = arguments.coco or (write_shapes(Path(scratch)), Path(scratch, "images"))
    data = al.coco_detection(*files, masks=True, crowds=False).map(
        T.RandomPhotometricDistort(),
        T.RandomIoUCrop(),
        T.RandomShortestSize([size], max_size=2 * size),
        T.RandomHorizontalFlip(),
        T.Normalize(0, 1),  # Floats from 0 to 1, which the model normalises for itself.
        T.ChannelsFirst(),
        T.ListTargets(),
    )
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    backbone = resnet_fpn_backbone(backbone_name="resnet18", weights=None, trainable_layers=5)
    sizes = {"min_size": size, "max_size": 2 * size, "box_batch_size_per_image": 16}
    model = MaskRCNN(backbone, len(data.classes), **sizes).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    options = {"num_epochs": None, "num_workers": arguments.workers, "device": device}
    with DataLoader(data, batch_size=2, shuffle=True, **options) as loader:
        for step, batch in enumerate(islice(loader, arguments.steps)):
            loss = sum(model(batch["image"], batch["targets"]).values())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            print(f"Step {step}: loss {loss.item():.3f}")
