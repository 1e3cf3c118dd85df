"""train_grpo.py against plain torch on the same samples, and its check."""

import json
import pickle
import shlex
import signal
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tiny
import torch
from editing import edited
from interrupting import signal_in_step
from running import ROOT, assert_same_weights, basics, batch, load, metrics, run, task_job, train

import train_grpo
from surefit import forward, models, sampling
from surefit.base import signals, user_code
from surefit.data.batches import MicroBatch
from surefit.planning import planner
from surefit.tasks import rewards, rollouts

grpo = partial(train, script="train_grpo.py")
STEPS = (
    "--max_steps 3 --learning_rate 1e-3 --adam_epsilon 1e-6 --num_generations 4 --max_completion_length 24"
)
REWARDS = """
import math

def short(completion_ids, **_): return [-len(ids) / 10 for ids in completion_ids]
def spaces(completions, **_): return [text.count(" ") for text in completions]
def even_rows(completions, id, **_):
    return [len(text) % 5 if row % 2 else None for text, row in zip(completions, id)]
def constant(completions, **_): return [1.0] * len(completions)
def raises(completions, **_): return [1 / 0]
def needs_a_column(completions, solution, **_): return [1.0] * len(completions)
def too_few(completions, **_): return [1.0]
def nan(completions, **_): return [math.nan] * len(completions)
def tagged(completions, **_): return [float("<think>" in text) for text in completions]
def exact(completions, completion, **_): return [float(a == b) for a, b in zip(completions, completion)]
def later(completions, trainer_state, id, **_):
    is_early = trainer_state.global_step < 2
    return [len(text) / (is_early or row != max(id)) for text, row in zip(completions, id)]
"""


def flags(model, *names, output="out"):
    Path("rewards.py").write_text(REWARDS)
    rows = tiny.write_rows(
        Path("rows.jsonl"), [row | {"id": at} for at, row in enumerate(tiny.pair_rows(12))]
    )
    return [
        *basics(model, rows, output),
        *STEPS.split(),
        "--reward_funcs",
        *(f"rewards.py:{name}" for name in names),
    ]


def keep_rollouts():
    original = rewards.Record.__call__

    def keeping(self, step, rollout, numbers):
        Path(f"{step}.pickle").write_bytes(pickle.dumps(rollout))
        original(self, step, rollout, numbers)

    rewards.Record.__call__ = keeping


def plain(opts):
    """On the run's own samples: each alone, with all its logits, beside a whole second model."""
    model, frozen, norms = load(opts.model_name_or_path), load(opts.model_name_or_path), {}
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-6, weight_decay=0)
    for step in (1, 2, 3):
        rollout, total, count = (
            pickle.loads(Path(f"{step}.pickle").read_bytes()),
            torch.zeros((), requires_grad=True),
            0,
        )
        scores = torch.tensor(rollout.rewards)
        deviation = {"group": scores.std(1, keepdim=True) + 1e-4, "batch": scores.std() + 1e-4, "none": 1}
        advantages = ((scores - scores.mean(1, keepdim=True)) / deviation[opts.scale_rewards]).nan_to_num()
        for (ids, labels), advantage, stopped in zip(
            rollout.documents, advantages.flatten(), rollout.stopped.flat, strict=True
        ):
            if stopped or not opts.mask_truncated_completions:
                ids, learned = torch.tensor(ids)[None], torch.tensor(labels[1:] != -100)
                logits = [each(ids).logits[0, :-1][learned] / opts.temperature for each in (model, frozen)]
                ours, theirs = (each.log_softmax(-1).gather(1, ids[0, 1:][learned, None]) for each in logits)
                ratio, gap = (ours - ours.detach()).exp(), theirs.detach() - ours
                total = total + (ratio * (opts.beta * (gap.exp() - gap - 1) - advantage)).sum()
                count += int(learned.sum())
        (total / count).backward()
        norms[step] = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
        optimizer.param_groups[0]["lr"] = 1e-3 * (4 - step) / 3
        optimizer.step()
        optimizer.zero_grad()
    return norms, model


