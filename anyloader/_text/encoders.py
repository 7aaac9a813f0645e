"""`Tokenizer`, and the libraries behind it.

An encoder holds its model as bytes. So a worker needs neither the file nor the hub, and each
process compiles a model once, however many datasets use it.
"""

import os
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, chain, pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import ArrayLike

from anyloader._core.errors import needs_extra

_KEPT_WORDS, _KEPT_WORD_LENGTH = 1 << 17, 40


class TokenIds(NamedTuple):
    """The ids of several texts end to end, and how many each has. Both are int64."""

    ids: np.ndarray
    counts: np.ndarray

    @classmethod
    def of(cls, rows: list[Any]) -> "TokenIds":
        counts = np.fromiter(map(len, rows), np.int64, len(rows))
        return cls(np.fromiter(chain.from_iterable(rows), np.int64), counts)


class Encoder(Protocol):
    def encode(self, texts: list[str]) -> TokenIds:
        """The ids of each text, with nothing added, cut or padded."""

    def decode(self, ids: list[int]) -> str: ...

    def find(self, token: str) -> int | None:
        """The id of a token of the vocabulary."""

    def size(self) -> int: ...


@dataclass(frozen=True, eq=False)
class Tokenizer:
    """Turns text into ids. `al.tokenizer` makes one, and `T.Tokenize` cuts and pads its ids.

    Attributes:
        name: The file, hub name or class that it was opened from.
        start_ids: The ids that go before every text, such as that of BERT's [CLS].
        end_ids: The ids that go after every text.
        pad_id: The id that fills a row up to its width.
        chat_template: The model's Jinja template for conversations, if it has one.
        special_tokens: The texts of its special tokens by name, such as "eos_token".

    Examples:
        >>> tokenizer = al.tokenizer("tokenizer.json")
        >>> tokenizer("a dog")[1:-1] == [tokenizer.token_id("a</w>"), tokenizer.token_id("dog</w>")]
        True
    """

    name: str
    _encoder: Encoder = field(repr=False)
    start_ids: tuple[int, ...]
    end_ids: tuple[int, ...]
    pad_id: int
    chat_template: str | None = field(default=None, repr=False)
    special_tokens: Mapping[str, str] = field(default_factory=dict, repr=False)

    def __call__(self, text: str | Iterable[str]) -> list[int] | list[list[int]]:
        """The ids of a text, start and end tokens included, or a list of them for several."""
        ids, counts = self._encoder.encode([text] if isinstance(text, str) else list(text))
        bounds = pairwise(accumulate(counts, initial=0))
        rows = [[*self.start_ids, *ids[a:b].tolist(), *self.end_ids] for a, b in bounds]
        return rows[0] if isinstance(text, str) else rows

    def decode(self, ids: ArrayLike) -> str:
        """The text of a row of ids, without its special tokens and padding."""
        row = np.asarray(ids).tolist()
        while row and (row[-1] == self.pad_id or row[-1] < 0):
            row.pop()
        return self._encoder.decode(row)

    def token_id(self, token: str) -> int:
        """The id of one token of the vocabulary, such as "[MASK]". An unknown one is an error."""
        if (found := self._encoder.find(token)) is None:
            raise ValueError(f"The tokenizer {self.name} has no token {token!r}.")
        return found

    @property
    def vocab_size(self) -> int:
        """The number of ids, those of special tokens included."""
        return self._encoder.size()


@dataclass(frozen=True, repr=False)
class _FromBytes:
    model: bytes

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)


class SentencePiece(_FromBytes):
    @cached_property
    def native(self) -> Any:
        return _sentencepiece(self.model)

    def encode(self, texts: list[str]) -> TokenIds:
        # Given a list, the library starts threads for each call, which costs more than captions do.
        return TokenIds.of(list(map(self.native.encode, texts)))

    def decode(self, ids: list[int]) -> str:
        return self.native.decode(ids)

    def find(self, token: str) -> int | None:
        found = self.native.piece_to_id(token)
        return found if self.native.id_to_piece(found) == token else None

    def size(self) -> int:
        return self.native.get_piece_size()


@lru_cache(maxsize=8)
def _sentencepiece(model: bytes) -> Any:
    with needs_extra("text"):
        import sentencepiece

    return sentencepiece.SentencePieceProcessor(model_proto=model)


