#!/usr/bin/env bash
# Preference tuning of Qwen3 8B with LoRA, on one 24 GB card that has bfloat16 (RTX 3090 or later).
# Pass your pairs as --train_file. To go on from your own supervised run, pass it as --model_name_or_path.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_dpo.py" \
  --model_name_or_path=Qwen/Qwen3-8B --output_dir=runs/qwen3-8b-dpo --lora_rank=16 \
  --num_train_epochs=1 --block_size=2048 --per_device_train_batch_size=1 --gradient_accumulation_steps=16 \
  --per_device_eval_batch_size=1 --warmup_ratio=0.1 --bf16 --torch_dtype=bfloat16 --gradient_checkpointing \
  --save_total_limit=2 "$@"
