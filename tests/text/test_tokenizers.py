import json
import pickle
import random
import shutil

import pytest
import sentencepiece
import tokenizers

import anyloader as al
from anyloader import transforms as T
from anyloader._text import encoders
from tests.text_helpers import BERT, T5, XLM_R, Numbers, hub_file, write_clip_bpe

WORDS = (
    *("A", "man's", "T-shirt,", "red/blue!", "Café", "naïve", "東京", "🙂", "[PAD]", "007"),
    *("unaffable", "\t", "\n", "ﬁn", "NA"),
)


def sentences(count=200):
    rng = random.Random(0)
    return [" ".join(rng.choices(WORDS, k=rng.randrange(12))) for _ in range(count)]


def library_ids(path, texts):
    real = tokenizers.Tokenizer.from_file(path)
    real = real.compile() if hasattr(real, "compile") else real
    return [real.encode(text).ids for text in texts]


def unpadded(tokenizer, texts):
    found = T.Tokenize(tokenizer, 128)(texts)
    return [row[mask == 1].tolist() for row, mask in zip(*found.values(), strict=True)]


@pytest.mark.parametrize("model", [BERT, T5])
def test_ids_by_hub_name_are_the_librarys(model):
    expected = library_ids(hub_file(model, "tokenizer.json"), sentences())
    tokenizer = al.tokenizer(model)
    assert tokenizer(sentences()) == unpadded(tokenizer, sentences()) == expected
    assert [tokenizer(text) for text in sentences()] == expected
    assert tokenizer.pad_id == 0


def test_remembering_words_changes_no_id(monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "0.23.1")
    monkeypatch.setattr(encoders, "_KEPT_WORDS", 50)
    rng = random.Random(1)
    pieces = [*"   aZ#.\0\t\xa0\u0301\u200b\u3000\ufffdΣİ東", "[SEP]", "[sep]", "dog", "x" * 60]
    texts = ["".join(rng.choices(pieces, k=rng.randrange(15))) for _ in range(2000)]
    tokenizer = al.tokenizer(path := hub_file(BERT, "tokenizer.json"))
    assert tokenizer(texts) == library_ids(path, texts)
    assert 0 < len(tokenizer._encoder._words) <= 50


def test_an_added_token_may_span_words(monkeypatch):
    monkeypatch.setattr(tokenizers, "__version__", "0.23.1")
    real = tokenizers.Tokenizer.from_file(hub_file(BERT, "tokenizer.json"))
    real.add_tokens(["hot dog"])
    assert al.tokenizer(real)("a hot dog") == [101, 1037, 30522, 102]


def test_sentencepiece_ids_are_the_librarys():
    path = hub_file(T5, "spiece.model")
    real = sentencepiece.SentencePieceProcessor(model_file=path)
    expected = real.encode(sentences(), add_eos=True)
    assert unpadded(path, sentences()) == al.tokenizer(real)(sentences()) == expected
    tokenizer = al.tokenizer(path)
    assert tokenizer("A dog runs.") == [71, 1782, 3154, 5, 1]
    assert tokenizer.decode(T.Tokenize(path, 9)("A dog runs.")["tokens"]) == "A dog runs."
    assert tokenizer.vocab_size == 32_000


def test_a_model_from_fairseq_gives_its_own_ids_or_is_refused(tmp_path):
    bare = shutil.copy(hub_file(XLM_R, "sentencepiece.bpe.model"), tmp_path)
    for source in (bare, tmp_path):
        with pytest.raises(ValueError, match=r"does not say which ids.*tokenizer\.json"):
            al.tokenizer(source)
    own = sentencepiece.SentencePieceProcessor(model_file=bare)
    assert al.tokenizer(own)("Hello world") == [1, 35377, 8998, 2]
    shutil.copy(hub_file(XLM_R, "tokenizer.json"), tmp_path)
    found = al.tokenizer(bare)
    assert (found("Hello world"), found.pad_id) == ([0, 35378, 8999, 2], 1)


def test_a_config_that_numbers_the_pieces_otherwise_is_noticed(tmp_path):
    trained = al.train_sentencepiece(["a dog"], path := tmp_path / "spiece.model", 12)
    config = tmp_path / "tokenizer_config.json"
    config.write_text('{"added_tokens_decoder": {"0": {"content": "<unk>"}}}')
    assert al.tokenizer(path)("a dog") == trained("a dog")
    config.write_text('{"added_tokens_decoder": {"105": {"content": "<unk>"}}}')  # As Pegasus's.
    with pytest.raises(ValueError, match="does not say which ids"):
        al.tokenizer(path)


@pytest.mark.parametrize("end", [b"\r\n", b"\r", b" \n"])
def test_a_vocab_file_gives_berts_ids_however_it_was_saved(tmp_path, end):
    expected = library_ids(hub_file(BERT, "tokenizer.json"), sentences())
    with open(hub_file(BERT, "vocab.txt"), "rb") as file:
        (tmp_path / "vocab.txt").write_bytes(b"\xef\xbb\xbf" + file.read().replace(b"\n", end))
    assert al.tokenizer(tmp_path)(sentences()) == expected


def test_a_cased_vocabulary_keeps_case(tmp_path):
    (tmp_path / "words.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\ndog\nDog\n")
    assert al.tokenizer(tmp_path / "words.txt")("Dog dog cat") == [2, 5, 4, 1, 3]