class HuggingFace(_FromBytes):
    """A tokenizer.json, under version 0 or 1 of `tokenizers`."""

    @cached_property
    def native(self) -> Any:
        return _hugging_face(self.model)

    def encode(self, texts: list[str]) -> TokenIds:
        native = self.native
        if len(texts) == 1:
            return TokenIds.of([native.encode(texts[0], add_special_tokens=False).ids])
        encode = getattr(native, "encode_batch_fast", native.encode_batch)  # Without offsets.
        return TokenIds.of([each.ids for each in encode(texts, add_special_tokens=False)])

    def decode(self, ids: list[int]) -> str:
        return self.native.decode(ids)

    def find(self, token: str) -> int | None:
        return self.native.token_to_id(token)

    def size(self) -> int:
        return self.native.get_vocab_size()

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]] | None:
        """The ids, and the characters of each. None under version 1, which keeps no offsets."""
        if not _is_before_version_1():
            return None
        found = self.native.encode(text, add_special_tokens=False)
        return found.ids, found.offsets

    def frame(self) -> tuple[Sequence[int], Sequence[int]]:
        """The ids that the post-processor puts before and after a text."""
        added, whole = self.native.encode("").ids, self.native.encode("a").ids
        bare = self.encode(["a"]).ids.tolist()
        before = next(n for n in range(len(added) + 1) if added[:n] + bare + added[n:] == whole)
        return added[:before], added[before:]


class WordByWord(HuggingFace):
    """A tokenizer whose ids never depend on what lies across a space, so words can be remembered.

    That pays only under `tokenizers` 0.x, which `transformers` requires. Version 1 is faster alone.
    """

    @staticmethod
    def suits(spec: Mapping[str, Any]) -> bool:
        """Whether the tokenizer that `spec` describes gives the same ids this way, and sooner."""
        kinds = [(spec.get(part) or {}).get("type") for part in ("normalizer", "pre_tokenizer")]
        added = (token["content"] for token in spec.get("added_tokens") or ())
        return (
            _is_before_version_1()
            and kinds == ["BertNormalizer", "BertPreTokenizer"]
            and not spec.get("piece_normalizer")
            and all(token.isascii() and token.split() == [token] for token in added)
        )

    @cached_property
    def _words(self) -> "_Words":
        return _Words(self.native)

    def encode(self, texts: list[str]) -> TokenIds:
        look_up, join = self._words.__getitem__, b"".join
        rows = [join(map(look_up, text.split(" "))) for text in texts]
        counts = np.fromiter(map(len, rows), np.int64, len(rows)) // 8
        return TokenIds(np.frombuffer(bytearray().join(rows), np.int64), counts)


def _is_before_version_1() -> bool:
    with needs_extra("text"):
        import tokenizers

    return tokenizers.__version__.startswith("0.")


class _Words(dict[str, bytes]):
    """The ids of the words met lately, as the bytes of int64 values."""

    def __init__(self, native: Any) -> None:
        self._native = native

    def __missing__(self, word: str) -> bytes:
        ids = array("q", self._native.encode(word, add_special_tokens=False).ids).tobytes()
        if len(self) >= _KEPT_WORDS:
            self.clear()
        if len(word) <= _KEPT_WORD_LENGTH:
            self[word] = ids
        return ids


@lru_cache(maxsize=8)
def _hugging_face(model: bytes) -> Any:
    with needs_extra("text"):
        import tokenizers

    native: Any = tokenizers.Tokenizer.from_str(model.decode())
    if hasattr(native, "compile"):
        if os.environ.get("TOKENIZERS_PARALLELISM") == "false":  # As in workers. 0.x reads it.
            tokenizers.set_max_threads(1)
        native.padding = native.truncation = None
        return native.compile()
    native.no_padding()
    native.no_truncation()
    return native


@dataclass(frozen=True, repr=False)
class NeMo:
    """An object with the methods of NeMo's `TokenizerSpec`. Only `text_to_ids` is required."""

    native: Any

    def encode(self, texts: list[str]) -> TokenIds:
        return TokenIds.of(list(map(self.native.text_to_ids, texts)))

    def decode(self, ids: list[int]) -> str:
        return self.native.ids_to_text(ids)

    def find(self, token: str) -> int | None:
        return self.native.tokens_to_ids([token])[0]

    def size(self) -> int:
        return self.native.vocab_size
