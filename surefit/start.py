"""What a run starts from: its model, as far as is known without the weights, and its final options."""

import copy
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from importlib import import_module
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from surefit import fast_path
from surefit.architectures import adapters, hub, pretrained, quantized, vocabulary, weights
from surefit.architectures.parts import is_seq2seq
from surefit.base import libraries
from surefit.base.errors import UsageError, UserError
from surefit.options import Options, OptionsT
from surefit.record import Record


class StartingModel:
    """A model's config, tokenizer, weight files and skeleton (the model with shapes but no storage)."""

    earlier: Record | None  # the record of the run that this one resumes, if any

    def __init__(self, opts: Options) -> None:
        self.opts = opts
        model = opts.model_name_or_path or opts.config_name or ""
        config = opts.config_name or model
        tokenizer = opts.tokenizer_name or model
        self.config = pretrained.load_config(config, opts.trust_remote_code, opts.revision_of(config))
        self.declared_config = copy.deepcopy(self.config)  # as its file has it
        self.sizes = self.config.get_text_config()
        self._require_right_script()
        # An encoder-decoder's positions limit each side, and not a whole document.
        self.positions = None if is_seq2seq(self.config) else pretrained.trained_positions(self.config)
        quantization = quantized.take_settings(self.config)
        self.quantization = quantization if opts.model_name_or_path else None
        if quantized.bits_of(self.quantization):
            libraries.require(f"the quantized {model}", "bitsandbytes")

        # Train with the tokenizer's class that the export will be loaded with.
        decides_class = pretrained.decides_tokenizer_class(self.config)
        takes_class = decides_class and opts.data_rules.takes_tokenizer_class
        self.tokenizer = pretrained.load_tokenizer(
            tokenizer,
            opts.trust_remote_code,
            opts.revision_of(tokenizer),
            self.config if opts.adapter or takes_class else None,
        )
        self.tokenizer_as_loaded = pretrained.state_of(self.tokenizer)
        if opts.eos_token is not None:
            pretrained.set_end_token(self.tokenizer, opts.eos_token)
        pretrained.require_end_token(self.tokenizer)
        self.tokenized_with = len(self.tokenizer)  # to notice tokens that a script adds too late
        if is_seq2seq(self.config) and not opts.model_name_or_path:
            pretrained.follow_tokenizer(self.config, self.tokenizer)

        self.stored_rows = getattr(self.sizes, "vocab_size", 0)  # of the embedding in the weight files
        self.new_tokens: vocabulary.Spellings = {}
        if opts.resize_embeddings:
            self._add_new_tokens()
        # The skeleton is only for inspection, and must never be changed.
        self.skeleton = weights.empty_model(self.training_config(), self.opts.trust_remote_code)
        self.parameters = self.skeleton.num_parameters()
        self._has_seen_weights = False
        self._weight_files: weights.TensorFiles | None = None
        self.follow_weight_files()

    def _require_right_script(self) -> None:
        opts = self.opts
        trains_seq2seq = bool(opts.task and opts.task.seq2seq)
        if is_seq2seq(self.config) == trains_seq2seq:
            return
        name = opts.model_name_or_path or opts.config_name
        if trains_seq2seq:
            message = f"{name} is no encoder-decoder"
            fix = "use train_single.py"
        else:
            message = f"{name} is an encoder-decoder"
            fix = "use train_seq2seq.py"
            if opts.task:
                fix = "choose a decoder-only model: train_seq2seq.py does only supervised tuning"
        raise UserError(f"{message}, so {opts.script} cannot train it", fix, "architecture")

    @cached_property
    def own_tokenizer(self) -> PreTrainedTokenizerBase:
        """The model's own tokenizer, which may differ from --tokenizer_name."""
        opts = self.opts
        if opts.model_name_or_path and opts.tokenizer_name not in (None, opts.model_name_or_path):
            with suppress(UserError):  # the model may come without a tokenizer
                return pretrained.load_tokenizer(
                    opts.model_name_or_path, opts.trust_remote_code, opts.model_revision
                )
        return self.tokenizer

    def _add_new_tokens(self) -> None:
        if self.opts.adapter:
            message = f"--resize_embeddings cannot change the adapter {self.opts.adapter}"
            raise UsageError(message, "drop the flag, or start from a merged model")
        self.new_tokens = vocabulary.new_tokens(self.own_tokenizer, self.tokenizer, self.stored_rows)
        self.sizes.vocab_size = max([self.stored_rows, *(i + 1 for i in self.new_tokens)])

    @property
    def stored_skeleton(self) -> PreTrainedModel:
        """The skeleton with the embedding size of the weight files, before new tokens are added."""
        if not self.new_tokens:
            return self.skeleton
        config = self.training_config()
        config.get_text_config().vocab_size = self.stored_rows
        return weights.empty_model(config, self.opts.trust_remote_code)

    def weight_files(self, download: bool = True) -> weights.TensorFiles | None:
        """The starting model's weight files. They are kept open, since the export reads them again."""
        name = self.opts.model_name_or_path
        if not name:
            return weights.TensorFiles([])
        if not self._weight_files and (paths := hub.weight_files(name, self.opts.model_revision, download)):
            self._weight_files = weights.TensorFiles(paths)
        return self._weight_files

    def require_weight_files(self) -> weights.TensorFiles:
        if files := self.weight_files():
            return files
        raise UserError(
            f"no weights were found for {self.opts.model_name_or_path}, or one of its shards is absent",
            "check the folder; for random weights, use --config_name",
            "missing-weights",
        )

    def follow_weight_files(self) -> None:
        """Untie the head if the weight files hold a separate one, whatever the config says.

        This does nothing until the files are downloaded.
        """
        with suppress(UserError):  # the check `missing-weights` reports files that cannot be read
            if self._has_seen_weights:
                return
            files = self.weight_files(download=False)
            if not files:
                return
            self._has_seen_weights = True
            if self.skeleton.all_tied_weights_keys and weights.has_own_head(self.skeleton, files):
                if is_seq2seq(self.config):  # there, the config's switch would untie the embeddings too
                    self.config._has_own_head = True
                else:
                    self.config.tie_word_embeddings = self.sizes.tie_word_embeddings = False
                self.skeleton = weights.empty_model(self.training_config(), self.opts.trust_remote_code)
                self.parameters = self.skeleton.num_parameters()

    @cached_property
    def verdict(self) -> fast_path.Verdict:
        """Whether the model can train padding-free. In a run, every rank takes rank 0's verdict."""
        return fast_path.judge(self.skeleton)

    def training_config(self) -> PreTrainedConfig:
        return pretrained.for_training(self.config, self.opts.dropout)

    @property
    def stored_dtype(self) -> str:
        return pretrained.stored_dtype(self.config)

    @property
    def export_dtype(self) -> str:
        if self.opts.torch_dtype == "auto":
            return self.stored_dtype
        return self.opts.torch_dtype or "float32"


