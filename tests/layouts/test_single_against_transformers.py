"""train_single.py against the plainest training there is."""

import pytest
import tiny
from running import FIVE_STEPS, assert_same_training, basics, batch, make_job, train

from surefit import fast_path
from surefit.diagnosis import reference


def check(folder, data, *flags, adafactor=False, prelude=None):
    arguments = (basics(folder, data), FIVE_STEPS, *flags, "--optim adafactor" * adafactor)
    result = train(*arguments, prelude=prelude)
    job = make_job(*arguments)
    expected = reference.train(job)
    assert max(expected.grad_norms.values()) > job.opts.max_grad_norm, "the clipping must bite"
    assert_same_training(reference.outcome_of("out"), expected, adafactor=adafactor)
    return result


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("split", [(4, 1), pytest.param((2, 2), marks=pytest.mark.slow), (1, 4)], ids=str)
def test_any_split_of_the_batch_equals_the_reference(zoo, pairs, family, split):
    assert "fast path" in check(zoo[family], pairs, batch(*split)).stdout


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_adafactor_equals_transformers(zoo, pairs, family):
    check(zoo[family], pairs, batch(2, 2), adafactor=True)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_packed_documents_do_not_see_each_other_in_training_or_evaluation(zoo, pairs, family):
    flags = (batch(2), "--packing --block_size 200 --gradient_checkpointing --validation_file", pairs)
    check(zoo[family], pairs, *flags)
    assert len(make_job(basics(zoo[family], pairs), *flags).validation) < 19
    assert list(reference.metrics(key="eval_loss")) == [0, 5]


def test_lora_equals_peft(zoo, pairs):
    check(zoo["llama"], pairs, batch(2, 2), "--lora_rank 4 --learning_rate 1e-2 --max_grad_norm 0.1")


def test_running_text_equals_the_reference(zoo, tmp_path):
    rows = tiny.write_rows(tmp_path / "text.jsonl", [{"text": text} for text in tiny.sentences(40)])
    check(zoo["gptj"], rows, batch(2, 2), "--block_size 24")


@pytest.mark.slow
def test_the_plain_path(zoo, pairs):
    assert "plain path" in check(zoo["bloom"], pairs, batch(2, 2)).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("gemma2", "--gradient_checkpointing"),
        ("gpt_oss", ""),
        ("granite", "--lora_rank 4 --learning_rate 1e-2 --max_grad_norm 0.01"),
        ("qwen3_5", "--gradient_checkpointing"),
        ("mamba", "--gradient_checkpointing"),
    ],
)
def test_caps_sinks_scales_and_recurrent_layers_in_training_and_evaluation(zoo, pairs, kind, flags):
    assert "fast path" in check(zoo[kind], pairs, batch(2, 2), flags, "--validation_file", pairs).stdout


def on_the_plain_path():
    fast_path.judge = lambda _: fast_path.Verdict("a test says so")


@pytest.mark.slow
@pytest.mark.parametrize("prelude", [None, on_the_plain_path])
def test_the_router_loss_trains_and_is_logged_apart(pairs, tmp_path, prelude):
    folder = tiny.save(tmp_path / "model", tiny.make_model("mixtral", router_aux_loss_coef=0.1))
    check(folder, pairs, batch(2, 2), "--validation_file", pairs, prelude=prelude).expect(
        0, "router loss is on"
    )
    job = make_job(basics(folder, pairs), batch(2, 2))
    _, expected = reference.mean_losses(reference.load(folder), job.train.batch(job.sequences(1)))
    assert (
        reference.metrics(key="router_loss")[1] == pytest.approx(expected.item(), abs=1e-6) and expected > 0.1
    )
