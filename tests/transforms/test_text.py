import random
import socket
from collections import Counter

import numpy as np
import pytest

import anyloader as al
from anyloader import transforms as T
from anyloader._core.errors import PipelineError
from tests.helpers import assert_same, picture, start_script
from tests.text_helpers import Numbers


def counted(lengths):
    """Texts that `Numbers` turns into rows of these lengths, start and end included."""
    return al.from_arrays({"text": [" ".join(["7"] * (n - 2)) for n in lengths]})


def widths(data, *arguments, name="tokens", **options):
    return [batch[name].shape[1] for batch in al.Loader(data, *arguments, num_workers=0, **options)]


def test_text_becomes_tokens_and_mask():
    data = al.from_arrays({"text": ["7 8", "7 8 9 10 11"]}).map(T.Tokenize(Numbers(), 5))
    [batch] = al.Loader(data, 2)
    assert list(batch) == ["tokens", "mask", "index"]
    assert batch["tokens"].tolist() == [[1, 7, 8, 2, 0], [1, 7, 8, 9, 2]]
    assert batch["mask"].tolist() == [[1, 1, 1, 1, 0], [1] * 5]
    assert batch["tokens"].dtype == batch["mask"].dtype == np.int64


def test_one_text_gives_a_row_and_a_list_gives_rows_alike():
    tokenize = T.Tokenize(Numbers(), 4, add_end=False, mask=None)
    assert tokenize("7").tolist() == tokenize(b"7").tolist() == [1, 7, 0, 0]
    assert tokenize(["7", "8 9"]).tolist() == [[1, 7, 0, 0], [1, 8, 9, 0]]
    assert tokenize([]).shape == (0, 4)
    data = al.from_arrays({"text": [["7", "8"]] * 3}).map(tokenize)
    assert next(iter(al.Loader(data, 3, num_workers=0)))["tokens"].shape == (3, 2, 4)
    assert T.Tokenize(Numbers(), 9, "longest", mask=None, lengths="n")("7")["tokens"].shape == (3,)


@pytest.mark.parametrize("seed", range(20))
def test_rows_match_plain_lists_by_column_and_by_sample(seed):
    rng = random.Random(seed)
    rows = [rng.choices(range(4), k=rng.randrange(12)) for _ in range(9)]
    limit, pad = rng.randint(3, 12), rng.choice([0, 2, -100])
    start, end = rng.choice([[], [1]]), rng.choice([[], [2]])
    padding = rng.choice(["max_length", "longest", [2, 3]])
    options = {"add_start": bool(start), "add_end": bool(end), "pad_id": pad, "keep_text": True}
    tokenize = T.Tokenize(Numbers(), limit, padding, lengths="n", reversed_tokens="back", **options)
    texts = [" ".join(map(str, row)) for row in rows]
    data = al.from_arrays({"text": texts}).map(tokenize)
    rows = [(start + row)[: limit - len(end)] + end for row in rows]
    longest = max(map(len, rows))
    width = longest if padding == "longest" else limit
    expected = {
        "text": texts,
        "tokens": np.array([row + [pad] * (width - len(row)) for row in rows]),
        "back": np.array([row[::-1] + [pad] * (width - len(row)) for row in rows]),
        "mask": np.array([[1] * len(row) + [0] * (width - len(row)) for row in rows]),
        "n": np.array([len(row) for row in rows]),
        "index": np.arange(9),
    }
    assert data._reader.columnar
    for each in (data, data.map(lambda sample: sample)):
        assert_same(next(iter(al.Loader(each, 9, num_workers=0))), expected)


def test_widths_follow_the_padding():
    data = counted([3, 4, 9, 2, 30, 5])
    assert widths(data.map(T.Tokenize(Numbers(), 20)), 2) == [20, 20, 20]
    assert widths(data.map(T.Tokenize(Numbers(), 20, "longest")), 2) == [4, 9, 20]
    assert widths(data.map(T.Tokenize(Numbers(), 20, (12, 4))), 2) == [4, 12, 20]


def test_ranks_share_a_declared_length_and_keep_their_own_longest():
    data = counted([3, 9, 6, 2, 3])
    for padding, expected in (((4, 8), [[20, 8, 4]] * 2), ("longest", [[3, 6, 3], [9, 2, 3]])):
        tokens = data.map(T.Tokenize(Numbers(), 20, padding))
        found = [widths(tokens, 1, rank=r, world_size=2, last_batch="pad") for r in (0, 1)]
        assert found == expected


def test_another_ranks_image_is_not_augmented_for_its_text():
    class Counting(T.ImageTransform):
        def apply(self, image, drawn):
            calls.append(1)
            return image

    calls = []
    columns = {"text": ["7"] * 8, "image": np.zeros((8, 6, 6, 3), np.uint8)}
    data = al.from_arrays(columns).map(Counting(), T.Tokenize(Numbers(), 9, (4,)))
    assert widths(data, 2, rank=1, world_size=4) == [4]
    assert len(calls) == 2


def test_narrowing_follows_renames_and_needs_the_lengths():
    data = counted([3, 4]).map(T.Tokenize(Numbers(), 20, "longest"))
    renamed = data.rename(tokens="ids").subset([0, 1]).rename(ids="input_ids", mask="attention")
    assert widths(renamed, 2, name="input_ids") == widths(renamed, 2, name="attention") == [4]
    with pytest.raises(PipelineError, match="'mask', which a later step removed"):
        widths(data.select("tokens"), 2)