# From the flags that were typed to the options that hold. The result is `job.opts`.


def resolve(opts: OptionsT, devices: int, start: StartingModel) -> tuple[OptionsT, Any]:
    """Add what the layout's own config and the starting model imply. Also returns the layout's `Rules`."""
    rules = import_module(opts.layout.module).Rules(opts, devices)
    opts = rules.opts
    if not opts.lora_rank:
        return opts, rules
    implied: dict[str, Any] = {}
    is_in_four_bits = quantized.bits_of(start.quantization) == 4
    if is_in_four_bits and not rules.partitions_weights and "load_in_4bit" not in opts.given:
        implied["load_in_4bit"] = True
    if opts.arithmetic == "float32" and not rules.casts_model:
        # Frozen 16-bit weights make the compute dtype 16-bit, and float16 then needs loss scaling.
        dtype = start.stored_dtype if opts.torch_dtype == "auto" else opts.torch_dtype
        implied |= {"fp16": dtype == "float16", "bf16": dtype == "bfloat16"}
    if start.new_tokens:
        implied |= _for_new_tokens(opts, rules, start)
    opts = replace(opts, **implied)
    if "load_in_4bit" in implied:  # the layout's rules may depend on this flag
        rules = type(rules)(opts, devices)
    adapters.refuse_variants(opts, rules.partitions_weights)
    return opts, rules


def _for_new_tokens(opts: Options, rules: Any, start: StartingModel) -> dict[str, Any]:
    """The options that train the embeddings of new tokens beside the adapter.

    Only the new rows train where that is possible. Otherwise the whole embedding and head do.
    """
    if start.config.is_encoder_decoder:
        raise UsageError("an encoder-decoder's new tokens cannot train under LoRA", "tune all its weights")
    tables = vocabulary.tables_of(start.skeleton)
    layers = {name.split(".")[-2] for name in tables}
    whole = set(opts.lora_modules_to_save)
    is_zero3 = rules.partitions_weights and rules.casts_model
    has_bias = len(tables) > 2  # peft saves no rows of a bias
    whole_before_resuming = start.earlier.opts.lora_modules_to_save if start.earlier else ()
    if is_zero3 or has_bias or layers & {*whole, *whole_before_resuming}:
        return {"lora_modules_to_save": tuple(sorted(whole | layers))}
    if layers & {*opts.lora_target_modules}:
        raise UsageError("a table with new tokens cannot have an adapter too", "name other target modules")
    return {"trained_tokens": tuple(sorted(start.new_tokens))}
