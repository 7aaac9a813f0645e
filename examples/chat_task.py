"""Conversations about coloured cards, with none, one or two of them each, in LLaVA's JSON."""

import json
from pathlib import Path

import numpy as np
from PIL import Image

import anyloader as al

COLOURS = ("red", "green", "blue", "yellow")
TOKENIZER = al.tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct")
IMAGE_TOKEN = "<file_sep>"  # This model has never seen images, so it lends a token that is unused.
IMAGE_ID = TOKENIZER.token_id(IMAGE_TOKEN)
PATCH_SIZE, MAX_LENGTH = 8, 192


def recipe(folder: Path, count: int = 256, **options) -> al.recipes.Recipe:
    """Write the conversations to `folder`. `train` has them packed, and `val` one in each row."""
    rng, rows = np.random.default_rng(0), []
    for number in range(count):
        colours = rng.choice(COLOURS, number % 3).tolist()
        names = [f"{number}-{colour}.png" for colour in colours]
        for name, colour in zip(names, colours, strict=True):
            Image.new("RGB", tuple(rng.integers(16, 64, 2)), colour).save(folder / name)
        turns = [
            {"from": "human", "value": "<image>\n" * len(names) + "Which colours do you see?"},
            {"from": "gpt", "value": f"I see {' and '.join(colours) or 'no card'}."},
        ]
        rows.append({"image": names, "conversations": turns})
    (path := folder / "cards.json").write_text(json.dumps(rows))
    return al.recipes.conversations(
        path,
        path,
        tokenizer=TOKENIZER,
        image_token=IMAGE_TOKEN,
        max_length=MAX_LENGTH,
        patch_size=PATCH_SIZE,
        max_patches=12,
        **options,
    )
