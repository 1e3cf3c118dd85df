"""Edits of the model and the optimizer, made to today's scripts and to the last release's."""

import json
from pathlib import Path

import peft
import pytest
import torch
from editing import RANKS, RELEASED, edited, flags, indented, plain
from running import (
    FLOAT32,
    ROOT,
    assert_same_outcome,
    assert_same_training,
    assert_same_weights,
    load,
    metrics,
    outcome_of,
    run,
    train,
)

SINGLE, TP, PP, ZERO = "train_single.py", "train_tp.py", "train_pp.py", "train_deepspeed.py"


def cases(*rows):
    return [pytest.param(*row, marks=[pytest.mark.slow] * (row[0] != SINGLE)) for row in rows]


def assert_trains_and_resumes(source, model_folder, data, *layout, resume=True, changes=(), **edit):
    script, ranks, expected = (
        edited(source, changes, **edit),
        RANKS[source.name],
        plain(model_folder, data, **edit)[0],
    )
    adafactor = "Adafactor" in edit.get("optimizer", "")
    train(flags(source.name, model_folder, data), "--save_steps 3", *layout, script=script, ranks=ranks)
    assert_same_training(outcome_of("out"), expected, FLOAT32, adafactor)
    if resume:
        again = flags(source.name, model_folder, data, "resumed"), "--resume_from_checkpoint out/checkpoint-3"
        train(*again, *layout, script=script, ranks=ranks)
        assert list(metrics("resumed")) == [4, 5]
        assert_same_weights(load("resumed"), load("out"), 1e-7)


def assert_refused(source, model_folder, data, *told, **edit):
    result = run(edited(source, **edit), flags(source.name, model_folder, data), ranks=RANKS[source.name])
    assert "step 1/" not in result.expect(1, *told).stdout and not Path("out/checkpoint-5").exists()


SLOW_HEAD = """head = {*model.get_output_embeddings().parameters()}
body = [p for p in model.parameters() if p not in head]
optimizer = torch.optim.AdamW([{"params": body}, {"params": list(head), "lr": 1e-5}], opts.learning_rate)"""


@pytest.mark.parametrize("script", cases([SINGLE], [TP], [PP]))
def test_a_group_keeps_its_rate(zoo, pairs, script):
    assert_trains_and_resumes(ROOT / script, zoo["gpt_neox"], pairs, resume=False, optimizer=SLOW_HEAD)


def adapter(settings, wrap=False):
    config = f"peft.LoraConfig(r=4, lora_alpha=32, {settings})"
    return f"import peft\n{'model = ' * wrap}peft.get_peft_model(model, {config})"


@pytest.mark.parametrize(
    ("script", "family", "settings"),
    cases(
        (SINGLE, "llama", "target_modules='all-linear', use_rslora=True"),
        (SINGLE, "gptj", "target_modules=['q_proj', 'lm_head'], bias='all', alpha_pattern={'lm_head': 2}"),
    ),
)
def test_an_own_adapter_is_exported_at_its_scale(zoo, pairs, script, family, settings):
    assert_trains_and_resumes(ROOT / script, zoo[family], pairs, model=adapter(settings, wrap=True))
    assert_same_weights(
        peft.PeftModel.from_pretrained(load(zoo[family]), "out/adapter").merge_and_unload(), load("out")
    )


@pytest.mark.parametrize(
    ("script", "settings", "told"),
    cases(
        (SINGLE, "lora_bias=True", "lora_bias"),
        (SINGLE, "modules_to_save=['norm']", "modules_to_save"),
        (SINGLE, "target_modules=['lm_head']", "shares its weight"),
        (TP, "", "cannot train on sharded layers"),
    ),
)
def test_an_adapter_that_cannot_be_merged_is_refused(zoo, pairs, script, settings, told):
    assert_refused(ROOT / script, zoo["llama"], pairs, told, model=adapter(settings))


CALLS = """ids = torch.tensor([[0, 0, 5, 6, 7], [8, 9, 10, 11, 12]])
mask = (ids > 0).long()
with torch.no_grad():
    logits = model.eval()(ids[1:]).logits
    answers = model.generate(ids, attention_mask=mask, max_new_tokens=6, use_cache=True, pad_token_id=0)
torch.save([logits, answers], f"called-{job.ranks.rank}.pt")"""


