"""Tiny encoder-decoders."""

import json
from functools import cache
from pathlib import Path

import pytest
import sentencepiece
import tiny
import torch
import transformers
from tokenizers import processors
from transformers import AutoConfig, AutoModelForSeq2SeqLM

from surefit.diagnosis.tiny import roughened

T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_heads": 4, "num_layers": 2, "dropout_rate": 0.0}


BART = {"d_model": 32, "max_position_embeddings": 128, "dropout": 0.0}


def pieces(folder, name, texts):
    settings = {"vocab_size": 90, "hard_vocab_limit": False, "character_coverage": 1, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_prefix=str(folder / name), **settings
    )
    reader = sentencepiece.SentencePieceProcessor(str(folder / f"{name}.model"))
    return [(reader.id_to_piece(i), reader.get_score(i)) for i in range(3, len(reader))]


def tokenizer_for(kind, folder):
    if kind == "bart":
        tokenizer = tiny.byte_tokenizer(bos_token="<s>", pad_token="<|im_start|>", mask_token="<|im_end|>")
        marks = [("<s>", 1), (tiny.EOS, 0)]
        wrapping = processors.TemplateProcessing(single=f"<s> $A {tiny.EOS}", special_tokens=marks)
        tokenizer.backend_tokenizer.post_processor = wrapping
        return tokenizer
    learned = pieces(folder, "source", [*tiny.sentences(300), "say: >>kor<<"])
    if kind == "marian":
        others = pieces(folder, "target", tiny.sentences(40, 1))
        names = dict.fromkeys(["</s>", "<unk>", *dict(learned + others), "<pad>"])
        (folder / "ids.json").write_text(json.dumps({name: i for i, name in enumerate(names)}))
        files = (str(folder / name) for name in ("source.model", "target.model", "ids.json"))
        return transformers.MarianTokenizer(*files)
    if kind.startswith("mbart"):
        vocab = [(name, 0.0) for name in ("<s>", "<pad>", "</s>", "<unk>")] + learned
        return (transformers.MBart50Tokenizer if kind == "mbart50" else transformers.MBartTokenizer)(
            vocab=vocab
        )
    sentinels = [(f"<extra_id_{i}>", 0.0) for i in reversed(range(20))]
    vocab = [(name, 0.0) for name in ("<pad>", "</s>", "<unk>")] + learned + sentinels
    return transformers.T5Tokenizer(vocab=vocab, extra_ids=20)


@pytest.fixture(scope="session")
def seq2seq_zoo(tmp_path_factory):
    @cache
    def make(kind):
        tokenizer = tokenizer_for(kind, tmp_path_factory.mktemp("pieces"))
        start = tokenizer.eos_token_id if "bart" in kind else tokenizer.pad_token_id
        ids = {"pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
        ids |= {"decoder_start_token_id": start, "vocab_size": len(tokenizer)}
        sizes = T5 if kind.endswith("t5") else BART | {"forced_eos_token_id": None}
        own = {"tie_word_embeddings": False} if kind == "flan-t5" else {}
        config = AutoConfig.for_model(kind.removeprefix("flan-").removesuffix("50"), **sizes | ids | own)
        torch.manual_seed(0)
        model = AutoModelForSeq2SeqLM.from_config(config)
        model = model if kind == "marian" else roughened(model)  # whose positions are not saved
        if hasattr(model, "final_logits_bias"):
            model.final_logits_bias.normal_()
        if own:
            model.lm_head.weight = torch.nn.Parameter(0.1 * torch.randn_like(model.lm_head.weight))
        folder = tiny.save(tmp_path_factory.mktemp(kind), model, tokenizer)
        edit_config(folder, **own)
        return folder

    return make


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
