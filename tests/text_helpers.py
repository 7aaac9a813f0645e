"""Small tokenizers, and the real ones from the Hugging Face hub."""

import json
from string import ascii_lowercase

import pytest

BERT, T5 = "google-bert/bert-base-uncased", "google-t5/t5-small"
XLM_R = "FacebookAI/xlm-roberta-base"


def hub_file(model, name):
    from huggingface_hub import errors, hf_hub_download

    try:
        return hf_hub_download(model, name)
    except errors.LocalEntryNotFoundError:
        pytest.skip(f"{model} is out of reach")


class Numbers:
    """A tokenizer in NeMo's style, for texts that spell out their ids."""

    bos_id, eos_id, pad_id = 1, 2, 0

    def text_to_ids(self, text):
        return [int(word) for word in text.split()]


def write_clip_bpe(path):
    """A tokenizer.json built like CLIP's: "!" is id 0, and the end token also pads."""
    letters = ["!", *ascii_lowercase]
    merges = [["d", "o"], ["do", "g</w>"], ["c", "a"], ["ca", "t</w>"]]
    special = ["<|startoftext|>", "<|endoftext|>"]
    pieces = [*letters, *(f"{each}</w>" for each in letters), *map("".join, merges), *special]
    ids = {piece: number for number, piece in enumerate(pieces)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    plain = {"add_prefix_space": False, "trim_offsets": False}
    words = {"Regex": r"[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+"}
    spec = {
        "version": "1.0",
        "added_tokens": [{"id": ids[t], "content": t, "special": True, **flags} for t in special],
        "normalizer": {"type": "Lowercase"},
        "pre_tokenizer": {
            "type": "Sequence",
            "pretokenizers": [
                {"type": "Split", "pattern": words, "behavior": "Removed", "invert": True},
                {"type": "ByteLevel", **plain},
            ],
        },
        "post_processor": {
            "type": "RobertaProcessing",
            "cls": [special[0], ids[special[0]]],
            "sep": [special[1], ids[special[1]]],
            **plain,
        },
        "decoder": {"type": "ByteLevel", **plain},
        "model": {
            "type": "BPE",
            "unk_token": special[1],
            "continuing_subword_prefix": "",
            "end_of_word_suffix": "</w>",
            "vocab": ids,
            "merges": merges,
        },
    }
    path.write_text(json.dumps(spec))
    return ids
