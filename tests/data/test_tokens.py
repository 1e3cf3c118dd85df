"""Rendering, masking, the cache, packing and batch order."""

import os
import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tiny
from running import basics, make_job, options

from surefit.base.errors import UserError
from surefit.base.storage import hash_file
from surefit.data import cache as caching
from surefit.data import formats
from surefit.data.batches import Split, all_documents, hold_out
from surefit.data.schema import Example
from surefit.data.templates import Template

TOKENIZERS = {
    "bytes": tiny.byte_tokenizer(pad_token=tiny.EOS),
    "start": tiny.byte_tokenizer(bos=True),
    "pieces": tiny.piece_tokenizer([*tiny.sentences(200), "질문 답변"]),
}


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def tokens(template, train_on_prompt=False, **content):
    (result,) = template.tokenize_rows([Example(Path("f"), 1, **content)], train_on_prompt)
    if isinstance(result, UserError):
        raise result
    ids, labels = result.documents[-1]
    return ids.tolist(), [label for label in labels.tolist() if label != -100]


def opened(path, tokenizer="bytes", *flags):
    opts = options("--model_name_or_path m --train_file f", *flags)
    return caching.open_cache(
        [Path(path)], Template(TOKENIZERS.get(tokenizer, tokenizer), opts.template), opts, None
    )


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize("name", ["alpaca", "koalpaca", "raw"])
def test_any_answer_is_learned_whole_after_the_serving_prompt(tokenizer, name):
    """Seeded. Cutting a sentence anywhere makes the answer's start merge with the prompt's end."""
    template, generator = Template(TOKENIZERS[tokenizer], name), random.Random(0)
    for sentence in tiny.sentences(60):
        cut = generator.randrange(1, len(sentence))
        prompt, answer = sentence[:cut], sentence[cut:]
        ids, learned = tokens(template, messages=turns(prompt, answer))
        served = template.saved_tokenizer().apply_chat_template(turns(prompt), add_generation_prompt=True)
        assert ids == served["input_ids"] + learned == template.prompt_ids(prompt) + learned
        assert template.decode(ids) == template.render(turns(prompt, answer))
        assert learned.count(template.eos_id) == 1 and learned[-1] == template.eos_id


def test_koalpaca_is_the_published_layout():
    template = Template(TOKENIZERS["bytes"], "koalpaca")
    ids, _ = tokens(template, messages=turns("Q", "the lamp"))
    assert ids == template.tokenizer.encode("### 질문: Q\n\n### 답변: the lamp<|endoftext|>")


@pytest.mark.parametrize("ending", ["", tiny.EOS, tiny.EOS * 2, tiny.EOS + "\n"])
def test_exactly_one_stop_token_and_it_is_learned_though_it_is_also_the_pad_token(ending):
    template = Template(TOKENIZERS["bytes"], None)
    expected = [*template.tokenizer.encode("the lamp"), 0]
    assert tokens(template, text="the lamp" + ending)[1] == expected
    assert tokens(template, messages=turns("Q", "the lamp" + ending))[1] == expected


def test_exactly_one_start_token():
    own = tiny.byte_tokenizer(bos=True, chat_template="{{ bos_token }}" + tiny.CHATML)
    for template in (Template(own, "chat"), Template(own, "alpaca")):
        for content in ({"messages": turns("Q", "A")}, {"text": "A"}, {"text": "<s>A"}):
            ids, _ = tokens(template, **content)
            assert ids[0] == 1 and ids.count(1) == 1


def test_a_conversation_learns_each_answer_and_the_template_s_own_stop_token():
    tokenizer = tiny.byte_tokenizer(chat_template=tiny.CHATML)
    template = Template(tokenizer, None)
    messages = [{"role": "system", "content": "Be brief."}, *turns("yes", "yes", "user", "no")]
    ids, learned = tokens(template, messages=messages)
    assert ids == tokenizer.apply_chat_template(messages)["input_ids"]
    assert template.decode(learned) == "yes<|im_end|>no<|im_end|>"
    assert template.stop_ids == [0, 3]
    assert tokens(template, True, messages=messages)[1] == ids


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{% for m in messages %}{{ m.content | trim }}|{% endfor %}", "A|<|endoftext|>"),
        (tiny.CHATML.replace("assistant\n'", "assistant\nAnswer:'"), " A <|im_end|>"),
    ],
    ids=["no stop token", "a cue that is not kept"],
)
def test_unusual_chat_templates(source, expected):
    template = Template(tiny.byte_tokenizer(chat_template=source), None)
    assert template.decode(tokens(template, messages=turns("A", " A "))[1]) == expected


def test_a_role_that_the_template_refuses_names_the_row():
    with pytest.raises(UserError, match="f, line 1.*role tool"):
        tokens(
            Template(TOKENIZERS["bytes"], None), messages=[{"role": "tool", "content": "x"}, *turns("Q", "A")]
        )


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
def test_a_text_file_read_in_pieces_has_the_tokens_of_the_whole(tokenizer, monkeypatch):
    monkeypatch.setattr(formats, "PIECE", 97)
    generator = random.Random(0)
    text = "".join(
        sentence + generator.choice([" ", "\n", "\n\n  ", "   "]) for sentence in tiny.sentences(300)
    )
    Path("book.txt").write_text(text, "utf-8")
    own = TOKENIZERS[tokenizer]
    assert opened("book.txt", tokenizer).ids[:].tolist() == [*own.encode(text), own.eos_token_id]


