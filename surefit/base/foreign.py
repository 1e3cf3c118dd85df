"""Translate, ignore or refuse the flags of transformers, TRL and similar trainers that surefit lacks."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from surefit.base.config_file import Typed
from surefit.base.errors import UsageError

TRUE, FALSE = ("true", "yes", "1"), ("false", "no", "0")
_OFF = (*FALSE, "0.0", "none", "", "{}")

# At any value, these change only how another trainer gets its result, or where it keeps it.
NO_EFFECT = """
attn_implementation use_liger_kernel liger_kernel_config padding_free pad_to_multiple_of pad_token
eval_packing gradient_checkpointing_kwargs activation_checkpointing_kwargs use_cache
torch_compile_backend torch_compile_mode torch_empty_cache_steps bnb_4bit_quant_storage
dataloader_num_workers dataloader_pin_memory dataloader_persistent_workers dataloader_prefetch_factor
dataloader_multiprocessing_context dataloader_in_order dataset_num_proc preprocessing_num_workers
use_fast_tokenizer shuffle_dataset length_column_name label_names cache_dir
ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers ddp_static_graph ddp_backend ddp_timeout
fsdp_transformer_layer_cls_to_wrap
ignore_bias_buffers log_level log_level_replica log_on_each_node logging_dir logging_nan_inf_filter
include_num_input_tokens_seen include_tokens_per_second skip_memory_metrics prediction_loss_only eval_on_start
eval_accumulation_steps eval_do_concat_batches eval_use_gather_object batch_eval_metrics include_for_metrics
bf16_full_eval fp16_full_eval save_safetensors save_only_model save_on_each_node enable_jit_checkpoint
restore_callback_states_from_checkpoint hub_token hub_strategy hub_always_push
precompute_ref_log_probs precompute_ref_batch_size log_completions
hub_revision disable_tqdm trackio_space_id trackio_bucket_id trackio_static_space_id
""".split()  # noqa: SIM905

_IN_A_COPY = "add it to a copy of the script, as docs/editing.md shows"
_SHARDING = "train_fsdp.py wraps each block; say the rest with --fsdp and --dp_shard_size"
_LOGIN = "log in with `hf auth login`, or set HF_TOKEN"
_STREAMING = "drop it: the data is tokenized once, into a cache on disk"
_SEEDED = "drop it: batches are drawn by --seed, and have no padding to save"
# For each flag: the values that are accepted, because they describe what surefit does anyway,
# and the advice with which any other value is refused.
Only = dict[str, tuple[tuple[str, ...], str]]
_ONLY: Only = {
    "token": (_OFF, _LOGIN),
    "use_auth_token": (_OFF, _LOGIN),
    "project": (("huggingface",), "set WANDB_PROJECT"),
    "env": (_OFF, "set these variables before the command"),
    "use_cpu": (_OFF, "put CUDA_VISIBLE_DEVICES= before the command"),
    "fsdp_config": (_OFF, _SHARDING),
    "fsdp_min_num_params": (_OFF, _SHARDING),
    "parallelism_config": (_OFF, "use train_fsdp.py with --dp_shard_size, train_tp.py or train_pp.py"),
    "accelerator_config": (_OFF, "drop it: the scripts do not use accelerate"),
    "auto_find_batch_size": (_OFF, "diagnose.py with the same flags prints a command that fits"),
    "full_determinism": (_OFF, "call torch.use_deterministic_algorithms in a copy of the script"),
    "debug": (_OFF, "drop it: fp16-overflow names the layer that overflows"),
    "model_type": (_OFF, "--config_name gives random weights"),
    "config_overrides": (_OFF, "edit a copy of config.json, and pass its folder as --config_name"),
    "model_init_kwargs": (_OFF, "use --torch_dtype, --model_revision and --trust_remote_code"),
    "router_aux_loss_coef": (("none",), "set it in the model's config.json"),
    "load_in_8bit": (_OFF, "frozen weights are 16-bit, or 4-bit with --load_in_4bit"),
    "bnb_4bit_quant_type": (("nf4",), "drop it: --load_in_4bit is NF4"),
    "bnb_4bit_compute_dtype": ((), "drop it: 4-bit layers compute as --bf16 or --fp16 says"),
    "early_stopping_threshold": (_OFF, "drop it: any new best counts"),
    "lora_task_type": (("causal_lm", "seq_2_seq_lm"), "drop it: the model decides it"),
    "lora_target_parameters": (_OFF, "name them in --lora_target_modules"),
    "use_dora": (_OFF, f"for a LoraConfig of your own, {_IN_A_COPY}"),
    "neftune_noise_alpha": (_OFF, _IN_A_COPY),
    "label_smoothing_factor": (_OFF, _IN_A_COPY),
    "loss_type": (("nll", "chunked_nll"), f"for another loss, {_IN_A_COPY}"),
    "lr_scheduler_kwargs": (_OFF, f"for another schedule, {_IN_A_COPY}"),
    "optim_args": (_OFF, f"for another optimizer, {_IN_A_COPY}"),
    "optim_target_modules": (_OFF, f"for another optimizer, {_IN_A_COPY}"),
    "average_tokens_across_devices": (TRUE, "drop it: the loss is always the mean over the whole step"),
    "eval_delay": (_OFF, "drop it, or raise --eval_steps"),
    "do_predict": (_OFF, "generate.py --validation_file answers and scores a test set"),
    "ignore_data_skip": (_OFF, "drop it: a resumed run finds its place in the data at no cost"),
    "data_seed": (("none",), "--seed also orders the data"),
    "group_by_length": (_OFF, _SEEDED),
    "train_sampling_strategy": (("random",), _SEEDED),
    "dataloader_drop_last": (_OFF, "drop it: an epoch's last step is short, and no row is left out"),
    "streaming": (_OFF, _STREAMING),
    "dataset_streaming": (_OFF, _STREAMING),
    "dataset_kwargs": (_OFF, "drop it: rows that hold input_ids are taken as they are"),
    "datasets": (_OFF, "use --dataset_name, or --mix PATH=WEIGHT for several"),
    "keep_linebreaks": (TRUE, "drop it: text keeps its line breaks"),
    "packing_strategy": (("bfd",), "drop it: --packing fills sequences with whole examples"),
    "truncation_mode": (("keep_start",), "drop it: a row that is too long keeps its start"),
}
# Other trainers' names for our flags. They are refused, since they may not mean quite the same.
REFUSED = {
    "model": "use --model_name_or_path",
    "model_name": "use --model_name_or_path",
    "dataset": "use --train_file, or --dataset_name for the Hub",
    "data_path": "use --train_file",
    "lr": "use --learning_rate",
    "epochs": "use --num_train_epochs",
    "num_epochs": "use --num_train_epochs",
    "batch_size": "a step has --per_device_train_batch_size × --gradient_accumulation_steps on each rank",
    "micro_batch_size": "use --per_device_train_batch_size",
    "cutoff_len": "use --block_size",
    "sequence_len": "use --block_size",
    "model_max_length": "use --block_size",
    "lora_target": "use --lora_target_modules",
}
_MASKS = ("assistant_only_loss", "completion_only_loss")

_NONE = ("none",)
_ONE = ("1", "1.0")
_WHOLE = "drop it: samples come from the whole distribution, which is the one that trains"
_ONE_UPDATE = "drop it: each step samples its own batch, and updates once"
_IN_THE_LOSS = f"for another loss, {_IN_A_COPY}"
_FIXED_REFERENCE = (_OFF, "drop it: the reference is always the starting model")
_NO_DROPOUT = (TRUE, "drop it: this script trains without dropout")
_UNCUT_PROMPT = (_NONE, "drop it: a prompt is never cut, and --block_size bounds a whole row")
_OF_SAMPLING: Only = {
    "top_p": (_ONE, _WHOLE),
    "top_k": ((*_OFF, "-1"), _WHOLE),
    "min_p": (_OFF, _WHOLE),
    "repetition_penalty": (_ONE, _WHOLE),
    "generation_kwargs": (_OFF, _WHOLE),
    "vllm_structured_outputs_regex": (_OFF, _WHOLE),
    "max_tool_calling_iterations": (_NONE, "drop it: no tool is called during sampling"),
    "max_prompt_length": _UNCUT_PROMPT,
}
# The model samples in this process, whatever other engine is asked for.
_OF_ENGINES = """
use_vllm vllm_mode vllm_model_impl vllm_enable_sleep_mode vllm_server_base_url vllm_server_host
vllm_server_port vllm_server_timeout vllm_group_port vllm_gpu_memory_utilization vllm_max_model_length
vllm_tensor_parallel_size ds3_gather_for_generation cache_implementation
use_transformers_continuous_batching use_transformers_paged transformers_continuous_batching_config
num_completions_to_print log_unique_prompts log_multimodal
"""
_GREEDY = "drop it: --metric scores greedy answers, and generate.py takes --num_beams"
_TEST_SET = "drop it: generate.py --validation_file answers and scores a test set"


class Table(NamedTuple):
    no_effect: str
    only: Only
    renamed: Mapping[str, str] = {}


# The flags of other libraries' trainers for each task. The key is a flag that only our script for it has.
_BY_TASK = {
    "chosen_column": Table(
        # Each of these is a setting of something that is refused below.
        "f_alpha_divergence_coef discopop_tau ref_model_mixup_alpha ref_model_sync_steps",
        {
            "disable_dropout": _NO_DROPOUT,
            "label_smoothing": (_OFF, _IN_THE_LOSS),
            "ld_alpha": ((*_NONE, *_ONE), _IN_THE_LOSS),
            "f_divergence_type": (("reverse_kl",), _IN_THE_LOSS),
            "use_weighting": (_OFF, _IN_THE_LOSS),
            "sync_ref_model": _FIXED_REFERENCE,
            "max_prompt_length": _UNCUT_PROMPT,
        },
    ),
    "reward_funcs": Table(
        # With one update for each batch of samples, no ratio is ever clipped or corrected.
        _OF_ENGINES
        + """
        epsilon epsilon_high delta off_policy_mask_threshold vllm_importance_sampling_correction
        vllm_importance_sampling_mode vllm_importance_sampling_clip_max vllm_importance_sampling_clip_min
        vllm_importance_sampling_cap sapo_temperature_neg sapo_temperature_pos vespo_k_pos vespo_lambda_pos
        vespo_k_neg vespo_lambda_neg ref_model_mixup_alpha ref_model_sync_steps entropy_coef_min
        entropy_coef_max entropy_coef_delta entropy_target
        """,
        _OF_SAMPLING
        | {
            "loss_type": (("dapo",), f"the loss is dapo's; {_IN_THE_LOSS}"),
            "disable_dropout": _NO_DROPOUT,
            "cast_lm_head_to_fp32": (_OFF, "drop it: the sampler and training share one head"),
            "num_generations_eval": ((*_NONE, "1"), "drop it: each held-out prompt gets one greedy answer"),
            "num_iterations": (_ONE, _ONE_UPDATE),
            "generation_batch_size": (_NONE, _ONE_UPDATE),
            "steps_per_generation": (_NONE, _ONE_UPDATE),
            "importance_sampling_level": (("token",), _IN_THE_LOSS),
            "multi_objective_aggregation": (("sum_then_normalize",), _IN_THE_LOSS),
            "top_entropy_quantile": (_ONE, _IN_THE_LOSS),
            "entropy_coef": (_OFF, _IN_THE_LOSS),
            "use_adaptive_entropy": (_OFF, _IN_THE_LOSS),
            "use_bias_correction_kl": (TRUE, _IN_THE_LOSS),
            "sync_ref_model": _FIXED_REFERENCE,
            "log_completions_hub_repo": (_OFF, "drop it: samples stay in samples.jsonl"),
            "reward_model_name_or_path": (_OFF, "call that model in a function of --reward_funcs"),
        },
    ),
    "teacher_model_name_or_path": Table(
        _OF_ENGINES,
        _OF_SAMPLING
        | {
            "loss_type": ((), "drop it: --beta chooses the divergence"),
            "disable_dropout": (FALSE, "use --dropout 0"),
            "teacher_model_revision": (("main", "none"), "download that revision, and name its folder"),
            "teacher_model_init_kwargs": (_OFF, "drop it: the teacher computes as the student does"),
            "seq_kd": (_OFF, "write the teacher's answers with generate.py, and train on those"),
        },
        {"max_new_tokens": "max_completion_length"},
    ),
    "source_prefix": Table(
        "pad_to_max_length",
        {
            "predict_with_generate": (_OFF, "use --metric rouge_l or --metric bleu, with held-out rows"),
            "num_beams": ((*_NONE, "1"), _GREEDY),
            "generation_num_beams": ((*_NONE, "1"), _GREEDY),
            "generation_config": (_OFF, _GREEDY),
            "generation_max_length": (_NONE, "drop it: --metric allows 1.5 times the longest reference"),
            "val_max_target_length": (_NONE, "drop it: --max_target_length holds for held-out rows too"),
            "ignore_pad_token_for_loss": (TRUE, "drop it: padding is never learned"),
            "sortish_sampler": (_OFF, _SEEDED),
            "test_file": (_OFF, _TEST_SET),
            "max_predict_samples": (_NONE, _TEST_SET),
            "lang": (_NONE, "use --source_lang and --target_lang"),
            "forced_bos_token": (_NONE, "drop it: --target_lang decides an answer's first token"),
            "resize_position_embeddings": (_OFF, "drop it, and cut long rows with --max_source_length"),
        },
        {"summary_column": "response_column"},
    ),
}


def _table_for(ours: Collection[str]) -> Table:
    return next((table for flag, table in _BY_TASK.items() if flag in ours), Table("", {}))


def names_for(ours: Collection[str]) -> list[str]:
    """The flags of other trainers that are recognized by the script whose own flags are `ours`."""
    task = _table_for(ours)
    return [*NO_EFFECT, *_ONLY, *REFUSED, *_MASKS, *task.no_effect.split(), *task.only, *task.renamed]


def translate(
    typed: Typed, ours: Collection[str], every: dict[str, list[str]], notes: list[str]
) -> Typed | None:
    """Our equivalent of another trainer's flag, or None if none is needed. Raises if it is unsupported.

    `every` holds all the flags that were typed.
    """

    def text_of(texts: list[str]) -> str:
        return " ".join(texts or ["true"]).lower()

    name = typed.name
    text = text_of(typed.texts)
    task = _table_for(ours)
    if name in task.renamed:
        return Typed(task.renamed[name], typed.texts)
    is_pushing = text_of(every.get("push_to_hub", ["false"])) in TRUE
    if name in ("hub_token", "hub_revision") and is_pushing and text not in ("main", "none"):
        raise UsageError(f"--{name} is not supported", _LOGIN if "token" in name else "uploads go to main")
    if name in (*NO_EFFECT, *task.no_effect.split()):
        return None
    if name == "data_seed" and typed.texts == every.get("seed", ["42"]):
        return None
    if name in _MASKS and text in (*TRUE, *FALSE):  # either of the two is enough to mask the prompt
        is_masked = any(text_of(every[mask]) in TRUE for mask in _MASKS if mask in every)
        if not is_masked:
            notes.append(f"--{name} false is taken as --train_on_prompt: all tokens are learned")
        return Typed("train_on_prompt", [str(not is_masked)])
    accepted, fix = (_ONLY | task.only).get(name) or ((), REFUSED.get(name, "give true or false"))
    if text not in accepted:
        values = [] if name.endswith("token") else typed.texts  # never print a secret
        shown = " ".join([f"--{name}", *values])
        raise UsageError(f"{shown} is not supported", fix)
    return None