def test_clip_keeps_its_end_token_and_masks_by_length(tmp_path):
    ids = write_clip_bpe(tmp_path / "tokenizer.json")
    start, end, dog = ids["<|startoftext|>"], ids["<|endoftext|>"], ids["dog</w>"]
    texts = ["dog " * 200, "", "Dog!!cat"]
    shout = [start, dog, 0, ids["!</w>"], ids["cat</w>"], end]
    for pad, options in ((end, {}), (0, {"pad_id": 0})):
        found = T.Tokenize(tmp_path, 77, **options)(texts)
        assert found["tokens"].tolist() == [
            [start, *[dog] * 75, end],
            [start, end, *[pad] * 75],
            [*shout, *[pad] * 71],
        ]
        assert found["mask"].tolist() == [[1] * n + [0] * (77 - n) for n in (77, 2, 6)]


def test_special_tokens_come_from_the_config_or_the_caller(tmp_path):
    ids = write_clip_bpe(tmp_path / "tokenizer.json")
    (tmp_path / "tokenizer_config.json").write_text('{"pad_token": {"content": "!"}}')
    assert al.tokenizer(tmp_path).pad_id == 0
    changed = al.tokenizer(tmp_path, start="a", end=5, pad="b")
    assert (changed("dog"), changed.pad_id) == ([1, ids["dog</w>"], 5], 2)
    with pytest.raises(ValueError, match="no token 'nope'"):
        al.tokenizer(tmp_path, pad="nope")


def test_a_files_own_padding_and_truncation_are_not_applied(tmp_path):
    ids = write_clip_bpe(path := tmp_path / "tokenizer.json")
    cut = {"direction": "Right", "max_length": 3, "strategy": "LongestFirst", "stride": 0}
    pad = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_to_multiple_of": None}
    pad |= {"pad_id": 3, "pad_type_id": 0, "pad_token": "c"}
    path.write_text(json.dumps(json.loads(path.read_text()) | {"truncation": cut, "padding": pad}))
    for source in (path, tokenizers.Tokenizer.from_file(str(path))):
        tokenizer = al.tokenizer(source)
        assert (tokenizer("dog " * 4)[1:-1], tokenizer.pad_id) == ([ids["dog</w>"]] * 4, 3)


def test_a_nemo_object_may_lack_a_start_and_a_pad():
    spec = Numbers()
    spec.bos_id, spec.pad_id = None, -1
    assert T.Tokenize(spec, 4, mask=None)("7 8").tolist() == [7, 8, 2, 0]


def test_workers_need_no_file_and_a_process_compiles_once(tmp_path):
    (folder := tmp_path / "model").mkdir()
    ids = write_clip_bpe(folder / "tokenizer.json")
    data = al.from_arrays({"text": ["dog", "cat"]}).map(T.Tokenize(folder, 3))
    shutil.rmtree(folder)
    compiled = encoders._hugging_face.cache_info().misses
    assert pickle.loads(pickle.dumps(data))[0]["tokens"][1] == ids["dog</w>"]
    assert encoders._hugging_face.cache_info().misses == compiled
    with al.Loader(data, 2, num_workers=1) as loader:
        assert next(iter(loader))["tokens"][:, 1].tolist() == [ids["dog</w>"], ids["cat</w>"]]


def test_training_gives_virtexs_ids(tmp_path):
    captions = [["A Dog runs", "the CAFÉ on the left"], "a cat sits"]
    clean = T.CleanText(strip_accents=True, lowercase=True)
    tokenizer = al.train_sentencepiece(captions, tmp_path / "new/coco.model", 40, clean=clean)
    real = sentencepiece.SentencePieceProcessor(model_file=str(tmp_path / "new/coco.model"))
    assert real.id_to_piece([0, 1, 2, 3]) == ["<unk>", "[SOS]", "[EOS]", "[MASK]"]
    assert tokenizer.vocab_size == 40
    assert tokenizer("the cafe") == [1, *real.encode("the cafe"), 2]
    assert 0 not in tokenizer("a dog") and 0 in tokenizer("É")
    with pytest.raises(ValueError, match=r"Cannot train 10000 pieces.*<= \d+"):
        al.train_sentencepiece(captions, tmp_path / "big.model")
    assert not (tmp_path / "big.model").exists()


def test_start_and_end_may_be_control_symbols_as_in_virtexs_own_models(tmp_path):
    symbols = {"bos_id": -1, "eos_id": -1, "control_symbols": ["[SOS]", "[EOS]", "[MASK]"]}
    pieces = {"bos_piece": "<s>", "eos_piece": "</s>"}
    tokenizer = al.train_sentencepiece(["a dog"], tmp_path / "m.model", 12, **symbols, **pieces)
    assert tokenizer("") == [1, 2]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.model", b""), ("a.model", b"<html>"), ("vocab.json", b'{"a": 0}'), ("a.txt", b"dog\n")],
)
def test_a_file_that_is_no_tokenizer_is_named(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=f"{name} cannot be read as a tokenizer"):
        al.tokenizer(tmp_path / name)


def test_a_missing_path_is_not_looked_up_on_the_hub(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.hf_hub_download", None)
    for name in ("vocab/coco.model", "./bert", "a/b/c", tmp_path / "bert"):
        with pytest.raises(FileNotFoundError, match="no tokenizer file or folder"):
            al.tokenizer(name)
    with pytest.raises(FileNotFoundError, match=r"none of the files tokenizer\.json"):
        al.tokenizer(tmp_path)
    with pytest.raises(TypeError, match="text_to_ids"):
        al.tokenizer(str.split)