@pytest.mark.parametrize(
    ("names", "extra"),
    [
        pytest.param(["short"], "", marks=pytest.mark.smoke),
        (["short", "spaces"], "--beta 0.5 --temperature 0.7 --reward_weights 2 0.5 --scale_rewards batch"),
        (
            ["even_rows"],
            "--scale_rewards false --mask_truncated_completions",
        ),  # half of the groups need no pass
    ],
)
def test_the_gradient_is_plain_torch_s(zoo, names, extra):
    own = flags(zoo["trained"], *names), batch(4, 4), extra
    assert "warning [rewards]" not in grpo(*own, prelude=keep_rollouts).stdout
    norms, model = plain(task_job(train_grpo, *own).opts)
    assert metrics(key="grad_norm") == pytest.approx(norms, rel=1e-4)
    assert_same_weights(load("out"), model)
    assert ("--beta" in extra) == bool(metrics(key="kl")) and 0 < metrics(key="completions/clipped_ratio")[
        1
    ] + 1e-9 < 1


def test_the_sampler_follows_the_weights_and_not_the_generation_config(zoo):
    model = load(zoo["trained"])
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, max_length=20)
    own = "--max_steps 20 --learning_rate 3e-3 --validation_split_percentage 25", batch(16)
    grpo(flags(tiny.save(Path("model"), model), "short"), *own).expect(
        0, "--metric=rewards.py:short", "best ("
    )
    before, after = metrics(key="eval_reward").values()
    lengths = metrics(key="completions/mean_length")
    assert after > before and lengths[20] < lengths[1] / 2 and metrics(key="frac_reward_zero_std")[1] < 0.5


def test_a_killed_run_resumes_bit_for_bit(zoo):
    own = "--save_steps 1 --beta 0.1 --lora_rank 4"
    grpo(flags(zoo["trained"], "short", output="whole"), own)
    run(
        "train_grpo.py",
        flags(zoo["trained"], "short"),
        own,
        prelude=partial(signal_in_step, 3, signal.SIGKILL),
    )
    grpo(flags(zoo["trained"], "short"), own).expect(0, "after step 2")
    assert metrics(key="kl") == metrics("whole", "kl") and metrics(key="kl")[1] == 0 < metrics(key="kl")[3]
    assert_same_weights(load("out"), load("whole"), 0)
    saved = Path("out/samples.jsonl").read_text()
    assert saved == Path("whole/samples.jsonl").read_text()
    best, worst, *_ = map(json.loads, saved.splitlines())
    assert best["reward"] > worst["reward"] == worst["rewards/short"] and len(saved.splitlines()) == 6


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "size", "extra"),
    [("short", 6, "--beta 0.1"), ("spaces", 2, ""), ("even_rows", 6, "--lora_rank 4 --load_in_4bit")],
)
def test_two_ranks_train_what_one_does(zoo, name, size, extra):
    """At a size of 2, a step has one prompt, and one rank samples nothing."""
    grpo(flags(zoo["trained"], name, output="one"), batch(2 * size), extra)
    grpo(flags(zoo["trained"], name), batch(size), extra, ranks=2)
    assert metrics(key="reward") == metrics("one", "reward")
    assert metrics(key="grad_norm") == pytest.approx(metrics("one", "grad_norm"), rel=1e-3)


def test_a_function_that_raises_in_a_run_leaves_a_checkpoint_and_names_the_row(zoo):
    result = run("train_grpo.py", flags(zoo["trained"], "later"))
    result.expect(1, "ZeroDivisionError", "on rows.jsonl, line", "saved out/checkpoint-2")


@pytest.mark.parametrize(
    ("name", "extra", "severity", "words"),
    [
        ("raises", "", "error", "ZeroDivisionError"),
        ("needs_a_column", "", "error", "'solution'"),
        ("too_few", "", "error", "returned [1.0]"),
        ("nan", "", "error", "only None or NaN"),
        ("constant", "", "error", "the same reward"),
        ("tagged", "", "error", "no better than nonsense"),
        ("exact", "", "warning", "not yet able to earn it"),
        ("spaces", "--max_completion_length 3", "warning", "cut off at 3 tokens"),
        ("spaces", "--temperature 0.001", "error", "all alike"),
    ],
)
def test_each_fault_is_named_before_step_1(zoo, name, extra, severity, words):
    own = flags(zoo["trained"], name), extra
    found = json.loads(run("diagnose.py", "train_grpo.py", *own, "--rehearse false --json").stdout)[
        "findings"
    ]
    assert any(
        (each["id"], each["severity"]) == ("rewards", severity) and words in each["message"] for each in found
    ), found
    if name == "constant":
        assert "step 1/" not in run("train_grpo.py", *own).expect(1, words).stdout


