#!/usr/bin/env bash
# A Korean T5 from scratch, by span corruption, on one 24 GB card or more. A step has 256 blocks for each card.
# KOREAN names your corpus. The tokenizer is new, in the style of MODEL, which also gives the config.
# Further flags override those of the training.
set -euo pipefail
root="$(dirname "$0")/.."
model="${MODEL:-google-t5/t5-base}"
: "${KOREAN:?name a Korean corpus}"
[ -e runs/korean-t5-tokenizer/tokenizer.json ] || python "$root/train_tokenizer.py" \
  --tokenizer_name="$model" --train_file="$KOREAN" --vocab_size=32000 --output_dir=runs/korean-t5-tokenizer
exec python "$root/train_seq2seq.py" \
  --config_name="$model" --tokenizer_name=runs/korean-t5-tokenizer --train_file="$KOREAN" \
  --objective=span_corruption --block_size=512 --per_device_train_batch_size=16 --gradient_accumulation_steps=16 \
  --bf16 --optim=adafactor --learning_rate=1e-3 --warmup_ratio=0.02 --weight_decay=0.01 --num_train_epochs=1 \
  --validation_split_percentage=1 --max_eval_samples=500 --eval_steps=500 --save_total_limit=2 \
  --output_dir=runs/korean-t5 "$@"
