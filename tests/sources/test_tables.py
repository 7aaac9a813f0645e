"""CSV, TSV and JSON tables, against Python's own csv and json modules."""

import csv
import io
import json
import math
import os
import pickle
import random

import numpy as np
import pytest
from PIL import Image

import anyloader as al
from anyloader._sources import windows
from anyloader._sources.tables import arrow_cache, text_files
from anyloader._storage import index
from tests.helpers import assert_same, encode, picture, run_script

CAPTIONS = ["NA", "null", "", " a, b; c ", 'a "big"\ndog\r\n', '"', "猫 🐈 é", "12", "\\", "a\tb"]
ROWS = [
    {"id": f"{7 + i:03}", "caption": caption, "n": i - 3, "score": i / 4, "ok": i % 2 == 0}
    for i, caption in enumerate(CAPTIONS)
]


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def as_csv(rows, **dialect):
    writer = csv.DictWriter(stream := io.StringIO(), list(rows[0]), **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return stream.getvalue()


def as_lines(rows, **options):
    return "".join(json.dumps(row, **options) + "\n" for row in rows)


def assert_holds(data, rows):
    """The same values and types one at a time, as whole columns and in shuffled batches."""
    assert repr([data[i] for i in range(len(data))]) == repr(rows)
    for name in rows[0]:
        column = data.source.column(name)
        assert repr(column if isinstance(column, list) else column.tolist()) == repr(
            [row[name] for row in rows]
        )
    if data._reader.columnar:
        by_row = data.map(lambda sample: sample)
        options = {"batch_size": 4, "shuffle": True, "num_workers": 0}
        assert_same(list(al.Loader(data, **options)), list(al.Loader(by_row, **options)))


FORMS = {
    "plain.csv": as_csv(ROWS),
    "bom.CSV": "\ufeff" + as_csv(ROWS),
    "semicolons.csv": as_csv(ROWS, delimiter=";"),
    "declared.csv": "sep=;\r\n" + as_csv(ROWS, delimiter=";"),
    "tabs.csv": as_csv(ROWS, delimiter="\t"),
    "all_quoted.csv": as_csv(ROWS, quoting=csv.QUOTE_ALL),
    "empty_rows.csv": "\n,,,,\n" + as_csv(ROWS, lineterminator="\r\n\r\n") + ",,,,\n  \n",
    "trailing.csv": as_csv(ROWS, lineterminator=",\r\n"),
    "no_last_newline.csv": as_csv(ROWS).rstrip(),
    "plain.tsv": as_csv(ROWS, delimiter="\t"),
    "all_quoted.tsv": as_csv(ROWS, delimiter="\t", quoting=csv.QUOTE_ALL),
    "array.json": json.dumps(ROWS),
    "pretty.json": "\ufeff\n" + json.dumps(ROWS, indent=2, ensure_ascii=False),
    "lines.json": as_lines(ROWS),
    "lines.jsonl": as_lines(ROWS, separators=(",", ":"), ensure_ascii=False).rstrip(),
    "windows.jsonl": "\ufeff" + as_lines(ROWS).replace("\n", "\r\n\r\n"),
}


@pytest.mark.parametrize("window", [64, 1 << 20])
@pytest.mark.parametrize("name", FORMS)
def test_text_survives_exactly_however_it_was_saved(tmp_path, monkeypatch, name, window):
    monkeypatch.setattr(windows, "_WINDOW_BYTES", window)
    monkeypatch.setattr(windows, "_GROWN_BYTES", window)
    monkeypatch.setattr(arrow_cache, "RUN_BYTES", 2 * window)
    monkeypatch.setattr(text_files, "_SMALL_BYTES", window)
    data = al.table(write(tmp_path / name, FORMS[name]))
    assert data._reader.columnar
    assert_holds(data, ROWS)


def test_several_files_of_any_format_are_one_table_with_one_type_for_each_column(tmp_path):
    files = [
        write(tmp_path / "a.csv", "id,x\n1,1\n2,2\n"),
        write(tmp_path / "b.csv", "x;id\n2.5;007\n"),
        write(tmp_path / "c.csv", "id,x\n"),
        write(tmp_path / "d.tsv", 'id\tx\n"q" r\t4\n'),
        write(tmp_path / "e.jsonl", '{"x": 5, "id": "z"}'),
    ]
    pairs = [("1", 1.0), ("2", 2.0), ("007", 2.5), ('"q" r', 4.0), ("z", 5.0)]
    rows = [{"id": id_, "x": x} for id_, x in pairs]
    for given in (files, tmp_path, tmp_path / "*.*"):
        assert_holds(al.table(given), rows)


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1", " -2 ", '"3"'], [1, -2, 3]),
        (["1", "2.50", "1e3", ".5"], [1.0, 2.5, 1000.0, 0.5]),
        (["9223372036854775807", "-9223372036854775808"], [2**63 - 1, -(2**63)]),
        (["TRUE", "false"], [True, False]),
        (["1.5", "", "nan"], [1.5, math.nan, math.nan]),
        *(
            (cells, cells)
            for other in ("007", "NA", "+1", "-0", "1_0", "1e", "-", "true", "0x1", "12e3456", "٣")
            for cells in [["1", other]]
        ),
        (["1", "9223372036854775808"], ["1", "9223372036854775808"]),
        (["0.5", "9007199254740993"], ["0.5", "9007199254740993"]),
    ],
)
def test_a_csv_column_is_numbers_only_if_nothing_is_lost(tmp_path, cells, values):
    path = write(tmp_path / "t.csv", "caption,x\n" + "".join(f"5,{cell}\n" for cell in cells))
    assert_holds(al.table(path), [{"caption": "5", "x": value} for value in values])


