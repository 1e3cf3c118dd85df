"""Rows that were once read wrongly with no word: splits, archives, pairs, and rows without answers."""

import io
import tarfile
import zipfile
from pathlib import Path

import pytest
import tiny
from row_files import texts, told
from running import basics, make_job, run, task_job

import train_dpo
import train_grpo
from surefit.base import storage
from surefit.base.errors import UserError
from surefit.data import files
from surefit.data.files import find_files
from surefit.data.requests import read_prompts
from surefit.data.schema import Columns
from surefit.tasks import rewards


@pytest.mark.parametrize("form", ["data/{}-00000-of-00001.jsonl", "{}.jsonl", "{}/part.jsonl"])
def test_a_folder_s_test_files_are_not_trained_on(zoo, form):
    for seed, (split, count) in enumerate({"train": 6, "validation": 2, "test": 3}.items()):
        (path := Path("set [1]", form.format(split))).parent.mkdir(parents=True, exist_ok=True)
        tiny.write_rows(path, tiny.pair_rows(count, seed=seed))
    job = make_job(basics(zoo["gpt2"], "set [1]"))
    assert (len(job.train), len(job.validation)) == (6, 2) and "are not used: test" in told(job)
    assert len(make_job(basics(zoo["gpt2"], "set [1]"), "--dataset_test_split test").validation) == 3


def test_a_file_in_no_split_is_trained_on_and_so_is_a_lone_test_file(zoo):
    Path("set").mkdir()
    tiny.write_rows(Path("set/test.jsonl"), tiny.pair_rows(3))
    assert len(make_job(basics(zoo["gpt2"], "set")).train) == 3
    for seed, name in enumerate(("train", "latest"), 1):
        tiny.write_rows(Path(f"set/{name}.jsonl"), tiny.pair_rows(4, seed=seed))
    assert len(make_job(basics(zoo["gpt2"], "set")).train) == 8


def test_a_source_of_a_mix_that_is_the_validation_file_is_left_out(zoo):
    for seed, name in enumerate(("first", "second", "held")):
        tiny.write_rows(Path(f"{name}.jsonl"), tiny.pair_rows(5, seed=seed))
    mix = "--mix first.jsonl=1 --mix held.jsonl=4 --mix second.jsonl=3 --validation_file held.jsonl"
    job = make_job("--model_name_or_path", zoo["gpt2"], mix)
    assert [source.name for source in job.sources] == ["first", "second"]
    assert list(job.train.shares) == pytest.approx([0.25, 0.75])
    assert "the source held are held out too" in told(job, ["eval-leakage"])


def tar_of(*sizes):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for number, size in enumerate(sizes):
            member = tarfile.TarInfo(f"{number}.txt")
            member.size = size
            archive.addfile(member, io.BytesIO(b"a" * size))
    return packed.getvalue()


@pytest.mark.parametrize("end", [1024, 1024 + 100])
def test_a_tar_that_is_cut_at_a_header_is_refused(end):
    Path("whole.tar").write_bytes(tar_of(512, 512))
    Path("cut.tar").write_bytes(tar_of(512, 512)[:end])
    assert len(find_files("whole.tar")) == 2
    with pytest.raises(UserError, match="cut.tar is cut short"):
        find_files("cut.tar")


def test_an_archive_must_fit_as_a_whole_and_a_refused_one_leaves_nothing(monkeypatch):
    Path("large.tar").write_bytes(tar_of(400, 400))
    with zipfile.ZipFile("pictures.zip", "w") as archive:
        archive.writestr("a.png", "no text")
    usage = files.shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(files.shutil, "disk_usage", lambda _: usage)
    for name, words in ("large.tar", "over half of the free space"), ("pictures.zip", "no data files"):
        with pytest.raises(UserError, match=words):
            find_files(name)
    assert not list((storage.cache_home() / "unpacked").iterdir())


def test_generate_tells_of_an_archive_within_an_archive(zoo):
    with zipfile.ZipFile("prompts.zip", "w") as archive:
        archive.writestr("first.txt", "the keeper")
        archive.writestr("more.zip", b"PK")
    flags = "--prompt_file prompts.zip --max_new_tokens 1 --model_name_or_path", zoo["gpt2"]
    run("generate.py", *flags).expect(0, "1 files of unknown kinds are left out", "more.zip")


PAIR = {"chosen": "the lamp", "rejected": "a boat"}
SHORT = "--max_completion_length 8"


