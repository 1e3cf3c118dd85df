"""The self-test's tiny models and data, and those that only the tests need."""

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from surefit.selftest.tiny import (  # noqa: F401
    EOS,
    FAMILIES,
    VOCABULARY,
    byte_tokenizer,
    make_model,
    pair_rows,
    save,
    sentences,
    write_rows,
)

CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)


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
