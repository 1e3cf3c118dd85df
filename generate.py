"""Generate with a trained model, through the template that it was trained with.

python generate.py --model_name_or_path runs/first --prompt "When is the lamp lit?"
python generate.py --model_name_or_path runs/first --prompt_file prompts.txt --compare BASE
python generate.py --model_name_or_path runs/first --prompt_file new.csv --output_file answers.csv
python generate.py --model_name_or_path runs/first --validation_file test.jsonl     scores
python generate.py --model_name_or_path runs/first                                  a chat

With --num_return_sequences, --reward_funcs and --pairs_file, it makes pairs for train_dpo.py from the
model's own best and worst samples.
"""

import sys
from dataclasses import dataclass, replace
from itertools import combinations

from surefit import cli
from surefit.base import console, storage
from surefit.base.commands import how_to_run
from surefit.base.errors import Finding, UsageError, UserError, bad_data
from surefit.base.flags import flag
from surefit.flag_rules import Rule, check, excludes, needs
from surefit.generation.options import AnswerOptions, read_answer_options, require
from surefit.options import refuse_revision_of_folder

SORTED_AT_ONCE = 1024  # rows sorted by length at once; more would save little padding, and delay the answers


@dataclass(frozen=True)
class GenerateOptions(AnswerOptions):
    model_name_or_path: str = flag(
        None, "Model", "a trained output folder, a checkpoint or a Hub name", first=True
    )
    model_revision: str | None = flag(None, "Model", "the model's branch, tag or commit on the Hub")
    tokenizer_name: str | None = flag(None, "Model", "tokenizer, if not the model's own")
    base_model: str | None = flag(None, "Model", "the base of an adapter, if not the one that it names")
    compare: str | None = flag(
        None, "Model", "a base model whose answers are shown beside the model's", first=True
    )
    prompt: tuple[str, ...] = flag(
        (), "Input", "a prompt; repeatable. With no input at all, a chat starts", first=True
    )
    prompt_file: str | None = flag(
        None,
        "Input",
        "a prompt per line, or rows as in training",
        alias="prompts_file",
        is_path=True,
        first=True,
    )
    output_file: str | None = flag(
        None,
        "Input",
        "a new .jsonl, .json, .csv, .tsv, .xlsx or .parquet file of answers",
        is_path=True,
        first=True,
    )
    num_return_sequences: int = flag(1, "Samples", "of each prompt; implies sampling", low=1, high=1024)
    reward_funcs: tuple[str, ...] = flag((), "Samples", "built-in scores, or FILE.py:FUNCTION", several=True)
    reward_weights: tuple[float, ...] = flag(
        (), "Samples", "one for each (default: 1)", several=True, low=-1e9
    )
    pairs_file: str | None = flag(
        None, "Samples", "a new .jsonl file of each prompt's best and worst sample", is_path=True
    )


INPUTS = ("prompt", "prompt_file", "validation_file")  # with none of them, a chat starts
RULES = [
    *(excludes(*pair) for pair in combinations(INPUTS, 2)),
    *(needs(name, *INPUTS) for name in ("output_file", "reward_funcs")),
    *(needs(name, "prompt_file", "validation_file") for name in ("prompt_column", "text_column", "encoding")),
    *(needs(name, "validation_file") for name in ("max_eval_samples", "metric", "skip_bad_rows")),
    *(needs(name, "reward_funcs") for name in ("reward_weights", "pairs_file")),
    Rule(
        lambda opts: opts.num_return_sequences > 1 and not any(getattr(opts, name) for name in INPUTS),
        "--num_return_sequences needs prompts, and not a chat",
        "add --prompt or --prompt_file",
    ),
    Rule(
        lambda opts: opts.reward_funcs and len(opts.reward_weights) not in (0, len(opts.reward_funcs)),
        "--reward_weights and --reward_funcs differ in length",
        "give each one weight",
    ),
    # A spreadsheet would not keep the text as it is: answer_files.py puts an apostrophe before some cells.
    Rule(
        lambda opts: opts.pairs_file and not opts.pairs_file.endswith((".jsonl", ".json")),
        "--pairs_file {pairs_file} is no JSON file",
        "end its name in .jsonl",
    ),
]


def read_options(argv: list[str], about: str | None) -> GenerateOptions:
    opts = read_answer_options(GenerateOptions, argv, "generate.py", about)
    if not opts.model_name_or_path:
        raise UsageError(
            "a model is needed", f"{how_to_run('generate.py')} --model_name_or_path runs/first --prompt Hello"
        )
    refuse_revision_of_folder(opts.model_name_or_path, opts.model_revision)
    check(opts, RULES)
    uses_references = opts.validation_file or (opts.prompt_file and opts.reward_funcs)
    require(opts, ("response_column",), "--validation_file", uses_references)
    require(opts, ("pairs_file",), "--num_return_sequences 2 or more", opts.num_return_sequences > 1)
    return opts


