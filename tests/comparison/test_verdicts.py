"""What could make a verdict false: unequal treatment, a guessed pairing, trained rows, a misread answer."""

import csv
import io
import json
import random
import shutil
import stat
from pathlib import Path

import openpyxl
import pyarrow.parquet as pq
import pytest
import simulated_cuda
import tiny
import torch
from running import basics, load, run, train
from transformers import AutoModelForSeq2SeqLM

from compare import CompareOptions, compare, read_rows
from surefit.base.errors import UsageError, UserError
from surefit.comparison import page
from surefit.data.requests import Answer, Request, read_references
from surefit.data.schema import Columns
from surefit.generation import answer_files

BIRDS = ["tern", "gull", "чайка", "갈매기", "swan, mute", "eider"]
DATA = [
    {"id": 100 - at, "prompt": f"Which bird is number {at}?", "completion": BIRDS[at % 6]} for at in range(24)
]


def said(wrong=(), rows=DATA, column="prediction"):
    return [
        {"id": row["id"], "prompt": row["prompt"], column: "crow" if at in wrong else row["completion"]}
        for at, row in enumerate(rows)
    ]


def write(name, rows):
    return str(tiny.write_rows(Path(name), rows))


@pytest.fixture
def no_page(monkeypatch):
    """Its charts would take most of the time of hundreds of comparisons."""
    monkeypatch.setattr(page, "write", lambda path, **_: path.write_text("page"))


def scored(*names, data="data.jsonl", **flags):
    result = compare(list(names), CompareOptions(validation_file=data, **flags))
    return [next(iter(model["scores"].values()))["value"] for model in result["models"]]


@pytest.fixture
def files(no_page):
    write("data.jsonl", DATA)
    write("half.jsonl", said(range(12)))


# Every contender is treated alike


def copy_in(dtype, model, name):
    shutil.copytree(model, name)
    load(model).to(getattr(torch, dtype)).save_pretrained(name)
    return name


@pytest.mark.slow
@pytest.mark.parametrize("card", [None, "a100", "t4"])
@pytest.mark.parametrize(("seed", "dtype"), [(0, "float32"), (1, "float16"), (2, "bfloat16")])
def test_a_model_ties_with_its_own_copy(zoo, card, seed, dtype):
    if card and (reason := simulated_cuda.why_unavailable()):
        pytest.skip(reason)
    kind = random.Random(f"{seed}{card}").choice(["trained", "llama", "gpt2", "gpt_neox", "qwen3"])
    stored = copy_in(dtype, zoo[kind], "stored")
    shutil.copytree(stored, "same")
    data = write("rows.jsonl", tiny.pair_rows(8, seed))
    flags = "--metric bits_per_byte --metric chrf --max_new_tokens 6 --json --validation_file", data
    on_card = {"prelude": simulated_cuda.install, "env": {simulated_cuda.VARIABLE: card}} if card else {}
    is_kept = card and (card, dtype) != ("t4", "bfloat16")
    for other, expected in (
        ("same", dtype if is_kept else "float32"),
        (copy_in("float32", stored, "wide"), "float32"),
    ):
        result = run("compare.py", stored, other, *flags, **on_card).expect(
            0, f"the models run in {expected}"
        )
        for difference in json.loads(result.stdout)["differences"]:
            assert (difference["value"], difference["won"], difference["lost"]) == (0, 0, 0)


TASK = """
task: {name}
dataset_path: json
dataset_kwargs: {{data_files: {{test: {name}.jsonl}}}}
test_split: test
output_type: multiple_choice
doc_to_text: "{{{{prompt}}}}"
doc_to_choice: [" lamp", " stairs"]
doc_to_target: "{{{{gold}}}}"
metric_list: [{{metric: acc, aggregation: mean, higher_is_better: true}}]
"""


def write_tasks(**sizes):
    pytest.importorskip("lm_eval")
    Path("tasks").mkdir()
    for name, size in sizes.items():
        write(f"{name}.jsonl", [{"prompt": text, "gold": len(text) % 2} for text in tiny.sentences(size)])
        Path(f"tasks/{name}.yaml").write_text(TASK.format(name=name))
    Path("tasks/both.yaml").write_text(f"group: both\ntask: {list(sizes)}")


