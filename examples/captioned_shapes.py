"""The one pipeline behind clip_torch.py and clip_flax.py, on generated pictures of shapes."""

import argparse
import io
import random
import tarfile
from itertools import product
from pathlib import Path

from PIL import Image, ImageDraw

import anyloader as al
import anyloader.recipes as recipes

COLOURS = {"red": (220, 40, 40), "green": (40, 180, 60), "blue": (50, 80, 230), "white": (240,) * 3}
SHAPES = ("circle", "square", "triangle", "cross")
CLASSES = list(product(COLOURS, SHAPES))
CAPTIONS = ("a {}", "a drawing of a {}", "one {} on a dark ground", "this picture shows a {}")
PROMPTS = ("a picture of a {}", "this is one {}")  # Neither is among the captions.
IMAGE_SIZE, VOCABULARY = 32, 64


def arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--pairs", type=int, default=2048, help="captioned pictures to generate")
    parser.add_argument("--workers", type=int, default=1)
    return parser.parse_args()


def draw(colour: str, shape: str, rng: random.Random) -> bytes:
    """A JPEG of one shape, of any size and anywhere."""
    image = Image.new("RGB", (48, 48), tuple(rng.choices(range(70), k=3)))
    pen, r = ImageDraw.Draw(image), rng.randint(10, 17)
    x, y = rng.randint(r + 2, 45 - r), rng.randint(r + 2, 45 - r)
    fill = tuple(level + rng.randint(-15, 15) for level in COLOURS[colour])
    if shape == "circle":
        pen.circle((x, y), r, fill)
    elif shape == "square":
        pen.rectangle((x - r, y - r, x + r, y + r), fill)
    elif shape == "triangle":
        pen.polygon([(x, y - r), (x - r, y + r), (x + r, y + r)], fill)
    else:
        pen.line((x - r, y, x + r, y), fill, r // 2)
        pen.line((x, y - r, x, y + r), fill, r // 2)
    image.save(stream := io.BytesIO(), "JPEG", quality=90)
    return stream.getvalue()


def make_recipe(root: Path, pairs: int) -> recipes.Recipe:
    """Write a tar of captioned pictures, a tokenizer and a folder of test images, and open them."""
    rng, captions = random.Random(0), []
    with tarfile.open(root / "train.tar", "w", format=tarfile.USTAR_FORMAT) as shard:
        for number in range(pairs):
            colour, shape = rng.choice(CLASSES)
            captions.append(rng.choice(CAPTIONS).format(f"{colour} {shape}"))
            for kind, data in (("jpg", draw(colour, shape, rng)), ("txt", captions[-1].encode())):
                member = tarfile.TarInfo(f"{number:06}.{kind}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
    for label, (colour, shape) in enumerate(CLASSES):
        (folder := root / "test" / f"{label:02}").mkdir(parents=True)
        for number in range(20):
            (folder / f"{number}.jpg").write_bytes(draw(colour, shape, rng))
    return recipes.clip(
        root / "train.tar",
        tokenizer=al.train_sentencepiece(captions, root / "shapes.model", VOCABULARY),
        context_length=24,
        image_size=IMAGE_SIZE,
        micro_batch_size=64,
        zero_shot_root=root / "test",
        class_names=[" ".join(each) for each in CLASSES],
        templates=PROMPTS,
    )


def report(correct: int, total: int) -> None:
    chance = 1 / len(CLASSES)
    print(f"Zero-shot accuracy: {correct / total:.1%} of {total} images (chance: {chance:.1%})")
