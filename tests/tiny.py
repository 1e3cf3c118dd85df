"""Tiny tokenizers, models and data, all made on the spot."""

import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

EOS = "<|endoftext|>"
VOCABULARY = 401  # odd, so that it divides among no ranks
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
_PARTS = (
    ["the keeper", "a sailor", "my sister", "the old pilot", "등대지기는", "смотритель"],
    ["lights", "cleans", "watches", "paints", "매일 닦는다", "зажигает"],
    ["the lamp", "a small boat", "the north stairs", "every window", "큰 등불을", "старый маяк"],
    ["at dusk.", "before the storm.", "in winter.", "on Monday.", "아침마다.", "каждый вечер."],
)


def sentences(count, seed=0):
    generator = random.Random(seed)
    return [" ".join(map(generator.choice, _PARTS)) for _ in range(count)]


def pair_rows(count, seed=0):
    def text(sentence_count, salt):
        return " ".join(sentences(sentence_count, seed * 10**6 + salt))

    return [
        {"prompt": text(1 + i % 2, 2 * i), "completion": text(1 + i * 7 % 3, 2 * i + 1)} for i in range(count)
    ]


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows), encoding="utf-8")
    return path


def byte_tokenizer(shuffle=None, bos=False, **settings):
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


def piece_tokenizer(texts, spaces=True, normalizer=None):
    """In SentencePiece's manner: a space marker before the text, and an unknown token."""
    core = Tokenizer(models.BPE(unk_token="<unk>"))
    if normalizer:
        core.normalizer = normalizer
    core.pre_tokenizer = (
        pre_tokenizers.Metaspace(prepend_scheme="first") if spaces else pre_tokenizers.Whitespace()
    )
    core.decoder = decoders.Metaspace(prepend_scheme="first")
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        special_tokens=["</s>", "<unk>"],
        initial_alphabet=list("\n0#:IRnstrucioepx"),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(tokenizer_object=core, eos_token="</s>", unk_token="<unk>")


_MODERN = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8}
ARCHITECTURES = {
    "gpt_neox": {"intermediate_size": 64},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gptj": {"rotary_dim": 4},
    # Grouped heads, tied embeddings, and a pad token that is also the stop token.
    "llama": _MODERN
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True, "pad_token_id": 0},
    "qwen2": _MODERN,
    "qwen3": _MODERN,
    "mistral": _MODERN | {"sliding_window": 5},
    "gemma2": _MODERN | {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5, "pad_token_id": 1},
    "mixtral": _MODERN | {"num_local_experts": 4, "output_router_logits": True},
    "mamba": {"state_size": 4},
}
FAMILIES = ("gpt_neox", "gpt2", "gptj", "llama")


def make_model(kind, **changes):
    sizes = {"hidden_size": 32, "num_hidden_layers": 4 if kind in FAMILIES else 2, "vocab_size": VOCABULARY}
    if kind != "mamba":
        sizes |= {"num_attention_heads": 4, "max_position_embeddings": 256}
    config = AutoConfig.for_model(
        kind, **sizes | {"bos_token_id": 0, "eos_token_id": 0} | ARCHITECTURES[kind] | changes
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    with torch.no_grad():  # zero biases, unit norms and flat attention would hide a misplaced slice
        for name, parameter in model.named_parameters():
            if parameter.ndim == 1 or not any(part in name for part in ("embed", "wte", "lm_head")):
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def save(folder, model, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder


def pretrain(model, tokenizer):
    """Enough plain training for the model to know its tokenizer."""
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    ids = torch.tensor([i for text in sentences(1500) for i in [*tokenizer.encode(text), 0]])
    for _ in range(150):
        batch = torch.stack([ids[start : start + 48] for start in torch.randint(len(ids) - 48, (8,))])
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


class Zoo:
    def __init__(self, folder):
        self.folder = folder

    def __getitem__(self, name):
        if not (self.folder / name).exists():
            if name == "trained":
                save(
                    self.folder / name,
                    pretrain(make_model("gpt_neox", num_hidden_layers=2), byte_tokenizer()),
                )
            elif name == "other_tokenizer":
                byte_tokenizer(shuffle=1).save_pretrained(self.folder / name)
            else:
                save(self.folder / name, make_model(name))
        return self.folder / name

    def tokenizer(self, name="gpt_neox"):
        return AutoTokenizer.from_pretrained(self[name])
