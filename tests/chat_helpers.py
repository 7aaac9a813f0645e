"""Conversations with images, as people store them, and a small chat tokenizer."""

import json

import numpy as np
from PIL import Image

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CHATML = (
    "{% for m in messages %}<s>{{ m.role }} {{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant {% endif %}"
)
SPECIAL = ["<pad>", "<s>", "</s>", "<image>", "<video>"]
PAD, START, END, IMAGE, VIDEO = range(1, 6)


def write_tokenizer(folder, template=CHATML):
    """The word "w17" has the id 17."""
    words = ["<unk>", *SPECIAL, "user", "assistant", "system", "\n"]
    ids = {word: n for n, word in enumerate([*words, *(f"w{n}" for n in range(10, 500))])}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    spec = {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[t], "content": t, "special": True, **flags} for t in [*SPECIAL, "\n"]
        ],
        "pre_tokenizer": {"type": "WhitespaceSplit"},
        "model": {"type": "WordLevel", "vocab": ids, "unk_token": "<unk>"},
    }
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": {"content": "</s>"}}
    folder.mkdir(exist_ok=True)
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    (folder / "tokenizer_config.json").write_text(json.dumps(names | {"chat_template": template}))
    return folder


def write_llava(folder, count=40):
    """LLaVA's JSON. Row n has n % 3 images, all of the grey level n, and answers "w{100 + n}"."""
    rng, rows = np.random.default_rng(0), []
    for n in range(count):
        names = [f"{n}-{k}.png" for k in range(n % 3)]
        for name in names:
            Image.new("RGB", tuple(rng.integers(8, 40, 2)), (n, n, n)).save(folder / name)
        turns = [
            {"from": "human", "value": "<image> " * len(names) + "w10 " * rng.integers(1, 9)},
            {"from": "gpt", "value": f"w{100 + n} " * rng.integers(1, 9)},
        ]
        image = {"image": names if len(names) > 1 else names[0]} if names else {}
        rows.append({"id": f"row {n}", **image, "conversations": turns})
    (folder / "llava.json").write_text(json.dumps(rows))
    return folder / "llava.json"
