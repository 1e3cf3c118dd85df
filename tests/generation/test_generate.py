"""generate.py and its scores."""

import csv
import json
import os
import signal
import time
from functools import partial
from pathlib import Path

import openpyxl
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from running import basics, load, make_job, run, train
from transformers import AutoTokenizer

from generate import read_options
from surefit import models, sampling
from surefit.base.errors import UsageError, UserError
from surefit.data.templates import Template
from surefit.generation import answer_files
from surefit.run import Run

ANSWERS = {
    "the keeper": "lights the lamp",
    "등대지기는 큰 등불을 아침마다": "매일 닦는다",
    "смотритель": "зажигает старый маяк каждый вечер.",
    "a sailor": "[red]\x1b[0m",
}


@pytest.fixture(scope="module")
def tuned(zoo, tmp_path_factory):
    """A model that knows ANSWERS by heart. Its tokenizer makes token_type_ids, which it refuses."""
    folder = tmp_path_factory.mktemp("tuned")
    data = tiny.write_rows(folder / "rows.jsonl", [{"question": q, "answer": a} for q, a in ANSWERS.items()])
    tiny.byte_tokenizer(model_input_names=["input_ids", "token_type_ids", "attention_mask"]).save_pretrained(
        folder / "tokenizer"
    )
    flags = "--template koalpaca --max_steps 120 --learning_rate 1e-2 --save_strategy no --tokenizer_name"
    train(
        basics(zoo["trained"], data, folder / "out"), flags, folder / "tokenizer", "--data_cache_dir", folder
    )
    return folder / "out"


def generate(model, *flags, **settings):
    return run("generate.py", "--model_name_or_path", model, *flags, **settings)


def outputs(path="o.jsonl"):
    return [json.loads(line) for line in Path(path).read_text("utf-8").splitlines()]


@pytest.mark.parametrize("decoding", ["", "--num_beams 3", "--top_p 0.5 --temperature 0.7"])
def test_a_batch_of_uneven_prompts_gets_the_trained_answers_and_stops(tuned, decoding):
    Path("prompts.txt").write_bytes("\r\n\r\n".join(ANSWERS).encode("utf-8-sig"))
    result = generate(tuned, "--prompt_file prompts.txt --output_file o.jsonl", decoding).expect(
        0, r"[red]\x1b[0m"
    )
    assert {row["prompt"]: row["output"] for row in outputs()} == ANSWERS
    assert all(row["stopped"] for row in outputs()) and "\x1b" not in result.text


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 2.8},
        {"num_beams": 5, "no_repeat_ngram_size": 4, "early_stopping": True, "repetition_penalty": 2.8},
    ],
)
def test_batched_decoding_equals_transformers_one_prompt_at_a_time(tuned, settings):
    Path("prompts.txt").write_text("\n".join(ANSWERS), "utf-8")
    flags = [f"--{name}={value}" for name, value in settings.items()]
    generate(tuned, "--prompt_file prompts.txt --output_file o.jsonl --max_new_tokens 12", flags).expect(0)
    model, tokenizer = load(tuned), AutoTokenizer.from_pretrained(tuned)
    for row in outputs():
        ids = tokenizer.apply_chat_template(
            [{"role": "user", "content": row["prompt"]}], add_generation_prompt=True
        )["input_ids"]
        expected = model.generate(torch.tensor([ids]), max_new_tokens=12, **settings)[0, len(ids) :]
        assert row["output"] == tokenizer.decode(expected, skip_special_tokens=True).strip()


def test_before_and_after_stand_side_by_side(zoo, tuned):
    shown = (
        generate(tuned, ["--prompt", "the keeper"], "--max_new_tokens 9 --compare", zoo["trained"])
        .expect(0)
        .stdout
    )
    headings = [line.split("┃") for line in shown.splitlines() if "┃" in line]  # long names wrap
    assert any("before:" in cells[1] for cells in headings) and any(
        "after:" in cells[2] for cells in headings
    )
    assert any(
        line.count("│") == 3 and "lights the lamp" in line.split("│")[2] for line in shown.splitlines()
    )


