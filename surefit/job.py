"""`Job` holds all that is known about a run before weights load. Trainers and diagnose.py share it."""

import copy
import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from datetime import date
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from surefit import releases, schedule
from surefit.architectures import adapters, hub, lora, pretrained, weights
from surefit.base import commands, storage, user_code
from surefit.base.errors import Finding, Skip, UsageError, UserError
from surefit.base.ranks import ALONE, Ranks
from surefit.base.source import Source as Code
from surefit.data import batches
from surefit.data.batches import DEFAULT_BLOCK, MicroBatch, Split
from surefit.data.corpus import Corpus
from surefit.data.mix import Mix
from surefit.data.seq2seq import Seq2SeqTemplate
from surefit.data.splits import Source, has_plain_answers, lay_out, open_data
from surefit.data.templates import Template
from surefit.flag_rules import template_defaults
from surefit.kernels import loss
from surefit.layouts import Layout
from surefit.options import TODAY, OptionsT, Task
from surefit.record import Found, Reading
from surefit.start import StartingModel, resolve

if TYPE_CHECKING:  # these modules import this one
    from surefit import tasks
    from surefit.planning import rules
    from surefit.planning.cards import Card

REHEARSING = "SUREFIT_REHEARSING"  # diagnose.py sets this environment variable to the path of a lock
HELD_OUT_PARTS = 20  # sweep.py splits the held-out rows into this many parts to compare two runs


def _files_of(functions: Iterable[str]) -> list[Path]:
    """The files of those function names that have the form FILE.py:FUNCTION."""
    return sorted({commands.shipped_path(name.rpartition(":")[0]) for name in functions if ".py:" in name})


class Sizing(NamedTuple):
    """Micro-batch size, loss chunk size and weight caching. The defaults use the least memory."""

    tokens: int = 0  # micro-batches are filled to this many tokens; with 0, the flags decide their number
    loss_chunk: int = loss.CHUNK
    keeps_rounded: bool = False  # whether the weights' 16-bit copies last for the whole step


