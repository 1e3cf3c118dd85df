"""Rows as they are published: every field is used or reported, and broken rows are counted."""

import csv
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
from conversations import THINKING, TOOLS, model_with
from row_files import first, job_of, texts, told
from running import basics, make_job

from benchmarks.templates import assistant, user
from surefit import checks
from surefit.base.errors import UserError


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with(THINKING, tmp_path_factory.mktemp("thinking"))


def as_table(row, name):
    cells = {key: value if isinstance(value, str) else json.dumps(value) for key, value in row.items()}
    with open(name, "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([cells, cells.values()])
    return name


SYSTEM = {"role": "system", "content": "Be brief."}
CHAT = [SYSTEM, user("Lit?"), assistant("Yes."), user("Translate.\n\n등대"), assistant("маяк")]
SHARED = [{"from": {"user": "human", "assistant": "gpt"}[t["role"]], "value": t["content"]} for t in CHAT[1:]]
IN_PARTS = [t | {"content": [{"type": "text", "text": x} for x in t["content"].partition(".")]} for t in CHAT]
ALPACA = {"system": "Be brief.", "history": [["Lit?", "Yes."]], "instruction": "Translate."}
SAME = {
    "system beside": {"system": "Be brief.", "messages": CHAT[1:]},
    "sharegpt": {"system": "Be brief.", "conversations": SHARED},
    "parts": {"messages": IN_PARTS},
    "alpaca": ALPACA | {"input": "등대", "output": "маяк"},
    "dolly": ALPACA | {"context": "등대", "response": "маяк"},
    "turn lists": {"prompt": CHAT[:2], "completion": CHAT[2:]},
}


@pytest.mark.parametrize("name", SAME)
def test_one_conversation_gives_the_same_tokens_in_every_form(model, name):
    expected = texts(job_of(model, [{"messages": CHAT}]))
    assert [learned for _, learned in expected] == [f"<think></think>{x}<|im_end|>" for x in ("Yes.", "маяк")]
    for rows in ([SAME[name]], as_table(SAME[name], "d.csv")):
        job = job_of(model, rows)
        assert texts(job) == expected and not told(job, ["unread-fields"])


def test_tool_calls_in_every_form(model):
    arguments, function = {"harbour": "부산", "depth": 1.5}, TOOLS[0]["function"]

    def openai(arguments, name="tide"):
        call = {"id": "c1", "type": "function", "function": {"name": name, "arguments": arguments}}
        turns = [
            assistant(None, tool_calls=[call]),
            {"role": "tool", "tool_call_id": "c1", "content": "14:10"},
        ]
        return {"tools": TOOLS, "messages": [user("When?"), *turns, assistant("At two.")]}

    said = {"human": "When?", "function_call": json.dumps({"name": "tide", "arguments": arguments})}
    said |= {"observation": "14:10", "gpt": "At two."}
    shared = {
        "tools": json.dumps([function]),
        "conversations": [{"from": k, "value": v} for k, v in said.items()],
    }
    # Arrow gives each call the other's arguments, as nulls.
    pq.write_table(pa.Table.from_pylist([openai(arguments), openai({"other": 1})]), "d.parquet")
    for rows in ([openai(arguments)], [openai(json.dumps(arguments))], [shared], "d.parquet"):
        job = job_of(model, rows)
        text, learned = texts(job)[0]
        assert function["description"] in text and "14:10" in text and not told(job)
        call = '<call>tide{"harbour": "부산", "depth": 1.5}</call>'
        assert learned == f"<think></think>{call}<|im_end|><think></think>At two.<|im_end|>"

    job = job_of(model_with(tiny.CHATML), [shared])
    assert '{"name": "tide", "arguments": {"harbour": "부산"' in texts(job)[0][1]
    assert "error unread-fields: 1 of 1 rows have tools, which the chat template" in told(job)
    assert "note unread-fields: 1 of 1 rows have tool calls" in told(job)


def test_reasoning_in_every_form(model):
    forms = [assistant("No.", **{name: "7 × 13"}) for name in ("reasoning_content", "thinking", "reasoning")]
    for turn in (*forms, assistant("<think>\n7 × 13\n</think>\n\nNo.")):
        job = job_of(model, [{"messages": [user("Prime?"), turn]}])
        assert texts(job)[0][1] == "<think>7 × 13</think>No.<|im_end|>" and not told(job)
    plain = model_with(tiny.CHATML)
    assert "error unread-fields: 1 of 1 rows have reasoning" in told(
        job_of(plain, [{"messages": [user("?"), forms[0]]}])
    )
    assert not told(job_of(plain, [{"messages": [user("?"), turn]}])), "tags are text to it"


def test_weights_and_prompts_of_several_turns(model):
    turns = [user("2 + 2?"), assistant("5", weight=0), user("Again."), assistant("4", weight=1)]
    for row in (
        {"messages": turns},
        {"prompt": [turns[0], assistant("5"), turns[2]], "completion": turns[3:]},
    ):
        job = job_of(model, [row])
        ((text, learned),) = texts(job)
        assert "5" in text and learned == "<think></think>4<|im_end|>"
    assert "1 rows with no turn to learn" in told(
        job_of(model, [{"messages": turns}, {"messages": turns[:2]}])
    )


def test_a_passage_and_an_input_are_part_of_the_prompt(zoo):
    def prompt(row, *flags):
        return texts(job_of(zoo["gpt2"], [row], "--template raw", *flags))[0][0]

    assert prompt({"context": "P.", "question": "Q?", "answer": "A"}).startswith("P.\n\nQ?A")
    assert prompt({"context": "P.", "question": "Q?", "answer": "A"}, "--ignore_field context").startswith(
        "Q?A"
    )
    named = "--prompt_column instruction --response_column target"
    assert prompt({"instruction": "I", "input": "X", "target": "A"}, named).startswith("I\n\nXA")


def test_unread_fields(model):
    row = {"messages": [user("Q") | {"lang": "en"}, assistant("A")], "url": "x"}
    rows = [row | {"label": int(n < 2)} for n in range(3)]
    found = told(job_of(model, rows))
    assert "warning unread-fields: 1 of 3 rows have 'label' 0" in found and "--ignore_field label" in found
    assert "note unread-fields: these fields are not read: 'messages[].lang', 'url'" in found
    for silencer in ("--ignore_field label", "--ignore_check unread-fields"):
        assert "warning" not in told(job_of(model, rows, silencer))
    classes = [row | {"label": str(n % 3)} for n, row in enumerate(tiny.pair_rows(9))]
    assert "warning" not in told(job_of(model, classes))
    assert "have 'system', which" in told(job_of(model, [{"messages": CHAT, "system": "Another."}]))


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"prompt": "Q", "chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
        {"chosen": [user("Q"), assistant("A")], "rejected": [user("Q"), assistant("B")]},
    ],
)
def test_preference_data_is_named_with_flags_that_work(model, row):
    with pytest.raises(UserError, match="is preference data") as refusal:
        job_of(model, [row])
    job = job_of(model, [row], refusal.value.fix.partition("add ")[2])
    assert texts(job) == texts(job_of(model, [{"prompt": "Q", "completion": "A"}])) and "warning" not in told(
        job
    )


