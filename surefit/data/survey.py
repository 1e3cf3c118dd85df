"""What the checks need to know about the text, noted while it streams past the tokenizer."""

import heapq
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash

from surefit.data.fields import plain
from surefit.data.schema import IGNORED, Columns, Example
from surefit.data.spans import Layout
from surefit.data.tally import TOKENIZED, Tally, place
from surefit.data.templates import Template, Tokenized

Symptom = tuple[str, str]  # its name, and what was seen
_MARKER = (
    r"### (Instruction|Response|질문|답변):|\[/?INST\]"
    r"|<\|(im_start|start_header_id|user|assistant)\|>|<start_of_turn>"
)
# A wrapped prompt starts with a turn or ends with the cue for an answer. Other markers are only talked about.
_WRAPPED_START = re.compile(rf"\s*(?:<s>|<bos>|<\|begin_of_text\|>)?\s*(?P<marker>{_MARKER})")
_WRAPPED_END = re.compile(rf"(?P<marker>{_MARKER})(assistant|model)?(<\|end_header_id\|>)?\s*$")
_OPENED_THINKING = re.compile(r"(?:Assistant:.*|\n|>)\s*(?P<marker><think>)\s*$")
_QUOTED = re.compile(r"\"[^\"]*\"|`[^`]*`|(?<!\w)'[^']*'")
_ESCAPE = re.compile(r"\\n(?![a-z])|(?<=[.!?:,])\\n|(\\u[0-9a-fA-F]{4}){2}")  # not LaTeX's \neq, nor C:\new
ROLES = {"system", "developer", "user", "assistant", "tool", "ipython"}
_NULLS = ("nan", "none", "null", "<na>")
# What to do about a field that would change a row's meaning, by its plain name.
MEANINGFUL = {
    name: advice
    for names, advice in {
        "chosen": "this is preference data: use train_dpo.py, or --prompt_column and --response_column",
        "response": "these rows have prompts and answers, and are read as running text: drop --text_column, "
        "or give each row both",
        "label": "if 0 marks a bad answer and is no class, write false, which leaves the row out",
        "options choices": "give the options as a list of texts, beside a prompt and its answer",
        "system system_prompt history context input tools functions": "it is read only beside prompts and "
        "answers, "
        "in the form that docs/data.md shows",
        "reasoning reasoning_content thinking": "put it in the assistant's turn, as reasoning_content",
        "weight train training loss loss_mask mask": "give a turn the weight 0 to leave it unlearned, or see "
        "--keep_column",
        "labels assistant_masks completion_mask tool_calls function_call": "it is read beside input_ids, "
        "or in an assistant's turn",
    }.items()
    for name in names.split()
}
SAMPLES, SAMPLE_LENGTH = 300, 600
MOST_KINDS = 1000  # of answers, and of fields, that are counted
MOST_CHARACTERS = 5000
# Bytes 80 to BF, as Latin-1 or Windows-1252 and as Windows-1251 show them.
_WESTERN = "[\x80-\xbf" + bytes(range(0x80, 0xA0)).decode("cp1252", "ignore") + "]"
_CYRILLIC = "[" + bytes(range(0x80, 0xC0)).decode("cp1251", "ignore") + "]"
_FLAWS = {
    "entities": re.compile(
        r"&(?:#\d{2,6}|#x[0-9a-fA-F]{2,5}|amp|lt|gt|quot|nbsp|apos|[lr]aquo|[mn]dash|hellip);"
    ),
    "replaced": re.compile("\ufffd"),
    "decomposed": re.compile("[\u1100-\u1112][\u1161-\u1175]"),
    "double-encoded": re.compile(
        f"(?:[ÐÑ]{_WESTERN}){{2}}|(?:[ê-í]{_WESTERN}{{2}}){{2}}|Ã[\xa0-\xbf]|â€{_WESTERN}|(?:[РС]{_CYRILLIC}){{3}}"
    ),
}
_END_MARKER = re.compile(r"(</s>|<eos>|<end_of_turn>|<\|[a-z_]*(?:end|eot|eos)[a-z_]*\|>)\s*$")


# Signs, in one row, that the data is not what its author meant. The checks judge how many rows have them.


def meaning_of(name: str, value: Any, example: Example) -> str | None:
    """The key of MEANINGFUL for an unread field, if it has one."""
    last = plain(name.rpartition(".")[2])
    if last == "label":  # 0 may mark a bad answer, as in KTO's data, or be the first class
        return last if value == 0 and example.messages else None
    if re.search(r"tool_calls\[\]|function_call", name) and last != "index":
        return "tool_calls"
    if example.text is not None and len(pair := Columns().match(example.unread) or ()) == 2:
        return "response" if plain(name) == pair[1] else None
    of_examples = ("context", "input", "weight", "labels", "mask", "options", "choices")
    is_plain_text = example.text is not None and last in of_examples
    return last if last in MEANINGFUL.keys() - {"response"} and not is_plain_text else None


