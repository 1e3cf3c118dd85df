"""Each of our own flags, in each trainer, either changes the run or is refused."""

import json
import re
import shutil
from collections import Counter
from importlib import import_module
from pathlib import Path

import pytest
import tiny
import torch
from crossings import AXES
from running import run

from surefit.base import storage
from surefit.base.flags import flags_of
from surefit.run import Run

pytestmark = pytest.mark.slow
REWARD = """
def varied(completion_ids, reference, **_):
    return [(sum(ids) + len(text)) % 7 for ids, text in zip(completion_ids, reference)]
"""
EXPORTED = ("*.safetensors", "*.jinja", "generation_config.json")
LORA, HELD_OUT = "--lora_rank 2", "--validation_file held_out.jsonl"
BEST = f"{HELD_OUT} --eval_steps 1 --learning_rate 0.3 --lr_scheduler_type constant --max_steps 4"
# For each flag: a value that is not its default, and any other flags that it needs.
SAMPLES = {
    "tokenizer_name": "other_tokenizer",
    "torch_dtype": "bfloat16",
    "dropout": "0.3",
    "model_revision": "v2",
    "eos_token": "<s>",
    "validation_file": "held_out.jsonl",
    "validation_split_percentage": "25",
    "text_column": "prompt",
    "prompt_column": ("rejected", "--prompt_column prompt --response_column completion"),
    "response_column": ("rejected", "--prompt_column prompt --response_column completion"),
    "template": "koalpaca",
    "train_on_prompt": "",
    "block_size": "60",
    "packing": "",
    "max_train_samples": "3",
    "max_eval_samples": ("1", HELD_OUT),
    "encoding": "latin-1",
    "system_prompt": "the",
    "chat_template_path": "chat.jinja",
    "chat_template_kwargs": ('{"more":"the"}', "--chat_template_path chat.jinja"),
    "ignore_field": "system",
    "num_train_epochs": ("3", "--max_steps -1 --num_train_epochs 1"),
    "max_steps": "1",
    "per_device_train_batch_size": "2",
    "per_device_eval_batch_size": ("1", HELD_OUT),
    "gradient_accumulation_steps": "2",
    "seed": "1",
    "micro_batch_tokens": "100",
    "optim": "adafactor",
    "learning_rate": "1e-2",
    "lr_scheduler_type": "constant",
    "warmup_steps": "1",
    "warmup_ratio": "0.5",
    "weight_decay": "0.5",
    "adam_beta1": "0.5",
    "adam_beta2": "0.5",
    "adam_epsilon": "1e-3",
    "max_grad_norm": "1e-4",
    "fp16": "",
    "bf16": "",
    "gradient_checkpointing": "",
    "low_memory": "",
    "activation_offloading": "",
    "lora_rank": "2",
    "lora_alpha": ("1", LORA),
    "lora_dropout": ("0.5", LORA),
    "lora_target_modules": ("v_proj", LORA),
    "lora_modules_to_save": ("lm_head", LORA),
    "use_rslora": ("", LORA),
    "use_peft": "",
    "lora_r": ("2", "--use_peft"),
    "load_in_4bit": ("", LORA),
    "use_bnb_nested_quant": ("", f"{LORA} --load_in_4bit"),
    "merge_adapter": ("false", LORA),
    "base_model": "model",
    "save_strategy": "no",
    "save_steps": "1",
    "save_total_limit": ("1", "--save_steps 1"),
    "save_minutes": "1e-5",
    "eval_strategy": ("steps", HELD_OUT),
    "eval_steps": ("1", HELD_OUT),
    "logging_strategy": "no",
    "logging_steps": "2",
    "logging_first_step": ("", "--logging_steps 2"),
    "sample_prompt": "the",
    "report_to": "tensorboard",
    "metric": ("chrf", HELD_OUT),
    "load_best_model_at_end": ("", BEST),
    "metric_for_best_model": ("chrf", BEST),
    "greater_is_better": ("true", BEST),
    "early_stopping_patience": ("1", f"{HELD_OUT} --eval_steps 1 --learning_rate 0 --max_steps 4"),
    "tensor_parallel_size": "2",
    "fsdp": "offload",
    "dp_shard_size": "2",
    "deepspeed": "ds_configs/zero2.json",
    # Of the tasks
    "beta": "0.9",
    "loss_type": "hinge",
    "loss_weights": "2",
    "chosen_column": "prompt",
    "rejected_column": "prompt",
    "reward_funcs": "chrf",
    "reward_weights": "-1",
    "num_generations": "4",
    "max_completion_length": "2",
    "temperature": "0.5",
    "scale_rewards": "none",
    "mask_truncated_completions": "",
    "teacher_model_name_or_path": "model",
    "teacher_load_in_4bit": "",
    "lmbda": "0",
    "source_prefix": "say",
    "max_source_length": "8",
    "max_target_length": "4",
    "source_lang": "en_XX",
    "target_lang": "en_XX",
    "objective": "prefix_lm",
}
# These act before or after the script's own code, in the same way for all, and have tests of their own.
SHARED = """
model_name_or_path config_name trust_remote_code resize_embeddings train_file dataset_name
dataset_config_name dataset_train_split dataset_test_split mix data_cache_dir overwrite_cache skip_bad_rows
output_dir run_name overwrite_output_dir resume_from_checkpoint push_to_hub hub_model_id hub_private_repo
ignore_check nproc_per_node
"""
UNSEEN = (
    "tf32 torch_compile group_by_tokens keep_column"  # they change only the speed, or serve an edited script
)
ACCEPTED = "do_train do_eval low_cpu_mem_usage remove_unused_columns local_rank"  # they say what we do anyway
# JAX runs no torch module, so there these show in no count.
UNSEEN_IN_JAX = ("gradient_checkpointing", "per_device_eval_batch_size")
TELLING_LINES = re.compile(
    r"(?:calls: |sample: |exporting step|no effect|dropout is off|^DeepSpeed|^FSDP2).*", re.MULTILINE
)
WITHOUT = {}  # the outcomes without the flag, which many flags share
QUICK = [
    ("grpo", "train_on_prompt"),
    ("dpo", "text_column"),
    ("grpo", "per_device_eval_batch_size"),
    ("seq2seq", "max_target_length"),
    ("dpo", "loss_weights"),
]


