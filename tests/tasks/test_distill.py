"""train_distill.py against plain torch, and its check."""

import json
import signal
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import torch.nn.functional as F
from interrupting import signal_in_step
from running import assert_same_weights, basics, batch, load, metrics, run, task_job, train

import train_distill
from surefit.tasks import rollouts

distill = partial(train, script="train_distill.py")
STEPS = "--max_steps 3 --learning_rate 1e-3 --adam_epsilon 1e-6 --max_completion_length 8"


def flags(student, teacher, rows, output="out"):
    return [*basics(student, rows, output), "--teacher_model_name_or_path", teacher, *STEPS.split()]


def plain(job):
    opts, losses = job.opts, {}
    model, teacher = load(opts.model_name_or_path), load(opts.teacher_model_name_or_path)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-6, weight_decay=0)
    kl = partial(F.kl_div, reduction="batchmean", log_target=True)
    for step in (1, 2, 3):
        documents = job.train.batch(job.sequences(step)).documents()
        ours, theirs = (
            torch.cat(
                [
                    each(torch.tensor(ids)[None]).logits[0, :-1][labels[1:] != -100]
                    for ids, labels in documents
                ]
            )
            for each in (model, teacher)
        )
        ours, theirs = (
            (x[:, : len(job.tokenizer)] / opts.temperature).log_softmax(-1) for x in (ours, theirs.detach())
        )
        mean = ((ours.exp() + theirs.exp()) / 2).log()
        loss = {0: kl(ours, theirs), 0.5: (kl(mean, ours) + kl(mean, theirs)) / 2, 1: kl(theirs, ours)}[
            opts.beta
        ]
        loss.backward()
        losses[step] = loss.item()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = job.learning_rate(step)
        optimizer.step()
        optimizer.zero_grad()
    return losses


@pytest.mark.parametrize(
    ("kind", "extra", "ranks"),
    [
        pytest.param("trained", "--beta 0", None, marks=pytest.mark.smoke),
        ("gemma2", "--beta 0.5 --temperature 2", None),
        ("bloom", "--beta 1", 2),  # this teacher takes the plain path
    ],
)
def test_the_divergence_is_plain_torch_s(zoo, pairs, kind, extra, ranks):
    teacher = (
        zoo[kind] if kind == "trained" else tiny.save(Path("teacher"), tiny.make_model(kind, vocab_size=448))
    )
    own = flags(zoo["llama"], teacher, pairs), "--lmbda 0", extra
    distill(*own, batch(2, 1 if ranks else 2), ranks=ranks)
    assert metrics() == pytest.approx(plain(task_job(train_distill, *own, batch(4))), abs=1e-5)


@pytest.mark.slow
def test_with_its_own_samples_it_resumes_exactly_and_two_ranks_agree(zoo, pairs):
    student = tiny.save(Path("student"), tiny.make_model("llama", vocab_size=600))  # it could sample padding
    own = "--save_steps 1 --validation_split_percentage 20 --metric chrf"
    distill(flags(student, zoo["trained"], pairs, "whole"), own)
    run(
        "train_distill.py",
        flags(student, zoo["trained"], pairs),
        own,
        prelude=partial(signal_in_step, 3, signal.SIGKILL),
    )
    distill(flags(student, zoo["trained"], pairs), own).expect(0, "after step 2")
    assert_same_weights(load("out"), load("whole"), 0)
    distill(flags(student, zoo["trained"], pairs, "two"), own, batch(4), ranks=2)
    assert metrics("two", "grad_norm") == pytest.approx(metrics(key="grad_norm"), rel=1e-3)


def test_prompts_alone_and_a_teacher_in_four_bits(zoo):
    Path("prompts.txt").write_text("\n".join(dict.fromkeys(tiny.sentences(30))), "utf-8")
    own = "--lmbda 1 --teacher_load_in_4bit --lora_rank 8 --max_steps 10 --validation_split_percentage 20"
    distill(flags(zoo["llama"], zoo["trained"], "prompts.txt"), own, "--learning_rate 1e-2")
    before, after = metrics(key="eval_loss").values()
    assert after < before


def findings(*arguments):
    found = json.loads(run("diagnose.py", "train_distill.py", *arguments, "--json").stdout)["findings"]
    return [(each["severity"], each["message"]) for each in found if each["id"] in ("teacher", "rehearsal")]


def test_each_fault_of_a_teacher_is_named(zoo, pairs):
    other = tiny.save(Path("other"), load(zoo["trained"]), tiny.byte_tokenizer(shuffle=1))
    ((severity, message),) = findings(flags(zoo["llama"], other, pairs))
    assert severity == "error" and "mean another token" in message
    ((severity, message),) = findings(flags(zoo["trained"], zoo["llama"], pairs), "--rehearse false")
    assert severity == "warning" and "the teacher's loss" in message
    ((severity, message),) = findings(flags(zoo["llama"], zoo["trained"], pairs))
    assert severity == "note" and "resumed and exported" in message
    run("train_distill.py", basics(zoo["llama"], pairs)).expect(1, "add --teacher_model_name_or_path")


def test_the_teacher_is_never_overwritten_and_a_change_of_it_is_noticed(zoo, pairs):
    train(basics(zoo["llama"], pairs, "teacher"), "--max_steps 1")
    over = flags(zoo["llama"], "teacher", pairs, "teacher"), "--overwrite_output_dir"
    run("train_distill.py", *over).expect(1, "teacher, and would overwrite it")
    distill(flags(zoo["llama"], "teacher", pairs))
    train(basics(zoo["llama"], pairs, "teacher"), "--max_steps 2 --learning_rate 1e-2 --overwrite_output_dir")
    run("train_distill.py", flags(zoo["llama"], "teacher", pairs)).expect(1, "the teacher changed")


def test_the_teacher_s_stop_token_stops_the_student_and_its_export(zoo, pairs):
    teacher = tiny.save(
        Path("teacher"), tiny.make_model("llama"), tiny.byte_tokenizer(eos_token="<|im_end|>")
    )
    own = flags(zoo["gpt2"], teacher, pairs), "--lmbda 1"
    job = task_job(train_distill, *own)
    stop = job.tokenizer.convert_tokens_to_ids("<|im_end|>")
    assert stop in rollouts._stop_ids(job)
    distill(*own)
    assert json.loads(Path("out/generation_config.json").read_text())["eos_token_id"] == [0, stop]


def test_the_base_of_a_teacher_that_is_an_adapter_is_part_of_the_run(zoo, pairs):
    train(basics(zoo["llama"], pairs, "base"), "--max_steps 1")
    train(basics("base", pairs, "teacher"), "--max_steps 1 --lora_rank 2 --merge_adapter false")
    distill(flags(zoo["gpt2"], "teacher", pairs))
    run("train_distill.py", flags(zoo["gpt2"], "teacher", pairs, "base")).expect(1, "would overwrite it")
    train(basics(zoo["llama"], pairs, "base"), "--max_steps 2")
    run("train_distill.py", flags(zoo["gpt2"], "teacher", pairs)).expect(1, "the teacher changed")
