#!/usr/bin/env bash
# Polyglot-Ko 5.8B on one A100 80 GB.
# Pass KoAlpaca v1.1, or your own instruction data, as --train_file.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_single.py" \
  --model_name_or_path=EleutherAI/polyglot-ko-5.8b --template=koalpaca --output_dir=runs/polyglot-5.8b \
  --num_train_epochs=3 --block_size=2048 --per_device_train_batch_size=2 --gradient_accumulation_steps=64 \
  --torch_dtype=float16 --fp16 --do_train --optim=adafactor --learning_rate=2e-5 \
  --logging_strategy=steps --logging_first_step --run_name=polyglot-5.8b --low_cpu_mem_usage "$@"
