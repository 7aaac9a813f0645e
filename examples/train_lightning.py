"""Train, resume and evaluate with Lightning's Trainer. --devices 2 starts two processes."""

from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from shapes_model import make_model, score
from shapes_task import BATCH, RATE, SAVE_EVERY, datasets, parser, summary

from anyloader.adapters.lightning import DataModule, gather, keep


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model, self.kept = make_model(), []

    def training_step(self, batch: dict) -> torch.Tensor:
        return score(self.model, batch)["loss"].mean()

    def test_step(self, batch: dict) -> None:
        self.kept.append(keep(batch, score(self.model, batch)))

    def on_test_epoch_end(self) -> None:
        self.print(summary(gather(self.kept)))
        self.kept.clear()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), RATE)


def main(folder: Path, steps: int, devices: int = 1) -> None:
    data, model = DataModule(datasets, global_batch_size=BATCH), Classifier()
    saver = ModelCheckpoint(folder, every_n_train_steps=SAVE_EVERY, save_last=True)
    trainer = L.Trainer(devices=devices, max_steps=steps, callbacks=saver, default_root_dir=folder)
    trainer.fit(model, data, ckpt_path="last")
    trainer.test(model, data)


if __name__ == "__main__":
    arguments = parser(__doc__)
    arguments.add_argument("--devices", type=int, default=1)
    main(**vars(arguments.parse_args()))
