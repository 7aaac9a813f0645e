"""`al.tokenizer`: from a file, a folder, a name on the Hugging Face hub or a library's object."""

import json
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from anyloader._core.errors import check_integer, needs_extra
from anyloader._text.encoders import (
    Encoder,
    HuggingFace,
    NeMo,
    SentencePiece,
    Tokenizer,
    WordByWord,
)

# Models that came from fairseq, such as XLM-R, mBART and CamemBERT, have a file of this name. Each
# numbers the pieces in a way of its own, which the file does not record.
_FAIRSEQ_FILE = "sentencepiece.bpe.model"
_SENTENCEPIECE_FILES = ("spiece.model", "tokenizer.model", _FAIRSEQ_FILE)
_MODEL_FILES = ("tokenizer.json", *_SENTENCEPIECE_FILES, "vocab.txt")
_CONFIG_FILES = ("tokenizer_config.json", "special_tokens_map.json")
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)(?<!\.model)(?<!\.txt)")
_BERT_TOKENS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


class _Encodes(Protocol):
    """A tokenizer of `tokenizers`, `transformers` or `sentencepiece`."""

    def encode(self, *args: Any, **kwargs: Any) -> object: ...


class _OfNeMo(Protocol):
    def text_to_ids(self, text: str, /) -> Iterable[int]: ...


TokenizerLike = Tokenizer | str | os.PathLike[str] | _Encodes | _OfNeMo
Token = str | int | None
Find = Callable[[str], Path | None]  # The tokenizer's file of that name, if it has one.


def tokenizer(
    source: TokenizerLike,
    *,
    start: Token = None,
    end: Token = None,
    pad: Token = None,
    revision: str | None = None,
) -> Tokenizer:
    """Open a tokenizer, for `T.Tokenize` or to call on text.

    Args:
        source: A tokenizer.json, a SentencePiece model, a BERT vocab.txt, a folder that has one,
            or a name on the Hugging Face hub. It may also be a tokenizer object of `tokenizers`,
            `transformers`, `sentencepiece` or NeMo.
        start: The token or id that goes before every text, in place of the model's own.
        end: The same for the end of every text.
        pad: The same for padding.
        revision: The branch, tag or commit of a model on the hub.

    Returns:
        A `Tokenizer` that holds its model as bytes, so that workers need no file.

    Examples:
        >>> len(al.tokenizer("tokenizer.json")("a dog"))  # With the start and end tokens.
        4
    """
    if isinstance(source, str | os.PathLike):
        found = _from_name(source, revision)
    else:
        found = _from_object(source)

    def number(role: str, token: Token) -> int:
        return found.token_id(token) if isinstance(token, str) else check_integer(role, token)

    if start is not None:
        found = replace(found, start_ids=(number("start", start),))
    if end is not None:
        found = replace(found, end_ids=(number("end", end),))
    return found if pad is None else replace(found, pad_id=number("pad", pad))


def _from_name(source: str | os.PathLike[str], revision: str | None) -> Tokenizer:
    name, path = os.fspath(source), Path(source).expanduser()
    if path.is_file():
        find: Find = partial(_in_folder, path.parent)
        return _with_chat(_open_model(name, path, find), _settings(find), find)
    if path.is_dir():
        find = partial(_in_folder, path)
        problem = f"The folder {name} has none of the files"
    elif isinstance(source, str) and _HUB_NAME.fullmatch(name):
        find = partial(_on_hub, name, revision)
        problem = f"{name!r} is not a path, and the hub is out of reach or has for it none of"
    else:
        raise FileNotFoundError(f"There is no tokenizer file or folder {name}.")
    if model := next(filter(None, map(find, _MODEL_FILES)), None):
        return _with_chat(_open_model(name, model, find), _settings(find), find)
    raise FileNotFoundError(
        f"{problem} {', '.join(_MODEL_FILES)}. Check the name, or give the tokenizer's own file."
    )


