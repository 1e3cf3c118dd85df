"""compare.py, and scores during and after a run."""

import json
import math
import re
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from editing import edited
from running import ROOT, basics, load, metrics, options, run, train
from transformers import AutoTokenizer

from surefit import models
from surefit.base.errors import UsageError

TOPICS = {"lamp": "light", "маяк": "tower", "등대": "<b>섬</b>"}
ROWS = [
    {"id": number, "Q": f"{number} {word}", "label": label}
    for number, (word, label) in enumerate([*TOPICS.items()] * 40)
]
COLUMNS = "--prompt_column Q --response_column label"


@pytest.fixture(scope="module")
def classifier(zoo, tmp_path_factory):
    """A run, its data, and what it printed."""
    folder = tmp_path_factory.mktemp("classifier")
    data = tiny.write_rows(folder / "rows.jsonl", ROWS)
    flags = "--max_steps 80 --learning_rate 5e-3 --validation_split_percentage 25 --metric exact_match"
    shown = train(basics(zoo["gpt_neox"], data, folder / "out"), COLUMNS, flags, "--data_cache_dir", folder)
    return folder / "out", data, shown.stdout


def compare(*arguments, **settings):
    return json.loads(run("compare.py", *arguments, "--json", **settings).expect(0).stdout)


def forbid_loading():
    models.load_for_generation = lambda *_: 1 / 0


@pytest.mark.smoke
def test_the_command_at_the_end_of_a_run_judges_it_on_its_held_out_rows(zoo, classifier):
    out, data, shown = classifier
    command = shlex.split(re.search("python compare.py (.*)", shown)[1]) + ["--max_new_tokens=12"]
    told = run("compare.py", command).expect(0, "90 of 120 rows were trained on", f"{out} is better than")
    assert "exact_match went from 0 to 100" in shown and "undertrained" not in shown
    assert "no-gain" not in shown and "report.html" in told.stdout

    again = compare(command, "--metric token_f1", prelude=forbid_loading)
    assert [model["name"] for model in again["models"]] == [str(zoo["gpt_neox"]), str(out)]
    score = again["models"][1]["scores"]["exact_match"]
    assert score["low"] < score["value"] == metrics(out, "eval_exact_match")[80] == 100
    assert [(each["metric"], each["verdict"]) for each in again["differences"]] == [
        ("exact_match", "better"),
        ("token_f1", "better"),
    ]
    assert "100.0000 at step 80" in (out / "README.md").read_text()

    page = Path("comparison/report.html").read_text("utf-8")
    assert "&lt;b&gt;섬&lt;/b&gt;" in page and "<b>섬" not in page and str(out.parent) not in page
    assert (page.count("<article"), page.count('class="matrix"'), page.count('class="losses"')) == (30, 2, 1)
    Path("comparison/report.html").write_text("my notes")
    run("compare.py", command).expect(1, "cannot create comparison/report.html")


def test_a_model_that_has_changed_answers_anew(zoo, classifier):
    out, data, _ = classifier
    shutil.copytree(zoo["gpt_neox"], "model")
    flags = "model", out, "--max_new_tokens 12 --validation_file", data
    assert compare(*flags)["differences"][0]["verdict"] == "better"
    shutil.copy(out / "model.safetensors", "model")
    run("compare.py", *flags).expect(0, "3 labels, so the score is exact_match", "the same on every row")


def test_a_model_against_its_own_file_of_answers(classifier):
    out, data, _ = classifier
    run("generate.py", "--output_file own.csv --model_name_or_path", out, "--validation_file", data).expect(0)
    (difference,) = compare("own.csv", out / "checkpoint-80", "--validation_file", data)["differences"]
    assert (difference["rows"], difference["won"], difference["lost"]) == (30, 0, 0)


def answers(name, rows, wrong=0, column="prediction"):
    said = [row | {column: "no" if at < wrong else row["label"]} for at, row in enumerate(rows)]
    return tiny.write_rows(Path(name), said)


def test_files_of_answers_pair_by_their_ids_or_else_in_order():
    data = tiny.write_rows(Path("rows.jsonl"), ROWS)
    answers("first.jsonl", ROWS, wrong=20)
    answers("backward.jsonl", ROWS[::-1], wrong=2, column="output")
    Path("lines.txt").write_text("\n" * 21 + "\n".join(row["label"] for row in ROWS[21:]), "utf-8")
    result = compare("first.jsonl backward.jsonl lines.txt", COLUMNS, "--validation_file", data)
    assert [(each["won"], each["lost"], each["verdict"]) for each in result["differences"]] == [
        (20, 2, "better"),
        (0, 1, "unclear"),
    ]
    assert compare("first.jsonl backward.jsonl", COLUMNS)["models"] == result["models"][:2]


