"""A tiny tokenizer, model and data, all made on the spot. The sentences are model-written."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedModel, PreTrainedTokenizerFast

EOS = "<|endoftext|>"
SPECIAL = [EOS, "<s>", "<|im_start|>", "<|im_end|>"]
VOCABULARY = 401  # a prime, so that no number of ranks divides it evenly
_PARTS = (
    ["the keeper", "a sailor", "my sister", "the old pilot", "등대지기는", "смотритель"],
    ["lights", "cleans", "watches", "paints", "매일 닦는다", "зажигает"],
    ["the lamp", "a small boat", "the north stairs", "every window", "큰 등불을", "старый маяк"],
    ["at dusk.", "before the storm.", "in winter.", "on Monday.", "아침마다.", "каждый вечер."],
)


def sentences(count: int, seed: int = 0) -> list[str]:
    generator = random.Random(seed)
    return [" ".join(map(generator.choice, _PARTS)) for _ in range(count)]


def pair_rows(count: int, seed: int = 0) -> list[dict[str, str]]:
    def text(sentence_count: int, salt: int) -> str:
        return " ".join(sentences(sentence_count, seed * 10**6 + salt))

    return [
        {"prompt": text(1 + i % 2, 2 * i), "completion": text(1 + i * 7 % 3, 2 * i + 1)} for i in range(count)
    ]


def write_rows(path: Path, rows: list[dict[str, Any]]) -> Path:
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def byte_pairs() -> Tokenizer:
    """A byte-level BPE, trained on the sentences."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(sentences(300) + ["### Instruction:\n\n### Response:\n"] * 50, trainer)
    return core


def save_llama(folder: Path, ranks: int) -> None:
    """A Llama with grouped heads, a tied head and an odd vocabulary, whose layers divide among `ranks`."""
    shape = {"num_attention_heads": 4 * ranks, "num_key_value_heads": 2 * ranks, "head_dim": 8}
    shape |= {"hidden_size": 16 * ranks, "intermediate_size": 32 * ranks, "num_hidden_layers": max(4, ranks)}
    tokens = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = LlamaConfig(**shape, **tokens, max_position_embeddings=256, tie_word_embeddings=True)
    torch.manual_seed(0)
    model = roughened(AutoModelForCausalLM.from_config(config))
    model.config.save_pretrained(folder)
    PreTrainedTokenizerFast(tokenizer_object=byte_pairs(), eos_token=EOS).save_pretrained(folder)
    # The model's own save_pretrained imports DeepSpeed, and this process must stay off the GPUs.
    save_file(dict(model.named_parameters()), folder / "model.safetensors", {"format": "pt"})


def roughened(model: PreTrainedModel) -> PreTrainedModel:
    """Add noise to the weights. Zero biases, unit norms and flat attention would hide a misplaced slice."""
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or not any(part in name for part in ("embed", "wte", "lm_head")):
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model