def _in_folder(folder: Path, file: str) -> Path | None:
    return folder / file if (folder / file).is_file() else None


def _on_hub(name: str, revision: str | None, file: str) -> Path | None:
    with needs_extra("text"):
        from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name, file, revision=revision))
    except errors.EntryNotFoundError:
        return None
    except errors.RepositoryNotFoundError as error:
        raise FileNotFoundError(
            f"{name!r} is neither a path nor a model that the Hugging Face hub lets you read. "
            "Check the name, or set HF_TOKEN for a private or gated model."
        ) from error


def _open_model(name: str, path: Path, find: Find) -> Tokenizer:
    """The tokenizer of a file, with the ids that the model it belongs to was trained on."""
    found = _from_file(name, path, find)
    if path.name.lower() not in _SENTENCEPIECE_FILES or not isinstance(
        found._encoder, SentencePiece
    ):
        return found
    pieces, is_fairseq = found._encoder, path.name.lower() == _FAIRSEQ_FILE
    if whole := find("tokenizer.json"):
        other = _from_file(name, whole, find)
        last = pieces.size() - 1
        is_alike = other._encoder.find(pieces.native.id_to_piece(last)) == last
        return found if is_alike and not is_fairseq else other
    added = _settings(find).get("added_tokens_decoder") or {}
    moved = (pieces.find(token["content"]) not in (None, int(n)) for n, token in added.items())
    if is_fairseq or any(moved):
        raise ValueError(
            f"{path} does not say which ids its model was trained on: XLM-R and mBART add 1 to "
            "most of this file's, and others differ again. Give the model's name on the hub, its "
            "tokenizer.json, or transformers.AutoTokenizer.from_pretrained(folder). For the file's "
            "own ids, pass sentencepiece.SentencePieceProcessor(model_file=path)."
        )
    return found


def _with_chat(found: Tokenizer, settings: Mapping[str, Any], find: Find) -> Tokenizer:
    """With the chat template and the named tokens of its tokenizer_config.json."""
    template = settings.get("chat_template")
    if settings and (file := find("chat_template.jinja")):
        template = file.read_text("utf-8-sig")
    elif isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}
    texts = {n: v.get("content") if isinstance(v, Mapping) else v for n, v in settings.items()}
    tokens = {n: v for n, v in texts.items() if n.endswith("_token") and isinstance(v, str)}
    template = template.get("default") if isinstance(template, Mapping) else template
    return replace(found, chat_template=template, special_tokens=tokens)


def _settings(find: Find) -> Mapping[str, Any]:
    config = next(filter(None, map(find, _CONFIG_FILES)), None)
    try:
        return json.loads(config.read_bytes()) if config else {}
    except ValueError as error:
        raise ValueError(f"{config} is not valid JSON: {error}. Correct or remove it.") from None


def _from_file(name: str, path: Path, find: Find) -> Tokenizer:
    model = path.read_bytes()
    try:
        if path.suffix.lower() not in (".json", ".txt"):
            return _sentencepiece(name, model)
        settings = _settings(find)
        text = model.decode("utf-8-sig")
        if path.suffix.lower() == ".txt":
            text = _wordpiece(text, settings)
        return _hugging_face(name, text, settings.get("pad_token"))
    except ImportError:
        raise
    except Exception as error:  # `tokenizers` raises plain exceptions.
        raise ValueError(
            f"{path} cannot be read as a tokenizer: {str(error).strip(' .')}. Give a "
            "SentencePiece model, a tokenizer.json or a BERT vocab.txt."
        ) from error