def test_rows_that_share_their_instruction_pair_by_all_that_made_their_prompts():
    rows = [{"instruction": "Name it.", "input": row["Q"], "output": row["label"]} for row in ROWS[:30]]
    data = tiny.write_rows(Path("rows.jsonl"), rows + rows[:1] * 8)
    right = [row | {"prediction": row["output"]} for row in rows]
    tiny.write_rows(Path("backward.jsonl"), right[::-1])
    tiny.write_rows(Path("silent.jsonl"), [right[0] | {"prediction": None}, *right[1:]])
    (difference,) = compare("backward.jsonl silent.jsonl --validation_file", data)["differences"]
    assert (difference["rows"], difference["won"], difference["lost"]) == (30, 0, 1)
    tiny.write_rows(Path("vague.jsonl"), [{"instruction": "Name it.", "prediction": "light"}] * 30)
    run("compare.py", "backward.jsonl vague.jsonl --validation_file", data).expect(
        1, "30 answers for 38 rows"
    )


@pytest.mark.parametrize(
    ("flags", "code", "told"),
    [
        ("--validation_file rows.jsonl", 1, "no known set of columns"),
        ("--validation_file rows.jsonl --prompt_column Q --response_column A", 1, "no column 'A'"),
        ("DATA --metric own.py:f", 1, "KeyError('weight') in line 1"),
        ("short.jsonl DATA", 1, "no answer for 1 rows (first: rows.jsonl, line 120)"),
        ("other.jsonl DATA", 1, "other.jsonl, line 1 answers a row that the data lacks"),
        ("two.txt DATA", 1, "2 answers for 120 rows"),
        ("rows.jsonl DATA", 1, "--answer_column"),
        ("rows.jsonl DATA --answer_column label", 1, "holds the references"),
        ("absent.csv DATA", 1, "no such file"),
        ("short.jsonl DATA --metric bits_per_byte", 2, "needs models"),
        ("DATA --labels light towers", 1, "'tower' is not among --labels"),
        ("", 2, "--validation_file"),
    ],
)
def test_a_mistake_is_named_before_any_model_loads(zoo, flags, code, told):
    tiny.write_rows(Path("rows.jsonl"), ROWS)
    answers("short.jsonl", ROWS[:-1])
    answers("other.jsonl", [row | {"Q": "?"} for row in ROWS])
    Path("two.txt").write_text("a\nb\n")
    Path("own.py").write_text("f = lambda **given: given['weight']")
    flags = flags.replace("DATA", f"--validation_file rows.jsonl {COLUMNS}")
    run("compare.py", zoo["gpt2"], zoo["llama"], flags, prelude=forbid_loading).expect(code, told)


def test_bits_per_byte_compares_models_with_different_tokenizers(zoo):
    texts = tiny.sentences(12)
    other = tiny.save(Path("other"), tiny.make_model("gpt2"), tiny.piece_tokenizer(texts))
    data = tiny.write_rows(Path("rows.jsonl"), [{"text": text} for text in texts])
    result = compare(other, zoo["trained"], "--validation_file", data)
    for model in result["models"]:
        network, tokenizer, nats = load(model["name"]), AutoTokenizer.from_pretrained(model["name"]), 0
        for text in texts:
            ids = torch.tensor([[tokenizer.eos_token_id, *tokenizer.encode(text, add_special_tokens=False)]])
            nats += network(ids, labels=ids).loss.item() * (ids.numel() - 1)
        expected = nats / math.log(2) / len("".join(texts).encode())
        assert model["scores"]["bits_per_byte"]["value"] == pytest.approx(expected, rel=1e-4)
    assert result["differences"][0]["verdict"] == "better"


TASK = """
task: topics
dataset_path: json
dataset_kwargs: {data_files: {test: rows.jsonl}}
test_split: test
output_type: multiple_choice
doc_to_text: "### Instruction:\\n{{Q}}\\n\\n### Response:\\n"
target_delimiter: ""
doc_to_choice: [light, tower, <b>섬</b>]
doc_to_target: "{{ id % 3 }}"
metric_list: [{metric: acc, aggregation: mean, higher_is_better: true}]
"""


@pytest.mark.slow
def test_lm_eval_s_tasks_get_a_paired_verdict(zoo, classifier):
    pytest.importorskip("lm_eval")
    tiny.write_rows(Path("rows.jsonl"), ROWS[:30])
    Path("tasks").mkdir()
    Path("tasks/topics.yaml").write_text(TASK, "utf-8")
    result = compare(zoo["gpt_neox"], classifier[0], "--tasks topics --include_path tasks")
    (difference,) = result["differences"]
    assert (difference["metric"], difference["rows"]) == ("topics/acc", 30)
    assert difference["won"] > difference["lost"] and difference["verdict"] == "better"