def test_a_pair_s_history_is_part_of_its_prompt(zoo):
    rows = [PAIR | {"instruction": "shorter", "history": [["what", "the long answer"]]}]
    job = task_job(train_dpo, basics(zoo["gpt2"], tiny.write_rows(Path("rows.jsonl"), rows)))
    assert [learned for _, learned in texts(job)] == [f"{side}{tiny.EOS}" for side in PAIR.values()]
    assert all("the long answer" in whole for whole, _ in texts(job))


def test_a_pair_s_prompt_may_have_a_dotted_name_and_what_is_not_read_is_told(zoo):
    rows = [PAIR | {"task": {"words": "name a thing"}, "instruction": "be brief"}]
    own = basics(zoo["gpt2"], tiny.write_rows(Path("rows.jsonl"), rows))
    job = task_job(train_dpo, own, "--prompt_column task.words")
    assert "name a thing" in texts(job)[0][0] and "'instruction (beside the pair)'" in told(job)


def test_a_reward_gets_the_outer_column_of_a_dotted_name(zoo):
    rows = [{"question": "a word", "check": {"example": "sun", "letters": 3}}]
    Path("near.py").write_text("def letters(check, **_): return [own['letters'] for own in check]")
    flags = "--prompt_column question --response_column check.example --reward_funcs near.py:letters"
    job = task_job(train_grpo, basics(zoo["gpt2"], tiny.write_rows(Path("rows.jsonl"), rows)), flags, SHORT)
    judge = rewards.Judge(job)
    (row,) = judge.rows(job.train, [0])
    assert row.reference == "sun" and judge.score([row], [rewards.Answer("sun")]).tolist() == [[3]]


def test_a_row_without_an_answer_has_no_reference_and_no_built_in_reward(zoo):
    Path("rows.csv").write_text("question,answer\na tree,oak\na river,\na metal,iron\n")
    Path("own.py").write_text("def one(completions, **_): return [1] * len(completions)")
    job = task_job(train_grpo, basics(zoo["gpt2"], "rows.csv"), "--reward_funcs chrf", SHORT)
    assert len(job.train) == 2 and "1 of 3 rows have an empty answer and are left out" in told(job)
    job = task_job(train_grpo, basics(zoo["gpt2"], "rows.csv"), "--reward_funcs own.py:one", SHORT)
    assert [row.reference for row in rewards.Judge(job).rows(job.train, [0, 1, 2])] == ["oak", "", "iron"]


def test_an_end_marker_in_running_text_that_stops_nothing(zoo):
    Path("text.txt").write_text("".join(f"{line}<|im_end|>\n" for line in tiny.sentences(9)))
    own = basics(zoo["gpt2"], "text.txt")
    assert told(make_job(own), ["never-stops"]).endswith("--eos_token '<|im_end|>'")
    assert not told(make_job(own, "--eos_token <|im_end|>"), ["never-stops"])


def test_another_task_s_cache_is_not_called_stale(zoo, pairs):
    make_job(basics(zoo["gpt2"], pairs))
    assert not told(
        task_job(train_grpo, basics(zoo["gpt2"], pairs), "--reward_funcs chrf", SHORT), ["stale-cache"]
    )


def test_a_file_of_nearly_all_empty_answers_stops_the_run_beside_sound_files(zoo):
    Path("set").mkdir()
    tiny.write_rows(Path("set/a.jsonl"), rows := tiny.pair_rows(20))
    tiny.write_rows(Path("set/b.jsonl"), [rows[0], *(row | {"completion": ""} for row in rows)])
    found = told(make_job(basics(zoo["gpt2"], "set")), ["answers"])
    assert "error answers: 20 of 21 rows have an empty answer in set/b.jsonl" in found


@pytest.mark.parametrize(
    ("content", "prompts"),
    [
        ('[\n {\n  "prompt": "a",\n  "completion": "b"\n }\n]', ["a"]),
        ('{"prompt": "a"}\n{"prompt": "b"}', ["a", "b"]),
        ("question\tanswer\na\tb", ["a"]),
        ('{"city": "Busan"}\n\nand you?', ['{"city": "Busan"}', "and you?"]),
        ("Question\t2 + 2\nQuestion\t3 + 3", ["Question\t2 + 2", "Question\t3 + 3"]),
    ],
    ids=range(5),
)
def test_a_text_file_of_prompts_has_one_in_each_line_unless_it_holds_known_columns(content, prompts):
    Path("p.txt").write_text(content)
    assert [row.prompt for row in read_prompts("p.txt", Columns(), None, [])] == prompts
