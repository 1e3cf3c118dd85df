"""Corpora as they ship: shards, nested rows, long rows; and a cache that never does the same work twice."""

import json
import os
import shutil
import time
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import tiny
from row_files import read, write
from running import basics, make_job, options, run, train

from surefit import releases
from surefit.base import console, storage
from surefit.base.errors import UserError
from surefit.data import cache as caching
from surefit.data import formats, reading, tokenizing
from surefit.data.batches import hold_out
from surefit.data.files import find_data
from surefit.data.schema import Example
from surefit.data.templates import Template

TEMPLATE = Template(tiny.byte_tokenizer(), None)


def opened(name="data", flags=""):
    opts = options(f"--model_name_or_path m --train_file {name} --data_cache_dir cache", flags)
    return caching.open_cache(find_data(opts)[0], TEMPLATE, opts, None)


def shard(number):
    Path("data").mkdir(exist_ok=True)
    return tiny.write_rows(Path(f"data/{number}.jsonl"), tiny.pair_rows(4 + number, number))


@pytest.fixture
def tokenized(monkeypatch):
    """The names of the files that are read. Each is a part of its own."""
    names, rows = [], formats.rows
    monkeypatch.setattr(formats, "rows", lambda path, *others: names.append(path.stem) or rows(path, *others))
    monkeypatch.setattr(caching, "PART", 1)
    return names


def assert_as_if_built_at_once(cache, monkeypatch):
    monkeypatch.setattr(caching, "PART", 1 << 60)
    fresh = opened(flags="--data_cache_dir other")
    assert len(fresh.folders) == 1 < len(cache.folders) and cache.hashes == fresh.hashes
    for name in ("ids", "labels", "documents", "rows", "counts"):
        assert np.array_equal(getattr(cache, name)[:], getattr(fresh, name)[:])
    assert np.array_equal(cache.ids[7:-7], fresh.ids[7:-7])
    assert cache.survey.samples == fresh.survey.samples and cache.tally.entries == fresh.tally.entries


def test_a_new_shard_is_the_only_one_tokenized(tokenized, monkeypatch):
    for number in (1, 3, 4):
        shard(number)
    opened()
    shard(2)
    cache = opened()
    assert tokenized == ["1", "3", "4", "2"] and not cache.notes
    assert cache.where_is(5) == "data/2.jsonl, line 1" and cache.rows["number"].tolist() == list(range(26))
    assert_as_if_built_at_once(cache, monkeypatch)


def test_small_files_share_parts_and_a_new_one_changes_only_its_own(tokenized, monkeypatch):
    for number in range(100):
        write(f"data/{number:02}.txt", f"the lamp number {number} is lit")
    monkeypatch.setattr(caching, "PART", 200)
    before = opened().folders
    write("data/50a.txt", "a new lamp")
    cache = opened()
    assert 5 < len(before) < 25 and len({*before} - {*cache.folders}) == 1
    assert_as_if_built_at_once(cache, monkeypatch)


def test_a_file_that_is_renamed_is_not_read_again_and_is_known_by_its_new_name(tokenized):
    opened(tiny.write_rows(Path("old.jsonl"), [row | {"url": "x"} for row in tiny.pair_rows(3)]))
    cache = opened(Path("old.jsonl").rename("new.jsonl"))
    assert tokenized == ["old"] and next(cache.tally.flaws("unread")).where == "new.jsonl, line 1"


def test_only_a_damaged_part_is_built_again(tokenized, monkeypatch):
    shard(1), shard(2)
    with open(opened().folders[0] / "ids.bin", "r+b") as file:
        file.write(b"\x07")
    shard(3)
    cache = opened()
    assert tokenized == ["1", "2", "1", "3"]
    assert_as_if_built_at_once(cache, monkeypatch)


def test_files_of_two_kinds_are_refused_within_a_part_and_across_parts(monkeypatch):
    shard(1), write("data/2.txt", "the lamp")
    for size in (1, 1 << 60):
        monkeypatch.setattr(caching, "PART", size)
        with pytest.raises(UserError, match="2.txt holds text, but the files before it hold examples"):
            opened()


def dying_in_the_third_file():
    hashes = tokenizing.loose_hashes

    def hash_or_die(example, exact):
        if example.where == "data/3.jsonl, line 3":
            os.kill(os.getpid(), 9)
        return hashes(example, exact)

    tokenizing.loose_hashes, caching.PART = hash_or_die, 1


