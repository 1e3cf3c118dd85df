"""The README's path for a GPU, on simulated cards and with no network. None of this is a run on a GPU."""

import json
import os
import platform
import re
import signal
import sys
from functools import partial
from pathlib import Path

import pytest
import simulated_cuda
import tiny
import torch
from interrupting import signal_in_step
from running import (
    FIVE_STEPS,
    ROOT,
    assert_close_in_sixteen_bits,
    basics,
    batch,
    metrics,
    run,
    train,
)
from simulated_cuda import runtime
from simulated_cuda.runtime import is_a_wait
from torch.utils._python_dispatch import TorchDispatchMode

from surefit import decoding, fsdp, models, sampling
from surefit.diagnosis import self_test
from surefit.kernels import cuda
from surefit.run import Run

UNAVAILABLE = simulated_cuda.why_unavailable()
pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(UNAVAILABLE), reason=str(UNAVAILABLE))]
SIXTEEN_BITS = {"a100": "--bf16", "t4": "--fp16"}
LORA, QLORA = "--lora_rank 4", "--lora_rank 4 --load_in_4bit --optim adamw_8bit"


def install_and(prelude):
    simulated_cuda.install()
    if prelude:
        prelude()


def on(cards, script, *arguments, prelude=None, code=0, env=None, **settings):
    env = {simulated_cuda.VARIABLE: cards} | (env or {})
    return run(script, *arguments, prelude=partial(install_and, prelude), env=env, **settings).expect(code)


def warnings_in(result):
    return re.findall(r"(?i)\w*warning\b[^:]*", result.text)


def only_what_differs_on_a_t4():
    """The other layouts' float16 runs are in test_crossings.py."""
    every = self_test.cases
    others = (
        "train_fsdp",
        "train_tp",
        "train_pp",
        "train_deepspeed",
        "train_dpo",
        "train_grpo",
        "train_distill",
        "train_seq2seq",
        "LoRA",
        "gradient",
        "stop",
        "export",
        "--activation",
    )
    self_test.cases = lambda bench: (case for case in every(bench) if not case[0].startswith(others))


@pytest.mark.parametrize(
    ("card", "skipped"),
    [
        ("a100", {"bandwidth"}),
        ("t4", {"bandwidth", "bfloat16", "TF32", "--low_memory", "variable-length attention"}),
    ],
)
def test_the_self_test(card, skipped):
    prelude = only_what_differs_on_a_t4 if card == "t4" else None
    result = json.loads(on(card, "diagnose.py", "--self_test --json", prelude=prelude).stdout)
    tests = {test["name"]: test for test in result["tests"]}
    assert {name for name, test in tests.items() if test["status"] != "passed"} == skipped
    assert tests["train_single.py"]["detail"].startswith("GPU 0") and not result["findings"]


@pytest.mark.parametrize(
    ("card", "flags"),
    [
        ("a100", "--bf16"),
        ("a100", f"--bf16 {QLORA}"),
        ("t4", "--fp16"),
        ("t4", f"--fp16 {LORA}"),
        ("a100", "--low_memory"),
    ],
)
def test_from_the_diagnosis_to_answers(zoo, pairs, card, flags):
    held_out = tiny.write_rows(Path("held_out.jsonl"), tiny.pair_rows(4, seed=7))
    flags = flags, "--max_steps 4 --learning_rate 1e-3 --sample_prompt the --validation_file", held_out
    own = basics(zoo["trained"], pairs), *flags
    train(basics(zoo["trained"], pairs, "cpu"), *flags)
    steps = [
        on(card, "diagnose.py", *own).expect(0, "ready to train", simulated_cuda.CARDS[card].name),
        on(card, "train_single.py", *own, prelude=partial(signal_in_step, 2, signal.SIGTERM), code=143),
        on(card, "train_single.py", *own).expect(0, "on cuda", "after step 2"),
        on(card, "generate.py", "--model_name_or_path out --prompt the --max_new_tokens 8"),
        on(card, "diagnose.py", "out").expect(0, "loss on its data"),
    ]
    assert [warnings_in(step) for step in steps] == [[]] * len(steps)
    assert ("variable-length attention," in steps[2].stdout) == (card == "a100")
    assert metrics() == pytest.approx(metrics("cpu"), abs=2e-2)
    on_cpu = run("generate.py", "--model_name_or_path out --prompt the --max_new_tokens 8")
    assert steps[3].stdout == on_cpu.expect(0).stdout


