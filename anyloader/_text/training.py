"""Training a SentencePiece model from captions."""

import io
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from anyloader._core.errors import needs_extra
from anyloader._storage.files import atomic_write
from anyloader._text.encoders import Tokenizer
from anyloader._text.opening import tokenizer


def train_sentencepiece(
    captions: Iterable[str | Iterable[str]],
    path: str | os.PathLike[str],
    vocab_size: int = 10_000,
    *,
    clean: Callable[[str], str] | None = None,
    **options: str | float | Sequence[str],
) -> Tokenizer:
    """Train a SentencePiece BPE model, whose ids 0 to 3 are <unk>, [SOS], [EOS] and [MASK].

    Args:
        captions: Strings, or a list of them for each image.
        path: Where to write the model.
        vocab_size: The number of pieces.
        clean: The `T.CleanText` that the pipeline applies before it tokenizes.
        **options: Passed to SentencePiece's trainer, as in model_type="unigram".

    Returns:
        The new model's tokenizer.

    Examples:
        >>> tokenizer = al.train_sentencepiece(["a dog runs", "the cat"], "pieces.model", 24)
        >>> tokenizer.decode(tokenizer("the dog"))
        'the dog'
    """
    with needs_extra("text"):
        import sentencepiece

    if isinstance(captions, str | os.PathLike):
        raise TypeError("Give the captions themselves, such as a list or the lines of a file.")
    texts = [text for each in captions for text in ([each] if isinstance(each, str) else each)]
    if not any(texts):
        raise ValueError("There are no captions to train a tokenizer on.")
    model = io.BytesIO()
    settings: dict[str, Any] = {
        "model_type": "bpe",
        "character_coverage": 1.0,
        "bos_piece": "[SOS]",
        "eos_piece": "[EOS]",
        "control_symbols": ["[MASK]"],
        "max_sentence_length": 1 << 30,  # Longer captions would be left out without a word.
        "minloglevel": 2,
        **options,
    }
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(list(map(clean, texts)) if clean else texts),
            model_writer=model,
            vocab_size=vocab_size,
            **settings,
        )
    except RuntimeError as error:
        reason = str(error).rpartition("] ")[2]
        raise ValueError(f"Cannot train {vocab_size} pieces on these captions: {reason}") from error
    path = Path(path).expanduser()
    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic_write(path) as file:
        file.write(model.getvalue())
    native = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return replace(tokenizer(native), name=str(path))
