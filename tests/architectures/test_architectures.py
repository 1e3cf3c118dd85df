"""Which path a model takes, and which scripts take it, as its tiny twin decides."""

import json
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from running import FIVE_STEPS, basics, batch, load, make_job, metrics, run, train
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaMLP

from benchmarks import architectures
from surefit import checks, fast_path, forward, models
from surefit.architectures import families, twins
from surefit.architectures.weights import empty_model
from surefit.kernels import attention, recurrent
from surefit.planning import planner

CPU = torch.device("cpu")


def verdict_of(kind, **settings):
    return fast_path.judge(empty_model(AutoConfig.for_model(kind, **settings)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "path"),
    [
        ("gemma2", "fast"),  # both soft caps, and windows
        ("gemma4", "fast"),  # multimodal, with a head size for each layer
        ("gpt_oss", "fast"),  # sinks
        ("cohere2", "fast"),  # scaled logits
        ("minicpm3", "fast"),  # a scale that follows the width; values narrower than keys
        ("deepseek_v3", "fast"),  # experts, stored one by one
        ("qwen3_moe", "fast"),  # a router loss
        ("qwen3_5", "fast"),  # multimodal, with delta nets
        ("jamba", "fast"),  # Mamba layers among attention
        ("mistral3", "fast"),  # no causal class
        ("deepseek_v32", "plain"),  # sparse attention
        ("bloom", "plain"),
        ("bert", "refused"),
        ("bart", "refused"),
    ],
)
def test_a_type_trains_and_exports_as_in_plain_transformers(kind, path):
    outcome, detail = architectures.try_type(kind)
    assert outcome == path, detail


def test_a_twin_that_leaks_goes_to_the_plain_path(zoo, pairs, monkeypatch, capsys):
    own = LlamaMLP.forward
    monkeypatch.setattr(LlamaMLP, "forward", lambda self, x: own(self, x) + 0.01 * x.cumsum(1))
    job = make_job(basics(zoo["llama"], pairs))
    model = models.load_model(job, CPU)
    assert "plain path" in (shown := capsys.readouterr().out) and "packing documents changes the" in shown
    micro = next(job.micro_batches(1))
    alone = sum(
        forward.summed_loss(model, forward.to_device(micro.of([each]), CPU)) for each in micro.documents()
    )
    assert forward.summed_loss(model, forward.to_device(micro, CPU)).item() == pytest.approx(alone.item())


def test_a_window_far_longer_than_the_probe_is_still_tried(monkeypatch):
    assert verdict_of("mistral", sliding_window=4096).reason is None
    visible = attention._visible
    monkeypatch.setattr(attention, "_visible", lambda q, k, window, device: visible(q, k, window + 1, device))
    assert "packing documents changes" in verdict_of("mistral", sliding_window=4096).reason


@pytest.mark.parametrize(("kind", "settings"), [("llama4_text", {}), ("phimoe", {"sliding_window": 131072})])
def test_a_limit_that_only_the_mask_knows_of_takes_the_plain_path(kind, settings):
    assert "packing documents changes" in verdict_of(kind, **settings).reason


def test_a_kind_of_layer_that_comes_late_is_still_tried(monkeypatch):
    settings = {"num_hidden_layers": 30, "layer_types": ["full_attention"] * 29 + ["conv"]}
    monkeypatch.setattr(recurrent, "separate_documents", lambda _: None)
    assert "packing documents changes" in verdict_of("lfm2", **settings).reason


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {"rope_type": "longrope", "factor": 4.0, "original_max_position_embeddings": 512}
        | {"short_factor": [1.0] * 64, "long_factor": [4.0] * 64},
    ],
    ids=["dynamic", "longrope"],
)
def test_positions_that_depend_on_the_longest_document_take_the_plain_path(rope):
    config = AutoConfig.for_model("llama", rope_parameters=rope | {"rope_theta": 1e4})
    assert "packing documents changes" in fast_path.judge(empty_model(config)).reason


