"""The edits of docs/editing.md in the scripts on FSDP, and `forward` on every kind of model."""

import re
from pathlib import Path

import pytest
import tiny
import torch
from editing import documented, edited
from loss_edits import EDITS, WEIGHTS
from running import FLOAT32, ROOT, assert_same_outcome, basics, batch, load, metrics, outcome_of, train

from surefit import forward
from surefit.base.errors import UserError
from surefit.data.batches import MicroBatch

STEPS = "--max_steps 3 --learning_rate 1e-3 --adam_epsilon 1e-6"
OF_ANY_TASK = ("Frozen layers", "Another optimizer, with groups", "Your own adapter")
OWN_FLAGS = {
    "grpo": "--reward_funcs chrf --num_generations 2 --max_completion_length 6 --beta 0.1 "
    "--ignore_check rewards",
    "distill": "--max_completion_length 6 --teacher_model_name_or_path {teacher}",
}
QUICK = [("fsdp", "Your own adapter"), ("seq2seq", "A weighted loss")]


def in_script(name, title):
    """The manual's diff, with the lines around it as that script has them."""
    source, changes = ROOT / f"train_{name}.py", {}
    text = source.read_text()
    own_lines = {
        "model = models.load_model(job, device)": re.search(r"model = .*load.*\(job, device\)", text)[0],
        "fused=fused": re.search(r"fused=\w+", text)[0],
        "import torch\n": "\nimport torch\n",
    }
    if name == "seq2seq":
        own_lines["base_model.layers[:2]"] = "get_encoder().layers[:1]"
    for old, new in documented(title).items():
        for theirs, ours in own_lines.items():
            old, new = old.replace(theirs, ours), new.replace(theirs, ours)
        changes[old] = new
    return edited(source, changes, name=f"my_{name}.py")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "title"),
    [
        pytest.param(name, title, marks=() if (name, title) in QUICK else pytest.mark.exhaustive)
        for name in ("fsdp", "seq2seq", "dpo", "grpo", "distill")
        for title in (EDITS if name in ("fsdp", "seq2seq") else OF_ANY_TASK)
    ],
)
def test_an_edit_trains_alike_on_one_device_and_sharded(zoo, seq2seq_zoo, name, title):
    rows = [
        row | {"chosen": row["completion"], "rejected": row["prompt"], "weight": weight}
        for row, weight in zip(tiny.pair_rows(19), WEIGHTS, strict=True)
    ]
    model = seq2seq_zoo("bart") if name == "seq2seq" else zoo["llama"]
    data, own = (
        tiny.write_rows(Path("rows.jsonl"), rows),
        OWN_FLAGS.get(name, "").format(teacher=zoo["trained"]),
    )
    flags = STEPS, own, EDITS[title][1]
    alone = in_script("single" if name == "fsdp" else name, title)
    train(basics(model, data, "alone"), *flags, batch(4), script=alone)
    train(basics(model, data), *flags, batch(1, 2), script=in_script(name, title), ranks=2)
    assert_same_outcome(outcome_of("out"), outcome_of("alone"), FLOAT32)

    train(basics(model, data, "unedited"), STEPS, own, batch(4), script=f"train_{name}.py")
    has_changed = metrics("alone", "grad_norm") != pytest.approx(metrics("unedited", "grad_norm"), rel=1e-5)
    assert has_changed == (title != "An extra metric")


def test_the_next_token_of_an_encoder_decoder(seq2seq_zoo):
    model, source = load(seq2seq_zoo("bart")), [1, 20, 21, 0]
    start = torch.tensor([[model.config.decoder_start_token_id]])
    expected = model(input_ids=torch.tensor([source]), decoder_input_ids=start).logits[0, 0]
    found = forward.next_logits(model, forward.to_device(MicroBatch.of_prompt(source), torch.device("cpu")))
    assert torch.allclose(found, expected, atol=1e-5)


def test_hidden_states_of_packed_documents_need_the_fast_path(zoo):
    packed = forward.to_device(MicroBatch.of_prompt([5, 6]), torch.device("cpu"))
    with pytest.raises(UserError, match="use forward.token_losses"):
        forward.hidden_states(load(zoo["bloom"]), packed)
