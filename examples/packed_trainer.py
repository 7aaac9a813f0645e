"""Train a small vision-language model on packed conversations, with the Hugging Face Trainer.

It then shows that the loss of a packed batch is that of its samples, taken one at a time.
"""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers
from chat_task import IMAGE_ID, PATCH_SIZE, TOKENIZER, recipe

import anyloader as al
from anyloader.adapters.transformers import Trainer


class Model(torch.nn.Module):
    """A tiny Llama, in which each image token stands for one patch."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.LlamaConfig(
            vocab_size=TOKENIZER.vocab_size, num_hidden_layers=2, initializer_range=0.2, **sizes
        )
        self.text = transformers.LlamaForCausalLM(config)
        self.vision = torch.nn.Linear(3 * PATCH_SIZE**2, 32)

    def forward(self, input_ids, labels, patches, patch_mask, position_ids=None, use_cache=False):
        embedded = self.text.get_input_embeddings()(input_ids)
        seen = self.vision(patches[patch_mask == 1])  # In the order of the image tokens.
        embedded = embedded.masked_scatter((input_ids == IMAGE_ID)[..., None], seen)
        # The Trainer passes the batch's positions, from which Llama knows where samples start.
        return self.text(
            inputs_embeds=embedded, position_ids=position_ids, labels=labels, use_cache=use_cache
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--samples", type=int, default=256)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        data = recipe(Path(folder), options.samples).train
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=2,
            learning_rate=1e-2,
            save_strategy="no",
            report_to="none",
        )
        trainer = Trainer(model := Model(), arguments, train_dataset=data)
        trainer.train()

        with torch.no_grad():
            inputs = next(iter(trainer.get_train_dataloader()))
            packed = trainer.compute_loss(model.cpu(), inputs).item()
            first = al.Loader(data, 2, seed=arguments.seed).batch_at(0)
            total = count = 0
            for index in first["index"][first["valid"]]:
                sample = al.Loader(data.subset([index]), 1, order=None).batch_at(0)
                one = {name: torch.as_tensor(value) for name, value in sample.items()}
                loss = model(one["tokens"], one["labels"], one["patches"], one["patch_mask"]).loss
                answers = int(sample["loss_mask"].sum())
                total, count = total + loss.item() * answers, count + answers
    print(f"Loss packed {packed:.6f}, one at a time {total / count:.6f}")


if __name__ == "__main__":
    main()
