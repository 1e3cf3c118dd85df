"""train_dpo.py against plain torch, the forms of its data, and its check."""

import csv
import json
import math
import signal
from functools import partial
from pathlib import Path

import pytest
import tiny
import torch
import torch.nn.functional as F
from interrupting import signal_in_step
from running import assert_same_run, assert_same_weights, basics, batch, load, metrics, run, task_job, train

import train_dpo
from surefit import checks, forward, models
from surefit.base.errors import UserError
from surefit.tasks import pairs

dpo = partial(train, script="train_dpo.py")
STEPS = "--max_steps 4 --learning_rate 1e-3 --max_grad_norm 0.5 --adam_epsilon 1e-6"
ROWS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other["completion"]}
    for row, other in zip(tiny.pair_rows(24), tiny.pair_rows(25, seed=3)[1:], strict=True)
]


def flags(model, output="out", rows=ROWS[:10]):
    return basics(model, tiny.write_rows(Path("pairs.jsonl"), rows), output)


def plain(job):
    """Each answer alone, through the model's own forward, beside a whole second model."""
    opts, model, frozen = job.opts, load(job.opts.model_name_or_path), load(job.opts.model_name_or_path)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-6, weight_decay=0)
    losses, norms = {}, {}
    for step in range(1, 5):
        documents = [
            [torch.tensor(x)[None] for x in each] for each in job.train.batch(job.sequences(step)).documents()
        ]
        lengths = torch.stack([(labels != -100).sum() for _, labels in documents])
        means, theirs = (torch.stack([-m(i, labels=y).loss for i, y in documents]) for m in (model, frozen))
        per_token, whole = means - theirs.detach(), (means - theirs.detach()) * lengths
        margin, normed = whole[::2] - whole[1::2], per_token[::2] - per_token[1::2]
        known = {
            "sigmoid": F.softplus(-0.1 * margin),
            "hinge": (1 - 0.1 * margin).clamp(min=0),
            "ipo": (normed - 5) ** 2,
            "sigmoid_norm": F.softplus(-0.1 * normed),
            "sft": -(means * lengths)[::2].sum() / lengths[::2].sum(),
        }
        weights = opts.loss_weights or [1] * len(opts.loss_type)
        loss = sum(weight * known[name].mean() for name, weight in zip(opts.loss_type, weights, strict=True))
        loss.backward()
        losses[step], norms[step] = (
            loss.item(),
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5).item(),
        )
        optimizer.param_groups[0]["lr"] = job.learning_rate(step)
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms


@pytest.mark.parametrize(
    ("kind", "loss", "split", "ranks"),
    [
        pytest.param("llama", "sigmoid", batch(4), None, marks=pytest.mark.smoke),
        ("gpt2", "hinge", batch(1, 4), None),
        ("gemma2", "ipo", batch(2, 2), None),
        ("lfm2", "sigmoid_norm", batch(4), None),
        ("gptj", "sft", batch(1, 4), None),
        ("llama", "sigmoid sft --loss_weights 0.8 0.2", batch(2), 3),  # every third step has four pairs
        ("bloom", "sigmoid", batch(2), 3),
    ],
)
def test_each_loss_is_plain_torch_s(zoo, kind, loss, split, ranks):
    own = flags(zoo[kind]), STEPS, "--loss_type", loss
    dpo(*own, split, ranks=ranks)
    losses, norms = plain(task_job(train_dpo, *own, batch(6 if ranks else 4)))
    assert metrics() == pytest.approx(losses, abs=1e-4)
    assert metrics(key="grad_norm") == pytest.approx(norms, rel=1e-4)


