#!/usr/bin/env bash
# GRPO on GSM8K: Qwen2.5 1.5B with LoRA, on one 24 GB card that has bfloat16 (RTX 3090 or later).
# A step samples 8 answers to each of 8 questions, and rewards those whose last number is right.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_grpo.py" \
  --model_name_or_path=Qwen/Qwen2.5-1.5B-Instruct --output_dir=runs/gsm8k-grpo --lora_rank=16 \
  --dataset_name=openai/gsm8k --dataset_config_name=main --reward_funcs=last_number \
  --num_generations=8 --max_completion_length=512 --max_steps=500 --block_size=1024 \
  --per_device_train_batch_size=8 --gradient_accumulation_steps=8 --warmup_ratio=0.03 \
  --bf16 --torch_dtype=bfloat16 --gradient_checkpointing --save_steps=50 --save_total_limit=2 "$@"