def test_a_killed_build_goes_on_from_the_last_finished_part(zoo, tokenized, monkeypatch):
    for number in range(1, 5):
        shard(number)
    arguments = basics(zoo["llama"], "data"), "--data_cache_dir cache"
    assert run("train_single.py", *arguments, prelude=dying_in_the_third_file).code == -9
    (partial,) = Path("cache").glob("*.partial")
    cache = make_job(*arguments).train.cache
    assert tokenized == ["3", "4"] and not partial.exists()
    assert_as_if_built_at_once(cache, monkeypatch)


def test_the_disk_is_checked_first(monkeypatch, tokenized):
    shard(1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: namedtuple("Usage", "free")(100))
    with pytest.raises(UserError, match="(?s)needs about.*--data_cache_dir"):
        opened()
    assert not tokenized and len(opened(flags="--ignore_check disk-space").documents) == 5


def test_a_slow_build_shows_its_progress(monkeypatch, capsys, tokenized):
    shard(1), shard(2)
    rows = formats.rows
    monkeypatch.setattr(console, "HEARTBEAT_SECONDS", 0.01)
    monkeypatch.setattr(formats, "rows", lambda *given: time.sleep(0.3) or rows(*given))
    opened()
    assert "tokenizing: 1 of 2 files are done" in capsys.readouterr().err


def forbid_writing(monkeypatch):
    """Permissions do not hold for root."""
    root, lock = Path("cache").resolve(), caching.FileLock

    def refusing(path):
        if path.resolve().is_relative_to(root):
            raise PermissionError(13, "Read-only file system")
        return lock(path)

    monkeypatch.setattr(caching, "FileLock", refusing)


def test_a_whole_cache_may_be_read_only(monkeypatch):
    shard(1)
    first = opened()
    forbid_writing(monkeypatch)
    assert opened().folders[0] == first.folders[0]
    shard(2)
    with pytest.raises(UserError, match="cannot be written"):
        opened()


def test_a_cache_is_its_owner_s_alone():
    shard(1)
    old = Path(os.environ["XDG_CACHE_HOME"], "surefit")
    old.mkdir(mode=0o755, parents=True)
    for cache in (
        opened(flags="--data_cache_dir shared"),
        caching.open_cache([shard(1)], TEMPLATE, options(basics("m", "data")), None),
    ):
        (part,) = cache.folders
        assert {path.stat().st_mode & 0o077 for path in (part, *part.iterdir())} == {0}
    assert part.parent == old and old.stat().st_mode & 0o077 == 0


def test_another_user_s_cache_of_the_same_data_is_left_alone(monkeypatch):
    """Permissions do not hold for root."""
    shard(1)
    theirs = opened()
    monkeypatch.setattr(os, "access", lambda path, _: path.absolute() != theirs.folders[0])
    ours = opened()
    assert (
        ours.folders[0] != theirs.folders[0] and theirs.folders[0].exists() and ours.hashes == theirs.hashes
    )


def counting_verifications():
    verify = storage.verify
    storage.verify = lambda folder, name: print(f"verified {name}") or verify(folder, name)


@pytest.mark.slow
def test_one_rank_of_a_machine_verifies_the_cache(zoo, pairs):
    make_job(arguments := basics(zoo["llama"], pairs))
    result = train(arguments, "--max_steps 1", script="train_tp.py", ranks=2, prelude=counting_verifications)
    assert result.text.count("verified manifest.json") == 1


def test_empty_shards_and_metadata_are_left_out():
    expected = opened(shard(1)).ids[:].tobytes()
    write("data/0.jsonl.zst", "")
    write("data/dataset_info.json", json.dumps({"name": "ferries", "rows": 5}, indent=1))
    write("data/LICENSE.txt", "Anyone may use it.")
    cache = opened()
    assert cache.ids[:].tobytes() == expected and "2 files with no data" in cache.notes[-1].message
    write("data/2.json", json.dumps([{"other": "a"}, {"other": "b"}]))
    with pytest.raises(UserError, match="2.json has no known set of columns"):
        opened()


