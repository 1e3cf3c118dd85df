"""The flags that every training script takes."""

import copy
import json
import os
import re
import shlex
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self, TypeVar, cast

from surefit import flag_rules, layouts
from surefit.base import commands
from surefit.base.commands import how_to_run
from surefit.base.errors import UsageError
from surefit.base.flags import as_arguments, flag, flags_of, internal, refuse_all
from surefit.base.source import Source
from surefit.layouts import Layout

TEMPLATES = ("chat", "alpaca", "koalpaca", "raw")
DTYPES = ("auto", "float32", "float16", "bfloat16")
SCHEDULES = ("linear", "cosine", "constant", "constant_with_warmup")
STRATEGIES = ("no", "steps", "epoch")
SHARDINGS = ("full_shard", "shard_grad_op", "hybrid_shard", "hybrid_shard_zero2", "no_shard")
_SAME_SHARDINGS = {"true": "full_shard"} | dict.fromkeys(("false", "none", ""), "no_shard")
OPTIMIZERS = ("adamw_torch", "adafactor", "adamw_8bit")
# Fusing and paging change no result.
_SAME_OPTIMIZERS = dict.fromkeys(("adamw_torch_fused", "adamw_torch_xla", "paged_adamw_32bit"), "adamw_torch")
_SAME_OPTIMIZERS |= dict.fromkeys(("adamw_bnb_8bit", "paged_adamw_8bit"), "adamw_8bit")
LORA_FLAGS = (
    "lora_r", "lora_alpha", "lora_dropout", "lora_target_modules", "lora_modules_to_save", "use_rslora",
    "load_in_4bit", "merge_adapter",
)  # fmt: skip
SCORES = (
    "exact_match", "last_number", "math", "json", "json_fields", "token_f1", "chrf", "bleu", "rouge_l",
    "bits_per_byte",
)  # fmt: skip


class DataRules(NamedTuple):
    """How a run gets its rows from its files. A resumed run keeps its original rules: see releases.py."""

    # Raise this number, and add a switch, whenever the same files and flags would give other rows.
    number: int = 4
    skips_licences: bool = True  # licence files in a data folder are not data
    finds_splits: bool = True  # a folder's splits are found by the names of its files
    leaves_out_rows: bool = True  # drops rows that are hidden, marked, empty, out of reach, or held out too
    leaves_out_sources: bool = True  # drops a source of a mix if all its rows are held out
    leaves_out_unanswered: bool = True  # drops prompts with no answer, which a built-in reward cannot score
    reads_choices: bool = True
    masks_history: bool = True  # the earlier turns of a preference pair are not learned
    keeps_cue: bool = True  # the think markup of a generation prompt is kept
    keeps_sides_whole: bool = True  # an encoder-decoder's source and target are not cut by default
    takes_tokenizer_class: bool = True  # tokenizes with the class that the export will be loaded with
    draws_samples: bool = True  # a limited number of rows is drawn by the seed, not taken from the start
    holds_out_by_text: bool = True  # held-out rows are chosen by their text, not by their tokens
    holds_out_equal_rows: bool = True  # equal rows are held out together
    groups_by_tokens: bool = True
    keeps_tokens: bool = True  # the run's rows still give the tokens that they gave at its start
    refuses_flaws: bool = True  # flaws such as wrapped prompts, or a flag that has no effect, are errors
    # The encoding of a file that the run has read before.
    known_encoding: Callable[[Path], str | None] = lambda _: None


TODAY = DataRules()


@dataclass(frozen=True)
class Task:
    """How a script uses a row, if its task is not supervised tuning.

    A row's documents stay together: they are one sequence of the batch, and are left out together.
    """

    columns: tuple[str, ...] = ()  # the columns that each row must have
    # Turns a row into documents, each in the form of a supervised row. With None, rows are supervised ones.
    documents: Callable[[dict[str, Any]], list[dict[str, Any]]] | None = None
    frozen_models: int = 0  # for the planner: how many more models of this size the script holds
    module: str = "surefit.tasks"  # the module whose `Rules` has the task's checks and estimates
    samples: int = 0  # if rows are prompts: how many answers the model samples for each
    sample_tokens: int = 0  # the most tokens in one sampled answer
    # For an encoder-decoder: the settings of its template, and the function that turns a block of running
    # text into a source and a target.
    seq2seq: dict[str, Any] | None = None
    noise: Callable[..., tuple[Any, Any]] | None = None