def test_the_verdict_repeats_has_the_real_scale_and_leaves_the_seed_alone():
    before = torch.get_rng_state()
    assert (
        verdict_of("granite", logits_scaling=4.0)
        == verdict_of("granite", logits_scaling=4.0)
        == fast_path.Verdict(scale=0.25, can_share=True)
    )
    assert verdict_of("gemma2").cap == 30 and torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("kind", ["gemma2", "gpt_oss", "qwen3_5_text"])
def test_a_prepared_model_still_answers_plain_calls_with_padding_and_a_cache(zoo, pairs, kind):
    model, expected = models.load_model(make_job(basics(zoo[kind], pairs)), CPU).eval(), load(zoo[kind])
    ids = torch.randint(4, 400, (2, 12))
    settings = {
        "max_new_tokens": 4,
        "use_cache": True,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    for mask in (torch.ones(2, 12), torch.tensor([[0] * 3 + [1] * 9, [1] * 12])):
        ours, theirs = (
            each.generate(ids, attention_mask=mask.long(), **settings) for each in (model, expected)
        )
        torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-5, rtol=0)


def test_recurrent_layers_stay_apart_after_transformers_resets_their_forward(zoo, pairs):
    job = make_job(basics(zoo["lfm2"], pairs))
    model, packed = models.load_model(job, CPU), forward.to_device(next(job.micro_batches(1)), CPU)
    before = forward.summed_loss(model, packed)
    del model.model.layers[0].conv.forward
    assert forward.summed_loss(model, packed) == before


@pytest.mark.parametrize("kind", ["mixtral", "lfm2", "gemma2"])
def test_in_bfloat16(zoo, pairs, kind):
    job = make_job(basics(zoo[kind], pairs), "--bf16")
    model, packed = models.load_model(job, CPU), forward.to_device(next(job.micro_batches(1)), CPU)
    exact = forward.summed_loss(model, packed)
    with models.autocast(job, CPU):
        rounded = forward.summed_loss(model, packed)
    assert rounded != exact and rounded.item() == pytest.approx(exact.item(), rel=1e-3)
    ours, right = (
        torch.cat([g.flatten() for g in torch.autograd.grad(x, list(model.parameters()))])
        for x in (rounded, exact)
    )
    assert (ours - right).norm() < 0.1 * right.norm()


