"""Other trainers' commands, and --config."""

import json
import shlex
from pathlib import Path

import datasets
import pytest
import tiny
from running import basics, make_job, metrics, options, run, train, words
from transformers import AutoTokenizer, TrainingArguments

from surefit.base import foreign
from surefit.base.errors import UsageError, UserError
from surefit.base.flags import flags_of, read_flags
from surefit.options import Options

NEEDED = "--model_name_or_path m --train_file f"


def read(*arguments):
    notes = []
    return read_flags(Options, words(*arguments), "", "", notes), notes


def test_a_trl_command_runs_as_it_is(zoo):
    turns = [
        [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]
        for row in tiny.pair_rows(12)
    ]
    rows = datasets.Dataset.from_dict({"messages": turns})
    datasets.DatasetDict(train=rows.take(8), test=rows.skip(8)).save_to_disk("chats")
    command = f"""--model_name_or_path {zoo["llama"]} --dataset_name chats --learning_rate 2.0e-4
        --num_train_epochs 1 --per_device_train_batch_size 1 --gradient_accumulation_steps 2 --max_length 200
        --gradient_checkpointing --gradient_checkpointing_kwargs '{{"use_reentrant": false}}'
        --warmup_steps 0.5 --eval_strategy steps --eval_steps 0.5 --assistant_only_loss
        --attn_implementation sdpa --dtype auto
        --optim adamw_torch_fused --dataloader_num_workers 4 --push_to_hub False --output_dir out"""
    shown = train(shlex.split(command)).stdout
    assert shown.count("no effect") == 1 and "--attn_implementation, --dataloader_num_workers" in shown
    assert list(metrics(key="eval_loss")) == [0, 2, 4]
    assert list(metrics(key="learning_rate").values()) == pytest.approx([0, 1e-4, 2e-4, 1e-4])


def test_every_training_argument_of_transformers_has_an_answer():
    ours = {name for own, about in flags_of(Options).items() for name in (own, *about.alias.split())}
    theirs = {name for name, field in TrainingArguments.__dataclass_fields__.items() if field.init}
    assert not theirs - ours - set(foreign.names_for(ours))
    assert not ours & set(foreign.names_for(ours))


def test_all_that_is_wrong_is_refused_at_once():
    flags = "--push_to_hub --hub_token SECRET --fsdp_config fsdp.json --optim sgd"
    flags += " --seed x --lr 1 --token SECRET --nonsense"
    with pytest.raises(UsageError, match="7 flags") as caught:
        read(flags)
    told = str(caught.value)
    assert all(part in told for part in ("HF_TOKEN", "train_fsdp.py", "adafactor", "--learning_rate"))
    assert told.count("fix:") == 7 and "SECRET" not in told
    with pytest.raises(UsageError, match="(?s)--low_memory.*--deepspeed|--deepspeed.*--low_memory"):
        options(NEEDED, "--low_memory --deepspeed x", script="train_tp.py")


@pytest.mark.parametrize(
    "flag",
    ["fp32", "bf32", "adam_beta3", "min_steps", "max_test_samples", "lora_bias", "load_in_2bit", "top_p"],
)
def test_no_flag_of_another_meaning_is_suggested(flag):
    with pytest.raises(UsageError, match="--help lists"):
        read(f"--{flag} 1")


def test_masks_negations_and_repeats():
    assert read("--completion_only_loss false")[0] == {"train_on_prompt": True}
    assert read("--assistant_only_loss false --completion_only_loss")[0] == {"train_on_prompt": False}
    assert read("--no_packing --no_dataloader_pin_memory")[0] == {"packing": False}
    assert read("--seed 1 --seed=1") == ({"seed": 1}, [])
    given, (note,) = read("--block_size 8 --max_length 9")
    assert given == {"block_size": 9} and "--block_size is given as 8 and as 9" in note
    assert read(["--sample_prompt", "--x=a b", "--run_name", "-a"])[0]["sample_prompt"] == ("--x=a b",)


