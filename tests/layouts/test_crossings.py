"""Each pair of features either trains the model of one device, or is refused with a fix that works.

`make test` runs the quick part, and `make test-crossings` all of it.
"""

import re
import signal
from dataclasses import replace
from functools import partial
from itertools import combinations, product
from pathlib import Path

import crossings
import pytest
import simulated_cuda
import tiny
import torch
from crossings import AXES, LAYOUTS, name_of
from interrupting import signal_in_step
from running import FLOAT32, SIXTEEN_BIT, assert_same_outcome, basics, load, outcome_of, run, words
from torch.distributed.tensor import DTensor

from surefit.base import storage
from surefit.run import Run

pytestmark = pytest.mark.slow
STEPS = "--max_steps 4 --learning_rate 1e-3 --weight_decay 0.1 --max_grad_norm 0.5 --dropout 0"
REWARD = "def varied(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
# Rounding would be magnified by a norm over a tiny head that is near 0, and by a change of expert.
STEADIER = {
    "qwen3_5": ("qwen3_5_text", {"rms_norm_eps": 0.01}),
    "mixtral": ("mixtral", {"num_experts_per_tok": 4}),
}
# A key bias has no true gradient, and an optimizer scales its rounding noise up to whole steps.
KEY_BIASES = ("k_proj.bias", "c_attn.bias", "query_key_value.bias")


def cases(every, quick, name):
    return [
        pytest.param(each, id=name(each), marks=() if each in quick else pytest.mark.exhaustive)
        for each in every
    ]


def require_equal_replicas():
    """At the end of the run, ranks that hold the same part of a weight must hold the same bits."""
    finish = Run.finish

    def checked(run, *arguments):
        own = {}
        for name, weight in getattr(run.state, "tensors", {}).items():  # JAX keeps its replicas equal itself
            if isinstance(weight, DTensor):
                name, weight = f"{name} at {weight.device_mesh.get_coordinate()}", weight.to_local()
            name = run.state.original.get(name, name)
            own[name] = storage.hash_value(weight.detach().cpu().float().tolist())
        for theirs in run.ranks.gather(own):
            differing = [name for name in own if theirs.get(name, own[name]) != own[name]]
            assert not differing, f"the replicas of {differing[0]} have drifted apart"
        return finish(run, *arguments)

    Run.finish = checked


def prepare(device, stops):
    if device != "cpu":
        simulated_cuda.install()
    if stops:
        signal_in_step(2, signal.SIGTERM)
    require_equal_replicas()


@pytest.fixture
def model_of(zoo, seq2seq_zoo):
    def folder(name):
        if name in STEADIER and not Path(name).exists():
            kind, changes = STEADIER[name]
            tiny.save(Path(name), tiny.make_model(kind, **changes))
        if name in STEADIER:
            return Path(name)
        return seq2seq_zoo(name) if name in crossings.ENCODER_DECODERS else zoo[name]

    return folder


@pytest.fixture
def start(model_of):
    """With 13 rows, the second step has one, and the other ranks have none."""
    rows = [
        row | {"chosen": row["completion"], "rejected": other["completion"]}
        for row, other in zip(tiny.pair_rows(16), tiny.pair_rows(16, seed=3), strict=True)
    ]
    data = tiny.write_rows(Path("rows.jsonl"), rows[:13])
    held_out = tiny.write_rows(Path("held_out.jsonl"), rows[13:])
    Path("reward.py").write_text(REWARD)

    def started(case, output, stops=False, change=lambda command: command):
        script, ranks = case["script"], LAYOUTS[case["layout"]].ranks
        if case["device"] != "cpu" and (reason := simulated_cuda.why_unavailable()):
            pytest.skip(reason)
        flags = [basics(model_of(case["model"]), data, output), STEPS, "--validation_file", held_out]
        if script == "grpo":
            flags.append("--reward_funcs reward.py:varied --num_generations 3 --beta 0.1")
        if script == "distill":
            flags += ["--teacher_model_name_or_path", model_of("trained")]
        if script in ("grpo", "distill"):
            flags.append("--max_completion_length 3 --ignore_check rewards")  # it would be cut off too often
        env = {"JAX_NUM_CPU_DEVICES": str(ranks), simulated_cuda.VARIABLE: f"{case['device']}:{ranks}"}
        processes = ranks if ranks > 1 and script != "tpu" else 0
        prelude = partial(prepare, case["device"], stops)
        command = change(words(f"train_{script}.py", *flags, *crossings.flags_of(case)))
        if command[0] == "train_single.py":
            processes = 0
        return run(command[0], command[1:], ranks=processes, env=env, prelude=prelude)

    return started


