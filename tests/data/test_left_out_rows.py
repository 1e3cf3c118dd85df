"""A row is learned whole, as its author meant it, or is left out and counted, or the run is refused."""

import json
import shlex
from pathlib import Path

import openpyxl
import pytest
import tiny
from conversations import THINKING, model_with
from row_files import first, job_of, read, texts, told, write

from benchmarks.templates import assistant, user
from surefit.base.errors import UserError

LIT = {"question": "Lit?", "answer": "Yes."}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return model_with(THINKING, tmp_path_factory.mktemp("thinking"))


def test_hidden_rows_and_sheets_are_left_out_and_counted():
    book, notes = openpyxl.Workbook(), []
    for sheet in (book.active, book.create_sheet("drafts")):
        for row in [["question", "answer"], ["a", "1"], ["b", "2", "struck out"], ["c", "3"]]:
            sheet.append(row)
    book.active.row_dimensions[3].hidden, book["drafts"].sheet_state = True, "hidden"
    book.save("sheet.xlsx")
    assert read("sheet.xlsx", notes=notes) == [["a", "1"], ["c", "3"]]
    assert [(note.severity, note.message) for note in notes] == [
        ("note", "4 of 6 rows are hidden in the workbook and are left out (first: sheet.xlsx, line 3)")
    ]


@pytest.mark.parametrize("name", ["a.xlsx", "a.csv"])
def test_failed_formulas_and_blank_answers_are_left_out_and_counted(name):
    rows = [["question", "answer", "ratio"], ["a", "#DIV/0!", ""], ["#N/A", "1", ""], ["b", "", "1"]]
    rows += [["Why #REF!?", "#1", "#DIV/0!"]]
    book, notes = openpyxl.Workbook(), []
    for row in rows:
        book.active.append(row)
    book.save("a.xlsx")
    write("a.csv", "".join(";".join(row) + "\n" for row in rows).replace("#N/A", "#Н/Д"))
    assert read(name, notes=notes) == [["Why #REF!?", "#1"]]
    assert [note.message.partition(" and are left out")[0] for note in notes] == [
        "2 of 4 rows have a spreadsheet error such as #DIV/0!",
        "1 of 4 rows have an empty answer",
    ]
    assert read(write("a.jsonl", json.dumps(LIT | {"answer": "#DIV/0!"}))) == [["Lit?", "#DIV/0!"]]


@pytest.mark.parametrize(
    "mark",
    [
        {"label": False},
        {"label": "FALSE"},
        {"rejected": True},
        {"train": False},
        {"images": ["a.png"]},
        {"image": {"path": "a.png"}},
        {"answer": " \n"},
    ],
    ids=str,
)
def test_rows_that_are_not_to_be_learned_are_left_out_and_counted(zoo, mark):
    rows = [LIT | {"label": True, "images": []}, LIT | {"answer": "No."} | mark]
    job = job_of(zoo["gpt2"], rows)
    assert [learned for _, learned in texts(job)] == [f"Yes.{tiny.EOS}"]
    assert "note bad-data: 1 of 2 rows" in told(job) and "warning" not in told(job)
    with pytest.raises(UserError, match="1 of 1 rows .* are left out"):
        job_of(zoo["gpt2"], rows[1:])
    if "answer" not in mark:
        assert len(job_of(zoo["gpt2"], rows, "--ignore_field", *mark).train) == 2


def test_a_class_of_0_and_a_label_for_an_edited_loss_are_kept(zoo):
    assert len(job_of(zoo["gpt2"], [LIT | {"label": n} for n in (0, "0", 1, 2)]).train) == 4
    assert len(job_of(zoo["gpt2"], [LIT | {"label": False}], "--keep_column label").train) == 1


@pytest.mark.parametrize(
    "mark", [{"weight": 0}, {"train": False}, {"loss": False}, {"loss_mask": 0}, {"label": False}], ids=str
)
def test_a_turn_that_is_marked_is_not_learned(model, mark):
    rows = [
        {
            "messages": [
                user("2 + 2?") | {"train": False},
                assistant("5") | mark,
                user("Again."),
                assistant("4"),
            ]
        }
    ]
    job = job_of(model, rows)
    assert [learned for _, learned in texts(job)] == ["<think></think>4<|im_end|>"] and not told(job)
    assert told(job_of(model, rows, "--train_on_prompt")).startswith("error unread-fields")
    turns = [user("2 + 2?"), assistant("5"), user("Again.")]
    assert not told(job_of(model, [{"prompt": turns, "completion": "4"}], "--train_on_prompt"))


def test_a_system_prompt_in_parts_is_read_as_content_is():
    row = {"system": [{"text": "Be "}, {"type": "text", "text": "brief."}]} | LIT
    assert first(row).texts == ["Be brief.", "Lit?", "Yes."]


