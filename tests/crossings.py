"""The features that can meet in a run, and a set of cases in which each pair of them does."""

import json
import random
from collections import Counter
from functools import cache
from itertools import combinations, product
from pathlib import Path
from typing import NamedTuple

import covertable
from running import batch

SEED = "surefit"
ON_FSDP = ("fsdp", "dpo", "grpo", "distill", "seq2seq")


class Layout(NamedTuple):
    scripts: tuple[str, ...]
    ranks: int
    data_ranks: int  # those that get different rows
    flags: str = ""


LAYOUTS = {
    "alone": Layout(("single",), 1, 1),
    "fsdp-alone": Layout(ON_FSDP, 1, 1),
    "fsdp-2": Layout(ON_FSDP, 2, 2, "--fsdp full_shard"),
    "fsdp-3": Layout(ON_FSDP, 3, 3, "--fsdp shard_grad_op"),
    "fsdp-replicas": Layout(ON_FSDP, 2, 2, "--dp_shard_size 1"),
    "fsdp-2x2": Layout(ON_FSDP, 4, 4, "--dp_shard_size 2"),
    "tp-2": Layout(("tp",), 2, 1),
    "tp-2x2": Layout(("tp",), 4, 2, "--tensor_parallel_size 2"),
    "pp-2": Layout(("pp",), 2, 1),
    "zero-0": Layout(("deepspeed",), 2, 2),
    "zero-2": Layout(("deepspeed",), 2, 2),
    "zero-3": Layout(("deepspeed",), 2, 2),
    "jax-2x2": Layout(("tpu",), 4, 2, "--tensor_parallel_size 2"),
}
FLAGS = {
    "adapter": {"full": "", "lora": "--lora_rank 4", "qlora": "--lora_rank 4 --load_in_4bit"},
    "precision": {"fp32": "", "bf16": "--bf16", "fp16": "--fp16"},
    "optimizer": {
        "adamw": "--adam_epsilon 1e-6",  # at 1e-8, Adam would scale rounding noise up to whole steps
        "adafactor": "--optim adafactor",
        "8bit": "--optim adamw_8bit --adam_epsilon 1e-6",
    },
    "activations": {"kept": "", "recomputed": "--gradient_checkpointing"},
}
# Tied with grouped heads; learned positions; windows and capped logits; experts; recurrent; the plain path.
DECODERS = ("llama", "gpt2", "gemma2", "mixtral", "qwen3_5", "bloom")
ENCODER_DECODERS = ("t5", "bart")
# The first value of each axis is the plainest.
AXES = {
    "script": ("single", *ON_FSDP, "tp", "pp", "deepspeed", "tpu"),
    "layout": tuple(LAYOUTS),
    **{axis: tuple(values) for axis, values in FLAGS.items()},
    "offload": ("resident", "offloaded"),
    "model": DECODERS + ENCODER_DECODERS,
    "device": ("cpu", "a100", "t4"),
    "course": ("straight", "resumed"),
}

# What cannot meet, and must be refused: any of the values on the left with any of those on the right.
REFUSED = [
    ("single fsdp dpo grpo distill tp pp deepspeed tpu", "t5 bart"),
    ("seq2seq", " ".join(DECODERS)),
    ("tp pp tpu", "lora qlora offloaded"),
    ("tp tpu", "8bit"),
    ("tp pp tpu", "mixtral bloom"),
    ("tp tpu", "qwen3_5"),
    ("tpu", "fp16 gemma2"),
    ("deepspeed", "adafactor"),
    ("fsdp-2 fsdp-3 fsdp-2x2 zero-3", "qlora 8bit"),
    ("zero-2", "8bit"),
    ("zero-0", "offloaded"),
    ("t4", "bf16"),
    ("t5", "fp16"),
]
# These are refused only where all three meet.
REFUSED_TRIPLES = [
    (" ".join(ON_FSDP), "offloaded", "qlora adafactor 8bit"),
    ("deepspeed", "cpu", "fp16"),
]
# These say nothing of surefit: a script has only its own layouts, and JAX does not see a simulated card.
SENSELESS = [
    *((" ".join(set(AXES["script"]) - set(layout.scripts)), name) for name, layout in LAYOUTS.items()),
    ("tpu", "a100 t4"),
]
AXIS_OF = {value: axis for axis, values in AXES.items() for value in values}