@pytest.mark.parametrize("card", SIXTEEN_BITS)
def test_scores_during_a_run_and_the_comparison_after_it(zoo, pairs, card):
    held_out = "--validation_file", tiny.write_rows(Path("held_out.jsonl"), tiny.pair_rows(3, seed=7))
    own = basics(zoo["trained"], pairs), SIXTEEN_BITS[card], "--max_steps 2 --learning_rate 1e-3", *held_out
    on(card, "train_single.py", *own, "--metric chrf").expect(0, "eval_chrf")
    flags = "out --json --temperature 0.8 --max_new_tokens 6 --metric chrf --metric bits_per_byte"
    flags = zoo["trained"], flags, *held_out
    on_card = on(card, "compare.py", *flags, "--output_dir card")
    assert warnings_in(on_card) == []
    results = on_card, run("compare.py", *flags).expect(0)
    ours, expected = (json.loads(result.stdout)["models"][1]["scores"] for result in results)
    assert all(ours[name] == pytest.approx(expected[name], abs=1e-3) for name in expected)


@pytest.mark.parametrize(
    ("card", "script", "layout"),
    [
        ("a100", "train_tp.py", batch(2, 2)),
        ("a100", "train_pp.py", batch(1, 4)),
        ("t4", "train_deepspeed.py", batch(1, 2)),
        ("a100", "train_fsdp.py", batch(1, 2) + " --sample_prompt the"),
    ],
)
def test_two_ranks_each_on_its_own_card(zoo, pairs, card, script, layout):
    flags = (
        FIVE_STEPS,
        "--validation_file",
        tiny.write_rows(Path("held_out.jsonl"), tiny.pair_rows(4, seed=7)),
    )
    train(basics(zoo["llama"], pairs, "single"), *flags, batch(4))
    result = on(f"{card}:2", script, basics(zoo["llama"], pairs), *flags, layout, SIXTEEN_BITS[card], ranks=0)
    assert not warnings_in(result.expect(0, "on cuda"))
    assert_close_in_sixteen_bits("out", "single")


def test_a_teacher_in_four_bits_and_an_encoder_decoder_s_scores(zoo, seq2seq_zoo, pairs):
    flags = "--bf16 --max_steps 2 --validation_split_percentage 25 --metric chrf --overwrite_output_dir"
    teacher = "--teacher_load_in_4bit --max_completion_length 8 --teacher_model_name_or_path", zoo["llama"]
    for script, model, own in ("distill", zoo["trained"], teacher), ("seq2seq", seq2seq_zoo("t5"), ()):
        on("a100", f"train_{script}.py", basics(model, pairs), flags, *own).expect(0, "on cuda")
        assert metrics(key="grad_norm")[2] > 0 and len(metrics(key="eval_chrf")) == 2


def one_line_of_the_self_test_and_a_sampler_that_fails_when_compiled():
    every = self_test.cases
    self_test.cases = lambda bench: (case for case in every(bench) if case[0] == "train_single.py")
    start = decoding.OwnCache.__init__
    decoding.OwnCache.__init__ = lambda own, model, *rest, **named: (
        1 / 0 if decoding.is_compiled(model) else start(own, model, *rest, **named)
    )


@pytest.mark.parametrize("card", SIXTEEN_BITS)
def test_the_gpu_report_runs_to_its_end_and_a_part_that_fails_costs_no_other(card):
    prelude = one_line_of_the_self_test_and_a_sampler_that_fails_when_compiled
    on(card, ROOT / "benchmarks/gpu_report.py", "--minutes 30", prelude=prelude, code=1)
    report = Path("gpu-report.md").read_text()
    assert simulated_cuda.CARDS[card].name in report and "| train_single.py | passed |" in report
    assert re.findall(r"\| (.*) \|  \| failed: (\w+)", report) == [
        ("1B in full, compiled", "ZeroDivisionError")
    ]
    assert re.search(r"\| 1B in full \| surefit \| [1-9][\d,]* \| [\d.]+ \|\n", report), "the sampler"
    for name in "1B in full", "8B with LoRA":
        rows = [
            line.split(" | ") for line in report.splitlines() if line.startswith(f"| {name}") and "%" in line
        ]
        assert [row[1].partition("/")[0] for row in rows] == ["trainer", "surefit", "surefit", "trainer"]
        losses = [float(row[-1].rstrip(" |")) for row in rows]
        assert max(losses) - min(losses) < 0.02 and float(rows[1][-2].split()[0]) > 0, "the planner's peak"