def _from_object(source: Any) -> Tokenizer:
    name = type(source).__name__
    if isinstance(source, Tokenizer):
        return source
    if hasattr(source, "text_to_ids"):
        ids = (getattr(source, f"{role}_id", None) for role in ("bos", "eos", "pad"))
        return _framed(name, NeMo(source), *ids)
    if hasattr(source, "serialized_model_proto"):
        return _sentencepiece(name, source.serialized_model_proto())
    if hasattr(backend := getattr(source, "backend_tokenizer", source), "to_str"):
        found = _hugging_face(name, backend.to_str(), getattr(source, "pad_token", None))
        template = {"chat_template": getattr(source, "chat_template", None)}
        return _with_chat(
            found, getattr(source, "special_tokens_map", {}) | template, lambda _: None
        )
    raise TypeError(
        "Expected a path, a hub name, a tokenizer of tokenizers, transformers or sentencepiece, "
        f"or an object with text_to_ids, bos_id, eos_id and pad_id. Got {name}."
    )


def _framed(name: str, encoder: Encoder, *ids: int | None) -> Tokenizer:
    """From the start, end and pad ids. Libraries mark a missing one as None or -1."""
    start, end, pad = (() if each is None or each < 0 else (int(each),) for each in ids)
    return Tokenizer(name, encoder, start, end, pad[0] if pad else 0)


def _sentencepiece(name: str, model: bytes) -> Tokenizer:
    if not model:
        raise ValueError("it is empty")
    encoder = SentencePiece(model)
    native = encoder.native
    # VirTex's models have these as control symbols, and no start or end id.
    named = {"[SOS]": native.bos_id(), "[EOS]": native.eos_id(), "[PAD]": native.pad_id()}
    return _framed(name, encoder, *(encoder.find(t) if i < 0 else i for t, i in named.items()))


def _hugging_face(name: str, text: str, pad_token: Any) -> Tokenizer:
    spec = json.loads(text)
    encoder = (WordByWord if WordByWord.suits(spec) else HuggingFace)(text.encode())
    start, end = encoder.frame()
    if spec["model"].get("dropout"):
        raise ValueError(
            "BPE dropout is random in a way that the loader's seed does not control. Set dropout "
            "to null in the tokenizer.json."
        )
    if isinstance(pad_token, Mapping):
        pad_token = pad_token.get("content")
    candidates: Iterable[int | None] = (
        (spec.get("padding") or {}).get("pad_id"),
        *(encoder.find(token) for token in (pad_token, "[PAD]", "<pad>") if token),
        *end[-1:],
    )
    pad = next((each for each in candidates if each is not None), 0)
    return Tokenizer(name, encoder, tuple(start), tuple(end), pad)


def _wordpiece(vocabulary: str, settings: Mapping[str, Any]) -> str:
    """The tokenizer.json that BERT's vocab.txt stands for."""
    lines = [line.rstrip(" \t") for line in re.split(r"\r\n?|\n", vocabulary.rstrip(" \t\r\n"))]
    ids = {token: number for number, token in enumerate(lines)}
    if missing := [token for token in _BERT_TOKENS[1:4] if token not in ids]:
        raise ValueError(f"it lacks the tokens {missing}")
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    is_cased = any(re.match("[A-Z]", token) for token in ids)
    return json.dumps(
        {
            "version": "1.0",
            "added_tokens": [
                {"id": ids[token], "content": token, "special": True, **flags}
                for token in _BERT_TOKENS
                if token in ids
            ],
            "normalizer": {
                "type": "BertNormalizer",
                "clean_text": True,
                "handle_chinese_chars": settings.get("tokenize_chinese_chars", True),
                "strip_accents": settings.get("strip_accents"),
                "lowercase": settings.get("do_lower_case", not is_cased),
            },
            "pre_tokenizer": {"type": "BertPreTokenizer"},
            "post_processor": {
                "type": "BertProcessing",
                "cls": ["[CLS]", ids["[CLS]"]],
                "sep": ["[SEP]", ids["[SEP]"]],
            },
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
            "model": {
                "type": "WordPiece",
                "unk_token": "[UNK]",
                "continuing_subword_prefix": "##",
                "max_input_chars_per_word": 100,
                "vocab": ids,
            },
        }
    )
