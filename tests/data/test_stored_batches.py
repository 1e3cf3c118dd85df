"""The same files and flags give the same ids, labels, splits and batches as they did.

released/batches.json has a hash of each. Where one is meant to change, add a switch to `DataRules`,
so that a run which has begun keeps its rows, and store the new hash. The data is model-written.
"""

import csv
import gzip
import json
import shutil
import zipfile
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from running import ROOT, make_job, task_job

import train_distill
import train_dpo
import train_grpo
from surefit.base.storage import hash_value

STORED = ROOT / "tests/released/batches.json"
PAIRS = [
    {"prompt": f"등대 {n}번은 언제 켜나요?", "completion": f"Маяк {n} зажигают " + "рано " * (n % 5)}
    for n in range(24)
]
KOREAN = [{"question": row["prompt"], "answer": f"해가 질 때 {n}번 켭니다."} for n, row in enumerate(PAIRS)]
TOOL = {"name": "tide", "parameters": {"type": "object", "properties": {"port": {"type": "string"}}}}


def turns(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def with_a_call(prompt, answer):
    call = {"role": "assistant", "tool_calls": [{"name": "tide", "arguments": {"port": prompt}}]}
    used = [call, {"role": "tool", "content": "14:10"}]
    return {"tools": [TOOL], "messages": [*turns(prompt), *used, turns(prompt, answer)[1]]}


FORMS = {
    "pairs": lambda p, a: {"prompt": p, "completion": a, "weight": len(a) / 7},
    "alpaca": lambda p, a: {
        "instruction": p,
        "input": "x",
        "output": a,
        "history": [["a", "b"]],
        "system": "S",
    },
    "chat": lambda p, a: {"messages": turns(p, a, "again <|im_end|>", a)},
    "sharegpt": lambda p, a: {"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": a}]},
    "lists": lambda p, a: {"prompt": turns("a", "b", p), "completion": turns(p, a)[1:]},
    "tools": with_a_call,
    "choices": lambda p, a: {"question": p, "options": [a, "no", "never"], "answer": str(len(a) % 3 and 1)},
    "text": lambda p, a: {"text": f"{p} {a}"},
    "ids": lambda p, a: {"input_ids": [*a.encode()[3:12], 0], "completion_mask": [0] * 4 + [1] * 6},
    "nested": lambda p, a: {"doc": {"context": "C", "qas": [{"q": p, "a": a}, {"q": a, "a": p}]}},
    "marked": lambda p, a: {"prompt": p, "completion": a if "1" not in a else "", "label": "2" not in a},
    "preferences": lambda p, a: {"prompt": p, "chosen": a, "rejected": "no"},
    "dialogues": lambda p, a: {"chosen": turns("a", "b", p, a), "rejected": turns("a", "b", p, "no")},
    "prompts": lambda p, a: {"prompt": p},
    "asking": lambda p, a: {"messages": turns("a", "b", p)},
    "unanswered": lambda p, a: {"question": p, "choices": ["A. yes", "B. no"], "answer": "A" * ("1" in a)},
}


