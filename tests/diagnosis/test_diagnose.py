"""diagnose.py and the trainers' preflight, from the command line."""

import json
import os
from pathlib import Path

import pytest
import tiny
from running import ROOT, basics, batch, load, metrics, run, train, words

import diagnose
from surefit import forward
from surefit.base.errors import UserError


def diagnosed(*arguments, code=0):
    return json.loads(
        run("diagnose.py", *arguments, "--json", *["--rehearse false"] * bool(arguments)).expect(code).stdout
    )


@pytest.fixture
def paste(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(os.environ))
    Path("mine.py").write_bytes((ROOT / "train_pp.py").read_bytes())
    Path("hosts").write_text("# ours\na slots=4\nb slots=4\nc slots=4\n")
    return lambda launch: diagnose.read_request(words(launch, basics("model", "data.txt")))


@pytest.mark.parametrize(
    ("launch", "machines", "ranks", "visible"),
    [
        ("surefit-train-pp --nproc_per_node 3", 1, 3, ""),
        ("CUDA_VISIBLE_DEVICES=0,1 python -u mine.py", 1, None, "0,1"),
        ("nohup env CUDA_VISIBLE_DEVICES=2 /opt/bin/python3.12 mine.py", 1, None, "2"),
        (["CUDA_VISIBLE_DEVICES=1 python mine.py \\\n --nproc_per_node 3"], 1, 3, "1"),
        ("torchrun --standalone --nproc-per-node=3 mine.py", 1, 3, ""),
        ("torchrun mine.py", 1, 1, ""),
        ("torchrun --nproc_per_node gpu mine.py", 1, None, ""),
        (
            "torchrun --nnodes 2 --node_rank 1 --master_addr a --master_port 1 --nproc_per_node 4 mine.py",
            2,
            4,
            "",
        ),
        (
            "python -m torch.distributed.run --nnodes=1:3 --rdzv_backend c10d --rdzv-endpoint=a:1 mine.py",
            3,
            1,
            "",
        ),
        ("deepspeed --num_gpus=2 mine.py", 1, 2, ""),
        ("deepspeed --include localhost:1,3 --master_port 1 mine.py", 1, 2, "1,3"),
        ("deepspeed --hostfile hosts mine.py", 3, 4, ""),
        ("deepspeed --hostfile hosts --num_nodes 2 mine.py", 2, 4, ""),
        ("deepspeed -H hosts --include a:0,1@c:2,3 mine.py", 2, 2, ""),
        ("deepspeed -H hosts --exclude b mine.py", 2, 4, ""),
        ("srun -N 2 --ntasks-per-node=1 --gres=gpu:a100:4 python mine.py", 2, 4, ""),
        ("srun --nodes=2 -n 6 -p long python mine.py", 2, 3, ""),
        ("srun -J deepspeed -p accelerate --gres=gpu:2,lscratch:100 python mine.py", 1, 2, ""),
        ("srun --gpus-per-node 4 python mine.py --nproc_per_node 2", 1, 2, ""),
        ("https_proxy=a timeout 1h uv run python -uB -W ignore mine.py", 1, None, ""),
        (["python mine.py --nproc_per_node 3 > log 2>&1 &"], 1, 3, ""),
        (["python mine.py --nproc_per_node 3 2>&1 | tee log"], 1, 3, ""),
    ],
    ids=range(22),
)
def test_a_command_is_taken_as_it_is_pasted(paste, launch, machines, ranks, visible):
    opts = paste(launch).opts
    assert (opts.layout.script, opts.machines, opts.nproc_per_node) == ("train_pp.py", machines, ranks)
    assert os.environ["CUDA_VISIBLE_DEVICES"] == visible


def test_our_own_flags_may_stand_anywhere_in_it(paste):
    assert paste("--json torchrun --gpu_memory 24 --nproc_per_node 2 mine.py")[:2] == (True, 24)


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        ("torchrun --nproc_per_node 2 mine.py --nproc_per_node 4", "the launcher started 2"),
        ("torchrun --nproc_per_node 2 train_single.py", "cannot honour"),
        ("torchrun --nnodes $NODES mine.py", "not a count"),
        ("deepspeed --hostfile absent mine.py", "cannot read the hostfile"),
        ("accelerate launch mine.py", "start their own ranks"),
        ("python /absent/train_tp.py", "does not exist"),
        ("--seed 1 mine.py", "stands before the script"),
    ],
    ids=range(7),
)
def test_a_pasted_command_that_cannot_work(paste, launch, message):
    with pytest.raises(UserError, match=message):
        paste(launch)


def test_several_machines_count_in_the_global_batch(zoo, pairs):
    launch = "torchrun --nnodes 3 --nproc_per_node 2 train_deepspeed.py"
    run("diagnose.py", launch, basics(zoo["gpt2"], pairs), batch(1)).expect(
        0, "of 6 sequences", "each of 2 ranks'"
    )


