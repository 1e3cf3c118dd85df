"""diagnose.py FLAGS --gpu CARD: the commands that it prints fit, pass, and run."""

import json
import shlex
from pathlib import Path

import architectures
import pytest
import tiny
from running import basics, load, make_job, metrics, run, train
from transformers import AutoConfig

from surefit import checks
from surefit.base import cluster, machine
from surefit.base.console import without_repeats
from surefit.base.errors import Finding
from surefit.diagnosis.report import Diagnosis
from surefit.planning import cards, planner, plans, speed


def shape(**sizes):
    """Llama 2 7B, unless it is given other sizes. It has no weights."""
    config = AutoConfig.for_model(
        "llama", dtype="bfloat16", eos_token_id=0, max_position_embeddings=4096, **sizes
    )
    config.save_pretrained("shape")
    tiny.byte_tokenizer().save_pretrained("shape")
    Path("book.txt").write_text(" ".join(tiny.sentences(900)), "utf-8")
    return basics("shape", "book.txt")


def planned(arguments, card, gpus=1):
    return plans.plans(make_job(arguments), plans.machine_with(cards.named(card), gpus))


def diagnosed(*arguments, code=0):
    return json.loads(run("diagnose.py", *arguments, "--json").expect(code).stdout)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("Tesla T4", "t4"),
        ("NVIDIA GeForce RTX 4090", "rtx4090"),
        ("4090", "rtx4090"),
        ("NVIDIA A100-SXM4-80GB", "a100-80gb"),
        ("A100", "a100-40gb"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA RTX A6000", "rtxa6000"),
        ("NVIDIA L40", None),
        ("NVIDIA GeForce RTX 4090 Laptop GPU", None),
    ],
)
def test_cards_by_their_names(name, expected):
    assert getattr(cards.recognise(name), "name", None) == expected


@pytest.mark.slow
def test_7b_on_a_t4_is_qlora_in_float16():
    (plan,) = diagnosed(arguments := shape(), "--gpu t4")["plans"]
    assert {"--load_in_4bit", "--fp16"} <= {*shlex.split(plan["command"])} and "QLoRA" in plan["tradeoff"]
    again = diagnosed(shlex.split(plan["command"]), "--gpu t4")
    assert again["memory"]["peak_gib"] == pytest.approx(plan["peak_gib"]) and plan["peak_gib"] < 13
    refused = diagnosed("train_single.py", arguments, "--bf16 --gpu t4", code=1)
    assert {"precision-unsupported", "memory"} <= {finding["id"] for finding in refused["findings"]}


@pytest.mark.slow
def test_7b_on_an_rtx_4090_is_an_adapter_or_low_memory():
    first, second, third = (plan.job.opts for plan in planned(shape(), "rtx4090"))
    assert (
        first.lora_rank and first.bf16 and not first.load_in_4bit and second.low_memory and third.load_in_4bit
    )


@pytest.mark.slow
def test_7b_on_eight_a100s_is_full_tuning_and_every_plan_passes():
    report = diagnosed(shape(), "--gradient_accumulation_steps 4 --gpu a100-80gb --gpus 8")
    assert "--lora_rank" not in report["plans"][0]["command"] and len(report["plans"]) == 3
    for plan in report["plans"]:
        shown = run("diagnose.py", shlex.split(plan["command"]), "--gpu a100-80gb --gpus 8")
        shown.expect(0, "of 256 sequences", "ready to train")
        assert "[memory]" not in shown.text


ONE_BILLION = {"hidden_size": 2048, "num_hidden_layers": 16, "intermediate_size": 8192}


@pytest.mark.slow
def test_a_typed_batch_size_is_that_of_each_card():
    arguments = [*shape(**ONE_BILLION), "--per_device_train_batch_size=4", "--max_steps=10"]
    best = planned(arguments, "a100", 8)[0].job
    assert (best.opts.script, best.opts.per_device_train_batch_size, best.global_batch) == (
        "train_fsdp.py",
        4,
        32,
    )


@pytest.mark.slow
@pytest.mark.parametrize(("epochs", "expected"), [(100, 128), (3, 8)])
def test_with_no_batch_size_a_plan_chooses_one_that_the_data_allows(epochs, expected):
    arguments = shape(**ONE_BILLION), f"--block_size 128 --num_train_epochs {epochs} --gpu a100 --gpus 2"
    run("diagnose.py", *arguments).expect(0, f"Plan 1 has {expected} sequences in a step, chosen")


