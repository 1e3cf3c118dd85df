"""The flags of TRL 1.21's task trainers, and of transformers' summarization and translation scripts."""

from importlib import import_module

import pytest
from running import words

from surefit.base.errors import UsageError
from surefit.base.flags import flags_of, read_flags
from surefit.options import make_options

# Each with its default there, unless that is None.
THEIRS = {
    "dpo": """
        learning_rate=1e-06 model_init_kwargs trust_remote_code=False router_aux_loss_coef
        disable_dropout=True dataset_num_proc max_length=1024 truncation_mode=keep_start padding_free=False
        pad_to_multiple_of=auto precompute_ref_log_probs=False precompute_ref_batch_size loss_type=sigmoid
        loss_weights ld_alpha f_divergence_type=reverse_kl f_alpha_divergence_coef=0.5 label_smoothing=0.0
        beta=0.1 use_weighting=False discopop_tau=0.05 activation_offloading=False sync_ref_model=False
        ref_model_mixup_alpha=0.6 ref_model_sync_steps=512 pad_token
    """,
    "grpo": """
        learning_rate=1e-06 model_init_kwargs trust_remote_code=False router_aux_loss_coef
        disable_dropout=False cast_lm_head_to_fp32=False remove_unused_columns=False num_generations=8
        num_generations_eval max_completion_length=512 ds3_gather_for_generation=True shuffle_dataset=True
        pad_to_multiple_of=auto generation_batch_size steps_per_generation temperature=1.0 top_p=1.0 top_k=0
        min_p generation_kwargs chat_template_kwargs repetition_penalty=1.0 cache_implementation
        use_vllm=False vllm_mode=colocate vllm_model_impl=vllm vllm_enable_sleep_mode=False
        vllm_structured_outputs_regex vllm_server_base_url vllm_server_host=0.0.0.0 vllm_server_port=8000
        vllm_server_timeout=240.0 vllm_group_port=51216 vllm_gpu_memory_utilization=0.3
        vllm_max_model_length vllm_tensor_parallel_size=1 beta=0.0 num_iterations=1 epsilon=0.2 delta
        epsilon_high sapo_temperature_neg=1.05 sapo_temperature_pos=1.0 vespo_k_pos=2.0 vespo_lambda_pos=3.0
        vespo_k_neg=3.0 vespo_lambda_neg=2.0 importance_sampling_level=token reward_weights
        multi_objective_aggregation=sum_then_normalize scale_rewards=group loss_type=dapo
        mask_truncated_completions=False sync_ref_model=False ref_model_mixup_alpha=0.6
        ref_model_sync_steps=512 top_entropy_quantile=1.0 entropy_coef=0.0 use_adaptive_entropy=False
        entropy_coef_min=0.0 entropy_coef_max=1.0 entropy_coef_delta=0.005 entropy_target=0.2
        max_tool_calling_iterations vllm_importance_sampling_correction=True
        vllm_importance_sampling_mode=sequence_mask vllm_importance_sampling_clip_max=3.0
        vllm_importance_sampling_clip_min off_policy_mask_threshold use_bias_correction_kl=True
        log_completions=False log_multimodal=True num_completions_to_print log_unique_prompts=False
        log_completions_hub_repo use_transformers_continuous_batching=False
        transformers_continuous_batching_config use_transformers_paged=False vllm_importance_sampling_cap
        reward_model_name_or_path reward_funcs
    """,
    "distill": """
        learning_rate=1e-06 model_init_kwargs trust_remote_code=False teacher_model_name_or_path
        teacher_model_revision teacher_model_init_kwargs disable_dropout=False remove_unused_columns=False
        max_completion_length=512 ds3_gather_for_generation=True shuffle_dataset=True
        pad_to_multiple_of=auto temperature=1.0 top_p=1.0 top_k=0 min_p generation_kwargs
        chat_template_kwargs repetition_penalty=1.0 cache_implementation use_vllm=False vllm_mode=colocate
        vllm_model_impl=vllm vllm_enable_sleep_mode=False vllm_structured_outputs_regex vllm_server_base_url
        vllm_server_host=0.0.0.0 vllm_server_port=8000 vllm_server_timeout=240.0 vllm_group_port=51216
        vllm_gpu_memory_utilization=0.3 vllm_max_model_length vllm_tensor_parallel_size=1 beta=1.0
        max_tool_calling_iterations log_completions=False num_completions_to_print log_unique_prompts=False
        lmbda=0.5 max_new_tokens=128 seq_kd=False
    """,
    "seq2seq": """
        cache_dir use_fast_tokenizer=True model_revision=main token trust_remote_code=False
        resize_position_embeddings lang source_lang target_lang dataset_name dataset_config_name text_column
        summary_column test_file overwrite_cache=False preprocessing_num_workers max_source_length=1024
        max_target_length=128 val_max_target_length pad_to_max_length=False max_train_samples
        max_eval_samples max_predict_samples num_beams=1 ignore_pad_token_for_loss=True source_prefix
        forced_bos_token sortish_sampler=False predict_with_generate=False generation_max_length
        generation_num_beams generation_config
    """,
}


def options_class(task):
    return import_module(f"train_{task}").ScriptOptions


def read(task, *flags):
    own = words("--model_name_or_path m --train_file f", *flags)
    return make_options(options_class(task), read_flags(options_class(task), own, "", ""))


def refusal(task, *flags):
    try:
        read(task, *flags)
    except UsageError as error:
        return error
    return None


@pytest.mark.parametrize("task", THEIRS)
def test_their_defaults_are_taken_and_any_other_value_gets_an_answer(task):
    ours = {
        name for own, about in flags_of(options_class(task)).items() for name in (own, *about.alias.split())
    }
    for name, _, default in (word.partition("=") for word in THEIRS[task].split()):
        # The one default of theirs that we cannot follow: dropout would change the model that sampled.
        if default and (task, name) != ("grpo", "disable_dropout"):
            assert not refusal(task, f"--{name} {default}"), name
        if name not in ours and (error := refusal(task, f"--{name} 7")):
            assert "unknown" not in error.message and error.fix, name
            assert (
                name == "summary_column" or error.message == f"--{name} 7 is not supported" or "token" in name
            )


@pytest.mark.parametrize(
    ("task", "flags", "fix"),
    [
        ("grpo", "--loss_type nll", "the loss is dapo's"),
        ("grpo", "--max_prompt_length 256", "a prompt is never cut"),
        ("dpo", "--deepspeed zero3.json", "drop it: several GPUs"),
        ("distill", "--low_memory", "use --optim adafactor"),
        ("seq2seq", "--predict_with_generate", "use --metric rouge_l"),
        ("seq2seq", "--num_beams 4", "generate.py takes --num_beams"),
    ],
)
def test_a_refusal_s_fix_is_for_this_script(task, flags, fix):
    assert fix in refusal(task, flags).fix


def test_other_names_for_our_flags():
    assert read("grpo", "--scale_rewards False").scale_rewards == "none"
    assert read("distill", "--max_new_tokens 9").max_completion_length == 9
    opts = read("seq2seq", "--text_column article --summary_column highlights")
    assert (opts.text_column, opts.prompt_column, opts.response_column) == (None, "article", "highlights")