@pytest.mark.parametrize(
    ("name", "output"), [("data", "data/out"), ("data/**/*.json*", "data/out"), ("data", "data")]
)
def test_what_a_run_writes_among_the_data_is_not_data(zoo, name, output):
    shard(1)
    arguments = basics(zoo["llama"], name, output), "--data_cache_dir data/tokens --save_steps 1"
    train(*arguments, "--max_steps 1")
    assert "unknown kinds" not in train(*arguments, "--max_steps 2").expect(0, "resuming").text
    assert find_data(options(*arguments, "--output_dir elsewhere"))[0] == [Path("data/1.jsonl")]


def test_a_very_long_row_is_tokenized_in_pieces(monkeypatch):
    rows = [{"text": " ".join(tiny.sentences(count)), "url": "x"} for count in (3, 2000, 2)]
    whole = opened(tiny.write_rows(Path("rows.jsonl"), rows))
    monkeypatch.setattr(reading, "LONG_ROW", 1000)
    assert len([*reading.in_pieces(Example(Path(), 1, rows[1]["text"]))]) > 3
    pieces = opened("rows.jsonl", "--data_cache_dir other")
    assert pieces.hashes == whole.hashes and np.array_equal(pieces.documents, whole.documents)


def questions(passage, *answers):
    return {
        "context": passage,
        "qas": [{"question": f"{a}?", "answers": [{"text": a, "at": 0}]} for a in answers],
    }


NESTED = {
    "version": "1",
    "data": [
        {"paragraphs": [questions("P", "a", "b"), questions("Q", "c")]},
        {"paragraphs": [questions("R", "d")]},
    ],
}


def test_a_dotted_name_reaches_into_objects_and_lists():
    path = write("nested.json", json.dumps(NESTED, indent=2))
    assert read(path, text="data.paragraphs.context") == [["P"], ["Q"], ["R"]]
    within = "data.paragraphs.qas"
    pairs = read(path, prompt=f"{within}.question", response=f"{within}.answers.text")
    assert pairs == [["P\n\na?", "a"], ["P\n\nb?", "b"], ["Q\n\nc?", "c"], ["R\n\nd?", "d"]]
    flaws = opened(path, "--text_column data.paragraphs.context").tally.entries
    assert {"unread:qas", "unread:version"} <= flaws.keys()
    with pytest.raises(UserError, match="no column 'data.paragraphs.text'.*'context'"):
        read(path, text="data.paragraphs.text")


def test_numbers_choose_an_item_and_lists_side_by_side_go_in_pairs():
    row = {"a.b": "literal", "talk": {"asked": ["q", "r"], "said": ["a", "b"], "more": ["x", "y", "z"]}}
    path = tiny.write_rows(Path("rows.jsonl"), [row])
    assert read(path, text="a.b") == [["literal"]] and read(path, text="talk.said.1") == [["b"]]
    assert read(path, prompt="talk.asked", response="talk.said") == [["q", "a"], ["r", "b"]]
    with pytest.raises(UserError, match="line 1: the lists .* not equally long"):
        read(path, prompt="talk.asked", response="talk.more")


def test_equal_rows_stay_on_one_side():
    cache = opened(tiny.write_rows(Path("rows.jsonl"), tiny.pair_rows(4) * 10))
    for share in (1, 10, 50, 99):
        trained, held = (set(cache.documents["hash"][side[0]]) for side in hold_out(cache, share))
        assert trained and held and not trained & held
    with pytest.raises(UserError, match="leaves nothing"):
        hold_out(opened(tiny.write_rows(Path("rows.jsonl"), tiny.pair_rows(1) * 10)), 10)


def test_rows_that_differ_only_in_case_stay_on_one_side():
    rows = tiny.pair_rows(20)
    loud = [{name: text.upper() + " " for name, text in row.items()} for row in rows]
    cache = opened(tiny.write_rows(Path("rows.jsonl"), rows + loud))
    trained, held = (set(side[0] % 20) for side in hold_out(cache, 30))
    assert len(held) == 6 and not trained & held


def test_a_run_that_release_0_1_began_keeps_its_split():
    cache = opened(tiny.write_rows(Path("rows.jsonl"), tiny.pair_rows(4) * 10))
    each = (releases.data_rules(number, {}) for number in (1, 2, 3))
    assert [len(hold_out(cache, 10, rules)[1][0]) for rules in each] == [
        4,
        10,
        10,
    ]
