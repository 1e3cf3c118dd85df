"""A run knows which script made it, and diagnose.py rehearses an edited one."""

import json
from pathlib import Path

import pytest
from editing import RELEASED, documented, edited, flags
from running import ROOT, metrics, run, train

SINGLE = "train_single.py"
DOUBLED = {"/ batch.step_targets\n": "/ batch.step_targets * 2\n"}


def test_a_finished_run_is_not_an_edited_script_s_result(zoo, pairs):
    own = flags(SINGLE, zoo["gpt2"], pairs)
    train(own, script=edited(ROOT / SINGLE))
    first = metrics()
    assert "this run is finished" in train(own).stdout, "a copy is the original"
    script = edited(ROOT / SINGLE, DOUBLED)
    run(script, own).expect(
        1, "finished result of mine.py as it was before a change", "--overwrite_output_dir"
    )
    assert metrics() == first

    run(script, own, "--max_steps 6").expect(
        0, "going on from out/checkpoint-5, which was trained by mine.py"
    )
    run(script, own, "--max_steps 6").expect(0, "this run is finished")
    run(SINGLE, own, "--max_steps 6").expect(1, "finished result of another script, mine.py")
    assert "going on" not in train(own, "--overwrite_output_dir", script=script).text
    assert metrics()[1] == pytest.approx(2 * first[1])


def rehearsal(code, *arguments):
    result = run("diagnose.py", *arguments, "--json").expect(code)
    assert not Path("out").exists()
    (finding,) = (each for each in json.loads(result.stdout)["findings"] if each["id"] == "rehearsal")
    return f"{finding['severity']}: {finding['message']}; {finding['fix']}"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("folder", "old", "new", "told"),
    [
        (RELEASED, "run.finish()", "run.finish(), run.log_evaluation(0)", "AssertionError"),
        (
            ROOT,
            "        evaluate(run)\n        for",
            "        1 / (run.step - 1)\n        for",
            "when it resumes",
        ),
        (ROOT, "import torch\n", "import torch(\n", "SyntaxError"),
    ],
    ids=["after the loop", "on resuming", "syntax"],
)
def test_a_rehearsal_names_the_failing_line(zoo, pairs, folder, old, new, told):
    script = edited(folder / SINGLE, {old: new})
    line = script.read_text().partition(new)[0].count("\n") + 1
    finding = rehearsal(1, script.name, flags(SINGLE, zoo["gpt2"], pairs))
    assert finding.startswith("error") and told in finding and f"mine.py, line {line}" in finding


@pytest.mark.slow
def test_a_rehearsal_notices_a_missing_export(zoo, pairs):
    script = edited(ROOT / SINGLE, {"        return run.finish()\n": ""})
    run("diagnose.py", script, flags(SINGLE, zoo["gpt2"], pairs)).expect(
        1, "call run.finish()", "run would fail"
    )


@pytest.mark.slow
def test_a_sound_edit_passes_with_its_own_flags(zoo, pairs):
    postponed = {"from dataclasses": "from __future__ import annotations\nimport typing\nfrom dataclasses"}
    literal = {"(Options):\n": '(Options):\n    kind: typing.Literal["a", "b"] = "a"\n'}
    script = edited(ROOT / SINGLE, documented("A flag of your own") | postponed | literal)
    finding = rehearsal(0, script, flags(SINGLE, zoo["llama"], pairs), "--label_smoothing 0.1")
    assert finding.startswith("note") and "trained, saved, resumed and exported" in finding


@pytest.mark.slow
def test_our_own_script_is_rehearsed_too_unless_that_is_declined(zoo, pairs):
    own = "train_pp.py", flags("train_pp.py", zoo["gptj"], pairs), "--nproc_per_node 2"
    assert "rehearsal" not in run("diagnose.py", *own, "--rehearse false").expect(0).text
    assert rehearsal(0, *own).startswith("note")


def test_a_copy_with_a_comment_gets_the_original_s_diagnosis(zoo, pairs):
    own = flags(SINGLE, zoo["trained"], pairs), "--lora_rank 2 --bf16 --rehearse false --json"
    copy = edited(ROOT / SINGLE, model="# mine")
    ours, theirs = (json.loads(run("diagnose.py", each, *own).expect(0).stdout) for each in (copy, SINGLE))
    assert ours.pop("hours") and theirs.pop("hours")  # these come from timing the machine
    assert ours == theirs