def own_flags(script):
    return flags_of(import_module(f"train_{script}").ScriptOptions)


def count_the_calls_of_layers():
    """A flag that saves memory changes no result, but how often the layers run."""
    calls, finish = Counter(), Run.finish
    torch.nn.modules.module.register_module_forward_pre_hook(
        lambda layer, _: calls.update([type(layer).__name__])
    )
    Run.finish = lambda *arguments: print("calls:", sorted(calls.items())) or finish(*arguments)


@pytest.fixture
def outcome(zoo, seq2seq_zoo):
    rows = [
        row | {"chosen": row["completion"], "rejected": other["completion"], "system": "my"}
        for row, other in zip(tiny.pair_rows(12), tiny.pair_rows(12, seed=3), strict=True)
    ]
    tiny.write_rows(Path("rows.jsonl"), rows[:8])
    tiny.write_rows(Path("held_out.jsonl"), rows[8:])
    Path("chat.jinja").write_text("{{ more }}" + tiny.CHATML)
    Path("reward.py").write_text(REWARD)
    shutil.copytree(zoo["other_tokenizer"], "other_tokenizer")

    def of(script, *flags):
        """What a user can see of the run, or None if it was refused."""
        shutil.copytree(
            seq2seq_zoo("bart") if script == "seq2seq" else zoo["llama"], "model", dirs_exist_ok=True
        )
        own = {
            "grpo": "--num_generations 2 --max_completion_length 3 --ignore_check rewards",
            "distill": f"--teacher_model_name_or_path {zoo['trained']} --max_completion_length 3",
        }.get(script, "")
        if script == "grpo" and "--reward_funcs" not in " ".join(flags):
            own += " --reward_funcs reward.py:varied"
        usual = "--model_name_or_path model --train_file rows.jsonl --output_dir out --overwrite_output_dir"
        usual += " --max_steps 2 --learning_rate 1e-3 --per_device_train_batch_size 4"
        settings = {"prelude": count_the_calls_of_layers, "env": {"JAX_NUM_CPU_DEVICES": "2"}}
        result = run(f"train_{script}.py", usual, own, *flags, **settings)
        assert "Traceback" not in result.text, result.text
        if result.code:
            assert "fix: " in result.text and "step 1/" not in result.text, result.text
            return None
        log = [json.loads(line) for line in Path("out/metrics.jsonl").read_text().splitlines()]
        return {
            "log": [row | {"tokens_per_second": None} for row in log],
            "files": sorted(path.name for path in Path("out").iterdir()),
            "export": [
                storage.hash_file(path) for each in EXPORTED for path in sorted(Path("out").glob(each))
            ],
            "lines": TELLING_LINES.findall(result.stdout),
        }

    return of


def test_every_flag_is_tried_or_excused():
    every = {name for script in AXES["script"] for name in own_flags(script)}
    assert every == {*SAMPLES, *SHARED.split(), *UNSEEN.split(), *ACCEPTED.split()}


@pytest.mark.parametrize(
    ("script", "name"),
    [
        pytest.param(script, name, marks=() if (script, name) in QUICK else pytest.mark.exhaustive)
        for script in AXES["script"]
        for name in SAMPLES
        if name in own_flags(script) and not (script == "tpu" and name in UNSEEN_IN_JAX)
    ],
)
def test_it_acts_or_is_refused(outcome, script, name):
    value, needed = SAMPLES[name] if isinstance(SAMPLES[name], tuple) else (SAMPLES[name], "")
    if changed := outcome(script, needed, f"--{name} {value}"):
        if (script, needed) not in WITHOUT:
            shutil.rmtree("out")
            WITHOUT[script, needed] = outcome(script, needed)
        assert changed != WITHOUT[script, needed]