YAML = """# 설정
model-name-or-path: m
learning_rate: 2e-4
save_strategy: no
run_name: 1.10
packing: yes
dropout: null
sample_prompt: ["안녕, 하세요", b]
gradient_checkpointing_kwargs:
  use_reentrant: false
"""
AS_FLAGS = {"model_name_or_path": "m", "learning_rate": 2e-4, "save_strategy": "no", "run_name": "1.10"}
AS_FLAGS |= {"packing": True, "sample_prompt": ("안녕, 하세요", "b")}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_gives_the_same_flags(encoding):
    Path("c.yaml").write_text(YAML, encoding, newline="\r\n")
    Path("c.json").write_text(
        json.dumps(AS_FLAGS | {"dropout": None}, indent="\t", ensure_ascii=False), encoding
    )
    assert read("--config c.yaml")[0] == read("--config=c.json")[0] == AS_FLAGS
    given, notes = read("--learning_rate 1e-3 --sample_prompt c --config c.json")
    assert given == AS_FLAGS | {"learning_rate": 1e-3, "sample_prompt": ("c",)} and len(notes) == 2


@pytest.mark.parametrize(
    ("content", "told"),
    [
        (b"seed: 1\n  packing: [", "at line 2"),
        (b"", "holds no flags"),
        (b"- seed", "holds no flags"),
        ("run_name: 등대지기".encode("cp949"), "save it as UTF-8"),
        (b"seed: [1, 2]", "after --seed"),
        (b"training:\n  seed: 1", "unknown flag --training"),
    ],
)
def test_a_broken_config_is_named(content, told):
    Path("c.yaml").write_bytes(content)
    with pytest.raises(UsageError, match=told):
        read("--config c.yaml")


def test_diagnose_reads_a_config_and_notes_a_key_that_it_has_twice(zoo, pairs):
    Path("c.yml").write_text("seed: 1\nseed: 2\n")
    found = json.loads(run("diagnose.py", basics(zoo["gpt2"], pairs), "--config c.yml --json").stdout)
    assert [each["id"] for each in found["findings"] if "--seed" in each["message"]] == ["flags"]


def test_eos_token_ends_the_texts_and_the_export(pairs):
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    model = tiny.save(Path("model"), tiny.make_model("gpt2", vocab_size=len(tokenizer)), tokenizer)
    arguments, end = (basics(model, pairs), "--max_steps 1 --eos_token <|end|>"), len(tokenizer) - 1
    assert make_job(*arguments).train.batch([0]).input_ids[-1] == end
    assert "warning" not in train(*arguments).text
    assert AutoTokenizer.from_pretrained("out").eos_token_id == end
    assert json.loads(Path("out/generation_config.json").read_text())["eos_token_id"][0] == end
    with pytest.raises(UserError, match="no token of this tokenizer"):
        make_job(*arguments, "--eos_token <|stop|>")


def test_splits_by_name(zoo):
    rows = datasets.Dataset.from_list(tiny.pair_rows(9))
    datasets.DatasetDict(train_sft=rows.take(6), test_sft=rows.skip(6)).save_to_disk("set")
    job = make_job(
        basics(zoo["gpt2"], "set"), "--dataset_train_split train_sft --dataset_test_split test_sft"
    )
    assert (len(job.train), len(job.validation)) == (6, 3)
    with pytest.raises(UserError, match="only train_sft, test_sft\n.*--dataset_train_split"):
        make_job(basics(zoo["gpt2"], "set"))


def test_a_value_may_start_with_a_dash_and_a_name_may_be_spelled_with_dashes():
    given, _ = read(["--max-steps", "-1", "--sample_prompt", "- a list", "--run_name", "-hello", "--no-bf16"])
    assert given == {"max_steps": -1, "sample_prompt": ("- a list",), "run_name": "-hello", "bf16": False}
    given, _ = read("--overwrite-output_dir no --lora_target_modules=q v --eos_token -- --run_name=--x")
    assert list(given.values()) == [False, ("q", "v"), "--", "--x"]
    with pytest.raises(UsageError, match="must be 0 or more, not -1e-3"):
        read("--learning_rate -1e-3")


def test_every_broken_rule_is_told_at_once():
    with pytest.raises(UsageError, match="(?s)3 flags.*--encoding cp9 .*--fp16 and --bf16.*--max_steps 0"):
        options(NEEDED, "--fp16 --bf16 --max_steps 0 --encoding cp9")


def test_help_starts_with_a_dozen_flags(capsys):
    with pytest.raises(SystemExit):
        read("--seed x -h")
    first = capsys.readouterr().out.partition("Most used:")[2].partition("\n\n")[0]
    assert first.count("\n  --") == 12 and "--learning_rate N" in first
