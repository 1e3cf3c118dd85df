#!/usr/bin/env bash
# Polyglot-Ko 5.8B on three RTX 3090, RTX 4090 or A5000, pipeline parallel. The first stage has three
# micro-batches in flight, and fits only with --gradient_checkpointing.
# Pass KoAlpaca v1.1, or your own instruction data, as --train_file.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_pp.py" --nproc_per_node=3 \
  --model_name_or_path=EleutherAI/polyglot-ko-5.8b --template=koalpaca --output_dir=runs/polyglot-5.8b-pp \
  --num_train_epochs=1 --block_size=1024 --per_device_train_batch_size=1 --gradient_accumulation_steps=8 \
  --fp16 --do_train --optim=adafactor --learning_rate=2e-5 --logging_first_step --low_cpu_mem_usage \
  --gradient_checkpointing "$@"