@pytest.mark.slow
def test_a_group_of_tasks_is_judged_by_all_its_rows(zoo):
    write_tasks(small=4, large=20)
    result = compare([zoo["gpt2"], zoo["trained"]], CompareOptions(tasks="both", include_path="tasks"))
    whole, *members = result["differences"]
    assert (whole["metric"], whole["rows"]) == ("both/acc", 24)
    assert whole["value"] == pytest.approx(sum(each["value"] * each["rows"] for each in members) / 24)


@pytest.mark.slow
def test_lm_eval_leaves_a_model_s_own_head_alone(seq2seq_zoo, monkeypatch):
    write_tasks(small=4)
    shutil.copytree(seq2seq_zoo("t5"), "untied")
    model = AutoModelForSeq2SeqLM.from_pretrained("untied")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained("untied")  # as flan-t5 is stored: its config says tied, and it has a head
    heads = []
    monkeypatch.setattr(
        "surefit.generation.speaker.Speaker.release",
        lambda speaker: heads.append(speaker.model.lm_head.weight),
    )
    compare(["untied", seq2seq_zoo("t5")], CompareOptions(tasks="small", include_path="tasks"))
    assert torch.equal(heads[0], model.lm_head.weight)


def test_options_from_a_program_mean_what_the_flags_mean(zoo, files):
    def answers(**flags):
        scored(zoo["trained"], "half.jsonl", max_new_tokens=6, metric="chrf", **flags)
        return next(Path("comparison").glob("1-*.jsonl")).read_text("utf-8")

    assert answers() != answers(temperature=2) == answers(temperature=2, do_sample=True)
    assert scored("half.jsonl", "half.jsonl", data=DATA) == [50, 50]
    for flags in ({"temperature": -1}, {"temperature": 2, "do_sample": False}, {"torch_dtype": "int3"}):
        with pytest.raises(UsageError):
            answers(**flags)


# Pairing


def test_answers_in_another_order_pair_by_their_prompts_under_any_name(files, capsys):
    write(
        "other.jsonl",
        [{"вопрос": row["prompt"].upper(), "prediction": row["prediction"]} for row in said()[::-1]],
    )
    assert scored("half.jsonl", "other.jsonl") == [50, 100]
    assert "the answers are in 'prediction', and pair with the rows by 'вопрос'" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"prompt": "prompt", "output": "completion", "response": "wrong"}, "--answer_column"),
        ({"prompt": "prompt", "output": "completion", "mine": "wrong"}, "holds the references"),
        ({"prompt": "prompt", "completion": "completion"}, "holds the references"),
        ({"prompt": "prompt", "prediction": "wrong", "hypothesis": "completion"}, "--answer_column"),
        ({"uid": "id", "prediction": "completion"}, "--pair_by"),
        ({"reference": "completion", "prediction": "wrong"}, "--pair_by"),
        ({"id": "renumbered", "gold": "completion", "prediction": "wrong"}, "other rows' references"),
        ({"qid": "section", "prediction": "wrong"}, "--pair_by"),
        ({"id": "id", "answer": "section", "pred": "wrong"}, "--answer_column"),
        ({"id": "id", "prediction": "object"}, "--answer_column prediction.text"),
        ({"id": "id", "prediction": "quoted"}, "are all lists"),
    ],
)
def test_what_is_not_certain_is_refused(files, columns, words):
    more = {"wrong": "crow", "object": {"label": "tern"}, "quoted": "['tern']"}
    cells = [row | more | {"renumbered": 100 - at, "section": f"1.{at}"} for at, row in enumerate(DATA[::-1])]
    rows = [{name: row[own] for name, own in columns.items()} for row in cells]
    with pytest.raises(UserError) as refusal:
        scored("half.jsonl", write("other.jsonl", rows))
    assert words in str(refusal.value)


def test_the_flags_decide_what_is_not_certain(files):
    rows = [{"n": at * 7, "output": row["completion"], "mine": "crow"} for at, row in enumerate(DATA)]
    assert scored("half.jsonl", write("o.jsonl", rows), answer_column="mine", pair_by="order") == [50, 0]
    rows = [row | {"prompt": f"<user>{row['prompt']}</user>"} for row in said([0])[::-1]]
    assert scored("half.jsonl", write("o.jsonl", rows), pair_by="id") == [50, pytest.approx(2300 / 24)]


