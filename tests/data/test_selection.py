"""Which rows a run takes: those that fit, those that the seed draws, and none that is held out."""

import json
import shutil
from pathlib import Path

import pytest
import tiny
from row_files import job_of, texts, told
from running import basics, batch, make_job, options, run, train

import diagnose
from generate import read_options, read_rows
from surefit.planning import devices, planner
from train_tokenizer import Corpus


@pytest.fixture(scope="module")
def roomy(tmp_path_factory):
    return tiny.save(tmp_path_factory.mktemp("roomy"), tiny.make_model("llama", max_position_embeddings=4096))


def of_lengths(*tokens):
    """Rows whose answers have about that many tokens."""
    return [{"prompt": f"Q{n}", "completion": " the" * count} for n, count in enumerate(tokens)]


def test_the_default_block_size_fits_the_longest_example(roomy):
    job = job_of(roomy, of_lengths(5, 1500, 9))
    assert job.block_size == 1536 and not told(job, ["truncation"])
    assert texts(job)[1][1] == " the" * 1500 + tiny.EOS
    assert job_of(roomy, of_lengths(5, 9)).block_size == 1024
    held = tiny.write_rows(Path("v.jsonl"), of_lengths(2000))
    assert job_of(roomy, of_lengths(5, 9), "--validation_file", held).block_size == 2048


def test_a_typed_block_size_still_cuts(roomy):
    job = job_of(roomy, of_lengths(5, 1500), "--block_size 1024")
    assert job.train.lengths[1] == 1024 and told(job, ["truncation"]).startswith("warning truncation: 1 of 2")


def test_a_few_rows_beyond_the_positions_are_left_out_whole_and_many_are_an_error(roomy):
    job = job_of(roomy, of_lengths(*[5] * 17, 5000, 1100, 5000))
    assert len(job.train) == 18 and all(learned.endswith(tiny.EOS) for _, learned in texts(job))
    assert job.block_size == 1152 and told(job, ["truncation"]).startswith("note truncation: 2 of 20")
    found = told(job_of(roomy, of_lengths(5, 5000, 5000, 9)), ["truncation"])
    assert found.startswith("error truncation: 2 of 4") and "--block_size 4096 cuts them" in found


def test_a_long_example_does_not_lengthen_packed_sequences_or_running_text(roomy):
    job = job_of(roomy, of_lengths(400, 400, 400, 2000, 400), "--packing")
    assert job.train.bounds.tolist() == [0, 2, 3, 4, 5]
    Path("book.txt").write_text(" the" * 3000)
    job = make_job(f"--model_name_or_path {roomy} --mix d.jsonl=1 --mix book.txt=1")
    assert job.block_size == 2048 and job.train.sources[1].sequence_lengths.tolist() == [1024, 1024, 953]


def test_the_default_block_size_stays_within_the_memory(roomy):
    def diagnosed(rows):
        own = options(basics(roomy, tiny.write_rows(Path("d.jsonl"), rows)), batch(1))
        result = diagnose.diagnose(own, gib)
        return result.job, [(each.id, each.severity) for each in result.report.findings]

    fitting = job_of(roomy, of_lengths(2500), batch(1))
    gib = fitting.gpu_memory = planner.estimate(fitting, accelerator=True).peak / 2**30 * 8 / 7
    assert devices.capacity(fitting).reserve == pytest.approx(gib * 2**30 / 8)
    job, findings = diagnosed(of_lengths(*[5] * 18, 1500, 4000))
    assert (job.block_size, len(job.train)) == (1536, 19) and ("truncation", "note") in findings
    assert "memory" not in dict(findings)
    job, findings = diagnosed(of_lengths(5, 4000, 4000))
    assert len(job.train) == 3 and ("memory", "error") in findings