if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    cli.set_up()
    with cli.messages():
        command_line = read_options(sys.argv[1:], __doc__)
        cli.require_libraries("generate.py")

import shlex
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count, groupby, islice
from pathlib import Path

import numpy as np
from rich.table import Table
from rich.text import Text
from transformers import TextStreamer

from surefit import scores
from surefit.data.reading import show_notes
from surefit.data.requests import Answer, Request, read_prompts, read_references
from surefit.data.seq2seq import Seq2SeqTemplate
from surefit.data.templates import Messages
from surefit.generation import answer_files, trained
from surefit.generation.journal import Journal
from surefit.generation.rewards import Rewards, Sample, as_row, best_and_worst, mean_of
from surefit.generation.speaker import Speaker, open_speaker, use_one_precision, with_progress

Rows = Callable[[], Iterable[Request]]  # a file of prompts is read again when needed, and never held whole


def open_speakers(opts: GenerateOptions) -> list[Speaker]:
    """Open the model. If there is a --compare model, that one comes first in the list."""
    speaker = open_speaker(
        opts.model_name_or_path, opts, None, opts.model_revision, opts.base_model, opts.tokenizer_name
    )
    if speaker.template.system_prompt and opts.system_prompt is None:
        console.say(f"system prompt, as in training: {speaker.template.system_prompt}", "dim")
    speakers = [open_speaker(opts.compare, opts, speaker), speaker] if opts.compare else [speaker]
    use_one_precision(speakers)
    return speakers


def show(row: Request, speakers: list[Speaker], answers: list[Answer], reward: float | None = None) -> None:
    def shown(answer: Answer) -> str:
        text = answer.text
        if answer.probabilities:
            text += f" ({answer.probabilities[answer.text]:.0%})"
        if not answer.stopped:
            text += " […]"
        return text

    if not row.sample:
        console.say(f"> {row.question}", "bold")
    if reward is not None:
        console.say(f"reward {reward:.4g}", "dim")
    if len(speakers) == 1:
        console.say(f"{shown(answers[0])}\n")
        return
    table = Table(expand=True)
    for when, speaker in zip(("before", "after"), speakers, strict=True):
        table.add_column(Text(f"{when}: {speaker.name}"), ratio=1, overflow="fold")
    table.add_row(*(Text(console.visible(shown(answer))) for answer in answers))
    console.out.print(table, soft_wrap=False)


class SafeStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        console.say(text, end="\n" if stream_end else "")


def chat(speakers: list[Speaker], opts: GenerateOptions) -> None:
    speaker = speakers[-1]
    numbers = count()
    for each in speakers:
        each.model  # noqa: B018 (this loads the model before the first question)
    console.say("Type a message. /reset forgets the conversation; /exit or Ctrl-D ends it.", "dim")
    history: Messages = []
    with suppress(EOFError):
        while (said := input("> " if sys.stdin.isatty() else "").strip()) not in ("/exit", "/quit"):
            if said == "/reset" or speaker.template.name == "raw":  # continued text has no turns to remember
                history = []
            if said in ("", "/reset"):
                continue
            history.append({"role": "user", "content": said})
            longest = speaker.positions - opts.max_new_tokens
            while len(history) > 1 and len(speaker.template.prompt_ids(history)) > longest:
                del history[:2]
            row = Request(history, number=next(numbers), where="the message")
            if opts.num_beams > 1 or opts.compare or opts.labels:  # these answers cannot be streamed
                answers = [next(each.answer([row]))[1] for each in speakers]
                show(row, speakers, answers)
            else:
                streamer = SafeStreamer(speaker.template.tokenizer, skip_special_tokens=True)
                answers = [next(speaker.answer([row], on_token=streamer.put))[1]]
                streamer.end()
            history.append({"role": "assistant", "content": answers[-1].text})


def read_rows(opts: GenerateOptions) -> Rows:
    notes: list[Finding] = []
    names = [opts.compare, opts.model_name_or_path] if opts.compare else [opts.model_name_or_path]
    columns = trained.columns_for(opts, names)
    if opts.prompt_file:
        for _ in read_prompts(opts.prompt_file, columns, opts.encoding, notes):
            pass  # so that a broken row is found before the model loads
        show_notes(notes)
        return lambda: read_prompts(
            opts.prompt_file or "", columns, opts.encoding, [], bool(opts.reward_funcs)
        )
    rows = [Request(prompt, number=number) for number, prompt in enumerate(opts.prompt)]
    if opts.validation_file:
        every = read_references(opts.validation_file, columns, opts.encoding, notes, opts.skip_bad_rows)
        if text := next((row for row in every if row.is_text), None):
            fix = "pass --prompt_column and --response_column; compare.py scores running text"
            raise bad_data(f"{text.where} has no reference to score against", fix)
        rows, are_unseen = trained.held_out(every, names, opts, notes)
        if not are_unseen:
            message = (
                f"the model was trained on all {len(every):,} rows, so scores only say how well it recites"
            )
            notes.append(Finding("eval-leakage", "warning", message, "give rows that were held out"))
    show_notes(notes)
    return lambda: rows