def test_broken_rows_are_counted_and_can_be_skipped(model):
    good = json.dumps({"messages": [user("Q"), assistant("A")]})
    picture = json.dumps({"messages": [user([{"type": "image_url", "image_url": "a.png"}]), assistant("A")]})
    half = json.dumps({"messages": [user("Q"), assistant("A", weight=0.5)]})
    refused = json.dumps({"messages": [{"role": "narrator", "content": "Q"}, assistant("A")]})
    Path("b.jsonl").write_text(
        "\n".join([good, good[:-9], picture, good, half, refused, "[1]", '{"messages": 1}', good])
    )
    with pytest.raises(
        UserError, match="(?s)6 rows are broken.*line 2.*line 3.*image_url.*line 5.*--skip_bad_rows"
    ):
        job_of(model, "b.jsonl")
    job = job_of(model, "b.jsonl", "--skip_bad_rows")
    assert job.train.cache.documents["line"].tolist() == [1, 4, 9] and "6 broken rows are left out" in told(
        job
    )
    Path("b.csv").write_text("prompt,completion\na,b,c\nd,e\nf\n")
    assert len(job_of(model, "b.csv", "--skip_bad_rows").train) == 1


IDS = [[10 + n, 20, 30, 40 + n, 0] for n in range(4)]