def test_token_losses_bear_the_router_loss_as_the_summed_loss_does(pairs):
    job = make_job(
        basics(tiny.save(Path("model"), tiny.make_model("mixtral", router_aux_loss_coef=1.0)), pairs)
    )
    model, packed = models.load_model(job, CPU), forward.to_device(next(job.micro_batches(1)), CPU)

    def two_terms(logits, targets):
        return torch.stack([forward.cross_entropy(logits, targets), 0 * logits[:, 0]], -1)

    losses = [forward.summed_loss(model, packed), forward.token_losses(model, packed).sum()]
    losses.append(forward.token_losses(model, packed, two_terms).sum())
    results = [(loss, torch.autograd.grad(loss, model.model.layers[0].mlp.gate.weight)) for loss in losses]
    torch.testing.assert_close(results[1:], results[:1] * 2, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(("kind", "flags"), [("qwen3_5", ""), ("mistral3", "--lora_rank 2")])
def test_a_multimodal_model_trains_its_language_model_alone(zoo, pairs, kind, flags):
    shown = train(basics(zoo[kind], pairs), "--max_steps 2 --weight_decay 0.1", flags).stdout
    before, after = load(zoo[kind]), load("out")
    assert type(after) is type(before) and "stay frozen" in shown and "warning" not in shown
    changed = {
        name for name, weight in after.state_dict().items() if not weight.equal(before.state_dict()[name])
    }
    assert changed and all(name.startswith(("model.language_model", "lm_head")) for name in changed)
    language = sum(p.numel() for p in {*before.model.language_model.parameters(), before.lm_head.weight})
    assert planner.trainable_parameters(make_job(basics(zoo[kind], pairs))) == language
    run("generate.py", "--model_name_or_path out --prompt the --max_new_tokens 2").expect(0)


@pytest.mark.parametrize(
    ("kind", "script", "reason"),
    [
        ("mixtral", "train_tp.py", "plan"),
        ("mamba", "train_tp.py", "no plan"),
        ("lfm2", "train_tp.py", "plan"),
        ("bloom", "train_tp.py", "needs the plain path"),
        ("mixtral", "train_pp.py", "router loss"),
        ("lfm2", "train_pp.py", "every stage needs"),
    ],
)
def test_what_a_script_cannot_split_names_the_scripts_that_take_it(zoo, pairs, kind, script, reason):
    job = make_job(basics(zoo[kind], pairs), script=script, devices=2)
    (finding,) = checks.before_loading(job, ["parallel-layout"]).findings
    assert reason in finding.message and "train_fsdp.py" in finding.fix


def forget_the_norms_in_the_plan():
    plan = type(AutoConfig.for_model("qwen3")).base_model_tp_plan
    for name in [name for name in plan if "norm" in name]:
        del plan[name]


@pytest.mark.slow
def test_a_plan_that_would_train_another_model_is_refused(zoo, pairs):
    result = run("train_tp.py", basics(zoo["qwen3"], pairs), ranks=2, prelude=forget_the_norms_in_the_plan)
    result.expect(1, "tensor parallelism changes the gradient of", "_norm.weight", "train_fsdp.py")


@pytest.mark.slow
def test_random_weights_of_a_newer_family_are_the_same_in_a_pipeline(zoo, pairs):
    flags = ("--config_name", zoo["gemma3_text"], "--train_file", pairs, FIVE_STEPS, batch(2, 2))
    train(*flags, "--output_dir single")
    train(*flags, "--output_dir out", script="train_pp.py", ranks=2)
    assert metrics() == pytest.approx(metrics("single"), abs=1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", ["llama4_text", "deepseek_v4", "falcon_h1", "laguna"])
def test_a_type_trains_with_an_adapter_as_in_peft(kind):
    """Routers and grouped layers that only look linear, Mamba's layers, and experts that peft misnames."""
    outcome, detail = architectures.try_type(kind, with_lora=True)
    assert outcome in ("fast", "plain"), detail


@pytest.mark.parametrize("script", ["train_single.py", "diagnose.py"])
def test_a_model_that_needs_more_than_token_ids_gets_a_message(zoo, pairs, script):
    run(script, basics(zoo["xmod"], pairs)).expect(1, "[architecture]", "does not run on token ids alone")


def test_a_config_that_gives_no_model_gets_a_message(zoo, pairs):
    folder = tiny.save(Path("model"), tiny.make_model("llama"))
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | {"hidden_act": "unheard_of"}))
    run("train_single.py", basics(folder, pairs)).expect(1, "no causal language model can be built")


def test_a_rehearsal_s_twin_keeps_the_counts_that_edits_name():
    twin = twins.twin_config(AutoConfig.for_model("gemma4")).text_config
    assert (twin.num_hidden_layers, twin.num_attention_heads, twin.vocab_size) == (30, 8, 262144)
    assert {families.head_size(layer) for layer in families.layer_configs(twin)} == {8, 16}


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig
"""


def test_a_model_with_its_own_code_is_verified_and_takes_that_code_along(pairs):
    folder = tiny.save(Path("model"), tiny.make_model("llama"))
    (folder / "own.py").write_text(OWN_CODE)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnForCausalLM"}
    settings = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(settings))
    train(basics(folder, pairs), "--max_steps 1 --trust_remote_code", prelude=own_modules).expect(
        0, "fast path"
    )
    flags = "--model_name_or_path out --prompt the --max_new_tokens 2 --trust_remote_code"
    run("generate.py", flags, prelude=own_modules).expect(0)


def own_modules():
    transformers.dynamic_module_utils.HF_MODULES_CACHE = str(Path("modules").absolute())
