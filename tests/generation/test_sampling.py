"""The sampler, against transformers' `generate` on one prompt at a time."""

import peft
import pytest
import tiny
import torch

from surefit import decoding, forward, models, sampling
from surefit.base.errors import UserError

PROMPTS = [list(range(5, 5 + length)) for length in (3, 17, 1, 9, 9, 30)]
STOPS = list(range(1, tiny.VOCABULARY, 7))  # so many that answers end at different steps


def plain(model, prompt, stops=STOPS, **settings):
    settings |= {"eos_token_id": stops or None, "pad_token_id": 0, "use_cache": True}
    ids = torch.tensor([prompt])
    answer = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
    return answer[0, len(prompt) :].tolist()


@pytest.fixture(params=["own cache", "library's cache"])
def lively(request):
    if request.param == "own cache":
        return lambda kind: models.prepare_for_sampling(unprepared(kind))
    return unprepared


@torch.no_grad()
def unprepared(kind):
    """With weights so large that an answer depends on all that came before it."""
    model = tiny.make_model(kind).eval()
    for weight in model.parameters():
        weight *= 1 if weight.ndim == 1 else 0.3 / weight.std()
    return model


def ids_of(completions):
    return [[each.ids for each in own] for own in completions]


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "gptj", "gemma3_text", "qwen3_5_text", "lfm2", "mamba", "bloom", "qwen3_5"]
)
def test_greedy_answers_equal_those_of_plain_generate(kind, lively, monkeypatch):
    monkeypatch.setattr(decoding, "SPARE_SLOTS", 3)
    model = lively(kind)
    expected = [plain(unprepared(kind), prompt, max_new_tokens=12) for prompt in PROMPTS]
    assert len(set(map(len, expected))) > 1
    completions = sampling.generate(model, PROMPTS, 2, stops=STOPS, max_new_tokens=12)
    assert ids_of(completions) == [[answer] * 2 for answer in expected]
    assert [own[0].stopped for own in completions] == [answer[-1] in STOPS for answer in expected]


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM"),
        peft.PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM"),
    ],
    ids=["lora", "prompt"],
)
def test_an_adapter_answers_as_it_does_in_peft(config):
    model = peft.get_peft_model(unprepared("llama"), config).eval()
    expected = [[plain(model, prompt, max_new_tokens=6)] for prompt in PROMPTS]
    assert forward.can_share(models.prepare_for_sampling(model)) == isinstance(config, peft.LoraConfig)
    assert ids_of(sampling.generate(model, PROMPTS, stops=STOPS, max_new_tokens=6)) == expected


def test_decoding_is_what_is_asked_and_not_what_the_model_s_config_says(lively):
    model = lively("llama")
    greedy = [[plain(model, prompt, [], max_new_tokens=20)] for prompt in PROMPTS]
    penalized = [[plain(model, prompt, [], max_new_tokens=20, repetition_penalty=3.0)] for prompt in PROMPTS]
    model.generation_config.update(repetition_penalty=3.0, do_sample=True, temperature=0.6)
    assert ids_of(sampling.generate(model, PROMPTS, max_new_tokens=20)) == greedy != penalized
    assert ids_of(sampling.generate(model, PROMPTS, max_new_tokens=20, repetition_penalty=3.0)) == penalized
    assert model.generation_config.temperature == 0.6


@pytest.mark.parametrize(
    "settings",
    [
        {"repetition_penalty": 1.5},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 2},
        {"min_new_tokens": 4},
    ],
)
def test_each_constraint_holds_while_rows_are_copied_and_dropped(settings, lively):
    model = lively("llama")
    expected = [[plain(model, prompt, max_new_tokens=12, **settings)] * 2 for prompt in PROMPTS]
    assert (
        ids_of(sampling.generate(model, PROMPTS, 2, stops=STOPS, max_new_tokens=12, **settings)) == expected
    )


