"""Tiny tokenizers, models and data, all made on the spot. The sentences are model-written."""

import json
import random
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerFast

EOS = "<|endoftext|>"
VOCABULARY = 401  # odd, so that it divides among no ranks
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


def byte_tokenizer(shuffle: int | None = None, bos: bool = False, **settings: Any) -> PreTrainedTokenizerFast:
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    special = [EOS, "<s>", "<|im_start|>", "<|im_end|>"]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY, special_tokens=special, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator(sentences(300) + ["### Instruction:\n\n### Response:\n"] * 50, trainer)
    if shuffle:  # the same size and pieces, under other ids
        described = json.loads(core.to_str())
        pieces = sorted(set(described["model"]["vocab"]) - set(special))
        random.Random(shuffle).shuffle(pieces)
        described["model"]["vocab"] = {piece: i for i, piece in enumerate(special + pieces)}
        core = Tokenizer.from_str(json.dumps(described))
    if bos:
        core.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
        settings["bos_token"] = "<s>"
    return PreTrainedTokenizerFast(tokenizer_object=core, **{"eos_token": EOS} | settings)


_MODERN = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES: dict[str, dict[str, Any]] = {
    "gpt_neox": {"intermediate_size": 64},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gptj": {"rotary_dim": 4},
    # Grouped heads, tied embeddings, and a pad token that is also the stop token.
    "llama": _MODERN
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True, "pad_token_id": 0},
}
FAMILIES = ("gpt_neox", "gpt2", "gptj", "llama")


def make_model(kind: str, **changes: Any) -> PreTrainedModel:
    sizes = {"hidden_size": 32, "num_hidden_layers": 4 if kind in FAMILIES else 2, "vocab_size": VOCABULARY}
    sizes |= {"num_attention_heads": 4, "max_position_embeddings": 256}
    config = AutoConfig.for_model(
        kind, **sizes | {"bos_token_id": 0, "eos_token_id": 0} | ARCHITECTURES.get(kind, {}) | changes
    )
    torch.manual_seed(0)
    return roughened(AutoModelForCausalLM.from_config(config))


def roughened(model: PreTrainedModel) -> PreTrainedModel:
    with torch.no_grad():  # zero biases, unit norms and flat attention would hide a misplaced slice
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or not any(part in name for part in ("embed", "wte", "lm_head")):
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def save(folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast | None = None) -> Path:
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder
