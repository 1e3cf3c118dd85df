#!/usr/bin/env bash
# Teach SmolLM2-360M Korean on one 16 GB card, with a quarter of English so that it keeps that.
# KOREAN and ENGLISH name your corpora. docs/languages.md explains the steps.
# 1,000 new tokens pay from an estimated 3 MB of Korean on. With ten times that or more, raise ADD_TOKENS.
# Further flags override those of the training.
set -euo pipefail
root="$(dirname "$0")/.."
model="${MODEL:-HuggingFaceTB/SmolLM2-360M}"
: "${KOREAN:?name a Korean corpus}" "${ENGLISH:?name an English corpus}"
[ -e runs/korean-tokenizer/tokenizer.json ] || python "$root/train_tokenizer.py" \
  --tokenizer_name="$model" --train_file="$KOREAN" --add_tokens="${ADD_TOKENS:-1000}" --output_dir=runs/korean-tokenizer
exec python "$root/train_single.py" \
  --model_name_or_path="$model" --tokenizer_name=runs/korean-tokenizer --resize_embeddings \
  --mix="$KOREAN=3" --mix="$ENGLISH=1" --validation_split_percentage=1 --max_eval_samples=500 \
  --output_dir=runs/korean --block_size=1024 --per_device_train_batch_size=4 --gradient_accumulation_steps=16 \
  --fp16 --gradient_checkpointing --learning_rate=2e-4 --warmup_ratio=0.02 --num_train_epochs=1 \
  --eval_steps=200 --save_total_limit=2 "$@"
