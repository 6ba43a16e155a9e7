import gzip
import json
import lzma
import zipfile

import datasets
import pyarrow
import pytest

from redraft import RedraftError
from redraft.data.rows import Columns, read_rows

ROWS = [{"question": 'Zoë said "hi", then;\nleft', "answer": "007"}, {"question": "多少?", "answer": "NA"}]
PAIRS = [tuple(row.values()) for row in ROWS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CSV = 'question,answer\n"Zoë said ""hi"", then;\nleft",007\n多少?,NA\n'


def pairs(data, *columns):
    return [(row.prompt(), row.response()) for row in read_rows(data, Columns(*columns))]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", LINES.encode()),
        ("a.json", LINES.encode()),
        ("a.JSON", json.dumps(ROWS, indent=2).encode("utf-8-sig")),
        ("a.jsonl.gz", gzip.compress(LINES.encode(), mtime=0)),
        ("a.jsonl", json.dumps(ROWS).encode()),
        ("a.csv", CSV.encode()),
        ("a.csv", CSV.encode("utf-16")),
        ("a.jsonl", LINES.encode("utf-16")),
        ("a.jsonl", "".join("\ufeff" + json.dumps(row, indent=1) for row in ROWS).encode()),
        ("a.json", json.dumps({"version": 1, "data": ROWS}).encode()),
        ("a.json", json.dumps({key: [row[key] for row in ROWS] for key in ROWS[0]}).encode()),
        (
            "a.json",
            json.dumps({key: {n: row[key] for n, row in enumerate(ROWS)} for key in ROWS[0]}).encode(),
        ),
        ("a.csv.gz", gzip.compress(CSV.encode(), mtime=0)),
        ("a.jsonl.xz", lzma.compress(LINES.encode())),
        ("a.csv", f"Questions; week 3\n\n{CSV}".encode()),
        ("a.csv", f"Questions,\nExported,today\n,\n{CSV}".encode()),
        ("a.csv", CSV.replace("007\n", "007,,\nquestion,answer\n").encode()),
        ("a.csv", CSV.replace("n,a", "n, a").replace('",0', '", 0').replace("?,", "?, ").encode()),
        ("a.csv", b"sep=,\n" + CSV.encode()),
        (
            "a.csv",
            ("\n" + CSV.replace("question,a", "Question, A") + ",\n")
            .replace("\n", "\r\n")
            .encode("utf-8-sig"),
        ),
        ("a.csv", CSV.replace("n,a", "n;a").replace('",0', '";0').replace("?,", "?;").encode()),
        ("a.tsv", CSV.replace("n,a", "n\ta").replace('",0', '"\t0').replace("?,", "?\t").encode()),
    ],
)
def test_each_format_gives_the_same_rows(name, content, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert pairs(tmp_path / name) == PAIRS


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("prompt\nZoë said “5 €”".encode("cp1252"), ["Zoë said “5 €”"]),
        (b"My prompts\nprompt\nwell, no\nquestion", ["well, no", "question"]),
        (b'prompt\n"well, no"\na; b', ["well, no", "a; b"]),
        (b",prompt,kind\n0,a,question\n1,b,text", ["a", "b"]),
    ],
)
def test_tables_as_spreadsheets_save_them(content, expected, tmp_path):
    (tmp_path / "a.csv").write_bytes(content)
    assert [row.prompt() for row in read_rows(tmp_path / "a.csv")] == expected


def test_each_way_that_datasets_stores_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    whole = datasets.Dataset.from_list(ROWS)
    whole.save_to_disk("saved")
    datasets.DatasetDict(validation=whole.select([0]), test=whole).save_to_disk("splits")
    for number in range(2):
        whole.select([number]).to_csv(f"tables/test-{number}.csv")
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("a.jsonl", LINES)
    with pyarrow.output_stream("a.jsonl.zst") as compressed:
        compressed.write(LINES.encode())
    for data in (
        "a.jsonl.zst",
        "saved",
        "splits::test",
        "saved/*.arrow",
        "tables",
        "tables/test-*.csv",
        "a.zip",
    ):
        assert pairs(data) == PAIRS, data
    assert pairs("splits::test[1:]") == PAIRS[1:]
    with pytest.raises(RedraftError, match="has the splits validation, test; name one"):
        pairs("splits")


def test_a_cells_indent_is_kept(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,response\ndef f():,    return 1\n")
    assert pairs(tmp_path / "a.csv") == [("def f():", "    return 1")]


def test_a_missing_file_in_a_local_folder_is_not_taken_for_a_hub_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(datasets, "load_dataset")
    (tmp_path / "data").mkdir()
    with pytest.raises(FileNotFoundError):
        read_rows("data/prompts.ndjson")


def test_parquet_and_named_columns(tmp_path):
    datasets.Dataset.from_list(ROWS).rename_column("question", "Ask").to_parquet(
        str(tmp_path / "a[1].parquet")
    )
    assert pairs(tmp_path / "a[1].parquet", "ask") == PAIRS
    with pytest.raises(RedraftError, match=r'needs "prompt".* has only Ask, answer'):
        pairs(tmp_path / "a[1].parquet")


@pytest.mark.parametrize(
    ("name", "asked"),
    [
        ("me/sums", (None, "train")),
        ("me/sums:main:test", ("main", "test")),
        ("me/sums::test[:5]", (None, "test[:5]")),
    ],
)
def test_a_hub_name_goes_to_datasets(name, asked, monkeypatch):
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda path, name, split: ROWS * ((path, name, split) == ("me/sums", *asked)),
    )
    assert pairs(name) == PAIRS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"prompt,id\nwell, no,1", "line 2: 3 cells under 2 headers"),
        ("a.csv", b'prompt\n"open', "check its quotes"),
        ("a.csv", b"prompt,Prompt\na,b", "same name"),
        ("a.csv", "prompt\n你好吗今天怎么样".encode("gbk"), "not UTF-8"),
        ("a.csv", "prompt\nZoë".encode() + b"\xe9", "not UTF-8"),
        ("a.xlsx", b"PK", "save its sheet as CSV"),
        ("a.jsonl", b'{"prompt": "a"}\n{"prompt": "b"\n{"prompt": "c"}', "line 2: not JSON"),
        ("a.csv", b"prompt\n", "no rows"),
        ("a.json", b'[\n{"a": 1},\n]', "not JSON"),
        ("a.json", b'["a"]', "row 1: not a JSON object"),
        ("a.parquet", b"text", "cannot read"),
        ("a.gz", b"text", "gzip"),
        ("a.xml", b"<a>", "not valid XML"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(name, content, message, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(RedraftError, match=message):
        read_rows(tmp_path / name)
