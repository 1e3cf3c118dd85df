"""diagnose.py --self_test: it passes here, and it fails when something is broken."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from running import ROOT, command, run

from surefit.base import machine, processes
from surefit.layouts import ONE_DEVICE, TENSOR_PARALLEL
from surefit.options import SCRIPTS, SINGLE, TP
from surefit.selftest import cases, compare, report
from surefit.selftest.bench import Bench

pytestmark = pytest.mark.slow
CARD = machine.Gpu(0, "NVIDIA H100 80GB HBM3", 8 << 30, 0, (9, 0), None, {})


def whole_self_test():
    result = command("python", ROOT / "diagnose.py", "--self_test --json", timeout=1200)
    return {test["name"]: test for test in json.loads(result.expect(0).stdout)["tests"]}


def test_everything_that_a_cpu_can_show_passes():
    tests = whole_self_test()
    skipped = {name for name, test in tests.items() if test["status"] != "passed"}
    kernels = {"variable-length attention", "fused RMS norm", "--activation_offloading", "--torch_compile"}
    assert skipped == {"TF32", "speed and memory", "bandwidth"} | kernels
    assert set(SCRIPTS) < set(tests) and all(test["detail"] for test in tests.values())
    left = [path for path in Path().rglob("*") if path.is_file()]
    assert all(path.parent == Path("cache/matplotlib") for path in left), "only that library's list of fonts"


@pytest.mark.gpu
def test_on_a_gpu():
    assert whole_self_test()["speed and memory"]["status"] == "passed"


def edited(source, old, new, copy="mine.py"):
    text = Path(source).read_text()
    assert text.count(old) == 1
    Path(copy).write_text(text.replace(old, new))
    return Path(copy)


def attempt(bench, *names):
    return [report._attempt(case, bench) for case in cases.cases(bench) if case[0] in names]


def test_a_doubled_loss_fails_its_script_s_lines():
    edited(ROOT / TP, "/ batch.step_targets", "/ batch.step_targets * 2")
    shown = (
        run("diagnose.py", "--self_test mine.py --nproc_per_node 1").expect(1, "0 passed, 3 failed").stdout
    )
    found, wanted = re.search(
        r"failed +train_tp.py +the loss at step 1 is (\S+), and should be (\S+)", shown
    ).groups()
    assert float(found) == pytest.approx(2 * float(wanted))


def test_attention_that_leaks_between_documents_fails_the_script_and_the_kernel(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "surefit", "surefit")  # the children run in this folder, and import this copy
    source = "surefit/kernels/attention.py"
    split = "x.split(lengths, 2)"
    # Only in rows longer than the twin's, which would otherwise send the model to the plain path.
    edited(source, split, f"{split} if x.shape[2] < 30 else [x]", source)
    bench = Bench(tmp_path, {})
    monkeypatch.setattr(bench, "path", lambda layout: shutil.copy(ROOT / layout.script, tmp_path))
    script, kernel = attempt(bench, SINGLE, "attention per document")
    assert script["status"] == "failed" and "the loss at step 1" in script["detail"]
    assert kernel["status"] == "failed" and "keeps the documents apart" in kernel["detail"]


def test_a_crash_names_its_line_and_a_hang_ends_with_its_ranks(tmp_path, monkeypatch):
    crash = edited(ROOT / SINGLE, "        run.finish()", "        run.finnish()")
    line = crash.read_text().splitlines().index("        run.finnish()") + 1
    (failed,) = attempt(Bench(tmp_path, {ONE_DEVICE: crash}), SINGLE)
    assert re.fullmatch(rf"AttributeError: .*finnish.* \(mine.py, line {line}\)", failed["detail"])

    monkeypatch.setattr(processes, "TIME_LIMIT", 10)
    hang = edited(ROOT / TP, "import math\n", "import time\nprint('stuck')\ntime.sleep(600)\n", "hang.py")
    (failed,) = attempt(Bench(tmp_path, {TENSOR_PARALLEL: hang}), TP)
    assert failed["detail"] == "no end within 10 s; the last output was: stuck"
    commands = [process.info["cmdline"] or [] for process in psutil.process_iter(["cmdline"])]
    assert not any(str(hang.absolute()) in words for words in commands)


def test_what_only_gpus_reach_runs_with_the_cpu_in_their_place(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: [CARD, replace(CARD, index=1)])
    small = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "vocab_size": 512}
    monkeypatch.setattr(cases, "MID_SIZED", small)
    bench = Bench(tmp_path, {})
    assert "train_deepspeed.py stop and resume" in dict(cases.cases(bench))
    speed, bandwidth, tf32 = cases.speed(bench), cases.bandwidth(bench), attempt(bench, "TF32")[0]
    assert re.search(r"[1-9][\d,]* tokens/s, .* MFU 0% of 989; peak 0.0 MiB, estimated [1-9]", speed)
    assert float(re.search(r"2 GPUs: ([\d.]+) GB/s", bandwidth)[1]) > 0
    assert tf32["status"] == "failed" and tf32["detail"].endswith("; fix: drop --tf32"), (
        "the script sees no GPU"
    )


def test_a_card_without_bfloat16_skips_what_needs_it(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "gpus", lambda: [replace(CARD, name="Tesla T4", capability=(7, 5))])
    tests = attempt(Bench(tmp_path, {}), "bfloat16", "TF32", "--low_memory", "variable-length attention")
    assert [test["status"] for test in tests] == ["skipped"] * 4


@pytest.mark.parametrize("part", ["losses", "grad_norms", "eval_losses", "model"])
@pytest.mark.parametrize("error", [1e-3, float("nan")])
def test_each_part_of_an_outcome_is_compared(part, error):
    def outcome(shift):
        layer = torch.nn.Linear(1, 1, bias=False)
        torch.nn.init.constant_(layer.weight, 1 + shift)
        return compare.Outcome({1: 1 + shift}, {1: 1 + shift}, {0: 1 + shift}, layer)

    compare.assert_same_outcome(outcome(1e-6), outcome(0), compare.FLOAT32)
    with pytest.raises(compare.Failed):
        wrong = replace(outcome(0), **{part: getattr(outcome(error), part)})
        compare.assert_same_outcome(wrong, outcome(0), compare.FLOAT32)


def test_training_flags_are_refused():
    run("diagnose.py", "--self_test --model_name_or_path m").expect(2, "takes no --model_name_or_path")
    run("diagnose.py", "--self_test --nproc_per_node 1000").expect(1, "1,000 ranks are too many")
