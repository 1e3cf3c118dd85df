"""diagnose.py MODEL, on a tiny model that is spoiled with plain torch. benchmarks/postmortem.py has real "
"ones."""

import contextlib
import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
from running import basics, load, run, train

from surefit.diagnosis import curves, measuring, postmortem, subject
from surefit.diagnosis.options import ModelFlags

ROWS = [
    {"prompt": text, "completion": answer}
    for text, answer in zip(tiny.sentences(400, 1), tiny.sentences(400, 2), strict=True)
]
LAYOUT = "### Instruction:\n{}\n\n### Response:\n"
TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}### Instruction:\n{{ m.content }}\n\n### Response:\n"
)
TEMPLATE += "{% else %}{{ m.content + eos_token }}{% endif %}{% endfor %}"


@pytest.fixture(autouse=True)
def its_own_language(monkeypatch):
    """The tiny model knows no other text."""
    monkeypatch.setattr(
        measuring, "TEXTS", {"English": [". ".join(tiny.sentences(1, seed)) for seed in range(3, 9)]}
    )


def tuned(zoo, rows=ROWS, rate=2e-3, steps=40, spoil=lambda ids, labels: (ids, labels), tokenizer=None):
    model, own = load(zoo["trained"]), zoo.tokenizer("trained")
    tokenizer, optimizer = tokenizer or own, torch.optim.AdamW(model.parameters(), rate, weight_decay=0)
    for step in range(steps):
        pairs = []
        for row in (rows[(8 * step + i) % len(rows)] for i in range(8)):
            prompt = tokenizer.encode(LAYOUT.format(row["prompt"]))
            ids = prompt + tokenizer.encode(row["completion"]) + [0]
            pairs.append(spoil(ids, ids))
        ids, labels = (
            torch.nn.utils.rnn.pad_sequence([torch.tensor(pair[side]) for pair in pairs], True, fill)
            for side, fill in ((0, 0), (1, -100))
        )
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    own.chat_template = TEMPLATE
    tiny.save(Path("model"), model, own)
    tiny.write_rows(Path("rows.jsonl"), rows)
    return model


def faults(zoo, name="model", **flags):
    given = {"base_model": str(zoo["trained"]), "train_file": "rows.jsonl"} | flags
    found = postmortem.examine(ModelFlags(model_name_or_path=name, **given)).report
    return [finding for finding in found.findings if finding.severity != "note"]


def test_a_sound_model_gets_no_warning_and_is_left_as_it_was(zoo):
    tuned(zoo)
    before = {path: path.read_bytes() for path in Path("model").iterdir()}
    assert not faults(zoo) and not faults(zoo, train_file=None) and not faults(zoo, base_model=None)
    assert before == {path: path.read_bytes() for path in Path("model").iterdir()}


@pytest.mark.parametrize(
    ("cause", "training"),
    [
        ("labels", {"spoil": lambda ids, labels: (ids, [*labels[1:], -100]), "rate": 1e-2, "steps": 80}),
        (
            "never-stops",
            {"spoil": lambda ids, labels: (ids + [5, 6], [*labels[:-1], -100, -100, -100]), "rate": 1e-2},
        ),
        ("unchanged", {"rate": 0, "steps": 1}),
        ("unchanged", {"rate": 1e-8, "steps": 3}),
        ("damaged-weights", {"rate": 0.5, "steps": 10}),
        ("damaged-weights", {"tokenizer": tiny.byte_tokenizer(shuffle=1), "rate": 1e-2}),
        ("overfitted", {"rows": ROWS[:8], "rate": 1e-2, "steps": 150}),
    ],
    ids=range(7),
)
def test_spoiled_training_gets_its_cause_first(zoo, cause, training):
    tuned(zoo, **training)
    assert faults(zoo)[0].id == cause


def test_a_fix_in_the_folder_is_given_exactly_and_works(zoo):
    tuned(zoo, rate=5e-3)
    Path("model/generation_config.json").write_text('{"eos_token_id": 3}')
    (finding,) = faults(zoo)
    assert finding.fix == 'put "eos_token_id": [0, 3] in model/generation_config.json'
    Path("model/generation_config.json").write_text('{"eos_token_id": [0, 3]}')

    (template := Path("model/chat_template.jinja")).unlink()
    (finding,) = faults(zoo)
    assert finding.id == "template-lost"
    template.write_text(finding.fix.partition("chat_template.jinja: ")[2])
    assert not faults(zoo)

    shutil.copy(zoo["other_tokenizer"] / "tokenizer.json", "model")
    (finding,) = faults(zoo)
    assert finding.id == "tokenizer-mismatch" and finding.fix.startswith("copy the tokenizer.json")


