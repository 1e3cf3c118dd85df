"""A run goes on with the rows that it began with, or says what now differs.

`released/old_rows` holds two runs of the last code that took the first rows and left none out. Each went to
step 4, and keeps its metrics and its checkpoint of step 2. Only the paths in them were made relative.
Their data is model-written.
"""

import shutil
from datetime import date
from pathlib import Path

import pytest
import tiny
from conversations import model_with
from row_files import texts, told
from running import ROOT, basics, make_job, metrics, train

from surefit import job as jobs
from surefit.base import storage
from surefit.output.identity import identity

FLAGS = (
    "--model_name_or_path model --lora_rank 1 --merge_adapter false --learning_rate 1e-2 --save_steps 2 "
    "--lr_scheduler_type constant --per_device_train_batch_size 3 --num_train_epochs 2"
)
SAMPLED = (
    "--train_file rows.jsonl --validation_split_percentage 25 --max_train_samples 6 --max_eval_samples 2"
)
LEAKY = "--train_file folder --validation_file folder/b.jsonl --output_dir leaky"


@pytest.fixture
def stored():
    shutil.copytree(ROOT / "tests/released/old_rows", ".", dirs_exist_ok=True)
    shutil.copytree(ROOT / "tests/released/stored/model", "model")


def test_an_old_run_keeps_its_samples_its_split_its_cuts_and_its_rows(stored):
    """Among its rows are an empty answer, a bad one, and two that are longer than the model's positions."""
    expected = {key: metrics("sampled", key) for key in ("loss", "eval_loss", "tokens")}
    result = train(FLAGS, SAMPLED, "--output_dir sampled").expect(0, "resuming from sampled/checkpoint-2")
    assert "began in an earlier release" in result.text
    for key, values in expected.items():
        assert metrics("sampled", key) == pytest.approx(values, abs=1e-5)
    again, anew = (make_job(FLAGS, SAMPLED, "--output_dir", name) for name in ("sampled", "anew"))
    assert (len(again.train.cut), len(anew.train.cut)) == (2, 0)
    assert (len(again.train.cache.documents), len(anew.train.cache.documents)) == (12, 10)


def test_an_old_run_says_which_kinds_of_rows_give_other_tokens_and_goes_on(stored):
    """A new run would be refused for its wrapped prompts, and would not train on its validation file."""
    assert "error markup" in told(make_job(FLAGS, LEAKY, "--output_dir anew"))
    train(FLAGS, LEAKY).expect(0, "resuming from leaky/checkpoint-2", "6 documents").expect(
        0,
        "read differently now: a system prompt in parts, turn markers within turns",
    )
    assert "warning output-dir" not in told(make_job(FLAGS, LEAKY), ["output-dir"]), "it is said once"


def test_an_old_run_s_end_does_not_move(stored):
    record = storage.read_json(Path("leaky/run.json"))
    storage.write_json(
        Path("leaky/run.json"), record | {"finished": 6}
    )  # as if its rows had filled more steps
    assert make_job(FLAGS, LEAKY).steps == 6
    assert make_job(FLAGS, LEAKY, "--num_train_epochs 4").steps == 8


RESUME = "--resume_from_checkpoint checkpoint-1"


def begin(identity):
    Path("checkpoint-1").mkdir()
    storage.seal(Path("checkpoint-1"), "state.json", {"format": 1, "identity": identity, "step": 1})


def test_a_run_keeps_its_date(pairs, monkeypatch):
    def on(day, *flags):
        monkeypatch.setattr(jobs, "date", type("Clock", (date,), {"today": lambda: date(2031, 3, day)}))
        return make_job(own, *flags)

    clock = "{% if strftime_now is defined %}{{ strftime_now('%d %b %Y') }}{% endif %}"
    own = basics(model_with(clock + tiny.CHATML), pairs)
    first = on(7)
    begin(identity(first))
    shutil.rmtree(first.train.cache.folders[0])
    resumed = on(8, RESUME)
    assert texts(resumed) == texts(first) and texts(first)[0][0].startswith("07 Mar 2031<|im_start|>user")
    assert not told(resumed, ["output-dir"]) and texts(on(8))[0][0].startswith("08 Mar 2031")
    assert first.template.saved_tokenizer().chat_template == clock + tiny.CHATML


def test_a_run_keeps_its_block_size_and_notices_other_tokens(zoo, pairs):
    then = identity(make_job(own := basics(zoo["gpt2"], pairs)))
    then["fixed"]["--block_size"], then["reading"]["tokens"] = 128, "other"
    begin(then)
    job = make_job(own, RESUME)
    assert job.block_size == 128 and "the same rows give other tokens" in told(job, ["output-dir"])
