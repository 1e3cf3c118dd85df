"""Generate with a trained model, through the template that it was trained with.

python generate.py --model_name_or_path runs/first --prompt "When is the lamp lit?"
python generate.py --model_name_or_path runs/first --prompt_file prompts.txt --compare BASE
python generate.py --model_name_or_path runs/first --validation_file test.jsonl     scores
python generate.py --model_name_or_path runs/first                                  a chat
"""

import sys

from surefit import cli
from surefit.generate_options import GenerateOptions, read_options

if __name__ == "__main__":  # before the slow imports, so that --help and usage errors answer at once
    cli.set_up()
    with cli.messages():
        command_line = read_options(sys.argv[1:], __doc__)

import json
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from rich.progress import track
from rich.table import Table
from rich.text import Text
from transformers import TextStreamer

from surefit import console, models, pretrained, scoring
from surefit.data.encoding import open_text
from surefit.data.files import find_files, suffix
from surefit.data.reading import read_examples
from surefit.data.schema import Columns
from surefit.data.templates import Messages, Template
from surefit.errors import Finding, UserError, bad_data


class Answer(NamedTuple):
    text: str
    stopped: bool  # by itself, and not at the length limit


class Speaker:
    """A model with its template. A base model that has none borrows that of the model it is compared with."""

    def __init__(self, name: str, opts: GenerateOptions, tuned: "Speaker | None" = None) -> None:
        self.name, self.opts = name, opts
        self.model = models.load_for_generation(name, opts.torch_dtype, opts.trust_remote_code)
        tokenizer = pretrained.load_tokenizer(
            (not tuned and opts.tokenizer_name) or name, opts.trust_remote_code
        )
        if tuned and not tokenizer.chat_template:
            tokenizer.chat_template = tuned.template.tokenizer.chat_template
        self.template: Template = Template(
            tokenizer, opts.template or ("chat" if tokenizer.chat_template else "raw")
        )
        self.stops = self.template.stop_ids + pretrained.as_list(self.model.generation_config.eos_token_id)
        self.positions = pretrained.position_limit(self.model.config) or sys.maxsize
        torch.manual_seed(opts.seed)

    def answer(self, prompts: list[str] | list[Messages], streamer: Any = None) -> list[Answer]:
        rows = [self.template.prompt_ids(prompt) for prompt in prompts]
        width = max(map(len, rows))
        if width >= self.positions:
            raise UserError(
                f"a prompt has {width} tokens, and the model {self.positions} positions", "shorten it"
            )
        room = self.positions - width
        if room < self.opts.max_new_tokens and len(rows) > 1:  # a long prompt must not cut short the others
            return [self.answer([prompt])[0] for prompt in prompts]  # type: ignore[arg-type]
        # Padded on the left, so that answers follow prompts directly; and with each prompt's own first token,
        # because --repetition_penalty would count a stop token used as padding against stopping.
        ids = torch.tensor([row[:1] * (width - len(row)) + row for row in rows], device=self.model.device)
        mask = torch.tensor(
            [[0] * (width - len(row)) + [1] * len(row) for row in rows], device=self.model.device
        )
        settings = self.opts.decoding() | {"max_new_tokens": min(room, self.opts.max_new_tokens)}
        settings |= {
            "eos_token_id": self.stops or None,
            "pad_token_id": (self.stops or [0])[0],
            "use_cache": True,
        }
        answers = []
        for new in self.model.generate(ids, attention_mask=mask, streamer=streamer, **settings)[
            :, width:
        ].tolist():
            end = next((index for index, token in enumerate(new) if token in self.stops), None)
            answers.append(Answer(self.template.decode(new[:end]), end is not None))
        return answers

    def answer_all(self, prompts: list[Any]) -> Iterator[Answer]:
        for start in range(0, len(prompts), self.opts.batch_size):
            yield from self.answer(prompts[start : start + self.opts.batch_size])


class SafeStreamer(TextStreamer):
    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        console.say(text, end="\n" if stream_end else "")


def show(prompt: str, speakers: list[Speaker], answers: tuple[Answer, ...]) -> None:
    texts = [answer.text.strip() + " […]" * (not answer.stopped) for answer in answers]
    console.say(f"> {prompt}", "bold")
    if len(speakers) == 1:
        console.say(f"{texts[0]}\n")
        return
    table = Table(expand=True)
    for when, speaker in zip(("before", "after"), speakers, strict=True):
        table.add_column(Text(f"{when}: {speaker.name}"), ratio=1, overflow="fold")
    table.add_row(*(Text(console.visible(text)) for text in texts))
    console.out.print(table, soft_wrap=False)