def _expanded(rules):
    return [values for rule in rules for values in product(*map(str.split, rule))]


REFUSALS = _expanded(REFUSED + REFUSED_TRIPLES)
_EXCLUDED = [set(values) for values in REFUSALS + _expanded(SENSELESS)]


def can_run(case):
    return not any(values <= set(case.values()) for values in _EXCLUDED)


@cache
def covering_set():
    """A refused case would hide its other pairs, so these cases all run, and refusals are tried apart."""
    constraints = [
        {
            "operator": "not",
            "condition": {
                "operator": "and",
                "conditions": [
                    {"operator": "in", "left": axis, "values": values} for axis, values in _by_axis(sides)
                ],
            },
        }
        for rule in REFUSED + REFUSED_TRIPLES + SENSELESS
        for sides in product(*map(_split_by_axis, rule))
    ]
    factors = {axis: list(values) for axis, values in AXES.items()}
    return _varied(covertable.make(factors, salt=SEED, constraints=constraints))


def _varied(cases):
    """The library fills a free axis with its first value. A random one lets more features meet."""
    generator, met = random.Random(SEED), Counter(pair for case in cases for pair in pairs_in(case))
    for case, axis in product(cases, AXES):
        other = case | {axis: generator.choice(AXES[axis])}
        if can_run(other) and all(met[pair] > 1 for pair in pairs_in(case) - pairs_in(other)):
            met.subtract(pairs_in(case))
            met.update(pairs_in(other))
            case.update(other)
    return cases


def quick_part():
    """Every value of every axis, and each layout with and without offloading."""

    def aims(case):
        return {*case.values(), (case["layout"], case["offload"])}

    chosen, left = [], set().union(*map(aims, covering_set()))
    while left:
        chosen.append(max(covering_set(), key=lambda case: len(aims(case) & left)))
        left -= aims(chosen[-1])
    return chosen


def _by_axis(sides):
    return [(AXIS_OF[values[0]], values) for values in sides]


def _split_by_axis(side):
    groups = ([value for value in values if value in side.split()] for values in AXES.values())
    return [group for group in groups if group]


def pairs_in(case):
    return set(combinations((case[axis] for axis in AXES), 2))


def plainest_with(values):
    """The plainest case that has these values, and nothing else that is refused."""
    fixed = {AXIS_OF[value]: (value,) for value in values}
    others = [each for each in _EXCLUDED if each != set(values)]
    for chosen in product(*(AXES | fixed).values()):
        if not any(each <= set(chosen) for each in others):
            return dict(zip(AXES, chosen, strict=True))
    raise AssertionError(f"{values} never meet alone")


def reference_of(case):
    """The same training on one CPU."""
    script = case["script"] if case["script"] in ON_FSDP[1:] else "single"
    plain = {axis: AXES[axis][0] for axis in ("activations", "offload", "device", "course")}
    return case | plain | {"script": script, "layout": "alone" if script == "single" else "fsdp-alone"}


def name_of(case):
    return "-".join(case[axis] for axis in AXES)


def flags_of(case):
    """All but the model, the data and the task's own. A step has twelve rows in any layout."""
    layout, is_offloaded = LAYOUTS[case["layout"]], case["offload"] == "offloaded"
    size = 2 if layout.data_ranks == 3 else 3
    flags = [FLAGS[axis][case[axis]] for axis in FLAGS]
    flags += [batch(size, 12 // size // layout.data_ranks), layout.flags]
    if case["script"] == "deepspeed":
        settings = {"stage": int(case["layout"][-1])}
        if is_offloaded:
            settings["offload_optimizer"] = {"device": "cpu"}
        if is_offloaded and settings["stage"] == 3:
            settings["offload_param"] = {"device": "cpu"}
        Path("zero.json").write_text(json.dumps({"zero_optimization": settings}))
        flags.append("--deepspeed zero.json")
    elif is_offloaded and case["script"] == "single":
        flags.append("--activation_offloading")
    elif is_offloaded:
        flags.append("offload" if layout.flags.startswith("--fsdp") else "--fsdp offload")
    return flags