class Criterion(NamedTuple):
    name: str  # as it is logged, without the prefix "eval_"
    sign: int  # 1 if a lower value is better, and -1 if a higher one is


def criterion_of(flag: str, greater_is_better: bool | None = None) -> Criterion:
    name = flag.rpartition(".py:")[2].removeprefix("eval_")
    if greater_is_better is None:
        greater_is_better = not name.endswith(("loss", "perplexity", "bits_per_byte"))
    return Criterion(name, -1 if greater_is_better else 1)


def criterion_in(flags: Mapping[str, Any]) -> Criterion:
    """The number that chooses a run's best step."""
    return criterion_of(flags.get("metric_for_best_model") or "loss", flags.get("greater_is_better"))


def judged_by(flags: Mapping[str, Any]) -> Criterion:
    """The number that compares runs: the one that chooses the best step, the first --metric, or the loss."""
    criterion = criterion_in(flags)
    metrics = flags.get("metric")
    if criterion.name == "loss" and metrics:
        return criterion_of(metrics[0])
    return criterion


@dataclass(frozen=True)
class Options:
    TRAINS: ClassVar[bool] = True  # a script that trains also recognizes other trainers' flags

    model_name_or_path: str | None = flag(
        None, "Model", "pretrained model: a Hub name or a folder", first=True
    )
    tokenizer_name: str | None = flag(None, "Model", "tokenizer, if not the model's own")
    config_name: str | None = flag(None, "Model", "config or named shape; alone, it means random weights")
    torch_dtype: str | None = flag(
        None,
        "Model",
        "type of the export (default: float32), and of frozen weights",
        choices=DTYPES,
        alias="dtype",
    )
    dropout: float | None = flag(None, "Model", "every dropout rate (default: the model's own)", high=0.99)
    trust_remote_code: bool = flag(False, "Model", "run Python code that comes with the model")
    model_revision: str | None = flag(
        None, "Model", "the model's branch, tag or commit on the Hub (default: main)"
    )
    eos_token: str | None = flag(None, "Model", "the token that ends a text, if not the tokenizer's own")
    resize_embeddings: bool = flag(False, "Model", "add rows for the new tokens of --tokenizer_name")

    train_file: str | None = flag(
        None, "Data", "a file, folder, glob, .list or `datasets` folder", is_path=True, first=True
    )
    validation_file: str | None = flag(
        None, "Data", "held-out data, in the same forms", is_path=True, first=True
    )
    validation_split_percentage: float = flag(
        0, "Data", "share of the training data to hold out", high=99, first=True
    )
    dataset_name: str | None = flag(None, "Data", "a Hub dataset, in place of --train_file")
    dataset_config_name: str | None = flag(
        None, "Data", "the Hub dataset's configuration", alias="dataset_config"
    )
    text_column: str | None = flag(None, "Data", "column of running text", alias="dataset_text_field")
    prompt_column: str | None = flag(None, "Data", "column of prompts")
    response_column: str | None = flag(None, "Data", "column of responses")
    template: str | None = flag(
        None, "Data", "default: chat if the tokenizer has one, else alpaca", choices=TEMPLATES
    )
    train_on_prompt: bool = flag(False, "Data", "learn the prompts as well as the responses")
    block_size: int | None = flag(
        None,
        "Data",
        "cut sequences at this many tokens (default: 1024, or enough for the longest example)",
        low=2,
        high=10**9,
        alias="max_length max_seq_length",
    )
    packing: bool = flag(False, "Data", "fill each sequence with whole examples")
    max_train_samples: int | None = flag(None, "Data", "use N training rows, drawn by --seed", low=1)
    max_eval_samples: int | None = flag(None, "Data", "use N validation rows, drawn by --seed", low=1)
    encoding: str | None = flag(None, "Data", "encoding of the files, such as cp949 (default: detected)")
    data_cache_dir: str | None = flag(None, "Data", "token caches (default: ~/.cache/surefit)", is_path=True)
    overwrite_cache: bool = flag(False, "Data", "tokenize again even if the cache is sound")
    keep_column: tuple[str, ...] = flag(
        (), "Data", "a column of numbers that an edited script finds in batch.columns; repeatable"
    )
    dataset_train_split: str | None = flag(
        None, "Data", "the Hub dataset's split to train on (default: train)"
    )
    dataset_test_split: str | None = flag(None, "Data", "the Hub dataset's split to evaluate on")
    system_prompt: str | None = flag(None, "Data", "for rows that have none; the export's template keeps it")
    chat_template_path: str | None = flag(None, "Data", "a Jinja file, or a tokenizer whose template to use")
    chat_template_kwargs: str | None = flag(None, "Data", "the template's own variables, as a JSON object")
    skip_bad_rows: bool = flag(False, "Data", "leave broken rows out, where the run would be refused")
    ignore_field: tuple[str, ...] = flag((), "Data", "read rows and turns as if they lacked it; repeatable")
    mix: tuple[str, ...] = flag(
        (), "Data", "PATH=WEIGHT, in place of --train_file: a source and its share of the tokens; repeatable"
    )

    num_train_epochs: float = flag(3.0, "Steps", "passes over the data", low=1e-9, high=10**9, first=True)
    max_steps: int = flag(-1, "Steps", "optimizer steps; overrides the epochs when positive", low=-1)
    per_device_train_batch_size: int = flag(
        8, "Steps", "sequences in a micro-batch", low=1, high=10**6, first=True
    )
    per_device_eval_batch_size: int = flag(8, "Steps", "sequences in an evaluation batch", low=1, high=10**6)
    gradient_accumulation_steps: int = flag(1, "Steps", "micro-batches in a step", low=1, high=10**6)
    seed: int = flag(42, "Steps", "decides samples, batch order, dropout and random weights", high=2**32 - 1)
    group_by_tokens: bool = flag(
        True, "Steps", "split each step into micro-batches of even tokens; false splits it by the batch size"
    )
    micro_batch_tokens: int | None = flag(
        None, "Steps", "the most tokens in a micro-batch (default: as batch size and memory allow)", low=1
    )

    optim: str = flag("adamw_torch", "Optimizer", "optimizer", choices=OPTIMIZERS, synonyms=_SAME_OPTIMIZERS)
    # The Job fills in the default learning rate and warm-up, from the table in surefit/schedule.py.
    learning_rate: float = flag(
        None,
        "Optimizer",
        "peak learning rate (default: by the task, the method and the model's size)",
        first=True,
    )
    lr_scheduler_type: str = flag("linear", "Optimizer", "schedule", choices=SCHEDULES)
    warmup_steps: int = flag(
        0, "Optimizer", "steps of linear warm-up, or their share; overrides the ratio", share=True
    )
    warmup_ratio: float | None = flag(
        None, "Optimizer", "warm-up as a share of the run (default: a tenth, up to 100 steps)", high=1
    )
    weight_decay: float = flag(0.0, "Optimizer", "decoupled decay, of matrices only")
    adam_beta1: float = flag(0.9, "Optimizer", "AdamW's first-moment decay", high=0.999999)
    adam_beta2: float = flag(0.999, "Optimizer", "AdamW's second-moment decay", high=0.999999)
    adam_epsilon: float = flag(1e-8, "Optimizer", "AdamW's epsilon")
    max_grad_norm: float = flag(1.0, "Optimizer", "clip the gradient to this norm; 0 turns clipping off")

    fp16: bool = flag(False, "Memory", "float16 arithmetic with loss scaling, on float32 weights")
    bf16: bool = flag(False, "Memory", "bfloat16 arithmetic on float32 weights", first=True)
    gradient_checkpointing: bool = flag(
        False,
        "Memory",
        "recompute activations instead of keeping them",
        alias="activation_checkpointing",
        first=True,
    )
    torch_compile: bool = flag(False, "Memory", "compile the model's blocks")
    low_memory: bool = flag(
        False, "Memory", "bfloat16 weights, updated by Adafactor during the backward pass"
    )
    tf32: bool = flag(False, "Memory", "float32 matrix multiplications in TF32, on GPUs that have it")
    activation_offloading: bool = flag(
        False, "Memory", "for long rows: checkpoint into host memory, and run the MLPs in chunks"
    )

    lora_rank: int = flag(
        0, "LoRA", "train a LoRA adapter of this rank on frozen weights", high=2**16, first=True
    )
    lora_alpha: float | None = flag(
        None, "LoRA", "the adapter is scaled by alpha / rank (default: twice the rank)", low=1e-6, high=10**9
    )
    lora_dropout: float | None = flag(None, "LoRA", "dropout on the adapter's inputs (default: 0)", high=0.99)
    lora_target_modules: tuple[str, ...] = flag(
        (), "LoRA", "names, or a regular expression (default: all-linear)", several=True
    )
    lora_modules_to_save: tuple[str, ...] = flag((), "LoRA", "modules that train in full", several=True)
    use_rslora: bool = flag(False, "LoRA", "scale by alpha / √rank")
    use_peft: bool = flag(
        False, "LoRA", "with TRL's defaults: rank 16, alpha 32, dropout 0.05, and peft's usual targets"
    )
    lora_r: int | None = flag(None, "LoRA", "the rank of --use_peft", low=1, high=2**16)
    load_in_4bit: bool = flag(False, "LoRA", "QLoRA: hold the frozen linear layers in NF4")
    use_bnb_nested_quant: bool = flag(
        False,
        "LoRA",
        "quantize NF4's scales too: 4.1 bits a weight, not 4.5",
        alias="bnb_4bit_use_double_quant",
    )
    merge_adapter: bool = flag(True, "LoRA", "export the merged model; false writes the adapter alone")
    base_model: str | None = flag(None, "LoRA", "the base of an adapter, if not the one that it names")

    output_dir: str = flag(
        "trainer_output", "Output", "folder for the model, checkpoints and metrics", is_path=True, first=True
    )
    overwrite_output_dir: bool = flag(
        False, "Output", "delete what an earlier run wrote there and start anew"
    )
    save_strategy: str = flag("steps", "Output", "when to write checkpoints", choices=STRATEGIES)
    save_steps: float = flag(500, "Output", "steps between checkpoints, or their share", low=1, share=True)
    save_total_limit: int | None = flag(None, "Output", "keep only the newest N checkpoints", low=1)
    resume_from_checkpoint: str | None = flag(
        None, "Output", "a checkpoint to resume from, of any layout", is_path=True
    )
    eval_strategy: str = flag(
        "no",
        "Output",
        "when to evaluate, besides start and end",
        choices=STRATEGIES,
        alias="evaluation_strategy",
    )
    eval_steps: float | None = flag(
        None, "Output", "steps between evaluations (default: --logging_steps)", low=1, share=True
    )
    logging_strategy: str = flag("steps", "Output", "when to log", choices=STRATEGIES)
    logging_steps: float = flag(1, "Output", "steps between log lines", low=1, share=True)
    logging_first_step: bool = flag(False, "Output", "log step 1 too")
    sample_prompt: tuple[str, ...] = flag(
        (), "Output", "answered at each evaluation and checkpoint; repeatable"
    )
    report_to: str = flag(
        "none", "Output", "where else metrics go", choices=("none", "wandb", "tensorboard"), several=True
    )
    run_name: str | None = flag(None, "Output", "name of the run in wandb")
    save_minutes: float | None = flag(
        None, "Output", "also write a checkpoint after this many minutes without one", low=1e-6
    )
    metric: tuple[str, ...] = flag(
        (),
        "Output",
        "score held-out answers at each evaluation: a name, or FILE.py:FUNCTION; repeatable",
        first=True,
    )
    load_best_model_at_end: bool = flag(False, "Output", "export the best step that was evaluated")
    metric_for_best_model: str | None = flag(
        None, "Output", "export the best step by this score or logged number (default: held-out loss)"
    )
    greater_is_better: bool | None = flag(
        None,
        "Output",
        "whether a higher value is best (default: true, except for a loss, a perplexity or bits per byte)",
    )
    early_stopping_patience: int | None = flag(
        None, "Output", "stop after this many evaluations without a new best", low=1
    )

    push_to_hub: bool = flag(False, "Output", "upload the export, with its card, when the run ends")
    hub_model_id: str | None = flag(
        None, "Output", "the model's name on the Hub (default: that of --output_dir)"
    )
    hub_private_repo: bool | None = flag(None, "Output", "false lets everyone read it (default: true)")

    ignore_check: tuple[str, ...] = flag((), "Checks", "train despite this check's error; repeatable")

    nproc_per_node: int | None = flag(
        None, "Layout", "ranks to start (default: one per GPU)", low=1, high=4096
    )
    tensor_parallel_size: int | None = flag(
        None,
        "Layout",
        "devices that share one model (default: all in train_tp.py, 1 on TPU)",
        low=1,
        high=4096,
    )
    fsdp: str = flag(
        "",
        "Layout",
        "what FSDP2 shards, in Trainer's words (default: full_shard)",
        choices=(*SHARDINGS, "offload", "auto_wrap"),
        several=True,
        synonyms=_SAME_SHARDINGS,
    )
    dp_shard_size: int | None = flag(
        None, "Layout", "devices that hold one sharded model; the rest are its replicas", low=1, high=4096
    )
    deepspeed: str | None = flag(None, "Layout", "DeepSpeed config file (default: ZeRO-3)", is_path=True)

    do_train: bool = flag(True, "Accepted", "training always happens")
    do_eval: bool = flag(False, "Accepted", "evaluation happens whenever there is validation data")
    low_cpu_mem_usage: bool = flag(False, "Accepted", "weights always load a piece at a time")
    remove_unused_columns: bool = flag(False, "Accepted", "other columns never reach the model")
    local_rank: int = flag(-1, "Accepted", "set by the deepspeed launcher", low=-1)

    # These fields are not flags.
    layout: Layout = internal(layouts.ONE_DEVICE)
    given: frozenset[str] = internal(frozenset())  # the flags that the user typed
    machines: int = internal(1)  # from the launcher's flags in a command given to diagnose.py
    source: Source | None = internal(None)
    notes: tuple[str, ...] = internal(())  # remarks from reading the command line
    # If --model_name_or_path is an adapter, the Job moves it here, and puts its base in its place.
    adapter: str | None = internal(None)
    adapter_revision: str | None = internal(None)
    trained_tokens: tuple[int, ...] = internal(())  # their embedding rows train beside a new adapter
    data_rules: DataRules = internal(TODAY)

    def __new__(cls, *_: Any, **named: Any) -> Self:
        """Note which fields a Python caller names, since naming a default can differ from leaving it out."""
        self = super().__new__(cls)
        # `dataclasses.replace` names every field, even `given`, so its names say nothing of the caller's.
        vars(self)["named"] = [] if "given" in named else list(named)
        return self

    @property
    def task(self) -> Task | None:
        """A script overrides this, unless it does supervised tuning."""
        return None

    @property
    def reads_rows(self) -> bool:
        """Whether the rows are pairs or prompts, or of another task's form."""
        return bool(self.task and (self.task.documents or self.task.samples))

    @property
    def writes_its_answers(self) -> bool:
        """Whether the rows are only prompts."""
        return bool(self.task and self.task.samples)

    @property
    def weights(self) -> dict[str, float]:
        """The weights of --mix, by path."""
        weights: dict[str, float] = {}
        for entry in self.mix:
            path, _, text = entry.rpartition("=")
            is_number = re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d\d?)?%?", text)
            if not (path and is_number and float(text.rstrip("%"))):
                lack = "no path" if entry.startswith("=") else "no weight above 0"
                message = f"--mix {entry} has {lack}"
                raise UsageError(message, "write --mix korean.txt=3 --mix english.txt=1")
            if path in weights:
                raise UsageError(f"--mix names {path} twice", "name it once, with the sum of its weights")
            weights[path] = float(text[:-1]) / 100 if text.endswith("%") else float(text)
        return weights

    @property
    def data_names(self) -> list[str]:
        return list(self.weights) or [self.train_file or self.dataset_name or ""]

    @property
    def script(self) -> str:
        return self.source.name if self.source else self.layout.script

    @property
    def evaluation_flag(self) -> str | None:
        """A flag that asks for evaluation, and so needs validation data."""
        asked = {
            "do_eval": self.do_eval,
            "eval_steps": self.eval_steps,
            "eval_strategy": self.eval_strategy != "no",
            "metric": bool(self.metric),
        }
        return next((name for name, value in asked.items() if value), None)

    @property
    def keeps_best(self) -> bool:
        return self.load_best_model_at_end or bool(self.early_stopping_patience)

    @property
    def criterion(self) -> "Criterion":
        return criterion_in(vars(self))

    @property
    def judged_by(self) -> "Criterion":
        return judged_by(vars(self))

    def values(self) -> dict[str, Any]:
        """Every flag, as JSON can hold it."""
        values = {name: getattr(self, name) for name in flags_of(type(self))}
        return json.loads(json.dumps(values, default=str))

    def typed(self) -> dict[str, Any]:
        """The flags that the user gave."""
        values = dict(vars(self))
        if self.adapter:  # the user named the adapter, and the Job has put its base in its place
            values |= {"model_name_or_path": self.adapter, "model_revision": self.adapter_revision}
        return {name: values[name] for name in flags_of(type(self)) if name in self.given}

    @property
    def is_a_copy(self) -> bool:
        """Whether the script is a user's own file, and not one that ships with surefit."""
        if not self.source:
            return False
        return Path(self.source.path).resolve() != commands.shipped_script(self.script).resolve()

    def command(self) -> str:
        program = how_to_run(self.script).split()
        if self.source and self.is_a_copy:
            program = ["python", self.source.path]
        return shlex.join(program + as_arguments(self.typed()))

    def with_flags(self, flags: dict[str, Any], layout: Layout) -> Self:
        """These options with other flags, where None removes one. Another layout uses our own script."""
        options, source = (type(self), self.source) if layout == self.layout else (Options, None)
        known = flags_of(options)
        given = {name: value for name, value in (self.typed() | flags).items() if name in known}
        given = {name: value for name, value in given.items() if value is not None}
        return cast(Self, make_options(options, given, layout=layout, source=source, machines=self.machines))

    def revision_of(self, name: str | None) -> str | None:
        """`--model_revision` is the model's, and holds for the config and tokenizer that come with it."""
        if self.adapter and name == self.adapter:
            return self.adapter_revision
        return self.model_revision if name == self.model_name_or_path else None

    @property
    def arithmetic(self) -> str:
        """The name of the compute dtype."""
        if self.fp16:
            return "float16"
        if self.bf16 or self.low_memory:
            return "bfloat16"
        return "float32"


