"""MMF's word processors: simple_word, simple_sentence, vocab and vqa_answer."""

import os
import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from anyloader._core.errors import PipelineError, bad_sample, check_choice, check_integer
from anyloader._core.randomness import Rng
from anyloader._core.registry import check_keys
from anyloader._core.trees import Sample
from anyloader.transforms._base import Effects, Transform, require_field
from anyloader.transforms._text.captions import flat_texts

_SPECIAL = ("<pad>", "<s>", "</s>", "<unk>")
_PAD, _UNKNOWN = 0, 3
_NON_WORD = re.compile(r"(\W+)")


@dataclass(frozen=True)
class SimpleWord(Transform):
    """Lowercase, without commas and question marks, and with a space before 's."""

    field: str = "text"

    def effects(self) -> Effects:
        return Effects((self.field,), (self.field,), draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        text = require_field(sample, self.field, self)
        if not isinstance(text, str):
            raise ValueError(f"{self} needs a string in {self.field!r}, not {text!r:.80}.")
        sample[self.field] = self.clean(text)
        return sample

    def clean(self, text: str) -> Any:
        return text.lower().replace(",", "").replace("?", "").replace("'s", " 's").strip()


class SimpleSentence(SimpleWord):
    """Cleans text as `SimpleWord` does, then splits it into words and runs of punctuation."""

    def clean(self, text: str) -> list[str]:
        return [word for piece in _NON_WORD.split(super().clean(text)) if (word := piece.strip())]


class _Preprocessed(Transform):
    """A transform that first passes each text through another processor."""

    preprocessor: Callable[[Sample], Sample] | None

    def _children(self) -> tuple[Transform, ...]:
        return (self.preprocessor,) if isinstance(self.preprocessor, Transform) else ()

    def _processed(self, text: str, rng: Rng) -> Any:
        if isinstance(self.preprocessor, Transform):
            return self.preprocessor.transform({"text": text}, rng)["text"]
        return self.preprocessor({"text": text})["text"] if self.preprocessor else text


class Vocab(_Preprocessed):
    """Words to ids: `field` gets the ids, `tokens` the words and `length` their number.

    `vocab` is a file of one word a line, or {"vocab_file": path}. Its first line has id 4.
    """

    def __init__(
        self,
        vocab: str | os.PathLike[str] | Mapping[str, Any],
        max_length: int = 50,
        preprocessor: Callable[[Sample], Sample] | None = None,
        field: str = "text",
        data_dir: str = "",
    ) -> None:
        self.max_length = check_integer("max_length", max_length, 1)
        self.preprocessor, self.field = preprocessor, field
        self.words = [*_SPECIAL, *_read_words(data_dir, _vocab_file(vocab))]
        self.ids = {word: number for number, word in enumerate(self.words)}
        self.ids.update({word: number for number, word in enumerate(_SPECIAL)})

    def __repr__(self) -> str:
        return f"vocab({len(self.words):,} words, max_length={self.max_length})"

    def effects(self) -> Effects:
        return Effects((self.field, "tokens"), (self.field, "tokens", "length"), draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        words = sample["tokens"] if "tokens" in sample else require_field(sample, self.field, self)
        if isinstance(words, str):
            words = self._split(words, rng)
        words = list(words[: self.max_length])
        if not all(isinstance(word, str) for word in words):
            raise PipelineError(f"{self} takes words, not {words!r:.80}.")
        ids = np.full(self.max_length, _PAD, np.int64)
        ids[: len(words)] = [self.ids.get(word, _UNKNOWN) for word in words]
        padded = words + [_SPECIAL[_PAD]] * (self.max_length - len(words))
        return sample | {self.field: ids, "tokens": padded, "length": len(words)}

    def _split(self, text: str, rng: Rng) -> list[str]:
        if self.preprocessor is None:
            raise PipelineError(
                f"{self} got text that is not split into words. Give it the parameter "
                "preprocessor: {type: simple_sentence}."
            )
        words = self._processed(text, rng)
        return [words] if isinstance(words, str) else words


class VqaAnswer(_Preprocessed):
    """A question's `answers` become `answers_indices` and the VQA accuracy of each known answer.

    Args:
        vocab_file: One answer a line. "<unk>" is put first, unless the file has it.
        num_answers: Fewer answers are repeated up to this many, and more are a bad sample.
        preprocessor: What tidies each answer, such as simple_word. `answer_tokens` bypass it.
        data_dir: Where a relative `vocab_file` starts.
    """

    def __init__(
        self,
        vocab_file: str | os.PathLike[str],
        num_answers: int = 10,
        preprocessor: Callable[[Sample], Sample] | None = None,
        data_dir: str = "",
    ) -> None:
        self.num_answers = check_integer("num_answers", num_answers, 1)
        self.preprocessor, words = preprocessor, _read_words(data_dir, vocab_file)
        self.words = words if "<unk>" in words else ["<unk>", *words]
        self.ids = {word: number for number, word in enumerate(self.words)}

    def __repr__(self) -> str:
        return f"vqa_answer({len(self.words):,} answers)"

    def effects(self) -> Effects:
        writes = ("answers", "answers_indices", "answers_scores")
        return Effects(("answers", "answer_tokens"), writes, draws=False)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        name = "answer_tokens" if "answer_tokens" in sample else "answers"
        answers, _ = flat_texts(require_field(sample, name, self), name)
        total, unknown = self.num_answers, self.ids["<unk>"]
        if len(answers) > total:
            raise bad_sample(f"The field {name!r}", f"it has more than num_answers={total} answers")
        if name == "answers":
            answers = [self._processed(each, rng) for each in answers]
        answers = ((answers or ["<unk>"]) * total)[:total]
        ids = [self.ids.get(each, unknown) for each in answers]
        scores = np.zeros(len(self.words), np.float32)
        for answer, votes in Counter(ids).items():  # Each annotator is left out in turn.
            agreed = votes * min(votes - 1, 3) + (total - votes) * min(votes, 3)
            scores[answer] = 0 if answer == unknown else agreed / (3 * total)
        indices = np.array(ids, np.int64)
        return sample | {"answers": answers, "answers_indices": indices, "answers_scores": scores}


def _read_words(data_dir: str, file: str | os.PathLike[str]) -> list[str]:
    path = Path(data_dir, os.path.expanduser(file))
    try:
        text = path.read_text("utf-8-sig").rstrip()
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from None
    if not text:
        raise ValueError(f"{path} is empty. It needs one word on each line.")
    return [line.strip() for line in text.split("\n")]


def _vocab_file(vocab: Any) -> str:
    if not isinstance(vocab, Mapping):
        return os.fspath(vocab)
    # MMF's other keys describe embeddings, which belong to the model.
    embeddings = ("embedding_name", "embedding_file", "embedding_dim")
    check_keys(vocab, ("vocab_file", "type", *embeddings), "vocab")
    check_choice(
        "The vocab's type", vocab.get("type", "random"), ("random", "intersected", "custom")
    )
    if not vocab.get("vocab_file"):
        raise ValueError("vocab needs a vocab_file, with one word on each line.")
    return vocab["vocab_file"]