@pytest.mark.parametrize("cells", [["1", "2", "n/a"], ["1", "2", "1,000"], ["7", "", "1.250,5"]])
def test_a_cell_that_keeps_numbers_as_text_is_named(tmp_path, cells):
    path = write(tmp_path / "t.csv", "id;x\n" + "".join(f"00{len(c)};{c}\n" for c in cells))
    with pytest.warns(UserWarning, match=f"line 4: '{cells[2]}' is not a plain number") as caught:
        assert al.table(path).source.column("x") == cells
    assert [each.filename for each in caught] == [__file__]


def test_gaps_in_integers_warn_and_can_be_filled(tmp_path):
    for path, line in (
        (write(tmp_path / "t.csv", "a,n\nx,1\ny,\n"), 3),
        (write(tmp_path / "t.jsonl", '{"a": "x", "n": 1}\n{"a": "y", "n": null}'), 2),
    ):
        with pytest.warns(UserWarning, match=f"line {line}: 'n' is empty.*fill=") as caught:
            assert_holds(al.table(path), [{"a": "x", "n": 1.0}, {"a": "y", "n": math.nan}])
        assert caught[0].filename == __file__
        assert_holds(al.table(path, fill={"n": -1}), [{"a": "x", "n": 1}, {"a": "y", "n": -1}])
        strict = al.table(path, types={"n": "int"})
        with pytest.raises(al.BadSampleError, match=f"line {line}.*'n' cannot be read as int64"):
            strict.source.column("n")
        (batch,) = al.Loader(strict, batch_size=2, on_error="mask")
        assert batch["valid"].tolist() == [True, False]


def test_json_types_are_settled_for_the_whole_file(tmp_path):
    rows = [{"id": 1, "box": [1, 2], "m": {"w": 1}}, {"m": {"w": 2}, "box": [0.5, 2], "id": "b"}]
    path = write(tmp_path / "t.jsonl", as_lines(rows))
    with pytest.raises(ValueError, match=r"'id' holds int64.*line 1.*text.*line 2.*types="):
        al.table(path)
    data = al.table(path, types={"id": str})
    assert repr(data[0]) == repr({"id": "1", "box": [1.0, 2.0], "m": {"w": 1}})
    (batch,) = al.Loader(data, batch_size=2, num_workers=0)
    assert batch["box"].tolist() == [[1, 2], [0.5, 2]]
    with pytest.warns(UserWarning, match="read as text"):
        data = al.table(write(path, as_lines([{"hash": 2**64 - 1}, {"hash": 1}])))
    assert_holds(data, [{"hash": str(2**64 - 1)}, {"hash": "1"}])


