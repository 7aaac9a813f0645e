"""Text tables lose no row and gain none: headers, titles, quotes, compression, encodings, ids."""

import bz2
import gzip
import json
import lzma
import random

import pyarrow as pa
import pytest

import anyloader as al
from anyloader._sources.tables import json_rows
from tests.sources.test_tables import ROWS, as_csv, as_lines, assert_holds, write


def column(data, name):
    values = data.source.column(name)
    return values if isinstance(values, list) else values.tolist()


@pytest.mark.parametrize(
    "text",
    [
        "1.jpg#0\tA child in pink .\n1.jpg#1\tA girl climbs .\n",
        "v1.mp4,cooking\nv2.mp4,running\n",
        "1001,3\n1002,7\n",
        "0,1\n1,0\n",
        "img_001,cat\nimg_002,dog\n",
        "n01440764,tench\nn01443537,goldfish\n",
        "9f3ab2c1,cat\ne04d77aa,dog\n",
        "train/a,cat\ntrain/b,dog\n",
        "7,title\n8,body\n9,title\n",
        "7,Nice image\n8,Blurry\n",
        "2024-01-05,rain\n2024-01-06,sun\n",
        "spam,ham\neggs,ham\n",
        "a dog\na cat\n",
        "The dog runs home\nBirds sing\n",
        "1001,3\n",
        "apple,red\npear,green\n",
        "cat\ndog\nrose\n",
        "apple,NA\npear,1\nplum,2\n",
        "1001,question\n1002,answer\n",
        "text,1\nspeech,0\n",
        "img_001,picture\nimg_002,drawing\n",
        "Name,true\nada lovelace,false\n",
        "A dog runs home,photo\nBirds sing at dawn,sketch\n",
        "a.jpg,image\nb.wav,sound\n",
        "apple,image\npear,text\n",
        "Lima,Peru\nOslo,Norway\nLa Paz,Bolivia\n",
    ],
)
@pytest.mark.filterwarnings("ignore:.*is not a plain number")
def test_a_first_line_that_looks_like_a_row_is_not_taken_for_a_header(tmp_path, text):
    path, lines = write(tmp_path / "t.csv", text), text.splitlines()
    with pytest.raises(ValueError, match=r"t\.csv, line 1: .*names=\[.*header=True"):
        al.table(path)
    names = ["a", "b"][: len(lines[0].replace("\t", ",").split(","))]
    assert len(al.table(path, names=names)) == len(lines)
    if len(lines) > 1:
        assert len(al.table(path, header=True, image_column=None)) == len(lines) - 1


@pytest.mark.parametrize(
    "text",
    [
        "country,2019,2020,2021\nChad,1,2,3\n",
        "id,0,1\n7,0.5,0.25\n",
        "0,1,2,3\n5,6,7,8\n",
        "First Name,Last Name\nAda,Smith\n",
        "What is your age?,Where do you live?\n31,Lima\n",
        "Image Name,Finding Labels\na,Mass\n",
        "Sepal.Length,x1\n5.1,2\n",
        "name,2019,2020\nChad,1,2\n",
        "name,0,1\nAda,0.5,0.25\n",
        "name,colour\napple,red\n",
        "name,Place of birth\nAda,Rio de Janeiro\n",
        "question,answer\nname,title\n",
        "en,de\nA dog runs.,Ein Hund läuft.\n",
        "sentence1,sentence2\nSome text,More of that\n",
    ],
)
def test_ordinary_headers_need_no_argument(tmp_path, text):
    data = al.table(write(tmp_path / "t.csv", text))
    assert (len(data), data.source.fields) == (1, text.splitlines()[0].split(","))


