"""The self-test's tiny models and data, and those that only the tests need."""

import copy
import json
import random

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from surefit.architectures.parts import auto_class
from surefit.diagnosis.tiny import (  # noqa: F401
    EOS,
    SPECIAL,
    VOCABULARY,
    byte_pairs,
    pair_rows,
    roughened,
    sentences,
    write_rows,
)

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


ARCHITECTURES = {
    "gpt_neox": {"intermediate_size": 64},
    "gpt2": {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "gptj": {"rotary_dim": 4},
    # Grouped heads, tied embeddings, and a pad token that is also the stop token.
    "llama": {"intermediate_size": 64, "head_dim": 8}
    | {"num_attention_heads": 8, "num_key_value_heads": 4, "tie_word_embeddings": True, "pad_token_id": 0},
}
FAMILIES = ("gpt_neox", "gpt2", "gptj", "llama")
MODERN = {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 8, "pad_token_id": 1}
WINDOWED = MODERN | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
SCALED = {
    "embedding_multiplier": 3.0,
    "logits_scaling": 2.0,
    "residual_multiplier": 0.5,
    "attention_multiplier": 0.2,
}
LINEAR = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA_ROPE = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 1e4, "factor": 8.0},
}
OTHERS = {  # every window is shorter than any row of `pair_rows`
    "qwen2": WINDOWED | {"use_sliding_window": True},
    "qwen3": WINDOWED | {"use_sliding_window": True},
    "mistral": MODERN | {"sliding_window": 5},
    "gemma2": WINDOWED | {"final_logit_softcapping": 0.5, "attn_logit_softcapping": 0.5},
    "gemma3_text": WINDOWED | {"rope_parameters": GEMMA_ROPE, "query_pre_attn_scalar": 12},
    "exaone4": WINDOWED,
    "smollm3": MODERN | {"no_rope_layers": [1, 0]},
    "granite": MODERN | SCALED,
    # As Granite 4.0 350M is: no experts and no Mamba layer, and an MLP whose gate and values are one matrix.
    "granitemoehybrid": MODERN
    | SCALED
    | {"layer_types": ["attention"] * 2, "position_embedding_type": "rope"}
    | {"num_local_experts": 0, "num_experts_per_tok": 0, "shared_intermediate_size": 64, "mamba_n_heads": 8},
    "phi3": MODERN,
    "gpt_oss": WINDOWED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "mixtral": MODERN | {"num_local_experts": 4, "output_router_logits": True},
    "lfm2": MODERN | {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "qwen3_5_text": MODERN | LINEAR | {"layer_types": ["linear_attention", "full_attention"]},
    "xmod": {"intermediate_size": 32},  # it must be told a language
    "mamba": {"state_size": 4},
    "bloom": {},  # it has attention code of its own, and so takes the plain path
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
MULTIMODAL = {  # the language model, and the tower
    "gemma3": ("gemma3_text", _TOWER | {"image_size": 32}),
    "mistral3": ("mistral", _TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": (
        "qwen3_5_text",
        {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 32},
    ),
}


def make_model(kind, **changes):
    if kind not in MULTIMODAL:
        sizes = {
            "hidden_size": 32,
            "num_hidden_layers": 4 if kind in FAMILIES else 2,
            "num_attention_heads": 4,
        }
        sizes |= {
            "vocab_size": VOCABULARY,
            "max_position_embeddings": 256,
            "bos_token_id": 0,
            "eos_token_id": 0,
        }
        own = copy.deepcopy((ARCHITECTURES | OTHERS).get(kind, {}))
        config = AutoConfig.for_model(kind, **sizes | own | changes)
        torch.manual_seed(0)
        return roughened(AutoModelForCausalLM.from_config(config))
    language, tower = MULTIMODAL[kind]
    text_config = make_model(language, **changes).config.to_dict()
    config = AutoConfig.for_model(
        kind, text_config=text_config, vision_config=dict(tower), mm_tokens_per_image=4
    )
    return roughened(auto_class(config).from_config(config))


def save(folder, model, tokenizer=None):
    model.save_pretrained(folder)
    (tokenizer or byte_tokenizer()).save_pretrained(folder)
    return folder


def byte_tokenizer(shuffle=None, bos=False, **settings):
    core = byte_pairs()
    if shuffle:  # the same size and pieces, under other ids
        described = json.loads(core.to_str())
        pieces = sorted(set(described["model"]["vocab"]) - set(SPECIAL))
        random.Random(shuffle).shuffle(pieces)
        described["model"]["vocab"] = {piece: i for i, piece in enumerate(SPECIAL + pieces)}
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
