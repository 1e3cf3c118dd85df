"""Score a model's answers in any language, for generate.py, compare.py and --metric.

A scorer gives a few numbers for each row, and computes the score from their sums. So any subset of the rows
has a score too, which a confidence interval needs.
"""

import inspect
import json
import re
import shlex
import traceback
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import zip_longest
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import regex

from surefit import mathematics
from surefit.base import commands, console, libraries, signals, user_code
from surefit.base.errors import UsageError, UserError
from surefit.data.requests import Answer, Request
from surefit.options import SCORES, criterion_of

Rows = Sequence[Request]
Answers = Sequence[Answer]
BITS_PER_BYTE, VALID_JSON = "bits_per_byte", "valid_json"
MOST_LABELS = MOST_FIELDS = 50
# These writing systems put no spaces between words, so each of their letters counts as a word.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"{_UNSPACED}\p{{M}}*|(?:(?!{_UNSPACED})[\p{{L}}\p{{M}}\p{{N}}])+")
_BEFORE_A_RESULT = re.compile(r"(?i)\n|####|answer(?: is)?|ответ|답[은:]")


def ratio(sums: np.ndarray) -> np.ndarray:
    """The first sum divided by the second, which for most scores is the number of rows that count."""
    return np.divide(sums[..., 0], sums[..., 1], out=np.full(sums.shape[:-1], np.nan), where=sums[..., 1] > 0)


@dataclass
class TrainerState:
    """The part of TRL's trainer state that a reward function may read, to change during a run."""

    global_step: int = 0  # the updates so far
    max_steps: int = 1
    epoch: float = 0.0


class Scorer(NamedTuple):
    name: str
    of_rows: Any = None  # (rows, answers) → [rows, numbers]; lm-eval's scores come with their numbers
    of_sums: Callable[[np.ndarray], np.ndarray] = ratio  # [..., numbers] → [...]
    top: int = 100  # the score of a right answer, if answers are only right or wrong
    lower_is_better: bool = False
    field: str | None = None  # the field of JSON answers that it scores, if it scores only one

    def score(self, rows: Rows, answers: Answers) -> float:
        return float(self.of_sums(self.of_rows(rows, answers).sum(0)))


def words(text: str) -> list[str]:
    """Runs of letters and digits, with their marks: `\\w` would cut a Hindi word at each vowel."""
    return _WORD.findall(normal(text))


def normal(text: str) -> str:
    """Normalize a text's case, spacing and Unicode form, and drop a full stop at its end."""
    text = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).rstrip(".。")
    return re.sub(r"^(-?\d+)\.0$", r"\1", text)  # pandas writes the label 1 as 1.0


def exact_match(answer: str, reference: str) -> float:
    return normal(answer) == normal(reference)


def last_number(answer: str, reference: str) -> float | None:
    expected = mathematics.sole_number(reference)
    return None if expected is None else mathematics.final_number(answer) == expected


def _canonical_json(text: str) -> str | None:
    fenced = re.fullmatch(r"(?s)\s*```\w*\n(.*)```\s*", text)
    with suppress(ValueError, RecursionError):
        value = json.loads(fenced[1] if fenced else text, parse_float=_whole_if_possible)
        return unicodedata.normalize("NFC", json.dumps(value, sort_keys=True, ensure_ascii=False))
    return None


def is_an_array(text: str) -> bool:
    return (_canonical_json(text) or "").startswith("[")


def _whole_if_possible(text: str) -> float:
    number = float(text)
    return int(number) if number.is_integer() else number


def same_json(answer: str, reference: str) -> float | None:
    expected = _canonical_json(reference)
    return None if expected is None else _canonical_json(answer) == expected


@lru_cache(maxsize=1 << 16)  # the scorer of each field parses the same texts
def fields_of(text: str) -> dict[str, str]:
    """The fields of a JSON object, each value as JSON text. A nested field gets a dotted name."""

    def within(value: dict[str, Any], place: str) -> Iterator[tuple[str, str]]:
        for name, inner in value.items():
            if inner and isinstance(inner, dict):
                yield from within(inner, f"{place}{name}.")
            else:
                yield place + name, json.dumps(inner, ensure_ascii=False)

    canonical = _canonical_json(text) or ""
    return dict(within(json.loads(canonical), "")) if canonical.startswith("{") else {}


