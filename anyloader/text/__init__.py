"""Tokenizers: opening one by path, hub name or object, and training one."""

from anyloader.text.encoders import Tokenizer
from anyloader.text.opening import tokenizer
from anyloader.text.training import train_sentencepiece

__all__ = ["Tokenizer", "tokenizer", "train_sentencepiece"]
