"""Every reader has the same limits, and meets them before it does the work. They are scaled down here."""

import gzip
import json
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from row_files import read, write

from surefit.base.errors import UserError
from surefit.data import encoding, limits


@pytest.fixture
def limit(monkeypatch):
    return lambda name, most: monkeypatch.setattr(limits, name, getattr(limits, name)._replace(most=most))


def saved(row, kind):
    """One row in the format of that extension."""
    path, table = Path(f"row.{kind}"), pa.Table.from_pylist([row])
    if kind == "xlsx":
        book = openpyxl.Workbook()
        book.active.append(list(row))
        book.active.append(list(row.values()))
        book.save(path)
    elif kind == "parquet":
        pq.write_table(table, path)
    elif kind == "arrow":
        with pa.ipc.new_stream(str(path), table.schema) as writer:
            writer.write(table)
    elif kind in ("json", "jsonl"):
        write(path, json.dumps([row] if kind == "json" else row))
    else:
        separator = "," if kind == "csv" else "\t"
        text = "".join(separator.join(cells) + "\n" for cells in (row, row.values())).encode()
        write(path, gzip.compress(text) if kind.endswith("gz") else text)
    return path


KINDS = ["jsonl", "json", "csv", "tsv", "tsv.gz", "xlsx", "parquet", "arrow"]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "most", "more", "told"),
    [
        ("ROW", 100_000, {f"c{n}": f"{n}" * 15_000 for n in range(20)}, "longer than the limit of 100,000 c"),
        ("COLUMNS", 50, {f"c{n}": "x" for n in range(49)}, "more than the limit of 50 columns"),
        ("EXAMPLE", 1000, {"answer": "x" * 1000}, "longer than the limit of 1,000 characters"),
    ],
    ids=["row", "columns", "example"],
)
def test_a_limit_is_the_same_in_every_format(limit, kind, name, most, more, told):
    row = {"question": "q", "answer": "a"} | more
    path = saved(row, kind)
    assert read(path) == [["q", row["answer"]]]
    limit(name, most)
    with pytest.raises(UserError, match=told):
        read(path)


@pytest.mark.parametrize(
    ("name", "opening", "filling"),
    [
        ("a.jsonl.gz", '{"text": "', "x"),
        ("a.json.gz", '[{"text": "', "x"),
        ("a.csv.gz", "text\n", "x"),
        ("a.tsv.gz", "text\n", "x"),
        ("a.list.gz", "", "x"),
    ],
)
def test_an_endless_line_is_refused_without_reading_it_all(limit, name, opening, filling):
    """The file's end is damaged, so reading that far would give another error."""
    limit("ROW", 100_000)
    path = write(name, gzip.compress((opening + filling * 20_000_000).encode())[:-8] + b"damaged!")
    with pytest.raises(UserError, match="a row is longer than the limit"):
        read(path)


def test_a_quoted_cell_of_many_lines_is_one_row(limit):
    limit("ROW", 1000)
    with pytest.raises(UserError, match="line 2: a row is longer than the limit of 1,000"):
        read(write("a.csv", 'text\n"' + "line\n" * 300 + '"\n'))


def test_bad_bytes_after_a_very_long_line_are_still_named(limit):
    limit("ROW", encoding.CHUNK)
    with pytest.raises(UserError, match="long.txt: these bytes are not UTF-8"):
        read(write("long.txt", b"word " * encoding.CHUNK + b"\xff"))


@pytest.mark.parametrize("kind", ["jsonl", "json", "parquet"])
def test_values_and_turns_are_counted(limit, kind):
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant")] * 6
    limit("TURNS", 11)
    with pytest.raises(UserError, match="limit of 11 turns"):
        read(saved({"messages": turns}, kind))
    limit("VALUES", 99)
    with pytest.raises(UserError, match="limit of 99 values"):
        read(saved({"input_ids": [1] * 100}, kind))


def test_an_error_about_many_columns_is_short():
    path = tiny.write_rows(Path("wide.jsonl"), [{f"c{n}": "x" for n in range(5000)}])
    with pytest.raises(UserError, match="'c0', 'c1', .*'c19' and 4,980 more") as refusal:
        read(path)
    assert len(refusal.value.message) < 300


@pytest.mark.parametrize(("name", "filling"), [("ROW", "note:row 1 "), ("VALUES", "x\n")])
def test_a_workbook_s_cell_is_measured_before_it_is_parsed(limit, monkeypatch, name, filling):
    limit(name, 100_000)
    small = saved({"question": "q", "answer": "HERE"}, "xlsx")
    with zipfile.ZipFile(small) as old, zipfile.ZipFile("large.xlsx", "w") as new:
        for part in old.namelist():
            new.writestr(part, old.read(part).replace(b"HERE", filling.encode() * 200_000))
    monkeypatch.setattr(openpyxl, "load_workbook", None)
    with pytest.raises(UserError, match="than the limit of 100,000"):
        read("large.xlsx")


def test_the_lines_of_an_unclosed_quote_are_counted(limit):
    limit("VALUES", 99)
    with pytest.raises(UserError, match="(?s)line 2: .* 99 values or lines.*close its quotes"):
        read(write("a.csv", 'text\n"' + "x\n" * 200))
