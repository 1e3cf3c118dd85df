"""Read a DeepSpeed config, and reconcile it with the command line so that each value has one source."""

import copy
import difflib
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from surefit.base import commands
from surefit.base.errors import Finding, Severity, UserError, first_line
from surefit.base.flags import flags_of
from surefit.options import Options
from surefit.schedule import warmup_steps

DEFAULT = {"zero_optimization": {"stage": 3}}  # as ds_configs/zero3.json
# The flag that each key stands for. Where two keys set one flag, the later wins, as it does in DeepSpeed.
_FLAGS = {
    "train_micro_batch_size_per_gpu": "per_device_train_batch_size",
    "gradient_accumulation_steps": "gradient_accumulation_steps",
    "optimizer.params.max_grad_norm": "max_grad_norm",
    "gradient_clipping": "max_grad_norm",
    "fp16.enabled": "fp16",
    "bf16.enabled": "bf16",
    "optimizer.params.lr": "learning_rate",
    "optimizer.params.betas.0": "adam_beta1",
    "optimizer.params.betas.1": "adam_beta2",
    "optimizer.params.eps": "adam_epsilon",
    "optimizer.params.weight_decay": "weight_decay",
    "scheduler.params.warmup_max_lr": "learning_rate",
    "scheduler.params.warmup_num_steps": "warmup_steps",
}
_SCHEDULERS = {"WarmupLR": "constant_with_warmup", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
# The script does the work of these keys itself, and hands the keys of `_PASSED_ON` to the engine.
_OURS = ("train_batch_size", "optimizer", "scheduler", "activation_checkpointing")
_PASSED_ON = (
    "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping", "fp16", "bf16",
    "zero_optimization", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer", "steps_per_print",
    "wall_clock_breakdown", "memory_breakdown", "dump_state", "communication_data_type", "prescale_gradients",
    "gradient_predivide_factor", "disable_allgather", "data_types", "comms_logger", "flops_profiler",
    "timers", "tensorboard", "csv_monitor", "aio", "log_level",
)  # fmt: skip
_INNER_KEYS = {
    "optimizer": ("type", "params", "legacy_fusion"),
    "optimizer.params": (
        "lr",
        "betas",
        "eps",
        "weight_decay",
        "max_grad_norm",
        "torch_adam",
        "adam_w_mode",
        "bias_correction",
    ),
    "scheduler": ("type", "params"),
}


@dataclass
class ZeroConfig:
    name: str
    json: dict[str, Any]  # with every "auto" removed
    opts: Options  # with the JSON's fixed values taken in
    honoured: dict[str, Any] = field(default_factory=dict)  # the flags that the JSON has set
    findings: list[Finding] = field(default_factory=list)

    def get(self, path: str) -> Any:
        return dict(_entries(self.json)).get(path)

    @property
    def stage(self) -> int:
        stage = self.get("zero_optimization.stage")
        return stage if isinstance(stage, int) else 0

    def offloads(self, what: str) -> bool:
        """Whether "optimizer" or "param" is offloaded to the host."""
        old_key = {"optimizer": "cpu_offload", "param": "cpu_offload_param"}[what]
        device = self.get(f"zero_optimization.offload_{what}.device")
        is_asked = device == "cpu" or bool(self.get(f"zero_optimization.{old_key}"))
        lowest_stage = 3 if what == "param" else 1
        return is_asked and self.stage >= lowest_stage

    @property
    def accumulates_in_float32(self) -> bool:
        """Whether 16-bit gradients are added up in float32.

        By default DeepSpeed adds them up in 16 bits, and only stages 2 and 3 can do otherwise.
        """
        accumulates = self.opts.gradient_accumulation_steps > 1 or bool(self.opts.micro_batch_tokens)
        is_rounded = self.opts.arithmetic != "float32" and accumulates
        return is_rounded and self.stage >= 2 and self.get("data_types.grad_accum_dtype") in (None, "fp32")

    @property
    def scheduler(self) -> dict[str, Any] | None:
        return self.json.get("scheduler") if self.get("scheduler.type") in _SCHEDULERS else None

    def describe(self) -> str:
        offloads = "".join(f", {what} offload" for what in ("optimizer", "param") if self.offloads(what))
        line = f"DeepSpeed ZeRO-{self.stage}{offloads} ({self.name})"
        taken = " ".join(f"--{name} {value}" for name, value in self.honoured.items())
        return f"{line}; the config sets {taken}" if taken else line

    def learning_rate(self, step: int, steps: int) -> float:
        """The learning rate by DeepSpeed's own scheduler, whose warm-up is logarithmic by default."""
        import torch
        from deepspeed.runtime import lr_schedules

        kind = self.get("scheduler.type")
        warmup = warmup_steps(self.opts, steps)
        skipped = 0 if warmup else 2  # DeepSpeed always warms up for two steps; start after them
        settings = {**self.json["scheduler"].get("params", {}), "warmup_num_steps": warmup + skipped}
        if kind != "WarmupLR":
            settings["total_num_steps"] = settings.get("total_num_steps", steps) + skipped
        if kind != "WarmupCosineLR":
            settings["warmup_max_lr"] = self.opts.learning_rate
        optimizer = torch.optim.SGD([torch.zeros(1)], self.opts.learning_rate)
        scheduler = getattr(lr_schedules, kind)(
            optimizer, last_batch_iteration=step - 1 + skipped, **settings
        )
        return scheduler.get_lr()[0]

    def for_engine(self, hidden: int, ranks: int) -> dict[str, Any]:
        opts = self.opts
        config = copy.deepcopy({key: value for key, value in self.json.items() if key in _PASSED_ON})
        # Buckets are sized to the model, as transformers does for "auto". The defaults take gigabytes.
        buckets = {"reduce_bucket_size": hidden**2}
        if self.stage == 2 and self.offloads("optimizer"):
            # A gradient that is larger than the bucket stays on the GPU until the backward pass has ended.
            buckets["reduce_bucket_size"] *= 8  # enough for the matrices of a dense MLP
        if self.stage == 3:
            buckets["stage3_prefetch_bucket_size"] = int(0.9 * hidden**2)
            buckets["stage3_param_persistence_threshold"] = 10 * hidden
        if self.stage < 2:  # these stages reduce gradients when the step ends, so there is nothing to overlap
            config.setdefault("zero_optimization", {})["overlap_comm"] = False
        if self.accumulates_in_float32:
            config["data_types"] = config.get("data_types", {}) | {"grad_accum_dtype": "fp32"}
        return config | {
            "train_batch_size": opts.per_device_train_batch_size * opts.gradient_accumulation_steps * ranks,
            "train_micro_batch_size_per_gpu": opts.per_device_train_batch_size,
            "gradient_accumulation_steps": opts.gradient_accumulation_steps,
            "managed_gradient_accumulation": False,  # the script ends each step, which may be short
            "gradient_clipping": opts.max_grad_norm,
            "fp16": config.get("fp16", {}) | {"enabled": opts.fp16},
            "bf16": config.get("bf16", {}) | {"enabled": opts.bf16},
            "zero_optimization": buckets | config.get("zero_optimization", {}),
            "zero_force_ds_cpu_optimizer": False,  # torch's fused AdamW needs no compiler
            "zero_allow_untested_optimizer": True,  # ZeroState refuses such a one, and says what would work
        }

    def refusals_of_deepspeed(self) -> Iterator[Finding]:
        """Check the config against DeepSpeed's schemas, which would otherwise object only after loading."""
        from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
        from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
        from pydantic import ValidationError

        blocks = {
            "zero_optimization": DeepSpeedZeroConfig,
            "fp16": DeepSpeedFP16Config,
            "bf16": DeepSpeedBF16Config,
        }
        for name, schema in blocks.items():
            try:
                schema(**self.json.get(name, {}))
                continue
            except ValidationError as error:
                problems = [f"{'.'.join(map(str, (name, *e['loc'])))}: {e['msg']}" for e in error.errors()]
            except (AssertionError, ValueError) as error:
                problems = [f"{name}: {first_line(error)}"]
            message = f"{self.name}: DeepSpeed refuses {'; '.join(problems)}"
            yield Finding("deepspeed-config", "error", message, "correct the key or its value, or remove it")

    def report(self, severity: Severity, message: str, fix: str) -> None:
        self.findings.append(Finding("deepspeed-config", severity, f"{self.name}: {message}", fix))


def _entries(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Everything in a JSON value, by dotted path."""
    items: Iterable[tuple[Any, Any]] = ()
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list):
        items = enumerate(value)
    for key, inner in items:
        yield f"{path}{key}", inner
        yield from _entries(inner, f"{path}{key}.")


def _tidied(value: Any) -> Any:
    """Drop each "auto", spell "bfloat16" as "bf16", and turn sizes written like 1e9 into integers."""
    if isinstance(value, dict):
        return {
            "bf16" if key == "bfloat16" else key: _tidied(inner)
            for key, inner in value.items()
            if inner != "auto"
        }
    return int(value) if isinstance(value, float) and value.is_integer() else value


def read(opts: Options, ranks: int) -> ZeroConfig:
    config = ZeroConfig(opts.deepspeed or "the default config", _tidied(_load(opts.deepspeed)), opts)
    if not opts.deepspeed:
        config.json["zero_optimization"]["stage"] = _highest_stage(opts)[0]
    _check_keys(config)
    conflicts = [*_take_flags(config), *_take_batch_size(config, ranks), *_take_scheduler(config)]
    if config.opts.fp16 and config.opts.bf16:
        conflicts.append("fp16 and bf16 are both on")
    if conflicts:
        config.report("error", "; ".join(conflicts), 'make them agree, or write "auto" in the config')
    _check_features(config)
    _check_accumulation(config)
    return config


def _highest_stage(opts: Options) -> tuple[int, str]:
    """The highest ZeRO stage that can train this run, and why no higher one can."""
    if opts.optim == "adamw_8bit":
        return 0, "--optim adamw_8bit keeps its state in blocks that ZeRO's flat shards would cut"
    if opts.load_in_4bit:
        return 2, "--load_in_4bit packs weights, which ZeRO-3 cannot partition"
    return 3, ""


def _load(path: str | None) -> dict[str, Any]:
    import hjson  # DeepSpeed's own reader, which allows comments

    try:
        if path:
            loaded = hjson.loads(commands.shipped_path(path).read_text("utf-8-sig"), object_pairs_hook=dict)
        else:
            loaded = DEFAULT
        blocks = ("fp16", "bf16", "data_types", "zero_optimization", *_INNER_KEYS)
        wrong = [key for key, value in _entries(loaded) if key in blocks and not isinstance(value, dict)]
        if wrong or not isinstance(loaded, dict):
            raise ValueError(f"{wrong[0] if wrong else 'it'} must be an object")
    except (OSError, ValueError) as error:
        fix = "mend it, start from a file in ds_configs/, or drop --deepspeed for ZeRO-3"
        raise UserError(f"cannot read {path}: {first_line(error)}", fix, "deepspeed-config") from None
    return loaded


def _check_keys(config: ZeroConfig) -> None:
    known = {"": (*_PASSED_ON, *_OURS), **_INNER_KEYS}
    number_or_boolean = r"[-+]?[\d.]+(e[-+]?\d+)?|true|false"
    for path, value in _entries(config.json):
        block, _, key = path.rpartition(".")
        if isinstance(value, str) and re.fullmatch(number_or_boolean, value, re.IGNORECASE):
            config.report("error", f'{path} is the text "{value}"', f"write {value.lower()} without quotes")
        elif block in known and key not in known[block]:
            if near := difflib.get_close_matches(key, known[block], 1, 0.8):
                config.report("error", f"{path} is no DeepSpeed key", f"did you mean {near[0]}?")
            else:
                config.report("warning", f"{path} is not supported here, and has no effect", "remove it")


def _take(config: ZeroConfig, name: str, value: Any) -> None:
    config.honoured[name] = value
    config.opts = replace(config.opts, **{name: value})


def _take_flags(config: ZeroConfig) -> Iterator[str]:
    """Take the config's values for the flags that the user has not given, and yield each conflict."""
    for path, name in _FLAGS.items():
        value = config.get(path)
        current = getattr(config.opts, name)
        if value is None or value == "auto":
            continue
        fits = type(value) is type(current) or (type(value), type(current)) == (int, float)
        limits = flags_of(Options)[name]
        if not fits or not limits.low <= value <= limits.high:
            yield f"{path} cannot be {value!r}"
        elif name == "warmup_steps" and "warmup_ratio" in config.opts.given:
            yield f"{path} is {value} but --warmup_ratio is {config.opts.warmup_ratio}"
        elif name not in config.opts.given:
            _take(config, name, type(current)(value))
        elif not math.isclose(value, current):
            yield f"{path} is {value} but --{name} is {current}"


def _take_batch_size(config: ZeroConfig, ranks: int) -> Iterator[str]:
    """Derive from train_batch_size whichever of its factors is not set otherwise, and yield any conflict."""
    total = config.get("train_batch_size")
    if not isinstance(total, int):
        return
    micro, accumulation = "per_device_train_batch_size", "gradient_accumulation_steps"
    settled = config.opts.given | set(config.honoured)
    for free, other in ((micro, accumulation), (accumulation, micro)):
        share, rest = divmod(total, ranks * getattr(config.opts, other))
        if free not in settled and share > 0 and not rest:
            _take(config, free, share)
            break
    factors = getattr(config.opts, micro), getattr(config.opts, accumulation), ranks
    if math.prod(factors) != total:
        product = f"--{micro} {factors[0]} × --{accumulation} {factors[1]} × {ranks} ranks"
        yield f"train_batch_size is {total} but {product} is {math.prod(factors)}"


def _take_scheduler(config: ZeroConfig) -> Iterator[str]:
    if "scheduler" not in config.json:
        return
    # A config with a scheduler of its own gets no default warm-up.
    opts = config.opts = replace(config.opts, warmup_ratio=config.opts.warmup_ratio or 0.0)
    kind = config.get("scheduler.type")
    length = config.get("scheduler.params.total_num_steps")
    if kind not in _SCHEDULERS:
        yield f"scheduler.type {kind} is not one of {', '.join(_SCHEDULERS)}"
        return
    if "lr_scheduler_type" not in opts.given:
        _take(config, "lr_scheduler_type", _SCHEDULERS[kind])
    elif not _SCHEDULERS[kind].startswith(opts.lr_scheduler_type):
        yield f"scheduler.type is {kind} but --lr_scheduler_type is {opts.lr_scheduler_type}"
    if length and opts.max_steps > 0 and length != opts.max_steps:
        yield f"scheduler.params.total_num_steps is {length} but --max_steps is {opts.max_steps}"
    try:
        config.learning_rate(1, 10**9)
    except (TypeError, ValueError) as error:
        yield f"scheduler.params: {first_line(error)}"


def _check_features(config: ZeroConfig) -> None:
    stage, reason = _highest_stage(config.opts)
    if reason and config.stage > stage:
        config.report("error", reason, f"use ds_configs/zero{stage}.json, or drop --deepspeed")
    if config.opts.optim == "adafactor":
        message = "Adafactor needs each weight's rows and columns, and ZeRO flattens weights into shards"
        config.report("error", message, "use --optim adamw_torch, or train_fsdp.py for Adafactor")
    for what, lowest in ("optimizer", 1), ("param", 3):
        if config.get(f"zero_optimization.offload_{what}.device") == "cpu" and config.stage < lowest:
            message = f"offload_{what} has no effect at stage {config.stage}"
            config.report(
                "error" if what == "optimizer" else "note",
                message,
                "use ds_configs/zero3_offload.json, or remove it",
            )
    kind = str(config.get("optimizer.type") or "AdamW")
    is_coupled = config.get("optimizer.params.adam_w_mode") is False and config.opts.weight_decay
    is_uncorrected = config.get("optimizer.params.bias_correction") is False
    if kind.lower() not in ("adam", "adamw", "fusedadam", "cpuadam") or is_coupled or is_uncorrected:
        message = f"this {kind} optimizer is not AdamW, which checkpoints need"
        config.report("error", message, "remove the optimizer block")
    if config.get("fp16.min_loss_scale") == 0:
        severity: Severity = "error" if config.opts.fp16 else "warning"
        config.report(severity, "fp16.min_loss_scale 0 lets the loss scale fall to nothing", "set it to 1")
    if any(value == "nvme" for _, value in _entries(config.json)):
        config.report("error", "state on NVMe cannot be read into checkpoints", 'offload to "cpu"')
    if config.get("zero_optimization.offload_optimizer.ratio") not in (None, 1):
        config.report(
            "error", "a partial offload needs DeepSpeed's own optimizer", "remove offload_optimizer.ratio"
        )
    if config.get("zero_force_ds_cpu_optimizer"):
        config.report(
            "warning",
            "offload uses torch's AdamW here, which needs no compiler",
            "remove zero_force_ds_cpu_optimizer",
        )
    if config.json.get("activation_checkpointing") and not config.opts.gradient_checkpointing:
        config.report(
            "warning", "activation_checkpointing does not reach this model", "pass --gradient_checkpointing"
        )


def _check_accumulation(config: ZeroConfig) -> None:
    opts = config.opts
    fix = "use stage 2 or 3, which add them up in float32"
    if config.stage >= 2 or opts.arithmetic == "float32":
        return
    if config.get("data_types.grad_accum_dtype") not in (None, "fp16" if opts.fp16 else "bf16"):
        config.report(
            "error", f"ZeRO-{config.stage} cannot keep gradients in another type than the model's", fix
        )
    elif opts.bf16 and opts.gradient_accumulation_steps >= 16:
        message = (
            f"ZeRO-{config.stage} adds up {opts.gradient_accumulation_steps} micro-batches' gradients in "
            "bfloat16, and each sum is rounded: about 1 % of the gradient is lost at 64"
        )
        config.report("warning", message, fix)