@pytest.mark.parametrize(
    ("script", "folder", "family"),
    cases(
        *((SINGLE, RELEASED, family) for family in ("gpt_neox", "gpt2", "gptj")),
        (SINGLE, ROOT, "llama"),
        (TP, RELEASED, "llama"),
        (TP, ROOT, "gptj"),
    ),
    ids=lambda value: getattr(value, "name", value),
)
def test_the_model_answers_a_plain_call_and_generate(zoo, pairs, script, folder, family):
    expected, _ = plain(zoo[family], pairs, model=CALLS)
    answers = torch.load(Path("called-0.pt").rename("expected.pt"))
    mine = edited(folder / script, {"    # The loop": indented(CALLS) + "    # The loop"})
    train(flags(script, zoo[family], pairs), script=mine, ranks=RANKS[script])
    torch.testing.assert_close(torch.load("called-0.pt"), answers, atol=1e-5, rtol=0)
    assert_same_outcome(outcome_of("out"), expected, FLOAT32)


ADAFACTOR = """import transformers
optimizer = transformers.Adafactor(model.parameters(), 1e-3, scale_parameter=False, relative_step=False)"""
WRAPPER = """class Wrapper(torch.optim.Optimizer):
    def __init__(self, inner):
        super().__init__(inner.param_groups, inner.defaults)
        self.inner, self.state, self.param_groups = inner, inner.state, inner.param_groups
    def step(self):
        self.inner.step()
optimizer = Wrapper(torch.optim.AdamW(model.parameters(), 1e-3))"""
COUNTING = """class Counting(torch.optim.SGD):  # as Prodigy does, it keeps a number in its group
    def step(self):
        for group in self.param_groups:
            group["count"] = group.get("count", 0) + 1
            for p in group["params"]:
                self.state[p]["seen"] = self.state[p].get("seen", 0) + 1
                p.data.add_(p.grad, alpha=-group["lr"] * group["count"] * self.state[p]["seen"])
optimizer = Counting(model.parameters(), 1e-3)"""


@pytest.mark.parametrize(
    ("script", "folder", "optimizer"),
    cases(
        (SINGLE, ROOT, ADAFACTOR),
        (SINGLE, ROOT, "optimizer = torch.optim.Adagrad(model.parameters(), 1e-3, eps=1e-6)"),
        (SINGLE, RELEASED, WRAPPER),
        (PP, RELEASED, ADAFACTOR),
        (TP, ROOT, COUNTING),
        (ZERO, RELEASED, ADAFACTOR),
    ),
    ids=lambda value: str(getattr(value, "name", value))[:18],
)
def test_any_optimizer_of_tensors_and_numbers_resumes(zoo, pairs, script, folder, optimizer):
    layout = ["--deepspeed", ROOT / "ds_configs/zero0.json"] * (script == ZERO)
    assert_trains_and_resumes(folder / script, zoo["llama"], pairs, layout, optimizer=optimizer)


def test_a_second_optimizer_and_a_parameter_beside_the_model_resume(zoo, pairs):
    second = "scale = torch.nn.Parameter(torch.ones(()))\nsecond = torch.optim.Adam([scale], 0.1)"
    changes = {
        'scaler.scale(terms["loss"])': f'terms["loss"] = terms["loss"] * scale\n{" " * 20}terms["loss"]',
        "optimizer.zero_grad()": "optimizer.zero_grad(), second.step(), second.zero_grad()",
        "model, optimizer, scaler)": "model, [optimizer, second], scaler)",
    }
    script = edited(ROOT / SINGLE, changes, model=second)
    train(flags(SINGLE, zoo["gpt2"], pairs), "--save_steps 3", script=script)
    train(
        flags(SINGLE, zoo["gpt2"], pairs, "resumed"),
        "--resume_from_checkpoint out/checkpoint-3",
        script=script,
    )
    assert metrics()[5] < 0.7 * metrics()[1] and metrics("resumed") == {4: metrics()[4], 5: metrics()[5]}


def test_a_group_that_the_loop_adds_resumes(zoo, pairs):
    adding = """        for step in run.steps():
            if step >= 2 and not first.weight.requires_grad:
                optimizer.add_param_group({"params": first.requires_grad_().parameters(), "lr": 1e-3})
"""
    frozen = "first = model.transformer.h[0].mlp.c_fc.requires_grad_(False)"
    script = edited(ROOT / SINGLE, {"        for step in run.steps():\n": adding}, model=frozen)
    train(flags(SINGLE, zoo["gpt2"], pairs), "--save_steps 3", script=script)
    train(
        flags(SINGLE, zoo["gpt2"], pairs, "resumed"),
        "--resume_from_checkpoint out/checkpoint-3",
        script=script,
    )
    assert_same_weights(load("resumed"), load("out"), 0)


def test_a_checkpoint_of_another_optimizer_is_refused(zoo, pairs):
    own = flags(SINGLE, zoo["gpt2"], pairs)
    train(own, "--max_steps 1")
    run(edited(ROOT / SINGLE, optimizer=ADAFACTOR), own).expect(1, "another optimizer, which kept exp_avg")


