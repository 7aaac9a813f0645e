"""Chat templates: a conversation as the text that a model is trained on, and where it answers."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from os.path import commonprefix
from typing import Any, NoReturn

from anyloader._core.errors import PipelineError, bad_sample, needs_extra

Message = dict[str, Any]

_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
# Goes around each {% generation %} block. Unicode keeps this code point for a program's own use.
_EDGE = "\ufdd0"
_PROBE = "Probe"


def as_messages(turns: Any) -> list[Message]:
    """Turns that have `role` and `content`, `from` and `value`, or `user` and `assistant`.

    Each comes back with a list of parts as its content, and without the nulls that Parquet adds.
    """
    if not isinstance(turns, list) or not turns or not all(isinstance(t, Mapping) for t in turns):
        raise bad_sample("The conversation", f"expected a list of messages, not {turns!r:.60}")
    messages: list[Message] = []
    for turn in map(_without_nulls, turns):
        if "user" in turn and "assistant" in turn:
            messages += [{"role": role, "content": turn[role]} for role in ("user", "assistant")]
        elif "from" in turn:
            messages.append({"role": turn["from"], "content": turn.get("value")})
        else:
            messages.append(turn)
    for message in messages:
        role = str(message.get("role")).strip().lower()
        message["role"] = _ROLES.get(role, role)
        content = message.get("content", [] if "tool_calls" in message else None)
        if message["role"] not in _KNOWN_ROLES or not isinstance(content, str | list):
            problem = f"{message!r:.80} needs a content, and one of the roles {_KNOWN_ROLES}"
            raise bad_sample("The conversation", problem)
        parts = [content] if isinstance(content, str) else content
        message["content"] = [_text(p) if isinstance(p, str) else _without_nulls(p) for p in parts]
    return messages


def place_pictures(messages: list[Message], kind: str, count: int) -> None:
    """Make a part of each "<image>" or "<video>". With none, pictures lead the first question."""
    for message in messages:
        parts: list[Message] = []
        for part in message["content"]:
            pieces = re.split(f"(<{kind}>)", part.get("text", ""))
            new = ({"type": kind} if p == f"<{kind}>" else _text(p) for p in pieces if p)
            parts += new if len(pieces) > 1 else [part]
        message["content"] = parts
    if not any(part.get("type") == kind for message in messages for part in message["content"]):
        first = next((each for each in messages if each["role"] == "user"), messages[0])
        first["content"][:0] = [{"type": kind}] * count


def _text(text: str) -> Message:
    return {"type": "text", "text": text}


def _without_nulls(entries: Mapping[str, Any]) -> Message:
    """Only JSON values are kept, so that a template cannot call an object's methods."""
    kept = {key: value for key, value in entries.items() if value is not None}
    if all(type(value) is str for value in kept.values()):
        return kept
    return json.loads(json.dumps(kept, default=lambda _: ""))


@dataclass(frozen=True)
class Template:
    """A Jinja chat template, which runs in Jinja's sandbox.

    Attributes:
        source: Its text.
        tokens: The special tokens by name, such as "eos_token" and "image_token".
    """

    source: str
    tokens: Mapping[str, str]

    def split(self, messages: list[Message], prompts: bool, tools: Any = None) -> list[str]:
        """The conversation's text in pieces, of which every second one is an answer."""
        messages = [each | {"content": self._content(each["content"])} for each in messages]
        text = self._render(messages, prompts, tools)
        if self._marks_answers:
            if _EDGE in json.dumps(messages, ensure_ascii=False):
                raise bad_sample("The conversation", "it holds the noncharacter U+FDD0")
            return text.split(_EDGE)
        edges = [0]
        for number, message in enumerate(messages):
            if message["role"] != "assistant" or not number:
                continue
            start = _shared(text, self._render(messages[:number], True, tools))
            is_whole = number == len(messages) - 1 and not prompts
            through = text if is_whole else self._render(messages[: number + 1], False, tools)
            end = len(through)
            if not text.startswith(through):  # It writes the last answer in a way of its own.
                eos = self.tokens.get("eos_token", _EDGE)
                end = text.find(eos, start) + len(eos) if eos in text[start:] else -1
            if not edges[-1] <= start <= end:
                raise PipelineError(
                    "This chat template rewrites earlier turns, so the answers cannot be found. "
                    "Pass a template= with {% generation %} ... {% endgeneration %} around them."
                )
            edges += [start, end]
        return [text[start:end] for start, end in zip(edges, [*edges[1:], None], strict=True)]

    def _content(self, parts: list[Message]) -> str | list[Message]:
        takes_text, takes_parts = self._takes
        if takes_parts and (not takes_text or any("text" not in part for part in parts)):
            return parts
        texts = [part.get("text", self.tokens.get(f"{part.get('type')}_token")) for part in parts]
        if None in texts:
            problem = f"the sample has nothing for the part {parts[texts.index(None)]!r:.60}"
            raise bad_sample("The conversation", problem)
        return "".join(map(str, texts))

    @cached_property
    def _takes(self) -> list[bool]:
        """Whether it writes out a content that is a string, and one that is a list of parts."""
        takes = [False, False]
        for number, content in enumerate((_PROBE, [_text(_PROBE)])):
            with suppress(ValueError, TypeError):
                text = self._render([{"role": "user", "content": content}], False, None)
                takes[number] = _PROBE in text and not re.search(f"{_PROBE}['\"]}}", text)
        return takes

    @cached_property
    def _marks_answers(self) -> bool:
        return bool(re.search(r"\{%[-+]?\s*generation\s*[-+]?%\}", self.source))

    def _render(self, messages: list[Message], prompts: bool, tools: Any) -> str:
        return compiled(self.source).render(
            messages=messages, add_generation_prompt=prompts, tools=tools, **self.tokens
        )


def _shared(text: str, start: str) -> int:
    return len(start if text.startswith(start) else commonprefix([text, start]))  # noqa: RUF071


@lru_cache(maxsize=8)
def compiled(source: str) -> Any:
    """The template under the settings of transformers. It gets no clock, so runs repeat."""
    with needs_extra("text"):
        from jinja2 import TemplateError, TemplateSyntaxError, ext, nodes, sandbox

    class Generation(ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            edge = nodes.Output([nodes.TemplateData(_EDGE)])
            return [edge, *parser.parse_statements(["name:endgeneration"], True), edge]

    class Sandbox(sandbox.ImmutableSandboxedEnvironment):
        def handle_exception(self, source: str | None = None) -> NoReturn:
            try:
                super().handle_exception(source)
            except (sandbox.SecurityError, TemplateSyntaxError) as error:
                raise PipelineError(f"The chat template cannot be used: {error}") from error
            except TemplateError as error:
                refuse(str(error))

    def refuse(message: str) -> NoReturn:
        raise bad_sample("The chat template refuses the conversation", message)

    extensions = [Generation, ext.loopcontrols]
    environment = Sandbox(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
    environment.filters["tojson"] = lambda value, **options: json.dumps(
        value, **{"ensure_ascii": False, **options}
    )
    environment.globals["raise_exception"] = refuse
    template = environment.from_string(source)
    template.globals = dict(template.globals)  # Each rendering copies them, slowly from a ChainMap.
    return template
