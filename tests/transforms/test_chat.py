import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from tests.chat_helpers import END, IMAGE, PAD, SMOL, START, VIDEO, write_tokenizer
from tests.text_helpers import hub_file, write_clip_bpe

USER, ASSISTANT, NEW_LINE = 6, 7, 9
PICTURE = np.zeros((8, 8, 3), np.uint8)
WORDS = ["Hello", " world", "\n", "\n\n", " ", "naïve", "猫", "12.5", "{{ x }}", "🙂", "'s", "?"]


def turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(texts)]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return al.tokenizer(write_tokenizer(tmp_path_factory.mktemp("tokenizer")))


@pytest.mark.parametrize("has_offsets", [True, False])
def test_ids_and_masks_equal_those_of_transformers(has_offsets, monkeypatch):
    from transformers import PreTrainedTokenizerFast

    if not has_offsets:
        monkeypatch.setattr(
            "anyloader._text.encoders.HuggingFace.encode_with_spans", lambda *_: None
        )
    hub_file(SMOL, "tokenizer.json")
    # AutoTokenizer, in transformers 5, leaves out the file's rule for digits.
    theirs, rng = PreTrainedTokenizerFast.from_pretrained(SMOL), np.random.default_rng(0)
    turn = "{{'<|im_start|>' + message['role'] + '\n' + message['content'] + '<|im_end|>' + '\n'}}"
    rest = "{{message['content'] + '<|im_end|>\n'}}"
    marked = theirs.chat_template.replace(
        turn,
        "{{'<|im_start|>' + message['role'] + '\n'}}{% if message['role'] == 'assistant' %}"
        f"{{% generation %}}{rest}{{% endgeneration %}}{{% else %}}{rest}{{% endif %}}",
    )
    chats = [T.Chat(SMOL, 256), T.Chat(theirs, 256, template=marked)]
    for number in range(60):
        texts = ("".join(rng.choice(WORDS, rng.integers(6))) for _ in range(2 + number % 5))
        messages = [{"role": "system", "content": "Be brief."}] * (number % 2) + turns(*texts)
        expected = theirs.apply_chat_template(
            messages, chat_template=marked, return_dict=True, return_assistant_tokens_mask=True
        )
        assert expected["input_ids"] == theirs.apply_chat_template(messages, return_dict=False)
        for chat in chats:
            made = chat({"messages": messages})
            assert made["tokens"][made["mask"] == 1].tolist() == expected["input_ids"]
            assert made["loss_mask"][made["mask"] == 1].tolist() == expected["assistant_masks"]


@pytest.mark.parametrize(
    "sample",
    [
        {"messages": turns("<image> w10", "w11")},
        {"messages": turns("w10", "w11")},
        {
            "messages": turns(
                [{"type": "image", "text": None}, {"type": "text", "text": "w10"}], "w11"
            )
        },
        {
            "conversations": [
                {"from": "human", "value": "<image>w10"},
                {"from": "GPT", "value": "w11"},
            ]
        },
        {"texts": [{"user": "w10", "assistant": "w11", "source": "x"}]},
    ],
)
def test_each_form_of_conversation_gives_the_same_tokens(tokenizer, sample):
    made = T.Chat(tokenizer, 11, image_tokens=2, labels="labels")(sample | {"image": PICTURE})
    assert made["tokens"].tolist() == [
        START,
        USER,
        IMAGE,
        IMAGE,
        10,
        END,
        START,
        ASSISTANT,
        11,
        END,
        PAD,
    ]
    assert made["labels"].tolist() == [-100] * 8 + [11, END, -100]