def test_with_no_gpu_the_time_is_that_of_this_machine(zoo, pairs):
    short, long = (diagnosed(basics(zoo["llama"], pairs), f"--max_steps {n}")["hours"] for n in (10, 10**6))
    assert 0 < 1000 * short < long


@pytest.mark.slow
def test_tensor_parallelism_over_slow_links_is_the_last_resort(monkeypatch):
    arguments = shape(num_hidden_layers=3), "--per_device_train_batch_size 1 --optim adafactor"
    job, card = make_job(*arguments), cards.named("rtx3090")

    def scripts(card):
        return {plan.job.opts.script for plan in plans.plans(job, plans.machine_with(card, 2))}

    monkeypatch.setattr(plans.layouts, "ALL", [plans.layouts.ONE_DEVICE, plans.layouts.TENSOR_PARALLEL])
    assert "train_tp.py" in scripts(card._replace(link=4500)) - scripts(card)
    monkeypatch.setattr(plans.layouts, "ALL", [plans.layouts.TENSOR_PARALLEL])
    assert scripts(card) == {"train_tp.py"}


@pytest.mark.slow
def test_when_nothing_fits_it_says_what_would():
    sizes = {
        "hidden_size": 8192,
        "num_attention_heads": 64,
        "intermediate_size": 28672,
        "num_hidden_layers": 40,
    }
    report = diagnosed(shape(**sizes), "--gpu t4", code=1)
    assert report["plans"] == [] and "this would: --gpu " in report["findings"][0]["fix"]


@pytest.mark.slow
def test_the_hours_are_the_flops_of_the_real_tokens():
    (plan,) = planned([*shape(), "--low_memory"], "h100")
    job, card = plan.job, cards.named("h100")
    assert speed.tokens(job) == 3 * len(job.train.cache.ids)
    assert sum(speed.work(job)) == pytest.approx(6 * job.parameters, rel=0.03)
    assert 0.25 < speed.mfu(job, card, plan.hours) < 0.36, "the most that a traced --low_memory step reaches"


@pytest.mark.slow
def test_the_plans_of_a_tiny_model_run(pairs):
    tiny.save(Path("model"), tiny.make_model("llama", hidden_size=64))
    arguments = basics("model", pairs), "--max_steps 2 --overwrite_output_dir"
    on_two = plans.plans(
        make_job(*arguments), plans.machine_with(cards.named("h100")._replace(teraflops=1e-6), 2)
    )
    commands = [plan["command"] for plan in diagnosed(*arguments, "--gpu rtx4090")["plans"]]
    assert len(commands) == len(on_two) == 3 and all(plan.job.devices == 2 for plan in on_two)
    for command in commands + [plan.job.opts.command() for plan in on_two]:
        _, script, *flags = shlex.split(command)
        train(flags, script=script, ranks=2 if "--nproc_per_node=2" in flags else None).expect(
            0, "of 16 sequences"
        )
        assert list(metrics()) == [1, 2] and load("out")


@pytest.mark.slow
def test_with_no_gpu_flag_the_plans_are_for_the_cards_here(zoo, pairs, usable):
    import diagnose

    usable(name="Tesla T4", capability=(7, 5), gib=15)
    result = diagnose.diagnose(make_job(shape()).opts, None, cards=diagnose.Cards(None, None))
    assert result.has_failed and result.plans[0].job.opts.load_in_4bit and result.plans[0].job.opts.fp16


def on_an_h100():
    from surefit.base import machine
    from surefit.planning import speed

    class Torch:
        class cuda:
            is_available = lambda: True  # noqa: E731

    h100 = machine.Gpu(0, "NVIDIA H100 80GB HBM3", 80 << 30, 0, (9, 0), None, {})
    speed.torch = Torch
    speed.devices.own_gpus = lambda job: [h100]


def test_a_run_logs_its_mfu(zoo, pairs):
    train(arguments := basics(zoo["llama"], pairs), "--max_steps 1", prelude=on_an_h100).expect(0, "(MFU ")
    flops = sum(speed.work(make_job(arguments))) * metrics(key="tokens_per_second")[1]
    assert metrics(key="mfu")[1] == pytest.approx(flops / 67e12)


@pytest.fixture
def job_on_unequal_cards(monkeypatch):
    job = make_job(shape(num_hidden_layers=8), "--block_size 512")
    large = machine.Gpu(0, "NVIDIA GeForce RTX 4090", 24 << 30, 0, (8, 9), None, {})
    small = machine.Gpu(1, "Tesla T4", 15 << 30, 0, (7, 5), None, {})
    monkeypatch.setattr(machine, "gpus", lambda: [large, small])
    return job