def test_the_first_loss_is_ln_2_with_dropout_and_from_an_adapter():
    rows = tiny.write_rows(Path("rows.jsonl"), tiny.pair_rows(9))
    model = tiny.save(Path("model"), tiny.make_model("gpt2", attn_pdrop=0.3, resid_pdrop=0.3))
    train(basics(model, rows, "adapter"), STEPS, "--lora_rank 4 --lora_dropout 0.3 --merge_adapter false")
    for start, extra in ((model, "--bf16"), ("adapter", "")):
        shown = dpo(
            flags(start), STEPS, "--overwrite_output_dir --validation_split_percentage 30", extra
        ).stdout
        assert metrics()[1] == pytest.approx(math.log(2), abs=1e-6) != metrics()[4]
        assert metrics(key="eval_loss")[0] == pytest.approx(math.log(2), abs=1e-6)
        assert shown.count("of 3 held-out pairs, the chosen") == 2 and "(95 % interval: " in shown
        assert list(metrics(key="eval_rewards/margins")) == [0, 4]


def never_compute_the_reference():
    original = pairs.Reference.__init__
    pairs.Reference.__init__ = lambda self, job, _: original(self, job, None)


def test_a_resume_is_exact_and_computes_no_reference(zoo):
    own = STEPS, batch(2), "--lr_scheduler_type constant --save_steps 2"
    dpo(flags(zoo["llama"], "whole"), *own)
    run("train_dpo.py", flags(zoo["llama"]), *own, prelude=partial(signal_in_step, 3, signal.SIGKILL))
    dpo(flags(zoo["llama"]), *own, prelude=never_compute_the_reference).expect(0, "after step 2")
    assert metrics() == metrics("whole")
    assert_same_weights(load("out"), load("whole"), 0)
    dpo(flags(zoo["llama"]), *own, "--max_steps 5").expect(0, "after step 4")  # it reaches two more pairs
    dpo(flags(zoo["llama"], "longer"), *own, "--max_steps 5")
    assert metrics() == metrics("longer")


@pytest.mark.slow
@pytest.mark.parametrize("method", ["--lora_rank 4", "--lora_rank 4 --load_in_4bit"])
def test_adapters_on_two_ranks(zoo, method):
    dpo(flags(zoo["llama"], "one"), STEPS, batch(4), method)
    dpo(flags(zoo["llama"]), STEPS, batch(2), method, ranks=2)
    assert_same_run("out", "one")


def test_a_shared_prompt_is_computed_once(zoo):
    job = task_job(train_dpo, flags(zoo["gemma2"]))
    model, whole = models.load_model(job, torch.device("cpu")), job.train.batch(job.sequences(1))
    apart = forward.to_device(whole, torch.device("cpu"))
    shared = forward.sharing_prompts(model, apart)
    prompts = sum((labels == -100).sum() for _, labels in whole.documents()[::2])
    assert shared.input_ids.numel() <= apart.input_ids.numel() - prompts
    assert torch.allclose(
        forward.document_logps(model, shared), forward.document_logps(model, apart), atol=1e-4
    )


def user(text):
    return {"role": "user", "content": text}


def said(text):
    return {"role": "assistant", "content": text}


ASKED, GOOD, BAD = "who lights the lamp?", "the keeper does.", "the keeper never does."
EARLIER = [user("hello"), said("good evening")]
FORMS = {
    "turns": {"prompt": [user(ASKED)], "chosen": [said(GOOD)], "rejected": [said(BAD)]},
    "conversations": {"chosen": [user(ASKED), said(GOOD)], "rejected": [user(ASKED), said(BAD)]},
    "repeated turns": {
        "prompt": [user(ASKED)],
        "chosen": [user(ASKED), said(GOOD)],
        "rejected": [user(ASKED), said(BAD)],
    },
    "quoted": {
        "prompt": ASKED,
        "chosen": [user(ASKED), said(GOOD)],
        "rejected": [user(ASKED), said(BAD)],
        "messages": [user(ASKED), said(GOOD)],
    },
    "repeated text": {"prompt": ASKED, "chosen": f"{ASKED} {GOOD}", "rejected": f"{ASKED} {BAD}"},
    "question": {"Question": ASKED, "system": "", "Chosen": GOOD, "Rejected": BAD},
    "sharegpt": {
        "conversations": [{"from": "human", "value": ASKED}],
        "chosen": {"from": "gpt", "value": GOOD},
        "rejected": {"from": "gpt", "value": BAD},
    },
    "transcripts": {
        side: f"\n\nHuman: {ASKED}\n\nAssistant: {text}"
        for side, text in (("chosen", GOOD), ("rejected", BAD))
    },
    "transcript prompt": {
        "prompt": f"\n\nHuman: {ASKED}\n\nAssistant:",
        "chosen": f" {GOOD}",
        "rejected": f" {BAD}",
    },
}


