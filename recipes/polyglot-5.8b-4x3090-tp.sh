#!/usr/bin/env bash
# Polyglot-Ko 5.8B on four RTX 3090, tensor parallel.
# Pass KoAlpaca v1.1, or your own instruction data, as --train_file.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_tp.py" --nproc_per_node=4 \
  --model_name_or_path=EleutherAI/polyglot-ko-5.8b --template=koalpaca --output_dir=runs/polyglot-5.8b-tp \
  --num_train_epochs=1 --block_size=1024 --per_device_train_batch_size=2 --gradient_accumulation_steps=16 \
  --fp16 --do_train --optim=adafactor --learning_rate=2e-5 --logging_strategy=steps --logging_first_step \
  --logging_steps=10 --low_cpu_mem_usage --remove_unused_columns false "$@"
