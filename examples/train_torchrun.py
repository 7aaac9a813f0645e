"""Train, resume and evaluate in plain PyTorch. Start it with python or with torchrun."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from shapes_model import make_model, score
from shapes_task import BATCH, RATE, SAVE_EVERY, datasets, parser, summary

from anyloader.adapters.torch import DataLoader, gather


def main(folder: Path, steps: int) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    data, model = datasets(), make_model().to(device)
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    loader = DataLoader(
        data["train"], global_batch_size=BATCH, shuffle=True, num_epochs=None, device=device
    )
    parts, done = {"model": model, "optimizer": optimizer, "loader": loader}, 0
    folder.mkdir(parents=True, exist_ok=True)
    if (file := folder / "last.pt").exists():
        saved = torch.load(file, map_location="cpu")
        done = saved["step"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    is_first = not dist.is_initialized() or dist.get_rank() == 0
    trained = torch.nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    for step, batch in zip(range(done + 1, steps + 1), loader, strict=False):
        optimizer.zero_grad()
        score(trained, batch)["loss"].mean().backward()
        optimizer.step()
        if step % SAVE_EVERY == 0 and is_first:  # The loader's state is the same on every rank.
            saved = {name: part.state_dict() for name, part in parts.items()}
            torch.save({"step": step, **saved}, folder / "next.pt")
            (folder / "next.pt").replace(file)

    with torch.no_grad():
        test = DataLoader(data["test"], global_batch_size=BATCH, device=device)
        found = gather((batch, score(model, batch)) for batch in test)
    if is_first:
        print(summary(found))


if __name__ == "__main__":
    if dist.is_torchelastic_launched():
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
        dist.init_process_group("nccl" if torch.cuda.is_available() else "gloo")
    main(**vars(parser(__doc__).parse_args()))
    if dist.is_initialized():
        dist.destroy_process_group()
