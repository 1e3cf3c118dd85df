"""generate.py's samples, their rewards, and the pairs that it makes of them for train_dpo.py."""

import json
import math
from pathlib import Path

import pytest
import tiny
from running import run, task_job

import train_dpo
from generate import read_options
from surefit.base.errors import UsageError
from surefit.data.requests import Answer, Request, request_of
from surefit.data.splits import examples_of
from surefit.data.templates import Conversation, Template
from surefit.generation.rewards import Sample, as_row, best_and_worst

REWARDS = """
def length(completions, **_):
    return [len(text) for text in completions]

def by_kind(completions, kind, **_):
    return [0 if own == "tie" else sum(text.encode()) for own, text in zip(kind, completions)]

def flat(completions, **_):
    return [1] * len(completions)

def fails_late(completions, **_):
    return [1 / (len(completions) - 12)] * len(completions)
"""
ROWS = [
    {"prompt": "the keeper", "completion": "lights the lamp", "kind": "ranked"},
    {"prompt": "등대지기는", "completion": "매일 닦는다", "kind": "tie"},
    {"prompt": "смотритель", "completion": "зажигает маяк", "kind": "ranked"},
]


@pytest.fixture
def sample(zoo):
    Path("rewards.py").write_text(REWARDS)
    tiny.write_rows(Path("rows.jsonl"), ROWS)
    flags = "--prompt_file rows.jsonl --max_new_tokens 6 --template alpaca --temperature 2"
    return lambda *more: run("generate.py", "--model_name_or_path", zoo["trained"], flags, *more)


def read(name):
    return [json.loads(line) for line in Path(name).read_text("utf-8").split("\n")[:-1]]


def test_a_sample_depends_on_its_row_and_its_index_alone(sample):
    sample("--num_return_sequences 4 --output_file four.jsonl").expect(0)
    sample("--num_return_sequences 2 --batch_size 1 --output_file two.jsonl").expect(0)
    sample("--do_sample --output_file one.jsonl").expect(0)
    four = read("four.jsonl")
    assert [(row["prompt"], row["sample"]) for row in four] == [
        (r["prompt"], n) for r in ROWS for n in range(4)
    ]
    assert len({row["output"] for row in four}) > 6
    assert read("two.jsonl") == [row for row in four if row["sample"] < 2]
    assert [row["output"] for row in read("one.jsonl")] == [row["output"] for row in four[::4]]


def test_pairs_are_the_best_and_the_worst_and_ties_are_counted(sample, zoo):
    flags = "--num_return_sequences 4 --reward_funcs rewards.py:by_kind rewards.py:flat --reward_weights -1 3"
    result = sample(flags, "--output_file all.jsonl --pairs_file pairs.jsonl")
    result.expect(0, "2 pairs in pairs.jsonl; left out, since their samples tie: 1 prompt", "train_dpo.py")
    rows = read("all.jsonl")
    assert all(row["reward"] == 3 - row["rewards/by_kind"] for row in rows)
    for pair, group in zip(read("pairs.jsonl"), (rows[:4], rows[8:]), strict=True):
        ranked = sorted((row for row in group if row["output"]), key=lambda row: row["reward"])
        whole = [row for row in ranked if row["stopped"]] or ranked
        expected = (group[0]["prompt"], whole[-1]["output"], ranked[0]["output"])
        assert (pair["prompt"], pair["chosen"], pair["rejected"]) == expected
    assert not list(Path().glob(".*journal"))
    sample(flags, "--output_file one.jsonl --pairs_file ./one.jsonl").expect(2, "one file")
    sample(flags, "--output_file two.jsonl --pairs_file new/pairs.jsonl").expect(0)
    sample(flags, "--pairs_file pairs.jsonl").expect(1, "cannot create pairs.jsonl: it exists")


def test_a_built_in_reward_takes_the_answers_of_the_rows(sample):
    sample("--num_return_sequences 2 --reward_funcs chrf").expect(
        0, "> the keeper\nreward ", "means of 6 samples"
    )
    tiny.write_rows(Path("rows.jsonl"), [*ROWS, {"prompt": "a sailor"}])
    sample("--reward_funcs chrf").expect(1, "chrf needs an answer in each row, and rows.jsonl, line 4")


def test_samples_outlive_a_reward_that_fails_or_ties(sample):
    flags = "--num_return_sequences 4 --pairs_file pairs.jsonl --reward_funcs"
    sample(flags, "rewards.py:fails_late").expect(1, "ZeroDivisionError")
    sample(flags, "rewards.py:flat").expect(1, "has answered 12 of 12", "each of the 3 prompts tie")
    assert not Path("pairs.jsonl").exists()
    sample(flags, "rewards.py:by_kind").expect(0, "has answered 12 of 12", "2 pairs")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--prompt a --num_return_sequences 2 --do_sample false", "random samples"),
        ("--prompt a --num_return_sequences 2 --num_beams 2", "random samples"),
        ("--num_return_sequences 2", "not a chat"),
        ("--prompt a --num_return_sequences 2 --pairs_file p.jsonl", "needs --reward_funcs"),
        ("--prompt a --reward_funcs chrf --pairs_file p.jsonl", "--num_return_sequences 2 or more"),
        ("--prompt a --reward_funcs chrf --num_return_sequences 2 --pairs_file p.csv", "no JSON file"),
        ("--prompt a --reward_funcs chrf --reward_weights 1 2", "differ in length"),
    ],
)
def test_flags_that_cannot_work_are_refused(flags, words):
    with pytest.raises(UsageError, match=words):
        read_options(f"--model_name_or_path m {flags}".split(), "")


def samples_of(*answers, prompt="q"):
    return [Sample(Request(prompt), Answer(text, text, stopped), reward) for text, stopped, reward in answers]


def test_an_answer_that_is_cut_off_blank_or_not_scored_is_not_chosen():
    group = samples_of(
        ("cut", False, 9), ("", True, 8), ("none", True, math.nan), ("a", True, 2), ("b", True, 1)
    )
    assert [each.answer.text for each in best_and_worst(group)] == ["a", "b"]
    assert best_and_worst(group[:4]) is None


TOOLS = [{"type": "function", "function": {"name": "f", "description": "d"}}]
TURNS = [
    {"role": "user", "content": "one"},
    {"role": "assistant", "content": "two", "weight": 0, "in_prompt": True},
    {"role": "user", "content": "three"},
]


@pytest.mark.parametrize(
    ("prompt", "chosen", "rejected"),
    [
        ("Who?", "I", "You"),
        ("Who?", "Who? I", "Who? You"),
        ("Write a dialogue", "Human: a\n\nAssistant: b", '{"role": "user", "content": "a"}'),
        (Conversation(TURNS, {"tools": TOOLS}), "four", "five"),
    ],
)
def test_train_dpo_reads_a_pair_as_it_was_sampled(zoo, prompt, chosen, rejected):
    template = Template(tiny.byte_tokenizer(), "alpaca", "Be brief.")
    row = as_row(*samples_of((chosen, True, 1), (rejected, True, 0), prompt=prompt), template)
    data = tiny.write_rows(Path("pairs.jsonl"), [row])
    job = task_job(train_dpo, "--model_name_or_path", zoo["llama"], "--train_file", data)
    (example,) = examples_of(job.train, job.opts)
    for side, answer in ((example, chosen), (example.others[0], rejected)):
        expected = ["Be brief.", *(turn["content"] for turn in Request(prompt).turns), answer]
        assert [turn["content"] for turn in side.messages] == expected
    assert request_of(example).settings == Request(prompt).settings
