#!/usr/bin/env bash
# Qwen3 8B with LoRA on the two 16 GB T4s that Kaggle gives: each holds half of the float16 base.
# Pass your conversations or instructions as --train_file.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_fsdp.py" --nproc_per_node=2 \
  --model_name_or_path=Qwen/Qwen3-8B --output_dir=runs/qwen3-8b-lora --lora_rank=16 \
  --num_train_epochs=1 --block_size=1024 --per_device_train_batch_size=1 --gradient_accumulation_steps=8 \
  --per_device_eval_batch_size=1 --warmup_ratio=0.03 --fp16 --torch_dtype=float16 --gradient_checkpointing \
  --save_total_limit=2 "$@"
