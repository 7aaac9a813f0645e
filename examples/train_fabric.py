"""Train, resume and evaluate with Lightning Fabric. --devices 2 starts two processes."""

from pathlib import Path

import lightning as L
import torch
from shapes_model import make_model, score
from shapes_task import BATCH, RATE, SAVE_EVERY, datasets, parser, summary

from anyloader.adapters.torch import DataLoader, gather


def main(folder: Path, steps: int, devices: int = 1) -> None:
    fabric = L.Fabric(devices=devices)
    fabric.launch()
    data, model = datasets(), make_model()
    model, optimizer = fabric.setup(model, torch.optim.Adam(model.parameters(), RATE))
    loader, test = fabric.setup_dataloaders(
        DataLoader(data["train"], global_batch_size=BATCH, shuffle=True, num_epochs=None),
        DataLoader(data["test"], global_batch_size=BATCH),
    )
    state = {"model": model, "optimizer": optimizer, "loader": loader, "step": 0}
    if (file := folder / "last.ckpt").exists():
        fabric.load(file, state)

    for step, batch in zip(range(state["step"] + 1, steps + 1), loader, strict=False):
        optimizer.zero_grad()
        fabric.backward(score(model, batch)["loss"].mean())
        optimizer.step()
        if step % SAVE_EVERY == 0:
            fabric.save(file, state | {"step": step})

    with torch.no_grad():
        fabric.print(summary(gather((batch, score(model, batch)) for batch in test)))


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--devices", type=int, default=1)
    main(**vars(arguments.parse_args()))