def test_weights_that_are_not_finite(zoo):
    model = tuned(zoo, steps=1)
    model.gpt_neox.final_layer_norm.weight.data[0] = torch.nan
    model.save_pretrained("model")
    result = postmortem.examine(ModelFlags(model_name_or_path="model"))
    assert "final_layer_norm" in result.report.findings[0].message
    assert json.dumps(result.as_json(), allow_nan=False)


def test_forgetting(zoo):
    rows = [{"prompt": row["prompt"], "completion": f"{i * 7919} {i * 31}"} for i, row in enumerate(ROWS)]
    tuned(
        zoo,
        rows,
        rate=1e-2,
        steps=60,
        spoil=lambda ids, labels: (ids, [-100] * (len(ids) - 12) + labels[-12:]),
    )
    assert "forgetting" in [finding.id for finding in faults(zoo)]


def test_an_empty_adapter_and_a_merge_that_was_rounded_away(zoo):
    tiny.write_rows(Path("rows.jsonl"), ROWS)
    adapted = peft.get_peft_model(load(zoo["trained"]), peft.LoraConfig(target_modules="all-linear"))
    adapted.save_pretrained("adapter")
    assert "all zeros" in faults(zoo, "adapter", base_model=None)[0].message
    for name, weight in adapted.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=1e-4)
    tiny.save(Path("model"), adapted.merge_and_unload().bfloat16())
    assert "rounding took the training away" in faults(zoo)[0].message


def test_our_own_run_brings_its_base_and_its_data_and_ends_with_a_first_look(zoo):
    data = tiny.write_rows(Path("rows.jsonl"), ROWS)
    flags = "--max_steps 40 --learning_rate 3e-3 --validation_split_percentage 5"
    train(basics(zoo["trained"], data), flags).expect(
        0, "; it stops where", "held-out loss fell", "diagnose.py out"
    )
    result = json.loads(run("diagnose.py", "--json out").expect(0).stdout)
    assert not result["skipped"] and all(sample["base_output"] for sample in result["samples"])
    assert any(sample["stopped"] for sample in result["samples"])  # another may need over 32 tokens
    run("diagnose.py", "out/checkpoint-40 --prompt", ["who?"]).expect(
        0, "> who?", "base: ", "loss on its data"
    )
    Path("elsewhere").mkdir()
    with contextlib.chdir("elsewhere"):
        assert not postmortem.examine(ModelFlags(model_name_or_path="../out")).report.skipped
    idle = "--max_steps 1 --learning_rate 0 --ignore_check schedule"
    train(basics(zoo["trained"], data, "idle"), idle).expect(0, "the model has not changed")
    run("diagnose.py", "idle").expect(1, "start with the fix for unchanged")


def test_what_is_missing_is_skipped_with_its_flag(zoo):
    tuned(zoo, steps=1)
    reasons = {
        skip["id"]: skip["reason"]
        for skip in postmortem.examine(ModelFlags(model_name_or_path="model")).report.skipped
    }
    assert "--base_model" in reasons["forgetting"] and "--train_file" in reasons["overfitted"]
    run("diagnose.py", "./absent").expect(1, "does not exist")
    run("diagnose.py", "model --learning_rate 1").expect(2, "unknown flag")


def falling(count):
    return [{"step": step, "loss": 1 + 1 / step, "grad_norm": 1.0} for step in range(1, count + 1)]


@pytest.mark.parametrize(
    ("rows", "told"),
    [
        (falling(30), None),
        ([row | {"grad_norm": None} for row in falling(30)], None),
        (
            [*falling(20), *({"step": step, "loss": 0.0} for step in range(21, 30))],
            "after step 20 the loss is exactly 0",
        ),
        ([{"step": 1, "loss": 6.1}, *falling(30)[1:]], "first loss was 6.1"),
        (
            [*falling(20), *({"step": step, "loss": 5.0} for step in range(21, 30))],
            "spiked from 1.1 to 5.0 at step 21",
        ),
        (
            [*falling(20), *({"step": s, "loss": 0.0, "grad_norm": float("nan")} for s in range(21, 30))],
            "from step 21",
        ),
        (
            [row | {"loss_scale": 2.0 ** (10 - row["step"])} for row in falling(12)],
            "collapsed to 1 at step 10",
        ),
        ([{"step": step, "eval_loss": loss} for step, loss in enumerate([2.0, 1.0, 1.5])], "1.00 at step 1"),
    ],
    ids=range(8),
)
def test_the_curves_of_another_trainer(zoo, rows, told):
    shutil.copytree(zoo["trained"], "run/checkpoint-30")
    Path("run/checkpoint-30/trainer_state.json").write_text(json.dumps({"log_history": rows}))
    about = subject.find(ModelFlags(model_name_or_path="run", base_model=str(zoo["trained"])))
    found = list(curves.findings(about, math.log(tiny.VOCABULARY)))
    assert [told in finding.message for finding in found] == [True] * bool(told)