def texts(zoo, path, *extra):
    job = task_job(train_dpo, basics(zoo["llama"], path), *extra)
    documents = job.train.batch([0]).documents()
    return [(job.template.decode(ids), job.template.decode(y[y != -100])) for ids, y in documents]


@pytest.mark.parametrize("row", FORMS.values(), ids=FORMS)
def test_every_form_gives_the_same_pair_in_json_and_in_a_table(zoo, row):
    expected = texts(
        zoo, tiny.write_rows(Path("plain.jsonl"), [{"prompt": ASKED, "chosen": GOOD, "rejected": BAD}])
    )
    assert [learned.removesuffix(tiny.EOS) for _, learned in expected] == [GOOD, BAD]
    assert texts(zoo, tiny.write_rows(Path("rows.jsonl"), [row])) == expected
    with open("rows.csv", "w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows(
            [row, [each if isinstance(each, str) else json.dumps(each) for each in row.values()]]
        )
    assert texts(zoo, "rows.csv") == expected


def test_shared_turns_are_not_learned_and_a_system_column_is_read(zoo):
    row = {side: [*EARLIER, user(ASKED), said(text)] for side, text in (("good", GOOD), ("bad", BAD))}
    path = tiny.write_rows(Path("rows.jsonl"), [row | {"system": "be brief"}])
    (whole, learned), _ = texts(zoo, path, "--chosen_column good --rejected_column bad")
    assert "be brief" in whole and "good evening" in whole and learned == GOOD + tiny.EOS


@pytest.mark.parametrize("greeting", ["Hello", "Happy New Year", "Здравствуйте", "A very good day to you"])
def test_a_greeting_is_no_repeated_prompt(zoo, greeting):
    row = {"prompt": greeting, "chosen": f"{greeting}, friend", "rejected": f"{greeting}! Go"}
    assert texts(zoo, tiny.write_rows(Path("a.jsonl"), [row]))[0][1] == row["chosen"] + tiny.EOS


def test_only_running_text_takes_its_prompt_from_a_common_start(zoo):
    row = {"chosen": "the sky is blue", "rejected": "the sky is black"}
    assert texts(zoo, tiny.write_rows(Path("b.jsonl"), [row]), "--template raw")[0][1] == " blue" + tiny.EOS
    with pytest.raises(UserError, match="line 1: it has no prompt; its columns are .*problem"):
        texts(zoo, tiny.write_rows(Path("c.jsonl"), [row | {"problem": "what colour is it?"}]))
    with pytest.raises(UserError, match="start differently"):
        texts(zoo, tiny.write_rows(Path("d.jsonl"), [{"chosen": "yes", "rejected": "no"}]), "--template raw")


def changed(count, change):
    return [row | change(row) for row in ROWS[:count]] + ROWS[count:]


def swapped(row):
    return row | {"chosen": row["rejected"], "rejected": row["chosen"]}


