#!/usr/bin/env bash
# Polyglot-Ko 12.8B on four or eight A100 80 GB with ZeRO-3, one rank per card.
# Pass KoAlpaca v1.1, or your own instruction data, as --train_file.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_deepspeed.py" --deepspeed="$root/ds_configs/zero3.json" \
  --model_name_or_path=EleutherAI/polyglot-ko-12.8b --template=koalpaca --output_dir=runs/polyglot-12.8b \
  --num_train_epochs=2 --block_size=1024 --per_device_train_batch_size=1 --gradient_accumulation_steps=64 \
  --torch_dtype=float16 --fp16 --do_train --save_strategy=epoch --logging_first_step --save_total_limit=1 "$@"