def json_fields(answer: str, reference: str) -> float | None:
    """The share of the fields that are right. A field that only the answer has counts as wrong."""
    ours, theirs = fields_of(answer), fields_of(reference)
    return len(ours.items() & theirs.items()) / len(ours | theirs) if theirs else None


def _same_field(name: str, answer: str, reference: str) -> float | None:
    """A field that the reference lacks is right if the answer lacks it too."""
    ours, theirs = fields_of(answer), fields_of(reference)
    if not theirs:
        return None
    return bool(ours) and ours.get(name) == theirs.get(name)


def _is_json(answer: str, _reference: str) -> float:
    return _canonical_json(answer) is not None


def _f1(shared: Callable[[list[str], list[str]], int], answer: str, reference: str) -> float:
    ours, theirs = words(answer), words(reference)
    if not ours and not theirs:
        return exact_match(answer, reference)
    return 2 * shared(ours, theirs) / (len(ours) + len(theirs))


def _in_any_order(ours: list[str], theirs: list[str]) -> int:
    return (Counter(ours) & Counter(theirs)).total()


def _in_order(ours: list[str], theirs: list[str]) -> int:
    """The length of the longest common subsequence."""
    longest = [0] * (len(theirs) + 1)
    for word in ours:
        previous = longest[:]
        for j, other in enumerate(theirs, 1):
            longest[j] = previous[j - 1] + 1 if word == other else max(previous[j], longest[j - 1])
    return longest[-1]


_OF_A_PAIR: dict[str, Callable[[str, str], float | None]] = {  # from 0 to 1; None if the row cannot count
    "exact_match": exact_match,
    "last_number": last_number,
    "math": mathematics.are_equal,
    "json": same_json,
    "json_fields": json_fields,
    "token_f1": partial(_f1, _in_any_order),
    "rouge_l": partial(_f1, _in_order),
}


def for_a_mean(values: Sequence[Any], scale: float = 1) -> np.ndarray:
    """Each row's value and weight. A row whose value is None or NaN does not count."""
    numbers = np.array([np.nan if value is None else float(value) for value in values])
    return np.stack([np.nan_to_num(scale * numbers), ~np.isnan(numbers)], 1)


def _of_pairs(score: Callable[[str, str], float | None], rows: Rows, answers: Answers) -> np.ndarray:
    """An answer gets its score against the reference that suits it best."""
    best = []
    for answer, row in zip(answers, rows, strict=True):
        values = (score(answer.final, reference) for reference in row.references)
        best.append(max((value for value in values if value is not None), default=None))
    return for_a_mean(best, 100)


def _of_bits(rows: Rows, answers: Answers) -> np.ndarray:
    return np.array(
        [(each.bits, len(row.reference.encode())) for each, row in zip(answers, rows, strict=True)]
    )


def _from_sacrebleu(name: str) -> Scorer:
    libraries.require(f"the score {name}", "sacrebleu")
    from sacrebleu.metrics import BLEU, CHRF

    # "intl" splits off « » and — too. Without effective order, answers of under four words would score 0.
    metric: Any = BLEU(tokenize="intl", effective_order=True, force=True) if name == "bleu" else CHRF()

    def spaced(text: str) -> str:
        return regex.sub(rf"{_UNSPACED}\p{{M}}*", r" \g<0> ", unicodedata.normalize("NFC", text))

    def of_rows(rows: Rows, answers: Answers) -> np.ndarray:
        # sacrebleu takes all first references, then all second ones, with None where a row has no more.
        # Only sacrebleu's private methods give each row's statistics, which an interval needs.
        streams = list(zip_longest(*(map(spaced, row.references) for row in rows)))
        return np.array(
            metric._extract_corpus_statistics([spaced(each.final) for each in answers], streams), float
        )

    def of_sums(sums: np.ndarray) -> np.ndarray:
        return np.apply_along_axis(lambda own: metric._compute_score_from_stats(own.tolist()).score, -1, sums)

    return Scorer(name, of_rows, of_sums)


