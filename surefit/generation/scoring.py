"""Score outputs against references, in any script."""

import random
import re
import unicodedata
from collections.abc import Iterable
from statistics import fmean

from surefit.base.errors import bad_data
from surefit.data.schema import Example


def choose_rows(examples: Iterable[Example], count: int | None, seed: int) -> list[Example]:
    """A seeded random subset in file order, drawn in one pass without holding the rest."""
    generator = random.Random(seed)
    chosen: list[tuple[int, Example]] = []
    for index, example in enumerate(examples):
        if not example.messages:
            raise bad_data(
                f"{example.where} has no reference to score against",
                "pass --prompt_column and --response_column",
            )
        if count is None or index < count:
            chosen.append((index, example))
        elif (slot := generator.randrange(index + 1)) < count:
            chosen[slot] = (index, example)
    return [example for _, example in sorted(chosen, key=lambda entry: entry[0])]


def rouge_l(output: str, reference: str) -> float:
    """F1 of the longest common subsequence of words. The usual tokenizer keeps only a-z and 0-9."""
    ours, theirs = (re.findall(r"\w+", text.casefold()) for text in (output, reference))
    if not ours and not theirs:
        return float(output.strip() == reference.strip())
    longest = [0] * (len(theirs) + 1)
    for word in ours:
        previous = longest[:]
        for j, other in enumerate(theirs, 1):
            longest[j] = previous[j - 1] + 1 if word == other else max(previous[j], longest[j - 1])
    return 2 * longest[-1] / (len(ours) + len(theirs))


def score(outputs: list[str], references: list[str], stopped: list[bool]) -> dict[str, float]:
    """All from 0 to 100."""
    from sacrebleu.metrics import BLEU, CHRF  # optional: generating works without it

    outputs = [unicodedata.normalize("NFC", text) for text in outputs]
    references = [unicodedata.normalize("NFC", text) for text in references]
    # "intl" splits off « » and — too. Without effective order, answers of under four words would score 0.
    bleu = BLEU(tokenize="intl", effective_order=True)
    return {
        "BLEU": bleu.corpus_score(outputs, [references]).score,
        "chrF": CHRF().corpus_score(outputs, [references]).score,
        "ROUGE-L": 100 * fmean(map(rouge_l, outputs, references)),
        "stopped by itself": 100 * fmean(stopped),
    }