OptionsT = TypeVar("OptionsT", bound=Options)


def make_options(
    options: type[OptionsT], given: dict[str, Any], notes: Iterable[str] = (), **context: Any
) -> OptionsT:
    """Build and check options from the typed flags. `context` sets the other fields, such as the layout.

    A flag that cannot be honoured is refused, never ignored.
    """
    # --train_file and --dataset_name both name the data, so the later one wins, as for a repeated flag.
    overridden = [name for name in given if name in ("train_file", "dataset_name")][:-1]
    if "dataset_name" in overridden:
        overridden.append("dataset_config_name")
    given = {name: value for name, value in given.items() if name not in overridden}
    if 0 < given.get("warmup_steps", 0) < 1:
        given["warmup_ratio"] = given.pop("warmup_steps")
    if (
        given.get("fsdp") == "no_shard"
        and "fsdp" not in context.get("layout", options.layout).supported_flags
    ):
        del given["fsdp"]  # as Trainer's configs turn it off
    notes = list(notes)
    if given.get("use_peft") is False and not given.get("lora_rank"):  # as TRL's configs turn LoRA off
        idle = [name for name in given if name.startswith("lora_") or name == "use_rslora"]
        if idle:
            notes.append(f"--use_peft is false, so these have no effect: --{', --'.join(idle)}")
        given = {name: value for name, value in given.items() if name not in idle}
    opts = options(given=frozenset(given), notes=tuple(notes), **context, **given)
    if not (opts.model_name_or_path or opts.config_name) or not any(opts.data_names):
        raise UsageError(
            "a model and data are needed",
            f"{how_to_run(opts.script)} --model_name_or_path EleutherAI/pythia-70m "
            "--train_file examples/lighthouse.jsonl --output_dir runs/first",
        )
    opts = _with_criterion(opts)
    _refuse_foreign_to_layout(opts)
    implied = {name: value for name, value in _implied(opts).items() if name not in given}
    if opts.use_peft:
        opts = _with_trl_defaults(opts)
    opts = replace(opts, **implied)
    flag_rules.check(opts, flag_rules.OF_TRAINING)
    refuse_revision_of_folder(opts.model_name_or_path, opts.model_revision)
    flag_rules.template_defaults(opts.chat_template_kwargs)
    if opts.keeps_best and opts.eval_strategy == "no":
        names = ("load_best_model_at_end", "early_stopping_patience", "metric_for_best_model")
        name = next(name for name in names if given.get(name))
        fix = "add --eval_steps N, or --eval_strategy epoch"
        raise UsageError(f"--{name} needs evaluations to compare", fix)
    return opts