def write_table(name, rows, encoding, delimiter=","):
    with open(name, "w", encoding=encoding, newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([rows[0], *(row.values() for row in rows)])


@pytest.fixture
def files():
    shutil.copytree(ROOT / "tests/released/stored/model", "model")
    Path("chatml.jinja").write_text(tiny.CHATML)
    Path("own.py").write_text("def one(completions, **_): return [1] * len(completions)")
    for name, form in FORMS.items():
        tiny.write_rows(Path(f"{name}.jsonl"), [form(*row.values()) for row in PAIRS])
    Path("array.json.gz").write_bytes(gzip.compress(json.dumps(PAIRS, indent=1).encode()))
    Path("keyed.json").write_text(json.dumps(dict(enumerate(PAIRS))))
    Path("broken.jsonl").write_text(Path("pairs.jsonl").read_text().replace("}", "", 2))
    Path("book.txt").write_text("\n".join(row["completion"] for row in PAIRS * 40), "cp1251")
    Path("lines.txt").write_text("\n\n".join(row["prompt"] for row in PAIRS), "utf-8")
    write_table("korean.csv", KOREAN, "cp949", ";")
    write_table("unicode.txt", PAIRS, "utf-16", "\t")
    pq.write_table(pa.Table.from_pylist([FORMS["tools"](*row.values()) for row in PAIRS]), "tools.parquet")
    book = openpyxl.Workbook()
    for cells in (["A title"], PAIRS[0], *(row.values() for row in PAIRS)):
        book.active.append(list(cells))
    book.active.row_dimensions[5].hidden = True
    book.save("sheet.xlsx")
    Path("shards").mkdir()
    for number in range(6):
        tiny.write_rows(Path(f"shards/{number}.jsonl"), PAIRS[number::6])
    Path("shards/7.jsonl").touch()
    with zipfile.ZipFile("shards.zip", "w") as archive:
        for path in Path("shards").iterdir():
            archive.write(path)


SPLIT, CHAT = "--validation_split_percentage 25", "--chat_template_path chatml.jinja"
SAMPLES, REWARD = "--max_completion_length 8", "--reward_funcs own.py:one --max_completion_length 8"
CASES = [
    *((None, f"--train_file {name}.jsonl {SPLIT} {CHAT}") for name in list(FORMS)[:9]),
    *((None, f"--train_file {name} {SPLIT}") for name in ("array.json.gz", "keyed.json", "korean.csv")),
    *((None, f"--train_file {name} {SPLIT}") for name in ("unicode.txt", "sheet.xlsx", "marked.jsonl")),
    *((None, f"--train_file {name} {SPLIT}") for name in ("shards", "shards.zip", "book.txt")),
    (None, f"--train_file tools.parquet {CHAT}"),
    (None, "--train_file broken.jsonl --skip_bad_rows"),
    (None, "--train_file marked.jsonl --ignore_field label --template koalpaca"),
    (None, "--train_file nested.jsonl --prompt_column doc.qas.q --response_column doc.qas.a"),
    (None, "--train_file pairs.jsonl --keep_column weight --packing --train_on_prompt"),
    (None, "--train_file pairs.jsonl --block_size 70 --template raw"),
    (None, "--train_file shards --max_train_samples 9 --seed 3"),
    (None, "--train_file shards --validation_file shards/2.jsonl --max_eval_samples 3"),
    (None, f"--train_file shards/[1-4]* {SPLIT} --max_train_samples 7 --max_eval_samples 2"),
    (None, "--train_file *s.txt --block_size 50"),
    (None, f"--mix book.txt=1 --mix korean.csv=2 --mix text.jsonl=1 {SPLIT}"),
    (train_dpo, f"--train_file preferences.jsonl {SPLIT}"),
    (train_dpo, f"--train_file dialogues.jsonl {SPLIT} {CHAT}"),
    (train_grpo, f"--train_file pairs.jsonl {SPLIT} --reward_funcs chrf {SAMPLES}"),
    *((train_grpo, f"--train_file {name}.jsonl {SPLIT} {REWARD}") for name in list(FORMS)[-3:]),
    (train_grpo, f"--train_file lines.txt {SPLIT} {REWARD}"),
    (train_grpo, f"--train_file alpaca.jsonl --prompt_column instruction {REWARD}"),
    (train_distill, f"--train_file text.jsonl {SPLIT} --teacher_model_name_or_path model {SAMPLES}"),
]


def described(batch):
    columns = {name: values.tolist() for name, values in batch.columns.items()}
    return [batch.input_ids.tolist(), batch.labels.tolist(), batch.position_ids.tolist(), columns]


def hashes_of(script, flags):
    arguments = "--model_name_or_path model", flags
    job = task_job(script, *arguments) if script else make_job(*arguments)
    every = [split.batch(range(len(split))) for split in job.splits]
    parts = {
        "ids": [batch.input_ids.tolist() for batch in every],
        "labels": [batch.labels.tolist() for batch in every],
        "splits": [split.rows.tolist() for split in job.splits],
        "batches": [described(batch) for step in range(1, 6) for batch in job.grouped_batches(step)],
    }
    return {name: hash_value(part)[:12] for name, part in parts.items()}


def test_every_input_gives_what_is_stored(files):
    assert {flags: hashes_of(script, flags) for script, flags in CASES} == json.loads(STORED.read_text())