def test_no_row_is_taken_for_a_title_and_no_title_for_a_header(tmp_path):
    cells = ["A dog", "text, image", "black, white"]
    assert column(al.table(write(tmp_path / "t.tsv", "\n".join(["en", *cells]))), "en") == cells
    cells = ["A dog", "id;x"]
    assert column(al.table(write(tmp_path / "t.csv", "\n".join(["en", *cells]))), "en") == cells
    cells = ["A dog", "text|image", "black|white"]
    assert column(al.table(write(tmp_path / "t.csv", "\n".join(["id", *cells]))), "id") == cells
    path = write(tmp_path / "t.csv", "Export\ncaption\nA dog\n")
    with pytest.raises(ValueError, match=r"line 1: this could be a title.*skip_lines"):
        al.table(path)
    assert column(al.table(path, skip_lines=1), "caption") == ["A dog"]
    with pytest.raises(ValueError, match="line 1: this could be a title"):
        al.table(write(path, "Details,,Values\nid,caption,votes\n1,A dog,3\n"))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        ("fruit,colour\napple,red\npear,green\n", {"columns": ["fruit", "colour"]}),
        ("fruit,colour\napple,red\npear,green\n", {"types": {"fruit": str}}),
        ("fruit,colour\napple,red\npear,red\n", {}),
        (",fruit\n0,apple\n1,pear\n", {}),
        ("Fruit,Colour\napple,red\npear,green\n", {}),
        ("fruit,skin_colour\napple,red\npear,green\n", {}),
    ],
)
def test_plain_words_are_a_header_if_the_caller_or_a_column_shows_it(tmp_path, text, options):
    data = al.table(write(tmp_path / "t.csv", text), **options)
    assert column(data, text.lstrip(",")[:5]) == ["apple", "pear"]


@pytest.mark.parametrize("start", ["", "\ufeff"])
def test_a_header_that_comes_again_is_no_row(tmp_path, start):
    parts = (f"{start}caption,n\r\nmy caption,{n}\r\n" for n in range(300))
    assert column(al.table(write(tmp_path / "t.csv", "".join(parts))), "n") == [*range(300)]


@pytest.mark.parametrize(
    ("rows", "problem"),
    [
        (",kg,cm\na,1,2\nb,2,3", "line 2: .*units"),
        (",-,-\na,1,2\nb,2,3", "line 2: .*units"),
        ("a,1,2\nb,2,3\nTotal,3,", "line 4: .*totals"),
        ("a,-,-\nb,1,2\nc,2,3", None),
        (",NA,NA\nb,1,2\nc,2,3", None),
        ("Total,1,2\nPartial,2,3\nTotal,3,1", None),
    ],
)
def test_units_and_totals_are_rows_only_if_the_caller_says_so(tmp_path, rows, problem):
    path, types = write(tmp_path / "t.csv", f"name,mass,size\n{rows}"), {"mass": str, "size": str}
    if problem:
        with pytest.raises(ValueError, match=f"{problem}.*header=True"):
            al.table(path, types=types)
    assert len(al.table(path, types=types, header=bool(problem))) == 3


def test_quotes_that_spark_escaped_with_backslashes_are_quotes(tmp_path):
    text = 'caption,n\n"a \\"big\\", dog",1\n"5\\" C:\\\\",2\nC:\\d,3\n"",4\n'
    data = al.table(write(tmp_path / "t.csv", text))
    assert column(data, "caption") == ['a "big", dog', '5" C:\\', "C:\\d", ""]
    data = al.table(write(tmp_path / "t.csv", 'caption,n\n"C:\\",1\n'))
    assert column(data, "caption") == ["C:\\"]


def test_spark_s_empty_parts_have_no_rows_and_a_missing_one_is_refused(tmp_path):
    parts = {
        "0-ab-c000.csv": b"",
        "1-ab-c000.csv.gz": gzip.compress(b""),
        "3-ab-c000.csv": b"id\n7",
    }
    for name, content in parts.items():
        write(tmp_path / f"part-0000{name}", content)
        (tmp_path / f".part-0000{name}.crc").touch()
    (tmp_path / "_SUCCESS").touch()
    assert column(al.table(tmp_path), "id") == [7]
    (tmp_path / ".part-00004-ab-c000.csv.crc").touch()
    with pytest.raises(FileNotFoundError, match=r"part-00004-ab-c000\.csv, but lacks"):
        al.table(tmp_path)