def _implied(opts: Options) -> dict[str, Any]:
    """The defaults that some flags give to others."""
    implied: dict[str, Any] = {}
    if opts.activation_offloading or opts.low_memory:
        implied["gradient_checkpointing"] = True
    if opts.low_memory:
        implied |= {"optim": "adafactor", "max_grad_norm": 0.0, "torch_dtype": opts.torch_dtype or "bfloat16"}
    if opts.eval_steps:
        implied["eval_strategy"] = "steps"
    if opts.criterion.name != "loss":
        implied["load_best_model_at_end"] = True
    return implied


def _with_trl_defaults(opts: OptionsT) -> OptionsT:
    rank = opts.lora_rank or opts.lora_r or 16
    dropout = 0.05 if opts.lora_dropout is None else opts.lora_dropout
    return replace(opts, lora_rank=rank, lora_alpha=opts.lora_alpha or 32, lora_dropout=dropout)


def _with_criterion(opts: OptionsT) -> OptionsT:
    """Add the score that --metric_for_best_model names to --metric, so that it is computed."""
    name = opts.criterion.name
    named = opts.metric_for_best_model or ""
    is_absent = name not in (criterion_of(each).name for each in opts.metric)
    if is_absent and "metric" in opts.layout.supported_flags and (name in SCORES or ".py:" in named):
        return replace(opts, metric=(*opts.metric, name if name in SCORES else named))
    return opts


