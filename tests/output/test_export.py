"""The starting folder is read as transformers reads it, and the export is that folder with new weights."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import transformers
from huggingface_hub import ModelCard
from running import FIVE_STEPS, assert_same_run, basics, batch, load, make_job, metrics, run, train
from safetensors.torch import load_file, save_file
from tokenizers import pre_tokenizers

from surefit import checks
from surefit.architectures.parts import auto_class
from surefit.diagnosis import reference
from surefit.output import export
from surefit.output.identity import identity

slow = pytest.mark.slow


def copy_of(folder, **files):
    """With settings merged into its JSON files; None removes one."""
    own = Path(shutil.copytree(folder, "model"))
    for name, changes in files.items():
        settings = read(own / f"{name}.json") | changes
        (own / f"{name}.json").write_text(json.dumps({k: v for k, v in settings.items() if v is not None}))
    return own


def read(path):
    return json.loads(Path(path).read_text("utf-8"))


def with_tensors(folder, tensors):
    save_file(
        load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors", {"format": "pt"}
    )


def test_only_what_training_changed_differs(zoo, pairs):
    older = {"rope_parameters": None, "rope_theta": 500.0, "dtype": None, "torch_dtype": "bfloat16"}
    folder = copy_of(zoo["llama"], config=older | {"eos_token_id": [0, 3], "of_its_own": [1]})
    own = {
        "LICENSE": "terms",
        "README.md": "---\nlicense: mit\n---\ncard",
        "tokenizer.model": "pieces",
        "preprocessor_config.json": "{}",
    }
    for name, text in (own | dict.fromkeys(["train.jsonl", "optimizer.pt", "model.gguf"], "no")).items():
        (folder / name).write_text(text)
    (folder / "generation_config.json").unlink()
    with_tensors(folder, {"mtp.fc.weight": torch.ones(2, 2)})
    Path("out").mkdir()
    Path("out/README.md").write_text("mine")
    train(basics(folder, pairs), "--max_steps 1")
    assert read("out/config.json") == read(folder / "config.json") | {"torch_dtype": "float32"}
    assert read("out/generation_config.json")["eos_token_id"] == [0, 3]
    for name in (
        "LICENSE",
        "tokenizer.model",
        "preprocessor_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
    ):
        assert Path("out", name).read_bytes() == (folder / name).read_bytes()
    assert Path("out/README.md").read_text() == "mine"
    assert not any(Path("out", name).exists() for name in ("train.jsonl", "optimizer.pt", "model.gguf"))
    assert load_file("out/model.safetensors").keys() == load_file(folder / "model.safetensors").keys()


def test_the_model_card(zoo, pairs):
    folder = copy_of(zoo["llama"])
    (folder / "README.md").write_bytes(b"---\r\nlicense: mit\r\ntags:\r\n- base\r\n---\r\nlicense: terms")
    own = basics(folder, pairs), "--validation_file", pairs, ["--system_prompt", "Be ```brief```."]
    train(*own, "--max_steps 1")
    train(*own, "--max_steps 2")
    card = ModelCard.load("out/README.md")
    assert (card.data.license, card.data.base_model) == ("mit", None)
    assert Path("out/README.base.md").read_bytes() == (folder / "README.md").read_bytes()
    held_out, data = metrics(key="eval_loss"), read("out/run.json")["identity"]["fixed"]["data"]
    for part in (
        "**Base:** `model`",
        data,
        "--max_steps=2",
        f"{held_out[2]:.4f} at step 2",
        "````text\nBe ```brief",
    ):
        assert part in card.text
    Path("out/README.md").write_text("edited")
    train(*own, "--max_steps 3")
    assert Path("out/README.md").read_text() == "edited"


def remove_the_starting_folder():
    write = export.write_shards
    export.write_shards = lambda *arguments: (shutil.rmtree("model", ignore_errors=True), write(*arguments))[
        1
    ]


def test_the_starting_folder_may_go_during_the_run(zoo, pairs):
    (copy_of(zoo["mixtral"]) / "LICENSE").write_text("terms")
    train(basics("model", pairs), "--max_steps 1", prelude=remove_the_starting_folder)
    assert Path("out/LICENSE").read_text() == "terms" and load("out")


def small_shards():
    export.SHARD_BYTES = 50_000


@pytest.mark.parametrize("kind", ["mixtral", "gemma3"])
def test_any_architecture_goes_out_in_shards_that_all_may_read_under_the_names_it_came_with(zoo, pairs, kind):
    train(basics(zoo[kind], pairs), "--max_steps 1", prelude=small_shards)
    places = read("out/model.safetensors.index.json")["weight_map"]
    assert (
        places.keys() == load_file(zoo[kind] / "model.safetensors").keys() and len(set(places.values())) > 2
    )
    assert {Path("out", name).stat().st_mode for name in places.values()} == {
        Path("out/config.json").stat().st_mode
    }
    reference.assert_same_weights(load("out"), load("out/checkpoint-1"), 0)


def test_a_low_memory_checkpoint_says_that_it_is_bfloat16(zoo, pairs):
    train(basics(zoo["llama"], pairs), "--max_steps 1 --low_memory")
    assert load("out/checkpoint-1").dtype == torch.bfloat16


def test_another_tokenizer_replaces_all_files_of_the_model_s_own(zoo, pairs):
    (copy_of(zoo["gpt2"]) / "tokenizer.model").write_text("pieces")
    train(basics("model", pairs), "--max_steps 1 --tokenizer_name", zoo["other_tokenizer"])
    assert not Path("out/tokenizer.model").exists()
    assert (
        transformers.AutoTokenizer.from_pretrained("out").get_vocab()
        == zoo.tokenizer("other_tokenizer").get_vocab()
    )


@pytest.mark.parametrize(
    ("script", "ranks"), [("train_single.py", None), pytest.param("train_pp.py", 2, marks=slow)]
)
def test_a_head_of_its_own_is_kept_though_the_config_says_tied(zoo, pairs, script, ranks):
    folder = copy_of(zoo["llama"])
    with_tensors(folder, {"lm_head.weight": 0.1 * torch.randn(tiny.VOCABULARY, 32)})
    train(basics(folder, pairs), FIVE_STEPS, script=script, ranks=ranks)
    expected = reference.train(make_job(basics(folder, pairs), FIVE_STEPS))
    reference.assert_same_outcome(reference.outcome_of("out"), expected, reference.FLOAT32)
    assert read("out/config.json")["tie_word_embeddings"] is False


def test_a_copy_of_the_embedding_stays_tied(zoo, pairs):
    folder = copy_of(zoo["llama"])
    with_tensors(
        folder, {"lm_head.weight": load_file(folder / "model.safetensors")["model.embed_tokens.weight"]}
    )
    assert make_job(basics(folder, pairs)).skeleton.all_tied_weights_keys


def in_fp8(source):
    """Returns the quantized folder, and one with the weights that it stands for."""
    settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [16, 16]}
    folder, plain = (
        copy_of(source, config={"quantization_config": settings}),
        Path(shutil.copytree(source, "plain")),
    )
    weights = load_file(folder / "model.safetensors")
    rounded = {
        name: (64 * weight).to(torch.float8_e4m3fn)
        for name, weight in weights.items()
        if "proj.weight" in name
    }
    scales = {
        f"{name}_scale_inv": torch.full([n // 16 for n in each.shape], 1 / 64)
        for name, each in rounded.items()
    }
    with_tensors(folder, rounded | scales)
    with_tensors(plain, {name: weight.float() / 64 for name, weight in rounded.items()})
    return folder, plain


@pytest.mark.parametrize(
    ("script", "ranks"),
    [
        ("train_single.py", None),
        *(pytest.param(f"train_{each}.py", 2, marks=slow) for each in ("tp", "deepspeed")),
    ],
)
def test_fp8_weights_are_dequantized(zoo, pairs, script, ranks):
    folder, plain = in_fp8(zoo["llama"])
    train(basics(plain, pairs, "expected"), FIVE_STEPS, batch(4))
    size = 2 if "deepspeed" in script else 4
    train(basics(folder, pairs), FIVE_STEPS, batch(size), script=script, ranks=ranks).expect(0, "dequantized")
    assert_same_run("out", "expected")
    assert "quantization_config" not in read("out/config.json")


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 4}, "dequantize gptq"),
        ({"quant_method": "awq", "bits": 4}, "dequantize awq"),
        (None, "q_proj.weight as I8"),
    ],
)
def test_other_quantized_weights_are_refused_with_the_way_out(zoo, pairs, settings, named):
    folder = copy_of(zoo["llama"], config={"quantization_config": settings})
    with_tensors(folder, {"model.layers.0.self_attn.q_proj.weight": torch.ones(64, 32, dtype=torch.int8)})
    result = run("train_single.py", basics(folder, pairs), "--ignore_check quantized-model")
    assert "missing-weights" not in result.expect(1, "[quantized-model]", named, "original release").text


def test_a_tokenizer_class_that_overrides_its_file_is_reported(zoo, pairs):
    def findings():
        return checks.before_loading(make_job(basics("model", pairs)), ["round-trip"]).findings

    tokenizer, folder = (
        tiny.byte_tokenizer(),
        copy_of(zoo["gpt2"], tokenizer_config={"tokenizer_class": "GPT2Tokenizer"}),
    )
    assert not findings()
    rules = [pre_tokenizers.Split("e", "isolated"), tokenizer.backend_tokenizer.pre_tokenizer]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(rules)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    (finding,) = findings()
    assert finding.severity == "warning" and "GPT2Tokenizer overrides its tokenizer.json" in finding.message
    settings = read(folder / "tokenizer_config.json") | {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert not findings(), "the fix works"


def test_a_run_from_a_checkpoint_exports_the_published_names(zoo, pairs):
    train(basics(zoo["mixtral"], pairs, "first"), "--max_steps 1")
    train(basics("first/checkpoint-1", pairs), "--max_steps 1")
    assert load_file("out/model.safetensors").keys() == load_file(zoo["mixtral"] / "model.safetensors").keys()
    assert not Path("out/state.json").exists()


def test_a_multimodal_config_with_its_text_fields_at_the_top_stays_so(pairs):
    tower = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
    flat = {"model_type": "qwen2_5_vl", "architectures": ["Qwen2_5_VLForConditionalGeneration"]}
    flat |= {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "vocab_size": tiny.VOCABULARY,
    }
    flat |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0}
    flat |= {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [2, 1, 1]}}
    flat |= {"torch_dtype": "bfloat16", "vision_config": tower}
    written = json.dumps(flat)
    config = transformers.Qwen2_5_VLConfig.from_dict(json.loads(written))
    (tiny.save(Path("model"), auto_class(config).from_config(config)) / "config.json").write_text(written)
    train(basics("model", pairs), "--max_steps 1").expect(0, "fast path")
    assert read("out/config.json") == flat | {"torch_dtype": "float32"}


def test_float32_beside_sixteen_bits_and_an_infinite_bound_are_kept(pairs):
    folder = tiny.save(Path("model"), tiny.make_model("llama").bfloat16())
    with_tensors(folder, {"model.norm.weight": torch.ones(32), "tower.input_max": torch.tensor(torch.inf)})
    train(basics(folder, pairs), "--max_steps 1 --torch_dtype auto")
    before, after = (load_file(Path(each, "model.safetensors")) for each in (folder, "out"))
    assert {name: t.dtype for name, t in after.items()} == {name: t.dtype for name, t in before.items()}


def test_a_run_is_the_same_run_before_and_after_its_weights_are_downloaded(zoo, pairs):
    folder = copy_of(zoo["mistral3"])
    with_tensors(folder, {"lm_head.weight": torch.randn(tiny.VOCABULARY, 32)})
    after = make_job(basics(folder, pairs))
    (folder / "model.safetensors").unlink()
    before = make_job(basics(folder, pairs))
    assert before.skeleton.all_tied_weights_keys and not after.skeleton.all_tied_weights_keys
    assert identity(before)["fixed"] == identity(after)["fixed"]
