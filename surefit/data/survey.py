"""Collect what the data checks need to know about the text, while the text is being tokenized."""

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

Symptom = tuple[str, str]  # the name of a flaw, and the text that showed it
_MARKER = (
    r"### (Instruction|Response|질문|답변):|\[/?INST\]"
    r"|<\|(im_start|start_header_id|user|assistant)\|>|<start_of_turn>"
)
# A prompt is "wrapped" if a template was already applied to it: it starts with a turn marker or ends with a
# generation prompt. A marker anywhere else is only being mentioned.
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
MOST_KINDS = 1000  # the most distinct answers, and distinct fields, that are counted
MOST_CHARACTERS = 5000  # the most distinct characters that are kept from texts with the unknown token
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
    """The key in MEANINGFUL of an unread field that would change the row's meaning, or None."""
    last = plain(name.rpartition(".")[2])
    if last == "label":  # 0 may mark a bad answer, as in KTO's data, or be the first class
        return last if value == 0 and example.messages else None
    if re.search(r"tool_calls\[\]|function_call", name) and last != "index":
        return "tool_calls"
    if example.text is not None:  # read as running text, though the row may have a prompt and an answer
        pair = Columns().match(example.unread)
        if pair and len(pair) == 2:
            return "response" if plain(name) == pair[1] else None
    # These names mean something only beside a prompt and its answer.
    only_of_examples = ("context", "input", "weight", "labels", "mask", "options", "choices")
    if example.text is not None and last in only_of_examples:
        return None
    return last if last in MEANINGFUL and last != "response" else None


def of_texts(example: Example, is_wrapped: bool) -> Iterator[Symptom]:
    """Flaws in an example's texts. `is_wrapped` says that a template will be applied to the prompts."""
    turns = [turn for turn in example.messages if turn["role"] in ("user", "assistant")]
    if is_wrapped:
        for turn in turns:
            marker = _marker_in(turn["content"]) if turn["role"] == "user" else None
            if marker:
                yield "wrapped", marker["marker"]
                break
    # Look for escapes such as \n that were never decoded. Source code has them on purpose, but within
    # quotes and beside real line breaks.
    texts = [example.text] if example.text is not None else [turn["content"] for turn in turns]
    for text in texts:
        if "\\" in text and (example.whole_file or "\n" not in text.strip()):
            escapes = list(_ESCAPE.finditer(_QUOTED.sub("", text)))
            if len(escapes) > text.count("\n") // 2:
                yield "escapes", escapes[0][0]
                break
    is_start_of_file = example.whole_file and not example.context
    if is_start_of_file and (kind := _kind_of_file(example.text or "")):
        yield "not-text", kind


def _marker_in(prompt: str) -> re.Match | None:
    end = prompt[-100:]
    return _WRAPPED_START.match(prompt) or _WRAPPED_END.search(end) or _OPENED_THINKING.search(end)


def _kind_of_file(text: str) -> str | None:
    """What a file that is read as plain text really is, judged by its start, or None if it is plain text."""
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
    """Flaws in a row that another tool has tokenized."""
    learned = labels != IGNORED
    differing = np.flatnonzero(learned & (labels != ids))
    if differing.size:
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
    """Looks at each example of one part of the cache. Flaws go to `tally`, and the rest into `summary`."""

    def __init__(self, template: Template, tally: Tally) -> None:
        self.template, self.tally = template, tally
        self.own_markers = set(template.tokenizer.get_added_vocab())
        self.unknown_id = template.tokenizer.unk_token_id
        self.samples: list[tuple[int, str, int, str]] = []  # a hash, a path, a line and a text
        self.characters: Counter[str] = Counter()  # those of the texts that gave the unknown token
        self.largest = (-1, "", 0)  # the largest token id, with its path and line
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
            # A name with a colon comes from the data, so the number of such entries is limited.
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
            asked = example.messages[example.last_answer - 1]
            said = example.messages[example.last_answer]
            answer = (said["content"] + str(said.get("tool_calls", ""))).strip()
            found += of_answer(asked["content"].strip(), answer)
            if answer[:200] in self.answers or len(self.answers) < MOST_KINDS:
                self.answers[answer[:200]] += 1
        return found

    def _of_tokens(self, example: Example, ids: np.ndarray, labels: np.ndarray) -> Iterable[Symptom]:
        largest = int(max(ids.max(initial=-1), labels.max(initial=-1)))
        if largest > self.largest[0]:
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
            if len(self.samples) < SAMPLES:
                heapq.heappush(self.samples, sample)
            else:
                heapq.heappushpop(self.samples, sample)

    def _find_flaws(self, example: Example, text: str) -> None:
        for flaw, pattern in _FLAWS.items():
            if flaw != "entities" and text.isascii():  # the other flaws need characters beyond ASCII
                continue
            if first := pattern.search(text):
                line = example.line
                if example.whole_file:
                    line += text.count("\n", 0, first.start())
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
    """The surveys of all the parts of a corpus, joined."""

    samples: list[tuple[int, str, str]] = field(default_factory=list)  # a hash, a place and a text
    characters: str = ""
    largest: tuple[int, str] = (-1, "")  # the largest token id, with its place
    answers: Counter[str] = field(default_factory=Counter)  # the commonest answer of each part

    def join(self, saved: dict[str, Any], paths: dict[str, str]) -> None:
        """Add one part's saved summary. `paths` maps each file's saved path to its present one."""
        own = [(order, place(paths[path], line), text) for order, path, line, text in saved["samples"]]
        self.samples = sorted(self.samples + own)[-SAMPLES:]
        self.characters = "".join(dict.fromkeys(self.characters + saved["characters"]))[:MOST_CHARACTERS]
        largest, path, line = saved["largest"]
        if largest > self.largest[0]:
            self.largest = largest, place(paths[path], line)
        self.answers.update(saved["answers"])
