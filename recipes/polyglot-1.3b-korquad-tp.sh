#!/usr/bin/env bash
# Polyglot-Ko 1.3B on KorQuAD's contexts, on four GPUs of 16 GB or more, tensor parallel.
# KorQuAD repeats each context once per question; the duplicates check says how often.
# Further flags override these.
set -euo pipefail
root="$(dirname "$0")/.."
exec python "$root/train_tp.py" --nproc_per_node=4 \
  --model_name_or_path=EleutherAI/polyglot-ko-1.3b --output_dir=runs/polyglot-1.3b-korquad \
  --dataset_name=KorQuAD/squad_kor_v1 --text_column=context --max_train_samples=500 --block_size=512 \
  --per_device_train_batch_size=4 --learning_rate=3e-5 --lr_scheduler_type=constant --report_to=wandb "$@"