def test_a_system_turn_that_the_template_drops_is_an_error():
    silent = model_with(tiny.CHATML.replace("in messages", "in messages if m.role != 'system'"))
    found = told(job_of(silent, [LIT | {"system": "Be brief."}]))
    assert found.startswith("error unread-fields: 1 of 1 rows have turns of the role system")


@pytest.mark.parametrize(
    ("row", "shown"),
    [
        ({"options": ["A) oil", "B) salt"], "answer": "A"}, "A) oil\nB) salt"),
        ({"choices": ["oil", "salt"], "answer": "A"}, "A. oil\nB. salt"),
        ({"choices": ["oil", "salt"], "answer": "(b)"}, "a. oil\nb. salt"),
        ({"choices": ["oil", "salt"], "answer": "Б"}, "А. oil\nБ. salt"),
        ({"choices": ["oil", "salt"], "answer": "①"}, "①. oil\n②. salt"),
        ({"choices": ["oil", "salt"], "answer": 0}, "0. oil\n1. salt"),
        ({"choices": ["oil", "salt"], "answer": 2}, "1. oil\n2. salt"),
        ({"choices": [7, 1.50], "answer": "7"}, "A. 7\nB. 1.5"),
        ({"choices": ["J. Ray", "K. Lee"], "answer": "B"}, "A. J. Ray\nB. K. Lee"),
        ({"choices": '["oil", "salt"]', "answer": "oil"}, "A. oil\nB. salt"),
        ({"choices": {"text": ["oil", "salt"], "label": ["X", "Y"]}, "answer": "X"}, "X. oil\nY. salt"),
        ({"options": {"a": "oil", "b": "salt"}, "answer": "a"}, "a. oil\nb. salt"),
        ({"A": "oil", "B": "salt", "C": "ice", "D": "sand", "answer": 4}, "1. oil\n2. salt\n3. ice\n4. sand"),
    ],
    ids=range(13),
)
def test_options_join_the_prompt_labelled_as_the_answer_is(row, shown):
    example = first({"question": "Which burns?"} | row)
    assert example.texts == [f"Which burns?\n{shown}", str(row["answer"])] and not example.unread
    assert first(row | {"question": example.texts[0]}).texts == example.texts, "they are not listed twice"


def test_the_whole_file_shows_whether_answers_count_from_0():
    def prompt(*answers):
        rows = [{"question": "Q", "choices": ["x", "y", "z"], "answer": answer} for answer in answers]
        return read(tiny.write_rows(Path("a.jsonl"), rows))[0][0]

    assert (prompt(1, 0), prompt(1, 3)) == ("Q\n0. x\n1. y\n2. z", "Q\n1. x\n2. y\n3. z")
    for answers in ((1, 2), (0, 3)):
        with pytest.raises(UserError, match="does not clearly name one of its 3 options"):
            prompt(*answers)


def calling(arguments, properties):
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": properties}}}
    call = {"function": {"name": "f", "arguments": arguments}}
    return {"messages": [user("Q"), assistant("", tool_calls=[call])], "tools": [tool]}


def test_the_nulls_that_arrow_pads_with_are_not_learned(model):
    text = {"type": "string"}
    clean = calling({"a": "x"}, {"a": text})
    padded = calling({"a": "x", "b": None}, {"a": text | {"enum": None}, "b": None})
    assert texts(job_of(model, [padded])) == texts(job_of(model, [clean]))
    padded["messages"][0]["tool_calls"] = None
    assert first({"messages": padded["messages"]}).messages == first(clean).messages


@pytest.mark.parametrize(
    "row",
    [
        calling({"a": None}, {"a": {"type": ["string", "null"], "default": None}}),
        calling('{"a": null}', {"a": {"type": "string"}}),
        {"messages": calling({"a": None}, {})["messages"]},
    ],
    ids=["allowed by the schema", "in a JSON string", "with no sign of padding"],
)
def test_a_null_that_is_meant_stays(row):
    example = first(row)
    assert example.messages[1]["tool_calls"][0]["function"]["arguments"] == {"a": None}
    assert example.tools == row.get("tools", [])


@pytest.mark.parametrize("flag", ["--assistant_only_loss", "--completion_only_loss"])
def test_masking_prompts_in_rendered_text_is_refused(model, flag):
    with pytest.raises(UserError, match="only answers are to be learned"):
        job_of(model, [{"text": "<|im_start|>user\nLit?<|im_end|>\n<|im_start|>assistant\nYes."}], flag)
    assert texts(job_of(model, [LIT], flag)) == texts(job_of(model, [LIT]))


@pytest.mark.parametrize("name", ["System Prompt", "$(touch x); 'a.tools"])
def test_a_suggested_flag_survives_the_shell(zoo, name):
    rows = [LIT | {name: {"a": 1}}]
    flags = shlex.split(told(job_of(zoo["gpt2"], rows)).splitlines()[0].rpartition(", add ")[2])
    assert flags == ["--ignore_field", name] and not told(job_of(zoo["gpt2"], rows, flags))