@pytest.mark.parametrize("missing", [0, 2])
def test_a_gap_among_spark_s_parts_is_refused_unless_it_is_meant(tmp_path, missing):
    files = [write(tmp_path / f"part-0000{n}-5e1f-c000.csv", f"id\n{n}") for n in range(4)]
    assert column(al.table(tmp_path), "id") == [0, 1, 2, 3]
    files.pop(missing).unlink()
    for given in (tmp_path, tmp_path / "*.csv"):
        with pytest.raises(FileNotFoundError, match=f"lacks part-0000{missing}.*as a list"):
            al.table(given)
    assert len(al.table(files)) == 3
    assert column(al.table(tmp_path / "part-0000[13]*"), "id") == [1, 3]
    (tmp_path / "year=2020").mkdir()
    for file in files:
        file.rename(tmp_path / "year=2020" / file.name)
    assert len(al.table(tmp_path)) == 3


STRAYS = ["A man .", '" Open all night', "A dog .", 'A sign says stop "', "A cat ."]


@pytest.mark.parametrize("delimiter", ["\t", "|", "| ", ",", ";"])
def test_two_stray_quotes_join_no_rows(tmp_path, delimiter):
    lines = [("name", "comment"), *((f"{n}.jpg", text) for n, text in enumerate(STRAYS))]
    path = write(tmp_path / "t.csv", "\n".join(map(delimiter.join, lines)))
    if delimiter in ",;":
        with pytest.raises(ValueError, match=r"line 3: .*quoted=False.*quoted=True"):
            al.table(path)
        assert len(al.table(path, quoted=True)) == 3
    assert (
        column(al.table(path, quoted=None if delimiter not in ",;" else False), "comment") == STRAYS
    )


def test_a_cell_of_several_lines_that_are_unlike_the_rows_is_one_cell(tmp_path):
    rows = [{"name": "1.jpg", "caption": "A dog\nrunning, fast"}, {"name": "2.jpg", "caption": "x"}]
    assert_holds(al.table(write(tmp_path / "t.csv", as_csv(rows))), rows)


PACKERS = {
    "gz": lambda data: gzip.compress(data[:50]) + gzip.compress(data[50:]),
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.mark.parametrize("packing", PACKERS)
@pytest.mark.parametrize("name", ["t.tsv", "t.jsonl"])
def test_compressed_tables_are_the_same_as_plain_ones(tmp_path, name, packing):
    text = as_lines(ROWS) if name == "t.jsonl" else as_csv(ROWS, delimiter="\t")
    packed = PACKERS[packing](text.encode())
    data = al.table(path := write(tmp_path / f"{name}.{packing}", packed))
    assert_holds(data, ROWS)
    assert data._reader.identity == al.table(write(tmp_path / name, text))._reader.identity
    assert_holds(al.table(tmp_path), ROWS)  # The folder has both, as `gunzip --keep` leaves it.
    with pytest.raises(ValueError, match=f"{path.name} is cut short"):
        al.table(write(path, packed[:-20]))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_an_encoding_is_used_as_given_and_never_guessed(tmp_path, encoding):
    rows = [{"text": "café\r\n€", "n": 1}] * 2
    for name, text in (("t.csv", as_csv(rows)), ("t.jsonl", as_lines(rows, ensure_ascii=False))):
        path = write(tmp_path / name, text.encode(encoding))
        assert_holds(al.table(path, encoding=encoding), rows)
        with pytest.raises(ValueError, match=r"not UTF-8.*encoding="):
            al.table(path)
        with pytest.raises(ValueError, match=f"{name} is not ascii"):
            al.table(path, encoding="ascii")


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("x", ["12e345", "77"]),
        ("x", ["123456e7", "12345678"]),
        ("x", ["1.5e999", "2"]),
        ("id", ["1.10", "2.20"]),
        ("imageId", ["4e2", "512"]),
    ],
)
def test_ids_that_look_like_floats_stay_as_written(tmp_path, name, cells):
    assert column(al.table(write(tmp_path / "t.csv", "\n".join([name, *cells]))), name) == cells


@pytest.mark.parametrize(
    "cells", [["1.10", "1.9", "1.1"], ["1.10", "1.11", "2.30"], ["1.10"], ["1.10", "nan", "1.1"]]
)
def test_cells_like_the_numbers_of_sections_keep_their_last_zero(tmp_path, cells):
    path = write(tmp_path / "t.csv", "\n".join(["x", *cells]))
    with pytest.warns(UserWarning, match=r"line 2: '1\.10'.*types=") as caught:
        assert column(al.table(path), "x") == cells
    assert caught[0].filename == __file__
    assert column(al.table(path, types={"x": float}), "x")[0] == 1.1


