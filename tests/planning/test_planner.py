"""The planner's estimate against the live tensors of real runs."""

import re
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import tiny
import torch
from running import ROOT, basics, batch, command, make_job, task_job, train
from torch.utils._python_dispatch import _disable_current_modes

from benchmarks import live_tensors
from surefit.kernels import recomputing
from surefit.planning import planner, sizing

pytestmark = pytest.mark.slow
# Activations dominate the first, and parameters the second.
LONG, SHORT = "--block_size 256 " + batch(4), "--block_size 32 " + batch(1)
ROW = "--block_size 2048 --max_steps 2 --ignore_check context-length " + batch(1)
QLORA = "--lora_rank 32 --load_in_4bit --optim adamw_8bit"


def zero(name):
    return f"--deepspeed {ROOT}/ds_configs/{name}.json"


CASES = {  # each differs from all the others in what its name says
    "activations": ("gpt_neox", "train_single.py", LONG),
    "dropout": ("gpt2", "train_single.py", f"{LONG} --dropout 0.1"),
    "accumulation": ("gpt2", "train_single.py", f"{SHORT} --optim adafactor --gradient_accumulation_steps 2"),
    "checkpointing": ("gptj", "train_single.py", f"{LONG} --gradient_checkpointing"),
    "filled micro-batches": ("llama", "train_single.py", f"{LONG} --bf16 --micro_batch_tokens 256"),
    "low memory": ("gpt_neox", "train_single.py", f"{SHORT} --low_memory"),
    "LoRA with dropout": ("llama", "train_single.py", f"{LONG} --lora_rank 8 --lora_dropout 0.1"),
    "saved modules": (
        "llama",
        "train_single.py",
        f"{SHORT} --lora_rank 8 --lora_modules_to_save embed_tokens lm_head",
    ),
    "offloaded QLoRA": (
        "llama",
        "train_single.py",
        f"{ROW} {QLORA} --bf16 --torch_dtype bfloat16 --activation_offloading",
    ),
    "experts": ("mixtral", "train_single.py", LONG),
    "recurrent layers": ("qwen3_5_text", "train_single.py", LONG),
    "tensor parallel": ("gpt_neox", "train_tp.py", f"{LONG} --bf16"),
    "pipeline": ("llama", "train_pp.py", f"{LONG} --gradient_accumulation_steps 3"),
    "FSDP": ("llama", "train_fsdp.py", SHORT),
    "FSDP with activations": ("gpt_neox", "train_fsdp.py", f"{LONG} --bf16 --gradient_accumulation_steps 2"),
    "FSDP, kept gathered": ("gpt_neox", "train_fsdp.py", f"{SHORT} --fsdp shard_grad_op --optim adafactor"),
    "FSDP with LoRA": ("llama", "train_fsdp.py", f"{SHORT} --lora_rank 8 --gradient_checkpointing"),
    "replicas": ("llama", "train_fsdp.py", f"{SHORT} --fsdp no_shard"),
    "ZeRO-1": (
        "llama",
        "train_deepspeed.py",
        f"{SHORT} {zero('zero1')} --bf16 --gradient_accumulation_steps 2",
    ),
    "ZeRO-2 with offload": ("gpt2", "train_deepspeed.py", f"{SHORT} {zero('zero2_offload')}"),
    "ZeRO-3": (
        "llama",
        "train_deepspeed.py",
        f"{SHORT} {zero('zero3')} --bf16 --gradient_accumulation_steps 2",
    ),
}


class FusedNorm(torch.autograd.Function):
    """As a GPU's kernel, it keeps only its inputs, and has no temporaries that could be counted."""

    @staticmethod
    def forward(ctx, x, shape, weight, eps):
        ctx.save_for_backward(x, weight)
        ctx.norm = lambda x, weight: torch.rms_norm(x, shape, weight, eps)
        with _disable_current_modes():
            output = ctx.norm(x, weight)
        return output.clone()

    @staticmethod
    def backward(ctx, grad):
        inputs = ctx.saved_tensors
        with _disable_current_modes():
            of_x, of_weight = torch.autograd.functional.vjp(ctx.norm, inputs, grad)[1]
        return of_x.clone(), None, of_weight, None


