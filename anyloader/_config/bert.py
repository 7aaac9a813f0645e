"""MMF's processors for BERT: bert_tokenizer and masked_token."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from anyloader._config.reading import resolve
from anyloader._core.errors import check_integer
from anyloader._core.randomness import Rng
from anyloader._core.registry import check_keys
from anyloader._core.trees import Sample
from anyloader._text.opening import tokenizer
from anyloader.transforms._base import Effects, Transform, require_field
from anyloader.transforms._text.captions import flat_texts
from anyloader.transforms._text.masking import MaskTokens

_TEXTS = ("text_a", "text", "tokens")
_RESULTS = ("input_ids", "input_mask", "segment_ids", "lm_label_ids")


class MaskedToken(Transform):
    """Adds int64 `input_ids`, `input_mask`, `segment_ids` and `lm_label_ids` (-1 if unused).

    The text is `text_a`, `text` or a list of `tokens`, with an optional second one in `text_b`.

    Args:
        tokenizer_config: `{type, params}`. The type is a name on the hub, or a path.
        max_seq_length: The length of the results. Of two texts, the longer one is cut first.
        mask_probability: The chance that a token is chosen, as for `MaskTokens`.
        data_dir: Where a relative path starts.
    """

    def __init__(
        self,
        tokenizer_config: Mapping[str, Any],
        max_seq_length: int,
        mask_probability: float = 0.15,
        data_dir: str = "",
    ) -> None:
        entry = check_keys(tokenizer_config, ("type", "params"), "tokenizer_config")
        params = check_keys(entry.get("params"), ("do_lower_case",), "tokenizer_config.params")
        self.tokenizer = own = tokenizer(resolve(entry.get("type"), data_dir, may_be_name=True))
        if params.get("do_lower_case") is False and own("The") == own("the"):
            raise ValueError(f"{own.name} always lowercases. Name a cased tokenizer.")
        self.lowercase = bool(params.get("do_lower_case"))
        frame = len(own.start_ids) + 2 * len(own.end_ids)
        self.length = check_integer("max_seq_length", max_seq_length, frame)
        self.masking = MaskTokens(
            own,
            mask_probability,
            mask_token="[MASK]" if mask_probability else 0,
            ignore_index=-1,
            field="input_ids",
            mask="input_mask",
            labels="lm_label_ids",
        )

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.tokenizer.name}, {self.length}, p={self.masking.p})"

    def effects(self) -> Effects:
        return Effects((*_TEXTS, "text_b"), _RESULTS, draws=self.masking.p > 0)

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        name = next((each for each in _TEXTS if each in sample), "text")
        values = require_field(sample, name, self), sample.get("text_b")
        texts = [" ".join(flat_texts("" if each is None else each, name)[0]) for each in values]
        own = self.tokenizer
        ids, counts = own._encoder.encode([t.lower() for t in texts] if self.lowercase else texts)
        first, second = ids[: counts[0]].tolist(), ids[counts[0] :].tolist()
        room = self.length - len(own.start_ids) - len(own.end_ids) * (2 if second else 1)
        first = first[: max(room - len(second), -(-room // 2))]
        second = second[: room - len(first)]
        head = [*own.start_ids, *first, *own.end_ids]
        row = head + ([*second, *own.end_ids] if second else [])
        places = np.arange(self.length)
        sample["input_ids"] = np.array(row + [own.pad_id] * (self.length - len(row)), np.int64)
        sample["input_mask"] = mask = (places < len(row)).astype(np.int64)
        sample["segment_ids"] = mask * (places >= len(head))
        return self.masking.transform(sample, rng)