def test_the_post_mortem_and_a_continued_run_give_the_run_s_held_out_loss(classifier):
    out, data, _ = classifier
    logged = metrics(out, "eval_loss")
    found = json.loads(run("diagnose.py", out, "--json").stdout)["losses"]["held-out data"]
    assert found == pytest.approx([logged[80], logged[0]], abs=1e-4)
    shown = train(basics(out, data), COLUMNS, "--max_steps 1 --validation_split_percentage 25").stdout
    assert metrics(key="eval_loss")[0] == pytest.approx(logged[80], abs=1e-5) and "guessing" not in shown


def test_rows_that_an_earlier_run_of_the_model_trained_on_are_left_out(zoo, pairs, classifier):
    out, data, _ = classifier
    train(basics(out, pairs), "--max_steps 1")
    flags = COLUMNS, "--max_new_tokens 1 --validation_file", data
    run("compare.py", zoo["gpt_neox"], "out", *flags).expect(0, "90 of 120 rows were trained on")


def test_the_best_step_is_chosen_by_a_score_and_not_by_the_loss(zoo):
    data = tiny.write_rows(Path("rows.jsonl"), ROWS)
    Path("own.py").write_text(
        "wrong = lambda completions, label, **_: list(map(str.__ne__, completions, label))"
    )
    own = basics(zoo["gpt_neox"], data), COLUMNS, "--max_steps 80 --learning_rate 5e-3 --eval_steps 20"
    own += ("--validation_split_percentage 10 --save_steps 20 --metric exact_match",)
    shown = train(*own, "--metric_for_best_model own.py:wrong").stdout
    wrong, losses = metrics(key="eval_wrong"), metrics(key="eval_loss")
    assert wrong[20] > wrong[80] and losses[80] < losses[20] and "exporting step 20, the best" in shown
    assert torch.equal(load("out").lm_head.weight, load("out/checkpoint-20").lm_head.weight)
    shown = train(*own, "--metric_for_best_model own.py:wrong --greater_is_better false").stdout
    assert "exporting step 80, the best" in shown and "tokens/s" not in shown
    command = shlex.split(re.search("python compare.py (.*)", shown)[1])
    run("compare.py", command, "--max_new_tokens 12").expect(
        0, "out is better than", "wrong 0.000 against 1.000"
    )


def test_the_best_step_is_chosen_by_a_number_that_the_script_logs(zoo, pairs):
    script = edited(
        ROOT / "train_single.py", {'"grad_norm": grad_norm,': '"grad_norm": grad_norm, "gap": abs(step - 2),'}
    )
    own = basics(zoo["gpt2"], pairs), "--max_steps 4 --eval_steps 1 --validation_file", pairs
    refused = run(script, *own, "--metric_for_best_model gaps").expect(1, "no such number", "gap, loss")
    assert "step 1/" not in refused.stdout
    train(*own, "--metric_for_best_model gap --greater_is_better false", script=script).expect(
        0, "exporting step 2,"
    )


def test_a_run_that_did_not_help_is_told_so_at_its_end_and_afterwards(zoo):
    rows = tiny.write_rows(
        Path("rows.jsonl"), [{"prompt": x, "completion": "the lamp."} for x in tiny.sentences(4)]
    )
    held_out = tiny.write_rows(Path("others.jsonl"), tiny.pair_rows(6, 1))
    shown = train(
        basics(zoo["trained"], rows), "--max_steps 8 --learning_rate 3e-3 --validation_file", held_out
    )
    for each in (shown, run("diagnose.py", "out")):
        assert "warning [no-gain]" in each.stdout and "out --validation_file others.jsonl" in each.stdout


def test_a_metric_that_cannot_be_computed_is_refused_at_the_start(zoo, pairs):
    own = basics(zoo["gpt2"], pairs), "--metric"
    run("train_single.py", *own, "chrf").expect(2, "--metric needs validation data")
    run("diagnose.py", *own, "json --validation_file", pairs).expect(1, "json cannot read the references")
    without_scores = edited(ROOT / "train_single.py", {", in_training.task_scores(job, model)": ""})
    run(without_scores, *own, "chrf --validation_file", pairs).expect(1, "does not compute")
    with pytest.raises(UsageError, match="use train_single.py"):
        options(*own, "chrf", script="train_tp.py")


def test_the_script_is_short():
    assert len((ROOT / "compare.py").read_text().splitlines()) <= 250