def test_a_missing_key_or_column_is_named(tmp_path):
    path = write(tmp_path / "t.jsonl", '{"a": 1, "b": "x"}\n\n{"a": 2}\n')
    with pytest.raises(ValueError, match=r"t\.jsonl, line 3: there is no 'b'.*fill="):
        al.table(path)
    assert_holds(al.table(path, columns=["a"]), [{"a": 1}, {"a": 2}])
    assert_holds(al.table(path, fill={"b": ""}), [{"a": 1, "b": "x"}, {"a": 2, "b": ""}])
    files = [write(tmp_path / "a.csv", "a\n1\n"), write(tmp_path / "b.csv", "a,b\n2,3\n")]
    with pytest.raises(ValueError, match=r"a\.csv, line 2: there is no 'b'"):
        al.table(files)
    assert_holds(al.table(files, fill={"b": 0}), [{"a": 1, "b": 0}, {"a": 2, "b": 3}])
    with pytest.raises(ValueError, match=r"t\.jsonl has no column 'image'.*image_column="):
        al.table(path, image_root=tmp_path)
    with pytest.raises(ValueError, match=r"has no column 'bb'\. Did you mean 'b'"):
        al.table(path, columns=["bb"])


@pytest.mark.parametrize(
    "captions",
    [
        ['"Stop" she said', "b", "c"],
        ['"never closed', "b", "c"],
        ['"opens here', "b", 'and closes here"'],
        ['"Jaws"', 'a 5" nail', "c"],
    ],
)
def test_quotes_in_a_tsv_that_was_written_without_quoting_are_text(tmp_path, captions):
    text = "n\tcaption\n" + "".join(f"{n}\t{each}\n" for n, each in enumerate(captions))
    rows = [{"n": n, "caption": each} for n, each in enumerate(captions)]
    assert_holds(al.table(write(tmp_path / "t.tsv", text)), rows)


