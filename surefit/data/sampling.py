"""--max_train_samples and --max_eval_samples: draw rows from all over the data, by the seed."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from surefit.data import reading
from surefit.data.schema import Columns, Example
from surefit.data.tally import Tally
from surefit.options import Options, Task


def columns_of(opts: Options) -> Columns:
    """How a run with these flags reads its rows."""
    task = opts.task or Task()
    has_built_in_reward = any(".py:" not in name for name in getattr(opts, "reward_funcs", ()))
    return Columns(
        opts.text_column,
        opts.prompt_column,
        opts.response_column,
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
    """Draws `limit` rows as the files are read.

    The files are read once beforehand to count their rows, so that only the drawn rows need to be tokenized.
    """

    def __init__(self, files: list[Path], opts: Options, limit: int | None) -> None:
        self._numbers: set[int] | None = None
        if limit:
            total = sum(1 for example in sound_examples(files, opts) if example.last)
            self._numbers = set(drawn(total, limit, opts).tolist())
        self._rows_read = 0

    def among(self, examples: Iterator[Example]) -> Iterator[Example]:
        """Yield the drawn examples. Pass the examples of all files in order, in one call or in several."""
        for example in examples:
            if self._numbers is None or self._rows_read in self._numbers:
                yield example
            if example.last:  # all the pieces of a text file count as one row
                self._rows_read += 1


def sound_examples(files: list[Path], opts: Options, columns: Columns | None = None) -> Iterator[Example]:
    """The readable examples, for an extra pass. Problems are skipped, since the main pass reports them."""
    return reading.examples(files, columns or columns_of(opts), opts.encoding, Tally())
