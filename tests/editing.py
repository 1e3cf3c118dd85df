"""Edit a script as a user would, and train the same edit in plain torch."""

import re
from pathlib import Path

import torch
import transformers
from running import FIVE_STEPS, ROOT, basics, batch, make_job

from surefit.diagnosis.reference import Outcome, load

RELEASED = ROOT / "tests/released/scripts"
RANKS = {
    "train_single.py": None,
    "train_tp.py": 2,
    "train_pp.py": 2,
    "train_deepspeed.py": 2,
    "train_tpu.py": None,
}
SPLIT = {"train_pp.py": batch(1, 4), "train_deepspeed.py": batch(1, 2), "train_tpu.py": batch(1, 2)}
ADAMW = """optimizer = torch.optim.AdamW([
    {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": opts.weight_decay},
    {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
], opts.learning_rate)"""


def flags(script, model, data, output="out"):
    """Four sequences a step, in any layout."""
    return [*basics(model, data, output), *FIVE_STEPS.split(), *SPLIT.get(script, batch(4)).split()]


def indented(code):
    return "".join(f"    {line}\n" for line in code.splitlines())


def edited(source, changes=(), model="", optimizer="", name="mine.py"):
    """`model` is code to run before the optimizer is made, and `optimizer` code that makes another."""
    text = Path(source).read_text()
    changes = {"    # Optimizer": indented(model) + "    # Optimizer"} | dict(changes)
    if optimizer:
        changes[re.search(r"    optimizer = .*make_optimizer.*\n", text)[0]] = indented(optimizer)
    for old, new in changes.items():
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path(name).write_text(text)
    return Path(name).absolute()


def without_sharing(source):
    """Sharing changes the rounding, so only a script without that line equals an earlier one bit for bit."""
    text = Path(source).read_text()
    Path("apart.py").write_text(re.sub(r" +speedups.share_prefixes.*\n", "", text))
    return Path("apart.py").absolute()


def documented(title):
    """The changes of a diff in the manual."""
    section = (ROOT / "docs/editing.md").read_text().split(f"### {title}\n")[1]
    changes = {}
    for hunk in re.search(r"```diff\n(.*?)```", section, re.DOTALL)[1].split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old, new = ("".join(line[1:] for line in lines if line[0] != sign) for sign in "+-")
        changes[old] = new
    return changes


def cross_entropy(logits, targets, **_):
    return {"loss": torch.nn.functional.cross_entropy(logits, targets, reduction="none")}


def plain(folder, data, terms=cross_entropy, model="", optimizer=""):
    """The outcome, and each logged term by step. A document at a time, with all its logits."""
    job = make_job(flags("train_single.py", folder, data))
    names = {"model": load(folder), "opts": job.opts, "job": job, "torch": torch}
    torch.manual_seed(job.opts.seed)
    exec(f"{model}\n{optimizer or ADAMW}", names)
    model, optimizer = names["model"], names["optimizer"]
    schedule = transformers.get_scheduler("linear", optimizer, 0, job.steps)
    logged, norms = {}, {}
    for step in range(1, job.steps + 1):
        results = []
        for row in job.sequences(step):
            ((ids, labels),) = job.train.batch([row]).documents()
            ids, labels = torch.tensor(ids)[None], torch.tensor(labels)[1:]
            learned = labels != -100
            logits = model(ids).logits[0, :-1][learned]
            results.append(terms(logits, labels[learned], row=row, ids=ids, learned=learned))
        means = {name: torch.cat([each[name] for each in results]).mean() for name in results[0]}
        means["loss"].backward()
        for name, mean in means.items():
            logged.setdefault(name, {})[step] = mean.item()
        norms[step] = torch.nn.utils.clip_grad_norm_(model.parameters(), job.opts.max_grad_norm).item()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    merged = model.merge_and_unload() if hasattr(model, "merge_and_unload") else model
    return Outcome(logged["loss"], norms, {}, merged), logged