def test_a_chat_streams_each_answer(tuned):
    shown = generate(tuned, stdin="the keeper\n/reset\n\nсмотритель\nand again\n").expect(0).stdout
    assert [line.strip() for line in shown.splitlines()[1:3]] == [
        ANSWERS["the keeper"],
        ANSWERS["смотритель"],
    ]


def test_scoring_a_seeded_subset(tuned):
    flags = "--max_eval_samples 3 --metric bleu --metric chrf --validation_file", tuned.parent / "rows.jsonl"
    for _ in range(2):
        generate(tuned, *flags).expect(0, "3 rows: bleu 100, chrf 100, stopped by itself 100.0")
    assert outputs("scored.jsonl") == outputs("scored-2.jsonl") and all(
        ANSWERS[row["prompt"]] == row["reference"] for row in outputs("scored.jsonl")
    )
    generate(tuned, *flags, "--output_file scored.jsonl").expect(1, "cannot create scored.jsonl")
    generate(tuned, *flags, "--max_new_tokens 1").expect(0, "stopped by itself 0.0")


def record_prompts():
    as_finished = sampling.as_finished

    def recorded(model, prompts, *others, **settings):
        with open("prompts.log", "a") as log:
            log.writelines(f"{ids}\n" for ids in prompts)
        return as_finished(model, prompts, *others, **settings)

    sampling.as_finished = recorded


@pytest.mark.parametrize(
    ("columns", "row"),
    [
        ("", {"instruction": "Name it.", "input": "a boat", "system": "Be brief.", "output": "boat"}),
        (
            "--prompt_column 질문 --response_column 답",
            {"text": "no", "질문": "어디?", "context": "섬", "답": "여기"},
        ),
    ],
    ids=["alpaca", "named"],
)
def test_a_prompt_file_gives_the_prompts_that_training_made(zoo, columns, row):
    own = basics(zoo["llama"], tiny.write_rows(Path("rows.jsonl"), [row])), columns, "--max_steps 1"
    train(*own)
    ((ids, labels),) = make_job(*own).train.batch([0]).documents()
    unanswered = dict(list(row.items())[:-1])
    tiny.write_rows(Path("new.jsonl"), [unanswered])
    for name in ("rows", "new"):
        flags = f"--prompt_file {name}.jsonl --output_file {name}-out.jsonl --max_new_tokens 1"
        generate("out", flags, prelude=record_prompts).expect(0)
        assert outputs(f"{name}-out.jsonl")[0].items() >= unanswered.items()
    assert Path("prompts.log").read_text() == f"{ids[labels == -100].tolist()}\n" * 2
    assert outputs("rows-out.jsonl")[0].get("original_output") == row.get("output")


def test_a_prompt_column_comes_before_other_texts(zoo):
    tiny.write_rows(
        Path("rows.jsonl"), [{"text": "a note", "question": "no", "answer": "no", "prompt": "yes"}]
    )
    generate(zoo["llama"], "--prompt_file rows.jsonl --max_new_tokens 1").expect(0, "> yes")


def test_a_conversation_that_ends_with_a_question_is_answered_whole(zoo):
    turns = [{"role": role, "content": "the lamp"} for role in ("user", "assistant", "user")]
    tiny.write_rows(Path("rows.jsonl"), [{"messages": turns}])
    generate(zoo["llama"], "--prompt_file rows.jsonl --output_file o.jsonl --max_new_tokens 1").expect(0)
    assert outputs()[0]["prompt"] == turns


def test_answers_are_scored_without_their_reasoning(zoo):
    thinking = "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}:" + thinking + "{{ m.content + eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    answer = {"role": "assistant", "content": "at dusk", "reasoning_content": "the keeper"}
    data = tiny.write_rows(Path("rows.jsonl"), [{"messages": [{"role": "user", "content": "When?"}, answer]}])
    model = tiny.save(Path("model"), tiny.make_model("gpt2"), tokenizer)
    train(basics(model, data), "--max_steps 60 --learning_rate 1e-2 --save_strategy no")
    generate("out", "--metric bleu --validation_file", data).expect(0, "bleu 100,")
    assert outputs("scored.jsonl")[0]["output"] == "<think>the keeper</think>at dusk"


