"""Describe scores and verdicts for readers who know no statistics, in the terminal and on the page."""

from itertools import zip_longest

import numpy as np
from rich.cells import cell_len, set_cell_size

from surefit.base import console
from surefit.comparison.intervals import Difference, Lead, Measure, Score
from surefit.scores import BITS_PER_BYTE, SCORES, VALID_JSON

FEW_ROWS, MANY_ROWS = 30, 300  # with fewer than FEW_ROWS, the intervals themselves are rough
_MEANINGS = {
    "exact_match": "The share of answers that equal the reference, apart from case and spacing.",
    "last_number": "The share of answers whose last number is the right one.",
    "math": "The share of answers whose final expression has the value of the reference.",
    "json": "The share of answers that are the same JSON as the reference, in every field.",
    "json_fields": "The share of each answer's fields that are right, on average.",
    VALID_JSON: "The share of answers that can be read as JSON, whether they are right or not.",
    "token_f1": "How many words an answer shares with the reference, in any order, from 0 to 100.",
    "rouge_l": "How many words an answer shares with the reference, in the same order, from 0 to 100.",
    "chrf": "How many short runs of letters the answers share with the references, from 0 to 100.",
    "bleu": "How many runs of up to four words the answers share with the references, from 0 to 100.",
    BITS_PER_BYTE: "How surprised the model is by the reference text. Lower is better.",
}


def meaning(measure: Measure) -> str:
    if "/" in measure.name and not measure.name.endswith(BITS_PER_BYTE):
        return "The score that this benchmark of lm-eval defines, from 0 to 100."
    own = f"The mean of your own function. {'Lower' if measure.lower_is_better else 'Higher'} is better."
    return _MEANINGS.get(measure.name.rpartition("/")[2], own)


def _is_out_of_100(measure: Measure) -> bool:
    is_ours = measure.name in (*SCORES, VALID_JSON) or "/" in measure.name
    return is_ours and not measure.name.endswith(BITS_PER_BYTE)


def is_a_share_of_rows(measure: Measure) -> bool:
    """Whether each row is simply right or wrong."""
    names = ("exact_match", "last_number", "math", "json", VALID_JSON)
    is_binary = np.isin(np.nan_to_num(measure.by_row), (0, 100)).all()
    return bool(is_binary) and (measure.name in names or "/" in measure.name)


def number(value: float, measure: Measure, signed: bool = False) -> str:
    """Format a score, with one decimal on a scale of 100 and with three on a smaller scale."""
    is_small = not _is_out_of_100(measure) and max(abs(score.value) for score in measure.scores) < 20
    sign = "+" if signed else ""
    decimals = 3 if is_small else 1
    return f"{value:{sign}.{decimals}f}"


def with_interval(each: Score | Difference, measure: Measure, signed: bool = False) -> str:
    value, low, high = (number(end, measure, signed) for end in (each.value, each.low, each.high))
    return f"{value} ({low} to {high})"


def likely_range(measure: Measure, difference: Difference) -> str:
    """A difference's interval in words, such as "very likely 6 to 13 points better"."""
    low, high = difference.low, difference.high
    if measure.lower_is_better:
        low, high = -high, -low
    unit = " points" if _is_out_of_100(measure) else ""
    is_wide = unit and min(abs(low), abs(high)) >= 2 and high - low >= 2
    lower, upper = (f"{abs(end):.0f}" if is_wide else number(abs(end), measure) for end in (low, high))
    if difference.verdict != "unclear" and lower == upper:  # a range of one number would claim too much
        changed = max(difference.won, difference.lost)
        return f"{difference.verdict} on {changed:,} of {console.counted(measure.rows, 'row')}"
    if difference.verdict == "better":
        return f"very likely {lower} to {upper}{unit} better"
    if difference.verdict == "worse":
        return f"very likely {upper} to {lower}{unit} worse"
    if difference.won == 0 and difference.lost == 0:
        return "they score the same on every row"
    worst = f"{lower}{unit} worse" if low else "equal"
    best = f"{upper}{unit} better" if high else "equal"
    return f"anywhere from {worst} to {best}"


def headline(name: str, first: str, difference: Difference) -> str:
    if difference.verdict == "unclear":
        return f"{name} and {first} are too close to call"
    return f"{name} is {difference.verdict} than {first}"


def figures(measure: Measure, at: int) -> str:
    """The score of the model at index `at` against the first model's, with the likely difference."""
    own, first = (number(measure.scores[index].value, measure) for index in (at, 0))
    if is_a_share_of_rows(measure):
        scored = f"{own} % right against {first} %"
    else:
        scored = f"{measure.name} {own} against {first}"
    return f"{scored}, {likely_range(measure, measure.differences[at - 1])}"


def evidence(measure: Measure, difference: Difference) -> str:
    rows = console.counted(measure.rows, "row")
    told = f"This rests on {rows}"
    if measure.rows < FEW_ROWS:
        told = f"This rests on only {rows}, so take it as a first sign"
    if difference.rows_needed:
        return f"{told}. If the difference is real, about {difference.rows_needed:,} rows would decide."
    return f"{told}."


def of_the_lead(names: list[str], lead: Lead) -> str:
    best, second = names[lead.best], names[lead.second]
    difference = lead.measure.differences[0]
    told = figures(lead.measure, 1)
    if difference.verdict == "better":
        return f"{best} is the best, and its lead over {second} is more than chance: {told}."
    if round(difference.value, 9) == 0:
        return f"{best} and {second} share the best score."
    return f"{best} has the best score, but its lead over {second} may be chance: {told}."


def show(names: list[str], measures: list[Measure], lead: Lead | None) -> None:
    """Print a table for each measure, and then the verdicts by the first measure."""
    for each in measures:
        title = f"{each.name}, lower is better" if each.lower_is_better else each.name
        lines = [[title, "score (95 %)", "difference (95 %)", "won", "lost", "verdict"]]
        for name, score in zip(names, each.scores, strict=True):
            lines.append([name, with_interval(score, each)])
        for line, gap in zip(lines[2:], each.differences, strict=True):
            line += [with_interval(gap, each, signed=True), f"{gap.won:,}", f"{gap.lost:,}", gap.verdict]
        widths = [max(map(cell_len, column)) for column in zip_longest(*lines, fillvalue="")]
        console.say()
        for line in lines:
            padded = (set_cell_size(cell, width) for cell, width in zip(line, widths, strict=False))
            console.say("  ".join(padded).rstrip(), "dim" if line is lines[0] else "")
    console.say()
    deciding = measures[0]
    for at, difference in enumerate(deciding.differences, 1):
        told = f"{headline(names[at], names[0], difference)}: {figures(deciding, at)}."
        console.say(f"{told} {evidence(deciding, difference)}", "bold")
    if lead:
        console.say(of_the_lead(names, lead), "bold")
