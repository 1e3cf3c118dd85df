"""diagnose.py --self_test: it passes here, and it fails when something is broken."""

import json
import re
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from running import ROOT, SCRIPTS, command, run

from surefit.diagnosis import processes, reference, self_test
from surefit.diagnosis.self_test import Bench
from surefit.kernels import attention
from surefit.layouts import ONE_DEVICE, TENSOR_PARALLEL

pytestmark = pytest.mark.slow


def whole_self_test():
    result = run("diagnose.py", "--self_test --json")
    return {test["name"]: test for test in json.loads(result.expect(0).stdout)["tests"]}


def test_everything_that_a_cpu_can_show_passes():
    tests = whole_self_test()
    skipped = {name for name, test in tests.items() if test["status"] != "passed"}
    kernels = {"variable-length attention", "--activation_offloading", "--torch_compile"}
    assert skipped == {"TF32", "bandwidth"} | kernels
    assert {*SCRIPTS, "train_dpo.py", "train_grpo.py", "train_distill.py", "train_seq2seq.py"} < set(tests)
    assert all(test["detail"] for test in tests.values())
    assert not [path for path in Path().rglob("*") if path.is_file()]


@pytest.mark.gpu
def test_on_a_gpu():
    shown = command("python", ROOT / "diagnose.py", "--self_test", timeout=1800).expect(0).stdout
    assert re.search(r"passed +--torch_compile", shown)


def edited(source, old, new, copy="mine.py"):
    text = Path(source).read_text()
    assert text.count(old) == 1
    Path(copy).write_text(text.replace(old, new))
    return Path(copy)


def attempt(bench, *names):
    return [bench.attempt(*case) for case in self_test.cases(bench) if case[0] in names]


def test_a_doubled_loss_fails_its_script_s_lines():
    edited(ROOT / "train_tp.py", "/ batch.step_targets", "/ batch.step_targets * 2")
    shown = (
        run("diagnose.py", "--self_test mine.py --nproc_per_node 1").expect(1, "0 passed, 3 failed").stdout
    )
    found, wanted = re.search(
        r"failed +train_tp.py +the loss at step 1 is (\S+), and should be (\S+)", shown
    ).groups()
    assert float(found) == pytest.approx(2 * float(wanted))


def leak_between_documents():
    """Only in rows longer than the twin's, which would otherwise send the model to the plain path."""
    loop = attention._loop
    attention._loop = lambda q, k, v, lengths, key_lengths, settings: (
        loop(q, k, v, lengths, key_lengths, settings)
        if q.shape[2] < 30
        else loop(q, k, v, [q.shape[2]], [k.shape[2]], settings)
    )
    every = self_test.cases
    self_test.cases = lambda bench: (
        case for case in every(bench) if case[0] in ("train_single.py", "attention per document")
    )


def test_attention_that_leaks_between_documents_fails_the_script_and_the_kernel():
    result = run("diagnose.py", "--self_test --json", prelude=leak_between_documents).expect(1)
    script, kernel = json.loads(result.stdout)["tests"]
    assert script["status"] == "failed" and "the loss at step 1" in script["detail"]
    assert kernel["status"] == "failed" and "keeps the documents apart" in kernel["detail"]


def test_a_crash_names_its_line_and_a_hang_ends_with_its_ranks(tmp_path, monkeypatch):
    crash = edited(ROOT / "train_single.py", "return run.finish()", "return run.finnish()")
    line = crash.read_text().splitlines().index("        return run.finnish()") + 1
    (failed,) = attempt(Bench(tmp_path, {ONE_DEVICE: crash}), "train_single.py")
    assert re.fullmatch(rf"AttributeError: .*finnish.* \(mine.py, line {line}\)", failed["detail"])

    monkeypatch.setattr(processes, "TIME_LIMIT", 10)
    hang = edited(
        ROOT / "train_tp.py", "import math\n", "import time\nprint('stuck')\ntime.sleep(600)\n", "hang.py"
    )
    (failed,) = attempt(Bench(tmp_path, {TENSOR_PARALLEL: hang}), "train_tp.py")
    assert failed["detail"] == "no end within 10 s; the last output was: stuck"
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    assert not any(str(hang.absolute()) in words for words in commands)


@pytest.mark.parametrize("part", ["losses", "grad_norms", "eval_losses", "model"])
@pytest.mark.parametrize("error", [1e-3, float("nan")])
def test_each_part_of_an_outcome_is_compared(part, error):
    def outcome(shift):
        layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(layer.weight, 1 + shift)
        return reference.Outcome({1: 1 + shift}, {1: 1 + shift}, {0: 1 + shift}, layer)

    reference.assert_same_outcome(outcome(1e-6), outcome(0), reference.FLOAT32)
    with pytest.raises(reference.Failed):
        wrong = replace(outcome(0), **{part: getattr(outcome(error), part)})
        reference.assert_same_outcome(wrong, outcome(0), reference.FLOAT32)


def test_training_flags_are_refused():
    run("diagnose.py", "--self_test --model_name_or_path m").expect(2, "takes no --model_name_or_path")
    run("diagnose.py", "--self_test --nproc_per_node 1000").expect(1, "1,000 ranks are too many")