def test_plans_for_unequal_cards_fit_the_smallest(job_on_unequal_cards):
    result = Diagnosis(job=job_on_unequal_cards)
    result.plan(None, None)
    assert result.plans
    for plan in result.plans:
        assert plan.peak < 15 << 30 and not plan.job.opts.bf16


def test_a_fix_does_not_count_on_a_smaller_card(job_on_unequal_cards):
    fix = plans.fix(job_on_unequal_cards)
    assert "train_single.py" in fix and "nproc_per_node" not in fix


def test_an_unknown_card_lists_the_known_ones(zoo, pairs):
    run("diagnose.py", basics(zoo["llama"], pairs), "--gpu gtx480").expect(2, "rtx4090", "--gpu_memory")


def test_repeated_findings_become_one_and_the_output_ends_with_the_next_step(zoo):
    Path("data").mkdir()
    turns = [{"role": role, "content": text} for text in tiny.sentences(4) for role in ("user", "assistant")]
    for number in range(30):
        cell = json.dumps(
            turns[: 6 + 2 * (number % 2)] + [{"role": "assistant", "content": str(number)}]
        ).replace('"', '""')
        Path(f"data/{number}.csv").write_text(f'A title\nmessages,id\n"{cell}",1\n')
    shown = (
        run("diagnose.py", basics(zoo["llama"], "data")).expect(0, "and 29 more like it", "more turns").stdout
    )
    assert len(shown.splitlines()) < 30 and "python train_single.py --model" in shown.splitlines()[-1]
    errors = [Finding("labels", "error", f"line {number}") for number in (1, 2)]
    assert without_repeats(errors) == errors


def test_sixteen_bits_that_cost_a_model_its_loss_are_a_warning(zoo, pairs):
    model = load(zoo["trained"])
    healthy = basics(
        zoo["trained"], tiny.write_rows(Path("rows.jsonl"), [{"text": t} for t in tiny.sentences(20)])
    )
    assert "precision-loss" not in run("diagnose.py", healthy, "--bf16").expect(0).text
    model.gpt_neox.embed_in.weight.data += 300  # each norm takes it away again, if it is added exactly
    tiny.save(Path("model"), model)
    for script in ("diagnose.py", "train_single.py"):
        result = run(
            script,
            basics("model", "rows.jsonl"),
            "--low_memory --max_steps 1 --ignore_check tokenizer-mismatch",
        )
        result.expect(0, "warning [precision-loss]", "in float32")


@pytest.mark.slow
@pytest.mark.parametrize("script", ["train_single.py", "train_fsdp.py"])
def test_the_fix_is_the_best_plan(script):
    report = diagnosed(script, shape(), "--gpu rtx4090 --gpus 2", code=1)
    (finding,) = (each for each in report["findings"] if each["id"] == "memory")
    assert finding["fix"].endswith(report["plans"][0]["command"]) and "LoRA" in finding["fix"]
    assert "the largest part is the " in finding["message"]


@pytest.mark.slow
def test_a_plan_that_offloads_names_its_host_memory():
    arguments = shape(**ONE_BILLION), "--optim adamw_torch --fp16 --gpu t4"
    offloading = diagnosed(*arguments)["plans"][-1]
    assert "offload" in offloading["command"] and "GiB on the host" in offloading["tradeoff"]


@pytest.mark.slow
def test_generating_is_named_when_it_takes_the_memory():
    flags = (
        "--lora_rank 16 --fp16 --gradient_checkpointing --per_device_train_batch_size 1 --sample_prompt the"
    )
    report = diagnosed("train_fsdp.py", shape(), flags, "--gpu t4 --gpus 2", code=1)
    (finding,) = (each for each in report["findings"] if each["id"] == "memory")
    assert "--sample_prompt adds" in finding["message"] and "LoRA" in report["plans"][0]["tradeoff"]


def test_a_model_that_cannot_be_traced_has_no_estimate_and_is_not_refused(pairs):
    model = architectures.make_model(architectures.default_config("jetmoe"))  # it reads its router's counts
    tiny.save(Path("model"), model)
    arguments = basics("model", pairs), "--max_steps 1 --block_size 128 --ignore_check tokenizer-mismatch"
    arguments += ("--ignore_check context-length",)
    report = diagnosed(*arguments, "--gpu_memory 0.001")
    assert report["memory"]["peak_gib"] is None
    assert any(skip["id"] == "memory" and "cannot be traced" in skip["reason"] for skip in report["skipped"])
    assert "Traceback" not in train(*arguments).expect(0, "there is no estimate").text


