"""Train a small CLIP model in PyTorch, then classify images from prompts alone."""

import tempfile
from itertools import islice
from pathlib import Path

import torch
from captioned_shapes import VOCABULARY, arguments, make_recipe, report
from torch import nn
from torch.nn import functional as F

from anyloader.adapters.torch import DataLoader
from anyloader.recipes import Recipe

WIDTH = 64


class Clip(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        sizes = ((3, 16), (16, 32), (32, WIDTH))
        self.convolutions = nn.ModuleList(nn.Conv2d(*each, 3, 2, padding=1) for each in sizes)
        self.image_head = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH))
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.text_head = nn.Linear(WIDTH, WIDTH)

    def images(self, batch: dict) -> torch.Tensor:
        x = batch["images"]
        for convolution in self.convolutions:
            x = F.relu(convolution(x))
        return F.normalize(self.image_head(x.amax((2, 3))))

    def texts(self, batch: dict) -> torch.Tensor:
        words = self.words(batch["captions"]) * batch["caption_mask"][..., None]
        return F.normalize(self.text_head(words.sum(1)))


def train(model: Clip, recipe: Recipe, steps: int, workers: int) -> None:
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    with DataLoader(recipe.train, num_epochs=None, num_workers=workers) as loader:
        for step, batch in enumerate(islice(loader, steps)):
            logits = 10 * model.images(batch) @ model.texts(batch).T
            pairs = torch.arange(len(logits))
            loss = (F.cross_entropy(logits, pairs) + F.cross_entropy(logits.T, pairs)) / 2
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % 50 == 0:
                print(f"Step {step}: loss {loss.item():.3f}")


@torch.no_grad()
def evaluate(model: Clip, recipe: Recipe) -> None:
    prompts = DataLoader(recipe.zero_shot_texts)  # One class in each batch.
    classes = F.normalize(torch.stack([model.texts(batch).mean(0) for batch in prompts]))
    correct = 0
    for batch in DataLoader(recipe.zero_shot_images, num_workers=0):
        guesses = (model.images(batch) @ classes.T).argmax(1)
        correct += int(((guesses == batch["labels"]) & batch["valid"]).sum())
    report(correct, len(recipe.zero_shot_images))


if __name__ == "__main__":
    options = arguments(__doc__)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # The model is too small to gain from more.
    with tempfile.TemporaryDirectory() as scratch:
        recipe, model = make_recipe(Path(scratch), options.pairs), Clip()
        train(model, recipe, options.steps, options.workers)
        evaluate(model, recipe)