def test_options_for_files_without_a_plain_header(tmp_path):
    rows = [{"a": "x, y", "b": 1}]
    assert_holds(al.table(write(tmp_path / "t.csv", 'a, b\n"x, y", 1\n')), rows)
    assert_holds(
        al.table(write(tmp_path / "t.csv", "x, y;1\n"), names=["a", "b"], delimiter=";"), rows
    )
    assert_holds(
        al.table(write(tmp_path / "t.csv", 'My "list\n\na|b\nx, y|1\n'), skip_lines=1), rows
    )
    assert_holds(al.table(write(tmp_path / "t.txt", "a\tb\rx, y\t1\r"), format="tsv"), rows)
    assert al.table(write(tmp_path / "t.csv", ",a,b\n0,x,y\n")).source.fields[0] == "unnamed_0"


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.csv", 'a,b\n1,"x\ny"\n2,x,y\n', "line 4: expected 2 cells.*found 3"),
        ("t.csv", "a,b\r\n1,2\r\n3\r\n", "line 3: expected 2 cells.*found 1"),
        ("t.csv", 'a,b\n1,x\n2,"open\n3,y\n', "line 3: the file ends inside.*quoted=False"),
        ("t.csv", 'a,b\n1,"x" y\n', "line 2: text follows a closing quote"),
        ("t.csv", "Export\na,b\n1,2\n", "line 2: .*skip_lines"),
        ("t.csv", "Export\na;b\n1;2\n", "line 1: .*skip_lines"),
        ("t.csv", "Export,,\na,b,c\n1,2,3\n", "line 1: .*skip_lines"),
        ("t.csv", "a.jpg,a dog\nb.jpg,a cat\n", r"line 1: .*names=\["),
        ("t.csv", "a,a\n1,2\n", "line 1: the header has 'a' twice"),
        ("t.csv", "a,b;c\n1,2;3\n", "line 1: .*delimiter="),
        ("t.csv", b"a,b\n1,x\n2,caf\xe9\n", "line 3: this is not UTF-8"),
        ("t.csv", "a,b\n1,2\n".encode("utf-16"), "line 1: this is not UTF-8"),
        ("t.csv", "a,b\n", "has no rows"),
        ("t.csv", "", "is empty"),
        ("t.csv.gz", "a", "not gzip"),
        ("t.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', "line 2: this row is not valid JSON"),
        ("t.jsonl", '{"a": 1}\n{"a": "x}\n{"a": "y"}\n', "line 2: this row is not valid JSON"),
        ("t.jsonl", '{"a": 1}\n{"a": 01}\n', "line 2: this row is not valid JSON"),
        ("t.jsonl", '{"a": 1}\n[1]\n', "line 2: expected a row"),
        ("t.jsonl", '{"a": 1}\n{"a": 1, "a": 2}\n', "line 2: a key comes twice"),
        ("t.jsonl", b'{"a": "x"}\n{"a": "\xe9"}\n', "line 2: this is not UTF-8"),
        ("t.jsonl", '{"a": ' + "[" * 70 + "]" * 70 + "}", "line 1: .*limit of 64 levels"),
        ("t.jsonl", '{"a": ' + "[" * 99_999, "line 1: .*limit of 64 levels"),
        ("t.jsonl", as_lines({f"k{n}": 1} for n in range(2000)), "2,000 different keys"),
        ("t.json", '[\n{"a": 1},\n{"a": 2}', "line 4: the file ends inside its array"),
        ("t.json", '[{"a": 1}]\n[{"a": 2}]', "line 2: expected a row"),
        ("t.json", '{"data": [{"a": 1}]}', r"holds one object, with the keys \['data'\]"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_malformed_file_is_refused_with_its_line(tmp_path, name, content, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        al.table(write(tmp_path / name, content))


@pytest.mark.parametrize(("name", "start"), [("t.csv", 'a,b\n1,"'), ("t.jsonl", '\n{"a": "')])
def test_an_endless_row_is_refused_at_the_limit(tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(windows, "_WINDOW_BYTES", 64)
    monkeypatch.setattr(windows, "MAX_ROW_BYTES", 1000)
    with pytest.raises(ValueError, match="line 2: this row is over the limit of 1,000 bytes"):
        al.table(write(tmp_path / name, start + "x" * 10_000))


def test_images_come_from_their_paths(tmp_path):
    (tmp_path / "pictures").mkdir()
    files = [write(tmp_path / "pictures" / f"{n}.jpg", encode(picture(8, 9, n))) for n in range(3)]
    text = f"File,n\npictures/0.jpg,0\npictures\\1.jpg,1\n{files[2]},2\ngone.jpg,3\n,4\n"
    path = write(tmp_path / "t.csv", text + "http://127.0.0.1:1/a.jpg,5\n")
    data = al.table(path, image_column="file")
    for n, file in enumerate(files):
        assert_same(data[n], {"image": np.asarray(Image.open(file)), "n": n})
    for n, message in ((3, r"gone\.jpg.*image_root="), (4, "expected an image"), (5, "is a URL")):
        with pytest.raises(al.BadSampleError, match=rf"t\.csv, line {n + 2}: .*{message}"):
            data[n]
    assert data.source.column("image")[3] == "gone.jpg"
    assert al.Dataset(data.source.narrow(["n"]))._reader.columnar
    assert al.table(path, image_column=None)[3] == {"File": "gone.jpg", "n": 3}
    inside = write(tmp_path / "t.json", '[{"image": "1.jpg"}]')
    assert_same(al.table(inside, tmp_path / "pictures")[0]["image"], data[1]["image"])


def test_the_index_is_reused_and_follows_the_file(tmp_path, monkeypatch):
    monkeypatch.setattr(index, "is_settled", lambda date: True)
    monkeypatch.setattr(index, "_WORTH_SECONDS", 0)
    monkeypatch.setattr(text_files, "_SMALL_BYTES", 0)
    path = write(tmp_path / "t.jsonl", as_lines(ROWS))
    first = al.table(path)
    with monkeypatch.context() as patch:
        patch.delattr(windows, "unpacked")
        assert_holds(pickle.loads(pickle.dumps(al.table(path))), ROWS)
    assert (
        al.table(write(tmp_path / "copy.jsonl", as_lines(ROWS)))._reader.identity
        == first._reader.identity
    )
    write(path, as_lines(ROWS[:2]))
    assert al.table(path)._reader.identity != first._reader.identity
    with pytest.raises(ValueError, match="after the dataset was opened"):
        next(iter(al.Loader(first, batch_size=10, on_error="replace")))


@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="Reads Linux's counters.")
def test_a_workers_own_memory_does_not_grow_with_the_rows(tmp_path):
    for count in (1_000, 400_000):
        write(tmp_path / f"{count}.jsonl", '{"caption": "a photo of a dog", "n": 1}\n' * count)
    script = """
        import re, sys, anyloader as al

        def memory(samples):
            return int(re.search(r"RssAnon:\\s*(\\d+)", open("/proc/self/status").read())[1])

        for path in sys.argv[1:]:
            options = dict(batch_size=500, shuffle=True, num_epochs=None, collate_fn=memory)
            with al.Loader(al.table(path), num_workers=1, **options) as loader:
                print(max(kilobytes for kilobytes, _ in zip(loader, range(20))))
    """
    few, many = map(int, run_script(script, *sorted(tmp_path.iterdir())).split())
    assert many - few < 3_000  # The rows would take 100 MB as dicts, and their index 7 MB.


def random_text(rng):
    return "".join(rng.choices("ab ,;\"'\\\t\n\r{}[]:é🐈", k=rng.randrange(6)))


def mutated(rng, text):
    data = bytearray(text.encode())
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(len(data) + 1)
        data[at : at + rng.randrange(3)] = rng.choices(b'",\n\r\\{}[]:1 a\xff', k=rng.randrange(3))
    return bytes(data)


def test_random_csv_reads_as_the_csv_module_does_or_is_refused(tmp_path, monkeypatch):
    rng, read = random.Random(0), 0
    for trial in range(500):
        monkeypatch.setattr(windows, "_WINDOW_BYTES", rng.choice([4, 16, 4096]))
        rows = [{"a": "k" + random_text(rng), "b": random_text(rng)} for _ in range(4)]
        body = as_csv(rows).partition("\n")[2]
        content = b"a,b\n" + (mutated(rng, body) if trial % 4 else body.encode())
        path = write(tmp_path / f"{trial}.csv", content)
        try:
            data = al.table(path, types={"a": str, "b": str}, quoted=True)
        except ValueError as error:
            assert trial % 4
            assert str(path) in str(error)
            continue
        found = [list(data[i].values()) for i in range(len(data))]
        expected = list(csv.reader(io.StringIO(content.decode(), newline="")))[1:]
        # The csv module keeps spaces after a closing quote, and rows of nothing.
        tidy = [
            [[cell.rstrip(" ") for cell in row] for row in each if "".join(row).strip(" \t")]
            for each in (found, expected)
        ]
        assert tidy[0] == tidy[1]
        assert data.source.column("b") == [b for _, b in found]
        assert trial % 4 or found == expected
        read += 1
    assert read > 200


def test_random_json_reads_as_the_json_module_does_or_is_refused(tmp_path, monkeypatch):
    rng, read = random.Random(0), 0
    for trial in range(500):
        monkeypatch.setattr(windows, "_WINDOW_BYTES", rng.choice([4, 16, 4096]))
        rows = [
            {'a"': random_text(rng), "b": [{random_text(rng): [rng.randrange(99)]}], "c": n}
            for n in range(3)
        ]
        text = json.dumps(rows, indent=rng.choice([None, 1]), ensure_ascii=rng.random() < 0.5)
        content = mutated(rng, text) if trial % 4 else text.encode()
        path = write(tmp_path / f"{trial}.json", content)
        try:
            data = al.table(path)
        except ValueError as error:
            assert trial % 4
            assert str(path) in str(error)
            continue
        try:
            expected = json.loads(content)
        except ValueError:  # Only the commas between rows are not checked.
            expected, rest = [], content.decode().strip()[1:]
            while (rest := rest.lstrip(", \r\n")) != "]":
                row, end = json.JSONDecoder().raw_decode(rest)
                expected, rest = [*expected, row], rest[end:]
        assert [data[i] for i in range(len(data))] == expected
        assert data.source.column('a"') == [row['a"'] for row in expected]
        read += 1
    assert read > 140


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize(
    "above", ["Captions\n", "\ufeffMy list@@\r\n@@\r\n", 'Made 1 May, "v2"\n\nBy us\n']
)
def test_a_title_above_a_usual_header_is_passed_over(tmp_path, above, delimiter):
    rows = [{"file_name": "a", "caption": "A dog", "n": n} for n in range(3)]
    content = above.replace("@", delimiter) + as_csv(rows, delimiter=delimiter)
    assert_holds(al.table(write(tmp_path / "t.csv", content)), rows)


@pytest.mark.parametrize("cell", ["x", "x;y", "id"])
def test_a_row_that_holds_a_usual_name_is_no_header(tmp_path, cell):
    rows = [{"a": "text", "b": cell}] * 3
    assert_holds(al.table(write(tmp_path / "t.csv", as_csv(rows))), rows)