def test_idle_weights_are_named(zoo, pairs):
    script = edited(
        ROOT / SINGLE, optimizer="optimizer = torch.optim.AdamW(model.transformer.h.parameters())"
    )
    shown = train(flags(SINGLE, zoo["gpt2"], pairs), script=script).text
    assert "4 weights, such as transformer.wte.weight, would get gradients" in shown


SCHEDULER = """optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
rules = torch.optim.lr_scheduler
parts = [rules.LambdaLR(optimizer, lambda step: (step + 1) / 2), rules.MultiStepLR(optimizer, [1, 3], 0.5)]
scheduler = rules.SequentialLR(optimizer, parts, [1])"""


def test_a_torch_scheduler_goes_on_after_a_resume(zoo, pairs):
    changes = {
        'group["lr"] = base_rate * job.rate_factor(step)': "pass",
        "run.log(step, metrics)": "run.log(step, metrics), scheduler.step()",
    }
    script, own = edited(ROOT / SINGLE, changes, optimizer=SCHEDULER), flags(SINGLE, zoo["gpt2"], pairs)
    train(own, "--output_dir unbroken", script=script)
    train(own, "--max_steps 3", script=script)
    assert "warning" not in train(own, script=script).expect(0, "after step 3").text
    assert list(metrics(key="learning_rate").values()) == pytest.approx([5e-3, 1e-2, 5e-3, 5e-3, 2.5e-3])
    assert metrics() == metrics("unbroken")


def test_a_scheduler_of_another_optimizer_is_left_alone(zoo, pairs):
    other = "other = torch.optim.lr_scheduler.StepLR(torch.optim.SGD([torch.ones(1)], 0.1), 1)"
    train(flags(SINGLE, zoo["gpt2"], pairs), script=edited(ROOT / SINGLE, model=other))
    assert Path("out/checkpoint-5").is_dir() and not Path("out/checkpoint-5/schedulers.pt").exists()


RESIZE = "model.resize_token_embeddings({})"
UNTIE = "model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())"


@pytest.mark.parametrize(
    ("script", "folder", "family", "edit"),
    cases(
        (SINGLE, ROOT, "gptj", RESIZE.format(410)),
        (SINGLE, RELEASED, "llama", RESIZE.format(410)),
        (SINGLE, RELEASED, "gemma2", RESIZE.format(410)),
        (SINGLE, ROOT, "llama", f"{UNTIE}\nmodel.config.tie_word_embeddings = False"),
        (SINGLE, ROOT, "llama", "del model.model.layers[3]\nmodel.config.num_hidden_layers = 3"),
    ),
    ids=lambda value: str(getattr(value, "name", value))[:18],
)
def test_a_changed_shape_is_exported_with_its_config(zoo, pairs, script, folder, family, edit):
    assert_trains_and_resumes(folder / script, zoo[family], pairs, model=edit)


def test_added_tokens(zoo, pairs):
    resize = "model.resize_token_embeddings(len(job.tokenizer))"
    late = edited(ROOT / SINGLE, model=f"job.tokenizer.add_tokens(['keeper lights'])\n{resize}")
    assert (
        "the data holds none of them" in train(flags(SINGLE, zoo["trained"], pairs, "late"), script=late).text
    )
    advised = "--tokenizer_name late --ignore_check vocab-mismatch"
    train(flags(SINGLE, zoo["trained"], pairs), advised, script=edited(ROOT / SINGLE, model=resize))
    assert (
        json.loads(Path("out/config.json").read_text())["vocab_size"]
        == len(load("out").lm_head.weight)
        == 402
    )


FREEZE = "model.get_input_embeddings().weight.requires_grad = False"
FREEZE_A_STAGE = f"{FREEZE}\nmodel.base_model.layers[:3].requires_grad_(False)"


@pytest.mark.parametrize(
    ("script", "folder", "family", "edit"),
    cases(
        (PP, RELEASED, "llama", FREEZE),  # tied to the head
        (PP, RELEASED, "llama", "for n, p in model.named_parameters(): p.requires_grad = 'embed' not in n"),
        (PP, ROOT, "llama", "model.requires_grad_(False).get_input_embeddings().requires_grad_(True)"),
        (PP, ROOT, "gpt_neox", FREEZE_A_STAGE),
        (TP, RELEASED, "llama", FREEZE_A_STAGE),
    ),
    ids=lambda value: str(getattr(value, "name", value))[-18:],
)
def test_frozen_layers(zoo, pairs, script, folder, family, edit):
    assert_trains_and_resumes(folder / script, zoo[family], pairs, resume=folder == ROOT, model=edit)