def test_files_as_other_tools_write_them(files):
    rows = [row | {"model": "big", "latency_ms": at} for at, row in enumerate(said())]
    assert scored("half.jsonl", write("o.jsonl", rows)) == [50, 100]
    rows = [{"prompt": f"user\n{row['prompt']}\nbot", "predict": row["prediction"]} for row in said(range(6))]
    assert scored("half.jsonl", write("o.jsonl", rows)) == [50, 75]
    rows = [
        {"custom_id": row["id"], "response": {"choices": [{"text": row["prediction"]}]}} for row in said()
    ]
    flags = {"pair_by": "custom_id", "answer_column": "response.choices.0.text"}
    assert scored("half.jsonl", write("o.jsonl", rows[::-1]), **flags) == [50, 100]
    with pytest.raises(UserError, match="no file of answers has that column"):
        scored("half.jsonl", "half.jsonl", answer_column="predictoin")


def test_generate_s_output_is_its_answer_whatever_its_input_held(files):
    rows = [row | {"prediction": row["completion"]} for row in DATA]
    rows += [rows[0], rows[1] | {"id": 99, "completion": "crow"}]
    write("data.jsonl", [{name: row[name] for name in row if name != "id"} for row in rows])
    requests = read_references("data.jsonl", Columns(), None, [])
    own = [answer_files.with_answer(row, Answer("crow")) for row in requests if row.number != 24]
    assert scored(write("own.jsonl", own), "own.jsonl") == [4, 4]


def test_among_files_alone_rows_that_share_an_instruction_are_no_repeats(no_page):
    rows = [
        {"instruction": "Name it.", "text": row["prompt"], "reference": row["completion"]} for row in DATA
    ]
    write("some.jsonl", [row | {"prediction": BIRDS[at % 4]} for at, row in enumerate(rows)])
    write("right.jsonl", [row | {"prediction": row["reference"]} for row in rows[::-1]])
    difference = compare(["some.jsonl", "right.jsonl"], CompareOptions())["differences"][0]
    assert (difference["rows"], difference["won"]) == (24, 16)


def test_among_files_alone_a_repeated_row_counts_once(no_page):
    rows = [{"prompt": row["prompt"], "reference": row["completion"]} for row in DATA[:2]] * 10
    write("wrong.jsonl", [row | {"output": "crow"} for row in rows])
    write("right.jsonl", [row | {"prediction": row["reference"]} for row in rows])
    difference = compare(["wrong.jsonl", "right.jsonl"], CompareOptions())["differences"][0]
    assert (difference["rows"], difference["verdict"]) == (2, "unclear")
    write("bare.jsonl", [{"reference": row["reference"], "prediction": "crow"} for row in rows])
    with pytest.raises(UserError, match="may be repeats"):
        compare(["bare.jsonl", "right.jsonl"], CompareOptions())


NAMES = ["id", "uid", "prompt", "input", "text", "reference", "label", "completion", "output", "answer"]
NAMES += ["response", "prediction", "hypothesis", "mine", "Prompt ", "PREDICTION"]


@pytest.mark.parametrize("data", ["data.jsonl", None])
def test_shuffling_renaming_and_repeating_give_the_same_scores_or_a_refusal(files, data):
    write(
        "half.jsonl",
        [row | {"reference": own["completion"]} for row, own in zip(said(range(12)), DATA, strict=True)],
    )
    outcomes = []
    for seed in range(300):
        rng = random.Random(seed)
        wrong = rng.sample(range(24), rng.choice([0, 6, 18, 24]))
        rows = [row | {"reference": own["completion"]} for row, own in zip(said(wrong), DATA, strict=True)]
        # A file that has only answers holds nothing that could show its order.
        kept = ["prediction", *rng.sample(["id", "prompt", "reference"], rng.randint(1, 3))]
        new = [name if rng.random() < 0.6 else rng.choice(NAMES) for name in kept]
        if len({name.strip().lower() for name in new}) < len(new):
            continue
        rows += rng.choices(rows, k=rng.choice([0, 0, 5, 48]))
        if rng.random() < 0.7:
            rng.shuffle(rows)
        write("other.jsonl", [dict(zip(new, map(row.get, kept), strict=True)) for row in rows])
        try:
            scores = scored("half.jsonl", "other.jsonl", data=data, metric="exact_match")
        except UserError:
            outcomes.append("refused")
        else:
            assert scores == [50, 100 * (24 - len(wrong)) / 24], (seed, kept, new)
            outcomes.append("scored")
    assert min(map(outcomes.count, ("scored", "refused"))) > 60


