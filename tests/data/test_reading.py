"""Files as people save them give the same examples as the clean file, or a refusal that says where."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import tracemalloc
from pathlib import Path

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from row_files import read, write
from running import options
from xopen import zstd

from surefit.base.errors import UserError
from surefit.data import json_rows
from surefit.data.files import find_data
from surefit.data.reading import read_examples
from surefit.data.schema import Columns

TABLE = [
    ["등대는 언제 켜나요?", "Маяк зажигают в сумерках."],
    ["007", "NA"],
    ["1.50", "null"],
    ['a "quoted" word, a comma; a semicolon', "two\nlines\tand a tab"],
    [" spaces stay ", "[bold]so does markup[/bold] {{ 1 + 1 }}"],
]
ROWS = [{"question": question, "answer": answer, "url": "x"} for question, answer in TABLE]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
KOREAN = "등대지기는 해가 지기 전에 계단을 올라 유리창을 닦고, 밤새 바다를 지켜보았다.\n"
RUSSIAN = "Смотритель поднимался по лестнице до заката, протирал стекла и всю ночь следил за морем.\n"


def as_csv(delimiter=",", header=("question", "answer")):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows([header, *TABLE])
    return text.getvalue()


def quoted(cell):
    return '"' + cell.replace('"', '""') + '"'


VARIANTS = {
    "clean.jsonl": JSONL,
    "lines.json": JSONL,
    "lines.txt": JSONL,
    "no_extension": JSONL,
    "array.json": json.dumps(ROWS, indent=2),
    "array.jsonl": json.dumps(ROWS),
    "UPPER.JSONL": JSONL,
    "mark.jsonl": JSONL.encode("utf-8-sig"),
    "utf16.jsonl": JSONL.encode("utf-16"),
    "unmarked_utf16.jsonl": JSONL.encode("utf-16-be"),
    "crlf.jsonl": JSONL.replace("\n", "\r\n"),
    "blank.jsonl": "\n" + JSONL.replace("\n", "\n  \n"),
    "unended.jsonl": JSONL.rstrip(),
    "cased.jsonl": JSONL.replace('"question"', '"Question "'),
    "zipped.jsonl.gz": gzip.compress(JSONL.encode()),
    "rows.jsonl.zst": zstd.compress(JSONL.encode()),
    "rows.json.bz2": bz2.compress(json.dumps(ROWS).encode()),
    "rows.csv.xz": lzma.compress(as_csv().encode("utf-16")),
    "misnamed.jsonl": gzip.compress(JSONL.encode()),
    "unpacked.jsonl.gz": JSONL,
    "printed.json": "".join(json.dumps(row, indent=index % 3) + "\n" for index, row in enumerate(ROWS)),
    "joined.jsonl": JSONL.replace("\n", "", 1).replace("\n{", "\n\ufeff{"),
    "pandas.json": json.dumps([row | {"score": float("nan"), "x": "}\udc00"} for row in ROWS]),
    "last_comma.json": json.dumps(ROWS)[:-1] + ",\n]",
    "my files/학습 [1].jsonl": JSONL,
    "clean.csv": as_csv(),
    "UPPER.CSV": as_csv(),
    "zipped.csv.gz": gzip.compress(as_csv().encode("utf-8-sig")),
    "crlf.csv": as_csv().replace("\n", "\r\n"),
    "semicolons.csv": as_csv(";"),
    "tabs.csv": as_csv("\t"),
    "tabs.tsv": as_csv("\t"),
    "excel_unicode.txt": as_csv("\t").replace("\n", "\r\n").encode("utf-16"),
    "declared.csv": "sep=;\n" + as_csv(";"),
    "title.csv": "Exported on Monday, by hand\n;\n\n" + as_csv(";"),
    "header.csv": as_csv(header=(" QUESTION", "Answer ")),
    "spaced.csv": "question, answer\n" + "".join(", ".join(map(quoted, row)) + "\n" for row in TABLE),
    "spaced_rows.csv": "question;answer\n" + "".join(";  ".join(map(quoted, row)) + "\n" for row in TABLE),
    "blank_rows.csv": as_csv() + "\n,\n\n",
}


@pytest.mark.parametrize("name", VARIANTS)
def test_every_way_of_saving_gives_the_same_text(name):
    assert read(write(name, VARIANTS[name])) == TABLE


def test_rows_that_straddle_the_read_buffer(monkeypatch):
    monkeypatch.setattr(json_rows, "_CHUNK", 7)
    assert read(write("a.jsonl", JSONL)) == read(write("b.json", json.dumps(ROWS, indent=1))) == TABLE


def test_parquet_and_datasets_folders():
    pq.write_table(pa.Table.from_pylist(ROWS), "rows.parquet")
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.save_to_disk("saved")
    assert read("rows.parquet") == read("saved") == TABLE
    datasets.DatasetDict(train=dataset.select([3, 1]), validation=dataset.select([0])).save_to_disk("splits")
    train, validation = find_data(options("--model_name_or_path m --train_file splits"))
    assert (read(train[0]), read(validation[0])) == ([TABLE[3], TABLE[1]], [TABLE[0]])


def test_a_dataset_by_name_and_configuration(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub")
    write("repo/one/train.jsonl", JSONL)
    write("repo/README.md", "---\nconfigs:\n- config_name: one\n  data_files: one/train.jsonl\n---\n")
    train, _ = find_data(options("--model_name_or_path m --dataset_name repo --dataset_config_name one"))
    assert read(train[0]) == TABLE


def test_xlsx_cells_are_what_the_sheet_shows():
    book = openpyxl.Workbook()
    for row in [["Questions for May"], [], ["Question", "Answer"], *TABLE, [7, 1.5], [42, True]]:
        book.active.append(row)
    book.active["A9"].number_format, book.active["B9"].number_format = "000", "0.00"
    book.create_sheet("notes").append(["ask the keeper"])
    book.save("sheet.xlsx")
    notes = []
    assert read("sheet.xlsx", notes=notes) == [*TABLE, ["007", "1.50"], ["42", "TRUE"]]
    assert "'notes'" in notes[0].message and "line 3" in notes[1].message


def test_stray_quotes_do_not_join_rows():
    rows, notes = [["Ditto?", '"'], ["One?", "1"], ["Length?", '9"'], ["Two?", "2"]], []
    text = "".join(f"{question}\t{answer}\n" for question, answer in [["question", "answer"], *rows])
    assert read(write("a.tsv", text), notes=notes) == rows and "line 2: a quotation mark" in notes[0].message
    assert read(write("b.tsv", 'question\tanswer\nq\t"a\nb"\n')) == [["q", "a\nb"]]


def test_a_separator_at_the_end_of_every_row_is_no_cell():
    assert read(write("a.csv", "question,answer,id\nq,a,1,\nr,b,2,\n")) == [["q", "a"], ["r", "b"]]


def test_a_space_after_the_separator_is_text_unless_the_header_has_it_too():
    assert read(write("a.csv", "question, answer\nq, a b\n")) == [["q", "a b"]]
    assert read(write("b.csv", "question,answer\nq, a b\n")) == [["q", " a b"]]


def test_json_numbers_stay_as_typed():
    assert read(write("n.jsonl", '{"question": 12, "answer": 1.50}')) == [["12", "1.50"]]
    assert read(write("n.json", '[{"question": 1e5, "answer": 1.50}]')) == [["1e5", "1.50"]]


@pytest.mark.parametrize("indent", [None, 0, 2])
def test_rows_of_an_array_know_their_lines(indent):
    text = json.dumps([{"text": "a", "more": [{"b": "}"}]}] * 3, indent=indent)
    lines = [text[: found.start()].count("\n") + 1 for found in re.finditer(r'\{\s*"text', text)]
    assert [row.line for row in read_examples(write("a.json", text), Columns(), None, [])] == lines


def test_very_long_cells_and_unquoted_tsv():
    assert read(write("long.csv", f"text\n{'x' * 500_000}\n")) == [["x" * 500_000]]
    assert read(write("plain.tsv", 'question\tanswer\n"Hi" she said\tyes\n')) == [['"Hi" she said', "yes"]]


def test_folders_globs_and_lists():
    for name in ("d/b.txt", "d/a.txt", "d/sub/글.txt", "d/README.md", "d/.hidden.txt", "d/cached_lm_a.txt"):
        write(name, Path(name).stem)
    write("lists/files.list", "../d/b.txt\r\n\r\n../d/sub/글.txt")
    assert read("d") == [["a"], ["b"], ["글"]]
    assert read("d/[abc]*.txt") == [["a"], ["b"]]
    assert read("lists/files.list") == [["b"], ["글"]]


def test_schemas():
    turns = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]
    assert read(tiny.write_rows(Path("s.jsonl"), [{"conversations": turns}])) == [["Q", "A"]]
    assert read(tiny.write_rows(Path("s.jsonl"), [{"system": "S", "conversations": turns}])) == [
        ["S", "Q", "A"]
    ]
    rows = [
        {"instruction": "I", "input": "X", "output": "O"},
        {"instruction": "I", "input": "", "output": "O"},
    ]
    assert read(tiny.write_rows(Path("a.jsonl"), rows)) == [["I\n\nX", "O"], ["I", "O"]]
    assert read(write("qa.csv", "label,A,Q\n0,a,q\n"), prompt="q", response="a") == [["q", "a"]]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (KOREAN, "cp949"),
        (RUSSIAN, "cp1251"),
        (RUSSIAN * 3, "koi8-r"),
        ("plain words\n" * 20_000 + KOREAN * 5000, "cp949"),
        ("Le gardien du phare était déjà là, près de la fenêtre éclairée.", "cp1252"),
        ("plain words\n" * 20_000 + "It’s the keeper’s “lamp”.", "cp1252"),
        ("誰が灯台を守っていますか。年老いた灯台守です。", "cp932"),
        ("灯塔看守人在日落之前爬上楼梯，擦干净玻璃，整夜注视着大海和远处的船只。", "gb18030"),
    ],
    ids=["ko", "ru", "koi8", "late", "fr", "en", "japanese", "chinese"],
)
def test_a_legacy_encoding_is_named_with_a_line_as_it_was_read(text, encoding):
    notes = []
    assert "".join(piece for (piece,) in read(write("old.txt", text.encode(encoding)), notes=notes)) == text
    assert encoding in notes[0].message and text.splitlines()[-1][:20] in notes[0].message
    assert notes[0].severity == "note" and "--encoding" in notes[0].fix


def test_a_byte_order_mark_comes_before_the_flag():
    for encoding in ("utf-8-sig", "utf-16"):
        assert read(write("marked.txt", KOREAN.encode(encoding)), "cp949") == [[KOREAN]]


@pytest.mark.parametrize(
    ("row", "encoding"),
    [
        ("열쇠 어디?;매트 아래", "cp949"),
        ("Кто зажигает маяк?;Его зажигает старый смотритель", "cp1251"),
        ("Where is the café?;It costs £5", "cp1252"),
        ("Onde está o lampião?;Não sei capitão", "cp1252"),
        ("灯台はいつ点灯しますか？;日没に点灯します。", "euc_jp"),
        ("燈塔什麼時候亮？;日落的時候。", "big5"),
    ],
)
def test_a_spreadsheet_of_one_row_needs_no_flag(row, encoding):
    notes = []
    assert read(write("a.csv", f"question;answer\n{row}\n".encode(encoding)), notes=notes) == [row.split(";")]
    assert [note.severity for note in notes] == ["note"]


@pytest.mark.parametrize(
    "text",
    ["😀🎉✨ hi " * 9, "aБ한漢ñ" * 9, "a\ufffd\ufffd b", "# coding: latin-1\ncafé", "+/v8 a", "가 " * 70_000],
    ids=range(6),
)
def test_odd_utf8_stays_utf8(text):
    notes = []
    assert "".join(piece for (piece,) in read(write("odd.txt", text), notes=notes)) == text and not notes


GOOD = '{"question": "q", "answer": "a"}\n'
BROKEN = {
    "cut.jsonl": (GOOD * 2 + '{"question": "q", "answer": "a"\n' + GOOD, "line 3: broken JSON"),
    "null.jsonl": (GOOD + '{"question": "q", "answer": null}', "line 2: 'answer' is missing or null"),
    "object.jsonl": ('{"question": "q", "answer": {"a": 1}}', "line 1: 'answer' is an object"),
    "twice.jsonl": ('{"text": "a", "text": "b"}', "'text' stands twice"),
    "half.jsonl": ('{"text": "\\ud83d"}', "half a character"),
    "list.jsonl": (GOOD + "[1]", "line 2: broken JSON: a row must be an object"),
    "unended.json": ("[" + GOOD + ",", "ends before the array does"),
    "comma.json": ("[" + GOOD + GOOD + "]", "line 2: broken JSON"),
    "inner.json": ("[" + GOOD + ',\n{"question": q}]', "line 3: broken JSON: Expecting value"),
    "strings.json": ('["a", "b"]', "a row must be an object"),
    "after.json": ("[" + GOOD + "]\n[", "broken JSON"),
    "deep.json": ('[{"text": "a", "x": ' + "[" * 100_000, "nested deeper"),
    "empty.json": ("[]", "is empty"),
    "cut.jsonl.zst": (zstd.compress(JSONL.encode())[:-9] + b"damaged!!!", "cannot be read"),
    "cut.jsonl.xz": (lzma.compress(JSONL.encode())[:60] + b"damaged" * 30, "cannot be read"),
    "deep.jsonl": ('{"text": "a", "x": ' + "[" * 100_000, "nested deeper"),
    "nested.jsonl": ('{"text": "a", "x": ' + "[" * 300 + "]" * 300 + "}", "nested deeper"),
    "schema.jsonl": ('{"Q": "q", "A": "a"}', "its columns are 'Q', 'A'"),
    "schema.csv": ("Q;A\nq;a\n", "its columns are 'Q', 'A'"),
    "value.csv": (
        "id,type,content\n1,text,Hello\n2,image,a.png\n",
        "its columns are 'id', 'type', 'content'",
    ),
    "tools.jsonl": (
        '{"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]}',
        "tool_calls.0..name",
    ),
    "pandas.csv": (
        "prompt,completion\n\"[{'role': 'user', 'content': 'Lit?'}]\",Yes.\n",
        "(?s)line 2: 'prompt' is not JSON.*as pandas saves a list",
    ),
    "mute.jsonl": ('{"messages": [{"role": "user", "content": "q"}]}', "no assistant turn"),
    "ids.jsonl": ('{"input_ids": [1, 2], "labels": [1]}', "1 labels for 2 input_ids"),
    "empty.jsonl": ("", "is empty"),
    "empty.txt": (" \n", "is empty"),
    "header.csv": ("question,answer\n", "is empty"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer"),
    "wide.csv": ("question,answer\nq,a\nq,a, and more\n", "line 3: 3 cells"),
    "moved.csv": ("question,answer,id\nq,a,\nq, and more,a,\n", "line 3: 4 cells"),
    "short.csv": ("question,answer\nq\n", "line 2: 'answer' is missing"),
    "quote.csv": ('question,answer\nq,"a\nq,a\n', "line 2: broken CSV"),
    "torn.txt": ((KOREAN * 5).encode() + b"\xff" + KOREAN.encode(), "line 6: these bytes are not UTF-8"),
    "cut.jsonl.gz": (gzip.compress(JSONL.encode())[:-20], "cannot be read"),
    "not.parquet": ("text", "cannot be read"),
    "binary.dat": (bytes(range(256)), "not a text file"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_bad_files_are_refused_with_file_and_line(name):
    content, message = BROKEN[name]
    with pytest.raises(UserError, match=message) as refusal:
        read(write(name, content))
    assert name in refusal.value.message and refusal.value.fix


@pytest.mark.parametrize("name", ["big.json", "big.csv", "big.txt"])
def test_reading_does_not_hold_the_file(name):
    line = "word " * 2000
    path = write(
        name, json.dumps([{"text": line}] * 2000) if "json" in name else "text\n" + (line + "\n") * 2000
    )
    tracemalloc.start()
    characters = sum(len(example.text) for example in read_examples(path, Columns(), None, []))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert characters >= 20_000_000 > 4 * peak


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
@pytest.mark.parametrize("line", ["hello world\n", "上不下 你好世界\n上山\n", RUSSIAN], ids=range(3))
def test_a_long_file_of_wide_characters(line, encoding):
    assert "".join(piece for (piece,) in read(write("a.txt", (line * 4000).encode(encoding)))) == line * 4000


def test_a_stray_zero_byte_does_not_hide_later_utf8():
    text = "a\0b\n" + "plain words\n" * 20_000 + "café"
    assert "".join(piece for (piece,) in read(write("a.txt", text))) == text
