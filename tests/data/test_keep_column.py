"""--keep_column: a number from each row, as people save it, at that row's targets."""

import io
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from running import basics, make_job

from surefit import checks, forward
from surefit.base.errors import UserError

WEIGHTS = [0.125, 2, -1]
ROWS = [{"text": text, "weight": weight} for text, weight in zip(tiny.sentences(3), WEIGHTS, strict=True)]


def table(*weights, separator=";"):
    lines = (f"{row['text']}{separator}{weight}\r\n" for row, weight in zip(ROWS, weights, strict=False))
    Path("d.csv").write_text(f"text{separator} Weight\r\n" + "".join(lines), "utf-8-sig", newline="")
    return "d.csv"


def workbook():
    book, file = openpyxl.Workbook(), io.BytesIO()
    for row in [ROWS[0], *map(dict.values, ROWS)]:
        book.active.append(list(row))
    book.active["B2"].number_format, book.active["B3"].number_format = "0.0", "0%"
    book.save(file)
    Path("d.xlsx").write_bytes(file.getvalue())
    return "d.xlsx"


FILES = {
    "jsonl": lambda: tiny.write_rows(Path("d.jsonl"), ROWS),
    "csv": lambda: table("1.25e-1", " 2 ", "-1", separator=","),
    "decimal comma": lambda: table("0,125", "2,0", "-1"),
    "formatted cells": workbook,
    "parquet": lambda: pq.write_table(pa.Table.from_pylist(ROWS), "d.parquet") or "d.parquet",
}


@pytest.mark.parametrize("kind", FILES)
def test_each_target_gets_its_row_s_number_across_blocks(zoo, kind):
    job = make_job(basics(zoo["gpt2"], FILES[kind]()), "--keep_column weight --block_size 7")
    lengths = [len(job.tokenizer.encode(row["text"])) + 1 for row in ROWS]
    by_token = torch.tensor(WEIGHTS).repeat_interleave(torch.tensor(lengths))
    micro = job.train.batch(range(len(job.train)))
    batch = forward.to_device(micro.with_filler([2]), torch.device("cpu"))
    assert len(micro.lengths) > 3 and torch.equal(batch.columns["weight"], by_token[batch.predictors + 1])


def test_rows_that_are_left_out_or_held_out_shift_nothing(zoo):
    rows = [
        {"prompt": "the " * (60 if n == 1 else 1), "completion": str(n), "n": n, "odd": n % 2 == 1}
        for n in range(9)
    ]
    flags = "--keep_column n --keep_column odd --block_size 40 --packing --validation_split_percentage 30"
    job = make_job(basics(zoo["gpt2"], tiny.write_rows(Path("d.jsonl"), rows)), flags)
    batches = [forward.to_device(split.batch(range(len(split))), torch.device("cpu")) for split in job.splits]
    digits = [int(job.tokenizer.decode(target)) for batch in batches for target in batch.targets[::2]]
    assert sorted(digits) == [0, *range(2, 9)]
    assert torch.cat([batch.columns["n"][::2] for batch in batches]).tolist() == digits
    assert torch.cat([batch.columns["odd"][::2] for batch in batches]).tolist() == [n % 2 for n in digits]


@pytest.mark.parametrize(
    ("weight", "told"),
    [
        ("", "is empty"),
        ("high", "is 'high', not a"),
        ("nan", "finite"),
        ("1e99", "finite"),
        ("1,250", "1250 or 1.250"),
    ],
)
def test_what_is_no_number_is_named(zoo, weight, told):
    with pytest.raises(UserError, match=f"(?s)line 3.*{told}"):
        make_job(basics(zoo["gpt2"], table("1", weight)), "--keep_column weight")


def test_thousands_are_read_where_they_are_clear(zoo):
    for spellings in (["1,250.5", "1.250,5", "1\u00a0250,5"], ["１２５０.５", "1250,500", "1250.500"]):
        job = make_job(basics(zoo["gpt2"], table(*spellings)), "--keep_column weight")
        assert job.train.cache.columns["weight"].tolist() == [1250.5] * 3
    job = make_job(basics(zoo["gpt2"], table("1.250", "-0,250", "1,000,000")), "--keep_column weight")
    assert job.train.cache.columns["weight"].tolist() == [1.25, -0.25, 1e6]


def test_a_column_that_is_absent_or_unused(zoo, pairs):
    with pytest.raises(UserError, match="no column 'wieght', only 'text', 'Weight'"):
        make_job(basics(zoo["gpt2"], table("1")), "--keep_column wieght")
    Path("book.txt").write_text("the lamp")
    with pytest.raises(UserError, match="is running text"):
        make_job(basics(zoo["gpt2"], "book.txt"), "--keep_column weight")
    job = make_job(basics(zoo["gpt2"], "d.csv"), "--keep_column weight --validation_file", pairs)
    assert "seems to ignore --keep_column" in checks.before_loading(job, ["bad-data"]).findings[0].message
