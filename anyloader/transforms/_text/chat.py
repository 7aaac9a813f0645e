"""`Chat`: a conversation and its pictures as tokens, with a mask on what is to be learnt."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from itertools import accumulate
from operator import itemgetter
from typing import Any

import numpy as np

from anyloader._core.errors import PipelineError, bad_sample, check_choice, check_integer
from anyloader._core.randomness import Rng
from anyloader._core.trees import IGNORED, Sample, Several, read_field, remove_field
from anyloader._text.encoders import HuggingFace
from anyloader._text.templates import Template, as_messages, compiled, place_pictures
from anyloader.transforms._base import Effects, TokenFields, as_names, require_field
from anyloader.transforms._image.lists import LIST_FIELDS, as_several
from anyloader.transforms._image.patches import PATCH_FIELDS
from anyloader.transforms._text.tokens import Narrow, Padding, WithTokenizer, batch_widths

USUAL_FIELDS = ("messages", "conversations", "json.messages", "json.conversations", "texts")
PAIR = ("prefix", "suffix")
_IdsAndAnswers = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Chat(WithTokenizer):
    """`messages` becomes int64 `tokens`, `mask` and `loss_mask`, each of `max_length`.

    The tokens are those of transformers' `apply_chat_template`. `loss_mask` is 1 on the answers:
    the template's `{% generation %}` blocks, or else all that it writes for an assistant's turn
    after the generation prompt. It is not shifted. A message has `role` and `content`, or
    ShareGPT's `from` and `value`. The sample's `system` and `tools` are used if it has them.

    Each "<image>" in a text, or part of the type "image", becomes that image's tokens, and
    likewise for "video". Pictures that no message places come before the first question.

    A longer conversation is cut, but never inside a picture, and the pictures after the cut are
    removed. One that has no answer left is a bad sample.

    Args:
        tokenizer: Anything that `al.tokenizer` takes.
        max_length: The most tokens that a sample may have.
        padding: "max_length", "longest" or a list of lengths, as for `Tokenize`.
        padding_side: "right", or "left" for generating.
        add_generation_prompt: Whether to end with the start of an answer. None is then needed.
        template: A Jinja template, in place of the tokenizer's.
        image_token: The token that stands for a piece of an image. By default it is the one that
            the tokenizer names, or else "<image>" or "<|image_pad|>".
        video_token: The same for a clip.
        image_tokens: The number of tokens for each image or frame, or a function from a picture's
            shape to its number. By default it is what an earlier `Patchify` found.
        field: By default "messages" or "conversations". Two names, by default "prefix" and
            "suffix", give PaliGemma's form, which needs no template: the images, the start token,
            the prefix, a new line, and as the answer the suffix and the end token.
        labels: The name of a further result: the tokens, with -100 where `loss_mask` is 0.

    Examples:
        >>> turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
        >>> sample = T.Chat("my-model", max_length=32)({"messages": turns})
        >>> sample["tokens"].shape, bool(0 < sample["loss_mask"].sum() < sample["mask"].sum())
        ((32,), True)
    """

    max_length: int
    padding: Padding = "max_length"
    _: KW_ONLY
    padding_side: str = "right"
    add_generation_prompt: bool = False
    template: str | None = None
    image_token: str | None = None
    video_token: str | None = None
    image_tokens: int | Callable[[tuple[int, ...]], int] | None = None
    field: str | tuple[str, str] | None = None
    labels: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "_runs_user_code", callable(self.image_tokens))
        check_integer("max_length", self.max_length, 1)
        check_choice("padding_side", self.padding_side, ("left", "right"))
        if self.image_tokens is not None and not callable(self.image_tokens):
            check_integer("image_tokens", self.image_tokens, 1)
        for token in filter(None, (self.image_token, self.video_token)):
            self._tokenizer.token_id(token)
        if self._template.source:
            compiled(self._template.source)
        self._batch_stage()

    def effects(self) -> Effects:
        texts = (*(as_names(self.field) or (*USUAL_FIELDS, *PAIR)), "system", "tools")
        names = (*texts, *LIST_FIELDS, *PATCH_FIELDS)
        return Effects(names, names + self._results, draws=False, follows=frozenset({"packing"}))

    def _token_fields(self) -> TokenFields:
        return TokenFields(self._tokenizer, self._tokenizer.pad_id, "tokens", "mask", self.labels)

    def _batch_stage(self) -> Narrow | None:
        if (widths := batch_widths(self.padding, self.max_length)) == ():
            return None
        return Narrow(self._results, "mask", None, widths, self.padding_side == "left")

    def transform(self, sample: Sample, rng: Rng) -> Sample:
        counts = self._picture_tokens(sample)
        ids, answers = self._read(sample, counts)
        has_answer = answers.any()
        ids, answers = self._expand(sample, ids, answers, counts)
        if not (answers.any() or self.add_generation_prompt):
            problem = "it has no answer to learn"
            if has_answer:
                problem += f" in its first {self.max_length} tokens"
            raise bad_sample("The conversation", problem)
        width = len(ids) if rng.context.packs("tokens") else self.max_length
        own = slice(width - len(ids), None) if self.padding_side == "left" else slice(len(ids))
        made = (ids, self._tokenizer.pad_id), (1, 0), (answers, 0)
        labels = np.where(answers, ids, IGNORED), IGNORED
        for name, (values, fill) in zip(self._results, (*made, labels), strict=False):
            if name in sample:
                raise PipelineError(f"Chat would overwrite the field {name!r}. Rename it.")
            sample[name] = np.full(width, fill, np.int64)
            sample[name][own] = values
        rng.context.kinds = rng.context.kinds.declare(dict.fromkeys(self._results, "plain"))
        return sample

    @cached_property
    def _results(self) -> tuple[str, ...]:
        return ("tokens", "mask", "loss_mask", *filter(None, [self.labels]))

    @cached_property
    def _template(self) -> Template:
        tokens = dict(self._tokenizer.special_tokens)
        for kind, given in (("image", self.image_token), ("video", self.video_token)):
            usual = filter(self._is_token, (f"<{kind}>", f"<|{kind}_pad|>"))
            if token := given or tokens.get(f"{kind}_token") or next(usual, None):
                tokens[f"{kind}_token"] = token
        return Template(self.template or self._tokenizer.chat_template or "", tokens)

    def _is_token(self, text: str) -> bool:
        return self._tokenizer._encoder.find(text) is not None

    def _picture_tokens(self, sample: Sample) -> dict[str, list[int]]:
        """For "image" and "video", how many tokens each has. Their fields become lists."""
        counts: dict[str, list[int]] = {}
        if "image_tokens" in sample:
            for name in sample.keys() & PATCH_FIELDS:
                sample[name] = as_several(sample[name], "image")
            fixed = self.image_tokens if isinstance(self.image_tokens, int) else None
            counts["image"] = [fixed or int(each) for each in sample["image_tokens"]]
        for name, kind in LIST_FIELDS.items():
            if name in sample:
                sample[name] = items = as_several(sample[name], name)
                counts.setdefault(kind, list(map(self._count, items)))
        for kind in counts:
            if counts[kind] and f"{kind}_token" not in self._template.tokens:
                raise PipelineError(
                    f"The tokenizer {self._tokenizer.name} has no token for the {kind!r} field. "
                    f"Name one of its special tokens with {kind}_token=, or leave the field out."
                )
        return counts

    def _count(self, picture: Any) -> int:
        given = self.image_tokens
        if given is None or isinstance(picture, str | bytes | Mapping):
            raise PipelineError(
                "Chat needs opened pictures, and the number of tokens for each. Pass "
                "image_tokens=, or put it after Patchify."
            )
        if callable(given):
            return check_integer("The result of image_tokens", given(picture.shape), 1)
        planar = len(picture.shape) == 4 and picture.shape[-1] > 4
        return given * (picture.shape[planar] if len(picture.shape) == 4 else 1)

    def _read(self, sample: Sample, counts: Mapping[str, list[int]]) -> _IdsAndAnswers:
        """The ids, with a single one for each picture, and for each whether it is in an answer."""
        names = as_names(self.field) or _usual_names(sample)
        is_open = self.add_generation_prompt and len(names) == 2 and names[1] not in sample
        values = [require_field(sample, name, "Chat") for name in names[: 1 if is_open else 2]]
        for name in names[: len(values)]:
            remove_field(sample, name)
        if len(names) == 1:
            return self._encode(self._pieces(sample, values[0], counts))
        if not all(isinstance(each, str) for each in values):
            raise bad_sample(f"The fields {names}", f"expected texts, not {values!r:.60}")
        if "<image>" in values[0] and counts.get("image") == []:
            raise bad_sample(f"The field {names[0]!r}", "it has '<image>', but there is no image")
        return self._pair(values, counts)

    def _pair(self, texts: list[str], counts: Mapping[str, list[int]]) -> _IdsAndAnswers:
        """Encode a prefix and a suffix, in PaliGemma's form.

        Special tokens are added as ids, because SentencePiece would split their texts into pieces.
        """
        found, tokens = self._tokenizer, self._template.tokens

        def named(*roles: str) -> list[int]:
            names = (f"{role}_token" for role in roles)
            return [found.token_id(tokens[name]) for name in names if name in tokens]

        start = named(*(kind for kind in counts for _ in counts[kind]))
        start += found.start_ids or named("bos")
        pieces = [texts[0].replace("<image>", "") + "\n"]
        end: list[int] = []
        if not self.add_generation_prompt:
            pieces.append(texts[1])
            if not (end := list(found.end_ids) or named("eos")):
                raise PipelineError(
                    f"The tokenizer {found.name} has no end token, so a model would never learn "
                    'to stop. Name one, as with al.tokenizer(path, end="</s>").'
                )
        ids, answers = self._encode(pieces)
        return (
            np.concatenate([np.array(start, np.int64), ids, np.array(end, np.int64)]),
            np.concatenate([np.zeros(len(start), np.bool_), answers, np.ones(len(end), np.bool_)]),
        )

    @cached_property
    def _template_problem(self) -> str | None:
        """Why the template cannot be used with this tokenizer, if it cannot."""
        found, source = self._tokenizer, self._template.source
        if not source:
            return (
                "has no chat template. Use that of the model's instruction-tuned version, or pass "
                "template=."
            )
        for name, is_needed in (("bos_token", bool(found.start_ids)), ("eos_token", True)):
            token = self._template.tokens.get(name)
            if token is None and is_needed and name in source:
                return (
                    f"does not name the {name} that the template writes. Put the model's "
                    "tokenizer_config.json beside it, or write the token itself in template=."
                )
            if token is None or not (name in source or token in source):
                continue
            if found._encoder.find(token) not in found._encoder.encode([token]).ids:
                return f"spells {token!r} out as plain text. Give the model's tokenizer.json."
        return None

    def _pieces(self, sample: Sample, turns: Any, counts: Mapping[str, list[int]]) -> list[str]:
        """The text, with one token for each picture. Every second piece is an answer."""
        if self._template_problem:
            raise PipelineError(f"The tokenizer {self._tokenizer.name} {self._template_problem}")
        messages, tools = as_messages(turns), sample.pop("tools", None) or None
        if (system := sample.pop("system", None)) and messages[0]["role"] != "system":
            messages[:0] = as_messages([{"role": "system", "content": system}])
        for kind in counts:
            place_pictures(messages, kind, len(counts[kind]))
        tools = tools and json.loads(tools if isinstance(tools, str) else json.dumps(tools))
        return self._template.split(messages, self.add_generation_prompt, tools)

    def _encode(self, pieces: list[str]) -> _IdsAndAnswers:
        """The ids of the whole text, and for each whether any of it lies in an answer."""
        encoder, text = self._tokenizer._encoder, "".join(pieces)
        if isinstance(encoder, HuggingFace) and (found := encoder.encode_with_spans(text)):
            ids, ends = np.array(found[0], np.int64), enumerate(accumulate(map(len, pieces)))
            edges = [
                bisect_left(found[1], end, key=itemgetter(0))
                if number % 2
                else bisect_right(found[1], end, key=itemgetter(1))
                for number, end in ends
            ]
        else:
            ids, apart = encoder.encode([text]).ids, encoder.encode(pieces)
            edges = apart.counts.cumsum().tolist()
            # A token may span two pieces. The edge is then at the first token in which the text up
            # to that piece differs from the whole.
            for number, so_far in enumerate(
                () if np.array_equal(ids, apart.ids) else accumulate(pieces)
            ):
                start = encoder.encode([so_far]).ids
                same = int(np.cumprod(start[: len(ids)] == ids[: len(start)]).sum())
                edges[number] = same + (number % 2 and same < len(start))
        answers = np.zeros(len(ids), bool)
        for first, end in zip(edges[::2], edges[1::2], strict=False):
            answers[first:end] = True
        return ids, answers

    def _expand(
        self, sample: Sample, ids: np.ndarray, answers: np.ndarray, counts: dict[str, list[int]]
    ) -> _IdsAndAnswers:
        """Repeat each picture's token, and cut at `max_length`."""
        times, places = np.ones(len(ids), np.int64), {}
        for kind in ("image", "video"):
            if token := self._template.tokens.get(f"{kind}_token"):
                places[kind] = found = np.flatnonzero(ids == self._tokenizer.token_id(token))
                if len(found) != len(own := counts.get(kind, [])):
                    problem = (
                        f"it has {len(own)} {kind}{'s' * (len(own) != 1)}, but its text marks "
                        f"places for {len(found)}, as with '<{kind}>'"
                    )
                    raise bad_sample("The conversation", problem)
                times[found], answers[found] = own, False
        kept = int(times.cumsum().searchsorted(self.max_length, "right"))
        for name, value in sample.items():
            if kept < len(ids) and isinstance(value, Several) and value.group in places:
                sample[name] = cut = value.like(value[: places[value.group].searchsorted(kept)])
                cut.blank = value[0] if value else value.blank
        return ids[:kept].repeat(times[:kept]), answers[:kept].repeat(times[:kept])


def _usual_names(sample: Sample) -> tuple[str, ...]:
    for name in USUAL_FIELDS:
        with suppress(KeyError):
            read_field(sample, name)
            return (name,)
    return PAIR if PAIR[0] in sample else USUAL_FIELDS[:1]
