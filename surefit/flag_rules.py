"""Tables of the rules between flags. All the rules that a command breaks are reported at once."""

import codecs
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from surefit.base.errors import UsageError
from surefit.base.flags import refuse_all


class Rule(NamedTuple):
    is_broken: Callable[[Any], object]  # takes the options, and returns a true value if they break the rule
    message: str  # in which {name} stands for that flag's value
    fix: str = "drop it"


def check(opts: Any, rules: Iterable[Rule]) -> None:
    broken = [rule for rule in rules if rule.is_broken(opts)]
    if broken:
        raise refuse_all([UsageError(rule.message.format_map(vars(opts)), rule.fix) for rule in broken])


def excludes(first: str, second: str) -> Rule:
    message = f"--{first} and --{second} exclude each other"
    return Rule(lambda opts: getattr(opts, first) and getattr(opts, second), message, "drop one of them")


def needs(name: str, *others: str) -> Rule:
    """The flag `name` needs at least one of the `others`."""
    wanted = " or ".join(f"--{other}" for other in others)

    def is_broken(opts: Any) -> bool:
        return getattr(opts, name) and not any(getattr(opts, other) for other in others)

    return Rule(is_broken, f"--{name} needs {wanted}", f"add {wanted}")


def template_defaults(text: str | None) -> dict[str, Any]:
    with suppress(ValueError):
        settings = json.loads(text or "{}")
        if isinstance(settings, dict) and all(name.isidentifier() for name in settings):
            return settings
    fix = """write it as '{"enable_thinking": false}', in single quotes"""
    raise UsageError(f"--chat_template_kwargs {text} is not a JSON object of names", fix)


def _is_unknown(encoding: str | None) -> bool:
    try:
        return not codecs.lookup(encoding or "utf-8")
    except LookupError:
        return True


def _has_own_template(name: str) -> Rule:
    return Rule(
        lambda opts: opts.template not in (None, "chat") and getattr(opts, name),
        f"--template {{template}} and --{name} exclude each other",
        "drop one of them",
    )


# These rules hold for the trainers, and also for generate.py and compare.py.
OF_TEXT = [
    _has_own_template("chat_template_path"),
    _has_own_template("chat_template_kwargs"),
    Rule(
        lambda opts: _is_unknown(opts.encoding),
        "--encoding {encoding} is unknown",
        "try utf-8, cp949 or cp1251",
    ),
]
_LOW_MEMORY = "--low_memory applies each gradient and frees it during the backward pass"
OF_TRAINING = [
    *OF_TEXT,
    excludes("fp16", "bf16"),
    excludes("mix", "train_file"),
    excludes("mix", "dataset_name"),
    excludes("validation_file", "validation_split_percentage"),
    excludes("validation_file", "dataset_test_split"),
    excludes("validation_split_percentage", "dataset_test_split"),
    excludes("low_memory", "lora_rank"),
    excludes("low_memory", "fp16"),
    excludes("low_memory", "micro_batch_tokens"),
    needs("response_column", "prompt_column"),
    needs("dataset_config_name", "dataset_name"),
    needs("model_revision", "model_name_or_path"),
    needs("load_in_4bit", "model_name_or_path"),
    needs("use_bnb_nested_quant", "load_in_4bit"),
    needs("micro_batch_tokens", "group_by_tokens"),
    Rule(
        lambda opts: opts.text_column and opts.prompt_column and not opts.mix,
        "--text_column and --prompt_column exclude each other",
        "drop one of them",
    ),
    Rule(
        lambda opts: opts.prompt_column and not (opts.response_column or opts.reads_rows),
        "--prompt_column needs --response_column",
        "add --response_column",
    ),
    Rule(
        lambda opts: opts.lora_rank and opts.lora_r not in (None, opts.lora_rank),
        "--lora_r and --lora_rank disagree",
        "drop one of them",
    ),
    Rule(
        lambda opts: opts.writes_its_answers and opts.metric,
        "--metric needs rows with answers, and this run reads only their prompts",
    ),
    Rule(
        lambda opts: opts.reads_rows and opts.packing,
        "--packing: a task's rows cannot fill sequences of one length",
    ),
    Rule(
        lambda opts: opts.reads_rows and opts.layout.on_jax,
        "JAX needs sequences of one length, which a task's rows are not",
        "use torch",
    ),
    Rule(
        lambda opts: not opts.do_train,
        "--do_train false: this script always trains",
        "use diagnose.py or generate.py",
    ),
    Rule(
        lambda opts: opts.max_steps == 0,
        "--max_steps 0 would train nothing",
        "use diagnose.py to look at a run without training",
    ),
    Rule(
        lambda opts: opts.criterion == ("loss", -1),
        "--greater_is_better would choose the highest loss",
    ),
    Rule(
        lambda opts: opts.activation_offloading and not opts.gradient_checkpointing,
        "--activation_offloading needs --gradient_checkpointing",
        "drop one of the two",
    ),
    Rule(
        lambda opts: opts.low_memory and opts.max_grad_norm,
        f"{_LOW_MEMORY}, before the global norm that --max_grad_norm needs is known",
        "drop --max_grad_norm: Adafactor clips each update by itself",
    ),
    Rule(
        lambda opts: opts.low_memory and opts.gradient_accumulation_steps > 1,
        f"{_LOW_MEMORY}, so there is nothing for --gradient_accumulation_steps to add to",
        "raise --per_device_train_batch_size instead",
    ),
    Rule(
        lambda opts: opts.low_memory and opts.optim != "adafactor",
        "--low_memory needs --optim adafactor",
        "drop --optim",
    ),
    Rule(
        lambda opts: opts.low_memory and not opts.gradient_checkpointing,
        "--low_memory needs --gradient_checkpointing",
        "drop --gradient_checkpointing false",
    ),
    *(
        Rule(
            lambda opts, name=name: name in opts.given and opts.optim == "adafactor",  # type: ignore[misc]
            f"Adafactor has no --{name}",
            "drop the flag, or use --optim adamw_torch",
        )
        for name in ("adam_beta1", "adam_beta2", "adam_epsilon")
    ),
]