class Job(StartingModel, Generic[OptionsT]):
    opts: OptionsT
    rules: "rules.Rules"  # the checks and estimates of the layout
    task_rules: "tasks.Rules"

    def __init__(self, opts: OptionsT, ranks: Ranks = ALONE, devices: int | None = None) -> None:
        self.ranks = ranks
        self.output_dir = Path(opts.output_dir).expanduser()
        # diagnose.py sets these three when it plans for GPUs that this machine does not have.
        self.gpu_memory: float | None = None  # in GiB
        self.card: Card | None = None  # the kind of GPU, if it is known
        self.gpus: int | None = None
        self.has_speedups = True  # whether the planner may count on the speed-ups that our scripts call
        self.shares_prefixes = True  # whether the planner may count on `speedups.share_prefixes`
        self.initial_loss: Any = None  # the loss before training, for the run's closing lines
        # The rows that are evaluated. A rehearsal has no time for all of them.
        self.held_out_part = slice(2 if REHEARSING in os.environ else None)
        self.scores_by_part: dict[str, list[float]] = {}  # of the last evaluation, by --metric
        self.found = Found.of(opts, self.output_dir)
        self.earlier = earlier = self.found.earlier(opts.overwrite_output_dir)
        hub.pin(earlier.commits if earlier else {})
        new = Reading(TODAY.number, bool(opts.block_size), date.today().isoformat(), encodings={})
        reading = earlier.reading if earlier else new
        # Ranks may start on both sides of midnight.
        self.reading = reading._replace(day=ranks.on_first(lambda: reading.day))
        # If neither the flag nor the resumed run gives a block size, the data decides it.
        self.given_block_size = opts.block_size or (earlier and earlier.block_size)

        super().__init__(self._naming_the_base(opts))
        self._apply_options(self.opts, devices or ranks.size)
        self._planned: dict[tuple, PreTrainedModel] = {}
        self.vocabulary_size = self.adapted.config.get_text_config().vocab_size  # an adapter may change it

        self.template = self._template()
        self.block_size = self.given_block_size or min(DEFAULT_BLOCK, self.positions or DEFAULT_BLOCK)
        self.notes: list[Finding] = []  # from reading the data
        self.caches: list[Corpus] = []
        self.sources: list[Source] = []
        self.validation: Split | None = None
        self._train: Split | None = None

    def _template(self, **variables: Any) -> Template:
        opts = self.opts
        day = date.fromisoformat(self.reading.day)
        if opts.task and opts.task.seq2seq:
            limit = pretrained.position_limit(self.config)
            return Seq2SeqTemplate(self.tokenizer, opts.task.seq2seq, limit, opts.data_rules)
        source = pretrained.load_chat_template(opts.chat_template_path, opts.trust_remote_code)
        variables |= template_defaults(opts.chat_template_kwargs)
        template = Template(
            self.tokenizer, opts.template, opts.system_prompt, source, variables, day, opts.data_rules
        )
        template.stop_ids += [i for i in self.task_rules.stop_ids(self) if i not in template.stop_ids]
        return template

    def _naming_the_base(self, opts: OptionsT) -> OptionsT:
        return replace(adapters.with_its_base(opts), data_rules=self.reading.data_rules)

    def _apply_options(self, opts: OptionsT, devices: int) -> None:
        """Set all that follows from the options and the number of devices, such as the global batch size."""
        task = opts.task or Task()
        self.task_rules = import_module(task.module).Rules()
        hidden_size = getattr(self.sizes, "hidden_size", schedule.SMALL)
        self.default_rate = schedule.default_rate(
            opts, self.task_rules.rates, hidden_size, self.config.model_type
        )
        # A run keeps the defaults that it began with. A ratio of None stands for the rule in schedule.py.
        self.defaults = {"learning_rate": self.default_rate, "warmup_ratio": None}
        if self.earlier:
            self.defaults |= self.earlier.identity["defaults"]
        self.opts, self.rules = resolve(schedule.with_defaults(opts, self.defaults), devices, self)
        self.devices = devices
        self.sizing = Sizing()
        self.model_parallel = self.rules.model_parallel
        self.data_parallel = max(1, devices // self.model_parallel)
        on_each_rank = self.opts.per_device_train_batch_size * self.opts.gradient_accumulation_steps
        self.global_batch = on_each_rank * self.data_parallel
        self.copies = max(1, task.samples)  # how often each row appears in a step
        if self.global_batch % self.copies:
            message = f"a step's {self.global_batch} completions are no whole groups of {self.copies}"
            raise UsageError(message, "make the batch size × accumulation × ranks a multiple of that")

    def with_flags(self, flags: dict[str, Any], layout: Layout, devices: int) -> "Job | None":
        """For planning: the same model and data under other flags, or None if those would be refused.

        A flag whose value is None is removed.
        """
        changed = copy.copy(self)
        try:
            opts = self._naming_the_base(self.opts.with_flags(flags, layout))
            changed._apply_options(opts, devices)
            changed.adapted  # noqa: B018 (peft may refuse the model)
        except UserError:
            return None
        return changed

    @property
    def adapted(self) -> PreTrainedModel:
        """The skeleton with its adapter, if any. The parameters that require a gradient here will train."""
        if not self.opts.lora_rank:
            return self.skeleton
        key = (self.skeleton, self.opts.lora_rank)  # the planner tries other flags on copies of this job
        if key not in self._planned:
            self._planned[key] = lora.planned(self.skeleton, self.opts)
        return self._planned[key]

    @cached_property
    def first_skeleton(self) -> PreTrainedModel:
        """The skeleton as the config alone describes it, before any weight file is seen."""
        trust = self.opts.trust_remote_code
        return releases.first_skeleton(self.declared_config, self.config, self.skeleton, trust)

    def load_data(self) -> None:
        stops_thinking = self.template.thinks_unless_told and has_plain_answers(self.opts)
        if stops_thinking:
            self.template = self._template(enable_thinking=False)
        self._data = open_data(self.opts, self.template, self.opts.block_size or self.positions, self.ranks)
        self.caches = self._data.caches
        self.set_block_size(self.block_sizes()[-1])
        if self.opts.system_prompt and not self.has_examples:
            message = "--system_prompt goes before prompts, and this data is running text or token ids"
            raise UsageError(message, "drop it, or give rows with a prompt and a response")
        self.notes = [note for cache in self.caches for note in cache.notes]
        if stops_thinking:
            message = "the answers have no reasoning, so the model is trained and exported with thinking off"
            self.notes.append(Finding("prompt-mismatch", "note", message))

    def block_sizes(self) -> list[int]:
        """Candidate block sizes, in rising order. The last holds every example that fits the model."""
        if self.given_block_size:
            return [self.given_block_size]
        lengths = self._data.example_lengths()
        most = self.positions or 2**31
        if isinstance(self.template, Seq2SeqTemplate) and not len(lengths):
            return [self.template.text_block]
        # Attention kernels take lengths in multiples of 128.
        rounded = -(-lengths[lengths <= most] // 128) * 128
        return np.unique(np.append(rounded, 0).clip(min(DEFAULT_BLOCK, most), most)).tolist()

    def set_block_size(self, size: int) -> None:
        self.block_size = size
        self._train, self.validation, self.sources = lay_out(self._data, self.opts, size, self.reading.cuts)
        template = self.template
        noise = self.opts.task and self.opts.task.noise
        if noise and isinstance(template, Seq2SeqTemplate) and not self.has_examples:
            for split in self.splits:
                split.noise = lambda ids, step, number: template.document(*noise(ids, template, step, number))
            # Build the longest sequence once, so that any failure comes now and not during training.
            self.train.batch(np.argsort(self.train.sequence_lengths)[-1:])

    @property
    def train(self) -> Split:
        if self._train is None:
            raise Skip("the data could not be read")
        return self._train

    @property
    def splits(self) -> list[Split]:
        return [self.train] if self.validation is None else [self.train, self.validation]

    @property
    def has_examples(self) -> bool:
        return any(source.cache.kind == "examples" for source in self.train.sources)

    @property
    def held_out(self) -> list[Split]:
        """The validation data, source by source."""
        return [] if self.validation is None else self.validation.sources

    def by_source(self) -> list["Job"]:
        """For the checks: a copy of this job for each source of --mix, as if that were the only one."""
        views = [copy.copy(self) for _ in self.sources]
        for view, source in zip(views, self.sources, strict=True):
            _, view._train, view.validation = source
        return views if self.opts.mix and views else [self]

    @cached_property
    def code(self) -> Code | None:
        """The script, with any files of reward functions: a change in either trains another model."""
        rewards = _files_of(getattr(self.opts, "reward_funcs", ()))
        return self.opts.source and self.opts.source.with_files(rewards)

    @cached_property
    def imported_code(self) -> dict[str, str]:
        """The hashes of the user's other files that decide the model, such as those that `code` imports."""
        opts = self.opts
        script = [Path(opts.source.path)] if opts.source else []
        scorers = _files_of(opts.metric) if opts.keeps_best else []
        hashes = {}
        for path in script + _files_of(getattr(opts, "reward_funcs", ())) + scorers:
            for name, file in user_code.with_its_imports(path).items():
                is_in_code = file == path.resolve() and path not in scorers  # `code` has its hash
                if not is_in_code and (found := Code.of(file)):
                    hashes[name] = found.hash
        return hashes

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.train.epoch_length * self.copies // self.global_batch)

    @property
    def steps(self) -> int:
        opts = self.opts
        if opts.max_steps > 0:
            return opts.max_steps
        steps = math.ceil(opts.num_train_epochs * self.steps_per_epoch)
        earlier = self.earlier
        if opts.data_rules.keeps_tokens or not earlier:
            return steps
        # An earlier release tokenized these rows differently. They may now fill fewer steps than the run
        # has already taken.
        lengths = ("num_train_epochs", "max_steps")
        if all(earlier.options.get(name) == getattr(opts, name) for name in lengths):
            return earlier.finished or max([steps, *self.found.saved])
        return steps

    @property
    def passes(self) -> list[float]:
        """How often the run goes over each source."""
        if isinstance(self.train, Mix):
            rows = self.steps * self.global_batch / self.copies
            return list(self.train.passes * rows / max(1, self.train.epoch_length))
        return [self.steps / max(1, self.steps_per_epoch)]

    def interval(self, strategy: str, steps: float) -> int | None:
        """The steps between two logs, evaluations or saves, if there are any."""
        if strategy == "epoch":
            return max(1, self.steps_per_epoch)
        if strategy != "steps":
            return None
        if steps < 1:  # a share of the run
            return max(1, math.ceil(steps * self.steps))
        return int(steps)

    def learning_rate(self, step: int) -> float:
        return self.rules.learning_rate(step, self.steps)

    def rate_factor(self, step: int) -> float:
        """The factor by which the schedule multiplies each base learning rate in this step."""
        return self.learning_rate(step) / self.opts.learning_rate if self.opts.learning_rate else 0.0

    def sequences(self, step: int) -> np.ndarray:
        if not len(self.train):
            return np.arange(0)
        return self.train.step(step, self.global_batch // self.copies, self.opts.seed).repeat(self.copies)

    def rows(self, step: int) -> list[dict[str, Any]]:
        """For a script with a task: the step's rows, with all their columns."""
        return self.train.batch(self.sequences(step)).rows

    def micro_batches(self, step: int, data_rank: int = 0) -> Iterator[MicroBatch]:
        """A step's micro-batches, split by the batch size unless --micro_batch_tokens is given."""
        if self.opts.micro_batch_tokens:
            return self.grouped_batches(step, data_rank)
        size = self.opts.per_device_train_batch_size
        return self.train.micro_batches(self.sequences(step), size, data_rank, self.data_parallel)

    @property
    def groups_by_tokens(self) -> bool:
        opts = self.opts
        is_default = opts.data_rules.groups_by_tokens and not (self.rules.pads_rows or opts.low_memory)
        return opts.group_by_tokens and (is_default or bool(opts.micro_batch_tokens))

    @property
    def fills_micro_batches(self) -> bool:
        """Whether `micro_batch_tokens`, and not the accumulation, decides the number of micro-batches."""
        is_asked = bool(self.opts.micro_batch_tokens or self.sizing.tokens)
        return is_asked and "micro_batch_tokens" in self.opts.layout.supported_flags

    @property
    def micro_batch_tokens(self) -> int:
        """The most tokens that any micro-batch holds."""
        opts = self.opts
        longest = self.train.longest_batch
        size = opts.per_device_train_batch_size
        if self.rules.pads_rows:
            return size * self.block_size
        if not opts.micro_batch_tokens:
            return self.sizing.tokens or longest(size)
        return min(max(opts.micro_batch_tokens, longest(1)), longest(size * opts.gradient_accumulation_steps))

    def grouped_batches(self, step: int, data_rank: int = 0) -> Iterator[MicroBatch]:
        """A step's micro-batches, balanced by tokens. Their number varies, but all ranks have as many."""
        if not self.groups_by_tokens:
            return self.micro_batches(step, data_rank)
        sequences = self.sequences(step)
        lengths = self.train.sequence_lengths[sequences]
        if self.fills_micro_batches:
            groups = batches.fewest_groups(lengths, self.micro_batch_tokens, self.data_parallel)
        else:  # as many as a split by the batch size gives, since fuller ones are not known to fit in memory
            rounds = -(-len(sequences) // (self.opts.per_device_train_batch_size * self.data_parallel))
            groups = batches.balanced_groups(lengths, rounds * self.data_parallel)
        targets = self.train.step_targets(sequences)
        return (self.train.batch(sequences[own], targets) for own in groups[data_rank :: self.data_parallel])

    def eval_batches(self, data_rank: int | None = None, source: Split | None = None) -> Iterator[MicroBatch]:
        """One data rank's share of the validation data, or all of it. `source` is one of `held_out`."""
        split = self.validation if source is None else source
        assert split is not None
        size = self.opts.per_device_eval_batch_size
        sequences = self.held_out_sequences(split)
        if data_rank is None:
            return split.micro_batches(sequences, size)
        return split.micro_batches(sequences, size, data_rank, self.data_parallel)

    def held_out_sequences(self, source: Split | None = None) -> np.ndarray:
        split = self.validation if source is None else source
        return np.arange(len(split or ()))[self.held_out_part]

    def step_seed(self, step: int, stream: int = 0) -> int:
        """Dropout is seeded anew at each step, so a resumed run needs no saved random state."""
        return int(storage.hash_value([self.opts.seed, step, stream])[:8], 16)

    @cached_property
    def serving(self) -> Template:
        """The template saved with the model. Running text teaches none, so none is added by default."""
        # "alpaca" is only the default for a tokenizer that has no template of its own.
        if self.has_examples or self.opts.template or self.template.name != "alpaca":
            return self.template
        return Template(self.tokenizer, "raw")

    def empty_model(self) -> PreTrainedModel:
        """The model with shapes and no storage, for a script to shard and fill."""
        model = weights.empty_model(self.training_config(), self.opts.trust_remote_code)
        if self.rules.splits_model:
            model.resize_token_embeddings = weights.refuse_resizing
        return model

    @property
    def frozen_dtype(self) -> str:
        """The dtype of the frozen weights under an adapter.

        On a GPU, weights that are stored in 16 bits are held in the compute dtype, so that their memory does
        not double under --bf16 or --fp16.
        """
        on_gpu = self.gpu_memory or torch.cuda.is_available() or torch.backends.mps.is_available()
        stays_small = on_gpu and not self.opts.torch_dtype and self.stored_dtype != "float32"
        return self.opts.arithmetic if stays_small else self.export_dtype