def saved(name, rows, delimiter=",", encoding="utf-8", above="", between="", names=str):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator=f"\r\n{between}").writerows(
        [list(map(names, rows[0])), *(row.values() for row in rows)]
    )
    Path(name).write_bytes((above + text.getvalue()).encode(encoding))
    return name


@pytest.mark.parametrize(
    "way",
    [
        {"delimiter": ";", "encoding": "utf-8-sig"},
        {"delimiter": "\t", "encoding": "utf-16"},
        {"encoding": "cp949"},
        {"above": "Results of Monday\r\n\r\n", "names": str.title},
        {"between": "\r\n", "names": str.upper},
    ],
    ids=str,
)
def test_answers_and_references_as_people_save_them(files, way):
    kind = "txt" if way.get("encoding") == "utf-16" else "csv"
    answers = saved(f"answers.{kind}", said(range(6))[::-1], **way)
    assert (
        scored("half.jsonl", answers)
        == scored("half.jsonl", answers, data=saved(f"d.{kind}", DATA, **way))
        == [50, 75]
    )


@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: [text],
        lambda text: [{"role": "user", "content": "?"}, {"role": "assistant", "content": text}],
        lambda text: {"role": "assistant", "content": [{"type": "text", "text": text}]},
        lambda text: [{"generated_text": text}],
    ],
)
def test_predictions_that_are_lists_or_turns(files, wrap):
    rows = [row | {"prediction": wrap(row["prediction"])} for row in said(range(6))]
    assert scored("half.jsonl", write("other.jsonl", rows)) == [50, 75]


def test_a_list_of_several_predictions_is_no_answer(files):
    write("other.jsonl", [row | {"prediction": [row["prediction"], "crow"]} for row in said(range(6))])
    with pytest.raises(UserError, match="--answer_column prediction.0"):
        scored("half.jsonl", "other.jsonl")
    assert scored("half.jsonl", "other.jsonl", answer_column="prediction.0") == [50, 75]


def test_text_files_of_answers(files):
    lines = "".join(f"{row['prediction']}\n" for row in said(range(6)))
    Path("a.txt").write_text(lines + "\n \n\n", "utf-8")
    assert scored("half.jsonl", "a.txt") == [50, 75]
    for text, words in [
        ("", "holds no answers"),
        (f"My answers\n{lines}", "25 answers for 24 rows"),
        ("".join(f"{at}\ttern\n" for at in range(24)), "rows of a table"),
        ("a\n" * 2_000_000, "has over 10,480 answers"),
        ("a" * 4_000_000 + lines, "longer than the limit"),
    ]:
        Path("a.txt").write_text(text, "utf-8")
        with pytest.raises(UserError, match=words):
            scored("half.jsonl", "a.txt")


# References


def test_labels_that_pandas_wrote_as_floats(no_page):
    write("data.jsonl", [{"prompt": f"row {at}", "completion": at % 3} for at in range(12)])
    write("floats.jsonl", [{"prediction": float(at % 3)} for at in range(12)])
    saved("floats.csv", [{"": at, "prediction": float(at % 2)} for at in range(12)])
    assert scored("floats.jsonl", "floats.csv") == [100, pytest.approx(100 / 3)]


def test_mathematics_is_chosen_and_read_whole(no_page, capsys):
    cases = [
        (r"\dfrac{2}{7}", "So it is 2/7.", r"It is $\frac{3}{7}$"),
        (r"3\sqrt{5}", r"That gives $\sqrt{45}$", r"That gives 13\sqrt{5}"),
        ("(1, 4)", "They meet at (1, 4)", "They meet at (3, 4)"),
        ("52000", "It has $52{,}000$", "About 0"),
        ("0.25", r"\boxed{\tfrac{1}{4}}", "It is 4"),
    ]
    write("data.jsonl", [{"question": f"q{at}", "answer": case[0]} for at, case in enumerate(cases)])
    names = [write(f"{at}.jsonl", [{"prediction": case[at]} for case in cases]) for at in (1, 2)]
    assert scored(*names) == [100, 0] and "the score is math" in capsys.readouterr().out
    assert scored(*names, metric="last_number") == [100, 0]
    assert "last_number cannot score 2 of 5 rows" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("column", "wrap"), [("targets.text", lambda text: {"text": text}), ("targets", str)]
)
def test_a_row_may_have_several_references(no_page, column, wrap):
    accepted = {"Маяк": ["lighthouse", "beacon"], "Море": ["sea"], "Судно": ["ship", "vessel", "boat"]}
    write("data.jsonl", [{"source": key, "targets": list(map(wrap, own))} for key, own in accepted.items()])
    Path("last.txt").write_text("beacon\nsea\nboat\n")
    Path("poor.txt").write_text("lighthouse\nlake\ncar\n")
    flags = {"prompt_column": "source", "response_column": column}
    assert scored("last.txt", "poor.txt", metric="exact_match", **flags) == [100, pytest.approx(100 / 3)]
    assert scored("last.txt", "poor.txt", metric="chrf", **flags)[0] == 100


