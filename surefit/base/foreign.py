"""What becomes of the flags of transformers, TRL and their kin that are not ours."""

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
# Each with the values that say what we do anyway, and for any other value, our way or the reason.
_ONLY: dict[str, tuple[tuple[str, ...], str]] = {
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
# Other trainers' names, which may not mean quite the same.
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
NAMES = (*NO_EFFECT, *_ONLY, *REFUSED, *_MASKS)


def translate(typed: Typed, every: dict[str, list[str]], notes: list[str]) -> Typed | None:
    """Our flag that does what this one asks, if one is needed. `every` is all that was typed."""

    def text_of(texts: list[str]) -> str:
        return " ".join(texts or ["true"]).lower()

    name, text = typed.name, text_of(typed.texts)
    is_pushing = text_of(every.get("push_to_hub", ["false"])) in TRUE
    if name in ("hub_token", "hub_revision") and is_pushing and text not in ("main", "none"):
        raise UsageError(f"--{name} is not supported", _LOGIN if "token" in name else "uploads go to main")
    if name in NO_EFFECT or (name == "data_seed" and typed.texts == every.get("seed", ["42"])):
        return None
    if name in _MASKS and text in (*TRUE, *FALSE):  # either of the two is enough to mask the prompt
        is_masked = any(text_of(every[mask]) in TRUE for mask in _MASKS if mask in every)
        if not is_masked:
            notes.append(f"--{name} false is taken as --train_on_prompt: all tokens are learned")
        return Typed("train_on_prompt", [str(not is_masked)])
    accepted, fix = _ONLY.get(name) or ((), REFUSED.get(name, "give true or false"))
    if text not in accepted:
        shown = " ".join([f"--{name}", *(typed.texts if "token" not in name else [])])
        raise UsageError(f"{shown} is not supported", fix)
    return None
