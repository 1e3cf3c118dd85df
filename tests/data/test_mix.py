"""--mix: shares of tokens, each source's held-out loss, and the same batches in any layout."""

from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import tiny
from editing import RANKS
from running import batch, load, make_job, metrics, run, train

from surefit import checks
from surefit.base.errors import UserError
from surefit.diagnosis import reference

HELD = "--validation_split_percentage 20 --block_size 128"


@pytest.fixture
def mixed(zoo):
    Path("book.txt").write_text(" ".join(tiny.sentences(200)), "utf-8")
    tiny.write_rows(Path("chat.jsonl"), tiny.pair_rows(15))
    return f"--model_name_or_path {zoo['llama']} --output_dir out --mix book.txt=1 --mix chat.jsonl=3"


@pytest.mark.parametrize("size", [1, 3, 64])
def test_the_weight_is_the_share_of_tokens_and_each_source_is_read_evenly(mixed, size):
    job = make_job(mixed, batch(size), "--block_size 200 --max_steps 200")
    mix, steps = job.train, [job.sequences(step) for step in range(1, 201)]
    taken = np.concatenate(steps)
    lengths, is_book = mix.sequence_lengths[taken], taken < len(mix.sources[0])
    assert len(taken) == 200 * size and lengths[is_book].sum() / lengths.sum() == pytest.approx(
        0.25, abs=0.01
    )
    for own, passes, source in zip((taken[is_book], taken[~is_book]), job.passes, mix.sources, strict=True):
        uses = Counter(own).values()
        assert max(uses) - min(uses) <= 1 and len(own) / len(source) == pytest.approx(passes, rel=0.05)
    again = make_job(mixed, batch(size), "--block_size 200 --max_steps 200")
    assert all(np.array_equal(again.sequences(step), steps[step - 1]) for step in (200, 1, 77))


def test_a_batch_holds_both_kinds_as_each_would_be_alone(mixed, zoo):
    mix = make_job(mixed).train
    book, chat = (
        make_job(f"--model_name_or_path {zoo['llama']} --train_file {name}").train
        for name in ("book.txt", "chat.jsonl")
    )
    parts = chat.batch([2]), book.batch([1]), chat.batch([0])
    whole = mix.batch(np.array([len(book) + 2, 1, len(book)]))
    assert whole.labels.tolist() == [label for part in parts for label in part.labels]


def test_a_run_says_its_passes_and_logs_each_source_s_loss(mixed):
    train(mixed, HELD, "--max_steps 3").expect(0, "book: 25.0% of the run's tokens, in 0.", "eval_chat_loss")
    job, model = make_job(mixed, HELD), load("out")
    assert metrics(key="eval_loss")[3] == pytest.approx(reference.held_out_loss(model, job), abs=1e-5)
    for name, view in zip(("book", "chat"), job.by_source(), strict=True):
        expected = reference.held_out_loss(model, view)
        assert metrics(key=f"eval_{name}_loss")[3] == pytest.approx(expected, abs=1e-5)
    assert "### Response" in Path("out/chat_template.jinja").read_text()
    other = mixed.replace("=3", "=2")
    run("train_single.py", other, HELD, "--max_steps 4").expect(1, "--mix was [0.25, 0.75]")


def test_column_flags_are_for_the_sources_that_have_them(mixed):
    tiny.write_rows(Path("wiki.jsonl"), [{"page": {"body": text}} for text in tiny.sentences(9)])
    Path("qa.csv").write_text("Q,A\nlamp?,lit\nboat?,gone &amp; lost\n")
    more = "--mix wiki.jsonl=1 --mix qa.csv=1 --text_column page.body --prompt_column Q --response_column A"
    job = make_job(mixed, more)
    assert [source.cache.kind for source in job.train.sources] == ["text", "examples", "text", "examples"]
    assert "qa.csv, line 3" in checks.before_loading(job, ["encoding"]).findings[0].message
    with pytest.raises(UserError, match="no source .* 'body'"):
        make_job(mixed, "--text_column body")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--mix a.txt", "no weight"),
        ("--mix a.txt=0", "no weight"),
        ("--mix a.txt=nan", "no weight"),
        ("--mix book.txt=2", "twice"),
        ("--train_file book.txt", "exclude each other"),
        ("--mix absent.txt=1", "no such file"),
    ],
)
def test_a_wrong_mix_is_refused(mixed, flags, message):
    with pytest.raises(UserError, match=message):
        make_job(mixed, flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "split"),
    [
        ("train_tp.py", batch(4)),
        ("train_pp.py", batch(1, 4)),
        ("train_deepspeed.py", batch(2)),
        ("train_tpu.py", batch(2)),
    ],
)
def test_a_mix_that_is_moved_to_two_devices_matches_an_unbroken_run(mixed, script, split):
    flags = mixed, HELD, "--max_steps 6 --save_steps 3 --learning_rate 1e-3"
    train(*flags, batch(4), "--output_dir unbroken")
    is_jax = script == "train_tpu.py"  # which has checkpoints of its own kind
    resume = "" if is_jax else "--resume_from_checkpoint unbroken/checkpoint-3"
    train(*flags, split, resume, script=script, ranks=RANKS[script], env={"JAX_NUM_CPU_DEVICES": "2"})
    for key in ("loss", "tokens", "eval_book_loss", "eval_chat_loss"):
        expected = {step: value for step, value in metrics("unbroken", key).items() if is_jax or step > 3}
        actual = {step: metrics(key=key)[step] for step in expected}
        assert actual == pytest.approx(expected, abs=1e-4 if is_jax else 1e-5)
