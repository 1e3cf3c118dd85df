#!/usr/bin/env bash
# ruGPT-3 Large on one novel, on one 16 GB GPU, with the optimizer in host memory.
# files.list names the text files, one per line.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_deepspeed.py" --nproc_per_node=1 --deepspeed="$root/ds_configs/zero2_offload.json" \
  --model_name_or_path=ai-forever/rugpt3large_based_on_gpt2 --train_file=files.list --output_dir=runs/rugpt3 \
  --block_size=2048 --per_device_train_batch_size=1 --max_steps=3300 --learning_rate=1.5e-4 \
  --lr_scheduler_type=cosine --warmup_ratio=0.01 --weight_decay=0.01 --fp16 --gradient_checkpointing \
  --save_total_limit=2 --sample_prompt="Князь Андрей" "$@"