def test_a_sound_reward_is_shown_and_rehearsed(zoo):
    shown = run("diagnose.py", "train_grpo.py", flags(zoo["trained"], "short"))
    shown.expect(
        0, "a sample of up to 24 tokens", "worst (", "0 warnings: ready to train", "resumed and exported"
    )


@pytest.mark.parametrize(
    ("name", "text", "extra"),
    [
        ("a.txt", "who is there?\r\n\r\n등대는?\r\n", ""),
        ("b.csv", "질문;id\nwho is there?;1\n등대는?;2\n", "--prompt_column 질문"),
        (
            "c.jsonl",
            "".join(
                json.dumps({"prompt": [{"role": "user", "content": text}]}) + "\n"
                for text in ("who is there?", "등대는?")
            ),
            "",
        ),
    ],
)
def test_prompts_need_no_answers(zoo, name, text, extra):
    Path(name).write_text(text, "utf-8-sig")
    job = task_job(train_grpo, flags(zoo["llama"], "short"), "--train_file", Path(name), extra)
    rows = rewards.Judge(job).rows(job.train, np.arange(2))
    assert [row.question for row in rows] == ["who is there?", "등대는?"] and rows[0].has_turns == (
        name == "c.jsonl"
    )


def test_a_prompt_that_ends_in_an_assistant_turn_is_refused(zoo):
    turns = [{"role": "user", "content": "who?"}, {"role": "assistant", "content": "<think>"}]
    rows = tiny.write_rows(Path("begun.jsonl"), [{"prompt": turns}] * 4)
    result = run("train_grpo.py", flags(zoo["llama"], "short"), "--train_file", rows)
    result.expect(1, "line 1: the prompt ends in an assistant turn")


JUDGE = """
import asyncio
from beside import size

one_at_a_time = asyncio.Semaphore(1)

async def slowly(text):
    async with one_at_a_time:
        return await asyncio.sleep(0, size(text))

async def long(completions, trainer_state, **_):
    print("at", trainer_state.global_step, "of", trainer_state.max_steps)
    return await asyncio.gather(*map(slowly, completions))
"""


@pytest.mark.parametrize("name", ["asked.jsonl", "asked.txt"])
def test_the_closing_command_gives_the_run_s_own_reward_on_bare_prompts(zoo, name):
    Path("judge").mkdir()
    Path("judge/judge.py").write_text(JUDGE)
    Path("judge/beside.py").write_text("size = len")
    prompts = [f"who keeps lamp {number}?" for number in range(6)]
    lines = prompts if name.endswith(".txt") else (json.dumps({"prompt": text}) for text in prompts)
    Path(name).write_text("\n".join(lines))
    own = "judge/judge.py:long --reward_weights 1 -2 --validation_file", name
    result = grpo(flags(zoo["trained"], "short"), *own).expect(0, "at 3 of 3", "--max_new_tokens=24")
    command = shlex.split(result.stdout.partition("compare.py ")[2].partition("\n")[0])
    compared = json.loads(run("compare.py", *command, "--json").stdout)
    lengths = list(metrics(key="eval_rewards/long/mean").values())
    assert [model["scores"]["long"]["value"] for model in compared["models"]] == pytest.approx(lengths)
    assert compared["differences"][0]["metric"] == "long" and "--greater_is_better=False" in command


def test_a_finished_run_does_not_pass_for_that_of_an_edited_reward(zoo):
    own = flags(zoo["trained"], "short")
    grpo(own)
    Path("rewards.py").write_text(REWARDS.replace("-len(ids)", "len(ids)"))
    run("train_grpo.py", own).expect(1, "train_grpo.py with rewards.py as it was before a change")


