"""A 4-bit base and the 8-bit optimizer, through the real bitsandbytes."""

import weakref
from pathlib import Path

import bitsandbytes
import pytest
import tiny
import torch
from running import FIVE_STEPS, ROOT, assert_same_weights, basics, batch, load, make_job, metrics, run, train
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from with_peft import ZERO, assert_all_agree, assert_equals_peft, logits

from surefit import models
from surefit.diagnosis import reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
QLORA = "--lora_rank 4 --load_in_4bit"
slow = pytest.mark.slow


def wide(kind):
    """Large enough for 8-bit moments, which small tensors do not get."""
    return tiny.save(Path("model"), tiny.make_model(kind, hidden_size=128))


def as_on_a_cpu_that_repacks():
    bitsandbytes.nn.modules.has_avx512bf16 = lambda: True


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("llama", "--lora_rank 32 --optim paged_adamw_8bit --gradient_checkpointing"),
        ("gpt2", "--use_bnb_nested_quant"),
    ],
)
def test_qlora_equals_peft_after_an_evaluation_and_merges_into_the_original(pairs, kind, flags):
    arguments = basics(wide(kind), pairs), FIVE_STEPS, batch(1), QLORA, flags, "--validation_file", pairs
    train(*arguments, prelude=as_on_a_cpu_that_repacks).expect(0, "held in 4 bits")
    assert_equals_peft(arguments)
    assert_all_agree("model")
    assert "quantization" not in Path("out/config.json").read_text()
    run(
        "generate.py", "--model_name_or_path out/adapter --load_in_4bit --prompt a --max_new_tokens 2"
    ).expect(0)


def test_no_more_than_one_matrix_waits_to_be_quantized(pairs, monkeypatch):
    job, waiting = make_job(basics(wide("llama"), pairs), QLORA, "--lora_modules_to_save o_proj"), []
    quantize = bitsandbytes.functional.quantize_4bit

    def counting(weight, *arguments, **settings):
        waiting.append(weakref.ref(weight.untyped_storage()))
        assert sum(each() is not None for each in waiting) <= 2
        return quantize(weight, *arguments, **settings)

    monkeypatch.setattr(bitsandbytes.functional, "quantize_4bit", counting)
    model = models.load_model(job, torch.device("cpu"))
    assert len(waiting) == 6 * len(model.model.layers)
    assert model.model.layers[0].self_attn.o_proj.weight.requires_grad


def prequantized(kind, bits):
    settings = BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    model = AutoModelForCausalLM.from_pretrained(wide(kind), quantization_config=settings, device_map="cpu")
    return tiny.save(Path("packed"), model)


@pytest.mark.parametrize("kind", ["llama", pytest.param("gpt2", marks=slow)])
def test_a_base_that_is_in_four_bits_already(pairs, kind):
    packed = prequantized(kind, 4)
    train(basics(packed, pairs), FIVE_STEPS, "--lora_rank 4").expect(0, "stays in 4 bits")
    train(basics("model", pairs, "at_load"), FIVE_STEPS, QLORA)
    assert metrics() == metrics("at_load")
    adapted = models.load_for_generation("out/adapter", None, False)
    for layer in adapted.modules():
        layer.support_avx512bf16_for_cpu = False
    torch.testing.assert_close(logits(load("out")), logits(adapted), atol=1e-4, rtol=0)


@pytest.mark.parametrize("bits", [8, pytest.param(4, marks=slow)])
def test_a_quantized_base_is_dequantized_for_full_tuning(pairs, bits):
    train(basics(prequantized("llama", bits), pairs), "--max_steps 1 --learning_rate 1e-7").expect(
        0, "dequantized"
    )
    assert assert_same_weights(load("out"), load("model"), 0.1 if bits == 4 else 5e-3) > 1e-5


def test_mamba_generates_in_four_bits():
    model = models.load_for_generation(str(wide("mamba")), None, False, load_in_4bit=True)
    assert logits(model).isfinite().all()


@slow
@pytest.mark.parametrize(
    ("flags", "stage", "tolerance"),
    [("--lora_rank 32 --optim adamw_8bit", 0, reference.FLOAT32), ("--bf16", 2, reference.SIXTEEN_BIT)],
)
def test_on_data_parallel_ranks(pairs, flags, stage, tolerance):
    own = FIVE_STEPS, QLORA, flags
    train(basics(wide("llama"), pairs, "one"), *own, batch(4))
    train(basics("model", pairs), *own, batch(2), **ZERO).expect(0, f"ZeRO-{stage}")
    reference.assert_same_outcome(reference.outcome_of("out"), reference.outcome_of("one"), tolerance)
    assert_all_agree("model")
    refused = run(
        "diagnose.py",
        "train_deepspeed.py",
        basics("model", pairs),
        *own,
        "--deepspeed",
        ROOT / "ds_configs/zero3.json",
    )
    refused.expect(1, f"zero{stage}.json")


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        ("train_single.py", ""),
        pytest.param("train_single.py", f"{QLORA} --lora_rank 32 --lora_dropout 0.1 --fp16", marks=slow),
        pytest.param("train_pp.py", batch(2, 2), marks=slow),
        pytest.param("train_deepspeed.py", "--bf16", marks=slow),
    ],
)
def test_eight_bit_adamw_resumes_exactly(pairs, script, flags):
    own = FIVE_STEPS, "--optim adamw_8bit --save_steps 2", flags
    settings = {"script": script, "ranks": None if script == "train_single.py" else 2}
    train(basics(wide("llama"), pairs, "whole"), *own, **settings)
    train(basics("model", pairs), *own, "--resume_from_checkpoint whole/checkpoint-2", **settings)
    assert metrics() == {step: loss for step, loss in metrics("whole").items() if step > 2}
    assert_same_weights(load("out"), load("whole"), 0)
    moments = {}
    for path in Path("whole/checkpoint-2").glob("optimizer*.safetensors"):
        moments |= {name: tensor.dtype for name, tensor in load_file(path).items() if name.endswith("state1")}
    assert torch.uint8 in moments.values()
    assert all(dtype == torch.float32 for name, dtype in moments.items() if "embed" in name)
