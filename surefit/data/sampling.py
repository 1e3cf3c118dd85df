"""--max_train_samples and --max_eval_samples: rows from all over the data, drawn by the seed."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from surefit.data import reading
from surefit.data.schema import Columns, Example
from surefit.data.tally import Tally
from surefit.options import Options, Task


def columns_of(opts: Options) -> Columns:
    named = opts.text_column, opts.prompt_column, opts.response_column
    task = opts.task or Task()
    has_built_in_reward = any(".py:" not in name for name in getattr(opts, "reward_funcs", ()))
    return Columns(
        *named,
        opts.keep_column,
        opts.ignore_field,
        are_optional=bool(opts.mix) and not task.documents,
        rules=opts.data_rules,
        task=task if task.documents else None,
        are_prompts=bool(task.samples),
        needs_answers=has_built_in_reward and opts.data_rules.leaves_out_unanswered,
        learns_history=not (task.documents and opts.data_rules.masks_history),
    )


def drawn(total: int, limit: int, opts: Options) -> np.ndarray:
    """The numbers of `limit` rows among `total`, in order."""
    if not opts.data_rules.draws_samples:
        return np.arange(min(total, limit))
    return np.sort(np.random.RandomState(opts.seed).permutation(total)[:limit])


class Choice:
    """Draws rows as the files are read. It reads them once before, to count, so no others are tokenized."""

    def __init__(self, files: list[Path], opts: Options, limit: int | None) -> None:
        total = sum(example.last for example in sound_examples(files, opts)) if limit else 0
        self._numbers = set(drawn(total, limit, opts).tolist()) if limit else None
        self._rows_read = 0

    def among(self, examples: Iterator[Example]) -> Iterator[Example]:
        """Give it all the files' examples, at once or in turn."""
        for example in examples:
            if self._numbers is None or self._rows_read in self._numbers:
                yield example
            self._rows_read += example.last


def sound_examples(files: list[Path], opts: Options, columns: Columns | None = None) -> Iterator[Example]:
    """For a look ahead. What is wrong is passed over, since the real reading reports it."""
    return reading.examples(files, columns or columns_of(opts), opts.encoding, Tally())