def chat(speakers: list[Speaker]) -> None:
    console.say("Type a message. /reset forgets the conversation; /exit or Ctrl-D ends it.", "dim")
    speaker = speakers[-1]
    history: Messages = []
    streams = speaker.opts.num_beams == 1 and len(speakers) == 1  # a beam is not known until the end
    with suppress(EOFError):
        while (said := input("> " * sys.stdin.isatty()).strip()) not in ("/exit", "/quit"):
            if said in ("", "/reset"):
                history = history * (not said)
                continue
            # A model that only continues text has no turns to remember.
            history = history * (speaker.template.name != "raw") + [{"role": "user", "content": said}]
            while (
                len(history) > 1
                and len(speaker.template.prompt_ids(history))
                > speaker.positions - speaker.opts.max_new_tokens
            ):
                history = history[2:]
            streamer = SafeStreamer(speaker.template.tokenizer, skip_prompt=True, skip_special_tokens=True)
            answers = tuple(each.answer([history], streamer if streams else None)[0] for each in speakers)
            if not streams:
                show(said, speakers, answers)
            history.append({"role": "assistant", "content": answers[-1].text.strip()})


def read_inputs(opts: GenerateOptions) -> tuple[list[Any], list[str]]:
    """The prompts, and their references if they are to be scored."""
    notes: list[Finding] = []
    prompts: list[Any] = list(opts.prompt)
    references: list[str] = []
    if opts.validation_file:
        columns = Columns(None, opts.prompt_column, opts.response_column)
        rows = (
            row
            for path in find_files(opts.validation_file)
            for row in read_examples(path, columns, opts.encoding, notes)
        )
        for row in scoring.choose_rows(rows, opts.max_eval_samples, opts.seed):
            prompt, reference = scoring.prompt_and_reference(row)
            prompts.append(prompt[0]["content"] if len(prompt) == 1 else prompt)
            references.append(reference)
    for path in find_files(opts.prompt_file) if opts.prompt_file else ():
        if opts.prompt_column or suffix(path) not in (".txt", ""):
            prompts += [
                row.text
                for row in read_examples(path, Columns(opts.prompt_column or "prompt"), opts.encoding, notes)
            ]
        else:
            with open_text(path, opts.encoding, notes) as file:
                prompts += [line.rstrip("\n") for line in file if line.strip()]
        if not prompts:
            raise bad_data(f"{path} holds no prompts", "write one prompt per line")
    console.show_findings(notes)
    return prompts, references


def open_output(opts: GenerateOptions) -> IO[str]:
    """Never an existing file: it may hold hours of work, or be the validation file."""
    unused = (
        name for n in count(1) if not Path(name := f"scored-{n}.jsonl" if n > 1 else "scored.jsonl").exists()
    )
    path = Path(opts.output_file or next(unused))
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return open(path, "x", encoding="utf-8", buffering=1)
    except OSError as error:
        raise UserError(f"cannot create {path}: {error.strerror}", "choose another --output_file") from None


def main(opts: GenerateOptions) -> None:
    prompts, references = read_inputs(opts)
    speakers = [Speaker(opts.model_name_or_path, opts)]
    if opts.compare:
        speakers.insert(0, Speaker(opts.compare, opts, tuned=speakers[0]))
    if not prompts:
        return chat(speakers)

    results = []
    with ExitStack() as stack:
        output = stack.enter_context(open_output(opts)) if opts.output_file or references else None
        answered = zip(*(speaker.answer_all(prompts) for speaker in speakers), strict=True)
        quiet = not (references and console.out.is_terminal)
        for index, answers in enumerate(
            track(answered, "generating", len(prompts), disable=quiet, transient=True)
        ):
            results.append(answers)
            row = {
                "prompt": prompts[index],
                "output": answers[-1].text.strip(),
                "stopped": answers[-1].stopped,
            }
            row |= {"reference": references[index]} if references else {}
            row |= {"base_output": answers[0].text.strip()} if opts.compare else {}
            if output:
                output.write(json.dumps(row, ensure_ascii=False) + "\n")
            if not references:
                show(prompts[index], speakers, answers)
    for speaker, own in zip(speakers, zip(*results, strict=True), strict=True) if references else ():
        scores = scoring.score(
            [answer.text for answer in own], references, [answer.stopped for answer in own]
        )
        console.say(
            f"{speaker.name}, {len(own)} rows: " + ", ".join(f"{k} {v:.1f}" for k, v in scores.items()) + " %"
        )
    if output:
        console.say(f"the outputs are in {output.name}")


if __name__ == "__main__":
    with cli.messages():
        main(command_line)