_FOR_A_TASK = {
    "deepspeed": "drop it: several GPUs share the model as in ZeRO-3, and --fsdp offload uses the host",
    "tensor_parallel_size": "drop it: several GPUs share the model through FSDP",
    "activation_offloading": "use --gradient_checkpointing in place of --activation_offloading",
    "low_memory": "use --optim adafactor --gradient_checkpointing in place of --low_memory",
}


def _refuse_foreign_to_layout(opts: Options) -> None:
    refused = []
    for name in dict.fromkeys(name for each in layouts.ALL for name in each.supported_flags):
        if getattr(opts, name, False) and name not in opts.layout.supported_flags:
            others = " or ".join(each.script for each in layouts.ALL if name in each.supported_flags)
            fix = f"drop it, or use {others}"
            # Those other scripts do only supervised tuning of decoders, so they cannot run a task.
            if opts.task and opts.layout == layouts.FSDP:
                fix = _FOR_A_TASK.get(name, "drop it")
            refused.append(UsageError(f"{opts.script} cannot honour --{name}", fix))
    if opts.optim == "adamw_8bit" and "adamw_8bit" not in opts.layout.supported_flags:
        message = f"{opts.script} cannot honour --optim adamw_8bit, which needs whole tensors in torch"
        refused.append(UsageError(message, "use --optim adafactor, or another script"))
    if refused:
        raise refuse_all(refused)