@pytest.mark.parametrize(("padding", "shapes"), [("max_length", [40]), ((8, 16), [8, 16, 40])])
def test_a_jitted_step_compiles_once_for_each_declared_width(padding, shapes):
    import jax

    from anyloader.adapters.grain import DataLoader

    lengths = np.sort(np.random.default_rng(0).integers(2, 50, 1003))
    data = counted(lengths).map(T.Tokenize(Numbers(), 40, padding))
    traced = []

    @jax.jit
    def step(batch):
        traced.append(batch["tokens"].shape[1])
        return (batch["mask"].sum(1) * batch["valid"]).sum()

    total = sum(int(step(batch)) for batch in DataLoader(data, 32, last_batch="pad"))
    assert (traced, total) == (shapes, np.minimum(lengths, 40).sum())


def test_jax_processes_agree_on_the_longest_row():
    code = """
        import sys, jax
        jax.distributed.initialize(
            sys.argv[1], 2, int(sys.argv[2]), cluster_detection_method="deactivate",
            coordinator_bind_address=sys.argv[1],
        )
        import anyloader as al
        from anyloader.adapters.grain import DataLoader
        from anyloader.transforms import Tokenize
        from tests.text_helpers import Numbers
        data = al.from_arrays({"text": ["7", "7 7 7 7", "7 7", ""]})
        batches = list(DataLoader(data.map(Tokenize(Numbers(), 20, "longest")), 1))
        print([(b["tokens"].shape, int(b["mask"].addressable_data(0).sum())) for b in batches])
    """
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    environment = {"XLA_FLAGS": "", "JAX_PLATFORMS": "cpu"}
    processes = [start_script(code, address, rank, env=environment) for rank in (0, 1)]
    try:
        results = [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert "[((2, 6), 3), ((2, 4), 4)]" in results[0][0], results[0][1]
    assert "[((2, 6), 6), ((2, 4), 2)]" in results[1][0], results[1][1]


def test_a_missing_caption_is_a_bad_sample():
    data = al.from_arrays({"text": ["7", None, "8"]}).map(T.Tokenize(Numbers(), 4))
    with pytest.raises(al.BadSampleError, match="expected text, found None") as caught:
        widths(data, 3)
    assert "sample 1" in caught.value.__notes__[0]
    [batch] = al.Loader(data, 3, on_error="mask", num_workers=0)
    assert batch["valid"].tolist() == [True, False, True]


def test_tokenize_overwrites_no_field():
    with pytest.raises(PipelineError, match="overwrite the field 'mask'"):
        T.Tokenize(Numbers(), 4)({"text": "7", "mask": np.ones((2, 2))})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 2}, "at least 3"),
        ({"padding": "longer"}, "Did you mean 'longest'"),
        ({"padding": [4, 99]}, "99, over max_length=8"),
        ({"padding": True}, "list of lengths"),
        ({"padding": "longest", "mask": None}, "name to mask= or to lengths="),
        ({"lengths": "mask"}, "different names"),
        ({"pad_id": "[PAD]"}, "must be an integer"),
    ],
)
def test_wrong_arguments_are_refused_at_once(options, message):
    with pytest.raises(ValueError, match=message):
        T.Tokenize(Numbers(), **{"max_length": 8, **options})


def test_cleaning():
    clean = T.CleanText(strip_accents=True, lowercase=True)
    assert clean(["Café \uff21\uff22 ﬁn", "№ 5™", " a "]) == ["cafe ab fin", "no 5tm", " a "]
    clean = T.CleanText(remove=",.'!", to_space="-/", strip_end=True)
    assert clean("A man's T-shirt, red/blue!") == "A mans T shirt red blue"
    assert clean([" a\0b. -", "", "é\t"]) == [" a\0b", "", "é\t"]


def test_captions_are_drawn_evenly_and_anew_each_epoch():
    data = al.from_arrays({"captions": [["a", "b", "c"]] * 600})
    loader = al.Loader(data.map(T.RandomCaption()), 600, num_workers=0)
    [first], [second] = loader, loader
    assert list(first) == ["text", "index"] and first["text"] != second["text"]
    assert all(160 < Counter(first["text"])[each] < 240 for each in "abc")
    assert data.map(T.FirstCaption())[5] == {"text": "a"}
    assert T.RandomCaption()({"captions": "only one"}) == {"text": "only one"}
    with pytest.raises(al.BadSampleError, match="no caption"):
        T.RandomCaption()({"captions": []})


@pytest.mark.parametrize(
    ("text", "mirrored"),
    [
        ("left of the right door", "right of the left door"),
        ("Left hand, bright leftovers", "Right hand, bright leftovers"),
        ("RIGHT-hand drive, upright", "LEFT-hand drive, upright"),
        (["left.", "right"], ["right.", "left"]),
    ],
)
def test_the_caption_is_mirrored_exactly_when_the_image_is(text, mirrored):
    image, flip = picture(6, 8), T.RandomHorizontalFlipWithText()
    results = [flip({"image": image, "text": text}, rng=seed) for seed in range(12)]
    flipped = [each["text"] == mirrored for each in results]
    assert any(flipped) and not all(flipped)
    for each, was in zip(results, flipped, strict=True):
        assert_same(each, {"image": image[:, ::-1] if was else image, "text": each["text"]})
        assert was or each["text"] == text
