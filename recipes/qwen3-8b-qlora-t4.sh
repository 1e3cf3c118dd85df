#!/usr/bin/env bash
# Qwen3 8B with QLoRA, on one 16 GB T4, which has no bfloat16. Llama 3.1 8B fits too.
# Pass your conversations or instructions as --train_file.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_single.py" \
  --model_name_or_path=Qwen/Qwen3-8B --output_dir=runs/qwen3-8b-qlora --lora_rank=16 \
  --num_train_epochs=1 --block_size=2048 --per_device_train_batch_size=2 --gradient_accumulation_steps=8 \
  --per_device_eval_batch_size=2 --warmup_ratio=0.03 --fp16 --torch_dtype=float16 --gradient_checkpointing \
  --load_in_4bit --optim=adamw_8bit --save_total_limit=2 "$@"