def test_what_lies_beside_the_data_is_no_row(files):
    Path("set").mkdir()
    shutil.move("data.jsonl", "set")
    Path("set/LICENSE.txt").write_text("Use it freely.")
    Path("set/empty.jsonl").touch()
    assert scored("half.jsonl", write("right.jsonl", said()), data="set") == [50, 100]
    Path("set/notes.txt").write_text("To do: more birds.")
    with pytest.raises(UserError, match="notes.txt, line 1 is running text"):
        scored("half.jsonl", "right.jsonl", data="set")


def test_each_field_of_json_has_its_own_verdict(no_page):
    fields = [{"order": 7000 + at, "intent": BIRDS[at % 2], "to": {"city": f"c{at}"}} for at in range(40)]
    write(
        "data.jsonl", [{"prompt": f"m{at}", "completion": json.dumps(own)} for at, own in enumerate(fields)]
    )
    write("first.jsonl", [{"prediction": json.dumps(own | {"order": 0})} for own in fields])
    write(
        "second.jsonl",
        [{"prediction": own | {"intent": "tern"} if at else "{"} for at, own in enumerate(fields)],
    )
    result = compare(["first.jsonl", "second.jsonl"], CompareOptions(validation_file="data.jsonl"))
    assert {each["metric"]: (each["value"], each["verdict"]) for each in result["differences"]} == {
        "json": (47.5, "better"),
        "json_fields": (pytest.approx(100 * (19 + 20 * 2 / 3) / 40 - 200 / 3), "better"),
        "valid_json": (-2.5, "unclear"),
        "json_fields/order": (97.5, "better"),
        "json_fields/intent": (-52.5, "worse"),
        "json_fields/to.city": (-2.5, "unclear"),
    }


@pytest.mark.parametrize(("wrong", "verdict"), [(2, "unclear"), (10, "better")])
def test_the_best_of_several_and_its_lead(files, capsys, wrong, verdict):
    names = ["half.jsonl", write("good.jsonl", said(range(wrong))), write("best.jsonl", said())]
    best = compare(names, CompareOptions(validation_file="data.jsonl"))["best"]
    assert (best["name"], best["next"], best["won"], best["verdict"]) == (
        "best.jsonl",
        "good.jsonl",
        wrong,
        verdict,
    )
    assert ("is more than chance" if verdict == "better" else "may be chance") in capsys.readouterr().out


# Trained rows


def prompts_left(*models, data="all.jsonl", **flags):
    rows, _ = read_rows(list(map(str, models)), CompareOptions(validation_file=data, **flags))
    return [row.prompt for row in rows]


@pytest.fixture
def two_runs(zoo):
    write("all.jsonl", DATA)
    train(basics(zoo["gpt2"], write("a.jsonl", DATA[:8]), "first"), "--max_steps 1")
    train(basics("first", write("b.jsonl", DATA[8:16]), "second"), "--max_steps 1")
    return [row["prompt"] for row in DATA[16:]]


def test_trained_rows_are_left_out_whatever_became_of_the_files(zoo, two_runs):
    Path("first").rename("renamed")
    write("b.jsonl", DATA[8:17])
    Path("a.jsonl").unlink()
    shutil.rmtree("cache")
    shutil.copytree("second", "moved")
    for model in ("second", "second/checkpoint-1", "moved"):
        assert prompts_left(zoo["gpt2"], model) == two_runs
    assert stat.S_IMODE(Path("second/trained_rows.npz").stat().st_mode) == 0o600
    assert "trained_rows.npz" not in json.loads(Path("second/run.json").read_text())["exported"]