def only_the_bandwidth():
    every = self_test.cases
    self_test.cases = lambda bench: (case for case in every(bench) if case[0] == "bandwidth")


def test_the_self_test_measures_the_links_between_two_cards():
    shown = on("a100:2", "diagnose.py", "--self_test", prelude=only_the_bandwidth).stdout
    assert re.search(r"passed +bandwidth +2 GPUs: [\d.]+ GB/s", shown)


def mix_the_cards():
    torch.ones(2, device="cuda:0") + torch.ones(2, device="cuda:1")


def test_the_simulation_notices_tensors_on_two_cards():
    result = run("diagnose.py", prelude=partial(install_and, mix_the_cards), env={"SIMULATED_CUDA": "t4:2"})
    assert "found cuda:0 and cuda:1" in result.stderr


class Waits(TorchDispatchMode):
    """Counts the operators that make the host wait for a card."""

    count = 0

    def __torch_dispatch__(self, operator, types, arguments=(), settings=None):
        result = operator(*arguments, **settings or {})
        Waits.count += is_a_wait(operator, arguments, settings or {}, result)
        return result


def count_waits_in_each_step():
    steps = Run.steps

    def counted(run):
        for step in steps(run):
            Waits.count = 0
            with Waits():
                yield step
            print("waits:", Waits.count)

    Run.steps = counted


@pytest.mark.parametrize("micro_batches", [1, 4])
def test_the_host_waits_for_the_card_only_to_log_a_step(zoo, pairs, micro_batches):
    flags = batch(1, micro_batches), "--group_by_tokens false --bf16 --max_steps 2 --save_strategy no"
    shown = on(
        "a100", "train_single.py", basics(zoo["llama"], pairs), *flags, prelude=count_waits_in_each_step
    )
    assert re.findall(r"waits: (\d+)", shown.stdout) == ["2", "2"], "the loss and the gradient's norm"


class Sampling(TorchDispatchMode):
    """Counts the waits, and the casts of weights, between one token and the next."""

    def __init__(self, model):
        super().__init__()
        self.weights = {weight.data_ptr() for weight in model.parameters()}
        self.waits, self.casts, self.by_token = 0, 0, []

    def __torch_dispatch__(self, operator, types, arguments=(), settings=None):
        result = operator(*arguments, **settings or {})
        self.waits += is_a_wait(operator, arguments, settings or {}, result)
        is_cast = operator is torch.ops.aten._to_copy.default and result.dtype != arguments[0].dtype
        self.casts += is_cast and arguments[0].data_ptr() in self.weights
        return result

    def on_token(self, _):
        self.by_token.append((self.waits, self.casts))
        self.waits = self.casts = 0


def count_in_each_rollout():
    generate = sampling.generate

    def counted(*arguments, **settings):
        with Sampling(arguments[0]) as counter:
            completions = generate(*arguments, **settings, on_token=counter.on_token)
        print("tokens:", json.dumps(counter.by_token))
        return completions

    sampling.generate = counted


@pytest.mark.parametrize("flags", ["", LORA])
def test_the_sampler_casts_no_weight_and_waits_once_for_each_token(zoo, pairs, flags):
    own = "--reward_funcs chrf --bf16 --max_steps 1 --max_completion_length 24 --save_strategy no"
    shown = on(
        "a100", "train_grpo.py", basics(zoo["trained"], pairs), own, flags, prelude=count_in_each_rollout
    )
    (_, casts_at_first), *later = json.loads(re.findall(r"tokens: (.*)", shown.stdout)[-1])
    assert casts_at_first and len(later) > 5
    assert later == [[1, 0]] * len(later)


def report_replays():
    finish = Run.finish
    Run.finish = lambda *arguments: print("replays:", runtime.Graph.replays) or finish(*arguments)


def without_graphs():
    cuda.as_graph = lambda _: None


def in_small_pieces_and_report_replays():
    decoding.SPARE_SLOTS, decoding.ROWS_WORTH_A_GRAPH = 7, 1
    report_replays()


