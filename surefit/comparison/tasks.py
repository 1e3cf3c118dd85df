"""Run lm-eval's tasks and keep each row's result, so that they get the same paired test as other scores."""

import math
from typing import Any
from unittest.mock import patch

from surefit.base.errors import UserError, first_line
from surefit.generation.speaker import Speaker
from surefit.scores import BITS_PER_BYTE, for_a_mean

Numbers = dict[str, list[list[float]]]  # for each score, the numbers of each row


def find(names: tuple[str, ...], include_path: str | None) -> Any:
    """Load the tasks and their data now, so that a fault shows early, and return lm-eval's TaskManager."""
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_path=include_path)
    if unknown := [name for name in names if name not in manager.all_tasks]:
        fix = "`lm-eval ls tasks` lists them; for your own, add --include_path FOLDER"
        raise UserError(f"--tasks {unknown[0]}: lm-eval has no such task", fix)
    try:
        manager.load(list(names))
    except Exception as error:  # the task's YAML, the Hub and `datasets` each raise their own kinds
        raise UserError(
            f"lm-eval cannot load {', '.join(names)}: {first_line(error)}", "check its data"
        ) from None
    return manager


def run(speaker: Speaker, names: tuple[str, ...], manager: Any) -> Numbers:
    """Run the tasks, and return each row's numbers for every score that is a mean or bits per byte."""
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM

    opts = speaker.opts
    # HFLM ties the embeddings, which would overwrite a head that the model has of its own.
    with patch.object(speaker.model, "tie_weights"):
        model = HFLM(speaker.model, tokenizer=speaker.template.tokenizer, batch_size=opts.batch_size or 8)
    results = simple_evaluate(
        model, tasks=list(names), task_manager=manager, limit=opts.max_eval_samples, bootstrap_iters=0
    )
    by_task = {
        task: _numbers(own, results["higher_is_better"][task]) for task, own in results["samples"].items()
    }
    numbers: Numbers = {}
    # Keep the order that was asked for, with a group before its members: the first score gives the verdict.
    for name in names:
        members = [task for task in manager.load([name])["tasks"] if task in by_task]
        if members != [name]:
            pooled = _pooled([by_task[task] for task in members])
            numbers |= {f"{name}/{metric}": rows for metric, rows in pooled.items()}
        for task in members:
            numbers |= {f"{task}/{metric}": rows for metric, rows in by_task[task].items()}
    return numbers


def _numbers(samples: list[dict[str, Any]], higher_is_better: dict[str, bool]) -> Numbers:
    values: dict[str, list[Any]] = {}
    for sample in sorted(samples, key=lambda sample: sample["doc_id"]):
        kind = "" if sample["filter"] == "none" else f"{sample['filter']}/"
        for metric in sample["metrics"]:
            if metric == BITS_PER_BYTE or higher_is_better[metric]:
                values.setdefault(kind + metric, []).append(sample[metric])
    numbers = {}
    for name, own in values.items():
        if name.endswith(BITS_PER_BYTE):
            numbers[name] = [[-logp / math.log(2), size] for logp, size in own]
        elif not any(isinstance(value, tuple | list | dict) for value in own):
            numbers[name] = for_a_mean(own, 100).tolist()
    return numbers


def _pooled(members: list[Numbers]) -> Numbers:
    """Pool the rows of a group's tasks, for each score that all of them have.

    If they share no score, each task's first mean is pooled under the name "score".
    """
    members = [member for member in members if member]
    if not members:
        return {}
    shared = [name for name in members[0] if all(name in member for member in members)]
    if shared:
        return {name: [row for own in members for row in own[name]] for name in shared}
    rows: list[list[float]] = []
    for member in members:
        means = [name for name in member if not name.endswith(BITS_PER_BYTE)]
        if means:
            rows += member[means[0]]
    return {"score": rows} if rows else {}
