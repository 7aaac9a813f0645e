"""Masked-token labels, for the pretraining of BERT, ALBEF and their kin."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from functools import cached_property

import numpy as np

from anyloader._core.errors import check_probability
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample
from anyloader.transforms._base import Effects, require_field
from anyloader.transforms._batch.labels import add_field
from anyloader.transforms._stages import BatchStage, StepView
from anyloader.transforms._text.tokens import WithTokenizer


@dataclass(frozen=True)
class MaskTokens(WithTokenizer):
    """Hide some of `Tokenize`'s tokens, and add int64 labels of their shape that hold them.

    Of the chosen tokens, 80% become the mask token, 10% a random token, and 10% stay. Start, end
    and pad tokens are never chosen.

    Args:
        tokenizer: The one that made the tokens, or anything that `al.tokenizer` takes.
        p: The chance that a token is chosen.
        mask_token: The token that hides one, or its id.
        ignore_index: The label of every token that was not chosen.
        field: The field of the tokens.
        mask: The field that is 0 on padding. With None, only the pad id tells.
        labels: The name of the new field.

    Examples:
        >>> tokens = T.Tokenize("tokenizer.json", 6)("a dog")
        >>> masked = T.MaskTokens("tokenizer.json", p=1, mask_token="!")(tokens)
        >>> (masked["labels"] != -100).tolist()
        [False, True, True, False, False, False]
    """

    p: float = 0.15
    _: KW_ONLY
    mask_token: str | int = "[MASK]"
    ignore_index: int = -100
    field: str = "tokens"
    mask: str | None = "mask"
    labels: str = "labels"

    def __post_init__(self) -> None:
        check_probability(self.p)
        super().__post_init__()
        _ = self._ids

    @cached_property
    def _ids(self) -> tuple[int, int, np.ndarray]:
        """The mask token's id, the number of ids, and the ids that are never chosen."""
        own, token = self._tokenizer, self.mask_token
        special = np.array([*own.start_ids, *own.end_ids, own.pad_id])
        return own.token_id(token) if isinstance(token, str) else token, own.vocab_size, special

    def effects(self) -> Effects:
        reads = tuple(filter(None, (self.field, self.mask)))
        return Effects(reads, (self.field, self.labels), draws=True)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        tokens = np.asarray(require_field(sample, self.field, "MaskTokens"), np.int64)
        hidden, count, special = self._ids
        chance, other = rng.randoms(2 * tokens.size).reshape(2, *tokens.shape)
        chance[(tokens[..., None] == special).any(-1)] = 1
        if self.mask:
            chance[np.asarray(require_field(sample, self.mask, "MaskTokens")) == 0] = 1
        replacement = np.where(chance < 0.8 * self.p, hidden, (other * count).astype(np.int64))
        sample[self.field] = np.where(chance < 0.9 * self.p, replacement, tokens)
        rng.context.kinds = rng.context.kinds.declare({self.labels: "plain"})
        return add_field(sample, self.labels, np.where(chance < self.p, tokens, self.ignore_index))

    def _batch_stage(self) -> "_AsWide":
        return _AsWide(self.labels, self.field)


@dataclass(frozen=True)
class _AsWide(BatchStage):
    """Cuts the labels to the width to which `Tokenize` has narrowed the tokens."""

    labels: str
    tokens: str
    shapes_batch = False

    def finish(self, batch: Sample, step: StepView) -> Sample:
        return self._cut(batch)

    def finish_packed(self, batch: Sample, field: str) -> Sample:
        return batch

    def finish_samples(self, samples: list[Sample]) -> list[Sample]:
        return list(map(self._cut, samples))

    def renamed(self, names: Mapping[str, str]) -> "_AsWide":
        return _AsWide(names.get(self.labels, self.labels), names.get(self.tokens, self.tokens))

    def _cut(self, fields: Sample) -> Sample:
        if self.labels in fields and self.tokens in fields:
            width = fields[self.tokens].shape[-1]
            fields[self.labels] = np.ascontiguousarray(fields[self.labels][..., :width])
        return fields