@pytest.mark.parametrize("flags", ["", "--torch_compile"])
def test_the_sampler_replays_graphs_and_gives_the_same_samples(zoo, pairs, flags):
    own = "--reward_funcs chrf --bf16 --max_steps 1 --max_completion_length 24 --save_strategy no", LORA
    on("a100", "train_grpo.py", basics(zoo["trained"], pairs, "plain"), *own, prelude=without_graphs)
    prelude = in_small_pieces_and_report_replays
    shown = on("a100", "train_grpo.py", basics(zoo["trained"], pairs), *own, flags, prelude=prelude)
    assert int(re.findall(r"replays: (\d+)", shown.stdout)[0]) > 5
    for key in "reward", "tokens":
        assert metrics(key=key) == metrics("plain", key)


def report_the_allocator():
    Run.finish = lambda _: print("allocator:", torch._C._accelerator_getAllocatorSettings())


def under_wsl2():
    report_the_allocator()
    platform.release = lambda: "6.6.87.2-microsoft-standard-WSL2"


@pytest.mark.parametrize(
    ("card", "prelude", "setting"),
    [
        ("a100", report_the_allocator, "expandable_segments:True"),
        ("vgpu", report_the_allocator, "expandable_segments:False"),
        ("vgpu", under_wsl2, ""),
    ],
)
def test_segments_expand_only_where_that_works(zoo, pairs, card, prelude, setting):
    flags = basics(zoo["llama"], pairs), "--max_steps 1 --bf16"
    on(card, "train_single.py", *flags, prelude=prelude).expect(0, f"allocator: {setting}\n")


def report_how_models_load():
    load_for_generation = models.load_for_generation

    def reporting(*arguments, **settings):
        os.environ["USE_HUB_KERNELS"] = "1"  # the loader must not depend on the script's start
        model = load_for_generation(*arguments, **settings)
        attention = model.config._attn_implementation
        print("loaded:", model.device, attention, model.use_kernels, torch.backends.cuda.cudnn_sdp_enabled())
        return model

    models.load_for_generation = reporting


@pytest.mark.parametrize("command", ["generate.py --prompt the --model_name_or_path", "diagnose.py"])
def test_generation_and_the_post_mortem_load_a_model_as_training_does(zoo, command):
    script, *flags = command.split()
    result = on("a100", script, flags, zoo["gemma2"], prelude=report_how_models_load)
    assert "loaded: cuda:0 eager False False" in result.text


def report_forward_passes_and_waits():
    """On a real card, a pass has only queued its uploads when it returns."""
    events, forward_pass, copy = [], fsdp.Root.forward, torch.Tensor.copy_
    fsdp.Root.forward = lambda *arguments: events.append("pass") or forward_pass(*arguments)
    torch.cuda.synchronize = lambda *_: events.append("wait")

    def reporting(tensor, *arguments, **named):
        if sys._getframe(1).f_code.co_name == "_swap":
            print("swapped after a", events[-1])
        return copy(tensor, *arguments, **named)

    torch.Tensor.copy_ = reporting


def test_offloaded_weights_are_swapped_only_once_their_uploads_have_ended(zoo, pairs):
    flags = "--reward_funcs chrf --beta 0.1 --fsdp offload --max_steps 2 --max_completion_length 24"
    result = on(
        "a100", "train_grpo.py", basics(zoo["trained"], pairs), flags, prelude=report_forward_passes_and_waits
    )
    assert set(re.findall(r"swapped after a (\w+)", result.stdout)) == {"wait"}


def report_gradients_on_the_card():
    from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer as Zero

    after_backward = Zero.independent_gradient_partition_epilogue

    def reporting(zero):
        gradients = [p.grad for group in zero.bit16_groups for p in group if p.grad is not None]
        print("storages:", len({each.untyped_storage().data_ptr() for each in gradients}))
        after_backward(zero)

    Zero.independent_gradient_partition_epilogue = reporting


def test_offloaded_gradients_of_the_blocks_do_not_wait_on_the_card(zoo, pairs):
    flags = basics(zoo["llama"], pairs), "--bf16 --max_steps 1 --deepspeed ds_configs/zero2_offload.json"
    shown = on("a100", "train_deepspeed.py", *flags, prelude=report_gradients_on_the_card).stdout
    assert 0 < int(re.findall(r"storages: (\d+)", shown)[0]) <= 4, "two buckets, the embedding and the head"
