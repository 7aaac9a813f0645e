"""A model for the Hugging Face Trainer that notes what it is given."""

import numpy as np
import torch
from transformers import TrainerCallback, TrainingArguments, default_data_collator

from anyloader.adapters.transformers import Trainer
from tests.jobs.common import RATE, initial_weights, samples

__all__ = ["default_data_collator"]

SAMPLES, EPOCHS, SEED = 36, 3, 5  # 9 batches of 4 in an epoch, and 5 steps of two batches or one.
SAVED_AT, KILLED_AT = 7, 9
RESUMED = [(1, 1), (2, 2), (2, 1)]  # The numbers of processes before and after.
EVALUATED = [1, 10, 16, 21]  # Sizes of datasets.


def data(count):
    return samples(count).rename(image="pixel_values")


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.from_numpy(initial_weights()))
        self.seen = []

    def forward(self, pixel_values, labels):
        if self.training:
            self.seen.append(pixel_values.numpy().copy())
        logits = pixel_values.flatten(1) @ self.weights
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


class AfterStep(TrainerCallback):
    def __init__(self, function):
        self.function = function

    def on_step_end(self, args, state, control, **_):
        self.function(state.global_step)


def stack(rows):
    assert rows[0].keys() == {"pixel_values", "label"}
    images = torch.from_numpy(np.stack([row["pixel_values"] for row in rows]))
    return {"pixel_values": images, "labels": torch.tensor([int(row["label"]) for row in rows])}


def trainer(folder, kind=Trainer, given=(), **options):
    arguments = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "num_train_epochs": EPOCHS,
        "data_seed": SEED,
        "save_steps": SAVED_AT,
        "optim": "sgd",
        "learning_rate": RATE,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    arguments = TrainingArguments(str(folder), **arguments | options)
    return kind(Model(), arguments, **{"train_dataset": data(SAMPLES), **dict(given)})