def of_texts(example: Example, is_wrapped: bool) -> Iterator[Symptom]:
    """`is_wrapped` says that a template will go around the prompts."""
    turns = [turn for turn in example.messages if turn["role"] in ("user", "assistant")]
    prompts = (turn["content"] for turn in turns if turn["role"] == "user" and is_wrapped)
    markers = map(_marker_in, prompts)
    if marker := next(filter(None, markers), None):
        yield "wrapped", marker["marker"]
    # Source code has such escapes within quotes, and real line breaks beside them.
    texts = [example.text] if example.text is not None else [turn["content"] for turn in turns]
    lines = (text for text in texts if "\\" in text and (example.whole_file or "\n" not in text.strip()))
    for text in lines:
        if len(found := list(_ESCAPE.finditer(_QUOTED.sub("", text)))) > text.count("\n") // 2:
            yield "escapes", found[0][0]
            break
    if example.whole_file and not example.context and (kind := _kind_of_file(example.text or "")):
        yield "not-text", kind


def _marker_in(prompt: str) -> re.Match | None:
    end = prompt[-100:]
    return _WRAPPED_START.match(prompt) or _WRAPPED_END.search(end) or _OPENED_THINKING.search(end)


def _kind_of_file(text: str) -> str | None:
    if text.lstrip().startswith(("{\\rtf", "%PDF-")):
        return "RTF" if "rtf" in text[:16] else "PDF"
    if re.match(r"(?s)\s*<.{0,999}xmlns:\w+=.{0,40}(office|wordprocessingml)", text):
        return "a word processor's markup"
    lines = [re.sub('"[^"]*"', "", line) for line in text.splitlines()[:20] if line.strip()]
    for separator in ",;\t|":
        header = text.lstrip().partition("\n")[0].replace('"', "").split(separator)
        is_even = len(lines) > 4 and len({line.count(separator) for line in lines[:-1]}) == 1
        are_names = all(re.fullmatch(r"\w+([ -]\w+)?", name.strip()) for name in header)
        if len(header) > 1 and len(lines) > 1 and are_names and (is_even or Columns().match(header)):
            return "a table"
    return None


def of_answer(prompt: str, answer: str) -> Iterator[Symptom]:
    if not prompt:
        yield "empty-prompt", ""
    if answer.lower() in _NULLS:
        yield "null-answer", answer
    elif answer and answer == prompt:
        yield "answer-is-prompt", answer[:40]
    elif len(answer) >= 12 and prompt.removesuffix("</s>").rstrip().endswith(answer):
        yield "answer-in-prompt", answer[:40]


def of_ids(
    ids: np.ndarray, labels: np.ndarray, padding: Collection[int], stops: Collection[int]
) -> Iterator[Symptom]:
    learned = labels != IGNORED
    if (differing := np.flatnonzero(learned & (labels != ids))).size:
        is_shifted = len(ids) > 1 and (labels[:-1] == ids[1:])[learned[:-1]].all()
        at = differing[0]
        yield (
            "shifted" if is_shifted else "other-labels",
            f"position {at} has the id {ids[at]} and the label {labels[at]}",
        )
    for edge in (slice(3), slice(-3, None)):
        if len(ids) > 3 and len(set(ids[edge])) == 1 and ids[edge][0] in padding and learned[edge].all():
            yield "padded", str(ids[edge][0])
            break
    if np.isin(labels[1:], list(stops)).any():
        yield "learned-stop", ""


