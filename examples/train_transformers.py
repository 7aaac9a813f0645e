"""Train, resume and evaluate with the Hugging Face Trainer. Start it with python or torchrun."""

from pathlib import Path

import torch
from shapes_model import make_model
from shapes_task import BATCH, RATE, SAVE_EVERY, datasets, parser
from transformers import EvalPrediction, TrainingArguments

from anyloader.adapters.transformers import Trainer


class Classifier(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = make_model()

    def forward(self, pixel_values: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
        logits = self.model(pixel_values)
        return {"loss": torch.nn.functional.cross_entropy(logits, labels), "logits": logits}


def metrics(found: EvalPrediction) -> dict[str, float]:
    correct = found.predictions.argmax(1) == found.label_ids
    return {"accuracy": correct.mean(), "images": len(correct)}


def main(folder: Path, steps: int) -> None:
    data = {split: each.rename(image="pixel_values") for split, each in datasets().items()}
    arguments = TrainingArguments(
        str(folder),
        max_steps=steps,
        learning_rate=RATE,
        lr_scheduler_type="constant",
        save_steps=SAVE_EVERY,
        use_cpu=not torch.cuda.is_available(),
        report_to=[],
    )
    arguments.per_device_train_batch_size = BATCH // arguments.world_size
    trainer = Trainer(Classifier(), arguments, train_dataset=data["train"], compute_metrics=metrics)
    trainer.train(resume_from_checkpoint=any(folder.glob("checkpoint-*")))
    found = trainer.predict(data["test"]).metrics
    trainer.accelerator.print(
        "Loss {test_loss:.4f}, accuracy {test_accuracy:.1%} of {test_images} images".format(**found)
    )


if __name__ == "__main__":
    main(**vars(parser(__doc__).parse_args()))
