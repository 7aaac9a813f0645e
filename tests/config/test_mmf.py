"""References in configs, masked tokens, and MMF's processors for BERT and VQA."""

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._config.processors import make_processor
from anyloader._config.reading import interpolated
from anyloader.testing import assert_parity

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b", *map(str, range(500))]


@pytest.fixture
def vocab(tmp_path):
    (path := tmp_path / "vocab.txt").write_text("\n".join(WORDS))
    return path


def test_references_keep_types_join_text_and_read_the_environment(monkeypatch):
    monkeypatch.setenv("PLACE", "/data")
    config = {
        "n": [3, {"k": 4}],
        "same": "${n}",
        "text": "${n[0]}x${n.1.k} \\${n}",
        "more": "${text}",
    }
    config |= {"set": "${oc.env:PLACE}/a", "unset": "${env:NO_SUCH_NAME, ${n.0}/b}"}
    found = interpolated(config, config)
    assert found["same"] == [3, {"k": 4}] and found["text"] == found["more"] == "3x4 ${n}"
    assert (found["set"], found["unset"]) == ("/data/a", "3/b")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"a": "${b}", "b": "x${a}"}, "circle"),
        ({"size": 1, "a": "${sise}"}, "'size'"),
        ({"a": "${env:NO_SUCH_NAME}"}, "variable NO_SUCH_NAME"),
        ({"0": "x" * 9999, **{str(n + 1): f"${{{n}}}" * 9 for n in range(12)}}, "too large"),
    ],
)
def test_references_that_lead_nowhere_are_refused(config, message):
    with pytest.raises(ValueError, match=message):
        interpolated(config, config)


@pytest.mark.parametrize("place", ["data_dir: files", "env: {data_dir: files}"])
def test_a_config_refers_to_its_folder_and_lists_ragged_fields(tmp_path, place):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/rows.jsonl").write_text('{"x": [1]}\n{"x": [2, 3]}\n')
    (tmp_path / "config.yaml").write_text(f"""{place}
loader: {{batch_size: 2, shuffle: false}}
datasets:
  table:
    paths: ${{env.data_dir}}/rows.jsonl
    processors: [{{type: AsList, params: {{fields: [x]}}}}]
""")
    [batch] = al.loaders(tmp_path / "config.yaml", num_workers=0)["train"]
    assert [list(each) for each in batch["x"]] == [[1], [2, 3]]


def test_tokens_are_masked_at_berts_rates_and_labels_are_narrowed_with_them(vocab):
    texts = al.from_arrays({"text": ["a " * (20 + n % 20) for n in range(400)]})
    tokens = texts.map(T.Tokenize(vocab, 64, "longest", pad_id=6))
    data = tokens.map(T.MaskTokens(vocab, 0.3)).rename(labels="targets")
    plain, batch = (al.Loader(d, batch_size=400, num_workers=0).batch_at(0) for d in (tokens, data))
    chosen, words = batch["targets"] != -100, plain["tokens"] == 5
    assert chosen.shape == (400, 41) and (batch["targets"][chosen] == 5).all()
    assert np.array_equal(batch["tokens"][~chosen], plain["tokens"][~chosen])
    rates = chosen[words].mean(), *((batch["tokens"][chosen] == each).mean() for each in (4, 5))
    assert rates == pytest.approx((0.3, 0.8, 0.1), abs=0.02)
    assert_parity(data, 8, steps=1, world_sizes=[], num_workers=0)


def test_masked_labels_are_packed_with_their_tokens(vocab):
    texts = al.from_arrays({"text": ["a " * n for n in (1, 2, 3, 4)]})
    data = texts.map(T.Tokenize(vocab, 8), T.MaskTokens(vocab, 1))
    batch = al.Loader(data, batch_size=2, order=al.PackedSequences(12)).batch_at(0)
    assert batch["labels"].shape == (2, 12) and (batch["labels"] == 5).sum() == 10
    assert (batch["labels"][np.isin(batch["tokens"], (0, 2, 3)) & (batch["labels"] != 5)] < 0).all()


def test_berts_processors_lay_out_one_text_or_two(vocab):
    def processor(name, **more):
        config = {"type": "vocab.txt", "params": {"do_lower_case": True}}
        params = {"tokenizer_config": config, "max_seq_length": 8, **more}
        return make_processor({"type": name, "params": params}, str(vocab.parent), name)

    found = processor("bert_tokenizer")({"text": ["A", "b"]})
    assert found["input_ids"].tolist() == [2, 5, 6, 3, 0, 0, 0, 0]
    assert found["input_mask"].sum() == 4 and set(found["lm_label_ids"]) == {-1}
    masked = processor("masked_token", mask_probability=1)
    for first, second, kept in [(9, 9, (3, 2)), (1, 9, (1, 4)), (9, 1, (4, 1)), (2, 2, (2, 2))]:
        found = masked({"text_a": "a " * first, "text_b": "b " * second})
        labels = [-1, *[5] * kept[0], -1, *[6] * kept[1], -1, -1][:8]
        assert found["lm_label_ids"].tolist() == labels
        assert (
            found["segment_ids"].tolist() == ([0] * (kept[0] + 2) + [1] * (kept[1] + 1) + [0])[:8]
        )


def test_vqa_answers_get_the_benchmarks_accuracies(tmp_path):
    (tmp_path / "answers.txt").write_text("one\ntwo\nthree\nfour\n")
    params = {"vocab_file": "answers.txt", "preprocessor": {"type": "simple_word", "params": {}}}
    answer = make_processor({"type": "vqa_answer", "params": params}, str(tmp_path), "answer")
    found = answer({"answers": ["One?", "two", "two", *["three"] * 3, *["four"] * 4]})
    assert found["answers_scores"] == pytest.approx([0, 0.3, 0.6, 0.9, 1])
    found = answer({"answers": ["two", "what"]})
    assert found["answers_indices"].tolist() == [2, 0] * 5
    assert found["answers_scores"].tolist() == [0, 0, 1, 0, 0]
