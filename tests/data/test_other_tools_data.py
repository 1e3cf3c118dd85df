"""Data as other tools store it gives the tokens of the plain file."""

import io
import json
import shutil
import tarfile
import zipfile
from pathlib import Path

import datasets
import pytest
import tiny
from running import basics, make_job, task_job

import train_dpo
from surefit import checks
from surefit.base.errors import UserError
from surefit.data.requests import read_prompts, read_references
from surefit.data.schema import Columns

ROWS = [{"question": row["prompt"], "answer": row["completion"] + ' "}"'} for row in tiny.pair_rows(6)]


def tokens(zoo, data, *flags):
    cache = make_job(basics(zoo["llama"], data), *flags).train.cache
    return cache.ids[:].tolist(), cache.labels[:].tolist()


def calling(name, arguments, properties):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    turns = [{"role": "user", "content": name}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    function = {"name": name, "parameters": {"type": "object", "properties": properties}}
    return {"messages": turns, "tools": [{"type": "function", "function": function}]}


@pytest.mark.parametrize("way", ["to_parquet", "save_to_disk"])
def test_tool_calls_that_datasets_saved(zoo, way):
    rows = [
        calling("light", {"lamp": "북쪽/1", "hours": 1.5}, {"lamp": {"type": "string"}}),
        calling("moor", {"boats": [1, 2], "rope": None}, {"rope": {"type": ["string", "null"]}}),
    ]
    plain = tiny.write_rows(Path("rows.jsonl"), rows)
    saved = datasets.Dataset.from_json(str(plain), cache_dir="datasets")
    if "Json" not in str(saved.features):
        pytest.skip("this release of datasets pads objects, and stores no JSON")
    getattr(saved, way)("saved")
    turn = "{{ m.role + m.content }}{{ m.tool_calls | default([]) | tojson }}{{ eos_token }}"
    Path("t.jinja").write_text("{{ tools | tojson }}{% for m in messages %}" + turn + "{% endfor %}")
    flags = "--chat_template_path t.jinja"
    assert tokens(zoo, "saved", flags) == tokens(zoo, plain, flags)


@pytest.mark.parametrize(("indent", "encoding"), [(None, "utf-8"), (1, "utf-8-sig"), (4, "utf-16")])
def test_rows_keyed_by_their_ids(zoo, indent, encoding):
    keyed = {f'id {number} }}"' if number else "7001": row for number, row in enumerate(ROWS)}
    Path("keyed.json").write_text(
        json.dumps(keyed, indent=indent, ensure_ascii=False), encoding, newline="\r\n"
    )
    assert tokens(zoo, "keyed.json") == tokens(zoo, tiny.write_rows(Path("rows.jsonl"), ROWS))
    prompts = read_prompts("keyed.json", Columns(), None, [])
    assert [row.prompt for row in prompts] == [row["question"] for row in ROWS]


def test_keyed_prompts_and_pairs_and_what_only_looks_keyed(zoo):
    Path("prompts.json").write_text(json.dumps({"a": {"prompt": "One?"}, "b": {"prompt": "Two?"}}))
    prompts = read_prompts("prompts.json", Columns(), None, [])
    assert [row.prompt for row in prompts] == ["One?", "Two?"]
    pairs = {n: {"prompt": row["question"], "chosen": "a", "rejected": "b"} for n, row in enumerate(ROWS)}
    Path("pairs.json").write_text(json.dumps(pairs))
    assert len(task_job(train_dpo, basics(zoo["llama"], "pairs.json")).train) == len(ROWS)
    nested = tiny.write_rows(Path("nested.json"), [{"meta": {"text": "no row"}} | row for row in ROWS])
    assert tokens(zoo, nested) == tokens(zoo, tiny.write_rows(Path("rows.jsonl"), ROWS))
    Path("broken.json").write_text(json.dumps({"a": ROWS[0], "b": ROWS[1], "c": 5, "d": ROWS[2]}, indent=1))
    with pytest.raises(UserError, match="line 10: broken JSON: a row must be an object"):
        tokens(zoo, "broken.json")


def test_a_passage_without_questions_gives_no_rows(zoo):
    passages = [{"qas": []}, {"qas": ROWS[:2]}, {"qas": []}, {"qas": ROWS[2:]}]
    Path("squad.json").write_text(json.dumps({"data": [{"passages": []}, {"passages": passages}]}))
    flags = "--prompt_column data.passages.qas.question --response_column data.passages.qas.answer"
    assert tokens(zoo, "squad.json", flags) == tokens(zoo, tiny.write_rows(Path("rows.jsonl"), ROWS))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar", "xztar"])
def test_an_archive_is_read_as_its_folder(zoo, kind):
    Path("data/더").mkdir(parents=True)
    tiny.write_rows(Path("data/a.jsonl"), ROWS[:3])
    tiny.write_rows(Path("data/더/b.jsonl"), ROWS[3:])
    for name in ("README.md", "LICENSE.txt", "._a.jsonl", "photo.png"):
        Path("data", name).write_text("no data")
    archive = shutil.make_archive("packed", kind, ".", "data")
    assert tokens(zoo, archive) == tokens(zoo, "data") == tokens(zoo, archive, "--data_cache_dir .")
    (unread,) = checks.before_loading(make_job(basics(zoo["llama"], archive)), ["bad-data"]).findings
    assert "photo.png" in unread.message

    shutil.rmtree("data/더")
    Path("data/LICENSE.txt").unlink()
    shutil.make_archive("packed", kind, "data")
    assert [row.reference for row in read_references("packed.*", Columns(), None, [])] == [
        row["answer"] for row in ROWS[:3]
    ]


def test_an_archive_that_is_damaged_or_leads_out_is_refused(zoo):
    with zipfile.ZipFile("whole.zip", "w") as archive:
        archive.writestr("a.jsonl", json.dumps(ROWS[0]))
    Path("cut.zip").write_bytes(Path("whole.zip").read_bytes()[:-30])
    with tarfile.open("out.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo("../a.jsonl"), io.BytesIO())
    for name in ("cut.zip", "out.tar"):
        with pytest.raises(UserError, match=f"{name} cannot be unpacked"):
            tokens(zoo, name)