def test_the_planner_counts_the_sampler_s_cache(zoo):
    def peak(n):
        own = f"--num_generations {n} --max_completion_length 100", batch(1, n)
        return planner.estimate(task_job(train_grpo, flags(zoo["llama"], "short"), *own), True).peak

    assert peak(256) > 3 * peak(4)


def test_a_step_holds_whole_groups(zoo):
    run("train_grpo.py", flags(zoo["llama"], "short"), batch(6)).expect(2, "no whole groups of 4")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"rewards/a/mean": 1, "rewards/b/mean": 0}, "while rewards/b/mean went from 0.5 to 0"),
        ({"reward": 1}, "held-out reward fell"),
        ({"completions/mean_length": 200, "completions/clipped_ratio": 0.9}, "the length runs away"),
        ({"entropy": 0.01}, "lost their variety"),
        ({"frac_reward_zero_std": 1}, "teach nothing"),
        ({}, None),
    ],
)
def test_a_run_is_watched(zoo, capsys, changes, words):
    job = task_job(train_grpo, flags(zoo["llama"], "short"))
    watch = rewards.Record(
        job, SimpleNamespace(step=0, history=SimpleNamespace(held_out={0: -0.5, 9: -0.1}))
    ).watch
    names = (
        "loss reward rewards/a/mean rewards/b/mean completions/mean_length completions/clipped_ratio entropy"
    )
    usual = dict.fromkeys([*names.split(), "frac_reward_zero_std"], 0.5)
    told = [watch(step, usual | (changes if step > 10 else {})) for step in range(1, 31)]
    assert sum(told) == bool(words) and (not words or words.partition(" to ")[0] in capsys.readouterr().out)


def test_in_sixteen_bits_the_sampler_has_the_head_that_trains(zoo):
    model = load(zoo["gpt_neox"])
    with torch.no_grad():  # as in pythia, all logits share a large part
        model.get_output_embeddings().weight += 30
    tiny.save(Path("shifted"), model)
    job = task_job(train_grpo, flags("shifted", "short"), "--bf16")
    model, prompt, answer = models.load_model(job, torch.device("cpu")).eval(), [5, 9, 14, 3], [7, 21, 40, 2]
    micro = MicroBatch.of([rollouts.document_of(prompt, sampling.Completion(answer))])
    with torch.no_grad(), models.autocast(job, model.device):
        ((sampled,),) = sampling.generate(model, [prompt], forced=[answer])
        trained = forward.document_logps(model, forward.to_device(micro, model.device))
    assert sampled.logp == pytest.approx(trained.item(), abs=0.02)


def test_logged_rewards_are_means_and_a_step_without_any_is_never_the_best(zoo):
    own = flags(zoo["trained"], "short")
    Path("rewards.py").write_text(
        "def short(completions, trainer_state, **_):\n"
        "    step = trainer_state.global_step\n"
        "    return [None if step == 2 else -9 - step - len(text) % 2 / 100 for text in completions]\n"
    )
    best = "--validation_file rows.jsonl --eval_steps 1 --load_best_model_at_end --ignore_check eval-leakage"
    grpo(own, best, "--logging_steps 2").expect(0, "exporting step 1,")
    rows = [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]
    logged = {row["step"]: row["reward"] for row in rows if "reward" in row}
    assert logged == {2: pytest.approx(-9.5, abs=0.02), 3: None}


def test_a_torn_line_of_the_samples_does_not_stop_a_resume(zoo):
    own = flags(zoo["trained"], "short")
    grpo(own)
    with open("out/samples.jsonl", "ab") as file:
        file.write(b'{"step": 3, "kind": "be\xeb\n')
    grpo(own, "--max_steps 4")
    steps = [
        json.loads(line)["step"] for line in Path("out/samples.jsonl").read_text("utf-8").split("\n")[:-1]
    ]
    assert steps == [1, 1, 2, 2, 3, 3, 4, 4] and Path("out/samples.jsonl").stat().st_mode & 0o077 == 0