@pytest.mark.parametrize("name", ["labels", "assistant_masks", "completion_mask"])
def test_labelled_token_rows_stay_whole(zoo, name):
    rows = [
        {"input_ids": ids, name: [-100] * 3 + ids[3:] if name == "labels" else [0, 0, 0, 1, 1]} for ids in IDS
    ]
    job = job_of(zoo["gpt2"], rows, "--block_size 7")
    documents = job.train.batch(range(4)).documents()
    assert [(ids.tolist(), labels[labels >= 0].tolist()) for ids, labels in documents] == [
        (x, x[3:]) for x in IDS
    ]
    assert not told(job)


@pytest.mark.parametrize(
    ("row", "finding"),
    [
        (
            lambda ids: {"input_ids": ids[:-1], "labels": ids[1:]},
            "error labels: 4 of 4 rows have labels that are al",
        ),
        (
            lambda ids: {"input_ids": ids, "labels": [7] * 4 + [0]},
            "error labels: 4 of 4 rows have labels that are not",
        ),
        (lambda ids: {"input_ids": ids + [0] * 4}, "error labels: 4 of 4 rows have padding"),
        (lambda ids: {"input_ids": ids, "labels": [*ids[:-1], -100]}, "error never-stops"),
        (lambda ids: {"input_ids": ids[:-1]}, "warning never-stops"),
        (lambda ids: {"input_ids": [*ids, 0, 0, 0], "attention_mask": [1] * 5 + [0] * 3}, ""),
    ],
)
def test_labels_from_another_tool(zoo, row, finding):
    found = told(job_of(zoo["gpt2"], list(map(row, IDS))))
    assert found.startswith(finding) and bool(found) == bool(finding)


CODE = 'def greet():\n    print("a\\nb\\n")'


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        (lambda n, p, c: (p, "Yes."), "error answers: 20 of 20 rows have the same answer"),
        (lambda n, p, c: (p, " " if n else c), "error answers: 19 of 20 rows have an empty answer"),
        (lambda n, p, c: (p, c if n % 5 else "nan"), "warning answers: 4 of 20 rows have the answer 'nan'"),
        (lambda n, p, c: (p, p), "error answers: 20 of 20 rows have their own prompt"),
        (lambda n, p, c: (f"{p} {c}", c), "error answers: 20 of 20 rows have a prompt that ends with"),
        (lambda n, p, c: ("", c), "error answers: 20 of 20 rows have an empty prompt"),
        (lambda n, p, c: (f"[INST] {p} [/INST]", c), "error markup: 20 of 20 rows hold '[INST]'"),
        (lambda n, p, c: (f"Do this. {p}\n### Response:\n", c), "error markup: 20 of 20 rows hold '### Re"),
        (lambda n, p, c: (p if n else "[INST] means what?", c), "warning markup: 1 of 20 rows hold '[INST]'"),
        (lambda n, p, c: (f"Is [INST] a marker, {p}?", c), ""),
        (lambda n, p, c: (p, f"{c}\\n{c}"), "warning markup: 20 of 20 rows hold escapes"),
        (lambda n, p, c: (p, json.dumps(f"{c} 등대")[1:-1]), "warning markup: 20 of 20 rows hold escapes"),
        (lambda n, p, c: (p, ("yes", "no")[n % 4 == 0]), ""),
        (lambda n, p, c: (f"{c} Who is it that {p}?", c), ""),
        (lambda n, p, c: (p, f"{CODE}  # {n}"), ""),
        (lambda n, p, c: (p, f'print("{n}\\n")'), ""),
        (lambda n, p, c: (p, f"${n} \\neq \\nu$"), ""),
    ],
)
def test_answers_and_markup(zoo, change, finding):
    pairs = (change(n, *row.values()) for n, row in enumerate(tiny.pair_rows(20)))
    found = told(
        job_of(zoo["gpt2"], [{"prompt": p, "completion": c} for p, c in pairs]), ["answers", "markup"]
    )
    assert found.startswith(finding) and found.count("|") == bool(finding)


