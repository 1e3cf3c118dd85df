#!/usr/bin/env bash
# A Korean BART from scratch, by text infilling, on one 24 GB card or more. A step has 256 blocks for each card.
# KOREAN names your corpus. The tokenizer is new, in the style of MODEL, which also gives the config.
# Further flags override those of the training.
set -euo pipefail
root="$(dirname "$0")/.."
model="${MODEL:-facebook/bart-base}"
: "${KOREAN:?name a Korean corpus}"
[ -e runs/korean-bart-tokenizer/tokenizer.json ] || python "$root/train_tokenizer.py" \
  --tokenizer_name="$model" --train_file="$KOREAN" --vocab_size=32000 --output_dir=runs/korean-bart-tokenizer
exec python "$root/train_seq2seq.py" \
  --config_name="$model" --tokenizer_name=runs/korean-bart-tokenizer --train_file="$KOREAN" \
  --objective=infilling --block_size=512 --per_device_train_batch_size=16 --gradient_accumulation_steps=16 \
  --bf16 --learning_rate=4e-4 --adam_beta2=0.98 --warmup_ratio=0.02 --weight_decay=0.01 --num_train_epochs=1 \
  --validation_split_percentage=1 --max_eval_samples=500 --eval_steps=500 --save_total_limit=2 \
  --output_dir=runs/korean-bart "$@"