def weights_of(model):
    kept = (weight for name, weight in model.state_dict().items() if not name.endswith(KEY_BIASES))
    return torch.cat([weight.flatten() for weight in kept])


def test_each_pair_that_can_meet_does():
    met = set().union(*map(crossings.pairs_in, crossings.covering_set()))
    possible = set()
    for script, layout in product(AXES["script"], AXES["layout"]):
        if crossings.can_run({"script": script, "layout": layout}):
            for first, second in combinations(list(AXES)[2:], 2):
                for values in product(AXES[first], AXES[second]):
                    case = {"script": script, "layout": layout, first: values[0], second: values[1]}
                    if crossings.can_run(case):
                        possible |= set(combinations(case.values(), 2))
    assert met == possible and all(map(crossings.can_run, crossings.covering_set()))


@pytest.mark.parametrize("case", cases(crossings.covering_set(), crossings.quick_part(), name_of))
def test_it_trains_the_model_of_one_device(start, model_of, case):
    start(crossings.reference_of(case), "reference").expect(0)
    if case["course"] == "resumed":
        start(case, "out", stops=True).expect(143, "stopped after step 2")
    shown = start(case, "out").expect(0).stdout
    assert ("resuming from" in shown) == (case["course"] == "resumed")

    actual, expected = outcome_of("out"), outcome_of("reference")
    ours, theirs, first = map(weights_of, (actual.model, expected.model, load(model_of(case["model"]))))
    tolerance = FLOAT32 if case["precision"] == "fp32" else SIXTEEN_BIT
    assert_same_outcome(actual, expected, replace(tolerance, weights=None))
    if case["precision"] == "fp32" and case["optimizer"] != "8bit":  # whose moments may round the other way
        assert (ours - theirs).abs().max() <= FLOAT32.weights
    assert (ours - theirs).norm() < 0.1 * (theirs - first).norm(), "by far less than training moved them"


def following(message, fix, command):
    """The command as the fix's first advice changes it."""
    advice = re.split(r",? or |, with |: |, which", fix)[0]
    added, *dropped = re.split(r"^drop | in place of | without ", advice)
    dropped = re.findall(r"--\w+", message if dropped == ["it"] else " ".join(dropped))
    script, flags = command[0], re.split(r" (?=--)", " ".join(command[1:]))
    flags = [flag for flag in flags if flag.split()[0] not in dropped]
    flags += re.findall(r"--\w+(?: [a-z0-9_]+)?", added)
    flags += [f"--deepspeed {config}" for config in re.findall(r"ds_configs/\S+", added)]
    if "adafactor" in added:  # the test gave this flag, for Adam's sake
        flags.remove("--adam_epsilon 1e-6")
    if "decoder-only" in added:
        flags.append("--model_name_or_path qwen3_5")
    if other := re.search(r"train_\w+\.py", added):
        script = other[0]
        flags = [flag for flag in flags if not flag.startswith(("--deepspeed", "--tensor_parallel_size"))]
    return words(script, *flags, "--max_steps 1")


QUICK_REFUSALS = [("dpo", "t5"), ("fsdp-2x2", "qlora"), ("zero-0", "offloaded"), ("t4", "bf16")]


@pytest.mark.parametrize("values", cases(crossings.REFUSALS, QUICK_REFUSALS, "-".join))
def test_it_is_refused_with_a_fix_that_works(start, model_of, values):
    case = crossings.plainest_with(values)
    refused = start(case, "out")
    assert refused.code in (1, 2) and "Traceback" not in refused.text and "step 1/" not in refused.text
    found = re.findall(r"(.*)\n +fix: (.*)", refused.stderr)

    def mended(command):
        for message, fix in found:
            command = following(message, fix, command)
        return command

    model_of("qwen3_5")
    start(case, "out", change=mended).expect(0, "step 1/1")