FAULTS = {
    "equal": (
        changed(2, lambda row: {"rejected": row["chosen"]}),
        "",
        "warning",
        "2 of 24 pairs (8.3%) have two equal",
    ),
    "all equal": (changed(24, lambda row: {"rejected": row["chosen"]}), "", "error", "line 1;"),
    "cut": (
        changed(2, lambda _: {"chosen": "a b " * 90 + "c", "rejected": "a b " * 90 + "d"}),
        "--block_size 120",
        "warning",
        "once they are cut",
    ),
    "reversed": ([*ROWS, swapped(ROWS[3])], "", "warning", "line 25"),
    "prompts": (
        [*ROWS, {"chosen": [user("a"), said("b")], "rejected": [user("c"), said("d")]}],
        "",
        "warning",
        "two different prompts",
    ),
    "empty": (changed(1, lambda _: {"rejected": ""}), "", "warning", "an empty answer"),
    "length": (
        changed(24, lambda row: {"chosen": row["rejected"] + " and more"}),
        "",
        "warning",
        "length alone",
    ),
    "score": (
        changed(24, lambda _: {"score_chosen": 3.5, "score_rejected": 8}),
        "",
        "error",
        "a higher score",
    ),
}


@pytest.mark.parametrize(("rows", "extra", "severity", "words"), FAULTS.values(), ids=FAULTS)
def test_each_fault_of_pairs_is_named(zoo, rows, extra, severity, words):
    (finding,) = checks.before_loading(
        task_job(train_dpo, flags(zoo["llama"], rows=rows), extra), ["pairs"]
    ).findings
    assert finding.severity == severity and words in finding.message


def test_the_diagnosis_shows_sound_pairs_and_rehearses_the_script(zoo):
    shown = run("diagnose.py", "train_dpo.py", basics(zoo["llama"], "examples/preferences.jsonl"))
    shown.expect(0, "first batch, 2 of 16", "⟦", "0 warnings: ready to train", "resumed and exported")
    run("train_single.py", basics(zoo["llama"], "examples/preferences.jsonl")).expect(1, "use train_dpo.py")


@pytest.mark.parametrize(("rate", "words"), [(1e-8, "the margin has not moved"), (1e-2, "has collapsed")])
def test_a_run_is_watched(zoo, rate, words):
    dpo(
        flags(zoo["trained"], rows=ROWS),
        f"--max_steps 20 --learning_rate {rate} --warmup_steps 0 --beta 0.01",
    ).expect(0, words)


def test_compare_leaves_out_the_prompts_that_were_trained_on(zoo):
    dpo(flags(zoo["llama"]), STEPS)
    data = (
        "--validation_file",
        tiny.write_rows(Path("all.jsonl"), ROWS),
        "--prompt_column prompt --response_column chosen",
    )
    run("compare.py", zoo["llama"], "out", *data, "--metric bits_per_byte").expect(0, "rows were trained on")
    run("diagnose.py", "out").expect(0)


@pytest.mark.parametrize("ranks", [None, 2])
def test_a_metric_scores_against_the_chosen_answers_and_chooses_the_best_step(zoo, ranks):
    Path("score.py").write_text(
        "def against_chosen(completions, reference, chosen, **_):\n"
        "    assert reference == chosen\n"
        "    return [sum(text.encode()) for text in completions]\n"
    )
    held_out = "--validation_file", tiny.write_rows(Path("test.jsonl"), ROWS[20:])
    best = "--eval_steps 1 --metric_for_best_model score.py:against_chosen"
    result = dpo(flags(zoo["trained"]), STEPS, *held_out, best, ranks=ranks)
    scores = metrics("out", "eval_against_chosen")
    assert list(scores) == [0, 1, 2, 3, 4]
    top = max(scores[step] for step in range(1, 5))
    assert f"the best, with a against_chosen of {top:.4f}" in result.stdout

    advised = result.stdout.partition("better than its base: python ")[2].splitlines()[0]
    run(*advised.split(), "--max_new_tokens 8").expect(0, "against_chosen")


def test_a_broken_side_is_named_by_its_own_column(zoo):
    rows = [{"query": "Name a tree.", "good": "oak", "bad": {"note": "none"}}]
    with pytest.raises(UserError, match="'bad'"):
        task_job(train_dpo, flags(zoo["gpt2"], rows=rows), "--chosen_column good --rejected_column bad")
