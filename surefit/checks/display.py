"""Show a job's data the way the model will get it."""

from itertools import groupby
from typing import Any

import numpy as np
from rich.text import Text

from surefit import schedule
from surefit.base import console
from surefit.base.console import counted
from surefit.data.batches import Split
from surefit.data.mix import Mix
from surefit.data.schema import IGNORED
from surefit.job import Job

SHOWN_DOCUMENTS, SHOWN_CHARACTERS, SHOWN_RUNS = 3, 200, 5


def counts(job: Job) -> dict[str, int]:
    train = job.train
    return {
        "documents": len(train.rows) - len(train.unlearned),
        "sequences": len(train),
        "tokens": int(train.lengths.sum()),
        "target_tokens": int(train.targets.sum()),
        "steps": job.steps,
    }


def summary(job: Job) -> str:
    count = counts(job)
    held = "" if job.validation is None else f"; {counted(len(job.validation), 'sequence')} held out"
    layout = "a mix" if job.opts.mix else _layout(job, job.train)
    targets = "" if job.train.noise else f", {count['target_tokens']:,} of them targets"
    lines = [
        f"{counted(count['documents'], 'document')} in {counted(count['sequences'], 'sequence')}: "
        f"{count['tokens']:,} tokens{targets} ({layout})",
        f"{counted(job.steps, 'step')} of {counted(job.global_batch, 'sequence')}{held}",
        _schedule(job),
    ]
    if job.new_tokens and job.opts.model_name_or_path:
        added = counted(len(job.new_tokens), "new token")
        lines.append(f"{added}, each starting from the rows of its old pieces; the first losses will be high")
    mix = job.train
    if isinstance(mix, Mix):
        for source, share, tokens, passes in zip(
            job.sources, mix.shares, mix.tokens, job.passes, strict=True
        ):
            lines.append(
                f"  {source.name}: {share:.1%} of the run's tokens, "
                f"in {passes:,.2f} passes over its {tokens:,} ({_layout(job, source.train)})"
            )
        if job.validation is None:
            lines.append("  to see whether a source is being forgotten, add --validation_split_percentage 1")
    return "\n".join(lines)


def _schedule(job: Job) -> str:
    opts = job.opts
    line = f"learning rate {opts.learning_rate:g}"
    if "learning_rate" not in opts.given and opts.learning_rate == job.default_rate:
        line += " (the default for this task, method and model)"
    if warmup := schedule.warmup_steps(opts, job.steps):
        line += f", after a warm-up of {counted(warmup, 'step')}"
    return f"{line}; {opts.lr_scheduler_type} schedule"


def _layout(job: Job, source: Split) -> str:
    if source.noise:
        return f"blocks of {source.filled_to}, each noised anew at each step"
    if source.cache.kind == "examples":
        return f"{job.template.name} template"
    return "each row whole" if source.cache.stays_whole else f"blocks of {source.filled_to}"


def lengths(job: Job) -> str:
    values = job.train.document_lengths
    if values.min() == values.max():
        return f"tokens per document: {values.max():,}"
    p50, p90, p99 = np.percentile(values, [50, 90, 99], method="higher")
    heights, _ = np.histogram(values, 20)
    eighths = -(-8 * heights // heights.max())  # rounded up, so that only an empty bin is blank
    bars = "".join(" ▁▂▃▄▅▆▇█"[height] for height in eighths)
    return (
        f"tokens per document: p50 {p50:,}, p90 {p90:,}, p99 {p99:,}; "
        f"{values.min():,} {bars} {values.max():,}"
    )


def _decode(job: Job, ids: np.ndarray) -> str:
    """Decode the ids. One that the tokenizer lacks is shown as a number, since decoding would drop it."""
    size = len(job.tokenizer)
    return "".join(
        job.template.decode(list(run)) if known else "".join(f"<id {i}>" for i in run)
        for known, run in groupby(ids, lambda i: i < size)
    )


def first_batch(job: Job) -> list[dict[str, Any]]:
    return [
        {
            "text": _decode(job, ids),
            "target_text": _decode(job, labels[labels != IGNORED]),
            "input_ids": ids.tolist(),
            "labels": labels.tolist(),
        }
        for ids, labels in job.train.batch(job.sequences(1)).documents()
    ]


def show_first_batch(job: Job, most: int = SHOWN_DOCUMENTS) -> None:
    sequences = job.sequences(1)[:: job.copies]
    documents = job.train.batch(sequences).documents()
    # A task's row may be several documents, such as the two sides of a pair. Those are shown together.
    of_a_row = len(documents) // len(sequences) if documents and job.opts.task else 1
    shown: list[list[tuple[str, bool]]] = []
    room = SHOWN_DOCUMENTS * SHOWN_CHARACTERS
    for ids, labels in documents[: max(of_a_row, most - most % of_a_row)]:
        runs = [(_shortened(text), learned) for text, learned in _runs(job, ids, labels != IGNORED)]
        if job.opts.writes_its_answers:
            runs[-1] = (f"(a sample of up to {int((labels != IGNORED).sum()):,} tokens)", True)
        if len(runs) > SHOWN_RUNS:  # keep the first turn and the last
            _, ends_learned = runs[-1]
            last_turn = -2 if ends_learned else -3
            runs[2:last_turn] = [(" […more turns…] ", False)]
        room -= sum(len(text) for text, _ in runs)
        if room >= 0 or len(shown) < of_a_row:
            shown.append(runs)
    share = f"{len(shown)} of {counted(len(documents), 'document')}"
    legend = "source ⟦target⟧" if job.config.is_encoder_decoder else "⟦learned⟧"
    console.say(f"\nfirst batch, {share}; {legend}, ↵ is a line break", "bold")
    for number, runs in enumerate(shown, 1):
        line = Text(f"{number}. ")
        for text, learned in runs:
            if learned:
                line.append(f"⟦{text}⟧", "green")
            else:
                line.append(text, "dim")
        line.highlight_words(job.tokenizer.all_special_tokens, "bold magenta")
        console.out.print(line)
    console.say()


def _shortened(text: str) -> str:
    if len(text) > SHOWN_CHARACTERS + 20:
        half = SHOWN_CHARACTERS // 2
        text = f"{text[:half]} […] {text[-half:]}"
    return console.visible(text).replace("\n", "↵")


def _runs(job: Job, ids: np.ndarray, learned: np.ndarray) -> list[tuple[str, bool]]:
    """Stretches of learned and of masked text, cut from one decoding so that no letter or space is lost."""
    text = _decode(job, ids)
    runs = []
    at = 0
    for end in [*(np.flatnonzero(learned[1:] != learned[:-1]) + 1), len(ids)]:
        upto = len(text) if end == len(ids) else len(_decode(job, ids[:end]))
        runs.append((text[at:upto], bool(learned[end - 1])))
        at = upto
    return runs