CELLS = [{"id": 7, "text": "=1+1", "turns": [{"a": "маяк"}]}, {"id": 8, "text": "-5", "late": "'@x\n등대"}]


def test_a_file_has_the_format_of_its_name_and_no_formula():
    for kind in ("jsonl", "json", "csv", "tsv", "xlsx", "parquet"):
        answer_files.write_rows(CELLS.copy, Path(f"o.{kind}"))
    assert outputs() == json.loads(Path("o.json").read_text("utf-8")) == CELLS
    table = [
        ("id", "text", "turns", "late"),
        (7, "=1+1", '[{"a": "маяк"}]', None),
        (8, "-5", None, "'@x\n등대"),
    ]
    sheet = openpyxl.load_workbook("o.xlsx").active
    assert list(sheet.values) == table and sheet["B2"].data_type == "s"
    assert [tuple(row.values()) for row in pq.read_table("o.parquet").to_pylist()] == table[1:]
    for kind, delimiter in (("csv", ","), ("tsv", "\t")):
        with open(f"o.{kind}", encoding="utf-8-sig", newline="") as file:
            rows = list(csv.reader(file, delimiter=delimiter))
        assert [row[1] for row in rows] == ["text", "'=1+1", "-5"]
        assert [tuple(map(answer_files.unguarded, row)) for row in rows] == [
            tuple(map(answer_files.as_text, row)) for row in table
        ]


def fail_in_the_third_write(how):
    record_prompts()
    time.monotonic = lambda: 0.0  # so that the file is written after each answer
    write, calls = answer_files.write_rows, []

    def failing(rows, path):
        write(rows, path)
        calls.append(path)
        if len(calls) == 3 and how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if len(calls) == 3:
            raise OSError(28, "No space left on device")

    answer_files.write_rows = failing


@pytest.mark.parametrize(("how", "code"), [("kill", -9), ("disk", 1)])
def test_a_stopped_job_goes_on_and_ends_as_an_unbroken_one(zoo, how, code):
    rows = [{"id": f"{number:03}", "prompt": text} for number, text in enumerate(tiny.sentences(40))]
    own = zoo["trained"], "--prompt_file", tiny.write_rows(Path("rows.jsonl"), rows)
    own += ("--temperature 1 --max_new_tokens 30 --batch_size 1",)
    generate(*own, "--output_file whole.csv --batch_size 16").expect(0)
    generate(*own, "--output_file o.csv", prelude=partial(fail_in_the_third_write, how)).expect(code)
    written = Path("o.csv").read_bytes()
    assert written.count(b"\r\n0") > 1

    generate(*own, "--output_file o.csv --seed 1").expect(1, "cannot create o.csv")
    Path("o.csv").write_bytes(written + b"my own note")
    generate(*own, "--output_file o.csv").expect(1, "cannot create o.csv")
    Path("o.csv").write_bytes(written)
    Path("prompts.log").unlink()
    generate(*own, "--output_file o.csv", prelude=record_prompts).expect(0, "rows already")
    assert len(Path("prompts.log").read_text().splitlines()) < 38
    assert Path("o.csv").read_bytes() == Path("whole.csv").read_bytes() and not list(Path().glob(".*"))


def test_answers_are_held_to_labels_with_their_probabilities(tuned):
    labels = ["lights", "lights the lamp", "매일 닦는다"]
    generate(tuned, ["--prompt", "the keeper", "--labels", *labels], "--output_file o.jsonl").expect(0, "%)")
    (row,) = outputs()
    chances = [row[f"probability of {label}"] for label in labels]
    assert row["output"] == labels[1] and chances[1] > 0.9 and sum(chances) == pytest.approx(1)


def forbid_loading():
    models.load_for_generation = lambda *_: 1 / 0


