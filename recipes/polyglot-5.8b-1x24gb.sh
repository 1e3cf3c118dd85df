#!/usr/bin/env bash
# Polyglot-Ko 5.8B, all of its weights, on one 24 GB card that has bfloat16 (RTX 3090 or later).
# Pass KoAlpaca v1.1, or your own instruction data, as --train_file.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_single.py" \
  --model_name_or_path=EleutherAI/polyglot-ko-5.8b --template=koalpaca --output_dir=runs/polyglot-5.8b-low \
  --num_train_epochs=1 --block_size=1024 --per_device_train_batch_size=8 --low_memory --learning_rate=2e-5 \
  --save_total_limit=1 "$@"