def _from_file(name: str, flag: str, state: TrainerState) -> Scorer:
    """FILE.py:FUNCTION, called as TRL calls a reward function."""
    path, _, function_name = name.rpartition(":")
    if not commands.shipped_path(path).is_file():
        raise UserError(f"{flag} {name}: there is no file {path}", f"write {flag} FILE.py:FUNCTION")

    def called(function: Callable, *arguments: Any, **named: Any) -> Any:
        try:
            with signals.watching(f"the scorer {name}"):
                result = function(*arguments, **named)
                return user_code.wait_for(result) if inspect.iscoroutine(result) else result
        except (Exception, SystemExit, signals.Abandoned) as error:  # it may raise anything, exit, or hang
            frames = (each for each in traceback.extract_tb(error.__traceback__) if each.filename == file)
            line_numbers = [frame.lineno for frame in frames]
            line = f" in line {line_numbers[-1]}" if line_numbers else ""
            if isinstance(error, signals.Abandoned):
                message = (
                    f"the scorer {name} was still running{line}, {signals.GRACE} s after the signal to stop"
                )
                raise UserError(message, f"if it hangs, give it a time limit in {path}") from None
            fix = f"mend {path}"
            if named:
                fix += f"; it is given {', '.join(named)}"
            raise UserError(f"the scorer {name} raised {error!r}{line}", fix) from None

    file = str(commands.shipped_path(path).resolve())
    module = called(user_code.import_file, Path(file))
    function = getattr(module, function_name, None)
    if not callable(function):
        raise UserError(f"{path} has no function {function_name!r}", f"write {flag} FILE.py:FUNCTION")

    def of_rows(rows: Rows, answers: Answers) -> np.ndarray:
        values = called(function, **_as_trl_gives(rows, answers), trainer_state=state)
        with suppress(TypeError, ValueError, RuntimeError):
            numbers = [
                np.nan if value is None else float(value) for value in values
            ]  # `values` may be a tensor
            if len(numbers) == len(rows) and not isinstance(values, str) and not np.isinf(numbers).any():
                return for_a_mean(numbers)
        message = f"the scorer {name} returned {repr(values)[:60]} for {len(rows):,} answers"
        raise UserError(message, "return a list with a finite number, or None, for each")

    return Scorer(function_name, of_rows, top=1, lower_is_better=criterion_of(name).sign > 0)


def _as_trl_gives(rows: Rows, answers: Answers) -> dict[str, Any]:
    """The keyword arguments that TRL passes to a reward function, with every column of the rows.

    The answers are passed whole, since such a function may look for their think tags.
    """
    names = dict.fromkeys(name for row in rows for name in row.columns)
    given: dict[str, Any] = {"reference": [row.reference for row in rows]}
    given["references"] = [row.references for row in rows]
    given |= {name: [row.columns.get(name) for row in rows] for name in names}
    given["prompts"] = [row.turns if row.has_turns else row.question for row in rows]
    texts = (answer.verbatim or answer.text for answer in answers)
    given["completions"] = [
        [{"role": "assistant", "content": text}] if row.has_turns else text
        for row, text in zip(rows, texts, strict=True)
    ]
    if all(answer.ids is not None for answer in answers):  # a file of answers has none
        given["completion_ids"] = [answer.ids for answer in answers]
    return given | dict.fromkeys(("log_metric", "log_extra"), lambda *_, **__: None)


def load(name: str, flag: str = "--metric", state: TrainerState | None = None) -> Scorer:
    if name in ("math", "last_number"):
        libraries.require(f"the score {name}", "math_verify")
    if name in _OF_A_PAIR:
        return Scorer(name, partial(_of_pairs, _OF_A_PAIR[name]))
    if name in ("chrf", "bleu"):
        return _from_sacrebleu(name)
    if name == BITS_PER_BYTE:
        return Scorer(name, _of_bits, lower_is_better=True)
    if ".py:" in name:
        return _from_file(name, flag, state or TrainerState())
    raise UsageError(f"{flag} {name}: no such score", f"one of {', '.join(SCORES)}, or FILE.py:FUNCTION")


