#!/usr/bin/env bash
# A Korean GPT-J from scratch on a TPU v2-8 or v3-8: 4 × 16 × 8 devices make a global batch of 512.
# Pass your corpus as --train_file. docs/parallel.md lists the other shapes for --config_name.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_tpu.py" \
  --config_name=kogpt-j-base --tokenizer_name=EleutherAI/polyglot-ko-1.3b --output_dir=runs/kogpt-j-base \
  --block_size=1024 --per_device_train_batch_size=4 --gradient_accumulation_steps=16 --bf16 \
  --gradient_checkpointing --learning_rate=6e-4 --warmup_steps=1000 --adam_beta1=0.9 --adam_beta2=0.98 \
  --weight_decay=0.01 --save_total_limit=2 "$@"
