"""A Lightning model that notes what it is given."""

import lightning as L
import torch

from anyloader.adapters.torch import gather, keep
from tests.jobs.common import RATE, initial_weights


class Model(L.LightningModule):
    def __init__(self, after_step=lambda model: None):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.from_numpy(initial_weights()))
        self.after_step = after_step
        self.seen, self.losses, self.kept, self.evaluations = [], [], [], []

    def forward(self, batch):
        return batch["image"].flatten(1) @ self.weights

    def training_step(self, batch):
        batches = batch if isinstance(batch, list) else [batch]
        self.seen.append(
            {name: torch.cat([b[name] for b in batches]) for name in ("index", "image")}
        )
        loss = torch.nn.functional.cross_entropy(self(batches[0]), batches[0]["label"])
        self.losses.append(loss.item())
        return loss

    def on_train_batch_end(self, *_):
        self.after_step(self)

    def validation_step(self, batch):
        self.kept.append(keep(batch, batch["index"]))

    def on_validation_epoch_end(self):
        self.evaluations.append(gather(self.kept, shard=self.trainer.world_size > 1).tolist())
        self.kept.clear()

    test_step, on_test_epoch_end = validation_step, on_validation_epoch_end

    def predict_step(self, batch):
        return batch["index"].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), RATE)


def trainer(**options):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    saves = any(isinstance(c, L.pytorch.callbacks.Checkpoint) for c in options.get("callbacks", ()))
    return L.Trainer(accelerator="cpu", enable_checkpointing=saves, **quiet, **options)


def saving(folder, **when):
    return L.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **when)