SORTED = [{"prompt": f"case {n}", "completion": "abc"[n // 30]} for n in range(90)]


@pytest.mark.parametrize("held_out", ["--validation_split_percentage 40", "--validation_file v.jsonl"])
def test_samples_come_from_the_whole_file_by_the_seed(zoo, held_out):
    tiny.write_rows(Path("v.jsonl"), [row | {"prompt": f"other {row['prompt']}"} for row in SORTED])

    def drawn(seed):
        flags = f"--max_train_samples 20 --max_eval_samples 15 --seed {seed}"
        job = job_of(zoo["gpt2"], SORTED, held_out, flags)
        return [split.cache.documents["line"][split.rows].tolist() for split in job.splits]

    for lines, other, size in zip(drawn(1), drawn(2), (20, 15), strict=True):
        assert (
            len(set(lines)) == size and {(line - 1) // 30 for line in lines} == {0, 1, 2} and lines != other
        )
    assert drawn(1) == drawn(1)


def test_a_tokenizer_trains_on_the_same_sample(zoo):
    job = job_of(zoo["gpt2"], SORTED, "--max_train_samples 20")
    corpus = Corpus(job.opts)
    read = {*corpus.held_out, *(text for texts in corpus.batches() for text in texts)}
    assert read - {*"abc"} == {f"case {line - 1}" for line in job.train.cache.documents["line"]}


def test_held_out_rows_are_never_trained_on(zoo):
    Path("data").mkdir()
    tiny.write_rows(Path("data/a.jsonl"), [*SORTED[:5], {"prompt": "CASE  80", "completion": "C"}])
    tiny.write_rows(Path("data/b.jsonl"), SORTED[80:])
    job = job_of(zoo["gpt2"], "data", "--validation_file ./data/../data/b.jsonl")
    assert (len(job.train), len(job.validation)) == (5, 10)
    assert told(job, ["eval-leakage"]).startswith("note eval-leakage: 1 training rows are held out too")
    job = job_of(zoo["gpt2"], "data", "--validation_file data/b.jsonl --max_eval_samples 1")
    assert job.train.cache.files == [Path("data/a.jsonl")]


def test_a_row_that_one_source_holds_out_is_not_trained_on_in_another(zoo):
    tiny.write_rows(Path("a.jsonl"), SORTED[:10])
    tiny.write_rows(Path("b.jsonl"), SORTED)
    flags = "--mix a.jsonl=1 --mix b.jsonl=1 --validation_split_percentage 30"
    job = make_job("--model_name_or_path", zoo["gpt2"], flags)
    trained, held = ({tuple(split.batch([n]).input_ids) for n in range(len(split))} for split in job.splits)
    assert len(trained | held) == 90 and not trained & held


def test_generate_leaves_out_and_counts_the_rows_that_were_trained_on(zoo, monkeypatch, capsys):
    data = tiny.write_rows(Path("d.jsonl"), SORTED[20:40])
    own = basics(zoo["gpt2"], data), "--validation_split_percentage 25 --max_train_samples 10 --max_steps 1"
    train(*own)
    job = make_job(*own)
    trained = {f"case {line + 19}" for line in job.train.cache.documents["line"][job.train.rows]}
    shutil.rmtree(job.train.cache.folders[0])
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")

    def scored(model, rows, *flags):
        Path("t.json").write_text(json.dumps([row | {"prompt": row["prompt"].title()} for row in rows]))
        opts = read_options(["--model_name_or_path", model, "--validation_file", "t.json", *flags], "")
        return {request.prompt.lower() for request in read_rows(opts)()}, capsys.readouterr().out

    for model in ("../out", "../out/checkpoint-1"):
        prompts, said = scored(model, SORTED[20:45])
        assert prompts == {row["prompt"] for row in SORTED[20:45]} - trained
        assert "10 of 25 rows were trained on, and are left out" in said
    prompts, _ = scored("../out", SORTED[20:45], "--max_eval_samples=12")
    assert len(prompts) == 12 and not prompts & trained
    prompts, said = scored("../out", [row for row in SORTED if row["prompt"] in trained])
    assert prompts == trained and "trained on all 10 rows" in said
    Path("../d.jsonl").unlink()
    assert "10 of 25 rows were trained on" in scored("../out", SORTED[20:45])[1]


def test_other_validation_data_cannot_change_the_rows_of_a_run_that_has_begun(zoo):
    rows = [{"prompt": f"case {at}", "completion": f"answer {at}"} for at in range(40)]
    own = basics(zoo["gpt2"], tiny.write_rows(Path("d.jsonl"), rows[:20])), "--validation_file"
    train(*own, tiny.write_rows(Path("a.jsonl"), rows[30:35]), "--max_steps 1")
    overlapping = tiny.write_rows(Path("b.jsonl"), rows[15:25])
    run("train_single.py", *own, overlapping, "--max_steps 2").expect(1, "rows that are not held out changed")
    train(*own, tiny.write_rows(Path("c.jsonl"), rows[35:40]), "--max_steps 2").expect(0, "resuming")