def test_a_template_that_takes_parts_places_the_pictures_itself(tokenizer):
    template = (
        "{% for m in messages %}{{ m.role }} {% for p in m.content %}"
        "{{ p.text if p.type == 'text' else 'w20 <' + p.type + '>' }} {% endfor %}{% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    sample = {"messages": turns("<video> <image>", "w11"), "image": PICTURE}
    chat = T.Chat(tokenizer, 9, template=template, image_tokens=1)
    made = chat(sample | {"video": np.stack([PICTURE] * 3)})
    assert made["tokens"].tolist() == [USER, 20, VIDEO, VIDEO, VIDEO, 20, IMAGE, ASSISTANT, 11]


def test_a_cut_never_goes_through_an_image_or_leaves_nothing_to_learn(tokenizer):
    sample = {"messages": turns("<image>", "w11", "<image>", "w12"), "image": [PICTURE] * 2}
    for length in range(1, 24):
        chat = T.Chat(tokenizer, length, image_tokens=4)
        if length < 10:
            with pytest.raises(al.BadSampleError, match="no answer to learn"):
                chat(sample)
        else:
            made = chat(sample)
            assert len(made["image"]) == 1 + (length >= 17)
            assert (made["tokens"] == IMAGE).sum() == 4 * len(made["image"])


def test_pairs_take_paligemmas_form(tokenizer):
    made = T.Chat(tokenizer, 7, image_tokens=2)(
        {"prefix": "w10", "suffix": "w11", "image": PICTURE}
    )
    assert made["tokens"].tolist() == [IMAGE, IMAGE, START, 10, NEW_LINE, 11, END]
    assert made["loss_mask"].tolist() == [0, 0, 0, 0, 0, 1, 1]


def test_pairs_start_and_end_without_a_tokenizer_config(tmp_path):
    ids, pair = write_clip_bpe(path := tmp_path / "clip.json"), {"prefix": "a", "suffix": "dog"}
    expected = [ids[t] for t in ("<|startoftext|>", "a</w>", "dog</w>", "<|endoftext|>")]
    made = T.Chat(path, 4)(pair)
    assert (made["tokens"].tolist(), made["loss_mask"].tolist()) == (expected, [0, 0, 1, 1])
    prompt = T.Chat(path, 4, add_generation_prompt=True)({"prefix": "a"})
    assert prompt["tokens"][prompt["mask"] == 1].tolist() == expected[:2]

    pieces = al.train_sentencepiece(["a dog"], tmp_path / "spiece.model", 12)
    made = T.Chat(pieces, 16)(pair)
    assert made["tokens"][made["mask"] == 1].tolist() == pieces("a\ndog")
    assert made["tokens"][made["loss_mask"] == 1][-1:].tolist() == list(pieces.end_ids)

    (write_tokenizer(bare := tmp_path / "bare") / "tokenizer_config.json").unlink()
    with pytest.raises(al.PipelineError, match=r"no end token.*end="):
        T.Chat(bare, 4)(pair)
    made = T.Chat(al.tokenizer(bare, end="</s>"), 4)({"prefix": "w10", "suffix": "w11"})
    assert made["tokens"].tolist() == [10, NEW_LINE, 11, END]


def test_a_template_never_loses_its_end_token(tmp_path):
    template = "{% for m in messages %}{{ m.content + ' ' }}{{ eos_token }}{% endfor %}"
    al.train_sentencepiece(["a dog"], path := tmp_path / "spiece.model", 12)
    with pytest.raises(al.PipelineError, match="does not name the eos_token"):
        T.Chat(path, 32, template=template)({"messages": turns("a", "dog")})
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "[EOS]"}')
    with pytest.raises(al.PipelineError, match="as plain text"):
        T.Chat(path, 32, template=template)({"messages": turns("a", "dog")})


@pytest.mark.parametrize("token", ["<image>", "<pad>"])
def test_a_question_about_an_image_that_is_not_there_is_a_bad_sample(tokenizer, token):
    chat = T.Chat(tokenizer, 32, image_token=token, image_tokens=1)
    for texts in ({"messages": turns("<image>", "w11")}, {"prefix": "<image>", "suffix": "w11"}):
        with pytest.raises(al.BadSampleError, match=r"(0|no) image"):
            chat(texts | {"image": []})


def test_left_padding_for_generating(tokenizer):
    chat = T.Chat(tokenizer, 32, "longest", padding_side="left", add_generation_prompt=True)
    data = al.wrap([{"messages": turns(text)} for text in ("w10", "w10 w11")]).map(chat)
    assert al.Loader(data, 2).batch_at(0)["tokens"].tolist() == [
        [PAD, START, USER, 10, END, START, ASSISTANT],
        [START, USER, 10, 11, END, START, ASSISTANT],
    ]


def test_mistakes_are_named(tokenizer):
    chat, messages = T.Chat(tokenizer, 32, image_tokens=1), turns("<image> <image>", "w11")
    with pytest.raises(al.BadSampleError, match="1 image, but its text marks places for 2"):
        chat({"messages": messages, "image": PICTURE})
    with pytest.raises(al.BadSampleError, match="one of the roles"):
        chat({"messages": [{"from": "bard", "value": "w10"}]})
    with pytest.raises(al.PipelineError, match="image_tokens="):
        T.Chat(tokenizer, 32)({"messages": messages, "image": PICTURE})
    for template in ("{{ messages.__class__.__mro__ }}", "{{ messages.pop() }}", "{% if %}"):
        with pytest.raises(al.PipelineError, match="template cannot be used"):
            T.Chat(tokenizer, 32, template=template)({"messages": turns("w10", "w11")})
