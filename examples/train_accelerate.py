"""Train, resume and evaluate with Accelerate. Start it with python or with a launcher."""

from pathlib import Path

import torch
from accelerate import Accelerator
from shapes_model import make_model, score
from shapes_task import BATCH, RATE, SAVE_EVERY, datasets, parser, summary

from anyloader.adapters.torch import DataLoader, gather


def main(folder: Path, steps: int) -> None:
    accelerator, data, model = Accelerator(), datasets(), make_model()
    model, optimizer, loader, test = accelerator.prepare(
        model,
        torch.optim.Adam(model.parameters(), RATE),
        DataLoader(data["train"], global_batch_size=BATCH, shuffle=True, num_epochs=None),
        DataLoader(data["test"], global_batch_size=BATCH),
    )
    if done := max((int(each.name[5:]) for each in folder.glob("step_*")), default=0):
        accelerator.load_state(folder / f"step_{done}")  # With the loaders: nothing to skip.

    for step, batch in zip(range(done + 1, steps + 1), loader, strict=False):
        optimizer.zero_grad()
        accelerator.backward(score(model, batch)["loss"].mean())
        optimizer.step()
        if step % SAVE_EVERY == 0:
            accelerator.save_state(folder / f"step_{step}")

    with torch.no_grad():
        accelerator.print(summary(gather((batch, score(model, batch)) for batch in test)))
    accelerator.end_training()


if __name__ == "__main__":
    main(**vars(parser(__doc__).parse_args()))