@pytest.mark.slow
def test_under_zero_3_a_resize_frozen_layers_a_group_s_rate_and_a_plain_call(zoo, pairs):
    """In one run, since each takes long."""
    family = "llama"
    model = f"{RESIZE.format(410)}\nmodel.base_model.layers[:2].requires_grad_(False)"
    plain(zoo[family], pairs, model=f"{model}\n{CALLS}")
    answers = torch.load(Path("called-0.pt").rename("expected.pt"))
    calls = {"    # The loop": indented(CALLS) + "    # The loop"}
    edit = {"changes": calls, "model": model, "optimizer": SLOW_HEAD}
    assert_trains_and_resumes(ROOT / ZERO, zoo[family], pairs, **edit)
    torch.testing.assert_close(torch.load("called-0.pt"), answers, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_an_own_adapter_under_zero_3(zoo, pairs):
    own = adapter("fan_in_fan_out=True", wrap=True)
    assert_trains_and_resumes(RELEASED / ZERO, zoo["gpt2"], pairs, resume=False, model=own)


@pytest.mark.slow
def test_layers_frozen_while_the_model_is_empty_stay_frozen_on_every_replica(zoo, pairs):
    script = edited(ROOT / TP, {"job.empty_model()\n": f"job.empty_model()\n    {FREEZE}\n"})
    replicas = "--tensor_parallel_size 1 --per_device_train_batch_size 2"
    train(flags(TP, zoo["gpt2"], pairs), replicas, script=script, ranks=2)
    assert_same_outcome(outcome_of("out"), plain(zoo["gpt2"], pairs, model=FREEZE)[0], FLOAT32)


@pytest.mark.slow
def test_zero_in_16_bits_keeps_an_edit_of_the_weights(zoo, pairs):
    script = edited(ROOT / ZERO, model="model.model.norm.weight.data.fill_(2)")
    layout = (
        "--bf16 --max_steps 1 --warmup_steps 1 --deepspeed",
        ROOT / "ds_configs/zero0.json",
    )  # a rate of 0
    train(flags(ZERO, zoo["llama"], pairs), *layout, script=script, ranks=1)
    expected = load(zoo["llama"])
    expected.model.norm.weight.data.fill_(2)
    assert_same_weights(load("out"), expected, 0)


HISTORY = COUNTING.replace(
    'self.state[p]["seen"] = ', 'self.state[p]["past"] = [p.grad]; self.state[p]["seen"] = '
)
SLOW_BY_NAME = SLOW_HEAD.replace(
    "{*model.get_output_embeddings().parameters()}", "{p for n, p in model.named_parameters() if 'head' in n}"
)
PROMPT = """import peft
model = peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))"""
BESIDE = "optimizer = torch.optim.SGD([*model.parameters(), torch.ones(1, requires_grad=True)])"


@pytest.mark.parametrize(
    ("script", "folder", "edit", "told"),
    cases(
        (SINGLE, ROOT, {"optimizer": HISTORY}, "keeps a list as 'past'"),
        (SINGLE, RELEASED, {"model": UNTIE}, "tie_word_embeddings = False"),
        (SINGLE, ROOT, {"model": "del model.model.layers[3]"}, "asks for model.layers.3."),
        (SINGLE, ROOT, {"model": PROMPT}, "it is PROMPT_TUNING"),
        (
            SINGLE,
            ROOT,
            {"model": "model.config.layer_types = ['full_attention']"},
            "config could not be saved",
        ),
        (TP, ROOT, {"optimizer": BESIDE}, "make it an attribute"),
        (TP, RELEASED, {"optimizer": ADAFACTOR}, "Adafactor cannot update sharded weights"),
        (ZERO, RELEASED, {"optimizer": ADAFACTOR}, "only Adam's two moments"),
        (
            ZERO,
            ROOT,
            {"optimizer": "optimizer = torch.optim.AdamW(model.model.norm.parameters())"},
            "no optimizer group",
        ),
        (TP, RELEASED, {"model": RESIZE.format(410)}, "resize it once"),
        (PP, RELEASED, {"model": RESIZE.format(410)}, "resize it once"),
        (PP, RELEASED, {"model": "model.generate(torch.ones(1, 2).long())"}, "need all the layers"),
        (PP, ROOT, {"optimizer": SLOW_BY_NAME}, "the same optimizer group"),
        (
            PP,
            ROOT,
            {"changes": {"stage_layers(job, ranks.size)": "[range(3), range(2, 4)]"}},
            "two stages hold",
        ),
    ),
    ids=lambda value: str(getattr(value, "name", value))[-18:],
)
def test_what_cannot_work_is_refused_before_step_1(zoo, pairs, script, folder, edit, told):
    assert_refused(folder / script, zoo["llama"], pairs, told, **edit)