def record_training_batches():
    original = forward.summed_loss

    def recording(model, batch):
        if model.training:
            with open("seen.jsonl", "a") as file:
                print(
                    json.dumps([[ids.tolist(), labels.tolist()] for ids, labels in batch.micro.documents()]),
                    file=file,
                )
        return original(model, batch)

    forward.summed_loss = recording


# Grouping by tokens changes the documents' order within the step, and nothing else.
@pytest.mark.parametrize(("flags", "ordered"), [("--group_by_tokens false", list), ("", sorted)])
def test_the_first_batch_is_the_trainer_s_id_for_id(zoo, pairs, flags, ordered):
    arguments = (
        basics(zoo["trained"], pairs),
        batch(2, 2),
        "--packing --block_size 200 --seed 5 --max_steps 1",
        flags,
    )
    report = diagnosed("python train_single.py", *arguments)
    assert not Path("out").exists()
    cache = {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.bin")}
    train(*arguments, prelude=record_training_batches)
    seen = [document for line in Path("seen.jsonl").read_text().splitlines() for document in json.loads(line)]
    shown = [[entry["input_ids"], entry["labels"]] for entry in report["first_batch"]]
    assert ordered(shown) == ordered(seen)
    assert {entry["target_text"] for entry in report["first_batch"]} <= {
        row["completion"] + tiny.EOS for row in tiny.pair_rows(19)
    }
    assert report["first_loss"] == pytest.approx(metrics()[1], abs=1e-5)
    assert report["data"]["documents"] == 19 and report["memory"]["fits"] is True
    assert cache == {path: path.stat().st_mtime_ns for path in Path("cache").rglob("*.bin")}


def test_a_healthy_diagnosis_is_short_and_readable_without_colour(zoo, pairs):
    shown = (
        run("diagnose.py", basics(zoo["trained"], pairs))
        .expect(0, "ready to train", "p90", "loss on that batch")
        .stdout
    )
    assert "### Response:↵⟦" in shown and f"{tiny.EOS}⟧" in shown and "\x1b" not in shown
    assert len(shown.splitlines()) <= 24


def test_json_stays_json_when_nothing_can_be_read(zoo):
    for arguments, check in (
        (basics(zoo["gpt2"], "absent.jsonl"), "bad-data"),
        (basics("/absent", "absent.jsonl"), "setup"),
    ):
        report = diagnosed(arguments, code=1)
        assert report["findings"][0]["id"] == check and report["skipped"] and report["first_batch"] == []
    assert "train_single.py" in diagnosed()["machine"]


def test_markup_and_escapes_are_shown_not_obeyed(zoo):
    data = tiny.write_rows(
        Path("d.jsonl"), [{"prompt": "[/bold] [red]a :smile:", "completion": "\x1b[2J\x9b1m\rb"}]
    )
    for script in ("diagnose.py", "train_single.py"):
        result = run(script, basics(zoo["gpt2"], data), "--max_steps 1")
        assert not {"\x1b", "\x9b"} & set(
            result.expect(0, "[/bold] [red]a :smile:", r"\x1b[2J\x9b1m\rb").text
        )


def test_the_gibberish_story_with_our_own_cache(zoo):
    """A novel is cached under one tokenizer, then edited in place and trained on under another."""
    novel = Path("novel.txt")
    novel.write_text(" ".join(tiny.sentences(200)), "utf-8")
    train(basics(zoo["gpt2"], novel, "first"), "--max_steps 1 --tokenizer_name", zoo["other_tokenizer"])
    stat = novel.stat()
    novel.write_text(novel.read_text("utf-8").replace("dusk", "noon"), "utf-8")
    os.utime(novel, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    train(basics(zoo["trained"], novel), "--max_steps 1 --block_size 48").expect(
        0, "the data and the tokenizer changed"
    )
    assert metrics()[1] < 2, "stale ids would give a loss above chance, which is 6"
    text = "".join(
        entry["text"] for entry in diagnosed(basics(zoo["trained"], novel, "third"))["first_batch"]
    )
    assert "noon" in text and "dusk" not in text


def test_the_gibberish_story_with_ids_from_elsewhere(zoo):
    rows = [{"input_ids": ids} for ids in zoo.tokenizer("other_tokenizer")(tiny.sentences(99))["input_ids"]]
    arguments = (basics(zoo["trained"], tiny.write_rows(Path("ids.jsonl"), rows)), "--max_steps 1")
    run("train_single.py", *arguments).expect(
        1, "error [tokenizer-mismatch]", "--ignore_check tokenizer-mismatch"
    )
    assert not Path("out").exists()
    train(*arguments, "--ignore_check tokenizer-mismatch").expect(0, "ignored on request")
    load("out")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("script", "ranks"),
    [("train_tp.py", 2), ("train_pp.py", 2), ("train_deepspeed.py", 2), ("train_tpu.py", None)],
)
def test_every_trainer_judges_its_first_loss(zoo, pairs, script, ranks):
    result = run(
        script, basics(zoo["trained"], pairs), "--tokenizer_name", zoo["other_tokenizer"], ranks=ranks
    )
    assert result.expect(1).text.count("error [tokenizer-mismatch]") == 1 and not Path("out").exists()