def journal_of(output: Path, opts: GenerateOptions) -> Path:
    """The job's journal lies beside the output until the job is done, and has the job's hash in its name."""
    flags = vars(replace(opts, batch_size=None, metric=(), output_file=None))
    # These flags change no answer, so a job may resume with other values, such as a mended reward function.
    free = ("num_return_sequences", "reward_funcs", "reward_weights", "pairs_file")
    job = storage.hash_value({name: value for name, value in flags.items() if name not in free})[:8]
    return output.with_name(f".{output.name}.{job}.journal")


def choose_output(opts: GenerateOptions) -> Path | None:
    """The file for the answers: a new one, or the one that this same job was writing when it was stopped."""
    if opts.output_file:
        path = Path(opts.output_file).expanduser()
        answer_files.require_library(path)
        return path
    if not opts.validation_file:
        return None

    def is_free(path: Path) -> bool:
        if journal_of(path, opts).exists():
            return True
        return not path.exists() and not any(Path().glob(f".{path}.*.journal"))

    numbered = (Path("scored.jsonl" if number == 1 else f"scored-{number}.jsonl") for number in count(1))
    return next(filter(is_free, numbered))


def open_journal(files: dict[str, Path], opts: GenerateOptions) -> Journal:
    """Open the journal beside the first of `files`, which are keyed by flag. None may be overwritten."""
    place = journal_of(next(iter(files.values())), opts) if files else None
    if len({path.resolve() for path in files.values()}) < len(files):
        raise UsageError("the answers and --pairs_file would go to one file", "give them different names")
    for name, path in files.items():
        if path.exists() and not (place and place.exists()):
            raise UserError(f"cannot create {path}: it exists", f"choose another {name}")
    journal = Journal(place)
    for name, path in files.items():
        journal.require_ours(path, name)
    return journal


def answer_all(
    rows: Rows, total: int, speakers: list[Speaker], journal: Journal, shows: bool
) -> Iterator[None]:
    """Answer all rows, with one model at a time. Yields after each new answer of the last model."""

    def of_one(speaker: Speaker) -> Iterator[Request]:
        waiting = iter(rows())
        while some := list(islice(waiting, SORTED_AT_ONCE)):
            yield from journal.fill(speaker, some)
            if shows and speaker is speakers[-1]:
                for row in some:
                    show(row, speakers, [journal.answer(each, row) or Answer() for each in speakers])

    for speaker in speakers:
        left = sum(not journal.answer(speaker, row) for row in rows())
        if left < total:
            console.say(f"{speaker.name} has answered {total - left:,} of {total:,} rows already", "dim")
        for _ in with_progress(of_one(speaker), left, speaker.name):
            if speaker is speakers[-1]:
                yield
        speaker.release()


def show_scores(
    speaker: Speaker, rows: list[Request], scorers: list[scores.Scorer], journal: Journal
) -> None:
    needs_bits = any(scorer.name == scores.BITS_PER_BYTE for scorer in scorers)
    if needs_bits:
        list(journal.fill_bits(speaker, rows))
    read = journal.with_bits if needs_bits else journal.answer
    answers = [read(speaker, row) or Answer() for row in rows]
    speaker.release()
    listed = ", ".join(f"{scorer.name} {scorer.score(rows, answers):.4g}" for scorer in scorers)
    stopped = sum(answer.stopped for answer in answers) / len(rows)
    unit = "samples" if rows[-1].sample else "rows"
    console.say(f"{speaker.name}, {len(rows):,} {unit}: {listed}, stopped by itself {100 * stopped:.1f} %")


def score_samples(
    rows: Rows, answer_to: Callable[[Request], Answer], rewards: Rewards
) -> dict[str, np.ndarray]:
    """Columns of one value for each sample: the total reward, and then each reward function's part."""
    waiting = iter(rows())
    parts = []
    while some := list(islice(waiting, SORTED_AT_ONCE)):
        parts.append(rewards.by_function(some, list(map(answer_to, some))))
    by_function = np.concatenate(parts, 1)
    names = [f"rewards/{name}" for name in rewards.names]
    return {"reward": rewards.total(by_function), **dict(zip(names, by_function, strict=True))}