def test_a_run_that_stored_no_hashes_gets_a_verdict_only_if_its_rows_are_found(zoo, two_runs):
    for path in Path().glob("*/trained_rows.npz"):
        path.unlink()
    assert prompts_left(zoo["gpt2"], "second") == two_runs
    train(basics("second", write("c.jsonl", DATA[:1]), "third"), "--max_steps 1")
    Path("first").rename("renamed")
    assert prompts_left(zoo["gpt2"], "third") == two_runs
    train(basics("second", "c.jsonl", "fourth"), "--max_steps 1")
    shutil.copytree("third", "uploaded", ignore=shutil.ignore_patterns("run.json", "*.npz"))
    shutil.copytree("third/checkpoint-1", "alone/checkpoint-1")
    write("a.jsonl", DATA[:9])
    for model in ("second", "fourth", "uploaded", "alone/checkpoint-1", "renamed"):
        with pytest.raises(UserError, match="--rows_are_new"):
            prompts_left(zoo["gpt2"], model)
    assert len(prompts_left(zoo["gpt2"], "second", rows_are_new=True)) == 16


def test_a_text_file_that_was_trained_on_is_known_under_another_name(zoo):
    Path("book.txt").write_text(" ".join(tiny.sentences(200)), "utf-8")
    train(basics(zoo["gpt2"], "book.txt"), "--max_steps 1")
    Path("shelf").mkdir()
    Path("shelf/longer.txt").write_text(Path("book.txt").read_text("utf-8") + " And more." * 300, "utf-8")
    Path("shelf/new.txt").write_text("A new text. " * 50)
    rows, _ = read_rows([str(zoo["gpt2"]), "out"], CompareOptions(validation_file="shelf"))
    assert [row.where for row in rows] == ["shelf/new.txt, line 1"]


def test_a_pair_whose_chosen_answer_was_tuned_on_is_left_out(zoo):
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": "crow"} for row in DATA]
    table = [{"Q": row["prompt"], "A": row["completion"]} for row in DATA]
    columns = "--max_steps 1 --prompt_column Q --response_column A"
    train(basics(zoo["gpt2"], write("a.jsonl", table[:8]), "first"), columns)
    train(basics("first", write("b.jsonl", pairs[8:16])), "--max_steps 1", script="train_dpo.py")
    assert len(prompts_left("first", "out", data=write("table.jsonl", table))) == 8
    assert prompts_left("first", "out", data=write("all.jsonl", pairs)) == [
        row["prompt"] for row in DATA[16:]
    ]


# Files


def test_a_folder_that_is_used_again_keeps_no_stale_answers(zoo, files):
    scored(zoo["gpt2"], zoo["llama"], zoo["qwen3"], max_new_tokens=2)
    first, second, _ = sorted(Path("comparison").glob("*.jsonl"))
    second.write_text("my notes")
    scored(first, zoo["trained"], max_new_tokens=2)
    assert [path.stem.rpartition("-")[2] for path in sorted(Path("comparison").glob("*.jsonl"))] == [
        "gpt2",
        "llama",
        "trained",
    ]


@pytest.mark.parametrize("start", [0, 4096])
def test_a_damaged_journal_is_named(zoo, files, start):
    scored(zoo["gpt2"], "half.jsonl", max_new_tokens=2)
    journal = Path("comparison/answers.sqlite")
    journal.write_bytes(journal.read_bytes()[:start].ljust(journal.stat().st_size, b"\xff"))
    with pytest.raises(UserError, match="answers.sqlite, which keeps the answers so far, is damaged"):
        scored(zoo["gpt2"], "half.jsonl", max_new_tokens=2)


def test_no_column_and_no_digit_of_a_row_is_lost():
    columns = {"id": 2**63, "output": "theirs", "original_output": "older"}
    row = answer_files.with_answer(Request("?", columns=columns), Answer("ours"))
    assert (row["output"], row["original_output"], row["original_original_output"]) == (
        "ours",
        "older",
        "theirs",
    )
    for name in ("a.parquet", "a.xlsx"):
        answer_files.write_rows(lambda: [row], Path(name))
    assert (
        pq.read_table("a.parquet")["id"][0].as_py()
        == openpyxl.load_workbook("a.xlsx").active["A2"].value
        == str(2**63)
    )