@pytest.mark.parametrize(
    ("content", "kind"),
    [
        ("question,answer\nWhen?,At seven.\n", "a table"),
        ('<?xml version="1.0"?><w:a xmlns:w="urn:wordprocessingml">', "a word processor's markup"),
        ("id;title\n" + "1;lamp\n" * 6, "a table"),
        ("{\\rtf1\\ansi the lamp}", "RTF"),
        ("%PDF-1.4\nthe lamp", "PDF"),
        ("Well, keeper\n" + "\n".join(tiny.sentences(9)), ""),
    ],
)
def test_what_is_not_running_text(zoo, content, kind):
    Path("d.txt").write_text(content, "utf-8")
    found = told(job_of(zoo["gpt2"], "d.txt"), ["markup"])
    assert f"looks like {kind}," in found if kind else not found
    assert found.startswith("error") == (kind not in ("", "a table"))


def test_near_duplicates_and_leaked_prompts(zoo):
    rows = tiny.pair_rows(10)
    loud = {name: f" {text.upper()}".replace(" ", "  ") for name, text in rows[0].items()}
    assert "1 of them but for case or white space" in told(job_of(zoo["gpt2"], [*rows, loud]), ["duplicates"])
    held = tiny.write_rows(Path("v.jsonl"), [loud, rows[1] | {"completion": "other"}, *tiny.pair_rows(3, 5)])
    found = told(job_of(zoo["gpt2"], rows, "--validation_file", held), ["eval-leakage"])
    assert "warning eval-leakage: 1 of 5 validation documents (20.0%) have a prompt that is a" in found
    assert "note eval-leakage: 1 training rows are held out too" in found


def test_a_conversation_s_documents_are_one_row(model):
    rows = [{"messages": [user(f"Q{n}"), assistant("A"), user("R"), assistant(f"B{n}")]} for n in range(10)]
    job = job_of(model, rows, "--validation_split_percentage 30 --max_train_samples 5")
    train_rows, held_rows = (job.train.cache.documents["line"][split.rows].tolist() for split in job.splits)
    assert (len(train_rows), len(held_rows)) == (10, 6) and not set(train_rows) & set(held_rows)
    assert not told(job, ["duplicates", "eval-leakage"])


@pytest.mark.parametrize(
    ("flags", "finding"),
    [
        ("--num_train_epochs 300", "warning schedule: the run makes 300 passes"),
        ("--learning_rate 1e-3", "warning schedule: --learning_rate 0.001 on all weights"),
        ("--lora_rank 2 --learning_rate 1e-6", "warning schedule: at --learning_rate 1e-06"),
        ("--lora_rank 2", ""),
        ("--lora_rank 2 --learning_rate 1e-3", ""),
    ],
)
def test_schedule(zoo, flags, finding):
    job = job_of(zoo["trained"], tiny.pair_rows(9), flags)
    job.parameters = 10**9
    found = told(job, ["schedule"])
    assert found.startswith(finding) and bool(found) == bool(finding)


