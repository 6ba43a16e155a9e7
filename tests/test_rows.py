import gzip
import json

import datasets
import pytest

from redraft import RedraftError
from redraft.rows import Columns, read_rows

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
        ("a.csv", b"prompt\nwell, no", "line 2: 2 cells under 1 headers"),
        ("a.csv", b'prompt\n"open', "check its quotes"),
        ("a.csv", b"prompt,Prompt\na,b", "same name"),
        ("a.csv", "prompt\né".encode("cp1252"), "not UTF-8"),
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