def watch_with_a_host(as_a_gpu):
    """Host memory is apart from a device's. Here, NumPy's stands for it."""
    if as_a_gpu:
        torch.nn.functional.rms_norm = FusedNorm.apply
    recomputing.to_host = lambda tensor: (tensor.detach().float().numpy().copy(), tensor.dtype)
    recomputing.from_host = lambda stored, _: torch.tensor(stored[0], dtype=stored[1])
    recomputing.MLP_CHUNK = 256
    live_tensors.watch()


@pytest.mark.parametrize(("family", "script", "flags"), CASES.values(), ids=CASES)
def test_within_a_tenth_of_the_measured_peak(family, script, flags, monkeypatch):
    monkeypatch.setattr(recomputing, "MLP_CHUNK", 256)
    sizes = {"hidden_size": 128, "num_hidden_layers": 6, "vocab_size": 3001}
    modern = {"intermediate_size": 384, "head_dim": 32}
    sizes |= {
        "llama": {"intermediate_size": 384, "head_dim": 16},
        "gpt_neox": {"intermediate_size": 512},
        "mixtral": modern,
        "qwen3_5_text": modern
        | {"layer_types": ["linear_attention", "linear_attention", "full_attention"] * 2},
    }.get(family, {})
    Path("book.txt").write_text(" ".join(tiny.sentences(600)), "utf-8")
    arguments = (basics(tiny.save(Path("model"), tiny.make_model(family, **sizes)), "book.txt"), flags)
    arguments = ("--max_steps 3 --save_strategy no", *arguments)
    ranks = None if script == "train_single.py" else 2
    prelude = partial(watch_with_a_host, as_a_gpu="--activation_offloading" in flags)
    shown = train(*arguments, script=script, ranks=ranks, prelude=prelude).stdout
    measured = max(map(int, re.findall(r"live tensors (\d+)", shown)))
    job = make_job(*arguments, script=script, devices=ranks or 1)
    job.sizing = sizing.choose(job)
    estimate = planner.estimate(job, accelerator=job.opts.activation_offloading)
    print(
        f"estimated / measured: {estimate.peak / measured:.3f} "
        f"{family} {script} {flags} {measured} {estimate}"
    )
    assert estimate.peak == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize("task", ["dpo", "grpo", "distill"])
def test_a_task_is_within_a_tenth_too(task):
    sizes = {"hidden_size": 128, "num_hidden_layers": 6, "intermediate_size": 384, "head_dim": 16}
    model = tiny.save(Path("model"), tiny.make_model("llama", vocab_size=3001, **sizes))
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([f"<{i}>" for i in range(3001 - len(tokenizer))])
    tokenizer.save_pretrained(model)
    answers = ("".join(f"<{i + j}>" for j in range(120)) for i in range(16))
    rows = [{"prompt": "a", "completion": text, "chosen": text, "rejected": f"<0>{text}"} for text in answers]
    Path("reward.py").write_text("def first(completion_ids, **_): return [ids[0] for ids in completion_ids]")
    own = {
        "dpo": batch(4),
        "grpo": batch(8) + " --reward_funcs reward.py:first --max_completion_length 120",
        "distill": batch(8) + f" --teacher_model_name_or_path {model} --lmbda 0",
    }[task]
    arguments = basics(model, tiny.write_rows(Path("rows.jsonl"), rows)), own
    arguments += (
        "--max_steps 3 --save_strategy no --template raw --ignore_check pairs --ignore_check rewards",
    )
    shown = train(*arguments, script=f"train_{task}.py", prelude=live_tensors.watch).stdout
    measured = max(map(int, re.findall(r"live tensors (\d+)", shown)))
    job = task_job(import_module(f"train_{task}"), *arguments)
    job.sizing = sizing.choose(job)
    estimate = planner.estimate(job, accelerator=False)
    print(f"estimated / measured: {estimate.peak / measured:.3f} {measured} {estimate}")
    assert estimate.peak == pytest.approx(measured, rel=0.1)


def test_other_architectures_are_within_a_tenth():
    kinds = "t5 bart deepseek_v3 gpt_oss phi opt bloom mamba2 gpt_neo"
    command("python", ROOT / "benchmarks/estimates.py", kinds, "--jobs 1").expect(
        0, "9 of 9 types are within"
    )