@pytest.mark.parametrize("beams", [1, 2])
def test_a_sample_depends_on_the_seed_the_row_and_its_index_alone(beams, lively):
    model = lively("llama")

    def drawn(prompts, n, seed=1, **settings):
        settings |= {"stops": STOPS, "max_new_tokens": 8, "do_sample": True, "temperature": 4.0}
        settings["num_beams"] = beams
        return ids_of(sampling.generate(model, prompts, n, seed, **settings))

    state = torch.get_rng_state()
    together = drawn(PROMPTS, 3)
    assert together == drawn(PROMPTS, 3, batch_size=1) != drawn(PROMPTS, 3, seed=2)
    assert drawn([PROMPTS[4], PROMPTS[1]], 2, rows=[4, 1]) == [together[4][:2], together[1][:2]]
    assert together[3] != together[4] and together[3][0] != together[3][1]
    assert torch.equal(state, torch.get_rng_state())


@torch.no_grad()
def test_samples_follow_the_model_s_distribution(lively):
    model, count = lively("llama"), 4000
    logits = model(torch.tensor([PROMPTS[0]])).logits[0, -1] / 0.7
    drawn = sampling.generate(model, PROMPTS[:1], count, max_new_tokens=1, do_sample=True, temperature=0.7)
    seen = torch.tensor([each.ids[0] for each in drawn[0]]).bincount(minlength=len(logits))
    expected = count * logits.softmax(-1)
    assert (expected > 40).sum() > 1 and ((seen - expected).abs() <= 4 * expected.sqrt() + 2).all()


def test_a_prompt_is_read_once_and_finished_rows_are_dropped():
    model, shapes = unprepared("llama"), []
    model.get_input_embeddings().register_forward_hook(lambda _, inputs, __: shapes.append(inputs[0].shape))
    completions = sampling.generate(model, PROMPTS, 8, stops=STOPS, max_new_tokens=30, do_sample=True)
    needed = sum(len(each.ids) - 1 for own in completions for each in own)
    assert shapes[0] == (6, 30) and needed <= sum(rows for rows, _ in shapes[1:]) < 1.12 * needed


@torch.no_grad()
def test_forced_continuations_get_their_log_probabilities(lively):
    model, forced = lively("gpt2"), [[7], [7, 8, 9], [4, 3]]
    for prompt, own in zip(PROMPTS, sampling.generate(model, PROMPTS, forced=forced), strict=True):
        for ids, completion in zip(forced, own, strict=True):
            logps = model(torch.tensor([prompt + ids])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
            assert completion.logp == pytest.approx(logps[range(len(ids)), ids].sum().item(), abs=1e-4)


def test_a_long_prompt_shortens_only_its_own_answer(lively):
    model = lively("gpt2")
    completions = sampling.generate(model, [[5] * 253, [5]], max_new_tokens=9)
    assert [len(own[0].ids) for own in completions] == [3, 9]
    with pytest.raises(UserError, match="256 positions"):
        sampling.generate(model, [[5], [5] * 256])


def test_a_high_limit_takes_no_memory_before_it_is_needed(lively):
    model = lively("llama")
    (answers,) = sampling.generate(model, PROMPTS[:1], 16, stops=STOPS, max_new_tokens=10**9)
    assert [each.ids for each in answers] == [plain(model, PROMPTS[0], max_new_tokens=200)] * 16


def test_a_batch_that_does_not_fit_is_halved():
    model = unprepared("llama")
    expected = sampling.generate(model, PROMPTS, max_new_tokens=4)

    def refuse(_, inputs):
        if len(inputs[0]) > 2:
            raise torch.OutOfMemoryError

    model.get_input_embeddings().register_forward_pre_hook(refuse)
    assert sampling.generate(model, PROMPTS, max_new_tokens=4) == expected


@pytest.mark.parametrize("beams", [1, 2])
def test_a_model_that_trains_its_router_samples_as_one_that_does_not(beams):
    training, plain = (tiny.make_model("mixtral", output_router_logits=each).eval() for each in (True, False))
    answers = [
        sampling.generate(model, [[5, 6, 7], [8, 9]], 1, 0, stops=[0], max_new_tokens=4, num_beams=beams)
        for model in (training, plain)
    ]
    assert answers[0] == answers[1]