@pytest.mark.parametrize(
    "text",
    [
        "x 1.10 12.50 3",
        "x 1.10 2.75",
        "x 0.10 0.20",
        "x 1.100 2.200",
        "x -1.10 1.1",
        "x 1.0 0.25",
        "x 1e-05 25e-4 1e+20 5e-324",
        "unit_price 1.10 2.5",
    ],
)
def test_measurements_with_a_last_zero_are_numbers(tmp_path, text):
    name, *cells = text.split()
    path = write(tmp_path / "t.csv", text.replace(" ", "\n"))
    assert column(al.table(path), name) == [*map(float, cells)]


@pytest.mark.parametrize(
    ("content", "remedy"),
    [
        ({"1.jpg": "a cat", "2.jpg": "a dog"}, "pandas"),
        ({"text": {"0": "a", "1": "b"}}, "pandas"),
        ({"data": [{"text": "a"}]}, "list of rows by itself"),
        ({"images": [{"id": 1}], "annotations": []}, "coco_captions"),
    ],
)
def test_one_json_object_is_not_a_row(tmp_path, content, remedy):
    path = write(tmp_path / "t.json", json.dumps(content))
    write(tmp_path / "other.jsonl", as_lines(ROWS))
    for given in (path, tmp_path):
        with pytest.raises(ValueError, match=rf"t\.json holds one object.*{remedy}") as caught:
            al.table(given)
        assert ("coco_captions" in str(caught.value)) == (remedy == "coco_captions")
    assert al.table(path, format="jsonl")[0] == content


def test_files_of_one_object_are_rows_among_their_like(tmp_path):
    rows = [{"text": "a", "tags": ["x"]}, {"text": "b", "tags": []}, {"text": "c", "tags": ["y"]}]
    files = [write(tmp_path / f"{n}.json", as_lines(rows[n::2])) for n in range(2)]
    assert column(al.table(files), "text") == ["a", "c", "b"]
    files = [write(tmp_path / f"{n}.json", json.dumps(row)) for n, row in enumerate(ROWS)]
    assert_holds(al.table(files), ROWS)


def test_arrow_reads_json_lines_exactly_as_python_does(tmp_path, monkeypatch):
    rng = random.Random(0)
    texts = ["1", "-0", "1.0", "0.1", "1e400", "2.5e-3", "NaN", "true", "null", '"2020-01-01"']
    texts += ['"\\ud83d"', '"\\udc00"', '"é\\u0000"', str(2**53 + 1), str(2**63), "[1]", "01"]

    def read(path):
        try:
            data = al.table(path, types={"x": str})
        except ValueError as error:
            return str(error)
        return [(data[n], data.source.locate(n)) for n in range(len(data))], data._reader.identity

    for trial in range(150):
        pool = rng.sample(texts, rng.choice([1, 2]))
        lines = [f'{{"x": {rng.choice(pool)}}}' + rng.choice(["\n"] * 9 + ["\n\n"]) for _ in "abc"]
        found = read(path := write(tmp_path / f"{trial}.jsonl", "".join(lines)))
        with monkeypatch.context() as patch:
            patch.setattr(json_rows, "_flat_lines", lambda window: None)
            patch.setenv("ANYLOADER_CACHE", str(tmp_path / "other"))
            assert found == read(path)


def test_whole_numbers_with_gaps_are_not_rounded_for_jax(tmp_path):
    from anyloader.adapters.grain import DataLoader

    path = write(tmp_path / "t.csv", "id,small,real\n" + "20240131,5,20240131.5\n,,1\n" * 4)
    with pytest.warns(UserWarning, match="is empty here"):
        data = al.table(path)
    with pytest.raises(OverflowError, match=r"id.* holds 20240131"):
        next(iter(DataLoader(data, 8, num_workers=0)))
    batch = next(iter(DataLoader(data.select("small", "real"), 8, num_workers=0)))
    assert (batch["small"][0], batch["real"][0]) == (5, 20240132)
    filled = al.table(path, fill={"id": -1}, columns=["id"])
    assert next(iter(DataLoader(filled, 8, num_workers=0)))["id"].tolist() == [20240131, -1] * 4