def test_mistakes(zoo):
    generate("/absent", "--prompt a").expect(1, "/absent does not exist")
    Path("prompts.txt").write_text(f"short\n\n{'ж' * 300}", "utf-8")
    too_long = generate(zoo["gpt2"], "--prompt_file prompts.txt", prelude=forbid_loading)
    too_long.expect(1, "prompts.txt, line 3 has", "256 positions")
    with pytest.raises(UsageError, match="--top_p needs sampling"):
        read_options(["--model_name_or_path=m", "--top_p=0.9", "--do_sample=false"], "")


SYSTEM = '너는 "등대지기"다.\n{{ x }} {% y %} \\n'


def test_the_system_prompt_of_training_is_served_unasked(pairs):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.chat_template = {"default": tiny.CHATML, "tool_use": "tools"}
    model = tiny.save(Path("model"), tiny.make_model("llama", max_position_embeddings=512), tokenizer)
    turns = [{"role": "system", "content": "own"}, {"role": "user", "content": "Q"}]
    rows = [{"messages": [*turns[start:], {"role": "assistant", "content": "A"}]} for start in (0, 1)]
    own = basics(model, tiny.write_rows(Path("rows.jsonl"), rows)), "--max_steps 1"
    job = make_job(*own, ["--system_prompt", SYSTEM])
    texts = [job.template.decode(job.train.batch([row]).input_ids) for row in (0, 1)]
    assert SYSTEM not in texts[0] and texts[1].startswith(f"<|im_start|>system\n{SYSTEM}<|im_end|>")
    assert job.train.cache.folders[0] != make_job(*own).train.cache.folders[0]

    sample = train(*own, ["--system_prompt", SYSTEM], "--sample_prompt Q").stdout.split(
        "step 1  sample: Q → "
    )[1]
    served = AutoTokenizer.from_pretrained("out")
    assert texts[1].startswith(
        served.apply_chat_template(turns[1:], add_generation_prompt=True, tokenize=False)
    )
    assert served.chat_template["tool_use"] == "tools"
    assert Template(served, None, "").source == tiny.CHATML
    assert Template(served, None, "other").render(turns[1:]).count("system") == 1
    generate("out", "--prompt Q --max_new_tokens 3 --output_file o.jsonl").expect(0, "as in training")
    assert sample.strip().startswith(outputs()[0]["output"][:1])
    assert (
        "as in training"
        not in generate("out", "--prompt Q --max_new_tokens 1 --system_prompt=").expect(0).text
    )


def test_a_system_prompt_that_would_be_lost_is_refused(zoo):
    tokenizer = zoo.tokenizer()
    tokenizer.chat_template = "{% for m in messages if m.role != 'system' %}{{ m.content }}{% endfor %}"
    with pytest.raises(UserError, match="leaves the turn out"):
        Template(tokenizer, None, "Be brief.")
    Path("book.txt").write_text("the keeper lights the lamp")
    with pytest.raises(UserError, match="running text"):
        make_job(basics(zoo["gpt2"], "book.txt"), "--system_prompt brief")


def never_finishing():
    Run.finish = lambda _: None


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("train_single.py", ""),
        ("train_single.py", "--lora_rank 2"),
        pytest.param("train_tpu.py", "--per_device_train_batch_size 1", marks=pytest.mark.slow),
    ],
)
def test_an_unfinished_run_answers_with_its_newest_whole_checkpoint(zoo, pairs, script, flags):
    own = (
        basics(zoo["trained"], pairs),
        flags,
        "--learning_rate 1e-2 --lr_scheduler_type constant --save_steps 2",
    )
    train(*own, "--max_steps 4", script=script, prelude=never_finishing)
    Path("out/checkpoint-4/state.json").write_text("{}")
    ask = "--prompt the --max_new_tokens 20"
    shown = generate("out", ask).expect(0, "not finished", "newest whole checkpoint, out/checkpoint-2").stdout
    train(*own, "--max_steps 2 --output_dir two", script=script)
    assert shown.endswith(generate("two", ask).stdout)