def write_pairs(
    samples: Iterable[Sample],
    path: Path,
    speaker: Speaker,
    journal: Journal,
    opts: GenerateOptions,
) -> None:
    pairs = []
    ties = 0
    cut_off = 0
    for _, group in groupby(samples, lambda sample: sample.row.number):
        if pair := best_and_worst(list(group)):
            pairs.append(as_row(*pair, speaker.template))
            best, _ = pair
            if not best.answer.stopped:
                cut_off += 1
        else:
            ties += 1
    if not pairs:
        fix = "raise --num_return_sequences, or choose a reward that tells them apart"
        raise UserError(f"there is no pair: the samples of each of the {ties:,} prompts tie", fix)
    journal.write(path, partial(answer_files.write_rows, lambda: pairs), "--pairs_file")
    left_out = console.counted(ties, "prompt")
    console.say(
        f"{console.counted(len(pairs), 'pair')} in {path}; left out, since their samples tie: {left_out}"
    )
    if cut_off:
        console.warn(f"in {cut_off:,} of them no sample ended by itself; raise --max_new_tokens")
    flags = ["--model_name_or_path", opts.model_name_or_path, "--train_file", str(path)]
    if not speaker.template.has_turns or opts.template:
        flags += ["--template", speaker.template.name]
    console.say(f"to learn from them: {how_to_run('train_dpo.py')} {shlex.join(flags)}")


def main(opts: GenerateOptions) -> None:
    if not (opts.prompt or opts.prompt_file or opts.validation_file):
        chat(open_speakers(opts), opts)
        return

    # All that can be refused is refused before any weights load.
    prompts = read_rows(opts)
    output = choose_output(opts)
    scorers = scores.chosen(opts.metric, list(prompts()), opts.labels) if opts.validation_file else []
    rewards = Rewards(opts.reward_funcs, opts.reward_weights) if opts.reward_funcs else None
    if rewards:
        rewards.try_on(prompts())
    speakers = open_speakers(opts)
    if opts.pairs_file and isinstance(speakers[-1].template, Seq2SeqTemplate):
        raise UsageError("--pairs_file is for train_dpo.py, which takes no encoder-decoder", "drop it")
    for speaker in speakers:  # tokenizing every prompt finds any that a model must refuse
        total = opts.num_return_sequences * sum(1 for _ in map(speaker.prompt_ids, prompts()))
    files = {"--output_file": output} if output else {}
    if opts.pairs_file:
        files["--pairs_file"] = Path(opts.pairs_file).expanduser()
    journal = open_journal(files, opts)
    scored: dict[str, np.ndarray] = {}  # the rewards, which are filled in once all samples are drawn

    def rows() -> Iterator[Request]:
        return (replace(row, sample=at) for row in prompts() for at in range(opts.num_return_sequences))

    def answer_to(row: Request) -> Answer:
        return journal.answer(speakers[-1], row) or Answer()

    def answered() -> Iterator[answer_files.Row]:
        for at, row in enumerate(rows()):
            if answer := journal.answer(speakers[-1], row):
                base = journal.answer(speakers[0], row) if opts.compare else None
                extra: answer_files.Row = {"sample": row.sample} if opts.num_return_sequences > 1 else {}
                for name, values in scored.items():
                    extra[name] = None if np.isnan(values[at]) else float(values[at])
                yield answer_files.with_answer(row, answer, base, extra)

    def write() -> None:
        if output:
            journal.write(output, partial(answer_files.write_rows, answered), "--output_file")

    # The file is rewritten as answers come, which takes at most a twentieth of the time.
    due = 0.0
    try:
        for _ in answer_all(rows, total, speakers, journal, shows=not (scorers or rewards)):
            start = time.monotonic()
            if start >= due:
                write()
                due = start + 20 * (time.monotonic() - start)
    except KeyboardInterrupt:
        if files:
            console.say(f"stopped before {next(iter(files.values()))} was whole; the same command goes on")
        raise
    write()
    if scorers:
        for speaker in speakers:
            show_scores(speaker, list(rows()), scorers, journal)
    if rewards:
        scored |= score_samples(rows, answer_to, rewards)
        write()
        if not files:
            for row, reward in zip(rows(), scored["reward"], strict=True):
                show(row, speakers, [journal.answer(each, row) or Answer() for each in speakers], reward)
        means = ", ".join(f"{name} {mean_of(values):.4g}" for name, values in scored.items())
        console.say(f"means of {console.counted(total, 'sample')}: {means}")
    if opts.pairs_file:
        with_rewards = zip(rows(), scored["reward"].tolist(), strict=True)
        samples = (Sample(row, answer_to(row), reward) for row, reward in with_rewards)
        write_pairs(samples, files["--pairs_file"], speakers[-1], journal, opts)
    if journal.path:
        journal.path.unlink()
    if output:
        console.say(f"the outputs are in {output}")


if __name__ == "__main__":
    with cli.messages("try a smaller --batch_size, fewer --num_beams, or --torch_dtype bfloat16"):
        main(command_line)