def tried(names: Sequence[str], rows: Rows) -> list[Scorer]:
    """Load the scorers and try them on the references, so that a fault shows before any model loads."""
    scorers = list(map(load, dict.fromkeys(names)))
    if len({scorer.name for scorer in scorers}) < len(scorers):
        raise UsageError("two scorers have one name", "rename one of the functions")
    perfect = [Answer(row.reference, row.reference, ids=list(row.reference.encode())) for row in rows[:32]]
    for scorer in scorers:
        if scorer.name != BITS_PER_BYTE and any(row.is_text for row in rows):
            message = (
                f"{rows[0].where} is running text, with no prompt and reference to score by {scorer.name}"
            )
            raise UserError(message, "pass --prompt_column and --response_column", "bad-data")
        if np.isnan(scorer.score(rows[:32], perfect)) and scorer.name in _OF_A_PAIR:
            message = f"{scorer.name} cannot read the references, such as {rows[0].reference[:60]!r}"
            other = "--metric math" if scorer.name == "last_number" else "another --metric"
            raise UserError(message, f"choose {other}, or another --response_column")
    return scorers


def labels_among(references: Sequence[str]) -> list[str]:
    """The different references, if they are a small set of labels."""
    labels = {normal(reference): reference.strip() for reference in references}
    are_few = len(labels) <= min(MOST_LABELS, len(references) / 2) and max(map(len, labels)) <= 80
    return sorted(labels.values()) if are_few else []


def suited_to(rows: Rows) -> tuple[list[str], str]:
    """The scores that suit these references, and what kind they are."""
    references = [row.reference.strip() for row in rows]

    def nearly_all(test: Callable[[str], Any]) -> bool:
        return sum(map(bool, map(test, references))) >= 0.95 * len(references)

    def ends_with_a_number(text: str) -> bool:
        """Whether the result is a bare number. `set volume 5` and `LIMIT 5` are not calculations."""
        result = _BEFORE_A_RESULT.split(text)[-1]
        return not regex.search(r"\p{L}", result) and mathematics.sole_number(text) is not None

    if any(row.is_text for row in rows):
        return [BITS_PER_BYTE], "running text"
    if nearly_all(lambda text: text.startswith("['") and text.endswith("']")):
        message = f"the references are lists in Python's quotes, such as {references[0][:40]}"
        raise UserError(
            message, "for several accepted answers, save JSON Lines; to score that text, add --metric"
        )
    if nearly_all(lambda text: (_canonical_json(text) or " ")[0] in "[{"):
        if nearly_all(fields_of):
            return ["json", "json_fields"], "JSON"
        return ["json"], "JSON"
    if any(map(mathematics.has_notation, references)) and nearly_all(
        lambda text: mathematics.is_a_formula(text) or ends_with_a_number(text)
    ):
        return ["math"], "mathematics"
    if labels := labels_among(references):
        return ["exact_match"], f"{len(labels)} labels"
    if nearly_all(ends_with_a_number):
        return ["last_number"], "answers that end with a number"
    if np.median([len(words(text)) for text in references]) <= 3:
        return ["exact_match", "token_f1"], "short answers"
    return ["chrf", "bleu", "rouge_l"], "free text"


def chosen(names: Sequence[str], rows: Rows, labels: Sequence[str] = ()) -> list[Scorer]:
    """The scorers that --metric names, or else those that suit the references."""
    allowed = set(map(normal, labels))
    if labels:
        for row in rows:
            if normal(row.reference) not in allowed:
                message = f"{row.where}: the reference {row.reference[:60]!r} is not among --labels"
                raise UserError(message, "add it there, or remove the row")
    if not names:
        names, kind = suited_to(rows)
        console.say(f"the references are {kind}, so the score is {', '.join(names)}; --metric sets another")
        if not labels and kind.endswith("labels"):
            flag = shlex.join(["--labels", *labels_among([row.reference for row in rows])])
            console.say(f"an answer in other words counts as wrong; to judge the likeliest label, add {flag}")
    scorers = tried(names, rows)
    if "json_fields" in names:
        scorers += _of_each_field(rows)
    return scorers


def _of_each_field(rows: Rows) -> list[Scorer]:
    """The share of valid JSON, and a score for each of the references' commonest fields."""
    counts = Counter(name for row in rows for name in fields_of(row.reference))
    scorers = [Scorer(VALID_JSON, partial(_of_pairs, _is_json))]
    for name, _ in counts.most_common(MOST_FIELDS):
        scorers.append(
            Scorer(f"json_fields/{name}", partial(_of_pairs, partial(_same_field, name)), field=name)
        )
    return scorers
