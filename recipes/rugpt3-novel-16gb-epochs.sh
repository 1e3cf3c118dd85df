#!/usr/bin/env bash
# ruGPT-3 Large on one novel for five epochs, on one 16 GB GPU, without recomputing activations.
# files.list names the text files, one per line.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_deepspeed.py" --nproc_per_node=1 --deepspeed="$root/ds_configs/zero2_offload.json" \
  --model_name_or_path=ai-forever/rugpt3large_based_on_gpt2 --train_file=files.list --output_dir=runs/rugpt3-epochs \
  --block_size=1568 --per_device_train_batch_size=1 --num_train_epochs=5 --warmup_steps=100 \
  --weight_decay=0.01 --fp16 --save_steps=300 --save_total_limit=2 "$@"