def test_ids_from_elsewhere_are_taken_as_they_are_without_their_padding():
    row = {"input_ids": [5, 6, 7, 0], "labels": [-100, 6, 7, 0], "attention_mask": [1, 1, 1, 0]}
    cache = opened(tiny.write_rows(Path("ids.jsonl"), [row, {"input_ids": [8, 9]}]))
    assert (cache.ids[:].tolist(), cache.labels[:].tolist()) == ([5, 6, 7, 8, 9], [-100, 6, 7, 8, 9])


def test_the_cache_follows_content_and_names_what_changed():
    path = tiny.write_rows(Path("d.jsonl"), [{"prompt": "the lamp", "completion": "in winter"}])
    first, stat = opened(path), path.stat()
    written = (first.folders[0] / "ids.bin").stat().st_mtime_ns
    assert not opened(path).notes and (first.folders[0] / "ids.bin").stat().st_mtime_ns == written

    path.write_text(path.read_text().replace("lamp", "boat"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert path.stat().st_size == stat.st_size
    assert "boat" in TOKENIZERS["bytes"].decode((edited := opened(path)).ids[:])
    assert "the data changed" in edited.notes[0].message
    other = tiny.byte_tokenizer(shuffle=1, pad_token=tiny.EOS)
    assert "the boat" in other.decode((changed := opened(path, other)).ids[:])
    assert "the tokenizer changed" in changed.notes[0].message
    assert "the template changed" in opened(path, other, "--template raw").notes[0].message
    assert "the options changed" in opened(path, other, "--template raw --train_on_prompt").notes[0].message


@pytest.mark.parametrize("name", ["ids.bin", "labels.bin", "documents.bin", "manifest.json"])
def test_a_damaged_cache_is_rebuilt(pairs, name):
    file = opened(pairs).folders[0] / name
    sound, content = hash_file(file), bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    assert name in opened(pairs).notes[0].message and hash_file(file) == sound


def test_runs_that_ask_at_once_build_once(pairs, monkeypatch):
    builds, build = [], caching.Tokenizing.write
    monkeypatch.setattr(caching.Tokenizing, "write", lambda *arguments: builds.append(1) or build(*arguments))
    with ThreadPoolExecutor(4) as pool:
        caches = list(pool.map(lambda _: opened(pairs, tiny.byte_tokenizer()), range(4)))
    assert len(builds) == 1 and len({cache.ids[:].tobytes() for cache in caches}) == 1


@pytest.mark.parametrize("seed", range(12))
def test_every_target_is_trained_once_per_epoch_in_any_layout(seed):
    generator = random.Random(seed)
    is_text, packing = seed % 3 == 0, seed % 3 == 1
    rows = tiny.pair_rows(generator.randint(1, 60), seed)
    cache = opened(
        tiny.write_rows(Path("d.jsonl"), [{"text": r["completion"]} for r in rows] if is_text else rows)
    )
    # With each token renamed to its place in the corpus, a batch shows exactly which ones it holds.
    learned = cache.labels[:] != -100
    cache.ids = np.arange(len(learned))
    cache.labels = np.where(learned, cache.ids, -100)
    block = generator.randint(2, 50) if is_text else 256
    split = Split(cache, all_documents(cache), block, packing)
    firsts = {0, *cache.documents["end"], *(range(0, len(learned), block) if is_text else ())}
    expected = Counter(set(np.flatnonzero(learned)) - firsts)
    assert split.sequence_lengths.max() <= block and split.sequence_lengths.sum() == len(learned)

    for size, accumulation, ranks in [[generator.randint(1, 4) for _ in range(3)] for _ in range(4)]:
        whole = size * accumulation * ranks
        per_epoch = -(-len(split) // whole)
        for epoch in (0, 1):
            seen = Counter()
            for step in range(epoch * per_epoch + 1, (epoch + 1) * per_epoch + 1):
                shares = [
                    list(split.micro_batches(split.step(step, whole, seed), size, r, ranks))
                    for r in range(ranks)
                ]
                assert len(set(map(len, shares))) == 1 and len(shares[0]) <= accumulation
                micros = [micro for share in shares for micro in share]
                targets = [label for micro in micros for label in micro.labels if label != -100]
                assert {micro.step_targets for micro in micros} == {max(1, len(targets))}
                for micro in micros:
                    assert micro.position_ids.tolist() == [i for n in micro.lengths for i in range(n)]
                    assert all(not firsts & set(ids[1:]) for ids, _ in micro.documents())
                seen.update(targets)
            assert seen == expected


def test_order_depends_on_seed_and_epoch_alone(pairs):
    cache = opened(pairs)
    split = Split(cache, all_documents(cache), 256, False)
    order = split.step(1, 19, 0).tolist()
    assert [i for step in range(1, 6) for i in split.step(step, 4, 0)] == order
    assert split.step(2, 19, 0).tolist() != order != split.step(1, 19, 1).tolist()


def test_the_validation_split_is_a_file_s_tail_or_whole_rows():
    Path("book.txt").write_text(" ".join(tiny.sentences(50)), "utf-8")
    cache = opened("book.txt")
    (_, _, train_end), (_, held_start, held_end) = hold_out(cache, 10)
    assert train_end == held_start == len(cache.ids) * 9 // 10 and held_end == len(cache.ids)
    train, held = hold_out(opened(tiny.write_rows(Path("d.jsonl"), tiny.pair_rows(50))), 10)
    assert len(held[0]) == 5 and sorted([*train[0], *held[0]]) == list(range(50))


def test_sample_limits_count_rows(zoo, pairs):
    flags = "--max_train_samples 7 --max_eval_samples 2 --packing --validation_split_percentage 20"
    job = make_job(basics(zoo["gpt2"], pairs), flags)
    assert (len(job.train.rows), len(job.validation.rows)) == (7, 2) and len(job.train) < 7
