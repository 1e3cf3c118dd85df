"""The edits of docs/editing.md, against plain torch, and the same kinds of edit in the other layouts."""

import json
import re
from pathlib import Path

import pytest
import tiny
import torch.nn.functional as F
from editing import RANKS, cross_entropy, documented, edited, flags, plain
from loss_edits import (
    EDITS,
    WEIGHTS,
    with_z_loss,
)
from running import FLOAT32, ROOT, assert_same_outcome, load, metrics, outcome_of, run, train

from surefit.diagnosis.reference import JAX

SINGLE = ROOT / "train_single.py"


@pytest.fixture
def weighted_pairs():
    rows = [row | {"weight": weight} for row, weight in zip(tiny.pair_rows(19), WEIGHTS, strict=True)]
    return tiny.write_rows(Path("weighted.jsonl"), rows)


def with_kl(frozen):
    def terms(logits, targets, ids, learned, **_):
        theirs = frozen(ids).logits[0, :-1][learned].softmax(-1).detach()
        kl = F.kl_div(logits.log_softmax(-1), theirs, reduction="none").sum(-1)
        return {"loss": cross_entropy(logits, targets)["loss"] + 0.5 * kl, "kl": kl}

    return terms


def assert_as_plain(expected, logged, tolerance=FLOAT32):
    assert_same_outcome(outcome_of("out"), expected, tolerance)
    for name, values in logged.items():
        assert metrics(key=name) == pytest.approx(values, abs=tolerance.loss) and any(values.values())


def test_every_edit_of_the_manual_is_tested():
    titles = re.findall(r"^### (.*)", (ROOT / "docs/editing.md").read_text(), re.MULTILINE)
    assert titles == [*EDITS, "A task of your own"]  # the last one in test_own_task.py


@pytest.mark.parametrize("title", EDITS)
def test_an_edit_of_the_manual(zoo, weighted_pairs, title):
    family, own_flags, settings = EDITS[title]
    if "KL" in title:
        settings = {"terms": with_kl(load(zoo[family]))}
    script = edited(SINGLE, documented(title))
    train(flags("train_single.py", zoo[family], weighted_pairs), own_flags, script=script)
    assert_as_plain(*plain(zoo[family], weighted_pairs, **settings))


def weighted_z_loss(logits, targets, row, **_):
    terms = with_z_loss(logits, targets)
    return terms | {"loss": terms["loss"] * WEIGHTS[row]}


OBJECTIVE = """    def formula(logits, targets):
        losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
        return torch.stack([losses, logits.logsumexp(-1) ** 2], -1)

    losses, squares = (LOSSES / batch.step_targets).unbind(1)
    z_loss = opts.z_loss * squares
    return {"loss": (batch.columns["weight"] * (losses + z_loss)).sum(), "z_loss": z_loss.sum()}
"""
JAX_OBJECTIVE = """    formula = lambda logits, _: jax.nn.logsumexp(logits, -1) ** 2
    z_loss = opts.z_loss * model.token_losses(*rows, key, formula)
    return {"loss": (columns["weight"] * (cross_entropy + z_loss)).sum(), "z_loss": z_loss.sum()}
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "family", "layout"),
    [
        ("train_tp.py", "llama", ""),
        ("train_tp.py", "gptj", "--tensor_parallel_size 1 --per_device_train_batch_size 2"),
        ("train_pp.py", "gpt2", ""),
        ("train_deepspeed.py", "llama", ""),
        ("train_deepspeed.py", "bloom", ""),
        ("train_tpu.py", "gpt_neox", "--tensor_parallel_size 4"),
    ],
)
def test_a_flag_a_column_a_formula_and_a_metric_in_every_layout(zoo, weighted_pairs, script, family, layout):
    call = (
        "stage.token_losses(hidden, batch, formula)"
        if "pp" in script
        else "forward.token_losses(model, batch, formula)"
    )
    changes = {'gives --z_loss."""\n': 'gives --z_loss."""\n    z_loss: float = 0.0\n'}
    if script == "train_tpu.py":
        changes['    return {"loss": cross_entropy.sum()}\n'] = JAX_OBJECTIVE
    else:
        old = re.search(
            r'    cross_entropy = .*return {"loss": loss}\n', (ROOT / script).read_text(), re.DOTALL
        )
        changes[old[0]] = OBJECTIVE.replace("LOSSES", call)
    own = flags(script, zoo[family], weighted_pairs), layout, "--z_loss 1e-4 --keep_column weight"
    train(*own, script=edited(ROOT / script, changes), ranks=RANKS[script])
    assert_as_plain(*plain(zoo[family], weighted_pairs, weighted_z_loss), JAX if "tpu" in script else FLOAT32)


def test_an_own_flag_is_shown_recorded_and_guarded(zoo, pairs):
    script, own = (
        edited(SINGLE, documented("A flag of your own")),
        flags("train_single.py", zoo["gpt2"], pairs),
    )
    run(script, "--help").expect(0, "--label_smoothing N")
    run(script, own, "--label_smoothing much").expect(2, "invalid float value")
    train(own, "--label_smoothing 0.2", script=script)
    assert json.loads(Path("out/run.json").read_text())["options"]["label_smoothing"] == 0.2
    run(script, own, "--label_smoothing 0.3").expect(1, "--label_smoothing was 0.2 and is now 0.3")


@pytest.mark.parametrize(
    ("metric", "told"),
    [('"x": torch.ones(2)', "'x' is not one number"), ('"step": 1', "logs 'step' itself")],
)
def test_a_metric_that_cannot_be_logged(zoo, pairs, metric, told):
    script = edited(SINGLE, {"**totals,": f"**totals, {metric},"})
    run(script, flags("train_single.py", zoo["gpt2"], pairs)).expect(1, told)


def test_an_extra_number_of_the_evaluation(zoo, pairs):
    script = edited(SINGLE, {"in_training.task_scores(job, model)": '{"eval_x": torch.tensor(run.step)}'})
    shown = train(flags("train_single.py", zoo["gpt2"], pairs), "--validation_file", pairs, script=script)
    assert metrics(key="eval_x") == {0: 0, 5: 5} and "eval_x 5" in shown.stdout
