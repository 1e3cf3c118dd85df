"""Adapters: each setting against peft, their folders, and going on from anyone's."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import tiny
import torch
from running import FIVE_STEPS, ROOT, assert_same_weights, basics, batch, load, make_job, metrics, run, train
from safetensors.torch import load_file, save_file
from with_peft import ZERO, assert_all_agree, assert_equals_peft, logits

from surefit import models
from surefit.architectures import adapters
from surefit.base.errors import UserError
from surefit.diagnosis import reference

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # peft's, on ties and GPT-2's layout
slow = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "flags"),
    [
        ("gpt2", "--lora_rank 4 --gradient_checkpointing"),
        ("gpt_neox", "--lora_rank 4 --lora_alpha 3 --use_rslora --lora_dropout 0.3"),
        ("llama", "--use_peft --lora_r 4"),
        ("llama", "--lora_rank 4 --lora_target_modules q_proj down_proj --lora_modules_to_save norm mlp"),
        ("llama", "--lora_rank 4 --lora_modules_to_save embed_tokens lm_head"),
        ("mixtral", "--lora_rank 2"),
        pytest.param("gpt2", "--lora_rank 4 --lora_modules_to_save wte", marks=slow),
        pytest.param("gptj", "--lora_rank 4 --lora_target_modules wte,lm_head,v_proj", marks=slow),
        pytest.param("gemma2", "--lora_rank 4 --gradient_checkpointing", marks=slow),
    ],
)
def test_each_setting_trains_as_peft_does(zoo, pairs, kind, flags):
    arguments = basics(zoo[kind], pairs), FIVE_STEPS, batch(1), flags
    shown = train(*arguments).stdout
    assert_same_weights(load("out"), assert_equals_peft(arguments).model)
    assert_all_agree(zoo[kind])
    adapted = peft.PeftModel.from_pretrained(load(zoo[kind]), "out/adapter", is_trainable=True)
    assert f"{adapted.get_nb_trainable_parameters()[0]:,} trainable parameters" in shown


@pytest.mark.parametrize(
    ("kind", "flags", "changed"),
    [
        ("llama", "--lora_target_modules all-linear lm_head", "lm_head.weight"),
        ("gpt_oss", "--lora_dropout 0.1 --bf16", "model.layers.0.mlp.experts.down_proj"),
        pytest.param("mamba", "", "backbone.layers.0.mixer.in_proj.weight", marks=slow),
        pytest.param(
            "mixtral", "--lora_target_modules w1 w3", "model.layers.1.mlp.experts.gate_up_proj", marks=slow
        ),
        pytest.param("gemma3", "--lora_modules_to_save lm_head", "lm_head.weight", marks=slow),
    ],
)
def test_tied_heads_experts_and_mamba(zoo, pairs, kind, flags, changed):
    train(basics(zoo[kind], pairs), FIVE_STEPS, "--lora_rank 2", flags)
    assert_all_agree(zoo[kind])
    before, after = load(zoo[kind]), load("out")
    assert not torch.equal(before.get_parameter(changed), after.get_parameter(changed))
    assert torch.equal(before.get_input_embeddings().weight, after.get_input_embeddings().weight)


@slow
@pytest.mark.parametrize(
    ("kind", "stage", "flags"),
    [
        ("llama", 3, "--lora_alpha 3 --lora_target_modules q_proj --lora_modules_to_save embed_tokens norm"),
        ("llama", 2, "--lora_target_modules v_proj lm_head"),
        ("mixtral", 3, ""),
    ],
)
def test_under_zero(zoo, pairs, kind, stage, flags):
    own = FIVE_STEPS, "--lora_rank 2", flags
    train(basics(zoo[kind], pairs, "one"), *own, batch(4))
    train(basics(zoo[kind], pairs), *own, batch(2), f"--deepspeed {ROOT}/ds_configs/zero{stage}.json", **ZERO)
    reference.assert_same_outcome(reference.outcome_of("out"), reference.outcome_of("one"), reference.FLOAT32)
    assert_all_agree(zoo[kind])
    train(basics("out/adapter", pairs, "on"), "--max_steps 1", batch(2), **ZERO)
    train(basics("out", pairs, "merged"), "--max_steps 1", batch(4))
    assert metrics("on") == pytest.approx(metrics("merged"), abs=1e-5)


@pytest.mark.parametrize(
    ("flags", "told"),
    [
        ("--lora_rank 2 --lora_target_modules q_proj query", "query matches nothing.*k_proj.*down_proj"),
        ("--lora_rank 2 --lora_modules_to_save head", "head matches nothing.*norm.*lm_head"),
        ("--lora_rank 2 --lora_modules_to_save .*norm", "matches nothing"),
        ("--lora_rank 2 --lora_target_modules (q", "regular expression"),
        ("--lora_rank 2 --lora_target_modules mlp", "peft cannot add"),
        ("--lora_r 8", "--lora_r needs an adapter\n.*--use_peft"),
        ("--load_in_4bit", "needs an adapter"),
        ("--base_model other", "is the base of an adapter"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_the_weights_load(zoo, pairs, flags, told):
    with pytest.raises(UserError, match=told):
        make_job(basics(zoo["llama"], pairs), flags)


def test_use_peft_false_turns_the_other_flags_off(zoo, pairs):
    opts = make_job(basics(zoo["llama"], pairs), "--use_peft false --lora_r 8 --lora_alpha 4").opts
    assert not opts.lora_rank and "--lora_r, --lora_alpha" in opts.notes[0]


def test_another_adapter_does_not_resume(zoo, pairs):
    own = basics(zoo["llama"], pairs), "--lora_rank 2 --max_steps 1"
    train(*own)
    train(*own, "--lora_alpha 4 --lora_target_modules all-linear").expect(0, "this run is finished")
    run("train_single.py", *own, "--max_steps 2 --lora_alpha 8").expect(1, "is now 2 with --lora_alpha=8")


def anyone_s(base, resize=None, **settings):
    model = load(base)
    if resize:
        model.resize_token_embeddings(resize)
    torch.manual_seed(0)
    adapted = peft.get_peft_model(
        model, peft.LoraConfig(r=3, lora_alpha=5, task_type="CAUSAL_LM", **settings)
    )
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.data += 0.02 * torch.randn_like(parameter)
    adapted.save_pretrained("theirs", save_embedding_layers=bool(resize))
    return adapted


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"target_modules": r".*\.1\..*_proj", "rank_pattern": {"q_proj": 5}, "bias": "all"}),
        ("gpt2", {"use_dora": True}),
        pytest.param("llama", {"modules_to_save": ["lm_head", "norm"], "use_dora": True}, marks=slow),
        pytest.param("llama", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, marks=slow),
    ],
)
def test_anyone_s_adapter_goes_on_training(zoo, pairs, kind, settings):
    anyone_s(zoo[kind], **settings)
    arguments = basics("theirs", pairs), FIVE_STEPS, batch(2)
    train(*arguments)
    assert_same_weights(load("out"), assert_equals_peft(arguments).model)
    assert_all_agree(zoo[kind])


def test_an_adapter_with_added_tokens(zoo, pairs):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_tokens([f"<{number}>" for number in range(40)] + ["keeper"])
    assert len(tokenizer) > load(zoo["gpt_neox"]).config.vocab_size
    theirs = anyone_s(zoo["gpt_neox"], len(tokenizer))
    tokenizer.save_pretrained("theirs")
    arguments = basics("theirs", pairs), "--max_steps 1"
    train(*arguments)
    job = make_job(*arguments)
    first = reference.mean_loss(theirs, job.train.batch(job.sequences(1))).item()
    assert metrics()[1] == pytest.approx(first, abs=1e-5)
    reopened = models.load_for_generation("out/adapter", None, False)
    torch.testing.assert_close(logits(reopened), logits(load("out")), atol=1e-5, rtol=0)
    found = json.loads(run("diagnose.py", basics("theirs", pairs, "other"), "--json").expect(0).stdout)
    assert found["first_loss"] == pytest.approx(first, abs=1e-4)


def test_an_adapter_s_base_is_found_or_asked_for(zoo, pairs):
    anyone_s(shutil.copytree(zoo["llama"], "was_here"))
    generate = "generate.py", "--model_name_or_path theirs --prompt the --max_new_tokens 6"
    expected = run(*generate).expect(0).stdout
    Path("was_here").rename("is_here")
    run(*generate).expect(1, "was_here, which cannot be found", "--base_model")
    assert run(*generate, "--base_model is_here").stdout == expected
    assert make_job(basics("theirs", pairs), "--base_model is_here --use_peft").opts.lora_rank == 3
    for flags, script, told in [
        ("--lora_rank 8", "train_single.py", "settings of its own"),
        ("--lora_target_modules k_proj", "train_single.py", "settings of its own"),
        ("", "train_pp.py", "train_pp.py cannot train"),
    ]:
        with pytest.raises(UserError, match=told):
            make_job(basics("theirs", pairs), "--base_model is_here", flags, script=script)

    tiny.save(Path("wider"), tiny.make_model("llama", hidden_size=64))
    run(*generate, "--base_model wider").expect(1, "does not fit its base", "size mismatch")
    tensors = load_file("theirs/adapter_model.safetensors")
    renamed = {name.replace(".layers.", ".blocks."): tensor for name, tensor in tensors.items()}
    save_file(renamed, "theirs/adapter_model.safetensors")
    run("train_single.py", basics("theirs", pairs), "--base_model is_here").expect(1, "it lacks")


def test_generate_takes_other_kinds_of_adapter(zoo, pairs):
    config = peft.IA3Config(task_type="CAUSAL_LM", init_ia3_weights=False)
    theirs = peft.get_peft_model(load(zoo["llama"]), config)
    theirs.save_pretrained("theirs")
    torch.testing.assert_close(logits(models.load_for_generation("theirs", None, False)), logits(theirs))
    with pytest.raises(UserError, match="only LoRA"):
        make_job(basics("theirs", pairs))


def test_the_adapter_alone_and_merged_afterwards(zoo, pairs):
    own = basics(zoo["llama"], pairs), FIVE_STEPS, "--lora_rank 4 --learning_rate 1e-2"
    train(*own, "--merge_adapter false")
    assert not list(Path("out").glob("model*")) and not Path("out/config.json").exists()
    alone = logits(peft.PeftModel.from_pretrained(load(zoo["llama"]), "out"))
    generate = "--prompt the --max_new_tokens 8 --model_name_or_path"
    answers = {run("generate.py", generate, name).expect(0).stdout for name in ("out", "out/checkpoint-5")}
    assert "tokens/s" not in train(*own).stdout and not Path("out/adapter_config.json").exists()
    torch.testing.assert_close(logits(load("out")), alone, atol=1e-5, rtol=0)
    assert answers == {run("generate.py", generate, "out").stdout}
    run("train_single.py", basics("out/adapter", pairs), "--overwrite_output_dir").expect(
        1, "would overwrite"
    )


def test_a_sixteen_bit_base_stays_so_on_a_gpu(pairs, usable):
    base = tiny.save(Path("model"), tiny.make_model("llama").bfloat16())

    def frozen(flags):
        return models.weight_dtype(make_job(basics(base, pairs), "--lora_rank 2", flags))

    assert frozen("--bf16") == torch.float32
    usable()
    dtypes = [frozen(flags) for flags in ("--bf16", "--fp16", "", "--bf16 --torch_dtype float32")]
    assert dtypes == [torch.bfloat16, torch.float16, torch.float32, torch.float32]
    assert make_job(basics(base, pairs), "--lora_rank 2 --bf16").export_dtype == "float32"


@slow
def test_the_merge_is_into_the_weights_as_they_were_before_rounding(zoo, pairs):
    train(basics(zoo["llama"], pairs), FIVE_STEPS, batch(2), "--lora_rank 2 --bf16", **ZERO)
    assert_all_agree(zoo["llama"])


def test_a_trained_module_that_the_model_lacks_is_not_dropped(zoo):
    anyone_s(zoo["gpt_neox"], modules_to_save=["lm_head"])
    tensors, config = load_file("theirs/adapter_model.safetensors"), Path("theirs/adapter_config.json")
    save_file(
        {name.replace("lm_head", "out"): t for name, t in tensors.items()}, "theirs/adapter_model.safetensors"
    )
    config.write_text(config.read_text().replace("lm_head", "out"))
    with pytest.raises(UserError, match="the model has no .*out.weight"):
        models.load_for_generation("theirs", None, False)


def test_variants_that_need_the_whole_base(zoo, pairs):
    anyone_s(zoo["llama"], init_lora_weights="olora")
    with pytest.raises(UserError, match="drop --load_in_4bit"):
        make_job(basics("theirs", pairs), "--load_in_4bit")
    with pytest.raises(UserError, match="zero2.json"):
        make_job(basics("theirs", pairs), script="train_deepspeed.py")


def test_an_adapter_of_release_0_1_has_its_template_beside_it(zoo, pairs):
    train(basics(zoo["llama"], pairs), "--lora_rank 2 --max_steps 1 --template koalpaca")
    for path in Path("out/adapter").glob("[!a]*"):
        path.unlink()
    assert "답변" in adapters.load_tokenizer("out/adapter", False).chat_template


def test_the_documented_merge(zoo):
    theirs = anyone_s(shutil.copytree(zoo["llama"], "its-base"), target_modules=["q_proj", "lm_head"])
    Path("theirs").rename("their-adapter")
    exec((ROOT / "docs/generating.md").read_text().split("```python\n")[2].partition("```")[0], {})
    torch.testing.assert_close(logits(load("merged")), logits(theirs), atol=1e-5, rtol=0)