def test_an_unknown_role_is_a_warning(zoo):
    turns = [{"role": role, "content": "a"} for role in ("user", "asistant", "user", "assistant")]
    Path("chatml.jinja").write_text(tiny.CHATML)
    data = tiny.write_rows(Path("rows.jsonl"), [{"messages": turns}])
    job = make_job(basics(zoo["llama"], data), "--chat_template_path chatml.jinja")
    assert "role 'asistant'" in checks.before_loading(job, ["unread-fields"]).findings[0].message


def said(role, content, **more):
    return {"role": role, "content": content} | more


@pytest.mark.parametrize("key", ["arguments", "parameters", "args"])
def test_a_call_keeps_its_arguments_and_a_listed_result_stays_a_list(key):
    call = said("assistant", None, tool_calls=[{"name": "tide", key: {"port": "Busan"}}])
    _, call, result, _ = first(
        {"messages": [said("user", "q"), call, said("tool", ["1", "2"]), said("assistant", "a")]}
    ).messages
    assert (
        call["tool_calls"][0]["function"]["arguments"] == {"port": "Busan"}
        and result["content"] == '["1", "2"]'
    )


def test_a_prompt_that_its_answer_repeats_is_there_once_and_is_not_learned():
    system, asked = said("system", "s"), [said("user", "q"), said("assistant", "old"), said("user", "r")]
    for prompt, chosen in (
        ([system, *asked], asked),
        (asked, [system, *asked]),
        ([system, *asked], [system, *asked]),
    ):
        turns = first({"prompt": prompt, "completion": [*chosen, said("assistant", "new")]}).messages
        assert [(turn["content"], turn.get("weight")) for turn in turns] == [
            ("s", None),
            ("q", None),
            ("old", 0),
            ("r", None),
            ("new", None),
        ]


@pytest.mark.parametrize("name", ["history", "tools", "options", "system"])
@pytest.mark.parametrize("empty", [[], "[]", None])
def test_an_empty_list_is_no_field_at_all(zoo, name, empty):
    row = {"instruction": "q", "output": "a"}
    if name == "system" and empty == "[]":  # there, it is a text
        empty = ""
    plain, own = (
        make_job(basics(zoo["llama"], tiny.write_rows(Path(f"{at}.jsonl"), [each]))).train.batch([0])
        for at, each in enumerate([row, row | {name: empty}])
    )
    assert own.input_ids.tolist() == plain.input_ids.tolist()


@pytest.mark.parametrize(
    "more",
    [
        {"tools": "hammer, saw"},
        {"tools": ["hammer"]},
        {"functions": ["f"]},
        {"history": "[2019] flu"},
        {"label": 0, "id": 1},
        {"options": [{"id": 1}]},
    ],
    ids=range(6),
)
def test_a_field_that_cannot_be_read_as_its_name_says_is_a_warning(zoo, more):
    data = tiny.write_rows(
        Path("rows.jsonl"), [{"prompt": "q", "completion": "a", "input": float("nan")} | more]
    )
    findings = checks.before_loading(make_job(basics(zoo["llama"], data)), ["unread-fields"]).findings
    assert [repr(next(iter(more))) in each.message for each in findings if each.severity == "warning"] == [
        True
    ]


def test_prompts_and_answers_that_are_read_as_running_text_are_a_warning(zoo):
    data = tiny.write_rows(Path("rows.jsonl"), [{"instruction": "q", "context": "c", "response": "a"}])
    job = make_job(basics(zoo["llama"], data), "--text_column context")
    assert "drop --text_column" in checks.before_loading(job, ["unread-fields"]).findings[0].fix


def test_a_first_row_with_no_known_columns_is_one_broken_row(zoo):
    data = tiny.write_rows(Path("rows.jsonl"), [{"prompt": "q"}, *tiny.pair_rows(3)])
    assert len(make_job(basics(zoo["llama"], data), "--skip_bad_rows").train) == 3


def test_preference_data_of_whole_dialogues_is_running_text():
    with pytest.raises(UserError, match="--text_column chosen"):
        first({"chosen": "Human: hi Assistant: hello", "rejected": "Human: hi Assistant: no"})
