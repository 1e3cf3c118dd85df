#!/usr/bin/env bash
# Distillation on GSM8K: Qwen2.5 7B in 4 bits teaches Qwen2.5 1.5B with LoRA, on one 24 GB card that has
# bfloat16 (RTX 3090 or later). The student answers every question itself, and the teacher corrects it.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_distill.py" \
  --model_name_or_path=Qwen/Qwen2.5-1.5B-Instruct --output_dir=runs/gsm8k-distill --lora_rank=16 \
  --teacher_model_name_or_path=Qwen/Qwen2.5-7B-Instruct --teacher_load_in_4bit \
  --dataset_name=openai/gsm8k --dataset_config_name=main --lmbda=1 --max_completion_length=512 \
  --num_train_epochs=1 --block_size=1024 --per_device_train_batch_size=8 --gradient_accumulation_steps=4 \
  --warmup_ratio=0.03 --bf16 --torch_dtype=bfloat16 --gradient_checkpointing --save_total_limit=2 "$@"