def test_a_model_that_cannot_be_traced_is_still_told_that_the_host_is_too_small(pairs, monkeypatch):
    tiny.save(Path("model"), architectures.make_model(architectures.default_config("jetmoe")))
    job = make_job(basics("model", pairs), "--block_size 128")
    monkeypatch.setattr(job.rules, "host_bytes", lambda *_: 2 * machine.host_memory())
    (finding,) = checks.before_loading(job, only=["host-memory"]).findings
    assert finding.severity == "error" and "without offload" in finding.fix


def test_the_flops_count_the_heads_own_size_and_the_window():
    def attention(**sizes):
        arguments = shape(num_hidden_layers=2), "--block_size 1024"
        AutoConfig.for_model("mistral", num_hidden_layers=2, eos_token_id=0, **sizes).save_pretrained("shape")
        return speed.step(make_job(*arguments), cards.named("h100")).attention

    whole = attention(sliding_window=None)
    assert attention(sliding_window=None, head_dim=256) == pytest.approx(2 * whole)
    assert attention(sliding_window=64) == pytest.approx(whole / 8, rel=0.05)


def fixed(arguments, gib, script="train_single.py", devices=1):
    """The job of the command that the `memory` check prints, and that of the user's own."""
    job = make_job(*arguments, script=script, devices=devices)
    job.gpu_memory = gib
    (finding,) = checks.before_loading(job, ["memory"]).findings
    script, *flags = shlex.split(finding.fix.partition("): python ")[2])
    ranks = [int(flag.partition("=")[2]) for flag in flags if flag.startswith("--nproc_per_node")]
    return make_job(flags, script=script, devices=ranks[0] if ranks else devices), job


@pytest.mark.parametrize(
    ("script", "flags", "devices", "gib"),
    [
        ("train_single.py", "--block_size 128 --max_steps 900", 1, 15),
        ("train_tp.py", "--nproc_per_node 4 --per_device_train_batch_size 6", 4, 8),
        ("train_pp.py", "--nproc_per_node 4 --per_device_train_batch_size 2", 4, 6),
    ],
)
def test_the_fix_keeps_the_batch(script, flags, devices, gib):
    after, before = fixed([shape(**ONE_BILLION), flags], gib, script, devices)
    assert after.global_batch == before.global_batch


def test_the_fix_keeps_the_values_of_a_deepspeed_config():
    optimizer = {"type": "AdamW", "params": {"lr": 3e-6, "weight_decay": 0.1}}
    config = {"zero_optimization": {"stage": 1}, "optimizer": optimizer, "gradient_clipping": 0.3}
    Path("ds.json").write_text(json.dumps(config | {"train_micro_batch_size_per_gpu": 32}))
    arguments = shape(**ONE_BILLION), "--nproc_per_node 2 --deepspeed ds.json"
    after, _ = fixed(arguments, 14, "train_deepspeed.py", 2)
    kept = after.opts.learning_rate, after.opts.weight_decay, after.opts.max_grad_norm, after.global_batch
    assert kept == (3e-6, 0.1, 0.3, 64)


def test_the_fix_of_a_run_on_two_machines_keeps_its_script_and_ranks(monkeypatch):
    monkeypatch.setattr(cluster, "local_size", lambda: 2)
    after, before = fixed([shape(**ONE_BILLION)], 10, "train_fsdp.py", 4)
    assert (after.opts.script, after.opts.nproc_per_node) == ("train_fsdp.py", None)
    assert after.global_batch == before.global_batch


def test_the_fix_offloads_the_activations_of_low_memory():
    arguments = shape(**ONE_BILLION), "--low_memory --block_size 4096 --per_device_train_batch_size 8"
    peak = planner.estimate(make_job(*arguments), accelerator=True).peak / 2**30
    assert fixed(arguments, peak * 1.02)[0].opts.activation_offloading


def test_the_fix_of_a_run_that_resumes_resumes_it(zoo, pairs):
    arguments = basics(zoo["llama"], pairs), "--save_steps 2 --lr_scheduler_type constant"
    train(*arguments, "--max_steps 2")
    peak = planner.estimate(make_job(*arguments), accelerator=True).peak / 2**30
    after, _ = fixed([*arguments, "--max_steps 3"], 0.8 * peak)
    train(shlex.split(after.opts.command())[2:]).expect(0, "after step 2")