def refuse_revision_of_folder(name: str | None, revision: str | None) -> None:
    if name and os.path.isdir(name) and revision not in (None, "main"):
        raise UsageError(f"{name} is a folder, and has no revision {revision}", "drop --model_revision")


def _as_in_training(name: str) -> Any:
    return copy.copy(next(field for field in fields(Options) if field.name == name))


@dataclass(frozen=True)
class DataFlags:
    """The data flags, for the scripts that read data and train no model."""

    train_file: str | None = _as_in_training("train_file")
    mix: tuple[str, ...] = _as_in_training("mix")
    validation_file: str | None = _as_in_training("validation_file")
    dataset_name: str | None = _as_in_training("dataset_name")
    dataset_config_name: str | None = _as_in_training("dataset_config_name")
    dataset_train_split: str | None = _as_in_training("dataset_train_split")
    dataset_test_split: str | None = _as_in_training("dataset_test_split")
    text_column: str | None = _as_in_training("text_column")
    prompt_column: str | None = _as_in_training("prompt_column")
    response_column: str | None = _as_in_training("response_column")
    max_train_samples: int | None = _as_in_training("max_train_samples")
    encoding: str | None = _as_in_training("encoding")
    skip_bad_rows: bool = _as_in_training("skip_bad_rows")
    ignore_field: tuple[str, ...] = _as_in_training("ignore_field")

    @property
    def names_data(self) -> bool:
        return bool(self.train_file or self.dataset_name or self.mix)

    def data(self, **others: Any) -> Options:
        """These flags as a trainer's options, which the data code takes."""
        given = {name: value for name in flags_of(DataFlags) if (value := getattr(self, name))}
        return make_options(Options, given | {"config_name": "none"} | others)
