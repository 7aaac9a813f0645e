"""`Tokenize`, and the batch stage that cuts its padding down."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import cached_property
from typing import Any, Literal, cast

import numpy as np

from anyloader._core.errors import PipelineError, check_choice, check_integer
from anyloader._core.kinds import Kind
from anyloader._core.randomness import Rng
from anyloader._core.trees import Sample, remove_field
from anyloader._text.encoders import Tokenizer
from anyloader._text.opening import TokenizerLike, tokenizer
from anyloader.transforms._base import Effects, TokenFields, Transform, require_field
from anyloader.transforms._stages import BatchStage, StepView
from anyloader.transforms._text.captions import flat_texts

Padding = Literal["max_length", "longest"] | Sequence[int]


@dataclass(frozen=True)
class WithTokenizer(Transform):
    """A transform whose first argument is a tokenizer, which it opens at once."""

    tokenizer: TokenizerLike

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokenizer", tokenizer(self.tokenizer))

    @property
    def _tokenizer(self) -> Tokenizer:
        return cast(Tokenizer, self.tokenizer)


@dataclass(frozen=True)
class Tokenize(WithTokenizer):
    """Replace `text` by int64 `tokens` and `mask`, both of shape (max_length,).

    A list of n texts gives (n, max_length). A text that is too long is cut, and keeps its end
    token. The mask is 1 on a text's own tokens, whatever their ids, and 0 on the padding.

    Args:
        tokenizer: Anything that `al.tokenizer` takes, such as a file or a name on the hub.
        max_length: The most tokens in a row, with its start and end tokens.
        padding: The width of a batch. "max_length" always gives that. "longest" gives that of its
            longest row. A list of lengths gives the shortest of them that fits.
        add_start: Whether to add the tokenizer's start tokens.
        add_end: Whether to add its end tokens.
        pad_id: The id to pad with. By default it is the tokenizer's.
        field: The field that holds the text.
        keep_text: Whether that field stays in the sample.
        tokens: The name of the field for the ids.
        mask: The name of the field for the mask, or None for no mask.
        lengths: The name of a field for each row's number of tokens.
        reversed_tokens: The name of a field for each row backwards, with the padding still last.

    Examples:
        >>> result = T.Tokenize("tokenizer.json", max_length=6)("a dog")
        >>> result["tokens"].shape, result["mask"].tolist()
        ((6,), [1, 1, 1, 1, 0, 0])
    """

    max_length: int
    padding: Padding = "max_length"
    _: KW_ONLY
    add_start: bool = True
    add_end: bool = True
    pad_id: int | None = None
    field: str = "text"
    keep_text: bool = False
    tokens: str = "tokens"
    mask: str | None = "mask"
    lengths: str | None = None
    reversed_tokens: str | None = None
    _columnar = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_integer("max_length", self.max_length, len(self._start) + len(self._end) + 1)
        if self.pad_id is not None and not hasattr(self.pad_id, "__index__"):
            raise ValueError(f"pad_id must be an integer, not {self.pad_id!r}.")
        if len(set(self._results)) < len(self._results):
            raise ValueError(
                f"The fields that Tokenize makes need different names, not {self._results}."
            )
        self._batch_stage()

    def effects(self) -> Effects:
        writes = (*self._results, *([] if self.keep_text else [self.field]))
        return Effects((self.field,), writes, draws=False, follows=frozenset({"length"}))

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        texts, shape = flat_texts(require_field(sample, self.field, "Tokenize"), self.field)
        if not self.keep_text:
            remove_field(sample, self.field)
        for name, value in self._encode(
            texts, not shape and rng.context.packs(self.tokens)
        ).items():
            if name in sample:
                raise PipelineError(
                    f"Tokenize would overwrite the field {name!r}. Give its results other names, "
                    'as in Tokenize(..., tokens="text_ids", mask="text_mask").'
                )
            sample[name] = value.reshape(shape + value.shape[1:])
        rng.context.kinds = rng.context.kinds.declare(self._kinds)
        return sample

    def __call__(self, value: Any, rng: np.random.Generator | int | None = None) -> Any:
        """The results for a text, a list of texts or a sample. A sole result comes bare."""
        is_sample = isinstance(value, Mapping)
        result = super().__call__(value if is_sample else {self.field: value})
        if stage := self._batch_stage():
            result = stage.cut(result, stage.width(result))
        return result if is_sample or len(result) > 1 else result[self.tokens]

    def _token_fields(self) -> TokenFields:
        return TokenFields(self._tokenizer, self._pad_id, self.tokens, self.mask)

    def _batch_stage(self) -> "Narrow | None":
        if (widths := batch_widths(self.padding, self.max_length)) == ():
            return None
        if not (self.mask or self.lengths):
            raise ValueError(
                f"padding={self.padding!r} finds a batch's width from the mask or the lengths. "
                "Give a name to mask= or to lengths=."
            )
        padded = tuple(filter(None, (self.tokens, self.mask, self.reversed_tokens)))
        return Narrow(padded, self.mask, self.lengths, widths)

    @cached_property
    def _pad_id(self) -> int:
        return int(self._tokenizer.pad_id if self.pad_id is None else self.pad_id)

    @cached_property
    def _start(self) -> np.ndarray:
        return np.array(self._tokenizer.start_ids if self.add_start else (), np.int64)

    @cached_property
    def _end(self) -> np.ndarray:
        return np.array(self._tokenizer.end_ids if self.add_end else (), np.int64)

    @cached_property
    def _results(self) -> list[str]:
        return list(filter(None, (self.tokens, self.mask, self.lengths, self.reversed_tokens)))

    @cached_property
    def _kinds(self) -> dict[str, Kind]:
        return dict.fromkeys(self._results, "plain")

    def _encode(self, texts: list[str], is_packed: bool) -> dict[str, np.ndarray]:
        from anyloader._text.kernels import lay_out

        ids, counts = self._tokenizer._encoder.encode(texts)
        width, backwards = int(self.max_length), bool(self.reversed_tokens)
        if is_packed:
            width = min(width, len(self._start) + len(ids) + len(self._end))
        made = lay_out(ids, counts, self._start, self._end, self._pad_id, width, backwards)
        names = (self.tokens, self.mask, self.lengths, self.reversed_tokens)
        return {name: array for name, array in zip(names, made, strict=True) if name}


def batch_widths(padding: Padding, max_length: int) -> tuple[int, ...] | None:
    """The widths to which a batch may be cut: empty for no cutting, and None for any width."""
    if isinstance(padding, str):
        check_choice("padding", padding, ("max_length", "longest"))
        return () if padding == "max_length" else None
    if not isinstance(padding, Sequence):
        raise ValueError(
            f'padding must be "max_length", "longest" or a list of lengths, not {padding}.'
        )
    lengths = {check_integer("Each length in padding", each, 1) for each in padding}
    if max(lengths, default=0) > max_length:
        raise ValueError(
            f"padding has {max(lengths)}, over max_length={max_length}. Raise max_length, or "
            "remove that length."
        )
    return tuple(sorted({*lengths, max_length}))


@dataclass(frozen=True)
class Narrow(BatchStage):
    """Cuts the `padded` fields to the first of `widths` that fits, or else to the longest row."""

    padded: tuple[str, ...]
    mask: str | None
    lengths: str | None
    widths: tuple[int, ...] | None
    is_left: bool = False  # Whether the padding comes first.

    def finish_packed(self, batch: Sample, field: str) -> Sample:
        return batch if field in self.padded else super().finish_packed(batch, field)

    def finish(self, batch: Sample, step: StepView) -> Sample:
        present = [name for name in self.padded if name in batch]
        if not present:
            return batch
        width, widest = self.width(batch), batch[present[0]].shape[-1]
        choices = step.plan.choices
        bucket = (choices.length or 0) if choices.fitting == self.padded[0] else 0
        width = max(width, bucket)
        # Look at the other processes' rows where all must reach one width. JAX needs that even in a
        # bucket, since the substitute for a bad sample may be longer than the bucket.
        must_agree = step.joined or (not bucket and (self.widths or choices.length))
        if must_agree and len(step.rows) < len(step.plan.indices):
            for row in np.setdiff1d(np.arange(step.plan.samples), step.rows).tolist():
                if width == widest:
                    break
                width = max(width, self.width(step.sample(row, pixels=False)))
        return self.cut(batch, width)

    def finish_samples(self, samples: list[Sample]) -> list[Sample]:
        if not any(name in each for each in samples for name in self.padded):
            return samples
        width = max(map(self.width, samples))
        return [self.cut(each, width) for each in samples]

    def width(self, fields: Sample) -> int:
        if self.lengths in fields:
            lengths = fields[self.lengths]
        elif self.mask in fields:
            lengths = fields[self.mask].sum(-1)
        else:
            raise PipelineError(
                f"Tokenize finds a batch's width from {self.mask or self.lengths!r}, which a later "
                'step removed. Keep that field, or use padding="max_length".'
            )
        longest = int(np.max(lengths, initial=1))
        return next((width for width in self.widths or () if width >= longest), longest)

    def cut(self, fields: Sample, width: int) -> Sample:
        kept = slice(-width, None) if self.is_left else slice(width)
        for name in fields.keys() & self.padded:
            fields[name] = np.ascontiguousarray(fields[name][..., kept])
        return fields

    def renamed(self, names: Mapping[str, str]) -> "Narrow":
        new: Any = lambda name: names.get(name, name)  # noqa: E731
        padded = tuple(map(new, self.padded))
        return replace(self, padded=padded, mask=new(self.mask), lengths=new(self.lengths))
