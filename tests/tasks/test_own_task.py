"""A task in one edited script: the manual's preference pairs."""

import json
from pathlib import Path

import pytest
import tiny
import torch
from editing import documented, edited
from running import FIVE_STEPS, ROOT, assert_same_run, basics, batch, load, metrics, run, train
from transformers import AutoTokenizer

from surefit.data.schema import Example
from surefit.data.templates import Template

PAIRS = [
    {"prompt": row["prompt"], "chosen": row["completion"], "rejected": other, "id": number}
    for number, (row, other) in enumerate(zip(tiny.pair_rows(7), tiny.sentences(7), strict=True))
]
TASK = documented("A task of your own")


def flags(zoo, output="out", rows=PAIRS):
    return basics(zoo["llama"], tiny.write_rows(Path("pairs.jsonl"), rows), output)


def test_the_loss_is_plain_torch_s_and_a_pair_is_left_out_whole(zoo):
    broken = [PAIRS[0] | {"rejected": "the lamp " * 300, "id": 7}, PAIRS[1] | {"rejected": " ", "id": 8}]
    shown = {"# Update\n": 'print("ids", sorted(row["id"] for row in job.rows(step)))\n'}
    script = edited(ROOT / "train_single.py", TASK | shown)
    result = train(flags(zoo, rows=broken + PAIRS), "--max_steps 1", batch(2, 5), script=script)
    result.expect(0, f"ids {list(range(7))}", "left out whole", "empty answer")

    model, template = load(zoo["llama"]), Template(AutoTokenizer.from_pretrained(zoo["llama"]), None)
    losses, targets = [], 0
    for row in PAIRS:
        logps = []
        for side in ("chosen", "rejected"):
            turns = [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]
            (result,) = template.tokenize_rows([Example(Path(), 1, messages=turns)], False)
            ids, labels = (torch.tensor(each).long()[None] for each in result.documents[0])
            targets += (count := int((labels != -100).sum()))
            logps.append(-model(ids, labels=labels).loss * count)
        losses.append(torch.nn.functional.softplus(0.1 * (logps[1] - logps[0])).item())
    assert metrics()[1] == pytest.approx(sum(losses) / targets, abs=1e-6)


def test_an_edit_of_the_task_is_never_served_a_stale_cache(zoo):
    def first_text(changes):
        script = edited(ROOT / "train_single.py", changes)
        shown = run("diagnose.py", script, flags(zoo), "--rehearse false --json").expect(0).stdout
        return json.loads(shown)["first_batch"][0]["target_text"]

    loud = {old: new.replace("row[side]", "row[side].upper()") for old, new in TASK.items()}
    assert first_text(TASK)[:9].upper() == first_text(loud)[:9] != first_text(TASK)[:9]


def test_rows_without_the_task_s_columns_are_refused(zoo, pairs):
    script = edited(ROOT / "train_single.py", TASK)
    run(script, basics(zoo["llama"], pairs)).expect(1, "no column 'chosen'", "this script needs")


@pytest.mark.slow
def test_ranks_with_uneven_pairs_train_the_same_model(zoo):
    train(flags(zoo, "one"), FIVE_STEPS, batch(6), script=edited(ROOT / "train_single.py", TASK))
    script = edited(ROOT / "train_tp.py", TASK)
    train(flags(zoo), FIVE_STEPS, batch(3), "--tensor_parallel_size 1", script=script, ranks=2)
    assert_same_run("out", "one")