class Survey:
    """Flaws go to `tally`. The rest is in `summary`."""

    def __init__(self, template: Template, tally: Tally) -> None:
        self.template, self.tally = template, tally
        self.own_markers = set(template.tokenizer.get_added_vocab())
        self.unknown_id = template.tokenizer.unk_token_id
        self.samples: list[tuple[int, str, int, str]] = []  # a hash, a path, a line and a text
        self.characters: Counter[str] = Counter()  # of texts in which the unknown token came up
        self.largest = (-1, "", 0)  # id, with its path and line
        self.answers: Counter[str] = Counter()

    def read(self, example: Example, result: Tokenized) -> None:
        self.tally.add(TOKENIZED)
        found = self._of_fields(example, result.layout)
        for ids, labels in result.documents:
            found += self._of_tokens(example, ids, labels)
        marker = _END_MARKER.search(example.texts[-1][-64:]) if example.texts and example.last else None
        if marker and marker[1] not in self.own_markers:
            found.append(("foreign-marker", marker[1]))
        for flaw, seen in found:
            if ":" not in flaw or flaw in self.tally.entries or len(self.tally.entries) < MOST_KINDS:
                self.tally.add(flaw, example.path, example.line, seen)
        self._read_texts(example, result.documents[-1][0])

    def _of_fields(self, example: Example, layout: Layout) -> list[Symptom]:
        found = [*of_texts(example, is_wrapped=self.template.name != "raw")]
        for name, value in example.unread.items():
            if type(value) is int and value not in (0, 1) and "label" in name:
                found.append(("classes", ""))
            meaning = meaning_of(name, value, example)
            found.append((f"{'meaningful' if meaning else 'unread'}:{name[:200]}", meaning or ""))
        found += [(f"unshown:{what}", "") for what in sorted(layout.unshown)]
        found += [(f"cut:{side}", "") for side in layout.cut]
        if any(turn.get("weight") == 0 and "in_prompt" not in turn for turn in example.messages):
            found.append(("marked-unlearned", ""))
        if layout.mismatch:
            seen = "ends in {!r}, and in training {!r} stood there".format(*layout.mismatch)
            found.append(("prompt-mismatch", seen))
        roles = {turn["role"] for turn in example.messages} - ROLES
        found += [(f"role:{role[:40]}", "") for role in sorted(roles)]
        if example.messages and not example.is_unanswered:
            asked, said = example.messages[example.last_answer - 1], example.messages[example.last_answer]
            answer = (said["content"] + str(said.get("tool_calls", ""))).strip()
            found += of_answer(asked["content"].strip(), answer)
            if answer[:200] in self.answers or len(self.answers) < MOST_KINDS:
                self.answers[answer[:200]] += 1
        return found

    def _of_tokens(self, example: Example, ids: np.ndarray, labels: np.ndarray) -> Iterable[Symptom]:
        if (largest := int(max(ids.max(initial=-1), labels.max(initial=-1)))) > self.largest[0]:
            self.largest = (largest, str(example.path), example.line)
        if example.ids is None:
            return []
        padding = (self.template.eos_id, self.template.tokenizer.pad_token_id)
        return of_ids(ids, labels, padding, self.template.stop_ids)

    def _read_texts(self, example: Example, ids: np.ndarray) -> None:
        has_unknown = self.unknown_id not in (None, self.template.eos_id) and (ids == self.unknown_id).any()
        for text in example.texts:
            self._find_flaws(example, text)
            if has_unknown and len(self.characters) < MOST_CHARACTERS:
                self.characters.update(text)
            # The texts with the highest hashes are a fair sample of all, and the same one every time.
            order = xxhash.xxh3_64_intdigest(text.encode())
            sample = (order, str(example.path), example.line, text[:SAMPLE_LENGTH])
            (heapq.heappush if len(self.samples) < SAMPLES else heapq.heappushpop)(self.samples, sample)

    def _find_flaws(self, example: Example, text: str) -> None:
        for flaw, pattern in _FLAWS.items():
            if (flaw == "entities" or not text.isascii()) and (first := pattern.search(text)):
                line = example.line + (text.count("\n", 0, first.start()) if example.whole_file else 0)
                self.tally.add(flaw, example.path, line, first[0], len(pattern.findall(text)))

    def summary(self) -> dict[str, Any]:
        return {
            "samples": [sample for sample in self.samples if sample[-1].strip()],
            "characters": "".join(character for character, _ in self.characters.most_common()),
            "largest": self.largest,
            "answers": dict(self.answers.most_common(1)),
        }


@dataclass
class Summary:
    """Of the surveys of all the parts of a corpus."""

    samples: list[tuple[int, str, str]] = field(default_factory=list)  # a hash, a place and a text
    characters: str = ""
    largest: tuple[int, str] = (-1, "")  # id, with its place
    answers: Counter[str] = field(default_factory=Counter)  # the commonest of each part

    def join(self, saved: dict[str, Any], paths: dict[str, str]) -> None:
        """`paths` gives the present path of each file."""
        own = [(order, place(paths[path], line), text) for order, path, line, text in saved["samples"]]
        self.samples = sorted(self.samples + own)[-SAMPLES:]
        self.characters = "".join(dict.fromkeys(self.characters + saved["characters"]))[:MOST_CHARACTERS]
        largest, path, line = saved["largest"]
        if largest > self.largest[0]:
            self.largest = largest, place(paths[path], line)
        self.answers.update(saved["answers"])