def test_a_prompt_that_is_formatted_already_needs_the_raw_template(zoo):
    cue = "User: What is 2 + {}? Assistant: <think>"
    own = flags(zoo["trained"], "spaces"), "--ignore_check tokenizer-mismatch"  # it knows no such words
    tiny.write_rows(Path("rows.jsonl"), [{"prompt": cue.format(number)} for number in range(8)])
    run("train_grpo.py", *own).expect(1, "error [markup]", "--template raw")
    grpo(*own, "--template raw --max_steps 1").expect(0, "Assistant: <think>⟦")


def test_a_change_in_a_file_that_the_reward_imports_is_noticed(zoo):
    Path("shop/rules").mkdir(parents=True)
    Path("shop/__init__.py").touch()
    Path("shop/rules/weights.py").write_text("SPACE = 1")
    Path("shop/counting.py").write_text("from .rules.weights import SPACE")
    late = "def spaced(completions, **_):\n    from . import counting\n"
    Path("shop/score.py").write_text(late + "    return [counting.SPACE * c.count(' ') for c in completions]")
    own = flags(zoo["trained"]), "shop/score.py:spaced"
    grpo(*own)
    grpo(*own).expect(0, "this run is finished")
    Path("shop/rules/weights.py").write_text("SPACE = -1")
    run("train_grpo.py", *own).expect(1, "shop/rules/weights.py as it was before a change")


HANGING = """
import asyncio, multiprocessing, os, re, signal, threading, time

def is_due(state):
    if state.global_step == 2:
        os.kill(os.getpid(), signal.SIGTERM)
    return state.global_step == 2

def waits(completions, trainer_state, **_):
    while is_due(trainer_state):
        try:
            threading.Event().wait()
        except Exception:
            pass
    return [len(text) for text in completions]

def computes(completions, trainer_state, **_):
    if is_due(trainer_state):
        re.match(r"(a+)+$", "a" * 80 + "!")
    return [len(text) for text in completions]

def pooled(completions, **_):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        lengths = pool.map(len, completions)
        pool.apply_async(time.sleep, [3600])
        time.sleep(0.1)
    return lengths

async def awaits(completions, trainer_state, **_):
    if is_due(trainer_state):
        await asyncio.Event().wait()
    return [len(text) for text in completions]
"""


def with_little_patience():
    signals.GRACE = 1


@pytest.mark.parametrize(("name", "ranks"), [("computes", 0), ("awaits", 0), ("waits", 2)])
def test_a_reward_that_hangs_does_not_hold_up_a_stop(zoo, name, ranks):
    Path("hanging.py").write_text(HANGING)
    own = flags(zoo["trained"]), f"hanging.py:{name}"
    result = run("train_grpo.py", *own, ranks=ranks, prelude=with_little_patience)
    result.expect(1, f"hanging.py:{name} was still running", "saved out/checkpoint-2")


@pytest.mark.parametrize("own", ["", "--mask_truncated_completions"])
def test_the_rehearsal_runs_the_loss_though_the_twin_s_rewards_tie(zoo, own):
    script = edited(ROOT / "train_grpo.py", {'batch.columns["advantage"]': 'batch.columns["advantge"]'})
    result = run("diagnose.py", script, flags(zoo["trained"], "tagged"), own, "--ignore_check rewards")
    result.expect(1, "rehearsing mine.py on a tiny twin", "error [rehearsal]", "KeyError: 'advantge'")


def test_a_reward_s_pool_can_end_its_workers(zoo):
    Path("hanging.py").write_text(HANGING)
    assert "stopping" not in grpo(flags(zoo["trained"]), "hanging.py:pooled").text


def test_an_edited_helper_of_a_reward_is_imported_again():
    Path("scaled.py").write_text("from scaled_by import FACTOR")
    for factor in (1, 2):
        Path("scaled_by.py").write_text(f"FACTOR = {factor}")
        assert factor == user_code.import_file(Path("scaled.py")).FACTOR


@pytest.mark.parametrize("scale", train_grpo.SCALES)
def test_equal_rewards_have_no_advantage_however_large_they_are(scale):
    assert not train_grpo.advantages_of(np.full((2, 3), 6553.6), scale).any()
